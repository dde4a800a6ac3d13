"""Loops that take their gradients by `autograd.grad`, or by `backward(inputs=...)`."""

import itertools

import pytest
import torch
import torch.nn.functional as F
from support import assert_located, collected, findings_of, silent_finding_of
from torch import nn

import workbench

STEPS = 12
CORRECT, correct = collected()


def with_backward(loss, weights, optimizer):
    loss.backward()
    optimizer.step()


def with_inputs(loss, weights, optimizer):
    loss.backward(inputs=weights)
    optimizer.step()


def keeping_the_graph(loss, weights, optimizer):
    loss.backward(inputs=weights, retain_graph=True)
    optimizer.step()


def by_assigning(loss, weights, optimizer):
    for weight, gradient in zip(weights, torch.autograd.grad(loss, weights), strict=True):
        weight.grad = gradient
    optimizer.step()


def by_hand(loss, weights, optimizer):
    gradients = torch.autograd.grad(loss, weights)
    with torch.no_grad():
        for weight, gradient in zip(weights, gradients, strict=True):
            weight -= optimizer.defaults["lr"] * gradient


UPDATES = [with_inputs, keeping_the_graph, by_assigning, by_hand]


class Net(nn.Module):
    def __init__(self, shift=0):
        super().__init__()
        self.first, self.last, self.shift = nn.Linear(4, 8), nn.Linear(8, 2), shift

    def forward(self, x):
        return self.last(F.relu(self.first(x) + self.shift))  # @cause


def fit(model):
    x = torch.randn(8, 4, dtype=model.first.weight.dtype)
    return F.mse_loss(model(x), x[:, :2])


def run(update, model, loss_of=fit, optimizer=None, rate=0.05):
    weights = list(model.parameters())
    if update not in (skipping_by_grad, skipping_by_backward):
        optimizer = optimizer or torch.optim.SGD(weights, rate)
    for _ in range(STEPS):
        model.zero_grad()
        update(loss_of(model), weights, optimizer)
    return model


def measured(update, level):
    torch.manual_seed(0)
    with workbench.trace(level) as trace:
        model = run(update, Net())
    assert not trace.findings
    return [trace.why(each) for each in model.parameters()], trace._tracing.recording()


@pytest.mark.parametrize("level", ["light", "full"])
@pytest.mark.parametrize("update", UPDATES)
class TestAsWithBackward:
    def test_the_norms_are_the_same(self, update, level, readings):
        (explanations, own), (_, usual) = measured(update, level), measured(with_backward, level)
        assert {(each.verdict, each.certain) for each in explanations} == {("learning", True)}
        norms = [[each.norm for each in rows.norm_rows[-1].gradients] for rows in (own, usual)]
        assert norms[0] == pytest.approx(norms[1], rel=1e-4)
        assert own.norm_rows[-1].number == STEPS

    def test_a_dead_layer(self, update, level):
        finding = silent_finding_of(lambda: run(update, Net(shift=-100)), level)
        assert_located(finding, "zero-gradient")
        assert "first.weight and first.bias" in finding.message

    def test_updates_that_round_away(self, update, level):
        finding = silent_finding_of(lambda: run(update, Net().bfloat16(), rate=1e-6), level)
        assert finding.kind == "lost-update"
        assert "step()" in finding.cause.source or "weight -=" in finding.cause.source

    def test_a_term_with_no_graph(self, update, level):
        def loss_of(model):
            penalty = model.last.weight.square().sum().item()  # @cause
            return fit(model) + 0.01 * penalty

        assert_located(
            silent_finding_of(lambda: run(update, Net(), loss_of), level), "detached-graph"
        )


@pytest.mark.parametrize("level", ["light", "full"])
@pytest.mark.parametrize("update", [with_inputs, keeping_the_graph, by_assigning])
def test_a_layer_that_no_optimizer_holds(update, level):
    def program():
        model = Net()
        optimizer = torch.optim.SGD(model.last.parameters(), 0.05)  # @cause
        run(update, model, optimizer=optimizer)

    finding = silent_finding_of(program, level)
    assert_located(finding, "unapplied-gradient")
    assert "first.weight and first.bias" in finding.message


@pytest.mark.parametrize("update", UPDATES)
def test_a_plain_tensor_that_never_had_a_gradient(update):
    def program():
        weight = torch.ones(4, requires_grad=True)
        optimizer = torch.optim.SGD([weight], 0.05)
        for _ in range(STEPS):
            optimizer.zero_grad()
            update(weight.clamp(2, 3).sum(), [weight], optimizer)  # @cause

    assert_located(silent_finding_of(program, "light"), "zero-gradient")


def test_a_cut_before_a_call_that_only_measures_a_term(level):
    def loss_of(model):
        penalty, error = model.last.weight.square().sum().item(), fit(model)  # @cause
        torch.autograd.grad(error, model.last.weight, retain_graph=True)
        return error + 0.01 * penalty

    finding = silent_finding_of(lambda: run(with_backward, Net(), loss_of), level)
    assert_located(finding, "detached-graph")


def skipping_by_grad(loss, weights, optimizer):
    gradients = torch.autograd.grad(loss, weights, allow_unused=True)
    for weight, gradient in zip(weights, gradients, strict=True):
        if gradient is not None:
            weight.data -= 0.05 * gradient


def skipping_by_backward(loss, weights, optimizer):
    loss.backward()
    for weight in weights:
        if weight.grad is not None:
            weight.data.add_(weight.grad, alpha=-0.05)


