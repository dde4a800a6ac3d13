"""Run PyTorch's own OpInfo and ModuleInfo samples traced and untraced, and print what differs.

A program of its own, since importing those databases changes torch's global settings.
`WORKBENCH_DEVICE=cuda` runs them there.
"""

import argparse
import contextlib
import gc
import itertools
import os
import random
import sys
import warnings
import weakref
from functools import partial
from unittest import mock

import torch
from repeated import become_routine, one_round, wrong_nodes
from torch.testing._internal.common_methods_invocations import op_db
from torch.testing._internal.common_modules import module_db
from torch.utils._pytree import tree_leaves

import workbench
from workbench.common import faults
from workbench.recorder.probes import novelty
from workbench.torchapi.devices import random_state_of

UNINITIALISED = ("empty", "new_empty", "resize")
LEVELS = ("light", "full")
DEVICE = os.environ.get("WORKBENCH_DEVICE", "cpu")


def tensors_in(value):
    return [leaf for leaf in tree_leaves(value) if isinstance(leaf, torch.Tensor)]


def described(tensor, has_values):
    is_strided = tensor.layout is torch.strided and not tensor.is_nested
    dense = tensor.detach() if is_strided else tensor.detach().to_dense()
    flat = dense.resolve_conj().resolve_neg().flatten().clone(memory_format=torch.contiguous_format)
    bits = flat.view(torch.uint8).cpu().numpy().tobytes() if has_values and flat.numel() else None
    strides = tensor.stride() if is_strided else None
    return tensor.dtype, tensor.shape, strides, tensor._version, tensor.requires_grad, bits


def outcome(samples, tracing, has_values):
    torch.manual_seed(0)
    # In a frame of its own: torch's samplers read their callers' `f_locals` (see docs/limits.md).
    return noticed(*next(samples), tracing, has_values)


def noticed(run, operands, tracing, has_values):
    """All that a program could notice of one sample."""
    results, error = [], None
    with warnings.catch_warnings(record=True) as warned:
        warnings.simplefilter("always")
        with tracing:
            try:
                results = tensors_in(run())
                roots = [r for r in results if r.requires_grad and r.layout is torch.strided]
                torch.autograd.backward(roots, [torch.ones_like(root) for root in roots])
                del roots
            except Exception as raised:
                error = type(raised), str(raised)
    gradients = [t.grad for t in operands if t.is_leaf and t.grad is not None]
    facts = {
        "error": error,
        "warnings": [(w.category, str(w.message), w.filename, w.lineno) for w in warned],
        "random state": [
            random_state_of(torch.device(each)).numpy().tobytes() for each in ("cpu", DEVICE)
        ],
        "results": [described(tensor, has_values) for tensor in results],
        "operands": [described(tensor, has_values) for tensor in operands],
        "gradients": [described(tensor, has_values) for tensor in gradients],
    }
    storages = [weakref.ref(r.untyped_storage()) for r in results if torch._C._has_storage(r)]
    del results
    return facts | {"lifetimes": [storage() is None for storage in storages]}


def repeats_of(run, operands):
    """How many of a fourth round's ops are repeats, or None if its rows differ from the first's."""
    rounds = []
    with mock.patch.object(novelty, "FIRST_PASSES", 0), workbench.trace("light"):
        try:
            run()  # A lazy module makes its parameters.
            # A BatchNorm with no momentum takes it from its count of batches.
            counts = [(t, t.clone()) for t in operands if t.dtype == torch.int64 and not t.dim()]
            become_routine()
            for _ in range(4):
                for count, first in counts:
                    count.copy_(first)
                torch.manual_seed(0)
                rounds.append(one_round(run))
                if wrong_nodes(tensors_in(rounds[-1][2])):
                    return None
        except Exception:
            return 0
    return rounds[-1][1] if rounds[0][0] == rounds[-1][0] else None


def op_inputs(op, dtype):
    needs_gradient = op.supports_autograd and dtype in op.supported_backward_dtypes(DEVICE)
    return op.sample_inputs(DEVICE, dtype, requires_grad=needs_gradient and dtype.is_floating_point)


