"""Print what tracing costs beside `detect_anomaly()`, as ratios to an untraced step.

Exits 1 unless the light level is cheaper than anomaly mode on every workload.
"""

from __future__ import annotations

import argparse
import contextlib
import platform
import statistics
import sys
import time
import warnings
from collections import defaultdict

import torch
from workloads import WORKLOADS, Step

import workbench

STEPS_PER_ROUND = 4
WAYS = {
    "untraced": contextlib.nullcontext,
    "light": lambda: workbench.trace("light"),
    "full": lambda: workbench.trace("full"),
    "anomaly": torch.autograd.detect_anomaly,
}
COLUMNS = {
    "light": ("light", "later"),
    "light, first step": ("light", "first"),
    "full": ("full", "later"),
    "detect_anomaly": ("anomaly", "later"),
}


def measure(step: Step, rounds: int) -> dict[str, float]:
    """Each round runs every way in turn, so that drift in the machine hits them alike."""
    for _ in range(3):
        step()
    seconds: dict[tuple[str, str], list[float]] = defaultdict(list)
    for _ in range(rounds):
        for way, context in WAYS.items():
            with context():
                for index in range(STEPS_PER_ROUND):
                    start = time.perf_counter()
                    step()
                    seconds[way, "later" if index else "first"].append(time.perf_counter() - start)
    untraced = statistics.median(seconds["untraced", "later"])
    ratios = {name: statistics.median(seconds[key]) / untraced for name, key in COLUMNS.items()}
    return {"untraced ms": untraced * 1000, **ratios}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=12)
    parser.add_argument("--only", choices=WORKLOADS, nargs="+", default=list(WORKLOADS))
    options = parser.parse_args()
    torch.set_num_threads(1)
    torch.manual_seed(0)
    warnings.filterwarnings("ignore", "Anomaly Detection has been enabled")

    print(f"torch {torch.__version__}, Python {platform.python_version()}, one CPU thread")
    headings = ["untraced ms", *COLUMNS]
    print(" " * 10, *headings, sep="  ")
    too_slow = []
    for name in options.only:
        row = measure(WORKLOADS[name](), options.rounds)
        print(f"{name:10}", *(f"{row[h]:{len(h)}.2f}" for h in headings), sep="  ", flush=True)
        if row["light"] >= row["detect_anomaly"]:
            too_slow.append(name)
    if too_slow:
        print(f"light is no cheaper than detect_anomaly on {', '.join(too_slow)}")
    return int(bool(too_slow))


if __name__ == "__main__":
    sys.exit(main())
