"""`detached-graph`: an optimizer holds parameters that shape the loss, but get no gradient.

The cause is the call that cut them off. A gradient that is always zero because of `round` or `sign`
counts too. So does a custom Function whose `backward` returns None on their way, or whose `forward`
uses them without their being arguments of `apply`. This is a warning, and is withdrawn if they get
a gradient later in the cell or script. An update by hand counts as holding the parameters that its
loop skips because their gradient is None.

With several optimizers, the cut is looked for first in this one's own loss. If that loss reaches
none of its parameters, and only another's is cut off from them, the cause is its backward call.

In torch 2.10, a forward pass under `no_grad` cuts the weights off from a later one in the same
`autocast` block.

A cut can start at any step. Parameters that have trained are reported after two steps without a
gradient, plus three times the longest such gap that they have come back from.

A `detach()` or a `no_grad` block is often meant, as for a fixed random target. So the fix says
first how to declare that, and undoing such a cut is not offered as an edit.

These draw none: weights with `requires_grad=False` or in no optimizer, weights that the loss does
not depend on, weights that another optimizer trains, a target network that is copied or averaged
from trained weights, a module that runs in eval mode under `no_grad`, weights that stop training
just as others start, as in a second stage, weights that a library's model uses only to choose
indices, weights that a step updates from a gradient that a Function has left elsewhere than in
`.grad`, and a tensor of no module that a library both cuts and steps.
"""

from __future__ import annotations

from collections.abc import Hashable
from dataclasses import dataclass, field
from functools import partial
from itertools import filterfalse
from typing import NamedTuple

from workbench.analysis import cuts, naming, weights
from workbench.analysis.changes import Gaps, Routines
from workbench.analysis.dataflow import Cut, CutReason, Dataflow
from workbench.analysis.edits import rewrites
from workbench.analysis.function_cuts import cuts_by_functions
from workbench.analysis.gradient_history import clear_between
from workbench.analysis.history import is_a_move
from workbench.analysis.op_facts import CLAMPS, COPIES_INTO, IN_PLACE
from workbench.analysis.steps import WholeSteps, passes_since
from workbench.checks.check import Check, on
from workbench.checks.support import phrases, remedies
from workbench.common.backoff import Backoff
from workbench.record.findings import Evidence, Finding, Fix
from workbench.record.graph import Backward
from workbench.record.ops import Op
from workbench.record.readings import CellStart
from workbench.record.recording import Recording
from workbench.record.tensors import TensorState
from workbench.record.training import GradEvent, GradientNorms, GradientState, Optimizer, Step

KIND = "detached-graph"
_SETS_EXPLAINED = 8


class _Case(NamedTuple):
    step: Step
    parameters: list[TensorState]
    """Those of its optimizer that get no gradient other than zero."""
    held: set[int]
    passes: list[Backward]
    stopped_after: dict[int, int] | None = None
    """By identity, the number of the last step that had one. None if they never had any."""


@dataclass
class _History:
    """Of one optimizer."""

    last_step: int = 0
    untrained: frozenset[int] = frozenset()
    is_followed: bool = True
    is_finding: bool = False
    looked_at: int = 0
    uses: set[Hashable] = field(default_factory=set)
    """The lines that used them when they were last explained."""


@dataclass
class _Course:
    """Of one optimizer, for the cuts that start late."""

    routines: Routines
    gaps: Gaps = field(default_factory=Gaps)
    moments: tuple[int, ...] = (0, 0, 0)
    """Of its latest three steps, earliest first."""
    relieved: set[int] = field(default_factory=set)
    """The parameters that stopped just as others started."""
    suspects: set[int] = field(default_factory=set)
    """Those that the standing finding was sought for."""