def op_samples(op, dtype, in_place, indices):
    def run(sample):
        if in_place:
            return op.inplace_variant(sample.input.clone(), *sample.args, **sample.kwargs)
        return op(sample.input, *sample.args, **sample.kwargs)

    for index, sample in enumerate(op_inputs(op, dtype)):
        if index in indices:
            yield partial(run, sample), tensors_in([sample.input, sample.args, sample.kwargs])


def module_inputs(info, training):
    options = {"device": DEVICE, "dtype": torch.float32, "requires_grad": training}
    inputs = info.module_inputs_func(info, training=training, **options)
    return [sample for sample in inputs if sample.forward_input is not None]


def module_samples(info, training, indices):
    def run(module, given, operands):
        with torch.set_grad_enabled(training):
            result = module(*given.args, **given.kwargs)
        operands.extend([*module.parameters(), *module.buffers()])  # A lazy one has them only now.
        return result

    for index, sample in enumerate(module_inputs(info, training)):
        if index in indices:
            built, given = sample.constructor_input, sample.forward_input
            module = info.module_cls(*built.args, **built.kwargs).train(training)
            operands = tensors_in([given.args, given.kwargs])
            yield partial(run, module, given, operands), operands


def entries(chance, most):
    """Each one's name, the indices of its chosen samples, and a way to make those anew."""

    def some(count):
        return set(chance.sample(range(count), min(count, most)))

    for op in op_db:
        supported = op.supported_dtypes(DEVICE)
        dtype = next((d for d in (torch.float32, torch.int64) if d in supported), None)
        indices = some(sum(1 for _ in op_inputs(op, dtype)) if dtype else 0)
        for in_place in {False, bool(op.inplace_variant)}:
            name = op.formatted_name + "_" * in_place
            yield name, indices, partial(op_samples, op, dtype, in_place, indices)
    for info, training in itertools.product(module_db, (True, False)):
        name = f"{info.name}.{'train' if training else 'eval'}"
        indices = some(len(module_inputs(info, training)))
        yield name, indices, partial(module_samples, info, training, indices)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--most", type=int, default=sys.maxsize, help="samples of each entry")
    most = parser.parse_args().most
    torch.set_num_threads(1)
    torch.set_warn_always(True)
    torch.use_deterministic_algorithms(DEVICE != "cpu", warn_only=True)
    warnings.simplefilter("ignore")
    gc.freeze()
    count = differences = repeated = 0
    for name, indices, make_samples in entries(random.Random(0), most):
        has_values = not name.startswith(UNINITIALISED)
        # Samples may share tensors, so each way has its own, and runs them all.
        first, second, in_a_loop, cast, *own = (make_samples() for _ in range(4 + len(LEVELS)))
        for index in sorted(indices):
            count += 1
            plain = outcome(first, contextlib.nullcontext(), has_values)
            again = outcome(second, contextlib.nullcontext(), has_values)
            repeatable = [aspect for aspect in plain if plain[aspect] == again[aspect]]
            if unsteady := [aspect for aspect in plain if aspect not in repeatable]:
                print(f"{name}[{index}] differs from itself, untraced: {', '.join(unsteady)}")
            for level, samples in zip(LEVELS, own, strict=True):
                traced = outcome(samples, workbench.trace(level), has_values)
                apart = [aspect for aspect in repeatable if plain[aspect] != traced[aspect]]
                if apart or faults.first_fault:
                    differences += 1
                    what = ", ".join(apart) or "an internal error"
                    print(f"{name}[{index}] at the {level} level: {what}", flush=True)
                    faults.first_fault = None
            torch.manual_seed(0)
            repeats = repeats_of(*next(in_a_loop))
            repeated += bool(repeats)
            run, operands = next(cast)
            under_autocast = repeats_of(torch.autocast(DEVICE)(run), operands)
            if None in (repeats, under_autocast) or faults.first_fault:
                differences += 1
                print(f"{name}[{index}] is logged otherwise as a repeat", flush=True)
                faults.first_fault = None
    print(f"{count:,} samples, {repeated:,} with repeats, {differences:,} differences")
    return int(differences > 0)


if __name__ == "__main__":
    sys.exit(main())
