"""A bad index ruins its device, so each of these programs runs in a process of its own."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

import workbench

pytestmark = pytest.mark.gpu(stand_in=True)

RUNNER = """
import json, multiprocessing, os, runpy, sys
import torch, workbench

def findings_of(path):
    if os.environ["WORKBENCH_DEVICE"] == "python_device":
        import python_device
    os.environ["CUDA_LAUNCH_BLOCKING"] = str(int("blocking" in path))
    try:
        with workbench.trace("light") as trace:
            runpy.run_path(path, {"device": workbench.device()})
    except RuntimeError:
        pass
    return [
        dict(kind=f.kind, message=f.message, fix=f.fix.message, certain=f.certain,
             cause=f.cause and f.cause.source,
             suspects=[each.place.source for each in f.evidence if each.label == "suspect"])
        for f in trace.findings
    ]

with multiprocessing.get_context("fork").Pool(4, maxtasksperchild=1) as pool:
    print(json.dumps(pool.map(findings_of, sys.argv[1:], 1)))
"""
LOOP = """
import torch, torch.nn.functional as F
table, head = torch.nn.Embedding(10, 4).to(device), torch.nn.Linear(4, 3).to(device)
everything = torch.tensor([[0, 1, 2, 2]] * 29 + [[0, 1, 2, {worst}]] + [[0, 1, 2, 2]] * 2)
for step, row in enumerate(everything):
    tokens = torch.arange(4).to(device)
    scores = head(table(tokens))  # @innocent
    {body}
    head.zero_grad(), table.zero_grad()
    loss.sum().backward()
    loss.sum().item()
