"""`nonfinite`: a NaN or an infinity reached a loss or a gradient.

It follows a bad value back through the calls that passed it on. At the light level, a step that was
not watched closely is replayed for that, before the optimizer runs. The cause is the forward line
where it was born, in the call itself or in its backward, a line of one of your hooks, or one that
computed the `gradient` given to `backward`. The finding gives the inputs at the first bad element.
What a hook does in NumPy, and all that a pack hook does, is not recorded, so those are suspects.

An infinity that the program asks for, as in `masked_fill(mask, -inf)`, is a mask and no cause: the
call that turns it into NaN is. One that came with the data is a cause. A bad value that reaches no
loss and no gradient is no finding, or a note if `.item()` returns it, or if the program tests for
it and then stops or skips the step. The warm-up passes of `make_graphed_callables` start from
`torch.empty`, and are not judged.

A step that `GradScaler` skips is no finding, until skips have lowered its scale a thousandfold and
below 1. A NaN in one step of a hundred does that, and the gradients then underflow. Ten skips in a
row at the same scale are a finding too, as when each step makes a new scaler. A skipped step is
an error at once if it has spoiled a BatchNorm's running statistics.

After one finding, no other is made until the gradients are finite again. Weights that it may have
spread to by then get a note. Weights that an earlier run has left non-finite get a finding with no
cause, which says to re-initialise them. Where the inputs are gone that a replay would need, the
finding lists the calls that could have made it, such as those that last updated a weight or a
running average.

A sampler or a line search tries points that may be out of range, and rejects those. So what reaches
only a library's call of `grad` waits for evidence, and becomes a note if that call is finite again.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Hashable, Iterator, Mapping
from dataclasses import replace
from functools import partial
from typing import NamedTuple

from workbench.analysis import cuts, history, naming, op_facts, weights
from workbench.analysis.dataflow import Dataflow
from workbench.analysis.gradient_edits import edit_before, suspect_hooks
from workbench.analysis.nonfinite import (
    Onset,
    Origin,
    Origins,
    averages_nothing,
    has_unread_results,
    may_leave_its_domain,
    nonfinite_literals,
)
from workbench.analysis.paths import leaves_under, reachable_from
from workbench.analysis.steps import is_a_warm_up
from workbench.checks.check import Breadth, Check, on
from workbench.checks.support import phrases
from workbench.checks.support.remedies import guarding_the_input, on_condition, remedy_for
from workbench.record import messages
from workbench.record.failures import Failure
from workbench.record.findings import Evidence, Finding, Fix
from workbench.record.frames import Event
from workbench.record.graph import Backward, Node
from workbench.record.log import Log
from workbench.record.ops import COMPILED_REGION, Op
from workbench.record.readings import (
    CellStart,
    LossScale,
    NonfiniteEndpoint,
    NonfiniteGradient,
    NonfiniteNumber,
    NonfiniteResult,
    Replayed,
    SavedTensorsHooksEntered,
    Spike,
)
from workbench.record.recording import Recording
from workbench.record.tensors import TensorState
from workbench.record.training import GradientState, Step

KIND = "nonfinite"
_FALL_ALLOWED, _SKIPS_ALLOWED, _SUSPECTS_SHOWN = 1000, 10, 3


class _Scales(NamedTuple):
    """Of a scaler that has skipped its step."""

    latest: float
    fallen_from: float | None = None
    """None if it stays where it is."""


class _Case(NamedTuple):
    origin: Origin | None
    """None if it came in only as the ranks reduced their gradients."""
    watched_since: int
    backward: Backward | None = None
    """None if an op refused it before any backward pass."""
    is_in_loss: bool = False
    leaves: tuple[TensorState, ...] = ()
    scales: _Scales | None = None
    problem: str = ""
    """Why the replay that showed it falls short."""
    has_diverged: bool = False
    by_op: Mapping[int, Origin] | None = None
    read: Op | None = None
    """The call that made a Python number of it, if that is all that it has reached."""
    normalisation: Op | None = None
    """The first call that took it into running statistics."""
    asserted_by: Op | None = None
    """The call whose kernel refused it, on a device."""


class _Unexplained(NamedTuple):
    """Some gradients are not finite, and no node was seen to send that."""

    backward: Backward
    leaves: tuple[TensorState, ...]
    problem: str
    in_a_hook: Origin | None
    pack_hook: Event | None


class Nonfinite(Check):
    kind, breadth = KIND, Breadth.SEEN_COMING

    def start(self) -> None:
        self._origins = Origins()
        self._endpoints: list[tuple[NonfiniteEndpoint, Origin | None]] = []
        self._scale: float | None = None
        self._highest_scale, self._watched_since = 0.0, 0
        self._skipped_at: deque[float] = deque(maxlen=_SKIPS_ALLOWED)
        """The scales of the latest steps, as long as each was skipped."""
        self._is_skipping = False
        self._ongoing: Hashable = None
        """The finding since which no pass has been finite. What follows from it is nothing new."""
        self._spoiled: dict[int, TensorState] = {}
        """The weights whose gradients a finding has spoiled. Each keeps its storage's id unique."""
        self._began_at = self._spoiled_before = 0
        """The passes of this cell's latest finding, and of the one before that."""
        self._replayed: Replayed | None = None
        self._interrupted: _Case | None = None
        """Of the latest pass, if it failed."""
        self._notes: set[Hashable] = set()
        self._has_diverged = False
        self._normalisation: Op | None = None
        self._trial: tuple[Hashable, Finding] | None = None
        """Of a library's call of `grad`, with the user's expression that led to that."""

    def may_withdraw(self, key: Hashable) -> bool:
        return key == (self, "trial")

    @on(CellStart)
    def on_cell_start(self, row: CellStart) -> None:
        self._ongoing, self._watched_since, self._has_diverged = None, row.id, False
        self._spoiled.clear()
        self._began_at, self._origins.pack_hook = 0, None

    @on(SavedTensorsHooksEntered)
    def on_hooks_entered(self, row: SavedTensorsHooksEntered) -> None:
        self._origins.pack_hook = row.pack_hook

    @on(LossScale)
    def on_scale(self, row: LossScale) -> None:
        if row.scale is None and self._scale is not None and self._is_skipping:
            self._skipped_at.append(self._scale)
            self._is_skipping = False
        self._scale, self._highest_scale = row.scale, max(self._highest_scale, row.scale or 0)

    @on(Replayed)
    def on_replayed(self, row: Replayed) -> None:
        self._replayed = row
        if self._interrupted and self._interrupted.backward and not self._interrupted.origin:
            self._end_pass(self._interrupted.backward)
            self._replayed = row  # It may have been of a later forward pass.

    @on(Spike)
    def on_spike(self, spike: Spike) -> None:
        """Weights that have diverged end in a NaN, whichever op it is that overflows first."""
        if spike.is_of_the_weights:
            self._has_diverged = True

    @on(NonfiniteNumber)
    def on_number(self, number: NonfiniteNumber) -> None:
        origin = self._origins.of_tensor(number.op.inputs[0])
        if self._ongoing or (origin and origin.onset is Onset.MASK):
            return
        unknown = Origin(Onset.ARRIVED, number.value, number.op, arrived_in=number.op.inputs[0])
        case = _Case(origin or unknown, self._watched_since, problem=self._problem, read=number.op)
        case, self._normalisation = case._replace(normalisation=self._normalisation), None
        self._notes.add(key := (self, "read", number.op.user_frame, bool(case.normalisation)))
        self.findings.report(key, partial(_explain, case))

    @property
    def _problem(self) -> str:
        return self._replayed.problem if self._replayed else ""

    @on(NonfiniteResult)
    def on_result(self, row: NonfiniteResult) -> None:
        self._origins.add_result(row)
        is_spoiling = history.statistics_updated_by(row.op) and row.value
        if is_spoiling and self._origins.of_tensor(row.op.inputs[0]):
            self._normalisation = self._normalisation or row.op

    @on(NonfiniteGradient)
    def on_gradient(self, row: NonfiniteGradient) -> None:
        self._origins.add_gradient(row)

    @on(NonfiniteEndpoint)
    def on_endpoint(self, row: NonfiniteEndpoint) -> None:
        origins = self._origins
        if row.where == "loss" and row.tensor:
            unknown = Origin(Onset.ARRIVED, row.value, row.op, arrived_in=row.tensor)
            origin = origins.of_tensor(row.tensor) or unknown
            # A masked tensor whose gradient is asked for is no loss.
            origins.in_loss = origins.in_loss or (None if origin.onset is Onset.MASK else origin)
        elif row.where == "given":
            origins.add_starting_gradient(row)
        elif row.where == "leaf":
            self._endpoints.append((row, origins.by_receiving_node.get(row.node or 0)))
        else:
            self._endpoints.append(
                (row, origins.latest_gradient if row.where == "returned" else None)
            )

    @on(Backward)
    def on_backward(self, backward: Backward) -> None:
        if backward.has_ended and not backward.is_nested:
            self._end_pass(backward)
        elif not backward.is_nested:
            self._interrupted = None

    def _end_pass(self, backward: Backward) -> None:
        origins = self._origins
        if backward.finished:
            if not is_a_warm_up(self.log, backward):
                self._conclude(backward)
        else:
            origin, is_in_loss = origins.in_loss or origins.latest_gradient, bool(origins.in_loss)
            case = _Case(origin, self._watched_since, backward, is_in_loss, problem=self._problem)
            self._interrupted = case._replace(by_op=origins.by_op())
        self._endpoints, self._replayed, self._normalisation = [], None, None
        origins.end_pass()

    def _conclude(self, backward: Backward) -> None:
        in_loss, scale = self._origins.in_loss, self._scale
        origin = in_loss or next((each for _, each in self._endpoints if each), None)
        rows = [row for row, own in self._endpoints if (own if origin else row.where == "reduced")]
        leaves, problem = tuple(row.tensor for row in rows if row.tensor), self._problem
        if origin and self._replayed and problem:  # The replay may not have come to them all.
            leaves = self._replayed.leaves or leaves
        # That was read as it ran, so it holds where a replay shows nothing or falls short.
        beyond_replay = self._origins.beyond_replay
        if beyond_replay and not in_loss and (origin is None or problem):
            spoiled = _with_nonfinite_gradients(self.log, backward)
            if spoiled or any(row.where == "returned" for row, _ in self._endpoints):
                origin, leaves, problem = beyond_replay, spoiled, ""
        if scale is not None and in_loss and not self._is_left_to_the_scaler(backward, in_loss):
            scale = None
        if origin or leaves:
            self._is_skipping = scale is not None
            scales = None if scale is None else self._scales_if_beyond_help(scale)
            if scale is None or scales:
                facts = bool(in_loss), leaves, scales, problem, self._has_diverged
                by_op = self._origins.by_op()
                self._report(backward, _Case(origin, self._watched_since, backward, *facts, by_op))
        elif scale is None and (spoiled := self._spoiled_unseen()):
            key, origins = (self, "unexplained"), self._origins
            self._begin(key, backward)
            if self._ongoing == key:
                known = backward, spoiled, problem, origins.in_a_hook, origins.pack_hook
                self.findings.report(key, partial(_unexplained, _Unexplained(*known)))
        else:
            self._after_a_finite_pass(backward)

    def _scales_if_beyond_help(self, scale: float) -> _Scales | None:
        """Below a scale of 1, scaling is not what makes the gradients overflow."""
        if scale < 1 and scale * _FALL_ALLOWED <= self._highest_scale:
            return _Scales(scale, self._highest_scale)
        return _Scales(scale) if self._skipped_at.count(scale) == _SKIPS_ALLOWED else None

    def _spoiled_unseen(self) -> tuple[TensorState, ...]:
        filled = (row.tensor for row, _ in self._endpoints if row.where == "filled")
        return self._replayed.leaves if self._replayed else tuple(filter(None, filled))

    def _after_a_finite_pass(self, backward: Backward) -> None:
        # Where passes add up, a finite one leaves the gradients as bad as they were.
        may_be_over = (self._ongoing or self._skipped_at) and not backward.is_partial
        if may_be_over and not _with_nonfinite_gradients(self.log, backward):
            self._ongoing = None
            self._skipped_at.clear()
        if self._trial and self._trial[0] == backward.user_frame:
            self._leave_behind(self._trial[1])

    def _report(self, backward: Backward, case: _Case) -> None:
        origin = case.origin
        key = (self, origin.op and origin.op.user_frame) if origin else (self, "reduced")
        if origin and origin.arrived_in and origin.arrived_in.storage in self._spoiled:
            return  # Another model's pass was finite in between, but this one is still ruined.
        if self._scale is not None:
            case = case._replace(normalisation=self._normalisation)
        if not self._ongoing and _may_be_a_trial(backward):
            self.findings.report((self, "trial"), partial(self._explain_trial, backward, case))
            return
        self._begin(key, backward)
        while self._notes:
            self.findings.withdraw(self._notes.pop())
        if key == self._ongoing:
            self.findings.report(key, partial(_explain_after, self._spoiled_before, case))

    def _begin(self, key: Hashable, backward: Backward) -> None:
        if not self._ongoing:
            self._ongoing, self._spoiled_before, self._began_at = key, self._began_at, backward.id
        self._spoiled |= {t.storage: t for t in _with_nonfinite_gradients(self.log, backward)}

    def _is_left_to_the_scaler(self, backward: Backward, in_loss: Origin) -> bool:
        """A scaler looks only at the gradients, and a NaN in the loss need not spoil those."""
        if self._normalisation:
            return False
        is_skipped = self._endpoints or _with_nonfinite_gradients(self.log, backward)
        return bool(is_skipped or (in_loss.op and in_loss.op.frame.in_scaler))

    def _explain_trial(self, backward: Backward, case: _Case, recording: Recording) -> Finding:
        self._trial = backward.user_frame, _explain(case, recording)
        return self._trial[1]

    def _leave_behind(self, finding: Finding) -> None:
        note = "The same call was finite again later, as when a sampler rejects a point."
        finding = replace(finding, notes=(*finding.notes, note), severity="note")
        self._trial = None
        self.findings.withdraw((self, "trial"))
        self.findings.report((self, "left behind"), lambda _recording: finding)

    def explain_failure(self, recording: Recording, failure: Failure) -> Finding | None:
        """For an error that complains of the values which it was given."""
        if self._ongoing:
            return None
        if failure.is_of_a_kernel:
            return self._explain_assertion(recording, failure)
        if not messages.is_about_nonfinite(failure.message):
            return None
        case = self._interrupted
        if case and case.backward and messages.is_anomaly(failure.message):
            if case.origin is None:  # Its rows were still on a device.
                self._end_pass(case.backward)
            case = self._interrupted or case
            return _explain(case, recording) if case.origin else None
        ops = [failure.op] if failure.op else []
        if failure.is_from_a_distribution:
            latest = recording.op_rows[-history.OPS_OF_A_VALIDATION :]
            ops = [op for op in latest if op.frame.library_file]
        for origin in (self._origins.of_tensor(each) for op in ops[::-1] for each in op.inputs):
            if origin and origin.onset is not Onset.MASK:
                return _explain(
                    _Case(origin, self._watched_since, problem=self._problem), recording
                )
        return None

    def _explain_assertion(self, recording: Recording, failure: Failure) -> Finding | None:
        """The error comes from some later call, and does not say what was asserted."""
        if not messages.is_a_kernels_assertion(failure.device_error or failure.message):
            return None
        ops = history.that_may_have_failed(recording, failure)
        for op in (each for each in ops if op_facts.TAKES_PROBABILITIES[each.name]):
            given = op.inputs[0]
            # A part of a tensor need not have its NaN.
            origin = (
                self._origins.of_tensor(given) if given.nbytes >= given.storage_nbytes else None
            )
            if origin and origin.onset is not Onset.MASK and given.device != "cpu":
                case = _Case(origin, self._watched_since, problem=self._problem, asserted_by=op)
                return _explain(case, recording)
        return None


