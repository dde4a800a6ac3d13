import base64
import contextlib
import gzip
import json
import os
import re
import subprocess
import sys
from itertools import pairwise

import nbformat
import numpy as np
import pytest
import torch
import torch.nn.functional as F
from kernel import running_kernel
from support import collected, leaf
from torch import nn
from torch.utils.checkpoint import checkpoint

import workbench
from workbench.record.stored import Stored
from workbench.record.tensors import TensorState
from workbench.store.redaction import redacted
from workbench.tools.repro import search, trials
from workbench.tools.repro.program import Program, Variable
from workbench.tools.repro.stand_ins import stand_in

BUGS, bug = collected()
SCALE = 3


def mlp(*widths):
    return nn.Sequential(*(m for a, b in pairwise(widths) for m in (nn.Linear(a, b), nn.Tanh())))


@bug
def a_step_between_two_backward_calls():
    model = mlp(64, *[128] * 12, 10)
    optimizer = torch.optim.AdamW(model.parameters(), foreach=True)
    loss = model(torch.randn(32, 64)).square().mean()
    loss.backward(retain_graph=True)
    optimizer.step()
    loss.backward()


@bug
def a_view_of_permuted_heads():
    heads = mlp(64, 64)(torch.randn(8, 20, 64)).view(8, 20, 4, 16).transpose(1, 2)
    (heads * 2).sigmoid().view(8, -1)


@bug
def a_write_to_a_slice_that_was_taken_without_gradients():
    with torch.no_grad():
        crop = torch.randn(4, 12, 12)[:, 2:-2]
    crop += leaf(8, 12)


@bug
def a_carried_state():
    cell, state = nn.GRUCell(16, 32), None
    for _ in range(2):
        state = cell(torch.randn(8, 16), state)
        state.square().mean().backward()


@bug
def a_second_derivative():
    x = leaf(8, 16)
    score = mlp(16, 4)(F.hardsigmoid(mlp(16, 16)(x))).sum()
    torch.autograd.grad(score, x, create_graph=True)[0].norm().backward()


def scaled(x):
    return x * SCALE


class TwoResults(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, shift):
        return x > shift, scaled(x)

    @staticmethod
    def backward(ctx, _mask, grad):
        return scaled(grad).sum(0), None


@bug
def a_function_with_a_helper_and_two_results():
    _, y = TwoResults.apply(mlp(16, 32)(torch.randn(8, 16)), 0.5)
    mlp(32, 2)(y).sum().backward()


@bug
def an_index_out_of_range():
    nn.Embedding(10, 8)(torch.tensor([[1, 2, 777]]))


@bug
def a_list_index_out_of_range():
    leaf(4, 3)[:, [1, 777]]


@bug
def a_write_through_a_list_index():
    y = leaf(800).exp()
    y[[5, 777]] = 0
    y.sum().backward()


@bug
def a_write_under_vmap():
    total = torch.zeros(6)
    torch.func.vmap(lambda row: total.add_(row.exp()))(torch.randn(5, 6))


@bug
def a_write_inside_a_checkpoint():
    def block(x):
        return mlp(16, 16)(x).add_(1)

    checkpoint(block, leaf(8, 16), use_reentrant=True).sum().backward()


@bug
def a_write_by_numpy():
    staging = np.ones((8, 16), "float32")
    loss = mlp(16, 4)(torch.from_numpy(staging)).sum()
    staging += 1
    loss.backward()


@bug
def a_nan_in_backward():
    points = mlp(16, 8)(torch.ones(4, 16))
    (points - points.flip(0)).square().sum(1).sqrt().mean().backward()


def traced(program, level="full"):
    with contextlib.suppress(Exception), workbench.trace(level) as trace:
        program()
    return trace


def result_of(trace, seconds=120, values=False):
    findings, recording = trace._tracing.subject()
    shared = redacted(Stored(trace.level, {}, recording, findings, None))
    return search.reproduce(recording, findings[0], shared, seconds, values, lambda _text: None)


def lines_of(code):
    return [line for line in code.splitlines() if line.strip()]


# Each takes a worker and a kernel. Every third is enough for a quick run.
SOME_SLOW = [
    each._replace(marks=[pytest.mark.slow] * bool(number % 3)) for number, each in enumerate(BUGS)
]


