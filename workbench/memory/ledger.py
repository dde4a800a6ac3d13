"""The probe that records when each storage is allocated and freed, and what it is for."""

from __future__ import annotations

from collections import deque
from collections.abc import Iterable
from dataclasses import replace
from typing import Any
from weakref import ref

import torch
from torch import Tensor
from torch.nn.parameter import is_lazy

from workbench.analysis.op_facts import EXPORTS
from workbench.common import cpython
from workbench.common.clock import tick
from workbench.common.weak import WeakIdDict
from workbench.memory.allocations import Allocation, Allocations
from workbench.memory.allocator import has_statistics, read_allocator
from workbench.memory.in_flight import InFlight
from workbench.record.frames import Event
from workbench.record.graph import Backward, Node, NodeRun
from workbench.record.log import padding_for
from workbench.record.memory import Allocator, Block, Mark, MemoryLog, Phase, Role, Saving
from workbench.record.ops import Op
from workbench.record.recording import Recording
from workbench.record.tensors import TensorState
from workbench.recorder.probe import LiveGradients, Probe, Probes, Returned
from workbench.torchapi import modules
from workbench.torchapi.arguments import flatten_tensors
from workbench.torchapi.graph import LiveNode, read_saved
from workbench.torchapi.module_calls import CalledModule
from workbench.torchapi.tensors import is_plain_leaf, read_state
from workbench.torchapi.threads import grads_of

_SENTINEL = "workbench.saving"
_OPERANDS = ("self", "other")
_LEAST_SAMPLED = 2**20