def _with_nonfinite_gradients(log: Log, backward: Backward) -> tuple[TensorState, ...]:
    return tuple(
        leaf.tensor
        for row in log.norms.since(backward.id)
        for leaf, gradient in zip(row.leaves, row.gradients, strict=True)
        if gradient.state is GradientState.NONFINITE
    )


def _may_be_a_trial(backward: Backward) -> bool:
    """A library asks for a gradient that fills no `.grad`, and that no loss can be built on."""
    return backward.is_grad and not backward.create_graph and cuts.are_in_one_library_call(backward)


def _explain_after(earlier: int, case: _Case, recording: Recording) -> Finding:
    """A gradient that the program keeps or hands on can spoil weights some passes later."""
    finding, origin = _explain(case, recording), case.origin
    if not (earlier and origin):
        return finding
    if (tensor := (origin.mask or origin).arrived_in or _never_read(recording, origin)) is None:
        return finding
    ops = weights.producers_of(recording, naming.leaf_behind(recording, tensor) or tensor)
    is_stepped = any(op.optimizer for op in ops) or history.last_step_of(recording, tensor)
    is_trained = is_stepped or _is_trained(recording, tensor)
    if not is_trained or (ops and ops[0].id > earlier and not ops[0].writes):
        return finding
    fix = Fix("Mend the earlier NaN first: it has most likely spread to here.", None)
    return replace(finding, fix=fix, notes=(), severity="note", certain=False)


