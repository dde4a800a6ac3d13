"""Canaries go along every route into a trace, a page and a notebook, and none may arrive.

A canary is a word with `zq` in it, or a number that starts with 98765.
"""

import base64
import contextlib
import gzip
import json
import re
import runpy
import subprocess
import sys
from pathlib import Path

import pytest
from kernel import running_kernel
from support import save_ranks

import workbench
from workbench.frontends.cli.main import main
from workbench.frontends.lab import page_of
from workbench.record.frames import ResolvedFrame
from workbench.record.ops import Op, ResolvedCallee
from workbench.record.tensors import TensorState
from workbench.store.arguments import shared_arguments

CANARY = re.compile(r"zq[a-z]{3,}|(?<![\d.])98765\d\d(?!\d)")
HEAD = """\
'''zqdocstring'''
import os
import torch
from torch import nn
import torch.nn.functional as F
UNUSED = "zqunused"  # zqcomment
TOKEN = os.environ["CANARY"]
def tagged(x, *labels, **more):
    '''zqhelperdoc'''
    pin = 9876501
    return x * 1  # zqreturn
x = torch.ones(2, 3, requires_grad=True)
"""
STALE = "y += 1\ny.sum().backward()\n"
FUNCTION = """\
TABLE = [9876502, 9876503]
SETTINGS = {"key": "zqconstant", "cuts": (9876504.0, 9876505.0, 9876506.0)}
class Remote(torch.autograd.Function):
    '''zqclassdoc'''
    @staticmethod
    def forward(ctx, x, key, row, mode="zqdefault"):  # zqforward
        ctx.key, ctx.offset = key, torch.tensor(TABLE).sum() + len(SETTINGS["key"])
        print("zqprinted", os.environ["CANARY"])
        return x * 2 if mode == "zqmode" else None
    @staticmethod
    def backward(ctx, grad):
        {}
Remote.apply(x, TOKEN, [9876507.0, 9876508.0], "zqmode").sum().backward()
""".replace("{}", "BODY")
PROGRAMS = {
    "literals": """\
y = tagged(x, "zqplain", b"zqbytes", f"zqformat{x.sum()}zqtail", r'zq\\'raw', é="zqé").exp()
pin = 9876501; y += len("zqsame"); other = 9876502  # zqafter `zqticked` it's
y.sum().backward()
""",
    "several lines": '''\
y = tagged(
    # zqinside
    x,  # zqtrailing
    """zqfirst
    zqsecond""",
    "zqone"  # zqbetween
    "zqtwo",
    {"zqkey": 9876501, "b": 9876502.5},
).exp()
'''
    + STALE,
    "compound statements": """\
@(tagged(x, "zqdecorator") is None or staticmethod)
def unused(a=torch.ones(1), b="zqdefault"):
    return 9876501
for row in x.unbind():  # zqloop
    pin = 9876502
if x.sum() < 0: pin = 9876503
elif x.sum() > 0:
    # zqbranch
    pin = 9876504
with torch.no_grad(), open(os.devnull) as zq:
    pin = 9876505
match x.sum().item():
    case 9876506: pass
    case _ if x.sum() > 0:
        pin = 9876507
class Holder:
    pin = 9876508
    weight = torch.ones(1)
y = x.exp()
"""
    + STALE,
    "data": """\
rows = [[9876510.0 + i, 9876520.0] for i in range(3)]
made = [torch.tensor(row) for row in rows], torch.as_tensor(rows[0][0]), x.new_tensor(rows)
a = torch.tensor([[9876501, 9876502],
                  [9876503, -9876504]]) + torch.Tensor([9876505.0]) + torch.tensor(9876506)
b = torch.FloatTensor([9876507, len(rows)]) * torch.asarray([9876508.0] * 2)
b[0] = rows[1][0]
y = tagged(x, [9876509.0, 0.5]).exp()
"""
    + STALE,
    "a name made of data": "torch.tensor([[9876501, 1], [2, 3]]).t().view(-1)\n",
    "a list that is assigned": "row = [9876501.0] * 3\nx.detach()[0] = row\n",
    "a list in place of a tensor": "row = [9876501.0] * 3\ntorch.stack(row)\n",
    "labels in place of a tensor": "ids = [9876501, 9876502]\nF.cross_entropy(x, ids)\n",
    "a row in place of a tensor": "row = [9876501.0] * 3\nF.layer_norm(x, (3,), None, row)\n",
    "keys": """\
state = {TOKEN: x.exp(), TOKEN * 9: x.tanh()}
for value in state.values():
    value.mul_(2)
sum(state.values()).sum().backward()
""",
    "keys in a leak": """\
model, kept = nn.Linear(512, 512), {TOKEN * 9: {TOKEN: []}}
for step in range(40):
    kept[TOKEN * 9][TOKEN].append(model(torch.ones(512, 512)).tanh().sum())  # zqleak
""",
    "a line that a fix quotes": """\
layer = tagged(1, "zqbuilt") and nn.Linear(5, 2); pin = 9876501  # zqlayer `zqticked`
layer(x)
""",
    "an option that torch refuses": "F.mse_loss(x, x, reduction=TOKEN)\n",
    "a long option": "F.mse_loss(x, x, reduction=f'{TOKEN} ' * 50)\n",
    "a device": "x.to(os.environ['CANARY'])\n",
    "a bad device": "x.to(os.environ['CANARY'] + ' zqmore')\n",
    "a hook that raises": """\
def hook(grad):
    raise ValueError(f"no access for {TOKEN} zqraised " * 20 + "\\nzqsecondline")
x.register_hook(hook)
x.sum().backward()
""",
    "a hook that checks": """\
x.register_hook(lambda grad: torch._check(False, lambda: TOKEN))
x.sum().backward()
""",
    "a missing attribute": "x.register_hook(lambda grad: getattr(x, TOKEN))\nx.sum().backward()\n",
    "an unknown keyword": "torch.relu(x, **{TOKEN: 1})\n",
    "a missing key": "x.register_hook(lambda grad: {}[TOKEN])\nx.sum().backward()\n",
    "a Function that returns too little": FUNCTION.replace("BODY", "return grad  # zqshort"),
    "a Function that returns text": FUNCTION.replace("BODY", "return ctx.key, None, None, None"),
    "a Function that asserts": FUNCTION.replace("BODY", "assert not ctx.key, ctx.key"),
    "training": """\
model = nn.Linear(3, 2)
optimizer = torch.optim.SGD([{"params": model.parameters(), "name": TOKEN}], lr=0.1)  # zqbuilt
model(x).sum().backward()
print("zqread", model.weight.grad is None); pin = 9876501
optimizer.step()  # zqstep
optimizer.zero_grad(bool("zqcleared"))
y = x.exp()
"""
    + STALE,
    "TorchScript that raises": """\
@torch.jit.script
def checked(x, name: str):
    assert x.dim() == 1, "zqasserted " + name  # zqscripted
    return x
checked(x, TOKEN)
""",
    "TorchScript that fails": """\
@torch.jit.script
def loss(x, reduction: str, row: list[float], named: dict[str, torch.Tensor]):
    pin = 9876501  # zqscripted
    return torch.div(x, x, rounding_mode=reduction)
loss(x, TOKEN, [9876507.0, 9876508.0], {TOKEN: x})
""",
    "a library": "import vendored\ny = vendored.run(x)\n" + STALE,
}
LIBRARY = """\
KEY = "zqlibrary"
def run(x):
    pin = 9876501  # zqabove
    return (x * len("zqargument")).exp()  # zqbeside
"""


