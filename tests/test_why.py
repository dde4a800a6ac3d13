"""`why` and `parameters`, on live and loaded traces."""

import contextlib
import dataclasses
import math
import random
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from msgspec.structs import replace
from support import Loop, leaf, train
from torch import nn

import workbench
from workbench.analysis.parameters import Histories

X = torch.linspace(-1, 1, 12).view(3, 4)


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.body, self.head, self.spare = nn.Linear(4, 4), nn.Linear(4, 1), nn.Linear(4, 1)

    def forward(self, x, between=torch.tanh):
        return self.head(between(self.body(x))).square().mean()


class SendsNone(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, grad):
        return None  # @cause


class TakesAList(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, weights):
        return nn.functional.linear(x, *weights)

    @staticmethod
    def backward(ctx, grad):
        return grad, None


def healthy(net):
    train(lambda: net(X), net.parameters())


def frozen(net):
    net.body.requires_grad_(False)  # @cause
    healthy(net)


def frozen_later(net):
    healthy(net)
    for parameter in net.body.parameters():
        parameter.requires_grad = False  # @cause
    healthy(net)


def frozen_after_the_last_pass(net):
    healthy(net)
    net.body.requires_grad_(False)  # @cause


def frozen_every_other_pass(net):
    optimizer = torch.optim.SGD(net.parameters(), 0.01)
    for is_on in (True, False) * 3:
        net.body.requires_grad_(is_on)
        optimizer.zero_grad()
        net(X).backward()
        optimizer.step()


def only_logged(net):
    def loss():
        net.body(X)  # @cause
        return net.head(X).sum()

    train(loss, net.parameters())


def cut(net):
    train(lambda: net(X, lambda h: h.detach()), net.parameters())  # @cause


def cut_late(net):
    steps = iter(range(16))

    def between(hidden):
        return hidden.detach() if next(steps) > 9 else hidden  # @cause

    train(lambda: net(X, between), net.parameters(), 16)


def cut_from_a_loss_that_then_fails(net):
    net.body(X).argmax().float().backward()  # @cause


def a_teacher(net):
    def loss():
        with torch.no_grad():
            target = net.body(X)  # @cause
        return (net.head(X) - target).square().mean()

    train(loss, net.head.parameters())


def a_backward_that_sends_none(net):
    train(lambda: net(X, lambda h: SendsNone.apply(h)), net.parameters())


def hidden_from_a_function(net):
    def loss():
        hidden = TakesAList.apply(net.spare(X) * X, list(net.body.parameters()))  # @cause
        return net.head(hidden).square().mean()

    train(loss, net.parameters())


def in_no_optimizer(net):
    optimizer = torch.optim.SGD(net.head.parameters(), 0.01)  # @cause
    for _ in range(2):
        net.zero_grad()
        net(X).backward()
        optimizer.step()


def left_out_of_the_inputs(net):
    net(X).backward(inputs=[net.head.weight])  # @cause


def in_an_optimizer_that_never_steps(net):
    net.idle = torch.optim.SGD(net.body.parameters(), 0.01)  # @cause
    train(lambda: net(X), net.head.parameters(), 2)


def never_stepped(net):
    net(X).backward()  # @cause


def cleared(net):
    optimizer = torch.optim.SGD(net.parameters(), 0.01)
    net(X).backward()
    optimizer.zero_grad()  # @cause
    optimizer.step()


def at_a_rate_of_zero(net):
    groups = [{"params": net.head.parameters()}, {"params": net.body.parameters(), "lr": 0}]
    optimizer = torch.optim.SGD(groups, 0.01)  # @cause
    net(X).backward()
    optimizer.step()  # @cause


def left_out_of_the_second_optimizer(net):
    healthy(net)
    optimizer = torch.optim.SGD(net.head.parameters(), 0.01)  # @cause
    for _ in range(6):
        net.zero_grad()
        net(X).backward()
        optimizer.step()


def updated_by_hand(net):
    for _ in range(3):
        net.zero_grad()
        net(X).backward()
        for parameter in (*net.body.parameters(), *net.head.parameters()):
            parameter.data -= 0.1 * parameter.grad


def converted_on_the_way(net):
    healthy(net)
    net.double()
    train(lambda: net(X.double()), net.parameters())
    net.float()


def dead(net):
    train(lambda: net(X, lambda h: (h - 100).relu()), net.parameters(), 4)  # @cause


def rounded_away(net):
    net.bfloat16()
    optimizer = torch.optim.SGD(net.parameters(), 1e-7)
    for _ in range(4):
        optimizer.zero_grad()
        net(X.bfloat16()).backward()
        optimizer.step()  # @cause


