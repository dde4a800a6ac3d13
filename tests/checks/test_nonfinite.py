import contextlib
import itertools
import math

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from support import (
    assert_located,
    collected,
    finding_of,
    findings_of,
    in_backward,
    in_forward,
    leaf,
    silent_finding_of,
    train,
)
from torch import nn
from torch.testing._internal.two_tensor import TwoTensor
from torch.utils.checkpoint import checkpoint

import workbench

KIND = "nonfinite"
BUGS, bug = collected()
CORRECT, correct = collected()


def zeros():
    return torch.zeros(4, requires_grad=True)


@bug
def overflow_then_nan():
    big = (zeros() + 100).exp()  # @cause
    (big / big.sum()).sum().backward()


@bug
def log_of_zero_times_zero():
    p = zeros() * 1
    logs = p.log()  # @cause
    (p * logs).sum().backward()


@bug
def log_of_a_target():
    target = torch.tensor([1.0, 0.0, 0.0, 0.0])
    logs = target.log()  # @cause
    (target * (logs - leaf())).sum().backward()


@bug
def in_place():
    x = leaf() * 1
    x /= torch.zeros(4)  # @cause
    x.sum().backward()


@bug
def through_a_view_and_an_assignment():
    bad = (zeros() - 1).sqrt()  # @cause
    out = torch.empty(2, 4)
    out[0] = leaf()
    out[1] = bad
    out.t()[1:].sum().backward()


@bug
def a_harmless_one_comes_first():
    x = leaf()
    harmless = (torch.zeros(4) / 0).nan_to_num()
    y = (x - x.detach()).sqrt()  # @cause
    (y + harmless).sum().backward()


@bug
def hidden_by_where():
    x = zeros() - 1
    root = x.log()  # @cause
    scaled = root * leaf()
    torch.where(x > 0, scaled, x).sum().backward()


@bug
def a_fully_masked_row():
    scores = leaf(2, 2).masked_fill(torch.tensor([[True], [False]]), -math.inf)
    scores = scores / 2
    weights = scores.softmax(-1)  # @cause
    weights.sum().backward()


@bug
def a_fully_masked_row_by_log():
    scores = leaf(2, 2) + torch.tensor([[0.0], [1.0]]).log()
    weights = scores.softmax(-1)  # @cause
    weights.sum().backward()


@bug
def a_masked_target():
    logits = leaf(1, 2) + torch.tensor([-math.inf, 0])
    loss = F.cross_entropy(logits, torch.tensor([0]))  # @cause
    loss.backward()


@bug
def a_mask_times_zero():
    mask = torch.full((4,), -math.inf)
    bias = mask * torch.tensor([0.0, 1, 1, 0])  # @cause
    (leaf() + bias).softmax(0).sum().backward()


@bug
def a_mask_times_a_learned_scale():
    scores = leaf().masked_fill(torch.tensor([True, False, False, False]), -math.inf)
    scores = scores * leaf(1).exp()  # @cause
    scores.softmax(0)[1].backward()


@bug
def the_mean_of_nothing():
    x = leaf()
    loss = x[x > 100].mean()  # @cause
    loss.backward()


@bug
def half_precision():
    x = (leaf() + 1e6).half()  # @cause
    x.float().sum().backward()


@bug
def written_in_the_data():
    x = torch.ones(4)
    x[2] = math.nan  # @cause
    (x * leaf()).sum().backward()


@bug
def asked_for_with_grad():
    x = zeros()
    y = x.sqrt()  # @cause
    torch.autograd.grad(y.sum(), x)


@bug
def in_a_second_derivative():
    x = zeros()
    y = x.pow(1.5)  # @cause
    (slope,) = torch.autograd.grad(y.sum(), x, create_graph=True)
    slope.sum().backward()


