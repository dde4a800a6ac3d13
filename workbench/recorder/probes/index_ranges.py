"""The least and greatest of the integers that go to a device, read on the host as they do.

After a kernel has asserted on a bad index, nothing on its device can be read any more.
"""

from __future__ import annotations

import math
from typing import Any

import torch

from workbench.record.ops import Op
from workbench.record.tensors import TensorState
from workbench.recorder.probe import Probe, Probes
from workbench.torchapi.modes import may_compute
from workbench.torchapi.tensors import is_readable

_MOST_READ, _MOST_READ_IN_A_CLOSE_WATCH = 2**16, 2**27
_LATEST_KEPT, _MOST_KEPT = 64, 512


class IndexRangeProbe(Probe):
    def __init__(self, probes: Probes) -> None:
        super().__init__(probes)
        self.ranges: dict[TensorState, tuple[int, int]] = {}
        """By the tensor on the device. A whole data set outlasts its batches."""

    def integers_sent(self, op: Op, source: Any) -> None:
        sent = op.outputs[0]
        most = _MOST_READ_IN_A_CLOSE_WATCH if self.probes.is_close else _MOST_READ
        if not (0 < math.prod(sent.shape or ()) <= most and may_compute()):
            return
        if not op.inputs:  # It is a list or an array, which has just been converted once before.
            source = torch.tensor(source, dtype=getattr(torch, sent.dtype), device="cpu")
        if is_readable(source) and source.is_cpu:
            least, greatest = source.aminmax()
            self.ranges[sent] = int(least), int(greatest)
        if len(self.ranges) > _MOST_KEPT:
            known = list(self.ranges.items())
            alive = [pair for pair in known[:-_LATEST_KEPT] if pair[0].live_storage() is not None]
            self.ranges = dict(alive[: _MOST_KEPT // 2] + known[-_LATEST_KEPT:])
