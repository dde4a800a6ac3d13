"""Putting into words the values from which a NaN or an infinity was computed."""

from __future__ import annotations

import math
from collections.abc import Iterable

import torch
from torch import Tensor

from workbench.capture.readings import Reading

_MOST_OPERANDS = 4


def flaw_in(extremes: Reading) -> str:
    least, greatest = extremes
    return "nan" if math.isnan(least) else "inf" if greatest == math.inf else "-inf"


def sample_of(
    result: Tensor | None, flaw: str, operands: Iterable[tuple[str, Tensor | Reading]]
) -> str:
    """The operands at the result's first flawed element, or their ranges if they do not line up."""
    index, clauses = None, []
    if result is not None:
        flawed = result.isnan() if flaw == "nan" else result.isinf()
        count = int(flawed.sum())
        first = int(flawed.reshape(-1).byte().argmax())
        index = tuple(
            int(i) for i in torch.unravel_index(torch.tensor(first), result.shape or (1,))
        )
        index = index[: result.dim()]
    for name, operand in list(operands)[:_MOST_OPERANDS]:
        if not isinstance(operand, Tensor):
            clauses += [_range_text(name, *operand)] if operand else []
        elif result is not None and index is not None and _lines_up(operand, result):
            clauses.append(f"{name} is {operand.detach().expand(result.shape)[index].item():.6g}")
        elif operand.is_floating_point():
            least, greatest = operand.detach().aminmax()
            clauses.append(_range_text(name, least.item(), greatest.item()))
    values = ", ".join(clauses)
    if result is None or not index:
        return values
    where = f"{count:,} of {result.numel():,} elements, first at {list(index)}"
    return f"{where}, where {values}" if values else where


def _lines_up(operand: Tensor, result: Tensor) -> bool:
    sizes = zip(reversed(operand.shape), reversed(result.shape), strict=False)
    return operand.dim() <= result.dim() and all(own in (1, size) for own, size in sizes)


def _range_text(name: str, least: float, greatest: float) -> str:
    if least == greatest or math.isnan(least):
        return f"{name} is {least:.6g}"
    return f"{name} runs from {least:.6g} to {greatest:.6g}"
