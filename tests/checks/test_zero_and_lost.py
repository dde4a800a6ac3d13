import itertools

import pytest
import torch
import torch.nn.functional as F
from support import Loop, assert_located, findings_of, silent_finding_of, train
from torch import nn
from torch.utils.checkpoint import checkpoint

import workbench


class Branch(nn.Module):
    """A layer that learns, beside one whose result goes through `gate`."""

    def __init__(self, gate):
        super().__init__()
        self.direct, self.inner, self.outer = nn.Linear(4, 2), nn.Linear(4, 4), nn.Linear(4, 2)
        self.gate = gate

    def forward(self, x):
        return self.direct(x) + self.outer(self.gate(self.inner(x)))


GATES = {
    "no input above zero": lambda x: F.relu(x - 100),  # @cause
    "beyond its limits": lambda x: x.clamp(50, 60) / 50,  # @cause
    "multiplies by zero": lambda x: x * (1 // 2),  # @cause
    "same result": lambda x: x.unsqueeze(-1).softmax(-1).squeeze(-1),  # @cause
    "derivative of zero": lambda x: torch.tanh(x + 100),  # @cause
}


@pytest.mark.parametrize("words", GATES)
def test_the_op_where_the_gradient_dies(words):
    finding = silent_finding_of(lambda: Loop(Branch(GATES[words])).run())
    assert_located(finding, "zero-gradient")
    assert words in finding.evidence[0].detail
    assert "inner.weight and inner.bias" in finding.message


def test_a_layer_norm_over_one_element():
    def program(width):
        layer = nn.LayerNorm(width)
        nn.init.constant_(layer.weight, width == 1)  # A weight of zero moves, and so lets go.
        return Loop(nn.Sequential(nn.Linear(4, width), layer, nn.Linear(width, 2))).run()

    finding = silent_finding_of(lambda: program(1))
    assert finding.kind == "zero-gradient" and "over one element" in finding.fix.message
    assert findings_of(lambda: program(3)) == []


def old_policy(score, fixed):
    ratio = (score() - fixed(score())).exp()  # @cause
    return -torch.min(ratio, ratio.clamp(0.8, 1.2)).mean()


def the_same_tensor(score, fixed):
    own = score()
    return -(own - fixed(own)).exp().mean()  # @cause


def reference_model(score, fixed):
    own, reference = score(), fixed(score())
    margin = (own[:, 0] - own[:, 1]) - (reference[:, 0] - reference[:, 1])  # @cause
    return -F.logsigmoid(margin).mean()


def mean_of_one(score, fixed):
    advantage = score()[:, :1]
    value = 1 + advantage
    return (value - fixed(advantage.mean(1, keepdim=True))).square().mean()  # @cause


@pytest.mark.parametrize("loss_of", [old_policy, the_same_tensor, reference_model, mean_of_one])
@pytest.mark.parametrize("level", ["light", "full"])
def test_gradients_that_cancel(loss_of, level, readings):
    actor, critic, x = (
        nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 2)),
        nn.Linear(4, 1),
        torch.rand(8, 4),
    )

    def program(fixed):
        parameters = [*actor.parameters(), *critic.parameters()]
        train(lambda: loss_of(lambda: actor(x), fixed) + critic(x).square().mean(), parameters, 6)

    with workbench.trace(level) as trace:
        program(lambda tensor: tensor)
    (finding,) = trace.findings
    assert_located(finding, "zero-gradient")
    assert "cancel" in finding.evidence[0].detail and "`.detach()`" in finding.fix.message
    assert "@cause" in trace.why(actor[0].weight).cause.source
    assert findings_of(lambda: program(torch.detach), level) == [] and actor[0].weight.grad.any()


def a_shared_bias(model, x):
    bias = model["table"](torch.arange(8))
    return F.logsigmoid((model["a"](x) + bias) - (model["b"](x) + bias)).mean()


def a_difference_of_scores(model, x):
    scores = model["a"](x) + model["b"](x) + model["table"].weight
    return F.logsigmoid(scores[:4] - scores[4:]).mean()


def a_term_that_only_joins_the_graph(model, x):
    unused = model["b"](x).sum()
    return (model["a"](x) + model["table"].weight).square().mean() + (unused - unused)


def a_hook_that_masks(model, x):
    hidden = model["b"](x)
    hidden.register_hook(lambda grad: grad * 0)
    return (model["a"](x) + model["table"].weight + hidden.sin() + hidden).square().mean()


