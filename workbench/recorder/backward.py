"""Following a backward pass.

Hooks on every node record its gradients and say exactly which one broke, but cost more than tiny
ops do. So the light level adds them only when a failure could not be explained afterwards. A custom
Function's nodes always get them, since no replay runs those.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from threading import get_ident
from typing import Any
from weakref import ref

import torch
from msgspec.structs import replace

from workbench.common.clock import tick
from workbench.common.collector import without_gc
from workbench.common.ranks import current_rank
from workbench.record.frames import Frame
from workbench.record.graph import Backward, Node
from workbench.record.messages import is_anomaly, is_freed_graph
from workbench.record.ops import Op
from workbench.recorder import postmortem
from workbench.recorder.custom import CustomRun
from workbench.recorder.failures import RecentErrors
from workbench.recorder.new_nodes import NewNodes
from workbench.recorder.node_hooks import HookedPass
from workbench.recorder.nodes import NodeWriter
from workbench.recorder.probe import Probes, Watch
from workbench.torchapi.frames import code_of
from workbench.torchapi.graph import ROW, LiveNode, grad_fn_of
from workbench.torchapi.modes import is_compiling_autograd, may_compute
from workbench.torchapi.tensors import read_state
from workbench.torchapi.threads import thread_of_pass
from workbench.torchapi.tracebacks import entries_of


@dataclass(eq=False)
class RunningPass:
    row: Backward
    roots: list[LiveNode]
    inputs: Sequence[Any]
    hooks: HookedPass | None = None
    last_custom: CustomRun | None = None


class BackwardPasses:
    def __init__(self, probes: Probes, nodes: NodeWriter, errors: RecentErrors) -> None:
        self._probes, self._nodes, self._errors = probes, nodes, errors
        self.tensor_hook_was_added = False
        self.running: list[RunningPass] = []
        self._new_nodes = NewNodes(probes.log, nodes.differentiated_twice)

    @without_gc
    def begin(
        self, frame: Frame, offset: int, op: Op | None, outputs: Sequence[Any], args: Sequence[Any]
    ) -> RunningPass:
        """`outputs` and `args` are what the engine is given."""
        _, retain_graph, create_graph, inputs = args[:4]
        nodes = (grad_fn_of(o) if isinstance(o, torch.Tensor) else o.node for o in outputs)
        roots = [node for node in nodes if node is not None]
        rows = [self._nodes.write(root, operands=outputs) for root in roots]
        self._probes.workers_use_graphs |= self._nodes.is_for_a_worker
        # Only the nodes' runs show whose hook has made a call.
        is_asked, self.tensor_hook_was_added = self.tensor_hook_was_added, False
        # No replay runs the pass that a custom backward makes, as a hand-written checkpoint does.
        outer = self.running[-1].last_custom if self.running else None
        is_asked = is_asked or (outer is not None and not outer.is_torchs)
        is_watched = self._probes.reads_each_call and self._probes.watch is not Watch.ROUTINE
        needs_hooks = is_watched or is_asked or create_graph or torch.is_anomaly_enabled()
        runs_python = any(row.needs_hooks for row in rows)
        custom: list[LiveNode] = []
        # A pass that frees nothing, or runs only part of the graph, leaves no trail to read later.
        if not needs_hooks and (retain_graph or inputs):
            is_wanted = runs_python or (inputs and self._probes.needs_runs)
            needs_hooks = is_wanted or self._new_nodes.may_fail()
        elif not needs_hooks and runs_python:
            custom = self._custom_nodes(rows, outer)
            needs_hooks = not custom
        backward = Backward(
            tick(),
            frame,
            offset,
            roots=tuple(row.id for row in rows),
            retain_graph=bool(retain_graph),
            create_graph=bool(create_graph),
            is_partial=bool(inputs),
            is_nested=bool(self.running),
            outputs=tuple(read_state(each) for each in outputs if isinstance(each, torch.Tensor)),
            op=op,
            has_hooks=bool(needs_hooks) and not is_compiling_autograd(),
        )
        current = RunningPass(backward, roots, inputs)
        try:
            self._probes.lock.run(self._enter, current)
            backward = current.row
            current_rank()  # It is remembered, for the group may be gone when the trace ends.
            self._probes.notify("backward_started", backward, roots, outputs)
            self._probes.write(backward)
            hooked = self._nodes.write_all(roots) if backward.has_hooks else custom
            if backward.has_hooks or (hooked and not is_compiling_autograd()):
                current.hooks = HookedPass(backward, self._nodes, self._probes)
                current.hooks.add_hooks(hooked)
        except BaseException:
            self.end(current)
            raise
        return current

    def _custom_nodes(self, roots: list[Node], outer: CustomRun | None) -> list[LiveNode]:
        """Empty unless hooks on these are enough. Those in other graphs take no harm from them."""
        since = outer.id if outer else self._new_nodes.since
        is_old = any(root.id < since for root in roots)
        # Another thread may have made some of the nodes, or be about to run them.
        if is_old or self._probes.workers_use_graphs:
            return []
        nodes = self._nodes.custom_nodes_since(since)
        return [] if not nodes or self._new_nodes.are_there() else nodes

    def _enter(self, current: RunningPass) -> None:
        probes = self._probes
        if probes.running and not (self.running or probes.has_overlapped):
            probes.has_overlapped = True
            probes.on_overlap()
        if probes.has_overlapped:
            current.row = replace(current.row, is_concurrent=True)
        thread_of_pass[ref(current, thread_of_pass.pop)] = get_ident()
        self.running, probes.running = [*self.running, current], [*probes.running, current.row]

    def _leave(self, current: RunningPass) -> None:
        thread_of_pass.pop(ref(current), None)
        self.running = [each for each in self.running if each is not current]
        self._probes.running = [row for row in self._probes.running if row.id != current.row.id]
        if not current.row.is_nested:
            self._new_nodes.pass_ended()
            self._probes.notify("backward_ended", current.row)

    def _final_row(self, current: RunningPass, finished: bool) -> Backward:
        graphless = tuple(current.hooks.graphless) if current.hooks else ()
        current.row = replace(current.row, has_ended=True, finished=finished, graphless=graphless)
        return current.row

    def succeed(self, current: RunningPass, result: object) -> None:
        self._probes.lock.run(self._succeed, current, result)

    def _succeed(self, current: RunningPass, result: Any) -> None:
        probes, backward = self._probes, self._final_row(current, finished=True)
        if not backward.is_nested:
            returned = list(zip(current.inputs, result or (), strict=False))
            probes.notify("backward_returned", backward, returned)
            if may_compute():
                probes.values.fetch()
                probes.notify("values_fetched", backward)
        probes.write(backward)

    @without_gc
    def fail(self, current: RunningPass, error: Exception) -> None:
        raised = self._errors.open(error, since=current.row.id)
        if raised.backward is not None:
            return  # A pass nested in this one failed, and knows more.
        raised.backward = backward = self._final_row(current, finished=False)
        self._probes.write(backward)
        nodes, running = self._nodes.write_all(current.roots), None
        if current.hooks:
            current.hooks.write_unfinished(nodes)
            running = list(current.hooks.running) or ([] if backward.has_hooks else None)
        raised.graph = [node.metadata[ROW] for node in nodes]
        if running == [] and is_anomaly(raised.message):  # It is raised after the node's hooks.
            running = [max(raised.graph, key=lambda row: row.run_id or 0).id]
        if is_freed_graph(raised.message):
            broken = [raised.custom.node.id] if raised.custom else running
            suspects = [n for n in nodes if broken is None or n.metadata[ROW].id in broken]
            if freed := postmortem.first_freed(self._probes.log, backward, suspects, bool(broken)):
                running, raised.freed_by = [freed[0].id], freed[1]
        raised_in = code_of(entries_of(error.__traceback__)[-1].tb_frame.f_code)
        postmortem.examine(raised, nodes, running, current.last_custom, not raised_in.is_engine)
        self._probes.notify("backward_failed", backward, error, raised.op)

    def end(self, current: RunningPass) -> None:
        if current.hooks:
            current.hooks.remove_hooks()
        current.roots.clear()
        current.inputs = ()
        self._probes.lock.run(self._leave, current)
