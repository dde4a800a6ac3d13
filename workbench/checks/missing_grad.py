"""`detached-graph`: the program fails because a tensor's `.grad` is None.

That is Python's own error, such as "'NoneType' object has no attribute 'data'", or a `GradScaler`'s
"No inf checks were recorded for this optimizer". The None that `grad` returns under `allow_unused`
counts too.

| The tensor | The cause is |
|---|---|
| is cut off from the loss | the call that cut it |
| had its gradient cleared, with no backward call since | the line that cleared it |
| was frozen, or marked with `requires_grad_` only after the forward pass | that line |
| is a view, or is new, as after `w = w - rate * w.grad` under `no_grad` | the line that made it |
| was only asked about by `autograd.grad`, or is not among a backward call's `inputs` | that call |
| never required grad, is not used, or has had no backward call yet | the read |
| is read by a hook, before the pass has filled it | the read |
| is in a scaler's optimizer, and is not used | the line that built the optimizer |

The source has to show that this read gave the None which the failed expression met.
"""

from __future__ import annotations

from dataclasses import replace
from itertools import takewhile
from operator import attrgetter
from typing import NamedTuple

from workbench.analysis import cuts, history, naming, op_facts, weights
from workbench.analysis.dataflow import Dataflow
from workbench.analysis.failed_operands import failed_on_a_result_of, is_what_failed
from workbench.analysis.function_cuts import cuts_by_functions
from workbench.analysis.grad_reads import only_clears
from workbench.analysis.gradient_history import is_fsdps
from workbench.analysis.paths import leaves_under
from workbench.checks.check import Breadth, on_failure
from workbench.checks.support import phrases, remedies
from workbench.record.failures import Failure
from workbench.record.findings import Evidence, Finding, Fix
from workbench.record.frames import Event
from workbench.record.graph import Backward
from workbench.record.messages import has_nothing_to_unscale
from workbench.record.ops import Op
from workbench.record.readings import NoneGradRead
from workbench.record.recording import END_OF_TIME, Recording
from workbench.record.tensors import TensorState
from workbench.record.training import GradEvent

KIND = "detached-graph"
_PASSES_READ = 4
_CLEARED = "cleared"


class _Reason(NamedTuple):
    claim: str
    """It follows the tensor's name."""
    evidence: tuple[Evidence, ...]
    advice: str
    may_be_meant: bool = False
    certain: bool = True

    @property
    def cause(self) -> Evidence | None:
        return next((each for each in self.evidence if each.is_cause), None)


@on_failure(KIND, Breadth.ONE_CAUSE)
def explain(recording: Recording, failure: Failure) -> Finding | None:
    rows = takewhile(lambda row: row.id > failure.id, reversed(recording.readings))
    for row in (each for each in rows if isinstance(each, NoneGradRead)):
        if has_nothing_to_unscale(failure.message):
            if row.read.frame.in_scaler:
                return _of_a_scaler(recording, row)
        elif row.call:
            if failed_on_a_result_of(row.read.stack, failure.stack):
                return _of_a_result(recording, row.tensor, row.call, failure)
        elif is_what_failed(row.read.stack, failure.stack, row.is_latest):
            return _of_a_read(recording, row)
    return None


def _of_a_read(recording: Recording, row: NoneGradRead) -> Finding:
    reason = _why(recording, row.tensor, row)
    is_routine = reason.cause is None or reason.cause.label == _CLEARED
    if is_routine and only_clears(row.read.stack[-1]):
        advice = "Clear it by setting `.grad` to `None`, which also works when it has none."
        evidence = tuple(replace(each, is_cause=False) for each in reason.evidence)
        reason = reason._replace(evidence=evidence, advice=advice)
    elif reason.may_be_meant:
        skip = "If it is not meant to get a gradient, skip it where `.grad is None`."
        reason = reason._replace(advice=f"{reason.advice} {skip}".lstrip())
    read = phrases.line("read", row.read.place, ".grad is None")
    return _finding(recording, row.tensor, reason, "its `.grad` is None", [read])


