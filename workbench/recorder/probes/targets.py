"""Reading the targets of the losses that take any number, though they are defined for only some."""

from __future__ import annotations

from collections import deque
from typing import Any

import torch
from torch import Tensor

from workbench.analysis.op_facts import LOSSES, TAKES_SIGNS_AS_TARGETS, TAKES_TARGETS_FROM_0_TO_1
from workbench.common.backoff import Backoff
from workbench.common.clock import tick
from workbench.record.graph import Backward
from workbench.record.ops import Op
from workbench.record.readings import TargetValues
from workbench.record.tensors import TensorState
from workbench.recorder.probe import Probe, Probes
from workbench.recorder.values import Numbers, extremes_of
from workbench.torchapi.modes import may_compute
from workbench.torchapi.tensors import tensor_over

_MOST_WAITING, _CALLS_READ = 256, 16
_READ = ("float64", "float32", "float16", "bfloat16", "int64", "int32", "int16", "int8", "uint8")


class TargetProbe(Probe):
    writes = (TargetValues,)

    def __init__(self, probes: Probes) -> None:
        super().__init__(probes)
        self._waiting: deque[tuple[Op, Numbers]] = deque(maxlen=_MOST_WAITING)
        self._calls = Backoff(_CALLS_READ)
        """Of each line, since the last backward pass."""

    def after_call(
        self, op: Op, args: Any, inputs: list[TensorState], results: list[Tensor], is_write: bool
    ) -> None:
        if LOSSES[op.callee.name]:
            self._read(op, results)

    def _read(self, op: Op, results: list[Tensor]) -> None:
        # With one dim, `cross_entropy` has one sample, whose target should add up to 1.
        is_added_up = op.name == "cross_entropy" and len(op.inputs[0].shape or ()) == 1
        if not (
            is_added_up or TAKES_TARGETS_FROM_0_TO_1[op.name] or TAKES_SIGNS_AS_TARGETS[op.name]
        ):
            return
        state = op.argument("target")
        is_read = isinstance(state, TensorState) and state.dtype in _READ and may_compute()
        if not (is_read and results[0].requires_grad and self._calls.is_due(op.user_frame)):
            return
        target = tensor_over(state)  # type: ignore[arg-type]
        if target is not None and not self.values.may_be_on_its_way(target):
            least, greatest = (each.float() for each in extremes_of(target))
            total = target.sum(dtype=torch.float32) if is_added_up else least
            self._waiting.append((op, self.values.of(torch.stack([least, greatest, total]))))
            self._write_fetched()

    def values_fetched(self, backward: Backward) -> None:
        self._write_fetched()
        self._waiting.clear()  # What the device could not give will never come.
        self._calls.clear()

    def _write_fetched(self) -> None:
        while self._waiting and self._waiting[0][1]:
            op, numbers = self._waiting.popleft()
            self.probes.write(TargetValues(tick(), op, *numbers))
