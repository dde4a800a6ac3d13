"""A pair of hooks on each node, for the length of one backward pass."""

from __future__ import annotations

from collections.abc import Sequence

from msgspec.structs import replace
from torch import Tensor
from torch.autograd.function import BackwardCFunction

from workbench.analysis.custom_backward import uses_an_intermediate
from workbench.common.clock import tick
from workbench.common.faults import report_fault
from workbench.record.graph import Backward, Node, NodeRun
from workbench.recorder.nodes import NodeWriter, saved_now
from workbench.recorder.probe import LiveGradients, Probes
from workbench.torchapi import graph
from workbench.torchapi.graph import ROW, LiveNode, running_node
from workbench.torchapi.modes import DisableTorchFunction
from workbench.torchapi.tensors import read_gradients
from workbench.torchapi.wrapping import hook_for


class HookedPass:
    def __init__(self, backward: Backward, nodes: NodeWriter, probes: Probes) -> None:
        self._backward, self._nodes, self._probes = backward, nodes, probes
        self._handles: list[graph.HookHandle] = []
        self._functions_seen: set[str] = set()
        self.running: dict[int, NodeRun] = {}
        """By node id, those that have started and not ended."""
        self.graphless: list[Node] = []

    def add_hooks(self, nodes: list[LiveNode]) -> None:
        on_start, on_end = hook_for(self._on_node_start), hook_for(self._on_node_end)
        keep, is_close = self._handles.append, self._probes.is_close
        for node in nodes:
            row: Node = node.metadata[ROW]
            if row.saved is None and is_close:
                node.metadata[ROW] = row = replace(row, saved=saved_now(node, row))
                if row.saved:
                    self._probes.log.nodes.append(row)
            keep(node.register_prehook(on_start))
            if row.leaf is None:
                keep(node.register_hook(on_end))

    def remove_hooks(self) -> None:
        self._nodes.deriving = None
        while self._handles:
            self._handles.pop().remove()

    def write_unfinished(self, nodes: list[LiveNode]) -> None:
        for node in nodes:
            if run := self.running.get(node.metadata[ROW].id):
                node.metadata[ROW] = row = replace(node.metadata[ROW], run=run)
                self._probes.log.runs.append(row)

    def _on_node_start(self, received: LiveGradients) -> None:
        try:
            node, probes = running_node(), self._probes
            row: Node = node.metadata[ROW]
            with DisableTorchFunction():
                run = NodeRun(tick(), read_gradients(received))
                if row.leaf is None:
                    self.running[row.id] = run
                    if self._backward.create_graph:
                        self._nodes.deriving = row
                else:
                    node.metadata[ROW] = row = replace(row, run=run)
                    probes.log.runs.append(row)
                # Not through `call_each`, since a call with `*args` is slow for this path.
                for listener in probes.on["node_started"]:
                    try:
                        listener(node, row, run, received)
                    except Exception:
                        report_fault()
        except Exception:
            report_fault()

    def _on_node_end(self, sent: LiveGradients, received: LiveGradients) -> None:
        try:
            node, probes, backward = running_node(), self._probes, self._backward
            metadata = node.metadata
            row: Node = metadata[ROW]
            # A nested pass over the same node has hooks of its own, which both passes run.
            if (run := self.running.pop(row.id, None)) is None:
                return
            frees = not backward.retain_graph
            with DisableTorchFunction():
                run = NodeRun(run.id, run.received, read_gradients(sent))
                freed_by = row.freed_by or (backward.id if frees else 0)
                metadata[ROW] = row = replace(row, run=run, freed_by=freed_by)
                probes.log.runs.append(row)
                if row.derived_from is not None:
                    self._nodes.differentiated_twice.add((row.name, row.derived_from.name))
                if backward.create_graph:
                    self._write_derived(node, row, sent, received)
                for listener in probes.on["node_ended"]:
                    try:
                        listener(node, row, sent, received, frees)
                    except Exception:
                        report_fault()
        except Exception:
            report_fault()

    def _write_derived(
        self, node: LiveNode, row: Node, sent: LiveGradients, received: LiveGradients
    ) -> None:
        """Record the nodes that this one's backward has just made."""
        gradients = [gradient for gradient in sent if gradient is not None]
        self._nodes.deriving = row
        for root in filter(None, [gradient.grad_fn for gradient in gradients]):
            self._nodes.write(root, self._backward.op, 0, graph.LAST_SEQUENCE_NR)
        self._nodes.deriving = None
        if not (gradients and isinstance(node, BackwardCFunction)):
            return
        # Once for each Function, since it reads back through the log.
        is_new = row.name not in self._functions_seen
        self._functions_seen.add(row.name)
        if _has_no_graph(node, gradients, received) or (
            is_new and row.op and uses_an_intermediate(row, self._probes.log.ops_since(row.op.id))
        ):
            self.graphless.append(row)


def _has_no_graph(node: LiveNode, sent: Sequence[Tensor], received: LiveGradients) -> bool:
    if any(type(gradient.grad_fn).__name__ == "Error" for gradient in sent):
        return True
    if any(gradient.requires_grad for gradient in sent):
        return False
    # A gradient always depends on the incoming one, and most on what was saved.
    had_a_graph = any(each is not None and each.requires_grad for each in received)
    return had_a_graph or (graph.is_once_differentiable(node) and bool(graph.read_saved(node)))
