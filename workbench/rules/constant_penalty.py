"""`double-backward`: a gradient penalty trains nothing, and nothing raises.

A gradient taken without `create_graph=True` is a constant. If it is added into the loss, or into a
residual of it, the cause is that `grad` call. The same goes for a custom Function whose backward
drops the graph under `create_graph`, or uses an intermediate result of its forward, which has none.
This is a warning.

A gradient that is meant as a constant draws none: one that is detached, that multiplies a term, or
that moves an input or a weight, as in adversarial training and first-order meta-learning.
"""

from __future__ import annotations

from workbench.record import naming
from workbench.record.events import Backward, Op, Recording
from workbench.record.findings import Evidence, Finding, Fix
from workbench.record.flow import Flow, value_inputs
from workbench.record.incidents import ConstantInLoss
from workbench.rules.support import cuts
from workbench.rules.support.first_derivative import KIND, graphless_function, without_graph
from workbench.rules.support.rule import Rule

_ADDS = frozenset({"add", "sub", "radd", "rsub", "iadd", "isub", "mse_loss", "l1_loss", "stack"})
_LOSS_LIKE = _ADDS | frozenset(
    """mul rmul imul div truediv itruediv neg pow square abs sum mean norm linalg_norm sqrt
    linalg_vector_norm view reshape flatten squeeze to float cat""".split()  # noqa: SIM905
)
_MEANT_AS_CONSTANT = ("detach", "data", "sign", "item")
_OUTCOME = "that part of the loss trains nothing"


def explain(recording: Recording, incident: ConstantInLoss) -> Finding | None:
    backward = incident.backward
    if not any(
        b.is_partial or b.retain_graph for b in recording.backwards.values() if b.id < backward.id
    ):
        return None
    flow = Flow(recording, backward.outputs, backward.id)
    ops, tail = flow.ops(), _tail_of(recording, flow)
    derivatives: dict[int, Op | Backward] = {}
    for op in ops:
        first = cuts.pass_of(recording, op) if op.name == "grad" else None
        if first and first.graphless:
            end = [Evidence("backward", backward.place)]
            return graphless_function(
                first, "part of the second derivative is lost", end, "warning"
            )
        if first and not first.create_graph:
            derivatives[op.id] = op
            continue
        constants = [link.source for link in flow.links[op.id] if link.source in derivatives]
        origin = derivatives[constants[0]] if constants else _read_from_grad(recording, op)
        if origin is None or op.name in _MEANT_AS_CONSTANT or not op.grad_enabled:
            continue
        if not any(output.requires_grad for output in op.outputs):
            derivatives[op.id] = origin
        elif op.id in tail and op.name.strip("_") in _ADDS and not _is_an_update(origin, op):
            added = Evidence("added", op.place, "as a constant", event=op.id)
            later = [added, Evidence("backward", backward.place)]
            if isinstance(origin, Op):
                return without_graph(recording, origin, _OUTCOME, later, "warning")
            return _from_backward(origin, later)
    return None


def _tail_of(recording: Recording, flow: Flow) -> set[int]:
    """The calls from which only a loss's own arithmetic leads to the end."""
    queue, tail = [link.source for link in flow.ends], set()
    for op_id in queue:
        if op_id not in tail and recording.ops[op_id].name.strip("_") in _LOSS_LIKE:
            tail.add(op_id)
            queue += [link.source for link in flow.links.get(op_id, ())]
    return tail


def _read_from_grad(recording: Recording, op: Op) -> Backward | None:
    """The pass that filled a `.grad` which this call reads, unless a step has come since."""
    if not any(naming.leaf_behind(recording, t) for t in value_inputs(op) if not t.requires_grad):
        return None
    earlier = [each for each in recording.backwards.values() if each.id < op.id]
    if not earlier or not earlier[-1].retain_graph:
        return None
    between = (recording.ops[key] for key in recording.ops if earlier[-1].id < key < op.id)
    return None if any(each.optimizer for each in between) else earlier[-1]


def _is_an_update(origin: Op | Backward, op: Op) -> bool:
    """As in `x - rate * gradient`."""
    if isinstance(origin, Backward):
        return any(len(tensor.shape or ()) for tensor in op.outputs)
    moved = {tensor.storage for tensor in cuts.differentiated(origin)[1]}
    return any(tensor.storage in moved for tensor in op.inputs)


def _from_backward(first: Backward, later: list[Evidence]) -> Finding:
    return Finding(
        KIND,
        f"a `.grad` was filled without `create_graph`, so {_OUTCOME}",
        evidence=(Evidence("derived", first.place, "with no graph", True), *later),
        fix=Fix("Take it with `torch.autograd.grad(..., create_graph=True)`.", first.place),
        severity="warning",
    )


RULE = Rule(KIND, explain, about=ConstantInLoss)
