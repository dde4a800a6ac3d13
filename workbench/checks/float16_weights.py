"""`op-error`: a `GradScaler` refuses to unscale the gradients of float16 weights.

The cause is the call that gave the weights that dtype. It names those that an optimizer holds.
"""

from __future__ import annotations

from workbench.analysis import weights
from workbench.analysis.steps import LiveOptimizers
from workbench.checks.check import Breadth, on_failure
from workbench.checks.support import phrases
from workbench.record.failures import Failure
from workbench.record.findings import Finding, Fix
from workbench.record.messages import refuses_to_unscale
from workbench.record.recording import Recording

KIND = "op-error"


@on_failure(KIND, Breadth.ONE_ERROR)
def explain(recording: Recording, failure: Failure) -> Finding | None:
    if not refuses_to_unscale(failure.message):
        return None
    optimizers = LiveOptimizers()
    for row in recording.optimizers:
        optimizers.add(row)
    held = optimizers.held()
    filled = (leaf.tensor for row in recording.norm_rows[-1:] for leaf in row.leaves)
    narrow = [each for each in filled if each.dtype == "float16"]
    narrow = [each for each in narrow if each.identity in held] or narrow
    chosen = weights.narrowed_by(recording, narrow[0]) if narrow else None
    names = phrases.names_of(recording, narrow) if narrow else "some weights"
    return Finding(
        KIND,
        f"a GradScaler cannot unscale the float16 gradients of {names}",
        evidence=(
            *([phrases.line("dtype", chosen.place, "makes them float16", True)] if chosen else ()),
            phrases.line("refused", failure.place, is_cause=chosen is None),
        ),
        fix=Fix(
            "Keep the weights that train in float32, and run the forward pass under "
            "`torch.autocast` to compute in float16. Frozen weights can stay as they are.",
            chosen.place if chosen else None,
        ),
    )
