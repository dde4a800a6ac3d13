"""Calling tensors and ops by the names that the user knows."""

from __future__ import annotations

import ast

from workbench.record import history
from workbench.record.events import DECLARED_WRITE, Op, Recording, Value
from workbench.record.syntax import assigned_to, expression_at, parent_of
from workbench.record.tensors import TensorState

_LONGEST_EXPRESSION = 40
_SYMBOLS = {"__getitem__": "indexing", "__setitem__": "item assignment", "set_data": ".data ="}


def op_name(op: Op) -> str:
    if op.name in ("CompiledFunction.apply", DECLARED_WRITE) and op.is_compiled:
        return "compiled code"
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
    step = history.producer(recording, tensor, moment)
    if name := source_name(recording, tensor, step):
        return f"`{name}`"
    return f"the result of {op_name(step.op)}{in_module(step.op)}" if step else None


def short_name(recording: Recording, tensor: TensorState, moment: int) -> str:
    """A short name that tells a view from the parameter under it. Empty if there is none."""
    for named in recording.names:
        if named.in_module and named.tensor.footprint == tensor.footprint:
            return named.name
    step = history.producer(recording, tensor, moment)
    if name := source_name(recording, tensor, step):
        return name
    if parameter := parameter_name(recording, tensor):
        return f"view of {parameter}"
    if step is None:
        return ""
    module, stack = step.op.module, step.op.stack
    is_layer = module and module.path and stack and stack[-1].package == "torch"
    return f"{module.path if module and is_layer else op_name(step.op)} output"


def source_name(recording: Recording, tensor: TensorState, step: history.Step | None) -> str | None:
    """A variable that holds the tensor, or the expression of the `step` that made it."""
    if step and (name := _assigned_name(step)):
        return name
    for named in recording.names:
        if named.tensor.is_same_tensor(tensor):
            return named.name
    stack = step.op.stack if step else ()
    return _short(expression_at(stack[-1])) if stack and stack[-1].is_user else None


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


def assigned_name(op: Op) -> str | None:
    """The variable that the user's own line assigns this very call to."""
    return assigned_to(op.place) if op.place and op.place.library is None else None


def _short(node: ast.AST | None) -> str | None:
    text = ast.unparse(node) if isinstance(node, ast.expr) else ""
    return text if 0 < len(text) <= _LONGEST_EXPRESSION else None


def value_text(value: Value) -> str:
    if isinstance(value, tuple):
        return f"({', '.join(map(value_text, value))}{',' if len(value) == 1 else ''})"
    return str(value)


def layout_text(tensor: TensorState) -> str:
    return f"shape {list(tensor.shape or ())}, strides {tensor.strides}"


def in_module(op: Op | None) -> str:
    return f" in {op.module}" if op and op.module and str(op.module) != op.name else ""
