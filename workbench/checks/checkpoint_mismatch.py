"""`checkpoint-mismatch`: a checkpointed region computes something else when it is run again.

The calls of its two runs are paired by their place. The cause is the first call whose result
differs, of those that lead to a value that backward uses. So a counter or a log that differs is no
finding. A step that is watched closely compares values, to 0.1% of a tensor's norm, or 5% in half
precision: the two runs may use different kernels.

Any other step compares which calls were made, and what they were given: numbers, random states,
and the versions of tensors from outside the region. A difference there is a warning, unless values
have shown that it does no harm at that call.

If that call takes what the first run left behind, such as a key-value cache, the finding says so.
"""

from __future__ import annotations

from collections.abc import Callable, Container, Hashable, Iterator
from dataclasses import dataclass, field, replace
from functools import cache, partial
from typing import Any, NamedTuple

from workbench.analysis import history, naming, op_facts
from workbench.analysis.paths import ops_by_reach
from workbench.checks.check import Breadth, Check, on
from workbench.record.data import Data
from workbench.record.failures import Failure
from workbench.record.findings import Evidence, Finding, Fix
from workbench.record.log import Log
from workbench.record.ops import Op, states_in, tensors_in
from workbench.record.readings import CheckpointedOp, Recomputation
from workbench.record.recording import Recording
from workbench.record.source import Place
from workbench.record.tensors import TensorState

KIND = "checkpoint-mismatch"
_SAME_INPUTS = "Have the region depend only on its arguments, and change state outside it."
_UNREAD = "unread"
"""In the key of a finding that no values bear out."""

# These are shares of a tensor's norm. The two runs may pick different or nondeterministic kernels.
_TOLERANCE, _TOLERANCE_IN_HALF = 1e-3, 5e-2
_Pair = tuple[CheckpointedOp | None, CheckpointedOp | None]


class _Verdict(NamedTuple):
    is_different: bool
    is_wrong: bool
    """It has made a gradient wrong."""


class CheckpointMismatch(Check):
    kind, breadth = KIND, Breadth.SEEN_COMING

    def start(self) -> None:
        self._reported: set[object] = set()
        """Each line counts once in a pass, however many regions it is in."""
        self._pass = 0
        self._harmless: set[Hashable] = set()
        """The calls that were given something else the second time, to no effect on a gradient."""

    def may_withdraw(self, key: Hashable) -> bool:
        return isinstance(key, tuple) and key[1] == _UNREAD

    @on(Recomputation)
    def on_recomputation(self, row: Recomputation) -> None:
        if not row.backward.finished:
            return
        if row.backward.id != self._pass:
            self._reported, self._pass = set(), row.backward.id
        unalike = self._unalike_calls(row)
        if not (unalike or row.has_values):
            return
        unused = cache(partial(_unused_calls, self.log, row))
        if pair := _Comparison(row, unalike, unused=unused).first_difference():
            self._report(row, pair)
        elif row.has_values:
            for call in unalike.values():
                self._harmless.add(call)
                self.findings.withdraw((self, _UNREAD, call))

    def _unalike_calls(self, row: Recomputation) -> dict[Hashable, Hashable]:
        """By key, those that only the recomputation makes, or that it gives something else."""
        pairs = ((a, b) for a, b in _pairs(row) if a is None or _is_given_others(a, b))
        calls = ((entry.key, _call_of(twin or entry)) for twin, entry in pairs)
        return {key: call for key, call in calls if call not in self._harmless}

    def _report(self, row: Recomputation, pair: _Pair) -> None:
        entry = next(filter(None, pair))
        key, unread_key = (self, entry.op.user_frame), (self, _UNREAD, _call_of(entry))
        if key in self._reported:
            return
        self._reported.add(key)
        if row.has_values:
            self.findings.withdraw(unread_key)
            self.findings.report(key, partial(_explain, row, pair))
        elif not self.findings.report(key, None):
            self.findings.report(unread_key, partial(_explain, row, pair))

    def explain_failure(self, recording: Recording, failure: Failure) -> Finding | None:
        rows = (each for each in reversed(recording.readings) if isinstance(each, Recomputation))
        row = next(rows, None)
        if row is None or failure.backward is None or row.backward.id != failure.backward.id:
            return None
        unalike = self._unalike_calls(row)
        pair = _Comparison(row, unalike, only_shapes=True).first_difference()
        pair = pair or _Comparison(row, unalike).first_difference()
        pair = pair or _first_with_other_settings(row)
        if pair is None and all(entry.has_finished for entry in row.again):
            keys = {entry.key for entry in row.again}
            pair = next(((entry, None) for entry in row.first if entry.key not in keys), None)
        return _explain(row, pair, recording) if pair else None


