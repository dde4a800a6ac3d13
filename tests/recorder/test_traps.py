"""Ways in which a tracer is known to change a program, or to make it wait."""

import contextlib
import os
import signal
import subprocess
import sys
import threading
from collections import Counter

import pytest
import torch
from support import assert_located, both_ways, finding_of, fingerprint, leaf, train
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import workbench
from workbench import compiled
from workbench.recorder.values import ValueReader


def formulas_that_a_dispatch_mode_changes():
    x, square, factors, scales = leaf(7), leaf(4, 4), leaf(4, 4), leaf(4)
    total = x.prod() + torch.linalg.eig(square)[0].abs().sum()
    (total + torch.ormqr(factors, scales, square).sum()).backward()
    return [total, x.grad, square.grad, factors.grad, scales.grad]


def storages_stay_resizable():
    x = leaf()
    y = x.exp()
    y.sum().backward()
    return [each.untyped_storage().resizable() for each in (x, y, x.grad)]


def gradients_are_taken_without_a_copy():
    x, addresses = leaf(), []
    y = x * 2
    y.grad_fn.register_hook(lambda sent, _: addresses.append(sent[0].data_ptr()))
    y.sum().backward()
    return addresses == [x.grad.data_ptr()]


def the_users_hooks():
    order, model, x = [], nn.Sequential(nn.Linear(4, 4), nn.Tanh()), leaf()
    model[0].register_forward_hook(lambda module, args, out: order.append("forward") or out * 2)
    model[0].register_full_backward_hook(lambda *_: order.append("module"))
    model[0].weight.register_post_accumulate_grad_hook(lambda p: order.append(p.grad.clone()))
    y = model(x)
    y.retain_grad()
    y.register_hook(lambda gradient: order.append("tensor") or gradient * 3)
    y.grad_fn.register_prehook(lambda got: order.append("before") or (got[0] + 1,))
    y.grad_fn.register_hook(lambda sent, _: order.append("after") or (sent[0] / 2,))
    torch.autograd.graph.register_multi_grad_hook([x, y], lambda _: order.append("both"))
    y.sum().backward()
    return [order, x.grad, y.grad]


def a_default_device_that_is_set_and_unset():
    torch.set_default_device("meta")
    try:
        inside = [nn.Linear(2, 2).weight * 2, torch.get_default_device()]
    finally:
        torch.set_default_device(None)
    return [inside, torch.ones(1)]


def loader_workers():
    data, model = TensorDataset(torch.randn(8, 4)), nn.Linear(4, 1)
    batches = iter(DataLoader(data, 2, shuffle=True, num_workers=2))
    train(lambda: model(*next(batches)).sum(), model.parameters(), steps=4)
    return [*model.parameters(), torch.rand(1)]


def graphs_that_cross_threads():
    x, made = leaf(), []

    def elsewhere(work):
        thread = threading.Thread(target=work)
        thread.start()
        thread.join()

    here = x.exp()
    elsewhere(lambda: made.append(here.sin() * x))
    loss = (made[0] * here).sum()
    loss.backward(retain_graph=True)
    elsewhere(loss.backward)
    return x.grad


def long_runs_of_each_optimizer():
    results = []
    for name, kind in vars(torch.optim).items():
        is_special = name in ("Optimizer", "LBFGS", "SparseAdam")
        if isinstance(kind, type) and not is_special:
            weight = leaf(3, 3)
            optimizer = kind([weight], lr=0.01)
            schedule = torch.optim.lr_scheduler.StepLR(optimizer, 2)
            for _ in range(6):
                optimizer.zero_grad()
                weight.square().sum().backward()
                optimizer.step()
                schedule.step()
            results += [weight, *optimizer.state[weight].values()]
    return results


def a_compiled_optimizer():
    torch._dynamo.reset()
    weight, graphs = leaf(), []
    optimizer = torch.optim.Adam([weight])
    step = torch.compile(optimizer.step, backend=lambda graph, _: graphs.append(0) or graph)
    for _ in range(6):
        optimizer.zero_grad()
        weight.square().sum().backward()
        step()
    return [weight, len(graphs)]


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    "program",
    [
        formulas_that_a_dispatch_mode_changes,
        storages_stay_resizable,
        gradients_are_taken_without_a_copy,
        the_users_hooks,
        a_default_device_that_is_set_and_unset,
        loader_workers,
        graphs_that_cross_threads,
        long_runs_of_each_optimizer,
        a_compiled_optimizer,
    ],
)
def test_results_are_identical(program, level):
    plain, traced = both_ways(program, level)
    assert fingerprint(traced) == fingerprint(plain)


@pytest.mark.parametrize("is_set_first", [True, False])
def test_a_default_device_may_outlast_a_trace_or_end_within_it(is_set_first, level):
    try:
        torch.set_default_device("meta" if is_set_first else None)
        with workbench.trace(level) as trace:
            before = torch.ones(1)
            torch.set_default_device(None if is_set_first else "meta")
            after = torch.ones(1)
        later = torch.ones(1)
    finally:
        torch.set_default_device(None)
    assert [t.is_meta for t in (before, after, later)] == [is_set_first, *[not is_set_first] * 2]
    assert [op.name for op in trace.ops if op.outputs] == ["ones", "ones"]


