"""`unapplied-gradient`: parameters get gradients at every step, but no optimizer holds them.

| They are | The cause is the line that |
|---|---|
| added to a model after its optimizer was built, or left out of it | builds the optimizer |
| unfrozen, when the optimizer was given only those that were not frozen | unfreezes them |
| kept in a plain list or attribute, or made anew in `forward` or at each step | makes them |

This is a warning, at both levels, and is withdrawn if an optimizer takes them later, or if they are
written from weights that train, as a target network is.

Weights are often left out on purpose. So those that were loaded, trained before, or copied from a
model in use draw none, unless they were unfrozen or added to a model that trains. Nor does a module
in eval mode beside one in training mode, weights that something else updates, or an input that
`torch.autograd.grad` is asked about. `why` still tells of them.
"""

from __future__ import annotations

from collections import defaultdict
from dataclasses import dataclass
from enum import Enum, auto
from functools import cached_property, partial
from itertools import pairwise

from workbench.analysis import naming, weights
from workbench.analysis.edits import holding
from workbench.analysis.gradient_history import Looks
from workbench.analysis.steps import LiveOptimizers
from workbench.analysis.syntax import ancestors_of, expression_at
from workbench.checks.check import Check, on
from workbench.checks.support import phrases, remedies
from workbench.common.backoff import Backoff
from workbench.record.findings import Finding, Fix
from workbench.record.frames import Event, ModuleCall
from workbench.record.readings import CellStart
from workbench.record.recording import Recording
from workbench.record.source import Place
from workbench.record.training import GradEvent, LooseLeaf, Model, Optimizer, Parameter, Step

KIND = "unapplied-gradient"
_MOST_FOLLOWED, _LOOKS = 20_000, 3


class _Reason(Enum):
    IN_FORWARD = auto()
    UNREGISTERED = auto()
    UNFROZEN = auto()
    ADDED = auto()
    LEFT_OUT = auto()


class UnheldParameters(Check):
    kind = KIND
    is_provisional = True

    def start(self) -> None:
        self._optimizers, self._looks = LiveOptimizers(), Looks(repeats=2)
        self._held: set[int] = set()
        self._unheld: dict[int, Parameter] = {}
        self._waiting: set[int] = set()
        """Those of them that no look has seen yet."""
        self._reported: set[int] = set()
        self._last_step = 0
        self._filled: set[int] = set()
        """By the passes since the last step, and any that may have been freed since their use."""
        self._loose: set[int] = set()
        """No row shows their later uses while the program holds the last step's graph."""
        self._round, self._rounds = 0, Backoff(_LOOKS)
        for row in self.log.training_since(0, _MOST_FOLLOWED):
            if isinstance(row, Model):
                self.on_model(row)

    @on(CellStart)
    def on_cell_start(self, _row: CellStart) -> None:
        self._waiting |= self._reported
        self._reported = set()
        self._rounds.clear()

    @on(Model)
    def on_model(self, row: Model) -> None:
        for parameter in row.parameters:
            # A layer that is made for one call is gone before the pass, so no row tells of it.
            made = parameter.made
            is_brief = made and (made.frame.module or made.id > self._last_step > 0)
            self._follow(parameter, is_seen_filled=not is_brief)

    @on(LooseLeaf)
    def on_loose_leaf(self, row: LooseLeaf) -> None:
        self._follow(row.leaf, is_seen_filled=False)
        self._loose.add(row.leaf.tensor.identity)

    def _follow(self, parameter: Parameter, is_seen_filled: bool) -> None:
        identity = parameter.tensor.identity
        if len(self._unheld) > _MOST_FOLLOWED:
            self._unheld, self._waiting, self._filled = {}, set(), set()
        if not parameter.tensor.requires_grad or identity in self._held:
            self._unheld.pop(identity, None)
            self._waiting.discard(identity)
            return
        known, self._unheld[identity] = self._unheld.get(identity), parameter
        if known is None or _traits(known) != _traits(parameter):
            self._waiting.add(identity)
        if not is_seen_filled:
            self._filled.add(identity)

    @on(Optimizer)
    def on_optimizer(self, row: Optimizer) -> None:
        self._optimizers.add(row)
        self._held = self._optimizers.held()
        self._take({each.identity for each in row.parameters})

    def _take(self, identities: set[int]) -> None:
        self._waiting -= identities
        if not self._reported.isdisjoint(identities):
            self._waiting |= self._reported - identities
            self._reported = set()
            self.findings.withdraw(self)

    @on(GradEvent)
    def on_grad_event(self, event: GradEvent) -> None:
        if event.action in ("filled", "replaced") and (self._waiting or self._reported):
            self._filled.update(event.leaves)

    @on(Step)
    def on_step(self, step: Step) -> None:
        if step.optimizer.is_hand_written:
            self._take(set(step.applied))
            return
        if step.optimizer.key not in self._optimizers:
            self.on_optimizer(step.optimizer)
        self._loose &= self._waiting
        filled, self._filled = self._filled | self._loose, set()
        previous, self._last_step = self._last_step, step.id
        if self._reported and self._follow_trained_weights(step, previous):
            self._take(self._reported)
        if self._reported and not filled <= self._held:
            self.findings.report(self, None)
        if self._reported or self._waiting.isdisjoint(filled):
            return
        since = self._looks.since((self._round, step.optimizer.key), step.id)
        if since and self._rounds.is_due():
            suspects = [self._unheld[each] for each in self._waiting if each in self._unheld]
            self._waiting -= filled
            self._round += 1
            found: list[Parameter] = []
            explain = partial(_explain, step, since, self._held, suspects, found)
            if self.findings.report(self, explain, anew=True):
                self._reported = {each.tensor.identity for each in found}

    def _follow_trained_weights(self, step: Step, since: int) -> bool:
        trained = {each.storage for each in step.optimizer.parameters}
        written = weights.written_from(self.log.ops_since(since), trained)
        reported = filter(None, map(self._unheld.get, self._reported))
        return any(each.tensor.storage in written for each in reported)


