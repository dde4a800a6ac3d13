"""`wrong-gradient`: the backward of a custom Function does not match its forward.

This needs `--check-gradients`, or `check_gradients=True`. After a backward pass, each custom
Function that took part is run again on copies of its real arguments, in float64 if it allows. Its
gradients are compared with central differences along three random directions. The cause is the
`return` of its backward. Calls 1, 2, 4, 8 and so on from each line are checked.

The extra calls print nothing and leave the random state as it was. A mismatch has to hold at a
second, nearby point too, so a kink or a tie is no finding. If forward is piecewise constant or the
identity, as in a straight-through estimator or a gradient reversal, the finding is only a note.
Put `# workbench: ignore[wrong-gradient]` on the `return` or the `def` to say that it is meant. A
Function that cannot be checked gets a note that says why.
"""

from __future__ import annotations

from workbench.record.events import Recording
from workbench.record.findings import Evidence, Finding, Fix, Table
from workbench.record.incidents import CheckedGradient, Slope, Verdict
from workbench.rules.support import phrases
from workbench.rules.support.rule import Rule

KIND = "wrong-gradient"
_SAY_SO = f"If it is meant, put `# workbench: ignore[{KIND}]` on this line."
_LOOKS_MEANT = {
    Verdict.FLAT_FORWARD: (
        "is piecewise constant, and passes a gradient as a straight-through estimator does"
    ),
    Verdict.IDENTITY_FORWARD: "changes nothing in forward, but changes the gradient",
}


def explain(_recording: Recording, incident: CheckedGradient) -> Finding:
    function, node, verdict = incident.function, incident.node, incident.verdict
    applied = phrases.forward_evidence(node)
    if verdict is Verdict.UNCHECKED:
        message = f"{function} was not checked: {incident.reason}"
        return Finding(KIND, message, (applied,), node, severity="note", certain=False)
    line = incident.returned_at or incident.definition
    rows = (
        applied,
        Evidence("returns" if incident.returned_at else "defined", line, is_cause=True),
    )
    if verdict in _LOOKS_MEANT:
        message = f"{function} {_LOOKS_MEANT[verdict]}"
        return Finding(KIND, message, rows, node, Fix(_SAY_SO, line), severity="note")
    return Finding(
        KIND,
        f"the backward of {function} {_fault(verdict, incident.slopes[0])}",
        rows,
        node,
        Fix(f"{_advice(verdict, incident.slopes[0])} {_SAY_SO}", line),
        notes=(f"These are slopes along one random direction, in {incident.reason}.",),
        table=Table(
            ("argument", "shape", "by backward", "by differences"),
            tuple(
                (s.argument, s.tensor, f"{s.returned:.4g}", f"{s.numeric:.4g}")
                for s in incident.slopes
            ),
        ),
        certain=incident.returned_at is not None,
    )


def _fault(verdict: Verdict, slope: Slope) -> str:
    if verdict is Verdict.IGNORES_INCOMING:
        return "ignores its incoming gradient"
    if slope.ratio == 0:
        return f"gives no gradient for `{slope.argument}`, though the result depends on it"
    if slope.ratio is not None:
        return f"gives {slope.ratio:.3g} times the true gradient for `{slope.argument}`"
    return f"gives a wrong gradient for `{slope.argument}`"


def _advice(verdict: Verdict, slope: Slope) -> str:
    if verdict is Verdict.IGNORES_INCOMING:
        return "Multiply by the incoming gradient, as the chain rule asks."
    if slope.ratio:
        return (
            f"Divide it by {slope.ratio:.3g}, or find the factor that forward has and "
            "backward lacks."
        )
    return "Derive it again, and confirm it with `torch.autograd.gradcheck`."


RULE = Rule(KIND, explain, about=CheckedGradient)
