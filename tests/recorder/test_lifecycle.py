"""Starting, stopping, nesting, faults and the bound on memory."""

import contextlib
import gc
import sys
import threading
import tracemalloc
import warnings

import pytest
import torch
from support import assert_located, finding_of
from torch import nn
from torch.autograd.function import BackwardCFunction
from torch.overrides import TorchFunctionMode
from torch.utils.data import DataLoader

import workbench
from workbench.common import faults
from workbench.recorder import backward, calls, node_hooks, nodes, values
from workbench.torchapi import graph


def stale_exp():
    y = torch.ones(2, requires_grad=True).exp()
    y += 1  # @cause
    y.sum().backward()


def test_off_leaves_torch_as_it_was(level):
    classes = [torch.Tensor, torch.autograd.Function, BackwardCFunction, nn.Module]
    classes += [nn.MultiheadAttention, nn.TransformerEncoder, nn.TransformerEncoderLayer]
    owners = [torch, torch.autograd, torch.autograd.graph, torch.overrides, warnings, *classes]

    def state():
        return [{k: id(v) for k, v in vars(owner).items() if callable(v)} for owner in owners]

    finding_of(stale_exp, level)  # Lazy imports add names of their own.
    before = state()
    with workbench.trace(level):
        assert state() != before
    finding_of(stale_exp, level)
    assert state() == before
    assert not torch.overrides.has_torch_function((torch.ones(1),))


def test_a_wrapper_that_someone_else_wrapped_is_taken_out_too(monkeypatch):
    original = nn.Module.__init__
    monkeypatch.setattr(nn.Module, "__init__", original)
    with workbench.trace():
        inner = nn.Module.__init__
        nn.Module.__init__ = theirs = lambda self: inner(self)
    assert nn.Module.__init__ is theirs
    assert inner is original


def test_no_hook_outlives_its_backward_pass():
    with workbench.trace():
        loss = torch.ones(2, requires_grad=True).exp().sum()
        loss.backward(retain_graph=True)
    handle = loss.grad_fn.register_prehook(print)
    assert list(handle.hooks_dict_ref().values()) == [print]


def test_the_programs_hooks_get_the_ids_that_they_would_untraced(level):
    weight, called = nn.Parameter(torch.ones(2)), []
    optimizer = torch.optim.SGD([weight], lr=0.01)
    handles = [weight.register_hook(lambda _: None)]
    handles[0].remove()
    with workbench.trace(level) as trace:
        for step in range(24):
            loss = (weight * (step != 22)).sqrt().sum()  # At the light level, that is replayed.
            handles.append(loss.grad_fn.register_hook(lambda *_: called.append("after")))
            handles.append(loss.grad_fn.register_prehook(lambda _: called.append("before")))
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
    assert [handle.id - handles[0].id for handle in handles] == list(range(49))
    assert called == ["before", "after"] * 24
    assert trace.findings[0].kind == "nonfinite"


def test_nested_traces_share_evidence_but_list_their_own_nodes():
    with workbench.trace("light") as outer:
        y = torch.ones(2, requires_grad=True).exp()
        y += 1  # @cause
        with workbench.expect("inplace-mutation") as inner:
            y.sum().backward()
        y.neg()
    assert_located(inner.findings[0], "inplace-mutation")
    assert [node.name for node in inner.nodes] == ["SumBackward0"]
    assert outer.nodes[-1].name == "NegBackward0"
    assert outer.findings == []


def test_stopping_under_a_users_mode_leaves_that_mode_on():
    trace, mode = workbench.trace(), TorchFunctionMode()
    trace.__enter__()
    with mode:
        trace.__exit__(None, None, None)
        assert torch.overrides._get_current_function_mode_stack() == [mode]


def test_threads_trace_apart(level):
    barrier, ops = threading.Barrier(2), {}

    def work(name):
        with workbench.trace(level) as trace:
            barrier.wait(10)
            getattr(torch, name)(2, requires_grad=True).sum().backward()
            barrier.wait(10)
        ops[name] = [op.name for op in trace.ops]

    threads = [threading.Thread(target=work, args=(name,)) for name in ("ones", "zeros")]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert ops == {"ones": ["ones", "sum", "backward"], "zeros": ["zeros", "sum", "backward"]}


class ModeCount(torch.utils.data.Dataset):
    def __len__(self):
        return 1

    def __getitem__(self, index):
        return torch._C._len_torch_function_stack()


@pytest.mark.filterwarnings("ignore")
def test_a_forked_worker_does_not_record(level):
    with workbench.trace(level):
        assert list(DataLoader(ModeCount())) == [1]
        assert list(DataLoader(ModeCount(), num_workers=1, multiprocessing_context="fork")) == [0]


