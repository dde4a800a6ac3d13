"""What counts as a step: a backward pass, a call of an outermost module, or a cell."""

from __future__ import annotations

from array import array
from bisect import bisect_left
from collections import Counter
from collections.abc import Hashable

from workbench.capture.clock import tick
from workbench.capture.log import RawCall
from workbench.capture.scopes import users_site

PASS, CELL, INNER_PASS = -1, -2, -3
"""What began a turn, if not a module, which goes by its record's id."""
_MOST_KEPT = 8192


class Turns:
    def __init__(self) -> None:
        self.count = 0
        self._moments, self._causes = array("q"), array("q")

    def add(self, cause: int) -> None:
        self.count += 1
        self._moments.append(tick())
        self._causes.append(cause)
        if len(self._moments) > _MOST_KEPT:
            del self._moments[: _MOST_KEPT // 2], self._causes[: _MOST_KEPT // 2]

    def at(self, moment: int) -> int:
        """Equal for moments of one turn, and for all that are too old to tell."""
        return bisect_left(self._moments, moment)

    def between(self, start: int, end: int) -> Counter[int]:
        return Counter(self._causes[self.at(start) : self.at(end)])


def line_of(call: RawCall) -> Hashable:
    """Equal for the repeats of a call. A loop over layers makes no repeats."""
    code, spot = users_site(call.scope, call.offset)
    return code.fingerprint, spot, call.operation.name, call.scope.module