def not_finite(net):
    train(lambda: net(X, lambda h: (h - 100).sqrt()), net.parameters())  # @cause


AT_BOTH = {
    healthy: "learning",
    frozen: "frozen",
    frozen_later: "frozen",
    frozen_after_the_last_pass: "frozen",
    frozen_every_other_pass: "learning",
    only_logged: "unused",
    cut: "detached",
    cut_late: "detached",
    cut_from_a_loss_that_then_fails: "detached",
    a_teacher: "detached",
    a_backward_that_sends_none: "detached",
    hidden_from_a_function: "detached",
    in_no_optimizer: "unapplied",
    left_out_of_the_inputs: "unused",
    in_an_optimizer_that_never_steps: "unapplied",
    never_stepped: "unapplied",
    cleared: "unapplied",
    at_a_rate_of_zero: "unapplied",
    left_out_of_the_second_optimizer: "unapplied",
    updated_by_hand: "learning",
    converted_on_the_way: "learning",
}
BY_VALUES = {dead: "zero", rounded_away: "lost", not_finite: "nonfinite"}
KINDS = ["detached-graph", "unapplied-gradient", "lost-update"]


def traced(program, level="full"):
    net = Net()
    with contextlib.suppress(RuntimeError), workbench.trace(level) as trace:
        program(net)
    return trace, net


def assert_verdict(answer, verdict):
    assert answer.verdict == verdict, answer
    assert answer.cause is None if verdict == "learning" else "@cause" in answer.cause.source, (
        answer
    )


@pytest.mark.parametrize("ignored", [[], KINDS], ids=["findings", "rows"])
@pytest.mark.parametrize(
    ("program", "level"),
    [(program, "full") for program in AT_BOTH | BY_VALUES] + [(p, "light") for p in AT_BOTH],
)
def test_each_verdict_and_its_line(program, level, ignored, tmp_path):
    workbench.configure(ignore=ignored)
    trace, net = traced(program, level)
    trace.save(tmp_path / "trace", whole_source=True)
    loaded = workbench.load(tmp_path / "trace")
    (row,) = [row for row in loaded.parameters if row.name == trace.why(net.body.weight).name]
    for answer in (trace.why(net.body.weight), trace.why(net.body), loaded.why(row.name), row):
        assert_verdict(answer, (AT_BOTH | BY_VALUES)[program])


def test_the_table_has_every_parameter_with_its_norms_and_ratios():
    net, norms, ratios = Net(), [], []
    with workbench.trace() as trace:
        optimizer = torch.optim.SGD(net.parameters(), 0.1)
        for _ in range(3):
            optimizer.zero_grad()
            net(X).backward()
            net(-X).backward()
            norms.append(net.body.weight.grad.norm().item())
            ratios.append(0.1 * norms[-1] / net.body.weight.norm().item())
            optimizer.step()
    rows = trace.parameters
    assert [row.name for row in rows] == [name for name, _ in net.named_parameters()]
    assert [row.verdict for row in rows] == ["learning"] * 4 + ["unused"] * 2
    assert dict(rows[0].gradient_norms) == pytest.approx(dict(enumerate(norms, 1)), rel=1e-4)
    assert dict(rows[0].update_ratios) == pytest.approx(dict(enumerate(ratios, 1)), rel=1e-3)
    assert rows[0].certain and rows[-1].gradient_norms == rows[-1].update_ratios == []
    assert repr(rows).startswith("6 parameters: 2 unused, 4 learning")
    assert "(2 unused, 4 learning): spare.weight takes part in no" in repr(trace.why(net))
    assert math.isnan(traced(not_finite)[0].why("body.weight").gradient_norms[-1][1])


def test_a_long_run_keeps_its_extremes_and_its_latest_step():
    workbench.configure(buffer_mb=1)
    layer, scales = nn.Linear(4, 1), iter([1] * 38 + [1000] + [1] * 261)
    with workbench.trace() as trace:
        train(lambda: layer(X).sum() * next(scales), layer.parameters(), 300)
    answer = trace.why(layer.bias)
    norms = dict(answer.gradient_norms)
    assert answer.verdict == "learning" and len(norms) < 300
    assert (norms[39], norms[300], answer.update_ratios[-1][0]) == (3000, 3, 300)


def test_a_module_that_was_never_called():
    with workbench.trace() as trace:
        net = Net()
        net.body.requires_grad_(False)  # @cause
    assert_verdict(trace.why(net.body), "frozen")
    assert trace.why(net.head).verdict == "unused"


