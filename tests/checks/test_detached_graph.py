import copy
import runpy

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from support import (
    assert_located,
    collected,
    finding_of,
    findings_of,
    leaf,
    silent_finding_of,
    train,
)
from torch import nn
from torch.utils.checkpoint import checkpoint

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
KIND = "detached-graph"
RAISING, raising = collected()
SILENT, silent = collected()
CORRECT, correct = collected()
X = torch.linspace(-1, 1, 12).view(3, 4)


def layers(count=2):
    model = nn.Sequential(*(nn.Linear(4, 4) for _ in range(count)))
    return model, *model


@raising
def detached():
    y = leaf().exp().detach()  # @cause
    y.sum().backward()


@raising
def through_numbers():
    total = 0.0
    for _ in range(2):
        loss = leaf().sum()
        print(f"{loss.item():.2f}")
        total += loss.item()  # @cause
    torch.tensor(total / 2).backward()


@raising
def through_a_returned_number():
    def score(y):
        return float(y.sum())  # @cause

    torch.Tensor([score(leaf())]).sum().backward()


@raising
def through_numpy():
    values = leaf().exp().detach().numpy()  # @cause
    torch.from_numpy(np.sort(values)).sum().backward()


@raising
def a_threshold_beside_a_detached_target():
    target = leaf().exp().detach()
    hard = (leaf() > 0).float()  # @cause
    F.mse_loss(hard, target).backward()


@raising
def a_detach_beside_a_target_network():
    _, online, target = layers()
    q = online(X).detach()  # @cause
    with torch.no_grad():
        wanted = target(X)
    F.mse_loss(q, wanted).backward()


@raising
def a_decorated_forward():
    @torch.no_grad()
    def predict(model):
        return model(X)  # @cause

    predict(layers()[0]).sum().backward()


@raising
def backward_inside_the_block():
    with torch.no_grad():
        loss = leaf().sum()  # @cause
        loss.backward()


@raising
def under_inference_mode():
    x = leaf()
    with torch.inference_mode():
        loss = x.sum()  # @cause
    loss.backward()


@raising
def all_frozen():
    model, *_ = layers()
    for weight in model.parameters():
        weight.requires_grad = False  # @cause
    model(X).sum().backward()


@raising
def cut_off_from_an_input():
    x = leaf()
    y = x.data * leaf()  # @cause
    torch.autograd.grad(y.sum(), x)


@raising
def an_input_sliced_afterwards():
    x = leaf(3, 2)
    y = x.sin().sum()
    column = x[:, 0]  # @cause
    torch.autograd.grad(y, column)


@raising
def an_input_marked_afterwards():
    x = torch.ones(4)
    y = (x * leaf()).sum()
    x.requires_grad_()  # @cause
    torch.autograd.grad(y, x)


@raising
def an_input_that_is_not_used():
    x, spare = leaf(), leaf()
    torch.autograd.grad(x.sum(), [x, spare])  # @cause


@raising
def a_non_leaf_for_an_optimizer():
    w = torch.randn(4, requires_grad=True) * 0.01  # @cause
    torch.optim.SGD([w])


@pytest.mark.parametrize("program", RAISING)
def test_what_raises_is_diagnosed_at_both_levels(program, level):
    assert_located(finding_of(program, level), KIND)


def test_a_loss_that_never_had_a_graph(level):
    finding = finding_of(lambda: torch.ones(2).sum().backward(), level)
    assert (finding.kind, finding.cause, finding.certain) == (KIND, None, False)


def test_two_equal_cuts_are_both_listed():
    def program():
        first = leaf().detach()
        second = leaf().detach()
        (first + second).sum().backward()

    finding = finding_of(program, "light")
    assert not finding.certain
    assert [row.label for row in finding.evidence] == ["cut", "also cut", "needed"]


@silent
def an_encoder_detached():
    model, encoder, head = layers()

    def loss():
        features = encoder(X).detach()  # @cause
        return head(features).sum()

    train(loss, model.parameters())


@silent
def an_encoder_under_no_grad():
    model, first, second, head = layers(3)

    def loss():
        with torch.no_grad():
            h = first(X)  # @cause
            h = second(h)
        return head(h).sum()

    train(loss, model.parameters())


