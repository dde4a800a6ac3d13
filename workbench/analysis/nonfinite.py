"""Following each NaN and infinity back to where it began, from the rows that tell of them."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from enum import Enum, auto
from typing import NamedTuple

from workbench.analysis import op_facts
from workbench.record.frames import Event
from workbench.record.graph import Node
from workbench.record.ops import Op
from workbench.record.readings import NonfiniteEndpoint, NonfiniteGradient, NonfiniteResult, Operand
from workbench.record.tensors import TensorState

_STORAGES_KEPT, _OPS_KEPT, _MOST_OPERANDS = 4096, 2000, 4


class Onset(Enum):
    """How a NaN or an infinity came about. Of several, the earliest here is the likeliest cause."""

    COMPUTED = auto()
    COMPUTED_FROM_MASK = auto()
    IN_BACKWARD = auto()
    HANDED_TO_BACKWARD = auto()
    """By a tensor hook, or as a sum that overflowed."""
    PACKED = auto()
    """A saved tensor came back from its hooks with it."""
    ARRIVED = auto()
    """It was in an op's input already, and no op that was read had put it there."""
    MASK = auto()
    """An infinity that the program asked for."""


@dataclass(frozen=True, eq=False)
class Origin:
    onset: Onset
    value: str
    op: Op | None = None
    node: Node | None = None
    """Set if it began in backward."""
    sample: str = ""
    """The values that did it, as far as they could be read."""
    arrived_in: TensorState | None = None
    mask: Origin | None = None
    """The infinity that it was computed from."""
    unread: tuple[TensorState, ...] = ()
    """The op's inputs that had been overwritten or freed before they could be read."""
    pack_hook: Event | None = None
    """The one that the node's saved tensors went through."""

    @property
    def is_computed(self) -> bool:
        return self.onset in (Onset.COMPUTED, Onset.COMPUTED_FROM_MASK)


class _Known(NamedTuple):
    origin: Origin
    value: str
    tensor: TensorState


def nonfinite_literals(op: Op) -> list[str]:
    values, found = list(op.given), []
    for value in values:
        if type(value) is float and not math.isfinite(value):
            found.append(str(value))
        elif type(value) is tuple:
            values += value
    return found


def may_leave_its_domain(op: Op) -> bool:
    divisor = op.given[1] if op.given[1:] and "rdiv" not in op.name else None
    is_a_safe_quotient = "div" in op.name and isinstance(divisor, int | float) and divisor != 0
    return op_facts.HAS_A_LIMITED_DOMAIN[op.name] and not is_a_safe_quotient


def averages_nothing(op: Op) -> bool:
    is_a_mean = op.name == "mean" or op_facts.LOSSES[op.name]
    return is_a_mean and any(each.is_empty for each in op.inputs)


def has_unread_results(op: Op) -> bool:
    """A kernel fills what `empty` gives, and a tangent is computed along with its tensor."""
    name = op.callee.name
    return op_facts.UNINITIALISED[name] or name == "_unpack_dual" or op.starts_backward