def _explain(case: _Case, recording: Recording) -> Finding:
    finding = _where_it_began(case, recording)
    if case.problem:
        note = f"This step was replayed to find that, and the replay falls short: {case.problem}."
        finding = replace(finding, notes=(*finding.notes, note), certain=False)
    if case.scales and case.scales.fallen_from is None and finding.fix:
        finding = _with_a_stuck_scale(finding, finding.fix, case)
    if case.has_diverged:
        finding = replace(finding, notes=(*finding.notes, "The weights had diverged before that."))
    if op := case.normalisation:
        note = (
            f"It also went into the running statistics of {naming.op_name(op)}"
            f"{naming.in_module(op)}, which skipping the step does not put back. Eval mode will "
            "give NaN until they are reset or loaded again."
        )
        finding = replace(finding, notes=(*finding.notes, note))
    is_a_note = case.has_diverged or (case.read and not case.normalisation)
    return replace(finding, severity="note") if is_a_note else finding


def _with_a_stuck_scale(finding: Finding, fix: Fix, case: _Case) -> Finding:
    assert case.scales is not None
    note = f"GradScaler skips every step, and its scale stays at {case.scales.latest:g}."
    if not case.is_in_loss:  # The scale may be all that is wrong.
        lead = (
            "Make the GradScaler once, before the loop, and give `update()` no scale. If this line "
            "still makes that value"
        )
        fix = on_condition(fix, lead)
    return replace(finding, fix=fix, notes=(*finding.notes, note))


