"""Where a tensor's values came from, with or without a graph, and where the graph was cut."""

from __future__ import annotations

import functools
import heapq
from bisect import bisect_left
from collections.abc import Callable, Iterable, Iterator
from enum import IntEnum
from typing import NamedTuple

from workbench.record import history
from workbench.record.escapes import escapes_by_reader, takes_a_foreign_value
from workbench.record.events import Op, Recording, tensors_in
from workbench.record.tensors import TensorState

_MOST_OPS, _VIEWS_SKIPPED = 20_000, 50
_FLAT = frozenset(
    {"round", "floor", "ceil", "trunc", "fix", "sign", "normal", "bernoulli", "poisson"}
)
_TAKES_ONLY_A_SHAPE = ("type_as", "view_as", "reshape_as", "expand_as", "to")
_COPIES_VALUES = ("tensor", "new_tensor", "__deepcopy__")


class Cutting(IntEnum):
    """How a call ends a graph. The later ones are more often meant."""

    NUMBER = 0
    REWRAP = 1
    FIRST_DERIVATIVE = 2
    DISCRETE = 3
    FLAT = 4
    FUNCTION = 5
    DETACH = 6
    GRAD_OFF = 7


class Link(NamedTuple):
    source: int
    tensor: TensorState | None
    """None if the value left torch on the way."""


class Cut(NamedTuple):
    op: Op
    how: Cutting
    seeds: int
    """A bit for each followed tensor whose gradient ends here."""
    reader: Op | None
    """The call that took its result; None for the end of the flow."""
    is_last: bool
    """No other cut lies between it and the end, so mending it is enough."""


def value_inputs(op: Op) -> tuple[TensorState, ...]:
    """Leaves out those that only lend their shape or dtype."""
    if op.name == "new_tensor":
        return op.inputs[1:]
    if op.name.endswith("_like") or op.name.startswith("new_"):
        return ()
    if op.name in _TAKES_ONLY_A_SHAPE or op.name == "grad":
        return tuple(tensors_in(op.arguments[0].value)) if op.arguments else ()
    return op.inputs


def sources_of(recording: Recording, tensor: TensorState, moment: int) -> list[Op]:
    """The latest write to a tensor's memory, if any, then the call that made the tensor."""
    step = history.producer(recording, tensor, moment)
    ids = recording.ops_giving.get(tensor.storage, ())
    end = bisect_left(ids, moment)
    sources = []
    for op_id in reversed(ids[max(end - _VIEWS_SKIPPED, 0) : end]):
        if step is not None and op_id < step.op.id:
            break
        op = recording.ops[op_id]
        if any(write.after.storage == tensor.storage for write in op.writes):
            sources.append(op)
            break
    if step is None or not step.op.in_function:
        return sources + ([step.op] if step else [])
    # A custom backward's calls are recorded too, but `grad` is what gave their result.
    makers = (
        recording.ops[key] for key in recording.ops_laying_out[tensor.footprint][:_VIEWS_SKIPPED]
    )
    return [*sources, next((op for op in makers if op.name == "grad"), step.op)]


