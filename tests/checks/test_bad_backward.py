import pytest
import torch
from support import assert_located, evidence, finding_of
from torch.autograd.function import once_differentiable

KIND = "bad-backward"


def run(backward):
    class Scale(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, gain, weight):
            ctx.gain = gain
            return x * gain * weight

    Scale.backward = staticmethod(backward)
    x, weight = torch.ones(2, 3, requires_grad=True), torch.ones(3, requires_grad=True)
    y = Scale.apply(x * 1, 2.0, weight)  # @node
    y.sum().backward()


def too_few(ctx, grad):
    return grad  # @cause


def too_many(ctx, grad):
    return grad, None, grad.sum(0), grad  # @cause


def wrong_shape(ctx, grad):
    return grad, None, grad.sum(1)  # @cause


def gradient_for_a_number(ctx, grad):
    return grad, grad.sum(), grad.sum(0)  # @cause


def not_a_tensor(ctx, grad):
    return grad.numpy(), None, None  # @cause


def second_of_three_returns(ctx, grad):
    if ctx.gain < 0:
        return -grad, None, None
    if ctx.gain > 1:
        return grad.t(), None, None  # @cause
    return grad, None, None


def returns_without_any_op(ctx, grad):
    if ctx.gain == 0:
        return None, None, None
    return grad, None  # @cause


@once_differentiable
def decorated_and_inside_a_with(ctx, grad):
    with torch.no_grad():
        return (  # @cause
            grad.t(),
            None,
            None,
        )


@pytest.mark.parametrize(
    ("backward", "verdicts"),
    [
        (too_few, ["ok", "missing", "missing"]),
        (too_many, ["ok", "ok", "ok", "extra"]),
        (wrong_shape, ["ok", "ok", "wrong shape"]),
        (gradient_for_a_number, ["ok", "must be None", "ok"]),
        (not_a_tensor, ["not a tensor", "ok", "ok"]),
        (second_of_three_returns, ["wrong shape", "ok", "ok"]),
        (returns_without_any_op, ["ok", "ok", "missing"]),
        (decorated_and_inside_a_with, ["wrong shape", "ok", "ok"]),
    ],
    ids=lambda value: getattr(value, "__name__", ""),
)
def test_compares_what_was_returned_input_by_input(backward, verdicts, level):
    finding = finding_of(lambda: run(backward), level)
    assert_located(finding, KIND, node=True)
    assert finding.node.name == "ScaleBackward"
    assert [row[3] for row in finding.table.rows] == verdicts
    assert [row[:2] for row in finding.table.rows[:3]] == [
        ("x", "float32 [2, 3]"),
        ("gain", "None (not a tensor)"),
        ("weight", "float32 [3]"),
    ]


def test_a_gradient_that_autograd_can_sum_down_is_not_blamed(level):
    def backward(ctx, grad):
        return grad.t(), None, grad

    finding = finding_of(lambda: run(backward), level)
    assert [row[3] for row in finding.table.rows] == ["wrong shape", "ok", "ok"]


def test_does_not_guess_between_returns_that_it_cannot_tell_apart(level):
    def backward(ctx, grad):
        if ctx.gain > 1:
            return grad, None
        return None, None

    finding = finding_of(lambda: run(backward), level)
    assert (finding.kind, finding.certain) == (KIND, False)
    assert finding.cause.source == "def backward(ctx, grad):"


def test_a_python_error(level):
    def backward(ctx, grad):
        return grad * ctx.scale, None, None  # @cause

    finding = finding_of(lambda: run(backward), level)
    assert_located(finding, KIND, node=True)
    assert "Scale.backward raised AttributeError" in finding.message


def test_an_op_that_fails_in_a_helper(level):
    def helper(grad):
        return grad @ grad  # @cause

    finding = finding_of(lambda: run(lambda ctx, grad: helper(grad)), level)
    assert_located(finding, KIND, node=True)
    assert evidence(finding, "raised").detail == "matmul of float32 [2, 3], float32 [2, 3]"


def test_a_forward_without_ctx_and_with_two_outputs(level):
    class Split(torch.autograd.Function):
        @staticmethod
        def forward(x, size):
            return x[:size].clone(), x[size:].clone()

        @staticmethod
        def setup_context(ctx, inputs, output):
            pass

        @staticmethod
        def backward(ctx, head, tail):
            return head, None  # @cause

    def program():
        head, _ = Split.apply(torch.ones(5, requires_grad=True), 2)  # @node
        head.sum().backward()

    finding = finding_of(program, level)
    assert_located(finding, KIND, node=True)
    assert finding.table.rows[0] == ("x", "float32 [5]", "float32 [2]", "wrong shape")


def test_a_backward_that_takes_too_few_gradients(level):
    class Twice(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return x * 1, x * 2

        @staticmethod
        def backward(ctx, grad):  # @cause
            return grad

    def program():
        first, second = Twice.apply(torch.ones(2, requires_grad=True))  # @node
        (first + second).sum().backward()

    assert_located(finding_of(program, level), KIND, node=True)


def test_a_function_with_no_backward(level):
    class Forwards(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return x * 1

    def program():
        y = Forwards.apply(torch.ones(2, requires_grad=True))  # @node @cause
        y.sum().backward()

    finding = finding_of(program, level)
    assert_located(finding, KIND, node=True)
    assert finding.message == "Forwards has no backward"


def test_a_forward_that_returns_its_input_untouched(level):
    class Reverse(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, strength):
            return x

        @staticmethod
        def backward(ctx, grad):
            return -grad  # @cause

    def program():
        y = Reverse.apply(torch.ones(2, requires_grad=True), 0.5)  # @node
        y.sum().backward()

    assert_located(finding_of(program, level), KIND, node=True)


def test_a_gradient_of_another_layout_is_not_called_right(level):
    def backward(ctx, grad):
        return grad.contiguous().to_mkldnn(), None, None  # @cause

    finding = finding_of(lambda: run(backward), level)
    assert_located(finding, KIND)
    assert "layout" in finding.message and finding.table is None
