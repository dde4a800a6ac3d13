"""Python's errors on a `.grad` that is None. Each program is `<<bug|its advice, followed>>`."""

import textwrap

import pytest
import torch
from checks.programs import HEAD, Runner, choice
from support import assert_located

import workbench

SETUP = """\
body, head = nn.Linear(4, 4), nn.Linear(4, 2)
weights = [*body.parameters(), *head.parameters()]
optimizer = torch.optim.SGD(weights, 0.1)
x = torch.randn(8, 4)
def loss_of(x): return head(body(x)).square().mean()
"""
BUGS = {
    "is cut off": """
        head(body(x)<<.detach()|>>).sum().backward()  # @cause
        for each in weights:
            each.data -= 0.1 * each.grad
    """,
    "is cut off, in a list": """
        head(body(x)<<.detach()|>>).sum().backward()  # @cause
        gradients = [each.grad for each in weights[::2]]
        torch.cat(gradients)
    """,
    "is cut off, and given to torch": """
        head(body(x)<<.detach()|>>).sum().backward()  # @cause
        print([torch.norm(each.grad) for each in weights])
    """,
    "is cut off, and handed down": """
        def sign_of(slope): return slope.sign()
        def attack(image, size, slope=None): return image + size * sign_of(slope)
        x.requires_grad = True
        loss_of(<<torch.tensor(x)|x>>).backward()  # @cause
        attack(x, 0.1, x.grad)
    """,
    "is cut off, by a Function": """
        class Stop(torch.autograd.Function):
            @staticmethod
            def forward(ctx, x): return x.round()
            @staticmethod
            def backward(ctx, grad): return <<None|grad>>  # @cause
        head(Stop.apply(body(x))).sum().backward()
        body.weight.grad.norm()
    """,
    "has had its gradient cleared": """
        for _ in range(3):
            loss_of(x).backward()
            optimizer.step()<<|; head.weight.grad.norm()>>
            optimizer.zero_grad()  # @cause
        <<head.weight.grad.norm()|>>
    """,
    "has had its gradient cleared, before another model's pass": """
        loss_of(x).backward()
        <<|print(body.bias.grad[0])>>
        body.zero_grad()  # @cause
        head(x).sum().backward()
        <<print(body.bias.grad[0])|>>
    """,
    "has had its gradient cleared, and is zeroed": """
        loss_of(x).backward()
        optimizer.zero_grad()
        <<head.bias.grad.zero_()|head.bias.grad = None>>  # @cause
    """,
    "has had its gradient cleared, inside a reentrant checkpoint": """
        from torch.utils.checkpoint import checkpoint
        checkpoint(head, body(x), use_reentrant=True).sum().backward()
        <<optimizer.zero_grad()|>>  # @cause
        head.weight.grad.norm()
    """,
    "has not had its gradient from this pass": """
        def log(grad): print(<<body.weight.grad|grad>>.norm())  # @cause
        body.weight.register_hook(log)
        loss_of(x).backward()
    """,
    "is not used in this step": """
        for step in range(3):
            optimizer.zero_grad()
            (loss_of(x) if step < 2 else head(x).sum()).backward()
            <<|if body.bias.grad is not None: >>body.bias.grad.norm()  # @cause
    """,
    "is not used, though it has a view's memory": """
        twin = nn.Parameter(body.weight[0])
        loss_of(x).sum().backward()
        <<|if twin.grad is not None: >>twin.grad.norm()  # @cause
    """,
    "is frozen": """
        body.requires_grad_(False)  # @cause
        loss_of(x).backward()
        total = sum(each.grad.norm() for each in weights<<| if each.grad is not None>>)
    """,
    "does not require grad": """
        loss_of(x<<|.requires_grad_()>>).backward()
        slope = x.grad  # @cause
        slope.abs()
    """,
    "does not require grad, beside one that does": """
        loss_of(x<<|.requires_grad_()>>).backward()
        of_bias, of_x = head.bias.grad, x.grad  # @cause
        of_bias.sum() + of_x.sum()
    """,
    "did not require grad when": """
        loss = loss_of(x<<|.requires_grad_()>>)
        x.requires_grad = True  # @cause
        loss.backward()
        x.grad.data
    """,
    "is a new tensor": """
        w = torch.randn(4, requires_grad=True)
        for _ in range(3):
            (x @ w).square().mean().backward()
            with torch.no_grad():
                <<w = w -|w -=>> 0.1 * w.grad  # @cause
            w.grad.zero_()
    """,
    "is a new tensor, in the next turn": """
        x.requires_grad_()
        for _ in range(3):
            loss_of(x<<|.requires_grad_()>>).backward()
            moved = x.detach() + 0.1 * x.grad.sign()
            x = moved.clamp(-1, 1)  # @cause
    """,
    "is a new leaf": """
        loss_of(x.requires_grad_()).backward()
        x = (x - 0.1 * x.grad).detach().requires_grad_()  # @cause
        <<x.grad.zero_()|>>
    """,
    "is a view": """
        w = torch.randn(8<<, requires_grad=True|>>).view(2, 4)<<|.requires_grad_()>>  # @cause
        loss_of(w).backward()
        w.data -= 0.1 * w.grad
    """,
    "has only been through `grad`": """
        <<torch.autograd.grad(loss_of(x), weights)|loss_of(x).backward()>>  # @cause
        head.weight.grad.mean()
    """,
    "is not among the `inputs`": """
        loss_of(x).backward(inputs=[head.weight<<|, body.weight>>])  # @cause
        body.weight.grad > 0
    """,
    "has been through no backward call": """
        loss_of(x).backward<<|()>>
        -head.weight.grad  # @cause
    """,
    "has been through no backward call, and is zeroed": """
        for each in weights:
            <<each.grad.data.zero_()|each.grad = None>>  # @cause
    """,
    "is not used": """
        head(x).sum().backward()
        sizes = [each.grad.view(-1) for each in weights<<| if each.grad is not None>>]  # @cause
    """,
    "leads to no loss": """
        body(x)
        head(x).sum().backward()
        sizes = [each.grad.view(-1) for each in weights<<| if each.grad is not None>>]  # @cause
    """,
    "is cut off, for grad": """
        loss = head(body(x)<<.detach()|>>).sum()  # @cause
        gradients = torch.autograd.grad(loss, weights, allow_unused=True)
        fast = [w - 0.1 * g for w, g in zip(weights, gradients)]
    """,
    "is not used, for grad": """
        loss, options = head(x).sum(), dict(allow_unused=True<<|, materialize_grads=True>>)
        slope = torch.autograd.grad(loss, body.bias, **options)[0]  # @cause
        slope.norm()
    """,
    "the loss is a plain `float`": """
        total = 0
        for part in x.chunk(2):
            total += loss_of(part)<<.item()|>>  # @cause
        (total / 2).backward()
    """,
    "the loss is a plain `numpy.float32`": """
        def error(scores):
            return (scores<<.detach().numpy()|>> ** 2).mean()  # @cause
        loss = error(head(x))
        loss.backward()
    """,
    "is cut off, under a scaler": """
        optimizer, scaler = torch.optim.SGD(body.parameters(), 0.1), torch.amp.GradScaler("cpu")
        scaler.scale(head(body(x)<<.detach()|>>).sum()).backward()  # @cause
        scaler.step(optimizer)
    """,
    "has had its gradient cleared, under a scaler": """
        scaler = torch.amp.GradScaler("cpu")
        scaler.scale(loss_of(x)).backward()
        <<optimizer.zero_grad()|>>  # @cause
        scaler.step(optimizer)
    """,
    "is not used, under a scaler": """
        old, scaler = nn.Linear(4, 2), torch.amp.GradScaler("cpu")
        optimizer = torch.optim.SGD(<<old|head>>.parameters(), 0.1)  # @cause
        scaler.scale(loss_of(x)).backward()
        scaler.step(optimizer)
    """,
    "is frozen, under a scaler": """
        scaler = torch.amp.GradScaler("cpu")
        head.requires_grad_(<<False|True>>)  # @cause
        scaler.scale(loss_of(x)).backward()
        scaler.step(torch.optim.SGD(head.parameters(), 0.1))
    """,
}
OTHER_NONES = {
    "after a None that was skipped": """
        if head.weight.grad is None:
            {}.get("rate").real
    """,
    "beside a read that has since had a gradient": """
        for rate in (0.1, None):
            head(x).sum().backward()
            for each in weights[1:3]:
                try:
                    rate * each.grad
                except TypeError:
                    if each is head.weight:
                        raise
    """,
    "beside what grad has returned": """
        gradients = torch.autograd.grad(head(x).sum(), weights, allow_unused=True)
        for rate, gradient in zip([None] * 4, gradients):
            rate.real
    """,
    "in a loop whose variable hides its list": """
        rates = [None]
        torch.autograd.grad(head(x).sum(), weights, allow_unused=True)
        [rates.real for rates in rates]
    """,
    "a number that never was a tensor": """
        logged, loss = loss_of(x).item(), 0
        loss.backward()
    """,
    "in the function that it is given to": """
        show = None
        show(head.weight.grad)
    """,
    "in another argument": """
        def show(slope, title): return slope, title.upper()
        show(head.weight.grad, None)
    """,
    "in a variable that has been assigned again": """
        slope = head.weight.grad
        slope = {}.get("slope")
        slope.norm()
    """,
    "in an argument that has been assigned again": """
        def show(slope):
            slope = print(slope)
            return slope.norm()
        show(head.weight.grad)
    """,
    "inside a library's function": """
        import json
        json.dumps(head.weight.grad, cls=lambda **options: None)
    """,
}