class ParametersWithoutGradient(Check):
    kind = KIND
    is_provisional = True

    def start(self) -> None:
        self._steps, self._histories = WholeSteps(), dict[int, _History]()
        self._optimizers = self._steps.optimizers
        self._courses: dict[int, _Course] = {}
        self._had_grad: set[int] = set()
        self._first_grad_at = 0
        """The latest step at which some parameter had its first."""
        self._filled_at: dict[int, int] = {}
        self._zero: set[int] = set()
        """The leaves whose gradient was zero when it was last measured."""
        self._sets, self._looks = Backoff(_SETS_EXPLAINED), Backoff()

    @on(Optimizer)
    def on_optimizer(self, row: Optimizer) -> None:
        if not self._optimizers.add(row):
            self._histories.pop(row.key, None)
            self._courses.pop(row.key, None)
            self._had_grad &= self._optimizers.held()
            self._filled_at = {k: at for k, at in self._filled_at.items() if k in self._had_grad}

    @on(CellStart)
    def on_cell_start(self, _row: CellStart) -> None:
        """A finding is shown once for each cell, so the next one has to explain it again."""
        for key, history in self._histories.items():
            if history.is_finding:
                history.uses.clear()
                self._looks.forget(key)
        self._zero.clear()  # The level may have changed.

    @on(GradientNorms)
    def on_norms(self, norms: GradientNorms) -> None:
        for (tensor, _), gradient in zip(norms.leaves, norms.gradients, strict=True):
            if gradient.state is GradientState.ZERO and not tensor.shard:  # A shard may well be.
                self._zero.add(tensor.identity)
            else:
                self._zero.discard(tensor.identity)

    @on(GradEvent)
    def on_grad_event(self, event: GradEvent) -> None:
        """A step also applies what `zero_grad(set_to_none=False)` has left."""
        if event.action in ("filled", "replaced", "changed"):
            self._filled_at.update(dict.fromkeys(self._had_grad & set(event.leaves), event.id))

    @on(Step)
    def on_step(self, step: Step) -> None:
        if self._steps.add(step):
            self._follow(step)

    @on(Backward)
    def on_backward(self, backward: Backward) -> None:
        for step in self._steps.of_pass(backward):
            self._follow(step)

    def _follow(self, step: Step) -> None:
        key = step.optimizer.key
        if key not in self._histories:
            self._courses[key] = _Course(Routines(self.log))
        history = self._histories.setdefault(key, _History())
        previous, history.last_step = history.last_step, step.id
        if not (passes := passes_since(self.log, previous, step.optimizer)):
            return
        if fresh := set(step.applied) - self._had_grad - self._zero:
            self._note_gradients(fresh, step)
        if step.optimizer.is_hand_written and all(each.is_grad for each in passes):
            self._filled_at.update(dict.fromkeys(step.applied, step.id))  # It fills no `.grad`.
        has_changed = self._follow_gaps(step, passes, previous)
        parameters = step.optimizer.parameters
        untrained = [p for p in parameters if p.requires_grad and p.identity not in self._had_grad]
        identities = frozenset(each.identity for each in untrained)
        if identities != history.untrained:
            self.findings.withdraw((self, key))
            # With routing, the set shrinks at every step, and no one set is worth a look.
            is_followed = self._sets.is_due(key)
            history = self._histories[key] = _History(step.id, identities, is_followed)
            self._looks.forget(key)
        if not (untrained and history.is_followed):
            return
        is_due = self._looks.is_due(key) or has_changed
        is_news = is_due and self._has_new_uses(history, untrained, previous)
        if is_news or history.is_finding:
            case = _Case(step, untrained, self._optimizers.held() if is_news else set(), passes)
            history.is_finding = self.findings.report(
                (self, key), partial(_explain, case) if is_news else None, anew=is_news
            )
        # Passes from before the loop, as of a warm-up, may have reached them by another way.
        if not (previous or history.is_finding) and len(passes) > 1:
            history.uses.clear()

    def _follow_gaps(self, step: Step, passes: list[Backward], previous: int) -> bool:
        """Reports the parameters that have stopped. True if the step made new calls."""
        key, course = (self, step.optimizer.key, "late"), self._courses[step.optimizer.key]
        trainable = {each.identity for each in step.optimizer.parameters if each.requires_grad}
        idle = {k for k in trainable if self._filled_at.get(k, 0) <= previous or k in self._zero}
        gaps, due = course.gaps, course.gaps.add_step(idle)
        if self._first_grad_at > course.moments[1]:
            course.relieved |= {leaf for leaf in idle if gaps.steps - gaps.since[leaf] == 2}
        course.relieved &= idle
        course.moments = (*course.moments[1:], step.id)
        if not course.suspects <= idle:
            self.findings.withdraw(key)
            due, course.suspects = due | course.suspects, set()
        if has_changed := bool(idle) and course.routines.is_new(previous, step.id):
            due = idle
        if due := due and (due & gaps.outgrown() & self._had_grad) - course.relieved:
            # Most are simply left out, as an idle expert is. That needs no walk over the record.
            ops = (op for op in self.log.ops_since(previous) if not op.optimizer)
            used = {each.identity for op in ops for each in op.inputs if each.requires_grad}
            # A shard is used only by way of its gathered copy.
            due &= used | {each.identity for each in step.optimizer.parameters if each.shard}
        if suspects := course.suspects | due:
            stopped = [each for each in step.optimizer.parameters if each.identity in suspects]
            case = _Case(step, stopped, self._optimizers.held(), passes, gaps.since)
            explain, anew = partial(_explain, case), suspects != course.suspects
            stands = self.findings.report(key, explain, course.moments[0], anew)
            course.suspects = suspects if stands else set()
        return has_changed

    def _note_gradients(self, identities: set[int], step: Step) -> None:
        self._had_grad |= identities
        self._filled_at.update(dict.fromkeys(identities, step.id))
        self._first_grad_at = step.id
        for key, history in self._histories.items():
            if history.is_finding and not identities.isdisjoint(history.untrained):
                history.is_finding = False
                self.findings.withdraw((self, key))

    def _has_new_uses(self, history: _History, untrained: list[TensorState], previous: int) -> bool:
        """A parameter that nothing uses is simply left out, and needs no walk over the record."""
        since = min(history.looked_at, previous) if history.is_finding else previous
        history.looked_at, storages = history.last_step, {each.storage for each in untrained}
        uses = {
            op.user_frame
            for op in self.log.ops_since(since)
            # Of earlier steps, only a write could show that they follow other weights. Before the
            # first step, a write only initialises them.
            if op.id > previous or IN_PLACE[op.name]
            if not (storages.isdisjoint([each.storage for each in op.inputs]) or op.optimizer)
            if previous or not IN_PLACE[op.name]
        }
        is_new = not uses <= history.uses
        history.uses |= uses
        return is_new


