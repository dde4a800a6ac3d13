"""`detached-graph`: a term is added to the loss after it has lost its graph.

In `loss + 0.1 * penalty.item()`, the penalty changes the printed loss and no gradient. The cause is
the call that cut it. This is a warning, for a term that was computed in the same step from
weights that the rest of the loss trains. Making it a leaf, as by
`torch.tensor(penalty, requires_grad=True)`, does not bring the graph back.

A constant that multiplies a term, as a baseline or an adaptive weight does, draws none. Nor does a
value that is also used in a term with a graph, as a target is or the maximum in a log-sum-exp, or a
trick such as `loss - loss.detach()`. Nor does the logarithm of a mask, as in `Uniform.log_prob`, a
term that one call of a library both cuts and adds, or one of a VQ-VAE's two mirrored terms while
its side is frozen.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Hashable, Iterator
from functools import partial

from workbench.analysis import cuts, history, op_facts
from workbench.analysis.changes import Routines
from workbench.analysis.dataflow import (
    Cut,
    CutReason,
    Dataflow,
    Dependency,
    requires_grad_bit,
    sources_of,
    value_inputs,
)
from workbench.analysis.edits import rewrites
from workbench.analysis.escapes import escapes_by_reader, takes_a_foreign_value
from workbench.analysis.paths import leaves_under
from workbench.analysis.steps import adds_a_constant
from workbench.checks.check import Check, on
from workbench.checks.support import phrases, remedies
from workbench.record.findings import Evidence, Finding
from workbench.record.graph import Backward
from workbench.record.ops import Op, Value
from workbench.record.recording import Recording
from workbench.record.tensors import TensorState
from workbench.record.training import Step

KIND = "detached-graph"
_MOST_TERMS, _CALLS_COMPARED, _PASSES_KEPT = 200, 4, 8


class DetachedTerm(Check):
    kind = KIND

    def start(self) -> None:
        self._passes, self._routines = deque([0], maxlen=_PASSES_KEPT), Routines(self.log)
        self._found: set[Hashable] = set()
        self._steps: deque[Step] = deque(maxlen=_PASSES_KEPT)
        self._latest = 0

    @on(Step)
    def on_step(self, step: Step) -> None:
        self._steps.append(step)
        if self._latest > self._passes[-1]:
            self._passes.append(self._latest)

    def _trains(self, backward: Backward) -> bool:
        """A pass with `inputs` may be for a derivative, an attack or a saliency map."""
        if not backward.is_partial:
            return True
        asked = set() if backward.create_graph else {each.identity for each in backward.inputs}
        return bool(asked) and any(not asked.isdisjoint(step.applied) for step in self._steps)

    @on(Backward)
    def on_backward(self, backward: Backward) -> None:
        if not backward.finished or backward.is_nested or not self._trains(backward):
            return
        if adds_a_constant(self.log, backward):
            key, explain = (self, backward.user_frame), partial(_explain, backward)
            # Two losses may both be computed before either gets its pass.
            earlier = [each for each in self._passes if not backward.has_a_root_before(each)]
            since = earlier[-1] if earlier else self._passes[0]
            # A harmless constant has the engine ask ever more rarely, and a cut can start late.
            anew = key not in self._found and self._routines.is_new(since, backward.id)
            if self.findings.report(key, explain, since, anew):
                self._found.add(key)
            else:
                self._found.discard(key)
        if not backward.graphless:
            self._latest = backward.id
            # One that only measures a term can lie between a cut and the loss.
            if not (backward.is_partial and backward.retain_graph):
                self._passes.append(backward.id)


def _explain(backward: Backward, recording: Recording) -> Finding | None:
    sums, parts, terms = _take_apart(recording, backward)
    takes_numbers = any(takes_a_foreign_value(recording, op) for op in sums)
    escapes = escapes_by_reader(recording, backward.id) if takes_numbers else {}
    leaves = {leaf.storage for leaf in leaves_under(recording, backward.roots)}
    trained = leaves & {each.storage for each in backward.inputs} if backward.is_partial else leaves
    computed = parts - leaves
    found = [
        (op, *each)
        for op in sums
        for each in _cuts_into(recording, op, escapes.get(op.id, []), computed)
    ]
    rewrapped = {term: cut for term in terms if (cut := _cut_behind_a_leaf(recording, *term))}
    terms = [term for term in terms if term not in rewrapped]
    if sums:
        found += [(recording.ops.get(at, sums[0]), cut, True) for (_, at), cut in rewrapped.items()]
    if not found:
        return None
    elsewhere = {op for tensor, at in terms for op in Dataflow(recording, [tensor], at).ops()}
    lost = []
    for op, cut, is_only_cut in found:
        upstream = Dataflow(recording, value_inputs(cut.op), cut.op.id).ops()
        sources = {
            t.storage for each in (*upstream, cut.op) for t in value_inputs(each) if t.requires_grad
        }
        is_used = any(_are_alike(recording, cut.op, other) for other in elsewhere)
        is_used = is_used or any(_mirrors(cut, other) for other in elsewhere)
        if not (is_used or sources & computed) and sources & trained:
            lost.append((op, cut, remedies.for_a_cut(recording, cut, is_only_cut)))
    if not lost:
        return None
    op, cut, fix = lost[0]
    return Finding(
        KIND,
        "a term of the loss has no graph, so it adds nothing to any gradient",
        evidence=(
            *phrases.cut_evidence(recording, cut),
            Evidence("added", op.place, "as a constant", event=op.id),
            Evidence("backward", backward.place),
        ),
        fix=rewrites.with_the_like(fix, (each for _, _, each in lost)),
        severity="warning",
    )


def _mirrors(cut: Cut, other: Op) -> bool:
    """Each of two terms pulls one of the same two tensors to the other, and one is frozen."""
    reader = cut.reader
    if cut.reason is not CutReason.DETACH or reader is None or reader.name != other.name:
        return False
    storages = {each.storage for each in reader.inputs}
    return len(storages) == 2 and storages == {each.storage for each in other.inputs}


def _are_alike(recording: Recording, op: Op, other: Op, depth: int = _CALLS_COMPARED) -> bool:
    """The same op, or the same expression written out twice, such as `y.max().detach()`."""
    if op.id == other.id or op.name != other.name or not depth or op_facts.RANDOM[op.name]:
        return op.id == other.id

    def are_equal(own: Value, others: Value) -> bool:
        if not (isinstance(own, TensorState) and isinstance(others, TensorState)) or own == others:
            return own == others
        makers = sources_of(recording, own, op.id)[:1] + sources_of(recording, others, other.id)[:1]
        return len(makers) == 2 and _are_alike(recording, makers[0], makers[1], depth - 1)

    return len(op.given) == len(other.given) and all(map(are_equal, op.given, other.given))


def _take_apart(
    recording: Recording, backward: Backward
) -> tuple[list[Op], set[int], list[tuple[TensorState, int]]]:
    """The additions that make up the loss, the storages of its parts, and its other operands."""
    sums, terms = [], []
    queue = [(output, backward.id) for output in backward.outputs]
    for tensor, moment in queue:
        op = next(iter(sources_of(recording, tensor, moment)), None)
        name = op.name if op else ""
        live = [each for each in value_inputs(op) if each.requires_grad] if op else []
        is_sum = op_facts.SUMS[name]
        is_scaled = op_facts.SCALES[name] and len(live) == 1
        apply = history.function_around(recording, op) if op else None
        is_passed_on = apply is not None and op_facts.PASSES_GRADIENTS_ON[apply.name]
        if op and len(queue) < _MOST_TERMS and (is_sum or is_scaled or is_passed_on):
            sums += [op] if is_sum else []
            queue += [(each, op.id) for each in live]
            terms += [(each, op.id) for each in op.inputs if is_scaled and not each.requires_grad]
        else:
            terms.append((tensor, moment))
    return sums, {tensor.storage for tensor, _ in queue}, terms


def _cuts_into(
    recording: Recording, op: Op, escapes: list[int], parts: set[int]
) -> Iterator[tuple[Cut, bool]]:
    """The likeliest cut behind an addition's constants, if any, and whether it is the only one."""
    constants = [tensor for tensor in op.inputs if not tensor.requires_grad]
    numbers = [Dependency(escape, None) for escape in escapes]
    if constants or numbers:
        flow = Dataflow(recording, constants, op.id, only_constants=True, numbers=numbers)
        found = [cut._replace(reader=cut.reader or op) for cut in flow.cuts(requires_grad_bit)[0]]
        # As in `soft + (hard - soft)`, where the constant only changes the value that is shown.
        cut_from = {t.storage for cut in found for t in cut.op.inputs if t.requires_grad}
        # The same goes for a weight less a copy of itself, as in a linear proximal term.
        is_a_copy = all(op_facts.SELECTS[each.name] for each in flow.ops())
        live = {tensor.storage for tensor in op.inputs if tensor.requires_grad}
        if cut_from & parts or (is_a_copy and cut_from & live):
            return
        masks = _masks_under_a_log(flow)
        found = [cut for cut in found if cut.op.id not in masks]
        found = [cut for cut in found if not cuts.are_in_one_library_call(cut.op, op)]
        if not any(cut.reason is CutReason.FIRST_DERIVATIVE for cut in found):
            # A count of detached values would have no gradient without the `detach` either.
            is_a_count = any(not t.is_floating for each in flow.ops() for t in each.outputs)
            meant = (CutReason.DETACH, CutReason.GRAD_OFF) if is_a_count else ()
            ranked = [cut for cut in cuts.ranked(recording, found) if cut.reason not in meant]
            yield from ((cut, len(found) == 1) for cut in ranked[:1])


