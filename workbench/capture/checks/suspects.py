"""Following a pile, to see whether the program bounds it, reads it or backpropagates through it."""

from __future__ import annotations

import sys
from bisect import bisect_right
from collections.abc import Collection, Hashable, Iterable, Iterator, Sequence
from itertools import pairwise
from typing import Any

from workbench.capture.checks.piles import Pile, has_run
from workbench.capture.checks.turns import Turns, line_of
from workbench.capture.log import Log, RawCall
from workbench.capture.states import states_in
from workbench.record.holders import Keeper

_MOST_PASSES_PER_STEP, _IDLE_STEPS, _MOST_FOLLOWED = 10, 3, 4096
_MOST_SUSPECTS, _MOST_REMEMBERED = 64, 4096


class Suspect:
    def __init__(self, pile: Pile) -> None:
        self.pile = pile
        self.is_cleared = False
        self.most_steps = len(pile.beats)
        self._births = [moment for moment, _ in pile.beats]
        self._kept = list(pile.beats)
        self._longest_gap = max(later - earlier for earlier, later in pairwise(self._births))
        self._steps_read: set[int] = set()
        self._was_dropped = False
        self._alive_before_pass = 0
        kept = (id(own) in pile.members for own in _storages_of(pile.anchor))
        self._slot = next((index for index, is_kept in enumerate(kept) if is_kept), None)
        """Which of the call's tensors is kept. None if it is one that was saved on the side."""

    @property
    def latest(self) -> int:
        return self._kept[-1][0]

    def follow(self, calls: Sequence[RawCall], turns: Turns) -> None:
        """`calls` are those since the last time."""
        self._note_reads(calls)
        runs = self.runs_among(call for call in calls if call.id > self.latest)
        for call in runs[:-1] if self._slot is not None else ():  # The last may be on its way out.
            own = next(iter(_storages_of(call)[self._slot :]), None)
            if callable(own) and own() is not None and turns.at(call.id) > turns.at(self.latest):
                self._kept.append((call.id, own))
        del self._kept[1:-_MOST_FOLLOWED]
        alive_count = self._alive()
        self.most_steps = max(self.most_steps, alive_count)
        is_dropped = self._kept[0][1]() is None
        if runs and self.may_be_bounded():
            rolls_over = is_dropped and (self._was_dropped or alive_count >= 2)
            has_stopped = runs[-1].id - self.latest > _IDLE_STEPS * self._longest_gap
            self.is_cleared |= rolls_over or (
                self._slot is not None and has_stopped and not is_dropped
            )
        self._was_dropped = is_dropped

    def runs_among(self, calls: Iterable[RawCall]) -> list[RawCall]:
        name = self.pile.anchor.operation.name
        return [c for c in calls if c.operation.name == name and line_of(c) == self.pile.line]

    def _alive(self) -> int:
        return sum(reference() is not None for _, reference in self._kept)

    def _is_idle_graph(self) -> bool:
        """One that no backward call is likely to need, as a validation loss's."""
        pile = self.pile
        return pile.keeper is Keeper.GRAPH and not (pile.is_recurrent or has_run(pile.savers))

    def may_be_bounded(self) -> bool:
        """The collector's visits do not excuse a cycle, nor an epoch's end a useless graph."""
        return not (
            self.pile.keeper is Keeper.CYCLE or (self._is_idle_graph() and not self._alive())
        )

    def _note_reads(self, calls: Iterable[RawCall]) -> None:
        pile = self.pile
        if pile.keeper not in (Keeper.VARIABLE, Keeper.OUTSIDE, Keeper.UNKNOWN) or pile.is_sliced:
            return
        # Outside training, entries that feed the next step are a trajectory, which is meant.
        lag = 2 if pile.is_in_training else 1
        for call in calls:
            for state in states_in(call.given):
                if member := pile.members.get(id(state.storage)):
                    step = bisect_right(self._births, member[0])
                    if bisect_right(self._births, call.id) >= step + lag:
                        self._steps_read.add(step)
        self.is_cleared |= len(self._steps_read) * 4 >= len(self._births)

    def pass_began(self) -> None:
        self._alive_before_pass = self._alive() if self.pile.keeper is Keeper.GRAPH else 0

    def pass_ended(self) -> None:
        if self._alive_before_pass > 2:
            self.is_cleared |= self._alive() * 2 <= self._alive_before_pass

    def is_leak(self, is_final: bool, has_failed: bool) -> bool:
        """What a later cell could still put to use is a leak only once the program has ended."""
        pile = self.pile
        if self.is_cleared:
            return False
        if pile.keeper in (Keeper.NOTEBOOK, Keeper.CYCLE, Keeper.HOOK) or pile.is_sliced:
            return True
        if pile.keeper is not Keeper.GRAPH:
            is_per_epoch = pile.passes > _MOST_PASSES_PER_STEP * len(pile.beats)
            return not is_per_epoch and (pile.is_in_training or (is_final and not has_failed))
        if pile.is_in_training:
            return True
        return not (has_failed or has_run(pile.savers)) and (is_final or not pile.is_recurrent)


