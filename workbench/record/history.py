"""Questions about one tensor's past: who made it, what it is a view of, who wrote to it."""

from __future__ import annotations

from bisect import bisect_left
from collections.abc import Iterator
from typing import NamedTuple

from workbench.record.events import Op, Recording, Write
from workbench.record.tensors import TensorState


class Step(NamedTuple):
    """A call, and one of the tensors that it took or gave."""

    op: Op
    tensor: TensorState


def sightings(recording: Recording, storage: int, since: int = 0) -> Iterator[Step]:
    """Each time that a call was given a tensor over this storage, earliest first."""
    ids = recording.ops_taking.get(storage, ())
    for op_id in ids[bisect_left(ids, since) :]:
        op = recording.ops[op_id]
        yield from (Step(op, tensor) for tensor in op.inputs if tensor.storage == storage)


def writes_to(recording: Recording, storage: int, since: int = 0) -> Iterator[tuple[Op, Write]]:
    """The writes to a storage from `since` on, through any alias, earliest first."""
    ids = recording.ops_giving.get(storage, ())
    for op_id in ids[bisect_left(ids, since) :]:
        op = recording.ops[op_id]
        yield from ((op, write) for write in op.writes if write.before.storage == storage)


def producer(recording: Recording, tensor: TensorState, moment: int) -> Step | None:
    """The call that made a tensor or gave it its present layout. Plain writes do not count."""
    twin = None
    ids = recording.ops_laying_out.get(tensor.footprint, ())
    for op_id in reversed(ids[: bisect_left(ids, moment)]):
        op = recording.ops[op_id]
        for output in op.outputs_over(tensor.footprint):
            if any(old.is_same_tensor(output) and old.has_layout_of(output) for old in op.inputs):
                continue
            if output.is_same_tensor(tensor):
                return Step(op, output)
            # nn.Parameter(t) and unpacked saved tensors are new objects that no call made.
            # The earliest match is the original; later ones are other aliases of it.
            twin = Step(op, output)
    return twin


def viewed_input(step: Step) -> TensorState | None:
    """The input that a step's tensor is a view of, if it is one."""
    return next((old for old in step.op.inputs if old.storage == step.tensor.storage), None)


def view_chain(recording: Recording, tensor: TensorState, moment: int) -> list[Step]:
    """The steps from a tensor back to its base, as far as they were recorded, latest first."""
    chain = []
    current: TensorState | None = tensor
    while current and (step := producer(recording, current, moment)):
        chain.append(step)
        current, moment = viewed_input(step), step.op.id
    return chain


def counter_of(recording: Recording, tensor: TensorState, moment: int) -> int | None:
    """Views share their base's version counter, but `.data` starts one of its own."""
    chain = view_chain(recording, tensor, moment)
    return next((step.op.id for step in chain if step.op.name in ("data", "set_data")), None)


def first_sight(recording: Recording, tensor: TensorState) -> Op | None:
    """The earliest call that was given this tensor's memory in this layout."""
    seen = sightings(recording, tensor.storage)
    return next((step.op for step in seen if step.tensor.has_layout_of(tensor)), None)
