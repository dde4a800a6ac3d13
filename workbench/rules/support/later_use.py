"""What the code after a failed `view` would have done with its result.

That code never ran, so this reads the source, and only as far as the enclosing function.
"""

from __future__ import annotations

import ast
from collections.abc import Iterator
from enum import IntEnum
from typing import NamedTuple

from workbench.record.source import Place
from workbench.record.syntax import expression_at, own_nodes, parent_of, scope_around

# Each may hand back the same memory.
_ALIASING = frozenset(
    """view view_as reshape reshape_as flatten unflatten squeeze unsqueeze t T mT transpose permute
    movedim swapaxes narrow select expand expand_as diagonal split chunk unbind detach data numpy
    contiguous to type type_as float double half long int cpu cuda real imag""".split()  # noqa: SIM905
)
_TORCH_NAMES = ("torch", "F")
_HARMLESS_CALLS = ("print", "len", "float", "int")
_READING = (ast.BinOp, ast.UnaryOp, ast.Compare, ast.Expr, ast.FormattedValue, ast.Assert)


class Fate(IntEnum):
    READ = 0
    PASSED_ON = 1
    WRITTEN = 2


class Use(NamedTuple):
    fate: Fate
    line: int | None


def later_use(place: Place) -> Use:
    node = expression_at(place)
    if not isinstance(node, ast.expr):
        return Use(Fate.PASSED_ON, None)
    return max(_uses(place, node), key=lambda use: use.fate, default=Use(Fate.READ, None))


def _uses(place: Place, node: ast.expr) -> Iterator[Use]:
    parent = parent_of(place, node)
    line = node.lineno
    if isinstance(parent, ast.Subscript) and parent.value is node:
        if isinstance(parent.ctx, ast.Store):
            yield Use(Fate.WRITTEN, line)
        else:
            yield from _uses(place, parent)
    elif isinstance(parent, ast.Attribute):
        call = parent_of(place, parent)
        if _is_write(parent.attr):
            yield Use(Fate.WRITTEN, line)
        elif parent.attr in _ALIASING:
            is_called = isinstance(call, ast.Call) and call.func is parent
            yield from _uses(place, call if is_called and isinstance(call, ast.Call) else parent)
    elif isinstance(parent, ast.AugAssign):
        if parent.target is node:
            yield Use(Fate.WRITTEN, line)
    elif isinstance(parent, ast.keyword):
        yield Use(Fate.WRITTEN if parent.arg == "out" else Fate.PASSED_ON, line)
    elif isinstance(parent, ast.Call):
        yield from _uses_as_argument(place, parent, node)
    elif isinstance(parent, ast.Assign) and all(isinstance(t, ast.Name) for t in parent.targets):
        if isinstance(scope_around(place, parent), ast.Module):
            yield Use(Fate.PASSED_ON, line)  # A global, which any later cell can reach.
        for target in parent.targets:
            for mention in _mentions_after(place, parent, ast.unparse(target)):
                yield from _uses(place, mention)
    elif not isinstance(parent, (*_READING, ast.Subscript)):
        yield Use(Fate.PASSED_ON, line)


def _uses_as_argument(place: Place, call: ast.Call, node: ast.expr) -> Iterator[Use]:
    path = ast.unparse(call.func).split(".")
    is_torch = path[0] in _TORCH_NAMES or path[:2] == ["nn", "init"]
    in_place = _is_write(path[-1]) or any(
        keyword.arg == "inplace" and ast.unparse(keyword.value) != "False"
        for keyword in call.keywords
    )
    if is_torch and in_place and call.args[:1] == [node]:
        yield Use(Fate.WRITTEN, node.lineno)
    elif is_torch and path[-1] in _ALIASING:
        yield from _uses(place, call)
    elif not is_torch and path[-1] not in _HARMLESS_CALLS:
        yield Use(Fate.PASSED_ON, node.lineno)


def _is_write(name: str) -> bool:
    return name.endswith("_") and not name.startswith("_") and name != "requires_grad_"


def _mentions_after(place: Place, statement: ast.Assign, name: str) -> Iterator[ast.Name]:
    """Each use of a variable from a statement on, until it is surely bound to something else."""
    start = (statement.end_lineno or statement.lineno, statement.end_col_offset or 0)
    block = parent_of(place, statement)
    nodes = [
        node
        for node in own_nodes(scope_around(place, statement))
        if isinstance(node, (ast.Name, ast.Assign)) and (node.lineno, node.col_offset) >= start
    ]
    rebindings = [
        node.end_lineno or node.lineno
        for node in nodes
        if isinstance(node, ast.Assign)
        and parent_of(place, node) is block
        and name in map(ast.unparse, node.targets)
    ]
    for node in nodes:
        if isinstance(node, ast.Name) and node.id == name:
            is_used = isinstance(node.ctx, ast.Load) or isinstance(
                parent_of(place, node), ast.AugAssign
            )
            if is_used and node.lineno <= min(rebindings, default=node.lineno):
                yield node
