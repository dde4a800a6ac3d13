"""In a GAN one `detach` is meant, and the advice must not be to drop that one."""

import pytest
import torch
import torch.nn.functional as F
from support import assert_located, evidence, finding_of, findings_of, silent_finding_of
from torch import nn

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
