"""Run PyTorch's own OpInfo and ModuleInfo samples traced and untraced, and print what differs.

A program of its own, since importing those databases changes torch's global settings.
"""

import argparse
import contextlib
import gc
import itertools
import random
import sys
import warnings
import weakref
from functools import partial

import torch
from torch.testing._internal.common_methods_invocations import op_db
from torch.testing._internal.common_modules import module_db
from torch.utils._pytree import tree_leaves

import workbench
from workbench.capture import faults

UNINITIALISED = ("empty", "new_empty", "resize")


def tensors_in(value):
    return [leaf for leaf in tree_leaves(value) if isinstance(leaf, torch.Tensor)]


def described(tensor, has_values):
    is_strided = tensor.layout is torch.strided and not tensor.is_nested
    dense = tensor.detach() if is_strided else tensor.detach().to_dense()
    flat = dense.resolve_conj().resolve_neg().flatten().clone(memory_format=torch.contiguous_format)
    bits = flat.view(torch.uint8).numpy().tobytes() if has_values and flat.numel() else None
    strides = tensor.stride() if is_strided else None
    return tensor.dtype, tensor.shape, strides, tensor._version, tensor.requires_grad, bits


def outcome(prepare, tracing, has_values):
    """All that a program could notice of one sample."""
    torch.manual_seed(0)
    run, operands = prepare()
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
        "random state": torch.get_rng_state().numpy().tobytes(),
        "results": [described(tensor, has_values) for tensor in results],
        "operands": [described(tensor, has_values) for tensor in operands],
        "gradients": [described(tensor, has_values) for tensor in gradients],
    }
    storages = [weakref.ref(r.untyped_storage()) for r in results if torch._C._has_storage(r)]
    del results
    return facts | {"lifetimes": [storage() is None for storage in storages]}


def op_inputs(op, dtype):
    needs_gradient = op.supports_autograd and dtype in op.supported_backward_dtypes("cpu")
    return op.sample_inputs("cpu", dtype, requires_grad=needs_gradient and dtype.is_floating_point)


def op_sample(op, dtype, index, in_place):
    sample = next(itertools.islice(op_inputs(op, dtype), index, None))

    def run():
        if in_place:
            return op.inplace_variant(sample.input.clone(), *sample.args, **sample.kwargs)
        return op(sample.input, *sample.args, **sample.kwargs)

    return run, tensors_in([sample.input, sample.args, sample.kwargs])


def module_inputs(info, training):
    options = {"device": "cpu", "dtype": torch.float32, "requires_grad": training}
    return info.module_inputs_func(info, training=training, **options)


def module_sample(info, training, index):
    sample = module_inputs(info, training)[index]
    built, given = sample.constructor_input, sample.forward_input
    module = info.module_cls(*built.args, **built.kwargs).train(training)
    operands = tensors_in([given.args, given.kwargs])

    def run():
        with torch.set_grad_enabled(training):
            result = module(*given.args, **given.kwargs)
        operands.extend([*module.parameters(), *module.buffers()])  # A lazy one has them only now.
        return result

    return run, operands


def samples(chance, most):
    def some(count):
        return chance.sample(range(count), min(count, most))

    for op in op_db:
        supported = op.supported_dtypes("cpu")
        dtype = next((d for d in (torch.float32, torch.int64) if d in supported), None)
        count = sum(1 for _ in op_inputs(op, dtype)) if dtype else 0
        for index, in_place in itertools.product(some(count), {False, bool(op.inplace_variant)}):
            name = op.formatted_name + "_" * in_place
            yield f"{name}[{index}]", partial(op_sample, op, dtype, index, in_place)
    for info, training in itertools.product(module_db, (True, False)):
        inputs = module_inputs(info, training)
        for index in some(len(inputs)):
            if inputs[index].forward_input is not None:
                name = f"{info.name}.{'train' if training else 'eval'}[{index}]"
                yield name, partial(module_sample, info, training, index)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--most", type=int, default=sys.maxsize, help="samples of each entry")
    most = parser.parse_args().most
    torch.set_num_threads(1)
    torch.set_warn_always(True)
    warnings.simplefilter("ignore")
    gc.freeze()
    count = differences = 0
    for name, prepare in samples(random.Random(0), most):
        has_values = not name.startswith(UNINITIALISED)
        plain = outcome(prepare, contextlib.nullcontext(), has_values)
        count += 1
        for level in ("light", "full"):
            traced = outcome(prepare, workbench.trace(level), has_values)
            apart = [aspect for aspect in plain if plain[aspect] != traced[aspect]]
            if apart:  # Some kernels do not agree with themselves.
                again = outcome(prepare, contextlib.nullcontext(), has_values)
                apart = [aspect for aspect in apart if plain[aspect] == again[aspect]]
            if apart or faults.first_fault:
                differences += 1
                print(f"{name} at the {level} level: {', '.join(apart) or 'an internal error'}")
                faults.first_fault = None
    print(f"{count:,} samples, {differences:,} differences")
    return int(differences > 0)


if __name__ == "__main__":
    sys.exit(main())
