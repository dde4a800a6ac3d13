"""`detached-graph`: "'float' object has no attribute 'backward'", or the same of an array.

The cause is the call that took the loss, or a term of it, out of torch: `item`, `float`, `tolist`
or `numpy`. It is followed through the source, so a number that never was a tensor draws no finding.
"""

from __future__ import annotations

import ast

from workbench.analysis import naming
from workbench.analysis.escapes import escapes_into
from workbench.analysis.op_facts import EXPORTS_TO_NUMPY
from workbench.analysis.syntax import expression_at
from workbench.checks.check import Breadth, on_failure
from workbench.record.failures import Failure
from workbench.record.findings import Evidence, Finding, Fix
from workbench.record.messages import type_with_no_backward
from workbench.record.recording import Recording

KIND = "detached-graph"
_OTHERS_SHOWN = 3


@on_failure(KIND, Breadth.ONE_CAUSE)
def explain(recording: Recording, failure: Failure) -> Finding | None:
    kind = type_with_no_backward(failure.message) if failure.is_bare else None
    needed = expression_at(failure.stack[-1]) if kind else None
    if not isinstance(needed, ast.Attribute):
        return None
    escapes = escapes_into(recording, failure.id, needed)
    if not (lines := list({op.user_frame: op for op in escapes}.values())):
        return None
    # Labels and weights leave torch harmlessly.
    first, *others = sorted(lines, key=lambda op: not op.inputs[0].requires_grad)
    advice = "Keep it a tensor on its way to the loss, and take a number only to log it."
    if EXPORTS_TO_NUMPY[first.name]:
        advice = "Compute the loss with torch's ops, on the tensor that has the graph."
    return Finding(
        KIND,
        f"the loss is a plain `{kind}`, since it was taken out of torch",
        evidence=(
            Evidence("cut", first.place, f"by {naming.op_name(first)}", True, first.id),
            *(Evidence("also cut", op.place, event=op.id) for op in others[:_OTHERS_SHOWN]),
            Evidence("needed", failure.place),
        ),
        fix=Fix(f"{advice} Wrapping it in a new tensor would train nothing.", first.place),
        certain=not others or first.inputs[0].requires_grad,
    )
