"""`double-backward`: a gradient penalty trains nothing, and nothing raises.

A gradient taken without `create_graph=True` is a constant. If it is added into the loss, or into a
residual of it, the cause is that `grad` call. The same goes for a custom Function whose backward
drops the graph under `create_graph`, or uses an intermediate result of its forward, which has none.
This is a warning.

A gradient that is meant as a constant draws none: one that is detached, that multiplies a term, or
that moves an input or a weight, as in adversarial training, first-order meta-learning and Langevin
or Hamiltonian sampling. Nor does a target that depends on no trained weight, as in gradient
matching.
"""

from __future__ import annotations

from collections.abc import Iterable
from functools import partial

from workbench.analysis import cuts, naming, op_facts
from workbench.analysis.dataflow import Dataflow, value_inputs
from workbench.analysis.paths import leaves_under
from workbench.analysis.steps import adds_a_constant
from workbench.checks.check import Check, on
from workbench.checks.support import remedies
from workbench.record.findings import Evidence, Finding, Fix
from workbench.record.graph import Backward
from workbench.record.ops import Op
from workbench.record.recording import Recording
from workbench.record.tensors import TensorState

KIND = "double-backward"
_MEANT_AS_CONSTANT = ("detach", "data", "sign", "item")
_OUTCOME = "that part of the loss trains nothing"


class ConstantPenalty(Check):
    kind = KIND

    def start(self) -> None:
        self._last_full_pass = 0
        self._has_graphless_derivative = self._has_kept_graph = False

    @on(Backward)
    def on_backward(self, backward: Backward) -> None:
        if not backward.finished or backward.is_nested:
            return
        may_add_one = self._has_kept_graph and not backward.is_partial
        if self._has_graphless_derivative or (may_add_one and adds_a_constant(self.log, backward)):
            key, explain = (self, backward.user_frame), partial(_explain, backward)
            self.findings.report(key, explain, self._last_full_pass)
        self._has_kept_graph = backward.retain_graph or (
            backward.is_partial and self._has_kept_graph
        )
        if backward.graphless or (backward.is_partial and not backward.create_graph):
            self._has_graphless_derivative = True
        elif not backward.is_partial:
            self._last_full_pass, self._has_graphless_derivative = backward.id, False


def _explain(backward: Backward, recording: Recording) -> Finding | None:
    flow = Dataflow(recording, backward.outputs, backward.id)
    ops, tail = flow.ops(), _tail_of(recording, flow)
    derivatives: dict[int, Op | Backward] = {}
    differentiated: set[int] = set()
    asked_for = backward.inputs
    for op in ops:
        first = cuts.pass_of(recording, op) if op.name == "grad" else None
        if first and first.graphless:
            end = [Evidence("backward", backward.place)]
            return remedies.graphless_function(
                first, "part of the second derivative is lost", end, "warning"
            )
        if first and not first.create_graph:
            derivatives[op.id] = op
            differentiated |= {tensor.storage for tensor in cuts.differentiated(op)[1]}
            continue
        constants = [
            source
            for source, tensor in flow.dependencies[op.id]
            if source in derivatives and not (tensor and any(map(tensor.is_same_tensor, asked_for)))
        ]
        origin = derivatives[constants[0]] if constants else _read_from_grad(recording, op)
        if origin is None or op.name in _MEANT_AS_CONSTANT or not op.grad_enabled:
            continue
        if not any(output.requires_grad for output in op.outputs):
            # A point that a gradient has moved is no gradient, and a momentum holds several.
            is_moved = any(tensor.storage in differentiated for tensor in op.inputs)
            if not (is_moved and op_facts.ADDS[op.name]):
                derivatives[op.id] = origin
        elif op.id in tail and _adds(op.name) and not _is_an_update(origin, op):
            added = Evidence("added", op.place, "as a constant", event=op.id)
            later = [added, Evidence("backward", backward.place)]
            if not _would_train(recording, origin, backward):
                continue
            if isinstance(origin, Op):
                return remedies.without_graph(recording, origin, _OUTCOME, later, "warning")
            return _from_backward(origin, later)
    return None


def _adds(name: str) -> bool:
    return op_facts.SUMS[name] or op_facts.DISTANCE_LOSSES[name]


def _is_loss_arithmetic(name: str) -> bool:
    return _adds(name) or op_facts.SCALES[name] or op_facts.SHAPES_A_PENALTY[name]


def _tail_of(recording: Recording, flow: Dataflow) -> set[int]:
    """The ops from which only a loss's own arithmetic leads to the end."""
    queue, tail = [each.source for each in flow.ends], set()
    for op_id in queue:
        if op_id not in tail and _is_loss_arithmetic(recording.ops[op_id].name):
            tail.add(op_id)
            queue += [each.source for each in flow.dependencies.get(op_id, ())]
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
    """The op moves what the gradient was taken for, as in `x - rate * gradient`."""
    if isinstance(origin, Backward):
        return any(len(tensor.shape or ()) for tensor in op.outputs)
    moved = {tensor.storage for tensor in cuts.differentiated(origin)[1]}
    return any(tensor.storage in moved for tensor in op.inputs)


def _would_train(recording: Recording, origin: Op | Backward, backward: Backward) -> bool:
    """With a graph of its own, the gradient would lead to a weight that is being trained."""
    first = cuts.pass_of(recording, origin) if isinstance(origin, Op) else origin
    sources = _keys(leaves_under(recording, first.roots if first else ()))
    if not sources:  # Its graph is older than the rows that are read.
        return True
    held = _keys(each for optimizer in recording.optimizers for each in optimizer.parameters)
    reached = _keys(leaves_under(recording, backward.roots))
    if held & reached:
        return bool(sources & held)
    # With no optimizer to tell, points that are differentiated are not taken for weights.
    points = cuts.differentiated(origin)[1] if isinstance(origin, Op) else []
    weights = reached - _keys(points)
    return bool(sources & (weights or reached))


def _keys(leaves: Iterable[TensorState]) -> set[tuple[int, int]]:
    return {leaf.key for leaf in leaves}


def _from_backward(first: Backward, later: list[Evidence]) -> Finding:
    return Finding(
        KIND,
        f"a `.grad` was filled without `create_graph`, so {_OUTCOME}",
        evidence=(Evidence("derived", first.place, "with no graph", True), *later),
        fix=Fix("Take it with `torch.autograd.grad(..., create_graph=True)`.", first.place),
        severity="warning",
    )
