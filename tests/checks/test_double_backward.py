from functools import partial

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
from torch.autograd import grad
from torch.autograd.function import once_differentiable

import workbench

KIND = "double-backward"
RAISING, raising = collected()
SILENT, silent = collected()
CORRECT, correct = collected()


class Once(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x * x

    @staticmethod
    @once_differentiable
    def backward(ctx, incoming):
        return incoming * 2 * ctx.saved_tensors[0]


class InNumpy(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x * 2

    @staticmethod
    def backward(ctx, incoming):
        return torch.from_numpy(incoming.detach().numpy() * 2)


def saving(keep, slope):
    class Saving(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            y = x.relu().exp()
            ctx.save_for_backward(*keep(x, y))
            return y

        @staticmethod
        def backward(ctx, incoming):
            return incoming * slope(*ctx.saved_tensors)

    return Saving.apply


def penalise(y, x):
    (slope,) = grad(y.sum(), x, create_graph=True)
    slope.square().sum().backward()


@raising
def a_builtin():
    x = leaf()
    y = F.hardsigmoid(x.sin())  # @cause
    penalise(y.exp(), x)


@raising
def a_loss_function():
    x = leaf(3, 2)
    y = F.multi_margin_loss(x, torch.tensor([0, 1, 0]))  # @cause
    penalise(y.exp(), x)


@raising
def by_backward_with_create_graph():
    x = leaf()
    y = F.hardsigmoid(x)  # @cause
    y.exp().sum().backward(create_graph=True)
    x.grad.sum().backward()


@raising
def once():
    x = leaf()
    y = Once.apply(x.sin())  # @cause
    penalise(y.exp(), x)


@raising
def once_with_no_graph_at_all():
    x = leaf()
    y = Once.apply(x)  # @cause
    penalise(y, x)


@raising
def once_under_grad():
    x = leaf()
    y = Once.apply(x)  # @cause
    (slope,) = grad(y.exp().sum(), x, create_graph=True)
    grad(slope.sum(), x)


@raising
def a_hessian_without_create_graph():
    x = leaf()
    (slope,) = grad(x.exp().sum(), x)  # @cause
    grad(slope.sum(), x)


@raising
def a_jacobian_without_create_graph():
    slopes = torch.autograd.functional.jacobian(torch.exp, leaf())  # @cause
    slopes.sum().backward()


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("program", RAISING)
def test_what_raises(program, level):
    assert_located(finding_of(program, level), KIND)


@silent
def a_penalty():
    x, w = leaf(), leaf()
    y = (x * w).sin().sum()
    (slope,) = grad(y, x, retain_graph=True)  # @cause
    (y + 10 * (slope.norm() - 1) ** 2).backward()


@silent
def a_penalty_that_was_made_a_leaf():
    x, w = leaf(), leaf()
    y = (x * w).sin().sum()
    (slope,) = grad(y, x, retain_graph=True)  # @cause
    (y + slope.norm().requires_grad_()).backward()


@silent
def a_residual_that_trains_only_its_coefficient():
    model, coefficient = nn.Linear(4, 4), leaf()

    def loss():
        x = leaf()
        (slope,) = grad(model(x).sin().sum(), x)  # @cause
        return (slope - coefficient).square().sum()

    train(loss, [*model.parameters(), coefficient])


@silent
def a_penalty_on_the_weights_own_gradient():
    w = leaf()
    y = w.sin().sum()
    (slope,) = grad(y, w, retain_graph=True)  # @cause
    (y + slope.norm()).backward()


@silent
def a_residual():
    x, w = leaf(), leaf()
    u = (x * w).sin()
    (slope,) = grad(u.sum(), x, retain_graph=True)  # @cause
    (slope + u).square().mean().backward()


@silent
def a_backward_in_numpy():
    x, w = leaf(), leaf()
    y = InNumpy.apply(x * w)  # @cause
    penalise(y.exp(), x)


@silent
def an_intermediate_result_saved():
    x = leaf()
    y = saving(lambda x, y: [y * (x > 0)], lambda slope: slope)(x)  # @cause
    penalise(y.sin(), x)


@silent
def a_penalty_on_dot_grad():
    model = nn.Linear(4, 1)
    loss = model(torch.ones(4)).square().sum()
    loss.backward(retain_graph=True)  # @cause
    (loss + model.weight.grad.norm()).backward()


@pytest.mark.parametrize("program", SILENT)
def test_what_does_not(program, level):
    assert_located(silent_finding_of(program, level), KIND)


@correct
def a_proper_penalty():
    x = leaf()
    penalise((x * leaf()).sin(), x)


@correct
def the_output_and_a_mask_saved():
    x = leaf()
    penalise(saving(lambda x, y: [y, (x > 0).to(x.dtype)], torch.mul)(x).sin(), x)


@correct
def adversarial_training():
    model, x = nn.Linear(4, 1), leaf()
    (slope,) = grad(model(x).sum(), x)
    model(x + 0.1 * slope).square().sum().backward()


@correct
def first_order_meta_learning():
    w = fast = leaf()
    for _ in range(2):
        (slope,) = grad(fast.square().sum(), fast, retain_graph=True)
        fast = fast - 0.1 * slope
    (fast - 1).square().sum().backward()
    assert w.grad is not None


@correct
def a_weight_from_gradient_sizes():
    w = leaf()
    first, second = w.sin().sum(), w.cos().sum()
    sizes = [grad(each, w, retain_graph=True)[0].norm() for each in (first, second)]
    (first + sizes[0] / sizes[1] * second).backward()


def energy(point):
    return (point - 1).square().sum()


@correct
def langevin_sampling():
    x = torch.zeros(4)
    for _ in range(3):
        (slope,) = grad(energy(x.requires_grad_()), x)
        x = x.requires_grad_(False) - 0.1 * slope + torch.randn(4)
    energy(x.requires_grad_()).backward()


@correct
def leapfrog_steps_on_copies():
    x, momentum = torch.zeros(4), torch.randn(4)
    for _ in range(4):
        point = x.clone().requires_grad_()
        momentum = momentum - 0.1 * grad(energy(point), point)[0]
        x = x + 0.1 * momentum


@correct
def a_force_that_moves_points_in_a_box():
    x = torch.zeros(4)
    first = id(x)
    for _ in range(3):
        (slope,) = grad(energy(x.requires_grad_()), x)
        x = (0.9 * x.requires_grad_(False) - 0.1 * slope) % 10
    # The last point can have the address of the first, which has been freed.
    copies = [x.clone() for _ in range(500)]
    energy(next((each for each in copies if id(each) == first), x).requires_grad_()).backward()


@correct
def a_force_as_the_target():
    model = nn.Linear(4, 4)

    def loss():
        x = leaf()
        return F.mse_loss(model(x), grad(energy(x), x)[0])

    loss().backward()
    train(loss, model.parameters())


@correct
def matching_a_gradient_by_training_the_input():
    model, x = nn.Linear(4, 1), leaf()
    (target,) = grad(model(torch.ones(4)).square(), model.weight)

    def loss():
        (own,) = grad(model(x).square(), model.weight, create_graph=True)
        return (own - target).square().sum()

    train(loss, [x])


@pytest.mark.parametrize("program", CORRECT)
def test_correct_code_draws_nothing(program, level):
    assert findings_of(program, level) == []


class Mixed(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.gate, self.drop = nn.BatchNorm1d(4), nn.Hardsigmoid(), nn.Dropout()

    def forward(self, x, *, times):
        h = Once.apply(self.gate(self.drop(self.norm(x))))
        return {"loss": F.multi_margin_loss(h * times, torch.tensor([0, 1, 0]))}


def test_the_ops_are_listed_before_training_and_the_model_is_untouched():
    model, x = Mixed(), torch.randn(3, 4)
    state = torch.get_rng_state()
    nodes = workbench.check_double_backward(model, x, times=2)
    assert [node.name for node in nodes] == [
        "HardsigmoidBackward0",
        "OnceBackward",
        "MultiMarginLossBackward0",
    ]
    assert nodes[0].module.path == "gate"
    assert str(nodes).startswith("3 nodes cannot be differentiated twice")
    assert torch.equal(torch.get_rng_state(), state) and not x.requires_grad
    assert model.norm.weight.grad is None and model.norm.num_batches_tracked == 0


def test_a_model_with_none_and_bad_input():
    model = nn.Sequential(nn.Conv1d(1, 2, 1), nn.ReLU(inplace=True), nn.MaxPool1d(2))
    assert workbench.check_double_backward(model, torch.ones(1, 1, 4)) == []
    with pytest.raises(TypeError, match="a module or a function"):
        workbench.check_double_backward("model")
    with pytest.raises(ValueError, match="no tensor that requires grad"):
        workbench.check_double_backward(torch.argmax, torch.ones(2))


def train_with_a_penalty(late):
    """The last step is far from any that is watched closely."""
    weight = leaf()
    for step in range(30):
        x = leaf()
        y = late((x * weight).tanh(), step == 29)
        (slope,) = grad(y.sum(), x, create_graph=True)
        yield weight, slope.square().sum()


def test_a_routine_second_derivative_runs_without_hooks_and_still_gets_its_write():
    def program():
        for step, (weight, loss) in enumerate(train_with_a_penalty(lambda y, _: y)):
            with torch.no_grad():
                (weight if step == 29 else torch.ones(4)).mul_(2)  # @cause
            loss.backward()

    with pytest.raises(RuntimeError), workbench.trace("light") as trace:
        program()
    assert_located(trace.findings[0], "inplace-mutation")
    assert not [*trace._tracing.subject()[1].backwards.values()][-1].has_hooks


def test_a_late_op_with_no_second_derivative_on_an_old_line():
    def late(y, is_last):
        margin = partial(F.multi_margin_loss, target=torch.tensor(0))
        return (margin if is_last else torch.mean)(y).sin()  # @cause

    def program():
        for _, loss in train_with_a_penalty(late):
            loss.backward()

    finding = finding_of(program, "light")
    assert_located(finding, KIND)
    assert "multi_margin" in finding.message
