"""The ops on the way to a loss, looked at ever more rarely as a loop runs on."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Callable, Iterator
from functools import cached_property

from workbench.analysis import op_facts
from workbench.analysis.dataflow import sources_of, value_inputs
from workbench.common.backoff import Backoff
from workbench.record.graph import Backward
from workbench.record.log import Log
from workbench.record.ops import Op
from workbench.record.readings import CellEnd
from workbench.record.recording import Recording
from workbench.record.tensors import TensorState

_FEWEST_OPS, _MOST_OPS, _CALLS_JUDGED = 2000, 20_000, 4


def numel(tensor: TensorState) -> int:
    return math.prod(tensor.shape or ())


def number_in(op: Op) -> float | None:
    """The other operand of `x * 2` or `1 - x`."""
    return next((each for each in op.given[:2] if isinstance(each, (int, float))), None)


def _is_a_whole_loss(op: Op) -> bool:
    """It needs no backward pass to show that it is a loss, as in a validation loop."""
    name = op.name
    is_a_loss = op_facts.PAIRS_ITS_OPERANDS[name] or op_facts.NEEDS_LOGITS[name]
    return is_a_loss and name != "dist" and [each.shape for each in op.outputs] == [()]


class LossOps:
    """The latest ops, and the backward passes that started after the moment `since`."""

    def __init__(self, rows: list[Op], passes: list[Backward], since: int = 0) -> None:
        """`rows` are in the order of writing: of a Function's several, the last one counts."""
        self.recording = Recording(op_rows=rows)
        self.ops, self.passes, self._since = list(self.recording.ops.values()), passes, since

    @cached_property
    def on_the_way(self) -> dict[int, Op]:
        """By id, the ops whose values reach a loss, with a graph or without. Earliest first."""
        needed = {tensor.storage for each in self.passes for tensor in each.outputs}
        found = []
        for op in reversed(self.ops):
            is_needed = not op.starts_backward and any(t.storage in needed for t in op.outputs)
            if is_needed or (op.id > self._since and _is_a_whole_loss(op)):
                found.append(op)
                needed.update(tensor.storage for tensor in value_inputs(op))
        return {op.id: op for op in reversed(found)}

    def after(self, op: Op) -> Iterator[Op]:
        return (later for later in self.on_the_way.values() if later.id > op.id)

    def source(self, tensor: TensorState, reader: Op) -> Op | None:
        """The op that made the values which `reader` was given, or last wrote to their memory."""
        return next(iter(sources_of(self.recording, tensor, reader.id)), None)

    def is_leaf(self, tensor: TensorState) -> bool:
        """It is a leaf that requires grad or a view of one, as far as these ops show."""
        makers = self.recording.producers.get(tensor.storage)
        maker = self.recording.ops[makers[0]] if makers else None
        if maker and (maker.in_function or maker.name.endswith(".apply")):
            return False
        graphs = [each.storage for each in maker.inputs if each.requires_grad] if maker else []
        return tensor.requires_grad and (not graphs or tensor.storage in graphs)


class LossSearch:
    """Finds the ops that `is_wanted`, at the 1st, 2nd, 4th... pass from each line.

    A search covers as many of the steps since the last one as fit in its bound. So it sees a path
    that only some steps take, and a search at the end of a cell sees one that appeared late.
    """

    def __init__(self, log: Log, is_wanted: Callable[[Op], object]) -> None:
        self._log, self._is_wanted = log, is_wanted
        self._due = Backoff()
        self._searched = 0

    def is_due(self, row: Backward | CellEnd) -> bool:
        """As a pass starts, since its hooks and recomputations add ops of their own."""
        return isinstance(row, CellEnd) or (row.is_starting and self._due.is_due(row.user_frame))

    def run(self, now: int) -> Iterator[tuple[Op, LossOps | None]]:
        """Only a line's last few calls come with the ops around them. The rest are for counting."""
        since, self._searched = self._searched, now
        passes = [each for each in list(self._log.backwards) if each.is_starting]
        new = [each for each in passes if each.id > since]
        # A loss can be computed before the pass of another, as a generator's may be.
        start = [0, *(each.id for each in passes if not each.is_partial)][-3:][0] if new else since
        if not (new or self._log.count_of_ops_since(since)):
            return
        count = min(max(self._log.count_of_ops_since(start), _FEWEST_OPS), _MOST_OPS)
        around = LossOps(self._log.newest_ops(count)[::-1], new, since)
        found = [op for op in filter(self._is_wanted, around.ops) if op.id in around.on_the_way]
        lines = [(op.user_frame, op.expression) for op in found]
        calls_left = Counter(lines)
        for op, line in zip(found, lines, strict=True):
            calls_left[line] -= 1
            yield op, around if calls_left[line] < _CALLS_JUDGED else None
