"""How large each leaf's `.grad` was after a backward call."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from enum import Enum
from typing import NamedTuple

from workbench.record.tensors import TensorState


class GradientState(Enum):
    """Worst first."""

    NONFINITE = "not finite"
    MISSING = "missing"
    ZERO = "zero"
    UNMEASURED = "not measured"
    BEYOND_RANGE = "beyond range"
    """Its squares under- or overflow, so the norm given is its largest element: a lower bound."""
    MEASURED = "measured"


class Gradient(NamedTuple):
    state: GradientState
    norm: float = 0.0


class Owner(NamedTuple):
    """Where a parameter sits in an outermost module."""

    model: int
    """Tells apart the outermost modules."""
    model_type: str
    path: str
    attribute: str


class Leaf(NamedTuple):
    tensor: TensorState
    owner: Owner | None


@dataclass(frozen=True, slots=True)
class GradientStep:
    number: int
    """Counts the measured calls of `backward`, from 1."""
    leaves: Sequence[Leaf]
    gradients: Sequence[Gradient]
    """One per leaf."""
