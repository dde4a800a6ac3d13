"""Programs that carry gradients to the update themselves."""

import copy

import pytest
import torch
from support import collected
from torch import nn
from torch.nn.utils import parameters_to_vector, vector_to_parameters

import workbench

FOLLOWED, followed = collected()
UNFOLLOWED, unfollowed = collected()
STEPS = range(8)


def backward(model):
    x = torch.randn(8, 4)
    nn.functional.mse_loss(model(x), x.flip(1)).backward()


def zeros_like(weights):
    return [torch.zeros_like(each) for each in weights]


def masters_of(weights):
    masters = [each.detach().double().requires_grad_() for each in weights]
    return masters, torch.optim.Adam(masters)


def copy_to(weights, sources):
    for weight, source in zip(weights, sources, strict=True):
        weight.data.copy_(source.detach().view_as(weight))


@followed
def an_update_of_one_vector(model, weights):
    for _ in STEPS:
        backward(model)
        gradient = parameters_to_vector(each.grad for each in weights)
        model.zero_grad(set_to_none=False)
        vector_to_parameters(parameters_to_vector(weights).detach() - 0.05 * gradient, weights)


@followed
def momentum_that_is_applied_through_data(model, weights):
    momenta = zeros_like(weights)
    for _ in STEPS:
        backward(model)
        momenta = [0.9 * old + each.grad for old, each in zip(momenta, weights, strict=True)]
        model.zero_grad(set_to_none=False)
        for weight, momentum in zip(weights, momenta, strict=True):
            weight.data = weight.data - 0.01 * momentum


@followed
def a_worker_that_hands_its_gradients_to_a_shared_model(model, weights):
    shared = copy.deepcopy(model)
    optimizer = torch.optim.SGD(shared.parameters(), 0.05)
    for _ in STEPS:
        model.load_state_dict(shared.state_dict())
        backward(model)
        for own, weight in zip(shared.parameters(), weights, strict=True):
            own.grad = weight.grad
        model.zero_grad()
        optimizer.step()


@followed
def a_worker_that_shares_its_gradients_once(model, weights):
    shared = copy.deepcopy(model)
    optimizer = torch.optim.SGD(shared.parameters(), 0.05)
    for _ in STEPS:
        model.load_state_dict(shared.state_dict())
        optimizer.zero_grad(set_to_none=False)
        backward(model)
        for own, weight in zip(shared.parameters(), weights, strict=True):
            if own.grad is None:
                own._grad = weight.grad
        optimizer.step()


@followed
def one_flat_master_weight(model, weights):
    (master,), optimizer = masters_of([parameters_to_vector(weights)])
    for _ in STEPS:
        backward(model)
        master.grad = parameters_to_vector(each.grad for each in weights).double()
        model.zero_grad(set_to_none=False)
        optimizer.step()
        copy_to(weights, master.detach().split([each.numel() for each in weights]))


@followed
def gradients_copied_into_those_of_master_weights(model, weights):
    masters, optimizer = masters_of(weights)
    for master in masters:
        master.grad = torch.zeros_like(master)
    for _ in STEPS:
        backward(model)
        for master, weight in zip(masters, weights, strict=True):
            master.grad.copy_(weight.grad)
        model.zero_grad()
        optimizer.step()
        copy_to(weights, masters)


@followed
def hooks_that_move_gradients_to_master_weights(model, weights):
    masters, optimizer = masters_of(weights)
    master_of = dict(zip(weights, masters, strict=True))

    def move(weight):
        master_of[weight].grad, weight.grad = weight.grad.double(), None

    for weight in weights:
        weight.register_post_accumulate_grad_hook(move)
    for _ in STEPS:
        backward(model)
        optimizer.step()
        copy_to(weights, masters)


@followed
def an_optimizer_that_only_carries_a_schedule(model, weights):
    optimizer = torch.optim.SGD([nn.Parameter(torch.zeros(1))], 0.05)
    schedule = torch.optim.lr_scheduler.StepLR(optimizer, 5)
    for _ in STEPS:
        model.zero_grad()
        backward(model)
        for weight in weights:
            weight.data -= schedule.get_last_lr()[0] * weight.grad
        optimizer.step()
        schedule.step()