def test_the_light_level_measures_gradients_and_asks_for_no_rerun(routine):
    trace, _ = traced(healthy, "light")
    answer = trace.why("body.weight")
    assert answer.verdict == "learning" and answer.gradient_norms
    assert "full level" not in repr(answer) + repr(trace.parameters)


def test_tensors_that_are_no_parameters(level):
    net, noise = Net(), leaf(3, 4)
    optimizer = torch.optim.SGD(net.parameters(), 0.1)
    with workbench.trace(level) as trace:
        net.spare.requires_grad_(False)  # frozen
        fixed, data = net.spare(X), X * 2  # data
        hidden = net.body(data + noise)
        side = hidden.exp()
        target = side.detach() + 1  # cut
        logged = hidden.sum()  # logged
        loss = (net.head(hidden) - target).sum()
        loss.backward()  # backward
        optimizer.step()
    for tensor, verdict, comment in [
        (hidden, "learning", None),
        (loss, "learning", None),
        (net.body.weight.grad, "learning", None),
        (side, "detached", "cut"),
        (target, "detached", "cut"),
        (logged, "unused", "logged"),
        (fixed, "frozen", "frozen"),
        (data, "frozen", "data"),
        (noise, "unapplied", None),
        (leaf(), "unused", None),
    ]:
        answer = trace.why(tensor)
        assert answer.verdict == verdict, answer
        assert comment is None or answer.cause.source.endswith(f"# {comment}"), answer


def test_a_frozen_weight_at_the_address_of_a_freed_one(readings):
    with workbench.trace() as trace:
        student = nn.Linear(2, 2, bias=False)
        train(lambda: student(torch.ones(2)).sum(), student.parameters())
        teacher = nn.Linear(2, 2, bias=False).requires_grad_(False)
        teacher(torch.ones(2))
    recording, old = trace._tracing.recording(), id(student.weight)

    def moved(state):
        return replace(state, identity=old)

    freezing = next(op for op in recording.op_rows if op.name == "requires_grad_")
    freezing = replace(freezing, args=(moved(freezing.args[0]), *freezing.args[1:]))
    histories = Histories(dataclasses.replace(recording, op_rows=[freezing]))
    assert histories.find(freezing.args[0]).steps == []
    assert histories.parameters[0].tensor.requires_grad and histories.parameters[0].steps


def test_names_with_several_models_and_tied_weights():
    namespace = {"workbench": workbench, "Net": Net, "healthy": healthy}
    code = """
with workbench.trace() as trace:
    for _ in range(3):
        student = Net()
        student.spare.weight = student.head.weight
        healthy(student)
    teacher = Net().requires_grad_(False)
    teacher(student.body.weight)
"""
    exec(code, namespace)
    trace = namespace["trace"]
    assert len(trace.parameters) == 5 + 6
    assert trace.why("student.spare.weight").name == "student.head.weight"
    assert trace.why("student.body").verdict == "learning"
    assert trace.why("teacher").verdict == "frozen"
    with pytest.raises(ValueError, match=r"could be 'student.body.bias' or 'teacher.body.bias'"):
        trace.why("body.bias")


def test_bad_input_is_refused_with_its_cause(tmp_path):
    trace, net = traced(healthy)
    with pytest.raises(ValueError, match=r"named 'body.wieght'; try 'body.weight'"):
        trace.why("body.wieght")
    with pytest.raises(TypeError, match="a tensor, a module or the name of one, not generator"):
        trace.why(net.parameters())
    with pytest.raises(ValueError, match="this ReLU has no parameters"):
        trace.why(nn.ReLU())
    with pytest.raises(ValueError, match="it recorded no parameter"):
        workbench.trace().why("")
    trace.save(tmp_path / "trace")
    with pytest.raises(ValueError, match="not in this loaded trace"):
        workbench.load(tmp_path / "trace").why(Net())
    assert trace.why(nn.LazyLinear(2)).verdict == "unused"


def test_the_users_text_stays_text():
    model = nn.Sequential()
    model.add_module("<img src=x onerror=alert(1)>", nn.Linear(4, 1))
    with workbench.trace() as trace:
        model(X).sum().backward()  # <script>
    for shown in (trace.parameters, trace.why(model)):
        html = shown._repr_html_()
        assert "&lt;img" in html and "<img" not in html and "<script" not in html