@pytest.fixture
def runner(tmp_path):
    return Runner(tmp_path)


def source_of(body, number=0):
    return HEAD + SETUP + choice(textwrap.dedent(body), number)


def findings_of(runner, source, level):
    errors = AttributeError, TypeError, AssertionError
    with pytest.raises(errors, match=r"NoneType|No inf|backward"), workbench.trace(level) as trace:
        runner.run(source)
    return trace.findings


@pytest.mark.parametrize("name", BUGS)
def test_the_line_and_its_advice(runner, name, level):
    (finding,) = findings_of(runner, source_of(BUGS[name]), level)
    assert_located(finding, "detached-graph")
    assert name.partition(",")[0] in finding.message
    assert finding.severity == "error"
    assert finding.fix.place.line == finding.cause.line
    with workbench.trace(level) as trace:
        runner.run(source_of(BUGS[name], 1))
    assert not trace.findings


@pytest.mark.parametrize("name", OTHER_NONES)
def test_another_none_draws_nothing(runner, name, level):
    assert not findings_of(runner, source_of(OTHER_NONES[name]), level)


def test_a_none_that_the_program_handles_draws_nothing(runner, level):
    source = source_of("try:\n    head.bias.grad.norm()\nexcept AttributeError:\n    pass")
    assert not runner.findings(source, level)