def _unexplained(case: _Unexplained, recording: Recording) -> Finding:
    suspects: dict[str, tuple[Evidence, str]] = {}
    for row, advice in _suspects_in_a_pass(recording, case):
        suspects.setdefault(str(row.place), (row, advice))
    rows = [row for row, _ in suspects.values()]
    if case.problem:
        note = f"A replay of this step did not show where that began: {case.problem}."
        advice = f"To watch every step as it runs, {phrases.RERUN}."
    else:
        note = "No node was seen to send that, so a hook or an earlier pass most likely did."
        advice = "Check what has written to that gradient since it was last cleared."
    return Finding(
        KIND,
        f"the gradient of {phrases.names_of(recording, case.leaves)} is not finite",
        evidence=(*rows, Evidence("backward", case.backward.place)),
        fix=Fix(next((own for _, own in suspects.values()), advice), None),
        notes=(note,),
        certain=False,
        follows_a_peer=True,
    )


def _suspects_in_a_pass(recording: Recording, case: _Unexplained) -> Iterator[tuple[Evidence, str]]:
    """Each with its advice, likeliest first."""
    backward, leaf = case.backward, case.leaves[0]
    if (region := _compiled_before(recording, backward, case.leaves)) and region.op:
        row = Evidence("suspect", region.place, "the backward of compiled code", event=region.id)
        yield row, f"Check that code first. {remedy_for(region.op, 'nan', is_in_backward=True)}"
    if edit := edit_before(recording, leaf, backward.id, may_leave_its_domain):
        row = Evidence("suspect", edit.place, "changes that gradient between two passes")
        yield row, _KEEP_ZERO_FINITE
    made, pack_hook = case.in_a_hook, case.pack_hook
    if made and made.op and (may_leave_its_domain(made.op) or not pack_hook):
        detail = f"{naming.op_name(made.op)} in a hook gave {made.value}"
        remedy = remedy_for(made.op, made.value, is_in_backward=False) if made.is_computed else ""
        row = Evidence("suspect", made.op.place, detail, event=made.op.id)
        yield row, f"Check whether that goes into a gradient. {remedy}".strip()
    if pack_hook:
        yield Evidence("suspect", pack_hook.place, "packs saved tensors"), _PACK_FINITE
    advice = "Check that each such hook gives a finite gradient, also when it is given zeros."
    for row in suspect_hooks(recording, backward, may_leave_its_domain):
        yield row, advice
    if leaf.dtype == "float16":
        row = Evidence("suspect", backward.place, "adds up that gradient in float16")
        yield row, "Keep the weight in float32, or divide the loss by the number of passes."


