"""The syntax at a place: what the user wrote, as opposed to what torch was asked to do."""

from __future__ import annotations

import ast
import contextlib
import functools
import threading
from collections.abc import Iterator
from dataclasses import replace
from weakref import WeakValueDictionary

from workbench.common.quiet import without_warnings
from workbench.record.source import Place, Span

READING_BUILTINS = ("print", "len", "float", "int", "range")
"""They neither write to their argument nor keep it."""
_FUNCTIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.Lambda)
_parsing = threading.RLock()
"""Python 3.11's `ast.parse` is not safe on two threads at once."""
_FILE = "<workbench source>"


class _Tree:
    def __init__(self, root: ast.AST) -> None:
        self.parents = {c: node for node in ast.walk(root) for c in ast.iter_child_nodes(node)}
        """Every node of a cell or file, outermost first, with its parent."""
        self.by_end: dict[tuple[int | None, int | None], list[ast.expr | ast.AugAssign]] = {}
        for node in self.parents:
            if isinstance(node, (ast.expr, ast.stmt)):
                node.tree = self  # type: ignore[union-attr]
            if isinstance(node, (ast.expr, ast.AugAssign)):
                self.by_end.setdefault((node.end_lineno, node.end_col_offset), []).append(node)


_in_use: WeakValueDictionary[str, _Tree] = WeakValueDictionary()
"""Nodes are compared by identity, so a tree is not made again while one of its nodes is held."""


@contextlib.contextmanager
def quietly() -> Iterator[str]:
    """Gives a file name to compile under. Python has warned of this source once already."""
    with _parsing, without_warnings(module=_FILE):
        yield _FILE


def parsed(code: str) -> ast.Module | None:
    try:
        with quietly() as file:
            return ast.parse(code, file)
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        return None


@functools.lru_cache(maxsize=16)
def _tree(code: str) -> _Tree:
    return _in_use.get(code) or _in_use.setdefault(code, _Tree(parsed(code) or ast.Pass()))


def expression_at(place: Place | None) -> ast.AST | None:
    """The expression, or augmented assignment, that was running."""
    if place is None or place.span is None:
        return None
    span = place.span
    ending_here = _tree(place.code).by_end.get((span.end_line, span.end_column), [])
    exact = [node for node in ending_here if (node.lineno, node.col_offset) == span[::2]]
    # A method call that is spread over lines is said to start at the method's name.
    calls = [node for node in ending_here if isinstance(node, ast.Call)]
    return exact[-1] if exact else calls[-1] if calls else None


def parent_of(place: Place, node: ast.AST) -> ast.AST | None:
    return _tree(place.code).parents.get(node)


def ancestors_of(place: Place, node: ast.AST) -> Iterator[ast.AST]:
    """Innermost first."""
    parents = _tree(place.code).parents
    while node in parents:
        node = parents[node]
        yield node


def mentions_of(node: ast.AST, name: str) -> Iterator[ast.Name]:
    return (each for each in ast.walk(node) if isinstance(each, ast.Name) and each.id == name)


def statement_around(place: Place, node: ast.AST) -> ast.stmt:
    return next(each for each in (node, *ancestors_of(place, node)) if isinstance(each, ast.stmt))


def block_around(place: Place, node: ast.AST) -> list[ast.AST]:
    """The statements that run in a row with this one."""
    fields = ast.iter_fields(parent_of(place, node) or node)
    return next((value for _, value in fields if isinstance(value, list) and node in value), [])


def binds(statement: ast.AST, name: str) -> bool:
    return isinstance(statement, ast.Assign) and [*map(ast.unparse, statement.targets)] == [name]


def mentions_after(place: Place, statement: ast.stmt, name: str) -> Iterator[ast.Name]:
    """The mentions of a variable that can see the value which it has after a statement."""
    node: ast.AST = statement
    for parent in ancestors_of(place, statement):
        block = block_around(place, node)
        later = block[block.index(node) + 1 :] if block else []
        if isinstance(parent, (ast.For, ast.AsyncFor, ast.While)):
            # A `continue` or a `break` may pass over a binding in the rest of the body.
            head = [parent.test] if isinstance(parent, ast.While) else []
            yield from _mentions_until_bound(later, name)
            yield from _mentions_until_bound([*head, *parent.body], name)
            later = [*parent.orelse]
        elif isinstance(parent, ast.Try):
            later += [*parent.handlers, *parent.orelse, *parent.finalbody]
        yield from _mentions_until_bound(later, name)
        if isinstance(parent, _FUNCTIONS) or any(binds(each, name) for each in later):
            return
        node = parent


