"""Timing a workload in several ways at once, so that drift hits them alike."""

from __future__ import annotations

import contextlib
import ctypes
import operator
import platform
import random
import statistics
import time
import warnings
from collections.abc import Callable, Mapping
from typing import NamedTuple

import torch
from workloads import WORKLOADS, Step

Way = Callable[[], contextlib.AbstractContextManager[object]]
SECONDS_PER_ROUND, WARM_UP_ROUNDS = 0.1, 4
M_TRIM_THRESHOLD, M_MMAP_THRESHOLD = -1, -3
UNTRACED = "untraced"


class Timing(NamedTuple):
    seconds: float
    ratio: float
    """The median over rounds of the time over that round's untraced time."""
    overall: float
    """The ratio of the sums, which counts what is rare, such as Python's full collections."""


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


def ratios_of(workload: str, ways: Mapping[str, Way], rounds: int) -> dict[str, Timing]:
    """For each way, and for `UNTRACED`."""
    keep_freed_memory()
    torch.set_num_threads(1)
    torch.manual_seed(0)
    warnings.filterwarnings("ignore", "Anomaly Detection has been enabled")
    step = WORKLOADS[workload]()
    seconds_per_step(step, 2)
    count = max(1, round(SECONDS_PER_ROUND / seconds_per_step(step, 2)))
    ways = {UNTRACED: contextlib.nullcontext, **ways}
    seconds: dict[str, list[float]] = {name: [] for name in ways}
    shuffler = random.Random(0)  # So that no way always inherits another's caches and garbage.
    for _ in range(WARM_UP_ROUNDS + rounds):
        for name in shuffler.sample(list(ways), len(ways)):
            seconds[name].append(seconds_per_step(step, count, ways[name]))
    untraced = seconds[UNTRACED][WARM_UP_ROUNDS:]
    return {name: _timing(own[WARM_UP_ROUNDS:], untraced) for name, own in seconds.items()}


def _timing(own: list[float], untraced: list[float]) -> Timing:
    ratio = statistics.median(map(operator.truediv, own, untraced))
    return Timing(statistics.median(own), ratio, sum(own) / sum(untraced))
