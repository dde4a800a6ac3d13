"""`zero-gradient`: an op's result cannot depend on its input, so the gradient is rounding error.

| The op | Gives a constant, since |
|---|---|
| `normalize`, `cosine_similarity` or a layer or group norm, over one element | it is a sign, or 0 |
| a division by its own sum or norm, over one element, as of a top-1 router's weight | the same |
| a sum or a mean over the `dim` of a softmax | those add up to 1 |
| a sum, a mean or a pooling over all that a norm layer has centred | those add up to 0 |

Such a gradient is seldom exactly zero, and Adam can make full steps of it. The cause is that op.
This is a warning, from the third step, for the parameters that reach the loss by no other way. It
is withdrawn if they come to do so.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from functools import partial
from typing import NamedTuple

from workbench.analysis import naming, op_facts
from workbench.analysis.gradient_history import among
from workbench.analysis.losses import numel
from workbench.analysis.paths import leaves_under, reachable_from
from workbench.analysis.steps import StepLooks
from workbench.checks.check import Check, on
from workbench.checks.support import phrases
from workbench.record.findings import Evidence, Finding, Fix
from workbench.record.frames import CATEGORICAL_FILE
from workbench.record.graph import Node
from workbench.record.ops import Op
from workbench.record.readings import CellStart
from workbench.record.recording import Recording
from workbench.record.tensors import TensorState
from workbench.record.training import Step

KIND = "zero-gradient"


class _Constant(NamedTuple):
    op: Op
    normalisation: Op
    """The same, unless the op adds up the result of this one."""


class ConstantResult(Check):
    kind = KIND
    is_provisional = True

    def start(self) -> None:
        self._looks = StepLooks(self.log)
        self._searched, self._constants = 0, list[_Constant]()
        """Several optimizers can step after one pass, and share what was found before it."""

    @on(CellStart)
    def on_cell_start(self, _row: CellStart) -> None:
        self.start()

    @on(Step)
    def on_step(self, step: Step) -> None:
        key, (steps, is_due) = (self, step.optimizer.key), self._looks.add(step)
        if not is_due:
            self.findings.report(key, None)
            return
        if self._searched != self.log.backwards[-1].id:
            self._searched = self.log.backwards[-1].id
            self._constants = list(_constants_among(self.log.ops_since(steps[0])))
        if self._constants:
            self.findings.report(key, partial(_explain, step, self._constants), steps[0], anew=True)
        else:
            self.findings.withdraw(key)


def _dims(op: Op, default: tuple[int, ...]) -> set[int]:
    """Those of its input that it is told to work along."""
    given = next((value for name, value in op.arguments if name in ("dim", "axis")), None)
    listed = given if isinstance(given, tuple) else (given,)
    dims = [each for each in listed if isinstance(each, int)] or default
    return {each % (len(op.inputs[0].shape or ()) or 1) for each in dims}


def _normalised_dims(op: Op) -> set[int]:
    """Empty if it is no normalisation, or one by running statistics."""
    shape = op.inputs[0].shape or ()
    space = set(range(2, len(shape)))
    match op.name:
        case "softmax" if op.argument("dim") is not None:
            return _dims(op, ())
        case "normalize" | "cosine_similarity" if len({each.shape for each in op.inputs}) == 1:
            return _dims(op, (1,))
        case "layer_norm" if isinstance(sizes := op.argument("normalized_shape"), tuple):
            return set(range(len(shape) - len(sizes), len(shape)))
        case "batch_norm" if op.argument("training"):
            return {0, *space}
        case "instance_norm" if op.argument("use_input_stats"):
            return space
        case "group_norm" if space and op.argument("num_groups") == shape[1]:
            return space
    return set()


def _dims_added_up(op: Op) -> set[int]:
    shape, result = op.inputs[0].shape or (), op.outputs[0].shape or ()
    if op_facts.TOTALS[op.name]:
        return _dims(op, tuple(range(len(shape))))
    return {dim for dim in range(2, len(shape)) if result[dim] == 1}


def _adds_up_to_a_constant(op: Op) -> bool:
    """Unlike the other layers' weights, that of `layer_norm` differs along its dims."""
    if op.name == "layer_norm":
        return op.argument("weight") is None
    return op.name not in ("normalize", "cosine_similarity")


