"""The bounded buffer that a running program's rows are appended to."""

from __future__ import annotations

import contextlib
import itertools
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from operator import attrgetter
from typing import Any, TypeVar

from workbench.record.graph import Backward, GradSwitch, Node
from workbench.record.ops import Op
from workbench.record.readings import GradientSummaries, Reading, Recomputation, ResultSummaries
from workbench.record.recording import Recording
from workbench.record.thinning import thinned_norms, thinned_updates
from workbench.record.training import (
    Clip,
    GradEvent,
    GradientNorms,
    LooseLeaf,
    Model,
    Optimizer,
    Step,
    TrainingRow,
    Updates,
    ZeroedGradient,
)

Row = TypeVar("Row")
Table = deque[Row | None]
"""None is padding, which makes a row with many tensors count for its size."""

# Measured with tracemalloc on calls made through nested modules; a test holds the bound.
_BYTES_PER_OP, _TENSORS_PER_OP = 2500, 3
_BACKWARD_ROWS, _SWITCH_ROWS = 512, 256
_NORMS_SHARE_OF_BUFFER = 0.05
_LEAVES_PER_EVENT = _MOST_OUT_OF_ORDER = 64
_RUNS_FREED_AT_ONCE = 512
_ID = attrgetter("id")


class Unwritten:
    """Stands among the ops, and among the nodes, for rows that are made only if they are read."""

    __slots__ = ("id",)
    id: int

    def op(self) -> Op:
        raise NotImplementedError

    def nodes(self) -> list[Node]:
        raise NotImplementedError

    def has_a_live_result(self) -> bool:
        raise NotImplementedError


