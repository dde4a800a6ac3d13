"""Threads that start while recording are part of the trace."""

import concurrent.futures
import contextlib
import itertools
import queue
import sys
import threading
import time
import traceback
import weakref
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest
import torch
from support import (
    Loop,
    assert_located,
    both_ways,
    finding_of,
    findings_of,
    in_backward,
    in_forward,
    leaf,
    train,
)
from torch import nn
from torch.nn.parallel import comm

import workbench
from workbench.memory import snapshot
from workbench.recorder import names

mode_count = torch._C._len_torch_function_stack


def on_a_thread(work, *args):
    thread = threading.Thread(target=work, args=args)
    thread.start()
    thread.join()


def test_a_write_on_a_thread_is_the_cause(level):
    def scale(y):
        y *= 2  # @cause

    def program():
        y = leaf().exp()  # @node
        on_a_thread(on_a_thread, scale, y)
        y.sum().backward()

    assert_located(finding_of(program, level), "inplace-mutation", node=True)


def test_a_thread_that_runs_only_torch_has_the_line_that_started_it(level):
    def program():
        y = leaf().exp()
        worker = threading.Thread(target=y.zero_)
        worker.start()  # @cause
        worker.join()
        y.sum().backward()

    assert_located(finding_of(program, level), "inplace-mutation")


def a_bad_view():
    transposed = torch.ones(2, 3).t()  # @cause
    return transposed.view(6)


def test_an_error_that_a_pool_hands_back(level):
    def program():
        with ThreadPoolExecutor(1) as pool:
            pool.submit(a_bad_view).result()

    assert_located(finding_of(program, level), "noncontiguous-view")


def test_an_error_that_ends_a_thread(level, monkeypatch, tmp_path):
    def program():
        seen = []
        monkeypatch.setattr(threading, "excepthook", seen.append)
        on_a_thread(lambda: nn.functional.layer_norm(torch.ones(2), [3]))
        return [entry.name for entry in traceback.extract_tb(seen[0].exc_traceback)]

    untraced, traced = both_ways(program, level)
    assert traced == untraced
    with workbench.trace(level, save=tmp_path / "t.wbtrace") as trace:
        program()
    trace.to_html(tmp_path / "t.html")
    (finding,) = workbench.load(tmp_path / "t.wbtrace").findings
    assert finding.kind == "op-error" and "layer_norm" in finding.cause.source


def test_training_on_a_thread_is_checked(level):
    def never_cleared(loop):
        for _ in range(6):
            loop.loss().backward()
            loop.optimizer.step()

    assert findings_of(lambda: on_a_thread(Loop().run), level) == []
    (finding,) = findings_of(lambda: on_a_thread(never_cleared, Loop()), level)
    assert finding.kind == "stale-gradient"


def test_no_grad_is_each_threads_own(level):
    def evaluate():
        with torch.no_grad():
            torch.ones(1).neg()

    def program():
        weight = leaf()
        with torch.no_grad():  # @off
            on_a_thread(evaluate)
            loss = weight.sum()
        loss.backward()

    places = [item.place.source for item in finding_of(program, level).evidence if item.place]
    assert any("@off" in source for source in places)


@pytest.mark.parametrize("off", [torch.no_grad, torch.inference_mode])
def test_a_leak_under_another_threads_no_grad(level, off):
    class Stream(nn.Module):
        def __init__(self):
            super().__init__()
            self.cell, self.state = nn.RNNCell(2, 256), torch.zeros(64, 256)

        def advance(self, context):
            with context():
                for _ in range(6):
                    self.state = self.cell(torch.ones(64, 2), self.state)  # @cause

    def program(context):
        stream = kept[0] = Stream()
        with off():
            for _ in range(10):
                on_a_thread(stream.advance, context)

    kept = [None]
    with workbench.trace(level) as trace:
        program(contextlib.nullcontext)
        trace._tracing.look_for_leaks(None, is_final=True)
    (finding,) = trace.findings
    assert_located(finding, "memory-leak")
    assert "inside the function that this thread runs" in finding.fix.message
    assert findings_of(lambda: program(torch.no_grad), level) == []


def test_a_threads_own_trace_takes_it_over():
    def work():
        torch.ones(1)
        with workbench.trace() as own:
            torch.zeros(1)
        torch.eye(1)
        inner.append(own)

    inner = []
    with workbench.trace() as outer:
        on_a_thread(work)
    assert [op.name for op in outer.ops] == ["ones", "eye"]
    assert [op.name for op in inner[0].ops] == ["zeros"]