def _unused_calls(log: Log, row: Recomputation) -> set[int | None]:
    """Those with nodes that no gradient came to, as of a metric that is only logged."""
    start = (row.again if row.is_reentrant else row.first)[0].op.id
    passes = (each for each in list(log.backwards) if each.id >= row.backward.id)
    reached, others = ops_by_reach(log.nodes_since(start), passes)
    return others - reached


def _call_of(entry: CheckpointedOp) -> Hashable:
    return entry.op.user_frame, entry.op.expression


def _pairs(row: Recomputation) -> Iterator[tuple[CheckpointedOp | None, CheckpointedOp]]:
    """Each call of the recomputation, after its twin in the first run."""
    twins = {entry.key: entry for entry in row.first}
    return ((twins.get(entry.key), entry) for entry in row.again)


def _is_given_others(first: CheckpointedOp, again: CheckpointedOp) -> bool:
    """As far as that shows with no values."""
    is_redrawn = first.random_state != again.random_state
    return is_redrawn or _arguments_differ(first.op.given, again.op.given)


def _arguments_differ(first: tuple[Any, ...], again: tuple[Any, ...]) -> bool:
    for old, new in zip(first, again, strict=False):
        kind = type(old) if type(old) is type(new) else None
        if kind is TensorState:
            differs = old.storage == new.storage and old.version != new.version
        elif kind is tuple:
            differs = _arguments_differ(old, new)
        elif kind is float:
            differs = abs(old - new) > _TOLERANCE * abs(old)
        else:
            differs = old != new
        if differs:
            return True
    return False


@dataclass
class _Comparison:
    """One walk over the calls of a recomputation, each beside its twin in the first run."""

    row: Recomputation
    suspects: Container[Hashable]
    """The keys of the unalike calls that are not known to be harmless."""
    only_shapes: bool = False
    """Torch has refused a saved tensor's shape, so other values alone are not the cause."""
    unused: Callable[[], set[int | None]] = set
    _began_at: dict[int, _Pair] = field(default_factory=dict)
    """By storage, the first call that differed on the way to it."""
    _graphless: set[int] = field(default_factory=set)
    _extra: _Pair | None = None
    """The first call with a graph that only a reentrant recomputation makes."""

    def first_difference(self) -> _Pair | None:
        """The call at which a difference began that went on to reach a saved value."""
        row = self.row
        for twin, entry in _pairs(row):
            op = entry.op
            upstream = filter(None, (self._began_at.get(each.storage) for each in op.inputs))
            pair = min(upstream, key=_moment, default=(twin, entry))
            is_different, is_wrong = self._judge(twin, entry, pair)
            if is_wrong:
                return pair
            made = [state.storage for state in op.outputs if entry.has_finished or not twin]
            self._began_at.update(dict.fromkeys(made if is_different else (), pair))
            self._graphless.update(() if op.grad_enabled else made)
        is_unsettled = self.only_shapes or not row.has_values
        if self._extra and (is_unsettled or _values_differ(row.first[-1], row.again[-1])):
            return self._extra
        return None

    def _judge(self, twin: CheckpointedOp | None, entry: CheckpointedOp, pair: _Pair) -> _Verdict:
        row, op = self.row, entry.op
        is_suspect, follows = entry.key in self.suspects, pair[1] is not entry
        if twin is None:
            is_different = row.has_values or (is_suspect and bool(op.new_storages or op.writes))
            if is_different and _is_differentiated(op):
                self._extra = self._extra or pair
            # A reentrant first run has gradients off, and so may rightly take another branch.
            return _Verdict(is_different, _is_differentiated(op) and not row.is_reentrant)
        if row.has_values:
            is_suspect = entry.has_finished and _settings(twin) != _settings(entry)
        if entry.has_finished:
            return self._judge_results(twin, entry, is_suspect or follows)
        is_given_others = _sketches_differ(twin.constants, entry.constants, _TOLERANCE)
        is_wrong = (is_given_others or is_suspect or follows) and self._is_used(twin, entry)
        return _Verdict(False, is_wrong or (self.only_shapes and _takes_other_shapes(twin, entry)))

    def _judge_results(
        self, twin: CheckpointedOp, entry: CheckpointedOp, may_differ: bool
    ) -> _Verdict:
        op, is_read = entry.op, entry.sketches is not None and twin.sketches is not None
        if _layouts(twin.op.outputs) != _layouts(op.outputs):
            return _Verdict(True, self._is_used(twin, entry))
        is_different = _values_differ(twin, entry) if is_read else may_differ
        # Among calls that were read, a view leaves the verdict to the next. A selective checkpoint
        # is never read, and can skip a draw whose result it has kept.
        if not is_different or self.only_shapes or (self.row.has_values and not is_read):
            return _Verdict(is_different, False)
        # A Function's own calls have no nodes, so its result stands for what it has saved.
        is_of_a_function = any(s.requires_grad and s.storage in self._graphless for s in op.inputs)
        matters = is_of_a_function or not _has_one_derivative(twin.op, op)
        return _Verdict(True, matters and self._is_used(twin, entry))

    def _is_used(self, twin: CheckpointedOp, entry: CheckpointedOp) -> bool:
        in_the_graph = entry if self.row.is_reentrant else twin
        return _is_differentiated(entry.op) and in_the_graph.op.id not in self.unused()


