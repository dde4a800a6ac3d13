"""`op-error`: an optimizer's state no longer fits a parameter that was moved, cast or resized.

The state keeps the device, dtype and shape that the parameter had when it was made or loaded. The
cause is the line that changed the parameter after that, such as `model.to(device)` after
`optimizer.load_state_dict(...)`. If the state that was loaded never fitted, it is that call.
"""

from __future__ import annotations

from typing import NamedTuple

from workbench.analysis import history
from workbench.analysis.steps import LiveOptimizers
from workbench.checks.check import Breadth, on_failure
from workbench.checks.support import phrases
from workbench.record.failures import Failure
from workbench.record.findings import Finding, Fix
from workbench.record.frames import OPTIMIZER_FILE
from workbench.record.messages import is_about_sizes, may_be_about_a_mismatch
from workbench.record.ops import Op
from workbench.record.recording import Recording
from workbench.record.tensors import TensorState

KIND = "op-error"
_TRAITS = ("device", "dtype", "shape")


class _Change(NamedTuple):
    op: Op
    before: TensorState
    trait: str


@on_failure(KIND, Breadth.ONE_CAUSE)
def explain(recording: Recording, failure: Failure) -> Finding | None:
    is_in_torch = bool(failure.stack) and failure.stack[-1].package == "torch"
    is_in_a_step = any(place.label == OPTIMIZER_FILE for place in failure.stack)
    is_in_a_closure = failure.op is not None and not failure.op.optimizer
    if not (is_in_torch and is_in_a_step and may_be_about_a_mismatch(failure.message)):
        return None
    if is_in_a_closure or failure.backward:
        return None
    if not (changes := _changes_under_a_state(recording, failure.id)):
        return _loaded_for_others(recording, failure)
    change, before, trait = changes[0]
    own = [each.op.outputs[0] for each in changes if each.op.place == change.place]
    if trait == "shape":
        advice = "Build a new optimizer after this line. Or drop each one's `optimizer.state[p]`."
    else:
        advice = (
            "Convert the model before the optimizer first steps or loads its state. To convert it "
            "later, follow this line with `optimizer.load_state_dict(optimizer.state_dict())`, "
            "which converts the state too."
        )
    return Finding(
        KIND,
        f"the optimizer's state for {phrases.names_of(recording, own)} has the old {trait}",
        evidence=(
            phrases.line("changed", change.place, f"from {before} to {own[0]}", is_cause=True),
            phrases.line("failed", failure.place, phrases.error_summary(failure)),
        ),
        fix=Fix(advice, change.place),
        parameters=tuple(own),
    )


def _loaded_for_others(recording: Recording, failure: Failure) -> Finding | None:
    """Loading converts a state's dtype and device, but does not look at its shapes."""
    given = failure.op.inputs if failure.op and is_about_sizes(failure.message) else ()
    states = (each for each in given if each.shape and not each.requires_grad)
    uses = (use.op for each in states for use in history.uses_of(recording, each.storage))
    if (load := next(filter(_loads_a_state, uses), None)) is None:
        return None
    return Finding(
        KIND,
        "the optimizer's state was loaded from parameters of other shapes",
        evidence=(
            phrases.line("loaded", load.place, "pairs them by their order alone", is_cause=True),
            phrases.line("failed", failure.place, phrases.error_summary(failure)),
        ),
        fix=Fix(
            "Give the optimizer its parameters in the order in which the saved one had them. If "
            "a layer has another size now, load only the model's state.",
            load.place,
        ),
    )


def _changes_under_a_state(recording: Recording, moment: int) -> list[_Change]:
    """Of each parameter that is not as it was at its last step, or when a state was loaded."""
    optimizers = LiveOptimizers()
    for row in recording.optimizers:
        optimizers.add(row)
    held, ops = optimizers.held(), [op for op in recording.ops.values() if op.id < moment]
    loaded_at = next((op.id for op in reversed(ops) if _loads_a_state(op)), 0)
    stepped_at = {leaf: step.id for step in recording.steps for leaf in step.applied}
    first: dict[int, TensorState] = {}
    last: dict[int, Op] = {}
    for op in ops:
        if op.name == "set_data" and op.outputs and (leaf := op.inputs[0].identity) in held:
            has_a_state = 0 < max(loaded_at, stepped_at.get(leaf, 0)) < op.id
            if has_a_state and _difference(op.inputs[0], op.outputs[0]):
                first.setdefault(leaf, op.inputs[0])
                last[leaf] = op
    found = (
        (op, first[leaf], _difference(first[leaf], op.outputs[0])) for leaf, op in last.items()
    )
    return [_Change(op, before, trait) for op, before, trait in found if trait]


def _difference(old: TensorState, new: TensorState) -> str | None:
    return next((trait for trait in _TRAITS if getattr(old, trait) != getattr(new, trait)), None)


def _loads_a_state(op: Op) -> bool:
    is_torchs = op.frame.library_file == OPTIMIZER_FILE
    return is_torchs and any(place.function == "load_state_dict" for place in op.stack)
