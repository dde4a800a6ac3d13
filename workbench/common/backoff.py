"""Doing something costly for a repeating event only at some of its repeats."""

from __future__ import annotations

from collections.abc import Hashable
from typing import Literal

_MOST_KEYS = 20_000


class Backoff:
    """Each key is due the `first` times, and `then` at each power of two, or never again."""

    def __init__(
        self, first: int = 1, then: Literal["doubling", "never"] = "doubling", longest: int = 0
    ) -> None:
        """With `longest`, no wait is longer than that many repeats."""
        self._first, self._doubles, self._longest = first, then == "doubling", longest
        self._counts: dict[Hashable, int] = {}

    def is_due(self, key: Hashable = None) -> bool:
        """Counts one more occurrence."""
        if len(self._counts) >= _MOST_KEYS and key not in self._counts:
            self._counts.clear()
        count = self._counts[key] = self._counts.get(key, 0) + 1
        if self._longest and count % self._longest == 0:
            return True
        return count <= self._first or (self._doubles and count.bit_count() == 1)

    def forget(self, key: Hashable) -> None:
        self._counts.pop(key, None)

    def clear(self) -> None:
        self._counts.clear()
