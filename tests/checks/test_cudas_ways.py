"""CUDA's messages and graphs, acted out on the CPU. test_gpu.py has the real ones."""

import ast
import inspect

import pytest
import torch
from msgspec.structs import replace
from support import Loop, assert_located, finding_of, findings_of, train
from torch.distributed.fsdp.sharded_grad_scaler import ShardedGradScaler
from torch.utils._python_dispatch import TorchDispatchMode

import workbench
from workbench.analysis import op_facts
from workbench.engine import Engine
from workbench.record.failures import Failure
from workbench.record.recording import Recording
from workbench.torchapi.functions import is_repeatable


def diagnosis_of(message, **facts):
    return Engine().diagnose(Recording(failure=Failure(1, "RuntimeError", message, **facts)))


@pytest.mark.parametrize(
    "message",
    [
        "CUDA error: an illegal instruction was encountered",
        "CUDA error: CUBLAS_STATUS_INTERNAL_ERROR when calling `cublasSgemm( handle, opa, opb)`",
        "cuDNN error: CUDNN_STATUS_MAPPING_ERROR",
        "cuDNN error: CUDNN_STATUS_INTERNAL_ERROR",
        "cusolver error: CUSOLVER_STATUS_EXECUTION_FAILED, when calling `cusolverDnCreate(handle)`",
        "cuFFT error: CUFFT_EXEC_FAILED",
    ],
)
def test_the_call_where_a_kernels_error_surfaces_is_not_blamed(message):
    finding = diagnosis_of(message)
    assert (finding.kind, finding.cause, finding.certain) == ("op-error", None, False)
    assert finding.message.startswith("a device kernel failed")


@pytest.mark.parametrize(
    "status", ["CUBLAS_STATUS_ALLOC_FAILED", "CUDNN_STATUS_INTERNAL_ERROR_DEVICE_ALLOCATION_FAILED"]
)
def test_a_library_that_cannot_allocate_may_have_met_a_failed_device(status):
    unsure = diagnosis_of(status)
    assert (unsure.kind, unsure.certain) == ("out-of-memory", False)
    assert "bad index" in unsure.notes[-1]
    asked = diagnosis_of(status, device_error="CUDA error: device-side assert triggered")
    assert (asked.kind, asked.cause) == ("op-error", None)
    assert asked.message.endswith("device-side assert triggered")


def test_the_advice_at_the_end_of_every_cuda_error_is_no_assertion():
    finding = diagnosis_of(
        "CUDA error: out of memory\nFor debugging consider passing CUDA_LAUNCH_BLOCKING=1\n"
        "Compile with `TORCH_USE_CUDA_DSA` to enable device-side assertions."
    )
    assert finding.kind == "out-of-memory"


class Refusing(TorchDispatchMode):
    def __init__(self, message):
        super().__init__()
        self.message = message

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        raise RuntimeError(self.message)


@pytest.mark.parametrize("name", ["hx", "cx"])
def test_cudnn_names_the_state_that_it_refuses(name, level):
    def program():
        lstm = torch.nn.LSTM(4, 6, num_layers=2)
        x = torch.ones(3, 5, 4).transpose(0, 1)
        hx = torch.zeros(3, 2, 6).transpose(0, 1)  # @cause hx
        cx = torch.zeros(3, 2, 6).transpose(0, 1)  # @cause cx
        with Refusing(f"rnn: {name} is not contiguous"):
            lstm(x, (hx, cx))

    finding = finding_of(program, level)
    assert_located(finding, "noncontiguous-view")
    assert finding.cause.source.endswith(name)


def test_a_convolution_names_only_the_types(level):
    def program():
        layer = torch.nn.Conv2d(1, 1, 1, device="meta")
        images = torch.ones(1, 1, 2, 2)  # @made
        with Refusing(
            "Input type (torch.FloatTensor) and weight type (torch.cuda.FloatTensor) should be the "
            "same or input should be a MKLDNN tensor and weight is a dense tensor"
        ):
            layer(images)

    fix = finding_of(program, level).fix
    assert "`images` was left on the CPU" in fix.message and "@made" in fix.place.source


