"""Where a parameter's values came from, and whether anything changes them."""

from __future__ import annotations

import math
from collections.abc import Iterable
from operator import attrgetter

from workbench.analysis import history, naming, op_facts
from workbench.analysis.gradient_history import is_fsdps
from workbench.analysis.history import is_a_move
from workbench.analysis.paths import leaves_under
from workbench.record.frames import INIT_FILE, MODULE_FILE, PARAMETER_FILE
from workbench.record.ops import Op
from workbench.record.recording import END_OF_TIME, Recording
from workbench.record.tensors import TensorState
from workbench.record.training import Parameter

_MOST_OPS = 64


def described(recording: Recording) -> dict[int, Parameter]:
    """By identity, the latest that is known of each."""
    loose = (row.leaf for row in recording.loose_leaves)
    registered = (parameter for model in recording.models for parameter in model.parameters)
    return {parameter.tensor.identity: parameter for parameter in (*loose, *registered)}


def producers_of(recording: Recording, tensor: TensorState) -> list[Op]:
    return [recording.ops[key] for key in recording.producers.get(tensor.storage, ())]


def states_of(recording: Recording, leaf: TensorState) -> list[TensorState]:
    """One for each storage that it has had, latest first. `Module.to` and `.data =` change that."""
    states, moment = [leaf], END_OF_TIME
    for state in states:
        for op in producers_of(recording, state):
            before = _before_a_move(op, state) if op.id < moment else None
            if before is not None and before.storage != state.storage:
                states.append(before)
                moment = op.id
                break
    return states


def _before_a_move(op: Op, leaf: TensorState) -> TensorState | None:
    if op.name == "set_data" or op_facts.FLATTENS_WEIGHTS[op.name]:
        return next((each for each in op.inputs if each.identity == leaf.identity), None)
    return op.inputs[0] if is_a_move(op) else None


def is_written_since(recording: Recording, tensor: TensorState, moment: int) -> bool:
    ops = (op for op in producers_of(recording, tensor) if op.id > moment and not is_a_move(op))
    if any(op.writes or op.name == "set_data" or op_facts.EXPORTS[op.name] for op in ops):
        return True
    # A write that was not recorded still moves the version.
    uses = [recording.ops[k] for k in recording.consumers.get(tensor.storage, ()) if k > moment]
    states = (each for op in uses for each in op.inputs if each.identity == tensor.identity)
    return len({each.version for each in states}) > 1


def written_from(ops: list[Op], sources: set[int]) -> set[int]:
    """The storages that these ops write to, with values that come from those by no graph."""
    derived, written = set(sources), set[int]()
    for op in reversed(ops):
        if op.name == "set_data" and any(each.storage in derived for each in op.outputs):
            derived.add(op.inputs[0].storage)
    for op in ops:
        has_a_graph = op.grad_enabled and any(each.requires_grad for each in op.outputs)
        if not has_a_graph and any(each.storage in derived for each in op.inputs):
            derived.update(each.storage for each in op.outputs)
            written.update(write.after.storage for write in op.writes)
            written.update(each.storage for each in op.inputs[:1] if op.name == "set_data")
    return written


def last_flag_change(recording: Recording, tensor: TensorState, before: int) -> Op | None:
    """The latest call that gave it the `requires_grad` which it has."""
    ops = [
        use.op
        for state in reversed(states_of(recording, tensor))
        for use in history.uses_of(recording, state.storage)
        if use.op.id < before and use.tensor.is_same_tensor(state)
    ]
    changes = (op for op in reversed(ops) if op_facts.SETS_REQUIRES_GRAD[op.name])
    return next((op for op in changes if op.inputs[0].requires_grad != tensor.requires_grad), None)


def freezes_of(recording: Recording, tensors: Iterable[TensorState], before: int) -> list[Op]:
    """For each that was frozen, the call that did so. Earliest first."""
    frozen = {each.key: each for each in tensors if not each.requires_grad}.values()
    changes = (last_flag_change(recording, each, before) for each in frozen)
    return sorted(filter(None, changes), key=attrgetter("id"))


def is_in_a_graph(recording: Recording, leaf: TensorState) -> bool:
    """`requires_grad_` and an initialiser give the leaf itself, and so start none."""
    ops = (recording.ops[key] for key in recording.consumers.get(leaf.storage, ()))
    uses = (op for op in ops if op.grad_enabled and op.name != "set_data")
    results = (each for op in uses for each in op.outputs)
    return any(each.requires_grad and each.storage != leaf.storage for each in results)


def copies_of_masters(recording: Recording, held: Iterable[TensorState]) -> dict[int, TensorState]:
    """By a master weight's storage, the module's weight that it is copied to after each step."""
    in_modules = {
        named.tensor.storage: named.tensor for named in recording.names if named.in_module
    }
    copies: dict[int, TensorState] = {}
    for op in recording.op_rows:
        if op_facts.COPIES_INTO[op.name]:
            half = len(op.inputs) // 2
            pairs = zip(op.inputs[:half], op.inputs[half:], strict=False)
            copies |= {
                of.storage: in_modules[to.storage] for to, of in pairs if to.storage in in_modules
            }
    # A weight that the loss uses itself is no master, and its copy is a target network's.
    masters = [each for each in held if each.storage in copies]
    return {m.storage: copies[m.storage] for m in masters if not is_in_a_graph(recording, m)}