def _explain(case: _Case, recording: Recording) -> Finding | None:
    last, trained = case.passes[-1], _trained_storages(recording, case)
    untrained = [t for t in case.parameters if not _follows_others(recording, case, t, trained)]
    untrained = [t for t in untrained if _is_used_since(recording, t, case.step.optimizer.built_at)]
    if not untrained:
        return None
    copies = weights.copies_of_masters(recording, case.step.optimizer.parameters)
    masters = [each for each in case.step.optimizer.parameters if each.storage in copies]
    if not any(each.identity in case.step.applied for each in masters):
        if clear_between(recording, last.id, case.step.id, [*masters, *copies.values()]):
            return None
        copies = {}  # The program does not hand gradients back, so the copy is the cut.
    untrained = [copies.get(tensor.storage, tensor) for tensor in untrained]
    found, is_anothers = _cuts_for(recording, case, untrained)
    in_eval = {named.tensor.storage for named in recording.names if named.in_eval}
    frozen = sum(1 << bit for bit, tensor in enumerate(untrained) if tensor.storage in in_eval)
    ranked = [
        cut
        for cut in cuts.ranked(recording, found)
        if cut.reason is not CutReason.FIRST_DERIVATIVE
        # A reentrant checkpoint shows a `detach` under `no_grad` as the cut.
        if cut.blocked_bits & ~frozen
        or not (cut.reason is CutReason.GRAD_OFF or cut.op.in_function)
    ]
    if not ranked:
        return None
    cut, step = ranked[0], case.step
    lost = [tensor for bit, tensor in enumerate(untrained) if cut.blocked_bits >> bit & 1]
    is_in_a_module = any(naming.parameter_name(recording, tensor) for tensor in lost)
    if not is_in_a_module and cuts.are_in_one_library_call(cut.op, step):
        return None
    gets = f"get{'s' * (len(lost) == 1)}"
    holds = "skips" if step.optimizer.is_hand_written else "holds"
    lack = f"never {gets} a gradient"
    if case.stopped_after:
        stopped = (each for each in case.parameters if copies.get(each.storage, each) in lost)
        number = max(case.stopped_after[tensor.identity] for tensor in stopped)
        lack = f"{gets} no gradient after step {number:,}"
    if is_left_out := is_anothers and remedies.is_often_deliberate(cut) and not step.applied:
        advice = (
            "If they are meant to train, compute this loss from their result. Leave the cut, which "
            "is in another optimizer's loss."
        )
        fix, ranked = Fix(advice, last.place), ranked[:1]
    else:
        others = (_fix(recording, each, case) for each in ranked[1:])
        fix = rewrites.with_the_like(_fix(recording, cut, case), others)
    return Finding(
        KIND,
        f"{phrases.names_of(recording, lost)} {lack}",
        evidence=(
            *phrases.cut_evidence(recording, cut, is_cause=not is_left_out),
            *phrases.other_cut_evidence(recording, ranked),
            Evidence("backward", last.place, "does not depend on them" * is_left_out, is_left_out),
            Evidence(
                "stepped",
                step.place,
                f"{step.optimizer.type_name} {holds} {'it' if len(lost) == 1 else 'them'}",
            ),
        ),
        fix=fix,
        severity="warning",
        certain=cuts.is_certain(ranked),
        parameters=tuple(lost),
    )