def _mentions_until_bound(nodes: list[ast.AST], name: str) -> Iterator[ast.Name]:
    for node in nodes:
        augmented = {each.target for each in ast.walk(node) if isinstance(each, ast.AugAssign)}
        for mention in mentions_of(node, name):
            if isinstance(mention.ctx, ast.Load) or mention in augmented:
                yield mention
        if binds(node, name):
            return


def is_shared(place: Place, scope: ast.AST, name: str) -> bool:
    """An inner function uses the variable, or a `global` or `nonlocal` statement names it."""
    declared = (each for each in ast.walk(scope) if isinstance(each, (ast.Global, ast.Nonlocal)))
    if any(name in each.names for each in declared):
        return True
    return not isinstance(scope, ast.Module) and any(
        scope_around(place, mention) is not scope for mention in mentions_of(scope, name)
    )


def assignments_in(statement: ast.Assign) -> Iterator[tuple[ast.expr, ast.expr]]:
    """Each target with its value. In `a, b = x, y`, each value has a target of its own."""
    pending = [(target, statement.value) for target in statement.targets]
    for target, value in pending:
        sides = [each.elts for each in (target, value) if isinstance(each, ast.Tuple)]
        if len(sides) < 2 or any(isinstance(e, ast.Starred) for side in sides for e in side):
            yield target, value
        else:
            pending += zip(sides[0], sides[1], strict=False)


def assigned_to(place: Place) -> str | None:
    """The variable that the running expression is assigned to, alone or as part of a tuple."""
    node = expression_at(place)
    statement = statement_around(place, node) if node else None
    pairs = assignments_in(statement) if isinstance(statement, ast.Assign) else ()
    target = next((target for target, value in pairs if value is node), None)
    return target.id if isinstance(target, ast.Name) else None


def scope_around(place: Place, node: ast.AST) -> ast.AST:
    """The function, or else the whole cell or file, that holds a node."""
    scopes = (*_FUNCTIONS, ast.Module)
    return next((each for each in ancestors_of(place, node) if isinstance(each, scopes)), node)


def nodes_in(place: Place) -> Iterator[ast.AST]:
    """All of the cell or file that holds a place."""
    return iter(_tree(place.code).parents)


def place_of(near: Place, node: ast.expr | ast.stmt) -> Place:
    """The place of a node that is in the same cell or file as `near`."""
    span = Span(
        node.lineno, node.end_lineno or node.lineno, node.col_offset, node.end_col_offset or 0
    )
    source = near.lines[node.lineno - 1].strip() if node.lineno <= len(near.lines) else ""
    function = getattr(scope_around(near, node), "name", "<module>")
    return replace(
        near, line=node.lineno, source=source, function=function, library=None, span=span
    )


def function_at(first_line: Place) -> ast.FunctionDef | None:
    """The function whose definition, decorators included, starts at a place."""
    for node in _tree(first_line.code).parents:
        if isinstance(node, ast.FunctionDef):
            starts = [node.lineno, *(decorator.lineno for decorator in node.decorator_list)]
            if min(starts) == first_line.line:
                return node
    return None


def own_nodes(scope: ast.AST) -> Iterator[ast.AST]:
    """All that is in a function, but for the functions and classes defined in it."""
    pending = list(ast.iter_child_nodes(scope))
    for node in pending:
        yield node
        if not isinstance(node, (*_FUNCTIONS, ast.ClassDef)):
            pending += ast.iter_child_nodes(node)


def last_name(node: ast.AST | None) -> str:
    """`c` for the expression `a.b.c` or `c`, and empty for any other."""
    if isinstance(node, ast.Attribute):
        return node.attr
    return node.id if isinstance(node, ast.Name) else ""


def callee_of(node: ast.AST | None) -> str:
    """The last part of the name that a call calls, and empty for any other node."""
    return last_name(node.func) if isinstance(node, ast.Call) else ""


def is_statement(place: Place, node: ast.AST) -> bool:
    """Whether an expression stands alone, so that its value is dropped."""
    return isinstance(parent_of(place, node), ast.Expr)
