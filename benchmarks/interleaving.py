"""Timing a workload in several ways at once, so that drift hits them alike."""

from __future__ import annotations

import contextlib
import ctypes
import platform
import statistics
import time
import warnings
from collections.abc import Callable, Mapping

import torch
from workloads import WORKLOADS, Step

Way = Callable[[], contextlib.AbstractContextManager[object]]
SECONDS_PER_ROUND, WARM_UP_ROUNDS = 0.1, 4
M_TRIM_THRESHOLD, M_MMAP_THRESHOLD = -1, -3


def keep_freed_memory() -> None:
    """When glibc hands memory back is a matter of luck, and moves a step's time by a tenth."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).mallopt(M_TRIM_THRESHOLD, 2**30)
        ctypes.CDLL(None).mallopt(M_MMAP_THRESHOLD, 2**25)


def seconds_per_step(step: Step, count: int, way: Way = contextlib.nullcontext) -> float:
    with way():
        step()  # Turning tracing on or off makes Python warm up to torch's classes again.
        start = time.perf_counter()
        for _ in range(count):
            step()
        return (time.perf_counter() - start) / count


def ratios_of(workload: str, ways: Mapping[str, Way], rounds: int) -> dict[str, float]:
    """Medians over rounds: of each way's time over the untraced, and of that in `seconds`."""
    keep_freed_memory()
    torch.set_num_threads(1)
    torch.manual_seed(0)
    warnings.filterwarnings("ignore", "Anomaly Detection has been enabled")
    step = WORKLOADS[workload]()
    seconds_per_step(step, 2)
    count = max(1, round(SECONDS_PER_ROUND / seconds_per_step(step, 2)))
    rows = []
    for _ in range(WARM_UP_ROUNDS + rounds):
        untraced = seconds_per_step(step, count)
        ratios = {name: seconds_per_step(step, count, way) / untraced for name, way in ways.items()}
        rows.append({"seconds": untraced, **ratios})
    return {key: statistics.median(row[key] for row in rows[WARM_UP_ROUNDS:]) for key in rows[0]}