"""
LOSS = "loss = F.cross_entropy(scores, {})  # @cause"
BCE = "p = scores.sigmoid(); loss = F.binary_cross_entropy({}, {})  # @cause"
# By name: the bad value, the loop's body, and words of the finding.
KNOWN = {
    "a label": (3, LOSS.format("row.to(device)"), "it takes 0 to 2, and got 3"),
    "blocking": (3, LOSS.format("row.to(device)"), "Labels must run from 0 to 2"),
    "negative": (-1, LOSS.format("row.to(device, non_blocking=True)"), "and got -1"),
    "bytes": (255, LOSS.format("row.byte().to(device).long().view(2, 2).flatten()"), "got 255"),
    "a list": (7, LOSS.format("torch.tensor(row.tolist(), device=device)"), "got 7"),
    "an array": (7, LOSS.format("torch.as_tensor(row.numpy(), device=device)"), "got 7"),
    "nested lists": (7, LOSS.format("torch.tensor([row.tolist()], device=device)[0]"), "got 7"),
    "a buffer": (3, LOSS.format("torch.empty_like(tokens).copy_(row)"), "got 3"),
    "shifted": (3, LOSS.format("(row + 1).to(device) - 1"), "got 3"),
    "a token": (12, "loss = scores.sum() + table(row.to(device))  # @cause", "at least 13 rows"),
    "a position": (
        7,
        "loss = table(torch.arange(int(row[3]), device=device)[None] + 4)  # @cause",
        "the sequence is too long",
    ),
    "gather": (3, "loss = scores.gather(1, row.to(device)[:, None])  # @cause", "from 0 to 2"),
    "indexing": (-4, "loss = scores[tokens, row.to(device)]  # @cause", "from -3 to 2"),
    "a part": (3, LOSS.format("everything.to(device)[step]"), "got 3"),
    "computed": (3, LOSS.format("row.to(device) * 1"), "got 3"),
    "in int32": (12, "loss = table(row.to(device).int())  # @cause", "got 12"),
    "on the host": (4, "loss = scores[row]  # @cause", "from -4 to 3"),
    "expanded": (
        4,
        "loss = scores.gather(0, row.to(device)[:, None].expand(4, 3))  # @cause",
        "got 4",
    ),
    "scattered": (
        4,
        "loss = scores.index_add(0, index=row.to(device), source=scores)  # @cause",
        "got 4",
    ),
    "after an ellipsis": (3, "loss = scores[None, ..., row.to(device)]  # @cause", "-3 to 2"),
    "assigned": (4, "loss = scores + 1; loss[row.to(device)] = 0  # @cause", "got 4"),
    "overwritten": (
        3,
        "labels = row.to(device).clamp(max=2); F.cross_entropy(scores, labels)\n"
        "    labels.data.copy_(row)\n    " + LOSS.format("labels"),
        "got 3",
    ),
    "in inference": (
        3,
        "with torch.inference_mode():\n        labels = (row + 50).to(device); labels -= 50\n"
        "        F.cross_entropy(scores, labels)  # @cause\n    loss = scores",
        "got 3",
    ),
    "after one that is ignored": (
        3,
        "F.cross_entropy(scores, torch.tensor([0, 1, 255, 2]).to(device), ignore_index=255)\n    "
        + LOSS.format("row.to(device)"),
        "got 3",
    ),
    "beside one that is ignored": (
        3,
        "row[0] = 255\n    " + LOSS.format("row.to(device), ignore_index=255"),
        "got 3",
    ),
    "after one that is left out": (
        3,
        "some = torch.tensor([0, -1, 1, 2, 2]).to(device)\n    "
        "F.cross_entropy(scores, some[some >= 0])\n    " + LOSS.format("row.to(device) * 1"),
        "got 3",
    ),
    "before another": (
        12,
        "ids = row.to(device); loss = table(ids)  # @cause\n    F.cross_entropy(scores, ids)",
        "got 12",
    ),
    "take": (12, "loss = scores.take(row.to(device))  # @cause", "-12 to 11, and got 12"),
    "a list in brackets": (4, "loss = scores[row.tolist()]  # @cause", "-4 to 3, and got 4"),
    "an array in brackets": (3, "loss = scores[tokens, row.numpy()]  # @cause", "-3 to 2"),
    "a list of NumPy's": (-9, "loss = scores[..., list(row.numpy())]  # @cause", "got -9"),
    "after a list": (3, "loss = scores[[0, 1, 2, 3], row.to(device)]  # @cause", "got 3"),
    "after a mask": (3, "loss = scores[row == 1, row[3:].to(device)]  # @cause", "-3 to 2"),
    "a range": (5, "loss = scores + 1; loss[range(row[3])] = 0  # @cause", "got 4"),
    "raw scores": (3, BCE.format("p * 0 + int(row[3]) / 2", "p.detach()"), "1, and got 1.5"),
    "a mask in bytes": (255, BCE.format("p", "p.detach() * 0 + int(row[3] - 2)"), "a target"),
}
NAN = "p = (scores + (-50 if step == {} else 50)).sqrt().sigmoid()  # @cause\n    "
NANS = {
    f"a NaN at step {step} in {name}": (2, NAN.format(step) + body)
    for step in (2, 29)
    for name, body in {
        "a loss": "loss = F.binary_cross_entropy(p, torch.ones_like(p))",
        "a draw": "loss = p.gather(1, p.multinomial(1))",
    }.items()
}
NOT_JUDGED = {
    "nested lists in brackets": (3, "loss = scores[:, [row.tolist()]]  # @suspect"),
    "before indices on the host": (
        3,
        "loss = scores[:, [row.tolist()]]  # @suspect\n    scores[[0, 1]], scores[row * 0]",
    ),
}


@pytest.fixture(scope="module")
def findings(tmp_path_factory):
    folder, cases = tmp_path_factory.mktemp("faults"), KNOWN | NANS | NOT_JUDGED
    paths = [folder / f"{name}.py" for name in cases]
    for path, (worst, body, *_) in zip(paths, cases.values(), strict=True):
        path.write_text(LOOP.format(worst=worst, body=body))
    roots = [str(Path(__file__).parent.parent), *filter(None, [os.environ.get("PYTHONPATH")])]
    variables = {"PYTHONPATH": os.pathsep.join(roots), "WORKBENCH_DEVICE": workbench.device().type}
    command = [sys.executable, "-c", RUNNER, *paths]
    done = subprocess.run(command, env=os.environ | variables, capture_output=True, text=True)
    assert done.returncode == 0 and "workbench: internal" not in done.stderr, done.stderr
    return dict(zip(cases, json.loads(done.stdout.splitlines()[-1]), strict=True))


@pytest.mark.parametrize("name", KNOWN)
def test_a_late_value_out_of_range_gets_its_line_with_no_rerun(name, findings):
    (finding,) = findings[name]
    assert finding["certain"] and "@cause" in finding["cause"], finding
    assert KNOWN[name][2] in finding["message"] + finding["fix"], finding


@pytest.mark.parametrize("name", NOT_JUDGED)
def test_values_that_are_not_judged_leave_a_suspect_and_clear_the_others(name, findings):
    (finding,) = findings[name]
    assert finding["cause"] is None and "CUDA_LAUNCH_BLOCKING=1" in finding["fix"], finding
    assert ["@suspect" in each for each in finding["suspects"]] == [True], finding


@pytest.mark.parametrize("name", NANS)
def test_a_nan_that_a_kernel_refuses_gets_its_line(name, findings):
    (finding,) = findings[name]
    assert finding["kind"] == "nonfinite" and "@cause" in finding["cause"], finding
    assert finding["certain"], finding
