"""Telling whether a custom backward, run under `create_graph`, lost part of its graph."""

from __future__ import annotations

from collections.abc import Sequence

from torch import Tensor

from workbench.capture.graph import LiveNode, read_saved
from workbench.capture.log import Log, NodeRecord
from workbench.capture.states import states_in

_LOSES_THE_SLOPE = ("sign", "round", "floor", "ceil", "trunc", "bernoulli", "new_")


def loses_its_graph(
    node: LiveNode, sent: Sequence[Tensor], received: Sequence[Tensor | None]
) -> bool:
    if any(type(gradient.grad_fn).__name__ == "Error" for gradient in sent):
        return True
    if any(gradient.requires_grad for gradient in sent):
        return False
    # A gradient always depends on the incoming one, and most on what was saved.
    had_a_graph = any(each is not None and each.requires_grad for each in received)
    return had_a_graph or (_is_once_differentiable(node) and bool(read_saved(node)))


def _is_once_differentiable(node: LiveNode) -> bool:
    method = node._forward_cls.backward
    while method is not None:
        if getattr(getattr(method, "__code__", None), "co_qualname", "").startswith("once_diff"):
            return True
        method = getattr(method, "__wrapped__", None)
    return False


def uses_an_intermediate(log: Log, record: NodeRecord) -> bool:
    """What `forward` computes on the way has no graph, unless it is also returned."""
    if record.call is None or record.run is None:
        return False
    calls = log.calls_since(record.call.id + 1)
    given = states_in(list((record.call.kwargs or {}).values()))
    inputs = {id(state.storage) for state in given if state.requires_grad}
    computed: set[int] = set()
    for call in calls:
        if not call.scope.in_function or call.id > record.id:
            break
        name = call.operation.name
        is_smooth = not (name.startswith(_LOSES_THE_SLOPE) or name.endswith("_like"))
        operands = states_in(call.args[:1] if name in ("to", "type_as") else call.args)
        if is_smooth and any(id(state.storage) in inputs | computed for state in operands):
            computed |= {id(each.storage) for each in call.outputs if each.dtype.is_floating_point}
    return any(
        id(state.storage) in computed - inputs and not state.requires_grad
        for call in calls
        if call.id > record.run.id and call.grad_enabled
        for state in states_in(call.args)
    )
