"""`op-error`: "grad can be implicitly created only for scalar outputs".

The cause is the call of `backward` or `grad`. The finding follows the loss back to where it kept
its axis: a reduction over only some dimensions, or a loss with `reduction="none"`.
"""

from __future__ import annotations

from workbench.analysis import cuts, history, naming, op_facts
from workbench.analysis.losses import numel
from workbench.checks.check import on_failure
from workbench.record.failures import Failure
from workbench.record.findings import Evidence, Finding, Fix
from workbench.record.messages import needs_a_scalar
from workbench.record.recording import Recording
from workbench.record.tensors import TensorState

KIND = "op-error"
_OPS_FOLLOWED = 50


@on_failure(KIND)
def explain(recording: Recording, failure: Failure) -> Finding | None:
    call = failure.op
    if call is None or not needs_a_scalar(failure.message):
        return None
    loss = next((each for each in cuts.differentiated(call)[0] if numel(each) > 1), None)
    if loss is None:
        return None
    if call.name == "grad":
        advice = (
            "Differentiate its `.sum()`. That gives each sample's own gradient, if the samples do "
            "not affect one another. For a gradient of each element, use `torch.func.jacrev`."
        )
    else:
        advice = (
            "Reduce it to one number before the call: `.mean()` averages its elements, and "
            f"`.sum()` gives a gradient {numel(loss):,} times as large."
        )
    return Finding(
        KIND,
        f"{call.name} needs one number, but {naming.tensor_name(recording, loss, call.id)} has "
        f"shape {list(loss.shape or ())}",
        evidence=(
            *_origin(recording, loss, call.id),
            Evidence("failed", call.place, is_cause=True, event=call.id),
        ),
        fix=Fix(advice, call.place),
    )


def _origin(recording: Recording, tensor: TensorState, moment: int) -> list[Evidence]:
    """The op that left it this many elements, or else the one that made it."""
    last: list[Evidence] = []
    for _ in range(_OPS_FOLLOWED):
        if (made := history.producer(recording, tensor, moment)) is None:
            break
        op = made.op
        alike = [old for old in op.inputs if old.requires_grad and numel(old) == numel(tensor)]
        detail = f"{naming.op_in_module(op)} gives {made.tensor}"
        if op.argument("reduction") == "'none'":
            return [Evidence("kept", op.place, f'{detail}, with reduction="none"', event=op.id)]
        if op_facts.REDUCES[op.name] and op.inputs and not alike:
            return [Evidence("kept", op.place, f"{detail}, from {op.inputs[0]}", event=op.id)]
        last = last or [Evidence("made", op.place, detail, event=op.id)]
        if not alike or op_facts.LAYERS[op.name]:
            break
        tensor, moment = alike[0], op.id
    return last
