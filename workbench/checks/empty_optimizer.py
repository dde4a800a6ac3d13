"""`unapplied-gradient`: "optimizer got an empty parameter list".

If the model keeps its layers or tensors where `parameters()` does not look, as in a plain list, the
cause is the line that made them. If it is filtered by `requires_grad` and all are frozen, the cause
is the line that froze them. The call has to name the model.
"""

from __future__ import annotations

from workbench.analysis import weights
from workbench.checks.check import on_failure
from workbench.checks.support import phrases, remedies
from workbench.record.failures import Failure
from workbench.record.findings import Finding, Fix
from workbench.record.messages import has_no_parameters
from workbench.record.ops import tensors_in
from workbench.record.recording import Recording

KIND = "unapplied-gradient"


@on_failure(KIND)
def explain(recording: Recording, failure: Failure) -> Finding | None:
    failed = failure.op
    if failed is None or not has_no_parameters(failure.message):
        return None
    registered = list(tensors_in(failed.argument("registered")))
    unregistered = list(tensors_in(failed.argument("unregistered")))
    if unregistered:
        message = "the model registers none of the weights that it means to train"
        as_made = weights.states_of(recording, unregistered[0])[-1]
        cause, label = weights.maker_of(recording, as_made), "made"
        detail, advice = "parameters() does not list them", remedies.REGISTER_THEM
    else:
        message = "every parameter of the model is frozen"
        freezes = weights.freezes_of(recording, registered, failed.id)
        cause, label = freezes[-1] if freezes else None, "frozen"
        detail = "turns requires_grad off"
        advice = "Turn `requires_grad` on for those that should train, before it is built."
    causes = [phrases.line(label, cause.place, detail, True)] if cause else []
    return Finding(
        KIND,
        f"{message}, so the optimizer is given none",
        evidence=(*causes, phrases.line("built", failed.place, is_cause=not causes)),
        fix=Fix(advice, (cause or failed).place),
    )
