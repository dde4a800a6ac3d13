"""`run` on programs that raise nothing: reports, silencing, and the debugger."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

WRITE = """\
import torch
def step(w, number):
    y = w.exp()
    y.data.mul_(2){}
    y.sum().backward()
for number in range(3):
    step(torch.zeros(2, requires_grad=True), number)
print("done")
"""
WRONG = """\
import torch
class Twice(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x * 2
    @staticmethod
    def backward(ctx, grad):
        return grad
Twice.apply(torch.ones(2, requires_grad=True)).sum().backward()
"""


@pytest.fixture
def run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def run(source, *flags, typed=""):
        Path("train.py").write_text(source)
        command = [
            sys.executable,
            "-m",
            "workbench",
            "run",
            "--json",
            "out.json",
            *flags,
            "train.py",
        ]
        done = subprocess.run(command, capture_output=True, encoding="utf-8", input=typed)
        assert "internal error" not in done.stderr
        done.findings = (
            Path("out.json").exists() and json.loads(Path("out.json").read_text())["findings"]
        )
        return done

    return run


def test_it_is_reported_once_and_the_program_ends_as_it_would(run):
    done = run(WRITE.format(""), "--html", "out.html")
    assert (done.returncode, done.stdout) == (0, "done\n")
    assert done.stderr.count("error[silent-mutation]") == 1
    (finding,) = done.findings
    assert (finding["count"], finding["cause"]["line"]) == (3, 4)
    rewrite = finding["fix"]["rewrite"]
    assert (rewrite["place"]["line"], rewrite["after"]) == (3, "    y = w.exp().clone()")
    assert "y.data.mul_(2)" in Path("out.html").read_text("utf-8")


@pytest.mark.parametrize(
    ("comment", "flags", "count"),
    [
        ("  # workbench: ignore[nonfinite, silent-mutation]", [], 0),
        ("  # workbench: ignore[nonfinite]", [], 1),
        ("", ["--ignore", "silent-mutation"], 0),
    ],
)
def test_silencing(run, comment, flags, count):
    assert len(run(WRITE.format(comment), *flags).findings) == count


def test_check_gradients(run):
    (finding,) = run(WRONG, "--light", "--check-gradients").findings
    assert (finding["kind"], finding["cause"]["line"]) == ("wrong-gradient", 8)


@pytest.mark.parametrize(
    ("flags", "says"),
    [(["--ignore", "nan"], "unknown kind 'nan'"), (["--break", "--light"], "needs the full level")],
)
def test_bad_flags(run, flags, says):
    done = run(WRITE.format(""), *flags)
    assert (done.returncode, done.stdout) == (2, "") and says in done.stderr


def test_break_stops_once_before_the_write_and_can_step(run):
    done = run(WRITE.format(""), "--break", typed="p y.tolist(), number\nn\np y.tolist()\nc\n")
    assert "train.py(4)step()" in done.stdout and "train.py(5)step()" in done.stdout
    assert "([1.0, 1.0], 0)" in done.stdout and "[2.0, 2.0]" in done.stdout
    assert done.stdout.endswith("done\n") and done.stderr.count("is about to write to") == 1
    assert done.findings[0]["count"] == 3


def test_quitting_the_debugger_ends_the_program(run):
    done = run(WRITE.format(""), "--break", typed="q\n")
    assert done.returncode != 0 and "done" not in done.stdout


@pytest.mark.parametrize(
    ("body", "line", "typed", "shown"),
    [
        (
            "m = x.masked_fill(x > 0, -torch.inf)\ny = (x - 1).log()",
            4,
            "p x.tolist()",
            "[0.0, 2.0]",
        ),
        ("y = x.sqrt()", 4, "p __saved__['result'][0].item()", "0.0"),
        ("y = x.exp()\na = y.detach().numpy()\na[0] = 7", 6, "p a[0].item()", "7.0"),
    ],
    ids=["forward", "backward", "numpy"],
)
def test_break_at_a_birth_or_an_unseen_write(run, body, line, typed, shown):
    head = "import torch\nx = torch.tensor([0.0, 2], requires_grad=True)\n"
    done = run(f"{head}{body}\ny.sum().backward()\n", "--break", typed=f"{typed}\nc\n")
    assert done.returncode == 0 and done.stdout.count("train.py(") == 1
    assert f"train.py({line})" in done.stdout and f"(Pdb) {shown}" in done.stdout
