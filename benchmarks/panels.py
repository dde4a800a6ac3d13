"""Print how soon the panels are ready in JupyterLab, and what a finding adds to a notebook.

Each run starts a kernel, so that its first finding pays for the imports. Exits 1 if the
panels come too late or weigh too much.
"""

from __future__ import annotations

import argparse
import statistics
import sys
import tempfile
import time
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
h, inputs = torch.zeros(1, 4), torch.randn(16_667, 1, 4)
for t, x in enumerate(inputs):
    h = torch.tanh(x @ u * 0.1 + h @ w * 0.1)
    if t == 11_000:
        h[0] = 0
loss = h.sum()
"""
FAILING = """
try:
    loss.backward()
finally:
    Path("raised_at").write_text(str(time.time()))
"""


class Case(NamedTuple):
    title: str
    forward: str
    level: str
    most_seconds: float


CASES = [
    Case("ResNet-50, light", RESNET, "on", 1),
    Case("ResNet-50, full", RESNET, "full", 1),
    Case("100,000 nodes, light", RNN, "on", 3),
    Case("100,000 nodes, full", RNN, "full", 3),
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


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    rounds = parser.parse_args().rounds
    print(f"{'':22}{'traceback alone':>16}{'first panel':>13}{'ratio':>7}{'adds':>10}")
    over = []
    with (
        tempfile.TemporaryDirectory() as folder,
        running_lab(Path(folder)) as lab,
        running_chromium() as browser,
    ):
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
                over.append(case.title)
    if over:
        print(f"past a limit: {'; '.join(over)}")
    return int(bool(over))


if __name__ == "__main__":
    sys.exit(main())