def _cut_behind_a_leaf(recording: Recording, term: TensorState, moment: int) -> Cut | None:
    """As in `torch.tensor(value, requires_grad=True)`, whose gradient reaches nothing else."""
    made = history.producer(recording, term, moment) if term.requires_grad else None
    is_trained = any(
        term.is_same_tensor(p) for each in recording.optimizers for p in each.parameters
    )
    if made is None or is_trained or not op_facts.COPIES_INTO_A_LEAF[made.op.name]:
        return None
    if made.op.id < history.last_full_pass(recording, moment):
        return None
    found = Dataflow(recording, [term], moment).cuts(requires_grad_bit)[0]
    return next((cut for cut in cuts.ranked(recording, found) if cut.is_last), None)


def _masks_under_a_log(flow: Dataflow) -> set[int]:
    """The comparisons that only say where a density is 0. They add 0 or `-inf`."""
    comparisons: dict[int, set[int]] = {}
    found: set[int] = set()
    for op in flow.ops():
        behind = [comparisons.get(each.source) for each in flow.dependencies[op.id]]
        joined = set[int]().union(*filter(None, behind))
        if any(output.dtype == "bool" for output in op.outputs):
            comparisons[op.id] = {op.id, *joined}
        elif all(behind) and op.name == "log":
            found |= joined
        elif all(behind) and (op_facts.SELECTS[op.name] or op_facts.MULTIPLIES[op.name]):
            comparisons[op.id] = joined
    return found
