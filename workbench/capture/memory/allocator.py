"""A device allocator's own figures. They are counters on the host, so reading waits for nothing."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

import torch

from workbench.capture.clock import tick
from workbench.record.memory import Allocator

STATISTICS: dict[str, Callable[[torch.device], Mapping[str, Any]]] = {
    "cuda": torch.cuda.memory_stats_as_nested_dict
}


def read_allocator(device: torch.device) -> Allocator | None:
    read = STATISTICS.get(device.type)
    statistics = read(device) if read else None
    if not statistics:
        return None
    allocated, reserved = (
        statistics[name]["all"] for name in ("allocated_bytes", "reserved_bytes")
    )
    return Allocator(
        tick(), str(device), allocated["current"], reserved["current"], allocated["peak"]
    )


def devices_in_use() -> list[torch.device]:
    """Asking about these creates no CUDA context."""
    count = torch.cuda.device_count() if torch.cuda.is_initialized() else 0  # type: ignore[no-untyped-call]
    devices = [torch.device("cuda", index) for index in range(count)]
    return [device for device in devices if torch._C._cuda_hasPrimaryContext(device.index)]  # type: ignore[attr-defined]