def _compiled_before(
    recording: Recording, backward: Backward, spoiled: tuple[TensorState, ...]
) -> Node | None:
    """Of the compiled regions that sent these leaves their gradient, the first to run."""
    identities = {each.identity for each in spoiled}
    nodes = map(recording.nodes.get, sorted(reachable_from(recording, backward.roots)))
    regions = [node for node in nodes if node and node.op and node.op.name == COMPILED_REGION]
    for region in reversed(regions):
        own = [each.outputs[0] for each in region.leaves] or leaves_under(recording, [region.id])
        if any(each.identity in identities for each in own):
            return region
    return None


def _where_it_began(case: _Case, recording: Recording) -> Finding:
    if (origin := case.origin) is None:
        return _reduced(recording, case)
    while earlier := _before_unread_calls(recording, case, origin):
        origin = earlier
    if origin is not case.origin:
        finding = _where_it_began(case._replace(origin=origin), recording)
        note = "On its way it went through calls whose values were not read."
        return replace(finding, notes=(*finding.notes, note), certain=False)
    if origin.onset is Onset.ARRIVED:
        return _arrived(recording, case, origin)
    unread = _never_read(recording, origin)
    if unread and origin.op and not may_leave_its_domain(origin.op):
        arrival = replace(origin, onset=Onset.ARRIVED, arrived_in=unread)
        return _where_it_began(case._replace(origin=arrival), recording)
    if origin.onset is Onset.PACKED:
        return _packed(recording, case, origin)
    if (mask := origin.mask) and not _is_a_mask(recording, mask, origin):
        return _arrived_as_infinity(recording, case, mask, origin)
    op, node, value = origin.op, origin.node, origin.value
    stage = "the backward of " if node else ""
    while node and node.derived_from:
        op, node, stage = node.derived_from.op, node.derived_from, "a higher derivative of "
    call = naming.op_name(op).removesuffix(".apply") if op else node.name if node else "a call"
    place, is_handed = op.place if op else None, origin.onset is Onset.HANDED_TO_BACKWARD
    if is_handed:
        message = f"the gradient that came to {call} was {value} already"
        fix = Fix(
            "Check the hooks on its result, and that its gradients' sum fits the dtype.", place
        )
    else:
        where = " in a hook" if op and op.is_in_a_hook else naming.in_module(op)
        message = f"{stage}{call}{where} made {value}"
        is_mask = origin.onset is Onset.COMPUTED_FROM_MASK
        fix = Fix(remedy_for(op, value, node is not None, is_mask), place)
        if op and node and node is origin.node and not (case.is_in_loss or case.has_diverged):
            fix = replace(fix, rewrite=guarding_the_input(recording, op))
    event = node.id if node else op.id if op else None
    notes = (
        [f"It is {value}{' in' if ' elements' in origin.sample else ':'} {origin.sample}."]
        if origin.sample
        else []
    )
    if (node or (op and op.is_in_a_hook)) and not case.is_in_loss:
        notes.append("The loss itself was finite.")
    if unread:
        notes.append(f"Its {unread} input was never read, and may have held that already.")
    if hook := origin.pack_hook:
        notes.append(f"The pack hook at {hook.place} may have changed the tensors that it saved.")
    return Finding(
        KIND,
        f"{message}, which reached {_destination(recording, case)}",
        evidence=(
            Evidence("born", place, node.name if node else _call_text(op), True, event),
            *_end(recording, case),
        ),
        node=node or _node_of(recording, op),
        fix=fix,
        notes=(*notes, *_scaler_note(case)),
        certain=op is not None and not (is_handed or unread or hook),
    )


def _packed(recording: Recording, case: _Case, origin: Origin) -> Finding:
    node, hook = origin.node, origin.pack_hook
    assert node is not None and hook is not None
    return Finding(
        KIND,
        f"what {naming.node_in_module(node)} saved was not finite when it was unpacked, which "
        f"reached {_destination(recording, case)}",
        evidence=(
            Evidence("packed", hook.place, "the pack hook", True),
            Evidence("saved", node.place, node.name, event=node.id),
            *_end(recording, case),
        ),
        node=node,
        fix=Fix(_PACK_FINITE, hook.place),
        notes=("Its calls are not recorded, and the forward pass was finite.", *_scaler_note(case)),
        certain=False,
    )


def _never_read(recording: Recording, origin: Origin) -> TensorState | None:
    """An input that is gone, and that came from outside, from an optimizer or from a kernel."""
    op = origin.op
    if op is None or op.is_in_a_hook:  # Its gradient was read as a node sent it.
        return None
    # Such a call makes a NaN of finite values only if they overflow inside it.
    is_unlikely = origin.value == "nan" and not may_leave_its_domain(op)
    for tensor in origin.unread:
        writers = [w for w, _ in history.writes_to(recording, tensor.storage) if w.id < op.id]
        if writers and writers[-1].optimizer and not may_leave_its_domain(op):
            return tensor
        makers = map(recording.ops.__getitem__, recording.producers.get(tensor.storage, ()))
        made = [each for each in makers if each.id < op.id and tensor.storage in each.new_storages]
        # A Function's result is read only if a call inside it has made that.
        is_unread = made and (has_unread_results(made[-1]) or made[-1].name.endswith(".apply"))
        if is_unread and not writers:
            return tensor
        # A kernel or a collective may have filled it after it was read.
        may_be_filled = made and (made[-1].in_function or op_facts.HOLDS_NO_DATA[made[-1].name])
        is_impossible = op_facts.CANNOT_MAKE_A_NAN[op.name]
        if is_unlikely and may_be_filled and (is_impossible or made[-1].in_function):
            return tensor
        # Backward adds to a `.grad` that was zeroed before it, and makes no call for that.
        is_written = writers and writers[-1].id > history.last_full_pass(recording, op.id)
        if tensor.is_floating and not (is_written or made or tensor.requires_grad):
            return tensor
    return None