@silent
def a_loss_made_a_leaf_again():
    model, *_ = layers()

    def loss():
        value = model(X).sum().item()  # @cause
        return torch.tensor(value, requires_grad=True)

    train(loss, model.parameters())


@silent
def a_loss_copied_into_a_leaf():
    model, *_ = layers()
    train(lambda: torch.tensor(model(X).sum(), requires_grad=True), model.parameters())  # @cause


@silent
def an_output_wrapped_as_a_parameter():
    model, first, second = layers()

    def loss():
        h = nn.Parameter(first(X))  # @cause
        return second(h).sum()

    train(loss, model.parameters())


@silent
def a_loss_wrapped_on_a_later_line():
    model, *_ = layers()

    def loss():
        total = model(X).sum()
        return torch.autograd.Variable(total, requires_grad=True)  # @cause

    train(loss, model.parameters())


@silent
def weights_computed_and_assigned():
    model, maker, layer = layers()

    def loss():
        layer.bias.data = maker(X).mean(0)  # @cause
        return layer(X).sum()

    train(loss, model.parameters())


@silent
def a_leaf_rebound_by_its_update():
    w = leaf()
    w.sum().backward()
    w = w - 0.1 * w.grad  # @cause
    assert w.grad is None


@silent
def a_term_for_each_sample():
    model, first, _ = layers()

    def loss():
        sizes = first(X).detach().square().sum(1)  # @cause
        return (model(X).sum(1) + sizes).mean()

    train(loss, model.parameters())


@silent
def a_scale_read_as_a_number():
    layer, scale = nn.Linear(4, 4), nn.Parameter(torch.ones(()))
    train(lambda: (layer(X) * scale.item()).sum(), [scale, *layer.parameters()])  # @cause


@silent
def a_matrix_built_from_parameters():
    layer, angle = nn.Linear(2, 2), nn.Parameter(torch.ones(()))

    def loss():
        turn = torch.tensor([[angle.cos(), -angle.sin()], [angle.sin(), angle.cos()]])  # @cause
        return layer(turn).sum()

    train(loss, [angle, *layer.parameters()])


@silent
def a_router_by_argmax():
    model, router, expert = layers()
    table = torch.eye(4)

    def loss():
        choice = router(X).argmax(1)  # @cause
        return expert(table[choice]).sum()

    train(loss, model.parameters())


@silent
def copied_in_through_data():
    model, first, second = layers()

    def loss():
        buffer = torch.zeros(3, 4)
        buffer.data.copy_(first(X))  # @cause
        return second(buffer).sum()

    train(loss, model.parameters())


@silent
def a_reentrant_checkpoint_of_plain_data():
    model, first, second = layers()

    def loss():
        h = checkpoint(first, X, use_reentrant=True)  # @cause
        return second(h).sum()

    train(loss, model.parameters())


@silent
def a_head_replaced_after_the_optimizer():
    model, *_ = layers()
    optimizer = torch.optim.SGD(model.parameters())
    model[1] = nn.Linear(4, 2)  # @cause
    model(X).sum().backward()
    optimizer.step()


@silent
def a_model_built_again():
    model = nn.Linear(4, 4)
    optimizer = torch.optim.SGD(model.parameters())
    model(X).sum().backward()
    optimizer.step()
    model = nn.Linear(4, 4)  # @cause
    optimizer.zero_grad()
    model(X).sum().backward()
    optimizer.step()


@silent
def a_weight_wrapped_anew():
    model = nn.Linear(4, 4)
    optimizer = torch.optim.SGD(model.parameters())
    for _ in range(3):
        model.weight = nn.Parameter(model.weight.clamp(-1, 1))  # @cause
        optimizer.zero_grad()
        model(X).sum().backward()
        optimizer.step()


@silent
def the_grad_of_a_converted_leaf():
    w = torch.ones(4, requires_grad=True).double()  # @cause
    w.sum().backward()
    assert w.grad is None


@silent
def a_term_made_a_leaf_again():
    model, *_ = layers()

    def loss():
        value = model(X).square().mean().item()  # @cause
        return model(X).sum() + 0.1 * torch.tensor(value, requires_grad=True)

    train(loss, model.parameters())