def test_a_thread_that_outlives_the_trace_is_let_go():
    attention, x = nn.MultiheadAttention(8, 2, batch_first=True).eval(), torch.randn(2, 5, 8)

    def attend():
        # Also untraced, a new thread's first kernel would use every core, and round otherwise.
        torch.set_num_threads(1)
        with torch.no_grad():
            return attention(x, x, x)[0].tolist(), mode_count(), sys.getprofile()

    with ThreadPoolExecutor(1) as pool:
        with workbench.trace() as trace:
            assert pool.submit(attend).result() == attend()
        count = len(trace.ops)
        assert pool.submit(attend).result() == attend()
        assert len(trace.ops) == count and mode_count() == 0


def test_a_data_loaders_threads_stay_untraced():
    counts = {}
    with (
        mock.patch("torch.accelerator.is_available", lambda: True),
        mock.patch("torch.accelerator.current_device_index", lambda: 0),
        mock.patch("torch.accelerator.current_accelerator", lambda: torch.device("cpu")),
        mock.patch(
            "torch.utils.data._utils.pin_memory._pin_memory_loop",
            lambda *_: counts.update(pinning=mode_count()),
        ),
        workbench.trace(),
    ):
        batches = iter(torch.utils.data.DataLoader(range(2), num_workers=1, pin_memory=True))
        batches._pin_memory_thread.join()
        del batches
    assert counts == {"pinning": 0}


@pytest.fixture
def eager_switching():
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    yield
    sys.setswitchinterval(interval)


@pytest.mark.parametrize("level", ["light", "full"])
def test_training_beside_threads_that_load_and_evaluate(level, eager_switching):
    def program():
        loop, batches, done = Loop(), queue.Queue(2), threading.Event()
        other = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.ReLU(inplace=True))

        def load():
            for step in range(40):
                batches.put(torch.full((8, 4), step / 40).sin_())

        def evaluate():
            while not done.is_set():
                other(torch.eye(4)).sum().item()
                with torch.no_grad():
                    loop.model(torch.eye(4))

        with ThreadPoolExecutor(3) as pool:
            tasks = [pool.submit(each) for each in (load, evaluate, evaluate)]
            try:
                for _ in range(40):
                    loop.x = batches.get()
                    loop.run(1)
            finally:
                done.set()
            assert [task.result() for task in tasks] == [None] * 3
        return [each.tolist() for each in loop.model.parameters()]

    untraced, traced = both_ways(program, level, is_healthy=True)
    assert traced == untraced


@pytest.mark.parametrize("level", ["light", "full"])
def test_threads_that_train_at_once_draw_no_alarm_and_still_get_errors(
    level, eager_switching, capsys
):
    def fit(loop):
        handle = loop.model[0].weight.register_hook(lambda _: (barrier.wait(20), None)[1])
        loop.run(1)
        handle.remove()
        loop.run(20)

    def program():
        with ThreadPoolExecutor(2) as pool:
            list(pool.map(fit, loops))
            pool.submit(a_bad_view).result()

    barrier, loops = threading.Barrier(2), [Loop(), Loop()]
    with pytest.raises(RuntimeError), workbench.trace(level) as trace:
        program()
    assert [finding.kind for finding in trace.findings] == ["noncontiguous-view"]
    assert capsys.readouterr().err.count("two threads ran backward at once") == 1
    answer = trace.why(loops[0].model)
    assert not answer.certain and "Two threads" in repr(answer)


@pytest.mark.parametrize("level", ["light", "full"])
def test_no_gradient_is_read_while_another_thread_runs_backward(level):
    def program(loop):
        loop.model[0].weight.register_hook(lambda _: (barrier.wait(20), barrier.wait(20), None)[2])
        worker = threading.Thread(target=loop.run, args=(1,))
        worker.start()
        barrier.wait(20)
        spy = property(lambda tensor: read.append(tensor.shape))
        try:
            with mock.patch.object(torch.Tensor, "grad", spy):
                with torch.no_grad():
                    loop.model(loop.x)
                with contextlib.suppress(RuntimeError), workbench.trace(level) as inner:
                    a_bad_view()
                assert inner.findings
                return trace._tracing.memory_snapshot()
        finally:
            barrier.wait(20)
            worker.join()

    barrier, read = threading.Barrier(2), []
    with workbench.trace(level) as trace:
        assert program(Loop()).is_partial
    assert read == []


def set_to_none(loop):
    loop.model[0].weight.grad = None


def delete(loop):
    del loop.model[0].weight.grad


CLEARS = {
    "module": lambda loop: loop.model.zero_grad(),
    "optimizer": lambda loop: loop.optimizer.zero_grad(),
    "None": set_to_none,
    "del": delete,
    "setattr": lambda loop: setattr(loop.model[0].weight, "grad", None),
}


