from functools import partial

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from support import Loop, assert_located, evidence, findings_of
from torch import nn

KIND = "exploding-gradient"


def train(rate=0.01, batch_size=1.0, divisor=1.0, offset=1.0, at=20):
    """The odd values are those of one late step. It stops there, before they can spread."""
    model = nn.Sequential(nn.Linear(4, 8), nn.Dropout(0.1), nn.Linear(8, 2))
    optimizer = torch.optim.SGD(model.parameters(), lr=rate)
    for step in range(at + 1):
        size, by, plus = (batch_size, divisor, offset) if step == at else (1.0, 1.0, 1.0)
        optimizer.zero_grad()
        scores = model(torch.randn(8, 4) * size)  # @batch
        scaled = scores / by  # @result
        root = (scores - scores.detach() + plus).sqrt()  # @gradient
        (F.mse_loss(scaled, torch.ones(8, 2)) + root.mean()).backward()
        optimizer.step()  # @cause


@pytest.mark.parametrize("level", ["light", "full"])
@pytest.mark.parametrize(
    ("options", "mark"),
    [
        ({"batch_size": 1e4}, "@batch"),
        ({"divisor": 1e-4}, "@result"),
        ({"offset": 1e-20}, "@gradient"),
        ({"rate": 1e12, "at": 2}, "@cause"),
        ({"rate": 1.0}, "@cause"),
    ],
)
def test_what_leapt_first(options, mark, level, readings):
    first, *others = findings_of(lambda: train(**options), level)
    assert (first.kind, first.certain) == (KIND, True), first
    assert mark in first.cause.source, first
    assert all(each.severity == "note" for each in others)


def test_steady_growth_and_the_advice():
    def program(rate):
        weight = torch.ones(1, requires_grad=True)
        optimizer = torch.optim.SGD([weight], lr=rate)
        for _ in range(200):
            optimizer.zero_grad()
            weight.square().sum().backward()
            optimizer.step()  # @cause

    (finding,) = findings_of(lambda: program(1.05), "light")
    assert_located(finding, KIND)
    assert finding.fix.message.startswith("Lower the learning rate")
    assert not findings_of(lambda: program(0.5), "light")


@pytest.mark.parametrize("level", ["light", "full"])
@pytest.mark.parametrize("keeps_the_loss", [False, True])
def test_weights_that_are_replaced_through_data(level, keeps_the_loss):
    def program():
        model, kept = nn.Linear(1, 1), {}
        for _ in range(200):
            model.zero_grad()
            loss = model(torch.ones(1)).square()
            loss.backward()
            # The leaves' nodes then last from step to step, as they do in most loops.
            kept["loss"] = loss if keeps_the_loss else None
            del loss
            for weight in model.parameters():
                weight.data = weight.data - 0.55 * weight.grad  # @cause

    finding = findings_of(program, level)[0]
    assert_located(finding, KIND)
    assert finding.fix.message.startswith("Lower the learning rate")


def late_step(loss_of, after_backward=lambda model, size: None, steps=22, at=20):
    """`size` is 1, but a millionth in one late step."""
    model = nn.Sequential(nn.Linear(4, 8), nn.ReLU(), nn.Linear(8, 2))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    for step in range(steps):
        size = 1e-6 if step == at else 1.0
        optimizer.zero_grad()
        loss_of(model, size)
        after_backward(model, size)
        optimizer.step()


def normalised_rewards(model, size, eps=0.0):
    rewards = torch.randn(8) * size + 1
    advantages = rewards / (rewards.std() + eps)  # @cause
    (model(torch.randn(8, 4)).log_softmax(1)[:, 0] * advantages).mean().backward()


def an_inverse(model, size, eps=0.0):
    whitening = torch.linalg.inv(torch.eye(2) * (size + eps))  # @cause
    (model(torch.randn(8, 4)) @ whitening).square().mean().backward()


def a_starting_gradient(model, size, eps=0.0):
    scores = model(torch.randn(8, 4))
    gradient = scores.detach() / (size + eps)  # @cause
    scores.backward(gradient / 8)


@pytest.mark.parametrize("level", ["light", "full"])
@pytest.mark.parametrize("loss_of", [normalised_rewards, an_inverse, a_starting_gradient])
def test_a_call_with_no_graph_that_magnifies(loss_of, level, readings):
    first, *others = findings_of(lambda: late_step(loss_of, steps=21), level)
    assert_located(first, KIND, certain=False)
    assert "`eps`" in first.fix.message and not others
    assert not findings_of(lambda: late_step(partial(loss_of, eps=0.5)), level)