@silent
def a_term_copied_into_a_leaf():
    model, *_ = layers()

    def loss():
        penalty = torch.tensor(model(X).square().mean(), requires_grad=True)  # @cause
        return model(X).sum() + penalty

    train(loss, model.parameters())


@correct
def a_learned_term_that_starts_at_the_first_loss():
    model, *_ = layers()
    level = torch.tensor(model(X).square().mean().item(), requires_grad=True)
    train(lambda: model(X).sum() * (-level).exp() + level, [level, *model.parameters()])


@correct
def a_sum_that_starts_from_a_leaf():
    model, *_ = layers()
    train(lambda: torch.tensor(0.0, requires_grad=True) + model(X).sum(), model.parameters())


class Gain(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, gain):
        ctx.gain = gain[0] if isinstance(gain, list) else gain
        return x * ctx.gain

    @staticmethod
    def backward(ctx, gradient):
        return gradient * ctx.gain, None  # @cause


@silent
def a_backward_that_returns_none_for_a_weight():
    model, first, second = layers()
    train(lambda: Gain.apply(first(X), second(X)).sum(), model.parameters())


@silent
def a_weight_that_goes_into_a_function_in_a_list():
    model, first, second = layers()
    train(lambda: Gain.apply(first(X), [second.bias]).sum(), model.parameters())  # @cause


@correct
def a_none_for_a_weight_that_trains_another_way():
    model, first, second = layers()
    train(lambda: (Gain.apply(first(X), second(X)) + second(X)).sum(), model.parameters())


@correct
def a_backward_that_leaves_a_gradient_where_its_optimizer_looks():
    class Fused(Gain):
        @staticmethod
        def backward(ctx, gradient):
            ctx.gain.main_grad = gradient.sum(0)
            return gradient * ctx.gain, None

    class FromMainGrad(torch.optim.Optimizer):
        @torch.no_grad()
        def step(self):
            for each in self.param_groups[0]["params"]:
                each.sub_(getattr(each, "main_grad", each.grad), alpha=0.01)

    _, first, second = layers()
    optimizer = FromMainGrad([*first.parameters(), second.bias], {})
    for _ in range(6):
        optimizer.zero_grad()
        Fused.apply(first(X), second.bias).sum().backward()
        optimizer.step()


@correct
def a_function_beside_a_layer_that_nothing_uses():
    model, first, _ = layers()
    train(lambda: Gain.apply(first(X), X).sum(), model.parameters())


@silent
def a_cut_before_weights_that_are_clipped_at_every_step():
    model, first, second = layers()

    def loss():
        for each in model.parameters():
            each.data.clamp_(-1, 1)
        return second(first(X).detach()).sum()  # @cause

    train(loss, model.parameters())


@silent
def a_penalty_as_a_number():
    model, first, _ = layers()

    def loss():
        penalty = first.weight.abs().sum().item()  # @cause
        return model(X).sum() + 0.1 * penalty

    train(loss, model.parameters())


@silent
def a_penalty_on_data():
    model, *_ = layers()

    def loss():
        total = model(X).square().mean()
        for weight in model.parameters():
            total += 0.1 * weight.data.norm()  # @cause
        return total / 2

    train(loss, model.parameters())


@silent
def the_log_of_an_accuracy():
    model, *_ = layers()

    def loss():
        y = model(X)
        is_right = y > -100  # @cause
        return y.square().mean() - is_right.float().mean().log()

    train(loss, model.parameters())


@silent
def a_term_beside_another_detached_value():
    model = nn.Linear(4, 4)

    def loss():
        y = model(X)
        penalty = y.max(0)[0].sum().detach()  # @cause
        return (y - y.max(1)[0].sum().detach()).square().mean() + penalty

    train(loss, model.parameters())


@pytest.mark.parametrize("program", SILENT)
def test_what_never_trains_is_a_warning(program, level):
    finding = silent_finding_of(program, level)
    assert_located(finding, KIND)
    assert finding.severity == "warning"


def test_a_gradient_that_rounding_makes_zero():
    model, first, second = layers()
    finding = silent_finding_of(
        lambda: train(lambda: second(first(X).round()).sum(), model.parameters())  # @cause
    )
    assert_located(finding, KIND)


@correct
def a_backbone_outside_the_optimizer():
    _, backbone, head = layers()
    train(lambda: head(backbone(X).detach()).sum(), head.parameters())


