"""`unapplied-gradient`: an optimizer's steps have nothing to apply, or have a rate of 0.

If the gradients are cleared between backward and the step, the cause is the line that clears them.
That holds too for gradients that the program assigns, as to master weights. If backward is never
called, or the rate of every group is 0, it is the `step()`. This is a warning, at both levels, from
the third such step. It is withdrawn if that optimizer goes on to train.

An optimizer that has trained draws one if the gradients of the same backward call come to be
cleared before its steps, for 8 in a row plus three times its longest earlier run of empty steps.

A rate that has fallen below a billionth of its highest counts as 0, as it soon does if a schedule
for epochs is stepped at every batch. So does one that has never been above 1e-7, if its steps leave
most float32 weights as they were. A `LambdaLR` that returns the rate in place of a factor
gives such a one.

These draw none: a warm-up from a rate of 0 or a decay to it, one group at a rate of 0, steps that
only move a schedule on while the model does not run, and a hand-written update that takes the
gradients before they are cleared.
"""

from __future__ import annotations

import math
from collections.abc import Iterable
from dataclasses import dataclass
from functools import partial

from workbench.analysis import naming, weights
from workbench.analysis.edits import loop
from workbench.analysis.gradient_history import Accumulation, GradientHistory, among
from workbench.analysis.steps import LEAST_OF_THE_HIGHEST_RATE
from workbench.checks.check import Check, Explain, on
from workbench.checks.support import phrases
from workbench.record.findings import Finding, Fix
from workbench.record.log import Log
from workbench.record.readings import CellStart
from workbench.record.recording import Recording
from workbench.record.tensors import TensorState
from workbench.record.training import GradEvent, Optimizer, Step

KIND = "unapplied-gradient"
_LEAST_STEPS, _LEAST_STEPS_LATE, _RUN_FACTOR, _LEAST_SHARE = 3, 8, 3, 0.75
_TINY_RATE, _LEAST_RATIO = 1e-7, 3e-8
"""An update that is a smaller share of a float32 is mostly rounded away."""
_GIVES = ("filled", "replaced")


@dataclass
class _Tally:
    """Of one optimizer's steps in this cell."""

    last: int = 0
    steps: int = 0
    empty: int = 0
    at_rate_zero: int = 0
    """Both in a row."""
    most_empty: int = 0
    applied: GradEvent | None = None
    """The fill before its last step that was not empty."""
    highest_rate: float = 0.0


class IdleStep(Check):
    kind = KIND
    is_provisional = True

    def start(self) -> None:
        self._tallies: dict[int, _Tally] = {}
        self._zeroed: set[int] = set()
        self._fill: GradEvent | None = None

    @on(CellStart)
    def on_cell_start(self, _row: CellStart) -> None:
        self._tallies.clear()

    @on(Optimizer)
    def on_optimizer(self, row: Optimizer) -> None:
        if not row.groups:
            self._tallies.pop(row.key, None)
            self._zeroed.clear()

    @on(GradEvent)
    def on_grad_event(self, event: GradEvent) -> None:
        if event.action == "cleared":
            self._zeroed.update(event.leaves)
        elif event.action in ("filled", "replaced", "changed", "exported"):
            self._zeroed.difference_update(event.leaves)
            self._fill = event if event.action == "filled" else self._fill

    @on(Step)
    def on_step(self, step: Step) -> None:
        key = step.optimizer.key
        tally = self._tallies.setdefault(key, _Tally())
        previous, tally.last = tally.last, step.id
        tally.steps += 1
        if self._zeroed.issuperset(step.applied):
            tally.empty += 1
        else:
            tally.most_empty, tally.empty = max(tally.most_empty, tally.empty), 0
            tally.applied = self._fill
        rate = max(
            (math.inf if each is None else abs(each) for each in step.rates), default=math.inf
        )
        is_tiny = 0 < rate <= tally.highest_rate <= _TINY_RATE  # That of a warm-up rises.
        tally.highest_rate = max(tally.highest_rate, rate if rate < math.inf else 0)
        is_still = is_tiny or rate <= LEAST_OF_THE_HIGHEST_RATE * tally.highest_rate
        tally.at_rate_zero = tally.at_rate_zero + 1 if is_still else 0
        if tally.empty == tally.steps >= _LEAST_STEPS or self._has_stopped(tally, previous):
            explain: Explain = partial(_explain_empty, self.log, step, previous)
            self.findings.report((self, key), explain, previous)
        elif tally.at_rate_zero >= max(_LEAST_STEPS, _LEAST_SHARE * tally.steps) and step.applied:
            if is_tiny:
                explain = partial(_explain_tiny_rate, step, rate)
            elif rate:
                explain = partial(_explain_decay, step, tally.highest_rate, rate)
            else:
                explain = partial(_explain_rate, step)
            self.findings.report((self, key), explain, previous)
        elif not is_still:
            self.findings.withdraw((self, key))

    def _has_stopped(self, tally: _Tally, previous: int) -> bool:
        """What another loss leaves is rightly cleared, as when a discriminator's turns are over."""
        fill, applied = self._fill, tally.applied
        if tally.empty < _LEAST_STEPS_LATE + _RUN_FACTOR * tally.most_empty:
            return False
        return bool(fill and applied and fill.id > previous and fill.stack == applied.stack)


