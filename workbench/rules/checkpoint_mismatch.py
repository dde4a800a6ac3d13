"""`checkpoint-mismatch`: a checkpointed region computes something else when it is run again.

The calls of its two runs are paired by their place. The cause is the first call whose result
differs, of those that lead to a value that backward uses. So a counter or a log that differs is no
finding. Shapes are compared at both levels, when torch raises. Values are compared at the full
level, to 0.1% of a tensor's norm, or 5% in half precision: the two runs may use different kernels.
"""

from __future__ import annotations

from workbench.record import history, naming
from workbench.record.events import Op, Recording, tensors_in
from workbench.record.findings import Evidence, Finding, Fix
from workbench.record.incidents import Mismatch
from workbench.rules.support import phrases
from workbench.rules.support.rule import Rule

KIND = "checkpoint-mismatch"
_RANDOM = (
    "rand",
    "bernoulli",
    "normal",
    "uniform",
    "dropout",
    "multinomial",
    "exponential",
    "gumbel",
)
_SAME_INPUTS = "Have the region depend only on its arguments, and change state outside it."


def explain(recording: Recording, incident: Mismatch) -> Finding:
    first, again = incident.first, incident.again
    op = again or first
    assert op is not None
    call = naming.op_name(op) + naming.in_module(op)
    rows, advice, notes = [], _SAME_INPUTS, []
    if first is None or again is None:
        message = (
            f"{call} runs only in {'the recomputation' if again else 'the first run'} of "
            "a checkpoint"
        )
        detail = "the two runs take different branches"
        advice = "Decide the branch outside the region, and pass the decision in."
    elif _shapes(first) != _shapes(again):
        message = f"{call} has other shapes when its checkpoint is recomputed"
        detail = f"{_shapes(first)}, then {_shapes(again)}"
    else:
        message = f"{call} gives other values when its checkpoint is recomputed"
        detail = _changed_arguments(first, again)
        rows = _writes_between(recording, first, again)
        if any(word in op.name for word in _RANDOM):
            advice = (
                "A checkpoint restores only torch's global generators, and only with "
                "`preserve_rng_state=True`. Seed this one inside the region, or draw outside it."
            )
    if recording.failure is None:
        message += ", so gradients are wrong"
    elif not incident.values_were_compared:
        notes = [f"An earlier call may differ in value alone. To find out, {phrases.RERUN}."]
    end = [Evidence("recomputed", incident.backward.place)] if incident.backward else []
    return Finding(
        KIND,
        message,
        evidence=(Evidence("differs", op.place, detail, True, (first or op).id), *rows, *end),
        fix=Fix(advice, op.place),
        notes=tuple(notes),
    )


def _shapes(op: Op) -> str:
    taken, given = (", ".join(map(str, tensors)) for tensors in (op.inputs, op.outputs))
    return given or f"given {taken}"


def _changed_arguments(first: Op, again: Op) -> str:
    pairs = zip(first.arguments, again.arguments, strict=False)
    return ", ".join(
        f"{old.name or 'an argument'} is {naming.value_text(old.value)}, then "
        f"{naming.value_text(new.value)}"
        for old, new in pairs
        if old.value != new.value and not any(tensors_in(old.value))
    )


def _writes_between(recording: Recording, first: Op, again: Op) -> list[Evidence]:
    for tensor in first.inputs:
        for op, _ in history.writes_to(recording, tensor.storage, first.id):
            if op.id < again.id and any(each.storage == tensor.storage for each in again.inputs):
                name = naming.tensor_name(recording, tensor, first.id).replace("`", "")
                return [Evidence("changed", op.place, f"writes to {name}", event=op.id)]
    return []


RULE = Rule(KIND, explain, about=Mismatch)
