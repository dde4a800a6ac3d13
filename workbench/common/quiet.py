"""Keeping the warnings of our own work from the program's output."""

from __future__ import annotations

import contextlib
import re
import threading
import warnings
from collections.abc import Iterator
from typing import Any


class _PerThread(threading.local):
    """Stands where a filter has its pattern, and matches nothing until a thread sets its own.

    It runs no Python, so the filters cannot shift under another thread that is going through them.
    """

    match: Any = re.compile("(?!)").match


@contextlib.contextmanager
def without_warnings(module: str = "") -> Iterator[None]:
    """`catch_warnings` would silence other threads, and could undo the filters that they set.

    It also makes Python forget which warnings it has shown, so the program's would appear again.
    """
    filters: Any = warnings.filters
    pattern = _PerThread()
    pattern.match = re.compile("").match
    ours = ("ignore", pattern, Warning, re.compile(module), 0)
    filters.insert(0, ours)
    try:
        yield
    finally:
        with contextlib.suppress(ValueError):
            filters.remove(ours)
