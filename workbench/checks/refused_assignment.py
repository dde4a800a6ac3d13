"""`op-error`: a module refuses a plain tensor in the place of one of its parameters.

The cause is the assignment. Torch asks for an `nn.Parameter`, which would end the error. But that
cuts the tensor's graph, and is not the parameter that an optimizer holds, so the fix says what to
do instead.
"""

from __future__ import annotations

from workbench.checks.check import Breadth, on_failure
from workbench.checks.support import phrases
from workbench.record.failures import Failure
from workbench.record.findings import Evidence, Finding, Fix
from workbench.record.messages import refuses_a_plain_tensor
from workbench.record.recording import Recording

KIND = "op-error"
_NEW_VALUES = "give it to the parameter's `copy_`, under `torch.no_grad()`"


@on_failure(KIND, Breadth.ONE_CAUSE)
def explain(recording: Recording, failure: Failure) -> Finding | None:
    op = failure.op
    if not (op and op.inputs and refuses_a_plain_tensor(failure.message)):
        return None
    if op.inputs[0].requires_grad:
        advice = (
            "If gradients should flow through it, run the module on it with "
            f"`torch.func.functional_call`. To set only the values, {_NEW_VALUES}."
        )
        note = "`nn.Parameter` would cut its graph, and an optimizer would keep the old parameter."
    else:
        advice = phrases.sentence(_NEW_VALUES)
        note = "A new `nn.Parameter` will do too, unless an optimizer already holds the old one."
    return Finding(
        KIND,
        phrases.error_summary(failure),
        evidence=(Evidence("assigned", op.place, str(op.inputs[0]), True, op.id),),
        fix=Fix(advice, op.place),
        notes=(note,),
    )
