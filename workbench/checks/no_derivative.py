"""`op-error`: torch has no derivative for an op, or for one of its arguments.

The cause is that call. An argument that has none is most often a loss's `weight` that was computed
from the model's own result, as in a focal loss.

A reentrant checkpoint has none under `autograd.grad` or `backward(inputs=...)`. The cause is then
the call of `checkpoint`.
"""

from __future__ import annotations

from workbench.analysis import history, naming
from workbench.analysis.edits import rewrites
from workbench.checks.check import Breadth, on_failure
from workbench.checks.support import phrases
from workbench.record import messages
from workbench.record.failures import Failure
from workbench.record.findings import Evidence, Finding, Fix
from workbench.record.graph import Node
from workbench.record.ops import Op
from workbench.record.recording import Recording
from workbench.record.tensors import TensorState

KIND = "op-error"


@on_failure(KIND, Breadth.ONE_CAUSE)
def explain(recording: Recording, failure: Failure) -> Finding | None:
    if failure.op and (name := messages.argument_with_no_derivative(failure.message)):
        return _of_an_argument(recording, failure.op, name)
    node = failure.node
    if node is None or node.op is None or node.derived_from or node.op.starts_backward:
        return None
    if messages.needs_a_whole_pass(failure.message):
        advice = f"Pass it `use_reentrant=False`.{phrases.library_checkpoint_note(node.place)}"
        fix = Fix(advice, node.place, rewrites.not_reentrant(node.place))
        message = "a reentrant checkpoint gives no gradient to `grad`, or to a pass with `inputs`"
        return _of_a_node(failure, node, message, fix)
    if failure.custom or not messages.lacks_a_first_derivative(failure.message):
        return None
    advice = (
        "If no gradient should pass through it, give it a `.detach()` of its input. Otherwise use "
        "an op that has a derivative, or pass the gradient straight through: "
        "`soft + (hard - soft).detach()`."
    )
    message = f"{naming.op_in_module(node.op)} has no derivative"
    return _of_a_node(failure, node, message, Fix(advice, node.place))


def _of_a_node(failure: Failure, node: Node, message: str, fix: Fix) -> Finding:
    evidence = phrases.forward_evidence(node, is_cause=True), *phrases.backward_evidence(failure)
    return Finding(KIND, message, evidence=evidence, node=node, fix=fix)


def _of_an_argument(recording: Recording, op: Op, name: str) -> Finding:
    given = op.argument(name)
    made = history.producer(recording, given, op.id) if isinstance(given, TensorState) else None
    advice = f"If `{name}` is meant as a constant, pass its `.detach()`."
    if op.argument("reduction") is not None:
        advice += ' To train through it, use `reduction="none"` and weight the result yourself.'
    origin = [Evidence(name, made.op.place, "has a graph", event=made.op.id)] if made else []
    return Finding(
        KIND,
        f"{naming.op_in_module(op)} has no derivative for `{name}`, which requires grad",
        evidence=(*origin, Evidence("failed", op.place, is_cause=True, event=op.id)),
        fix=Fix(advice, op.place),
    )
