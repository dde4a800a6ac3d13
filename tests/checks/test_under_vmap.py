"""The graph that `vmap` builds has the lines of the function that it maps."""

import pytest
import torch
from checks.programs import HEAD, Runner, applied, saving_copies
from support import assert_located, finding_of, findings_of, leaf, silent_finding_of, train
from torch import func, nn, vmap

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