@pytest.fixture(autouse=True)
def _scratch(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("CANARY", "zqruntime")
    Path("site-packages").mkdir()
    Path("site-packages/vendored.py").write_text(LIBRARY)
    monkeypatch.syspath_prepend(tmp_path / "site-packages")


def traced(source, level="full", **options):
    Path("train.py").write_text(HEAD + source, **{"encoding": "utf-8", **options})
    with contextlib.suppress(Exception), workbench.trace(level) as trace:
        kept = runpy.run_path(str(Path("train.py").absolute()))  # noqa: F841
    return trace


def unpacked(path):
    """Without the base64 itself, in which any letters can turn up."""
    data = Path(path).read_bytes()
    if data.startswith(b"WBTRACE"):
        return gzip.decompress(data.partition(b"\n")[2]).decode()

    def decoded(match):
        content = base64.b64decode(match[1])
        return gzip.decompress(content) if match[1].startswith(b"H4sI") else content

    data = re.sub(rb'id="plotly">[^<]*', b"", data)
    return re.sub(rb'(?:base64,|id="answers">|data-panels=\\")([\w+/=]+)', decoded, data).decode()


def canaries(*paths):
    return {canary for path in paths for canary in CANARY.findall(unpacked(path))}


@pytest.mark.parametrize("source", PROGRAMS.values(), ids=PROGRAMS)
def test_no_canary_arrives(source):
    trace = traced(source)
    trace.save("trace")
    trace.to_html("page")
    trace.to_notebook("bug.ipynb", time_limit=1e-6)
    assert canaries("trace", "page", "bug.ipynb") == set()
    loaded = workbench.load("trace")
    summaries = [[(f.kind, str(f.cause)) for f in each.findings] for each in (trace, loaded)]
    assert summaries[0] == summaries[1] != []

    trace.save("whole", whole_source=True)
    assert canaries("whole") >= {"zqdocstring", "zqcomment"}
    assert workbench.load("whole").findings[0].message == trace.findings[0].message
    workbench.load("whole").save("trace")
    assert canaries("trace") == set()


@pytest.mark.parametrize("name", ["a Function that returns too little", "a Function that asserts"])
def test_a_copied_function_still_reproduces(name):
    code = traced(PROGRAMS[name]).to_notebook("bug.ipynb").code
    assert "class Remote" in code and "SETTINGS['key']" in code
    assert canaries("bug.ipynb") == set()


def test_cells_and_the_magic(tmp_path):
    with running_kernel(tmp_path) as kernel:
        kernel.ok(
            f"%load_ext workbench\nimport workbench\n{HEAD.replace('os.environ', '0 and {}')}"
        )
        kernel.ok(
            "!echo zqshell\n%env NAME=zqmagic\ny = x.exp()  # zqcell\n%time y * len('zqtimed')"
        )
        kernel.run("%%time\n# zqtimedcell\ny += 1  # zqwrite\ny.sum().backward()")
        kernel.ok("workbench.last().save('trace'); workbench.last().to_html('page')")
        kernel.ok("%workbench repro bug.ipynb --time-limit 1e-6")
        kernel.ok("%workbench repro whole.ipynb --time-limit 1e-6 --whole-source")
    assert canaries("trace", "page", "bug.ipynb") == set()
    assert "zqwrite" in canaries("whole.ipynb")
    assert workbench.load("trace").findings[0].cause.source == "y += 1"


KEPT = """\
def step(batch):
    if batch:
        scores = torch.einsum("ij,kj->ik", tagged(batch["image"], "é"), x).to("cpu").exp()  # zq
    for _ in range(1): total = F.mse_loss(scores, x[:, :2], reduction="sum"); scores.add_(1)
    total.backward()
step({"image": x * 2})
"""


@pytest.mark.parametrize(
    "options", [{}, {"encoding": "utf-8-sig", "newline": "\r\n"}], ids=["clean", "BOM and CRLF"]
)
def test_what_stays(options, level):
    trace = traced(KEPT, level, **options)
    trace.save("trace")
    loaded = workbench.load("trace")
    (einsum,) = [op for op in loaded.ops if op.name == "einsum"]
    assert [line.rstrip() for line in einsum.place.lines if line.strip()] == [
        "    return x * 1",
        "x = torch.ones(2, 3, requires_grad=True)",
        '        scores = torch.einsum("ij,kj->ik", tagged(batch["image"], "..."), x)'
        '.to("cpu").exp()',
        '    total = F.mse_loss(scores, x[:, :2], reduction="sum"); scores.add_(1)',
        "    total.backward()",
        'step({"...": x * 2})',
    ]
    assert einsum.arguments[0].value == "'ij,kj->ik'"
    assert loaded.findings[0].message == trace.findings[0].message
    trace.to_html("page")
    assert '"name":"scores"' in unpacked("page")
    loaded.save("again")
    assert Path("again").read_bytes() == Path("trace").read_bytes()


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("x.view(7)", "shape '[7]' is invalid for input of size 6"),
        ("x.long().softmax(0)", "not implemented for 'Long'"),
        ("x.register_hook(lambda g: g.absent)\nx.sum().backward()", "no attribute 'absent'"),
        ("F.mse_loss(x, x, reduction=TOKEN)", "... is not a valid value for reduction"),
    ],
)
def test_torchs_and_pythons_own_words_stay(source, message):
    traced(source).save("trace")
    assert message in workbench.load("trace").findings[0].message


