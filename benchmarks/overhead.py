"""Print what tracing costs beside `detect_anomaly()`, as ratios to an untraced step.

Exits 1 unless the light level is cheaper than anomaly mode on every workload.
"""

from __future__ import annotations

import argparse
import ast
import contextlib
import platform
import statistics
import subprocess
import sys
import time
import warnings
from collections import defaultdict
from pathlib import Path

import torch
from jupyter_client.manager import run_kernel
from workloads import WORKLOADS

import workbench

STEPS_PER_ROUND = 4
WAYS = {
    "untraced": contextlib.nullcontext,
    "light": lambda: workbench.trace("light"),
    "full": lambda: workbench.trace("full"),
    "detect_anomaly": torch.autograd.detect_anomaly,
}


def measure(name: str, rounds: int) -> dict[str, float]:
    """Median seconds per step. Each round runs every way, so that drift hits them alike."""
    torch.set_num_threads(1)
    torch.manual_seed(0)
    warnings.filterwarnings("ignore", "Anomaly Detection has been enabled")
    step = WORKLOADS[name]()
    for _ in range(3):
        step()
    seconds: dict[str, list[float]] = defaultdict(list)
    for _ in range(rounds):
        for way, context in WAYS.items():
            with context():
                for _ in range(STEPS_PER_ROUND):
                    start = time.perf_counter()
                    step()
                    seconds[way].append(time.perf_counter() - start)
    return {way: statistics.median(times) for way, times in seconds.items()}


def measure_in_ipykernel(name: str, rounds: int) -> dict[str, float]:
    with run_kernel(cwd=Path(__file__).parent, stderr=subprocess.DEVNULL) as client:
        reply = client.execute_interactive(
            f"import overhead; seconds = overhead.measure({name!r}, {rounds})",
            user_expressions={"seconds": "seconds"},
        )
    return ast.literal_eval(reply["content"]["user_expressions"]["seconds"]["data"]["text/plain"])


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=12)
    parser.add_argument("--only", choices=WORKLOADS, nargs="+", default=list(WORKLOADS))
    options = parser.parse_args()
    runs = [(name, measure, name) for name in options.only]
    if "RNN" in options.only:
        runs.insert(1, ("RNN in ipykernel", measure_in_ipykernel, "RNN"))

    print(f"torch {torch.__version__}, Python {platform.python_version()}, one CPU thread")
    print(" " * 16, *(f"{way:>14}" for way in WAYS))
    too_slow = []
    for title, run, name in runs:
        seconds = run(name, options.rounds)
        untraced = seconds.pop("untraced")
        ratios = (f"{taken / untraced:14.2f}" for taken in seconds.values())
        print(f"{title:16} {untraced * 1000:11.0f} ms", *ratios, flush=True)
        if seconds["light"] >= seconds["detect_anomaly"]:
            too_slow.append(title)
    if too_slow:
        print(f"light is no cheaper than detect_anomaly on {', '.join(too_slow)}")
    return int(bool(too_slow))


if __name__ == "__main__":
    sys.exit(main())