class Flow:
    """The calls upstream of some tensors, newest first as far as a bound allows."""

    def __init__(
        self,
        recording: Recording,
        ends: Iterable[TensorState],
        moment: int,
        only_constants: bool = False,
        numbers: Iterable[Link] = (),
    ) -> None:
        """With `only_constants`, it stops at tensors that require grad. `numbers` are more ends."""
        self._recording, self._only_constants = recording, only_constants
        self._owned = {n.tensor.storage: n.tensor for n in recording.names if n.in_module}
        self._moment = moment
        passes = (b.id for b in recording.backwards.values() if not b.is_partial)
        self._step_began = max((each for each in passes if each < moment), default=0)
        self.ends = [*self._links_to(ends, moment), *numbers]
        self.links: dict[int, list[Link]] = {}
        pending = [-link.source for link in self.ends]
        heapq.heapify(pending)
        while pending and len(self.links) < _MOST_OPS:
            op = recording.ops[-heapq.heappop(pending)]
            if op.id not in self.links:
                self.links[op.id] = links = list(self._links_to(value_inputs(op), op.id))
                if takes_a_foreign_value(recording, op):
                    links += [Link(escape, None) for escape in self._escapes.get(op.id, ())]
                for link in links:
                    heapq.heappush(pending, -link.source)

    def ops(self) -> list[Op]:
        """Earliest first."""
        return [self._recording.ops[op_id] for op_id in sorted(self.links)]

    def _links_to(self, tensors: Iterable[TensorState], moment: int) -> Iterator[Link]:
        for tensor in tensors:
            owner = self._owned.get(tensor.storage)
            if self._only_constants and tensor.requires_grad:
                continue
            is_weight = owner and owner.is_same_tensor(tensor) and tensor.requires_grad
            for op in sources_of(self._recording, tensor, moment):
                is_update = bool(op.writes) or op.name == "set_data"
                # Only an update that this step computes from other weights is part of its pass.
                is_computed = op.id > self._step_began and any(map(any_gradient, op.inputs[1:]))
                is_part = (is_computed or not owner) if is_update else not is_weight
                if is_part and not op.optimizer:
                    yield Link(op.id, tensor)

    def cuts(self, seeds_in: Callable[[TensorState], int]) -> tuple[list[Cut], int]:
        """Where the seeds' gradients end, and the bits of those that get through."""
        carried: dict[int, int] = {}
        cuts: dict[int, Cut] = {}
        unbroken = self._unbroken()

        def through(links: Iterable[Link], reader: Op | None) -> int:
            seeds = 0
            for link in links:
                if carried.get(link.source):
                    source = self._recording.ops[link.source]
                    how = self._cutting(source, link.tensor, reader)
                    if how is None:
                        seeds |= carried[source.id]
                    else:
                        is_last = reader is None or reader.id in unbroken
                        cut = Cut(source, how, carried[source.id], reader, is_last)
                        if is_last or source.id not in cuts:
                            cuts[source.id] = cut
            return seeds

        for op in self.ops():
            carried[op.id] = through(self.links[op.id], op)
            for tensor in value_inputs(op):
                carried[op.id] |= seeds_in(tensor)
        surviving = through(self.ends, None)
        return sorted(cuts.values(), key=lambda cut: cut.op.id), surviving

    def _unbroken(self) -> set[int]:
        """The calls whose results come to the end with no graph being dropped on the way."""
        found: set[int] = set()
        queue: list[tuple[Link, Op | None]] = [(link, None) for link in self.ends]
        for link, reader in queue:
            op = self._recording.ops[link.source]
            has_graph = any(tensor.requires_grad for tensor in value_inputs(op))
            if op.id not in found and not (
                has_graph and self._cutting(op, link.tensor, reader) is not None
            ):
                found.add(op.id)
                queue += [(inner, op) for inner in self.links.get(op.id, ())]
        return found

    def _cutting(self, op: Op, tensor: TensorState | None, reader: Op | None) -> Cutting | None:
        arrives = tensor is not None and tensor.requires_grad
        if op.in_function or op.name.endswith(".apply"):
            if arrives or (reader and reader.in_function):
                return None
            return Cutting.FUNCTION if op.grad_enabled or op.in_function else Cutting.GRAD_OFF
        keeps_graph = any(output.requires_grad for output in op.outputs)
        is_local_part = tensor and not tensor.shard and any(output.shard for output in op.outputs)
        if keeps_graph and is_local_part and reader and reader.in_function:
            return None  # A DTensor's own Functions carry the graph across.
        # A write with gradients off keeps its target's graph, and drops that of the rest.
        is_recorded = op.grad_enabled or (op.writes and not any(map(any_gradient, op.inputs[1:])))
        if arrives and keeps_graph and is_recorded and op.name != "set_data":
            assert tensor is not None
            if op.name in _COPIES_VALUES:
                return Cutting.REWRAP
            if self._is_leaf(tensor) and not any(map(tensor.is_same_tensor, op.outputs)):
                return Cutting.REWRAP
            return Cutting.FLAT if op.name.rstrip("_") in _FLAT else None
        if op.name == "grad" or any("torch/autograd/functional.py" in p.label for p in op.stack):
            return Cutting.FIRST_DERIVATIVE
        if tensor is None:
            return Cutting.NUMBER
        if op.name in ("detach", "detach_", "data", "set_data"):
            return Cutting.DETACH
        if not op.grad_enabled:
            return Cutting.GRAD_OFF
        if op.name in (*_COPIES_VALUES, "as_tensor", "asarray"):
            return Cutting.REWRAP
        return Cutting.DETACH if keeps_graph and tensor.is_floating else Cutting.DISCRETE

    def _is_leaf(self, tensor: TensorState) -> bool:
        return (tensor.storage, tensor.identity) in self._leaves

    @functools.cached_property
    def _escapes(self) -> dict[int, list[int]]:
        return escapes_by_reader(self._recording, self._moment)

    @functools.cached_property
    def _leaves(self) -> set[tuple[int, int]]:
        nodes = self._recording.nodes
        ids = [key for key, outline in self._recording.outlines.items() if outline.is_leaf]
        leaves = [leaf for key in ids if (leaf := nodes[key].leaf)]
        leaves += [t for b in self._recording.backwards.values() if not b.roots for t in b.outputs]
        return {(leaf.storage, leaf.identity) for leaf in leaves}


def any_gradient(tensor: TensorState) -> int:
    return int(tensor.requires_grad)