def _explain_empty(log: Log, step: Step, previous: int, recording: Recording) -> Finding | None:
    name = step.optimizer.type_name
    trainable = tuple(each for each in step.optimizer.parameters if each.requires_grad)
    updated = (weights.is_written_since(recording, each, previous) for each in trainable)
    if not step.applied and any(updated):
        return None
    cleared = [each for each in GradientHistory(log, previous).accumulations if each.cleared]
    copies = weights.copies_of_masters(recording, trainable).values()
    lost = _given_to(trainable, cleared) or [
        each for each in _given_to(copies, cleared) if not each.is_used()
    ]
    if any(each.is_applied or _is_kept_for(recording, each, step) for each in lost):
        return None
    if lost:
        last = max(lost, key=lambda each: each.of(*_GIVES)[-1].id)
        fill, clear = (last.of("filled") or last.of("replaced"))[-1], last.cleared
        assert clear is not None
        is_plain = fill.action == "filled" and not copies
        edit = loop.moving_the_clearing(recording, clear, step) if is_plain else None
        # Right after the step is too early where another loss reaches the same weights.
        when = f"after the step {naming.at(step.place)}"
        if len({each.user_frame for gradient in lost for each in gradient.of("filled")}) > 1:
            when = "before the first backward call that this step is meant to use"
        advice = f"Clear them {when} instead"
        if loop.pass_cut_by_a_step(recording, step):
            advice = "Call `zero_grad()`, `backward()` and `step()` in that order"
        return Finding(
            KIND,
            f"gradients are cleared between backward and the step, so {name} applies none",
            evidence=(
                phrases.line("backward" if fill.action == "filled" else "assigned", fill.place),
                phrases.line("cleared", clear.place, "no step has used them", bool(clear.place)),
                phrases.line("stepped", step.place, "there is nothing to apply", not clear.place),
            ),
            fix=Fix(f"{advice}.", clear.place or step.place, edit),
            severity="warning",
            parameters=(*trainable, *copies),
        )
    # A pass that misses them is the `detached-graph` checks' to explain.
    has_a_pass = any(not each.is_partial for each in recording.backwards.values())
    if has_a_pass or step.optimizer.is_hand_written:
        return None
    used = [node for node in recording.nodes.values() if node.op and not node.derived_from]
    if not (used and any(map(partial(weights.is_in_a_graph, recording), trainable))):
        return None
    was_grad = bool(recording.backwards)
    return Finding(
        KIND,
        f"{name} steps with no gradients, since backward is never called",
        evidence=(
            phrases.line("forward", used[-1].place, "the last call that has a graph"),
            phrases.line("stepped", step.place, "there is nothing to apply", is_cause=True),
        ),
        fix=Fix(
            "Call `backward()` on the loss before this step, with its parentheses.",
            step.place,
            loop.calling_backward(recording, step),
        ),
        notes=("`torch.autograd.grad` returns gradients, and leaves `.grad` as it was.",)
        * was_grad,
        severity="warning",
        parameters=trainable,
    )


