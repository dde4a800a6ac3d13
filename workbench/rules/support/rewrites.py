"""Mechanical edits of the user's source. Each is None unless the source has the right form."""

from __future__ import annotations

import ast
import itertools
from dataclasses import replace

from workbench.record.events import Op
from workbench.record.findings import Rewrite
from workbench.record.source import Place
from workbench.record.syntax import expression_at, parent_of
from workbench.record.tensors import TensorState

_BINDS_TIGHTLY = (ast.Name, ast.Attribute, ast.Call, ast.Subscript, ast.Constant)
_SYMBOLS: dict[type, str] = {
    ast.Add: "+",
    ast.Sub: "-",
    ast.Mult: "*",
    ast.Div: "/",
    ast.Pow: "**",
    ast.Mod: "%",
    ast.FloorDiv: "//",
    ast.BitAnd: "&",
    ast.BitOr: "|",
}


def text_of(place: Place, node: ast.AST) -> str:
    return ast.get_source_segment(place.code, node) or ast.unparse(node)


def replacing(place: Place, node: ast.AST, text: str) -> Rewrite | None:
    assert isinstance(node, (ast.expr, ast.stmt)) and node.end_lineno is not None
    span = slice(node.lineno - 1, node.end_lineno)
    lines = place.code.split("\n")[span]
    # IPython may have turned the line into something other than what was typed.
    if not place.is_user or lines != [line.rstrip("\r\n") for line in place.lines[span]]:
        return None
    head = lines[0].encode()[: node.col_offset].decode()
    tail = lines[-1].encode()[node.end_col_offset :].decode()
    start = replace(place, line=node.lineno, source=lines[0].strip(), span=None, library=None)
    return Rewrite(start, "\n".join(lines), head + text + tail)


def _grouped(place: Place, node: ast.AST) -> str:
    text = text_of(place, node)
    return text if isinstance(node, _BINDS_TIGHTLY) else f"({text})"


def own_expression(op: Op | None) -> tuple[Place, ast.AST] | None:
    """The user's expression, if it is this very call or a torch.nn layer that does no more."""
    if op is None or op.place is None or (node := expression_at(op.place)) is None:
        return None
    inner = list(itertools.takewhile(lambda frame: not frame.is_user, reversed(op.stack)))
    is_plain = all(frame.package == "torch" and "container" not in frame.label for frame in inner)
    return (op.place, node) if is_plain and len(inner) <= 2 else None


def _operand(op: Op, place: Place, node: ast.AST, tensor: TensorState) -> ast.expr | None:
    positions = [
        index
        for index, (_, value) in enumerate(op.arguments)
        if isinstance(value, TensorState) and value.storage == tensor.storage
    ]
    if len(positions) != 1:
        return None
    operands: list[ast.expr] = []
    if isinstance(node, ast.BinOp) and len(op.inputs) == 2 and not op.name.startswith("__r"):
        operands = [node.left, node.right]
    elif isinstance(node, ast.BinOp):
        operands = [side for side in (node.left, node.right) if not isinstance(side, ast.Constant)]
        operands = operands if len(operands) == 1 else []
    elif isinstance(node, ast.Call) and not op.stack[-1].is_user and op.module is not None:
        operands = node.args[:1]
    elif isinstance(node, ast.Call):
        operands = list(node.args)
        if isinstance(node.func, ast.Attribute) and node.func.attr != "apply":
            owner = ast.unparse(node.func.value).split(".")
            if not (owner[0] in ("torch", "nn", "F") and all(map(str.isidentifier, owner))):
                operands.insert(0, node.func.value)
    chosen = operands[: positions[0] + 1]
    if len(chosen) <= positions[0] or any(isinstance(each, ast.Starred) for each in chosen):
        return None
    return chosen[-1]


def operand_text(op: Op | None, tensor: TensorState) -> str | None:
    found = own_expression(op)
    operand = _operand(op, *found, tensor) if op and found else None
    return ast.unparse(operand) if isinstance(operand, (ast.Name, ast.Attribute)) else None


