"""Keeping the warnings of our own work from the program's output."""

from __future__ import annotations

import contextlib
import threading
import warnings
from collections.abc import Iterator
from typing import Any


class _OnThisThread:
    """Stands where a filter has the pattern for a warning's text."""

    def __init__(self) -> None:
        self._thread = threading.get_ident()

    def match(self, _text: str) -> bool:
        return threading.get_ident() == self._thread


@contextlib.contextmanager
def without_warnings() -> Iterator[None]:
    """`catch_warnings` would silence other threads, and could undo the filters that they set.

    It also makes Python forget which warnings it has shown, so the program's would appear again.
    """
    filters: Any = warnings.filters
    ours = ("ignore", _OnThisThread(), Warning, None, 0)
    filters.insert(0, ours)
    try:
        yield
    finally:
        with contextlib.suppress(ValueError):
            filters.remove(ours)
