"""Asking a view whether it is a leaf, or for its node, can give it a new node or raise."""

import random

import pytest
import torch
from support import both_ways, fingerprint, leaf
from torch.utils.checkpoint import checkpoint  # noqa: F401  The statements use it.

pytestmark = pytest.mark.filterwarnings("ignore:The .grad attribute")
ROUNDS = 14
"""Enough for the light level to have routine steps."""
VIEWS = ("{a}.view_as({a})", "{a}[:]", "{a}.unbind()[0][None]", "{a}.t()", "{a}.detach()")
STATEMENTS = (
    *(f"{{new}} = {view}" for view in VIEWS),
    "{new} = {a} * 2",
    "{new} = {a}.data",
    "{new} = {a} + {b}",
    "{new} = {a}.view_as({b})",
    "{new} = {a}.contiguous()",
    "{new} = torch.atleast_2d({a}, {b}.new_ones(()).requires_grad_())[0]",
    "{new} = torch.nn.functional.dropout({a}, 0.0)",
    "{new} = Passed.apply({a}, {b})",
    "{new} = Passed.apply({a}, {a}).view_as({b})",
    "{new} = Viewed.apply({a}, {a}).expand_as({b})",
    "{new} = checkpoint(torch.sin, {a}, use_reentrant=False)",
    "{a}.relu_()",
    "{a}.detach_()",
    "{a}.mul_(2)",
    "{a}.add_({b})",
    "{a}[0] = 1",
    "{a}.copy_({b})",
    "{a}.clamp_(-1, 1)",
    "torch._foreach_mul_([{a}], 2)",
    "torch.neg({b}, out={a})",
    "{a}.requires_grad_()",
    "{a}.requires_grad = False",
    "{a}.data = {b}.detach().clone()",
    "{a}.tolist()",
    "{a}.grad",
    "torch.autograd.grad({a}.sum(), {b}, retain_graph=True, allow_unused=True)",
    "{a}.sum().backward(retain_graph=True)",
)


class Passed(torch.autograd.Function):
    @staticmethod
    def forward(ctx, first, second):
        ctx.save_for_backward(first)
        ctx.second = second
        return first.clone()

    @staticmethod
    def backward(ctx, gradient):
        return gradient, None


def program_of(seed):
    generator, names, lines = random.Random(seed), ["w", "h", "c"], []
    for index in range(14):
        statement, new = generator.choice(STATEMENTS), f"v{index}"
        a, b = generator.choices(names, weights=range(1, len(names) + 1), k=2)
        code = compile(statement.format(new=new, a=a, b=b), f"<{seed}:{index}>", "exec")
        lines.append((code, generator.random() < 0.6))
        names += [new] * ("{new}" in statement)

    def program():
        """What each statement raised, and how many nodes it made."""
        outcomes = []
        for _ in range(ROUNDS):
            w = leaf(1, 1)
            variables = globals() | {"w": w, "h": w * 3, "c": torch.ones(1, 1)}
            for code, grad_enabled in lines:
                before, error = torch.autograd._get_sequence_nr(), None
                try:
                    with torch.set_grad_enabled(grad_enabled):
                        exec(code, variables)
                except (RuntimeError, NameError) as raised:
                    error = str(raised)
                outcomes.append((error, torch.autograd._get_sequence_nr() - before))
            outcomes.append(fingerprint(w.grad))
            leaf().sum().backward()
        return outcomes

    return program


@pytest.mark.parametrize("seed", range(100))
def test_views_get_their_nodes_when_they_would_untraced(seed, level):
    untraced, traced = both_ways(program_of(seed), level)
    assert traced == untraced


@pytest.mark.parametrize("drop", [torch.Tensor.detach_, lambda base: base.requires_grad_(False)])
def test_an_outdated_view_of_a_tensor_that_no_longer_requires_grad(drop, level):
    def program():
        view = (base := leaf(2, 2)).t()
        with torch.no_grad():
            base.mul_(2)
            drop(base)
        before = torch.autograd._get_sequence_nr()
        leaf(2, 2).view_as(view).sum().backward()
        return torch.autograd._get_sequence_nr() - before

    untraced, traced = both_ways(program, level)
    assert traced == untraced


class Halved(torch.autograd.Function):
    """Its results have a graph, and their base has none."""

    @staticmethod
    def forward(ctx, x):
        return (x * 2).chunk(2)

    @staticmethod
    def backward(ctx, *gradients):
        return torch.cat(gradients) * 2


def test_an_outdated_view_that_a_function_has_returned(level):
    def program():
        first, second = Halved.apply(leaf())
        with torch.no_grad():
            first.mul_(2)
        return fingerprint(torch.ones(2).view_as(second) + leaf(2).view_as(second))

    untraced, traced = both_ways(program, level)
    assert traced == untraced


USES = {
    "view_as": torch.Tensor.view_as,
    "type_as": lambda result, view: result.type_as(view).sin(),
    "broadcast": lambda result, view: torch.broadcast_tensors(view, result)[1].sin(),
}


class Viewed(torch.autograd.Function):
    @staticmethod
    def forward(ctx, first, _second):
        return first.view_as(first)

    @staticmethod
    def backward(ctx, gradient):
        return gradient, None


@pytest.mark.parametrize("function", [Passed, Viewed])
@pytest.mark.parametrize("use", USES)
def test_a_functions_result_is_used_beside_an_outdated_view(use, function, level):
    def program():
        counts = []
        for _ in range(ROUNDS):
            base = leaf(2) * 3
            view = base[:]
            base.mul_(2)
            result, before = function.apply(base, base), torch.autograd._get_sequence_nr()
            used = USES[use](result, view)
            counts.append(torch.autograd._get_sequence_nr() - before)
            used.sum().backward()
        return counts

    untraced, traced = both_ways(program, level)
    assert traced == untraced
