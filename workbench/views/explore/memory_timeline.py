"""One device's live bytes over time, replayed from the ledger."""

from __future__ import annotations

import functools
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import groupby
from operator import itemgetter
from typing import Any

from workbench.record.memory import Allocator, Block, Mark, MemoryLog, Phase, Role, Saving
from workbench.record.recording import END_OF_TIME


@dataclass(frozen=True, slots=True)
class Usage:
    """The bytes that were alive at one moment."""

    moment: int
    step: int
    phase: Phase
    parameters: int
    gradients: int
    optimizer_state: int
    saved_activations: int
    other: int
    allocated: int | None = None
    reserved: int | None = None
    allocator_peak: int | None = None
    unattributed: int | None = None
    event: int | None = None
    """The call or the node that had just allocated."""

    @property
    def by_role(self) -> tuple[int, ...]:
        """In the order of `Role`."""
        return (
            self.parameters,
            self.gradients,
            self.optimizer_state,
            self.saved_activations,
            self.other,
        )

    @property
    def total(self) -> int:
        return sum(self.by_role)


_Change = tuple[int, int, Any]
_BORN, _FREED, _SAVED, _RELEASED, _MARKED, _SAMPLED = range(6)
_ROLES = list(Role)


class Timeline:
    def __init__(self, log: MemoryLog, device: str, first_step: int | None = None) -> None:
        self.log, self.device, self._first_step = log, device, first_step or 1
        self.blocks = {block.born: block for block in log.blocks if block.tensor.device == device}
        self.savings = [s for s in log.savings if not self.blocks.keys().isdisjoint(s.blocks)]
        self._alive: dict[int, list[tuple[Block, Role]]] = {}

    def since(self, block: Block) -> int:
        return self.log.start if block.is_older else block.born

    @functools.cached_property
    def points(self) -> list[Usage]:
        """One for the start and the end, each change of phase, and each event that allocated."""
        replay = _Replay(self.blocks, self._first_step)
        changes = sorted(self._changes(), key=itemgetter(0, 1))
        start = [change for change in changes if change[0] <= self.log.start]
        for _, sort, subject in start:
            replay.apply(sort, subject)
        points = [replay.usage(self.log.start, None)]
        for (is_growth, event), own in groupby(changes[len(start) :], _occasion):
            for moment, sort, subject in own:
                if sort == _MARKED:
                    points.append(replay.usage(moment, None))
                replay.apply(sort, subject)
                if sort == _SAMPLED:
                    points[-1] = replay.with_allocator(points[-1])
            if is_growth:
                points.append(replay.usage(moment, event))
        return [*points, replay.usage(self.log.end, None)]

    def _changes(self) -> Iterator[_Change]:
        for block in self.blocks.values():
            yield self.since(block), _BORN, block
            if block.freed is not None:
                yield block.freed, _FREED, block
        for saving in self.savings:
            yield saving.since, _SAVED, saving
            if saving.until is not None:
                yield saving.until, _RELEASED, saving
        marks = self.log.marks
        if not any(mark.ends_step for mark in marks):  # With no optimizer, each pass is a step.
            marks = [mark._replace(ends_step=mark.phase == "forward") for mark in marks]
        yield from ((mark.moment, _MARKED, mark) for mark in marks)
        yield from ((s.moment, _SAMPLED, s) for s in self.log.allocators if s.device == self.device)

    @functools.cached_property
    def peak(self) -> Usage:
        return max(self.points, key=lambda point: point.total)

    def savings_at(self, moment: int) -> list[Saving]:
        return [s for s in self.savings if s.since <= moment < (s.until or END_OF_TIME)]

    def alive_at(self, moment: int) -> list[tuple[Block, Role]]:
        """Largest first."""
        if moment not in self._alive:
            self._alive[moment] = self._find_alive(moment)
        return self._alive[moment]

    def _find_alive(self, moment: int) -> list[tuple[Block, Role]]:
        saved = {key for saving in self.savings_at(moment) for key in saving.blocks}
        alive = [
            (block, _role_of(block, block.born in saved))
            for block in self.blocks.values()
            if self.since(block) <= moment < (block.freed or END_OF_TIME)
        ]
        return sorted(alive, key=lambda pair: -pair[0].nbytes)


def _role_of(block: Block, is_saved: bool) -> Role:
    return Role.SAVED if is_saved and block.role is Role.OTHER else block.role


def _occasion(change: _Change) -> tuple[bool, int | None]:
    _, sort, subject = change
    if sort == _BORN:
        return True, subject.node or subject.op_id
    return (True, subject.op_id) if sort == _SAVED else (False, None)


class _Replay:
    def __init__(self, blocks: dict[int, Block], step: int) -> None:
        self._blocks = blocks
        self._columns: dict[int, int] = {}
        """For each block that is alive, which of the totals it is in."""
        self._savers = dict.fromkeys(blocks, 0)
        self._totals = [0] * len(_ROLES)
        self._phase: Phase = "forward"
        self._step = step
        self._figures: tuple[int | None, ...] = (None,) * 4

    def apply(self, sort: int, subject: Any) -> None:
        if sort == _BORN:
            self._add(subject)
        elif sort == _FREED:
            self._remove(subject)
        elif sort in (_SAVED, _RELEASED):
            for key in subject.blocks:
                if block := self._blocks.get(key):
                    self._savers[key] += 1 if sort == _SAVED else -1
                    if self._remove(block):
                        self._add(block)
        elif isinstance(subject, Mark):
            self._phase, self._step = subject.phase, self._step + subject.ends_step
        elif isinstance(subject, Allocator):
            rest = max(subject.allocated - sum(self._totals), 0)
            self._figures = subject.allocated, subject.reserved, subject.peak, rest

    def _add(self, block: Block) -> None:
        role = _role_of(block, self._savers[block.born] > 0)
        column = self._columns[block.born] = _ROLES.index(role)
        self._totals[column] += block.nbytes

    def _remove(self, block: Block) -> bool:
        """Whether it was alive."""
        column = self._columns.pop(block.born, None)
        if column is not None:
            self._totals[column] -= block.nbytes
        return column is not None

    def usage(self, moment: int, event: int | None) -> Usage:
        fields: Any = (*self._totals, *self._figures, event)
        return Usage(moment, self._step, self._phase, *fields)

    def with_allocator(self, point: Usage) -> Usage:
        fields: Any = (*point.by_role, *self._figures, point.event)
        return Usage(point.moment, point.step, point.phase, *fields)