class Ledger(Probe):
    def __init__(self, probes: Probes) -> None:
        super().__init__(probes)
        self.allocations = Allocations()
        self._in_flight = InFlight(self.allocations)
        self._since = self._read_until = 0
        """When it was last turned on, or 0 while it is off."""
        self._at_stop = MemoryLog()
        self._phase: Phase = "forward"
        self._marks: deque[Mark] = deque()
        self._samples: deque[Allocator] = deque()
        self._devices: set[str] = set()
        self._models: WeakIdDict[int] = WeakIdDict()
        self._last_run: tuple[Node, LiveNode | None, bool] | None = None
        self._backward_op: Op | None = None
        self._receivers: list[int] = []
        self._received: list[ref[Tensor]] = []
        """Gradients that a hook may keep. Emptied after a pass: `swap_tensors` refuses weakrefs."""

    def started(self) -> None:
        allocations, capacity = self.allocations, self.log.capacity // 4
        allocations.most_live = self.log.capacity // 2
        allocations.settle()
        if not self._since:
            self._since, self._at_stop = tick(), MemoryLog()
            self._marks.clear()
            self._samples.clear()
        if allocations.ended.maxlen != capacity:
            allocations.ended = deque(allocations.ended, capacity)
            self._marks = deque(self._marks, capacity)
            self._samples = deque(self._samples, capacity)

    def stopped(self) -> None:
        self._at_stop, self._since = self._rows(), 0
        self.allocations.ended = deque(maxlen=0)

    def completed(self, recording: Recording, since: int) -> Recording:
        rows = self._rows() if self._since else self._at_stop
        return replace(recording, memory=rows.since(since))

    def _rows(self) -> MemoryLog:
        allocations, start = self.allocations, self._since
        allocations.settle()
        ended = list(filter(None, list(allocations.ended)))
        if is_cut := len(allocations.ended) == allocations.ended.maxlen:
            first = ended[0] if ended else None
            start = (first.until if isinstance(first, Saving) else first and first.freed) or tick()
        rows = [*ended, *(each.as_block() for each in allocations.alive()), *allocations.savings()]
        blocks = sorted((r for r in rows if type(r) is Block and r.nbytes), key=lambda r: r.born)
        savings = sorted((r for r in rows if type(r) is Saving), key=lambda r: r.since)
        whole = MemoryLog(0, tick(), blocks, savings, list(self._samples), list(self._marks))
        return replace(whole.since(start), is_cut=is_cut)

    def with_logged_results(self) -> Allocations:
        """The light level keeps no ledger, but its log has a weak reference to every result."""
        allocations = self.allocations
        allocations.most_live = self.log.capacity // 2
        allocations.settle()
        has_seen_all = 0 < self._since <= self._read_until
        for op in () if has_seen_all else self.log.ops_with_live_results(self._read_until):
            for state in op.outputs:
                is_unknown = state.storage_nbytes and state.storage not in allocations.live
                if is_unknown and state.live_storage() is not None:
                    is_new = all(old.storage != state.storage for old in op.inputs)
                    allocations.note(state, op, is_new)
        self._read_until = tick()
        return allocations

    # The forward pass, and the optimizer.

    def after_call(
        self, op: Op, args: Any, inputs: list[TensorState], results: list[Tensor], is_write: bool
    ) -> None:
        if op.callee.starts_backward:  # type: ignore[attr-defined]
            return
        allocations = self.allocations
        if self._last_run and self._last_run[1] is None:  # A leaf's hook may be making this op.
            self._finish_last_run()
        allocations.settle(op.id)
        if op.frame.optimizer and op.outputs:
            self._enter_optimizer()
        for state in inputs:
            allocations.note(state, op, False)
        if len(inputs) > 2 or len(op.outputs) > 1:
            allocations.ended += padding_for(len(inputs) + len(op.outputs) - 1)
        for state in op.outputs:
            self._note_result(state, op)

    def after_escape(self, op: Op, args: Any, result: object) -> None:
        if EXPORTS[op.name]:
            self.allocations.exported(op.args[0])

    def storage_resized(self, storage: Any) -> None:
        self.allocations.resized(storage)

    def optimizer_allocated(self, op: Op, states: list[TensorState]) -> None:
        self.allocations.settle()
        freed = []
        for state in states:
            self._enter_optimizer()
            if state.storage_nbytes and state.live_storage() is None:
                freed.append(Allocation(tick(), state, state.storage_nbytes, op, True))
            else:
                self._note_result(state, op)
        for allocation in freed:
            self.allocations.end(allocation, tick())

    def _note_result(self, state: TensorState, op: Op | None) -> Allocation | None:
        allocation = self.allocations.note(state, op, True)
        if allocation is not None and has_statistics(state.device):
            self._devices.add(state.device)
            if allocation.op is op and allocation.nbytes >= _LEAST_SAMPLED:
                self._sample([state.device])
        return allocation

    def node_added(self, node: LiveNode, row: Node, is_fresh: bool) -> None:
        allocations = self.allocations
        if row.leaf is not None:
            if isinstance(node.variable, torch.nn.Parameter):
                self._note_role(node.variable, Role.PARAMETER)
            return
        blocks = []
        for saved in read_saved(node) if row.saved is None else row.saved:
            state = saved.tensor
            # The 2 in `x * 2` is saved as a tensor, on the host.
            if state is None or (
                state.shape == () and saved.name in _OPERANDS and not allocations.find(state)
            ):
                continue
            allocation = allocations.note(state, row.op, row.op is not None)
            if (
                allocation
                and allocation.role is not Role.PARAMETER
                and allocation.born not in blocks
            ):
                blocks.append(allocation.born)
        if blocks:
            saving = Saving(row.id, row.op, tuple(blocks), tick(), None)
            node.metadata[_SENTINEL] = allocations.begin_saving(saving)

    def model_called(self, called: CalledModule) -> None:
        model = called.module()
        if model is not None and called.caller is None and self._models.get(model) != self._since:
            self._models.set(model, self._since)
            self.allocations.settle()
            tree = modules.descendants(model)
            self._note_parameters(t for _, each in tree for t in modules.own_tensors(each).values())

    def _note_parameters(self, listed: Iterable[object]) -> None:
        parameters = [each for each in listed if isinstance(each, Tensor) and not is_lazy(each)]
        for parameter in parameters:
            self._note_role(parameter, Role.PARAMETER)
        for grad in () if self.probes.running else grads_of(filter(is_plain_leaf, parameters)):
            self._note_role(grad, Role.GRADIENT)

    def _note_role(self, tensor: object, role: Role, parameter: object = None) -> None:
        """A storage that no recorded op made is counted from the start of the ledger."""
        if not isinstance(tensor, Tensor) or is_lazy(tensor):
            return
        allocation = self.allocations.note(read_state(tensor), None, False)
        if allocation is not None:
            allocation.role = role
            allocation.is_older = allocation.is_older or not allocation.was_made
            if allocation.parameter is None and isinstance(parameter, Tensor):
                allocation.parameter = read_state(parameter)

    def optimizer_stepped(self, optimizer: Any, event: Event) -> None:
        self.allocations.settle()
        groups = vars(optimizer).get("param_groups", ())
        self._note_parameters(parameter for group in groups for parameter in group["params"])
        for parameter, entry in list(vars(optimizer).get("state", {}).items()):
            for value in entry.values() if isinstance(entry, dict) else ():
                for tensor in flatten_tensors(value):
                    self._note_role(tensor, Role.OPTIMIZER, parameter)
        self._mark("forward", ends_step=True)

    # The backward pass.

    def backward_started(self, backward: Backward, roots: list[LiveNode], outputs: Any) -> None:
        if not backward.is_nested:
            self.allocations.settle()
            self._backward_op = backward.op
            for state in backward.op.inputs if backward.op else ():
                self.allocations.note(state, backward.op, False)
            self._mark("backward")

    def node_started(self, node: LiveNode, row: Node, run: NodeRun, got: LiveGradients) -> None:
        self._finish_last_run()
        self.allocations.settle()
        self._in_flight.node_started(row, run.received, self._backward_op)
        for gradient in got:
            if gradient is not None:
                reference = cpython.weak_reference(gradient)
                cpython.untrack(reference)
                self._received.append(reference)
                self._receivers.append(row.id)
        if row.leaf is not None:
            self._last_run = row, node, False

    def node_ended(
        self, node: LiveNode, row: Node, sent: LiveGradients, got: LiveGradients, frees: bool
    ) -> None:
        if self._last_run:
            self._finish_last_run()
        if row.run is not None and row.run.sent is not None:
            self.allocations.settle()
            self._in_flight.sent(row, row.run.sent, self._backward_op)
            self._last_run = row, None, frees
            if self._devices:
                self._sample(self._devices)

    def _finish_last_run(self) -> None:
        """Runs late, since no hook fires after a node frees its tensors or a leaf sets `.grad`."""
        last, self._last_run = self._last_run, None
        if last is None:
            return
        row, leaf_node, frees = last
        if frees:
            self.allocations.end_saving(row.id, tick())
        if leaf_node is not None and leaf_node.variable.is_leaf:
            self.allocations.settle()
            self._note_gradient(leaf_node.variable.grad, row.id)
        self._in_flight.done(row)

    def _note_gradient(self, gradient: Tensor | None, node: int | None) -> None:
        if gradient is not None:
            allocation = self._note_result(read_state(gradient), self._backward_op)
            if allocation is not None and allocation.role is Role.OTHER:
                allocation.role, allocation.node = Role.GRADIENT, node

    def backward_returned(self, backward: Backward, returned: Returned) -> None:
        self.allocations.settle()
        for gradient in flatten_tensors([each for _, each in returned]):
            self._note_gradient(gradient, None)

    def backward_ended(self, backward: Backward) -> None:
        self._finish_last_run()
        self.allocations.settle()
        received, receivers, self._received, self._receivers = (
            self._received,
            self._receivers,
            [],
            [],
        )
        for reference, node in zip(received, receivers, strict=False):
            if (gradient := reference()) is not None:
                self._note_gradient(gradient, node)
        self._in_flight.end_pass()
        self._backward_op = None
        if self._phase == "backward":
            self._mark("forward")

    def _enter_optimizer(self) -> None:
        if self._phase == "forward":
            self._mark("optimizer")

    def _mark(self, phase: Phase, ends_step: bool = False) -> None:
        self._sample(self._devices)
        self._phase = phase
        self._marks.append(Mark(tick(), phase, ends_step))

    def _sample(self, devices: Iterable[str]) -> None:
        self._samples.extend(filter(None, map(read_allocator, list(devices))))
