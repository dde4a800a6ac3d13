"""The ledger as it stood at one moment, decoded only if someone looks."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

from workbench.capture.log import RawCall
from workbench.capture.memory.allocations import Allocation, Hold
from workbench.capture.states import RawState
from workbench.record.memory import Allocator, Block, Mark, MemoryLog, Saving
from workbench.record.tensors import TensorState


@dataclass(frozen=True)
class Snapshot:
    start: int
    end: int
    records: list[Allocation | Hold]
    """They go on changing, so what they say of the time after `end` is left out."""
    samples: list[Allocator]
    marks: list[Mark]
    is_cut: bool

    def since(self, moment: int) -> Snapshot:
        return self if moment <= self.start else replace(self, start=moment, is_cut=False)

    def calls(self) -> Iterator[RawCall]:
        for record in self.records:
            call = record.node.call if isinstance(record, Hold) else record.call
            if call is not None:
                yield call

    def decoded(self, state_of: Callable[[RawState], TensorState]) -> MemoryLog:
        blocks, savings = [], []
        for record in self.records:
            ended = record.until if isinstance(record, Hold) else record.freed
            if 0 < ended <= self.start:
                continue
            until = ended if 0 < ended <= self.end else None
            if isinstance(record, Hold):
                node, held = record.node, tuple(each.born for each in record.allocations)
                call_id = node.call.id if node.call else None
                savings.append(Saving(node.id, call_id, held, record.since, until))
            elif record.nbytes:
                block = Block(
                    record.born,
                    until,
                    record.nbytes,
                    record.role,
                    state_of(record.state),
                    record.call.id if record.call else None,
                    record.node.id if record.node else None,
                    record.was_made,
                    record.is_older,
                )
                blocks.append(block)
        return MemoryLog(
            self.start,
            self.end,
            sorted(blocks, key=lambda block: block.born),
            sorted(savings, key=lambda saving: saving.since),
            [sample for sample in self.samples if sample.moment > self.start],
            [mark for mark in self.marks if mark.moment > self.start],
            self.is_cut,
        )