class Origins:
    """Give it each row in turn."""

    def __init__(self) -> None:
        self._by_storage: dict[int, _Known] = {}
        self._by_op: dict[int, Origin] = {}
        self.by_receiving_node: dict[int, Origin] = {}
        self.latest_gradient: Origin | None = None
        self.in_loss: Origin | None = None
        self.beyond_replay: Origin | None = None
        """The latest of this pass that no replay can show, such as a custom backward's."""
        self.in_a_hook: Origin | None = None
        """It need not be a gradient: it may be a mask, or a statistic such as one `std`."""
        self.pack_hook: Event | None = None
        """The latest that is not torch's own."""

    def end_pass(self) -> None:
        self.by_receiving_node, self.latest_gradient, self.in_loss = {}, None, None
        self.beyond_replay = self.in_a_hook = None
        self._sweep()

    def _sweep(self, latest_kept: int = 0) -> None:
        """A row from a device comes late, so the latest are kept even if they have been freed."""
        known = list(self._by_storage.items())
        older, latest = known[: len(known) - latest_kept], known[len(known) - latest_kept :]
        alive = [pair for pair in older if pair[1].tensor.live_storage() is not None]
        self._by_storage = dict(alive[-_STORAGES_KEPT // 2 :] + latest)

    def of_tensor(self, tensor: TensorState) -> Origin | None:
        known = self._by_storage.get(tensor.storage)
        return known.origin if known else None

    def by_op(self) -> dict[int, Origin]:
        """By op id, where what is not finite in its result began."""
        return dict(self._by_op)

    def add_result(self, row: NonfiniteResult) -> Origin | None:
        if row.value is None:
            self._by_storage.pop(row.tensor.storage, None)
            return None
        origin = self._origin_of(row, row.value)
        self._by_storage[row.tensor.storage] = _Known(origin, row.value, row.tensor)
        if len(self._by_storage) > _STORAGES_KEPT:
            self._sweep(_STORAGES_KEPT // 4)
        if row.op.is_in_a_hook and origin.op and origin.op.is_in_a_hook:
            # What a pack hook made was never read, and on a device it is gone by now.
            may_unpack = self.pack_hook and origin.unread and not may_leave_its_domain(origin.op)
            is_many = math.prod(row.tensor.shape or ()) > 1
            if origin.onset is Onset.COMPUTED and is_many and not may_unpack:
                self.beyond_replay = origin
            else:
                self.in_a_hook = origin
        if origin.onset is not Onset.MASK:
            self._by_op[row.op.id] = origin
            if len(self._by_op) > _OPS_KEPT:
                del self._by_op[next(iter(self._by_op))]
        return origin

    def _origin_of(self, row: NonfiniteResult, value: str) -> Origin:
        op, literals = row.op, nonfinite_literals(row.op)
        sources = [found for each in row.operands if (found := self._source_of(op, each))]
        is_explained = any(origin.onset is not Onset.MASK for origin, _ in sources)
        if not row.operands or ("nan" in literals and not is_explained):
            return Origin(Onset.ARRIVED if value == "nan" else Onset.MASK, value, op)
        sources += [(Origin(Onset.MASK, each, op), each) for each in literals if each != "nan"]
        if op.optimizer:
            return Origin(Onset.ARRIVED, value, op, arrived_in=row.tensor)
        if not sources and (unread := next(filter(_is_never_read, row.operands), None)):
            return Origin(Onset.ARRIVED, value, op, arrived_in=unread.tensor)
        if not sources:
            lacking = (each.tensor for each in row.operands if each.extremes is None)
            lost = (each for each in lacking if each and not each.is_empty)
            return Origin(Onset.COMPUTED, value, op, sample=_sample(row), unread=tuple(lost))
        origin, own = min(sources, key=lambda source: (source[1] != value, source[0].onset.value))
        if own == "nan":
            return origin
        origin = min((source[0] for source in sources), key=lambda each: each.onset.value)
        if not (origin.onset is Onset.MASK or _is_log_mask(origin, op)):
            return origin
        is_a_total = math.prod(row.tensor.shape or ()) == 1 and not literals
        passes_on = own == value or op_facts.KEEPS_INFINITIES[op.name]
        if value != "nan" and passes_on and not is_a_total:
            return origin
        return Origin(Onset.COMPUTED_FROM_MASK, value, op, sample=_sample(row), mask=origin)

    def _source_of(self, op: Op, operand: Operand) -> tuple[Origin, str] | None:
        tensor, value = operand.tensor, operand.value
        assert tensor is not None
        known = self._by_storage.get(tensor.storage)
        if operand.extremes is None:
            return (known.origin, known.value) if known else None
        if value is None:
            return None
        if known and (known.value == "nan" or value != "nan"):
            return known.origin, value
        is_mask = value != "nan" and not tensor.requires_grad
        origin = Origin(Onset.MASK if is_mask else Onset.ARRIVED, value, op, arrived_in=tensor)
        if is_mask:
            self._by_storage[tensor.storage] = _Known(origin, value, tensor)
        return origin, value

    def add_starting_gradient(self, row: NonfiniteEndpoint) -> None:
        assert row.tensor is not None
        origin = self.of_tensor(row.tensor)
        if origin is None:
            origin = Origin(Onset.ARRIVED, row.value, row.op, arrived_in=row.tensor)
        # An infinity masks nothing in a gradient.
        is_mask = origin.onset is Onset.MASK
        self.beyond_replay = replace(origin, onset=Onset.ARRIVED) if is_mask else origin

    def add_gradient(self, row: NonfiniteGradient) -> Origin:
        node = row.node
        if row.received_finite:
            origin = self._behind_backward(row)
            is_python = node.op and (node.op.name.endswith(".apply") or node.op.is_in_backward)
            if is_python or not node.is_repeatable:
                self.beyond_replay = origin
        else:
            known = self.by_receiving_node.get(node.id) or self.latest_gradient or self.in_loss
            handed = Origin(Onset.HANDED_TO_BACKWARD, row.value, node.op, node)
            origin = known or self.beyond_replay or self._made_by_a_hook(node) or handed
        self.by_receiving_node.setdefault(row.parent, origin)
        self.latest_gradient = origin
        return origin

    def _made_by_a_hook(self, node: Node) -> Origin | None:
        """One element is no mere statistic if that is all that the node was given."""
        received = filter(None, node.run.received if node.run else ())
        is_scalar = any(math.prod(each.shape or ()) == 1 for each in received)
        made = self.in_a_hook
        return made if is_scalar and made and made.is_computed else None

    def _behind_backward(self, row: NonfiniteGradient) -> Origin:
        """Its incoming gradient was finite, but what it saved need not have been."""
        node = row.node
        if node.name == "CheckpointFunctionBackward" and self.latest_gradient:
            return self.latest_gradient
        inner = self.beyond_replay.op if self.beyond_replay else None
        # It began while this node ran: in a pass of its own, or in a hook such as a module's.
        if self.beyond_replay and inner and node.run and inner.id > node.run.id:
            return self.beyond_replay
        saved = [self.of_tensor(each.tensor) for each in node.saved or () if each.tensor]
        for origin in filter(None, (*saved, self._by_op.get(node.op_id or 0))):
            is_own = origin.is_computed and origin.op is not None and origin.op.id == node.op_id
            if origin.onset is not Onset.MASK and not is_own:
                return origin
        origin = Origin(Onset.IN_BACKWARD, row.value, node.op, node, _sample(row))
        if not (self.pack_hook and _has_packed_tensors(node)):
            return origin
        onset = Onset.PACKED if self._was_spoiled_when_packed(row) else origin.onset
        return replace(origin, onset=onset, pack_hook=self.pack_hook)

    def _was_spoiled_when_packed(self, row: NonfiniteGradient) -> bool:
        op, run = row.node.op, row.node.run
        if op is None or any(map(self.of_tensor, (*op.inputs, *op.outputs))):
            return False
        unpacking = self.in_a_hook.op if self.in_a_hook else None
        is_in_unpacking = unpacking is not None and run is not None and unpacking.id > run.id
        return is_in_unpacking or any(each.value for each in row.operands)


def _has_packed_tensors(node: Node) -> bool:
    """A checkpoint packs them too, with hooks of torch's."""
    is_checkpointed = node.op is not None and getattr(node.op.frame, "region", None) is not None
    return not is_checkpointed and any(each.tensor is None for each in node.saved or ())


def _is_never_read(operand: Operand) -> bool:
    """It has a graph, and is sparse, nested or sharded."""
    tensor = operand.tensor
    return bool(tensor and tensor.requires_grad and (tensor.strides is None or tensor.shard))


def _is_log_mask(origin: Origin, reader: Op) -> bool:
    """`scores + mask.log()` is a way to spell `masked_fill`."""
    op = origin.op
    if op is None or origin.value != "-inf" or op.name.rstrip("_") != "log":
        return False
    return op_facts.NORMALISES[reader.name] and not any(each.requires_grad for each in op.outputs)


def _sample(row: NonfiniteResult | NonfiniteGradient) -> str:
    """The operands at the result's first bad element, or their ranges if they do not line up."""
    clauses = []
    for name, tensor, extremes, element in row.operands:
        if tensor and tensor.is_empty:
            clauses.append(f"{name} is empty")
        elif element is not None:
            clauses.append(f"{name} is {element:.6g}")
        elif extremes and (extremes[0] == extremes[1] or math.isnan(extremes[0])):
            clauses.append(f"{name} is {extremes[0]:.6g}")
        elif extremes:
            clauses.append(f"{name} runs from {extremes[0]:.6g} to {extremes[1]:.6g}")
    values = ", ".join(clauses[:_MOST_OPERANDS])
    if not (row.elements and row.elements.first):
        return values
    bad, total, first = row.elements
    where = f"{bad:,} of {total:,} elements, first at {list(first)}"
    return f"{where}, where {values}" if values else where
