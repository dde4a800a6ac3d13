"""`misplaced-clip`: a limit of 0 or below leaves a step no gradient, or the opposite one.

Configurations often say "no clipping" that way, and torch takes the limit at its word. The cause is
the call of `clip_grad_norm_`, or for 0 also of `clip_grad_value_`. This is a warning, from the
third step in a row that applies such gradients. A call whose gradients no step applies draws none.
"""

from __future__ import annotations

from collections import Counter
from functools import partial

from workbench.analysis.gradient_history import among
from workbench.checks.check import Check, on
from workbench.checks.support import phrases
from workbench.record.findings import Finding, Fix
from workbench.record.recording import Recording
from workbench.record.training import Clip, GradEvent, Step

KIND = "misplaced-clip"
_LEAST_STEPS = 3


class ClippedAway(Check):
    kind = KIND

    def start(self) -> None:
        self._clips: dict[int, Clip] = {}
        """By leaf, the one that its gradient has been through."""
        self._in_a_row: Counter[int] = Counter()

    @on(Clip)
    def on_clip(self, clip: Clip) -> None:
        # The program's own `clamp_(min=0)` has that limit too.
        if clip.limit is not None and clip.limit <= 0 and clip.is_torchs:
            self._clips.update(dict.fromkeys(clip.leaves, clip))

    @on(GradEvent)
    def on_grad_event(self, event: GradEvent) -> None:
        if self._clips and event.action in ("filled", "replaced", "changed", "cleared"):
            for leaf in event.leaves:
                self._clips.pop(leaf, None)

    @on(Step)
    def on_step(self, step: Step) -> None:
        key = step.optimizer.key
        if not (clips := self._clips and [*filter(None, map(self._clips.get, step.applied))]):
            self._in_a_row.pop(key, None)
            return
        self._in_a_row[key] += 1
        if self._in_a_row[key] >= _LEAST_STEPS:
            self.findings.report((self, clips[0].user_frame), partial(_explain, clips[0], step))


def _explain(clip: Clip, step: Step, _recording: Recording) -> Finding:
    name, how = step.optimizer.type_name, "on zeros" if clip.limit == 0 else "the wrong way"
    applied = set(step.applied).intersection(clip.leaves)
    return Finding(
        KIND,
        f"gradients are clipped to a limit of {clip.limit:g}, so {name} steps {how}",
        evidence=(
            phrases.line("clipped", clip.place, "this does not turn clipping off", is_cause=True),
            phrases.line("stepped", step.place, phrases.step_name(step)),
        ),
        fix=Fix(
            'Skip the call unless the limit is above 0, or give it `float("inf")`.', clip.place
        ),
        severity="warning",
        parameters=tuple(among([step.optimizer], applied)),
    )
