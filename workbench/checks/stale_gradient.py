"""`stale-gradient`: an optimizer steps on gradients that its last step already used.

Nothing cleared or replaced them in between, so they pile up. The cause is that `step()`. This is a
warning, at both levels.

A hand-written update counts as a step: a line that writes a gradient's values into its leaf.
Its finding is withdrawn if an optimizer then steps that leaf.

Several backward calls before one step draw none. Nor does any way of clearing or replacing `.grad`,
or a write to it between the step and the next backward call, such as a decay. Nor do gradients
that the replay of a CUDA graph writes.

LBFGS moves the weights between the calls of its closure, so each call has to clear the gradients.

The fix names the backward call that `zero_grad()` has to precede. Right after the step is too
early where another loss reaches the same weights, as a generator's reaches the discriminator.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Hashable
from dataclasses import replace
from functools import partial
from itertools import pairwise

from workbench.analysis import naming
from workbench.analysis.edits import loop
from workbench.analysis.gradient_history import is_in_a_closure
from workbench.checks.check import Check, on
from workbench.checks.support import phrases
from workbench.record.findings import Evidence, Finding, Fix
from workbench.record.graph import Backward
from workbench.record.ops import Op
from workbench.record.recording import Recording
from workbench.record.tensors import TensorState
from workbench.record.training import GradEvent, Optimizer, Step

KIND = "stale-gradient"
_MOST_REMEMBERED = 200_000


class StaleGradient(Check):
    kind = KIND

    def start(self) -> None:
        self._steps: dict[int, Step] = {}
        """By optimizer, its latest."""
        self._used_by: dict[int, tuple[int, ...]] = {}
        """By leaf, the optimizers that have applied the gradient which it has now."""
        self._by_hand: dict[object, set[int]] = {}
        """By each hand-written update that has a finding, the leaves that it is about."""
        self._reports = Counter[object]()
        self._filled: set[int] = set()
        """The leaves whose gradient came from backward, and has not been cleared since."""
        self._is_refilled = False
        """Since the last step, a pass in a closure has added to such a gradient."""
        self._closures: dict[Hashable, bool] = {}
        """By a backward call's line, whether it is in one."""

    @on(GradEvent)
    def on_grad_event(self, event: GradEvent) -> None:
        if event.action == "filled":
            if not self._filled.isdisjoint(event.leaves):
                if (line := event.user_frame) not in self._closures:
                    self._closures[line] = is_in_a_closure(event)
                self._is_refilled |= self._closures[line]
            self._filled.update(event.leaves)
        elif event.action in ("cleared", "replaced"):
            self._filled.difference_update(event.leaves)
            for leaf in event.leaves:
                self._used_by.pop(leaf, None)
        elif event.action not in ("read", "applied"):
            # A write between a step and the next pass shows that the gradient is looked after.
            last_pass = self.log.backwards[-1].id if self.log.backwards else 0
            for leaf in filter(self._used_by.__contains__, event.leaves):
                keys = self._used_by[leaf]
                self._used_by[leaf] = tuple(
                    key for key in keys if self._stepped_at(key) < last_pass
                )

    def may_withdraw(self, key: Hashable) -> bool:
        return any(key == (self, line) for line in self._by_hand)

    def _stepped_at(self, key: int) -> int:
        return self._steps[key].id if key in self._steps else 0

    @on(Step)
    def on_step(self, step: Step) -> None:
        key, used_by = step.optimizer.key, self._used_by
        if stale := {leaf for leaf in step.applied if key in used_by.get(leaf, ())}:
            explain = partial(_explain, self._steps[key], step, stale)
            if step.optimizer.is_hand_written:
                self._by_hand[step.user_frame] = stale
            # The second report has a whole round behind it, which makes for a better edit.
            self._reports[step.user_frame] += 1
            is_second = self._reports[step.user_frame] == 2
            self.findings.report((self, step.user_frame), explain, anew=is_second)
        elif self._is_refilled:
            since = self._stepped_at(key)
            self.findings.report((self, step.user_frame), partial(_in_a_closure, step), since)
        self._is_refilled = False
        if not step.optimizer.is_hand_written:
            # A line that moves what an optimizer trains only perturbs it, as an attack does.
            for line in [k for k, own in self._by_hand.items() if not own.isdisjoint(step.applied)]:
                del self._by_hand[line]
                self.findings.withdraw((self, line))
        if len(self._steps) + len(self._filled) > _MOST_REMEMBERED:
            self.start()
        self._steps[key] = step
        for leaf in self._filled.intersection(step.applied) - stale:
            self._used_by[leaf] = (*self._used_by.get(leaf, ()), key)

    @on(Optimizer)
    def on_optimizer(self, row: Optimizer) -> None:
        if not row.groups and (last := self._steps.pop(row.key, None)):
            for leaf in filter(self._used_by.__contains__, last.applied):
                del self._used_by[leaf]


