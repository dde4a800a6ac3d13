"""The light level late in a run: what it watches, and the replay of a step that goes bad."""

import copy
import enum
import gc
import re
import subprocess
import sys
import warnings
import weakref
from functools import partial

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from support import (
    assert_located,
    both_ways,
    evidence,
    finding_of,
    findings_of,
    in_backward,
    in_forward,
    silent_finding_of,
)
from torch import nn
from torch.utils.checkpoint import checkpoint

import workbench
from workbench.recorder.mode import Recorder
from workbench.recorder.probes import tape
from workbench.recorder.replay.calls import Replay
from workbench.torchapi.devices import random_state_of
from workbench.torchapi.frames import code_of


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.table = nn.Embedding(10, 8, max_norm=1.0)
        self.block = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True)
        self.head = nn.Sequential(nn.BatchNorm1d(8), nn.ReLU(inplace=True), nn.Linear(8, 2))

    def forward(self, tokens):
        hidden = self.block(self.table(tokens)) / np.sqrt(2)
        hidden[:, 0] += torch.randn_like(hidden[:, 0])
        return self.head(hidden[:, [0, 2]].mean(1))


def run(last_op, bad_at=40, model=None, on_step=None, optimizer=torch.optim.Adam):
    model = model or Net()
    stepper, rows = optimizer(model.parameters(), lr=1e-3), np.random.default_rng(0)
    for step in range(bad_at + 1):
        stepper.zero_grad()
        tokens = torch.from_numpy(rows.integers(10, size=(4, 3))).to(torch.get_default_device())
        scores = model(tokens)
        del tokens
        last_op(scores, step == bad_at).mean().backward()
        if on_step:
            on_step(step)
        if step < bad_at:
            stepper.step()
    return model


def watched_passes(trace):
    return [
        n for n, row in enumerate(trace._tracing.recording().backwards.values(), 1) if row.has_hooks
    ]


def test_an_empty_tensor_that_is_gone_is_made_again(routine):
    weight = torch.zeros(2, requires_grad=True)
    caches = [torch.zeros(0)]
    with workbench.trace("light") as trace:
        torch.cat([caches.pop(), weight]).sqrt().sum().backward()
    [finding] = trace.findings
    assert (finding.certain, finding.node.name) == (True, "SqrtBackward0")


def test_spot_checks_do_not_pile_up():
    workbench.configure(buffer_mb=2)
    weight = torch.ones(2, requires_grad=True)
    with workbench.trace("light") as trace:
        for _ in range(200):
            sum(weight.sin() for _ in range(20)).sum().backward()
    runs = list(filter(None, trace._tracing._session._recorder.log.runs))
    assert len(runs) == 2 * 42  # The nodes of steps 129 and 130.


def test_first_steps_spot_checks_and_new_lines_are_watched_closely():
    weight = torch.ones(2, requires_grad=True)
    with workbench.trace("light") as trace:
        for step in range(1, 521):
            loss = (weight * 2).sum()
            if step == 300:
                loss = loss + 1
            loss.backward()
    spot_checks = [n + k for n in (16, 32, 64, 128, 256, 512) for k in (1, 2)]
    wanted = {*range(1, 9), *spot_checks, *range(300, 308)}
    kept = len(trace._tracing.recording().backwards)
    assert [n + 520 - kept for n in watched_passes(trace)] == [
        n for n in sorted(wanted) if n > 520 - kept
    ]


def test_an_update_that_comes_to_be_one_op_is_not_a_new_line():
    code_of(Recorder.record_as_one_op.__code__).offsets_seen.clear()
    weight = torch.ones(2, requires_grad=True)
    optimizer = torch.optim.SGD([weight], lr=0.1)
    with workbench.trace("light") as trace:
        for _ in range(15):
            optimizer.zero_grad()
            (weight * 2).sum().backward()
            optimizer.step()
    # The optimizer's own lines first run after the first pass, unless another test ran them.
    assert max(watched_passes(trace)) <= 9


def replacing_its_data(model):
    model[0].weight.data = model[0].weight.data.clone()
    return model