def _storages_of(call: RawCall) -> list[Any]:
    return [state.storage for state in (*call.outputs, *states_in(call.given))]


class Suspects:
    def __init__(self, log: Log, turns: Turns) -> None:
        self._log, self._turns = log, turns
        self.cell_began = 0
        self._open: dict[Hashable, Suspect] = {}
        self._cleared: dict[Hashable, int] = {}
        """How many steps each harmless pile came to. At twice that, it is a suspect again."""
        self._told: dict[Hashable, tuple[int, int]] = {}

    def __iter__(self) -> Iterator[Suspect]:
        return iter(list(self._open.values()))

    def add(self, pile: Pile, is_last: bool) -> None:
        is_new = pile.key not in self._open
        # Of memory that we did not see being made, only its holder shows whether it is new.
        if not pile.was_made and (pile.has_unused or (is_last and is_new)):
            self._clear(pile.key, sys.maxsize)
        elif len(pile.beats) > 2 * self._cleared.get(pile.key, 0):
            # The name that it had as it grew is the one that the source fills it by.
            if is_new and not self.is_mostly_new(pile.members):
                return
            suspect, first = Suspect(pile), pile.beats[0][0]
            calls = self._log.calls_since(min(first, self.cell_began) if is_last else first)
            suspect.follow(calls, self._turns)
            # There is no more to follow. If earlier steps' tensors have gone, it is a queue.
            if is_last and is_new and suspect.may_be_bounded():
                earlier = suspect.runs_among(call for call in calls if call.id < first)
                suspect.is_cleared |= len(earlier) >= _IDLE_STEPS
            if suspect.is_cleared:
                self._clear(pile.key, suspect.most_steps)
            elif not is_new or len(self._open) < _MOST_SUSPECTS:
                self._open[pile.key] = suspect

    def is_mostly_new(self, storages: Collection[int]) -> bool:
        new = set(storages).difference(*(suspect.pile.members for suspect in self))
        return 4 * len(new) > 3 * len(storages)

    def follow(self, since: int) -> None:
        calls = self._log.calls_since(since) if self._open else []
        for suspect in self:
            suspect.follow(calls, self._turns)
            if suspect.is_cleared:
                self._clear(suspect.pile.key, suspect.most_steps)

    def _clear(self, key: Hashable, steps: int) -> None:
        if len(self._cleared) > _MOST_REMEMBERED:
            self._cleared.clear()
        self._open.pop(key, None)
        self._cleared[key] = steps

    def take_leaks(self, since: int, is_final: bool, has_failed: bool) -> list[Pile]:
        """Of each holder, the largest pile. One that goes on growing comes up as it doubles.

        The others are let go too, since following them would slow every later cell.
        """
        leaks: dict[object, Pile] = {}
        for suspect in sorted(self, key=lambda suspect: -suspect.pile.nbytes):
            pile = suspect.pile
            if suspect.latest <= since:  # It is an outer trace's.
                continue
            del self._open[pile.key]
            if suspect.is_leak(is_final, has_failed):
                first, steps = self._told.get(pile.key, (0, 0))
                if pile.beats[0][0] != first or len(pile.beats) >= 2 * steps:
                    self._told[pile.key] = pile.beats[0][0], len(pile.beats)
                    leaks.setdefault(pile.stem, pile)
        return list(leaks.values())