def _of_a_result(
    recording: Recording, tensor: TensorState, call: Backward, failure: Failure
) -> Finding:
    reason = _missed_by(recording, tensor, [call], None, is_returned=True)
    if reason.may_be_meant:
        zeros = "If it is meant to get none, pass `materialize_grads=True`, which gives zeros."
        reason = reason._replace(advice=f"{reason.advice} {zeros}".lstrip())
    evidence = tuple(each for each in reason.evidence if each.label != "backward")
    rows = [phrases.line("backward", call.place), phrases.line("used", failure.place)]
    outcome = "`grad` returns None for it"
    return _finding(recording, tensor, reason._replace(evidence=evidence), outcome, rows)


def _of_a_scaler(recording: Recording, row: NoneGradRead) -> Finding:
    """None of its optimizer's parameters has a gradient, so one that should speaks for all."""
    holders = (r for r in reversed(recording.optimizers) if _is_among(row.tensor, r.parameters))
    fills = (each for each in reversed(recording.grad_events) if each.action == "filled")
    filled = set(next((each.leaves for each in fills), ()))
    # Another optimizer may hold it too, beside parameters that have gradients.
    idle = (row for row in holders if filled.isdisjoint(p.identity for p in row.parameters))
    optimizer = next(idle, None)
    trainable = [each for each in optimizer.parameters if each.requires_grad] if optimizer else []
    used = (each for each in reversed(trainable) if _last_use(recording, each, row.read.id))
    tensor = next(used, trainable[-1] if trainable else row.tensor)
    reason = _why(recording, tensor, row)
    rows = [phrases.line("stepped", row.read.place, "no parameter has a gradient")]
    if reason.cause and reason.cause.label == _CLEARED:
        advice = "Call `zero_grad()`, `backward()` and `scaler.step()` in that order."
        reason = reason._replace(advice=advice)
    elif not reason.advice:
        advice = (
            "Build the optimizer from the very model that computes the loss. If only some losses "
            "train these weights, step it only after those."
        )
        reason = reason._replace(advice=advice)
        if optimizer and optimizer.built and not _last_use(recording, tensor, row.read.id):
            rows.insert(0, phrases.line("built", optimizer.built.place, "this optimizer holds it"))
    return _finding(recording, tensor, reason, "the scaler has no gradient to check", rows)


def _finding(
    recording: Recording, tensor: TensorState, reason: _Reason, outcome: str, rows: list[Evidence]
) -> Finding:
    """If the reason has no line of its own, the first of `rows` is the cause."""
    if reason.cause is None:
        rows[0] = replace(rows[0], is_cause=True)
    name = naming.short_name(recording, tensor, END_OF_TIME) or f"a {tensor} tensor"
    return Finding(
        KIND,
        f"{name} {reason.claim}, so {outcome}",
        evidence=(*reason.evidence, *rows),
        fix=Fix(reason.advice, (reason.cause or rows[0]).place),
        certain=reason.certain,
    )


