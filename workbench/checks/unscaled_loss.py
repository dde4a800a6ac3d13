"""`scaled-gradient`: a `GradScaler` unscales the gradients of a loss that it never scaled.

They are then thousands of times too small, so that loss teaches next to nothing. The cause is the
backward call that lacks `scaler.scale`. This is a warning, at both levels.

These draw none: a loss or gradients that the program multiplies itself, a pass that comes after
`unscale_`, and one that goes on from the gradients of a scaled one.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial

from workbench.analysis.edits import scaler
from workbench.analysis.gradient_history import GradientHistory, Looks, among, is_watched
from workbench.analysis.losses import number_in, numel
from workbench.analysis.paths import reachable_from
from workbench.analysis.steps import is_a_scaling, scaling_of
from workbench.checks.check import Check, on
from workbench.checks.support import phrases
from workbench.record.findings import Finding, Fix
from workbench.record.graph import Backward
from workbench.record.ops import Op
from workbench.record.recording import Recording
from workbench.record.training import GradEvent, Step

KIND = "scaled-gradient"
_LEAST_SCALE = 16


class UnscaledLoss(Check):
    kind = KIND

    def start(self) -> None:
        self._looks = Looks(2)
        self._lines: set[object] = set()
        """Of the passes since the last step whose loss a scaler was not seen to scale."""
        self._has_unscaled = self._has_stepped = False

    @on(GradEvent)
    def on_grad_event(self, event: GradEvent) -> None:
        self._has_unscaled |= event.action == "unscaled"

    @on(Backward)
    def on_backward(self, backward: Backward) -> None:
        if not (self._has_unscaled and backward.is_starting) or backward.is_grad:
            return
        if self._has_stepped:  # Not sooner, since several optimizers may step after one pass.
            self._lines, self._has_stepped = set(), False
        if not scaling_of(self.log, backward):
            self._lines.add(backward.user_frame)

    @on(Step)
    def on_step(self, step: Step) -> None:
        self._has_stepped = True
        if not self._lines:
            return
        # A new backward line is looked at at once, however long the loop has run.
        key = self, step.optimizer.key, frozenset(self._lines)
        since = self._looks.since(key, step.id)
        if self.findings.report(key, None) or since is None:
            return
        if fills := _divided_fills(GradientHistory(self.log, since), step):
            self.findings.report(key, partial(_explain, step, fills), since, anew=True)


def _divided_fills(history: GradientHistory, step: Step) -> list[tuple[GradEvent, frozenset[int]]]:
    """Those that its optimizer has applied, and that nothing but the scaler had changed."""
    return [
        (fill, gradient.leaves)
        for applier, gradient, _ in history.applications()
        if applier.optimizer.key == step.optimizer.key
        for unscaled in gradient.of("unscaled")[:1]
        if not gradient.of("scaled", "changed", "replaced", before=unscaled.id)
        for fill in gradient.of("filled", before=unscaled.id)
    ]


def _ops_behind(recording: Recording, backward: Backward) -> list[Op | None]:
    """None stands for a node that the buffer has dropped."""
    nodes = map(recording.nodes.get, filter(None, reachable_from(recording, backward.roots)))
    return [node.op if node else None for node in nodes if not (node and node.is_leaf)]


def _may_scale(op: Op | None) -> bool:
    if op is None or is_a_scaling(op):
        return True
    if not ("mul" in op.name and op.outputs and numel(op.outputs[0]) == 1):
        return False
    has_a_constant = not all(each.requires_grad for each in op.inputs)
    return has_a_constant or abs(number_in(op) or 0) >= _LEAST_SCALE


def _may_go_on_from_another(recording: Recording, backward: Backward) -> bool:
    """Gradient caching and pipelines feed a pass with what a scaled one gave. So may a hook."""
    if backward.starting_gradients or is_watched(recording):
        return True
    start = max((step.id for step in recording.steps if step.id < backward.id), default=0)
    earlier = [each for each in recording.backwards.values() if start < each.id < backward.id]
    if not earlier:
        return False
    reads = (each for each in recording.grad_events if each.action == "read")
    is_read = any(earlier[0].id < each.id < backward.id for each in reads)
    return is_read or any(each.is_grad for each in earlier)


def _explain(
    step: Step, fills: Sequence[tuple[GradEvent, frozenset[int]]], recording: Recording
) -> Finding | None:
    passes = filter(None, map(recording.backwards.get, dict.fromkeys(f.by or 0 for f, _ in fills)))
    for backward in passes:
        if any(map(_may_scale, _ops_behind(recording, backward))):
            continue
        if _may_go_on_from_another(recording, backward):
            continue
        leaves = (leaf for fill, own in fills if fill.by == backward.id for leaf in own)
        weights = among([step.optimizer], leaves)
        return Finding(
            KIND,
            "the gradients of a loss that was never scaled are divided by the scale",
            evidence=(
                phrases.line("backward", backward.place, "this loss is not scaled", is_cause=True),
                phrases.line("stepped", step.place, "the scaler has unscaled them"),
            ),
            fix=Fix(
                "Call `scaler.scale(loss).backward()` here too.",
                backward.place,
                scaler.scaling_the_loss(backward, step),
            ),
            notes=(f"They are those of {phrases.names_of(recording, weights)}.",),
            severity="warning",
        )
    return None
