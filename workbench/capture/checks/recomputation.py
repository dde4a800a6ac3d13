"""Comparing a checkpointed region's recomputation with its first run."""

from __future__ import annotations

from collections import Counter
from collections.abc import Hashable
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from workbench.capture.checks.incidents import Describe, Incidents
from workbench.capture.decode import Decoder
from workbench.capture.log import BackwardRecord, RawCall
from workbench.capture.readings import Reading, Readings, is_readable, tensor_over
from workbench.capture.regions import Run
from workbench.capture.scopes import users_site
from workbench.capture.states import states_in
from workbench.record.incidents import Mismatch

# Of a tensor's norm. The two runs may pick different kernels, and some kernels are not repeatable.
_TOLERANCE, _TOLERANCE_IN_HALF = 1e-3, 5e-2
_HALF = (torch.float16, torch.bfloat16)
_HOLDS_GARBAGE = ("empty", "new_empty", "__setitem__", "resize")
_SKETCHES_PER_CALL = 4


class _Entry(NamedTuple):
    call: RawCall
    sketches: list[Reading] | None
    """None at the light level, and for a call that did not finish."""
    has_finished: bool
    given: list[Reading]
    """Of its constants from outside the region, for when there is no result to compare."""


@dataclass
class _Transcript:
    run: Run
    entries: dict[Hashable, _Entry] = field(default_factory=dict)
    """By the call's place and its number there, so that an extra call shifts no other."""
    counts: Counter[Hashable] = field(default_factory=Counter)
    made: set[int] = field(default_factory=set)

    def add(self, entry: _Entry) -> None:
        call = entry.call
        place = (call.scope.code, call.scope.code.spot(call.offset), call.operation.name)
        self.counts[place] += 1
        self.made.update(id(state.storage) for state in call.outputs)
        self.entries[place, self.counts[place]] = entry


_Pair = tuple[_Entry | None, _Entry | None]


class Recomputations:
    def __init__(self, readings: Readings, incidents: Incidents) -> None:
        self._readings, self._incidents = readings, incidents
        self._firsts: WeakKeyDictionary[Any, _Transcript] = WeakKeyDictionary()
        self._again: dict[Run, tuple[_Transcript, _Transcript]] = {}

    def after_call(self, call: RawCall, results: list[Tensor] | None, reads_values: bool) -> None:
        """`results` is None if it raised, as the last call of a recomputation is made to."""
        transcript = self._transcript_of(call.scope.region) if call.scope.region else None
        if transcript is None:
            return
        sketches = None
        if reads_values and results is not None:
            taken = {id(state.storage) for state in states_in(call.args)}
            is_view = not call.operation.writes_first_argument and all(
                id(state.storage) in taken for state in call.outputs
            )
            if not (is_view or call.operation.name.startswith(_HOLDS_GARBAGE)):
                readable = filter(is_readable, results[:_SKETCHES_PER_CALL])
                sketches = list(map(self._readings.sketch, readable))
        given = self._constants(call, transcript) if reads_values else []
        transcript.add(_Entry(call, sketches, results is not None, given))

    def _constants(self, call: RawCall, transcript: _Transcript) -> list[Reading]:
        # Running statistics move on, and a write has changed what it was given.
        may_differ = "norm" in call.operation.name or call.operation.writes_first_argument
        if transcript.run.is_reentrant or may_differ:
            return []
        states = [
            state
            for state in states_in(call.args)
            if not (state.requires_grad or id(state.storage) in transcript.made)
        ]
        tensors = (tensor_over(state) for state in states[:_SKETCHES_PER_CALL])
        return [self._readings.sketch(tensor) for tensor in tensors if tensor is not None]

    def _transcript_of(self, run: Run) -> _Transcript | None:
        owner = run.owner()
        if owner is None:
            return None
        if not run.is_recomputation:
            if owner not in self._firsts:
                self._firsts[owner] = _Transcript(run)
            return self._firsts[owner]
        if run not in self._again and owner in self._firsts:
            self._again[run] = (self._firsts[owner], _Transcript(run))
        return self._again[run][1] if run in self._again else None

    def conclude(self, backward: BackwardRecord) -> None:
        """Call once the readings are fetched."""
        found: dict[Hashable, _Pair] = {}
        for first, again in self._again.values():
            if pair := _first_that_matters(first, again, has_failed=False):
                call = next(filter(None, pair)).call
                found.setdefault(("recomputed", users_site(call.scope, call.offset)), pair)
        for key, pair in found.items():
            self._incidents.report(key, partial(_describe, pair, backward, True))

    def behind_failure(self, backward: BackwardRecord, reads_values: bool) -> Describe | None:
        if not self._again:
            return None
        first, again = list(self._again.values())[-1]
        pair = _first_that_matters(first, again, has_failed=True)
        pair = pair or _first_that_matters(first, again, has_failed=False)
        pair = pair or _first_with_other_settings(first, again)
        if pair is None:
            missing = (entry for key, entry in first.entries.items() if key not in again.entries)
            is_complete = all(entry.has_finished for entry in again.entries.values())
            pair = (entry, None) if is_complete and (entry := next(missing, None)) else None
        return partial(_describe, pair, backward, reads_values) if pair else None

    def end_pass(self) -> None:
        self._again.clear()