@pytest.mark.parametrize("level", ["light", "full"])
def test_an_outlier_and_what_follows_from_it(level, readings):
    def program():
        deviation = torch.randn(99, 4).std(0)

        def loss_of(model, size):
            x = torch.randn(8, 4) * (1 / size) / deviation
            model(x).square().mean().backward()  # @cause

        late_step(loss_of, steps=30)

    first, *others = findings_of(program, level)
    assert_located(first, KIND)
    assert [each.severity for each in others] == ["note", "note"]
    assert others[0].fix.message.startswith("Mend the earlier spike")


def from_numpy(*shape, times=1.0):
    return torch.from_numpy(np.ones(shape) * times).to(torch.get_default_device(), torch.float32)


def in_the_batch(model, size):
    scores = model(from_numpy(8, 4, times=1 / size))  # @cause
    scores.square().mean().backward()


def in_the_target(model, size):
    errors = model(from_numpy(8, 4)) - from_numpy(8, 2, times=1 / size)  # @cause
    errors.square().mean().backward()


def in_a_quotient(model, size):
    loss = (model(from_numpy(8, 4)) / size).square().mean()  # @cause
    loss.backward()


@pytest.mark.parametrize("level", ["light", "full"])
@pytest.mark.parametrize("loss_of", [in_the_batch, in_the_target, in_a_quotient])
@pytest.mark.parametrize("at", [6, 20], ids=["watched closely", "later"])
def test_a_batch_that_is_gone_when_the_pass_ends(loss_of, at, level, readings):
    (finding,) = findings_of(lambda: late_step(loss_of, steps=at + 1, at=at), level)
    assert_located(finding, KIND)


def assigned(weights, gradients, rate):
    for weight, gradient in zip(weights, gradients, strict=True):
        weight.grad = gradient
    torch.optim.SGD(weights, lr=rate).step()  # @cause


@torch.no_grad()
def subtracted(weights, gradients, rate):
    for weight, gradient in zip(weights, gradients, strict=True):
        weight -= rate * gradient  # @cause


@pytest.mark.parametrize("level", ["light", "full"])
@pytest.mark.parametrize("update", [assigned, subtracted])
def test_gradients_that_come_from_grad(update, level, readings):
    def program(rate, divisor=1.0):
        model = nn.Linear(1, 1)
        weights = list(model.parameters())
        for step in range(150):
            loss = (model(torch.ones(1)) - step % 2).square() / (divisor if step == 149 else 1)
            update(weights, torch.autograd.grad(loss, weights), rate)

    first, *others = findings_of(lambda: program(0.6), level)
    assert_located(first, KIND)
    assert all(each.severity == "note" for each in others)
    (late,) = findings_of(lambda: program(0.1, divisor=1e-6), level)
    assert late.kind == KIND and "divisor" in late.cause.source
    assert not findings_of(lambda: program(0.1), level)


@pytest.mark.parametrize("level", ["light", "full"])
@pytest.mark.parametrize("is_scaled", [True, False])
def test_two_stages_whose_passes_share_their_lines(is_scaled, level):
    def program():
        body, head = nn.Linear(4, 4), nn.Linear(4, 1)
        optimizer = torch.optim.SGD([*body.parameters(), *head.parameters()], 1e-6)
        scaler = torch.amp.GradScaler(body.bias.device.type, enabled=is_scaled)
        for _ in range(20):
            optimizer.zero_grad()
            hidden = body(torch.randn(8, 4))
            cut = hidden.detach().requires_grad_()
            for output in (scaler.scale(head(cut).square().mean()), hidden):
                start = cut.grad * (1 if is_scaled else 1e5) if output is hidden else None
                output.backward(start)
            scaler.step(optimizer)
            scaler.update()

    assert not findings_of(program, level)


def test_gradients_of_single_samples_after_training():
    def program():
        loop = Loop()
        loop.run()
        for size in (*[1.0] * 40, 1e6):
            loss = (loop.model(loop.x) - size).square().mean()
            torch.autograd.grad(loss, list(loop.model.parameters()))

    assert not findings_of(program)


def squares(model, size):
    model(torch.randn(8, 4)).square().mean().backward()


@pytest.mark.parametrize("level", ["light", "full"])
def test_a_line_that_magnifies_the_gradient_before_the_step(level):
    def rescale(model, size):
        model[2].weight.grad.div_(size**2)  # @cause

    first = findings_of(lambda: late_step(squares, rescale), level)[0]
    assert_located(first, KIND, certain=False)
    assert "learning rate" not in first.fix.message


@pytest.mark.parametrize("level", ["light", "full"])
def test_a_hook_is_suspected_if_the_replay_is_healthy(level):
    def loss_of(model, size):
        scores = model(torch.randn(8, 4))
        scores.register_hook(lambda gradient: gradient / size)  # @hook
        scores.square().mean().backward()

    (finding,) = findings_of(lambda: late_step(loss_of, steps=21), level)
    assert "@hook" in evidence(finding, "suspect").place.source and not finding.certain
    assert "learning rate" not in finding.fix.message


