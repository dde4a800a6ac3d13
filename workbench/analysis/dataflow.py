"""Where a tensor's values came from, with or without a graph, and where the graph was cut."""

from __future__ import annotations

import functools
import heapq
from bisect import bisect_left
from collections.abc import Callable, Iterable, Iterator
from enum import IntEnum
from typing import NamedTuple

from workbench.analysis import history, op_facts, reentrant
from workbench.analysis.cached_casts import CachedCasts
from workbench.analysis.escapes import escapes_by_reader, takes_a_foreign_value
from workbench.record.frames import VMAP_FILE
from workbench.record.ops import CHECKPOINT, TORCHSCRIPT, UPDATE, Op, tensors_in
from workbench.record.recording import Recording
from workbench.record.tensors import TensorState

_MOST_OPS, _VIEWS_SKIPPED = 20_000, 50
_TRANSFORM_FILES = (VMAP_FILE, "torch/_functorch/eager_transforms.py")


class CutReason(IntEnum):
    """How an op ends a graph. The later ones are more often deliberate."""

    CACHED_CAST = -1
    NUMBER = 0
    REWRAP = 1
    FIRST_DERIVATIVE = 2
    DISCRETE = 3
    FLAT = 4
    FUNCTION = 5
    NO_ARGUMENT = 6
    NONE_RETURNED = 7
    DETACH = 8
    GRAD_OFF = 9


class Dependency(NamedTuple):
    source: int
    """The id of the op that a value came from."""
    tensor: TensorState | None
    """None if the value left torch on the way."""


class Cut(NamedTuple):
    op: Op
    reason: CutReason
    blocked_bits: int
    """A bit for each followed tensor whose gradient ends here."""
    reader: Op | None
    """The op that took its result, or None if that is one of the ends."""
    is_last: bool
    """No other cut lies between it and the end, so undoing it is enough."""


def value_inputs(op: Op) -> tuple[TensorState, ...]:
    """An op's inputs, without those that only lend their shape or dtype."""
    if op.name == "new_tensor":
        return op.inputs[1:]
    if op_facts.TAKES_ONLY_A_SHAPE[op.name] or op_facts.GIVES_SPARSE_INDICES[op.name]:
        return ()
    if op_facts.TAKES_A_SHAPE_FROM_OTHER[op.name] or op.name == "grad":
        return tuple(tensors_in(op.arguments[0].value)) if op.arguments else ()
    return op.inputs


def is_in_inference_mode(op: Op) -> bool:
    """`enable_grad` turns the flag back on in there, but results still have no graph."""
    return any(output.version is None for output in op.outputs)


def _is_in_a_transform(op: Op) -> bool:
    return any(place.label in _TRANSFORM_FILES for place in op.stack)


def _across_a_transform(recording: Recording, tensor: TensorState, moment: int) -> TensorState:
    """As its maker gave it. A transform wraps it, and under `vmap` it has one sample's layout."""
    made, ids = history.producer(recording, tensor, moment), recording.producers.get(tensor.storage)
    if not ids or (made and made.tensor.is_same_tensor(tensor)):
        return tensor
    end, reader = bisect_left(ids, moment), recording.ops.get(moment)
    for op in map(recording.ops.__getitem__, reversed(ids[max(end - _VIEWS_SKIPPED, 0) : end])):
        own = next(each for each in op.outputs if each.storage == tensor.storage)
        if not any(map(own.is_same_tensor, op.inputs)):
            if _is_in_a_transform(op):
                return own
            if reader is not None and _is_in_a_transform(reader):
                return made.tensor if made else own
            break
    return tensor


def sources_of(recording: Recording, tensor: TensorState, moment: int) -> list[Op]:
    """The latest write to a tensor's memory, if any, then the op that made the tensor."""
    made = history.producer(recording, tensor, moment)
    ids = recording.producers.get(tensor.storage, ())
    end = bisect_left(ids, moment)
    sources = []
    for op_id in reversed(ids[max(end - _VIEWS_SKIPPED, 0) : end]):
        if made is not None and op_id < made.op.id:
            break
        op = recording.ops[op_id]
        if op.name == UPDATE or any(write.after.storage == tensor.storage for write in op.writes):
            sources.append(op)
            break
    if made is None or not made.op.in_function:
        return sources + ([made.op] if made else [])
    # A custom backward's calls are recorded too, but `grad` is what gave their result.
    makers = (
        recording.ops[key]
        for key in recording.producers_by_layout[tensor.footprint][:_VIEWS_SKIPPED]
    )
    return [*sources, next((op for op in makers if op.name == "grad"), made.op)]


