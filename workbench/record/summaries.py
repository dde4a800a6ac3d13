"""Four numbers that stand for a tensor's values, so that two runs can be compared."""

from __future__ import annotations

from typing import NamedTuple


class Summary(NamedTuple):
    norm: float
    first: float
    second: float
    """Two fixed projections. Between two tensors, each moves by about the norm of their gap."""
    nonfinite: float
    """How many elements are NaN or infinite. The other numbers take those for 0."""


Summaries = tuple[Summary | None, ...]


class Flow(NamedTuple):
    """What a node sent along each edge in one backward pass, or what a leaf received."""

    node: int
    gradients: Summaries