@correct
def a_backbone_in_eval_mode():
    model, backbone, head = layers()
    backbone.eval()
    train(lambda: head(torch.no_grad()(backbone)(X)).sum(), model.parameters())


@correct
def a_head_that_is_only_logged():
    model, trunk, spare = layers()

    def loss():
        print(spare(X).mean().item())
        return trunk(X).sum() + 1.0

    train(loss, model.parameters())


@correct
def a_target_network_in_the_same_optimizer():
    online = nn.Linear(4, 4)
    agent = nn.ModuleList([online, copy.deepcopy(online)])
    train(lambda: F.mse_loss(online(X), agent[1](X + 1).detach()), agent.parameters())


@correct
def a_moving_average_in_the_same_optimizer():
    model, online, target = layers()

    def loss():
        for slow, fast in zip(target.parameters(), online.parameters(), strict=True):
            slow.data = 0.9 * slow.data + 0.1 * fast.data
        return F.mse_loss(online(X), target(X).detach())

    train(loss, model.parameters(), steps=3)


@correct
def frozen_while_warming_up():
    model, encoder, head = layers()
    cuts = iter([torch.detach, torch.detach, torch.clone])
    train(lambda: head(next(cuts)(encoder(X))).sum(), model.parameters(), steps=3)


@correct
def an_encoder_that_another_optimizer_trains():
    model, encoder, actor, critic = layers(3)
    acting = torch.optim.SGD([*encoder.parameters(), *actor.parameters()])
    judging = torch.optim.SGD([*encoder.parameters(), *critic.parameters()])
    model.zero_grad()
    actor(encoder(X).detach()).sum().backward()
    acting.step()
    model.zero_grad()
    critic(encoder(X)).sum().backward()
    judging.step()


@correct
def straight_through():
    model, first, second = layers()

    def loss():
        soft = first(X)
        return second(soft + (soft.round() - soft).detach()).sum()

    train(loss, model.parameters())


@correct
def a_zero_initialised_adapter():
    model, down, up = layers()
    nn.init.zeros_(up.weight)
    train(lambda: up(down(X)).sum(), model.parameters(), steps=1)


@correct
def a_baseline_and_an_adaptive_weight():
    model, policy, value = layers()

    def loss():
        estimate = value(X).mean()
        gain = (1 - estimate.detach()) * policy(X).mean()
        return gain + estimate.square() / (estimate.abs().item() + 1) + 0.5

    train(loss, model.parameters())


@correct
def constants_that_count_predictions():
    model, *_ = layers()

    def loss():
        y = model(X)
        count, confident = (y > -9).sum(), (y.detach() > 9).float().sum()
        return y.square().sum() / count + 0.9 * count + confident

    train(loss, model.parameters())


@correct
def a_value_swapped_in():
    model, *_ = layers()

    def loss():
        y = model(X)
        soft, hard = y.sigmoid().mean(), (y > 0).float().mean()
        return soft + (hard - soft).detach()

    train(loss, model.parameters())


@correct
def the_entropy_of_a_detached_target():
    model, *_ = layers()

    def loss():
        target = model(X + 1).softmax(1).detach()
        return (target * target.log()).sum() - (target * model(X).log_softmax(1)).sum()

    train(loss, model.parameters())


@correct
def points_scaled_for_a_derivative():
    x = torch.rand(4, requires_grad=True) * 2
    torch.autograd.grad(x.sin().sum(), x)


@correct
def an_optimizer_for_each_task():
    _, trunk, first, second = layers(3)
    both = torch.optim.SGD([*first.parameters(), *second.parameters()])
    first(trunk(X)).sum().backward()
    both.step()


@correct
def a_uniform_prior():
    model = nn.Linear(4, 4)
    prior = torch.distributions.Uniform(-5.0, 5.0)
    train(lambda: model(X).square().mean() - prior.log_prob(model.weight).sum(), model.parameters())


@correct
def a_constraint_as_the_log_of_a_mask():
    model = nn.Linear(4, 4)

    def loss():
        is_inside = (model.weight > -5) & (model.weight < 5)
        return model(X).square().mean() - is_inside.float().log().sum()

    train(loss, model.parameters())


