"""Steps whose work is overwritten, or that a negative rate takes back."""

import copy
import io
import itertools
import math

import pytest
import torch
from support import Loop, assert_located, collected, findings_of, silent_finding_of
from torch import nn

import workbench

OVERWRITES, overwrite = collected()
CORRECT, correct = collected()


@overwrite
def xavier(layer, start):
    nn.init.xavier_uniform_(layer.weight)  # @cause


@overwrite
def kaiming(layer, start):
    nn.init.kaiming_uniform_(layer.weight)  # @cause


@overwrite
def orthogonal(layer, start):
    nn.init.orthogonal_(layer.weight)  # @cause


@overwrite
def reset(layer, start):
    layer.reset_parameters()  # @cause


@overwrite
def loaded(layer, start):
    layer.load_state_dict(start)  # @cause


@overwrite
def copied(layer, start):
    layer.weight.data.copy_(start["weight"])  # @cause


@overwrite
def assigned_by_a_slice(layer, start):
    layer.weight.data[:] = start["weight"]  # @cause


@overwrite
def replaced(layer, start):
    layer.weight.data = torch.randn_like(layer.weight)  # @cause


def run(before_a_step, steps=8, in_forward=True, **options):
    """It is called as the first layer's `forward` starts, or else by the loop."""
    loop, counter = Loop(**options), itertools.count()
    layer = loop.model[0]
    start, forward = copy.deepcopy(layer.state_dict()), layer.forward

    def call(x):
        before_a_step(layer, start, next(counter))
        return forward(x)

    if in_forward:
        layer.forward = call
    for step in range(steps):
        if not in_forward:
            before_a_step(layer, start, step)
        loop.run(1)
    return loop


@pytest.mark.parametrize("write", OVERWRITES)
def test_a_weight_that_is_set_at_every_step(write, level):
    with workbench.trace(level) as trace:
        loop = run(lambda layer, start, _: write(layer, start))
    (finding,) = trace.findings
    assert_located(finding, "lost-update")
    assert "0.weight" in finding.message and "2.weight" not in finding.message
    assert trace.why(loop.model[0].weight).verdict == "lost"
    assert trace.why(loop.model[2].weight).verdict == "learning"


@pytest.mark.parametrize("write", OVERWRITES)
def test_both_pieces_of_advice_end_it(write):
    def once(layer, start, step):
        if step == 0:
            write(layer, start)

    def frozen(layer, start, _):
        write(layer.requires_grad_(False), start)

    assert findings_of(lambda: run(once)) == findings_of(lambda: run(frozen)) == []


@pytest.mark.parametrize("options", [{"fused": True}, {"foreach": True}])
def test_whichever_way_the_optimizer_writes(options, level):
    def program():
        run(lambda layer, start, _: copied(layer, start), optimizer=torch.optim.Adam, **options)

    assert_located(silent_finding_of(program, level), "lost-update")


def test_it_is_found_late_in_a_run_and_withdrawn_if_it_stops():
    def between(first, last):
        return lambda: run(lambda *given: first <= given[2] < last and loaded(*given[:2]), 50)

    assert_located(silent_finding_of(between(45, 50), "light"), "lost-update")
    assert findings_of(between(0, 20), "light") == []


def test_it_is_withdrawn_once_the_updates_are_read():
    def adapts_from_step_6(layer, start, step):
        if step >= 6:
            layer.weight.sum(), layer.bias.sum()
        loaded(layer, start)

    assert findings_of(lambda: run(adapts_from_step_6, 20)) == []


@correct
def reptile(layer, start):
    for name, value in layer.state_dict().items():
        start[name].lerp_(value, 0.5)
    layer.load_state_dict(start)


@correct
def a_prediction_after_each_step(layer, start):
    with torch.no_grad():
        layer(torch.ones(4))
    layer.load_state_dict(start)


@correct
def each_result_saved(layer, start):
    torch.save(layer.state_dict(), io.BytesIO())
    layer.load_state_dict(start)


@correct
def each_module_pickled(layer, start):
    torch.save(layer, io.BytesIO())
    layer.load_state_dict(start)


@correct
def each_result_kept_by_an_alias(layer, start):
    vars(layer).setdefault("results", []).append(layer.weight.data)
    layer.weight.data = start["weight"].clone()


@correct
def swapped_out_and_back(layer, start):
    own, layer.weight.data = layer.weight.data, start["weight"].clone()
    layer(torch.ones(4))
    layer.weight.data = own.clone()


@correct
def read_through_numpy(layer, start):
    if not hasattr(layer, "arrays"):
        layer.arrays = [each.detach().cpu().numpy() for each in layer.parameters()]
    layer.results = [each.copy() for each in layer.arrays]
    layer.load_state_dict(start)


@correct
def only_the_gradients_are_wanted(layer, start):
    layer.results = [each.grad for each in layer.parameters()]
    layer.load_state_dict(start)


@correct
def projected(layer, start):
    layer.weight.data = layer.weight.data.clamp(-1, 1)


