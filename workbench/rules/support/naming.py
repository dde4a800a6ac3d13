"""Calling tensors and ops by the names that the user knows."""

from __future__ import annotations

import ast

from workbench.record import history
from workbench.record.events import Failure, Node, Op, Recording, Value
from workbench.record.findings import Evidence
from workbench.record.source import Place
from workbench.record.syntax import expression_at, parent_of
from workbench.record.tensors import TensorState

_LONGEST_EXPRESSION = 40
_LONGEST_MESSAGE = 200
_SYMBOLS = {"__getitem__": "indexing", "__setitem__": "item assignment", "set_data": ".data ="}


def op_name(op: Op) -> str:
    return _SYMBOLS.get(op.name) or (op.name.strip("_") if op.name.endswith("__") else op.name)


def parameter_name(recording: Recording, tensor: TensorState) -> str | None:
    """The parameter or buffer that a tensor is, or is a view of."""
    # Several can share one flat storage.
    owners = [
        named
        for named in recording.names
        if named.in_module
        and named.tensor.storage == tensor.storage
        and named.tensor.offset <= tensor.offset
    ]
    return max(owners, key=lambda named: named.tensor.offset).name if owners else None


def leaf_behind(recording: Recording, gradient: TensorState) -> TensorState | None:
    """The leaf whose `.grad` a tensor is, or is a view of."""
    owners = (n.gradient_of for n in recording.names if n.tensor.storage == gradient.storage)
    return next(filter(None, owners), None)


def tensor_name(recording: Recording, tensor: TensorState, moment: int) -> str:
    return known_name(recording, tensor, moment) or f"a {tensor} tensor"


def known_name(recording: Recording, tensor: TensorState, moment: int) -> str | None:
    if name := parameter_name(recording, tensor):
        return name
    chain = history.view_chain(recording, tensor, moment)
    if chain and (name := _assigned_name(chain[0])):
        return f"`{name}`"
    for named in recording.names:
        if named.tensor.is_same_tensor(tensor):
            return f"`{named.name}`"
    if not chain:
        return None
    op = chain[0].op
    if text := _short(expression_at(op.stack[-1]) if op.stack and op.stack[-1].is_user else None):
        return f"`{text}`"
    return f"the result of {op_name(op)}" + in_module(op)


def _assigned_name(step: history.Step) -> str | None:
    """The variable in `name = <this call>`."""
    op = step.op
    place = op.place
    # Only if the user's line is this very call, or a torch.nn layer that does nothing more.
    packages = [frame.package for frame in op.stack[-2:]]
    is_direct = packages[-1:] == [None]
    if place is None or not (is_direct or packages == [None, "torch"]):
        return None
    call = expression_at(place)
    statement = parent_of(place, call) if call else None
    if not isinstance(statement, ast.Assign) or statement.value is not call:
        return None
    target = statement.targets[0]
    if isinstance(target, ast.Tuple) and is_direct and len(target.elts) == len(op.outputs):
        target = target.elts[op.outputs.index(step.tensor)]
    return _short(target) if isinstance(target, (ast.Name, ast.Attribute)) else None


def _short(node: ast.AST | None) -> str | None:
    text = ast.unparse(node) if isinstance(node, ast.expr) else ""
    return text if 0 < len(text) <= _LONGEST_EXPRESSION else None


def value_text(value: Value) -> str:
    if isinstance(value, tuple):
        return f"({', '.join(map(value_text, value))}{',' if len(value) == 1 else ''})"
    return str(value)


def layout_text(tensor: TensorState) -> str:
    return f"shape {list(tensor.shape or ())}, strides {tensor.strides}"


def error_summary(failure: Failure) -> str:
    first_line = next(iter(failure.message.strip().splitlines()), "")
    if len(first_line) > _LONGEST_MESSAGE:
        first_line = first_line[:_LONGEST_MESSAGE].rsplit(" ", 1)[0] + " ..."
    return first_line or failure.error_type


def in_module(op: Op | None) -> str:
    return f" in {op.module}" if op and op.module and str(op.module) != op.name else ""


def at(place: Place | None) -> str:
    return f"at {place}" if place else "at a line that was not recorded"


def forward_evidence(node: Node, is_cause: bool = False) -> Evidence:
    return Evidence("forward", node.place, node.name + in_module(node.op), is_cause)


def backward_evidence(failure: Failure) -> tuple[Evidence, ...]:
    return (Evidence("backward", failure.backward.place),) if failure.backward else ()


def blind_spots(recording: Recording) -> str:
    """Why something may be missing from the record, and what to do about it."""
    if recording.evicted:
        return (
            "The buffer had filled up and dropped the oldest calls: raise it with "
            "`workbench.configure(buffer_mb=...)` or `--buffer-mb`, and rerun."
        )
    return (
        "Calls are not recorded while tracing is off, on other threads, or inside TorchScript, "
        "compiled or C++ code: rerun with tracing on from the start, on one thread, in eager mode."
    )