def _constants_among(ops: Sequence[Op]) -> Iterator[_Constant]:
    normalised: dict[TensorState, tuple[Op, set[int]]] = {}
    # Each sum or norm over one element, with the tensor that it is of.
    of_one: dict[TensorState, TensorState] = {}
    for op in ops:
        if op_facts.REDUCES[op.name] and op.outputs and numel(op.inputs[0]) == numel(op.outputs[0]):
            of_one[op.outputs[0]] = op.inputs[0]
        elif of_one and op_facts.DIVIDES[op.name] and of_one.get(op.inputs[-1]) == op.inputs[0]:
            yield _Constant(op, op)
        is_a_total = op_facts.TOTALS[op.name] or op_facts.AVERAGES_OVER_SPACE[op.name]
        if not (is_a_total or op_facts.RESCALES_ALONG_DIMS[op.name]):
            continue
        if not (op.outputs and op.outputs[0].requires_grad and (shape := op.inputs[0].shape)):
            continue
        if is_a_total:
            # A state has the tensor's version, so one that was written to since is not found.
            made, dims = normalised.get(op.inputs[0], (None, set()))
            # `Categorical` divides its `probs` by such a sum, which leaves them their gradient.
            if made and dims <= _dims_added_up(op) and op.frame.library_file != CATEGORICAL_FILE:
                yield _Constant(op, made)
        elif dims := _normalised_dims(op):
            if all(shape[dim] == 1 for dim in dims):
                # A softmax then sends exact zeros, and the other check of this kind judges those.
                yield from [_Constant(op, op)] * (op.name != "softmax")
            elif _adds_up_to_a_constant(op):
                normalised[op.outputs[0]] = op, dims


def _explain(step: Step, constants: Sequence[_Constant], recording: Recording) -> Finding | None:
    roots = [root for each in recording.backwards.values() for root in each.roots]
    whole = reachable_from(recording, roots) - {0}
    if not whole.issubset(recording.nodes):
        return None  # A graph from before these steps may lead to the same parameters.
    by_op = {each.op.id: each for each in constants}
    flat = {key: by_op[n.op.id] for key, n in recording.nodes.items() if n.op and n.op.id in by_op}
    reached = reachable_from(recording, roots, stopping_at=flat)
    leaves = {key: node.leaf.identity for key, node in recording.nodes.items() if node.leaf}
    fed = {leaves[key] for key in reached.intersection(leaves)}
    # A norm layer's own weight and bias can still change its result.
    layers = {each.normalisation for each in constants if each.normalisation.name.endswith("_norm")}
    affine = {each.identity for op in layers for each in op.inputs[1:] if each.requires_grad}
    if not affine.issubset(leaves.values()):
        return None
    unfed = {leaves[key] for key in whole.intersection(leaves)} - fed - affine
    unfed.intersection_update(step.applied)
    for key in sorted(reached.intersection(flat), reverse=True) if unfed else ():
        behind = {each.identity for each in leaves_under(recording, [key])}
        if starved := among([step.optimizer], behind & unfed):
            return _finding(recording, step, flat[key], recording.nodes[key], starved)
    return None


def _finding(
    recording: Recording, step: Step, constant: _Constant, node: Node, starved: list[TensorState]
) -> Finding:
    op, made = constant
    name = naming.op_in_module(op)
    if op is made:
        evidence = [Evidence("zeroed", op.place, f"{name} works on one element", True, op.id)]
        advice = (
            f"Check its `dim` and its input's shape, {list(op.inputs[0].shape or ())}: over one "
            "element, the result is a constant. If there is only one, leave this call out."
        )
    else:
        total = 1 if made.name == "softmax" else 0
        detail = f"{naming.op_in_module(made)} makes them add up to {total}"
        evidence = [
            Evidence("normalised", made.place, detail, event=made.id),
            Evidence("zeroed", op.place, f"{name} adds them up", True, op.id),
        ]
        advice = (
            f"Check the `dim` of both. If they are right, give this the values from before "
            f"the {made.name}, or put an activation or a weighting between the two."
        )
    return Finding(
        KIND,
        f"the gradient of {phrases.names_of(recording, starved)} is zero, but for rounding error",
        evidence=(*evidence, phrases.line("stepped", step.place, phrases.step_name(step))),
        node=node,
        fix=Fix(advice, op.place),
        severity="warning",
        parameters=tuple(starved),
    )
