"""A pair of hooks on each node, for the length of one backward pass."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from torch import Tensor
from torch._C import DisableTorchFunction, _current_autograd_node
from torch.autograd.function import BackwardCFunction
from torch.utils.hooks import RemovableHandle

from workbench.capture.clock import tick
from workbench.capture.faults import report_fault
from workbench.capture.graph import ANY_NUMBER, TAG, GraphReader, LiveNode, read_saved
from workbench.capture.graphless import loses_its_graph, uses_an_intermediate
from workbench.capture.log import BackwardRecord, NodeRecord, RawCall, RunRecord
from workbench.capture.mode_stack import never_compiled
from workbench.capture.states import read_gradients

if TYPE_CHECKING:
    from workbench.capture.checks.inspector import Inspector

_Gradients = Sequence[Tensor | None]


class Watch:
    def __init__(
        self,
        backward: BackwardRecord,
        call: RawCall | None,
        graph: GraphReader,
        inspector: Inspector,
    ) -> None:
        self._backward, self._call, self._graph, self._inspector = backward, call, graph, inspector
        self.running: dict[int, NodeRecord] = {}
        self.leaves: list[LiveNode] = []
        self._functions_seen: set[str] = set()
        self._tables: list[Any] = []
        self._keys: list[int] = []

    def add(self, nodes: list[LiveNode]) -> None:
        """They share two hooks and no handle is kept, since the collector would scan each."""
        enter, leave = self._enter, self._leave
        for node in nodes:
            record: NodeRecord = node.metadata[TAG]
            if record.saved is None and self._graph.reads_saved:
                record.saved = read_saved(node)
            self._remember(node.register_prehook(enter))
            if record.leaf is None:
                self._remember(node.register_hook(leave))
            else:
                self.leaves.append(node)

    def _remember(self, handle: RemovableHandle) -> None:
        self._tables.append(handle.hooks_dict_ref())
        self._keys.append(handle.id)

    def remove(self) -> None:
        self._graph.deriving = None
        self.leaves.clear()
        for table, key in zip(self._tables, self._keys, strict=False):
            table.pop(key, None)
        self._tables.clear()

    @never_compiled
    def _enter(self, received: _Gradients) -> None:
        try:
            node: LiveNode = _current_autograd_node()
            record: NodeRecord = node.metadata[TAG]
            if record.leaf is None:
                self.running[record.id] = record
                if self._backward.create_graph:
                    self._graph.deriving = record
            with DisableTorchFunction():
                record.run = RunRecord(tick(), read_gradients(received))
                if self._inspector.reads_values:
                    self._inspector.entering(node, record, received)
        except Exception:
            report_fault()

    @never_compiled
    def _leave(self, sent: _Gradients, received: _Gradients) -> None:
        try:
            node: LiveNode = _current_autograd_node()
            record: NodeRecord = node.metadata[TAG]
            self.running.pop(record.id, None)
            frees = not self._backward.retain_graph
            if frees:
                record.freed_by = record.freed_by or self._backward.id
            with DisableTorchFunction():
                states = read_gradients(sent)
                if record.run is not None:
                    record.run.sent = states
                if self._backward.create_graph:
                    self._read_derived(node, record, sent, received)
                if self._inspector.reads_values:
                    self._inspector.left(node, record, sent, states, received, frees)
        except Exception:
            report_fault()

    def _read_derived(
        self, node: LiveNode, record: NodeRecord, sent: _Gradients, received: _Gradients
    ) -> None:
        """Record the nodes that this one's backward has just made."""
        gradients = [gradient for gradient in sent if gradient is not None]
        made = [gradient.grad_fn for gradient in gradients]
        for root in filter(None, made):
            self._graph.read(root, self._call, ANY_NUMBER)
        self._graph.deriving = None
        if not (gradients and isinstance(node, BackwardCFunction)):
            return
        # Once for each Function, since it reads back through the log.
        is_new = record.name not in self._functions_seen
        self._functions_seen.add(record.name)
        if loses_its_graph(node, gradients, received) or (
            is_new and uses_an_intermediate(self._graph.log, record)
        ):
            self._backward.graphless.append(record)
