"""The syntax at a place: what the user wrote, as opposed to what torch was asked to do."""

from __future__ import annotations

import ast
import functools
import warnings
from collections.abc import Iterator

from workbench.record.source import Place

_FUNCTIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.Lambda)


@functools.lru_cache(maxsize=16)
def _parents(code: str) -> dict[ast.AST, ast.AST]:
    """Every node of a cell or file, outermost first, with its parent."""
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # Python has warned of this source once already.
            tree = ast.parse(code)
    except (SyntaxError, ValueError, RecursionError):
        return {}
    return {child: node for node in ast.walk(tree) for child in ast.iter_child_nodes(node)}


def expression_at(place: Place | None) -> ast.AST | None:
    """The expression, or augmented assignment, that was running."""
    if place is None or place.span is None:
        return None
    span = place.span
    ending_here: list[ast.expr | ast.AugAssign] = [
        node
        for node in _parents(place.code)
        if isinstance(node, (ast.expr, ast.AugAssign))
        and (node.end_lineno, node.end_col_offset) == (span.end_line, span.end_column)
    ]
    exact = [node for node in ending_here if (node.lineno, node.col_offset) == span[::2]]
    # A method call that is spread over lines is said to start at the method's name.
    calls = [node for node in ending_here if isinstance(node, ast.Call)]
    return exact[-1] if exact else calls[-1] if calls else None


def parent_of(place: Place, node: ast.AST) -> ast.AST | None:
    return _parents(place.code).get(node)


def scope_around(place: Place, node: ast.AST) -> ast.AST:
    """The function, or else the whole cell or file, that holds a node."""
    parents = _parents(place.code)
    while node in parents:
        node = parents[node]
        if isinstance(node, _FUNCTIONS):
            break
    return node


def function_at(first_line: Place) -> ast.FunctionDef | None:
    """The function whose definition, decorators included, starts at a place."""
    for node in _parents(first_line.code):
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
