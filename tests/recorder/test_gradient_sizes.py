import pytest
import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

import workbench
from workbench.record.training import GradientState
from workbench.recorder.values import ValueReader


def steps_of(trace):
    return list(trace._tracing.recording().gradient_norms.values())


def by_name(step):
    return {
        f"{leaf.owner.path}.{leaf.owner.attribute}": gradient
        for leaf, gradient in zip(step.leaves, step.gradients, strict=True)
        if leaf.owner
    }


@pytest.mark.parametrize(
    ("values", "dtype", "state", "norm"),
    [
        ([3, 4], torch.float32, "MEASURED", 5),
        ([3e4, 6e4, 6e4], torch.float16, "MEASURED", 9e4),
        ([3 + 4j], torch.complex64, "MEASURED", 5),
        ([3e-100, 4e-100], torch.float64, "MEASURED", 5e-100),
        ([0, -0.0], torch.float32, "ZERO", 0),
        ([1, torch.nan], torch.float32, "NONFINITE", 0),
        ([-torch.inf, 1], torch.bfloat16, "NONFINITE", 0),
        ([1e-30, -2e-30], torch.float32, "BEYOND_RANGE", 2e-30),
        ([1e30, -2e30], torch.float32, "BEYOND_RANGE", 2e30),
        ([], torch.float32, "UNMEASURED", 0),
    ],
)
def test_tiny_is_not_zero_and_huge_is_not_infinite(values, dtype, state, norm):
    leaf = torch.zeros(len(values), dtype=dtype, requires_grad=True)
    with workbench.trace() as trace:
        leaf.clone().backward(torch.tensor(values, dtype=dtype))
    ((gradient,),) = [step.gradients for step in steps_of(trace)]
    assert (gradient.state, gradient.norm) == (
        GradientState[state],
        pytest.approx(norm, rel=1e-3, abs=0),
    )


