"""Detecting memory that grows with each iteration, at either level.

Every few iterations, the live storages are grouped by the line that made them. Searching the heap
is slow, so it is done only when one line has storages alive from many iterations. The candidates
that it finds are tracked until the cell or the program ends, by when most have proved harmless.
"""

from __future__ import annotations

import gc
import sys
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Collection, Container, Hashable, Iterable, Iterator, Sequence
from contextlib import closing
from itertools import pairwise
from typing import Any
from weakref import ref

from msgspec.structs import replace

from workbench.common.clock import tick
from workbench.common.collector import without_gc
from workbench.memory.allocations import Allocation
from workbench.memory.candidates import (
    BACKWARD,
    BACKWARD_ROOT,
    CELL,
    INNER_BACKWARD,
    BackwardRoot,
    IterationCounter,
    LeakCandidate,
    candidates_in,
    kept_graphs_in,
    repeat_key,
)
from workbench.memory.heap import Heap
from workbench.memory.ledger import Ledger
from workbench.record.graph import Backward
from workbench.record.log import Log
from workbench.record.memory import Role
from workbench.record.ops import Op
from workbench.record.owners import (
    LEAST_BYTES,
    LEAST_ITERATIONS,
    LEAST_NOTEBOOK_BYTES,
    KeptGraphs,
    MemoryGrowth,
    OwnerKind,
    ReferenceChain,
)
from workbench.record.tensors import TensorState
from workbench.recorder.probe import Probe, Probes
from workbench.recorder.probes.tape import HeldInputs
from workbench.torchapi.graph import LiveNode
from workbench.torchapi.module_calls import CalledModule
from workbench.torchapi.threads import is_backward_running_elsewhere

_MOST_PASSES_PER_ITERATION, _IDLE_ITERATIONS, _MOST_FOLLOWED = 10, 3, 4096
_MOST_TRACKED, _MOST_REMEMBERED = 64, 4096
_ITERATIONS_BETWEEN_CHECKS, _RUN_PER_REST, _LEAST_SIZE = 4, 16, 256
_BYTES_WORTH_A_FULL_SEARCH = 64_000_000