def maker_of(recording: Recording, tensor: TensorState) -> Op | None:
    return next(iter(producers_of(recording, tensor)[:1]), None)


def is_as_initialised(recording: Recording, leaf: TensorState) -> bool:
    """Its values are still a constant or a random draw: not loaded, given or trained.

    That is asked of the original too, if `Module.to` or `deepcopy` has made it from another.
    """
    pending, seen, own = [leaf], {leaf.storage}, {leaf.storage}
    for tensor in pending:
        ops = producers_of(recording, tensor)
        if not ops or any(each.storage == tensor.storage for each in ops[0].inputs):
            return False  # It was made where nothing was recorded.
        changes = [op for op in ops if op is ops[0] or op_facts.IN_PLACE[op.name] or op.writes]
        fills = [op for op in changes if not op_facts.CHANGES_NO_VALUE[op.name]]
        if tensor.shard and all(op_facts.UNINITIALISED[op.name] for op in fills):
            return False  # A collective has filled it, as with a checkpoint that one rank reads.
        for op in changes:
            if op.name == "copy_" and is_fsdps(op):  # It cuts a shard from the whole.
                if not is_as_initialised(recording, op.inputs[1]):
                    return False
                continue
            if op.name == "set_data" and op.frame.library_file in (MODULE_FILE, PARAMETER_FILE):
                continue  # Torch puts the moved tensor in place, or a lazy parameter's first.
            if is_a_move(op) or _copies_an_unused_weight(recording, op):
                own.update(each.storage for each in op.inputs)
            elif _brings_values(op):
                return False
            if len(seen) + len(changes) > _MOST_OPS:
                return False
            for source in () if op_facts.TAKES_ONLY_A_SHAPE[op.name] else op.inputs:
                if source.requires_grad and source.storage not in own:
                    return False
                if source.storage not in seen:
                    seen.add(source.storage)
                    pending.append(source)
    return True


def _copies_an_unused_weight(recording: Recording, op: Op) -> bool:
    """A copy of one that is in use is a target network's, and is meant to lag behind."""
    if not (op.frame.library_file == PARAMETER_FILE and op.name == "clone"):
        return False
    states = [op.inputs[0]]
    for state in states:  # The original may have been moved since.
        uses = (use for use, _ in history.uses_of(recording, state.storage))
        moved = (use.outputs[0] for use in uses if is_a_move(use) and use.new_storages)
        states += {each.storage: each for each in moved}.values()
    return not any(is_in_a_graph(recording, each) for each in states)


def _brings_values(op: Op) -> bool:
    if op_facts.COPIES_INTO_A_LEAF[op.name] or op_facts.IMPORTS[op.name]:
        return any(math.prod(each.shape or ()) > 1 for each in op.outputs) or bool(op.inputs)
    if op.name == "fill_" and not op.frame.library_file:  # A fixed filter, such as a blur.
        return len(op.outputs[0].shape or ()) > 1 and op.given[1:2] != (0,)
    assigns = op.name in ("set_", "set_data", "__setitem__", "clone")
    is_copy = assigns or op_facts.COPIES_INTO[op.name]
    return (is_copy and op.frame.library_file != INIT_FILE) or op.optimizer is not None


def narrowed_by(recording: Recording, tensor: TensorState) -> Op | None:
    """The call that gave it its dtype, through any later moves and copies."""
    op = maker_of(recording, tensor)
    while op and op.inputs and op.inputs[0].dtype == tensor.dtype:
        earlier = maker_of(recording, op.inputs[0])
        op = earlier if earlier and earlier.id < op.id else None
    return op


def reached_since(recording: Recording, moment: int) -> set[tuple[int, int]]:
    """The identity and storage of each leaf whose `.grad` a backward call has given since then."""
    passes = [each for each in recording.backwards.values() if each.id > moment]
    roots = [root for each in passes if not each.is_partial for root in each.roots]
    leaves = leaves_under(recording, roots)
    events = (e for e in recording.grad_events if e.action in ("filled", "replaced"))
    given = {leaf for event in events if event.id > moment for leaf in event.leaves}
    for each in filter(attrgetter("is_partial"), passes):
        # No event tells of a leaf that is in no model and no optimizer.
        own = given if each.is_grad else given | {tensor.identity for tensor in each.inputs}
        leaves += [leaf for leaf in leaves_under(recording, each.roots) if leaf.identity in own]
    return {(leaf.identity, leaf.storage) for leaf in map(recording.as_registered, leaves)}


def name_of(recording: Recording, parameter: Parameter) -> str:
    """A layer that no model registers goes by its type."""
    name = naming.parameter_name(recording, parameter.tensor)
    if name is None and parameter.attribute:
        return f"{parameter.path or parameter.module_type}.{parameter.attribute}"
    return name or naming.tensor_name(recording, parameter.tensor, END_OF_TIME)
