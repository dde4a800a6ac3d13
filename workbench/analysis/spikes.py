"""Telling when a gradient's norm has left its own history, and what left it first."""

from __future__ import annotations

import math
from collections.abc import Hashable, Iterable, Mapping
from itertools import takewhile
from typing import NamedTuple

from workbench.analysis import history, op_facts
from workbench.record.ops import Op, states_in
from workbench.record.readings import Leap, Magnitude
from workbench.record.recording import Recording

LEAP = 1000
_ABOVE_ALL, _LARGE_NORM, _LOSS_LEAP, _WEIGHT_LEAP, _FIRST_PASSES = 10, 100, 100, 10, 2
_LEAST_LEAP, _LARGE_LOSS, _LOSS_SWING = 30, 100, 2


class Sizes(NamedTuple):
    norm: float = 0.0
    loss: float = 0.0

    def at_least(self, other: Sizes) -> Sizes:
        return Sizes(max(self.norm, other.norm), max(self.loss, other.loss))


class NormHistory:
    """Of one backward call. What is usual lags behind, so that growth cannot drag it along."""

    def __init__(self) -> None:
        self.count = 0
        self.usual = self._ever = self._earlier = self._latest = Sizes()
        """Each is the greatest over some passes. The blocks of passes double in length."""

    def is_leap(self, now: Sizes) -> bool:
        usual = self.usual
        if not now.norm > max(LEAP * usual.norm, _ABOVE_ALL * self._ever.norm) > 0:
            return False
        if now.loss <= _LOSS_SWING * usual.loss:
            # A model that leaves a plateau does so at its start or by degrees, and then settles.
            recent = max(self._earlier.norm, self._latest.norm)
            is_sudden = self.count > _FIRST_PASSES and now.norm > _LEAST_LEAP * recent
            return now.norm > (_LARGE_NORM if is_sudden else max(_LARGE_NORM, LEAP**2 * usual.norm))
        # A trained model's loss and norm are near 0, and both leap at a sample that it gets wrong.
        if now.loss <= _LARGE_LOSS and now.norm * usual.loss < _ABOVE_ALL * usual.norm * now.loss:
            return False
        return now.norm > (1 if now.loss > _LOSS_LEAP * usual.loss > 0 else _LARGE_NORM)

    def is_usual(self, now: Sizes) -> bool:
        return self.count <= _FIRST_PASSES or now.norm <= _ABOVE_ALL * self._ever.norm

    def add(self, now: Sizes) -> None:
        self.count += 1
        self._latest = self._latest.at_least(now)
        if self.count == 1 or (self.count <= _FIRST_PASSES and not self._ever.norm):
            self.usual = self._ever = self._latest
        elif self.count.bit_count() == 1:
            self.usual = self._earlier if self._earlier.norm else self.usual
            self._ever = self._ever.at_least(self.usual)
            self._earlier, self._latest = self._latest, Sizes()


class HealthyStep(dict[Hashable, float]):
    """The largest element that was seen at each place."""

    largest_weight = 0.0

    def add(self, magnitudes: Iterable[tuple[Hashable, Magnitude]]) -> None:
        for key, each in magnitudes:
            if math.isfinite(each.size):
                self[key] = max(self.get(key, 0.0), each.size)
                if each.of == "weight":
                    self.largest_weight = max(self.largest_weight, each.size)

    def first_leap(self, magnitudes: list[tuple[Hashable, Magnitude]]) -> Leap | None:
        """Weights and inputs come before what is computed from them."""
        # A bias starts at zero, so a weight is compared with the largest of all.
        weights = [each for key, each in magnitudes if each.of == "weight" and key in self]
        largest = max(weights, key=lambda each: each.size, default=None)
        if largest and largest.size > _WEIGHT_LEAP * self.largest_weight > 0:
            return Leap(largest, self.largest_weight)
        leaps = list(_leaps(magnitudes, self))
        greatest = max((leap.ratio for leap in leaps if math.isfinite(leap.ratio)), default=0.0)
        # Some values swing widely from batch to batch, so a small leap beside a huge one is none.
        least = max(_LEAST_LEAP, greatest**0.25)
        first = next((leap for leap in leaps if leap.ratio >= least), None)
        return first and self._past_new_calls(first, magnitudes)

    def _past_new_calls(self, leap: Leap, magnitudes: list[tuple[Hashable, Magnitude]]) -> Leap:
        """A call that no healthy step made has no size to be compared with, but may have fed it."""
        least, fed = _LEAST_LEAP * leap.usual, leap.magnitude
        earlier = list(takewhile(lambda pair: pair[1] is not fed, magnitudes))
        for key, each in reversed(earlier):
            if key not in self and each.size >= least and _feeds(each, fed):
                fed = each
        return Leap(fed, leap.usual, is_new=fed is not leap.magnitude)


def _feeds(earlier: Magnitude, later: Magnitude) -> bool:
    if earlier.of == "gradient":
        made = {state.storage for state in later.op.outputs}
        return any(state.storage in made for state in earlier.op.inputs)
    is_taken = earlier.tensor and any(s.storage == earlier.tensor.storage for s in later.op.inputs)
    return bool(is_taken) and earlier.of != "weight" and later.of != "input"


def may_magnify(recording: Recording, op: Op) -> bool:
    """Whether its result can be far larger than what it was given."""
    if not op_facts.DIVIDES[op.name] or len(op.given) < 2:
        return op_facts.MAKES_SMALL_VALUES_LARGE[op.name]
    divisor = op.given[1]
    if isinstance(divisor, int | float):
        return abs(divisor) * _LEAST_LEAP < 1
    # A data set's own mean and deviation are constants, and as large at every step.
    since = history.last_full_pass(recording, op.id)
    makers = (history.producer(recording, each, op.id) for each in states_in([divisor]))
    made = next(filter(None, makers), None)
    while made and made.op.id > since and op_facts.SELECTS[made.op.name]:
        made = history.producer(recording, made.op.inputs[0], made.op.id)
    return bool(made and made.op.id > since and made.op.inputs)


def _leaps(
    magnitudes: Iterable[tuple[Hashable, Magnitude]], usual: Mapping[Hashable, float]
) -> Iterable[Leap]:
    known = ((each, usual.get(key)) for key, each in magnitudes if each.of != "weight")
    return (Leap(each, size) for each, size in known if size)
