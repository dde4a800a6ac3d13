"""The range that a call allows its indices, labels or probabilities."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import NamedTuple

from workbench.analysis import op_facts
from workbench.record.data import Data
from workbench.record.ops import Op
from workbench.record.tensors import TensorState


class Limits(NamedTuple):
    given: TensorState | int
    """A tensor, or the position of a list or an array in the brackets."""
    least: int
    greatest: float
    noun: str = "an index"

    @property
    def key(self) -> int:
        """As in `CheckedValues`."""
        return ~self.given if isinstance(self.given, int) else self.given.identity


def class_dim(shape: tuple[int, ...]) -> int:
    """Of a loss's input, which has no batch dim if it has only one."""
    return min(len(shape) - 1, 1)


def limits_in(op: Op) -> Iterator[Limits]:
    """There are none in a call whose arguments are not understood."""
    first = op.inputs[0]
    shape, integers = first.shape or (), [each for each in op.inputs if _is_an_index(each)]
    if op_facts.TAKES_PROBABILITIES[op.name]:
        # `bernoulli(x, 0.5)` takes only the shape of `x`.
        if op.name != "bernoulli" or (len(op.args) == 1 and op.argument("p") is None):
            yield Limits(first, 0, math.inf if op.name == "multinomial" else 1, "a probability")
        if op.name == "binary_cross_entropy":
            yield Limits(op.inputs[1], 0, 1, "a target")
    elif parts := list(enumerate(in_brackets(op))):
        yield from _along(parts, shape)
        if ... in in_brackets(op):
            yield from _along(parts[::-1], shape[::-1])
    elif not integers:
        return
    elif op_facts.INDEXES_ALL_ELEMENTS[op.name]:
        if isinstance(index := op.argument("index"), TensorState):
            yield Limits(index, -math.prod(shape), math.prod(shape) - 1)
    elif op_facts.LOOKS_UP_ROWS[op.name]:
        table = next((each for each in op.inputs if each.is_floating), None)
        if table and table.shape:
            yield Limits(integers[0], 0, table.shape[0] - 1)
    elif op_facts.TAKES_CLASS_LABELS[op.name] and shape:
        yield Limits(integers[0], 0, shape[class_dim(shape)] - 1, "a label")
    elif op.name == "one_hot" and isinstance(classes := op.given[-1], int) and classes > 0:
        yield Limits(first, 0, classes - 1, "a label")
    elif op_facts.INDEXES_ALONG_A_DIM[op.name] and shape:
        dim, index = op.argument("dim"), op.argument("index")
        if isinstance(dim, int) and isinstance(index, TensorState):
            yield Limits(index, 0, shape[dim] - 1)


def in_brackets(op: Op) -> tuple[object, ...]:
    if op.name not in ("__getitem__", "__setitem__"):
        return ()
    return op.args[1] if type(op.args[1]) is tuple else op.args[1:2]


def is_listed(part: object) -> bool:
    """It is a list or an array of indices. Torch makes a tensor of it that no call shows."""
    return part.kind == "int" if type(part) is Data else str(part).startswith("<ndarray int")


def _along(parts: list[tuple[int, object]], shape: tuple[int, ...]) -> Iterator[Limits]:
    given = (pair for pair in parts for _ in range(_dims_taken_by(pair[1])))
    for (position, part), size in zip(given, shape, strict=False):
        if isinstance(part, TensorState) and _is_an_index(part):
            yield Limits(part, -size, size - 1)
        elif is_listed(part):
            yield Limits(position, -size, size - 1)
        elif not (type(part) in (int, TensorState) or (isinstance(part, str) and ":" in part)):
            return  # An ellipsis, or a mask in a list, shifts the dims that follow.


def _dims_taken_by(part: object) -> int:
    is_a_mask = isinstance(part, TensorState) and part.dtype in ("bool", "uint8")
    return len(getattr(part, "shape", None) or ()) if is_a_mask else int(part is not None)


def _is_an_index(tensor: TensorState) -> bool:
    return tensor.dtype in ("int64", "int32")
