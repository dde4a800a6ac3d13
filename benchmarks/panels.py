"""Print what the panels cost: to open, to write as a page or a trace, and to follow a run.

Each run starts a kernel or a process, so that it pays for the imports. Exits 1 if a figure is
past its limit.
"""

from __future__ import annotations

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

sys.path.insert(0, str(Path(__file__).parent.parent / "tests"))
from lab import Lab, running_chromium, running_lab

MOST_BYTES = 300_000
IMPORTS = """
import time, torch
from pathlib import Path
torch.set_num_threads(1)"""
RESNET = """
import torchvision
model = torchvision.models.resnet50()
model.layer3[2].bn3 = torch.nn.Sequential(model.layer3[2].bn3, torch.nn.Tanh())
loss = model(torch.randn(2, 3, 64, 64)).sum()
"""
RNN = """
u, w = (torch.randn(4, 4, requires_grad=True) for _ in range(2))
h, inputs = torch.zeros(1, 4), torch.randn(nodes // 6 + 1, 1, 4)
for t, x in enumerate(inputs):
    h = torch.tanh(x @ u * 0.1 + h @ w * 0.1)
    if t == nodes // 9:
        h[0] = 0
loss = h.sum()
"""
LONG_RNN = f"\nnodes = 100_000{RNN}"
FAILING = """
try:
    loss.backward()
finally:
    Path("raised_at").write_text(str(time.time()))
"""
FAILING_RNN = f"{RNN}loss.backward()"
TRANSFORMER = """
layer = torch.nn.TransformerEncoderLayer(16, 2, 16, batch_first=True)
model = torch.nn.TransformerEncoder(layer, 12)
optimizer = torch.optim.Adam(model.parameters())
for _ in range(nodes // 900 + 1):
    optimizer.zero_grad()
    model(torch.randn(2, 4, 16)).square().mean().backward()
    optimizer.step()
"""
WRITING = """
import contextlib, sys, workbench
program, nodes, method, path = sys.argv[1], int(sys.argv[2]), *sys.argv[3:]
workbench.configure(buffer_mb=1000)
with contextlib.suppress(RuntimeError), workbench.trace("full") as trace:
    exec(compile(Path(program).read_text(), program, "exec"))
began = time.perf_counter()
getattr(trace, method)(path)
print(time.perf_counter() - began)
assert len(trace.nodes) >= nodes
"""
FIT = """
import itertools, json, torchvision
model = torchvision.models.resnet18(num_classes=10)
optimizer = torch.optim.SGD(model.parameters(), 0.01)
def fit(seconds):
    ends = [time.perf_counter()]
    while ends[-1] < ends[0] + seconds:
        optimizer.zero_grad()
        scores = model(torch.randn(8, 3, 32, 32))
        torch.nn.functional.cross_entropy(scores, torch.randint(10, (8,))).backward()
        optimizer.step()
        ends.append(time.perf_counter())
    Path("steps").write_text(json.dumps([b - a for a, b in itertools.pairwise(ends)]))
fit(2)
%workbench show"""
COUNT_UPDATES = """line => {
    let text = line.textContent;
    new MutationObserver(() => {
        window.updates += line.textContent != text;
        text = line.textContent;
    }).observe(line, { childList: true, subtree: true });
}"""
SECONDS_OF_TRAINING = 20


class Case(NamedTuple):
    title: str
    forward: str
    level: str
    most_seconds: float


CASES = [
    Case("ResNet-50, light", RESNET, "on", 1),
    Case("ResNet-50, full", RESNET, "full", 1),
    Case("100,000 nodes, light", LONG_RNN, "on", 3),
    Case("100,000 nodes, full", LONG_RNN, "full", 3),
]


class Output(NamedTuple):
    title: str
    program: str
    nodes: int
    method: str
    most_seconds: float | None = None


OUTPUTS = [
    Output("RNN", FAILING_RNN, 10_000, "to_html", 2),
    Output("RNN", FAILING_RNN, 100_000, "to_html", 12),
    Output("RNN", FAILING_RNN, 100_000, "save", 4),
    Output("Transformer", TRANSFORMER, 10_000, "to_html"),
]


def measure(lab: Lab, browser: Any, forward: str, level: str) -> tuple[float, int]:
    """Seconds from the error leaving `backward` to the last output, and the notebook's size."""
    setup = f"%load_ext workbench\n%workbench {level}{IMPORTS}"
    lab.write("bench.ipynb", [setup + forward, FAILING])
    page = browser.new_page(viewport={"width": 1200, "height": 2400})
    notebook = lab.open(page, "bench.ipynb")
    notebook.run(0)
    last_output = ".jp-RenderedText" if level == "off" else ".wb-box.wb-broken"
    notebook.run(1)
    page.wait_for_function("selector => document.querySelector(selector)", arg=last_output)
    seconds = time.time() - float((lab.folder / "raised_at").read_text())
    notebook.command("docmanager:save")
    page.close()
    lab.stop_kernels()
    return seconds, (lab.folder / "bench.ipynb").stat().st_size


