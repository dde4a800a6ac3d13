import copy
import itertools
import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.profiler import ProfilerActivity, profile
from torch.utils.checkpoint import checkpoint

import workbench
from workbench.memory import allocator
from workbench.views.explore.memory_timeline import Timeline
from workbench.views.panels.explorer import Explorer

KB = 1000


def floats(kilobytes):
    return torch.ones(kilobytes * KB // 4)


def ledger_of(program):
    with workbench.trace() as trace:
        kept = program()  # noqa: F841
    return trace.memory["cpu"]


def test_a_storage_counts_once_however_it_is_shared():
    def program():
        x = floats(40)
        aliases = [x[5:], x.view(100, -1), x.detach(), torch.from_dlpack(x[9:])]
        aliases += [torch.from_numpy(x.numpy()), torch.from_dlpack(torch.utils.dlpack.to_dlpack(x))]
        return [alias.view(-1) for alias in aliases]

    assert ledger_of(program).peak.total == 40 * KB


def test_memory_is_free_only_when_its_last_owner_has_gone():
    def program():
        array = np.from_dlpack(floats(40))
        floats(1)
        del array
        floats(2)

    assert [point.total for point in ledger_of(program).timeline] == [
        0,
        40 * KB,
        41 * KB,
        2 * KB,
        0,
    ]


def test_a_resized_storage_is_followed():
    def program():
        x = torch.empty(0)
        torch.ones(1000, out=x)
        return x.resize_(3000)

    assert [point.total for point in ledger_of(program).timeline] == [0, 4000, 12000, 12000]


def test_meta_tensors_take_none():
    with workbench.trace() as trace:
        torch.ones(1000, device="meta", requires_grad=True).exp().sum().backward()
    assert list(trace.memory) == []


@settings(max_examples=40, derandomize=True, deadline=None)
@given(
    st.lists(st.tuples(st.sampled_from(["make", "view", "drop"]), st.integers(1, 50)), max_size=30)
)
def test_the_total_is_that_of_the_storages_in_reach(actions):
    tensors, expected = [], []
    with workbench.trace() as trace:
        for action, number in [("make", 1), *actions]:
            if action == "make":
                tensors.append(torch.ones(number))
                sizes = {t.untyped_storage()._cdata: t.untyped_storage().nbytes() for t in tensors}
                expected.append(sum(sizes.values()))
            elif tensors and action == "view":
                tensors.append(tensors[number % len(tensors)][:1])
            elif tensors:
                del tensors[number % len(tensors)]
    assert [point.total for point in trace.memory["cpu"].timeline[1:-1]] == expected


def test_each_role_and_phase():
    model, batch = nn.Linear(100, 50, bias=False), torch.ones(7, 100)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)

    def program():
        for _ in range(2):
            optimizer.zero_grad()
            model(batch).tanh().sum().backward()
            optimizer.step()

    program()  # What was there before the trace counts from its start.
    timeline = ledger_of(program).timeline
    assert (timeline[0].parameters, timeline[0].optimizer_state) == (20 * KB, 20 * KB)
    assert max(point.saved_activations for point in timeline) == batch.nbytes + 7 * 50 * 4
    assert timeline[-1].by_role == (20 * KB, 20 * KB, 20 * KB, 0, batch.nbytes)
    phases = [key for key, _ in itertools.groupby((p.step, p.phase) for p in timeline)]
    one_step = ["forward", "backward", "forward", "optimizer"]
    assert phases[:8] == [(step, phase) for step in (1, 2) for phase in one_step]


def test_what_a_node_allocated_and_saved_and_when_that_was_freed():
    w = floats(4).requires_grad_()

    def program():
        w.exp().sum().backward()
        w.sigmoid()
        w.neg()
        return w.tanh()

    ledger = ledger_of(program)
    shares = {share.node.name: share for share in ledger.by_node}
    exp = shares["ExpBackward0"]
    assert (exp.allocated, exp.saved, exp.gradients) == (4 * KB,) * 3
    assert exp.node.run.id < exp.freed < shares["SigmoidBackward0"].node.id
    assert shares["TanhBackward0"].freed is None and shares["NegBackward0"].saved == 0
    rows = {row.split()[0]: row for row in repr(ledger.by_node).splitlines()}
    assert "in backward at" in rows["ExpBackward0"] and "not yet" in rows["TanhBackward0"]
    assert f"before {shares['NegBackward0'].node.place}" in rows["SigmoidBackward0"]
    assert ledger.timeline[-1].saved_activations == 4 * KB


