"""Whether a call's indices were in range, as far as the record tells with no help from a device."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import NamedTuple

from workbench.analysis import history, op_facts
from workbench.record.ops import Op
from workbench.record.recording import Recording
from workbench.record.tensors import TensorState

Ranges = Mapping[TensorState, tuple[int, int]]
_OPS_FOLLOWED, _DEFAULT_IGNORE_INDEX = 32, -100


class Lookup(NamedTuple):
    """One tensor of indices in a call."""

    tensor: TensorState
    size: int
    """Of the dim that it indexes, or the number of classes."""
    least_allowed: int = 0
    ignored: int | None = None


class Bounds(NamedTuple):
    least: int
    greatest: int
    source: TensorState
    """Where they were first known."""
    are_reached: bool = True
    """False for a part of that tensor, which need not hold its extremes."""

    def outside(self, lookup: Lookup) -> int | None:
        extremes = (each for each in (self.greatest, self.least) if each != lookup.ignored)
        return next((n for n in extremes if not lookup.least_allowed <= n < lookup.size), None)

    def are_within(self, lookup: Lookup) -> bool:
        return lookup.least_allowed <= self.least and self.greatest < lookup.size


def class_dim(shape: tuple[int, ...]) -> int:
    """Of a loss's input, which has no batch dim if it has only one."""
    return min(len(shape) - 1, 1)


def lookups_in(op: Op) -> Iterator[Lookup]:
    """There are none in a call whose arguments are not understood."""
    first = op.inputs[0]
    shape, integers = first.shape or (), [each for each in op.inputs if _is_an_index(each)]
    if not integers:
        return
    if op_facts.LOOKS_UP_ROWS[op.name]:
        table = next((each for each in op.inputs if each.is_floating), None)
        if table and table.shape:
            yield Lookup(integers[0], table.shape[0])
    elif op_facts.TAKES_CLASS_LABELS[op.name] and shape:
        ignored = _whole(op.argument("ignore_index"), _DEFAULT_IGNORE_INDEX)
        yield Lookup(integers[0], shape[class_dim(shape)], ignored=ignored)
    elif op.name == "one_hot" and (classes := _whole(op.given[-1], -1)) > 0:
        yield Lookup(first, classes)
    elif op_facts.INDEXES_ALONG_A_DIM[op.name] and shape:
        dim, index = op.argument("dim"), op.argument("index")
        if isinstance(dim, int) and isinstance(index, TensorState):
            yield Lookup(index, shape[dim])
    elif op.name in ("__getitem__", "__setitem__"):
        parts = op.args[1] if type(op.args[1]) is tuple else op.args[1:2]
        for part, size in zip(parts, shape, strict=False):
            if isinstance(part, TensorState) and _is_an_index(part):
                yield Lookup(part, size, -size)
            elif not (type(part) is int or (isinstance(part, str) and ":" in part)):
                return  # A mask, None or an ellipsis shifts the dims that follow.


def bounds_of(
    recording: Recording, known: Ranges, tensor: TensorState, moment: int
) -> Bounds | None:
    """`known` has what was read on the host. It follows calls that pick or shift elements."""
    shift, are_reached = 0, True
    for _ in range(_OPS_FOLLOWED):
        write = _last_write(recording, tensor, moment)
        written = [each.after for each in write.writes] if write else []
        for sent, (least, greatest) in known.items():
            if _is_part_of(tensor, sent) and (write is None or sent in written):
                are_reached &= tensor.unexpanded_numel == sent.unexpanded_numel
                return Bounds(least + shift, greatest + shift, sent, are_reached)
        made = None if write else history.producer(recording, tensor, moment)
        if made is None or not _is_an_index(tensor):
            return None
        op = made.op
        if op.name == "arange" and (steps := _range_of(op)):
            least, greatest = sorted((steps[0], steps[-1]))
            return Bounds(least + shift, greatest + shift, tensor, are_reached)
        if not op.inputs or any(each.dtype == "bool" for each in op.inputs):
            return None  # A mask is often there to leave the bad ones out.
        if op.name in ("add", "sub") and len(op.given) == 2 and type(op.given[1]) is int:
            shift += op.given[1] if op.name == "add" else -op.given[1]
        elif op_facts.SELECTS[op.name] or op.name in ("long", "int"):
            # An index can pick one element many times, and so hide that it leaves others out.
            is_picked = op_facts.CHECKS_INDICES[op.name] and tensor.storage != op.inputs[0].storage
            are_reached &= (
                tensor.unexpanded_numel >= op.inputs[0].unexpanded_numel and not is_picked
            )
        else:
            return None
        tensor, moment = op.inputs[0], op.id
    return None


def _range_of(arange: Op) -> range | None:
    is_plain = not {"start", "end", "step"} & set(arange.kwargs or ())
    return range(*arange.args) if is_plain and {*map(type, arange.args)} == {int} else None


def _is_an_index(tensor: TensorState) -> bool:
    return tensor.dtype in ("int64", "int32")


def _whole(value: object, default: int) -> int:
    return value if isinstance(value, int) else default


def _is_part_of(tensor: TensorState, whole: TensorState) -> bool:
    if (tensor.storage, tensor.version) != (whole.storage, whole.version):
        return False
    fills_its_storage = whole.unexpanded_numel * whole.itemsize >= whole.storage_nbytes
    return tensor.dtype == whole.dtype and (
        fills_its_storage or tensor.footprint == whole.footprint
    )


def _last_write(recording: Recording, tensor: TensorState, moment: int) -> Op | None:
    """An inference tensor has no version that would show one."""
    uses = (use.op for use in history.uses_of(recording, tensor.storage) if use.op.id < moment)
    writes = [
        op
        for op in uses
        if (op.writes or op_facts.IN_PLACE[op.name] or op.argument("out"))
        and any(each.storage == tensor.storage for each in op.outputs)
    ]
    return writes[-1] if writes else None