@pytest.mark.parametrize("clear", CLEARS.values(), ids=CLEARS)
def test_a_recorded_thread_forgets_a_gradient_before_it_frees_it(level, clear):
    """Torch does it the other way round, so another thread could read freed memory."""
    loop, seen = Loop(), []
    weight = loop.model[0].weight

    def work():
        loop.loss().backward()
        _watch = weakref.ref(weight.grad, lambda _: seen.append(weight.grad))
        clear(loop)

    with workbench.trace(level):
        on_a_thread(work)
    assert seen == [None]


def call_it(loop, trace):
    with torch.no_grad():
        loop.model(loop.x)


def train_another_on_it(loop, trace):
    student = Loop()
    with torch.no_grad():
        student.y = loop.model(student.x)
    student.run(2)


def fail_beside_it(loop, trace):
    with contextlib.suppress(RuntimeError), workbench.trace():
        call_it(loop, trace)
        a_bad_view()


def search_the_heap(loop, trace):
    return trace._tracing.memory_snapshot()


@pytest.mark.parametrize("clear", CLEARS.values(), ids=CLEARS)
@pytest.mark.parametrize("beside", [call_it, train_another_on_it, fail_beside_it, search_the_heap])
def test_no_gradient_is_read_while_an_unrecorded_thread_frees_it(level, clear, beside):
    loop, may_clear, gate, read = Loop(), threading.Event(), queue.SimpleQueue(), []
    is_freed = threading.Event()
    weight = loop.model[0].weight
    loop.loss().backward()

    def spy(tensor):
        if tensor is weight and watch() is None and not is_freed.is_set():
            return read.append(traceback.format_stack())
        return real.__get__(tensor)

    # The worker stops in the middle of freeing it, and in C, as it does to wait for the GIL.
    real, watch = torch.Tensor.grad, weakref.ref(weight.grad, gate.get)
    worker = threading.Thread(target=lambda: may_clear.wait(20) and clear(loop))
    worker.start()
    with mock.patch.object(torch.Tensor, "grad", property(spy, real.__set__, real.__delete__)):
        with workbench.trace(level) as trace:
            may_clear.set()
            while watch() is not None:
                time.sleep(0.001)
            threading.Timer(0.15, lambda: (is_freed.set(), gate.put(None))).start()
            beside(loop, trace)
        worker.join()
    assert read == [] and weight.grad is None


def test_the_heap_search_leaves_the_graph_of_an_unrecorded_threads_pass_alone(level):
    loop, arrived, gate = Loop(), queue.SimpleQueue(), queue.SimpleQueue()
    # These hooks are written in C, so the worker's innermost frame is that of the engine's call.
    loss = loop.loss()
    loss.register_hook(arrived.put)
    loss.register_hook(gate.get)
    worker = threading.Thread(target=loss.backward)
    worker.start()
    arrived.get(timeout=20)
    with workbench.trace(level) as trace:
        during = search_the_heap(loop, trace)
        gate.put(None)
        worker.join()
        assert during.is_partial and not search_the_heap(loop, trace).is_partial


def test_no_gradient_is_named_once_a_pass_has_started_at_the_last_moment(monkeypatch):
    loop, arrived, gate = Loop(), queue.SimpleQueue(), queue.SimpleQueue()
    loop.loss().backward()
    loss = loop.loss()
    loss.register_hook(arrived.put)
    loss.register_hook(gate.get)
    worker = threading.Thread(target=loss.backward)

    def start_the_pass(_tensor):
        if worker.ident is None:
            worker.start()
            arrived.get(timeout=20)
        return True

    def named_grads():
        return [each for each in names.names_in([{"model": loop.model}]) if each.gradient_of]

    assert named_grads()
    monkeypatch.setattr(names, "is_plain_leaf", start_the_pass)
    during = named_grads()
    gate.put(None)
    worker.join()
    assert during == []


def test_a_thread_finishes_its_tuple_during_a_search_of_the_heap(monkeypatch):
    def items():
        yield []
        barrier.wait(20)
        barrier.wait(20)

    def finish_then_read(tensor):
        if not built.done():
            barrier.wait(20)
            concurrent.futures.wait([built])
        return read_state(tensor)

    barrier, read_state, _tensor = threading.Barrier(2), snapshot.read_state, torch.ones(1)
    monkeypatch.setattr(snapshot, "read_state", finish_then_read)
    with ThreadPoolExecutor(1) as pool:
        built = pool.submit(tuple, items())
        barrier.wait(20)
        snapshot.take_snapshot(None, None)
    assert built.result() == ([],)


