"""`detached-graph`: "does not require grad", or "not have been used in the graph".

The check follows the loss's values back, with or without a graph, to the calls that dropped one:
`detach`, `.data`, `item`, `torch.tensor(t)`, `argmax` and its like, or the first call under
`no_grad`, or under `inference_mode`, which `enable_grad` does not undo. Of several, it names the
one that is least often meant, and lists the others. If nothing was cut, it looks for the line that
froze the weights, for a zero that no term was added to, or for an input of `grad` that was made or
marked only after the forward pass.

A `detach` is not blamed if the same loss has trained weights after it that are now frozen, as a
GAN's discriminator is for its generator's turn. If that loss has not run before, the finding names
both lines. A loss that is computed under `no_grad` after training has begun may be an evaluation's,
so giving it a graph is not offered as an edit.

In torch 2.10, a weight that is used under `no_grad` loses its graph for the rest of an `autocast`
block, which keeps that first cast. The cause is then the call under `no_grad`.

"None of output has requires_grad=True" is followed back in the same way, inside the checkpoint.
"""

from __future__ import annotations

import ast
import re
from dataclasses import replace

from workbench.analysis import cuts, history, naming, op_facts, weights
from workbench.analysis.dataflow import Cut, CutReason, Dataflow, value_inputs
from workbench.analysis.losses import number_in, numel
from workbench.analysis.paths import leaves_under
from workbench.analysis.syntax import expression_at
from workbench.checks.check import on_failure
from workbench.checks.support import phrases, remedies
from workbench.checks.support.odd_cuts import TO_FUNCTIONAL_CALL
from workbench.record.failures import Failure
from workbench.record.findings import Evidence, Finding, Fix
from workbench.record.frames import Site
from workbench.record.messages import lacks_a_graph
from workbench.record.ops import Op
from workbench.record.recording import Recording
from workbench.record.tensors import TensorState

KIND = "detached-graph"
_FREEZES = "requires_grad = False"


@on_failure(KIND)
def explain(recording: Recording, failure: Failure) -> Finding | None:
    if in_a_checkpoint := cuts.cuts_in_a_checkpoint(recording, failure):
        return _in_a_checkpoint(recording, failure, cuts.ranked(recording, in_a_checkpoint))
    found = cuts.cuts_behind(recording, failure)
    if found is None or failure.op is None:
        return None
    needed = Evidence("needed", failure.op.place, event=failure.op.id)
    outputs, inputs = cuts.differentiated(failure.op)
    ranked = cuts.ranked(recording, found)
    if not ranked:
        if lacks_a_graph(failure.message):
            return _never_had_one(recording, failure.op, outputs, needed)
        return _unused(recording, failure, failure.op, outputs, inputs, needed)
    is_often_meant = all(map(remedies.is_often_deliberate, ranked))
    if is_often_meant and lacks_a_graph(failure.message):
        frozen = _frozen_though_held(recording, failure.op, outputs)
        if freezes := weights.freezes_of(recording, frozen, failure.op.id):
            return _cut_or_frozen(recording, failure.op, ranked[0], freezes[-1], frozen)
    is_off = ranked[0].reason is CutReason.GRAD_OFF
    block = cuts.inference_block(recording, ranked[0].op) if is_off else None
    if lacks_a_graph(failure.message):
        why = "computed under `inference_mode`" if block else "cut on the way"
        message = f"the loss has no graph, since it was {why}"
    else:
        lost = [tensor for bit, tensor in enumerate(inputs) if ranked[0].blocked_bits >> bit & 1]
        message = f"the graph is cut between the output and {phrases.names_of(recording, lost)}"
    fix = _for_an_evaluation(recording, failure.op, ranked[0]) if is_off and not block else None
    if fix is None:
        is_alone = len(found) == 1 and _is_alone(recording, failure.op, found[0])
        fix = remedies.for_a_cut(recording, ranked[0], is_alone)
    return Finding(
        KIND,
        message,
        evidence=(
            *([Evidence("off", block, "enters inference mode")] if block else []),
            *phrases.cut_evidence(recording, ranked[0]),
            *phrases.other_cut_evidence(recording, ranked),
            needed,
        ),
        fix=fix,
        certain=cuts.is_certain(ranked),
    )