def _is_differentiated(op: Op) -> bool:
    return op.grad_enabled and any(state.requires_grad for state in (op.outputs or op.inputs))


def _has_one_derivative(first: Op, again: Op) -> bool:
    """In both runs, whatever values it was given, as with noise that is only added."""
    name, inputs = again.name, again.inputs
    is_a_sum = op_facts.ADDS[name] or name == "__setitem__"
    is_scaled = op_facts.SCALES[name] and len(inputs) == 1
    if not (is_a_sum or is_scaled or op_facts.SELECTS[name] or op_facts.REARRANGES[name]):
        return False
    settings = [
        [each for each in op.args[: len(op.args) - is_a_sum] if not any(tensors_in(each))]
        for op in (first, again)
    ]
    is_alike = settings[0] == settings[1] and first.kwargs == again.kwargs
    return is_alike and all(each.is_floating for each in inputs)


def _first_with_other_settings(row: Recomputation) -> _Pair | None:
    return next(((a, b) for a, b in _pairs(row) if a and _settings(a) != _settings(b)), None)


def _settings(entry: CheckpointedOp) -> list[object]:
    return [value for value in entry.op.given if isinstance(value, (int, float))]


def _moment(pair: _Pair) -> int:
    return pair[1].op.id if pair[1] else 0


def _layouts(encoded: tuple[Any, ...]) -> list[object]:
    return [(state.shape, state.dtype) for state in states_in(encoded)]


def _takes_other_shapes(first: CheckpointedOp, again: CheckpointedOp) -> bool:
    return _layouts(first.op.args) != _layouts(again.op.args)


def _values_differ(first: CheckpointedOp, again: CheckpointedOp) -> bool:
    dtypes = (state.dtype for state in again.op.outputs)
    is_half = again.op.autocast or any(dtype in ("float16", "bfloat16") for dtype in dtypes)
    tolerance = _TOLERANCE_IN_HALF if is_half else _TOLERANCE
    return _sketches_differ(first.sketches or [], again.sketches or [], tolerance)


def _sketches_differ(first: list[list[float]], again: list[list[float]], tolerance: float) -> bool:
    return any(
        abs(old - new) > tolerance * max(before[0], after[0])
        for before, after in zip(first, again, strict=False)
        for old, new in zip(before, after, strict=False)
    )