@bug
def in_a_custom_backward():
    class Root(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return x.sqrt()

        @staticmethod
        def backward(ctx, grad):
            return grad / 0

    y = Root.apply(zeros())  # @cause
    y.sum().backward()


def to_unit_length(gradient):
    return gradient / gradient.norm()  # @cause


@bug
def in_a_tensors_hook():
    hidden = torch.ones(3, requires_grad=True).tanh()
    hidden.register_hook(to_unit_length)
    (hidden * 0).sum().backward()


@bug
def in_a_leafs_hook():
    weight = torch.ones(3, requires_grad=True)
    weight.register_hook(to_unit_length)
    (weight * 0).sum().backward()


@bug
def in_a_hook_after_accumulation():
    def rescale(weight):
        weight.grad.div_(weight.grad.abs().max())  # @cause

    weight = torch.ones(3, requires_grad=True)
    weight.register_post_accumulate_grad_hook(rescale)
    (weight * 0).sum().backward()


@bug
def in_a_modules_hook():
    model = nn.Sequential(nn.Linear(2, 3), nn.Linear(3, 2))
    model[1].register_full_backward_hook(lambda _, sent, got: (to_unit_length(sent[0]),))
    (model(torch.ones(2)) * 0).sum().backward()


@bug
def in_a_callback_at_the_end_of_the_pass():
    def rescale():
        weight.grad.div_(weight.grad.min())  # @cause

    weight = torch.ones(3, requires_grad=True)
    hidden = weight * torch.arange(3)
    hidden.register_hook(
        lambda _: torch.autograd.Variable._execution_engine.queue_callback(rescale)
    )
    hidden.sum().backward()


def guidance(x):
    with torch.no_grad():
        error = (x + torch.randn_like(x)) * 0
        error = error / error.std()  # @cause
        return error * 0.1


@bug
def in_the_starting_gradient():
    x = leaf().tanh()
    x.backward(guidance(x))


@bug
def in_one_of_several_starting_gradients():
    x = leaf().tanh()
    torch.autograd.backward([x.sum(), x], [None, guidance(x)])


@bug
def in_the_starting_gradient_of_grad():
    x = leaf()
    torch.autograd.grad(x.tanh(), x, grad_outputs=guidance(x))


@bug
def on_the_way_to_a_sparse_gradient():
    rows = nn.Embedding(5, 2, sparse=True)(torch.arange(3))
    (rows * 0).sqrt().sum().backward()  # @cause


@bug
def before_a_hook_that_passes_it_on():
    hidden = zeros() * 1
    hidden.register_hook(lambda gradient: gradient / gradient.norm())
    hidden.sqrt().sum().backward()  # @cause


@bug
def in_an_adjoints_own_pass():
    class Solve(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.save_for_backward(x)
            return x.sqrt()

        @staticmethod
        def backward(ctx, incoming):
            with torch.enable_grad():
                x = ctx.saved_tensors[0].detach().requires_grad_()
                return torch.autograd.grad(x.sqrt(), x, incoming)  # @cause

    Solve.apply(zeros()).sum().backward()


def root(x):
    return (x * 1).sqrt()  # @cause


@bug
def in_a_reentrant_checkpoint():
    checkpoint(root, zeros(), use_reentrant=True).sum().backward()


@bug
def in_a_checkpoint():
    checkpoint(root, zeros(), use_reentrant=False).sum().backward()


@bug
def and_the_steps_after_it():
    model = nn.Linear(4, 4)
    optimizer = torch.optim.Adam(model.parameters())
    for _ in range(4):
        y = model(torch.ones(4))
        spread = (y - y).square().sum().sqrt()  # @cause
        optimizer.zero_grad()
        spread.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1)
        optimizer.step()


@pytest.mark.parametrize("program", BUGS)
def test_the_birth_is_named(program, readings):
    assert_located(silent_finding_of(program), KIND)


@pytest.mark.parametrize("program", BUGS)
def test_a_routine_step_names_the_same_birth(program, readings, routine):
    assert_located(silent_finding_of(program, "light"), KIND)


def through_numpy(gradient):
    with np.errstate(invalid="ignore"):
        values = gradient.cpu().numpy()  # @suspect
        return torch.from_numpy(values / np.abs(values)).to(gradient.device)


def to_unit_size(gradient):
    return gradient / gradient.abs()  # @suspect


def by_a_python_factor(gradient):
    return gradient * (1.0 if gradient.any() else math.nan)  # @suspect


@pytest.mark.parametrize(
    ("hook", "size"), [(through_numpy, 3), (to_unit_size, 1), (by_a_python_factor, 3)]
)
def test_a_leafs_hook_is_suspected_before_the_step_that_follows(hook, size, level):
    weight = leaf(size)
    weight.register_hook(hook)
    factors = iter([1, 1, 0, 1, 1])
    finding = silent_finding_of(
        lambda: train(lambda: (weight * next(factors)).sum(), [weight], steps=5), level
    )
    assert "@suspect" in finding.evidence[0].place.source and not finding.certain
    assert "full level" not in str(finding) and "learning rate" not in str(finding)


def test_a_hook_on_the_loss_is_named():
    def program():
        loss = leaf().sum()
        loss.register_hook(lambda gradient: gradient / 0)  # @cause
        loss.backward()

    assert_located(silent_finding_of(program), KIND)


def in_half(tensor):  # @pack
    return tensor.detach().half(), 1


def in_a_byte(tensor):  # @pack
    scale = tensor.detach().half().abs().max() / 127
    return (tensor.detach() / scale).to(torch.int8), scale


@pytest.mark.parametrize("pack", [in_half, in_a_byte])
def test_a_pack_hook_that_overflows(pack, level, readings):
    def program(pack):
        weight, sizes = leaf(4, 4), iter([1, 1, 1e6, 1])

        def loss():
            x = torch.ones(2, 4) * next(sizes)
            with torch.autograd.graph.saved_tensors_hooks(
                pack, lambda kept: kept[0].float() * kept[1]
            ):
                return (x @ weight).mean() * 1e-6

        train(loss, [weight], steps=4)

    finding = silent_finding_of(lambda: program(pack), level)
    assert "@pack" in finding.evidence[0].place.source and not finding.certain
    assert "bfloat16" in finding.fix.message and "full level" not in str(finding)
    assert findings_of(lambda: program(lambda x: (x.detach().bfloat16(), 1)), level) == []


@pytest.mark.parametrize("hooks", [(torch.clone, torch.clone), (lambda x: x.detach(), lambda x: x)])
def test_a_pack_hook_that_changes_nothing_is_not_the_cause(hooks, level):
    def program():
        with torch.autograd.graph.saved_tensors_hooks(*hooks):
            root = (zeros() * 1).sqrt()  # @cause
        root.sum().backward()

    # A replay shows it with no hook, and a close watch cannot tell what the hook did.
    assert_located(silent_finding_of(program, level), KIND, certain=level == "light")


def test_a_sum_of_gradients_that_overflows_float16(level):
    def program(dtype):
        weight = torch.ones(2, dtype=dtype, requires_grad=True)
        for _ in range(2):
            (weight.float() * 4e4).sum().backward()

    finding = silent_finding_of(lambda: program(torch.float16), level)
    assert "in float32" in finding.fix.message
    assert findings_of(lambda: program(torch.float32), level) == []


def test_the_values_that_did_it_are_given():
    def program():
        (torch.tensor([1.0, -2.5, 3.0], requires_grad=True) * 1).log().sum().backward()

    (note,) = silent_finding_of(program).notes
    assert note == "It is nan in 1 of 3 elements, first at [1], where input is -2.5."


@pytest.mark.parametrize(
    "overflow",
    [
        lambda x: x**2,
        lambda x: x.pow(exponent=2),
        lambda x: 2**x,
        lambda x: torch.pow(2, x),
        torch.var,
        torch.norm,
        torch.linalg.norm,
    ],
)
def test_an_overflow_is_mended_by_smaller_inputs(overflow):
    def program(scale):
        overflow(torch.tensor([1.0, 3.0], requires_grad=True) * scale).sum().backward()

    assert "Make its input smaller" in silent_finding_of(lambda: program(1e30)).fix.message
    assert findings_of(lambda: program(1.0)) == []


@pytest.mark.parametrize("pole", [lambda x: x**-1, lambda x: x**0.5])
def test_a_power_of_zero_is_no_overflow(pole):
    assert "above 0" in silent_finding_of(lambda: pole(zeros()).sum().backward()).fix.message


@pytest.mark.parametrize("value", [math.nan, math.inf])
@pytest.mark.parametrize("use", [torch.add, torch.matmul, torch.div])
def test_data_that_is_freed_before_it_can_be_read(value, use, readings):
    batches = [torch.tensor([1, value, 1, 1])]

    def program():
        use(batches.pop(), leaf()).square().sum().backward()  # @cause

    finding = silent_finding_of(program)
    assert_located(finding, KIND, certain=False)
    assert "Drop or replace" in finding.fix.message or "may have held that" in str(finding)


def test_data_that_held_it_already(readings):
    def program():
        x = torch.from_numpy(np.array([1, np.nan], dtype="float32"))
        y = x * leaf(2)  # @cause
        y.sum().backward()

    assert_located(silent_finding_of(program), KIND, certain=False)


@pytest.mark.parametrize("infinity", [np.inf, -np.inf])
@pytest.mark.parametrize("layers", [1, 2])
def test_an_infinity_in_the_data_is_no_mask(infinity, layers, level, readings):
    def program(clean):
        model = nn.Sequential(*(nn.Linear(4, 4) for _ in range(layers)))
        for value in (1, 1, 1, infinity):
            x = clean(torch.from_numpy(np.array([[1, value, 2, 3]], dtype="float32")))
            y = model(x.to(torch.get_default_device()))  # @cause
            y.square().mean().backward()

    finding = silent_finding_of(lambda: program(lambda x: x), level)
    assert_located(finding, KIND, certain=False)
    assert finding.fix.message.startswith("Drop or replace")
    assert findings_of(lambda: program(lambda x: x.nan_to_num(0, 0, 0)), level) == []


def test_an_infinite_factor_is_no_mask(level):
    def program():
        for factor in (1.0, 1.0, math.inf):
            scaled = leaf() * factor  # @cause
            scaled.square().mean().backward()

    assert_located(silent_finding_of(program, level), KIND, certain=False)


@pytest.mark.parametrize("is_from_numpy", [True, False])
def test_a_mask_that_no_recorded_call_wrote_out_is_still_one(is_from_numpy, level):
    earlier = torch.full((2, 4), -math.inf)

    def program():
        mask = torch.tensor(np.full((2, 4), -np.inf)) if is_from_numpy else earlier
        shares = (leaf() + mask).softmax(1)  # @cause
        shares.square().sum().backward()

    finding = silent_finding_of(program, level)
    assert_located(finding, KIND)
    assert "unmasked" in finding.fix.message


def normalised_in_place(layer, y, live, eps):
    layer.weight.mul_(live).div_(layer.weight.norm() + eps).clamp_(-1, 1)  # @cause


def normalised_through_data(layer, y, live, eps):
    layer.weight.data /= layer.weight.norm() * live + eps  # @cause


def normalised_into_new_data(layer, y, live, eps):
    unit = layer.weight * live / (layer.weight.norm() * live + eps)  # @cause
    layer.weight.data = unit


def normalised_then_copied(layer, y, live, eps):
    unit = layer.weight * live / (layer.weight.norm() * live + eps)  # @cause
    layer.weight.copy_(unit)


def moved_by_hand(layer, y, live, eps):
    for weight in layer.parameters():
        weight -= 0.01 * weight.grad * live / (weight.grad.norm() * live + eps)  # @cause


def normalised_all_at_once(layer, y, live, eps):
    weights = list(layer.parameters())
    torch._foreach_div_(weights, [each.norm() * live + eps for each in weights])  # @cause


def averaged_to_nan(layer, y, live, eps):
    mean = y.sum(0) * live / (live * len(y) + eps)  # @cause
    layer.centre.lerp_(mean, 0.1)


def averaged_to_infinity(layer, y, live, eps):
    mean = y.sum(0) * 1e-3 / (live * len(y) + eps)  # @cause
    layer.centre.mul_(0.9).add_(mean, alpha=0.1)


def averaged_over_nothing(layer, y, live, eps):
    mean = y[: 1 if eps else int(live)].mean(0)  # @cause
    layer.centre.lerp_(mean, 0.1)


@pytest.mark.parametrize(
    "update",
    [
        normalised_in_place,
        normalised_through_data,
        normalised_into_new_data,
        normalised_then_copied,
        moved_by_hand,
        normalised_all_at_once,
        averaged_to_nan,
        averaged_to_infinity,
        averaged_over_nothing,
    ],
)
def test_the_programs_own_update_is_named(update, level, readings):
    def program(eps):
        layer = nn.Linear(4, 4)
        layer.register_buffer("centre", torch.zeros(4))
        optimizer = torch.optim.SGD(layer.parameters(), 0.01)
        for live in (1.0, 1.0, 1.0, 0.0, 1.0, 1.0):
            optimizer.zero_grad()
            y = layer(torch.randn(3, 4)) - layer.centre
            y.square().mean().backward()
            optimizer.step()
            with torch.no_grad():
                update(layer, y.detach(), live, eps)

    finding = silent_finding_of(lambda: program(0), level)
    assert (finding.kind, "@cause" in finding.cause.source) == (KIND, True)
    assert finding.fix.place.line == finding.cause.line
    assert KIND not in [each.kind for each in findings_of(lambda: program(1e-3), level)]


@pytest.mark.parametrize(
    "clamp",
    [
        lambda w: w.clamp_(-1, 1),
        lambda w: w.data.clamp_(-1, 1),
        lambda w: setattr(w, "data", w.data.clamp(-1, 1)),
        lambda w: torch._foreach_clamp_min_([w, torch.ones(2)], -1),
    ],
)
def test_a_clamp_after_the_step_that_made_it_is_not_blamed(clamp, level, readings):
    def program():
        w = zeros()
        optimizer = torch.optim.Adam([w], eps=0)
        for _ in range(2):
            optimizer.zero_grad()
            (w * w).sum().backward()
            optimizer.step()  # @cause
            with torch.no_grad():
                clamp(w)

    assert_located(silent_finding_of(program, level), KIND, certain=False)


def test_running_statistics_that_a_batch_with_no_loss_has_spoiled(level, readings):
    def program(eps):
        norm = nn.BatchNorm1d(4)
        for spread in (*[1.0] * 8, 0.0):
            x = torch.from_numpy(np.eye(4, dtype="float32") * spread).to(norm.weight.device)
            x = x / (x.std(0) + eps)  # @cause
            with torch.no_grad():
                norm.train()(x)
            norm.eval()(torch.randn(3, 4)).square().mean().backward()

    assert "@cause" in silent_finding_of(lambda: program(0), level).cause.source
    assert findings_of(lambda: program(1e-3), level) == []


def test_a_gradient_that_is_spoiled_between_two_passes(level):
    def program():
        w = zeros()
        optimizer = torch.optim.SGD([w])
        for _ in range(2):
            optimizer.zero_grad()
            (w * w).sum().backward()
            w.grad /= w.grad.norm()  # @edit
            (w * 2).sum().backward()
            optimizer.step()

    finding = silent_finding_of(program, level)
    assert "@edit" in finding.evidence[0].place.source and "0 finite" in finding.fix.message


def test_a_gradient_that_a_hook_of_the_optimizers_spoils(level):
    def normalise(optimizer, args, kwargs):
        for weight in optimizer.param_groups[0]["params"]:
            weight.grad /= weight.grad.norm()  # @cause

    def program():
        w = zeros()
        optimizer = torch.optim.SGD([w])
        optimizer.register_step_pre_hook(normalise)
        for _ in range(2):
            optimizer.zero_grad()
            (w * w).sum().backward()
            optimizer.step()

    assert_located(silent_finding_of(program, level), KIND, certain=False)


def test_memory_that_was_never_initialised():
    def program():
        w = torch.empty(4)  # @cause
        w.untyped_storage().fill_(255)
        (w * leaf()).sum().backward()

    assert_located(silent_finding_of(program), KIND)


def test_an_optimizer_that_makes_it(readings):
    def program():
        w = zeros()
        optimizer = torch.optim.Adam([w], eps=0)
        for _ in range(2):
            optimizer.zero_grad()
            (w * w).sum().backward()
            w.grad /= 2
            optimizer.step()  # @cause

    assert_located(silent_finding_of(program), KIND, certain=False)


@pytest.mark.parametrize("in_place", [True, False])
def test_a_line_that_normalises_a_zero_gradient(in_place, level):
    def program(eps):
        w = zeros()
        optimizer = torch.optim.SGD([w])
        for _ in range(2):
            optimizer.zero_grad()
            (w * w).sum().backward()
            if in_place:
                w.grad /= w.grad.norm() + eps  # @cause
            else:
                w.grad = w.grad / (w.grad.norm() + eps)  # @cause
            optimizer.step()

    assert_located(silent_finding_of(lambda: program(0), level), KIND, certain=False)
    assert findings_of(lambda: program(1e-8), level) == []


def test_a_call_that_refuses_it(readings, level):
    def program():
        p = (zeros() - 1).sqrt()  # @cause
        torch.multinomial(p, 1)

    assert_located(finding_of(program, level), KIND)


def test_a_distribution_that_refuses_it(readings):
    def program():
        mean = (zeros() - 1).sqrt()  # @cause
        torch.distributions.Normal(mean, 1.0, validate_args=True)

    assert_located(finding_of(program, "full"), KIND)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("is_in_forward", [True, False])
def test_anomaly_mode_stops_after_the_birth_which_is_still_named(is_in_forward, level, readings):
    def program():
        with torch.autograd.detect_anomaly():
            square = zeros().square() - float(is_in_forward)
            root = square.sqrt()  # @cause @node
            root.exp().sum().backward()

    assert_located(finding_of(program, level), KIND, node=True)


@pytest.mark.filterwarnings("ignore")
def test_anomaly_mode_under_a_transform(level, readings):
    slope = torch.func.grad(lambda x: (x * x).sqrt().sum())  # @cause

    def program():
        with torch.autograd.detect_anomaly():
            slope(torch.ones(2))
            slope(torch.zeros(2))

    assert_located(finding_of(program, level), KIND)


@pytest.mark.filterwarnings("ignore")
def test_anomaly_mode_names_its_node_where_no_values_are_read(level):
    def program():
        x = TwoTensor(torch.zeros(2), torch.zeros(2)).requires_grad_()
        with torch.autograd.detect_anomaly():
            (x * x).sqrt().sum().backward()  # @cause

    assert_located(finding_of(program, level), KIND, certain=False)


@correct
def a_causal_mask():
    mask = torch.full((4, 4), -math.inf).triu(1)
    (leaf(4, 4) + mask).softmax(-1).square().sum().backward()


@correct
def the_least_float_as_a_mask():
    leaf(4, 4).masked_fill(torch.ones(4, 4) > 0, torch.finfo().min).softmax(-1).sum().backward()


@correct
def missing_targets_dropped_first():
    target = torch.tensor([1, math.nan, 2, 3])
    known = ~target.isnan()
    F.mse_loss(leaf()[known], target[known]).backward()


@correct
def a_metric_that_is_nan():
    y = leaf() * 2
    (y.detach() * 0 / 0).mean().item()
    y.sum().backward()


@correct
def a_hooks_statistic_is_not_finite():
    x, logged = torch.ones(3, requires_grad=True), []
    x.register_hook(lambda gradient: logged.append((gradient - 1).log()))
    x.sum().backward()


@correct
def a_hook_cleans_the_gradient():
    x = zeros()
    x.register_hook(torch.nan_to_num)
    x.sqrt().sum().backward()


@correct
def relu_stops_it():
    (zeros() - 1).relu().sqrt().sum().backward()


def scaled_steps(count, scale, loss_of):
    w = leaf()
    optimizer, scaler = torch.optim.SGD([w], 0.01), torch.amp.GradScaler("cpu", init_scale=scale)
    for _ in range(count):
        optimizer.zero_grad()
        scaler.scale(loss_of(w)).backward()
        scaler.step(optimizer)
        scaler.update()
    return scaler.get_scale()


@correct
def steps_that_a_scaler_skips():
    assert scaled_steps(30, 2.0**40, lambda w: w.half().square().float().sum()) < 2.0**20


@correct
def a_scaled_loss_that_overflows_by_itself():
    w, scaler = leaf(1), torch.amp.GradScaler("cpu", init_scale=2.0**10)
    scaled = scaler.scale(w.half() + 1000)
    scaled.backward()
    assert scaled.isinf() and w.grad.isfinite()


@correct
def two_losses_scaled_ahead():
    w, scaler = leaf(), torch.amp.GradScaler("cpu", init_scale=2.0**30)
    for loss in scaler.scale([w.half().sum().float(), w.half().mean().float()]):
        loss.backward()
    assert w.grad.isinf().all()


@pytest.mark.parametrize("program", CORRECT)
def test_correct_code_draws_nothing(program, readings, level):
    assert findings_of(program, level) == []


def test_a_scaler_that_skips_every_step(readings):
    finding = silent_finding_of(lambda: scaled_steps(12, 4.0, lambda w: root(w * 0).sum()))
    assert_located(finding, KIND)
    assert "from 4 to 0.00390625" in finding.notes[-1]


@pytest.mark.parametrize(
    ("slip", "passes"), [(None, 1), (None, 14), ("a new scaler", 1), ("a fixed scale", 3)]
)
def test_a_scaler_whose_scale_cannot_fall(slip, passes):
    def program():
        w, scaler = leaf(), None
        optimizer, start = torch.optim.SGD([w], 1e-4), w.tolist()
        for _ in range(26):
            if scaler is None or slip == "a new scaler":
                # It grows at once, so that it overflows again and again at the same scale.
                scaler = torch.amp.GradScaler("cpu", growth_interval=1)
            optimizer.zero_grad()
            for _ in range(passes):
                scaler.scale((w.half() * 4).float().sum()).backward()
            scaler.step(optimizer)
            scaler.update(2.0**16 if slip == "a fixed scale" else None)
        assert (w.tolist() == start) == bool(slip)

    findings = findings_of(program, "light")
    assert [each.kind for each in findings] == [KIND] * bool(slip)
    assert all("Make the GradScaler once" in each.fix.message for each in findings)


@pytest.mark.parametrize(("bug", "every"), [(in_forward, 3), (in_backward, 3), (in_backward, 20)])
def test_a_scaler_that_skips_some_steps_until_its_scale_is_gone(bug, every):
    def program(skips):
        steps = itertools.count(1)
        scaled_steps(skips * every, 2.0**8, lambda w: bug(w, next(steps) % every == 0).tanh().sum())

    assert findings_of(lambda: program(9), "light") == []
    assert_located(finding := silent_finding_of(lambda: program(14), "light"), KIND)
    assert finding.certain and "from 256 to" in finding.notes[-1]


def test_a_scaler_does_not_skip_a_nan_loss_whose_gradients_are_finite(readings, level):
    def loss_of(w):
        return (-1 - w.abs()).log().sum()  # @cause

    finding = silent_finding_of(lambda: scaled_steps(1, 4.0, loss_of), level)
    assert_located(finding, KIND)
    assert "skipped" not in str(finding)


def by_a_scaler(loss, optimizer, scaler):
    scaler.scale(loss).backward()
    scaler.step(optimizer)
    scaler.update()


def by_a_test(loss, optimizer, _scaler):
    if loss.isfinite():
        loss.backward()
        optimizer.step()


def by_its_number(loss, optimizer, _scaler):
    if math.isfinite(loss.item()):
        loss.backward()
        optimizer.step()


@pytest.mark.parametrize("step", [by_a_scaler, by_a_test, by_its_number])
@pytest.mark.parametrize("has_statistics", [True, False])
def test_a_skipped_step_is_an_error_if_it_spoils_running_statistics(
    has_statistics, step, level, readings
):
    layer, norm = nn.Linear(4, 4), nn.BatchNorm1d(4, track_running_stats=has_statistics)
    optimizer = torch.optim.SGD([*layer.parameters(), *norm.parameters()], 0.01)
    scaler = torch.amp.GradScaler("cpu")
    with workbench.trace(level) as trace:
        for number in range(7):
            optimizer.zero_grad()
            loss = norm(in_forward(layer(torch.randn(3, 4)), number == 4)).tanh().sum()
            step(loss, optimizer, scaler)
    assert layer.weight.isfinite().all()
    errors = [each for each in trace.findings if each.severity != "note"]
    assert len(errors) == has_statistics == norm.eval()(torch.randn(3, 4)).isnan().any()
    for finding in errors:
        assert_located(finding, KIND)
        assert "running statistics" in finding.notes[-1]


def test_one_that_is_only_read_is_a_note(level):
    def program():
        w = zeros()
        total = (w / w).sum()  # @cause
        if math.isfinite(total.item()):
            total.backward()

    finding = silent_finding_of(program, level)
    assert_located(finding, KIND)
    assert finding.severity == "note"


@pytest.mark.parametrize("make_nan", [in_forward, in_backward])
@pytest.mark.parametrize("bad_pass", range(4, 8))
def test_the_step_after_an_accumulated_nan_is_not_blamed(bad_pass, make_nan, level, readings):
    def program():
        model = nn.Linear(4, 4)
        optimizer = torch.optim.Adam(model.parameters())
        for number in range(16):
            y = make_nan(model(torch.randn(3, 4)), number == bad_pass)
            y.square().sum().backward()
            if number % 4 == 3:
                optimizer.step()
                optimizer.zero_grad()

    assert_located(silent_finding_of(program, level), KIND)


def ruin(model, update):
    for _ in range(3):
        model.zero_grad()
        y = model(torch.randn(3, 4))
        (y - y[:1]).pow(2).sum(1).sqrt().mean().backward()  # @cause
        update()


def by_an_optimizer(model):
    return torch.optim.SGD(model.parameters(), 0.1).step


def by_hand(model):
    def update():
        with torch.no_grad():
            for weight in model.parameters():
                weight -= 0.1 * weight.grad

    return update


@pytest.mark.parametrize("updating", [by_an_optimizer, by_hand])
@pytest.mark.parametrize("earlier", [None, "light", "full"])
def test_a_rerun_on_ruined_weights_blames_no_line(earlier, updating):
    model = nn.Linear(4, 4)
    update = updating(model)
    with workbench.trace(earlier) if earlier else contextlib.nullcontext():
        ruin(model, update)
        finding = silent_finding_of(lambda: ruin(model, update))
        assert (finding.kind, finding.cause, finding.certain) == ("nonfinite", None, False)
        assert finding.fix.message.startswith("Re-initialise")

        model = nn.Linear(4, 4)
        assert_located(silent_finding_of(lambda: ruin(model, updating(model))), "nonfinite")


@pytest.mark.parametrize("at", [0, 12])
@pytest.mark.parametrize(
    ("loss_of", "target"),
    [
        (torch.nn.functional.cross_entropy, torch.zeros(4, dtype=torch.long)),
        (torch.nn.functional.mse_loss, torch.zeros(4, 2)),
        (lambda scores, target: (scores * target).mean(), torch.ones(4, 2)),
    ],
)
def test_an_empty_batch(loss_of, target, at, level):
    def program():
        model = torch.nn.Linear(3, 2)
        for step in range(at + 1):
            size = 0 if step == at else 4
            loss_of(model(torch.ones(size, 3)), target[:size]).backward()

    (finding,) = findings_of(program, level)
    assert finding.certain and "is empty" in finding.notes[0], finding
    assert "something to average" in finding.fix.message