def opening(lab: Lab, browser: Any, rounds: int) -> Iterator[str]:
    """Like the other parts, it yields what is past its limit."""
    print(f"{'':22}{'traceback alone':>16}{'first panel':>13}{'ratio':>7}{'adds':>10}")
    for case in CASES:
        runs = [
            (
                *measure(lab, browser, case.forward, "off"),
                *measure(lab, browser, case.forward, case.level),
            )
            for _ in range(rounds)
        ]
        plain, plain_size, ready, size = map(statistics.median, zip(*runs, strict=True))
        figures = f"{plain:14.2f} s{ready:11.2f} s{ready / plain:7.1f}"
        print(f"{case.title:22}{figures}{(size - plain_size) / 1000:7.0f} kB", flush=True)
        if ready > case.most_seconds or size - plain_size > MOST_BYTES:
            yield case.title


def writing(folder: Path, rounds: int) -> Iterator[str]:
    """At the full level, with a buffer that holds every node."""
    as_installed = os.environ | {"PYTHONDONTWRITEBYTECODE": ""}
    for output in OUTPUTS:
        program, path = folder / "program.py", folder / output.method
        program.write_text(output.program)
        arguments = map(str, (program, output.nodes, output.method, path))
        command = [sys.executable, "-c", IMPORTS + WRITING, *arguments]
        runs = [
            subprocess.run(command, env=as_installed, capture_output=True, check=True)
            for _ in range(rounds)
        ]
        seconds = statistics.median(float(run.stdout) for run in runs)
        title = f"{output.method}, {output.title} of {output.nodes:,} nodes"
        print(f"{title:38}{seconds:6.2f} s{path.stat().st_size / 1e6:7.1f} MB", flush=True)
        if output.most_seconds and seconds > output.most_seconds:
            yield title


def following(lab: Lab, browser: Any, rounds: int) -> Iterator[str]:
    """ResNet-18 trains at the light level. The tabs take turns, and Graph follows nothing."""
    lab.write("follow.ipynb", [f"%load_ext workbench{IMPORTS}{FIT}", f"fit({SECONDS_OF_TRAINING})"])
    page = browser.new_page(viewport={"width": 1200, "height": 2400})
    notebook = lab.open(page, "follow.ipynb")
    panels = notebook.run(0)
    panels.locator(".wb-subject").evaluate(COUNT_UPDATES)
    notebook.run(1)  # The buffer fills, and so is alike for every tab.
    runs: dict[str, list[tuple[float, ...]]] = {"Graph": [], "Gradients": [], "Memory": []}
    for tab in [*runs] * rounds:
        panels.get_by_role("tab", name=tab).click()
        page.wait_for_timeout(3000)
        page.evaluate("window.updates = 0")
        notebook.run(1)
        steps = json.loads((lab.folder / "steps").read_text())
        runs[tab].append((statistics.mean(steps), max(steps), page.evaluate("updates")))
    page.close()
    lab.stop_kernels()
    print(f"{'tab in sight':14}{'mean step':>11}{'ratio':>7}{'longest':>11}{'updates':>9}")
    alone = statistics.median(mean for mean, _, _ in runs["Graph"])
    for tab, own in runs.items():
        mean, longest, updates = map(statistics.median, zip(*own, strict=True))
        figures = f"{mean * 1e3:8.1f} ms{mean / alone:7.2f}{longest * 1e3:8.0f} ms{updates:9.0f}"
        print(f"{tab:14}{figures}", flush=True)
        if tab != "Graph" and not updates:
            yield f"{tab} did not follow"


def main() -> int:
    in_a_browser = {"opening": opening, "following": following}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--only", choices=["writing", *in_a_browser])
    options = parser.parse_args()
    parts = [part for name, part in in_a_browser.items() if options.only in (None, name)]
    over: list[str] = []
    with tempfile.TemporaryDirectory() as folder:
        if options.only in (None, "writing"):
            over += writing(Path(folder), options.rounds)
        if parts:
            with running_lab(Path(folder)) as lab, running_chromium() as browser:
                for part in parts:
                    over += part(lab, browser, options.rounds)
    if over:
        print(f"past a limit: {'; '.join(over)}")
    return int(bool(over))


if __name__ == "__main__":
    sys.exit(main())
