"""One training run for each way of watching, each in a process of its own.

They take turns of a few steps, so that the machine's drift hits them alike. None is ever told that
it paused, so each pays for its own first steps, spot checks and garbage.
"""

from __future__ import annotations

import contextlib
import ctypes
import platform
import random
import subprocess
import sys
import time
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from multiprocessing.connection import Client, Connection, Listener
from pathlib import Path
from threading import Thread

from jupyter_client.manager import run_kernel

HERE = Path(__file__).parent
UNTRACED = "untraced"
SECONDS_PER_TURN = 0.15
M_TRIM_THRESHOLD, M_MMAP_THRESHOLD = -1, -3
Code = tuple[str, str]
"""What turns a way on: a context manager in a script, and a cell in a kernel."""


def prepare(workload: str, device: str) -> None:
    """Torch sets much up at its first calls, and that is no part of any way's cost."""
    import torch
    from workloads import WORKLOADS

    # When glibc hands memory back is a matter of luck, and moves a step's time by a tenth.
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).mallopt(M_TRIM_THRESHOLD, 2**30)
        ctypes.CDLL(None).mallopt(M_MMAP_THRESHOLD, 2**25)
    torch.set_num_threads(1)
    step = WORKLOADS[workload](device)
    step()
    step()
    torch.manual_seed(0)


def serve(workload: str, device: str, address: str) -> None:
    import torch
    from workloads import WORKLOADS

    step, wait = WORKLOADS[workload](device), torch.get_device_module(device).synchronize
    wait()
    with Client(address) as driver:
        while count := driver.recv():
            start = time.perf_counter()
            for _ in range(count):
                step()
            wait()
            driver.send(time.perf_counter() - start)


@contextlib.contextmanager
def started(workload: str, device: str, place: str, code: Code) -> Iterator[Connection]:
    setup = f"import contextlib, long_runs, torch; long_runs.prepare({workload!r}, {device!r})"
    with Listener() as listener, contextlib.ExitStack() as stack:
        loop = f"long_runs.serve({workload!r}, {device!r}, {listener.address!r})"
        if place == "script":
            command = [sys.executable, "-W", "ignore", "-c", f"{setup}\nwith {code[0]}: {loop}"]
            process = stack.enter_context(subprocess.Popen(command, cwd=HERE))
            wait = process.wait
        else:
            kernel = stack.enter_context(run_kernel(cwd=HERE, stderr=subprocess.DEVNULL))
            for cell in (setup, code[1]):
                reply = kernel.execute_interactive(cell, output_hook=lambda message: None)
                assert reply["content"]["status"] == "ok", reply["content"]
            wait = partial(kernel.execute_interactive, loop, output_hook=lambda message: None)
        Thread(target=_hang_up_after, args=(wait, listener.address), daemon=True).start()
        with listener.accept() as run:
            try:
                yield run
            finally:
                with contextlib.suppress(OSError):  # It has failed.
                    run.send(0)


def _hang_up_after(wait: Callable[[], object], address: str) -> None:
    """A run that fails before it connects would leave the driver waiting for good."""
    with contextlib.suppress(Exception):
        wait()
        Client(address).close()


def ratios_of(
    workload: str, place: str, steps: int, ways: Mapping[str, tuple[Code, int]], device: str = "cpu"
) -> dict[str, float]:
    """All the time that each way spent over that of an untraced run, which has its step's seconds.

    A way comes with the number of turns in which it takes one, so that a slow one can do fewer.
    """
    ways = {UNTRACED: (("contextlib.nullcontext()", "pass"), 1), **ways}
    own, beside = dict.fromkeys(ways, 0.0), dict.fromkeys(ways, 0.0)
    shuffler = random.Random(0)  # So that no way always follows the same other one.
    with contextlib.ExitStack() as stack:
        starts = [started(workload, device, place, code) for code, _ in ways.values()]
        with ThreadPoolExecutor(len(starts)) as pool:
            runs = dict(zip(ways, pool.map(stack.enter_context, starts), strict=True))
        done, count, turn = 0, 1, 0
        while done < steps:
            due = [name for name, (_, every) in ways.items() if turn % every == 0]
            seconds = {}
            for name in shuffler.sample(due, len(due)):
                runs[name].send(count)
                seconds[name] = runs[name].recv()
            for name in due:
                own[name] += seconds[name]
                beside[name] += seconds[UNTRACED]
            done, turn = done + count, turn + 1
            count = max(1, round(SECONDS_PER_TURN * done / own[UNTRACED]))
    return {name: own[name] / beside[name] for name in ways} | {UNTRACED: own[UNTRACED] / done}
