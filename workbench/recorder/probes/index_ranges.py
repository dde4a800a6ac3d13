"""The least and greatest of the integers that go to a device, read on the host as they do.

After a kernel has asserted on a bad index, nothing on its device can be read any more.
"""

from __future__ import annotations

import math
import sys
from itertools import chain
from typing import Any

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
        if extremes := _extremes_of(source, sent):
            self.ranges[sent] = int(extremes[0]), int(extremes[1])
        if len(self.ranges) > _MOST_KEPT:
            known = list(self.ranges.items())
            alive = [pair for pair in known[:-_LATEST_KEPT] if pair[0].live_storage() is not None]
            self.ranges = dict(alive[: _MOST_KEPT // 2] + known[-_LATEST_KEPT:])


def _extremes_of(source: Any, sent: TensorState) -> Any:
    """Only plain types are read, since any other could run the program's code a second time."""
    if is_readable(source):
        return source.is_cpu and source.aminmax()
    if type(source) is getattr(sys.modules.get("numpy"), "ndarray", None):
        is_unchanged = source.dtype.kind in "iu" and sent.dtype in (source.dtype.name, "int64")
        return is_unchanged and (source.min(), source.max())
    items = [source]
    while (kinds := set(map(type, items))) and kinds <= {list, tuple}:
        items = list(chain.from_iterable(items))
    return kinds == {int} and (min(items), max(items))
