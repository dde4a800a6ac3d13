"""What a program wraps around its model or its optimizer does not move the line."""

import itertools
from functools import partial

import pytest
import torch
import torch.distributed as dist
from support import (
    assert_located,
    finding_of,
    findings_of,
    in_backward,
    in_forward,
    silent_finding_of,
)
from support import train as fit
from torch import nn
from torch.utils.checkpoint import checkpoint

import workbench

BAD_STEP, STEPS = 20, 24


class Net(nn.Module):
    def __init__(self, bug=lambda h, is_bad: h):
        super().__init__()
        self.body, self.head, self.bug, self.calls = nn.Linear(4, 4), nn.Linear(4, 1), bug, 0

    def forward(self):
        self.calls += 1
        h = self.bug(self.body(torch.randn(8, 4)), self.calls == BAD_STEP)
        return self.head(h).square().mean()


def cut(h, _is_bad):
    return h.detach()  # @cause


def spike(h, is_bad):
    return h * (1e5 if is_bad else 1)  # @cause


def train(model, after_step=lambda: None):
    # Its steps are as small after a spike as before, so the weights do not diverge.
    optimizer = torch.optim.Rprop(model.parameters(), lr=1e-6, step_sizes=(1e-6, 1e-6))
    for _ in range(STEPS):
        optimizer.zero_grad()
        model().backward()
        optimizer.step()
        after_step()


@pytest.fixture
def group():
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    yield
    dist.destroy_process_group()


def with_a_backward_hook(model):
    model.head.register_full_backward_hook(lambda *_: None)
    return model


def with_a_sink(model):
    return nn.parallel.DistributedDataParallel(model, find_unused_parameters=True)


def with_a_reentrant_checkpoint(model):
    forward = model.head.forward
    model.head.forward = lambda h: checkpoint(forward, h, use_reentrant=True)
    return model


@pytest.mark.filterwarnings("ignore:Full backward hook")
@pytest.mark.parametrize("wrap", [with_a_backward_hook, with_a_sink, with_a_reentrant_checkpoint])
@pytest.mark.parametrize(
    ("bug", "kind"), [(in_backward, "nonfinite"), (spike, "exploding-gradient")]
)
def test_a_late_bug_behind_one_of_torchs_own_functions(bug, kind, wrap, group):
    assert_located(silent_finding_of(lambda: train(wrap(Net(bug))), "light"), kind)


class OwnCheckpoint(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, function):
        ctx.x, ctx.function = x.detach().requires_grad_(), function
        return function(x)

    @staticmethod
    def backward(ctx, gradient):
        with torch.enable_grad():
            ctx.function(ctx.x).backward(gradient)
        return ctx.x.grad, None


def test_a_late_nan_in_a_hand_written_checkpoint():
    model = Net(lambda h, is_bad: OwnCheckpoint.apply(h, lambda x: in_backward(x, is_bad)))
    assert_located(silent_finding_of(lambda: train(model), "light"), "nonfinite")