@pytest.mark.parametrize("program", SOME_SLOW)
def test_a_few_lines_give_the_same_kind_and_node(program, tmp_path):
    original = traced(program)
    result = result_of(original)
    assert result.code, result.remark
    assert len(lines_of(result.code)) <= 20 and "777" not in result.code, result.code
    (tmp_path / "cell.py").write_text(result.code)
    with pytest.raises(Exception) as raised, workbench.trace() as trace:
        exec(compile(result.code, str(tmp_path / "cell.py"), "exec"), {})
    failure = original._tracing.subject().recording.failure
    assert raised.type.__name__ == (failure.error_type if failure else "AssertionError")
    described = [
        (f.kind, f.node and f.node.name) for f in (original.findings[0], trace.findings[0])
    ]
    assert described[0] == described[1]


@pytest.mark.models
@pytest.mark.slow
def test_one_convolution_inside_mobilenet_v2():
    import torchvision

    class GroupedConv(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, weight, stride, groups):
            ctx.save_for_backward(x, weight)
            ctx.stride, ctx.groups = stride, groups
            return F.conv2d(x, weight, None, stride, 1, 1, groups)

        @staticmethod
        def backward(ctx, grad):
            x, weight = ctx.saved_tensors
            grad_x = nn.grad.conv2d_input(x.shape, weight, grad, ctx.stride, 1, 1, ctx.groups)
            grad_weight = nn.grad.conv2d_weight(x, weight.shape, grad, ctx.stride, 1, 1, ctx.groups)
            return grad_x, grad_weight.transpose(0, 1), None, None

    model = torchvision.models.mobilenet_v2()
    conv = model.features[4].conv[1][0]
    assert conv.groups == 144 and conv.stride == (2, 2)
    conv.forward = lambda x: GroupedConv.apply(x, conv.weight, conv.stride, conv.groups)
    code = result_of(
        traced(lambda: model(torch.randn(2, 3, 96, 96)).sum().backward(), "light")
    ).code
    assert len(code.splitlines()) <= 40 and "torchvision" not in code and "144" not in code
    assert "class GroupedConv" in code and "conv_1_0_weight" in code


def test_an_infinity_is_not_reproduced_by_a_nan():
    code = result_of(traced(lambda: (leaf() * 1e4).softmax(0).log().sum().backward())).code
    assert "torch.zeros(" in code and "randn" not in code


def test_a_reproduction_runs_once_its_bug_is_mended():
    code = result_of(traced(a_write_to_a_slice_that_was_taken_without_gradients)).code
    assert "torch.no_grad()" in code
    exec(code.replace("torch.no_grad()", "torch.enable_grad()"), {})


def test_values_go_in_only_when_asked_for():
    weights = torch.tensor([0.0, 1234.5], requires_grad=True)
    trace = traced(lambda: weights.sqrt().sum().backward())
    assert "1234" not in result_of(trace).code
    assert "torch.tensor([0.0, 1234.5]" in result_of(trace, values=True).code


@pytest.mark.parametrize(
    "tensor",
    [
        torch.ones(2, 3, 4).permute(2, 0, 1),
        torch.ones(2, 3, 4, 5).contiguous(memory_format=torch.channels_last),
        torch.ones(3, 1).t().expand(4, 2, 3),
        torch.ones(6, 8)[::2, 1:4],
        torch.ones((), dtype=torch.bool),
    ],
)
def test_a_stand_in_has_the_layout_that_was_recorded(tensor):
    state = TensorState(tuple(tensor.shape), tensor.stride(), dtype=str(tensor.dtype)[6:])
    made = eval(stand_in(Variable("x", state, True), Program(())))
    assert (made.shape, made.stride(), made.dtype) == (tensor.shape, tensor.stride(), tensor.dtype)


def test_what_does_not_fail_on_its_own_is_not_called_a_reproduction(monkeypatch, tmp_path):
    goal = trials.Goal("RuntimeError", "view size", "op-error", None, "")
    alone = trials.Trials(goal, tmp_path, 60).fails_on_its_own
    assert alone("raise RuntimeError('view size 12')")
    assert not any(
        map(
            alone,
            [
                "pass",
                "raise RuntimeError('other')",
                "import workbench\nraise RuntimeError('view size')",
            ],
        )
    )
    monkeypatch.setattr(trials.Trials, "fails_on_its_own", lambda _self, _text: False)
    assert result_of(traced(a_view_of_permuted_heads)).code is None


def test_with_no_reproduction_the_notebook_and_the_message_say_so(tmp_path):
    def program():
        weights = torch.tensor([-1234.5], requires_grad=True)
        weights.log().sum().backward()  # ``` <img src=x>

    result = traced(program).to_notebook(tmp_path / "bug.ipynb", time_limit=1e-6)
    assert result.code is None and "not reproduced: none was found in" in repr(result)
    notebook = nbformat.read(tmp_path / "bug.ipynb", 4)
    nbformat.validate(notebook)
    assert {cell.cell_type for cell in notebook.cells} == {"markdown"}
    text = "\n".join(cell.source for cell in notebook.cells)
    assert "# Not reproduced" in text and "error[nonfinite]" in text and "is -1234" not in text
    assert "<img" not in re.sub(r"(?ms)^(`{3,})\w*$.*?^\1$", "", text)