def _for_an_evaluation(recording: Recording, failed: Op, cut: Cut) -> Fix | None:
    """Giving the loss of an evaluation a graph would end the error, and train on its data."""
    made = history.producer(recording, cuts.differentiated(failed)[0][0], failed.id)
    if made is None or made.op.grad_enabled:
        return None
    if failed.name == "grad" and not failed.grad_enabled:
        advice = "To take a gradient in here, put the forward pass and this call under"
        return Fix(f"{advice} `with torch.enable_grad():`.", cut.op.place)
    last_pass = history.last_full_pass(recording, made.op.id)
    if rebound := _rebound_by(recording, made.op, last_pass):
        name, place = naming.assigned_name(rebound), made.op.place
        advice = f"`{name}` has a graph {naming.at(rebound.place)}, and {place} rebinds it."
        return Fix(f"{advice} Give the later one another name.", place)
    if not last_pass:
        return None
    advice = "If this loss is an evaluation's, leave out its backward call and its `step()`."
    usual = remedies.for_a_cut(recording, cut, is_only_suspect=False)
    return Fix(f"{advice} {usual}", usual.place)


def _rebound_by(recording: Recording, op: Op, since: int) -> Op | None:
    """Another line of its function, which gave the same variable a tensor with a graph."""
    name, place = naming.assigned_name(op), op.place
    for earlier in reversed(history.latest_ops(recording, before=op.id)):
        has_a_graph = earlier.id > since and any(each.requires_grad for each in earlier.outputs)
        if name and place and has_a_graph and (own := earlier.place) and own.line != place.line:
            is_near = (own.file, own.function) == (place.file, place.function)
            if is_near and naming.assigned_name(earlier) == name:
                return earlier
    return None


def _frozen_though_held(
    recording: Recording, failed: Op, outputs: list[TensorState]
) -> list[TensorState]:
    """The weights of optimizers that would have given the loss a graph, were they not frozen."""
    held = {each.key for row in recording.optimizers for each in row.parameters}
    flow = Dataflow(recording, outputs, failed.id, only_constants=True)
    taken = (tensor for op in flow.able_to_pass_a_graph() for tensor in op.inputs)
    return list({t.key: t for t in taken if t.key in held and not t.requires_grad}.values())


def _has_trained(recording: Recording, failed: Op, frozen: list[TensorState]) -> bool:
    """The last pass from a loss that the same calls computed has reached these weights."""

    def site_of(loss: TensorState, moment: int) -> Site | None:
        made = history.producer(recording, loss, moment)
        return recording.sites[made.op.id] if made else None

    site = site_of(cuts.differentiated(failed)[0][0], failed.id)
    passes = history.finished_passes(recording, failed.id)[::-1] if site else []
    last = next((b for b in passes if b.outputs and site_of(b.outputs[0], b.id) is site), None)
    reached = {leaf.key for leaf in leaves_under(recording, last.roots if last else ())}
    return any(each.key in reached for each in frozen)


def _cut_or_frozen(
    recording: Recording, failed: Op, cut: Cut, freeze: Op, frozen: list[TensorState]
) -> Finding:
    """Undoing either would end the error, and each would train other weights."""
    has_trained = _has_trained(recording, failed, frozen)
    names = phrases.names_of(recording, frozen)
    unfreeze = (
        f"If {names} should train, call `requires_grad_(True)` before this loss's forward pass."
    )
    if has_trained:
        why, fix = "the weights that it has trained are now frozen", Fix(unfreeze, freeze.place)
    else:
        why = "it was cut on the way, and the weights after that are frozen"
        uncut = remedies.for_a_cut(recording, cut, is_only_suspect=False)
        fix = replace(uncut, message=f"{uncut.message} {unfreeze}")
    return Finding(
        KIND,
        f"the loss has no graph, since {why}",
        evidence=(
            *phrases.cut_evidence(recording, cut, is_cause=not has_trained),
            Evidence("frozen", freeze.place, _FREEZES, has_trained, freeze.id),
            Evidence("needed", failed.place, event=failed.id),
        ),
        fix=fix,
        certain=has_trained,
    )


