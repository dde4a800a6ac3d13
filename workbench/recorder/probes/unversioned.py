"""Writes that move no version counter and go to saved tensors. It reads no values."""

from __future__ import annotations

from typing import Any

from torch import Tensor

from workbench.analysis.op_facts import IN_PLACE, SKIPS_THE_VERSION
from workbench.common.backoff import Backoff
from workbench.common.clock import tick
from workbench.record.graph import Backward, Node
from workbench.record.ops import Op, states_in
from workbench.record.readings import UnversionedWrite
from workbench.record.tensors import TensorState
from workbench.recorder.probe import Probe, Probes, Watch
from workbench.recorder.probes.novelty import Novelty
from workbench.torchapi import graph
from workbench.torchapi.graph import LiveNode

_MOST_STORAGES, _WALKS_PER_LINE = 10_000, 2


class UnversionedWriteProbe(Probe):
    writes = (UnversionedWrite,)

    def __init__(self, probes: Probes) -> None:
        super().__init__(probes)
        self._aliased: dict[int, TensorState] = {}
        """The storages that have an alias from `.data`, since the last pass."""
        self._writers: dict[int, Op] = {}
        self._walks = Backoff(_WALKS_PER_LINE, then="never")
        self._freed_at = -1
        """The sequence number when the last graph was freed."""
        self._found: list[tuple[Node, TensorState, Op]] = []

    def after_escape(self, op: Op, args: Any, result: object) -> None:
        if SKIPS_THE_VERSION[op.name] and len(self._aliased) < _MOST_STORAGES:
            self._aliased.update((state.storage, state) for state in _targets_of(op))
            self.after_write(op, [])

    def after_write(self, op: Op, targets: list[Tensor]) -> None:
        if self._aliased and IN_PLACE[op.name] and graph.next_sequence_nr() != self._freed_at:
            for state in _targets_of(op):
                if state.storage in self._aliased:
                    self._writers.setdefault(state.storage, op)

    def backward_started(self, backward: Backward, roots: list[LiveNode], outputs: Any) -> None:
        """Saved tensors have to be read now, since the pass frees them."""
        if backward.is_nested:
            return
        lines = {storage: op.user_frame for storage, op in self._writers.items()}
        due = {
            line for line in set(lines.values()) if self._walks.is_due((line, self.probes.watch))
        }
        writers = {storage: op for storage, op in self._writers.items() if lines[storage] in due}
        self._writers, self._found = {}, []
        for node in graph.reachable(roots) if writers else ():
            if (row := graph.row_of(node)) is None:
                continue
            for saved in graph.read_saved(node):
                op = writers.get(saved.tensor.storage) if saved.tensor else None
                if saved.tensor and op and row.op and row.op.id < op.id:
                    edges = graph.edges_reading(node, saved.name)
                    if edges is None or any(row.parents[edge] for edge in edges):
                        self._found.append((row, saved.tensor, op))

    def backward_returned(self, backward: Backward, result: object) -> None:
        """The pass got through, so no version gave the write away."""
        found, self._found = self._found, []
        if found and backward.is_partial:
            ran = {node.id for node in self.log.runs_since(backward.id)}
            found = [each for each in found if each[0].id in ran]
        for node, tensor, writer in found[:1]:
            is_close = self.probes.watch is Watch.CLOSE
            self.probes.write(UnversionedWrite(tick(), backward, node, tensor, writer, is_close))
            if not is_close:
                self.probes.get(Novelty).look_again(2)
        self._aliased.clear()
        self._freed_at = -1 if backward.retain_graph else graph.next_sequence_nr()


def _targets_of(op: Op) -> list[TensorState]:
    """After `x.data = y`, what was saved lies in the memory of `y`."""
    return states_in(op.args[1:2] if op.name == "set_data" else op.args[:1])