def test_an_interrupt_in_backward_is_no_finding_and_tracing_goes_on(level):
    def interrupt(_):
        raise KeyboardInterrupt

    with workbench.trace(level) as trace:
        x = torch.ones(2, requires_grad=True) * 1
        x.register_hook(interrupt)
        with pytest.raises(KeyboardInterrupt):
            x.sum().backward()
        assert torch._C._len_torch_function_stack() == 1
        assert_located(finding_of(stale_exp, level), "inplace-mutation")
    assert trace.findings == []


def broken(*args, **kwargs):
    raise ZeroDivisionError("planted")


@pytest.mark.parametrize(
    ("owner", "name"),
    [
        (calls, "is_any_autocast_enabled"),
        (calls, "force_setattr"),
        (calls, "is_jit_tracing"),
        (nodes, "sequence_nr"),
        (node_hooks, "read_gradients"),
        (graph, "HookHandle"),
        (values.ValueReader, "extremes"),
        (values.ValueReader, "digest"),
        (backward.BackwardPasses, "succeed"),
    ],
)
def test_a_fault_of_ours_is_reported_once_and_harms_nothing(owner, name, monkeypatch, capsys):
    monkeypatch.setattr(owner, name, broken)
    with workbench.trace():
        x = torch.ones(2, requires_grad=True)
        nn.Identity()(x * 1.5 * x).sum().backward()
        with pytest.raises(RuntimeError, match="invalid for input"):
            x.view(3)
    assert x.grad.tolist() == [3, 3]
    report = capsys.readouterr().err
    assert report.count("workbench: internal error") == 1
    assert "planted" in report
    faults.first_fault = None


def test_a_fault_in_a_check_leaves_the_error_to_a_wider_one(monkeypatch, capsys):
    monkeypatch.setattr("workbench.checks.stale_saved_tensor._first_write", broken)
    with pytest.raises(RuntimeError, match="inplace operation"), workbench.trace() as trace:
        stale_exp()
    assert "planted" in capsys.readouterr().err
    assert [finding.kind for finding in trace.findings] == ["op-error"]
    faults.first_fault = None


def tiny_ops(x):
    (x @ x * 0.1 + x).tanh().sum().backward()


def wide_ops(x):
    torch.stack(x.repeat(50, 1).unbind()).sum().backward()


LAYERS = nn.Sequential(nn.Sequential(nn.Linear(4, 4), nn.LayerNorm(4)), nn.GELU())


def module_ops(x):
    LAYERS(x).sum().backward()


def test_tensors_that_the_program_keeps_do_not_keep_their_calls(level):
    def bytes_used(steps, tracing):
        losses = []
        tracemalloc.start()
        try:
            with tracing:
                for _ in range(steps):
                    losses.append(torch.ones(1, requires_grad=True).sum())
                    losses[-1].backward()
                    losses[-1] = losses[-1].detach()
                gc.collect()
                return tracemalloc.get_traced_memory()[0]
        finally:
            tracemalloc.stop()

    workbench.configure(buffer_mb=1)
    added = bytes_used(4000, workbench.trace(level)) - bytes_used(4000, contextlib.nullcontext())
    assert added < 2e6  # Torch keeps the Python object of each storage that we have looked at.


@pytest.mark.parametrize(("step", "steps"), [(tiny_ops, 600), (wide_ops, 60), (module_ops, 600)])
def test_memory_stays_under_the_bound(step, steps, level):
    workbench.configure(buffer_mb=2)
    x = torch.ones(4, 4, requires_grad=True)
    with workbench.trace(level):
        step(x)
    tracemalloc.start()
    try:
        with workbench.trace(level):
            for _ in range(steps):
                step(x)
            gc.collect()
            used, _ = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert 0.4e6 < used < 2e6


def test_a_full_buffer_leaves_the_collector_little_to_scan(level):
    def scanned():
        for _ in range(4):  # Each collection drops one more level of nested tuples.
            gc.collect()
        return len(gc.get_objects())

    w, steps = torch.ones(4, 4, requires_grad=True), 1000
    with workbench.trace(level):
        w.tanh().sum().backward()
        before, h = scanned(), w
        for _ in range(steps):
            h = (h @ w).tanh()
        h.sum().backward()
        del h
        added = scanned() - before
    assert added < 2 * steps * 1.1  # The weak reference to each result's storage.


def test_records_are_freed_with_their_trace(level):
    """The collector cannot see them, so a cycle among them would stay for good."""

    def left_behind(steps):
        gc.collect()
        before = sys.getallocatedblocks()
        with workbench.trace(level):
            x = torch.ones(4, 4, requires_grad=True)
            for _ in range(steps):
                module_ops(x)
                (slope,) = torch.autograd.grad((x * 2).exp_().sum(), x, create_graph=True)
                slope.sum().backward()
        with workbench.trace(level):
            pass
        gc.collect()
        return sys.getallocatedblocks() - before

    left_behind(100)
    assert left_behind(1000) < 1000  # Python's and torch's caches take a few hundred.