def _in_a_checkpoint(recording: Recording, failure: Failure, ranked: list[Cut]) -> Finding:
    fix = remedies.for_a_cut(recording, ranked[0], is_only_suspect=False)
    otherwise = "A function that is meant to give no gradient needs no checkpoint."
    return Finding(
        KIND,
        "the result of a reentrant checkpoint has no graph, since it was cut on the way",
        evidence=(
            *phrases.cut_evidence(recording, ranked[0]),
            *phrases.other_cut_evidence(recording, ranked),
            *([phrases.forward_evidence(failure.node)] if failure.node else ()),
            *phrases.backward_evidence(failure),
        ),
        node=failure.node,
        fix=replace(fix, message=f"{fix.message} {otherwise}"),
        certain=cuts.is_certain(ranked),
    )


def _is_alone(recording: Recording, failed: Op, cut: Cut) -> bool:
    """No other branch of the loss applies weights, as a frozen predictor beside a target does."""
    flow = Dataflow(recording, cuts.differentiated(failed)[0], failed.id, only_constants=True)
    after = {cut.op.id}
    block = cuts.switch_before(recording, cut.op) if cut.reason is CutReason.GRAD_OFF else None
    for op in flow.ops():
        if any(each.source in after for each in flow.dependencies[op.id]):
            after.add(op.id)
        elif block and cuts.switch_before(recording, op) is block:
            continue
        elif op.id not in after and sum(tensor.is_floating for tensor in op.inputs) > 1:
            return False
    return True


def _never_had_one(
    recording: Recording, failed: Op, outputs: list[TensorState], needed: Evidence
) -> Finding:
    ops = Dataflow(recording, outputs, failed.id).ops()
    operands = {tensor.storage: tensor for op in ops for tensor in op.inputs}
    if freezes := weights.freezes_of(recording, operands.values(), failed.id):
        last, advice = freezes[-1], "Leave `requires_grad` on for the weights that should train."
        if spare := _added_since(recording, last):
            advice = (
                f"The forward pass does not use {phrases.names_of(recording, spare)}. If that "
                "layer is to replace one, assign it to that one's name. If not, leave "
                "`requires_grad` on for the weights that should train."
            )
        return Finding(
            KIND,
            "the loss has no graph, since every weight that it depends on is frozen",
            evidence=(
                Evidence("frozen", last.place, _FREEZES, True, last.id),
                needed,
            ),
            fix=Fix(advice, last.place),
            certain=len({str(op.place) for op in freezes}) == 1,
        )
    if start := _constant_behind(ops):
        return _with_no_term(recording, failed, start, needed)
    advice = (
        "Call `.requires_grad_()` on what should get a gradient, before it is used. On the loss "
        "itself, that would hide the error and train nothing."
    )
    makers = (recording.producers.get(key) for key, each in operands.items() if each.is_floating)
    if not all(makers):
        advice += (
            " If compiled or C++ code made one of its inputs, check that this did not run under "
            "`no_grad`."
        )
    return Finding(
        KIND,
        "the loss has no graph, and nothing that it is known to be computed from requires grad",
        evidence=(
            *(Evidence("starts", op.place, naming.op_name(op), event=op.id) for op in ops[:1]),
            needed,
        ),
        fix=Fix(advice, None),
        notes=(phrases.blind_spots(recording),) if recording.evicted or not ops else (),
        certain=False,
    )


def _added_since(recording: Recording, freeze: Op) -> list[TensorState]:
    """The weights that a model was given after it was frozen, as a new head's are."""
    frozen = freeze.inputs[0].identity
    models = (m for m in recording.models if frozen in [p.tensor.identity for p in m.parameters])
    own = next(reversed(list(models)), None)
    trainable = (each for each in (own.parameters if own else ()) if each.tensor.requires_grad)
    return [each.tensor for each in trainable if each.made and each.made.id > freeze.id]


def _constant_behind(ops: list[Op]) -> Op | None:
    """The number that a sum of terms starts from, if these calls take in nothing else."""
    made = {tensor.storage for op in ops for tensor in op.outputs}
    if any(tensor.storage not in made for op in ops for tensor in value_inputs(op)):
        return None
    if any(op_facts.ADDS[op.name] and number_in(op) for op in ops):
        return None  # That may be a term which was computed outside torch.
    starts = [op for op in ops if not value_inputs(op)]
    are_numbers = all(numel(tensor) == 1 for op in ops for tensor in op.outputs)
    return starts[0] if starts and are_numbers and all(map(_is_a_zero, starts)) else None