def test_a_foreach_write_still_trips_the_version_check(level):
    def program():
        y = leaf().exp()
        with torch.no_grad():
            torch._foreach_add_([y], 1)  # @cause
        y.sum().backward()

    assert_located(finding_of(program, level), "inplace-mutation")


@pytest.mark.parametrize("steps_before", [0, 10])
def test_a_step_is_named_as_the_writer_however_late(steps_before, level):
    def program():
        model = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 1))
        optimizer = torch.optim.Adam(model.parameters())
        for step in range(steps_before + 1):
            optimizer.zero_grad()
            loss = model(leaf()).sum()
            loss.backward(retain_graph=step == steps_before)
            optimizer.step()  # @cause
        loss.backward()

    finding = finding_of(program, level)
    assert_located(finding, "inplace-mutation")
    assert ("Adam.step, update" in repr(finding)) == bool(steps_before)


def test_a_step_that_fails_after_a_state_was_loaded_has_its_operands(level):
    def program():
        weight = leaf()
        optimizer = torch.optim.Adam([weight])
        for step in range(10):
            optimizer.zero_grad()
            weight.sum().backward()
            if step == 8:
                optimizer.state[weight]["exp_avg"] = torch.zeros(7)
            optimizer.step()  # @cause

    finding = finding_of(program, level)
    assert_located(finding, "op-error")
    assert "lerp_" in repr(finding)


def test_ctrl_c_in_the_middle_of_backward(level, request):
    # A shell starts its background jobs with the signal ignored.
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, before))

    def program():
        early, late = leaf(), leaf()
        y = early.exp()
        y.register_hook(lambda _: os.kill(os.getpid(), signal.SIGINT) or sum(range(10**4)) * None)
        with pytest.raises(KeyboardInterrupt):
            (y * late).sum().backward()
        (early * 2).sum().backward()
        return [early.grad, late.grad]

    plain, traced = both_ways(program, level)
    assert fingerprint(traced) == fingerprint(plain)


def masked_training():
    layer = nn.TransformerEncoderLayer(8, 2, 16)
    mask = nn.Transformer.generate_square_subsequent_mask(5)

    def loss():
        x = layer(torch.randn(5, 2, 8), mask)[:, 0]
        return (x @ x.t() + mask).softmax(-1).square().sum()

    train(loss, layer.parameters(), steps=12)


def test_a_routine_step_reads_only_the_loss_and_the_gradients(routine):
    def program():
        with torch.profiler.profile() as profile:
            masked_training()
        return Counter(event.name for event in profile.events() if event.name.startswith("aten::"))

    plain, traced = both_ways(program, "light")
    # Uncompiled, torch takes the norms of the three weights that have over 64 elements.
    ours, by_torch = traced - plain, 0 if compiled.IS_IN_USE else 3
    assert (ours["aten::aminmax"], ours["aten::linalg_vector_norm"]) == (12, 12 * by_torch)
    assert not ours["aten::sum"]


def test_a_device_is_waited_for_once_per_backward_call(level, monkeypatch):
    copies, to_host = [], ValueReader._to_host
    monkeypatch.setattr("workbench.recorder.values.is_cpu", lambda _: False)
    monkeypatch.setattr(ValueReader, "_to_host", lambda *args: copies.append(0) or to_host(*args))
    counts = []
    for tracing in (contextlib.nullcontext(), workbench.trace(level)):
        with torch.profiler.profile() as profile, tracing:
            masked_training()
            waits = len(copies)
        counts.append(sum(event.name == "aten::item" for event in profile.events()))
    assert waits == 12
    assert counts[0] == counts[1]


def test_loading_the_extension_imports_no_plotting_library():
    program = """
import sys, torch
from IPython.core.interactiveshell import InteractiveShell
shell = InteractiveShell.instance()
shell.run_cell("%load_ext workbench")
shell.run_cell("import torch; torch.ones(1, requires_grad=True).exp().backward()").raise_error()
print(*sys.modules)"""
    imported = subprocess.check_output([sys.executable, "-c", program], text=True).split()
    assert "workbench.recorder.mode" in imported
    plotting = {"plotly", "graphviz", "pygraphviz", "anywidget", "ipywidgets", "matplotlib"}
    assert plotting.isdisjoint(imported)


@pytest.mark.parametrize("steps", [1, 300])
def test_a_long_run_is_diagnosed_like_a_short_one(steps, level):
    def program():
        model = nn.Sequential(nn.Linear(4, 4), nn.Sigmoid())
        train(lambda: model(leaf()).sum(), model.parameters(), steps)
        y = model(leaf())  # @node
        y *= 2  # @cause
        y.sum().backward()

    workbench.configure(buffer_mb=1)
    finding = finding_of(program, level)
    assert_located(finding, "inplace-mutation", node=True)
    assert finding.node.module.path == "1"
    assert "@node" in finding.fix.place.source


def test_a_write_that_is_part_of_the_graph_outlives_the_buffer(level):
    def program():
        y = leaf().tanh()  # @node
        y[0] = 0  # @cause
        for _ in range(1000):
            y = y + 1
        y.sum().backward()

    workbench.configure(buffer_mb=1)
    assert_located(finding_of(program, level), "inplace-mutation", node=True)
