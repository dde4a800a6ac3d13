"""Calling tensors and ops by the names that the user knows."""

from __future__ import annotations

import ast
import functools

from workbench.analysis import history
from workbench.analysis.op_facts import UNINITIALISED
from workbench.analysis.syntax import assigned_to, expression_at, parent_of
from workbench.record.graph import Node
from workbench.record.ops import COMPILED_REGION, DECLARED_WRITE, Op, Value, tensors_in
from workbench.record.recording import Recording
from workbench.record.source import Place
from workbench.record.tensors import TensorState

_LONGEST_EXPRESSION = 40
_SYMBOLS = {"__getitem__": "indexing", "__setitem__": "item assignment", "set_data": ".data ="}


def op_name(op: Op) -> str:
    if op.name in (COMPILED_REGION, DECLARED_WRITE) and op.is_compiled:
        return "compiled code"
    return _SYMBOLS.get(op.name) or (op.name.strip("_") if op.name.endswith("__") else op.name)


def parameter_name(recording: Recording, tensor: TensorState) -> str | None:
    """The parameter or buffer that a tensor is, or is a view of."""
    # Several can share one flat storage.
    owners = [
        named
        for named in recording.names_over(tensor.storage)
        if named.in_module and named.tensor.offset <= tensor.offset
    ]
    if owners:
        return max(owners, key=lambda named: named.tensor.offset).name
    # `Module.to` or `.data =` may have given it other memory since.
    uses = history.uses_of(recording, tensor.storage) if tensor.requires_grad else ()
    if any(op.name == "set_data" and op.inputs[0].key == tensor.key for op, _ in uses):
        named = (each for each in recording.names if each.in_module)
        return next((each.name for each in named if each.tensor.identity == tensor.identity), None)
    return None


def leaf_behind(recording: Recording, gradient: TensorState) -> TensorState | None:
    """The leaf whose `.grad` a tensor is, or is a view of."""
    owners = (n.gradient_of for n in recording.names_over(gradient.storage))
    return next(filter(None, owners), None)


def tensor_name(recording: Recording, tensor: TensorState, moment: int) -> str:
    return known_name(recording, tensor, moment) or f"a {tensor} tensor"


def known_name(recording: Recording, tensor: TensorState, moment: int) -> str | None:
    if name := parameter_name(recording, tensor):
        return name
    made = history.producer(recording, tensor, moment)
    if name := source_name(recording, tensor, made):
        return f"`{name}`"
    # A layer that only compiled code calls is never seen to own its weights.
    if made and _computes_nothing(made.op):
        return f"the {tensor} tensor made {at(made.op.place)}"
    return f"the result of {op_in_module(made.op)}" if made else None


def short_name(recording: Recording, tensor: TensorState, moment: int) -> str:
    """A short name that tells a view from the parameter under it. Empty if there is none."""
    for named in recording.names_over(tensor.storage):
        if named.in_module and named.tensor.footprint == tensor.footprint:
            return named.name
    made = history.producer(recording, tensor, moment)
    if name := source_name(recording, tensor, made):
        return name
    if parameter := parameter_name(recording, tensor):
        return f"view of {parameter}"
    if made is None or _computes_nothing(made.op):
        return ""
    module, stack = made.op.module, made.op.stack
    is_layer = module and module.path and stack and stack[-1].package == "torch"
    return f"{module.path if module and is_layer else op_name(made.op)} output"


def _computes_nothing(op: Op) -> bool:
    """Nobody knows a weight as the result of the call that gave it its memory."""
    return UNINITIALISED[op.name] or op.name == "set_data"


def source_name(
    recording: Recording, tensor: TensorState, made: history.TensorAtOp | None
) -> str | None:
    """A variable that holds the tensor, or the expression that made it."""
    if made and (name := _assigned_name(made)):
        return name
    for named in recording.names_over(tensor.storage):
        if named.tensor.is_same_tensor(tensor):
            return named.name
    stack = made.op.stack if made else ()
    return _short(expression_at(stack[-1])) if stack and stack[-1].is_user else None


def _assigned_name(made: history.TensorAtOp) -> str | None:
    """The variable in `name = <this call>`."""
    op = made.op
    place = op.place
    # The user's line has to be this very call, or a torch.nn layer that does nothing more.
    packages = [frame.package for frame in op.stack[-2:]]
    is_direct = packages[-1:] == [None]
    # What a constructor makes is a part of its object, and not the object.
    is_a_layers = packages == [None, "torch"] and not op.stack[-1].function.endswith("__init__")
    if place is None or not (is_direct or is_a_layers):
        return None
    call = expression_at(place)
    statement = parent_of(place, call) if call else None
    if not isinstance(statement, ast.Assign) or statement.value is not call:
        return None
    target = statement.targets[0]
    if isinstance(target, ast.Tuple) and is_direct and len(target.elts) == len(op.outputs):
        target = target.elts[op.outputs.index(made.tensor)]
    return _short(target) if isinstance(target, (ast.Name, ast.Attribute)) else None


def assigned_name(op: Op) -> str | None:
    """The variable that the user's own line assigns this very call to."""
    return assigned_to(op.place) if op.place and op.place.library is None else None


@functools.lru_cache(maxsize=1024)
def _short(node: ast.AST | None) -> str | None:
    text = ast.unparse(node) if isinstance(node, ast.expr) else ""
    return text if 0 < len(text) <= _LONGEST_EXPRESSION else None


def is_shown_as_text(name: str | None, value: Value) -> bool:
    """An argument that was given, holds no tensor, and is not private to torch."""
    return value is not None and not any(tensors_in(value)) and not (name or "").startswith("_")


def value_text(value: Value) -> str:
    if isinstance(value, tuple):
        return f"({', '.join(map(value_text, value))}{',' if len(value) == 1 else ''})"
    return str(value)


def in_module(op: Op | None) -> str:
    return f" in {op.module}" if op and op.module and str(op.module) != op.name else ""


def at(place: Place | None) -> str:
    return f"at {place}" if place else "at a line that was not recorded"


def op_in_module(op: Op) -> str:
    return op_name(op) + in_module(op)


def node_in_module(node: Node) -> str:
    return node.name + in_module(node.op)


def forward_name(node: Node) -> str:
    """The op or the custom Function that made a node, or else the node's own name."""
    return op_name(node.op).removesuffix(".apply") if node.op else node.name