@pytest.mark.parametrize(
    ("for_a_step", "most"), [(replacing_its_data, 16), (lambda m: m[:1], 16), (copy.deepcopy, 80)]
)
def test_a_model_that_changes_at_every_step_becomes_routine(for_a_step, most):
    model = torch.nn.Sequential(torch.nn.Linear(2, 2))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    with workbench.trace("light") as trace:
        for _ in range(100):
            optimizer.zero_grad()
            used = for_a_step(model)
            (used(torch.ones(2)) + model(torch.ones(2))).sum().backward()
            optimizer.step()
    assert 8 <= len(watched_passes(trace)) <= most


def test_a_model_in_another_dtype_is_watched_closely():
    model = torch.nn.Linear(2, 2)
    with workbench.trace("light") as trace:
        for step in range(1, 50):
            model.to(torch.float32 if step < 40 else torch.float64)
            model(torch.ones(2, dtype=model.weight.dtype)).sum().backward()
    assert {41, 45} <= set(watched_passes(trace))


def test_a_long_evaluation_ends_the_close_watch():
    with workbench.trace("light") as trace, torch.no_grad():
        probes, x = trace._tracing._session._recorder.probes, torch.ones(1)
        states = [(x.neg(), probes.is_close)[1] for _ in range(5100)]
    assert (states[0], states[-1]) == (True, False)


@pytest.mark.parametrize("last_op", [in_forward, in_backward])
def test_a_late_nan_is_found_before_the_step(last_op, readings):
    counts = []
    with workbench.trace("light") as trace:
        run(last_op, on_step=lambda step: step >= 39 and counts.append(len(trace.findings)))
    assert 41 not in watched_passes(trace)
    assert counts == [0, 1]
    assert_located(trace.findings[0], "nonfinite")


class Round(torch.autograd.Function):
    calls = 0

    @staticmethod
    def forward(ctx, x):
        return x.round()

    @staticmethod
    def backward(ctx, incoming):
        Round.calls += 1
        return incoming


def test_a_late_nan_behind_custom_functions_gets_its_line(readings):
    def last_op(scores, is_bad):
        return Round.apply(Round.apply(in_backward(scores, is_bad)).sin()) + scores

    Round.calls = 0
    with workbench.trace("light") as trace:
        run(last_op)
    assert_located(trace.findings[0], "nonfinite", certain=False)
    assert "noise stood in" in trace.findings[0].notes[-1]
    assert Round.calls == 2 * 41


def test_a_nan_from_an_earlier_step_lists_the_calls_that_could_have_made_it(routine):
    def program(eps):
        weight, centre = torch.ones(2, requires_grad=True), torch.zeros(2)
        for step in range(4):
            (weight - centre).square().sum().backward()
            count = torch.from_numpy(np.full(2, float(step != 2))).to(centre)
            centre = centre / 2 + count / (count + eps)  # @suspect
        return centre

    (finding,) = findings_of(lambda: program(0), "light")
    assert "@suspect" in evidence(finding, "suspect").place.source
    assert not finding.certain and "Keep the divisor away from 0" in finding.fix.message
    assert findings_of(lambda: program(1e-8), "light") == []


@pytest.mark.parametrize("last_op", [in_forward, in_backward])
def test_a_replay_changes_nothing(last_op, monkeypatch):
    replayed, run_op = [], Replay.run
    monkeypatch.setattr(Replay, "run", lambda *args: replayed.append(0) or run_op(*args))

    def program():
        model, calls = Net(), []
        model.block.register_forward_hook(lambda *_: calls.append("forward"))
        model.head[2].weight.register_hook(lambda _: calls.append("gradient"))
        hooks = torch.autograd.graph.saved_tensors_hooks(
            lambda each: calls.append("pack") or each.detach(), lambda each: each
        )
        with hooks, torch.autocast("cpu"), warnings.catch_warnings(record=True) as caught:
            run(last_op, 12, model)
        tensors = [*model.state_dict(keep_vars=True).values()]
        tensors += [each.grad for each in model.parameters()]
        state = [(repr(each.tolist()), each._version) for each in tensors]
        return state, calls, len(caught), torch.get_rng_state().tolist()

    untraced, traced = both_ways(program, "light")
    assert replayed
    assert traced == untraced


