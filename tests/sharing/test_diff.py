import copy
import subprocess
import sys

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import workbench


def traced(program, *args, summaries=True):
    torch.manual_seed(0)
    with workbench.trace(summaries=summaries) as trace:
        program(*args)
    return trace


class SharedConcat(torch.autograd.Function):
    @staticmethod
    def forward(ctx, storage, *pieces):
        ctx.widths = [piece.shape[1] for piece in pieces]
        joined = torch.empty(0).set_(storage, 0, (4, sum(ctx.widths), 5, 5))
        return torch.cat(pieces, dim=1, out=joined)

    @staticmethod
    def backward(ctx, grad):
        return None, *grad.split(ctx.widths, dim=1)


class DenseBlock(nn.Module):
    def __init__(self, shares_storage):
        super().__init__()
        self.convs = nn.ModuleList(nn.Conv2d(4 * (index + 1), 4, 1) for index in range(3))
        self.workspace = torch.zeros(2048).untyped_storage() if shares_storage else None

    def forward(self, x):
        features = [x]
        for conv in self.convs:
            if self.workspace is None:
                joined = torch.cat(features, dim=1)
            else:
                joined = SharedConcat.apply(self.workspace, *features)
            features.append(conv(joined).relu())
        return torch.cat(features, dim=1).square().mean()


def dense(shares_storage):
    DenseBlock(shares_storage)(torch.randn(4, 4, 5, 5)).backward()


def test_the_first_wrong_gradient_of_a_dense_block(readings):
    difference = workbench.diff(traced(dense, True), traced(dense, False))
    assert difference and difference.op is None
    # The last layer's input is never overwritten, so its gradients are right.
    assert difference.gradient.a.module.path == difference.gradient.b.module.path == "convs.1"
    assert difference.gradient.message.startswith("for convs.1.weight, ConvolutionBackward0")
    assert "SharedConcat.apply" in [op.name for op in difference.only_in_a]
    assert "first gradient" in repr(difference) and "first gradient" in difference._repr_html_()


def training(dtype=torch.float32, memory_format=torch.contiguous_format):
    model = nn.Sequential(
        nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.ReLU(inplace=True), nn.Conv2d(8, 2, 3)
    )
    model.to(dtype, memory_format=memory_format)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    scratch = torch.empty(3, 1000)
    for step in range(3):
        optimizer.zero_grad()
        loss = model(torch.randn(4, 3, 8, 8).to(dtype)).square().mean()
        scratch[step] = loss.detach()
        loss.backward()
        optimizer.step()


@pytest.mark.parametrize("program", [training, lambda: dense(True)])
def test_identical_runs_do_not_part(program, readings, tmp_path):
    traced(program).save(tmp_path / "a")
    difference = workbench.diff(tmp_path / "a", traced(program), tolerance=0)
    assert not difference and difference.only_in_a == difference.only_in_b == []
    assert repr(difference).startswith("No difference")


def test_another_kernels_rounding_is_no_difference_but_its_strides_are():
    difference = workbench.diff(
        traced(training), traced(training, torch.float32, torch.channels_last)
    )
    assert difference.op.what == "strides" and difference.gradient is None
    assert "first values" not in repr(difference)


def test_the_tolerance_suits_the_dtype():
    def scaled(dtype, factor):
        torch.linspace(1, 2, 5000, dtype=dtype) * factor

    def parts(dtype, gap, **options):
        runs = traced(scaled, dtype, 1), traced(scaled, dtype, 1 + gap)
        return bool(workbench.diff(*runs, **options))

    assert parts(torch.float64, 1e-6) and not parts(torch.float32, 1e-6)
    assert parts(torch.float32, 1e-2) and not parts(torch.bfloat16, 1e-2)
    assert not parts(torch.float32, 1e-2, tolerance=0.1)


def test_inserted_and_removed_calls_do_not_hide_the_one_that_differs():
    def unrolled(is_changed):
        w, h = torch.randn(4, 4), torch.ones(1, 4)
        for step in range(3000):
            if step % 100 == 50:
                (h * 3).sum() if is_changed else h.tanh().abs()
            h = torch.tanh(h @ w) * (0.9 if is_changed and step == 2500 else 1.0)

    a, b = traced(unrolled, False), traced(unrolled, True)
    difference = workbench.diff(a, b)
    assert difference.op.b.arguments[1].value == 0.9
    assert difference.op.distance == pytest.approx(0.1, rel=0.9)
    assert {op.name for op in difference.only_in_a} == {"tanh", "abs"}
    assert len(difference.only_in_b) == 60


def test_the_same_values_in_another_order_differ():
    a, b = (traced(lambda dims=dims: torch.arange(12.0).view(3, 4).flip(dims)) for dims in (0, 1))
    assert workbench.diff(a, b).op.what == "values"


def test_a_fused_layer_against_its_reference():
    class Fused(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, error):
            ctx.save_for_backward(x)
            ctx.error = error
            return x * x.sigmoid()

        @staticmethod
        def backward(ctx, grad):
            (x,) = ctx.saved_tensors
            return grad * x.sigmoid() * (1 + x * (1 - x.sigmoid()) + ctx.error), None

    layer = nn.Linear(5, 5)

    def run(activation):
        activation(copy.deepcopy(layer)(torch.randn(3, 5))).sum().backward()

    reference = traced(run, F.silu)
    assert not workbench.diff(reference, traced(run, lambda x: Fused.apply(x, 0)))
    wrong = workbench.diff(reference, traced(run, lambda x: Fused.apply(x, 0.01)))
    assert wrong.op is None and wrong.gradient.a.name == "AddmmBackward0"


def test_shapes_and_nans_and_what_was_not_recorded():
    def program(size, value):
        torch.full((2,), value).log()
        torch.ones(size)

    blind = workbench.diff(traced(program, 2, 1.0, summaries=False), traced(program, 3, -1.0))
    assert blind.op.what == "shape" and "Values were not compared" in repr(blind)
    a, b = (traced(lambda shift=shift: torch.zeros(2) / shift) for shift in (1, 0))
    assert "0 and 2 elements that are not finite" in workbench.diff(a, b).op.message


def test_summaries_change_nothing():
    def outcome(**options):
        torch.manual_seed(0)
        with workbench.trace(**options):
            x = torch.randn(50, requires_grad=True)
            F.dropout(x).exp().sum().backward()
        return x.grad.tolist(), x.grad._version, torch.get_rng_state().tolist()

    assert outcome() == outcome(summaries=True)


def test_bad_input():
    full = traced(training)
    with pytest.raises(ValueError, match="b is a light one"):
        workbench.diff(full, workbench.trace("light"))
    with pytest.raises(ValueError, match="tolerance"):
        workbench.diff(full, full, tolerance=float("nan"))
    with pytest.raises(TypeError, match="not int"):
        workbench.diff(full, 3)
    with pytest.raises(ValueError, match="full level"):
        workbench.trace("light", summaries=True)


def test_from_the_command_line(tmp_path):
    def cli(*words):
        command = [sys.executable, "-m", "workbench", *words]
        return subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)

    (tmp_path / "run.py").write_text("import sys, torch\ntorch.ones(3) * float(sys.argv[1])\n")
    for name, factor in (("a", "1"), ("b", "2")):
        assert cli("run", "--summaries", "--save", name, "run.py", factor).returncode == 0
    assert cli("diff", "a", "a").returncode == 0
    parted = cli("diff", "a", "b")
    assert parted.returncode == 1 and "[first values]: mul gives values" in parted.stdout
    refused = cli("diff", "a", "run.py")
    assert refused.returncode == 2 and "not a workbench trace" in refused.stderr
