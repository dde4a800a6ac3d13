"""Reproductions of the bugs that raise nothing. Most trials run here, to spare the imports."""

import contextlib
import itertools
import json

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import workbench
from workbench.frontends.repro_worker import outcome_of
from workbench.record.stored import Stored
from workbench.store.redaction import redacted
from workbench.tools.repro import search, trials

CANARY = 4321.5


class CanaryOptimizer(torch.optim.SGD):
    pass


def train(
    turn=None, loss=F.mse_loss, dtype=torch.float32, rate=0.01, last=nn.Identity, held=slice(None)
):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(6, 8), nn.Tanh(), nn.Linear(8, 1), last()).to(dtype)
    groups = [{"params": list(model.parameters())[held], "name": "canary"}]
    optimizer = CanaryOptimizer(groups, lr=rate)
    for _ in range(8):
        x, y = torch.randn(12, 6, dtype=dtype), torch.rand(12, 1, dtype=dtype)
        (turn or usual)(loss(model(x), y), optimizer, list(model.parameters()))


def usual(loss, optimizer, _weights):
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()


def never_cleared(loss, optimizer, _weights):
    loss.backward()
    optimizer.step()


def cleared_too_soon(loss, optimizer, _weights):
    loss.backward()
    optimizer.zero_grad()
    optimizer.step()


def clipped_too_late(loss, optimizer, weights):
    usual(loss, optimizer, weights)
    nn.utils.clip_grad_norm_(weights, 1.0)


def clamped_in_vain(loss, optimizer, weights):
    usual(loss, optimizer, weights)
    for weight in weights:
        weight.data.clamp(-0.1, 0.1)


def never_unscaled(loss, optimizer, weights):
    usual(torch.amp.GradScaler("cpu", 8.0).scale(loss), optimizer, weights)


def with_a_scaler_that_is_off(loss, optimizer, _weights):
    scaler = torch.amp.GradScaler("cpu", enabled=False)
    scaler.scale(loss).backward()
    scaler.step(optimizer)


def never_stepped(loss, optimizer, _weights):
    optimizer.zero_grad()
    loss.backward()


def with_a_number(output, target):
    penalty = output.square().mean().item()
    return F.mse_loss(output, target) + penalty


def with_a_weight_that_leaps():
    weights = iter([1.0] * 7 + [1e7])
    train(loss=lambda a, b: F.mse_loss(a * next(weights), b))


def in_a_reentrant_checkpoint(function):
    train(loss=lambda a, _: checkpoint(function, a, use_reentrant=True).sum())


def stepped_between_two_passes():
    weight = nn.Parameter(torch.randn(4))
    optimizer = torch.optim.SGD([weight], lr=0.01)
    for _ in range(6):
        optimizer.zero_grad()
        (loss := weight.square().sum()).backward(retain_graph=True)
        optimizer.step()
    loss.backward()


def left_in_the_critic():
    actor, critic = nn.Linear(4, 4), nn.Linear(4, 1)
    first, second = (torch.optim.SGD(each.parameters(), lr=0.01) for each in (critic, actor))
    for _ in range(8):
        critic(torch.randn(5, 4)).square().mean().backward()
        first.step()
        first.zero_grad()
        critic(actor(torch.randn(5, 4))).mean().backward()
        second.step()
        second.zero_grad()


def an_outlier():
    model = nn.Linear(6, 1)
    optimizer = torch.optim.Adam(model.parameters())
    batches = torch.ones(8, 12, 6)
    batches[6] = torch.tensor([CANARY])
    for batch in batches:
        usual(model(batch).square().mean(), optimizer, None)


def rewards_that_are_all_alike():
    model = nn.Linear(6, 1)
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-3)
    for step in range(8):
        rewards = torch.randn(12, 1) * (1e-6 if step == 7 else 1) + 1
        usual((model(torch.randn(12, 6)) * (rewards / rewards.std())).mean(), optimizer, None)


