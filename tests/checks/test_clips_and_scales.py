import pytest
import torch
from support import Loop, assert_located, findings_of, silent_finding_of, weights_after
from torch.nn.utils import clip_grad_norm_, clip_grad_value_

import workbench


def by_norm(parameters, limit=0.01):
    clip_grad_norm_(parameters, limit)  # @cause


def one_by_one(parameters):
    for parameter in parameters:
        clip_grad_norm_(parameter, 0.01)  # @cause


def by_value(parameters):
    if parameters := [each for each in parameters if each.grad is not None]:
        clip_grad_value_(parameters, 0.01, foreach=True)  # @cause


def by_hand(parameters):
    for parameter in parameters:
        if parameter.grad is not None:
            parameter.grad.data.clamp_(-0.01, 0.01)  # @cause


CLIPS = [by_norm, one_by_one, by_value, by_hand]


def train(order, clip=by_norm, **options):
    loop, scaler = Loop(**options), torch.amp.GradScaler("cpu", init_scale=1024)
    parts = {
        "clear": lambda: loop.optimizer.zero_grad(set_to_none=False),
        "backward": lambda: loop.loss().backward(),
        "clip": lambda: clip(loop.model.parameters()),
        "measure": lambda: clip_grad_norm_(loop.model.parameters(), 5.0),
        "step": lambda: loop.optimizer.step(),  # @cause
        "scaled": lambda: (scaler.scale(loop.loss()) / 1).backward(),
        "unscale": lambda: scaler.unscale_(loop.optimizer),
        "divide": lambda: [each.grad.div_(1024) for each in loop.model.parameters()],
        "scaler": lambda: (scaler.step(loop.optimizer), scaler.update()),
        "scaled-limit": lambda: by_norm(loop.model.parameters(), 0.1 * scaler.get_scale()),
    }
    for _ in range(5):
        for name in order.split():
            parts[name]()
    return loop.model


@pytest.mark.parametrize("clip", CLIPS)
@pytest.mark.parametrize(
    ("order", "words"),
    [
        ("clear clip backward step", "before backward"),
        ("clear backward step clip", "after the step"),
    ],
)
def test_a_clip_that_changes_no_step(order, words, clip, level):
    finding = silent_finding_of(lambda: train(order, clip), level)
    assert_located(finding, "misplaced-clip")
    assert words in finding.message
    unclipped = weights_after(lambda: train("clear backward step"))
    assert weights_after(lambda: train(order, clip)) == unclipped
    assert weights_after(lambda: train("clear backward clip step", clip)) != unclipped


@pytest.mark.filterwarnings("ignore:.*empty generator")
def test_a_generator_that_the_first_clip_uses_up(level):
    def program():
        loop = Loop()
        parameters = loop.model.parameters()
        for _ in range(5):
            loop.optimizer.zero_grad()
            loop.loss().backward()
            by_norm(parameters)
            loop.optimizer.step()

    finding = silent_finding_of(program, level)
    assert_located(finding, "misplaced-clip")
    assert "no parameters" in finding.message


@pytest.mark.parametrize("clip", CLIPS)
def test_a_clip_before_unscale(clip, level):
    finding = silent_finding_of(lambda: train("clear scaled clip scaler", clip), level)
    assert_located(finding, "scaled-gradient")
    wanted = weights_after(lambda: train("clear backward clip step", clip))
    assert weights_after(lambda: train("clear scaled unscale clip scaler", clip)) == wanted
    assert weights_after(lambda: train("clear scaled clip scaler", clip)) != wanted


def test_a_step_that_goes_round_the_scaler(level):
    finding = silent_finding_of(lambda: train("clear scaled step", lr=1e-5), level)
    assert_located(finding, "scaled-gradient")
    assert finding.count == 5


@pytest.mark.parametrize(
    ("order", "options"),
    [
        ("clear backward clip step", {}),
        ("clear backward clip backward step", {}),
        ("clear backward clip step measure", {}),
        ("clear backward step clip", {"clip": lambda each: by_norm(each, float("inf"))}),
        ("clear scaled unscale clip scaler", {}),
        ("clear scaled scaled scaler", {"fused": True}),
        ("clear scaled divide clip step", {}),
        ("clear scaled scaled-limit scaler", {}),
    ],
)
def test_correct_orders(order, options, level):
    assert not findings_of(lambda: train(order, **options), level)


def to_a_value(parameters, limit, foreach):
    clip_grad_value_(parameters, limit, foreach)  # @cause


@pytest.mark.parametrize(
    ("clip", "limit", "effect"),
    [
        (by_norm, 0, "on zeros"),
        (by_norm, -1, "the wrong way"),
        (lambda parameters, limit: to_a_value(parameters, limit, True), 0.0, "on zeros"),
        (lambda parameters, limit: to_a_value(parameters, limit, False), 0.0, "on zeros"),
    ],
)
def test_a_limit_that_was_meant_to_turn_clipping_off(clip, limit, effect, level):
    def program(limit):
        loop = Loop()
        for _ in range(5):
            loop.optimizer.zero_grad()
            loop.loss().backward()
            if limit is not None:
                clip(loop.model.parameters(), limit)
            loop.optimizer.step()
        return loop.model

    with workbench.trace(level) as trace:
        model = program(limit)
    (finding,) = trace.findings
    assert_located(finding, "misplaced-clip")
    assert "@cause" in trace.why(model[0].weight).cause.source
    assert finding.message.endswith(effect) and '`float("inf")`' in finding.fix.message
    assert findings_of(lambda: program(float("inf")), level) == []
    assert weights_after(lambda: program(float("inf"))) == weights_after(lambda: program(None))


@pytest.mark.parametrize("way", ["after the step", "in one step", "by hand"])
def test_a_limit_of_zero_that_is_meant(way, level):
    def program():
        loop = Loop()
        for step in range(6):
            loop.optimizer.zero_grad()
            loop.loss().backward()
            clip_grad_norm_(loop.model.parameters(), 0 if (way, step) == ("in one step", 3) else 1)
            for parameter in loop.model.parameters() if way == "by hand" else ():
                parameter.grad.clamp_(min=0)
            loop.optimizer.step()
            if way == "after the step":
                clip_grad_norm_(loop.model.parameters(), 0)

    assert findings_of(program, level) == []