def _first_that_matters(first: _Transcript, again: _Transcript, has_failed: bool) -> _Pair | None:
    """The call at which a difference began that went on to reach a saved value."""
    began: dict[int, _Pair] = {}
    extra: _Pair | None = None
    for key, entry in again.entries.items():
        call, twin = entry.call, first.entries.get(key)
        inputs = states_in(call.given)
        upstream = [began[id(state.storage)] for state in inputs if id(state.storage) in began]
        pair = min(upstream, key=_moment, default=(twin, entry))
        is_differentiated = call.grad_enabled and any(
            state.requires_grad for state in (call.outputs or inputs)
        )
        if twin is None:
            # A reentrant first run has gradients off, and so may rightly take another branch.
            if is_differentiated and not again.run.is_reentrant:
                return pair
            extra = extra or (pair if is_differentiated else None)
            is_different = True
        elif not entry.has_finished:
            is_given_others = _apart(twin.given, entry.given, _TOLERANCE)
            if ((upstream or is_given_others) and is_differentiated) or (
                has_failed and _takes_other_shapes(twin, entry)
            ):
                return pair
            continue
        else:
            is_reshaped = _shapes(twin.call.outputs) != _shapes(call.outputs)
            unread = entry.sketches is None or twin.sketches is None
            is_suspect = bool(upstream) or _settings(twin) != _settings(entry)
            is_different = is_reshaped or (is_suspect if unread else _part(twin, entry))
            if is_differentiated and (
                is_reshaped or (is_different and not unread and not has_failed)
            ):
                return pair
        for state in call.outputs:
            if is_different:
                began[id(state.storage)] = pair
    last, again_last = (list(each.entries.values())[-1:] for each in (first, again))
    return extra if extra and (has_failed or _part(last[0], again_last[0])) else None


def _first_with_other_settings(first: _Transcript, again: _Transcript) -> _Pair | None:
    pairs = ((first.entries.get(key), entry) for key, entry in again.entries.items())
    return next(((a, b) for a, b in pairs if a and _settings(a) != _settings(b)), None)


def _settings(entry: _Entry) -> list[object]:
    return [value for value in entry.call.given if isinstance(value, (int, float))]


def _moment(pair: _Pair) -> int:
    return pair[1].call.id if pair[1] else 0


def _shapes(encoded: tuple[Any, ...]) -> list[object]:
    return [(state.shape, state.dtype) for state in states_in(encoded)]


def _takes_other_shapes(first: _Entry, again: _Entry) -> bool:
    return _shapes(first.call.args) != _shapes(again.call.args)


def _part(first: _Entry, again: _Entry) -> bool:
    dtypes = (state.dtype for state in again.call.outputs)
    is_half = again.call.autocast or any(dtype in _HALF for dtype in dtypes)
    tolerance = _TOLERANCE_IN_HALF if is_half else _TOLERANCE
    return _apart(first.sketches or [], again.sketches or [], tolerance)


def _apart(first: list[Reading], again: list[Reading], tolerance: float) -> bool:
    return any(
        abs(old - new) > tolerance * max(before[0], after[0])
        for before, after in zip(first, again, strict=False)
        for old, new in zip(before, after, strict=False)
    )


def _describe(pair: _Pair, backward: BackwardRecord, compared: bool, decoder: Decoder) -> Mismatch:
    first, again = (decoder.op(entry.call) if entry else None for entry in pair)
    return Mismatch(first, again, decoder.backward(backward), compared)
