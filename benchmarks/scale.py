"""Print how the recorder's memory and time grow, and what loading the extension costs.

Each figure is taken in a fresh process. Exits 1 if one misses its target.
"""

from __future__ import annotations

import argparse
import contextlib
import gc
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

STEPS_TO_FILL_THE_BUFFER = 40
STEPS_TO_TRAIN = 20
LOADING = """
import time, torch
from IPython.core.interactiveshell import InteractiveShell
shell = InteractiveShell.instance()
start = time.perf_counter()
shell.run_line_magic("load_ext", "workbench")
print(time.perf_counter() - start)
"""


def megabytes_after(level: str, steps: int) -> float:
    """How much the whole process has grown."""
    import psutil
    from workloads import rnn

    import workbench

    step, process = rnn("cpu"), psutil.Process()
    with workbench.trace(level):
        step()
    before = process.memory_info().rss
    with workbench.trace(level):
        for _ in range(steps):
            step()
        gc.collect()
        return (process.memory_info().rss - before) / 1e6


def chain(nodes: int, spoils_one: bool = False) -> Any:
    import torch

    u, w = (torch.randn(4, 4, requires_grad=True) for _ in range(2))
    h = torch.zeros(1, 4)
    for index, x in enumerate(torch.randn(nodes // 6, 1, 4)):
        h = torch.tanh(x @ u * 0.1 + h @ w * 0.1)
        if spoils_one and index == nodes // 9:
            h[0] = 0
    return h.sum()


def microseconds_per_node(level: str, nodes: int) -> float:
    import workbench

    with workbench.trace(level):
        chain(60).backward()
        start = time.perf_counter()
        chain(nodes).backward()
        return (time.perf_counter() - start) / nodes * 1e6


def microseconds_per_step(level: str, steps: int) -> float:
    from torch import nn

    return seconds_to_train(nn.Linear(4, 4), level, steps) / steps * 1e6


def microseconds_per_module(level: str, modules: int) -> float:
    """In one step. They have no parameters, so that only their number grows."""
    from torch import nn

    model = nn.Sequential(nn.Linear(4, 4), *(nn.Tanh() for _ in range(modules)))
    return seconds_to_train(model, level, STEPS_TO_TRAIN) / STEPS_TO_TRAIN / modules * 1e6


def microseconds_per_parameter(level: str, parameters: int) -> float:
    """In one step. They are all of one module."""
    import torch
    from torch import nn

    class Mean(nn.Module):
        def forward(self, x: torch.Tensor) -> torch.Tensor:
            return torch.stack([x * weight for weight in self.weights]).mean(0)

    model = Mean()
    model.weights = nn.ParameterList(torch.randn(parameters, 4).unbind())
    return seconds_to_train(model, level, STEPS_TO_TRAIN) / STEPS_TO_TRAIN / parameters * 1e6


def seconds_to_train(model: Any, level: str, steps: int) -> float:
    import torch

    import workbench

    with workbench.trace(level):
        chain(60).backward()
        torch.optim.SGD(model.parameters())  # The first optimizer imports much of torch.
    with workbench.trace(level) as trace:
        optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
        start = time.perf_counter()
        for _ in range(steps):
            optimizer.zero_grad()
            (model(torch.randn(8, 4)) - 1).square().mean().backward()
            optimizer.step()
        seconds = time.perf_counter() - start
    assert not trace.findings, trace.findings
    return seconds


def seconds_to_diagnose(level: str, nodes: int) -> float:
    """From the moment that the engine refuses the node, to the finding's text."""
    import torch

    import workbench

    run, raised_at = torch.autograd._engine_run_backward, []

    def timed(*args: Any, **kwargs: Any) -> Any:
        try:
            return run(*args, **kwargs)
        finally:
            raised_at.append(time.perf_counter())

    torch.autograd._engine_run_backward = timed
    with contextlib.suppress(RuntimeError), workbench.trace(level) as trace:
        chain(nodes, spoils_one=True).backward()
    assert "h[0] = 0" in repr(trace.findings[0])
    return time.perf_counter() - raised_at[0]


def milliseconds_per_rank(level: str, ranks: int) -> float:
    """To merge copies of one trace."""
    import workbench

    with tempfile.TemporaryDirectory() as folder:
        paths = [Path(folder, f"{rank}.wbtrace") for rank in range(ranks)]
        with contextlib.suppress(RuntimeError), workbench.trace(level, save=paths[0]):
            chain(300, spoils_one=True).backward()
        for path in paths[1:]:
            shutil.copy(paths[0], path)
        start = time.perf_counter()
        assert len(workbench.load(paths).findings[0].ranks) == ranks
        return (time.perf_counter() - start) / ranks * 1e3


USUAL_SIZES = {
    "step": (microseconds_per_step, 1000),
    "node": (microseconds_per_node, 20_000),
    "module": (microseconds_per_module, 300),
    "parameter": (microseconds_per_parameter, 500),
}


def printed_by(program: str) -> float:
    command = [sys.executable, "-c", program]
    as_installed = os.environ | {"PYTHONDONTWRITEBYTECODE": ""}
    return float(subprocess.check_output(command, cwd=Path(__file__).parent, env=as_installed))


def afresh(measure: Callable[[str, int], float], level: str, size: int) -> float:
    call = f"scale.{measure.__name__}({level!r}, {size})"
    return printed_by(f"import scale, torch; torch.set_num_threads(1); print({call})")


def main() -> int:
    argparse.ArgumentParser(description=__doc__).parse_args()
    misses = 0

    def report(text: str, holds: bool) -> None:
        nonlocal misses
        misses += not holds
        print(text + "  misses its target" * (not holds), flush=True)

    seconds = statistics.median(printed_by(LOADING) for _ in range(5))
    report(f"%load_ext workbench after import torch: {seconds:.2f} s", seconds <= 0.2)
    for level in ("light", "full"):
        steps = STEPS_TO_FILL_THE_BUFFER
        few, many = (afresh(megabytes_after, level, count) for count in (steps, 10 * steps))
        text = f"{level}: {few:.1f} MB after {steps} RNN steps, {many:.1f} MB after {10 * steps}"
        report(text, many <= min(100, 1.05 * few))
        for unit, (measure, size) in USUAL_SIZES.items():
            few, many = (afresh(measure, level, count) for count in (size, 10 * size))
            text = (
                f"{level}: {few:.0f} us a {unit} among {size:,}, {many:.0f} us among {10 * size:,}"
            )
            report(text, many <= 1.5 * few)
        seconds = afresh(seconds_to_diagnose, level, 100_000)
        report(f"{level}: a failure among 100,000 nodes diagnosed in {seconds:.2f} s", seconds <= 2)
    few, many = (afresh(milliseconds_per_rank, "full", count) for count in (32, 256))
    report(f"merging: {few:.0f} ms a rank among 32, {many:.0f} ms among 256", many <= 1.5 * few)
    return int(misses > 0)


if __name__ == "__main__":
    sys.exit(main())