@pytest.mark.parametrize("level", ["light", "full"])
def test_a_model_that_is_wrapped_anew_at_each_step(level):
    def program():
        model = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 2))
        optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
        for step in range(21):
            optimizer.zero_grad()
            y = model[:2](torch.randn(8, 4) * (1e4 if step == 20 else 1))  # @cause
            y.square().mean().backward()
            optimizer.step()

    assert_located(findings_of(program, level)[0], KIND)


@pytest.mark.parametrize("width", [1, 300])
@pytest.mark.parametrize("margin", [12, 30])
def test_a_sample_that_a_trained_model_gets_wrong(width, margin, level):
    def program():
        weight = torch.tensor([1.0, -1.0], requires_grad=True)
        for score in (margin, margin + 1, margin, -4, margin):
            weight.grad = None
            logits = (weight - weight.detach()) * width + weight.detach() * score / 2
            F.cross_entropy(logits, torch.tensor(0)).backward()

    assert not findings_of(program, level)


def leaves_a_plateau():
    weights = torch.full((3,), 1e-3, requires_grad=True)
    optimizer = torch.optim.Adam([weights], lr=0.02)
    for _ in range(100):
        optimizer.zero_grad()
        (weights.prod() - 1).square().backward()
        optimizer.step()


def factors_that_start_small():
    factors = [(torch.randn(100, 5) * 1e-5).requires_grad_() for _ in range(2)]
    target, optimizer = torch.randn(100, 5) @ torch.randn(5, 100), torch.optim.Adam(factors, 0.05)
    for _ in range(60):
        optimizer.zero_grad()
        (factors[0] @ factors[1].T - target).square().sum().backward()
        optimizer.step()


def a_student_that_starts_as_its_teacher():
    loop = Loop(nn.Linear(4, 10), optimizer=torch.optim.Adam, lr=1e-3)
    taught = loop.model(loop.x).softmax(-1).detach()
    loop.loss = lambda: F.kl_div(loop.model(loop.x).log_softmax(-1), taught, reduction="batchmean")
    loop.run(10)


def converges_and_gets_new_data():
    loop = Loop(nn.Linear(4, 2), lr=0.5)
    loop.y = torch.ones(8, 2)
    loop.run(300)
    loop.y = -loop.y
    loop.run(3)


def a_sweep_over_scales():
    for scale in (1e-3, 1e4):
        loop = Loop(nn.Linear(4, 2))
        loop.y *= scale
        loop.x *= scale
        loop.optimizer = torch.optim.Adam(loop.model.parameters())
        loop.run(5)


def a_small_and_a_large_loss_through_one_helper():
    loop = Loop(optimizer=torch.optim.Adam, lr=1e-3)

    def learn(scale):
        loop.optimizer.zero_grad()
        (loop.loss() * scale).backward()
        loop.optimizer.step()

    for _ in range(5):
        learn(1)
        learn(1e6)


def a_scaler_that_grows():
    loop, scaler = Loop(), torch.amp.GradScaler("cpu", 1.0, 64.0, growth_interval=1)
    for _ in range(8):
        loop.optimizer.zero_grad()
        scaler.scale(loop.loss()).backward()
        scaler.step(loop.optimizer)
        scaler.update()


@pytest.mark.parametrize(
    "program",
    [
        leaves_a_plateau,
        factors_that_start_small,
        a_student_that_starts_as_its_teacher,
        converges_and_gets_new_data,
        a_sweep_over_scales,
        a_small_and_a_large_loss_through_one_helper,
        a_scaler_that_grows,
    ],
)
def test_correct_programs(program):
    assert not findings_of(program, "light")


def on_a_rare_path(scores, is_bad):
    if is_bad:
        large = scores * 1e5  # @cause
        return large.clone() + 1
    return scores


def with_a_rare_offset(scores, is_bad):
    if is_bad:
        return scores + torch.full((8, 2), 1e6)  # @cause
    return scores


def steep_on_a_rare_path(scores, is_bad):
    if is_bad:
        near_zero = scores - scores.detach() + 1e-20
        return scores + near_zero.sqrt()  # @cause
    return scores


def after_a_rare_mask(scores, is_bad):
    if is_bad:
        scores = scores.masked_fill(scores > 0, -1e9).softmax(1)
    return scores * (1e5 if is_bad else 1)  # @cause


def in_either_branch(scores, is_bad):
    """From Python 3.12 on, each branch has its own copy of the product."""
    return scores * (1e5 if is_bad else 1)  # @cause