def test_bad_input(tmp_path):
    trace = traced(a_view_of_permuted_heads)
    with pytest.raises(ValueError, match="no finding"):
        traced(leaf).to_notebook(tmp_path / "bug.ipynb")
    with pytest.raises(ValueError, match=r"ends in \.ipynb"):
        trace.to_notebook(tmp_path / "train.py")
    with pytest.raises(ValueError, match="time limit"):
        trace.to_notebook(tmp_path / "bug.ipynb", time_limit=0)
    with pytest.raises(FileNotFoundError):
        trace.to_notebook(tmp_path / "nowhere" / "bug.ipynb")
    assert list(tmp_path.iterdir()) == []


def nbval(path):
    command = [sys.executable, "-m", "pytest", "--nbval", "--nbval-current-env", path.name]
    return subprocess.run(command, cwd=path.parent, capture_output=True, text=True)


SCRIPT = """import torch
from torch import nn
class Gate(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):  # Ask quillfeather. Data is in HOME/data.
        ctx.stash = x
        return x.square()
    @staticmethod
    def backward(ctx, grad):
        return 2 * grad * ctx.stash
stream = nn.Linear(8, 8)(torch.ones(4, 8))
gated = Gate.apply(stream)
stream += gated  # quillfeather
stream.sum().backward()
"""


@pytest.mark.slow
def test_from_a_script_with_no_home_or_login_in_any_file(tmp_path):
    home = tmp_path / "quillfeather"
    home.mkdir()
    (home / "train.py").write_text(SCRIPT.replace("HOME", str(home)), newline="\r\n")
    flags = ["--repro", "bug.ipynb", "--save", "bug.wbtrace", "--html", "bug.html"]
    done = subprocess.run(
        [sys.executable, "-m", "workbench", "run", *flags, home / "train.py"],
        cwd=tmp_path,
        env={**os.environ, "HOME": str(home), "USER": "quillfeather", "LOGNAME": "quillfeather"},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0 and "tried" in done.stderr and "reproduces it in" in done.stderr
    page = (tmp_path / "bug.html").read_text("utf-8")
    texts = [(tmp_path / "bug.ipynb").read_text("utf-8"), page]
    texts.append(
        gzip.decompress((tmp_path / "bug.wbtrace").read_bytes().partition(b"\n")[2]).decode()
    )
    texts.append(gzip.decompress(base64.b64decode(re.search(r"H4sI[\w+/=]+", page)[0])).decode())
    for text in texts:
        assert "gated" in text
        assert "quillfeather" not in text
    assert nbval(tmp_path / "bug.ipynb").returncode == 0


@pytest.mark.slow
def test_from_a_notebook_to_a_regression_test(tmp_path):
    with running_kernel(tmp_path) as kernel:
        kernel.ok("%load_ext workbench\nimport torch")
        assert "no finding to reproduce" in kernel.run("%workbench repro bug.ipynb").printed
        kernel.run(
            "scores = torch.ones(50, 9, requires_grad=True).exp()\nscores += "
            "1\nscores.sum().backward()"
        )
        assert (
            "reproduces it in"
            in kernel.ok("%workbench repro 'my bug.ipynb'  # for the issue").printed
        )
    path = tmp_path / "my bug.ipynb"
    notebook = nbformat.read(path, 4)
    nbformat.validate(notebook)
    (cell,) = [cell for cell in notebook.cells if "reproduction" in cell.metadata.get("tags", ())]
    shown = json.dumps(cell.outputs)
    assert (
        "error[inplace-mutation]" in shown
        and "scores = scores + 1" in shown
        and "image/svg" in shown
    )
    assert (
        f"torch: {torch.__version__}" in notebook.cells[-1].source
        and cell.source in notebook.cells[-1].source
    )

    def passes(is_mended, is_switched):
        text = nbformat.writes(notebook).replace("FIXED = False", f"FIXED = {is_switched}")
        path.write_text(text.replace("scores += 1", "scores = scores + 1") if is_mended else text)
        return nbval(path).returncode == 0

    assert [passes(False, False), passes(True, False)] == [True, False]
    assert [passes(False, True), passes(True, True)] == [False, True]
