"""A trace's lists, which display as tables: the panels, for those who would rather type."""

from __future__ import annotations

import sys
from collections.abc import Iterable

from workbench.explore.layouts import layout_steps
from workbench.record import history, naming
from workbench.record.events import END_OF_TIME, Node, Op, Recording
from workbench.record.naming import short_name
from workbench.record.source import Place
from workbench.record.tensors import TensorState
from workbench.render.tables import Listing, Row


def _state_of(tensor: object) -> TensorState:
    if isinstance(tensor, TensorState):
        return tensor
    torch = sys.modules.get("torch")
    if torch is None or not isinstance(tensor, torch.Tensor):
        raise TypeError(
            f"expected a tensor, or a trace's record of one, not {type(tensor).__name__}"
        )
    from workbench.capture.names import state_now

    return state_now(tensor)


def writes_listing(recording: Recording, asked: object) -> Listing[Op]:
    tensor = _state_of(asked)
    writes = list(history.writes_to(recording, tensor.storage))

    def row(op: Op) -> Row:
        own = [write for write in op.writes if write.before.storage == tensor.storage]
        versions = ", ".join(f"{before.version} -> {after.version}" for before, after in own)
        aliases = ", ".join(short_name(recording, write.before, op.id) for write in own)
        return _call_cell(op), versions, aliases, _module_cell(op), *_place_cells(op.place)

    ops = {op.id: op for op, _ in writes}.values()
    count = f"{len(ops):,} write{'s' * (len(ops) != 1)}" if ops else "No recorded write"
    counted = sum((write.after.version or 0) - (write.before.version or 0) for _, write in writes)
    notes = _unseen_notes(recording, tensor)
    if (
        (tensor.version or 0) > counted
        and not notes
        and not _starts_high(recording, tensor, counted)
    ):
        notes = [
            f"It is at version {tensor.version}, so it also had writes that were not recorded."
        ]
    headings = ("call", "version", "through", "module", "at", "source")
    return Listing(
        ops, headings, row, f"{count} to the memory of {_name(recording, tensor)}", notes
    )


def _starts_high(recording: Recording, tensor: TensorState, counted: int) -> bool:
    """Some calls fill their result in place, and so give it at a version above 0."""
    chain = history.view_chain(recording, tensor, END_OF_TIME)
    made = chain[-1] if chain and history.viewed_input(chain[-1]) is None else None
    return made is not None and (made.tensor.version or 0) + counted >= (tensor.version or 0)


def origin_listing(recording: Recording, asked: object) -> Listing[Op]:
    tensor = _state_of(asked)
    steps = layout_steps(recording, tensor, END_OF_TIME)
    tensors = {step.event: step.tensor for step in steps if step.event}

    def row(op: Op) -> Row:
        given = tensors.get(op.id)
        layout = (str(given), str(given.strides), str(given.offset or "")) if given else ("",) * 3
        return _call_cell(op), *layout, _module_cell(op), *_place_cells(op.place)

    notes = _unseen_notes(recording, tensor)
    if steps[0].event is None and not notes:
        first = steps[0].tensor
        notes = [
            f"No recorded call made its memory, which was first seen as {_name(recording, first)}."
        ]
    return Listing(
        (recording.ops[op_id] for op_id in tensors),
        ("call", "gives", "strides", "offset", "module", "at", "source"),
        row,
        f"The origin of {_name(recording, tensor)}",
        notes,
    )


def _is_recorded(recording: Recording, tensor: TensorState) -> bool:
    return tensor.storage in recording.ops_taking or tensor.storage in recording.ops_giving


def _name(recording: Recording, tensor: TensorState) -> str:
    name = short_name(recording, tensor, END_OF_TIME) if _is_recorded(recording, tensor) else ""
    return f"{name}, {tensor}" if name else f"a {tensor} tensor"


def _unseen_notes(recording: Recording, tensor: TensorState) -> list[str]:
    notes = [] if _is_recorded(recording, tensor) else ["No recorded call touched this memory."]
    if recording.evicted:
        notes.append("The buffer has filled up and dropped the oldest calls.")
    return notes


def _place_cells(place: Place | None) -> Row:
    return (str(place), place.source) if place else ("", "")


def _module_cell(op: Op | None) -> str:
    return op.module.path or op.module.type_name if op and op.module else ""


def _call_cell(op: Op) -> str:
    return f"{op.optimizer}.step, " * bool(op.optimizer) + naming.op_name(op)


def _tensors_cell(tensors: Iterable[TensorState | None]) -> str:
    return ", ".join(map(str, tensors))


def nodes_listing(recording: Recording) -> Listing[Node]:
    def row(node: Node) -> Row:
        saved = ", ".join(item.name for item in node.saved or ())
        where = (
            short_name(recording, node.leaf, END_OF_TIME) if node.leaf else _module_cell(node.op)
        )
        return node.name, where, *_place_cells(node.place), _tensors_cell(node.outputs), saved

    return Listing(
        recording.nodes.values(), ("node", "of", "at", "source", "call gives", "saves"), row
    )


def ops_listing(recording: Recording) -> Listing[Op]:
    def row(op: Op) -> Row:
        return _call_cell(op), _module_cell(op), *_place_cells(op.place), _tensors_cell(op.outputs)

    return Listing(recording.ops.values(), ("call", "module", "at", "source", "gives"), row)


def refusals_listing(refusals: list[tuple[Node, str]]) -> Listing[Node]:
    reasons = {node.id: reason for node, reason in refusals}

    def row(node: Node) -> Row:
        place = node.place.most_telling if node.place else None
        return node.name, _module_cell(node.op), *_place_cells(place), reasons[node.id]

    count = (
        f"{len(reasons):,} node{'s' * (len(reasons) != 1)} cannot" if reasons else "Every node can"
    )
    headings = ("node", "module", "at", "source", "why")
    return Listing(
        (node for node, _ in refusals), headings, row, f"{count} be differentiated twice"
    )