def _in_a_closure(step: Step, recording: Recording) -> Finding | None:
    """Two passes of one step add up, though the optimizer has moved the weights between them."""
    since = max((each.id for each in recording.steps if each.id < step.id), default=0)
    own = set(step.applied)
    events = [e for e in recording.grad_events if since < e.id and not own.isdisjoint(e.leaves)]
    for first, second in pairwise(each for each in events if each.action != "read"):
        if first.action == second.action == "filled" and is_in_a_closure(second):
            between = (op for op in recording.op_rows if first.id < op.id < second.id)
            if any(op.writes and op.optimizer and _is_torchs(op) for op in between):
                return Finding(
                    KIND,
                    f"each call of {step.optimizer.type_name}'s closure adds to the gradients of "
                    "the one before",
                    evidence=(
                        phrases.line("added to", second.place, "nothing has cleared them"),
                        phrases.line("used again", step.place, phrases.step_name(step), True),
                    ),
                    fix=Fix(f"{phrases.clear(step.optimizer)} first in the closure.", second.place),
                    severity="warning",
                )
    return None


def _is_torchs(op: Op) -> bool:
    return (op.frame.library_file or "").startswith("torch/optim/")


def _explain(earlier: Step, step: Step, stale: set[int], recording: Recording) -> Finding:
    if finding := _in_a_closure(step, recording):
        return finding
    name = step.optimizer.type_name
    weights = [each for each in step.optimizer.parameters if each.identity in stale]
    passes = [b for b in recording.backwards.values() if earlier.id < b.id and not b.is_nested]
    fix = _fix(recording, step, _passes_into(recording, weights, passes))
    return Finding(
        KIND,
        f"{name} steps on gradients that its last step already used",
        evidence=(
            Evidence("used", earlier.place, "the step before"),
            *(Evidence("added to", each.place, "nothing has cleared them") for each in passes[:1]),
            Evidence("used again", step.place, phrases.step_name(step), is_cause=True),
        ),
        fix=replace(fix, rewrite=loop.clearing_the_stale(recording, step)),
        notes=(f"They are those of {phrases.names_of(recording, weights)}.",),
        severity="warning",
    )


def _fix(recording: Recording, step: Step, passes: list[Backward]) -> Fix:
    clear = phrases.clear(step.optimizer)
    if not passes:
        advice = f"{clear} just before the first backward call that its step is meant to use."
        return Fix(advice, step.place)
    # Those that another optimizer's step follows are taken to be that optimizer's.
    began = max((other.id for other in recording.steps if other.id < passes[-1].id), default=0)
    own = [each for each in passes if each.id > began]
    first = own[0].place
    if len(own) == 1:
        advice = f"{clear} just before the backward call {naming.at(first)}."
    else:
        advice = (
            f"{clear} once for each step, just before the first of the {len(own)} backward calls "
            f"that the step adds up, {naming.at(first)}."
        )
    if own != passes:
        advice += (
            f" That also drops what the backward call {naming.at(passes[0].place)} leaves in "
            "these weights; clear before that one only if its loss should train them too."
        )
    return Fix(advice, first)


def _passes_into(
    recording: Recording, weights: list[TensorState], passes: list[Backward]
) -> list[Backward]:
    """Those that added to these gradients."""
    identities = {weight.identity for weight in weights}
    fills = (event for event in recording.grad_events if event.action == "filled")
    adding = {event.by for event in fills if not identities.isdisjoint(event.leaves)}
    return [backward for backward in passes if backward.id in adding]
