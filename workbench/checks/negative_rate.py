"""`unapplied-gradient`: a schedule has run past its end, and taken a learning rate below 0.

Each step then goes up the gradient, and undoes what the earlier ones learned. torch checks a rate
only when the optimizer is built. The cause is the `step()`. This is a warning, from the third such
step.

These draw none: a rate that is negative from the start, and one whose sign the program flips, as
for gradient ascent.
"""

from __future__ import annotations

from dataclasses import dataclass
from functools import partial

from workbench.analysis.steps import LEAST_OF_THE_HIGHEST_RATE
from workbench.checks.check import Check, on
from workbench.checks.support import phrases
from workbench.record.findings import Finding, Fix
from workbench.record.recording import Recording
from workbench.record.training import Optimizer, Step

KIND = "unapplied-gradient"
_LEAST_STEPS = 3
_MOST_STEEPENING = 1.5
"""A schedule falls through 0 about as it fell before. A flip of the sign is a longer fall."""


@dataclass
class _Rate:
    """Of one group."""

    latest: float
    highest: float
    fall: float = 0.0
    """How far its latest change took it down."""
    has_overshot: bool = False
    steps_below: int = 0

    def follow(self, now: float) -> None:
        if fall := self.latest - now:
            self.has_overshot |= self.highest > 0 and 0 < fall <= _MOST_STEEPENING * self.fall
            self.latest, self.highest, self.fall = now, max(self.highest, now), fall
        self.has_overshot &= now < -LEAST_OF_THE_HIGHEST_RATE * self.highest
        self.steps_below = self.steps_below + 1 if self.has_overshot else 0


class NegativeRate(Check):
    kind = KIND

    def start(self) -> None:
        self._rates: dict[int, dict[int, _Rate]] = {}
        """By optimizer and group."""

    @on(Optimizer)
    def on_optimizer(self, row: Optimizer) -> None:
        if not row.groups:
            self._rates.pop(row.key, None)

    @on(Step)
    def on_step(self, step: Step) -> None:
        rates = self._rates.setdefault(key := step.optimizer.key, {})
        for group, now in enumerate(step.rates):
            if group in rates and now is not None:
                rates[group].follow(now)
            elif now is not None:
                rates[group] = _Rate(now, now)
        below = {group: rate for group, rate in rates.items() if rate.steps_below >= _LEAST_STEPS}
        if below and step.applied:
            self.findings.report((self, key), partial(_explain, step, below), step.id)


def _explain(step: Step, below: dict[int, _Rate], _recording: Recording) -> Finding:
    optimizer, rate = step.optimizer, next(iter(below.values()))
    which = f" in {len(below)} of its groups" * (len(below) < len(optimizer.groups))
    return Finding(
        KIND,
        f"the learning rate of {optimizer.type_name} has fallen below 0{which}, so its steps "
        "raise the loss",
        evidence=(
            phrases.line(
                "stepped", step.place, f"at {rate.latest:.3g}, down from {rate.highest:.3g}", True
            ),
        ),
        fix=Fix(
            "Its schedule has run past its end. Give the schedule the number of times that it is "
            "really stepped, and keep what it returns at 0 or above with `max(0, ...)`.",
            step.place,
        ),
        severity="warning",
        parameters=tuple(each for group in below for each in optimizer.groups[group]),
    )
