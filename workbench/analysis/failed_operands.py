"""Whether the source shows that a None from torch was an operand of the expression that raised."""

from __future__ import annotations

import ast
from collections.abc import Sequence
from operator import attrgetter

from workbench.analysis.grad_reads import NEEDS_A_VALUE
from workbench.analysis.syntax import (
    ancestors_of,
    assignments_in,
    callee_of,
    expression_at,
    mentions_of,
    own_nodes,
    scope_around,
    statement_around,
)
from workbench.record.source import Place, Stack, principal_place

_FAILS_ON_NONE = (*NEEDS_A_VALUE, ast.Compare)


def is_what_failed(read: Stack, failed: Stack, is_latest: bool) -> bool:
    """Whether the None that a read gave is an operand of the expression that raised.

    Unless it is its line's latest read, it can only be so as an item of a list.
    """
    node = expression_at(read[-1]) if read else None
    if node is None:
        return False
    own = [place for place in failed if place.package != "torch"]
    for depth in reversed(range(len(own))):
        place = own[depth]
        if place.code == read[-1].code and (expression := expression_at(place)):
            operands = _operands_of(expression)
            taken = [each for each in operands if _holds(place, each, node, is_latest)]
            if taken:
                return _is_passed_down(expression, taken[0], own[depth + 1 :])
    return False


def failed_on_a_result_of(call: Stack, failed: Stack) -> bool:
    """Whether the expression that raised has an operand that was taken from a call's result."""
    source, place = principal_place(call), principal_place(failed)
    start, expression = expression_at(source), expression_at(place)
    if not (place and start and expression) or (place.library and place.library.package != "torch"):
        return False
    queue = _operands_of(expression)
    for node in queue:
        if isinstance(node, ast.Subscript):
            queue.append(node.value)
        elif callee_of(node) in ("zip", "enumerate", "list", "tuple"):
            queue += _operands_of(node)
        elif isinstance(node, ast.Name) and (value := _taken_from(place, node)):
            queue += [value] * (value not in queue)
    return start in queue


def _taken_from(place: Place, name: ast.Name) -> ast.AST | None:
    """What a variable was last assigned, or what its loop goes through."""
    loops = (g for each in ancestors_of(place, name) for g in getattr(each, "generators", ()))
    own = (t for loop in loops for t in mentions_of(loop.target, name.id))
    target = next(own, None) or _last_binding(place, name)
    binders = (ast.Assign, ast.For, ast.comprehension)
    around = ancestors_of(place, target) if target else ()
    binder = next((each for each in around if isinstance(each, (*binders, ast.stmt))), None)
    if not isinstance(binder, binders):
        return None
    if isinstance(binder, ast.Assign):
        return binder.value
    sources = _operands_of(binder.iter) if callee_of(binder.iter) == "zip" else []
    return dict(zip(_items_of(binder.target), sources, strict=False)).get(target, binder.iter)  # type: ignore[arg-type]


def _operands_of(node: ast.AST) -> list[ast.AST]:
    if isinstance(node, ast.Call):
        return [*node.args, *(each.value for each in node.keywords)]
    return list(ast.iter_child_nodes(node)) if isinstance(node, _FAILS_ON_NONE) else []


def _holds(place: Place, operand: ast.AST, read: ast.AST, is_latest: bool) -> bool:
    """The operand is the read or a list with it, or a variable that was last given one of those."""
    if isinstance(operand, ast.Name) and (target := _last_binding(place, operand)):
        statement = statement_around(place, target)
        if not isinstance(statement, ast.Assign):
            return False
        operand = dict(assignments_in(statement)).get(target, operand)
    if isinstance(operand, ast.ListComp):
        return operand.elt is read
    return is_latest and read in _items_of(operand)


def _items_of(node: ast.AST) -> Sequence[ast.AST]:
    return node.elts if isinstance(node, (ast.List, ast.Tuple)) else [node]


def _last_binding(place: Place, name: ast.Name) -> ast.Name | None:
    """Of those in its function that come before its statement."""
    line = statement_around(place, name).lineno
    names = (each for each in own_nodes(scope_around(place, name)) if isinstance(each, ast.Name))
    stores = (each for each in names if each.id == name.id and isinstance(each.ctx, ast.Store))
    return max((e for e in stores if e.lineno < line), key=attrgetter("lineno"), default=None)


def _is_passed_down(call: ast.AST, argument: ast.AST, inner: Sequence[Place]) -> bool:
    """From function to function, as far as the expression that raised."""
    for place in inner:
        if not (isinstance(call, ast.Call) and (expression := expression_at(place))):
            return False
        function = scope_around(place, expression)
        parameters = function.args.args if isinstance(function, ast.FunctionDef) else []
        names = [each.arg for each in parameters if each.arg not in ("self", "cls")]
        given: dict[ast.AST, str | None] = {each.value: each.arg for each in call.keywords}
        given |= zip(call.args, names, strict=False)
        operands = (each for each in _operands_of(expression) if isinstance(each, ast.Name))
        taken = next((each for each in operands if each.id == given.get(argument)), None)
        if taken is None or _last_binding(place, taken):
            return False
        call, argument = expression, taken
    return True
