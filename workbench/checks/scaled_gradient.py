"""`scaled-gradient`: gradients that a `GradScaler` scaled are clipped or applied as they are.

They are then thousands of times too large. A clip leaves almost nothing of them once they are
unscaled, and a step is too long and is not skipped when they overflow. The cause is that clipping
call or `step()`. This is a warning, at both levels.

These draw none: gradients that the program divides or replaces itself, and a limit that has been
multiplied by the scale.
"""

from __future__ import annotations

from functools import partial

from workbench.analysis.edits import scaler
from workbench.analysis.gradient_history import among
from workbench.analysis.op_facts import GIVES_A_FLOAT
from workbench.analysis.steps import scaling_of
from workbench.analysis.weights import described
from workbench.checks.check import Check, on
from workbench.checks.support import phrases
from workbench.record.findings import Finding, Fix
from workbench.record.graph import Backward
from workbench.record.ops import Op
from workbench.record.recording import Recording
from workbench.record.training import Clip, GradEvent, Step

KIND = "scaled-gradient"
_LEAST_SCALED_LIMIT = 16


class ScaledGradient(Check):
    kind = KIND

    def start(self) -> None:
        self._pass: tuple[int, Op] | None = None
        """The latest scaled pass, and the product that scaled its loss."""
        self._scaled: set[int] = set()
        self._last_step = 0

    @on(Backward)
    def on_backward(self, backward: Backward) -> None:
        if backward.is_starting and (scaling := scaling_of(self.log, backward)):
            self._pass = backward.id, scaling

    @on(GradEvent)
    def on_grad_event(self, event: GradEvent) -> None:
        if self._pass is None:
            return
        if event.action == "filled" and event.by == self._pass[0]:
            self._scaled.update(event.leaves)
        elif event.action in ("unscaled", "scaled", "cleared", "replaced", "changed"):
            self._scaled.difference_update(event.leaves)

    @on(Clip)
    def on_clip(self, clip: Clip) -> None:
        if self._pass is None or clip.limit is None or clip.only_measures:
            return
        if scaled := self._scaled.intersection(clip.leaves):
            explain = partial(_explain_clip, clip, self._pass[1], scaled)
            self.findings.report((self, clip.user_frame), explain, self._last_step)

    @on(Step)
    def on_step(self, step: Step) -> None:
        if self._pass and (scaled := self._scaled.intersection(step.applied)):
            # A fused optimizer is handed the scale, and a hand-written update may divide by it.
            if not (step.is_unscaled or step.optimizer.is_hand_written):
                explain = partial(_explain_step, step, self._pass[1], scaled)
                self.findings.report((self, step.user_frame), explain, self._last_step)
            self._scaled -= scaled
        self._last_step = step.id


def _explain_clip(
    clip: Clip, scaling: Op, scaled: set[int], recording: Recording
) -> Finding | None:
    ops = recording.ops.values()
    reads_scale = any(GIVES_A_FLOAT[o.name] and o.frame.in_scaler for o in ops)
    if reads_scale and (clip.limit or 0) >= _LEAST_SCALED_LIMIT:
        return None
    weights = among(recording.optimizers, scaled)
    holders = {row.key for row in recording.optimizers if among([row], scaled)}
    unscaled = (event.leaves for event in recording.grad_events if event.action == "unscaled")
    if not holders and any(not set(each).isdisjoint(clip.leaves) for each in unscaled):
        weights = [each.tensor for key, each in described(recording).items() if key in scaled]
        fix = Fix(
            "`unscale_` reaches only what its optimizer holds, and no optimizer is known to hold "
            "these. Give them to it, or freeze them with `requires_grad_(False)`.",
            clip.place,
        )
    else:
        fix = Fix(
            "Call `scaler.unscale_(optimizer)` just before this, once for each step and for each "
            "optimizer that holds them. If several backward calls add up to one step, unscale and "
            "clip only after the last.",
            clip.place,
            scaler.unscaling_first(clip, scaling, len(holders)),
        )
    return Finding(
        KIND,
        "gradients are clipped while they are still scaled",
        evidence=(
            phrases.line("scaled", scaling.place, "the loss is multiplied by the scale"),
            phrases.line("clipped", clip.place, f"to a limit of {clip.limit:g}", is_cause=True),
        ),
        fix=fix,
        notes=(f"They are those of {phrases.names_of(recording, weights)}.",) if weights else (),
        severity="warning",
    )


def _explain_step(step: Step, scaling: Op, scaled: set[int], recording: Recording) -> Finding:
    weights = among([step.optimizer], scaled)
    return Finding(
        KIND,
        f"{step.optimizer.type_name} steps on gradients that are still scaled",
        evidence=(
            phrases.line("scaled", scaling.place, "the loss is multiplied by the scale"),
            phrases.line("stepped", step.place, "nothing has unscaled them", is_cause=True),
        ),
        fix=Fix(
            "Call `scaler.step(optimizer)` in place of `optimizer.step()`, and `scaler.update()` "
            "once after the last optimizer has stepped.",
            step.place,
            scaler.stepping_through_it(recording, step, scaling),
        ),
        notes=(f"They are those of {phrases.names_of(recording, weights)}.",),
        severity="warning",
    )
