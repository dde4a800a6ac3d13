"""Gradients between one node and the next.

Their storages cannot be watched: one that Python has seen counts as shared, and autograd would
stop adding into it. So the engine's buffers are followed instead.
"""

from __future__ import annotations

from collections.abc import Sequence

from workbench.capture.clock import tick
from workbench.capture.log import NodeRecord, RawCall
from workbench.capture.memory.allocations import Allocation, Allocations
from workbench.capture.states import RawState, extent_of
from workbench.record.memory import Role

States = Sequence[RawState | None]


class InFlight:
    def __init__(self, allocations: Allocations) -> None:
        self._allocations = allocations
        self._waiting: dict[tuple[int, int], Allocation] = {}
        """By the node and slot that they were sent to."""
        self._in_use: dict[int, list[Allocation]] = {}
        self._summed: list[Allocation] = []

    def entering(self, node: NodeRecord, received: States, call: RawCall | None) -> None:
        taken = self._in_use[node.id] = []
        for slot, state in enumerate(received):
            sent = self._waiting.pop((node.id, slot), None)
            if sent is not None and state is not None and sent.impl == state.storage:
                taken.append(sent)
                continue
            if state is not None:
                taken.append(self._pick_up(state, node, call))
            if sent is not None:  # It went into a sum, or through a hook.
                self._summed.append(sent)
        self._put_down_summed()

    def sent(self, node: NodeRecord, gradients: States, call: RawCall | None) -> None:
        for index, state in enumerate(gradients):
            edge = node.edges[2 * index], node.edges[2 * index + 1]
            if state is not None and edge[0]:
                allocation = self._pick_up(state, node, call)
                if edge in self._waiting:
                    self._summed.append(allocation)
                else:
                    self._waiting[edge] = allocation

    def _put_down_summed(self) -> None:
        """Only after their sum has been picked up, since all were alive at once."""
        while self._summed:
            self._put_down(self._summed.pop())

    def done(self, node: NodeRecord) -> None:
        for allocation in self._in_use.pop(node.id, ()):
            self._put_down(allocation)

    def end_pass(self) -> None:
        self._put_down_summed()
        waiting, in_use = self._waiting, self._in_use
        self._waiting, self._in_use = {}, {}
        for allocation in (*waiting.values(), *(a for own in in_use.values() for a in own)):
            self._put_down(allocation)

    def _pick_up(self, state: RawState, node: NodeRecord, call: RawCall | None) -> Allocation:
        allocation = self._allocations.by_impl.get(state.storage)
        if allocation is None:
            nbytes = _bytes_under(state)
            allocation = Allocation(tick(), state, nbytes, call, True, Role.GRADIENT, node)
            allocation.impl = state.storage
            self._allocations.by_impl[allocation.impl] = allocation
        allocation.carriers += 1
        return allocation

    def _put_down(self, allocation: Allocation) -> None:
        allocation.carriers -= 1
        if not (allocation.carriers or allocation.is_watched):
            self._allocations.end(allocation, tick())


def _bytes_under(state: RawState) -> int:
    shape, strides, device = state.shape, state.strides, state.device
    if shape is None or strides is None or 0 in shape or (device and device.type == "meta"):
        return 0
    return (state.offset + extent_of(shape, strides)) * state.dtype.itemsize
