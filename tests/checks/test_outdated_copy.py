import pytest
import torch
import torch.nn.functional as F
from support import Loop, assert_located, evidence, findings_of, silent_finding_of
from torch import nn
from torch.nn.utils import prune

import workbench

KIND = "lost-update"
X, Y = torch.randn(8, 4), torch.randn(8, 2)
LEVELS = pytest.mark.parametrize("level", ["light", "full"])
COPIES = {
    "a product": lambda w: w * 2,  # @cause
    "a join": lambda w: torch.cat([w[:1], w[1:]]),  # @cause
    "a cast": lambda w: w.double().float(),  # @cause
    "a view of a copy": lambda w: w.t().clone().t(),  # @cause
    "a constraint": lambda w: w.softmax(1),  # @cause
}
VIEWS = {"a slice": lambda w: w[:, :], "two views": lambda w: w.t().t(), "itself": lambda w: w}


def train(derive, every=0, steps=12, between=lambda weight, kept: None, **options):
    """The value is computed anew at every so many steps, or never."""
    weight, bias = nn.Parameter(torch.randn(2, 4)), nn.Parameter(torch.zeros(2))
    optimizer = torch.optim.SGD([weight, bias], lr=0.05, **options)
    for step in range(steps):
        if step % (every or steps) == 0:
            kept = derive(weight)
        optimizer.zero_grad()
        F.mse_loss(F.linear(X, kept, bias), Y).backward(retain_graph=True)  # @used
        optimizer.step()
        between(weight, kept)
    return weight, bias


@LEVELS
@pytest.mark.parametrize("fused", [False, True])
@pytest.mark.parametrize("name", COPIES)
def test_the_line_that_computes_it_once_is_named(name, fused, level):
    with workbench.trace(level) as trace:
        weight, bias = train(COPIES[name], fused=fused)
    (finding,) = trace.findings
    assert_located(finding, KIND)
    assert "@used" in evidence(finding, "used").place.source
    assert (trace.why(weight).verdict, trace.why(bias).verdict) == ("lost", "learning")
    assert findings_of(lambda: train(COPIES[name], every=1, fused=fused), level) == []


def test_it_is_found_among_routine_steps(routine):
    assert_located(silent_finding_of(lambda: train(COPIES["a join"]), "light"), KIND)


@LEVELS
@pytest.mark.parametrize("fused", [False, True])
@pytest.mark.parametrize("name", VIEWS)
def test_a_view_has_the_updates(name, fused, level):
    assert findings_of(lambda: train(VIEWS[name], fused=fused), level) == []


@LEVELS
@pytest.mark.parametrize("steps", [11, 27])
def test_a_value_that_each_epoch_computes_anew_is_meant(steps, level):
    assert findings_of(lambda: train(COPIES["a product"], 10, steps), level) == []


@pytest.mark.parametrize(
    "refresh",
    [
        lambda weight, kept: kept.data.copy_(weight.data.sign()),
        lambda weight, kept: setattr(kept, "data", weight.data.sign()),
    ],
)
def test_a_straight_through_copy_whose_values_are_refreshed(refresh, level):
    assert findings_of(lambda: train(torch.clone, between=refresh), level) == []


def test_one_value_for_the_passes_of_each_step(level):
    def program():
        weight = nn.Parameter(torch.randn(2, 4))
        optimizer = torch.optim.SGD([weight], lr=0.01)
        for _ in range(6):
            optimizer.zero_grad()
            kept = weight * 2
            for part in X.split(2):
                F.linear(part, kept).square().mean().backward(retain_graph=True)
            optimizer.step()

    assert findings_of(program, level) == []


@pytest.mark.parametrize("is_outer_first", [True, False])
def test_a_value_that_is_computed_after_each_step_of_a_slower_optimizer(is_outer_first, level):
    def program():
        loop, mixture = Loop(), nn.Parameter(torch.zeros(2))
        outer = torch.optim.SGD([mixture], lr=0.01)
        for _ in range(9):
            shares = mixture.softmax(0)
            outer.zero_grad()
            for turn in range(4):
                loop.optimizer.zero_grad()
                F.mse_loss(loop.model(X) * shares, Y).backward(retain_graph=True)
                stepping = [loop.optimizer, *[outer] * (turn == 3)]
                for each in reversed(stepping) if is_outer_first else stepping:
                    each.step()

    assert findings_of(program, level) == []


