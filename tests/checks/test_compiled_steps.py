"""An optimizer's step counts the same under `torch.compile`."""

import pytest
import torch
from torch import nn

import workbench

pytestmark = pytest.mark.filterwarnings("ignore")
LEVELS = pytest.mark.parametrize("level", ["light", "full"])
BUGS = {
    "none": None,
    "cut": "detached-graph",
    "dead": "zero-gradient",
    "never cleared": "stale-gradient",
    "cleared too early": "unapplied-gradient",
    "bfloat16": "lost-update",
    "rate": "exploding-gradient",
}


def train(bug, wrap):
    torch._dynamo.reset()
    torch.manual_seed(0)
    dtype = torch.bfloat16 if bug == "bfloat16" else torch.float32
    body, head = model = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4)).to(dtype)
    rate = 1e-6 if bug == "bfloat16" else 0.01
    optimizer, x = torch.optim.SGD(model.parameters(), rate), torch.randn(8, 4, dtype=dtype)
    step = wrap(optimizer)
    for number in range(12):
        if bug == "rate" and number == 10:
            optimizer.param_groups[0]["lr"] = 1e4
        hidden = body(x)
        if bug == "cut":
            hidden = hidden.detach()
        if bug == "dead":
            hidden = (hidden - 100).relu()
        head(hidden).square().mean().backward()
        if bug == "cleared too early":
            optimizer.zero_grad()
        step()
        if bug != "never cleared":
            optimizer.zero_grad()
    return model


def compiled(backend):
    return lambda optimizer: torch.compile(optimizer.step, backend=backend)


def with_a_hook_that_breaks_the_graph(optimizer):
    optimizer.register_step_post_hook(lambda *_: torch._dynamo.graph_break())
    return torch.compile(optimizer.step, backend="eager")


def told_of(bug, wrap, level):
    with workbench.trace(level) as trace:
        model = train(bug, wrap)
    findings = [(each.kind, each.message, each.cause.line, each.count) for each in trace.findings]
    return findings, trace.why(model[0].weight).verdict


@LEVELS
@pytest.mark.parametrize("bug", BUGS)
@pytest.mark.parametrize(
    "wrap", [compiled("eager"), compiled("aot_eager"), with_a_hook_that_breaks_the_graph]
)
def test_it_gives_the_findings_of_an_uncompiled_one(wrap, bug, level):
    findings, verdict = expected = told_of(bug, lambda optimizer: optimizer.step, level)
    assert [each[0] for each in findings[:1]] == [BUGS[bug]] * (bug != "none")
    assert bug != "none" or verdict == "learning"
    assert told_of(bug, wrap, level) == expected


@pytest.mark.slow
@LEVELS
@pytest.mark.parametrize("bug", BUGS)
def test_so_does_one_whose_kernels_no_call_shows(bug, level):
    expected = told_of(bug, lambda optimizer: optimizer.step, level)
    assert told_of(bug, compiled("inductor"), level) == expected