def _cuts_for(
    recording: Recording, case: _Case, untrained: list[TensorState]
) -> tuple[list[Cut], bool]:
    """With whether they are in a pass that another optimizer has stepped on."""
    earlier = (step.id for step in recording.steps if step.id < case.passes[-1].id)
    start = max(earlier, default=0)
    own = [backward for backward in case.passes if backward.id > start]
    for passes in (own, case.passes) if len(own) < len(case.passes) else (own,):
        losses = [output for backward in passes for output in backward.outputs]
        flow = Dataflow(recording, losses, passes[-1].id)
        part = case._replace(passes=passes)
        if found := _cuts_of(flow, untrained) or _cuts_in_functions(flow, part, untrained):
            return found, passes is not own
    return [], False


def _cuts_of(flow: Dataflow, untrained: list[TensorState]) -> list[Cut]:
    """Not those of a part that a library runs only to choose something, as for sparse attention."""
    found, floats = cuts.blocking(flow, untrained), flow.reaching_as_floats()
    choices = [op for op in flow.ops() if op.id in floats and _takes_a_choice(flow, op)]
    return [
        cut
        for cut in found
        if cut.op.id in floats
        or not any(op.id > cut.op.id and cuts.are_in_one_library_call(cut.op, op) for op in choices)
    ]