def _why(recording: Recording, tensor: TensorState, row: NoneGradRead) -> _Reason:
    read = row.read
    made = history.producer(recording, tensor, read.id)
    flag = weights.last_flag_change(recording, tensor, read.id)
    if not tensor.requires_grad:
        return _without_requires_grad(recording, tensor, made and made.op, flag)
    if row.is_of_a_view:
        advice = (
            "If it is meant as a leaf, shape the values first and call `.requires_grad_()` last. "
            "Otherwise, call `retain_grad()` on it before the backward call."
        )
        return _Reason("is a view, and no leaf", _at("made", made and made.op, "a view"), advice)
    if read.frame.in_backward:
        advice = (
            "Use the gradient that the hook is given. Or read `.grad` in a hook from "
            "`register_post_accumulate_grad_hook`, or once the backward call has returned."
        )
        return _Reason("has not had its gradient from this pass yet", (), advice)
    # A freed tensor may have had its identity.
    made_at = made.op.id if made and made.op.name != "set_data" else 0
    own = (each for each in recording.grad_events if tensor.identity in each.leaves)
    events = [each for each in own if made_at < each.id < read.id]
    clear = next((each for each in reversed(events) if each.action == "cleared"), None)
    passes = [each for each in history.finished_passes(recording, read.id) if each.id > made_at]
    cleared_at = clear.id if clear else 0
    earlier = [each for each in passes if each.id < cleared_at]
    later = passes[len(earlier) :]
    if clear and (fill := _last_fill(recording, tensor, events, earlier)):
        # If the line that filled it has run again, it was this step that left it out.
        has_run_again = any(each.user_frame == fill.user_frame for each in later)
        if not (has_run_again or (later and _last_use(recording, tensor, later[-1].id, clear.id))):
            advice = "Read it after the backward call, and before this line."
            evidence = _at(_CLEARED, clear, "sets .grad to None")
            return _Reason("has had its gradient cleared", evidence, advice)
    if later:
        return _missed_by(recording, tensor, later, flag, cleared_at)
    if made and recording.backwards and _replaces_a_leaf(recording, made.op):
        advice = "Read the old tensor's gradient before this line. The new one has none to clear."
        return _Reason("is a new leaf", _at("made", made.op, "after the last backward"), advice)
    advice = "Call `backward()` on the loss first, with its parentheses."
    if made is None or recording.evicted:
        return _Reason("has been through no recorded backward call", (), advice, certain=False)
    return _Reason("has been through no backward call", (), advice)


def _last_fill(
    recording: Recording, tensor: TensorState, events: list[GradEvent], passes: list[Backward]
) -> Event | None:
    """No event tells of a leaf that is in no model and no optimizer, unless it has been read."""
    fills = (each for each in reversed(events) if each.action in ("filled", "replaced"))
    calls = (each for each in reversed(passes[-_PASSES_READ:]) if not each.is_grad)
    return next(fills, None) or next(
        (c for c in calls if _is_reached(recording, tensor, [c])), None
    )


def _without_requires_grad(
    recording: Recording, tensor: TensorState, made: Op | None, flag: Event | None
) -> _Reason:
    described = weights.described(recording).get(tensor.identity)
    if described and described.tensor.storage == tensor.storage:
        flag = flag or described.switched
    if flag:
        evidence = _at("frozen", flag, "turns requires_grad off")
        advice = "If it should get a gradient, leave `requires_grad` on."
        return _Reason("is frozen", evidence, advice, may_be_meant=True)
    if made and _replaces_a_leaf(recording, made):
        advice = (
            "If this line updates a leaf, write to that in place under `no_grad`, as with "
            "`w -= rate * w.grad`, and then clear its gradient. Otherwise, call "
            "`.requires_grad_()` on the result before the forward pass."
        )
        evidence = _at("made", made, f"{naming.op_name(made)} gives a new tensor")
        return _Reason("is a new tensor that does not require grad", evidence, advice)
    is_a_weight = naming.parameter_name(recording, tensor) is not None
    advice = "If it should get a gradient, call `.requires_grad_()` on it before the forward pass."
    return _Reason("does not require grad", _at("made", made, is_cause=False), advice, is_a_weight)


