"""A bug under a transform or a dispatch mode has the line of the function that they run."""

from functools import partial

import numpy as np
import pytest
import torch
from checks.programs import HEAD, Runner, applied, saving_copies
from support import (
    assert_located,
    both_ways,
    finding_of,
    findings_of,
    in_backward,
    in_forward,
    leaf,
    silent_finding_of,
    train,
)
from torch import func, nn, vmap
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts
from torch.utils.flop_counter import FlopCounterMode

import workbench

WRITES = {
    "to its own result": ("y = row.exp()  # @node\n    y += 1  # @cause\n    return y", ""),
    "by a flag": ("y = row.exp()  # @node\n    return F.relu(y, inplace=True)  # @cause", ""),
    "to an item": ("y = row.exp()  # @node\n    y[0] = 2  # @cause\n    return y", ""),
    "to its argument": ("y = row * row  # @node\n    row += 1  # @cause\n    return y", ""),
    "through a view": (
        "y = row.exp()  # @node\n    v = y[1:]\n    v *= 2  # @cause\n    return y",
        "",
    ),
    "to the results": ("return row.exp()  # @node", "ys += 1  # @cause"),
    "to the batch": ("return row.sin()  # @node", "x += 1  # @cause"),
}


@pytest.mark.parametrize("name", WRITES)
def test_a_write_is_named_and_its_edit_keeps_the_gradient(name, level, tmp_path):
    body, after = WRITES[name]
    source = f"""{HEAD}
def f(row):
    {body}
w = torch.randn(4, 3, requires_grad=True)
x = w * 2
x.mul_(2)
ys = torch.vmap(f)(x)
{after}
(ys * x).sum().backward()
result = w.grad
"""
    runner = Runner(tmp_path)
    (finding,) = runner.findings(source, level)
    assert_located(finding, "inplace-mutation", node=True)
    with saving_copies():
        expected = runner.result(source)
    torch.testing.assert_close(runner.result(applied(source, finding.fix.rewrite)), expected)


def test_a_freed_graph_has_its_line(level):
    def program():
        y = vmap(lambda row: row.exp())(leaf(4, 3))  # @node
        y.sum().backward()
        y.mean().backward()

    assert "@node" in finding_of(program, level).node.place.source


def test_dead_units(level):
    layer = nn.Linear(3, 3)
    model = vmap(lambda row: (layer(row) - 100).relu())  # @cause

    def program():
        train(lambda: (model(torch.randn(4, 3)) + 1).square().mean(), layer.parameters(), 12)

    assert_located(silent_finding_of(program, level), "zero-gradient")


def adapted(model):
    weights = dict(model.named_parameters())

    def task(x):
        slopes = func.grad(lambda own: func.functional_call(model, own, x).square().mean())(weights)
        return func.functional_call(model, {k: weights[k] - 0.1 * slopes[k] for k in weights}, x)

    return task


def guarded_root(model):
    def root(x):
        y = model(x)
        y[0] = 0
        return torch.where(y > 0, y, 0.0).sqrt()

    return root


@pytest.mark.parametrize("use", [lambda model: model, adapted, guarded_root])
def test_correct_training_draws_no_alarm(use, level):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(3, 8), nn.ReLU(inplace=True), nn.Linear(8, 3))
    mapped = vmap(use(model))

    def program():
        train(lambda: mapped(torch.randn(16, 3)).square().mean(), model.parameters(), 20)

    assert findings_of(program, level) == []


def selectively_checkpointed(function):
    contexts = partial(create_selective_checkpoint_contexts, [torch.ops.aten.addmm.default])
    return lambda h: checkpoint(function, h, use_reentrant=False, context_fn=contexts)


def with_its_tangent(function):
    return lambda h: func.jvp(function, (h,), (torch.ones_like(h),))[0]


def counted(function):
    def run(h):
        with FlopCounterMode(display=False):
            return function(h)

    return run


def spike(h, is_bad):
    return h * (1e6 if is_bad else 1)  # @cause


def cut(h, is_bad):
    return h.detach()  # @cause


@pytest.mark.parametrize("level", ["light", "full"])
@pytest.mark.parametrize("wrap", [vmap, with_its_tangent, selectively_checkpointed, counted])
@pytest.mark.parametrize(
    ("bug", "kind"),
    [
        (in_forward, "nonfinite"),
        (in_backward, "nonfinite"),
        (spike, "exploding-gradient"),
        (cut, "detached-graph"),
    ],
)
def test_a_late_bug_under_a_transform_or_a_dispatch_mode(bug, kind, wrap, level, readings):
    body, head = nn.Linear(3, 3), nn.Linear(3, 1)
    optimizer = torch.optim.SGD([*body.parameters(), *head.parameters()], lr=0.01)
    with workbench.trace(level) as trace:
        for step in range(22):
            optimizer.zero_grad()
            inner = wrap(partial(bug, is_bad=step == 21))
            head(inner(body(torch.randn(4, 3))).float()).square().mean().backward()
            optimizer.step()
    (finding,) = trace.findings
    assert_located(finding, kind)


@pytest.mark.parametrize("level", ["light", "full"])
@pytest.mark.parametrize("bug", [in_forward, in_backward])
def test_a_late_nan_in_per_sample_gradients(bug, level, readings):
    def loss(weight, sample, is_bad):
        return bug(sample @ weight, is_bad).sum()

    weight, per_sample = torch.randn(3, 3), vmap(func.grad(loss), (None, 0, None))
    with workbench.trace(level) as trace:
        for step in range(22):
            weight = weight - 0.01 * per_sample(weight, torch.randn(4, 3), step == 21).mean(0)
    (finding,) = trace.findings
    assert_located(finding, "nonfinite")


def test_a_nan_in_a_later_sample_is_not_said_to_be_born_under_vmap(level, readings):
    layer, batch = nn.Linear(3, 3), torch.from_numpy(np.array([[1, 1, 1], [1, np.nan, 1]], "f"))
    finding = silent_finding_of(lambda: vmap(layer)(batch).sum().backward(), level)
    assert "holds nan" in finding.message, finding


def test_a_dispatch_mode_sees_none_of_those_reads(level):
    class Listing(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            seen.append(function)
            return function(*args, **(kwargs or {}))

    def program():
        seen.clear()
        with Listing():
            vmap(torch.log)(leaf(4, 3) - 9).sum().backward()
        return list(seen)

    seen = []
    untraced, traced = both_ways(program, level)
    assert traced == untraced


@pytest.mark.parametrize("wrap", [with_its_tangent, lambda f: lambda h: vmap(f)(h[None])])
def test_going_into_a_transform_is_no_cut(wrap, level):
    layer = nn.Linear(3, 3)
    optimizer = torch.optim.SGD(layer.parameters(), lr=0.01)
    with workbench.trace(level) as trace:
        for _ in range(6):
            wrap(torch.sin)(layer(torch.randn(4, 3))).sum().backward()
            optimizer.zero_grad()
            optimizer.step()
    assert [each.kind for each in trace.findings] == ["unapplied-gradient"]