@pytest.fixture
def two_devices(monkeypatch):
    """Torch's own DataParallel, whose copies between devices are made on the CPU."""

    def unseen(work):
        def run(*args, **_):
            with torch._C.DisableTorchFunction():
                return work(*args)

        return run

    copies = {
        "scatter": lambda tensor, *_: tuple(part.clone() for part in tensor.chunk(2)),
        "gather": lambda tensors, *_: torch.cat(tensors),
        "broadcast_coalesced": lambda tensors, _: [list(tensors), [t.clone() for t in tensors]],
        "reduce_add_coalesced": lambda lists, _: tuple(map(sum, zip(*lists, strict=True))),
    }
    for name, copy in copies.items():
        function = unseen(copy)
        function.__name__, function.__module__ = name, comm.__name__
        monkeypatch.setattr(comm, name, function)
    # These Functions refuse CPU tensors, with an `all` over their devices.
    functions = torch.nn.parallel._functions
    monkeypatch.setattr(functions, "all", lambda tests: "device" in tests.gi_code.co_names, False)
    scatter = staticmethod(lambda ctx, devices, sizes, dim, x: comm.scatter(x, devices))
    monkeypatch.setattr(functions.Scatter, "forward", scatter)
    kept = ("Tensor", "device", "Stream", "is_grad_enabled", "set_grad_enabled")
    stand_in = mock.MagicMock(**{name: getattr(torch, name) for name in kept})
    monkeypatch.setattr(sys.modules["torch.nn.parallel.parallel_apply"], "torch", stand_in)

    def wrap(model):
        wrapper = nn.DataParallel(model)
        wrapper.device_ids, wrapper.output_device = [0, 1], 0
        wrapper.dim, wrapper.src_device_obj = 0, torch.device("cpu")
        return wrapper

    return wrap


class Block(nn.Module):
    def __init__(self, last):
        super().__init__()
        self.mix, self.last = nn.Linear(4, 4), last

    def forward(self, x):
        return self.last(self.mix(x))


def step_of(model, steps=1):
    return lambda: train(lambda: model(torch.randn(6, 4)).mean(), model.parameters(), steps)


def test_data_parallel_trains_as_it_does_untraced(two_devices, level):
    def program():
        model = two_devices(Block(nn.Sequential(nn.BatchNorm1d(4), nn.Tanh())))
        step_of(model, 12)()
        return [each.tolist() for each in model.state_dict().values()]

    untraced, traced = both_ways(program, level, is_healthy=True)
    assert traced == untraced


def test_a_write_in_a_replica(two_devices, level):
    def last(y):
        y = y.exp()  # @node
        y += 1  # @cause
        return y

    finding = finding_of(step_of(two_devices(Block(last))), level)
    assert_located(finding, "inplace-mutation", node=True)
    assert "module (Block)" in str(finding)


@pytest.mark.parametrize("last", [lambda: nn.Linear(5, 1), lambda: nn.GRU(5, 1)])
def test_a_shape_error_in_a_replica(two_devices, level, last):
    def program():
        with pytest.raises(RuntimeError) as caught:
            step_of(two_devices(Block(last())))()
        return str(caught.value)

    untraced, traced = both_ways(program, level)
    assert traced == untraced
    finding = finding_of(step_of(two_devices(Block(last()))), level)
    assert finding.kind == "op-error" and "last" in str(finding)


def test_a_nan_in_a_replica(two_devices, level):
    def last(y):
        return (y - 99).log()  # @cause

    (finding,) = findings_of(step_of(two_devices(Block(last))), level)
    assert finding.kind == "nonfinite" and "@cause" in finding.cause.source, finding


@pytest.mark.parametrize("last_op", [in_forward, in_backward])
def test_a_late_nan_in_a_replica(two_devices, routine, last_op):
    calls = itertools.count()
    model = two_devices(Block(lambda y: last_op(y, next(calls) >= 6)))
    (finding,) = findings_of(step_of(model, 4), "light")
    assert_located(finding, "nonfinite")


@pytest.mark.parametrize(("factor", "rate", "words"), [(1e7, 0.01, "# @cause"), (1, 9, "step()")])
def test_a_late_spike_in_a_replica(two_devices, factor, rate, words):
    def last(y):
        return y * (factor if step == 20 else 1)  # @cause

    model = two_devices(Block(last))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    with workbench.trace("light") as trace:
        for step in range(24):
            optimizer.param_groups[0]["lr"] = rate if step > 18 else 0.01
            optimizer.zero_grad()
            model(torch.randn(6, 4)).square().mean().backward()
            optimizer.step()
    finding = trace.findings[0]
    assert (finding.kind, finding.certain) == ("exploding-gradient", True), finding
    assert words in finding.cause.source, finding


def test_a_leak_in_a_replica(two_devices, level):
    def last(y):
        kept.append(y.detach().repeat(1, 20_000))  # @cause
        return y

    kept = []
    (finding,) = findings_of(step_of(two_devices(Block(last)), 24), level)
    assert_located(finding, "memory-leak")
