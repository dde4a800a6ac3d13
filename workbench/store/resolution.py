"""The plain forms of live frames and callees, each looked up once however many rows have it."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from operator import attrgetter
from typing import Any, TypeVar

from workbench.record.frames import Event, ResolvedFrame, Site
from workbench.record.ops import Op, ResolvedCallee

Row = TypeVar("Row")
Resolved = TypeVar("Resolved")


class Resolver:
    def __init__(self) -> None:
        self._sites: dict[Any, Site] = {}
        self._frames: dict[Hashable, ResolvedFrame] = {}
        self._callees: dict[Hashable, ResolvedCallee] = {}

    def frames(self, events: Sequence[Event]) -> list[ResolvedFrame]:
        return _once_for_each(list(map(attrgetter("frame", "offset"), events)), events, self._frame)

    def callees(self, ops: Sequence[Op]) -> list[ResolvedCallee]:
        keys = [(id(op.callee), *map(type, op.args)) for op in ops]
        return _once_for_each(keys, ops, self._callee)

    def _frame(self, event: Event) -> ResolvedFrame:
        frame = event.frame
        if type(frame) is ResolvedFrame:
            return frame
        key = frame.optimizer, frame.in_function, frame.in_backward
        site = frame.site(event.offset, self._sites)
        known = self._frames.get((site, key))
        if known is None:
            known = self._frames[site, key] = ResolvedFrame(event.stack, frame.module, *key, site)
        return known

    def _callee(self, op: Op) -> ResolvedCallee:
        callee = op.callee
        if type(callee) is ResolvedCallee:
            return callee
        # The names of an overloaded function's arguments depend on their types.
        key = callee, *map(type, op.args)
        known = self._callees.get(key)
        if known is None:
            place = callee.definition
            known = ResolvedCallee(callee.name, callee.path, place, callee.names(op.args))
            # Each call of a custom Function has a callee of its own.
            known = self._callees.setdefault((known, place and place.code), known)
            self._callees[key] = known
        return known


def _once_for_each(
    keys: Sequence[Hashable], rows: Sequence[Row], resolve: Callable[[Row], Resolved]
) -> list[Resolved]:
    resolved = {key: resolve(row) for key, row in dict(zip(keys, rows, strict=True)).items()}
    return list(map(resolved.__getitem__, keys))