@pytest.mark.parametrize(
    "around",
    [
        lambda f, x: checkpoint(f, x, use_reentrant=True),
        lambda f, x: checkpoint(f, x, use_reentrant=False),
        lambda f, x: f(x * torch.rand(2, generator=torch.Generator().manual_seed(3))),
        lambda f, x: f(x * torch.tensor([1.0, 2.0]))[np.array([0, 1])][:, np.int64(0) :],
        lambda f, x: f(torch.autograd.grad(x.pow(3).sum(), x, create_graph=True)[0].tanh()),
    ],
    ids=["reentrant", "checkpoint", "generator", "lists and arrays", "second derivative"],
)
def test_what_else_a_replay_repeats_exactly(around, routine):
    def last_op(scores, is_bad):
        return around(lambda x: in_forward(F.dropout(x), is_bad), scores)

    assert_located(silent_finding_of(lambda: run(last_op, 2), "light"), "nonfinite")


class Dimension(enum.IntEnum):
    ROWS = 0


class Reduction(enum.StrEnum):
    NONE = "none"


ARGUMENTS = {
    "Python's types": lambda x: x.to(float) * torch.ones(1, dtype=int),
    "many sizes": lambda x: torch.cat(x.split([1] * 40)[::-1]),
    "many sizes, by keyword": lambda x: torch.cat(x.tensor_split(indices=list(range(1, 30)))),
    "a range": lambda x: x[range(40), torch.zeros(40).long()] * torch.tensor(range(40)),
    "a bound that is a tensor": lambda x: x[torch.tensor(1) : (x[:, 0] > 0).sum() + 2, :1],
    "many such bounds": lambda x: sum(x[:n].sum(0) for n in torch.randint(1, 40, (300,))),
    "enums": lambda x: F.mse_loss(x, x * 2, reduction=Reduction.NONE).sum(Dimension.ROWS),
    "NumPy's scalars": lambda x: F.pad(x * np.True_, (1, 1), mode=np.str_("constant")),
    "a large list": lambda x: x * torch.tensor([[1.0, 2.0]] * 5000)[:40],
}


@pytest.mark.parametrize("name", ARGUMENTS)
def test_arguments_that_a_row_does_not_hold_are_replayed(name, routine):
    weight = torch.randn(40, 2, requires_grad=True)

    def program():
        for is_bad in (False, False, False, True):
            in_backward(ARGUMENTS[name](weight * 1), is_bad).sum().backward()

    assert_located(silent_finding_of(program, "light"), "nonfinite")


def test_tensors_deep_in_a_list_are_not_kept():
    with workbench.trace("light"):
        number = torch.ones(())
        reference = weakref.ref(number)
        torch.tensor([[[[number]]]])
        del number
        assert reference() is None


def test_a_bound_that_is_no_index_gets_torchs_error(level):
    def program():
        with pytest.raises(TypeError) as caught:
            torch.ones(4)[: torch.tensor(1.5)]
        return str(caught.value)

    untraced, traced = both_ways(program, level)
    assert traced == untraced


def test_a_distribution_that_refuses_a_late_nan(routine):
    def last_op(scores, is_bad):
        # Any use of `torch.compile` turns the default off.
        mean = in_forward(scores, is_bad) * 2
        return torch.distributions.Normal(mean, 1.0, validate_args=True).rsample()

    assert_located(finding_of(lambda: run(last_op, 2), "light"), "nonfinite")


def assert_a_number(loss):
    assert not loss.isnan().any()


def check_in_numpy(loss):
    assert np.isfinite(loss.sum().detach().cpu().numpy())


@pytest.mark.parametrize("test", [assert_a_number, check_in_numpy])
def test_a_program_that_stops_at_a_nan_by_itself_gets_its_line(test, level, readings):
    def last_op(scores, is_bad):
        loss = in_forward(scores, is_bad).sum()
        test(loss)
        return loss

    with pytest.raises(AssertionError), workbench.trace(level) as trace:
        run(last_op, 2)
    [finding] = trace.findings
    assert (finding.kind, "@cause" in finding.cause.source) == ("nonfinite", True)