@followed
def steps_of_which_most_are_compiled(model, weights):
    torch._dynamo.reset()
    optimizer = torch.optim.Adam(weights)
    compiled = torch.compile(optimizer.step, backend="aot_eager")
    for step in [optimizer.step, compiled, compiled] * 6:
        model.zero_grad()
        backward(model)
        step()


@unfollowed
def an_update_by_way_of_numpy(model, weights):
    for _ in STEPS:
        backward(model)
        gradients = [each.grad.numpy().copy() for each in weights]
        model.zero_grad(set_to_none=False)
        for weight, gradient in zip(weights, gradients, strict=True):
            weight.data -= 0.05 * torch.from_numpy(gradient)


@unfollowed
def weights_that_are_views_of_one_parameter(model, weights):
    flat = nn.Parameter(parameters_to_vector(weights).detach())
    flat.grad, sizes = torch.zeros_like(flat), [each.numel() for each in weights]
    parts = zip(weights, flat.data.split(sizes), flat.grad.split(sizes), strict=True)
    for weight, values, gradient in parts:
        weight.data, weight.grad = values.view_as(weight), gradient.view_as(weight)
    optimizer = torch.optim.SGD([flat], 0.05)
    for _ in STEPS:
        optimizer.zero_grad(set_to_none=False)
        backward(model)
        optimizer.step()


def verdict_of(program, level):
    with workbench.trace(level) as trace:
        model = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 4))
        before = model[0].weight.detach().clone()
        program(model, list(model.parameters()))
    assert not torch.equal(model[0].weight, before)
    assert trace.findings == []
    return trace.why(model[0].weight)


@pytest.mark.parametrize("program", FOLLOWED)
def test_it_draws_no_alarm_and_its_weights_learn(program, level):
    assert verdict_of(program, level).verdict == "learning"


def test_a_load_that_swaps_tensors_applies_the_update(level, swapping_tensors):
    assert verdict_of(a_worker_that_shares_its_gradients_once, level).verdict == "learning"


@pytest.mark.parametrize("program", UNFOLLOWED)
def test_an_update_that_is_not_followed_leaves_the_verdict_in_doubt(program, level):
    answer = verdict_of(program, level)
    assert not answer.certain and any("It is written to at" in note for note in answer.notes)


def in_an_accumulator(model, run):
    weights = list(model.parameters())
    sums = zeros_like(weights)
    for step in range(30):
        run(model)
        for weight, total in zip(weights, sums, strict=True):
            total += weight.grad
            if step % 3 == 2:
                weight.data -= 0.01 * total
                total.zero_()
        model.zero_grad(set_to_none=False)


def from_clients(model, run):
    clients = [copy.deepcopy(model) for _ in range(3)]
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    for _ in range(10):
        for client in clients:
            client.load_state_dict(model.state_dict())
            client.zero_grad()
            run(client)
        for weight, *own in zip(*(each.parameters() for each in [model, *clients]), strict=True):
            weight.grad = sum(each.grad for each in own)
        optimizer.step()


@pytest.mark.parametrize("program", [in_an_accumulator, from_clients])
def test_a_nan_that_reaches_the_weights_after_a_finite_pass_is_one_error(program, level, readings):
    factors = iter([1.0] * 13 + [0.0] + [1.0] * 16)

    def run(model):
        (model(torch.ones(4)).abs() * next(factors)).sqrt().sum().backward()  # @cause

    with workbench.trace(level) as trace:
        program(nn.Linear(4, 4), run)
    error, note = trace.findings
    assert error.severity == "error" and "@cause" in error.cause.source
    assert note.severity == "note" and "earlier NaN" in note.fix.message


def test_a_new_model_that_its_own_step_ruins_is_a_second_error(level):
    with workbench.trace(level) as trace:
        (nn.Linear(4, 4)(torch.ones(4)) * 0).abs().sqrt().sum().backward()
        model = nn.Linear(4, 4)
        optimizer = torch.optim.Adam(model.parameters(), eps=0)
        for _ in range(3):
            optimizer.zero_grad()
            model(torch.eye(4)[0]).square().sum().backward()
            optimizer.step()  # @cause
    assert [each.severity for each in trace.findings] == ["error", "error"]
    assert "@cause" in trace.findings[1].cause.source
