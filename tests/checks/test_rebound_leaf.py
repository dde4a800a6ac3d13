"""The variable that an optimizer holds is given a new tensor in the loop."""
# The assignments are the bug.
# ruff: noqa: RET504

import contextlib

import pytest
import torch
from support import findings_of

import workbench

TARGET = torch.tensor([0.5, 2.0, -0.3])


def projected(x):
    x = x.clamp(-1, 1)  # @cause
    return x


def made_a_leaf_again(x):
    x = x.detach().clamp(-1, 1).requires_grad_()  # @cause
    return x


def jittered(x):
    x = x + 0.001 * torch.randn_like(x)  # @cause
    return x


def as_advised(x):
    with torch.no_grad():
        x.copy_(x.clamp(-1, 1))
    return x


def fit(between, steps=40):
    x = torch.zeros(3, requires_grad=True)
    optimizer = torch.optim.SGD([x], lr=0.1)
    for _ in range(steps):
        optimizer.zero_grad()
        (x - TARGET).square().sum().backward()
        optimizer.step()
        x = between(x)
    return x


@pytest.mark.parametrize(
    ("between", "kind"),
    [(projected, "freed-graph"), (made_a_leaf_again, "detached-graph"), (jittered, "lost-update")],
)
def test_the_line_is_named_with_advice_to_write_in_place(between, kind, level):
    with contextlib.suppress(RuntimeError), workbench.trace(level) as trace:
        fit(between)
    (finding,) = trace.findings
    assert finding.kind == kind and "@cause" in finding.fix.place.source
    assert "`x.copy_(...)`" in finding.fix.message and finding.fix.rewrite is None


def test_the_advice_makes_it_converge(level):
    with workbench.trace(level) as trace:
        x = fit(as_advised)
    assert trace.findings == []
    torch.testing.assert_close(x, TARGET.clamp(-1, 1), atol=1e-3, rtol=0)


def test_a_new_optimizer_for_each_new_leaf_draws_nothing(level):
    def program():
        x = torch.zeros(3, requires_grad=True)
        for _ in range(6):
            optimizer = torch.optim.SGD([x], lr=0.1)
            (x - TARGET).square().sum().backward()
            optimizer.step()
            x = made_a_leaf_again(x)

    assert findings_of(program, level) == []


def test_a_state_that_starts_from_a_learned_one_is_not_told_so(level):
    with pytest.raises(RuntimeError), workbench.trace(level) as trace:
        first = torch.zeros(3, requires_grad=True)
        optimizer, state = torch.optim.SGD([first], lr=0.1), first
        for _ in range(2):
            state = torch.tanh(state + TARGET)
            state.sum().backward()
            optimizer.step()
    assert "`.detach()`" in trace.findings[0].fix.message