@pytest.mark.parametrize(
    "loss_of",
    [a_shared_bias, a_difference_of_scores, a_term_that_only_joins_the_graph, a_hook_that_masks],
)
def test_what_cancels_by_design_draws_nothing(loss_of):
    layers = {"a": nn.Linear(4, 1), "b": nn.Linear(4, 1), "table": nn.Embedding(8, 1)}
    model, x = nn.ModuleDict(layers), torch.rand(8, 4)
    assert findings_of(lambda: train(lambda: loss_of(model, x), model.parameters(), 6)) == []


def dead(x):
    return F.relu(x - 100)  # @cause


def never_true(x):
    return x > 100  # @cause


def rounded_down(x):
    return x.sigmoid().long()  # @cause


def killed_in_place(x):
    return (x - 100).relu_()  # @cause


def attends(x):
    query, key = x[None], dead(x)[None]
    return F.scaled_dot_product_attention(query, key, torch.eye(8, 4)[None])[0]


def again(function, x):
    return checkpoint(function, x, use_reentrant=True)


STARVED = {
    "square": lambda x: dead(x).square(),
    "gate": lambda x: F.silu(dead(x)) * F.layer_norm(dead(x), (4,)),
    "second relu": lambda x: F.relu(dead(x) @ torch.ones(4, 4)),
    "attention": attends,
    "in place": lambda x: killed_in_place(x).square(),
    "checkpoint": lambda x: checkpoint(lambda x: dead(x).square(), x, use_reentrant=False),
    "reentrant": lambda x: again(lambda x: dead(x).square(), x),
    "between reentrant ones": lambda x: again(torch.square, again(dead, again(torch.sin, x))),
    "before reentrant ones": lambda x: again(torch.sin, again(torch.square, dead(x))),
    "nested reentrant ones": lambda x: again(lambda y: again(dead, y.sin()), x),
    "mask": lambda x: x * never_true(x).float().view(8, 4),
    "cast": lambda x: x * rounded_down(x),
}


@pytest.mark.parametrize("level", ["light", "full"])
@pytest.mark.parametrize("name", STARVED)
def test_an_op_that_is_given_only_zeros_is_not_the_cause(name, level):
    with workbench.trace(level) as trace:
        loop = Loop(Branch(STARVED[name])).run()
    (finding,) = trace.findings
    assert_located(finding, "zero-gradient")
    assert finding.fix.place == finding.cause
    assert "@cause" in trace.why(loop.model.inner.weight).cause.source


def by_a_mask(scores, keep):
    return scores.masked_fill(~keep, 0)  # @cause


def by_where(scores, keep):
    return torch.where(keep, scores, 0.5)  # @cause


def by_an_index(scores, keep):
    return scores[keep]  # @cause


def by_a_write(scores, keep):
    scores[~keep] = 0  # @cause
    return scores


@pytest.mark.parametrize("select", [by_a_mask, by_where, by_an_index, by_a_write])
def test_a_selection_that_keeps_nothing_of_a_whole_model(select, level):
    def program(is_inverted, has_another_term=False):
        model, other = nn.Linear(4, 2), nn.Linear(4, 2)
        optimizer = torch.optim.SGD([*model.parameters(), *other.parameters()], lr=0.01)
        for _ in range(8):
            x, keep = torch.randn(8, 4), torch.full((8, 2), not is_inverted)
            optimizer.zero_grad()
            scores = model(x) + (0 if has_another_term else other(x))
            loss = (select(scores, keep) - 1).square().sum()
            (loss + other(x).sum() if has_another_term else loss).backward()
            optimizer.step()

    finding = silent_finding_of(lambda: program(True), level)
    assert_located(finding, "zero-gradient")
    assert "inverted or empty" in finding.fix.message
    assert findings_of(lambda: program(False), level) == []
    assert findings_of(lambda: program(True, has_another_term=True), level) == []


def test_a_squared_relu_that_dies_late():
    def program():
        relu = lambda x: F.relu(x)  # noqa: E731  @cause
        loop = Loop(Branch(lambda x: relu(x).square())).run(20)
        loop.model.inner.bias.data.fill_(-100)
        loop.run(10)

    assert_located(silent_finding_of(program), "zero-gradient")


def test_a_mask_of_zeros_is_not_blamed_for_attention_over_one_key():
    def attend(x):
        mask = (x[:, :1, None] > 100).float()
        query, value = x[:, None], torch.ones(8, 1, 4)
        return F.scaled_dot_product_attention(query, query, value, mask)[:, 0]  # @cause

    assert_located(silent_finding_of(lambda: Loop(Branch(attend)).run()), "zero-gradient")