def on_operand(op: Op | None, tensor: TensorState, method: str) -> Rewrite | None:
    """`f(x)` to `f(x.method())`."""
    found = own_expression(op)
    if op is None or found is None or (operand := _operand(op, *found, tensor)) is None:
        return None
    return replacing(found[0], operand, f"{_grouped(found[0], operand)}.{method}()")


def on_result(op: Op | None, method: str) -> Rewrite | None:
    """`f(x)` to `f(x).method()`."""
    found = own_expression(op)
    if op is None or found is None or len(op.outputs) != 1 or not isinstance(found[1], ast.expr):
        return None
    return replacing(*found, f"{_grouped(*found)}.{method}()")


def with_a_copy_saved(op: Op | None, tensor: TensorState) -> Rewrite | None:
    """So that a later write no longer reaches what a call has saved."""
    if op is None or op.writes:
        return None
    if any(output.storage == tensor.storage for output in op.outputs):
        return on_result(op, "clone")
    return on_operand(op, tensor, "clone")


def with_keyword(place: Place | None, name: str, value: str) -> Rewrite | None:
    call = expression_at(place)
    if place is None or not isinstance(call, ast.Call):
        return None
    for keyword in call.keywords:
        if keyword.arg == name:
            return replacing(place, keyword.value, value)
    given = [*call.args, *(keyword.value for keyword in call.keywords)]
    if not given:
        return replacing(place, call, f"{text_of(place, call.func)}({name}={value})")
    text = text_of(place, call)[:-1].rstrip().removesuffix(",")
    may_be_given = any(ast.unparse(arg) in ("True", "False") for arg in call.args)
    if may_be_given or "#" in text.rpartition("\n")[2]:
        return None
    return replacing(place, call, f"{text}, {name}={value})")


def without_inplace(place: Place | None) -> Rewrite | None:
    call = expression_at(place)
    if place is None or not isinstance(call, ast.Call):
        return None
    flags = [keyword.value for keyword in call.keywords if keyword.arg == "inplace"]
    flags += [arg for arg in call.args[-1:] if isinstance(arg, ast.Constant) and arg.value is True]
    return replacing(place, flags[0], "False") if flags else None


def renaming(place: Place | None, old: str, new: str) -> Rewrite | None:
    """`x.old(...)` to `x.new(...)`."""
    call = expression_at(place)
    if place is None or not (isinstance(call, ast.Call) and isinstance(call.func, ast.Attribute)):
        return None
    if call.func.attr != old:
        return None
    return replacing(place, call.func, text_of(place, call.func).removesuffix(old) + new)


def not_in_place(place: Place, name: str) -> Rewrite | None:
    """`y += x` to `y = y + x`, and `y.add_(x)` to `y = y.add(x)`."""
    node = expression_at(place)
    if isinstance(node, ast.AugAssign) and type(node.op) in _SYMBOLS:
        target = text_of(place, node.target)
        right = _grouped(place, node.value)
        return replacing(place, node, f"{target} = {target} {_SYMBOLS[type(node.op)]} {right}")
    if not (isinstance(node, ast.Call) and isinstance(node.func, ast.Attribute)):
        return None
    receiver = node.func.value
    if not isinstance(parent_of(place, node), ast.Expr):
        is_temporary = isinstance(receiver, (ast.Call, ast.BinOp))
        return renaming(place, name, name[:-1]) if is_temporary else None
    if (
        node.func.attr != name
        or not isinstance(receiver, ast.Name)
        or receiver.id in ("torch", "F")
    ):
        return None
    arguments = text_of(place, node)[len(text_of(place, node.func)) :]
    return replacing(place, node, f"{receiver.id} = {receiver.id}.{name[:-1]}{arguments}")


def dropping(place: Place | None, name: str) -> Rewrite | None:
    """`x.name()` or `x.name` to `x`."""
    node = expression_at(place)
    attribute = node.func if isinstance(node, ast.Call) and not node.args else node
    if place is None or node is None or not isinstance(attribute, ast.Attribute):
        return None
    return (
        replacing(place, node, _grouped(place, attribute.value)) if attribute.attr == name else None
    )