def _is_a_mask(recording: Recording, infinity: Origin, spoiled: Origin) -> bool:
    """The program wrote the infinity out, or it is used as masks are: as -inf, in a softmax."""
    first, last, tensor = infinity.op, spoiled.op, infinity.arrived_in
    assert first is not None and last is not None
    if infinity.onset is not Onset.MASK:
        return True
    makers = [first]
    if tensor is not None:
        makers = Dataflow(recording, [tensor], first.id, only_constants=True).ops()
        makers += weights.producers_of(recording, tensor)
    if any(nonfinite_literals(op) and not _scales_a_graph(op) for op in makers):
        return True
    if infinity.value != "-inf":
        return False
    users = (*Dataflow(recording, last.inputs, last.id).ops(), last)
    return any(op.id >= first.id and op_facts.NORMALISES[op.name] for op in users)


def _scales_a_graph(op: Op) -> bool:
    """By an infinite factor, which the program has computed outside torch."""
    return "mul" in op.name and any(each.requires_grad for each in op.inputs)


def _arrived_as_infinity(
    recording: Recording, case: _Case, infinity: Origin, spoiled: Origin
) -> Finding:
    op, tensor = spoiled.op, infinity.arrived_in
    assert op is not None
    if tensor is not None:  # A replay may have given today's values to an earlier step's call.
        uses = [use.op for use in history.uses_of(recording, tensor.storage) if use.op.id <= op.id]
        infinity = replace(infinity, op=uses[-1] if uses else infinity.op)
    finding = _arrived(recording, case, infinity)
    if finding.fix is None or finding.fix.message not in (_CLEAN_THE_DATA, _CHECK_THE_NUMBER):
        return finding
    note = (
        f"If it is meant as a mask, look at {naming.op_name(op)} at {op.place}, where it stops "
        "being one."
    )
    return replace(finding, notes=(*finding.notes, note), certain=False)


def _before_unread_calls(recording: Recording, case: _Case, arrival: Origin) -> Origin | None:
    """The graph leads back through TorchScript, `vmap` or a kernel, where the calls do not."""
    user, tensor, nodes = arrival.op, arrival.arrived_in, recording.nodes
    if arrival.onset is not Onset.ARRIVED:
        return None
    if not (case.by_op and user and tensor and (tensor.requires_grad or user.in_function)):
        return None
    call = history.function_around(recording, user) or user
    own = (node for node in nodes.values() if node.op_id == call.id)
    given = filter(None, (nodes.get(parent) for node in own for parent in node.parents))
    makers = [
        node.id
        for node in given
        if call is not user
        or not node.outputs
        or any(each.storage == tensor.storage for each in node.outputs)
    ]
    for key in sorted(reachable_from(recording, makers), reverse=True):
        origin = case.by_op.get(nodes[key].op_id or 0) if key in nodes else None
        if origin and origin.op and origin.op.id < call.id:
            return origin
    return None


def _reduced(recording: Recording, case: _Case) -> Finding:
    return Finding(
        KIND,
        f"{_destination(recording, case)} is not finite, though this rank's own share was",
        evidence=tuple(_end(recording, case)),
        fix=Fix(phrases.FROM_ANOTHER_RANK, None),
        certain=False,
        follows_a_peer=True,
    )


def _node_of(recording: Recording, op: Op | None) -> Node | None:
    made = [key for key, row in recording.nodes.items() if op and row.op_id == op.id]
    return recording.nodes[made[-1]] if made else None


def _call_text(op: Op | None) -> str:
    if op is None:
        return ""
    numbers = [f", with {value:g}" for _, value in op.arguments if isinstance(value, float)]
    return (
        naming.op_name(op)
        + "".join(f", {output}" for output in op.outputs[:1])
        + "".join(numbers[:1])
    )


class _Source(NamedTuple):
    """What most likely put a bad value into a tensor."""

    rows: list[Evidence]
    fix: Fix
    doubts: tuple[str, ...] = ()
    is_certain: bool = False


