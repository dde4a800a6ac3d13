"""The arithmetic of strides: what is wrong with a layout, and whether it was inherited."""

from __future__ import annotations

import math
import operator
from collections.abc import Sequence
from itertools import accumulate, pairwise
from typing import NamedTuple

from workbench.record.tensors import TensorState


class Seam(NamedTuple):
    """Neighbouring dimensions that do not run on into each other in memory."""

    outer: int
    inner: int


class Repeat(NamedTuple):
    """A dimension of stride 0, whose elements are all one cell."""

    dim: int


class Skip(NamedTuple):
    """A last dimension whose elements are not next to each other."""

    dim: int


Flaw = Seam | Repeat | Skip


class Dimension(NamedTuple):
    number: int
    size: int
    stride: int


def dimensions(tensor: TensorState) -> list[Dimension]:
    """Those of size 1 are left out: their strides mean nothing."""
    pairs = enumerate(zip(tensor.shape or (), tensor.strides or (), strict=False))
    return [Dimension(number, size, stride) for number, (size, stride) in pairs if size > 1]


def seams(tensor: TensorState) -> list[Seam]:
    return [
        Seam(outer.number, inner.number)
        for outer, inner in pairwise(dimensions(tensor))
        if outer.stride != inner.size * inner.stride
    ]


def repeats(tensor: TensorState) -> list[Repeat]:
    return [Repeat(dim.number) for dim in dimensions(tensor) if dim.stride == 0]


def skips(tensor: TensorState) -> list[Skip]:
    return [Skip(dim.number) for dim in dimensions(tensor)[-1:] if dim.stride != 1]


def contiguity_flaws(tensor: TensorState) -> list[Flaw]:
    return [*seams(tensor), *skips(tensor)]


def seams_crossed(tensor: TensorState, target: Sequence[int]) -> list[Seam]:
    """The seams that a view as `target` would have to merge across."""
    shape = tensor.shape or ()
    known = math.prod(size for size in target if size != -1)
    sizes = [math.prod(shape) // max(known, 1) if size == -1 else size for size in target]
    cuts = set(accumulate(sizes, operator.mul))
    return [seam for seam in seams(tensor) if math.prod(shape[: seam.inner]) not in cuts]


def flaw_before_view(view: TensorState, flaw: Flaw, base: TensorState) -> Flaw | None:
    """The same flaw in the tensor that was viewed, or None if the view brought it about."""
    if isinstance(flaw, Repeat):
        return next(iter(repeats(base)), None)
    own = {dim.number: dim for dim in dimensions(view)}
    if isinstance(flaw, Skip):
        number = _dimension_holding(base, own[flaw.dim].stride)
        return next((skip for skip in skips(base) if skip.dim == number), None)
    outer, inner = own[flaw.outer], own[flaw.inner]
    ends = (
        _dimension_holding(base, outer.stride),
        _dimension_holding(base, inner.stride * (inner.size - 1)),
    )
    if 0 in (outer.stride, inner.stride):
        # Several dimensions may have stride 0, so these cannot be told apart by stride.
        own_strides = (outer.stride, inner.stride)
        strides = base.strides or ()
        return next(
            (s for s in seams(base) if (strides[s.outer], strides[s.inner]) == own_strides), None
        )
    return next((seam for seam in seams(base) if tuple(seam) == ends), None)


def _dimension_holding(tensor: TensorState, distance: int) -> int | None:
    """The dimension along which a step of `distance` cells moves."""
    for dim in dimensions(tensor):
        if dim.stride <= distance < dim.stride * dim.size or dim.stride == distance == 0:
            return dim.number
    return None


def _memory_order(tensor: TensorState) -> list[int]:
    """Dimensions from slowest to fastest, numbered from the right as broadcasting aligns them."""
    rank = len(tensor.shape or ())
    moving = [dim for dim in dimensions(tensor) if dim.stride]
    return [dim.number - rank for dim in sorted(moving, key=lambda dim: -dim.stride)]


def is_channels_last(tensor: TensorState) -> bool:
    """True even for a 1x1 kernel, whose sizes hide the order: convolutions still follow it."""
    shape, strides = tensor.shape or (), tensor.strides or ()
    return len(strides) in (4, 5) and strides[1] == 1 and strides[-1] == shape[1] > 1


def passes_order_on(operand: TensorState, result: TensorState) -> bool:
    """Whether a new tensor's dimensions lie in the same unusual order as an operand's."""
    if is_channels_last(operand) and is_channels_last(result):
        return True
    theirs, ours = _memory_order(operand), _memory_order(result)
    shared = [dim for dim in theirs if dim in ours]
    return shared != sorted(shared) and shared == [dim for dim in ours if dim in theirs]


def flaw_before_copy(result: TensorState, flaw: Flaw | None, operand: TensorState) -> Flaw | None:
    """The operand's flaw that best matches the result's."""
    candidates = contiguity_flaws(operand)
    if flaw is not None:
        shift = len(operand.shape or ()) - len(result.shape or ())
        for candidate in candidates:
            if list(candidate) == [dim + shift for dim in flaw]:
                return candidate
    return next(iter(candidates), None)
