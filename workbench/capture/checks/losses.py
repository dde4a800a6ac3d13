"""Noticing a loss that may have a part without a graph, and a leaf that nobody can reach."""

from __future__ import annotations

import ast
from collections.abc import Hashable, Sequence
from functools import partial

from torch import Tensor

from workbench.capture.checks.incidents import Incidents
from workbench.capture.decode import Decoder
from workbench.capture.graph import TAG, LiveNode
from workbench.capture.log import BackwardRecord, NodeRecord, RawCall
from workbench.capture.scopes import Site, users_site
from workbench.record.incidents import ConstantInLoss, LostLeaf
from workbench.record.syntax import assigned_to, expression_at

_SUMS = ("AddBackward", "SubBackward", "StackBackward")
_SCALES = ("MulBackward", "DivBackward", "NegBackward", "SumBackward", "MeanBackward", "ToCopy")
_NODES_READ, _MOST_SITES = 64, 10_000


class Losses:
    def __init__(self, incidents: Incidents) -> None:
        self._incidents = incidents
        self._last_plain_pass = 0
        self._has_graphless_derivative = False
        self._sites_seen: set[Hashable] = set()
        self._inline_leaves: list[RawCall] = []

    def conclude(self, backward: BackwardRecord, roots: Sequence[LiveNode]) -> None:
        site = backward.scope, backward.offset
        if self._has_graphless_derivative or (not backward.is_partial and _adds_a_constant(roots)):
            key = ("constant", users_site(*site))
            self._incidents.report(key, partial(_constant, backward), self._last_plain_pass)
        if backward.graphless or (backward.is_partial and not backward.create_graph):
            self._has_graphless_derivative = True
        elif not backward.is_partial:
            self._last_plain_pass, self._has_graphless_derivative = backward.id, False
        inline, self._inline_leaves = self._inline_leaves, []
        for call in inline:
            self._incidents.report(_lost_key(call), partial(lost_leaf, call, site, "backward"))

    def parameter_used(self, call: RawCall) -> None:
        """`nn.Parameter(x).to(device)` keeps the copy, and drops the parameter."""
        code, spot = call.scope.code, (call.scope.code, call.offset)
        if code.installed_in or spot in self._sites_seen or len(self._sites_seen) > _MOST_SITES:
            return
        self._sites_seen.add(spot)
        if _makes_inline(call, ("Parameter",)):
            self._inline_leaves.append(call)

    def gradient_was_none(self, tensor: Tensor, site: Site) -> None:
        """The program read `.grad` of a tensor that is no leaf."""
        call = maker_of(tensor)
        makers = ("Parameter", "requires_grad_", "Variable")
        if call and (_makes_inline(call, makers) or _rebinds_a_leaf(call, tensor)):
            self._incidents.report(_lost_key(call), partial(lost_leaf, call, site, "grad"))


def maker_of(tensor: Tensor) -> RawCall | None:
    try:
        node: LiveNode = tensor.grad_fn
    except RuntimeError:  # An outdated view.
        return None
    record: NodeRecord | None = node.metadata.get(TAG) if node else None
    return record.call if record else None


def lost_leaf(call: RawCall, site: Site, how: str, decoder: Decoder) -> LostLeaf:
    return LostLeaf(decoder.op(call), decoder.stacks.at(*site), how)


def _lost_key(call: RawCall) -> Hashable:
    return "lost", users_site(call.scope, call.offset)


def _makes_inline(call: RawCall, makers: tuple[str, ...]) -> bool:
    """Whether the call's own expression holds the making of a leaf, which then has no name."""
    expression = expression_at(call.scope.code.place(call.offset))
    inner = [node for node in ast.walk(expression) if node is not expression] if expression else []
    if any(isinstance(node, ast.NamedExpr) for node in inner):
        return False
    return any(
        isinstance(node, ast.Call)
        and (
            ast.unparse(node.func).rpartition(".")[2] in makers
            or ("requires_grad_" in makers and any(k.arg == "requires_grad" for k in node.keywords))
        )
        for node in inner
    )


def _rebinds_a_leaf(call: RawCall, result: Tensor) -> bool:
    """As in `w = w - rate * w.grad`."""
    place = call.scope.code.place(call.offset)
    name, expression = assigned_to(place), expression_at(place)
    node: LiveNode = result.grad_fn
    if not (place.is_user and name and expression and node.metadata[TAG].leaves):
        return False
    return any(isinstance(each, ast.Name) and each.id == name for each in ast.walk(expression))


def _adds_a_constant(roots: Sequence[LiveNode]) -> bool:
    queue = list(roots)
    for node in queue:
        name, parents = type(node).__name__, [parent for parent, _ in node.next_functions]
        if len(queue) > _NODES_READ or not name.startswith(_SUMS + _SCALES):
            continue
        if name.startswith(_SUMS) and None in parents:
            return True
        queue += [parent for parent in parents if parent is not None]
    return False


def _constant(backward: BackwardRecord, decoder: Decoder) -> ConstantInLoss:
    return ConstantInLoss(decoder.backward(backward))