class Reverse(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x

    @staticmethod
    def backward(ctx, gradient):
        return -gradient


def steep(h, is_bad):
    return h + (h - h.detach() + (1e-22 if is_bad else 1)).sqrt()  # @cause


@pytest.mark.parametrize("bug", [spike, steep])
def test_a_late_spike_before_a_function(bug):
    model = Net(lambda h, is_bad: Double.apply(bug(h, is_bad)))
    finding = findings_of(lambda: train(model), "light")[0]
    assert_located(finding, "exploding-gradient", certain=bug is spike)


def test_a_function_that_returns_its_argument_is_no_cut(level):
    model = Net(lambda h, is_bad: cut(Reverse.apply(h), is_bad))
    assert_located(silent_finding_of(lambda: train(model), level), "detached-graph")


def test_a_late_nan_before_a_function_that_returns_its_argument():
    model = Net(lambda h, is_bad: Reverse.apply(in_backward(h, is_bad)))
    assert_located(silent_finding_of(lambda: train(model), "light"), "nonfinite", certain=False)


def test_a_gradient_behind_a_modules_hook_comes_with_a_warning():
    model = with_a_backward_hook(Net())
    with workbench.trace() as trace:
        model().backward()
    with pytest.warns(RuntimeWarning, match="does not run the hook"):
        trace.gradient(next(op for op in trace.ops if op.name == "linear"))


class Double(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return (x + 0) * 2

    @staticmethod
    def backward(ctx, gradient):
        return 2 * gradient


@pytest.mark.parametrize("is_compiled", [False, True])
def test_a_result_with_a_backward_of_its_own_is_not_taken_for_a_parameter(is_compiled, level):
    layer = nn.Linear(4, 1)
    predict = (
        torch.compile(layer, backend="aot_eager")
        if is_compiled
        else lambda x: Double.apply(layer(x))
    )

    def program():
        x, y = torch.randn(8, 4), torch.randn(8)
        (predict(x) - y).square().mean().backward()  # @cause

    assert_located(silent_finding_of(program, level), "accidental-broadcast")


def in_a_reentrant_checkpoint(x):
    return checkpoint(torch.sin, x, use_reentrant=True)


@pytest.mark.filterwarnings("ignore:None of the inputs")
@pytest.mark.parametrize("function", [Double.apply, Reverse.apply, in_a_reentrant_checkpoint])
def test_a_function_that_runs_with_gradients_off_is_not_blamed(function, level):
    def in_a_block():
        x = torch.ones(3, requires_grad=True)
        with torch.no_grad():
            y = function(x) * 2
        y.sum().backward()

    def left_off():
        x = torch.ones(3, requires_grad=True)
        torch.set_grad_enabled(False)  # @cause
        function(x).sum().backward()

    assert "argument of `apply`" not in finding_of(in_a_block, level).fix.message
    with torch.enable_grad():
        assert_located(finding_of(left_off, level), "grad-mode-off")


@pytest.mark.filterwarnings("ignore:.*torch.jit.script")
def test_torchscript_that_runs_with_gradients_off(level):
    model, x = torch.jit.script(nn.Linear(4, 1)), torch.ones(2, 4)

    def left_off():
        torch.set_grad_enabled(False)  # @cause
        model(x).sum().backward()

    in_a_block = finding_of(lambda: torch.no_grad()(model)(x).sum().backward(), level)
    assert in_a_block.kind == "detached-graph" and "runs with gradients off" in str(in_a_block)
    with torch.enable_grad():
        assert_located(finding_of(left_off, level), "grad-mode-off")


def test_a_write_to_out_from_a_subclass(level):
    class Tagged(torch.Tensor):
        pass

    def program():
        queue, new = torch.ones(3), torch.ones(3).as_subclass(Tagged)
        y = torch.ones(3, requires_grad=True) * queue
        torch.add(new, 1, out=queue)  # @cause
        y.sum().backward()

    assert_located(finding_of(program, level), "inplace-mutation")


def test_an_inference_tensor_that_a_checkpoint_saves(level):
    def program():
        with torch.inference_mode():
            features = torch.ones(8, 4)  # @cause
        checkpoint(nn.Linear(4, 1), features[:2], use_reentrant=False)

    finding = finding_of(program, level)
    assert finding.kind == "inference-tensor" and "@cause" in finding.cause.source


def test_a_detached_term_inside_ddp(level, group):
    class Penalised(Net):
        def forward(self):
            penalty = self.body.weight.square().sum().item()  # @cause
            return super().forward() + penalty

    finding = silent_finding_of(lambda: train(with_a_sink(Penalised())), level)
    assert_located(finding, "detached-graph")


def test_another_models_finite_pass_does_not_make_a_nan_news_again():
    other = Net()
    optimizer = torch.optim.SGD(other.parameters(), lr=0.01)

    def train_the_other():
        optimizer.zero_grad()
        other().backward()
        optimizer.step()

    finding = silent_finding_of(lambda: train(Net(in_forward), train_the_other), "light")
    assert_located(finding, "nonfinite")


def without_grad(h):
    with torch.no_grad():
        return h.tanh()  # @cause


INSIDE = {
    "no_grad": without_grad,
    "detach": lambda h: h.detach(),  # @cause
    "data": lambda h: h.data,  # @cause
    "round": lambda h: h.round(),  # @cause
    "comparison": lambda h: (h > 0).float(),  # @cause
    "stable softmax": lambda h: (h - h.max().detach()).exp(),
    "straight through": lambda h: h + (h.round() - h).detach(),
    "mask": lambda h: h * (h > 0),
    "Function": Double.apply,
}


@pytest.mark.parametrize("name", INSIDE)
def test_a_cut_inside_a_reentrant_checkpoint(name, level):
    def program():
        model, inner = Net(), nn.Linear(4, 4)
        model.inner = inner
        model.bug = lambda h, _: checkpoint(
            lambda x: x + INSIDE[name](inner(x)), h, use_reentrant=True
        )
        fit(model, model.parameters(), steps=6)

    findings = findings_of(program, level)
    assert len(findings) == (name in ("no_grad", "detach", "data", "round", "comparison"))
    for finding in findings:
        assert_located(finding, "detached-graph")
        assert "inner.weight" in finding.message and "body" not in finding.message


@pytest.mark.parametrize("name", ["no_grad", "detach", "data", "comparison"])
@pytest.mark.parametrize("depth", [1, 2])
def test_a_reentrant_checkpoint_whose_only_result_is_cut(name, depth, level):
    def block(x):
        result = INSIDE[name](x * (x > 0) - x.max().detach())
        logged.append(x.detach().mean())
        return result

    def nested(x, depth):
        inner = block if depth == 1 else lambda y: nested(y, depth - 1)
        return checkpoint(inner, x, use_reentrant=True)

    logged = []
    finding = finding_of(lambda: train(Net(lambda h, _: nested(h, depth))), level)
    assert_located(finding, "detached-graph")


def test_a_fixed_network_inside_a_reentrant_checkpoint(level):
    def guided(x):
        with torch.no_grad():
            guide = model.teacher(x).detach()
        return x + guide

    model = Net(lambda h, _: checkpoint(guided, h, use_reentrant=True))
    model.teacher = nn.Linear(4, 4).eval()
    assert findings_of(lambda: fit(model, model.parameters(), steps=6), level) == []


def stepping_in_backward(*models):
    def step(parameter):
        optimizers[parameter].step()
        optimizers[parameter].zero_grad()

    parameters = [each for model in models for each in model.parameters()]
    optimizers = {each: torch.optim.SGD([each], lr=0.01) for each in parameters}
    for parameter in optimizers:
        parameter.register_post_accumulate_grad_hook(step)


def train_in_backward(bug):
    stepping_in_backward(model := Net(bug))
    for _ in range(STEPS + 6):
        model().backward()


def dead(h, _is_bad):
    return (h - 100).relu()  # @cause


def cut_late():
    calls = itertools.count()
    return lambda h, _: cut(h, _) if next(calls) > 15 else h


@pytest.mark.parametrize(
    ("bug", "kind"),
    [
        (lambda: in_forward, "nonfinite"),
        (lambda: in_backward, "nonfinite"),
        (lambda: cut, "detached-graph"),
        (cut_late, "detached-graph"),
        (lambda: dead, "zero-gradient"),
    ],
)
@pytest.mark.parametrize("level", ["light", "full"])
def test_a_bug_whose_optimizers_step_inside_backward(bug, kind, level):
    assert_located(silent_finding_of(lambda: train_in_backward(bug()), level), kind)


@pytest.mark.parametrize("level", ["light", "full"])
def test_a_spike_whose_optimizers_step_inside_backward(level, readings):
    assert_located(findings_of(lambda: train_in_backward(spike), level)[0], "exploding-gradient")


class Scale(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, factor):
        return x * factor  # @cause

    @staticmethod
    def backward(ctx, gradient):
        return gradient, None


class ScaleByAKernel(Scale):
    @staticmethod
    def forward(ctx, x, factor):
        with torch._C.DisableTorchFunction():
            return x * factor


def scale(x, factor: float):
    return x * factor


def through(function):
    return lambda h, is_bad: function(h, 1e5 if is_bad else 1.0)  # @cause


@pytest.mark.filterwarnings("ignore:.*torch.jit.script")
@pytest.mark.parametrize("level", ["light", "full"])
@pytest.mark.parametrize(
    "bug",
    [
        lambda: lambda h, is_bad: checkpoint(spike, h, is_bad, use_reentrant=True),
        lambda: lambda h, is_bad: checkpoint(spike, h, is_bad, use_reentrant=False),
        lambda: lambda h, is_bad: Scale.apply(h, 1e5 if is_bad else 1),
        lambda: through(ScaleByAKernel.apply),
        lambda: through(torch.jit.script(scale)),
    ],
    ids=["reentrant", "checkpoint", "function", "kernel", "script"],
)
def test_a_spike_is_not_blamed_on_the_call_that_takes_it(bug, level):
    finding = findings_of(lambda: train(Net(bug())), level)[0]
    assert finding.kind == "exploding-gradient", finding
    assert "@cause" in finding.cause.source, finding


def test_adversaries_whose_optimizers_step_inside_backward(level):
    def program():
        maker, judge, spare = nn.Linear(4, 4), nn.Linear(4, 1), nn.Linear(4, 1)
        stepping_in_backward(maker, judge, spare)
        for _ in range(8):
            for _ in range(5):
                judge(maker(torch.randn(8, 4)).detach()).square().mean().backward()
            judge.requires_grad_(False)
            (judge(maker(torch.randn(8, 4))) - 1).square().mean().backward()
            judge.requires_grad_(True)

    assert findings_of(program, level) == []


def with_master_weights(model, make, clears=""):
    masters = {each: make(each.detach().double()) for each in model.parameters()}
    optimizer = torch.optim.SGD(masters.values(), lr=0.01)
    for _ in range(6):
        model.zero_grad()
        model().backward()
        if clears == "the model's":
            model.zero_grad()  # @cause
        for weight, master in masters.items():
            master.grad = None if weight.grad is None else weight.grad.double()
        if clears == "the masters'":
            optimizer.zero_grad()  # @cause
        if clears == "what has been copied":
            model.zero_grad()
        optimizer.step()
        for weight, master in masters.items():
            weight.data.copy_(master.data)


MASTERS = pytest.mark.parametrize("make", [nn.Parameter, lambda copy: copy.requires_grad_()])


@MASTERS
@pytest.mark.parametrize("clears", ["", "what has been copied"])
@pytest.mark.parametrize("has_a_cut", [False, True])
def test_master_weights_are_followed_to_their_copies(has_a_cut, clears, make, level):
    model = partial(Net, cut) if has_a_cut else Net
    findings = findings_of(lambda: with_master_weights(model(), make, clears), level)
    assert len(findings) == has_a_cut
    for finding in findings:
        assert_located(finding, "detached-graph")
        assert "body.weight" in finding.message


@MASTERS
@pytest.mark.parametrize("clears", ["the model's", "the masters'"])
def test_gradients_that_are_cleared_on_their_way_through_master_weights(clears, make, level):
    with workbench.trace(level) as trace:
        with_master_weights(model := Net(), make, clears)
    (finding,) = trace.findings
    assert_located(finding, "unapplied-gradient")
    assert finding.fix.rewrite is None
    assert trace.why(model.body.weight).cause == finding.cause


def test_a_late_nan_that_reaches_only_the_weights_in_a_reentrant_checkpoint(level):
    weight = nn.ParameterList([torch.ones(4)])

    class Model(nn.Module):
        def forward(self, is_bad):
            x = torch.ones(4, requires_grad=True)
            return checkpoint(lambda x: x + in_backward(weight[0], is_bad), x, use_reentrant=True)

    def program():
        model = Model()
        model.weight = weight
        for is_bad in (False, False, True):
            model(is_bad).sum().backward()

    assert_located(silent_finding_of(program, level), "nonfinite")


@pytest.mark.parametrize("last_op", [in_forward, in_backward])
def test_a_late_nan_before_a_reentrant_checkpoint_whose_recomputation_is_kept(last_op, level):
    layers, cache = nn.ModuleList([nn.Linear(4, 4), nn.Linear(4, 4)]), {}

    def second(x):
        cache["keys"] = layers[1](x)
        return cache["keys"] * 2

    def step(is_bad):
        x = torch.ones(4, requires_grad=True)
        x = checkpoint(lambda x: last_op(layers[0](x), is_bad), x, use_reentrant=True)
        checkpoint(second, x, use_reentrant=True).sum().backward()

    finding = silent_finding_of(lambda: list(map(step, (False, False, True))), level)
    assert_located(finding, "nonfinite")
