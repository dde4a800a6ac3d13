"""Writes that set every element of a parameter, and so discard what its optimizer has done."""

from __future__ import annotations

from workbench.analysis import history, op_facts, weights
from workbench.analysis.parameters import History
from workbench.record.frames import MODULE_FILE
from workbench.record.ops import Op, tensors_in, value_of
from workbench.record.recording import Recording
from workbench.record.tensors import TensorState

_LEAST_RESETS = 3


def _sets(op: Op, leaf: TensorState) -> bool:
    """Whether it sets all of it, and reads none of it."""
    if not history.is_an_overwrite(op):
        return False
    if op.name == "__setitem__":
        index = value_of(op.args[1])
        if not set(index if isinstance(index, tuple) else [index]) <= {":", "..."}:
            return False
    is_set = any(
        (each.storage, each.offset, each.nbytes) == (leaf.storage, leaf.offset, leaf.nbytes)
        for each in history.written_by(op)
    )
    return is_set and all(each.storage != leaf.storage for each in _sources(op))


def _sources(op: Op) -> list[TensorState]:
    return list(tensors_in(op.given[1:]))


def _may_read(op: Op, leaf: TensorState) -> bool:
    """`state_dict` only makes an alias, but saving that is no call."""
    if op_facts.OVERWRITES[op.name]:
        return any(each.storage == leaf.storage for each in _sources(op))
    is_an_alias = op.outputs and not (op.new_storages or op.writes)
    is_saved = op.name == "detach" and op.frame.library_file == MODULE_FILE
    return is_saved or not (is_an_alias or op_facts.TAKES_ONLY_A_SHAPE[op.name])


def before_any_read(recording: Recording, leaf: TensorState, since: int, until: int) -> Op | None:
    """The call that set a parameter between two moments, if none had read it by then."""
    replaced = None
    for op, _ in history.uses_of(recording, leaf.storage, since):
        if _may_read(op, leaf) or (op.id > until and not replaced):
            return None
        if not replaced and _sets(op, leaf):
            if op.name != "set_data":
                return op
            replaced = op  # That leaves the old values to any alias, which may yet be read.
    return replaced if leaf.live_storage() is None else None


def repeated_reset(recording: Recording, leaf: History) -> Op | None:
    """A line that keeps setting it between steps, at random or from tensors that never change."""
    if not leaf.steps or leaf.steps[-1][0].optimizer.is_hand_written:
        return None
    ops = weights.producers_of(recording, leaf.tensor)
    ops = [op for op in ops if op.id > leaf.steps[0][0].id and _sets(op, leaf.tensor)]
    own = [op for op in ops if op.user_frame == ops[-1].user_frame][-_LEAST_RESETS:]
    if len(own) < _LEAST_RESETS or not any(own[0].id < s.id < own[-1].id for s, _ in leaf.steps):
        return None
    sources = {tuple(each.storage for each in _sources(op)) for op in own}
    is_changed = (weights.is_written_since(recording, t, own[0].id) for t in _sources(own[-1]))
    return None if len(sources) > 1 or any(is_changed) else own[-1]
