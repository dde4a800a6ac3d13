"""Each case is held against the true gradient, which float64 tells from rounding error."""

import pytest
import torch
import torch.nn.functional as F
from support import assert_located, findings_of, train
from torch import nn

import workbench

WEIGHTS = torch.tensor([1.0, -2.0, 0.5, 3.0])


def by_its_own_sum(x, count=1):
    top = x.softmax(-1).topk(count).values
    return top / top.sum(-1, keepdim=True)  # @cause


def by_its_own_norm(x):
    column = x[..., :1]
    return column / column.norm(dim=-1, keepdim=True)  # @cause


CONSTANT = {
    "top-1": by_its_own_sum,
    "unit length": by_its_own_norm,
    "layer_norm": lambda x: F.layer_norm(x[..., :1], (1,)),  # @cause
    "group_norm": lambda x: F.group_norm(x[..., :1], 3),  # @cause
    "normalize": lambda x: F.normalize(x[:, :1]),  # @cause
    "cosine": lambda x: F.cosine_similarity(x[..., :1], x[..., 1:2], -1),  # @cause
    "softmax, mean": lambda x: x.softmax(-1).mean(2),  # @cause
    "softmax, all": lambda x: nn.Softmax(1)(x).sum(),  # @cause
    "instance_norm, pool": lambda x: F.adaptive_avg_pool1d(F.instance_norm(x), 1),  # @cause
    "batch_norm, mean": lambda x: F.batch_norm(x, None, None, training=True).mean((0, 2)),  # @cause
    "layer_norm, sum": lambda x: F.layer_norm(x, (4,)).sum(axis=-1),  # @cause
    "group_norm, mean": lambda x: F.group_norm(x, 3).mean(-1),  # @cause
}
VARYING = {
    "an eps that shows": lambda x: F.rms_norm(x[..., :1], (1,), eps=0.01),
    "top-2": lambda x: by_its_own_sum(x, 2),
    "by another's sum": lambda x: x[..., :1] / x[..., 1:2].exp().sum(-1, keepdim=True),
    "two elements": lambda x: F.normalize(x[:, :2]),
    "a broadcast cosine": lambda x: F.cosine_similarity(x[..., :1] * x[..., 1:2], x + 1, -1),
    "another dim": lambda x: x.softmax(-1).mean(1),
    "weighted": lambda x: (x.softmax(-1) * WEIGHTS.to(x)).sum(-1),
    "weighted in place": lambda x: F.instance_norm(x).clone().mul_(WEIGHTS.to(x)).sum(-1),
    "a relu in place": lambda x: F.batch_norm(x, None, None, training=True).relu_().mean((0, 2)),
    "a part": lambda x: x.softmax(-1)[..., :2].sum(-1),
    "a layer's weight": lambda x: F.layer_norm(x, (4,), WEIGHTS.to(x)).sum(-1),
    "one sample's mean": lambda x: F.batch_norm(x, None, None, training=True).mean(2),
    "running statistics": lambda x: F.batch_norm(x, x.new_zeros(3), x.new_ones(3)).mean((0, 2)),
    "wider groups": lambda x: F.group_norm(x, 1).mean(-1),
    "pooled to two": lambda x: F.adaptive_avg_pool1d(F.instance_norm(x), 2),
    "a norm's sum": lambda x: F.normalize(x).sum(1),
    "a shortcut": lambda x: x.softmax(-1).mean(2) + x[..., 0],
}


def loss_of(tail, layer, head, x):
    result = tail(layer(x))
    weights = torch.linspace(1, 2, result.numel(), dtype=x.dtype)
    return (result.flatten() * weights).sum() + head(x).square().mean()


def traced(tail, level):
    layer, head, x = nn.Linear(4, 4), nn.Linear(4, 1), torch.randn(5, 3, 4)
    with workbench.trace(level) as trace:
        parameters = [*layer.parameters(), *head.parameters()]
        train(lambda: loss_of(tail, layer, head, x), parameters, 6)
    loss = loss_of(tail, layer.double(), head.double(), x.double())
    return trace, layer, torch.autograd.grad(loss, layer.weight)[0].abs().max()


@pytest.mark.parametrize("name", CONSTANT)
def test_the_op_that_gives_a_constant_is_named(name, level):
    trace, _, gradient = traced(CONSTANT[name], level)
    assert gradient < 1e-9
    (finding,) = trace.findings
    assert_located(finding, "zero-gradient")
    assert [each.shape for each in finding.parameters] == [(4, 4), (4,)]
    assert [each.verdict for each in trace.parameters].count("zero") == 2


@pytest.mark.parametrize("name", VARYING)
def test_a_result_that_does_depend_on_its_input_draws_nothing(name, level):
    trace, _, gradient = traced(VARYING[name], level)
    assert gradient > 1e-3
    assert trace.findings == []


def test_a_norm_layers_own_parameters_are_not_named():
    model, x = nn.Sequential(nn.Linear(4, 3), nn.BatchNorm1d(3)), torch.randn(8, 4)
    (finding,) = findings_of(lambda: train(lambda: model(x).mean(), model.parameters(), 4))
    assert len(finding.parameters) == 2 and "1.weight" not in finding.message


def test_a_weight_that_is_computed_still_learns():
    maker, x = nn.Linear(4, 3), torch.randn(5, 3, 4)

    def loss():
        return F.instance_norm(x, bias=maker(WEIGHTS)).mean(2).square().sum()

    assert findings_of(lambda: train(loss, maker.parameters(), 4)) == []


@pytest.mark.parametrize("widths", [[1, 1, 1, 1, 2, 2, 2, 2, 2], [2, 2, 2, 2, 2, 2, 2, 1]])
def test_a_size_of_one_in_only_some_steps(widths, level):
    layer, x, sizes = nn.Linear(4, 4), torch.randn(8, 4), iter(widths)

    def loss():
        return F.normalize(layer(x)[:, : next(sizes)]).exp().sum()

    assert findings_of(lambda: train(loss, layer.parameters(), len(widths)), level) == []