@correct
def a_log_sum_exp_that_takes_the_maximum_twice():
    model = nn.Linear(4, 4)

    def loss():
        y = model(X)
        first = (y - y.max().detach()).exp().sum().log() + y.max().detach()
        return first + (y - y.amax().item()).exp().sum().log() + y.amax().item()

    train(loss, model.parameters())


@correct
def one_bounds_value_with_anothers_gradient():
    model = nn.Linear(4, 4)

    def loss():
        y = model(X)
        smooth = y.sigmoid().mean()
        with torch.no_grad():
            gap = y.logsumexp((0, 1)) - smooth
        return smooth + gap

    train(loss, model.parameters())


@correct
def a_linear_term_from_a_snapshot():
    w = torch.randn(4, requires_grad=True)
    start = w.detach().clone()
    train(lambda: w.square().sum() + (X[0] * (w - start)).sum(), [w])


@correct
def the_entropy_of_a_fixed_scale():
    model = nn.Linear(4, 4)

    def loss():
        policy = torch.distributions.Normal(model(X), 1.0)
        return policy.log_prob(X).mean() - policy.entropy().mean()

    train(loss, model.parameters())


@pytest.mark.parametrize("program", CORRECT)
def test_correct_code_draws_nothing(program, level):
    assert findings_of(program, level) == []


def mining(guard):
    weight = leaf()
    optimizer = torch.optim.SGD([weight], lr=0.1)
    for pairs in (2, 2, 0, 2):
        optimizer.zero_grad()
        loss = torch.tensor(0.0)  # @cause
        for index in range(pairs):
            loss = loss + weight[index].square()
        loss = loss + 0 * weight.sum() if guard == "add" else loss
        if guard != "skip" or loss.requires_grad:
            loss.backward()
            optimizer.step()


def test_a_late_step_with_no_term(level):
    finding = finding_of(lambda: mining(None), level)
    assert_located(finding, "detached-graph")
    assert "`if loss.requires_grad:`" in finding.fix.message
    assert findings_of(lambda: mining("skip"), level) == findings_of(lambda: mining("add")) == []


@pytest.mark.parametrize("wrap", [lambda n: torch.tensor(n), lambda n: torch.zeros(1) + n])
def test_a_number_from_elsewhere_is_no_empty_sum(wrap, level):
    finding = finding_of(lambda: wrap(0.25).backward(), level)
    assert "no term" not in finding.message


def test_a_number_is_followed_in_a_step_that_runs_through_many_files(tmp_path, level):
    layers = []
    for index in range(40):
        (path := tmp_path / f"layer_{index}.py").write_text(
            f"def run(x):\n    return x + {index}\n"
        )
        layers.append(runpy.run_path(str(path))["run"])

    def program():
        weight, bias = nn.Parameter(torch.ones(())), nn.Parameter(torch.ones(()))

        def loss():
            number = (weight * 2).item()  # @cause
            result = bias * number
            for layer in layers:
                result = layer(result)
            return result

        train(loss, [weight, bias], steps=4)

    assert_located(silent_finding_of(program, level), "detached-graph")


@pytest.mark.parametrize("distance", [nn.functional.mse_loss, lambda a, b: (a - b).square().mean()])
@pytest.mark.parametrize("frozen", ["encoder", "codebook"])
def test_mirrored_terms_with_one_side_frozen(frozen, distance, level):
    def program():
        parts = nn.ModuleDict({"encoder": nn.Linear(4, 2), "codebook": nn.Embedding(3, 2)})
        parts[frozen].requires_grad_(False)

        def loss():
            z, codes = parts.encoder(torch.randn(3, 4)), parts.codebook(torch.arange(3))
            return distance(codes, z.detach()) + 0.25 * distance(z, codes.detach())

        train(loss, [each for each in parts.parameters() if each.requires_grad], steps=4)

    assert not findings_of(program, level)


def test_a_term_of_a_loss_that_waits_for_another_pass(level):
    def program():
        first, second = nn.Linear(4, 1), nn.Linear(4, 1)
        for _ in range(3):
            penalty = second.weight.square().sum().detach()  # @cause
            losses = [first(torch.ones(4)).sum(), second(torch.ones(4)).sum() + penalty]
            for loss in losses:
                loss.backward()

    assert_located(silent_finding_of(program, level), "detached-graph")
