"""Where torch or another library cuts the graph, the advice is one that the user can follow."""

import contextlib
import copy

import pytest
import torch
import torch.nn.functional as F
from support import findings_of, train
from torch import nn
from torch.distributions import Laplace, Normal
from torch.func import functional_call

import workbench

X = torch.randn(8, 4)


def run_on(weight):
    return functional_call(nn.Linear(4, 2, bias=False), {"weight": weight}, X)


def loaded(layer):
    other = nn.Linear(4, 2, bias=False).requires_grad_(False)
    other.load_state_dict({"weight": layer.weight * 2})
    return other(X)


def drawn_by(method):
    def log_prob(layer):
        distribution = Normal(layer(X), 1.0)
        return distribution.log_prob(getattr(distribution, method)()) * X[:, :2]

    return log_prob


def sampled(mode):
    def warp(layer):
        grid = layer(X).tanh().view(1, 2, 4, 2)
        return F.grid_sample(X.view(1, 1, 8, 4), grid, mode=mode, align_corners=False)

    return warp


# The words of the advice, then the program, then the program with the advice followed.
CASES = {
    "`rsample()`": (
        lambda layer: Laplace(layer(X), 1.0).sample(),
        lambda layer: Laplace(layer(X), 1.0).rsample(),
    ),
    "`keep_vars=True`": (
        lambda layer: layer.state_dict()["weight"],
        lambda layer: layer.state_dict(keep_vars=True)["weight"],
    ),
    "`torch.func.functional_call`": (loaded, lambda layer: run_on(layer.weight * 2)),
    "`start + (end - start) *": (
        lambda layer: torch.linspace(0, layer.weight.sum(), 5),
        lambda layer: layer.weight.sum() * torch.linspace(0, 1, 5),
    ),
    "draw it with `sample()`": (drawn_by("rsample"), drawn_by("sample")),
    '`mode="bilinear"`': (sampled("nearest"), sampled("bilinear")),
}


def trained(result_of):
    layer = nn.Linear(4, 2, bias=False)
    with contextlib.suppress(RuntimeError), workbench.trace() as trace:
        train(lambda: result_of(layer).square().sum(), layer.parameters(), 4)
    return trace.findings, layer.weight.grad is not None and bool(layer.weight.grad.any())


@pytest.mark.parametrize("words", CASES)
def test_following_the_advice_gives_a_gradient(words):
    wrong, repaired = CASES[words]
    (finding,), has_a_gradient = trained(wrong)
    assert words in finding.fix.message and not has_a_gradient
    assert finding.fix.rewrite is None
    assert trained(repaired) == ([], True)


def test_another_call_of_a_library_that_turns_gradients_off():
    def result_of(layer):
        return nn.utils.get_total_norm([layer(X)])

    (finding,), _ = trained(result_of)
    assert "without `get_total_norm`" in finding.fix.message
    assert "it turns gradients off itself" in finding.fix.message


def test_a_block_of_the_users_around_a_librarys_call_is_still_theirs_to_move():
    def result_of(layer):
        with torch.no_grad():
            return Normal(layer(X), 1.0).sample()

    (finding,), _ = trained(result_of)
    assert "out of what" in finding.fix.message


def reloaded(model):
    other = nn.Linear(4, 2)
    other.load_state_dict(model.state_dict())  # @cause
    return other


@pytest.mark.parametrize("copy_of", [lambda model: copy.deepcopy(model), reloaded])  # @cause
def test_a_gradient_that_is_asked_through_a_copy_of_the_model(copy_of, level):
    model = nn.Linear(4, 2)
    with pytest.raises(RuntimeError), workbench.trace(level) as trace:
        torch.autograd.grad(copy_of(model)(X).sum(), [model.weight])
    (finding,) = trace.findings
    assert "@cause" in finding.cause.source and "functional_call" in finding.fix.message

    def repaired():
        torch.autograd.grad(run_on(model.weight).sum(), [model.weight])

    assert findings_of(repaired, level) == []