def _traits(parameter: Parameter) -> tuple[object, ...]:
    return parameter.made and parameter.made.id, parameter.is_training, min(parameter.switches, 3)


@dataclass
class _Scene:
    recording: Recording
    held: set[int]
    step: Step

    @cached_property
    def _models(self) -> dict[tuple[int, int], tuple[Parameter, ...]]:
        latest = {model.key: model.parameters for model in self.recording.models}.values()
        by_size = sorted(latest, key=len)
        return {(p.tensor.identity, p.tensor.storage): own for own in by_size for p in own}

    @cached_property
    def _storages(self) -> set[int]:
        return {storage for _, storage in self._models}

    def siblings(self, parameter: Parameter) -> tuple[Parameter, ...]:
        """The parameters of the largest model that registers it."""
        return self._models.get((parameter.tensor.identity, parameter.tensor.storage), ())

    def optimizer_near(self, siblings: tuple[Parameter, ...]) -> Optimizer | None:
        identities = {each.tensor.identity for each in siblings}
        latest = {row.key: row for row in self.recording.optimizers}.values()
        near = (r for r in latest if not identities.isdisjoint(p.identity for p in r.parameters))
        return next((row for row in near if not row.is_hand_written), None)

    def reason(self, parameter: Parameter) -> _Reason | None:
        recording, made, switched = self.recording, parameter.made, parameter.switched
        siblings = self.siblings(parameter)
        near = self.optimizer_near(siblings)
        built_at = (near or self.step.optimizer).built_at
        is_a_stand_in = made and any("torch/distributed/" in place.label for place in made.stack)
        if is_a_stand_in and not (siblings and parameter.tensor.shard):
            return None
        if switched and parameter.switches <= 2:
            is_singled_out = any(not each.tensor.requires_grad for each in siblings)
            if 0 < built_at < switched.id or (near and is_singled_out):
                return _Reason.UNFROZEN
        is_in_forward = bool(made and (made.frame.module or self._is_made_at_each_step(made)))
        if near and made and 0 < built_at < made.id and not is_in_forward:
            return _Reason.ADDED
        if not weights.is_as_initialised(recording, parameter.tensor):
            return None
        if is_in_forward:
            # Wrapping a weight anew cuts its graph if it trains, and does no harm if it is frozen.
            is_rewrapped = not siblings and parameter.tensor.storage in self._storages
            return None if is_rewrapped else _Reason.IN_FORWARD
        if not siblings and self._is_dropped(parameter):
            return None
        if self._is_unregistered(parameter):
            return _Reason.UNREGISTERED
        # A plain tensor that no constructor made is an input or a state, and no weight.
        return _Reason.LEFT_OUT if made or siblings else None

    def _is_made_at_each_step(self, made: Event) -> bool:
        """The same calls have made a weight before each of the last two steps."""
        steps = [s.id for s in self.recording.steps if s.optimizer.key == self.step.optimizer.key]
        others = (p.made for model in self.recording.models for p in model.parameters if p.made)
        alike = [each.id for each in others if each.user_frame == made.user_frame]
        spans = list(pairwise(steps[-3:]))
        is_in_each = all(any(start < at < end for at in alike) for start, end in spans)
        return len(spans) == 2 and is_in_each and made.id > spans[0][0]

    def _is_dropped(self, parameter: Parameter) -> bool:
        """No optimizer could be given the leaf of `Parameter(x).to(device)`: a `detached-graph`."""
        recording, leaf = self.recording, parameter.tensor
        made = parameter.made or weights.maker_of(recording, leaf)
        place = made.place if made else None
        if not (place and (call := expression_at(place))):
            return False
        uses = (recording.all_ops[key] for key in reversed(recording.consumers[leaf.storage]))
        last = next((op for op in uses if any(map(leaf.is_same_tensor, op.inputs))), None)
        return last is not None and expression_at(last.place) in set(ancestors_of(place, call))

    def _is_unregistered(self, parameter: Parameter) -> bool:
        """It was made by a module's constructor, and is used by a module that does not list it."""
        recording, tensor = self.recording, parameter.tensor
        made = parameter.made or weights.maker_of(recording, tensor)
        if not (made and any(p.is_user and p.function == "__init__" for p in made.stack)):
            return False
        use = recording.consumers[tensor.storage][-1]
        call: ModuleCall | None = recording.sites[use].inside
        if not self.siblings(parameter):
            return call is not None or bool(made.place and made.place.function == "__init__")
        while call and call.module.path:
            call = call.caller
        return bool(call and call.caller and _in_a_constructor(made, call))