def _missed_by(
    recording: Recording,
    tensor: TensorState,
    passes: list[Backward],
    flag: Op | None,
    since: int = 0,
    is_returned: bool = False,
) -> _Reason:
    use = _last_use(recording, tensor, passes[-1].id, since)
    after_use = [each for each in passes if use and each.id > use.id][:_PASSES_READ]
    for call in sorted(after_use, key=attrgetter("is_partial")):
        if call.is_partial and _is_reached(recording, tensor, [call]) and not is_returned:
            return _left_out(call, tensor)
        backward = _at("backward", call, is_cause=False)
        flow = Dataflow(recording, call.outputs, call.id)
        found = [*cuts.blocking(flow, [tensor]), *cuts_by_functions(flow, [call], [tensor])]
        if ranked := cuts.ranked(recording, found):
            evidence = (*phrases.cut_evidence(recording, ranked[0]), *backward)
            advice = remedies.for_a_cut(recording, ranked[0], is_only_suspect=False).message
            facts = remedies.is_often_deliberate(ranked[0]), cuts.is_certain(ranked)
            return _Reason("is cut off from the loss", evidence, advice, *facts)
        taken = (each for op in flow.ops() for each in op.inputs if each.is_same_tensor(tensor))
        if flag and any(not each.requires_grad for each in taken):
            return _Reason(
                "did not require grad when the loss was computed",
                (*_at("marked", flag, "too late"), *backward),
                "Call `.requires_grad_()` on it before the forward pass.",
            )
    used = _at("used", use, naming.op_in_module(use) if use else "", is_cause=False)
    evidence = (*used, *_at("backward", passes[-1], is_cause=False))
    is_lost = use is None and recording.evicted and since <= next(iter(recording.ops), 0)
    # FSDP computes with other tensors, and may leave this rank no part of the gradient.
    is_sharded = any(map(is_fsdps, history.latest_ops(recording)))
    if is_lost or is_sharded or _is_reached(recording, tensor, after_use):
        return _Reason("got nothing from the backward call", evidence, "", True, certain=False)
    claim = "leads to no loss" if use else "is not used" + " in this step" * bool(since)
    return _Reason(claim, evidence, "", may_be_meant=True)


def _left_out(call: Backward, tensor: TensorState) -> _Reason:
    if call.is_grad:
        advice = "Use what this call returns, or call `backward()` in its place."
        evidence = _at("backward", call, "returns gradients, and fills no .grad")
        return _Reason("has only been through `grad`", evidence, advice)
    claim = "is not among the `inputs` of the backward call"
    advice = "If it should get a gradient, add it to `inputs`."
    evidence = _at("backward", call, "fills only its inputs")
    return _Reason(claim, evidence, advice, True, certain=not call.asks_for(tensor))


def _at(
    label: str, event: Event | None, detail: str = "", is_cause: bool = True
) -> tuple[Evidence, ...]:
    return (phrases.line(label, event.place, detail, is_cause),) if event else ()


def _is_among(tensor: TensorState, others: list[TensorState]) -> bool:
    return any(map(tensor.is_same_tensor, others))


def _is_reached(recording: Recording, tensor: TensorState, passes: list[Backward]) -> bool:
    leaves = leaves_under(recording, [root for each in passes for root in each.roots])
    return _is_among(recording.as_used(tensor), leaves)


def _last_use(recording: Recording, tensor: TensorState, before: int, since: int = 0) -> Op | None:
    """Initialising, stepping, marking or asking for it is none."""
    used = recording.as_used(tensor)
    uses = (u for u in history.uses_of(recording, used.storage, since) if u.tensor.key == used.key)
    ops = [use.op for use in uses if use.op.id < before and not use.op.optimizer]
    reads = (op for op in reversed(ops) if not op_facts.SETS_REQUIRES_GRAD[op.name])
    return next((op for op in reads if not (history.written_by(op) or op.starts_backward)), None)


def _replaces_a_leaf(recording: Recording, made: Op) -> bool:
    """Its values come from a tensor that requires grad, since the last pass."""
    since = max((each.id for each in history.finished_passes(recording, made.id)), default=0)
    flow = Dataflow(recording, made.inputs, made.id, only_constants=True)
    ops = (op for op in (made, *flow.ops()) if op.id > since)
    return any(each.requires_grad for op in ops for each in op.inputs)
