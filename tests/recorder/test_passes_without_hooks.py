"""Late in a run, a graph with no new layout gets hooks on its custom nodes alone."""

import contextlib
import threading

import pytest
import torch
from support import assert_located, both_ways, evidence, in_backward, in_forward, leaf
from torch import nn
from torch.utils.checkpoint import checkpoint

import workbench

STEPS = 46


class Scaling(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, divisor):
        ctx.divisor = divisor
        return x * 2

    @staticmethod
    def backward(ctx, grad):
        return grad * 2 / ctx.divisor, None  # @backward


def loop(last_op=lambda y, _: y, divisor=1.0, wrap=lambda layer, x: layer(x), rows=lambda _: 3):
    model = nn.ModuleList([nn.Linear(4, 4), nn.Linear(4, 4)])
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    for step in range(1, STEPS + 1):
        optimizer.zero_grad()
        is_bad = step == STEPS

        def first(x, is_bad=is_bad):
            return Scaling.apply(model[0](x), divisor if is_bad else 1.0)  # @node

        last_op(model[1](wrap(first, leaf(rows(step), 4)).tanh()), is_bad).mean().backward()
        optimizer.step()
    return model


def traced(program):
    with contextlib.suppress(RuntimeError), workbench.trace("light") as trace:
        model = program()  # noqa: F841
    recording = trace._tracing.subject()[1]
    last = [each for each in recording.backwards.values() if not each.is_nested][-1]
    ran = {node.name for node in recording.nodes.values() if (node.run_id or 0) > last.id}
    return trace.findings, ran


WRAPS = [
    lambda layer, x: layer(x),
    lambda layer, x: checkpoint(layer, x, use_reentrant=True),
    lambda layer, x: checkpoint(layer, x, use_reentrant=False),
]


@pytest.mark.parametrize("wrap", WRAPS)
def test_a_steady_loop_has_no_other_hooks_and_the_same_results(wrap):
    findings, ran = traced(lambda: loop(wrap=wrap))
    assert findings == [] and ran - {"CheckpointFunctionBackward"} == {"ScalingBackward"}
    untraced, own = both_ways(lambda: [p.tolist() for p in loop(wrap=wrap).parameters()], "light")
    assert untraced == own


def test_a_new_layout_brings_them_back():
    _, ran = traced(lambda: loop(rows=lambda step: 1 if step == STEPS else 3))
    assert "TanhBackward0" in ran


@pytest.mark.parametrize("wrap", WRAPS)
def test_a_nan_in_the_custom_backward(wrap, readings):
    (finding,), ran = traced(lambda: loop(divisor=0.0, wrap=wrap))
    assert "TanhBackward0" not in ran
    assert (finding.kind, finding.node.name) == ("nonfinite", "ScalingBackward")
    assert "@node" in finding.cause.source


@pytest.mark.parametrize("last_op", [in_forward, in_backward])
def test_a_nan_elsewhere(last_op, readings):
    (finding,), ran = traced(lambda: loop(last_op))
    assert "TanhBackward0" not in ran
    assert finding.kind == "nonfinite" and "@cause" in finding.cause.source


def test_a_builtin_node_that_fails():
    def last_op(y, is_bad):
        first, second = y.exp(), y.exp()  # @node
        [second, first][is_bad].add_(1)  # @cause
        return first

    (finding,), ran = traced(lambda: loop(last_op))
    assert "TanhBackward0" not in ran
    assert_located(finding, "inplace-mutation", node=True)


def test_a_context_that_outlives_its_graph():
    kept = []

    class Keeping(Scaling):
        @staticmethod
        def forward(ctx, x, divisor):
            kept.append(ctx)
            return Scaling.forward(ctx, x, divisor)

    def last_op(y, _):
        Keeping.apply(y, 1.0).sum()
        return y

    assert traced(lambda: loop(last_op)) == ([], {"ScalingBackward"})


def test_nodes_that_another_thread_has_made_get_theirs():
    def in_a_thread(layer, x):
        results = []
        thread = threading.Thread(target=lambda: results.append(layer(x).sin()))
        thread.start()
        thread.join()
        return results[0]

    def last_op(y, _):
        return Scaling.apply(y, 1.0)

    _, ran = traced(lambda: loop(last_op, wrap=in_a_thread))
    assert "TanhBackward0" in ran


def keeping(loss, x):
    loss.backward(retain_graph=True)


def into_one_leaf(loss, x):
    loss.backward(inputs=[x])


def returning(loss, x):
    return torch.autograd.grad(loss, x)  # @call


WAYS = pytest.mark.parametrize("differentiate", [keeping, into_one_leaf, returning])


def passes(loss_of, differentiate):
    x = leaf(3, 3)
    for step in range(1, STEPS + 1):
        x.grad = None
        differentiate(loss_of(x, step == STEPS).sum(), x)


@WAYS
def test_a_pass_that_leaves_no_trail_has_none_either(differentiate):
    assert traced(lambda: passes(lambda x, _: x.tanh(), differentiate)) == ([], set())


def a_stale_result(x, is_bad):
    first, second = x.exp(), x.exp()
    [second, first][is_bad].add_(1)  # @cause
    return first.sin()


def a_late_clamp(x, is_bad):
    y = x.tanh()
    y.data.clamp_(max=-2 if is_bad else 2)  # @cause
    return y.sin()


def an_ill_defined_loss(x, is_bad):
    vectors = torch.linalg.eig(torch.complex(x, x.t()))[1]  # @cause
    return vectors.abs() + vectors.real * is_bad


def a_new_size(x, is_bad):
    line = x[0, :1].exp().expand(2**40 if is_bad else 8)
    return line[:4]  # @cause


@WAYS
@pytest.mark.parametrize(
    ("loss_of", "kind"),
    [
        (a_stale_result, "inplace-mutation"),
        (a_late_clamp, "silent-mutation"),
        (an_ill_defined_loss, "op-error"),
        (a_new_size, "out-of-memory"),
        (in_forward, "nonfinite"),
        (in_backward, "nonfinite"),
    ],
)
def test_what_goes_wrong_in_such_a_pass_still_gets_its_line(loss_of, kind, differentiate):
    (finding,), _ = traced(lambda: passes(loss_of, differentiate))
    assert_located(finding, kind)


def test_an_input_that_one_step_does_not_use():
    other = leaf(3, 3)
    (finding,), ran = traced(lambda: passes(lambda x, bad: [x, other][bad].sin(), returning))
    assert finding.kind == "detached-graph" and finding.certain and not ran


def test_the_pass_that_freed_a_node_is_told_from_one_that_went_past_it():
    def program():
        x, w = leaf(), leaf()
        for step in range(1, STEPS + 1):
            left, right = x.exp(), w.exp()
            torch.autograd.grad((left + right).sum(), w)
            left.sum().backward(retain_graph=step < STEPS)  # @freed
            left.mean().backward()

    (finding,), _ = traced(program)
    assert finding.kind == "freed-graph" and "@freed" in evidence(finding, "freed").place.source
