"""Telling when a gradient's norm has left its own history, and what left it first."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Hashable, Iterable
from itertools import takewhile
from typing import NamedTuple

from workbench.analysis import history, op_facts
from workbench.analysis.nonfinite import may_leave_its_domain
from workbench.record.ops import Op, states_in
from workbench.record.readings import Leap, Magnitude
from workbench.record.recording import Recording

LEAP = 1000
_ABOVE_ALL, _LARGE_NORM, _LOSS_LEAP, _WEIGHT_LEAP, _FIRST_PASSES = 10, 100, 100, 10, 2
_LEAST_LEAP, _LARGE_LOSS, _LOSS_SWING = 30, 100, 2
_BATCH_SWING, _LEAST_GROWTH, _MOST_SUMMED = 3, 1.5, 8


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
        weights = [Leap(m, self[key]) for key, m in magnitudes if m.of == "weight" and key in self]
        largest = max(weights, key=lambda each: each.magnitude.size, default=None)
        if largest and largest.magnitude.size > _WEIGHT_LEAP * self.largest_weight > 0:
            return largest
        compared = [Leap(each, size) for key, each in magnitudes if (size := self.get(key))]
        leaps = [leap for leap in compared if leap.magnitude.of != "weight"]
        greatest = max((leap.ratio for leap in leaps if math.isfinite(leap.ratio)), default=0.0)
        # Some values swing widely from batch to batch, so a small leap beside a huge one is none.
        least = max(_LEAST_LEAP, greatest**0.25)
        first = next((leap for leap in leaps if leap.ratio >= least), None)
        if first is None:
            return None
        new = self._past_new_calls(first, magnitudes)
        earlier = takewhile(lambda leap: leap is not first, compared)
        return new if new.is_new else _where_growth_began([*earlier, first])

    def _past_new_calls(self, leap: Leap, magnitudes: list[tuple[Hashable, Magnitude]]) -> Leap:
        """A call that no healthy step made has no size to be compared with, but may have fed it."""
        least, fed = _LEAST_LEAP * leap.usual, leap.magnitude
        earlier = list(takewhile(lambda pair: pair[1] is not fed, magnitudes))
        for key, each in reversed(earlier):
            if key not in self and each.size >= least and _feeds(each, fed):
                fed = each
        return Leap(fed, leap.usual, is_new=fed is not leap.magnitude)


def _where_growth_began(leaps: list[Leap]) -> Leap:
    """Factors that have each grown a little make a product that leaps, as the last one here did."""
    given, position = _operands(leaps), len(leaps) - 1
    while leaps[position].ratio >= _BATCH_SWING:
        leap, operands = leaps[position], given[position]
        if not _follows_from(leap, [leaps[each] for each in operands]):
            return leap if leap is leaps[-1] else leap._replace(led_to=leaps[-1])
        computed = [each for each in operands if leaps[each].magnitude.of != "weight"]
        if not computed:
            break
        position = max(computed, key=lambda each: leaps[each].ratio)
    weights = (leap for leap in leaps if leap.magnitude.of == "weight" and leap.ratio > 1)
    grown = max(weights, key=lambda leap: leap.ratio * leap.magnitude.size, default=None)
    return grown._replace(led_to=leaps[-1]) if grown else leaps[-1]


def _operands(leaps: list[Leap]) -> list[list[int]]:
    """For each, the positions of those that it was computed from."""
    values: dict[int, int] = {}
    gradients: dict[int, list[int]] = defaultdict(list)
    by_op: dict[int, list[int]] = {}
    operands = []
    for position, ((of, op, tensor, _), *_) in enumerate(leaps):
        own: list[int] = []
        if of in ("result", "gradient"):
            known = [values[each.storage] for each in op.inputs if each.storage in values]
            own += by_op.setdefault(op.id, known)
        if tensor is not None:
            values[tensor.storage] = position
        else:
            came = (each for state in op.outputs for each in gradients[state.storage])
            own += [each for each in came if leaps[each].magnitude.op.id != op.id][-_MOST_SUMMED:]
            for state in op.inputs:
                gradients[state.storage].append(position)
        operands.append(own)
    return operands


def _follows_from(leap: Leap, operands: list[Leap]) -> bool:
    """Otherwise the op has done that itself, or a Python number that it was given."""
    op, growth = leap.magnitude.op, math.prod(max(1.0, each.ratio) for each in operands)
    if op_facts.GROWS_WITH_ITS_OPERANDS[op.name] and len(op.inputs) > 1:
        return growth >= _LEAST_GROWTH
    is_steep = op_facts.MAKES_SMALL_VALUES_LARGE[op.name] or may_leave_its_domain(op)
    least = leap.ratio / _BATCH_SWING if is_steep else leap.ratio ** (1 / 3)
    return bool(operands) and growth >= least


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
