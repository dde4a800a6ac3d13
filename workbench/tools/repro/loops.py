"""One turn of a training loop: the recorded calls, and what the optimizers did between them."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace

from workbench.analysis import cuts
from workbench.analysis.escapes import escapes_by_reader
from workbench.analysis.op_facts import GIVES_A_FLOAT
from workbench.record.findings import Finding
from workbench.record.frames import SCALER_FILES, Event
from workbench.record.ops import Op
from workbench.record.training import Clip, GradEvent, Optimizer, Step
from workbench.tools.repro.assertions import remark_on
from workbench.tools.repro.lifting import Lifted
from workbench.tools.repro.program import Listed, Program, Statement, Variable, a_number, made_once
from workbench.views.explore.scene import Scene

ROUNDS = 10
"""A warning waits for a few steps of evidence."""
_OPTIMIZERS = ("SGD", "Adam", "AdamW", "Adamax", "NAdam", "RAdam", "RMSprop", "Adagrad", "Adadelta")
_CUT = "detached-graph"
_SCALER = "torch.amp.GradScaler(torch.get_default_device().type, 1024.0)"


def loops(scene: Scene, finding: Finding) -> Iterator[Program]:
    recording = scene.recording
    events = (each for each in recording.grad_events if each.action in ("cleared", "unscaled"))
    rows = sorted([*recording.steps, *recording.clips, *events], key=lambda row: row.id)
    for since, until in dict.fromkeys(_turns(scene, finding, rows)):
        calls = (op for op in reversed(list(recording.ops.values())) if not op.is_in_backward)
        if last := next((op for op in calls if since < op.id <= until), None):
            lifted = Lifted(scene, last, since).statements
            lifted = _with_numbers(scene, lifted) if finding.kind == _CUT else lifted
            # A call of `grad` may itself be the slip, so it is also tried as it is.
            for as_backward in (True, False) if any(map(_gives_a_step, lifted)) else (False,):
                turn = _Turn(lifted, as_backward)
                turn.add([row for row in rows if since < row.id <= until], recording.optimizers)
                statements = turn.marked(scene, finding)
                if any(statement.is_pinned for statement in statements):
                    statements += [_all_finite(statements)] * (finding.kind == "nonfinite")
                    yield Program(tuple(statements), rounds=ROUNDS)


def _turns(scene: Scene, finding: Finding, rows: Sequence[Event]) -> Iterator[tuple[int, int]]:
    """The ids that bound the last turn, and the latest one in which the cause ran."""
    passes = [each for each in scene.passes if not each.is_nested]
    everything = [*rows, *passes, *scene.recording.ops.values()]
    causes = (e for e in sorted(everything, key=lambda e: -e.id) if _is_at(e, finding.cause))
    cause = next((each.id for each in causes), 0)
    steps = scene.recording.steps
    for ends in (steps, passes):
        for end in [*ends[-1:], *[each for each in ends if each.id >= cause][:1]]:
            earlier = (e.id for e in ends if e.id < end.id and e.user_frame == end.user_frame)
            since, until = max(earlier, default=0), end.id
            # What follows the very last step shows where a turn really ends.
            after = [row.id for row in rows if row.id > until]
            if since and after and ends is steps and end is steps[-1]:
                moved = [row.id for row in rows if since < row.id < until][: len(after)]
                since, until = max(moved, default=since), after[-1]
            yield since, until


def _with_numbers(scene: Scene, calls: list[Statement]) -> list[Statement]:
    """The record has only the value of what `.item()` gave, where the program has a variable."""
    end = max((each.op.id for each in calls if each.op and each.starts_backward), default=0)
    by_id = {each.op.id: each for each in calls if each.op}
    changed: dict[Statement, Statement] = {}
    for key, escapes in escapes_by_reader(scene.recording, end).items():
        reader, escape = by_id.get(key), by_id.get(escapes[-1])
        if reader and escape and escape.op and GIVES_A_FLOAT[escape.op.name]:
            changed.setdefault(escape, replace(escape, outputs=(a_number(),)))
            changed[reader] = reader.given_a_number(changed[escape].made[0])
    return [changed.get(each, each) for each in calls]


def _is_at(event: Event, place: object) -> bool:
    return place is not None and str(event.place) == str(place)


class _Turn:
    def __init__(self, calls: list[Statement], as_backward: bool) -> None:
        self._as_backward = as_backward
        self._calls = [each for each in calls if not (each.op and each.op.optimizer)]
        self._scaler = made_once("scaler", _SCALER)
        self._is_scaled = any(call.op and call.op.frame.in_scaler for call in calls)
        """A `GradScaler` that is not enabled takes the steps all the same."""
        self._optimizers: dict[int, tuple[Optimizer, Statement]] = {}
        self._unscaled: set[Statement] = set()
        """One call of `unscale_` can write several rows, and a scaler refuses a second call."""
        self._statements: list[tuple[Event | None, Statement]] = []

    def add(self, rows: Sequence[Event], optimizers: Sequence[Optimizer]) -> None:
        """With no step among the rows, the optimizers are there to clear the gradients."""
        steps = [(row.optimizer, row.rates) for row in rows if isinstance(row, Step)]
        for optimizer, rates in steps or [(each, ()) for each in optimizers if each.groups]:
            self._optimizers[optimizer.key] = optimizer, self._built(optimizer, rates)
        self._statements = [(None, self._scaler)]
        self._statements += ((row.built, built) for row, built in self._optimizers.values())
        pending = list(rows)
        for call in [*self._calls, None]:
            while pending and (call is None or (call.op and pending[0].id < call.op.id)):
                row = pending.pop(0)
                self._statements += ((row, each) for each in self._for_row(row))
            if call:
                self._statements += ((call.op, each) for each in self._for_call(call))
        if any(s.has_effect and self._scaler.made[0] in s.inputs for _, s in self._statements):
            self._statements.append((None, _effect("{0}.update()", *self._scaler.made)))

    def _built(self, optimizer: Optimizer, rates: Sequence[float | None]) -> Statement:
        """SGD stands in for an optimizer that is not torch's, and for an update by hand."""
        name = optimizer.type_name if optimizer.type_name in _OPTIMIZERS else "SGD"
        rate = max((rate for rate in rates if rate is not None), default=0.01)
        held = self._listed({each.identity for each in optimizer.parameters})
        return made_once("optimizer", f"torch.optim.{name}({{0}}, lr={{1}})", held, rate)

    def _listed(self, leaves: Collection[int]) -> Listed:
        """With what is computed from them alone, which takes their place once its call goes."""
        made = {variable for call in self._calls for variable in call.made}
        found: set[Variable] = set()
        for call in self._calls:
            found.update(v for v in call.inputs if v not in made and v.tensor.identity in leaves)
            differentiable = [v for v in call.inputs if v.tensor.requires_grad]
            if differentiable and found.issuperset(differentiable):
                found.update(v for v in call.made if v.tensor.requires_grad)
        return Listed(frozenset(found))

    def _for_call(self, call: Statement) -> Iterator[Statement]:
        """No call shows how the results of `grad` reach a step, so `backward` stands in for it."""
        is_replaced = self._as_backward and _gives_a_step(call)
        asked = {each.tensor.identity for each in call.inputs} if is_replaced else set()
        built = [
            statement.made[0]
            for row, statement in self._optimizers.values()
            if not asked.isdisjoint(each.identity for each in row.parameters)
        ]
        yield from (replace(_effect("{0}.zero_grad()", each), written=(each,)) for each in built)
        if built:
            yield Statement(call.op, (call.inputs[0],), template="{0}.backward()")
        else:
            yield self._scaled(call)

    def _scaled(self, call: Statement) -> Statement:
        is_scalers = call.op and call.op.frame.in_scaler
        if is_scalers and any(variable.tensor.requires_grad for variable in call.made):
            given = *self._scaler.made, call.inputs[0]
            return Statement(None, given, (), call.outputs, template="{out} = {0}.scale({1})")
        return call

    def _for_row(self, row: Event) -> Iterator[Statement]:
        scaler, callers = self._scaler.made[0], {place.function for place in row.stack}
        if isinstance(row, Step):
            is_scalers = row.is_unscaled and self._is_scaled
            template = "{1}.step({0})" if is_scalers else "{0}.step()"
            optimizer = self._optimizers[row.optimizer.key][1].made[0]
            yield _effect(template, optimizer, *[scaler] * is_scalers)
        elif isinstance(row, Clip):
            by = "norm" if any("norm" in name for name in callers) else "value"
            template = f"torch.nn.utils.clip_grad_{by}_({{0}}, {{1}})"
            limit = 1.0 if row.limit is None else row.limit
            yield _effect(template, self._listed(set(row.leaves)), limit)
        elif isinstance(row, GradEvent):
            for optimizer_row, built in self._optimizers.values():
                if {each.identity for each in optimizer_row.parameters}.isdisjoint(row.leaves):
                    continue
                if row.action == "cleared":
                    yield replace(_effect("{0}.zero_grad()", *built.made), written=(*built.made,))
                elif built not in self._unscaled and not _is_in_a_scalers_step(row):
                    self._unscaled.add(built)
                    yield _effect("{0}.unscale_({1})", scaler, *built.made)

    def marked(self, scene: Scene, finding: Finding) -> list[Statement]:
        """With the finding's rows as remarks. They may be of another turn, so lines are matched."""
        marked: dict[Statement, Statement] = {}
        has_backward = any(call.starts_backward for call in self._calls)
        for item in sorted(finding.evidence, key=lambda item: item.is_cause):
            op = scene.op(item.event) if item.event else None
            op = None if op and op.optimizer else op
            here = [(e, s) for e, s in self._statements if e and _is_at(e, item.place)]
            found = [s for e, s in here if (_is_like(e, op) if op else _is_of_training(s))]
            # With no backward call, nothing else would keep the forward calls.
            found = found or [s for _, s in here[-1:] if not has_backward]
            for each in found:
                is_needed = item.is_cause or _is_of_training(each) or not has_backward
                is_pinned = is_needed and each is found[-1]
                marked[each] = replace(
                    each, remark=remark_on(item), is_pinned=is_pinned, is_cause=item.is_cause
                )
        return [marked.get(statement, statement) for _, statement in self._statements]


def _effect(template: str, *arguments: object) -> Statement:
    return Statement(None, arguments, template=template, has_effect=True)


def _gives_a_step(call: Statement) -> bool:
    """It is a call of `grad` on one number, and frees the graph."""
    op = call.op
    if (
        op is None
        or op.name != "grad"
        or op.argument("create_graph")
        or op.argument("retain_graph")
    ):
        return False
    return [each.shape for each in cuts.differentiated(op)[0]] == [()]


def _all_finite(statements: list[Statement]) -> Statement:
    trained = frozenset(v for each in statements for v in each.inputs if v.tensor.requires_grad)
    template = "assert all(each.isfinite().all() for each in {0})"
    return replace(_effect(template, Listed(trained)), is_pinned=True)


def _is_in_a_scalers_step(row: Event) -> bool:
    return any(place.label in SCALER_FILES and "step" in place.function for place in row.stack)


def _is_like(event: Event, op: Op) -> bool:
    if not isinstance(event, Op):
        return False
    return (event.place, event.name, event.module) == (op.place, op.name, op.module)


def _is_of_training(statement: Statement) -> bool:
    return statement.has_effect or statement.is_setup or statement.starts_backward