class TrackedCandidate:
    """Watches whether the program bounds a candidate, reads it or backpropagates through it."""

    def __init__(self, candidate: LeakCandidate) -> None:
        self.candidate = candidate
        self._kind = candidate.growth.owner_kind
        self.is_harmless = False
        self.most_iterations = len(candidate.samples)
        self._sample_times = [moment for moment, _ in candidate.samples]
        self._kept = list(candidate.samples)
        self._longest_gap = max(later - earlier for earlier, later in pairwise(self._sample_times))
        self._iterations_read: set[int] = set()
        self._was_dropped = False
        self._alive_before_pass = 0
        kept = (own.storage in candidate.storages for own in _tensors_of(candidate.growth.made))
        self._slot = next((index for index, is_kept in enumerate(kept) if is_kept), None)
        """Which of the op's tensors is kept. None if it is one that only the op's node saved."""

    @property
    def latest(self) -> int:
        return self._kept[-1][0]

    def follow(self, ops: Sequence[Op], iterations: IterationCounter) -> None:
        """`ops` are those recorded since the last call."""
        self._note_reads(ops)
        repeats = self.repeats_among(op for op in ops if op.id > self.latest)
        # The last repeat is skipped, since its tensor may be about to be freed.
        for op in repeats[:-1] if self._slot is not None else ():
            own = next(iter(_tensors_of(op)[self._slot :]), None)
            if (
                own
                and own.live_storage() is not None
                and iterations.at(op.id) > iterations.at(self.latest)
            ):
                self._kept.append((op.id, own))
        del self._kept[1:-_MOST_FOLLOWED]
        alive_count = self._alive()
        self.most_iterations = max(self.most_iterations, alive_count)
        is_dropped = self._kept[0][1].live_storage() is None
        if repeats and self.may_be_bounded():
            rolls_over = is_dropped and (self._was_dropped or alive_count >= 2)
            has_stopped = repeats[-1].id - self.latest > _IDLE_ITERATIONS * self._longest_gap
            self.is_harmless |= rolls_over or (
                self._slot is not None and has_stopped and not is_dropped
            )
        self._was_dropped = is_dropped

    def repeats_among(self, ops: Iterable[Op]) -> list[Op]:
        name = self.candidate.growth.made.name
        return [op for op in ops if op.name == name and repeat_key(op) == self.candidate.line]

    def _alive(self) -> int:
        return sum(state.live_storage() is not None for _, state in self._kept)

    def _is_idle_graph(self) -> bool:
        """A graph that no backward pass is likely to need, such as a validation loss's."""
        candidate = self.candidate
        return self._kind is OwnerKind.GRAPH and not (candidate.is_recurrent or candidate.has_run)

    def may_be_bounded(self) -> bool:
        """Whether freed tensors can be taken as a sign that the program limits the growth.

        They cannot for a cycle, which the collector frees now and then, nor for unneeded graphs
        that were all dropped at once, as at the end of an epoch. Both grow again.
        """
        return not (self._kind is OwnerKind.CYCLE or (self._is_idle_graph() and not self._alive()))

    def _note_reads(self, ops: Iterable[Op]) -> None:
        candidate = self.candidate
        if (
            self._kind not in (OwnerKind.VARIABLE, OwnerKind.EXTERNAL, OwnerKind.UNKNOWN)
            or candidate.is_sliced
        ):
            return
        # Outside training, entries that feed the next iteration are a trajectory, kept on purpose.
        lag = 2 if candidate.growth.is_in_training else 1
        for op in ops:
            for state in op.inputs:
                if (made_at := candidate.storages.get(state.storage)) is not None:
                    index = bisect_right(self._sample_times, made_at)
                    if bisect_right(self._sample_times, op.id) >= index + lag:
                        self._iterations_read.add(index)
        self.is_harmless |= len(self._iterations_read) * 4 >= len(self._sample_times)

    def backward_started(self) -> None:
        self._alive_before_pass = self._alive() if self._kind is OwnerKind.GRAPH else 0

    def backward_ended(self, ran: Container[int]) -> None:
        self.candidate.has_run |= any(node in ran for node in self.candidate.savers)
        if self._alive_before_pass > 2:
            self.is_harmless |= self._alive() * 2 <= self._alive_before_pass

    def is_leak(self, is_final: bool, has_failed: bool) -> bool:
        """What a later cell could still put to use is a leak only once the program has ended."""
        candidate = self.candidate
        if self.is_harmless:
            return False
        if (
            self._kind in (OwnerKind.NOTEBOOK, OwnerKind.CYCLE, OwnerKind.HOOK)
            or candidate.is_sliced
        ):
            return True
        if self._kind is not OwnerKind.GRAPH:
            is_per_epoch = candidate.passes > _MOST_PASSES_PER_ITERATION * len(candidate.samples)
            return not is_per_epoch and (
                candidate.growth.is_in_training or (is_final and not has_failed)
            )
        if candidate.growth.is_in_training:
            return True
        return not (has_failed or candidate.has_run) and (is_final or not candidate.is_recurrent)


def _tensors_of(op: Op) -> list[TensorState]:
    return [*op.outputs, *op.inputs]


