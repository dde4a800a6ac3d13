import contextlib
import itertools

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from support import assert_located, finding_of, findings_of, leaf, silent_finding_of, tracing_with
from torch import nn
from torch.utils.checkpoint import (
    CheckpointPolicy,
    checkpoint,
    checkpoint_sequential,
    create_selective_checkpoint_contexts,
)

import workbench

KIND = "checkpoint-mismatch"
pytestmark = pytest.mark.parametrize("reentrant", [False, True])


def program_of(region, reentrant, **options):
    return lambda: (
        checkpoint(region, leaf(8, 8), use_reentrant=reentrant, **options).sum().backward()
    )


def own_generator():
    generator = torch.Generator()

    def region(x):
        noise = torch.rand(8, 8, generator=generator)  # @cause
        return x.sin() * (noise > 0.5)

    return region


def a_counter():
    counter = itertools.count(1)

    def region(x):
        h = x.sin()
        h = h * next(counter)  # @cause
        return h.sin()

    return region


def a_buffer_that_it_updates():
    scale = torch.ones(8)

    def region(x):
        h = x + scale  # @cause
        scale.add_(1)
        return h.sin()

    return region


def drawn_by_numpy():
    generator = np.random.default_rng(0)
    return lambda x: x * torch.from_numpy(generator.random(8))  # @cause


def another_branch():
    branches = iter([False, True])

    def region(x):
        if next(branches):
            return x.cos()  # @cause
        return x.sin()

    return region


@pytest.mark.parametrize(
    "region", [own_generator, a_counter, a_buffer_that_it_updates, drawn_by_numpy, another_branch]
)
def test_other_values(region, reentrant, readings):
    finding = silent_finding_of(program_of(region(), reentrant))
    assert_located(finding, KIND)
    assert "other shapes" not in finding.message


@pytest.mark.parametrize(
    "region", [own_generator, a_counter, a_buffer_that_it_updates, another_branch]
)
def test_a_step_that_is_not_watched_closely_goes_by_the_arguments(region, reentrant, routine):
    finding = silent_finding_of(program_of(region(), reentrant), "light")
    assert_located(finding, KIND, certain=False)
    assert finding.severity == "warning"