def _cuts_in_functions(flow: Dataflow, case: _Case, untrained: list[TensorState]) -> list[Cut]:
    """A `backward` can hand a gradient to the optimizer by other means than `.grad`."""
    found = cuts_by_functions(flow, case.passes, untrained)
    still = sum(
        1 << bit
        for bit, tensor in enumerate(untrained if found else ())
        if not weights.is_written_since(flow.recording, tensor, case.passes[-1].id)
    )
    left = (cut._replace(blocked_bits=cut.blocked_bits & still) for cut in found)
    return [cut for cut in left if cut.blocked_bits]


def _takes_a_choice(flow: Dataflow, op: Op) -> bool:
    given = (each.tensor for each in flow.dependencies[op.id])
    return any(tensor and not tensor.is_floating for tensor in given)


def _fix(recording: Recording, cut: Cut, case: _Case) -> Fix:
    is_meant = remedies.is_often_deliberate(cut)
    fix = (
        remedies.undo_cut(recording, cut)
        if is_meant
        else remedies.for_a_cut(recording, cut, is_only_suspect=True)
    )
    freeze = "Weights that are meant to stay fixed should say so with `requires_grad_(False)`."
    if is_meant and not _reads_own_data(recording, cut, case):
        fix = remedies.on_condition(fix, "If they are meant to train")
        return Fix(f"{freeze} {fix}", fix.place)
    return Fix(f"{fix} {freeze}", fix.place, fix.rewrite)


def _reads_own_data(recording: Recording, cut: Cut, case: _Case) -> bool:
    """A layer takes `.data` of one of its parameters, while another of them trains."""
    name = naming.parameter_name(recording, cut.op.inputs[0]) if cut.op.name == "data" else None
    untrained = {tensor.storage for tensor in case.parameters}
    return name is not None and any(
        named.name.rpartition(".")[0] == name.rpartition(".")[0]
        and named.tensor.identity in case.held
        and named.tensor.requires_grad
        and named.tensor.storage not in untrained
        for named in recording.names
    )


def _is_used_since(recording: Recording, tensor: TensorState, moment: int) -> bool:
    """Or has an alias from before. This spares the walk for weights that are simply left out."""
    ids = recording.consumers.get(tensor.storage, ())
    return bool(ids) and (ids[-1] > moment or any(not recording.ops[key].writes for key in ids))


def _trained_storages(recording: Recording, case: _Case) -> set[int]:
    untrained = {each.storage for each in case.parameters}
    held = (n.tensor for n in recording.names if n.tensor.identity in case.held)
    others = (each for each in held if each.storage not in untrained)
    return {state.storage for each in others for state in weights.states_of(recording, each)}


def _follows_others(
    recording: Recording, case: _Case, tensor: TensorState, trained: set[int]
) -> bool:
    """It is updated by other means than a gradient, or began as a copy of a trained weight."""
    first_pass = next(
        (b.id for b in recording.backwards.values() if b.id > case.step.optimizer.built_at), 0
    )
    states = weights.states_of(recording, tensor)
    ops = (op for state in states for op in weights.producers_of(recording, state))
    for op in filterfalse(is_a_move, ops):
        is_a_copy = COPIES_INTO[op.name] or op.name in ("__deepcopy__", "clone")
        if is_a_copy and any(source.storage in trained for source in op.inputs):
            return True
        is_a_step = op.optimizer or op.user_frame == case.step.user_frame
        is_an_update = (op.writes and not CLAMPS[op.name]) or op.name == "set_data"
        if (
            is_an_update
            and not is_a_step
            and op.id > first_pass
            and not _writes_all(recording, case, op)
        ):
            return True
    return False


def _writes_all(recording: Recording, case: _Case, write: Op) -> bool:
    """Its line also writes the weights that do train, as `load_state_dict` or a decay does."""
    fed = (each for each in case.step.optimizer.parameters if each.identity in case.step.applied)
    lost = {each.identity for each in case.parameters}
    trained = next((each for each in fed if each.identity not in lost), None)
    ops = reversed(weights.producers_of(recording, trained) if trained else ())
    return any(op.user_frame == write.user_frame and op.name == write.name for op in ops)
