import runpy

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from support import assert_located, evidence, finding_of
from torch import nn

KIND = "noncontiguous-view"


def transposed():
    x = torch.ones(2, 3, 4).transpose(1, 2)  # @cause
    x.view(2, -1)


def through_elementwise_ops():
    x = torch.ones(2, 3, 4).permute(2, 0, 1)  # @cause
    y = F.gelu(torch.ones(3) + x.double() * 2).clone().relu_()
    y.detach()[1:].view(-1)


def sliced_after_a_harmless_round_trip():
    x = torch.ones(2, 3, 4).transpose(1, 2)
    x = x.transpose(1, 2)
    x = x[:, 1:]  # @cause
    x.view(-1, 4)


def transposed_after_a_harmless_slice():
    x = torch.ones(2, 5, 4)[:, 1:]
    x = x.transpose(1, 2)  # @cause
    x.view(2, -1)


def made_contiguous_and_spoiled_again():
    x = torch.ones(3, 4).t().contiguous()
    x = x.T  # @cause
    x.view(12)


def one_chunk():
    _, k, _ = torch.ones(2, 5, 12).chunk(3, dim=-1)  # @cause
    k.view(2, -1)


def expanded():
    x = torch.ones(1, 4).expand(3, 4)  # @cause
    x.unsqueeze(0).view(-1)


def transposed_in_place():
    x = torch.ones(3, 4)
    x.t_()  # @cause
    x.view_as(torch.ones(12))


def channels_last_weights():
    conv = nn.Conv2d(3, 4, 3)
    conv.to(memory_format=torch.channels_last)  # @cause
    conv(torch.ones(2, 3, 5, 5)).relu().view(2, -1)


def channels_last_pointwise_weights():
    conv = nn.Conv2d(3, 4, 1)
    conv.to(memory_format=torch.channels_last)  # @cause
    conv(torch.ones(2, 3, 5, 5)).view(2, -1)


def images_from_height_width_channels():
    images = torch.ones(2, 6, 6, 3).permute(0, 3, 1, 2)  # @cause
    net = nn.Sequential(nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.MaxPool2d(2))
    net(images).flatten(2).view(2, -1)


def batch_first_lstm():
    steps = torch.ones(5, 2, 3).transpose(0, 1)
    out, _ = nn.LSTM(3, 3, batch_first=True)(steps)  # @cause
    out.view(-1, 3)


def a_parameter_made_from_a_transpose():
    weight = nn.Parameter(torch.ones(3, 4).t())  # @cause
    (weight * 2).view(-1)


def write_to_an_expanded_tensor():
    mask = torch.zeros(1, 4).expand(3, 4)  # @cause
    mask.t()[1:].add_(1)


def write_to_a_meshgrid():
    grid, _ = torch.meshgrid(torch.ones(3), torch.ones(4), indexing="ij")  # @cause
    grid += 1


def the_gradient_of_a_channels_last_weight():
    conv = nn.Conv2d(2, 3, 2)
    conv.to(memory_format=torch.channels_last)  # @cause
    conv(torch.ones(1, 2, 4, 4)).sum().backward()
    conv.weight.grad.view(-1)


def a_gradient_that_grad_returned():
    x = torch.ones(3, 4, requires_grad=True)
    y = (x * 2).t()  # @cause
    (slope,) = torch.autograd.grad((y * torch.ones(4, 3)).sum(), x)
    torch.autograd.grad(x.exp().sum(), x)
    slope.view(-1)


def loading_into_an_expanded_buffer():
    model = nn.Module()
    model.register_buffer("positions", torch.arange(4).expand(2, -1))  # @cause
    model.load_state_dict({"positions": torch.ones(2, 4)})


def view_as_complex():
    pairs = torch.ones(2, 4).t()  # @cause
    torch.view_as_complex(pairs)


def view_as_another_dtype():
    x = torch.ones(4, 8)[:, ::2]  # @cause
    x.view(torch.float16)


@pytest.mark.parametrize(
    "program",
    [
        *(transposed, through_elementwise_ops, sliced_after_a_harmless_round_trip),
        *(transposed_after_a_harmless_slice, made_contiguous_and_spoiled_again, one_chunk),
        *(expanded, transposed_in_place, channels_last_weights, channels_last_pointwise_weights),
        *(images_from_height_width_channels, batch_first_lstm, a_parameter_made_from_a_transpose),
        *(the_gradient_of_a_channels_last_weight, a_gradient_that_grad_returned),
        loading_into_an_expanded_buffer,
        *(write_to_an_expanded_tensor, write_to_a_meshgrid, view_as_complex, view_as_another_dtype),
    ],
)
def test_names_the_op_that_made_the_layout(program, level):
    assert_located(finding_of(program, level), KIND)