def test_an_op_that_the_gradient_gets_round_is_not_blamed():
    def program():
        loop = Loop(Branch(GATES["multiplies by zero"]))
        loop.loss = lambda: ((y := loop.model(loop.x)) + y.clamp(50, 60) / 50).square().mean()
        loop.run()

    assert_located(silent_finding_of(program), "zero-gradient")


def low_rank(first, second, steps=6):
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.direct = nn.Linear(4, 2)
            self.down, self.up = nn.Parameter(first(4, 3)), nn.Parameter(second(3, 2))

        def forward(self, x):
            narrow = x @ self.down
            return self.direct(x) + narrow @ self.up  # @cause

    Loop(Model()).run(steps)


def test_two_factors_that_start_at_zero_and_the_advice():
    finding = silent_finding_of(lambda: low_rank(torch.zeros, torch.zeros))
    assert_located(finding, "zero-gradient")
    assert "Start one of them at random" in finding.fix.message
    assert not findings_of(lambda: low_rank(torch.randn, torch.zeros))
    assert not findings_of(lambda: low_rank(torch.zeros, torch.randn))


def test_a_relu_that_dies_late():
    def program():
        loop = Loop(Branch(lambda x: F.relu(x))).run(20)  # @cause
        loop.model.inner.bias.data.fill_(-100)
        loop.run(10)

    finding = silent_finding_of(program)
    assert_located(finding, "zero-gradient")
    assert "has become zero" in finding.message


def test_a_gradient_that_comes_later_withdraws_it():
    def program():
        loop = Loop(Branch(lambda x: x * 0)).run()
        loop.model.gate = lambda x: x
        loop.run(1)

    assert not findings_of(program)


@pytest.mark.parametrize(
    "loss_of",
    [
        lambda a, b: a.square().mean() + 0.0 * b.square().mean(),
        lambda a, b: torch.where(a > 100, b, a).square().mean(),
        lambda a, b: a.square().mean() + (b[0] - b[1]).square().sum(),
        lambda a, b: a.square().mean() + b[:0].sum(),
        lambda a, b: (a.square() + 0.0 * b.square()).mean(),
        lambda a, b: a.square().mean() + (b.square() * torch.zeros(8, 1)).sum() / 8,
        lambda a, b: a.square().mean() + F.relu(b - 100).mean(),
        lambda a, b: a.square().mean() + F.relu(b - 100).square().mean(),
    ],
    ids=[
        "weight",
        "branch",
        "bias",
        "empty part",
        "weight per sample",
        "mask",
        "penalty",
        "squared",
    ],
)
def test_zeros_that_are_often_meant(loss_of):
    def program():
        loop = Loop(nn.ModuleList([nn.Linear(4, 2), nn.Linear(4, 2)]))
        loop.loss = lambda: loss_of(*(each(loop.x) for each in loop.model))
        loop.run()

    assert not findings_of(program)


@pytest.mark.parametrize("turns", [1, 3])
def test_a_first_state_of_zeros_and_one_that_is_never_carried_on(turns):
    class Model(nn.ModuleList):
        def forward(self, x):
            state = torch.zeros(8, 2)
            return sum((self[0](x) + self[1](state)).tanh() for _ in range(turns))

    findings = findings_of(lambda: Loop(Model([nn.Linear(4, 2), nn.Linear(2, 2)])).run())
    assert len(findings) == (turns > 1)


def test_updates_that_round_away_early_in_a_warm_up():
    def program():
        loop = Loop(nn.Linear(4, 2).bfloat16())
        loop.x = loop.x.bfloat16()
        schedule = torch.optim.lr_scheduler.LambdaLR(loop.optimizer, lambda step: step / 5000)
        for _ in range(8):
            loop.run(1)
            schedule.step()

    assert not findings_of(program)


def test_a_hinge_that_is_met():
    def program():
        loop = Loop(nn.Linear(4, 1))
        loop.loss = lambda: F.relu(1 - loop.model(loop.x)).mean()
        loop.run(80)
        assert loop.loss() == 0

    assert not findings_of(program)


def norm_layer(dtype, rate, step=None, steps=6):
    model = nn.LayerNorm(32, bias=False).to(dtype)
    optimizer = torch.optim.Adam(model.parameters(), lr=rate)
    x, y = torch.randn(2, 8, 32)
    for _ in range(steps):
        model.zero_grad()
        with torch.autocast("cpu", torch.bfloat16):
            F.mse_loss(model(x.to(dtype)).float(), y).backward()
        if step:
            step(model.weight)
        else:
            optimizer.step()  # @cause
    return model