@pytest.mark.parametrize(
    "bug",
    [on_a_rare_path, with_a_rare_offset, steep_on_a_rare_path, after_a_rare_mask, in_either_branch],
)
@pytest.mark.parametrize("level", ["light", "full"])
def test_a_call_that_no_healthy_step_made(bug, level, readings):
    def program():
        layer = nn.Linear(4, 2)
        for step in range(25):
            layer.zero_grad()
            (bug(layer(torch.randn(8, 4)), step == 24) * 2 - 1).square().mean().backward()

    first, *_ = findings_of(program, level)
    assert_located(first, KIND)
    assert ("did not make" in str(first)) == (bug not in (after_a_rare_mask, in_either_branch))


class Adapter(nn.Module):
    """Its frozen layer's result has no graph until the sum is written into it."""

    def __init__(self):
        super().__init__()
        self.frozen = nn.Linear(8, 8).requires_grad_(False)
        self.down, self.up = nn.Linear(8, 4, bias=False), nn.Linear(4, 8, bias=False)
        self.gain = nn.Parameter(torch.ones(8))
        nn.init.zeros_(self.up.weight)

    def forward(self, x):
        result = self.frozen(x)
        result += self.up(self.down(x))
        return result * self.gain


class Gated(nn.Module):
    def __init__(self):
        super().__init__()
        self.gate, self.value, self.out = (nn.Linear(8, 8) for _ in range(3))

    def forward(self, x):
        return self.out(F.silu(self.gate(x)) * self.value(x))


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.cell = nn.Linear(8, 8), nn.Linear(8, 8)

    def forward(self, x):
        state = self.first(x)
        for _ in range(12):
            state = self.cell(state) + x
        return state


def deep():
    return nn.Sequential(*(nn.Linear(8, 8) for _ in range(6)))


def regression(build, rate, seed=0, size=1.0, head=lambda scores, is_odd: scores, at=14):
    torch.manual_seed(seed)
    model, x, y = build(), torch.randn(16, 8) * 2, torch.randn(16, 8) * 3
    optimizer = torch.optim.SGD(model.parameters(), lr=rate)
    for step in range(at + 1):
        optimizer.zero_grad()
        loss = F.mse_loss(head(model(x * (size if step == at else 1)), step == at), y)
        loss.backward()
        optimizer.step()  # @cause


@pytest.mark.parametrize("level", ["light", "full"])
@pytest.mark.parametrize("build", [Adapter, Recurrent, deep])
def test_a_product_of_weights_that_have_each_grown_a_little(build, level):
    runs = [partial(regression, build, rate, seed) for rate in (0.5, 1, 2) for seed in (0, 1)]
    spikes = [f for run in runs for f in findings_of(run, level)[:1] if f.kind == KIND]
    for finding in spikes:
        assert_located(finding, KIND)
        assert finding.fix.message.startswith("Lower the learning rate")
    assert any(item.label == "leapt" for finding in spikes for item in finding.evidence)
    assert not findings_of(partial(regression, build, 0.003), level)


@pytest.mark.parametrize("level", ["light", "full"])
def test_a_product_of_a_batch_that_has_grown_a_little(level):
    (finding,) = findings_of(partial(regression, Gated, 0.003, size=12), level)
    assert evidence(finding, "given").is_cause and "outlier" in finding.fix.message
    assert "mul" in evidence(finding, "leapt").detail and not finding.certain


def by_a_number(scores, is_odd):
    return scores * (1e3 if is_odd else 1)  # @head


def by_a_small_divisor(scores, is_odd):
    quotient = scores / (scores * 0 + (0.05 if is_odd else 1))  # @head
    return quotient * quotient


def by_a_small_variance(scores, is_odd):
    flat = scores - scores.detach() * is_odd + 1e-7 * scores.detach()
    return F.layer_norm(flat, (8,), eps=1e-20)  # @head


@pytest.mark.parametrize("level", ["light", "full"])
@pytest.mark.parametrize("build", [Adapter, deep])
@pytest.mark.parametrize("head", [by_a_number, by_a_small_divisor, by_a_small_variance])
def test_an_op_that_magnifies_while_the_weights_grow_as_they_should(build, head, level):
    (finding,) = findings_of(partial(regression, build, 0.03, head=head), level)
    assert "@head" in finding.cause.source, finding


def test_a_target_that_comes_from_the_weights_is_not_called_data():
    def bootstrapped(scores, is_odd):
        return scores - scores.detach() * (1e4 if is_odd else 0.5)

    (finding,) = findings_of(partial(regression, deep, 0.03, head=bootstrapped), "light")
    assert "learning rate" in finding.fix.message and not finding.certain


@pytest.mark.parametrize("level", ["light", "full"])
def test_what_a_write_replaces_is_no_input(level):
    def through_a_buffer(scores, is_odd):
        buffer = torch.full((16, 8), 1e9 if is_odd else 1.0)
        buffer[:] = scores
        return by_a_number(buffer, is_odd)

    (finding,) = findings_of(partial(regression, deep, 0.03, head=through_a_buffer), level)
    assert "@head" in finding.cause.source, finding
