import json
import os
import subprocess
import sys

import pytest
import torch
from support import assert_located, finding_of, silent_finding_of

pytestmark = pytest.mark.gpu


def test_a_stale_tensor_on_the_device(level):
    def program():
        y = torch.ones(3, device="cuda", requires_grad=True).exp()  # @node
        y += 1  # @cause
        y.sum().backward()

    assert_located(finding_of(program, level), "inplace-mutation", node=True)


def test_a_real_device_assert(tmp_path):
    """In a process of its own, since the assert ruins the CUDA context."""
    script, report = tmp_path / "bad_index.py", tmp_path / "report.json"
    script.write_text(
        "import torch\n"
        "rows = torch.ones(4, 2, device='cuda')[torch.tensor([9], device='cuda')]\n"
        "print(rows.sum().item())\n"
    )
    command = [sys.executable, "-m", "workbench", "run", "--json", report, script]
    subprocess.run(command, env={**os.environ, "CUDA_LAUNCH_BLOCKING": "0"})
    (finding,) = json.loads(report.read_text())["findings"]
    assert (finding["kind"], finding["cause"]) == ("op-error", None)
    assert [e["place"]["line"] for e in finding["evidence"] if e["label"] == "suspect"] == [2]


def test_a_changed_value_on_the_device():
    def program():
        y = torch.ones(3000, device="cuda", requires_grad=True).exp()  # @node
        y.data[7] = 0  # @cause
        y.sum().backward()

    assert_located(silent_finding_of(program), "silent-mutation", node=True)


def test_a_nan_on_the_device():
    def program():
        y = torch.zeros(3, device="cuda", requires_grad=True).sqrt()  # @cause @node
        (y * 0).sum().backward()

    assert_located(silent_finding_of(program), "nonfinite", node=True)