def a_bad_starting_gradient():
    scores = nn.Linear(6, 3)(torch.randn(12, 6))
    scores.backward((scores.detach() - 50).sqrt())


def a_growing_cache():
    cache = []

    def region(x):
        cache.append(x.detach())
        return torch.cat([*cache, x]).sin()

    checkpoint(region, torch.randn(5, 6, requires_grad=True), use_reentrant=False).sum().backward()


def a_generator_of_its_own():
    generator = torch.Generator()

    def region(x):
        return (x * torch.rand(6, generator=generator)).sin()

    checkpoint(region, torch.randn(6, requires_grad=True), use_reentrant=True).sum().backward()


def with_a_constant_penalty(loss, optimizer, weights):
    (slope,) = torch.autograd.grad(weights[0].pow(3).sum(), weights[0])
    usual(loss + slope.square().sum(), optimizer, weights)


def by_grad():
    layer = nn.Linear(6, 2)
    optimizer = torch.optim.SGD(weights := list(layer.parameters()), 0.01)
    for _ in range(8):
        loss = (layer(torch.randn(4, 6)) - 50).relu().square().sum()
        for weight, gradient in zip(weights, torch.autograd.grad(loss, weights), strict=True):
            weight.grad = gradient
        optimizer.step()


BUGS = [
    ("stale-gradient", lambda: train(never_cleared), ""),
    ("unapplied-gradient", lambda: train(cleared_too_soon), "zero_grad()  # the cause"),
    ("unapplied-gradient", lambda: train(held=slice(2)), "# the cause, built"),
    ("misplaced-clip", lambda: train(clipped_too_late), "1.0)  # the cause"),
    ("discarded-result", lambda: train(clamped_in_vain), "0.1)  # the cause"),
    ("scaled-gradient", lambda: train(never_unscaled), "scaler.scale("),
    ("stray-gradient", left_in_the_critic, "optimizer_2"),
    ("accidental-broadcast", lambda: train(loss=lambda a, b: (a - b[:, 0]).square().mean()), ""),
    ("loss-input", lambda: train(loss=F.binary_cross_entropy_with_logits, last=nn.Sigmoid), ""),
    ("zero-gradient", lambda: train(loss=lambda a, _: (a - 50).relu().sum()), "relu"),
    ("lost-update", lambda: train(dtype=torch.bfloat16, rate=1e-6), "bfloat16"),
    ("nonfinite", lambda: train(loss=lambda a, _: (a - a.detach()).abs().sqrt().sum()), "assert"),
    ("exploding-gradient", lambda: train(rate=50.0), "lr=50.0"),
    ("exploding-gradient", an_outlier, "stands in for"),
    ("exploding-gradient", with_a_weight_that_leaps, "if step == 4 else 1.0"),
    ("exploding-gradient", rewards_that_are_all_alike, ".std()"),
    ("nonfinite", a_bad_starting_gradient, "sqrt()  #"),
    ("stale-gradient", lambda: train(with_a_scaler_that_is_off), "optimizer.step()"),
    ("unapplied-gradient", lambda: train(never_stepped), "zero_grad()"),
    ("detached-graph", lambda: train(loss=with_a_number), ".item()  # the cause"),
    ("inplace-mutation", stepped_between_two_passes, "_foreach_add_"),
    ("zero-gradient", lambda: train(loss=lambda a, _: (a - 50).relu().square().sum()), "relu()  #"),
    ("zero-gradient", lambda: in_a_reentrant_checkpoint(lambda a: (a - 50).relu()), "relu()  #"),
    ("nonfinite", lambda: in_a_reentrant_checkpoint(lambda a: (a - 50).log()), "log()  #"),
    ("nonfinite", lambda: in_a_reentrant_checkpoint(lambda a: (a * 0).sqrt()), "sqrt()  #"),
    ("zero-gradient", by_grad, "relu()  #"),
    ("double-backward", lambda: train(with_a_constant_penalty), "autograd.grad("),
    ("checkpoint-mismatch", a_growing_cache, "[run]"),
    ("checkpoint-mismatch", a_generator_of_its_own, "generator=rng"),
]


