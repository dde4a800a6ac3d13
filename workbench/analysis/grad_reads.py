"""What the source does with a `.grad` that it reads."""

from __future__ import annotations

import ast
from collections.abc import Iterator
from enum import Enum, auto

from workbench.analysis.syntax import (
    assigned_to,
    callee_of,
    expression_at,
    last_name,
    nodes_in,
    own_nodes,
    parent_of,
    scope_around,
)
from workbench.record.source import Place

NEEDS_A_VALUE = (ast.Attribute, ast.BinOp, ast.UnaryOp, ast.Subscript, ast.AugAssign)


class GradUse(Enum):
    HARMLESS = auto()
    """It is only cleared, or the program may have assigned it."""
    TESTED = auto()
    """It is only compared with None, or the program has another way to get it."""
    WANTED = auto()
    """It is printed or kept, or used if it is not None."""
    REQUIRED = auto()
    """None raises, or leaves the tensor without the update that the program has for it."""


def use_at(place: Place) -> GradUse:
    read = expression_at(place)
    if not (isinstance(read, ast.Attribute) and read.attr == "grad") or _assigns_grads(place):
        return GradUse.HARMLESS
    scope = list(own_nodes(scope_around(place, read)))
    names = ast.unparse(read), assigned_to(place)
    mentions = [
        (node, parent_of(place, node))
        for node in scope
        if isinstance(node, (ast.Name, ast.Attribute)) and ast.unparse(node) in names
    ]
    is_tested = any(_is_test(parent) for _, parent in mentions)
    if not (is_tested and place.is_user):
        is_operand = isinstance(parent_of(place, read), NEEDS_A_VALUE)
        is_guarded = is_tested or any(isinstance(node, ast.Try) for node in scope)
        if is_operand and not is_guarded:
            return GradUse.REQUIRED
        return GradUse.WANTED if place.is_user else GradUse.HARMLESS
    others = [
        node
        for node, parent in mentions
        if not _is_test(parent) and (node is not read or names[1] is None)
        if isinstance(node, ast.Attribute) or isinstance(node.ctx, ast.Load)
    ]
    if all(_clears(place, node) for node in others):
        return GradUse.HARMLESS if others else GradUse.TESTED
    if ast.unparse(read.value) in _updated_in(scope):
        return GradUse.REQUIRED
    has_another_way = any(callee_of(node) in ("retain_grad", "grad") for node in nodes_in(place))
    return GradUse.TESTED if has_another_way else GradUse.WANTED


def only_clears(place: Place) -> bool:
    read = expression_at(place)
    return isinstance(read, ast.Attribute) and _clears(place, read)


def _is_test(node: ast.AST | None) -> bool:
    is_comparison = isinstance(node, ast.Compare) and _is_none(node.comparators[0])
    is_negation = isinstance(node, ast.UnaryOp) and isinstance(node.op, ast.Not)
    return is_comparison or is_negation or callee_of(node) in ("isinstance", "is_tensor")


def _is_none(node: ast.AST) -> bool:
    return isinstance(node, ast.Constant) and node.value is None


def _assigns_grads(place: Place) -> bool:
    """A non-leaf has the `.grad` that is assigned to it, as some meta-learners' weights do."""
    return any(
        isinstance(node, ast.Assign)
        and not _is_none(node.value)
        and any(isinstance(each, ast.Attribute) and each.attr == "grad" for each in node.targets)
        for node in nodes_in(place)
    )


def _clears(place: Place, mention: ast.Name | ast.Attribute) -> bool:
    parent = parent_of(place, mention)
    if parent and last_name(parent) == "data":
        parent = parent_of(place, parent)
    is_loaded = isinstance(mention.ctx, ast.Load)
    return not is_loaded or last_name(parent) in ("zero_", "detach_", "fill_", "requires_grad_")


def _updated_in(scope: list[ast.AST]) -> Iterator[str]:
    for node in scope:
        if isinstance(node, ast.AugAssign):
            yield ast.unparse(node.target).removesuffix(".data")
        elif isinstance(node, ast.Assign) and last_name(node.targets[0]) == "data":
            yield ast.unparse(node.targets[0]).removesuffix(".data")
        elif isinstance(node, ast.Attribute) and node.attr in ("add_", "sub_", "addcdiv_", "copy_"):
            yield ast.unparse(node.value).removesuffix(".data")