@pytest.mark.parametrize("update", [skipping_by_grad, skipping_by_backward])
class TestAnUpdateThatSkipsNone:
    @pytest.mark.parametrize("start", [0, 4])
    def test_a_cut(self, update, start, level):
        steps = itertools.count()

        def loss_of(model):
            hidden = model.first(torch.randn(8, 4))
            hidden = hidden.detach() if next(steps) >= start else hidden  # @cause
            return model.last(hidden).square().mean()

        finding = silent_finding_of(lambda: run(update, Net(), loss_of), level)
        assert_located(finding, "detached-graph")
        assert "the update skips them" in str(finding)

    def test_a_layer_that_is_not_used(self, update, level):
        def loss_of(model):
            return model.last(torch.randn(3, 8)).square().mean()

        assert not findings_of(lambda: run(update, Net(), loss_of), level)

    def test_a_layer_that_is_used_now_and_then(self, update, level):
        steps = itertools.count()

        def loss_of(model):
            return model.last(torch.randn(3, 8)).square().mean() if next(steps) % 4 else fit(model)

        assert not findings_of(lambda: run(update, Net(), loss_of), level)

    def test_a_target_whose_gradients_another_loop_logs(self, update, level):
        target = Net()

        def loss_of(model):
            assert all(each.grad is None for each in target.parameters())
            return F.mse_loss(model(x := torch.randn(8, 4)), target(x).detach())

        assert not findings_of(lambda: run(update, Net(), loss_of), level)


def test_a_trial_move_that_skips_a_fixed_backbone(level):
    def program():
        model = Net()
        optimizer = torch.optim.SGD(model.last.parameters(), 0.05)
        for _ in range(STEPS):
            optimizer.zero_grad()
            model.last(model.first(torch.randn(8, 4)).detach()).square().mean().backward()
            for sign in (1, -1):
                for weight in model.parameters():
                    if weight.grad is not None:
                        weight.data.add_(weight.grad, alpha=sign * 0.01)
            optimizer.step()

    assert not findings_of(program, level)


def test_every_update_by_hand_is_seen_in_routine_steps(routine):
    for _ in range(5):
        with workbench.trace("light") as trace:
            run(skipping_by_grad, Net())
        assert len(trace._tracing.recording().steps) == STEPS


def attack(model):
    for _ in range(5):
        x = torch.randn(8, 4, requires_grad=True)
        torch.autograd.grad(model(x).sum(), x)


def reload(model):
    model.load_state_dict(model.state_dict())


@pytest.mark.parametrize("aside", [attack, reload])
def test_a_cut_beside_other_uses_of_the_weights(aside, level):
    def loss_of(model):
        aside(model)
        return model.last(model.first(torch.randn(8, 4)).detach()).square().mean()  # @cause

    finding = silent_finding_of(lambda: run(with_backward, Net(), loss_of), level)
    assert_located(finding, "detached-graph")


def hinge(model):
    """It is met from the start, so all its gradients are zero."""
    return F.relu(fit(model) - 1e3)


def assign_sum(weights, *parts):
    for weight, *gradients in zip(weights, *parts, strict=True):
        weight.grad = sum(gradients)


@correct
def a_first_task_that_is_solved(model, weights):
    assign_sum(weights, *(torch.autograd.grad(task(model), weights) for task in (hinge, fit)))


@correct
def a_last_task_that_is_solved(model, weights):
    assign_sum(weights, *(torch.autograd.grad(task(model), weights) for task in (fit, hinge)))


@correct
def surgery_on_one_graph(model, weights):
    error = fit(model)
    first = torch.autograd.grad(error, weights, retain_graph=True)
    assign_sum(weights, first, torch.autograd.grad(F.relu(error - 1e3), weights))


@correct
def a_measurement_before_backward(model, weights):
    torch.autograd.grad(hinge(model), weights)
    fit(model).backward()


@correct
def measurements_after_backward(model, weights):
    fit(model).backward()
    for _ in range(2):
        torch.autograd.grad(hinge(model), weights)


@correct
def measurements_around_backward(model, weights):
    torch.autograd.grad(hinge(model), weights)
    fit(model).backward()
    torch.autograd.grad(hinge(model), weights)


@correct
def an_attack_whose_loss_has_a_constant(model, weights):
    x = torch.randn(8, 4, requires_grad=True)
    torch.autograd.grad(model(x).sum() + model.last.weight.norm().item(), x)
    fit(model).backward()


@pytest.mark.parametrize("level", ["light", "full"])
@pytest.mark.parametrize("fill", CORRECT)
def test_a_part_is_not_taken_for_the_gradient(fill, level):
    model = Net()
    optimizer = torch.optim.SGD(weights := list(model.parameters()), 0.05)
    with workbench.trace(level) as trace:
        for _ in range(STEPS):
            optimizer.zero_grad()
            fill(model, weights)
            optimizer.step()
    assert not trace.findings
    assert {trace.why(each).verdict for each in weights} == {"learning"}
    if "backward" in fill.__name__:
        norms = [each.norm for each in trace._tracing.recording().norm_rows[-1].gradients]
        assert norms == pytest.approx([each.grad.norm().item() for each in weights], rel=1e-4)


def test_a_layer_that_is_left_out_of_the_inputs_draws_nothing(level):
    def program():
        model = Net()
        optimizer = torch.optim.SGD(weights := list(model.last.parameters()), 0.05)
        for _ in range(STEPS):
            optimizer.zero_grad()
            with_inputs(fit(model), weights, optimizer)

    assert not findings_of(program, level)
