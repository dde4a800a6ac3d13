"""Places in source code, and which of them a finding should name."""

from __future__ import annotations

import sys
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

LINES_AROUND = 2
"""How many are shown on each side of a place."""


class Span(NamedTuple):
    """An expression's extent, counted as `ast` counts it."""

    line: int
    end_line: int
    column: int
    end_column: int


@dataclass(frozen=True, slots=True)
class Place:
    """One line of a cell or a file."""

    file: str
    line: int
    source: str
    label: str
    """The short form of `file`: `In[3]`, `train.py`, `torch/optim/adam.py`."""
    function: str = "<module>"
    package: str | None = None
    """The library that holds the line, or None in the user's own code."""
    library: Place | None = None
    """On a user's line, the innermost library line that it was running."""
    span: Span | None = field(default=None, repr=False)
    code: str = field(default="", repr=False, compare=False)
    """The whole cell or file as Python, with the same line numbers."""
    lines: Sequence[str] = field(default=(), repr=False, compare=False)
    """The whole cell or file as it was typed."""

    def __str__(self) -> str:
        return f"{self.label}:{self.line}"

    @property
    def is_user(self) -> bool:
        return self.package is None

    @property
    def without_torchs_line(self) -> Place:
        """For a call such as `step()` or `zero_grad()`, where that line would say nothing."""
        is_torchs = self.library and self.library.package == "torch"
        return replace(self, library=None) if is_torchs else self

    @property
    def most_telling(self) -> Place:
        """In a model library every call has the same user's line, so the library's says more."""
        return self.library if self.library and not _is_plumbing(self.library) else self


Stack = tuple[Place, ...]
"""Outermost call first."""


def principal_place(stack: Stack) -> Place | None:
    """The innermost user's line, with the library line under it that most likely matters."""
    for depth in reversed(range(len(stack))):
        if stack[depth].is_user:
            return replace(stack[depth], library=_innermost_library(stack[depth + 1 :]))
    return _innermost_library(stack)


def _innermost_library(frames: Stack) -> Place | None:
    # A model library's line says more than the torch.nn one-liner that it calls.
    telling = [frame for frame in frames if not _is_plumbing(frame)]
    return (telling or frames)[-1] if frames else None


def _is_plumbing(place: Place) -> bool:
    return place.package == "torch" or place.package in sys.stdlib_module_names