@correct
def a_padding_row(layer, start):
    layer.weight.data[0] = 0
    layer.weight.data[1].copy_(start["weight"][1])


@correct
def a_bias_held_at_zero(layer, start):
    nn.init.constant_(layer.bias, 0)


@correct
def moved_at_every_step(layer, start):
    layer.double().float()


@pytest.mark.parametrize("write", CORRECT)
def test_what_keeps_or_reads_an_update_draws_nothing(write, level):
    def program():
        loop = Loop(nn.Linear(4, 2))
        start = copy.deepcopy(loop.model.state_dict())
        for _ in range(8):
            write(loop.model, start)
            loop.run(1)

    assert findings_of(program, level) == []


@pytest.mark.parametrize("write", [loaded, copied, replaced])
def test_a_part_that_the_loop_puts_back_is_meant_but_not_the_whole(write, level):
    def part():
        run(lambda layer, start, _: write(layer, start), in_forward=False)

    def whole():
        loop = Loop(nn.Linear(4, 2, bias=False))
        start = copy.deepcopy(loop.model.state_dict())
        for _ in range(8):
            write(loop.model, start)
            loop.run(1)

    assert findings_of(part, level) == []
    assert_located(silent_finding_of(whole, level), "lost-update")


def test_a_whole_model_that_is_held_at_one_number():
    def program():
        loop = Loop(nn.Linear(4, 2, bias=False))
        for _ in range(6):
            nn.init.constant_(loop.model.weight, 0.5)  # @cause
            loop.run(1)

    assert_located(silent_finding_of(program), "lost-update")


@pytest.mark.parametrize("is_reversed", [True, False])
def test_why_tells_of_a_target_network_that_is_copied_the_wrong_way(is_reversed, level):
    with workbench.trace(level) as trace:
        loop = Loop()
        target = copy.deepcopy(loop.model)
        to, source = (loop.model, target) if is_reversed else (target, loop.model)
        for _ in range(5):
            loop.run(4)
            to.load_state_dict(source.state_dict())
    told = trace.why(loop.model[0].weight)
    assert (trace.findings, told.verdict) == ([], "learning")
    assert any("undoes the steps" in note for note in told.notes) is is_reversed


def test_why_does_not_say_so_of_weights_that_come_from_training():
    with workbench.trace() as trace:
        loop = run(lambda layer, start, _: reptile(layer, start), in_forward=False)
    assert trace.why(loop.model[0].weight).certain


def scheduled(*factors, steps=30):
    """One factor for each group."""
    model = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 2))
    groups = [{"params": model[0].parameters()}, {"params": model[1].parameters()}]
    loop = Loop(model, groups, lr=0.01)
    schedule = torch.optim.lr_scheduler.LambdaLR(loop.optimizer, [*factors, *factors][:2])
    for _ in range(steps):
        loop.run(1)
        schedule.step()
    return loop


PAST_THEIR_END = {
    "linear": lambda step: 1 - step / 20,
    "never at 0": lambda step: 1 - step / 19.5,
    "by epoch": lambda step: 1 - step // 5 / 4,
    "with a warm-up": lambda step: min((step + 1) / 5, (20 - step) / 15),
    "a bare cosine": lambda step: math.cos(math.pi * step / 40),
    "quadratic": lambda step: 1 - (step / 20) ** 2,
}


@pytest.mark.parametrize("name", PAST_THEIR_END)
def test_a_schedule_that_runs_past_its_end(name, level):
    factor = PAST_THEIR_END[name]
    with workbench.trace(level) as trace:
        loop = scheduled(factor)
    (finding,) = trace.findings
    assert finding.kind == "unapplied-gradient" and "below 0, so" in finding.message
    assert "optimizer.step()" in finding.cause.source
    assert trace.why(loop.model[0].weight).verdict == "unapplied"
    assert findings_of(lambda: scheduled(lambda step: max(0, factor(step))), level) == []


def test_only_the_group_that_went_below_is_named():
    with workbench.trace() as trace:
        loop = scheduled(lambda _: 1, PAST_THEIR_END["linear"])
    assert "in 1 of its groups" in trace.findings[0].message
    assert [trace.why(layer).verdict for layer in loop.model] == ["learning", "unapplied"]


MEANT = {
    "ascent": lambda step: -1,
    "ascent with a warm-up": lambda step: -step / 30,
    "flipped": lambda step: 1 if step < 15 else -1,
    "flipped while it decays": lambda step: 0.95**step * (1 if step < 15 else -1),
    "flipped after halving": lambda step: 1 if step < 5 else 0.5 if step < 10 else -0.5,
    "one step too many": lambda step: 1 - step / 28,
    "a rounding error": lambda step: max(1 - step / 20, -1e-16),
}


@pytest.mark.parametrize("name", MEANT)
def test_a_negative_rate_that_is_meant_or_harmless_is_only_told_by_why(name):
    with workbench.trace() as trace:
        loop = scheduled(MEANT[name])
    assert trace.findings == []
    assert "raise the loss" in " ".join(trace.why(loop.model[0].weight).notes)
