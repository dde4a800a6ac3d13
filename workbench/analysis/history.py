"""Questions about the past: which ops made, viewed or wrote to a tensor, and what ran lately."""

from __future__ import annotations

from bisect import bisect_left, bisect_right
from collections.abc import Iterator
from itertools import takewhile
from typing import NamedTuple

from workbench.analysis import op_facts
from workbench.record.failures import Failure
from workbench.record.frames import MODULE_FILE
from workbench.record.graph import Backward
from workbench.record.ops import CHECKPOINT, UPDATE, Op, Write
from workbench.record.recording import END_OF_TIME, Recording
from workbench.record.tensors import TensorState
from workbench.record.training import Step

OPS_OF_A_VALIDATION = 12
"""A distribution's check of its arguments is among so many of the latest."""
MOST_OPS_OF_A_STEP = 50_000
"""A search for what happened earlier in a step goes no further back."""
_ROWS_OF_A_FUNCTION = 50_000


class TensorAtOp(NamedTuple):
    """An op, and one of the tensors that it took or gave."""

    op: Op
    tensor: TensorState


def uses_of(recording: Recording, storage: int, since: int = 0) -> Iterator[TensorAtOp]:
    """Each time that an op was given a tensor over this storage, earliest first."""
    ids = recording.consumers.get(storage, ())
    for op_id in ids[bisect_left(ids, since) :]:
        op = recording.ops[op_id]
        yield from (TensorAtOp(op, tensor) for tensor in op.inputs if tensor.storage == storage)


def writes_to(recording: Recording, storage: int, since: int = 0) -> Iterator[tuple[Op, Write]]:
    """The writes to a storage from `since` on, through any alias, earliest first."""
    ids = recording.producers.get(storage, ())
    for op_id in ids[bisect_left(ids, since) :]:
        op = recording.ops[op_id]
        yield from ((op, write) for write in op.writes if write.before.storage == storage)


def is_a_move(op: Op) -> bool:
    """`Module.to` and its kin convert each weight, and put the result in its place."""
    if op.frame.library_file == MODULE_FILE:
        return op.name == "set_data" or op_facts.CONVERTS[op.name]
    return op_facts.FLATTENS_WEIGHTS[op.name]


def is_an_overwrite(op: Op) -> bool:
    """It sets elements whatever they held, and is neither a part of a step nor a move."""
    return op_facts.OVERWRITES[op.name] and not (op.optimizer or is_a_move(op))


def last_step_of(
    recording: Recording, leaf: TensorState, since: int = 0, before: int = END_OF_TIME
) -> Step | None:
    """An optimizer with kernels of its own writes by no call, so only its step shows that."""
    steps = reversed(recording.steps if leaf.requires_grad else ())
    later = takewhile(lambda step: step.id > since, steps)
    return next((s for s in later if s.id < before and leaf.identity in s.applied), None)


def was_updated(recording: Recording, leaf: TensorState, since: int) -> bool:
    is_written = any(writes_to(recording, leaf.storage, since))
    return is_written or last_step_of(recording, leaf, since) is not None


def producer(recording: Recording, tensor: TensorState, moment: int) -> TensorAtOp | None:
    """The op that made a tensor or gave it its present layout. Plain writes do not count."""
    twin, footprint = None, tensor.footprint
    ids = recording.producers_by_layout.get(footprint, ())
    for op_id in reversed(ids[: bisect_left(ids, moment)]):
        op = recording.ops[op_id]
        if op.name == UPDATE:  # It only writes, and takes every parameter of a model.
            continue
        aliases = [old for old in op.inputs if old.storage == tensor.storage]
        for output in op.outputs_over(footprint):
            if aliases and any(
                old.is_same_tensor(output) and old.has_layout_of(output) for old in aliases
            ):
                continue
            if output.is_same_tensor(tensor):
                return TensorAtOp(op, output)
            # nn.Parameter(t) and unpacked saved tensors are new objects that no call made.
            # The earliest match is the original; later ones are other aliases of it.
            twin = TensorAtOp(op, output)
    return twin


def applies_before(recording: Recording, op: Op) -> Iterator[Op]:
    """Of custom Functions, latest first. For a call in a `forward`, the first is its own."""
    ids = recording.applies
    start, end = bisect_right(ids, op.id - _ROWS_OF_A_FUNCTION), bisect_right(ids, op.id)
    return (recording.ops[ids[at]] for at in reversed(range(start, end)))


