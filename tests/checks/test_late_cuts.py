"""`detached-graph` for a cut that starts after the parameters have trained for a while."""

import random
from unittest import mock

import pytest
import torch
from support import assert_located, collected, findings_of, silent_finding_of
from torch import nn

import workbench
from workbench.checks import parameters_without_gradient
from workbench.engine import Engine

KIND = "detached-graph"
LATE, late = collected()
CORRECT, correct = collected()
X = torch.linspace(-1, 1, 12).view(3, 4)


def layers(count=2):
    model = nn.Sequential(*(nn.Linear(4, 4) for _ in range(count)))
    return model, *model


def train(loss_at, steps, *models, set_to_none=True):
    optimizers = [torch.optim.SGD(model.parameters(), lr=1e-4) for model in models]
    for step in range(steps):
        for optimizer in optimizers:
            optimizer.zero_grad(set_to_none)
        loss_at(step).backward()
        for optimizer in optimizers:
            optimizer.step()


@late
def detached(start, **options):
    model, body, head = layers()

    def loss(step):
        features = body(X)
        if step >= start:
            features = features.detach()  # @cause
        return head(features).sum()

    train(loss, start + 2, model, **options)


@late
def with_gradients_zeroed_in_place(start):
    detached(start, set_to_none=False)


@late
def with_a_hand_written_update(start):
    model, body, head = layers()
    for step in range(start + 2):
        head(body(X).detach() if step >= start else body(X)).sum().backward()  # @cause
        with torch.no_grad():
            for weight in model.parameters():
                weight -= 1e-4 * weight.grad
                weight.grad.zero_()


@late
def under_no_grad_among_idle_experts(start):
    model, body, *experts = layers(7)
    choose = random.Random(0).choice

    def loss(step):
        with torch.set_grad_enabled(step < start):
            features = body(X)  # @cause
        return choose(experts)(features).sum()

    train(loss, start + 2, model)


@late
def a_term_beside_a_harmless_constant(start):
    model, *_ = layers()

    def loss(step):
        y = model(X)
        penalty = y.abs().mean()
        if step >= start:
            penalty = penalty.item()  # @cause
        return sum([y.square().mean(), 0.1 * penalty])

    train(loss, start + 2, model)


@late
def a_layer_that_is_first_used_late(start):
    model, extra, head = layers()

    def loss(step):
        return head(extra(X).detach() if step >= start else X).sum()  # @cause

    train(loss, start + 2, model)


@pytest.mark.parametrize("program", LATE)
def test_a_late_cut_is_found_within_two_steps(program, level):
    assert_located(silent_finding_of(lambda: program(40), level), KIND)


def test_the_finding_says_which_parameters_stopped_and_when(level):
    finding = silent_finding_of(lambda: detached(1000 if level == "light" else 10), level)
    assert finding.message.endswith(f"after step {'1,000' if level == 'light' else 10}")
    assert [each.shape for each in finding.parameters] == [(4, 4), (4,)]


def test_rounding_that_starts_late():
    model, body, head = layers()

    def loss(step):
        return head(body(X).round() if step >= 10 else body(X)).sum()  # @cause

    assert_located(silent_finding_of(lambda: train(loss, 12, model)), KIND)


@correct
def frozen_on_purpose():
    model, first, second, head = layers(3)

    def loss(step):
        if step == 10:
            first.requires_grad_(False)
            second.eval()
        with torch.set_grad_enabled(step < 10):
            features = second(first(X))
        return head(features).sum()

    train(loss, 60, model)


@correct
def a_second_stage():
    model, body, decoder, head = layers(3)
    train(lambda n: (decoder(body(X)) if n < 10 else head(body(X).detach())).sum(), 30, model)


@correct
def stochastic_depth_and_a_cut_by_chance():
    model, stem, *blocks, head = layers(6)
    chance = random.Random(0).random

    def loss(_step):
        y = stem(X).detach() if chance() < 0.5 else stem(X)
        for block in blocks:
            y = y + block(y) if chance() < 0.6 else y
        return head(y).sum()

    train(loss, 60, model)


@correct
def phases_of_a_gan():
    for steps in (9, 14, 19):
        _, generator, critic = layers()

        def loss(step, generator=generator, critic=critic):
            critic.requires_grad_(is_judging := step // 5 % 2 == 0)
            return critic(generator(X).detach() if is_judging else generator(X)).sum()

        train(loss, steps, generator, critic)


@correct
def a_task_that_ends_and_is_then_only_logged():
    model, trunk, first, second = layers(3)

    def loss(step):
        main, other = first(trunk(X)).sum(), second(trunk(X)).sum()
        other.item()
        return main + other if step < 10 else main

    train(loss, 60, model)


@pytest.mark.parametrize("program", CORRECT)
def test_correct_code_draws_nothing_and_few_looks(program, level):
    with mock.patch.object(Engine, "_explain", autospec=True, side_effect=Engine._explain) as look:
        assert [each for each in findings_of(program, level) if each.kind == KIND] == []
    assert sum("Without" in repr(call.args[1]) for call in look.call_args_list) <= 12


def test_points_that_grad_moves_are_not_searched_for_a_cut_at_every_step(monkeypatch):
    searches, explain = [], parameters_without_gradient._explain
    monkeypatch.setattr(
        parameters_without_gradient, "_explain", lambda *args: searches.append(0) or explain(*args)
    )
    model = nn.Linear(2, 1)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    with workbench.trace("light") as trace:
        for _ in range(40):
            x = torch.randn(2, requires_grad=True)
            for _ in range(5):
                x.data.add_(torch.autograd.grad(model(x), x)[0], alpha=-0.1)
            optimizer.zero_grad()
            model(x.detach()).backward()
            optimizer.step()
    assert (trace.findings, searches) == ([], [])
