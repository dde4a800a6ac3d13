import contextlib
import itertools
import sys

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from support import assert_located, finding_of, findings_of, leaf, silent_finding_of
from torch import nn
from torch.utils.checkpoint import checkpoint, checkpoint_sequential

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


def test_under_a_trace_function(reentrant):
    sys.settrace(lambda *_: None)
    try:
        finding = silent_finding_of(program_of(own_generator(), reentrant))
    finally:
        sys.settrace(None)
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
    is_unseen = reentrant and level == "light"
    assert ["@cause" in finding.cause.source for finding in trace.findings] == [True] * (
        not is_unseen
    )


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


def test_nested_sequential_and_autocast(reentrant):
    model = nn.Sequential(*(nn.TransformerEncoderLayer(8, 2, 16) for _ in range(2)), nn.LSTM(8, 8))

    def region(x):
        return model[2](checkpoint_sequential(model[:2], 2, x, use_reentrant=reentrant).float())[0]

    def program():
        program_of(region, reentrant)()
        with torch.autocast("cpu", torch.bfloat16):
            y = checkpoint(model[0], leaf(8, 8), use_reentrant=reentrant)
        y.sum().backward()

    assert findings_of(program) == []
