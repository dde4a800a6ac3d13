"""Summarising each result and each gradient, when that is asked for."""

from __future__ import annotations

from collections.abc import Sequence

from torch import Tensor

from workbench.capture.clock import tick
from workbench.capture.log import Log, NodeRecord, RawCall
from workbench.capture.readings import Reading, Readings, is_readable, is_within_storage
from workbench.capture.states import states_in

_UNINITIALISED = ("empty", "new_empty", "resize", "set_")
_WRITES_A_PART = ("__setitem__", "index_", "scatter", "masked_", "put_", "fill_diagonal")
_MOST_REMEMBERED = 4096


class Summariser:
    def __init__(self, log: Log, readings: Readings) -> None:
        self._log, self._readings = log, readings
        self.is_on = False
        self._unwritten: dict[int, object] = {}
        """Storages that may hold whatever was there before, which no two runs agree on."""

    def after_call(self, call: RawCall, results: list[Tensor], is_write: bool) -> None:
        name = call.operation.name
        taken = {id(state.storage) for state in states_in(call.given)}
        readings: list[Reading | None] = []
        for tensor, state in zip(results, call.outputs, strict=False):
            key = id(state.storage)
            if name.startswith(_UNINITIALISED) and not name.startswith("set_data"):
                if len(self._unwritten) >= _MOST_REMEMBERED:
                    del self._unwritten[next(iter(self._unwritten))]
                self._unwritten[key] = state.storage
            is_doubtful = key in self._unwritten and (
                not is_write or name.startswith(_WRITES_A_PART + _UNINITIALISED)
            )
            is_view = key in taken and not is_write
            readings.append(None if is_doubtful or is_view else self._read(tensor))
        if any(reading is not None for reading in readings):
            self._log.summaries.append((call.id, 0, readings))

    def flowed(self, node: NodeRecord, gradients: Sequence[Tensor | None]) -> None:
        self._log.summaries.append((tick(), node.id, list(map(self._read, gradients))))

    def _read(self, tensor: Tensor | None) -> Reading | None:
        if tensor is None or not (is_readable(tensor) and is_within_storage(tensor)):
            return None
        return self._readings.summary(tensor)