def test_lists_shapes_and_strides_along_the_way(level):
    finding = finding_of(lambda: (torch.ones(3, 4).t() * 2)[1:].view(-1), level)
    assert [(step, shape, strides) for step, _, shape, strides in finding.table.rows] == [
        ("t", "[4, 3]", "(1, 4)"),
        ("mul", "[4, 3]", "(1, 4)"),
        ("indexing", "[3, 3]", "(1, 4)"),
    ]
    assert "3 x 4 = 12; it is 1" in finding.notes[0]


def test_a_layout_from_numpy_is_only_placed_where_it_was_first_seen(level):
    def program():
        x = torch.from_numpy(np.ones((3, 4)).T).float()  # @cause
        x.view(-1)

    finding = finding_of(program, level)
    assert_located(finding, KIND, certain=False)
    assert "not recorded" in finding.notes[1]


class Flattening(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x * 2

    @staticmethod
    def backward(ctx, grad):
        return (grad * 2).view(-1).view(grad.shape)  # @failed


class Passing(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x + 1

    @staticmethod
    def backward(ctx, grad):
        return grad.clone()


def weighted(y):
    return (y * torch.ones(y.shape)).sum()


@pytest.mark.parametrize("healthy_steps", [2, 45])
def test_a_gradient_laid_out_by_a_later_transpose(healthy_steps, level):
    def program():
        for rows in [1] * healthy_steps + [3]:
            y = Flattening.apply(torch.ones(rows, 4, requires_grad=True))  # @node
            y = Passing.apply(y * 3) + 1
            y = y.t()  # @cause
            weighted(y).backward()

    finding = finding_of(program, level)
    assert_located(finding, KIND, node=True)
    assert "@failed" in evidence(finding, "failed").place.source


def test_a_gradient_that_is_a_slice_of_a_concatenation(level):
    def program():
        y = torch.ones(3, 4, requires_grad=True) * 1
        y.register_hook(lambda grad: grad.view(-1).view(3, 4))
        both = torch.cat([y, torch.ones(3, 2)], dim=1)  # @cause
        weighted(both).backward()

    assert_located(finding_of(program, level), KIND)


def test_a_write_to_the_expanded_gradient_of_a_sum(level):
    class Clip(Passing):
        @staticmethod
        def backward(ctx, grad):
            return grad.clamp_(-1, 1)

    def program():
        y = Clip.apply(torch.ones(3, 4, requires_grad=True))  # @node
        y.sum().backward()  # @cause

    finding = finding_of(program, level)
    assert_located(finding, KIND, node=True)
    assert "of the gradient" in finding.fix.message


def test_a_saved_tensor_viewed_in_backward(level):
    class Square(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.save_for_backward(x)
            return x * x

        @staticmethod
        def backward(ctx, grad):
            return ctx.saved_tensors[0].view(-1).view(grad.shape) * grad

    def program():
        x = torch.ones(3, 4, requires_grad=True).t()  # @cause
        y = Square.apply(x)  # @node
        y.sum().backward()

    assert_located(finding_of(program, level), KIND, node=True)


def reads(x):
    flat = x.view(-1)
    return F.relu(flat).sum() + flat[0] * 2


def rebinds_before_writing(x):
    x = x.view(-1)
    x = x * 2
    x += 1


def assigns_into_it(x):
    x.view(-1)[0] = 1


def writes_through_another_name(x):
    flat = x.view(-1)
    every_other = flat[::2].unsqueeze(0)
    if flat.any():
        every_other.zero_()


def adds_to_it(x):
    flat = x.view(-1)
    flat += 1


def gives_it_as_out(x):
    torch.add(torch.ones(12), 1, out=x.view(-1))


def initialises_it(x):
    nn.init.zeros_(x.view(-1))


def returns_it(x):
    return x.view(-1)


def hands_it_on(x):
    adds_to_it(x.view(-1))


@pytest.mark.parametrize(
    ("use", "verdict"),
    [
        (reads, "which is safe: "),
        (rebinds_before_writing, "which is safe: "),
        (assigns_into_it, "`reshape` is not safe"),
        (writes_through_another_name, "`reshape` is not safe"),
        (adds_to_it, "`reshape` is not safe"),
        (gives_it_as_out, "`reshape` is not safe"),
        (initialises_it, "`reshape` is not safe"),
        (returns_it, "safe unless"),
        (hands_it_on, "safe unless"),
    ],
    ids=lambda value: getattr(value, "__name__", ""),
)
def test_says_whether_reshape_would_lose_a_write(use, verdict):
    finding = finding_of(lambda: use(torch.ones(3, 4).t()), "light")
    assert verdict in finding.fix.message


def test_a_global_may_be_written_by_any_later_cell(tmp_path):
    script = tmp_path / "cell.py"
    script.write_text("import torch\nx = torch.ones(3, 4)\nflat = x.t().view(-1)\n")
    assert "safe unless" in finding_of(lambda: runpy.run_path(script), "light").fix.message


def test_a_view_of_the_wrong_size_is_not_about_strides(level):
    assert finding_of(lambda: torch.ones(3, 4).t().view(5), level).kind == "op-error"