def test_a_custom_function_saves_too():
    class Masked(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.save_for_backward(x > 0)
            return x.clone()

        @staticmethod
        def backward(ctx, grad):
            return grad * ctx.saved_tensors[0]

    w = floats(4).requires_grad_()
    timeline = ledger_of(lambda: Masked.apply(w).sum().backward()).timeline
    assert max(point.saved_activations for point in timeline) == KB
    assert timeline[-1].by_role == (0, 4 * KB, 0, 0, 4 * KB)


class Stack(nn.Module):
    def __init__(self, checkpointed=None):
        super().__init__()
        self.checkpointed = checkpointed
        self.wide = nn.Sequential(nn.Linear(8, 400), nn.GELU(), nn.Linear(400, 8))
        self.narrow = nn.Sequential(nn.Tanh(), nn.Linear(8, 40), nn.GELU(), nn.Linear(40, 8))

    def forward(self, x):
        for name, block in self.named_children():
            x = checkpoint(block, x, use_reentrant=False) if name == self.checkpointed else block(x)
        return x.sum()  # @line


def test_a_checkpoint_frees_what_was_foretold():
    batch = torch.ones(32, 8)

    def alive_after_forward(checkpointed):
        model = Stack(checkpointed)
        ledger = ledger_of(lambda: model(batch))
        # Beside the random state that a checkpoint keeps.
        state = torch.get_rng_state().nbytes if checkpointed else 0
        alive = [a.nbytes for a in ledger.at_peak]
        return ledger, ledger.timeline[-1].total - state * (state in alive)

    plain, before = alive_after_forward(None)
    foretold = {each.module.path: each.saves for each in plain.checkpoints}
    assert list(foretold)[:2] == ["wide", "narrow"]
    assert foretold["wide"] == before - alive_after_forward("wide")[1]
    assert foretold["narrow"] == before - alive_after_forward("narrow")[1]


def test_roll_ups_and_the_peak():
    model, batch = Stack(), torch.ones(32, 8)
    with workbench.trace() as trace:
        loss = model(batch)
    ledger = trace.memory[torch.device("cpu")]
    modules = {share.of.path: share for share in ledger.by_module}
    assert modules["wide.0"].allocated == modules["wide.0"].saved == 32 * 400 * 4
    assert modules["wide"].allocated == sum(modules[f"wide.{i}"].allocated for i in range(3))
    assert [s.allocated for s in ledger.by_line if "@line" in s.of.source] == [loss.nbytes]
    sizes = [alive.nbytes for alive in ledger.at_peak]
    assert sum(sizes) == ledger.peak.total and sizes == sorted(sizes, reverse=True)
    assert (ledger.at_peak[0].role, ledger.at_peak[0].op.name) == ("saved activations", "linear")
    assert "cpu: a peak of" in repr(trace.memory) and "<table" in trace.memory._repr_html_()


def test_a_trace_is_fixed_when_it_ends_and_has_only_its_own_time():
    with workbench.trace():
        floats(90)
        with workbench.trace() as inner:
            kept = floats(4)
        del kept
        floats(80)
    assert inner.memory["cpu"].peak.total == inner.memory["cpu"].timeline[-1].total == 4 * KB


def test_a_full_buffer_drops_the_oldest_and_says_so():
    workbench.configure(buffer_mb=1)

    def program():
        kept = floats(8)
        floats(500)
        for _ in range(1000):
            floats(1)
        return kept

    ledger = ledger_of(program)
    assert ledger.peak.total == 9 * KB and "dropped the earlier" in repr(ledger)


def test_the_light_level_says_what_it_lacks(routine):
    with workbench.trace("light") as trace:
        floats(1)
    assert not trace.memory and "watched closely" in repr(trace.memory)
    with pytest.raises(KeyError, match=r"no memory was recorded on cpu.*watched closely"):
        trace.memory["cpu"]


def test_an_allocators_figures_and_what_is_not_attributed(monkeypatch):
    """With the shape of `torch.cuda.memory_stats_as_nested_dict`; test_gpu.py has the real one."""
    figures = {
        "allocated_bytes": {"all": {"current": 5000 * KB, "peak": 6000 * KB}},
        "reserved_bytes": {"all": {"current": 9000 * KB}},
    }
    monkeypatch.setitem(allocator.STATISTICS, "cpu", lambda _device: figures)
    ledger = ledger_of(lambda: floats(2000))
    peak = ledger.peak
    assert (peak.allocated, peak.reserved, peak.allocator_peak) == (5000 * KB, 9000 * KB, 6000 * KB)
    assert peak.unattributed == 3000 * KB and "not attributed" in repr(ledger)


ON_DEVICE = """
import json, sys, threading
sys.path.insert(0, sys.argv[1])
import torch, workbench
from python_device import ones

w, threads, kept = ones(25_000).requires_grad_(), set(), []
w.register_hook(lambda _: threads.add(threading.get_ident()))
with workbench.trace() as trace:
    w.exp().sum().backward()
ledger = trace.memory["python_device:0"]
with workbench.trace() as leaking:
    for _ in range(12):
        w.sum().backward()
        kept.append(w.exp().sum())
print(json.dumps([
    threading.get_ident() in threads,
    max(point.saved_activations for point in ledger.timeline),
    ledger.timeline[-1].by_role,
    [finding.message for finding in leaking.findings],
]), flush=True)
"""


def test_backward_on_a_devices_thread(tmp_path):
    (tmp_path / "on_device.py").write_text(ON_DEVICE)
    command = [sys.executable, tmp_path / "on_device.py", Path(__file__).parent.parent]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.stdout and "internal error" not in done.stderr, done.stderr
    assert json.loads(done.stdout) == [
        False,
        100 * KB,
        [0, 100 * KB, 0, 0, 100 * KB],
        ["memory on python_device:0 grows by 100.0 kB a step, held by graphs that are kept"],
    ]


def resnet18():
    import torchvision

    images, labels = torch.randn(8, 3, 128, 128), torch.randint(1000, (8,))
    return torchvision.models.resnet18(), lambda model: F.cross_entropy(model(images), labels)


def distilgpt2():
    from transformers import AutoModelForCausalLM

    tokens = torch.randint(2000, (2, 128))
    model = AutoModelForCausalLM.from_pretrained("distilgpt2").train()
    return model, lambda model: model(tokens, labels=tokens).loss


def saved_bytes(model, loss_of):
    own = {t.untyped_storage()._cdata for t in (*model.parameters(), *model.buffers())}
    sizes = {}

    def pack(tensor):
        sizes[tensor.untyped_storage()._cdata] = tensor.untyped_storage().nbytes()
        return tensor.detach()

    with torch.autograd.graph.saved_tensors_hooks(pack, lambda tensor: tensor):
        loss_of(model)
    return sum(nbytes for storage, nbytes in sizes.items() if storage not in own)


@pytest.mark.models
@pytest.mark.parametrize("steps_an_optimizer", [False, True])
@pytest.mark.parametrize("build", [resnet18, pytest.param(distilgpt2, marks=pytest.mark.slow)])
def test_against_saved_tensor_hooks_and_the_profiler(build, steps_an_optimizer):
    def train(model):
        optimizer = torch.optim.AdamW(model.parameters())
        for _ in range(1 + steps_an_optimizer):
            optimizer.zero_grad()
            loss_of(model).backward()
            if steps_an_optimizer:
                optimizer.step()

    model, loss_of = build()
    twin = copy.deepcopy(model)
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as profiler:
        train(twin)
    events = profiler.profiler.kineto_results.events()
    changes = sorted((e.start_ns(), e.nbytes()) for e in events if e.name() == "[memory]")
    profiled = max(itertools.accumulate(nbytes for _, nbytes in changes))

    ledger = ledger_of(lambda: train(model))
    assert max(point.saved_activations for point in ledger.timeline) == saved_bytes(twin, loss_of)
    # The profiler counts from its own start, so without the parameters.
    share = (ledger.peak.total - ledger.timeline[0].total) / profiled
    print(f"{build.__name__}: {share:.2%} of the profiler's {profiled:,} bytes")
    assert 0.85 <= share <= 1.01


@pytest.mark.parametrize(
    "make",
    [
        torch.optim.Adam,
        torch.optim.AdamW,
        torch.optim.RMSprop,
        torch.optim.Adagrad,
        torch.optim.NAdam,
        lambda parameters: torch.optim.RAdam(parameters, weight_decay=0.1),
        lambda parameters: torch.optim.SGD(parameters, 0.1, momentum=0.9, weight_decay=0.1),
    ],
)
def test_an_optimizers_scratch_memory_counts_at_every_step(make, monkeypatch):
    def peaks():
        model = nn.Sequential(nn.Linear(300, 300), nn.Linear(300, 200))
        optimizer = make(model.parameters())
        with workbench.trace() as trace:
            for _ in range(9):
                optimizer.zero_grad()
                model(torch.ones(300)).sum().backward()
                optimizer.step()
        steps = itertools.groupby(trace.memory["cpu"].timeline, lambda usage: usage.step)
        updates = sum(op.name == "update" for op in trace.ops)
        return [max(usage.total for usage in own) for _, own in steps], updates

    as_one_call, updates = peaks()
    monkeypatch.setattr("workbench.recorder.mode._UPDATES_IN_DETAIL", 100)
    call_by_call, none = peaks()
    assert updates >= 5
    assert none == 0
    assert as_one_call == pytest.approx(call_by_call, rel=1e-4)


@pytest.mark.parametrize("buffer_mb", [100, 1])
def test_the_panels_go_on_past_a_warning(buffer_mb, tmp_path):
    workbench.configure(buffer_mb=buffer_mb)
    model = nn.Linear(4, 4)
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    with workbench.trace() as trace:
        for step in range(1, 101):
            model(torch.ones(4)).sum().backward()
            optimizer.step()
            floats(1000 * (step == 100))
    trace.save(tmp_path / "trace")
    for each in (trace, workbench.load(tmp_path / "trace")):
        (finding,), recording = each._tracing.subject()
        figure = Explorer(recording, finding).answer(["gradients"])["figures"]["gradient norm"]
        assert figure["layout"]["xaxis2"]["ticktext"][0] == "100"
        assert Timeline(recording.memory, "cpu").peak.total == each.memory["cpu"].peak.total
        assert each.memory["cpu"].peak.total > 1000 * KB
        assert all(item.event in recording.all_ops for item in finding.evidence if item.event)


def test_a_deep_copy_is_made_at_the_users_line():
    model = nn.Linear(4, 4)
    with workbench.trace() as trace:
        copy.deepcopy(model)(torch.ones(4)).sum().backward()
    table = repr(trace.memory["cpu"].at_peak)
    assert "test_ledger.py:" in table and "copy.py" not in table