def _given_to(leaves: Iterable[TensorState], among: list[Accumulation]) -> list[Accumulation]:
    identities = {each.identity for each in leaves}
    return [each for each in among if each.of(*_GIVES) and not identities.isdisjoint(each.leaves)]


def _is_kept_for(recording: Recording, gradient: Accumulation, step: Step) -> bool:
    """A hand-written update can take its values first, and apply them after the clearing."""
    if not (step.optimizer.is_hand_written and gradient.cleared):
        return False
    if (zeroing := recording.ops.get(gradient.cleared.by or 0)) is None:
        return True  # Setting `.grad` to None leaves the tensor as it is.
    zeroed, given_at = {w.after.storage for w in zeroing.writes}, gradient.of(*_GIVES)[-1].id
    readers = (key for storage in zeroed for key in recording.consumers.get(storage, ()))
    ops = (recording.ops[key] for key in readers if given_at < key < zeroing.id)
    # A reduction to one number, as for a log, does not keep a gradient.
    return bool(gradient.of("exported")) or any(
        result.storage not in zeroed and (result.shape or not op.inputs[0].shape)
        for op in ops
        for result in op.outputs
    )


def _explain_rate(step: Step, recording: Recording) -> Finding | None:
    # An optimizer that finds its own rate may leave `lr` at 0.
    if any(ratio for _, ratio in _update_ratios(recording, step)):
        return None
    advice = (
        "A schedule that warms up from 0 has to be stepped, and one that decays to 0 has to know "
        "how long the run is."
    )
    return _with_too_low_a_rate(step, "0, so nothing moves", "`lr` is 0 in every group", advice)


def _explain_tiny_rate(step: Step, rate: float, recording: Recording) -> Finding | None:
    """Such a rate is right for gradients that are large enough, so the updates decide."""
    still = total = 0
    for tensor, ratio in _update_ratios(recording, step):
        total += (size := math.prod(tensor.shape or ()))
        still += size * (ratio < _LEAST_RATIO and tensor.dtype == "float32")
    if still <= _LEAST_SHARE * total:
        return None
    outcome = f"{rate:.3g}, so next to nothing moves"
    advice = (
        "The function of a `LambdaLR` has to return a factor of that `lr`, not the rate itself."
    )
    return _with_too_low_a_rate(step, outcome, "its updates round away", advice)


def _update_ratios(recording: Recording, step: Step) -> list[tuple[TensorState, float]]:
    applied = set(step.applied)
    return [
        (leaf.tensor, update.ratio)
        for row in recording.update_rows
        for leaf, update in zip(row.leaves, row.updates, strict=True)
        if leaf.tensor.identity in applied and update.ratio is not None
    ]


def _with_too_low_a_rate(step: Step, outcome: str, detail: str, advice: str) -> Finding:
    optimizer = step.optimizer
    built = (phrases.line("built", optimizer.built.place),) if optimizer.built else ()
    return Finding(
        KIND,
        f"{optimizer.type_name} steps at a learning rate of {outcome}",
        evidence=(*built, phrases.line("stepped", step.place, detail, True)),
        fix=Fix(
            f"Check the `lr` that it is built with, and what its schedule returns. {advice}",
            optimizer.built.place if optimizer.built else step.place,
        ),
        severity="warning",
        parameters=tuple(among([optimizer], step.applied)),
    )


def _explain_decay(step: Step, highest: float, rate: float, _recording: Recording) -> Finding:
    optimizer = step.optimizer
    return Finding(
        KIND,
        f"the learning rate of {optimizer.type_name} has fallen from {highest:.3g} to {rate:.3g}, "
        "so next to nothing moves",
        evidence=(phrases.line("stepped", step.place, "as in most of its steps so far", True),),
        fix=Fix(
            "Check how often its schedule is stepped. `StepLR` and `ExponentialLR` are usually "
            "meant for each epoch, and not for each batch.",
            step.place,
        ),
        severity="warning",
        parameters=tuple(among([optimizer], step.applied)),
    )
