"""`op-error`: a `GradScaler` refuses to unscale the gradients of float16 or bfloat16 weights.

The cause is the call that gave the weights that dtype. It names those that an optimizer holds.
"""

from __future__ import annotations

from workbench.analysis import weights
from workbench.analysis.steps import LiveOptimizers
from workbench.checks.check import Breadth, on_failure
from workbench.checks.support import phrases
from workbench.record.failures import Failure
from workbench.record.findings import Finding, Fix
from workbench.record.messages import dtype_not_unscaled
from workbench.record.recording import Recording

KIND = "op-error"


@on_failure(KIND, Breadth.ONE_ERROR)
def explain(recording: Recording, failure: Failure) -> Finding | None:
    if (dtype := dtype_not_unscaled(failure.message)) is None:
        return None
    optimizers = LiveOptimizers()
    for row in recording.optimizers:
        optimizers.add(row)
    held = optimizers.held()
    filled = (leaf.tensor for row in recording.norm_rows[-1:] for leaf in row.leaves)
    narrow = [each for each in filled if each.dtype == dtype]
    narrow = [each for each in narrow if each.identity in held] or narrow
    chosen = weights.narrowed_by(recording, narrow[0]) if narrow else None
    names = phrases.names_of(recording, narrow) if narrow else "some weights"
    return Finding(
        KIND,
        f"a GradScaler cannot unscale the {dtype} gradients of {names}",
        evidence=(
            *([phrases.line("dtype", chosen.place, f"makes them {dtype}", True)] if chosen else ()),
            phrases.line("refused", failure.place, is_cause=chosen is None),
        ),
        fix=Fix(
            "Keep the weights that train in float32, and run the forward pass under "
            f"`torch.autocast` to compute in {dtype}. Frozen weights can stay as they are."
            + " Or do without the scaler, which bfloat16 does not need."
            * (dtype == "bfloat16"),
            chosen.place if chosen else None,
        ),
    )
