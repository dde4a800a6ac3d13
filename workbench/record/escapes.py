"""Following a value that left torch, as a number or an array, to the call that took it back.

No record joins the two, so the source does: the value is followed through the names that it is
assigned to, the lists that it is added to and the functions that return it.
"""

from __future__ import annotations

import ast
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterator

from workbench.record.events import Op, Recording, Value
from workbench.record.source import Place
from workbench.record.syntax import expression_at, own_nodes, parent_of, scope_around
from workbench.record.tensors import TensorState

_ESCAPES = frozenset({"item", "tolist", "numpy", "__float__", "__array__", "__dlpack__"})
_OPS_SEARCHED, _MOST_ESCAPES = 5000, 100
_COLLECTS = ("append", "extend", "insert")
_Spot = tuple[str, object]


def escapes_by_reader(recording: Recording, moment: int) -> dict[int, list[int]]:
    """By call id, the earlier calls whose plain results it was given."""
    ids = list(recording.ops)
    end = bisect_left(ids, moment)
    passes = [b.id for b in recording.backwards.values() if b.id < moment and not b.is_partial]
    start = max(end - _OPS_SEARCHED, bisect_left(ids, max(passes, default=0)))
    ops = [recording.ops[op_id] for op_id in ids[start:end]]
    escapes = [op for op in ops if op.name in _ESCAPES][-_MOST_ESCAPES:]
    if not escapes:
        return {}
    # Each expression under which torch was called.
    calls: dict[ast.AST, list[Op]] = defaultdict(list)
    nodes: dict[_Spot, ast.AST | None] = {}
    for op in ops:
        for place in op.stack if op.name not in _ESCAPES else ():
            if place.is_user:
                spot = (place.code, place.span)
                node = (
                    nodes[spot] if spot in nodes else nodes.setdefault(spot, expression_at(place))
                )
                if node is not None:
                    calls[node].append(op)

    readers: dict[int, list[int]] = defaultdict(list)
    for escape in escapes:
        for node in _takers(escape, calls):
            later = (op for op in calls[node] if op.id > escape.id)
            reader = next((op for op in later if takes_a_foreign_value(recording, op)), None)
            if reader is not None:
                readers[reader.id].append(escape.id)
    return dict(readers)


def _takers(escape: Op, calls: dict[ast.AST, list[Op]]) -> Iterator[ast.AST]:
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
                fresh = set(_names_given(end)) - names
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


def _names_given(statement: ast.AST) -> Iterator[str]:
    targets: list[ast.expr] = []
    if isinstance(statement, ast.Assign):
        targets = list(statement.targets)
    elif isinstance(statement, (ast.AugAssign, ast.AnnAssign)):
        targets = [statement.target]
    elif isinstance(statement, ast.Expr) and isinstance(statement.value, ast.Call):
        method = statement.value.func
        if isinstance(method, ast.Attribute) and method.attr in _COLLECTS:
            targets = [method.value]
    for target in targets:
        while isinstance(target, ast.Subscript):
            target = target.value
        # Of several values that are unpacked, it is not known which is ours.
        if isinstance(target, (ast.Name, ast.Attribute)):
            yield ast.unparse(target)


def _uses(scope: ast.AST, names: set[str]) -> list[ast.AST]:
    return [
        node
        for node in own_nodes(scope)
        if isinstance(node, (ast.Name, ast.Attribute))
        and isinstance(node.ctx, ast.Load)
        and ast.unparse(node) in names
    ]


def takes_a_foreign_value(recording: Recording, op: Op) -> bool:
    def is_foreign(value: Value) -> bool:
        if isinstance(value, tuple):
            return any(map(is_foreign, value))
        if isinstance(value, TensorState):
            makers = recording.ops_giving.get(value.storage, ())
            return not (makers and makers[0] < op.id)
        return isinstance(value, float) or str(value).startswith(("<ndarray", "<list", "<float"))

    return any(is_foreign(value) for _, value in op.arguments)