class Annealed(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.temperature = nn.BatchNorm1d(8, momentum=None), 1.0
        self.register_buffer("bound", torch.ones(8))

    def forward(self, x):
        self.bound.clamp_(max=1)
        h = F.relu(self.norm(x) * self.bound, inplace=not torch.is_grad_enabled())
        return F.dropout(h / self.temperature).softmax(1)  # @cause


@pytest.mark.parametrize("bad_step", [None, 45])
def test_a_setting_that_changes_once_late_in_a_run(bad_step, reentrant):
    def program():
        block = Annealed()
        for step in range(50):
            y = checkpoint(block, leaf(8, 8), use_reentrant=reentrant)
            block.temperature *= 0.5 if step == bad_step else 1.0
            y[:, 0].sum().backward()

    findings = findings_of(program, "light")
    assert len(findings) == (bad_step is not None)
    for finding in findings:
        assert_located(finding, KIND, certain=False)
        assert "is 1.0, then 0.5" in finding.evidence[0].detail


def test_a_draw_that_decides_a_shape_is_the_cause(reentrant, level):
    generator = torch.Generator()

    def region(x):
        scores = torch.rand(64, generator=generator)  # @cause
        return x.flatten()[scores > 0.5].sin()

    finding = finding_of(program_of(region, reentrant), level)
    assert "@cause" in finding.cause.source and "rerun" not in str(finding)


def test_data_that_may_decide_a_shape_is_named(reentrant, routine):
    scores = iter([[1.0] * 4 + [0.0] * 4, [1.0] * 6 + [0.0] * 2])

    def region(x):
        kept = torch.tensor(next(scores)) > 0.5
        return x[kept].exp() * torch.ones(4, 8)  # @cause

    finding = finding_of(program_of(region, reentrant), "light")
    assert_located(finding, KIND)
    assert finding.notes[0].startswith("Before it, tensor at")


def test_under_a_trace_function(reentrant):
    with tracing_with(lambda *_: None):
        finding = silent_finding_of(program_of(own_generator(), reentrant))
    assert_located(finding, KIND)


def test_a_random_state_that_is_not_restored(reentrant):
    def region(x):
        return F.dropout(x).sin()  # @cause

    assert_located(silent_finding_of(program_of(region, reentrant, preserve_rng_state=False)), KIND)


def test_other_shapes(reentrant, level):
    lengths = iter([4, 6])

    def region(x):
        h = x.sin()
        h = h[: next(lengths)]  # @cause
        return h.exp() * torch.ones(4, 8)

    assert_located(finding_of(program_of(region, reentrant), level), KIND)


def test_eval_mode_by_the_time_of_backward(reentrant, level):
    drop = nn.Dropout()

    def region(x):
        return drop(x).tanh()  # @cause

    with contextlib.suppress(RuntimeError), workbench.trace(level) as trace:
        y = checkpoint(region, leaf(64), use_reentrant=reentrant)
        drop.eval()
        y.sum().backward()
    assert ["@cause" in finding.cause.source for finding in trace.findings] == [True]


def test_a_flag_that_changed_after_the_forward_pass(reentrant):
    class Block(nn.Module):
        def forward(self, x):
            return (x * self.factor).sin()  # @cause

    def program():
        block = Block()
        block.factor = 1.0
        y = checkpoint(block, leaf(), use_reentrant=reentrant)
        block.factor = 2.0
        y.sum().backward()

    finding = silent_finding_of(program)
    assert_located(finding, KIND)
    assert "is 1.0, then 2.0" in finding.evidence[0].detail


def test_what_does_not_reach_a_gradient_draws_nothing(reentrant, readings):
    norm, cache, generator = nn.BatchNorm1d(8), {}, torch.Generator()

    def region(x):
        if "table" not in cache:
            cache["table"] = torch.arange(8.0).cos()
        torch.rand(3, generator=generator).sum().item()
        out = torch.empty(2, 8, 8)
        out[0] = F.dropout(norm(x)) * cache["table"]
        out[1] = x.sin() if torch.is_grad_enabled() else torch.sin(x)
        return out.exp()

    assert findings_of(program_of(region, reentrant)) == []
    assert findings_of(lambda: [program_of(region, reentrant)() for _ in range(14)], "light") == []


@pytest.mark.parametrize("is_logged_last", [False, True])
def test_nor_does_a_metric_that_has_a_graph(is_logged_last, reentrant, level):
    calls, logged = itertools.count(1), []

    def region(x):
        h = x.sin()
        logged.append(h.square().mean() / next(calls))
        return h if is_logged_last else h.exp()

    assert findings_of(program_of(region, reentrant), level) == []


def test_nor_does_noise_that_is_only_added_at_the_end(reentrant, level):
    generator = torch.Generator()

    def region(x):
        return 0.5 * (x.sin() + torch.randn(8, 8, generator=generator)).t()

    assert findings_of(program_of(region, reentrant), level) == []


def test_but_a_function_that_draws_its_own_mask_does(reentrant, level):
    generator = torch.Generator()

    class Masking(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            mask = torch.rand(x.shape, generator=generator)  # @cause
            ctx.save_for_backward(mask)
            return x * mask

        @staticmethod
        def backward(ctx, grad):
            return grad * ctx.saved_tensors[0]

    program = program_of(lambda x: (x + Masking.apply(x)) + x.sin(), reentrant)
    assert_located(silent_finding_of(program, level), KIND, certain=level == "full")


def test_but_such_a_metric_does_not_hide_a_later_difference(reentrant, level):
    calls = itertools.count(1)

    def region(x):
        h, count = x.sin(), next(calls)
        h.square().mean() / count
        return (h * count).exp()  # @cause

    assert_located(
        silent_finding_of(program_of(region, reentrant), level), KIND, certain=level == "full"
    )


def test_nested_sequential_and_autocast(reentrant, level):
    model = nn.Sequential(*(nn.TransformerEncoderLayer(8, 2, 16) for _ in range(2)), nn.LSTM(8, 8))

    def region(x):
        return model[2](checkpoint_sequential(model[:2], 2, x, use_reentrant=reentrant).float())[0]

    def program():
        program_of(region, reentrant)()
        with torch.autocast("cpu", torch.bfloat16):
            y = checkpoint(model[0], leaf(8, 8), use_reentrant=reentrant)
        y.sum().backward()

    assert findings_of(program, level) == []


def test_a_selective_checkpoint_that_keeps_its_draws_draws_nothing(reentrant):
    """It skips the draws when it recomputes, so the second one meets another random state."""

    def policy(_context, op, *_args, **_kwargs):
        is_a_draw = op is torch.ops.aten.rand.default
        return CheckpointPolicy.MUST_SAVE if is_a_draw else CheckpointPolicy.PREFER_RECOMPUTE

    def region(x):
        return ((x * torch.rand(8, 8)).sin() * torch.rand(8, 8)).sin()

    selective = {"context_fn": lambda: create_selective_checkpoint_contexts(policy)}
    step = program_of(region, reentrant, **({} if reentrant else selective))
    for level in ("light", "full"):
        assert findings_of(lambda: [step() for _ in range(14)], level) == []
