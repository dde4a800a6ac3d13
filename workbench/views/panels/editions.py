"""Later states of a record that is still being written, for panels that follow it.

Each is copied by the program's own thread, between two steps, since taking one writes rows.
"""

from __future__ import annotations

import functools
from collections.abc import Callable

from workbench.common.faults import contained
from workbench.record.recomputed import Live
from workbench.record.stored import Source
from workbench.views.panels import questions
from workbench.views.panels.explorer import Explorer

_MOST_KEPT = 2


class Editions:
    """One is known by how many pauses had passed. 0 is the one that the panels opened on."""

    def __init__(self, source: Source, live: Live | None) -> None:
        self._source, self._live, self._first = source, live, source.pauses
        self._kept: dict[int, Callable[[], Explorer]] = {}

    def explorer(self, number: int) -> Explorer | None:
        build = self._kept.get(number)
        return build() if build else None

    def when_newer(self, seen: int, tell: Callable[[Callable[[], int]], None]) -> None:
        """Any thread may ask. `tell` gets the function that takes it, and gives its number."""
        untold = [tell]

        def look() -> None:
            with contained():
                if untold and self._source.pauses != (seen or self._first):
                    untold.pop()(self._take)

        # A state from the middle of a cell would be out of date before an older kernel showed it.
        when_idle = functools.partial(questions.kernel().io_loop.add_callback, look)
        self._source.at_next_pause.append(look if questions.answers_while_busy() else when_idle)
        when_idle()

    def _take(self) -> int:
        number, live = self._source.pauses, self._live
        if number not in self._kept:
            findings, recording = self._source.subject()
            build = functools.cache(lambda: Explorer(recording, *findings, live=live))
            self._kept = dict(list(self._kept.items())[1 - _MOST_KEPT :]) | {number: build}
        return number