def test_a_weight_that_is_also_used_as_it_is_now(level):
    def program():
        loop = Loop()
        first = loop.model[0].weight * 1
        for _ in range(6):
            loop.optimizer.zero_grad()
            (loop.loss() + first.sum()).backward(retain_graph=True)
            loop.optimizer.step()

    assert findings_of(program, level) == []


@LEVELS
def test_a_whole_loss_that_is_computed_before_the_loop(level):
    def program():
        weight = nn.Parameter(torch.ones(4))
        scores = X @ weight  # @cause
        loss = scores.square().mean()  # @kept
        for _ in range(5):
            loss.backward(retain_graph=True)
            weight.data -= 0.1 * weight.grad
            weight.grad = None

    finding = silent_finding_of(program, level)
    assert_located(finding, KIND)
    assert "@kept" in evidence(finding, "kept").place.source


def test_a_value_from_before_the_trace():
    weight = nn.Parameter(torch.ones(2, 4))
    optimizer = torch.optim.SGD([weight], lr=0.01, fused=True)

    def program(kept):
        for _ in range(5):
            optimizer.zero_grad()
            F.mse_loss(F.linear(X, kept), Y).backward(retain_graph=True)
            optimizer.step()

    copy, view = weight + 1, weight[:]
    finding = silent_finding_of(lambda: program(copy))
    assert (finding.kind, finding.certain, finding.cause) == (KIND, False, None)
    assert findings_of(lambda: program(view)) == []


def test_a_pruned_weight_that_is_read_without_its_hook():
    def program(is_called):
        layer = prune.l1_unstructured(nn.Linear(4, 2, bias=False), "weight", 0.5)
        optimizer = torch.optim.SGD(layer.parameters(), lr=0.01)
        for _ in range(5):
            optimizer.zero_grad()
            scores = layer(X) if is_called else F.linear(X, layer.weight)  # @used
            F.mse_loss(scores, Y).backward(retain_graph=True)
            optimizer.step()

    fix = silent_finding_of(lambda: program(False)).fix
    assert "Call the module itself" in fix.message and "@used" in fix.place.source
    assert findings_of(lambda: program(True)) == []


def losses_of(loop, steps=6):
    losses = []
    for _ in range(steps):
        loop.optimizer.zero_grad()
        with torch.autocast(X.device.type, torch.bfloat16):
            loss = loop.loss()
        loss.backward()
        loop.optimizer.step()
        losses.append(loss.item())
    return losses


def in_a_block(loop, **options):
    with torch.autocast(X.device.type, torch.bfloat16, **options):  # @cause
        return losses_of(loop)


@torch.autocast(X.device.type, torch.bfloat16)  # @cause
def under_a_decorator(loop):
    return losses_of(loop)


@LEVELS
@pytest.mark.parametrize("epoch", [in_a_block, under_a_decorator])
def test_a_loop_inside_autocast(epoch, level):
    with workbench.trace(level) as trace:
        loop = Loop()
        epochs = [epoch(loop) for _ in range(2)]
    assert [len(set(losses)) for losses in epochs] == [1, 1]
    (finding,) = trace.findings
    assert_located(finding, KIND)
    assert len(finding.parameters) == 4


@LEVELS
@pytest.mark.parametrize("epoch", [losses_of, lambda loop: in_a_block(loop, cache_enabled=False)])
def test_both_pieces_of_advice_on_autocast_make_it_learn(epoch, level):
    with workbench.trace(level) as trace:
        losses = epoch(Loop())
    assert trace.findings == [] and len(set(losses)) == len(losses)


def test_a_block_that_is_entered_late_in_a_run():
    def program():
        loop = Loop(lr=0.01).run(70)
        loop.x = loop.x.flip(0)  # Other tests have run the block's lines, so this one is new.
        in_a_block(loop)

    assert_located(silent_finding_of(program, "light"), KIND)


def test_a_spot_check_finds_it_where_no_line_is_new():
    def program():
        loop = Loop(lr=0.01)
        losses_of(loop, 520)
        with torch.autocast(X.device.type, torch.bfloat16):  # @cause
            losses_of(loop, 260)

    assert_located(silent_finding_of(program, "light"), KIND)
