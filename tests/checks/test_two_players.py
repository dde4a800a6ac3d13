"""With two losses, one `detach` is meant, and the advice must not be to drop that one."""

import textwrap

import pytest
import torch
import torch.nn.functional as F
from checks.programs import HEAD, Runner, choice
from support import assert_located, evidence, finding_of, findings_of, silent_finding_of
from torch import nn

import workbench

X = torch.randn(8, 4)


class Gan:
    def __init__(self):
        self.maker, self.judge = nn.Linear(4, 4), nn.Linear(4, 1)
        self.optimizers = [torch.optim.SGD(m.parameters(), 0.1) for m in (self.judge, self.maker)]

    def step(self, turn, scores):
        self.optimizers[turn].zero_grad()
        F.softplus(scores).mean().backward()
        self.optimizers[turn].step()

    def judges_turn(self, fake):
        self.step(0, self.judge(fake.detach()) - self.judge(X))  # @meant


@pytest.mark.parametrize("is_followed", [False, True])
def test_a_judge_that_is_never_unfrozen(level, is_followed):
    def program():
        gan = Gan()
        for _ in range(3):
            fake = gan.maker(X)
            if is_followed:
                gan.judge.requires_grad_(True)
            gan.judges_turn(fake)
            gan.judge.requires_grad_(False)  # @cause
            gan.step(1, -gan.judge(fake))

    if is_followed:
        assert findings_of(program, level) == []
        return
    finding = finding_of(program, level)
    assert_located(finding, "detached-graph")
    assert "`requires_grad_(True)`" in str(finding.fix) and "detach" not in str(finding.fix)


def test_a_loss_that_never_ran_names_both_lines(level):
    def program():
        gan = Gan()
        fake = gan.maker(X)
        gan.judges_turn(fake)
        gan.judge.requires_grad_(False)  # @frozen
        gan.step(1, -gan.judge(fake.detach()))  # @cause

    finding = finding_of(program, level)
    assert_located(finding, "detached-graph", certain=False)
    assert "@frozen" in evidence(finding, "frozen").place.source
    assert finding.fix.rewrite is None


def test_frozen_weights_before_the_cut_or_in_no_optimizer_are_no_suspects(level):
    def program():
        gan, critic = Gan(), nn.Linear(4, 1).requires_grad_(False)
        gan.judge.requires_grad_(False)
        gan.step(1, critic((gan.maker(X) + gan.judge(X)).detach()))  # @cause

    assert_located(finding_of(program, level), "detached-graph")


def early(gan):
    fake = gan.maker(X)
    for_the_maker = fake.detach()  # @cause
    gan.judges_turn(fake)
    gan.step(1, -gan.judge(for_the_maker))


def wrapped(gan):
    fake = gan.maker(X)
    gan.judges_turn(fake)
    gan.step(1, -gan.judge(torch.autograd.Variable(fake)))  # @cause


@pytest.mark.parametrize("turns", [early, wrapped])
def test_the_cut_in_the_makers_own_loss_is_blamed(level, turns):
    def program():
        gan = Gan()
        for _ in range(3):
            turns(gan)

    finding = silent_finding_of(program, level)
    assert_located(finding, "detached-graph")
    assert "@meant" not in str(finding)


PLAYERS = f"""{HEAD}
actor, critic, x = nn.Linear(4, 4), nn.Linear(4, 1), torch.randn(8, 4)
sgd = {{m: torch.optim.SGD(m.parameters(), 0.1) for m in (actor, critic)}}
kept, gradients = [], []
def step(module, loss):
    sgd[module].zero_grad()
    loss.backward()
    gradients.append(module.weight.grad)
    sgd[module].step()
for i in range(4):
"""
ADVANTAGE = "error = critic(x) - 1\ngain = error.detach()\n"
FOR_CRITIC, FOR_ACTOR = "<<gain|error>>.square().mean()", "(actor(x) * gain).mean()"
# Each has its advice followed to the letter.
TEXTS = {
    "Keep that for the other line": [
        f"{ADVANTAGE}step(actor, {FOR_ACTOR})\nstep(critic, {FOR_CRITIC})",
        f"{ADVANTAGE}step(critic, {FOR_CRITIC})\nstep(actor, {FOR_ACTOR})",
        f"{ADVANTAGE}other = {FOR_ACTOR}\nstep(critic, {FOR_CRITIC})\nstep(actor, other)",
        "made = actor(x)\nfake = made.detach()\nstep(critic, critic(fake).square().mean())\n"
        "step(actor, critic(<<fake|made>>).mean())",
    ],
    "a `.detach()` of it": [
        "<<with torch.no_grad(): |>>fake = actor(x)\n"
        "step(critic, critic(fake<<|.detach()>>).square().mean())\nstep(actor, critic(fake).mean())"
    ],
    "compute this loss from their result": [
        f"{target}\nstep(critic, (critic(x) - y).square().mean())\n"
        "step(actor, critic(<<x|actor(x)>>).mean())"
        for target in (
            "with torch.no_grad(): y = critic(actor(x))",
            "y = critic(actor(x)).detach()",
        )
    ],
    "would leave that loss no graph": [
        "score = critic(x)\nstep(critic, score.square().mean())\n"
        "step(critic, <<score|critic(x)>>.mean())"
    ],
    "empty that list after each backward call": [
        f"kept += actor(x).square()\nstep(actor, {total}.mean())\n<<|kept.clear()>>"
        for total in ("torch.stack(kept)", "sum(2 * each for each in kept)")
    ],
    "`.detach()` it as it goes in": [
        "kept.append(actor(x).tanh()<<|.detach()>>)\nstep(critic, critic(kept[0]).mean())\n"
        "step(actor, actor(x).mean())"
    ],
    "as a target or an old policy's result is": [
        "old = actor(x).tanh()<<|.detach()>>\nfor _ in range(2):\n"
        " step(actor, (actor(x).tanh() - old).exp().mean())"
    ],
}


@pytest.mark.parametrize(
    ("text", "number"), [(text, number) for text in TEXTS for number in range(len(TEXTS[text]))]
)
def test_following_it(text, number, tmp_path, level):
    runner, program = Runner(tmp_path), PLAYERS + textwrap.indent(TEXTS[text][number], "    ")
    (finding,) = runner.findings(choice(program, 0), level)
    assert text in str(finding.fix) and finding.fix.rewrite is None, finding
    with workbench.trace(level) as trace:
        gradients = runner.run(choice(program, 1))["gradients"]
    assert trace.findings == []
    assert all(each is not None and each.any() for each in gradients)