@pytest.mark.parametrize("bad_steps", [(), (2,), (5,), (2, 3, 4, 5)])
def test_a_loop_that_skips_a_nan_loss_gets_its_line(bad_steps, level, readings):
    layer = nn.Linear(4, 4)
    optimizer = torch.optim.SGD(layer.parameters(), lr=0.01)
    with workbench.trace(level) as trace:
        for step in range(6):
            loss = in_forward(layer(torch.randn(3, 4)), step in bad_steps).sum()
            if loss.isnan() or loss.isinf():
                continue
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
    found = [(each.kind, each.severity, "@cause" in each.cause.source) for each in trace.findings]
    assert found == [("nonfinite", "note", True)] * bool(bad_steps)


def test_a_program_that_stops_with_a_finite_loss_gets_no_finding(level):
    with pytest.raises(AssertionError), workbench.trace(level) as trace:
        loss = torch.ones(2, requires_grad=True).sum()
        assert loss.isnan()
    assert trace.findings == []


def test_a_cholesky_that_refuses_a_nan(level):
    def last_op(scores, is_bad):
        rows = in_forward(scores, is_bad)
        return torch.linalg.cholesky(rows.T @ rows + torch.eye(2))

    assert_located(finding_of(lambda: run(last_op, 2), level), "nonfinite")


@pytest.mark.parametrize("last_op", [in_forward, in_backward])
def test_a_pass_that_is_split_in_two(last_op, routine):
    def program():
        result = last_op(torch.ones(3, requires_grad=True) * 2, True)
        leaf = result.detach().requires_grad_()
        leaf.exp().sum().backward()
        result.backward(leaf.grad)

    assert_located(silent_finding_of(program, "light"), "nonfinite")


class Spoiling(torch.autograd.Function):
    backward_calls = 0

    @staticmethod
    def forward(ctx, x, is_bad):
        ctx.is_bad = is_bad
        return x * 1

    @staticmethod
    def backward(ctx, gradient):
        Spoiling.backward_calls += 1
        return gradient / (not ctx.is_bad), None


def test_a_custom_backward_is_named_and_not_run_again(routine, monkeypatch):
    monkeypatch.setattr(Spoiling, "backward_calls", 0)
    finding = silent_finding_of(lambda: run(Spoiling.apply, 2), "light")
    assert (finding.kind, finding.certain, Spoiling.backward_calls) == ("nonfinite", True, 3)
    assert finding.node.name == "SpoilingBackward"


def test_a_late_nan_that_goes_into_a_custom_backward_gets_its_line(routine, readings):
    def last_op(scores, is_bad):
        return in_backward(Round.apply(scores), is_bad)

    finding = silent_finding_of(lambda: run(last_op, 2), "light")
    assert_located(finding, "nonfinite", certain=False)
    assert "table.weight" in finding.message or "head.2" in finding.message


RANDOM_LOOP = """
import psutil, torch, workbench
weight, process = torch.ones(1_000_000, requires_grad=True), psutil.Process()
def train(steps):
    for _ in range(steps):
        hidden = weight
        for _ in range(8):
            hidden = torch.nn.functional.dropout(hidden.tanh())
        hidden.sum().backward()
    return process.memory_info().rss
with workbench.trace("light"):
    before = train(5)
    print((train(40) - before) / 1e6)
"""


def test_kept_random_states_do_not_fragment_the_heap():
    """Kept as tensors, they made this process grow by an activation for each."""
    run = subprocess.run([sys.executable, "-c", RANDOM_LOOP], capture_output=True, check=True)
    assert float(run.stdout) < 100


def test_no_finalizer_can_run_while_we_hold_the_generators_lock(level, monkeypatch):
    """One that asked for the random state would wait for ever."""

    class Spy(torch.Generator):
        def get_state(self):
            could_collect.append(gc.isenabled())
            return super().get_state()

    could_collect, generator = [], Spy()
    monkeypatch.setattr(torch.random, "default_generator", generator)
    with workbench.trace(level):
        torch.rand(2, generator=generator)
        random_state_of(torch.device("cpu"))
    assert could_collect == [False, False] and gc.isenabled()