@pytest.mark.parametrize(
    ("line", "is_offered"),
    [("y = x.exp()", True), ("y = x.exp()  # why", False), ("y = tagged(x, 'a').exp()", False)],
)
def test_a_rewrite_is_offered_only_with_its_lines_whole(line, is_offered):
    trace = traced(line.replace("exp()", "t().exp().view(-1)"))
    assert trace.findings[0].fix.rewrite
    trace.save("trace")
    trace.to_html("page")
    fix = workbench.load("trace").findings[0].fix
    assert fix.message and bool(fix.rewrite) is is_offered
    assert ("data-workbench-fix=" in unpacked("page")) is is_offered


def test_the_command_and_the_viewer():
    Path("train.py").write_text(HEAD + PROGRAMS["literals"], "utf-8")
    run = [sys.executable, "-m", "workbench", "run", "--json", "report"]
    subprocess.run([*run, "--save", "whole", "--whole-source", "train.py"], capture_output=True)
    cause = json.loads(Path("report").read_text())["findings"][0]["cause"]
    assert cause["file"] == str(Path("train.py").absolute()) and "zqafter" in cause["source"]
    assert main(["show", "whole", "--html", "page"]) == 0 and canaries("page") == set()
    Path("viewer").write_text(page_of(Path("whole").read_bytes()), "utf-8")
    assert "zqafter" in canaries("viewer")