def test_files_of_format_1_answer_without_torch():
    code = """
import sys, workbench
for path in sys.argv[1:]:
    trace = workbench.load(path)
    assert all(trace.why(row.name).verdict == row.verdict for row in trace.parameters)
    print({row.verdict for row in trace.parameters})
assert "torch" not in sys.modules
"""
    files = sorted((Path(__file__).parent / "sharing" / "formats").glob("1-*.wbtrace"))
    done = subprocess.run([sys.executable, "-c", code, *files], capture_output=True, text=True)
    assert done.stdout.splitlines() == ["{'learning'}"] * 2, done.stderr


def verdicts_of(trace):
    return {each.name: trace.why(each.name).verdict for each in trace.parameters}


def test_weights_that_functional_call_puts_into_a_model_are_its_parameters(level):
    model = nn.Linear(4, 2)
    weights = {name: p.detach().clone().requires_grad_() for name, p in model.named_parameters()}
    with workbench.trace(level) as trace:
        optimizer = torch.optim.SGD(weights.values(), lr=0.01)
        for _ in range(4):
            optimizer.zero_grad()
            torch.func.functional_call(model, weights, X).square().mean().backward()
            optimizer.step()
    assert verdicts_of(trace) == {"weight": "learning", "bias": "learning"}


@pytest.mark.filterwarnings("ignore:.*weight_norm")
def test_the_weight_that_weight_norm_removes_is_not_listed(level):
    with workbench.trace(level) as trace:
        loop = Loop(nn.utils.weight_norm(nn.Linear(4, 2))).run()
    assert verdicts_of(trace) == {name: "learning" for name, _ in loop.model.named_parameters()}


@pytest.mark.filterwarnings("ignore:.*torch.jit.script")
def test_a_cut_before_torchscript_is_named(level):
    model = Net()
    model.head = torch.jit.script(model.head)
    with workbench.trace(level) as trace:
        model(X, between=torch.Tensor.detach).backward()
    answer = trace.why("body.weight")
    assert (answer.verdict, answer.certain) == ("detached", True)


def test_a_gradient_that_a_hook_applies_and_clears_is_still_measured(readings):
    def step_and_clear(parameter):
        optimizers[parameter].step()
        optimizers[parameter].zero_grad()

    model = Net()
    with workbench.trace() as trace:
        optimizers = {each: torch.optim.SGD([each], lr=0.01) for each in model.parameters()}
        for parameter in optimizers:
            parameter.register_post_accumulate_grad_hook(step_and_clear)
        for _ in range(4):
            model(X, between=lambda hidden: (hidden - 99).relu() + 1).backward()
    assert trace.why("body.weight").verdict == "zero"
    assert (trace.why("head.weight").verdict, trace.why("head.weight").certain) == (
        "learning",
        True,
    )


def test_an_answer_quotes_no_line_of_an_optimizer(level):
    trace, net = traced(in_an_optimizer_that_never_steps, level)
    assert "torch/optim" not in str(trace.why(net.body.weight))


class Rewrapping(nn.Module):
    """As PEFT's DoRA does, it wraps a frozen weight in a new parameter at each call."""

    def __init__(self):
        super().__init__()
        self.frozen, self.adapter = nn.Linear(4, 2).requires_grad_(False), nn.Linear(4, 2)

    def forward(self, x):
        return self.adapter(x) + x @ nn.Parameter(self.frozen.weight.T)


def test_a_parameter_that_each_step_makes_anew_is_listed_once(level):
    with workbench.trace(level) as trace:
        loop = Loop(Rewrapping()).run()
    own = [name for name, _ in loop.model.named_parameters()]
    assert [each.name for each in trace.parameters] == [*own, "self.frozen.weight.T"]


def test_it_is_listed_once_whichever_address_it_gets():
    for seed in range(60):
        draw, others = random.Random(seed), [nn.Parameter(X) for _ in range(8)]

        def take_or_free_an_address(*_, draw=draw, others=others):
            others.append(nn.Parameter(X)) if draw.random() < 0.5 else others.pop(0)

        with workbench.trace() as trace:
            model = Rewrapping()
            model.register_forward_pre_hook(take_or_free_an_address)
            Loop(model).run()
        assert len(trace.parameters) == 5, seed


def test_parameters_that_one_line_makes_to_be_used_together_are_all_listed(level):
    with workbench.trace(level) as trace:
        weights = [nn.Parameter(torch.ones(2)) for _ in range(3)]
        torch.stack(weights).prod().backward()
        del weights
    assert len(trace.parameters) == 3


def test_a_freed_lazy_layer_is_not_named_after_the_call_that_gave_it_memory(level):
    with workbench.trace(level) as trace:
        nn.LazyLinear(2)(torch.ones(3))
    assert sorted(each.name for each in trace.parameters) == [
        "leaf float32 [2, 3]",
        "leaf float32 [2]",
    ]