@pytest.mark.parametrize(
    ("is_captured", "clears", "kinds"),
    [(True, False, []), (True, True, []), (False, False, ["stale-gradient"])],
)
def test_only_a_captured_gradient_is_written_by_a_replay(
    is_captured, clears, kinds, level, monkeypatch
):
    loop = Loop()

    def replay(_graph):
        with torch._C.DisableTorchFunction():
            for parameter in loop.model.parameters():
                parameter.grad.data.normal_()

    def program():
        loop.run(3).model.zero_grad()
        with monkeypatch.context() as patch:
            patch.setattr(torch.cuda, "_initialized", is_captured)
            patch.setattr(torch.cuda, "is_current_stream_capturing", lambda: True)
            loop.loss().backward()
        for _ in range(20):
            torch.cuda.CUDAGraph.replay(None)
            loop.optimizer.step()
            if clears:
                loop.optimizer.zero_grad(set_to_none=False)

    monkeypatch.setattr(torch.cuda.CUDAGraph, "replay", replay)
    assert [finding.kind for finding in findings_of(program, level)] == kinds


def test_a_warm_up_hides_no_cut(level, monkeypatch):
    class Graphed(torch.autograd.Function):
        @staticmethod
        def forward(ctx, weight):
            torch.cuda.CUDAGraph.replay(None)
            return weight * 2

    def program():
        layer, other = torch.nn.Linear(2, 2), torch.ones(2, requires_grad=True)
        torch.autograd.grad(layer(torch.ones(2)).sum(), layer.weight)  # As its warm-up does.
        layer.forward = lambda: Graphed.apply(layer.weight)
        train(lambda: (layer().detach() + other).sum(), layer.parameters(), steps=8)  # @cause

    monkeypatch.setattr(torch.cuda.CUDAGraph, "replay", lambda _graph: None)
    assert_located(findings_of(program, level)[0], "detached-graph")


def test_the_sharded_scaler_casts_its_product(level):
    weight = torch.ones(4, dtype=torch.bfloat16, requires_grad=True)
    scaler = ShardedGradScaler("cpu", init_scale=1024.0)
    with workbench.trace(level) as trace:
        scaler.scale((weight * 3).sum().reshape(1)).backward()
    (row,) = trace._tracing.subject()[1].norm_rows
    assert row.gradients[0].norm == 6


@pytest.mark.parametrize("kind", [torch.nn.LSTM, torch.nn.GRU, torch.nn.RNN])
@pytest.mark.parametrize("is_packed", [False, True])
@pytest.mark.parametrize(("dropout", "is_training"), [(0.3, True), (0.3, False), (0, True)])
def test_only_an_rnn_that_drops_out_on_cuda_draws_in_cudnn(dropout, is_training, is_packed, kind):
    rnn, x = kind(4, 4, num_layers=2, dropout=dropout).train(is_training), torch.ones(3, 2, 4)
    with workbench.trace() as trace:
        rnn(torch.nn.utils.rnn.pack_padded_sequence(x, [3, 2]) if is_packed else x)
    (op,) = [each for each in trace.ops if each.name in ("lstm", "gru", "rnn_tanh")]
    on_cuda = replace(op, args=(replace(op.args[0], device="cuda:0"), *op.args[1:]))
    assert is_repeatable(op)
    assert is_repeatable(on_cuda) != (dropout > 0 and is_training)


@pytest.mark.parametrize("kind", [torch.nn.LSTMCell, torch.nn.GRUCell, torch.nn.RNNCell])
def test_a_cell_draws_nothing_on_cuda(kind):
    with workbench.trace() as trace:
        kind(4, 4)(torch.ones(2, 4))
    (op,) = [each for each in trace.ops if each.name.endswith("_cell")]
    assert is_repeatable(replace(op, args=(replace(op.args[0], device="cuda:0"), *op.args[1:])))


def test_no_fact_about_ops_hides_another_of_the_same_name():
    statements = ast.parse(inspect.getsource(op_facts)).body
    names = [each.targets[0].id for each in statements if isinstance(each, ast.Assign)]
    assert len(names) == len(set(names)) > 50


WARM_UP = """
def warm_up(layer, x):
    for _ in range(3):
        y = layer(x)
        torch.autograd.grad((y,), tuple(layer.parameters()), (torch.empty_like(y),))
"""


@pytest.mark.parametrize(
    ("file", "kinds"), [(torch.cuda.graphs.__file__, []), (__file__, ["nonfinite"])]
)
def test_a_librarys_warm_up_starts_from_whatever_was_in_the_memory(file, kinds, level, readings):
    namespace = {"torch": torch}
    exec(compile(WARM_UP, file, "exec"), namespace)
    layer = torch.nn.Linear(4, 4)
    torch.use_deterministic_algorithms(True)  # `empty` then gives NaN.
    try:
        findings = findings_of(lambda: namespace["warm_up"](layer, torch.ones(2, 4)), level)
    finally:
        torch.use_deterministic_algorithms(False)
    assert [each.kind for each in findings] == kinds