def test_a_backward_call_may_have_come_before_the_trace(level):
    layer = torch.nn.Linear(2, 2)
    (layer.weight.detach() * layer.bias).sum().backward()
    with pytest.raises(AttributeError), workbench.trace(level) as trace:
        layer.weight.grad.norm()
    (finding,) = trace.findings
    assert "no recorded backward call" in finding.message
    assert not finding.certain


def test_a_row_of_a_weight_is_not_called_by_the_weights_name(runner):
    source = source_of("loss_of(x).backward()\nhead.weight[0].grad.norm()")
    (finding,) = findings_of(runner, source, "light")
    assert finding.message.startswith("head.weight[0] is a view")


@pytest.mark.parametrize(
    ("name", "weight", "verdict"),
    [
        ("has had its gradient cleared", "head.weight", "learning"),
        ("is frozen", "body.weight", "frozen"),
        ("is cut off", "body.weight", "detached"),
    ],
)
def test_the_finding_does_not_decide_the_verdict(runner, name, weight, verdict):
    with pytest.raises((AttributeError, TypeError)), workbench.trace() as trace:
        runner.run(source_of(BUGS[name]))
    assert trace.why(weight).verdict == verdict


def test_a_scalers_advice_is_not_to_skip(runner):
    (finding,) = findings_of(runner, source_of(BUGS["is cut off, under a scaler"]), "light")
    assert "skip" not in finding.fix.message


def test_the_finding_is_saved(runner, tmp_path):
    with pytest.raises(TypeError), workbench.trace(save=tmp_path / "t.wbtrace") as trace:
        runner.run(source_of(BUGS["is cut off"]))
    (loaded,) = workbench.load(tmp_path / "t.wbtrace").findings
    assert (loaded.message, loaded.cause.line) == (trace.findings[0].message, 11)