class LeakTracker:
    def __init__(self, log: Log, iterations: IterationCounter) -> None:
        self._log, self._iterations = log, iterations
        self.cell_started_at = 0
        self._tracked: dict[Hashable, TrackedCandidate] = {}
        self._harmless: dict[Hashable, int] = {}
        """How many iterations each harmless candidate had. At twice that, it is tracked again."""
        self._reported: dict[Hashable, tuple[int, int]] = {}
        """For each reported leak, when its first sample was made and how many it had."""

    def __iter__(self) -> Iterator[TrackedCandidate]:
        return iter(list(self._tracked.values()))

    def add(self, candidate: LeakCandidate, is_last: bool) -> None:
        is_new = candidate.key not in self._tracked
        # Tensors that no recorded op made may have been loaded in advance, and so are no growth.
        if not candidate.growth.was_made and (candidate.has_unused or (is_last and is_new)):
            self._dismiss(candidate.key, sys.maxsize)
        elif len(candidate.samples) > 2 * self._harmless.get(candidate.key, 0):
            # Storages that are already tracked keep their first owner, which the source fills.
            if is_new and not self.is_mostly_new(candidate.storages):
                return
            tracked, first = TrackedCandidate(candidate), candidate.samples[0][0]
            ops = self._log.ops_since(min(first, self.cell_started_at) if is_last else first)
            tracked.follow(ops, self._iterations)
            # No more ops will come. If the tensors of earlier repeats are freed, it is a queue.
            if is_last and is_new and tracked.may_be_bounded():
                earlier = tracked.repeats_among(op for op in ops if op.id < first)
                tracked.is_harmless |= len(earlier) >= _IDLE_ITERATIONS
            if tracked.is_harmless:
                self._dismiss(candidate.key, tracked.most_iterations)
            elif not is_new or len(self._tracked) < _MOST_TRACKED:
                self._tracked[candidate.key] = tracked

    def is_mostly_new(self, storages: Collection[int]) -> bool:
        new = set(storages).difference(*(tracked.candidate.storages for tracked in self))
        return 4 * len(new) > 3 * len(storages)

    def follow(self, since: int) -> None:
        ops = self._log.ops_since(since) if self._tracked else []
        for tracked in self:
            tracked.follow(ops, self._iterations)
            if tracked.is_harmless:
                self._dismiss(tracked.candidate.key, tracked.most_iterations)

    def _dismiss(self, key: Hashable, iterations: int) -> None:
        if len(self._harmless) > _MOST_REMEMBERED:
            self._harmless.clear()
        self._tracked.pop(key, None)
        self._harmless[key] = iterations

    def take_leaks(self, since: int, is_final: bool, has_failed: bool) -> list[LeakCandidate]:
        """The largest leak of each owner. A leak is reported again each time that it doubles.

        Tracking stops for the other candidates too, since it would slow every later cell.
        """
        leaks: dict[object, LeakCandidate] = {}
        for tracked in sorted(self, key=lambda tracked: -tracked.candidate.growth.nbytes):
            candidate = tracked.candidate
            if tracked.latest <= since:  # It belongs to an enclosing trace.
                continue
            del self._tracked[candidate.key]
            if tracked.is_leak(is_final, has_failed):
                first, count = self._reported.get(candidate.key, (0, 0))
                if candidate.samples[0][0] != first or len(candidate.samples) >= 2 * count:
                    self._reported[candidate.key] = candidate.samples[0][0], len(candidate.samples)
                    leaks.setdefault(candidate.owner_chain, candidate)
        return list(leaks.values())