def test_updates_that_round_away_and_the_advice():
    finding = silent_finding_of(lambda: norm_layer(torch.bfloat16, 1e-4))
    assert_located(finding, "lost-update")
    assert ".to(dtype)" in finding.fix.place.source
    assert (norm_layer(torch.bfloat16, 1e-4).weight == 1).all()
    assert (norm_layer(torch.float32, 1e-4).weight != 1).all()
    assert not findings_of(lambda: norm_layer(torch.float32, 1e-4))
    assert not findings_of(lambda: norm_layer(torch.bfloat16, 2e-2))


@torch.no_grad()
def plain_update(weight):
    weight -= 1e-4 * weight.grad  # @cause


def test_a_hand_written_update_that_rounds_away():
    finding = silent_finding_of(lambda: norm_layer(torch.bfloat16, 0, plain_update))
    assert_located(finding, "lost-update")


def test_an_update_that_keeps_what_was_rounded_off():
    rest = torch.zeros(32)

    @torch.no_grad()
    def kahan(weight):
        rest.add_(weight.grad, alpha=-1e-4)
        before = weight.float()
        weight.add_(rest)
        rest.add_(before - weight.float())

    assert not findings_of(lambda: norm_layer(torch.bfloat16, 0, kahan))


@pytest.mark.parametrize("is_scaled", [False, True])
def test_gradients_that_underflow_and_the_advice(is_scaled):
    def program():
        weight, scaler = (
            nn.Parameter(torch.ones(64)),
            torch.amp.GradScaler("cpu", enabled=is_scaled),
        )
        optimizer = torch.optim.Adam([weight], eps=1e-15)
        for _ in range(5):
            optimizer.zero_grad()
            scaler.scale((weight.half().float() * 1e-9).sum()).backward()
            scaler.step(optimizer)  # @cause
            scaler.update()
        assert (weight != 1).all() == is_scaled

    findings = findings_of(program)
    assert [(each.kind, "@cause" in each.cause.source) for each in findings] == (
        [] if is_scaled else [("lost-update", True)]
    )


@pytest.mark.parametrize("level", ["light", "full"])
@pytest.mark.parametrize(("period", "count"), [(2, 5), (2, 12), (3, 5), (4, 3), (4, 12)])
def test_a_branch_that_is_dropped_now_and_then_is_not_to_blame(period, count, level):
    """The bias cancels out."""
    weight, bias, head = (torch.ones(1, requires_grad=True) for _ in range(3))
    x, steps = torch.tensor([[1.0], [3.0]]), itertools.count(1)

    def loss():
        hidden = x * weight + bias
        kept = torch.full((2, 1), float(next(steps) % period != period - 1))
        return ((hidden - hidden.mean(0)) * kept + head * x).square().sum()

    with workbench.trace(level) as trace:
        train(loss, [weight, bias, head], steps=count)
    assert trace.findings == []
    assert "of mul" not in repr(trace.why(bias))


@pytest.mark.parametrize(("count", "dead"), [(2, [0]), (2, [0, 1]), (12, [5]), (3, [])])
def test_models_that_take_turns_at_one_backward_call(count, dead, level):
    def program():
        loops = [
            Loop(nn.Sequential(nn.Linear(4, 4), nn.ReLU(), nn.Linear(4, 2))) for _ in range(count)
        ]
        for index in dead:
            nn.init.constant_(loops[index].model[0].bias, -50)
        for _ in range(8):
            for loop in loops:
                loop.run(1)

    findings = findings_of(program, level)
    assert [each.kind for each in findings] == ["zero-gradient"] * bool(dead)
    assert all("no input above zero" in each.evidence[0].detail for each in findings)


@pytest.mark.parametrize("kind", [torch.nn.LSTM, torch.nn.GRU])
@pytest.mark.parametrize("given", [torch.zeros(3, 2, 4), torch.ones(1, 2, 4)])
def test_an_lstm_or_gru_fed_zeros_or_one_step_has_picked_no_wrong_state(kind, given, level):
    rnn = kind(4, 4, 2)

    def loss():
        state = rnn(given)[1]
        return (state[0] if kind is torch.nn.LSTM else state)[-1].square().sum()

    assert findings_of(lambda: train(loss, rnn.parameters(), steps=12), level) == []
