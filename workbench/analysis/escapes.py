"""Following a value that left torch, as a number or an array, to the call that took it back.

No record joins the two, so the source does: the value is followed through the names that it is
assigned to, the lists that it is added to and the functions that return it.
"""

from __future__ import annotations

import ast
from collections import defaultdict
from collections.abc import Iterator

from workbench.analysis import history, op_facts
from workbench.analysis.syntax import (
    assignments_in,
    expression_at,
    last_name,
    own_nodes,
    parent_of,
    scope_around,
)
from workbench.record.ops import Op, Value
from workbench.record.recording import Recording
from workbench.record.source import Place
from workbench.record.tensors import TensorState

_OPS_SEARCHED, _MOST_ESCAPES = 5000, 100
_COLLECTS = ("append", "extend", "insert")


def escapes_by_reader(recording: Recording, moment: int) -> dict[int, list[int]]:
    """By op id, the earlier ops whose numbers or arrays it was given."""
    ops, escapes = _latest(recording, moment)
    if not escapes:
        return {}
    # `calls` maps each expression under which torch was called to the ops that it made.
    calls: dict[ast.AST, list[Op]] = defaultdict(list)
    nodes: dict[object, ast.AST | None] = {}
    # Parsing is slow, and a value is followed only through these.
    files = {place.file for escape in escapes for place in escape.stack if place.is_user}
    for op in (op for op in ops if not op_facts.leaves_torch(op.name)):
        for place in (place for place in op.stack if place.file in files):
            key = place.code, place.span
            if key not in nodes:
                nodes[key] = expression_at(place)
            # Before Python 3.12 a comprehension has a frame, but it is no call.
            if (node := nodes[key]) is not None and not isinstance(node, ast.ListComp):
                calls[node].append(op)

    readers: dict[int, list[int]] = defaultdict(list)
    takers: dict[object, list[ast.AST]] = {}
    for escape in escapes:
        if (stack := tuple((place.code, place.span) for place in escape.stack)) not in takers:
            takers[stack] = list(_takers(escape, calls))
        for node in takers[stack]:
            later = (op for op in calls[node] if op.id > escape.id)
            reader = next((op for op in later if takes_a_foreign_value(recording, op)), None)
            if reader is not None:
                readers[reader.id].append(escape.id)
    return dict(readers)


def escapes_into(recording: Recording, moment: int, expression: ast.AST) -> list[Op]:
    """The ops whose numbers or arrays go into an expression that made no call."""
    escapes = _latest(recording, moment)[1]
    return [op for op in escapes if any(_takers(op, {expression: []}))]


def _latest(recording: Recording, moment: int) -> tuple[list[Op], list[Op]]:
    """The ops of this step, and those of them that take a value out of torch."""
    since = history.last_full_pass(recording, moment)
    ops = [op for op in history.latest_ops(recording, _OPS_SEARCHED, moment) if op.id >= since]
    return ops, [op for op in ops if op_facts.leaves_torch(op.name)][-_MOST_ESCAPES:]


def _takers(escape: Op, calls: dict[ast.AST, list[Op]]) -> Iterator[ast.AST]:
    """The expressions that call torch and receive the escaped value, in any of its callers."""
    for place in reversed([place for place in escape.stack if place.is_user]):
        start = expression_at(place)
        if start is None:
            return
        is_returned = False
        queue = [start]
        names: set[str] = set()
        for node in queue:
            end = _climb(place, node, calls)
            if end in calls:
                yield end
            elif isinstance(end, (ast.Return, ast.Lambda)):
                is_returned = True
            elif end is not None:
                fresh = set(_names_given(end, node)) - names
                names |= fresh
                queue += _uses(scope_around(place, end), fresh) if fresh else ()
        if not is_returned:
            return


def _climb(place: Place, node: ast.AST, calls: dict[ast.AST, list[Op]]) -> ast.AST | None:
    """The torch call or the statement that an expression's value goes to."""
    parent = parent_of(place, node)
    while parent is not None and parent not in calls:
        if isinstance(parent, (ast.stmt, ast.Lambda)):
            break
        if isinstance(parent, (ast.Compare, ast.JoinedStr)):
            return None
        parent = parent_of(place, parent)
    return parent


def _names_given(statement: ast.AST, value: ast.AST) -> Iterator[str]:
    targets: list[ast.expr] = []
    if isinstance(statement, ast.Assign):
        targets = [own for own, part in assignments_in(statement) if value in ast.walk(part)]
    elif isinstance(statement, (ast.AugAssign, ast.AnnAssign)):
        targets = [statement.target]
    elif isinstance(statement, ast.Expr) and isinstance(statement.value, ast.Call):
        method = statement.value.func
        if isinstance(method, ast.Attribute) and method.attr in _COLLECTS:
            targets = [method.value]
    for target in targets:
        while isinstance(target, ast.Subscript):
            target = target.value
        # Of the values that a call returns, it is not known which is ours.
        if isinstance(target, (ast.Name, ast.Attribute)):
            yield ast.unparse(target)


def _uses(scope: ast.AST, names: set[str]) -> list[ast.AST]:
    endings = {name.rpartition(".")[2] for name in names}
    return [
        node
        for node in own_nodes(scope)
        if isinstance(node, (ast.Name, ast.Attribute))
        and last_name(node) in endings
        and isinstance(node.ctx, ast.Load)
        and ast.unparse(node) in names
    ]


def takes_a_foreign_value(recording: Recording, op: Op) -> bool:
    def is_foreign(value: Value) -> bool:
        if isinstance(value, tuple):
            return any(map(is_foreign, value))
        if isinstance(value, TensorState):
            makers = recording.producers.get(value.storage, ())
            return not (makers and makers[0] < op.id)
        return isinstance(value, float) or str(value).startswith(("<ndarray", "<list", "<float"))

    return any(is_foreign(value) for _, value in op.arguments)