def _in_a_constructor(made: Event, call: ModuleCall) -> bool:
    """The line that built the called module ran inside a constructor of the user's."""
    if (built := call.module.built) is None:
        return True  # A copy runs no constructor of its own, so the one that ran is around it.
    lines = [(place.file, place.line) for place in made.stack]
    if (built.file, built.line) not in lines:
        return False
    outer = made.stack[: lines.index((built.file, built.line)) + 1]
    return any(place.is_user and place.function == "__init__" for place in outer)


def _explain(
    step: Step,
    since: int,
    held: set[int],
    suspects: list[Parameter],
    found: list[Parameter],
    recording: Recording,
) -> Finding | None:
    scene, described = _Scene(recording, held, step), weights.described(recording)
    if _holds_replaced_ones(step, recording):
        return None
    trains = [described[each].is_training for each in held if each in described]
    reached = weights.reached_since(recording, since)
    meant = _put_to_use(recording, since, held)
    by_reason = defaultdict(list)
    for each in sorted(suspects, key=lambda each: each.made.id if each.made else 0):
        tensor = each.tensor
        if (tensor.identity, tensor.storage) not in reached or tensor.identity in meant:
            continue
        if not each.is_training and (any(trains) or not trains):
            continue
        is_new = each.made is not None and each.made.id > since
        is_updated = not is_new and weights.is_written_since(recording, tensor, since)
        if not is_updated and (why := scene.reason(each)):
            by_reason[why].append(each)
    reason = next((each for each in _Reason if each in by_reason), None)
    if reason is None:
        return None
    found += by_reason[reason]
    return _finding(scene, reason, found)


