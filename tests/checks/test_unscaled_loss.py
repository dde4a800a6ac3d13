import pytest
import torch
from support import Loop, assert_located, collected, findings_of, silent_finding_of

CORRECT, correct = collected()


def train(passes, steps=5, enabled=True, **options):
    loop = Loop(**options)
    scaler = torch.amp.GradScaler("cpu", init_scale=1024, enabled=enabled)
    scaler.scale(torch.ones(()))
    for step in range(steps):
        loop.optimizer.zero_grad()
        passes(loop, scaler, step)
        scaler.step(loop.optimizer)
        scaler.update()
    return loop.model


def the_only_loss(loop, scaler, step):
    loop.loss().backward()  # @cause


def a_second_loss(loop, scaler, step):
    scaler.scale(loop.loss()).backward()
    (0.1 * loop.model[0].weight.square().sum()).backward()  # @cause


def a_first_loss(loop, scaler, step):
    (loop.loss() / 2).backward()  # @cause
    scaler.scale(loop.loss()).backward()
    scaler.unscale_(loop.optimizer)
    torch.nn.utils.clip_grad_norm_(loop.model.parameters(), 1.0)


@pytest.mark.parametrize("options", [{}, {"optimizer": torch.optim.Adam, "fused": True}])
@pytest.mark.parametrize("passes", [the_only_loss, a_second_loss, a_first_loss])
def test_the_backward_call_is_named(passes, options, level):
    finding = silent_finding_of(lambda: train(passes, **options), level)
    assert_located(finding, "scaled-gradient")
    assert findings_of(lambda: train(passes, enabled=False, **options), level) == []


def test_only_the_weights_of_that_loss_are_named():
    (note,) = silent_finding_of(lambda: train(a_second_loss)).notes
    assert "0.weight" in note and "2.weight" not in note


def test_a_loss_that_joins_late_in_a_run():
    def passes(loop, scaler, step):
        (a_second_loss if step >= 70 else scaled)(loop, scaler, step)

    assert_located(silent_finding_of(lambda: train(passes, 75), "light"), "scaled-gradient")


def test_of_two_optimizers_only_one_has_its_loss_scaled(level):
    def program():
        first, second, scaler = Loop(), Loop(), torch.amp.GradScaler("cpu")
        for _ in range(5):
            first.optimizer.zero_grad()
            scaler.scale(first.loss()).backward()
            scaler.step(first.optimizer)
            second.optimizer.zero_grad()
            second.loss().backward()  # @cause
            scaler.step(second.optimizer)
            scaler.update()

    assert_located(silent_finding_of(program, level), "scaled-gradient")


@correct
def scaled(loop, scaler, step):
    scaler.scale(loop.loss()).backward()


@correct
def scaled_before_it_is_reduced(loop, scaler, step):
    scaler.scale(loop.model(loop.x).square()).view(-1)[:4].mean().backward()


@correct
def multiplied_by_the_number(loop, scaler, step):
    (loop.loss() * scaler.get_scale()).backward()


@correct
def multiplied_by_a_tensor(loop, scaler, step):
    (loop.loss() * scaler.scale(torch.ones(()))).backward()


@correct
def gradients_multiplied(loop, scaler, step):
    loop.loss().backward()
    for each in loop.model.parameters():
        each.grad.mul_(scaler.get_scale())


@correct
def a_scaled_starting_gradient(loop, scaler, step):
    loop.loss().backward(scaler.scale(torch.ones(())))


@correct
def after_unscaling(loop, scaler, step):
    scaler.scale(loop.loss()).backward()
    scaler.unscale_(loop.optimizer)
    loop.model[0].weight.square().sum().backward()


@correct
def gradient_caching(loop, scaler, step):
    hidden = loop.model[:2](loop.x)
    cached = hidden.detach().requires_grad_()
    scaler.scale(loop.model[2](cached).square().mean()).backward()
    torch.dot(hidden.flatten(), cached.grad.flatten()).backward()


@correct
def a_surrogate_from_grad(loop, scaler, step):
    scores = loop.model(loop.x)
    (gradient,) = torch.autograd.grad(scaler.scale(scores.square().mean()), scores)
    (scores * gradient).sum().backward()


@correct
def scaled_by_a_hook(loop, scaler, step):
    loss, scale = loop.loss(), scaler.get_scale()
    loss.register_hook(lambda gradient: gradient * scale)
    loss.backward()


@pytest.mark.parametrize("passes", CORRECT)
def test_gradients_that_do_have_the_scale_draw_nothing(passes, level):
    assert findings_of(lambda: train(passes), level) == []