def _is_a_zero(op: Op) -> bool:
    """`torch.tensor(number)` may also bring back a loss that was computed outside torch."""
    call = expression_at(op.place)
    given = call.args if isinstance(call, ast.Call) and op_facts.COPIES_INTO_A_LEAF[op.name] else []
    is_written_out = bool(given) and re.fullmatch(r"\[?0(\.0)?\]?", ast.unparse(given[0]))
    return "zeros" in op.name or bool(is_written_out)


def _with_no_term(recording: Recording, failed: Op, start: Op, needed: Evidence) -> Finding:
    passes = history.finished_passes(recording, failed.id)
    if any(each.user_frame == failed.user_frame for each in passes):
        advice = (
            "Skip such a step, with `if loss.requires_grad:` around its backward call and its "
            "`step()`. Under DDP no rank may skip one, so add `0 * output.sum()` to the loss."
        )
    else:
        advice = "Find why the loop or the branch that adds its terms did not run."
    return Finding(
        KIND,
        "the loss has no graph, since no term was added to the zero that it starts from",
        evidence=(Evidence("starts", start.place, naming.op_name(start), True, start.id), needed),
        fix=Fix(advice, needed.place),
    )


def _copy_among(recording: Recording, taken: list[TensorState], weight: TensorState) -> Op | None:
    """The call that gave one of these tensors the weight's values."""
    storages = {each.storage for each in taken if each.requires_grad} - {weight.storage}
    uses = (op for op, _ in history.uses_of(recording, weight.storage))
    copies = [op for op in uses if op_facts.COPIES_INTO[op.name] or op.name == "clone"]
    return next((op for op in copies[::-1] if any(t.storage in storages for t in op.outputs)), None)


def _unused(
    recording: Recording,
    failure: Failure,
    failed: Op,
    outputs: list[TensorState],
    inputs: list[TensorState],
    needed: Evidence,
) -> Finding:
    ops = Dataflow(recording, outputs, failed.id).ops()
    taken = [tensor for op in ops for tensor in op.inputs]
    used = {tensor.key for tensor in taken if tensor.requires_grad}
    unused = [tensor for tensor in inputs if tensor.key not in used]
    if not (ops and unused):
        return Finding(
            KIND,
            phrases.error_summary(failure),
            evidence=(needed,),
            notes=(phrases.blind_spots(recording),),
            certain=False,
        )
    tensor, name = unused[0], phrases.names_of(recording, unused)
    made = history.producer(recording, tensor, failed.id)
    was_used = any(tensor.is_same_tensor(each) for each in taken)

    def is_related(source: TensorState) -> bool:
        return any(source.storage == each.storage for each in taken)

    if was_used or not tensor.requires_grad:
        late = weights.last_flag_change(recording, tensor, failed.id)
        cause = Evidence("marked", late.place, "too late", True, late.id) if late else None
        message = f"{name} did not require grad when the output was computed"
        advice = "Call `.requires_grad_()` on it before the forward pass."
    elif (
        made
        and any(map(is_related, made.op.inputs))
        and not naming.parameter_name(recording, tensor)
    ):
        cause = Evidence("made", made.op.place, naming.op_name(made.op), True, made.op.id)
        message = f"{name} is a new tensor, which the output was not computed from"
        advice = (
            "Differentiate with respect to the tensor that the forward pass took, and "
            "index or convert the gradient."
        )
    elif copy := _copy_among(recording, taken, tensor):
        cause = Evidence("copied", copy.place, "makes weights of their own", True, copy.id)
        message, advice = f"the output was computed from a copy of {name}", TO_FUNCTIONAL_CALL
    else:
        cause, message = None, f"the output does not depend on {name}"
        advice = "Leave it out of `inputs`, or pass `allow_unused=True`."
    evidence = (cause, needed) if cause else (replace(needed, is_cause=True),)
    return Finding(
        KIND,
        message,
        evidence=evidence,
        fix=Fix(advice, evidence[0].place),
        certain=not recording.evicted,
    )
