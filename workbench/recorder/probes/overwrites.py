"""Noticing that a parameter is set between two steps of its optimizer. No value is read."""

from __future__ import annotations

from typing import Any

from torch import Tensor

from workbench.analysis.history import is_an_overwrite, written_by
from workbench.analysis.op_facts import EXPORTS
from workbench.common.clock import tick
from workbench.common.weak import WhileAllocated
from workbench.record.ops import Op
from workbench.record.readings import WeightsOverwritten
from workbench.record.tensors import TensorState
from workbench.record.training import Optimizer, Step
from workbench.recorder.probe import Probe, Probes

_MOST_OPTIMIZERS, _LEAST_SWEPT = 16, 1024


class OverwriteProbe(Probe):
    writes = (WeightsOverwritten,)

    def __init__(self, probes: Probes) -> None:
        super().__init__(probes)
        self._held: dict[int, tuple[Optimizer, set[int]]] = {}
        """By key, those that stepped last, each with the storages of its parameters."""
        self._told: set[int] = set()
        self._exported = WhileAllocated[TensorState](lambda state: state, _LEAST_SWEPT)
        """The storages that another library has been handed, and can read with no call."""

    def after_escape(self, op: Op, args: Any, result: object) -> None:
        if EXPORTS[op.name] and op.inputs:
            self._exported[op.inputs[0].storage] = op.inputs[0]
            self._exported.sweep()

    def step_written(self, step: Step) -> None:
        row = step.optimizer
        if row.is_hand_written:  # Setting a parameter is how it steps.
            return
        known = self._held.pop(row.key, None)
        if known is None or known[0] is not row:
            known = row, {each.storage for each in row.parameters}
        self._held[row.key] = known
        self._told.discard(row.key)
        if len(self._held) > _MOST_OPTIMIZERS:
            del self._held[oldest := next(iter(self._held))]
            self._told.discard(oldest)

    def after_write(self, op: Op, targets: list[Tensor]) -> None:
        if not is_an_overwrite(op):
            return
        written = [each.storage for each in written_by(op) if each.storage not in self._exported]
        for key, (_, storages) in self._held.items():
            if key not in self._told and not storages.isdisjoint(written):
                self._told.add(key)
                self.probes.write(WeightsOverwritten(tick(), key))