def outermost_apply(recording: Recording, op: Op) -> Op:
    """The call that the program made, for one inside a Function. Any other stands for itself."""
    applies = applies_before(recording, op) if op.in_function and not op.is_in_backward else ()
    return next((each for each in applies if not each.in_function), op)


def function_around(recording: Recording, op: Op) -> Op | None:
    """The `apply` whose `forward` made a call. A checkpoint is no Function of the program's."""
    is_inside = op.in_function and not op.is_in_backward
    apply = next(applies_before(recording, op), None) if is_inside else None
    return None if apply and apply.name == CHECKPOINT else apply


def viewed_input(made: TensorAtOp) -> TensorState | None:
    """The input of the op that the tensor is a view of, if it is a view."""
    return next((old for old in made.op.inputs if old.storage == made.tensor.storage), None)


def view_chain(recording: Recording, tensor: TensorState, moment: int) -> list[TensorAtOp]:
    """The ops from a tensor back to its base, as far as they were recorded, latest first."""
    chain = []
    current: TensorState | None = tensor
    while current and (made := producer(recording, current, moment)):
        chain.append(made)
        current, moment = viewed_input(made), made.op.id
    return chain


def counter_of(recording: Recording, tensor: TensorState, moment: int) -> int | None:
    """The id of the `.data` op that gave a tensor its version counter, or None for its base's."""
    chain = view_chain(recording, tensor, moment)
    return next((op.id for op, _ in chain if op_facts.STARTS_A_VERSION_COUNTER[op.name]), None)


def first_use(recording: Recording, tensor: TensorState) -> Op | None:
    """The earliest op that was given this tensor's memory in this layout."""
    seen = uses_of(recording, tensor.storage)
    return next((use.op for use in seen if use.tensor.has_layout_of(tensor)), None)


def finished_passes(recording: Recording, before: int = END_OF_TIME) -> list[Backward]:
    """The outermost backward passes that ended without an error, earliest first."""
    passes = recording.backwards.values()
    return [each for each in passes if each.finished and not each.is_nested and each.id < before]


def latest_ops(recording: Recording, count: int = 3000, before: int = END_OF_TIME) -> list[Op]:
    """Earliest first. A search is bounded by `count`, since the buffer can hold millions."""
    ids = list(recording.ops)
    end = bisect_left(ids, before)
    return [recording.ops[key] for key in ids[max(end - count, 0) : end]]


def that_may_have_failed(recording: Recording, failure: Failure) -> list[Op]:
    """Earliest first. A device's kernel runs after the call that launched it has returned."""
    earlier = latest_ops(recording, 5000, before=failure.id) if failure.may_be_late else []
    return [*earlier, *filter(None, [failure.op])]


def last_full_pass(recording: Recording, before: int) -> int:
    """The id of the latest backward pass that was given no `inputs`, or 0. It ends an iteration."""
    passes = recording.backwards.values()
    return max((each.id for each in passes if each.id < before and not each.is_partial), default=0)


def written_by(op: Op) -> list[TensorState]:
    """As each was before it, whether or not its version has moved."""
    # `Module.to` assigns each weight its own data if that is where it should be already.
    assigns_its_own = op.name == "set_data" and len({s.footprint for s in op.inputs}) == 1
    if op_facts.CHANGES_NO_VALUE[op.name] or assigns_its_own:
        return []
    written = [write.before for write in op.writes]
    if op_facts.UPDATES_RUNNING_STATISTICS[op.name]:
        written += statistics_updated_by(op)
    elif op_facts.IN_PLACE[op.name] and op.args:
        written += op.inputs[: len(op.args[0]) if type(op.args[0]) is tuple else 1]
    return written


def statistics_updated_by(op: Op) -> list[TensorState]:
    """Its result does not depend on them. In eval mode it does, and leaves them as they are."""
    if not op_facts.UPDATES_RUNNING_STATISTICS[op.name]:
        return []
    given = dict(op.arguments)
    if given.get("training", given.get("use_input_stats")) is False:
        return []
    kept = (given.get("weight"), given.get("bias"))
    return [each for each in op.inputs[1:] if not (each.requires_grad or each in kept)]