def _arrived(recording: Recording, case: _Case, origin: Origin) -> Finding:
    """No watched call computed it."""
    op, tensor, value = origin.op, origin.arrived_in, origin.value
    assert op is not None
    reached, end = _destination(recording, case), _end(recording, case)
    if tensor is None:
        is_a_number = op.inputs and nonfinite_literals(op)
        return Finding(
            KIND,
            f"{naming.op_name(op)} brought in {value}, which reached {reached}",
            evidence=(Evidence("born", op.place, _call_text(op), True, op.id), *end),
            fix=Fix(_CHECK_THE_NUMBER if is_a_number else _CLEAN_THE_DATA, op.place),
            notes=tuple(_scaler_note(case)),
        )
    name = naming.tensor_name(recording, tensor, op.id)
    writers = [each for each, _ in history.writes_to(recording, tensor.storage) if each.id <= op.id]
    chain = history.view_chain(recording, tensor, op.id)
    maker = chain[-1].op if chain else None
    is_uninitialised = maker is not None and "empty" in maker.name and not writers
    touched_at = max((each.id for each in (*writers, maker) if each), default=0)
    since = case.watched_since
    was_finite = any(since < moment < op.id for moment in recording.backwards)
    is_old = op.id < since or (touched_at < since and not was_finite)
    was_an_update = op.id < since and not op.grad_enabled
    if is_old and not is_uninitialised and (was_an_update or _is_trained(recording, tensor)):
        return Finding(
            KIND,
            f"{name} held {value} before this cell or trace first used it",
            evidence=(_first_seen(op), *end),
            fix=Fix(
                "Re-initialise the model and its optimizer, or load a finite checkpoint of both.",
                None,
            ),
            notes=(f"It reached {reached}. An earlier run most likely left it there.",),
            certain=False,
            follows_a_peer=True,
        )
    step, updates = _updates_before(recording, tensor, op)
    suspects = _suspects_in_updates(recording, tensor, updates)
    if step and not is_old and (tensor.dtype == "float16" or not suspects):
        source = _from_a_step(recording, tensor, step)
    elif maker and is_uninitialised:
        source = _from_empty(recording, maker, op)
    elif updates and not is_old:
        source = _from_updates(updates[-1], suspects, step, op)
    else:
        suspects = suspects if updates else _suspects_behind(recording, tensor, op.id)
        source = _from_unread_calls(recording, tensor, suspects, op)
    held, doubts = f"holds {value}", source.doubts
    if tensor in origin.unread:
        held = f"most likely brought in {value}"
        doubts += (f"It was gone before it was read, so {naming.op_name(op)} may have made that.",)
    return Finding(
        KIND,
        f"{name} {held}, which reached {reached}",
        evidence=(*source.rows, *end),
        fix=source.fix,
        notes=(*doubts, *_scaler_note(case)),
        certain=source.is_certain and not doubts,
        follows_a_peer=tensor.requires_grad and not source.is_certain,
    )


def _first_seen(use: Op, is_cause: bool = False) -> Evidence:
    return Evidence("first seen", use.place, f"given to {naming.op_name(use)}", is_cause, use.id)


def _step_name(step: Op | Step) -> str:
    return f"{step.optimizer}.step" if isinstance(step, Op) else phrases.step_name(step)


def _from_a_step(recording: Recording, weight: TensorState, step: Op | Step) -> _Source:
    written = Evidence("written", step.place, _step_name(step), True, step.id)
    advice = "Check the learning rate, and that any `eps` of the optimizer's is above 0."
    if weight.dtype == "float16":
        advice = (
            "Keep what the optimizer trains in float32, and cast it where it is used, or use "
            "autocast. In float16 an `eps` of 1e-8 is 0, as is the square of a small gradient."
        )
    elif edit := edit_before(recording, weight, step.id, may_leave_its_domain):
        changed = phrases.line("changed", edit.place, "its gradient, after backward", True)
        doubt = "Too high a rate, or an `eps` of 0 in the optimizer, could also have made it."
        rows = [changed, replace(written, is_cause=False)]
        return _Source(rows, Fix(_KEEP_ZERO_FINITE, edit.place), (doubt,))
    doubt = "Its gradient or the optimizer's state may have had it already."
    return _Source([written], Fix(advice, step.place), (doubt,))


def _from_empty(recording: Recording, maker: Op, use: Op) -> _Source:
    if (apply := history.function_around(recording, maker)) is None:
        made = Evidence("made", maker.place, "never initialised", True, maker.id)
        fix = Fix("Initialise it: `torch.empty` leaves whatever was in the memory.", maker.place)
        return _Source([made, _first_seen(use)], fix, is_certain=True)
    function = naming.op_name(apply).removesuffix(".apply")
    rows = [
        Evidence("born", apply.place, f"{function}'s forward", True, apply.id),
        Evidence("made", maker.place, "no torch call fills it", event=maker.id),
    ]
    advice = (
        f"Check that {function}'s kernel writes every element of it, and that its inputs are "
        "finite and in the range where it is."
    )
    return _Source(rows, Fix(advice, apply.place))


def _from_updates(latest: Op, suspects: list[Op], step: Op | Step | None, use: Op) -> _Source:
    written = Evidence("written", latest.place, naming.op_name(latest), not suspects, latest.id)
    is_data = not any(each.requires_grad for each in latest.outputs)
    doubts = ["Its values were not read as it was written."]
    if step:
        doubts.append(f"{_step_name(step)}, at {step.place}, could also have made it.")
    if not suspects:
        advice = "Check what this line writes, and where that came from."
        fix = Fix(f"{advice} {_CLEAN_THE_DATA}" if is_data else advice, latest.place)
        return _Source([written, _first_seen(use)], fix, tuple(doubts))
    first = suspects[0]
    rows = [Evidence("suspect", op.place, _call_text(op), op is first, op.id) for op in suspects]
    if all(str(op.place) != str(latest.place) for op in suspects):
        rows.append(written)
    fix = Fix(_checking_first(first, is_data), first.place)
    return _Source([*rows, _first_seen(use)], fix, tuple(doubts))


def _from_unread_calls(
    recording: Recording, tensor: TensorState, suspects: list[Op], use: Op
) -> _Source:
    rows = [Evidence("suspect", op.place, _call_text(op), event=op.id) for op in suspects]
    if suspects:
        advice = _checking_first(suspects[0], may_be_data=True)
        doubt = "Its values were not read as it was computed, and its inputs are gone."
    elif tensor.requires_grad and not _is_trained(recording, tensor):
        advice = "Check the code that computed it, and what that code was given."
        doubt = "It has a graph, but its values were not read as it was computed."
    else:
        advice = _CLEAN_THE_DATA
        doubt = "No watched call put it there: it came from outside torch, or before this step."
    return _Source([*rows, _first_seen(use, is_cause=True)], Fix(advice, None), (doubt,))