def padding_for(tensor_count: int) -> list[None]:
    return [None] * (tensor_count // _TENSORS_PER_OP)


class Log:
    """The hot path appends to `ops`, `nodes` and `runs` itself. All other rows go through `add`."""

    def __init__(self) -> None:
        self.ops: Table[Op | Unwritten] = deque()
        self.nodes: Table[Node | Unwritten] = deque()
        self.runs: Table[Node] = deque()
        self.backwards: deque[Backward] = deque(maxlen=_BACKWARD_ROWS)
        self.switches: deque[GradSwitch] = deque(maxlen=_SWITCH_ROWS)
        self.training: Table[TrainingRow] = deque()
        self.norms, self.updates = thinned_norms(), thinned_updates()
        self.summaries: deque[ResultSummaries | GradientSummaries] = deque()
        self.readings: Table[Reading] = deque()
        self._was_full, self._runs_kept_since = False, 0

    def resize(self, megabytes: float) -> None:
        capacity = int(megabytes * 1e6) // _BYTES_PER_OP
        if capacity != self.capacity:
            self._was_full = self.evicted
            self.ops, self.nodes = deque(self.ops, capacity), deque(self.nodes, capacity)
            self.runs = deque(self.runs, capacity)
            self.training = deque(self.training, capacity // 8)
            self.summaries = deque(self.summaries, 3 * capacity)
            self.readings = deque(self.readings, capacity // 16)
        allowed = megabytes * 1e6 * _NORMS_SHARE_OF_BUFFER
        self.norms.allowed_bytes = self.updates.allowed_bytes = allowed

    @property
    def capacity(self) -> int:
        return self.ops.maxlen or 0

    @property
    def evicted(self) -> bool:
        return self._was_full or len(self.ops) == self.ops.maxlen

    def drop_old_runs(self, now: int) -> None:
        """At the light level runs are rare, so they would keep ops that have long been dropped."""
        self._runs_kept_since = now
        self._drop_runs(len(self.runs))

    def drop_a_few_old_runs(self) -> None:
        """Of those before the last `drop_old_runs`. Freeing many at once would stall a step."""
        self._drop_runs(_RUNS_FREED_AT_ONCE)

    def _drop_runs(self, most: int) -> None:
        runs = self.runs
        if runs and self.evicted and (oldest := self._oldest_op()):
            since = min(self._runs_kept_since, oldest.id)
            for _ in range(min(len(runs), most)):
                if runs[0] is not None and (runs[0].run_id or 0) >= since:
                    break
                runs.popleft()

    def _oldest_op(self) -> Op | Unwritten | None:
        return next(filter(None, _slice(self.ops, 256, iter)), None)

    def pad_for(self, tensor_count: int) -> None:
        # Nodes are padded too, since they hold on to their ops.
        if tensor_count >= _TENSORS_PER_OP:
            padding = padding_for(tensor_count)
            self.ops.extend(padding)
            self.nodes.extend(padding)
            self.runs.extend(padding)

    def add(self, row: Any) -> None:
        """Padding goes in first, so that it cannot push out the row that it is for."""
        match row:
            case (
                GradEvent(leaves=leaves)
                | Step(applied=leaves)
                | Clip(leaves=leaves)
                | ZeroedGradient(leaves=leaves)
            ):
                self.training += [None] * (len(leaves) // _LEAVES_PER_EVENT) + [row]
            case Backward():
                self.backwards.append(row)
            case GradSwitch():
                self.switches.append(row)
            case Model() | Optimizer():
                self.training += [*padding_for(len(row.parameters)), row]
            case GradientNorms():
                self.norms.add(row)
            case Updates():
                self.updates.add(row)
            case LooseLeaf():
                self.training.append(row)
            case ResultSummaries() | GradientSummaries():
                self.summaries.append(row)
            case Recomputation():
                self.readings += [None] * (len(row.first) + len(row.again)) + [row]
            case _:
                self.readings.append(row)

    def training_since(self, moment: int, most: int) -> list[TrainingRow]:
        """In the order of writing. Only the latest rows are looked at."""
        rows = filter(None, _slice(self.training, most))
        return list(itertools.takewhile(lambda row: row.id != moment, rows))[::-1]

    def ops_since(self, moment: int) -> list[Op]:
        """Earliest first. It costs only as much as it gives."""
        return _in_order(map(_op, _since(self.ops, moment)))

    def count_of_ops_since(self, moment: int) -> int:
        return len(_since(self.ops, moment))

    def ops_with_live_results(self, moment: int) -> list[Op]:
        """Of those since a moment, at least each that made a storage which is still there."""
        return _in_order(_with_live_results(_since(self.ops, moment)))

    def nodes_since(self, moment: int) -> list[Node]:
        return [node for entry in _since(self.nodes, moment) for node in _nodes(entry)]

    def written_nodes_since(self, moment: int) -> list[Node]:
        """Without those whose rows have yet to be made."""
        return [entry for entry in _since(self.nodes, moment) if type(entry) is Node]

    def newest_ops(self, count: int) -> list[Op]:
        return list(map(_op, itertools.islice(_newest(self.ops), count)))

    def runs_since(self, moment: int) -> list[Node]:
        return _since(self.runs, moment, True)

    def newest_nodes(self) -> Iterator[Node]:
        return (node for entry in _newest(self.nodes) for node in reversed(_nodes(entry)))

    def recording(self, since: int = 0) -> Recording:
        """The rows from a moment on. It costs only as much as it gives."""
        runs = self.runs_since(since)
        oldest = self._oldest_op()
        return Recording(
            op_rows=list(map(_op, _since(self.ops, since))),
            node_rows=self.nodes_since(since) + [node for node in runs if node.id >= since],
            backward_rows=_since(self.backwards, since),
            switch_rows=list(self.switches),
            training_rows=_since(self.training, since),
            norm_rows=self.norms.since(since),
            update_rows=self.updates.since(since),
            summary_rows=_since(self.summaries, since),
            readings=_since(self.readings, since),
            evicted=self.evicted and (oldest is None or oldest.id > since),
        )


def _op(entry: Any) -> Op:
    return entry if type(entry) is Op else entry.op()


def _with_live_results(entries: list[Any]) -> list[Op]:
    ops = []
    for entry in entries:
        if type(entry) is Op:
            ops.append(entry)
            continue
        unwritten = entry
        if unwritten.has_a_live_result():
            ops.append(unwritten.op())
    return ops


def _nodes(entry: Any) -> Sequence[Node]:
    return (entry,) if type(entry) is Node else entry.nodes()


def _in_order(ops: Iterable[Op]) -> list[Op]:
    """A later row with the same id takes the place of an earlier one."""
    return sorted({op.id: op for op in ops}.values(), key=_ID)


def _slice(table: deque[Any], count: int, order: Callable[[Any], Any] = reversed) -> list[Any]:
    """Another thread can add a row between the making of the iterator and its first use."""
    while True:
        with contextlib.suppress(RuntimeError):
            return list(itertools.islice(order(table), count))


def _newest(table: Table[Row]) -> Iterator[Row]:
    """Rows that another thread adds meanwhile can make a few come twice."""
    start, count = 0, 8
    while rows := _slice(table, count)[start:]:
        yield from filter(None, rows)
        start, count = count, 4 * count


def _since(table: deque[Any], moment: int, are_runs: bool = False) -> list[Any]:
    """A row is written when its event ends, so ids are only nearly in order."""
    while moment:
        rows, older = [], 0
        try:
            for row in reversed(table):
                if row is None:
                    continue
                if (row.run.id if are_runs else _id_of(row)) >= moment:
                    rows.append(row)
                    older = 0
                elif (older := older + 1) >= _MOST_OUT_OF_ORDER:
                    break
        except RuntimeError:  # Another thread has added a row.
            table = table.copy()
            continue
        rows.reverse()
        return rows
    return list(filter(None, list(table)))


def _id_of(row: Any) -> int:
    if isinstance(row, Unwritten):
        unwritten = row
        return unwritten.id
    return row.id  # type: ignore[no-any-return]
