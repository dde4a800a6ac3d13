"""Each suggestion is applied, and the gradient must then match central differences."""

import runpy

import pytest
import torch

import workbench

HEAD = """\
import numpy as np, torch
from torch import nn
import torch.nn.functional as F
def loss_of(w):
"""
STASHING = """\
class Sine(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.x = x
        return x.sin()
    @staticmethod
    def backward(ctx, grad):
        return grad * ctx.x.cos()
"""
# By the line that it should become.
PROGRAMS = {
    "y = y + w  # résumé": "y = w.exp()\ny += w  # résumé\nreturn y.sum()",
    "é = w.exp(); é = é * (w - 1)": "é = w.exp(); é *= w - 1\nreturn é.sum()",
    "y = y.add(w, alpha=2)": "y = w.exp()\ny.add_(w, alpha=2)\nreturn y.sum()",
    "return w.exp().mul(2).sum()": "return w.exp().mul_(2).sum()",
    "act = nn.ELU(inplace=False)": "act = nn.ELU(inplace=True)\nreturn act(w.tanh()).sum()",
    "act = nn.ReLU(False)": "act = nn.ReLU(True)\nreturn act(w.tanh()).sum()",
    "return F.relu(w.tanh(), inplace=False).sum()": "return F.relu(w.tanh(), inplace=True).sum()",
    "y = w.exp().clone()": "y = w.exp()\ny[0] = 0\nreturn y.sum()",
    "y = w.tanh().clone()": "y = w.tanh()\nhalf = y[:1]\nhalf *= 2\nreturn y.sum()",
    "y = torch.sin(h.clone())": "h = w * 2\ny = torch.sin(h)\nh[0] = 0\nreturn (y + h).sum()",
    "return w.t().reshape(-1).cumsum(0).sum()": "return w.t().view(-1).cumsum(0).sum()",
    "y = w * x.clone()": (
        "a = np.ones(3)\nx = torch.from_numpy(a)\ny = w * x\na[:] = 5\nreturn y.sum()"
    ),
    "y = Sine.apply(h.clone())": (
        f"{STASHING}h = w * 1\ny = Sine.apply(h)\nh += 1\nreturn (y * h).sum()"
    ),
    "return w.exp().sum()": "return w.exp().detach().sum()",
    "return w.sum() + w.square().sum()": "return w.sum() + w.data.square().sum()",
    "return w.sum() + 2 * w.norm()": "return w.sum() + 2 * w.norm().item()",
    "return torch.stack([w.sum(), w.norm()]).sum()": (
        "return torch.tensor([w.sum(), w.norm()]).sum()"
    ),
    "(g,) = torch.autograd.grad(w.sin().sum(), w, create_graph=True)": (
        "(g,) = torch.autograd.grad(w.sin().sum(), w)\nreturn w.sum() + g.square().sum()"
    ),
    "h.sum().backward(inputs=[other], retain_graph=True)": (
        "other = torch.ones((), requires_grad=True)\nh = (w * other).tanh()\n"
        "h.sum().backward(inputs=[other])\nreturn h.square().sum()"
    ),
    "with torch.no_grad():": (
        "with torch.inference_mode():\n    c = torch.ones(3)\nreturn (w * c).sum()"
    ),
}


def applied(source, rewrite):
    lines, start = source.split("\n"), rewrite.place.line - 1
    end = start + rewrite.before.count("\n") + 1
    assert "\n".join(lines[start:end]) == rewrite.before
    return "\n".join([*lines[:start], rewrite.after, *lines[end:]])


def traced(path, source, use):
    path.write_text(source, encoding="utf-8")
    try:
        with workbench.trace() as trace:
            result = use(runpy.run_path(str(path)))
    except RuntimeError:
        result = None
    return trace.findings, result


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize(("expected", "body"), PROGRAMS.items(), ids=range(len(PROGRAMS)))
def test_the_bug_is_gone_and_the_gradient_is_right(expected, body, tmp_path):
    point = torch.randn(2, 3, dtype=torch.float64)

    def gradient(module):
        w = point.clone().requires_grad_()
        module["loss_of"](w).backward()
        return module["loss_of"], w.grad

    source = HEAD + "".join(f"    {line}\n" for line in body.split("\n"))
    (finding,), _ = traced(tmp_path / "bug.py", source, gradient)
    assert finding.fix.rewrite.after.strip() == expected
    assert f"+ {expected}" in str(finding)
    fixed = applied(source, finding.fix.rewrite)
    findings, (loss_of, computed) = traced(tmp_path / "fixed.py", fixed, gradient)
    assert findings == []
    steps = 1e-6 * torch.eye(6, dtype=torch.float64).view(6, 2, 3)
    sides = [
        [loss_of((point + s * step).requires_grad_()).item() for s in (1, -1)] for step in steps
    ]
    numeric = torch.tensor([(up - down) / 2e-6 for up, down in sides], dtype=torch.float64)
    torch.testing.assert_close(computed.flatten(), numeric, rtol=1e-5, atol=1e-6)


LOOP = """\
import torch
from torch import nn
torch.manual_seed(0)
{}
"""
WHOLE = {
    "carried": (
        "w, h = torch.ones(3, requires_grad=True), torch.ones(3)\nfor _ in range(3):\n"
        "    w.grad = None\n    h = torch.tanh(h{} * w)\n    h.sum().backward()\nresult = w.grad",
        ("", ".detach()"),
    ),
    "parameter": (
        "w = {}\n(w * w).sum().backward()\nresult = w.grad",
        ("nn.Parameter(torch.ones(2)).double()", "nn.Parameter(torch.ones(2).double())"),
    ),
    "norm": (
        "norm = nn.BatchNorm1d(2{})\n"
        "result = torch.func.grad(lambda x: norm(x).exp().sum())(torch.randn(4, 2))",
        ("", ", track_running_stats=False"),
    ),
    "checkpoint": (
        "from torch.utils.checkpoint import checkpoint\nfirst, last = nn.Linear(2, "
        "2), nn.Linear(2, 2)\n"
        "optimizer = torch.optim.SGD([*first.parameters(), *last.parameters()])\n"
        "last(checkpoint(first, torch.ones(2), use_reentrant={})).sum().backward()\n"
        "optimizer.step()\nresult = first.weight.grad",
        ("True", "False"),
    ),
}


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize(("template", "spellings"), WHOLE.values(), ids=WHOLE)
def test_a_whole_program_becomes_the_right_one(template, spellings, tmp_path):
    broken, right = (LOOP.format(template.format(each)) for each in spellings)
    (finding,), _ = traced(tmp_path / "bug.py", broken, dict)
    assert applied(broken, finding.fix.rewrite) == right
    findings, result = traced(tmp_path / "fixed.py", right, lambda module: module["result"])
    assert findings == [] and result.abs().sum() > 0


def test_none_is_offered_where_reshape_would_lose_a_write(tmp_path):
    source = LOOP.format("x = torch.ones(2, 3).t()\nflat = x.view(-1)\nflat[0] = 1")
    (finding,), _ = traced(tmp_path / "bug.py", source, dict)
    assert finding.fix.rewrite is None


def test_crlf_and_a_byte_order_mark(tmp_path):
    path = tmp_path / "bug.py"
    path.write_bytes("\ufeffimport torch; torch.ones(2, 3).t().view(-1)  # é\r\n".encode())
    with pytest.raises(RuntimeError), workbench.trace() as trace:
        runpy.run_path(str(path))
    after = trace.findings[0].fix.rewrite.after
    assert after == "import torch; torch.ones(2, 3).t().reshape(-1)  # é"
