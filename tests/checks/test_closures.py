"""A closure runs inside an optimizer's step, but is the program's own code."""

from functools import partial

import pytest
import torch
from support import assert_located, findings_of, silent_finding_of
from torch import nn

import workbench


class Callable:
    def __init__(self, function):
        self.function = function

    def __call__(self):
        return self.function()

    def method(self, _unused):
        return self.function()


STEPS = {
    "function": lambda optimizer, closure: optimizer.step(closure),
    "keyword": lambda optimizer, closure: optimizer.step(closure=closure),
    "object": lambda optimizer, closure: optimizer.step(Callable(closure)),
    "partial": lambda optimizer, closure: optimizer.step(partial(Callable(closure).method, 0)),
    "decorated": lambda optimizer, closure: optimizer.step(torch.enable_grad()(closure)),
}


def train(after_layer, step=STEPS["function"], kind=torch.optim.SGD):
    layer, bias = nn.Linear(3, 3), torch.ones(3, requires_grad=True)
    optimizer = kind([*layer.parameters(), bias], lr=0.01)

    def closure():
        optimizer.zero_grad()
        loss = (after_layer(layer(torch.ones(3))) + bias).square().sum()
        loss.backward()
        return loss

    for _ in range(4):
        step(optimizer, closure)


def nan(y):
    return (y - 99).log()  # @cause


def cut(y):
    return y.detach()  # @cause


@pytest.mark.parametrize("step", STEPS)
@pytest.mark.parametrize(("bug", "kind"), [(nan, "nonfinite"), (cut, "detached-graph")])
def test_a_bug_in_it_gets_its_line(bug, kind, step, level):
    assert_located(silent_finding_of(lambda: train(bug, STEPS[step]), level), kind)


@pytest.mark.parametrize("kind", [torch.optim.Adam, torch.optim.LBFGS])
def test_a_correct_one_draws_nothing(kind, level):
    assert findings_of(lambda: train(torch.tanh, kind=kind), level) == []


def fitted_by_lbfgs(clears_inside, clears_outside=True, parts=1):
    torch.manual_seed(0)
    model, x = torch.nn.Linear(4, 1), torch.randn(8, 4)
    optimizer = torch.optim.LBFGS(model.parameters(), lr=0.1, max_iter=3)

    def closure():
        if clears_inside:
            optimizer.zero_grad()
        for part in x.chunk(parts):
            loss = (model(part) - 1).square().mean()
            loss.backward()  # @added
        return loss

    for _ in range(3):
        if clears_outside:
            optimizer.zero_grad()
        optimizer.step(closure)  # @cause


@pytest.mark.parametrize("parts", [1, 2])
@pytest.mark.parametrize("clears_outside", [True, False])
def test_a_closure_of_lbfgs_that_does_not_clear(clears_outside, parts, level):
    finding = findings_of(lambda: fitted_by_lbfgs(False, clears_outside, parts), level)[0]
    assert_located(finding, "stale-gradient")
    assert "first in the closure" in finding.fix.message and "@added" in finding.fix.place.source
    assert findings_of(lambda: fitted_by_lbfgs(True, clears_outside, parts), level) == []


def test_calling_it_again_for_the_loss_draws_nothing(level):
    def step(optimizer, closure):
        optimizer.step(closure)
        closure().item()

    assert findings_of(lambda: train(torch.tanh, step, torch.optim.LBFGS), level) == []


@pytest.mark.parametrize("step", STEPS)
def test_only_the_update_is_the_optimizers(step):
    with workbench.trace() as trace:
        train(torch.tanh, STEPS[step])
    owners = {op.name: op.optimizer for op in trace.ops}
    assert (owners["tanh"], owners["backward"], owners["add_"]) == (None, None, "SGD")
