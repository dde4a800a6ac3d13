"""The bounded buffer, and the raw records in it.

Those that come with every op are hidden from Python's collector, whose scans of a full buffer
would cost as much as recording does. So they must form no cycle, and they hold tuples, which the
collector drops at its first look, rather than lists.
"""

from __future__ import annotations

import itertools
from array import array
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from msgspec import Struct

if TYPE_CHECKING:
    from workbench.capture.memory.snapshot import Snapshot
    from workbench.capture.operations import Operation
    from workbench.capture.scopes import Scope
    from workbench.capture.states import RawGradients, RawState
    from workbench.record.gradients import Owner

RawSaved = tuple[tuple[str, "RawState | None"], ...]
RawLeaf = tuple["RawState", "Owner | None"]

# Measured with tracemalloc on calls made through nested modules; a test holds the bound.
_BYTES_PER_CALL = 2500
_TENSORS_PER_CALL = 3
_BACKWARDS_KEPT = _SWITCHES_KEPT = 256
_STEPS_KEPT, _STEPS_SHARE_OF_BUFFER = 500, 0.05
_BYTES_PER_LEAF, _BYTES_PER_SIZE = 700, 8


class RawCall(Struct, gc=False, eq=False):
    id: int
    operation: Operation
    scope: Scope
    offset: int
    grad_enabled: bool
    autocast: str | None = None
    args: tuple[Any, ...] = ()
    kwargs: dict[str, Any] | None = None
    outputs: tuple[RawState, ...] = ()

    @property
    def given(self) -> tuple[Any, ...]:
        """Every argument, positional or not."""
        return (*self.args, *self.kwargs.values()) if self.kwargs else self.args


class NodeRecord(Struct, gc=False, eq=False):
    """Lives in the log, and in `node.metadata` for as long as the node does."""

    id: int
    name: str
    edges: tuple[int, ...]
    """Pairs of node id and slot, flattened. Id 0 is no edge."""
    call: RawCall | None
    needs_watching: bool
    """Backward from here would run a custom Function, a leaf's hook or a second derivative."""
    leaf: RawState | None = None
    saved: RawSaved | None = None
    saved_when_made: bool = False
    run: RunRecord | None = None
    leaves: tuple[NodeRecord, ...] = ()
    """Its parents that are leaves. Those can last a whole run, and so drop out of the log."""
    derived_from: NodeRecord | None = None
    freed_by: int = 0
    """The watched pass that ran it without keeping the graph."""

    def parent_ids(self) -> Iterator[int]:
        return filter(None, self.edges[::2])


class RunRecord(Struct, gc=False, eq=False):
    id: int
    received: RawGradients
    sent: RawGradients | None = None


@dataclass(slots=True)
class BackwardRecord:
    id: int
    scope: Scope
    offset: int
    roots: list[int]
    retain_graph: bool
    create_graph: bool
    is_partial: bool
    is_nested: bool
    outputs: list[RawState]
    call: RawCall | None
    finished: bool = False
    is_watched: bool = False
    graphless: list[NodeRecord] = field(default_factory=list)


@dataclass(slots=True)
class SwitchRecord:
    id: int
    scope: Scope
    offset: int
    is_block: bool


@dataclass(slots=True)
class StepRecord:
    id: int
    number: int
    leaves: list[RawLeaf]
    sizes: array[float]
    """For each leaf, its gradient's norm and then its largest magnitude."""


def padding_for(tensor_count: int) -> list[None]:
    return [None] * (tensor_count // _TENSORS_PER_CALL)


class Log:
    def __init__(self) -> None:
        self.calls: deque[RawCall | None] = deque()
        """None is padding, which makes a call with many tensors count for its size."""
        self.nodes: deque[NodeRecord | None] = deque()
        self.backwards: deque[BackwardRecord] = deque(maxlen=_BACKWARDS_KEPT)
        self.steps: deque[StepRecord] = deque(maxlen=_STEPS_KEPT)
        self.switches: deque[SwitchRecord] = deque(maxlen=_SWITCHES_KEPT)
        self.summaries: deque[tuple[int, int, list[Any]]] = deque()
        """A call's id and 0, or a moment and a node's id; then a reading of each tensor."""
        self.memory: Callable[[], Snapshot | None] = lambda: None
        self._evicted = False

    def resize(self, megabytes: float) -> None:
        capacity = int(megabytes * 1e6) // _BYTES_PER_CALL
        if capacity != self.calls.maxlen:
            self._evicted = self.evicted
            self.calls = deque(self.calls, capacity)
            self.nodes = deque(self.nodes, capacity)
            self.summaries = deque(self.summaries, 3 * capacity)

    def pad_for(self, tensor_count: int) -> None:
        # Nodes are padded too, since they hold on to their calls.
        if tensor_count >= _TENSORS_PER_CALL:
            padding = padding_for(tensor_count)
            self.calls.extend(padding)
            self.nodes.extend(padding)

    def calls_since(self, moment: int) -> list[RawCall]:
        """Earliest first. Costs only as much as it gives."""
        count = 64
        while True:
            # Sliced in one go, since another thread may be adding to it.
            latest = list(itertools.islice(reversed(self.calls), count))
            calls = list(filter(None, latest))
            if len(latest) < count or (calls and calls[-1].id < moment):
                return [call for call in reversed(calls) if call.id >= moment]
            count *= 4

    def add_step(self, step: StepRecord) -> None:
        self.steps.append(step)
        allowed = self.capacity * _BYTES_PER_CALL * _STEPS_SHARE_OF_BUFFER
        while len(self.steps) > 1 and self._bytes_in_steps() > allowed:
            self.steps.popleft()

    def _bytes_in_steps(self) -> int:
        leaves = {id(step.leaves): len(step.leaves) for step in self.steps}
        sizes = sum(len(step.sizes) for step in self.steps)
        return sum(leaves.values()) * _BYTES_PER_LEAF + sizes * _BYTES_PER_SIZE

    @property
    def capacity(self) -> int:
        return self.calls.maxlen or 0

    @property
    def evicted(self) -> bool:
        return self._evicted or len(self.calls) == self.calls.maxlen