def test_a_page_of_several_ranks():
    def program():
        Path("train.py").write_text(HEAD + PROGRAMS["literals"], "utf-8")
        runpy.run_path(str(Path("train.py").absolute()))

    merged = workbench.load(save_ranks(Path(), [program, program]))
    merged.to_html("page")
    merged.to_html("whole", whole_source=True)
    assert canaries("page") == set() and "zqafter" in canaries("whole")


def test_a_trace_of_the_first_format_is_shared_like_any_other():
    old = workbench.load(Path(__file__).with_name("formats") / "1.wbtrace")
    old.save("trace")
    new = workbench.load("trace")
    assert repr(new.findings) == repr(old.findings)
    assert "import torch" in old.findings[0].cause.code and "import" not in unpacked("trace")


def test_data_that_an_earlier_version_recorded_is_left_out():
    row, tensor = (9876501.0, 9876502.0), TensorState((2,), (1,))
    made = Op(1, ResolvedFrame(), 0, ResolvedCallee("tensor"), args=((row, row),))
    callee = ResolvedCallee("__getitem__", parameters=("self", "index"))
    indexed = Op(2, ResolvedFrame(), 0, callee, args=(tensor, ("1:", (3, 4))))
    assert [value for op in (made, indexed) for _, value in shared_arguments(op)] == [
        "<float list [2, 2]>",
        tensor,
        ("1:", "<int list [2]>"),
    ]


def test_whole_source_is_asked_for_in_so_many_words():
    trace = traced(PROGRAMS["literals"])
    for write in (trace.save, trace.to_html, trace.to_notebook):
        with pytest.raises(ValueError, match="True or False"):
            write("out.ipynb", whole_source="no")
    with pytest.raises(ValueError, match="goes with save"):
        workbench.trace(whole_source=True)
