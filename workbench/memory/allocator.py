"""A device allocator's statistics. They are kept on the host, so reading does not synchronize."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

import torch

from workbench.common.clock import tick
from workbench.record.memory import Allocator
from workbench.torchapi.modes import is_capturing

STATISTICS: dict[str, Callable[[torch.device], Mapping[str, Any]]] = {
    "cuda": torch.cuda.memory_stats_as_nested_dict
}


def has_statistics(device: str) -> bool:
    return device.partition(":")[0] in STATISTICS


def read_allocator(device: str) -> Allocator | None:
    read = STATISTICS.get(device.partition(":")[0])
    if is_capturing():  # The `cudaMallocAsync` backend asks CUDA, and that would end the capture.
        return None
    try:
        statistics = read(torch.device(device)) if read else None
    except RuntimeError:  # A pluggable allocator keeps none.
        return None
    if not statistics:
        return None
    allocated, reserved = (
        statistics[name]["all"] for name in ("allocated_bytes", "reserved_bytes")
    )
    return Allocator(tick(), device, allocated["current"], reserved["current"], allocated["peak"])