def test_an_input_that_is_gone_is_named(routine, monkeypatch):
    monkeypatch.setattr(tape, "MOST_HELD_BYTES", 0)
    finding = silent_finding_of(lambda: run(in_forward, 2), "light")
    assert (finding.kind, finding.certain) == ("nonfinite", False)
    assert re.search(r"int64 \[4, 3\] tensor that (embedding|to) at", finding.notes[-1])


def test_a_replay_that_gives_other_values_claims_no_certainty(routine):
    offset = torch.zeros(2)

    def last_op(scores, is_bad):
        result = in_backward(scores, is_bad) + offset
        offset.numpy()[:] += 1
        return result

    finding = silent_finding_of(lambda: run(last_op, 2), "light")
    assert_located(finding, "nonfinite", certain=False)
    assert "other values" in finding.notes[-1]


def test_a_replay_that_runs_out_of_memory_lets_the_program_go_on(routine, monkeypatch):
    monkeypatch.setattr(Replay, "_call", lambda *_: torch.empty(2**60, dtype=torch.uint8))
    finding = silent_finding_of(lambda: run(in_forward, 2), "light")
    assert (finding.kind, finding.certain) == ("nonfinite", False)
    assert "out of memory" in finding.notes[-1]


def test_inputs_are_held_within_the_bound_and_only_until_the_pass_ends(routine, monkeypatch):
    monkeypatch.setattr(tape, "MOST_HELD_BYTES", 4000)
    weight, storages = torch.ones(100, requires_grad=True), []
    with workbench.trace("light"):
        for _ in range(30):
            batch = torch.ones(100)
            storages.append(weakref.ref(batch.untyped_storage()))
            loss = (weight + batch).sum()
        del batch
        gc.collect()
        held = [sum(each() is not None for each in storages)]
        loss.backward()
        held.append(sum(each() is not None for each in storages))
    assert held == [10, 0]


@pytest.mark.parametrize("kind", ["zero-gradient", "silent-mutation"])
def test_other_bugs_that_start_late_are_found(kind):
    def program():
        model = nn.Sequential(nn.Linear(2, 4), nn.ReLU(), nn.Linear(4, 1))
        optimizer, scale = torch.optim.SGD(model.parameters(), lr=0.01), torch.ones(1)
        for step in range(70):
            optimizer.zero_grad()
            model[0].bias.data.fill_(-100 if step >= 40 and kind == "zero-gradient" else 1)
            loss = (model(torch.ones(2)) * scale).sum()
            scale.data.mul_(-1 if step >= 40 and kind == "silent-mutation" else 1)
            loss.backward()
            optimizer.step()

    assert [(each.kind, each.certain) for each in findings_of(program, "light")] == [(kind, True)]


def test_the_starting_gradients_of_autograd_backward(level):
    x, start = torch.randn(4, requires_grad=True), torch.tensor(3.0)
    with workbench.trace(level) as trace:
        torch.autograd.backward([x.sin().sum()], [start])
    (op,) = [op for op in trace.ops if op.name == "sin"]
    assert torch.equal(trace.gradient(op), torch.full((4,), 3.0))


def test_the_runs_of_the_first_steps_are_not_freed_all_at_once():
    weight, counts = torch.ones(2, requires_grad=True), []
    with workbench.trace("light") as trace:
        log = trace._tracing._session._recorder.log
        for _ in range(128):
            total = weight
            for _ in range(400):
                total = total * 1
            total.sum().backward()
            counts.append(len(log.runs))
    assert log.evicted and max(counts) > 10 * 400
    assert max(counts[index - 1] - counts[index] for index in range(1, 128)) < 3 * 400
    assert counts[-2] >= 2 * 400, "the panels need the last close watch"