def _holds_replaced_ones(step: Step, recording: Recording) -> bool:
    """That is a `detached-graph`."""
    idle = [p for p in step.optimizer.parameters if p.requires_grad]
    idle = [p for p in idle if p.identity not in step.applied]
    latest = {model.key: model for model in recording.models}.values()
    current = {each.tensor.identity for model in latest for each in model.parameters}
    return bool(idle) and (not step.applied or any(p.identity not in current for p in idle))


def _put_to_use(recording: Recording, since: int, held: set[int]) -> set[int]:
    """The leaves whose gradients the program itself takes, other than to log them all."""
    events = [event for event in recording.grad_events if event.id > since]
    is_passed_on = any(
        event.action in ("replaced", "changed") and not held.isdisjoint(event.leaves)
        for event in events
    )
    reads = (each for each in events if each.action in ("read", "exported", "applied"))
    taken = (each for each in reads if is_passed_on or held.isdisjoint(each.leaves))
    calls = (each for each in recording.backwards.values() if each.is_grad)
    asked = ({tensor.identity for tensor in call.inputs} for call in calls)
    inputs = {leaf for leaves in asked if held.isdisjoint(leaves) for leaf in leaves}
    return inputs | {leaf for event in taken for leaf in event.leaves}


def _finding(scene: _Scene, reason: _Reason, found: list[Parameter]) -> Finding:
    recording, first = scene.recording, found[0]
    optimizer = scene.optimizer_near(scene.siblings(first)) or scene.step.optimizer
    built = optimizer.built.place if optimizer.built else None
    maker = first.made or weights.maker_of(recording, first.tensor)
    made = maker.place if maker else None
    detail, advice, cause = _wording(reason, first, built, made)
    edits = {_Reason.ADDED: holding.building_it_later, _Reason.UNREGISTERED: holding.registering}
    edit = edits.get(reason)
    is_unfrozen = reason is _Reason.UNFROZEN
    origin = phrases.line(
        "unfrozen" if is_unfrozen else "made", cause if is_unfrozen else made, detail
    )
    lacks = phrases.line("built", built, f"{optimizer.type_name} is not given them")
    rows = [origin, lacks] if built else [origin]
    blamed = lacks if built and cause is built else origin
    names = [weights.name_of(recording, each) for each in found[:6]]
    names = list(dict.fromkeys(names))
    count = len(found) if len(names) == len(found[:6]) else len(names)
    return Finding(
        KIND,
        f"{phrases.listed(names, count)} get{'s' * (count == 1)} gradients, but no optimizer "
        f"holds {'it' if count == 1 else 'them'}",
        evidence=(
            *(phrases.line(each.label, each.place, each.detail, each is blamed) for each in rows),
            phrases.line("stepped", scene.step.place, "changes none of them"),
        ),
        fix=Fix(
            f"{advice} Weights that are meant to stay fixed should say so with "
            "`requires_grad_(False)`.",
            blamed.place,
            edit(optimizer, [each.made for each in found]) if edit else None,
        ),
        severity="warning",
        parameters=tuple(each.tensor for each in found),
    )


def _wording(
    reason: _Reason, first: Parameter, built: Place | None, made: Place | None
) -> tuple[str, str, Place | None]:
    add = 'give them to it with `optimizer.add_param_group({"params": ...})`'
    if reason is _Reason.IN_FORWARD:
        if first.made and first.made.frame.module:
            advice = "Make the layer once, in `__init__`, and keep it as an attribute."
            return "while the model runs, after the optimizer was built", advice, made
        advice = "Make the layer once, before the loop, and give its parameters to the optimizer."
        return "anew at each step", advice, made
    if reason is _Reason.UNREGISTERED:
        return "the module that uses them does not register them", remedies.REGISTER_THEM, made
    if reason is _Reason.UNFROZEN:
        assert first.switched is not None
        advice = (
            f"Build the optimizer {naming.at(built)} with these too, since it skips what is "
            f"frozen. Or {add}, once."
        )
        return "they require grad from here on", advice, first.switched.place
    if reason is _Reason.ADDED:
        advice = f"Build the optimizer after they are added to the model, or {add}."
        return "after the optimizer was built", advice, built
    return "they still have their first values", "Give them to the optimizer too.", built
