"""Ending a program whose bug raises nothing with an assertion that shows the wrong result."""

from __future__ import annotations

import itertools
import re
from collections.abc import Iterator
from dataclasses import replace

from workbench.record.findings import Evidence, Finding
from workbench.record.frames import ResolvedFrame
from workbench.record.ops import Op, ResolvedCallee
from workbench.tools.repro.lifting import Lifted
from workbench.tools.repro.program import Program, Statement, Summed, Variable

CAUSE = "the cause, "
ASSERTED = ("nonfinite", "silent-mutation")
"""Any other bug that raises nothing is shown by its finding alone."""
CHECKED = "wrong-gradient"
"""It shows only under `--check-gradients`, and in a single pass."""
_IS_FINITE = "assert {0}.isfinite().all(), {0}"
_GRAD = Op(0, ResolvedFrame(), 0, ResolvedCallee("grad", "torch.autograd.grad"))


def asserting(program: Program, finding: Finding, lifted: Lifted) -> Iterator[Program]:
    """`program` ends in the backward call at which the bug was noticed."""
    *forward, backward = program.statements
    node_op = finding.node.op if finding.node else None
    key = lifted.standing_for.get(node_op.id) if node_op else None
    victim = next((s for s in forward if s.op and s.op.id == key), None)
    if finding.kind == "nonfinite":
        source = next((statement for statement in forward if statement.is_cause), victim)
        if source and backward.inputs[1:] and not _is_born_in_backward(finding):
            # It may lie on the way to the starting gradient, which only this call is given.
            for result in [*source.made, *source.written][:1]:
                yield Program((*forward, backward, _pinned(_IS_FINITE, result)))
        if source and backward.inputs:
            yield from _finite(forward, backward.inputs[0], source, _is_born_in_backward(finding))
    elif victim is not None and finding.kind == "silent-mutation":
        is_recorded = any(statement.remark.startswith(CAUSE) for statement in forward)
        yield from _unchanged(
            forward, victim, [] if is_recorded else _outside_write(finding, lifted)
        )


def remark_on(item: Evidence) -> str:
    return f"{CAUSE * item.is_cause}{item.label} at {item.place}"


def birth_of(finding: Finding) -> str:
    """A reproduction's NaN has to come about in the same way: `log` of 0 is not `log` of -1."""
    made = re.search(r" made (-?inf|nan)\b", finding.message, re.IGNORECASE)
    if finding.kind != "nonfinite" or made is None:
        return ""
    return "backward" if _is_born_in_backward(finding) else made[1]


def _is_born_in_backward(finding: Finding) -> bool:
    return finding.message.startswith("the backward of")


def _differentiable(statement: Statement) -> list[Variable]:
    return [
        variable for variable in dict.fromkeys(statement.inputs) if variable.tensor.requires_grad
    ]


def _pinned(template: str, *arguments: Variable, out: Variable | None = None) -> Statement:
    return Statement(None, arguments, (), (out,), template=template, is_pinned=True)


def _finite(
    forward: list[Statement], loss: Variable, source: Statement, in_backward: bool
) -> Iterator[Program]:
    for result in [*source.made, *source.written][:1]:
        candidates = (
            _differentiable(source) or [v for s in forward for v in _differentiable(s)][-1:]
        )
        for root, wrt in itertools.product((result, loss), candidates):
            gradient = Variable("gradient", wrt.tensor, True)
            backward = Statement(_GRAD, (Summed(root), wrt), (), (gradient,), is_pinned=True)
            check = _pinned(_IS_FINITE, gradient if in_backward else result)
            yield Program((*forward, backward, check))


def _outside_write(finding: Finding, lifted: Lifted) -> list[Statement]:
    """What NumPy or C++ wrote has no call, so a write that autograd cannot see stands in for it."""
    target = lifted.variable_over(finding.focus.tensor) if finding.focus else None
    if target is None:
        return []
    remark = f"stands in for the write from outside torch, at {finding.cause}"
    return [replace(_pinned("{0}.data.add_(1)", target), remark=remark, written=(target,))]


def _unchanged(
    forward: list[Statement], victim: Statement, write: list[Statement]
) -> Iterator[Program]:
    """The victim's gradient is taken twice: straight after its call, and after the write."""
    at = forward.index(victim) + 1
    later = [statement for statement in forward[at:] if not statement.starts_backward] + write
    for result in [*victim.made, *victim.written][:1]:
        for wrt in _differentiable(victim):
            copy = []
            if any(wrt in statement.written for statement in later):  # That gives it a new node.
                start = Variable("start", wrt.tensor, True)
                copy, wrt = [_pinned("{out} = {0}.clone()", start, out=wrt)], start
            incoming = Variable("incoming", result.tensor, True)
            expected, found = (Variable(name, wrt.tensor, True) for name in ("expected", "found"))
            take = "({out},) = torch.autograd.grad({0}, {1}, {2}, retain_graph=True)"
            yield Program(
                (
                    *forward[: at - 1],
                    *copy,
                    victim,
                    _pinned("{out} = torch.randn_like({0})", result, out=incoming),
                    _pinned(take, result, wrt, incoming, out=expected),
                    *later,
                    _pinned(take, result, wrt, incoming, out=found),
                    _pinned("torch.testing.assert_close({0}, {1})", found, expected),
                )
            )