class LeakProbe(Probe):
    writes = (MemoryGrowth, KeptGraphs)

    def __init__(self, probes: Probes) -> None:
        super().__init__(probes)
        self._ledger = probes.get(Ledger)
        self._allocations = self._ledger.allocations
        self._iterations = IterationCounter()
        self._checked_at = self._searched_at = tick()
        self._next_check = self._searches = 0
        self._has_searched_everything = False
        self._tracker = LeakTracker(self.log, self._iterations)
        self._roots: list[ref[BackwardRoot]] = []
        self._kept_graphs: dict[ReferenceChain, tuple[int, KeptGraphs]] = {}

    def cell_started(self) -> None:
        self._iterations.add(CELL)
        self._tracker.cell_started_at = tick()
        self._searches, self._has_searched_everything = 0, False

    def model_called(self, called: CalledModule) -> None:
        if called.caller is None:
            self._start_iteration(called.id)

    def backward_started(self, backward: Backward, roots: list[LiveNode], outputs: Any) -> None:
        if backward.is_nested:
            return
        if roots and not (backward.create_graph or backward.is_partial):
            mark = roots[0].metadata[BACKWARD_ROOT] = BackwardRoot(backward)
            self._roots.append(ref(mark))
        for tracked in self._tracker:
            tracked.backward_started()

    def backward_ended(self, backward: Backward) -> None:
        all_tracked = list(self._tracker)
        ran = {node.id for node in self.log.runs_since(backward.id)} if all_tracked else set()
        for tracked in all_tracked:
            tracked.backward_ended(ran)
        # A gradient that is taken to be differentiated again is part of a forward pass.
        self._start_iteration(
            INNER_BACKWARD if backward.create_graph and backward.is_partial else BACKWARD
        )

    def _start_iteration(self, cause: int) -> None:
        self._iterations.add(cause)
        if self._iterations.count < self._next_check:
            return
        # A check takes time for each live storage, so the more there are, the rarer it is.
        now, cost = tick(), (len(self._allocations.live) + len(self._roots)) // 2
        # It is also rarer in a long run, but comes before the log drops what it has not read.
        rest = min((now - self._tracker.cell_started_at) // _RUN_PER_REST, self.log.capacity // 4)
        # Just after a pass, the fewest storages are alive.
        if now - self._checked_at > max(cost, rest if cause == BACKWARD else 2 * rest):
            self._next_check = self._iterations.count + _ITERATIONS_BETWEEN_CHECKS
            self._ledger.with_logged_results()
            self._check(1 + (LEAST_ITERATIONS << self._searches // 2), None, is_last=False)

    def _check(self, least_fresh: int, error: BaseException | None, is_last: bool) -> None:
        self._tracker.follow(since=self._checked_at)
        self._checked_at = tick()
        if is_backward_running_elsewhere():
            return
        self._roots = [root for root in self._roots if root() is not None]
        marks = (mark for root in self._roots if (mark := root()))
        fresh_roots = sum(mark.backward.id > self._searched_at for mark in marks)
        keeps_graphs = len(self._roots) >= LEAST_ITERATIONS and fresh_roots >= least_fresh
        if (growing := self._growing_allocations(least_fresh, is_last)) or keeps_graphs:
            self._search_the_heap(growing, error, is_last, gc_enabled=gc.isenabled())

    @without_gc
    def _search_the_heap(
        self,
        growing: list[Allocation],
        error: BaseException | None,
        is_last: bool,
        gc_enabled: bool,
    ) -> None:
        with closing(Heap(error, (each.state for each in growing))) as heap:
            self._search(heap, is_last, gc_enabled)

    def _growing_allocations(self, least_fresh: int, is_last: bool) -> list[Allocation]:
        at = self._iterations.at
        alive = [
            (each, each.op)
            for each in self._allocations.alive()
            if each.op and each.is_watched and each.nbytes >= _LEAST_SIZE
            if each.role not in (Role.PARAMETER, Role.OPTIMIZER)
        ]
        fresh = [(each, op) for each, op in alive if op.id > self._searched_at]
        if len({at(op.id) for _, op in fresh}) < least_fresh:
            return []
        lines: dict[Hashable, list[Allocation]] = defaultdict(list)
        iterations: dict[Hashable, set[int]] = defaultdict(set)
        for each, op in alive:
            line = repeat_key(op)
            lines[line].append(each)
            iterations[line].add(at(op.id))
        fresh_lines = {repeat_key(op) for _, op in fresh}
        growing = [
            each
            for line in fresh_lines
            if len(iterations[line]) >= LEAST_ITERATIONS
            for each in lines[line]
        ]
        # Half the threshold is enough, since the light level misses tensors that only nodes save.
        if sum(each.nbytes for each in growing) * 2 >= LEAST_BYTES:
            return growing
        # A notebook's outputs come from different lines, so no one line shows their growth.
        is_large = sum(each.nbytes for each, _ in fresh) * LEAST_ITERATIONS >= LEAST_NOTEBOOK_BYTES
        if is_last and is_large and len(set().union(*iterations.values())) >= LEAST_ITERATIONS:
            return [max((each for each, _ in fresh), key=lambda each: each.nbytes)]
        return []

    def _search(self, heap: Heap, is_last: bool, gc_enabled: bool) -> None:
        self._searches, self._searched_at = self._searches + 1, tick()
        heap.search_program()
        # What is kept for a replay has no owner in the program, and no search would find one.
        ours = self.probes.get(HeldInputs).storages()
        missing = {key: state for key, state in heap.missing().items() if key not in ours}
        nbytes = sum(state.storage_nbytes for state in missing.values())
        # The slow search waits for the end of the cell, unless the collector is off or much is
        # missing. Such garbage may be collected before then, which would hide the leak.
        is_urgent = not self._has_searched_everything and (
            not gc_enabled or nbytes > _BYTES_WORTH_A_FULL_SEARCH
        )
        is_large = len(missing) >= LEAST_ITERATIONS and nbytes >= LEAST_BYTES
        if is_large and (is_last or is_urgent) and self._tracker.is_mostly_new(missing):
            self._has_searched_everything = True
            heap.search_everything()
        for candidate in candidates_in(heap, self._allocations, self._iterations, gc_enabled):
            self._tracker.add(candidate, is_last)
        self._kept_graphs |= {
            owner_chain: (latest, kept_graphs)
            for owner_chain, latest, kept_graphs in kept_graphs_in(heap)
        }

    def cell_ending(self, error: BaseException | None, is_final: bool, since: int) -> None:
        """Write a row for each leak that grew after `since`."""
        self._ledger.with_logged_results()
        self._check(1, error, is_last=True)
        candidates = self._tracker.take_leaks(since, is_final, has_failed=error is not None)
        kept_graphs, self._kept_graphs = self._kept_graphs, {}
        for candidate in candidates:
            has_run = candidate.has_run if candidate.savers else None
            self.probes.write(replace(candidate.growth, id=tick(), has_run=has_run))
        reported = {candidate.owner_chain for candidate in candidates}
        for owner_chain, (latest, row) in kept_graphs.items():
            if latest > since and owner_chain not in reported:
                self.probes.write(row)
