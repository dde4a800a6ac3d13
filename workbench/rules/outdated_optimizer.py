"""`detached-graph`: an optimizer holds parameters that the model has since replaced.

Its parameters take no part in the loss, while newer ones get gradients and are in no optimizer. The
cause is the line that made the newer ones.
"""

from __future__ import annotations

from dataclasses import replace

from workbench.record.events import Op, Recording
from workbench.record.findings import Evidence, Finding, Fix
from workbench.record.incidents import IdleParameters
from workbench.record.source import Place, principal_place
from workbench.record.tensors import TensorState
from workbench.rules.support import parameters
from workbench.rules.support.rule import Rule

KIND = "detached-graph"


def explain(recording: Recording, incident: IdleParameters) -> Finding | None:
    step, passes = incident.step, incident.passes
    earlier = [
        each.id
        for each in recording.backwards.values()
        if each.id < passes[-1].id and not each.is_nested
    ]
    since = max([*earlier, step.built_at])
    idle = [each for each in incident.parameters if not _is_used(recording, each, since)]
    if not idle:
        return None
    weights = {named.tensor.identity for named in recording.names if named.in_module}
    leaves = parameters.leaves_under(recording, passes[-1].roots)
    orphans = [leaf for leaf in leaves if leaf.identity in weights - incident.held]
    made = {leaf: op for leaf in orphans if (op := _made_after(recording, leaf, step.built_at))}
    is_wholly_idle = len(idle) == step.parameter_count
    if step.built and made and (is_wholly_idle or any(t.identity not in weights for t in idle)):
        orphans = list(made)
    elif not (orphans and is_wholly_idle):
        return None
    maker = min(made.values(), key=lambda op: op.id) if made and step.built else None
    built = principal_place(step.built)
    rows = (
        [Evidence("built", built, f"{step.optimizer} takes the old ones", maker is None)]
        if built
        else []
    )
    if maker:
        rows.append(
            Evidence("replaced", _outside_constructors(maker), "makes the new ones", True, maker.id)
        )
    return Finding(
        KIND,
        f"{step.optimizer} holds parameters that the loss does not use, and no optimizer holds "
        + parameters.names_of(recording, orphans),
        evidence=(*rows, Evidence("stepped", principal_place(step.stack), "changes none of them")),
        fix=Fix(
            "Build the optimizer from the model's final parameters. To give a parameter new "
            "values, `copy_` into it under `no_grad`.",
            built,
        ),
        severity="warning",
        certain=maker is not None,
    )


def _is_used(recording: Recording, tensor: TensorState, since: int) -> bool:
    """Other than to make its replacement."""
    ops = (
        recording.ops[key]
        for key in recording.ops_taking.get(tensor.storage, ())[-50:]
        if key > since
    )
    return any(any(output.requires_grad for output in op.outputs) and op.module for op in ops)


def _made_after(recording: Recording, tensor: TensorState, moment: int) -> Op | None:
    """A parameter can be new over old memory, as in `nn.Parameter(old.data)`."""
    ops = [recording.ops[key] for key in recording.ops_laying_out.get(tensor.footprint, ())[:50]]
    ops = [
        op
        for op in ops
        if not any(tensor.is_same_tensor(each) for each in op.inputs) or op.name == "set_data"
    ]
    return next((op for op in ops if op.id > moment and op.name != "set_data"), None)


def _outside_constructors(op: Op) -> Place | None:
    callers = [frame for frame in op.stack if frame.is_user and frame.function != "__init__"]
    return replace(callers[-1], library=None) if callers else op.place


RULE = Rule(KIND, explain, about=IdleParameters)