def a_pass_for_each_action(model, last_op, is_bad, odd=0):
    """The first graph is the last to get its pass, and only the graphs hold their inputs."""
    states = (torch.from_numpy(np.ones(4, "float32")).to(model[0].bias.device) for _ in range(7))
    losses = [last_op(model(x), is_bad and at == odd).sum() for at, x in enumerate(states)]
    for loss in reversed(losses):
        loss.backward()


def a_pass_for_each_task(model, last_op, is_bad):
    shared = model(torch.randn(3, 4))
    for task in range(7):
        last_op(shared, is_bad and task == 6).sum().backward(retain_graph=task < 6)


def through_data(scores, is_bad):
    result = scores.exp()
    result.data.mul_(2.0 if is_bad else 1.0)  # @cause
    return result


@pytest.mark.parametrize("steps", [12, 19], ids=["routine", "a spot check begins"])
@pytest.mark.parametrize("last_op", [in_forward, in_backward, through_data])
@pytest.mark.parametrize(
    "step_of",
    [a_pass_for_each_action, partial(a_pass_for_each_action, odd=4), a_pass_for_each_task],
)
def test_a_graph_that_waits_for_many_passes(step_of, last_op, steps):
    def program():
        model = nn.Sequential(nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 2))
        optimizer = torch.optim.SGD(model.parameters(), lr=1e-3)
        for step in range(1, steps + 1):
            optimizer.zero_grad()
            step_of(model, last_op, step == steps)
            optimizer.step()

    kind = "silent-mutation" if last_op is through_data else "nonfinite"
    assert_located(silent_finding_of(program, "light"), kind)


def test_the_attribution_of_a_graph_that_has_waited():
    model, x = nn.Linear(4, 2), torch.ones(4)
    with workbench.trace("light") as trace:
        for loss in reversed([model(x).sum() * (at + 1) for at in range(7)]):
            loss.backward()
    (row,) = trace.attribution()
    assert row.norm == pytest.approx(10**0.5)


@pytest.mark.parametrize("fill", ["fill_(2)", "normal_()", "uniform_(1, 2)", "zero_().add_(2)"])
def test_memory_from_an_old_constructor_that_is_filled_at_once(fill):
    weight = torch.ones(3, requires_grad=True, device="cpu")
    with workbench.trace() as trace:
        (weight * eval(f"torch.FloatTensor(3).{fill}")).sum().backward()
    op = next(op for op in trace.ops if op.name == "mul")
    assert torch.equal(trace.value(op), weight.grad)


@pytest.mark.parametrize("reads", [4, 25])
def test_numbers_that_are_not_finite_leave_the_pass_its_replay(reads):
    def program():
        model = nn.Linear(4, 1)
        for step in range(12):
            values = in_forward(model(torch.ones(reads, 4)), step == 11)
            returns = torch.tensor([[value.item()] for value in values])
            (values - returns).square().mean().backward()

    finding = silent_finding_of(program, "light")
    assert_located(finding, "nonfinite")
    assert finding.severity == "error"


def test_numbers_that_are_not_finite_leave_an_error_its_replay():
    def program():
        model = nn.Linear(4, 2)
        for step in range(12):
            print([value.item() for value in model(torch.ones(6, 4))[:, 0] / (step < 10)])
            scores = in_forward(model(torch.ones(4)), step == 11)
            torch.distributions.Categorical(logits=scores, validate_args=True).entropy().backward()

    with pytest.raises(ValueError, match="logits"), workbench.trace("light") as trace:
        program()
    assert_located(trace.findings[0], "nonfinite")


@pytest.mark.parametrize(
    ("earlier", "last"), [(1e6, 60), (float("nan"), 300)], ids=["spikes", "bad batches"]
)
def test_earlier_trouble_leaves_a_late_nan_its_replay(earlier, last):
    def program():
        model = nn.Linear(4, 2)
        for step in range(last + 1):
            size = earlier if step in (20, 26, 38, 44, 50) else 1.0
            model.zero_grad()
            in_backward(model(torch.ones(4) * size), step == last).square().sum().backward()

    findings = findings_of(program, "light")
    (finding,) = [each for each in findings if "sqrt" in each.message]
    assert_located(finding, "nonfinite")