def traced(program, level="full"):
    with contextlib.suppress(Exception), workbench.trace(level) as trace:
        program()
    return trace


@pytest.fixture
def code_for(monkeypatch, tmp_path):
    paths = (tmp_path / f"trial{number}.py" for number in itertools.count())
    monkeypatch.setattr(trials.Trials, "_outcome_of", lambda _, text: outcome_of(text, next(paths)))
    monkeypatch.setattr(trials.Trials, "fails_on_its_own", lambda _self, _text: True)

    def code_for(trace, values=False):
        findings, recording = trace._tracing.subject()
        shared = redacted(Stored(trace.level, {}, recording, findings, None))
        result = search.reproduce(recording, findings[0], shared, 60, values, lambda _text: None)
        assert result.code, result.remark
        return result.code

    return code_for


@pytest.mark.filterwarnings("ignore:None of the inputs")
@pytest.mark.parametrize(("kind", "program", "part"), BUGS, ids=[each[0] for each in BUGS])
def test_a_few_lines_draw_the_same_kind_and_nothing_private(
    kind, program, part, code_for, tmp_path
):
    original = traced(program, "light")
    assert original.findings[0].kind == kind
    code = code_for(original)
    assert part in code and len(code.splitlines()) <= 25, code
    assert "canary" not in code.lower() and "4321" not in code
    assert outcome_of(code, tmp_path / "cell.py")["kind"] == kind


def test_a_loop_with_a_silent_bug_has_to_run_to_its_end(tmp_path):
    goal = trials.Goal(None, None, "stale-gradient", None, "")
    alone = trials.Trials(goal, tmp_path, 60).fails_on_its_own
    assert alone("pass") and not alone("assert False")


def test_a_freed_input_is_recomputed_only_when_values_are_asked_for(code_for):
    weights = torch.tensor([2.0, CANARY], requires_grad=True)
    trace = traced(lambda: (weights - 2).sqrt().sum().backward())
    assert "43" not in code_for(trace).split("#")[0]
    assert "torch.tensor([0.0, 4319.5]" in code_for(trace, values=True)


@pytest.mark.usefixtures("code_for")
def test_a_spikes_notebook_runs_cleanly_and_has_none_of_its_values(tmp_path):
    trace = traced(an_outlier)
    assert "4.32e+03" in trace.findings[0].evidence[0].detail
    assert trace.to_notebook(tmp_path / "bug.ipynb").code
    text = (tmp_path / "bug.ipynb").read_text()
    assert "4.32e+03" not in text and "4321.5" not in text
    tags = [cell["metadata"].get("tags") for cell in json.loads(text)["cells"]]
    assert ["reproduction"] in tags


class Cube(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x**3

    @staticmethod
    def backward(ctx, gradient):
        return gradient * ctx.saved_tensors[0] ** 2


def test_a_wrong_gradients_notebook_checks_gradients(tmp_path):
    with workbench.trace(check_gradients=True) as trace:
        train(loss=lambda scores, y: F.mse_loss(Cube.apply(scores), y))
    # It is written only once its notebook has run and drawn the same kind.
    code = trace.to_notebook(tmp_path / "bug.ipynb").code
    assert "Cube.apply" in code and "linear" not in code and len(code.splitlines()) <= 25, code


def test_our_own_advice_is_saved_whole(tmp_path):
    def program():
        model = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 1))
        model[0].requires_grad_(False)
        optimizer = torch.optim.SGD(model[1].parameters(), lr=0.1)
        model[0].requires_grad_(True)
        for _ in range(6):
            usual(model(torch.randn(5, 4)).sum(), optimizer, None)

    traced(program).save(tmp_path / "bug.wbtrace")
    fix = workbench.load(tmp_path / "bug.wbtrace").findings[0].fix
    assert 'add_param_group({"params": ...})' in fix.message