def _explain(row: Recomputation, pair: _Pair, recording: Recording) -> Finding:
    first, again = (entry.op if entry else None for entry in pair)
    op = again or first
    assert op is not None
    name = naming.op_in_module(op)
    writes, advice, notes = [], _SAME_INPUTS, []
    is_unread = any(entry is None or entry.sketches is None for entry in pair)
    is_doubtful = is_unread and not row.has_values and recording.failure is None
    if first is None or again is None:
        message = (
            f"{name} runs only in {'the recomputation' if again else 'the first run'} of "
            "a checkpoint"
        )
        detail = "the two runs take different branches"
        advice = "Decide the branch outside the region, and pass the decision in."
    elif _shapes(first, again) != _shapes(again, first):
        message = f"{name} has other shapes when its checkpoint is recomputed"
        detail, is_doubtful = f"{_shapes(first, again)}, then {_shapes(again, first)}", False
    else:
        verb = "is given" if is_doubtful else "gives"
        message = f"{name} {verb} other values when its checkpoint is recomputed"
        detail = _changed_arguments(first, again)
        writes = _writes_between(recording, first, again)
        if op_facts.RANDOM[op.name]:
            advice = (
                "A checkpoint restores only torch's global generators, and only with "
                "`preserve_rng_state=True`. Seed this one inside the region, or draw outside it."
            )
    if again and (kept := _left_behind(recording, row, first, again)):
        writes = [kept]
        advice = (
            "The recomputation takes state that the first run replaced. Pass the state in as an "
            "argument, and store the new one outside the region."
        )
        if op_facts.JOINS[op.name]:
            advice = (
                "The first run added to a cache, and the recomputation adds to it again. Turn the "
                "cache off while training, as with `use_cache=False` in transformers, or fill it "
                "outside the region."
            )
    if recording.failure is None:
        message += f", so gradients are {'most likely ' * is_doubtful}wrong"
    if is_doubtful:
        notes = ["Its results were not read in this step."]
    elif recording.failure and not row.has_values and (earlier := _taking_data(row, op)):
        notes = [
            f"Before it, {naming.op_name(earlier)} {naming.at(earlier.place)} takes new data in "
            "each run. If that differs, it may be the cause."
        ]
    end = [Evidence("recomputed", row.backward.place)]
    place = first.place if first else _forward_place(row, op)
    return Finding(
        KIND,
        message,
        evidence=(Evidence("differs", place, detail, True, (first or op).id), *writes, *end),
        fix=Fix(advice, place),
        notes=tuple(notes),
        severity="warning" if is_doubtful else "error",
        certain=not is_doubtful,
    )


def _taking_data(row: Recomputation, differing: Op) -> Op | None:
    """The first call before it whose arguments the record does not show to be the same."""
    made = set().union(*(entry.op.new_storages for entry in row.again))
    for twin, op in ((first.op, again.op) for first, again in _pairs(row) if first):
        if op.id < differing.id:
            known = made | {state.storage for state in twin.inputs}
            is_new = any(not s.requires_grad and s.storage not in known for s in op.inputs)
            if is_new or Data in map(type, op.given):
                return twin
    return None


def _forward_place(row: Recomputation, again: Op) -> Place | None:
    """In a region that is all a library's, a recomputed call's own line is the backward call."""
    place = again.place
    forward = row.first[0].op.place if row.first else None
    if place and forward and again.user_frame == row.backward.user_frame:
        return replace(forward, library=place.library)
    return place


def _left_behind(
    recording: Recording, row: Recomputation, first: Op | None, again: Op
) -> Evidence | None:
    """An input of the recomputed call that was made in the first run, which did not take it."""
    if first is None and not op_facts.JOINS[again.name]:
        return None
    taken = {tensor.storage for tensor in first.inputs} if first else set()
    made = {tensor.storage for entry in row.first for tensor in entry.op.outputs} - taken
    for tensor in again.inputs:
        chain = history.view_chain(recording, tensor, again.id) if tensor.storage in made else []
        if chain and row.first[0].op.id <= chain[-1].op.id < row.backward.id:
            maker = chain[-1].op
            detail = f"makes the {tensor} that the recomputation takes"
            return Evidence("kept", maker.place, detail, event=maker.id)
    return None


def _shapes(op: Op, twin: Op) -> str:
    """Torch stops a recomputation inside its last call, which then has only operands to compare."""
    taken, given = (", ".join(map(str, tensors)) for tensors in (op.inputs, op.outputs))
    return given if op.outputs and twin.outputs else f"given {taken}"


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