def _own_constant(op: Op, result: TensorState) -> TensorState | None:
    """`Normal(mean, 1)` broadcasts the two in one call, which does not make 1 depend on `mean`."""
    if not op_facts.KEEPS_ITS_INPUTS_APART[op.name]:
        return None
    pairs = zip(op.inputs, op.outputs, strict=False)
    own = next((given for given, made in pairs if made.is_same_tensor(result)), None)
    return None if own is None or own.requires_grad else own


def _function_that_fills(recording: Recording, op: Op) -> Op | None:
    """A Function's own kernel fills a new tensor from its arguments, or adds into zeros."""
    is_empty = op_facts.UNINITIALISED[op.name]
    if not (is_empty or (op.in_function and op_facts.HOLDS_NO_DATA[op.name])):
        return None
    apply = history.function_around(recording, op)
    is_its_result = apply and not op.new_storages.isdisjoint(apply.new_storages)
    return apply if is_empty or is_its_result else None


class Dataflow:
    """The ops that some tensors were computed from, or the newest `_MOST_OPS` of them."""

    def __init__(
        self,
        recording: Recording,
        ends: Iterable[TensorState],
        moment: int,
        only_constants: bool = False,
        numbers: Iterable[Dependency] = (),
    ) -> None:
        """With `only_constants`, the walk stops at tensors that require grad.

        `numbers` are further ends: values that left torch, as by `item()`.
        """
        self.recording, self._only_constants = recording, only_constants
        self._module_tensors = {n.tensor.storage: n.tensor for n in recording.names if n.in_module}
        self._moment, self._casts = moment, CachedCasts(recording)
        self._last_pass = history.last_full_pass(recording, moment)
        self.ends = [*self._dependencies_of(ends, moment), *numbers]
        self.dependencies: dict[int, list[Dependency]] = {}
        pending = [-dependency.source for dependency in self.ends]
        heapq.heapify(pending)
        while pending and len(self.dependencies) < _MOST_OPS:
            op = recording.ops[-heapq.heappop(pending)]
            if op.id not in self.dependencies:
                self.dependencies[op.id] = dependencies = list(
                    self._dependencies_of(value_inputs(op), op.id)
                )
                if apply := _function_that_fills(recording, op):
                    dependencies.append(Dependency(apply.id, None))
                if takes_a_foreign_value(recording, op):
                    dependencies += [
                        Dependency(escape, None) for escape in self._escapes.get(op.id, ())
                    ]
                for dependency in dependencies:
                    heapq.heappush(pending, -dependency.source)

    def ops(self) -> list[Op]:
        """Earliest first."""
        return [self.recording.ops[op_id] for op_id in sorted(self.dependencies)]

    def _dependencies_of(self, tensors: Iterable[TensorState], moment: int) -> Iterator[Dependency]:
        for tensor in tensors:
            owner = self._module_tensors.get(tensor.storage)
            if self._only_constants and tensor.requires_grad:
                continue
            tensor = tensor if owner else _across_a_transform(self.recording, tensor, moment)
            is_weight = owner and owner.is_same_tensor(tensor) and tensor.requires_grad
            for op in sources_of(self.recording, tensor, moment):
                if op.optimizer or history.is_a_move(op):
                    continue
                if own := _own_constant(op, tensor):
                    yield from self._dependencies_of([own], op.id)
                    continue
                is_update = bool(op.writes) or op.name == "set_data"
                # An update counts only if it was computed from weights since the last pass.
                is_computed = op.id > self._last_pass and any(map(requires_grad_bit, op.inputs[1:]))
                # A weight that is made inside the loop may be a copy of another's result.
                is_lasting = is_weight and not (op.inputs and op.id > self._loop_began)
                is_part = (is_computed or not owner) if is_update else not is_lasting
                if is_part:
                    yield Dependency(op.id, tensor)

    def cuts(self, bits_of: Callable[[TensorState], int]) -> tuple[list[Cut], int]:
        """Where the gradients of some tensors are cut, and the bits of those that get through.

        `bits_of` gives a bit to each tensor of interest, and 0 to the rest.
        """
        carried: dict[int, int] = {}
        cuts: dict[int, Cut] = {}
        unbroken = self._unbroken()

        def through(dependencies: Iterable[Dependency], reader: Op | None) -> int:
            bits = 0
            for dependency in dependencies:
                if carried.get(dependency.source):
                    source = self.recording.ops[dependency.source]
                    reason = self._cut_reason(source, dependency.tensor, reader)
                    if reason is None:
                        bits |= carried[source.id]
                    else:
                        is_last = reader is None or reader.id in unbroken
                        cut = Cut(source, reason, carried[source.id], reader, is_last)
                        if is_last or source.id not in cuts:
                            cuts[source.id] = cut
            return bits

        for op in self.ops():
            carried[op.id] = through(self.dependencies[op.id], op)
            for tensor in value_inputs(op):
                if (bits := bits_of(tensor)) and (caster := self._cast_without_a_graph(op, tensor)):
                    bits |= cuts[caster.id].blocked_bits if caster.id in cuts else 0
                    cuts[caster.id] = Cut(
                        caster, CutReason.CACHED_CAST, bits, op, op.id in unbroken
                    )
                else:
                    carried[op.id] |= bits
        surviving = through(self.ends, None)
        return sorted(cuts.values(), key=lambda cut: cut.op.id), surviving

    def reaching_as_floats(self) -> set[int]:
        """The ops whose results do more on their way to the end than give an index or a mask."""
        found: set[int] = set()
        queue = list(self.ends)
        for source, tensor in queue:
            if source not in found and (tensor is None or tensor.is_floating):
                found.add(source)
                queue += self.dependencies.get(source, ())
        return found

    def able_to_pass_a_graph(self) -> list[Op]:
        """The ops that would give the end a graph if one of their inputs required grad."""
        found: set[int] = set()
        queue = list(self.ends)
        for source, tensor in queue:
            op = self.recording.ops[source]
            is_a_cut = op_facts.DETACHES[op.name] or op_facts.COPIES_INTO_A_LEAF[op.name]
            is_on = op.grad_enabled and not is_a_cut
            if tensor and tensor.is_floating and is_on and source not in found:
                found.add(source)
                queue += self.dependencies.get(source, ())
        return [self.recording.ops[op_id] for op_id in sorted(found)]

    def _unbroken(self) -> set[int]:
        """The ops whose results reach the end with no cut on the way."""
        found: set[int] = set()
        queue: list[tuple[Dependency, Op | None]] = [(dependency, None) for dependency in self.ends]
        for dependency, reader in queue:
            op = self.recording.ops[dependency.source]
            linked = (each for each in value_inputs(op) if each.requires_grad)
            has_graph = not all(self._cast_without_a_graph(op, each) for each in linked)
            if op.id not in found and not (
                has_graph and self._cut_reason(op, dependency.tensor, reader) is not None
            ):
                found.add(op.id)
                queue += [(inner, op) for inner in self.dependencies.get(op.id, ())]
        return found

    def _cut_reason(
        self, op: Op, tensor: TensorState | None, reader: Op | None
    ) -> CutReason | None:
        arrives = tensor is not None and tensor.requires_grad
        reason = _reason_by_name(op, tensor)
        if reason is None and op.in_function and op.id in self._recomputed_without_grad:
            reason = CutReason.GRAD_OFF
        if reason is not None and self._is_checkpointed(op):
            return reason
        if (op.in_function and not reentrant.is_recomputed(op)) or op.name.endswith(".apply"):
            if arrives or (reader and reader.in_function):
                return None
            is_on = history.outermost_apply(self.recording, op).grad_enabled
            return CutReason.FUNCTION if is_on else CutReason.GRAD_OFF
        keeps_graph = any(output.requires_grad for output in op.outputs)
        is_local_part = tensor and not tensor.shard and any(output.shard for output in op.outputs)
        if keeps_graph and is_local_part and reader and reader.in_function:
            return None  # A DTensor's own Functions carry the graph across.
        # A write with gradients off keeps its target's graph, and drops that of the rest.
        is_recorded = op.grad_enabled or (
            op.writes and not any(map(requires_grad_bit, op.inputs[1:]))
        )
        if arrives and keeps_graph and is_recorded and op.name != "set_data":
            assert tensor is not None
            if op_facts.COPIES_INTO_A_LEAF[op.name]:
                return CutReason.REWRAP
            if self._is_leaf(tensor) and not any(map(tensor.is_same_tensor, op.outputs)):
                return CutReason.REWRAP
            return CutReason.FLAT if op_facts.FLAT[op.name] else None
        if op.name == "grad" or any("torch/autograd/functional.py" in p.label for p in op.stack):
            return CutReason.FIRST_DERIVATIVE
        if tensor is None:
            return CutReason.NUMBER
        if op_facts.DETACHES[op.name]:
            return CutReason.DETACH
        if not op.grad_enabled or is_in_inference_mode(op):
            return CutReason.GRAD_OFF
        if op.name == TORCHSCRIPT:
            return CutReason.FUNCTION
        if op_facts.COPIES_INTO_A_LEAF[op.name] or op_facts.IMPORTS[op.name]:
            return CutReason.REWRAP
        if tensor.is_floating and not keeps_graph and _is_in_a_transform(op):
            # A transform's wrapper does not show that the tensor inside it requires grad.
            return CutReason.FLAT if op_facts.FLAT[op.name] else None
        return CutReason.DETACH if keeps_graph and tensor.is_floating else CutReason.DISCRETE

    def _cast_without_a_graph(self, op: Op, weight: TensorState) -> Op | None:
        if not op.autocast:
            return None
        owner = self._module_tensors.get(weight.storage)
        is_weight = self._is_leaf(weight) or (owner and owner.key == weight.key)
        return self._casts.without_a_graph(op, weight) if is_weight else None

    def _is_checkpointed(self, op: Op) -> bool:
        """A reentrant checkpoint makes its graph only in backward, from the very same calls."""
        if not op.in_function or op.is_in_backward or history.function_around(self.recording, op):
            return False
        apply = history.outermost_apply(self.recording, op)
        return apply.name == CHECKPOINT and apply.grad_enabled

    def _is_leaf(self, tensor: TensorState) -> bool:
        return tensor.key in self._leaves

    @functools.cached_property
    def _loop_began(self) -> int:
        built = (row.built_at for row in self.recording.optimizers if row.built)
        return min(built, default=self._moment)

    @functools.cached_property
    def _recomputed_without_grad(self) -> set[int]:
        pairs = reentrant.recomputations(history.latest_ops(self.recording, 2 * _MOST_OPS))
        return {first.id for first, again in pairs.items() if again and not again.grad_enabled}

    @functools.cached_property
    def _escapes(self) -> dict[int, list[int]]:
        return escapes_by_reader(self.recording, self._moment)

    @functools.cached_property
    def _leaves(self) -> set[tuple[int, int]]:
        leaves = [node.leaf for node in self.recording.nodes.values() if node.leaf]
        leaves += [t for b in self.recording.backwards.values() if not b.roots for t in b.outputs]
        return {leaf.key for leaf in leaves}


def _reason_by_name(op: Op, result: TensorState | None) -> CutReason | None:
    """For a call that ran with gradients off, how it would cut a graph with them on."""
    if not op.in_function or op.name.endswith(".apply"):
        return None
    if result is None:
        return CutReason.NUMBER
    if op_facts.DETACHES[op.name]:
        return CutReason.DETACH
    if op_facts.FLAT[op.name]:
        return CutReason.FLAT
    is_discrete = not (result.is_floating or result.dtype.startswith("complex"))
    return CutReason.DISCRETE if is_discrete else None


def requires_grad_bit(tensor: TensorState) -> int:
    return int(tensor.requires_grad)