@pytest.mark.parametrize("count", [1, 64, 65, 1023, 1024, 1025, 5000, 3_000_001])
def test_a_norm_counts_every_element_of_a_slice_and_no_other(count):
    values = torch.rand(count + 6, generator=torch.Generator().manual_seed(count)) + 1
    values[:3] = values[-3:] = torch.nan
    inner, reader = values[3:-3], ValueReader()
    assert reader.norm(inner) == pytest.approx(inner.double().norm().item(), rel=1e-4)
    for index in {0, count // 4, count // 2, count - 1 - count // 4, count - 1}:
        spoiled = inner.clone()
        spoiled[index] = torch.inf
        assert reader.norm(spoiled) is None


@pytest.mark.parametrize("reentrant", [True, False])
def test_norms_are_those_of_grad_with_sparse_frozen_and_checkpointed_parameters(reentrant):
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.table, self.head = nn.Embedding(4, 2, sparse=True), nn.Linear(2, 1)
            self.head.bias.requires_grad_(False)

        def forward(self, tokens):
            return checkpoint(self.head, self.table(tokens), use_reentrant=reentrant).sum()

    model = Model()
    with workbench.trace() as trace:
        for _ in range(2):
            model(torch.tensor([1, 1, 3])).backward()
    _, last = steps_of(trace)
    assert len(last.leaves) == 2
    assert {name: gradient.norm for name, gradient in by_name(last).items()} == {
        name: pytest.approx(parameter.grad.to_dense().norm().item())
        for name, parameter in model.named_parameters()
        if parameter.requires_grad
    }


def test_an_old_grad_does_not_hide_a_missing_one_and_an_idle_model_is_left_out():
    model, idle = nn.Sequential(nn.PReLU(), nn.PReLU()), nn.Linear(1, 1)
    idle(torch.ones(1))
    with workbench.trace() as trace:
        model(-torch.ones(1)).backward()
        model[1](model[0](-torch.ones(1)).detach()).backward()
    states = [
        {name: g.state.value for name, g in by_name(step).items()} for step in steps_of(trace)
    ]
    assert states == [
        {"0.weight": "measured", "1.weight": "measured"},
        {"0.weight": "missing", "1.weight": "measured"},
    ]


def test_the_users_dispatch_mode_sees_none_of_our_ops():
    def ops_seen():
        seen = []

        class Logging(TorchDispatchMode):
            def __torch_dispatch__(self, func, types, args=(), kwargs=None):
                seen.append(func)
                return func(*args, **(kwargs or {}))

        with Logging():
            torch.ones(2, requires_grad=True).exp().sum().backward()
        return seen

    untraced = ops_seen()
    with workbench.trace():
        assert ops_seen() == untraced


def test_the_steps_kept_are_bounded_by_the_buffer():
    workbench.configure(buffer_mb=1)
    with workbench.trace() as trace:
        for _ in range(300):
            torch.ones(1, requires_grad=True).exp().backward()
    numbers = [step.number for step in steps_of(trace)]
    assert numbers[-1] == 300
    assert 10 < len(numbers) < 100


def test_a_model_that_ran_before_the_trace_is_not_listed_as_missing():
    earlier, model = torch.nn.Linear(2, 2), torch.nn.Linear(2, 1)
    with workbench.trace("light"):
        earlier(torch.ones(2))
        with workbench.trace() as trace:
            model(torch.ones(2)).sum().backward()
    (step,) = trace._tracing.recording().gradient_norms.values()
    assert [leaf.tensor.shape for leaf in step.leaves] == [(1, 2), (1,)]


def test_the_norm_is_of_all_that_went_into_grad():
    once, twice, hooked, kept = leaves = [torch.ones(4, requires_grad=True) for _ in range(4)]
    hooked.register_hook(lambda gradient: gradient * 10)
    kept.grad = torch.ones(4)
    with workbench.trace() as trace:
        (once * 2 + twice * 3 + twice.exp() + hooked * 4 + kept * 5).sum().backward()
    (step,) = steps_of(trace)
    norms = sorted(gradient.norm for gradient in step.gradients)
    assert norms == pytest.approx(sorted(leaf.grad.norm().item() for leaf in leaves))


def test_gradients_of_every_sort_are_measured_in_one_pass(level):
    values = [[3.0, 4.0], [0.0, 0.0], [1.0, torch.nan], [1e-30, -2e-30], [6.0, 8.0]]
    gradients = [*map(torch.tensor, values), torch.tensor([5.0, 12.0], dtype=torch.float64)]
    leaves = [torch.zeros_like(each, requires_grad=True) for each in gradients]
    with workbench.trace(level) as trace:
        torch.autograd.backward([each.clone() for each in leaves], gradients)
    (step,) = steps_of(trace)
    found = {leaf.tensor.identity: g for leaf, g in zip(step.leaves, step.gradients, strict=True)}
    assert [(found[id(each)].state.name, found[id(each)].norm) for each in leaves] == [
        ("MEASURED", 5),
        ("ZERO", 0),
        ("NONFINITE", 0),
        ("BEYOND_RANGE", pytest.approx(2e-30, rel=1e-6, abs=0)),
        ("MEASURED", 10),
        ("MEASURED", 13),
    ]


def test_a_parameter_that_moves_is_listed_as_it_now_is(level):
    model, seen = nn.Sequential(nn.Linear(2, 1, bias=False)), []
    changes = [lambda: model.append(nn.Sequential(model.pop(0))), model.double, lambda: None]
    with workbench.trace(level) as trace:
        for change in changes:
            model(torch.ones(2, dtype=next(model.parameters()).dtype)).sum().backward()
            (leaf,) = steps_of(trace)[-1].leaves
            seen.append((leaf.owner.path, leaf.tensor.dtype))
            change()
    assert seen == [("0", "float32"), ("0.0", "float32"), ("0.0", "float64")]


def test_so_is_one_whose_module_moves_into_its_neighbour(level):
    model, paths = nn.Sequential(), []
    model.first, model.second = nn.Sequential(), nn.Linear(2, 1, bias=False)
    with workbench.trace(level) as trace:
        for has_moved in (False, True):
            if has_moved:
                model.first.second = model.second
                del model.second
            model(torch.ones(2)).sum().backward()
            paths += [leaf.owner.path for leaf in steps_of(trace)[-1].leaves]
    assert paths == ["second", "first.second"]
