"""`value`, `gradient` and `attribution` of steps that go through `vmap`."""

import math
import random

import pytest
import torch
from support import fingerprint, op_at
from torch import nn, vmap
from torch._dynamo._trace_wrapped_higher_order_op import TransformGetItemToIndex
from torch.nn import functional as F

import workbench

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")


def with_writes(x, w):
    y = x * 2
    y.add_(w)
    y[0] = w[0] * 3
    return y


def into_a_buffer(x, w):
    y = x.new_zeros(x.shape)
    y += x
    return y.relu_()


STAGES = [
    with_writes,
    into_a_buffer,
    lambda x, w: x * w,
    lambda x, w: x.transpose(0, -1),
    lambda x, w: x + torch.randn(3),
    lambda x, w: F.dropout(x, 0.3),
    lambda x, w: x @ torch.outer(w, w),
    lambda x, w: x.sort(-1)[0],
    lambda x, w: x[[2, 0, 1]],
    lambda x, w: x[:1].expand(x.shape),
    lambda x, w: torch.stack(x.unbind(0)[::-1]),
    lambda x, w: x.detach() + x,
    lambda x, w: w.view(3).expand(x.shape),
]


def mapped_at_random(chooser, dims):
    """Over a tensor of so many dimensions, and at times again over its samples."""
    stages = chooser.choices(STAGES, k=chooser.randint(1, 4))
    if dims > 2 and chooser.random() < 0.5:
        stages.append(mapped_at_random(chooser, dims - 1))

    def function(x, w):
        for stage in stages:
            x = stage(x, w)
        return x

    in_dim, out_dim = chooser.randrange(dims), chooser.randrange(dims)
    # Torch 2.10 expands an unbatched result along its first dimension, whatever `out_dim` says.
    chunk_size = chooser.choice([None, 2]) if out_dim == 0 else None
    return vmap(function, (in_dim, None), out_dim, "different", chunk_size=chunk_size)


@pytest.mark.parametrize("seed", range(30))
def test_a_step_through_vmap_is_recomputed(seed):
    torch.manual_seed(seed)
    function, x = mapped_at_random(random.Random(seed), 3), torch.randn(3, 3, 3)
    layer, w = nn.Linear(3, 3), nn.Parameter(torch.randn(3))
    with workbench.trace("light") as trace:
        hidden = layer(x)  # @hidden
        hidden.retain_grad()
        result = function(hidden, w) * x  # @result
        result.square().sum().backward()
    value, gradient = result.detach().clone(), hidden.grad
    del hidden, result
    weights = [*layer.parameters(), w]
    grads = [each.grad for each in weights if each.grad is not None]
    before = fingerprint([weights, grads, torch.get_rng_state()])

    assert torch.equal(trace.value(op_at(trace, "@result")), value)
    (linear,) = [op for op in trace.ops if op.name == "linear"]
    torch.testing.assert_close(trace.gradient(linear), gradient)
    total = math.hypot(*(row.norm for row in trace.attribution()))
    assert total == pytest.approx(math.hypot(*(each.norm() for each in grads)), rel=1e-4)
    assert fingerprint([weights, grads, torch.get_rng_state()]) == before


def test_an_op_under_vmap_gives_all_its_samples(level):
    x = torch.randn(4, 3, requires_grad=True)
    with workbench.trace(level) as trace:
        vmap(lambda row: row.exp().square().sum())(x).sum().backward()
    (op,) = [op for op in trace.ops if op.name == "exp"]
    assert op.outputs[0].shape == (3,)
    assert torch.equal(trace.value(op), x.exp())
    assert torch.equal(trace.gradient(op), 2 * x.exp())


def test_attribution_goes_past_a_mask_that_vmap_has_made(level):
    layer, x = nn.Linear(4, 4), torch.randn(2, 5, 4)
    is_a_token = torch.tensor([[True] * 5, [True] * 3 + [False] * 2])

    def may_attend(sample, query, key):
        return query.new_ones((), dtype=torch.bool) & (key <= query) & is_a_token[sample, key]

    for in_dims in [(None, None, 0), (None, 0, None), (0, None, None)]:
        may_attend = vmap(may_attend, in_dims)
    with workbench.trace(level) as trace:
        with TransformGetItemToIndex():
            mask = may_attend(torch.arange(2), torch.arange(5), torch.arange(5))
        F.scaled_dot_product_attention(layer(x), x, x, mask).square().sum().backward()
    del mask
    (row,) = trace.attribution()
    assert row.norm == pytest.approx(math.hypot(*(p.grad.norm() for p in layer.parameters())))


class Doubling(torch.autograd.Function):
    generate_vmap_rule, calls = True, 0

    @staticmethod
    def forward(x):
        Doubling.calls += 1
        return x * 2

    @staticmethod
    def setup_context(ctx, inputs, output):
        pass


@pytest.mark.parametrize("function", [Doubling.apply, torch.func.grad(lambda row: row.sin().sum())])
def test_what_cannot_be_repeated_under_vmap_is_refused(function, level):
    x = torch.randn(4, 3)
    with workbench.trace(level) as trace:
        vmap(function)(x)
    calls = Doubling.calls
    with pytest.raises(ValueError, match="vmap"):
        trace.value(next(op for op in trace.ops if op.name in ("sin", "custom_function_call")))
    assert Doubling.calls == calls


def test_a_jacobian_from_a_mapped_grad_is_recomputed(level):
    layer, x = nn.Linear(3, 3), torch.randn(3, requires_grad=True)

    def jacobian_of(y):
        return vmap(lambda v: torch.autograd.grad(y, x, v, create_graph=True)[0])(torch.eye(3))

    with workbench.trace(level) as trace:
        doubled = jacobian_of(layer(x).tanh()) * 2  # @result
    wanted = doubled.detach().clone()
    del doubled
    assert torch.equal(trace.value(op_at(trace, "@result")), wanted)


def test_a_jacobian_from_jacrev_is_refused(level):
    layer, x = nn.Linear(3, 3), torch.randn(3)
    with workbench.trace(level) as trace:
        torch.func.jacrev(lambda v: layer(v).tanh())(x) * 2  # @result
    with pytest.raises(ValueError, match=r"grad at .* cannot be repeated"):
        trace.value(op_at(trace, "@result"))


def test_a_late_nan_under_vmap_with_no_graph_gets_its_line_and_is_saved(routine, tmp_path):
    layer = nn.Linear(3, 1)
    logarithms = vmap(lambda row: row.log())  # @cause
    with workbench.trace("light") as trace:
        for batch in [torch.ones(4, 3)] * 3 + [torch.ones(4, 3) - torch.eye(4, 3).flip(0) * 2]:
            layer(logarithms(batch)).sum().backward()
    trace.save(tmp_path / "t.wbtrace")
    (finding,), (loaded,) = trace.findings, workbench.load(tmp_path / "t.wbtrace").findings
    assert (finding.kind, finding.certain) == ("nonfinite", True)
    assert "@cause" in finding.cause.source and loaded.cause.line == finding.cause.line