def _updates_before(
    recording: Recording, tensor: TensorState, use: Op
) -> tuple[Op | Step | None, list[Op]]:
    """Since that line used it in an earlier pass: its latest step, and the changes after that."""
    last_pass = history.last_full_pass(recording, use.id)
    uses = [each.op for each in history.uses_of(recording, tensor.storage)]
    earlier = (op.id for op in uses if op.id < last_pass and op.place == use.place)
    since = max(earlier, default=0)
    writers = [op for op, _ in history.writes_to(recording, tensor.storage, since)]
    for op in weights.producers_of(recording, tensor):
        if op.name == "set_data":  # The step went to the memory that this call replaced.
            writers += [op, *(w for w, _ in history.writes_to(recording, op.inputs[0].storage))]
    for op in uses:  # A norm layer writes its running statistics, and moves no version.
        if any(each.storage == tensor.storage for each in history.statistics_updated_by(op)):
            writers.append(op)
    writers.sort(key=lambda op: op.id)
    step: Op | Step | None = history.last_step_of(recording, tensor, since, use.id)
    if isinstance(step, Step) and step.optimizer.is_hand_written:
        step = None  # Its own calls say more.
    step = next((op for op in reversed(writers) if op.optimizer and op.id <= use.id), step)
    since = step.id if step else since
    return step, [op for op in dict.fromkeys(writers) if since < op.id < use.id]


def _checking_first(suspect: Op, may_be_data: bool) -> str:
    remedy = remedy_for(suspect, "nan", is_in_backward=False)
    otherwise = " Otherwise it came with the data." if may_be_data else ""
    return f"Check {naming.op_name(suspect)} first. {remedy}{otherwise}"


def _suspects_behind(recording: Recording, tensor: TensorState, moment: int) -> list[Op]:
    flow = Dataflow(recording, [tensor], moment, only_constants=not tensor.requires_grad)
    return _suspects_among(flow.ops())


def _suspects_in_updates(recording: Recording, tensor: TensorState, updates: list[Op]) -> list[Op]:
    """Among those calls themselves, and the ones that computed what the latest of them wrote."""
    ops = list(updates)
    for update in updates[-_SUSPECTS_SHOWN:]:
        is_in_place = update.inputs[0].storage == tensor.storage
        given = update.inputs[1:] if is_in_place else update.inputs
        ops += Dataflow(recording, given, update.id, only_constants=True).ops()
    return _suspects_among(sorted(ops, key=lambda op: op.id))


def _suspects_among(ops: list[Op]) -> list[Op]:
    """One for each line, latest first. The ops come earliest first."""
    by_line = {str(op.place): op for op in ops if may_leave_its_domain(op) or averages_nothing(op)}
    return sorted(by_line.values(), key=lambda op: -op.id)[:_SUSPECTS_SHOWN]


def _is_trained(recording: Recording, tensor: TensorState) -> bool:
    """A weight, a buffer or a gradient, which an earlier run may have left so."""
    is_owned = naming.parameter_name(recording, tensor) or naming.leaf_behind(recording, tensor)
    leaves = (recording.nodes[key].leaf for key, each in recording.nodes.items() if each.is_leaf)
    return bool(is_owned) or any(leaf and leaf.storage == tensor.storage for leaf in leaves)


_KEEP_ZERO_FINITE = (
    "Check that this line keeps a gradient of 0 finite. If it divides by a norm, add a small "
    "number to that."
)
_PACK_FINITE = (
    "Check that the pack hook keeps every tensor finite. float16 ends at 65,504, where bfloat16 "
    "has float32's range, and a scale that is taken from a tensor of zeros is 0."
)
_CHECK_THE_NUMBER = "Check the code that computed the Python number which this call was given."
_CLEAN_THE_DATA = (
    "Drop or replace the bad values before they are used, as with `torch.nan_to_num`. Masking the "
    "result is too late, since 0 times NaN is NaN."
)


def _destination(recording: Recording, case: _Case) -> str:
    if case.read:
        return "a number that the program read"
    if case.backward is None:
        return "a call that refuses it"
    if case.is_in_loss:
        return "the loss"
    if not case.backward.finished:
        return "a gradient that anomaly mode refuses"
    if case.leaves:
        return f"the gradient of {phrases.names_of(recording, case.leaves)}"
    return "the gradient that was asked for"


def _end(recording: Recording, case: _Case) -> list[Evidence]:
    if case.backward is not None:
        return [Evidence("backward", case.backward.place)]
    if case.read:
        return [Evidence("read", case.read.place)]
    if op := case.asserted_by:
        return [Evidence("refused", op.place, f"the kernel of {naming.op_name(op)} asserted")]
    failure = recording.failure
    return [Evidence("refused", failure.place, phrases.error_summary(failure))] if failure else []


def _scaler_note(case: _Case) -> Iterator[str]:
    if (scales := case.scales) and scales.fallen_from is not None:
        yield (
            f"GradScaler skips such steps, and has lowered its scale from {scales.fallen_from:g} "
            f"to {scales.latest:g}. Gradients in float16 underflow as it falls."
        )
