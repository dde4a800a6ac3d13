"""A bug on either side of a call whose inside is not seen, or that no replay can run."""

import ctypes
import warnings
import weakref
from functools import partial

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from support import (
    assert_located,
    evidence,
    findings_of,
    in_backward,
    in_forward,
    silent_finding_of,
)
from torch import nn

import workbench
from workbench.memory.heap import Heap
from workbench.recorder.probes import tape


class Kernel(torch.autograd.Function):
    """It copies its input as Triton would, with no call that a mode sees."""

    @staticmethod
    def forward(ctx, x, then):
        result = torch.empty_like(x)
        ctypes.memmove(result.data_ptr(), x.data_ptr(), x.nbytes)
        return then(result)

    @staticmethod
    def backward(ctx, incoming):
        return incoming, None


class IntoZeros(Kernel):
    @staticmethod
    def forward(ctx, x, then):
        result = torch.zeros_like(x)
        ctypes.memmove(result.data_ptr(), x.data_ptr(), x.nbytes)
        then(result)
        return result


class InNumPy(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return torch.from_numpy(x.detach().numpy() * 2)

    @staticmethod
    def backward(ctx, incoming):
        return incoming * 2


class Tagged(torch.Tensor):
    pass


@torch.library.custom_op("workbench_tests::doubled", mutates_args=())
def doubled(x: torch.Tensor) -> torch.Tensor:
    return x * 2


doubled.register_autograd(lambda _, incoming: incoming * 2)


def scripted():
    with warnings.catch_warnings(action="ignore"):
        return torch.jit.script(nn.Linear(3, 3))


def with_many_draws(x):
    for _ in range(600):
        x = x + F.dropout(x, 0.1) * 1e-3
    return x


def as_nested(x):
    return (torch.nested.nested_tensor_from_jagged(x, torch.tensor([0, 1, 4])) * 2).values()


CALLS = {
    "kernel": lambda: lambda x: Kernel.apply(x, lambda y: y),
    "kernel, then torch": lambda: lambda x: Kernel.apply(x, torch.neg),
    "kernel, into zeros": lambda: lambda x: IntoZeros.apply(x, id),
    "kernel, declared": lambda: (
        lambda x: IntoZeros.apply(x, torch.autograd.graph.increment_version)
    ),
    "two kernels": lambda: lambda x: Kernel.apply(Kernel.apply(x, torch.neg) * 2, torch.neg),
    "NumPy": lambda: InNumPy.apply,
    "custom op": lambda: doubled,
    "TorchScript": scripted,
    "vmap": lambda: torch.vmap(torch.sin),
    "jvp": lambda: lambda x: torch.func.jvp(torch.sin, (x,), (x,))[1],
    "sparse": lambda: partial(torch.sparse.mm, torch.eye(4).to_sparse()),
    "sparse, made in the step": lambda: lambda x: torch.sparse.mm(torch.eye(4).to_sparse(), x),
    "nested": lambda: as_nested,
    "subclass": lambda: lambda x: x.as_subclass(Tagged) * 2,
    "many draws": lambda: with_many_draws,
}


@pytest.mark.parametrize("level", ["light", "full"])
@pytest.mark.parametrize("last_op", [in_forward, in_backward])
@pytest.mark.parametrize("is_before", [True, False], ids=["before", "after"])
@pytest.mark.parametrize("name", CALLS)
def test_a_late_nan_gets_its_line(name, is_before, last_op, level, routine, readings):
    call, weight = CALLS[name](), torch.ones(4, 3, requires_grad=True)

    def program():
        for is_bad in (False, False, True):
            if is_before:
                (call(last_op(weight * 1, is_bad)) * 2).sum().backward()
            else:
                last_op(call(weight * 1), is_bad).sum().backward()

    finding = silent_finding_of(program, level)
    assert (finding.kind, "@cause" in finding.cause.source) == ("nonfinite", True)


@torch.library.custom_op("workbench_tests::root", mutates_args=())
def root(x: torch.Tensor) -> torch.Tensor:
    return x.sqrt()


root.register_autograd(
    lambda ctx, incoming: incoming / 2 / ctx.saved_tensors[0],
    setup_context=lambda ctx, inputs, output: ctx.save_for_backward(output),
)


def plain_root(x):
    return x.sqrt()


def scripted_root():
    with warnings.catch_warnings(action="ignore"):
        function = torch.jit.script(plain_root)
    return lambda x: function(x)  # @cause


ROOTS = {
    "custom op": lambda: lambda x: root(x),  # @cause
    "TorchScript": scripted_root,
    "vmap": lambda: torch.vmap(lambda row: row.sqrt()),  # @cause
}


@pytest.mark.parametrize("name", ROOTS)
def test_a_late_nan_from_its_own_backward_gets_its_line(name, level):
    call, weight = ROOTS[name](), torch.ones(4, 3, requires_grad=True)

    def program():
        for factor in (1, 1, 1, 0):
            call(weight * factor).sum().backward()

    assert_located(silent_finding_of(program, level), "nonfinite")


def with_a_late_nan_from(hook):
    weight = torch.ones(4, 3, requires_grad=True)
    for factor in (1, 1, 0):
        hidden = weight * 2
        hidden.register_hook(hook)  # @hook
        (hidden * factor).sum().backward()


def test_a_division_in_a_librarys_hook_is_read(routine):
    hook = partial(torch.Tensor.__rdiv__, other=1)
    finding = silent_finding_of(partial(with_a_late_nan_from, hook), "light")
    assert "div in a hook made inf" in finding.message and finding.certain


def test_a_hook_that_is_not_read_is_the_suspect(routine):
    hook = partial(F.normalize, eps=0.0)
    finding = silent_finding_of(partial(with_a_late_nan_from, hook), "light")
    assert "@hook" in evidence(finding, "suspect").place.source and not finding.certain
    assert "full level" not in str(finding)


def test_a_hook_on_one_element_is_a_suspect_at_its_own_line(routine):
    def to_unit_size(gradient):
        return gradient / gradient.abs()  # @division

    def program():
        scale = torch.ones((), requires_grad=True)
        scale.register_hook(to_unit_size)
        for factor in (1, 1, 0):
            (scale * factor).backward()

    finding = silent_finding_of(program, "light")
    assert "@division" in finding.evidence[0].place.source and not finding.certain


def test_a_hook_that_writes_a_gradient_through_numpy_is_the_suspect(routine):
    def to_unit_size(weight):
        with np.errstate(invalid="ignore"):
            weight.grad.numpy()[:] /= float(weight.grad.norm())

    def program():
        weight = torch.ones(3, requires_grad=True)
        weight.register_post_accumulate_grad_hook(to_unit_size)  # @hook
        for factor in (1, 1, 0):
            weight.grad = None
            (weight * factor).sum().backward()

    finding = silent_finding_of(program, "light")
    in_the_hook, added = (row.place.source for row in finding.evidence if row.label == "suspect")
    assert ".numpy()" in in_the_hook and "@hook" in added
    assert "full level" not in str(finding)


def cut_by_detach(y):
    return y.detach()  # @cause


def cut_by_round(y):
    return y.round()  # @cause


@pytest.mark.parametrize("cut", [cut_by_detach, cut_by_round, torch.cos])
@pytest.mark.parametrize("name", CALLS)
def test_a_cut_after_it_is_named(name, cut, level):
    def program():
        call, layer, bias = CALLS[name](), nn.Linear(3, 3), torch.ones(3, requires_grad=True)
        optimizer = torch.optim.SGD([*layer.parameters(), bias], lr=0.01)
        for _ in range(4):
            optimizer.zero_grad()
            (cut(call(layer(torch.ones(4, 3)))) + bias).square().sum().backward()
            optimizer.step()

    if cut is torch.cos:
        assert findings_of(program, level) == []
    else:
        assert_located(silent_finding_of(program, level), "detached-graph")


def test_a_kernels_buffer_is_not_called_uninitialised(level, readings):
    def program():
        x = torch.full((3,), torch.nan).detach().numpy()
        weight = torch.ones(3, requires_grad=True)

        class Filling(Kernel):
            @staticmethod
            def forward(ctx, given, _):
                result = torch.empty_like(given)
                ctypes.memmove(result.data_ptr(), x.ctypes.data, x.nbytes)
                return result

        (Filling.apply(weight, None) * 2).sum().backward()  # @cause

    finding = silent_finding_of(program, level)
    assert "@cause" in finding.cause.source
    assert "Filling" in finding.evidence[0].detail and "Initialise" not in finding.fix.message


@pytest.mark.parametrize("is_kept", [True, False])
def test_a_value_after_a_kernel_is_the_programs_or_none(is_kept):
    weight = torch.tensor([1.0, 2.0, 3.0], requires_grad=True)
    with workbench.trace() as trace:
        kept = Kernel.apply(weight * 1, torch.neg)
        kept.exp().sum().backward()
    op = next(op for op in trace.ops if op.name == "exp")
    if is_kept:
        assert torch.equal(trace.value(op), weight.detach().neg().exp())
    else:
        del kept
        with pytest.raises(ValueError, match=r"Kernel\.apply .* cannot be repeated"):
            trace.value(op)


def test_results_give_way_to_inputs_and_to_later_results(routine, monkeypatch):
    monkeypatch.setattr(tape, "MOST_HELD_BYTES", 2000)
    hidden, storages = torch.ones(100, requires_grad=True), []
    with workbench.trace("light"):
        for _ in range(10):
            hidden = doubled(hidden)
            storages.append(weakref.ref(hidden.untyped_storage()))
        hidden = hidden + torch.ones(100)
        held = [each() is not None for each in storages]
        hidden.sum().backward()
        assert not any(each() for each in storages)
    assert held == [False] * 6 + [True] * 4


def test_what_is_held_sets_off_no_search_of_the_whole_heap(routine, monkeypatch):
    searches = []
    monkeypatch.setattr(Heap, "search_everything", lambda heap: searches.append(heap))
    layer, x = nn.Linear(4, 400), torch.ones(200, 4)
    with workbench.trace("light") as trace:
        layer(x).sum().backward()
        for _ in range(300):
            (doubled(layer(x)) * torch.ones(200, 400)).sum().item()
    assert (searches, trace.findings) == ([], [])


def run_compiled(before=None, inside=None, after=None):
    torch.compiler.reset()
    model = nn.Sequential(nn.Linear(3, 3), nn.BatchNorm1d(3))
    shift = torch.ones(3, requires_grad=True)

    def forward(x, kept):
        return inside(model(x), kept) if inside else model(x)

    compiled = torch.compile(forward, backend="aot_eager")
    for is_bad in (False, False, True):
        x = torch.randn(4, 3) + (before(shift, is_bad) if before else 0)
        loss = (after or (lambda y, _: y * 2))(compiled(x, torch.tensor(1.0 - is_bad)), is_bad)
        del x
        loss.sum().backward()


@pytest.fixture
def without_cuda_graphs(monkeypatch):
    """Another test's `torch.compiler` call may have imported them."""
    monkeypatch.setattr("workbench.torchapi.modes.may_use_cuda_graphs", lambda: False)


@pytest.mark.parametrize("where", ["before", "after"])
@pytest.mark.parametrize("last_op", [in_forward, in_backward])
def test_a_late_nan_beside_compiled_code_gets_its_line(
    where, last_op, routine, without_cuda_graphs
):
    finding = silent_finding_of(lambda: run_compiled(**{where: last_op}), "light")
    assert_located(finding, "nonfinite", certain=last_op is in_forward)


@pytest.mark.parametrize(
    ("inside", "label"),
    [
        (lambda y, kept: (y.abs() + 200 * kept - 99).log(), "born"),
        (lambda y, kept: (y.square() * kept + kept).sqrt(), "suspect"),
    ],
)
def test_a_late_nan_in_compiled_code_names_the_region(inside, label, routine, without_cuda_graphs):
    finding = silent_finding_of(lambda: run_compiled(inside=inside), "light")
    assert "def forward" in evidence(finding, label).place.source
    assert finding.certain is (label == "born")
    assert "force_eager" in finding.notes[-1] and "full level" not in str(finding)
    assert "empty" not in finding.message


@pytest.mark.parametrize("level", ["light", "full"])
@pytest.mark.parametrize("make", [torch.empty_like, torch.zeros_like])
def test_a_spike_inside_a_kernel_is_its_functions(make, level, readings):
    class Scaling(Kernel):
        @staticmethod
        def forward(ctx, x, factor):
            result, scaled = make(x), x.detach().numpy() * factor
            ctypes.memmove(result.data_ptr(), scaled.ctypes.data, x.nbytes)
            return result

    def program():
        layer = nn.Linear(3, 3)
        for step in range(25):
            layer.zero_grad()
            y = Scaling.apply(layer(torch.randn(4, 3)), 1e6 if step == 24 else 1.0)  # @cause
            (y - 1).square().mean().backward()

    finding = silent_finding_of(program, level)
    assert finding.kind == "exploding-gradient" and "@cause" in finding.cause.source, str(finding)
