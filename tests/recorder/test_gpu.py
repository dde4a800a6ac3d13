"""What only CUDA itself can show. test_on_a_device.py has what the stand-in can show too."""

import os
import subprocess
import sys

import pytest
import torch
from support import (
    assert_located,
    both_ways,
    finding_of,
    findings_of,
    in_backward,
    silent_finding_of,
    train,
)

import workbench

pytestmark = pytest.mark.gpu


def test_the_ledger_beside_cudas_own_figures():
    model = torch.nn.Sequential(torch.nn.Linear(1024, 4096), torch.nn.GELU()).cuda()
    with workbench.trace() as trace:
        model(torch.ones(2048, 1024, device="cuda")).sum().backward()
    ledger = trace.memory[f"cuda:{torch.cuda.current_device()}"]
    assert max(point.saved_activations for point in ledger.timeline) == 2048 * (1024 + 4096) * 4
    last = ledger.timeline[-1]
    assert last.total <= last.allocated <= last.reserved
    assert last.allocator_peak == torch.cuda.max_memory_allocated()


def test_a_leak_on_the_device_is_found_without_synchronising():
    def program():
        layer, history = torch.nn.Linear(256, 256, device="cuda"), []
        torch.cuda.set_sync_debug_mode("error")
        try:
            for _ in range(20):
                history.append(layer(torch.ones(256, 256, device="cuda")).sum())  # @cause
        finally:
            torch.cuda.set_sync_debug_mode("default")

    finding = silent_finding_of(program, "light")
    assert_located(finding, "memory-leak")
    assert finding.message.startswith("memory on cuda:")


@pytest.mark.parametrize("has_a_nan", [False, True])
def test_our_waits_are_not_taken_for_the_programs(has_a_nan, level):
    layer, x = torch.nn.Linear(8, 8, device="cuda"), torch.ones(4, 8, device="cuda")
    torch.cuda.set_sync_debug_mode("error")
    try:
        findings = findings_of(
            lambda: train(lambda: in_backward(layer(x), has_a_nan).sum(), layer.parameters()), level
        )
        assert torch.cuda.get_sync_debug_mode() == 2
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert [each.kind for each in findings] == ["nonfinite"] * has_a_nan


def test_cuda_out_of_memory_is_explained_without_allocating(level):
    hoard = torch.ones(2**24, device="cuda")
    with pytest.raises(torch.OutOfMemoryError), workbench.trace(level) as trace:
        before = torch.cuda.memory_stats()["allocation.all.allocated"]
        torch.empty(2**40, device=hoard.device)  # @cause
    assert torch.cuda.memory_stats()["allocation.all.allocated"] == before
    assert_located(trace.findings[0], "out-of-memory")
    assert "4.4 TB" in trace.findings[0].message
    assert "hoard" in [row[2] for row in trace.findings[0].table.rows]


@pytest.mark.parametrize("clears", [False, True])
def test_a_cuda_graph_with_an_eager_step(level, clears):
    def program():
        layer, x = torch.nn.Linear(8, 1, device="cuda"), torch.randn(4, 8, device="cuda")
        optimizer = torch.optim.SGD(layer.parameters(), lr=0.01)
        side = torch.cuda.Stream()
        side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side):
            for _ in range(3):
                layer(x).square().mean().backward()
                optimizer.step()
                optimizer.zero_grad()
        torch.cuda.current_stream().wait_stream(side)
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            layer(x).square().mean().backward()
        for _ in range(20):
            graph.replay()
            optimizer.step()
            if clears:
                optimizer.zero_grad(set_to_none=False)
        return layer.weight.tolist()

    untraced, traced = both_ways(program, level, is_healthy=True)
    assert untraced == traced


def test_cudnn_refuses_a_hidden_state(level):
    def program():
        gru = torch.nn.GRU(4, 6, num_layers=2, batch_first=True).cuda()
        x = torch.ones(3, 4, 5, device="cuda").transpose(1, 2)
        hidden = torch.zeros(3, 2, 6, device="cuda").transpose(0, 1)  # @cause
        gru(x, hidden)

    assert_located(finding_of(program, level), "noncontiguous-view")


@pytest.mark.parametrize("advice", [None, "train", "flags"])
def test_cudnn_has_no_backward_for_an_rnn_in_eval_mode(advice, level):
    def program():
        lstm = torch.nn.LSTM(4, 4).cuda().train(advice == "train")
        with torch.backends.cudnn.flags(enabled=advice != "flags"):
            output, _ = lstm(torch.ones(2, 1, 4, device="cuda"))  # @cause
        output.sum().backward()

    if advice:
        assert findings_of(program, level) == []
    else:
        assert_located(finding := finding_of(program, level), "op-error")
        assert "`.train()`" in finding.fix.message and "enabled=False" in finding.fix.message


@pytest.mark.parametrize("scales", [True, False])
def test_a_scaler_refuses_bfloat16_weights(scales):
    def program():
        layer = torch.nn.Linear(4, 1).to("cuda", torch.bfloat16)  # @cause
        scaler = torch.GradScaler(enabled=scales)
        scaler.scale(layer(layer.weight.detach()).sum()).backward()
        scaler.step(torch.optim.SGD(layer.parameters()))

    if scales:
        assert_located(finding := finding_of(program, "light"), "op-error")
        assert "do without the scaler" in finding.fix.message
    else:
        assert findings_of(program, "light") == []


def test_labels_in_int32(level):
    scores, labels = torch.ones(2, 3, device="cuda"), torch.ones(2, device="cuda").int()
    finding = finding_of(lambda: torch.nn.functional.cross_entropy(scores, labels), level)
    assert "`.long()`" in finding.fix.message


def test_a_capture_goes_through_with_cudas_own_allocator():
    test = f"{__file__}::test_a_cuda_graph_with_an_eager_step"
    environment = os.environ | {"PYTORCH_ALLOC_CONF": "backend:cudaMallocAsync"}
    command = [sys.executable, "-m", "pytest", "-m", "gpu", test]
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert "4 passed" in done.stdout, done.stdout + done.stderr


def test_asking_about_cudas_driver_does_not_start_it():
    program = (
        "from workbench.torchapi.devices import _has_cudas_driver_started as started; "
        "import torch; print(started(), started(), torch.cuda.is_available(), started())"
    )
    environment = {**os.environ, "PYTORCH_NVML_BASED_CUDA_CHECK": "0"}
    printed = subprocess.check_output([sys.executable, "-c", program], env=environment, text=True)
    assert printed.split() == ["False", "False", "True", "True"]
