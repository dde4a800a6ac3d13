"""`unapplied-gradient`: before each step, some backward call's gradients are cleared unused.

If `zero_grad()` runs for every micro-batch, only the last one of each step counts. The cause is the
line that clears them. This is a warning, at both levels, and is withdrawn if later steps differ.

A backward call draws none if anything but a clip is done with any gradient that it leaves, or a
hook watches it. So an attack that reads the input's gradient, the first pass of sharpness-aware
training, a step that a `GradScaler` skips and an incomplete group at the end of an epoch are fine.
So is a closure that is called once more for its loss.
"""

from __future__ import annotations

from collections import defaultdict
from functools import partial

from workbench.analysis.edits import loop
from workbench.analysis.gradient_history import (
    Accumulation,
    GradientHistory,
    Looks,
    is_in_a_closure,
    is_watched,
)
from workbench.checks.check import Check, on
from workbench.checks.support import phrases
from workbench.record.findings import Finding, Fix
from workbench.record.readings import CellStart
from workbench.record.recording import Recording
from workbench.record.training import Step

KIND = "unapplied-gradient"


class DiscardedGradient(Check):
    kind = KIND
    is_provisional = True

    def start(self) -> None:
        self._looks = Looks(repeats=4)

    @on(CellStart)
    def on_cell_start(self, _row: CellStart) -> None:
        self._looks.start_over()

    @on(Step)
    def on_step(self, step: Step) -> None:
        key = step.optimizer.key
        if (since := self._looks.since(key, step.id)) is None:
            return
        dropped = _dropped_before_each_step(GradientHistory(self.log, since), step)
        if not dropped:
            self.findings.withdraw((self, key))
        explain = partial(_explain, dropped, step)
        self._looks.note(key, bool(dropped) and self.findings.report((self, key), explain, since))


def _dropped_before_each_step(history: GradientHistory, step: Step) -> list[Accumulation]:
    """Those of the latest step, if every step comes after some."""
    steps = [each for each in history.steps.values() if each.optimizer.key == step.optimizer.key]
    own = [each for each in history.accumulations if not each.leaves.isdisjoint(step.applied)]
    if not own or any(each.of("replaced", "changed") for each in own):
        return []
    kept = [each.of("filled") for each in own if each.cleared is None]
    lines = {fill.user_frame for fills in kept for fill in fills}
    # A pass from another line may have been clipped for the norm which that returns.
    is_one_line = len({fill.user_frame for each in own for fill in each.of("filled")}) == 1
    used, dropped = history.used_passes(or_clipped=not is_one_line), defaultdict(list)
    used.update(fill.by for fills in kept for fill in fills)  # This step applies them.
    # A closure is often called once more after the step, for the loss that it returns.
    closures = {fill.user_frame for fills in kept for fill in fills if is_in_a_closure(fill)}
    for each in own:
        fills = [fill for fill in each.of("filled") if fill.user_frame not in closures]
        if fills and each.cleared and used.isdisjoint(fill.by for fill in fills):
            dropped[next((s.id for s in steps if s.id > each.cleared.id), step.id)].append(each)
    latest = dropped.get(step.id, [])
    # Where one line's passes do add up, the few that are dropped are an incomplete group.
    adds_up = any(len(fills) > len({fill.user_frame for fill in fills}) for fills in kept)
    is_same_line = any(each.of("filled")[0].user_frame in lines for each in latest)
    if len(steps) < 2 or len(dropped) < len(steps) or not lines or (adds_up and is_same_line):
        return []
    return latest


def _explain(dropped: list[Accumulation], step: Step, recording: Recording) -> Finding | None:
    fill, clear = dropped[0].of("filled")[0], dropped[0].cleared
    if clear is None or clear.place is None or is_watched(recording):
        return None
    # With two losses, the one that is dropped may never have been meant to train.
    lines = {each.user_frame for each in recording.grad_events if each.action == "filled"}
    count = len({fill.by for each in dropped for fill in each.of("filled")})
    return Finding(
        KIND,
        f"before each step of {step.optimizer.type_name}, the gradients of {count} backward "
        f"call{'s' * (count > 1)} are cleared unused",
        evidence=(
            phrases.line("backward", fill.place),
            phrases.line("cleared", clear.place, "nothing has used them", is_cause=True),
            phrases.line("stepped", step.place, "applies only what came after"),
        ),
        fix=Fix(
            "Clear the gradients once for each step, before the first of the backward calls that "
            "it should add up. If each of them is meant to have a step of its own, move `step()` "
            "into their loop instead. If this one is not meant to train anything, remove it.",
            clear.place,
            loop.moving_the_clearing(recording, clear, step) if len(lines) == 1 else None,
        ),
        severity="warning",
    )
