"""Which of the ops that cut a graph is to blame."""

from __future__ import annotations

import ast
from collections.abc import Sequence
from dataclasses import replace

from workbench.analysis import history, op_facts, reentrant
from workbench.analysis.dataflow import (
    Cut,
    CutReason,
    Dataflow,
    is_in_inference_mode,
    requires_grad_bit,
    value_inputs,
)
from workbench.analysis.syntax import (
    assigned_to,
    expression_at,
    mentions_after,
    own_nodes,
    scope_around,
    statement_around,
)
from workbench.record.failures import Failure
from workbench.record.frames import Event
from workbench.record.graph import Backward, GradSwitch
from workbench.record.messages import (
    is_a_checkpoint_without_a_graph,
    is_unused_input,
    lacks_a_graph,
)
from workbench.record.ops import Op, tensors_in
from workbench.record.readings import InferenceEntered
from workbench.record.recording import Recording
from workbench.record.source import Place, principal_place
from workbench.record.tensors import TensorState


def differentiated(op: Op) -> tuple[list[TensorState], list[TensorState]]:
    """The outputs of a call of `backward` or `grad`, and its `inputs`."""
    outputs = list(tensors_in(op.arguments[0].value)) if op.arguments else []
    return outputs, list(tensors_in(op.argument("inputs")))


def cuts_behind(recording: Recording, failure: Failure) -> list[Cut] | None:
    """The cuts that explain an error, or None if torch does not complain of a missing graph."""
    if failure.op is None:
        return None
    outputs, inputs = differentiated(failure.op)
    if lacks_a_graph(failure.message):
        bare = [output for output in outputs if not output.requires_grad]
        return Dataflow(recording, bare, failure.op.id, only_constants=True).cuts(
            requires_grad_bit
        )[0]
    if is_unused_input(failure.message):
        return blocking(Dataflow(recording, outputs, failure.op.id), inputs)
    return None


def cuts_in_a_checkpoint(recording: Recording, failure: Failure) -> list[Cut]:
    """For a reentrant one whose recomputation has given no result with a graph."""
    if not (failure.custom and is_a_checkpoint_without_a_graph(failure.message)):
        return []
    flow = Dataflow(recording, failure.custom.recomputed, failure.id, only_constants=True)
    pairs = reentrant.recomputations(history.latest_ops(recording, history.MOST_OPS_OF_A_STEP))
    firsts = {again: first for first, again in pairs.items()}
    # The first run has the program's own stack, where the second has that of `backward()`.
    found = flow.cuts(requires_grad_bit)[0]
    return [cut._replace(op=firsts[cut.op], reader=None) for cut in found if cut.op in firsts]


def blocking(flow: Dataflow, tensors: Sequence[TensorState]) -> list[Cut]:
    """The cuts that leave some of the tensors with no gradient at all. Bit i is tensor i."""
    used = map(flow.recording.as_used, tensors)
    bits = {t.key: 1 << i for i, t in enumerate(used) if t.requires_grad}
    cuts, surviving = flow.cuts(lambda tensor: bits.get(tensor.key, 0))
    return [
        cut._replace(blocked_bits=cut.blocked_bits & ~surviving)
        for cut in cuts
        if cut.blocked_bits & ~surviving
    ]


def switch_before(recording: Recording, op: Op) -> GradSwitch | None:
    """The grad mode is each thread's own, and the engine sets it anew for a backward pass."""
    switches = [] if is_in_inference_mode(op) else list(recording.grad_switches.values())[::-1]
    last = next((s for s in switches if s.id < op.id and s.frame.thread == op.frame.thread), None)
    return None if last and op.is_in_backward and not last.frame.in_backward else last


def inference_block(recording: Recording, op: Op) -> Place | None:
    """The line that entered the `inference_mode` which an op ran in."""
    rows = reversed(recording.readings if is_in_inference_mode(op) else ())
    blocks = (row for row in rows if isinstance(row, InferenceEntered) and row.id < op.id)
    return next((b.call.place for b in blocks if b.call.frame.thread == op.frame.thread), None)


def ranked(recording: Recording, cuts: Sequence[Cut]) -> list[Cut]:
    """One cut for each line or `no_grad` block, with the least likely to be deliberate first."""
    groups: dict[object, Cut] = {}
    for cut in cuts:
        key: object = str(cut.op.place)
        if cut.reason is CutReason.GRAD_OFF:
            apply = history.outermost_apply(recording, cut.op)
            switch = switch_before(recording, cut.op)
            # A block inside a reentrant checkpoint is the program's own.
            if not (switch and switch.id > apply.id and apply.grad_enabled):
                cut, switch = cut._replace(op=apply), switch_before(recording, apply)
            key = ("off", switch and str(principal_place(switch.stack)))
        elif cut.reason is CutReason.CACHED_CAST:
            key = CutReason.CACHED_CAST
        elif cut.reason is CutReason.FUNCTION:
            cut = cut._replace(op=history.outermost_apply(recording, cut.op))
            key = str(cut.op.place)
        elif is_unrecorded_rewrap(cut):
            cut = cut._replace(op=_at_the_wrapping(cut.op))
        first = groups.setdefault(key, cut)
        groups[key] = first._replace(
            blocked_bits=first.blocked_bits | cut.blocked_bits, is_last=first.is_last or cut.is_last
        )
    sufficient = [cut for cut in groups.values() if cut.is_last] or list(groups.values())
    return sorted(
        sufficient, key=lambda cut: (cut.reason, -cut.blocked_bits.bit_count(), -cut.op.id)
    )


def is_unrecorded_rewrap(cut: Cut) -> bool:
    """No mode sees `nn.Parameter(t)` or `Variable(t)`, so the op that made `t` stands for it.

    A wrapper that does not require grad cuts as `detach` does, and is as often meant.
    """
    op = cut.op
    if op.name in ("tensor", "new_tensor") or not any(each.requires_grad for each in op.outputs):
        return False
    if cut.reason is CutReason.DETACH and not (op_facts.DETACHES[op.name] or op.writes):
        return _shows_a_wrapping(_at_the_wrapping(op).place)
    return cut.reason is CutReason.REWRAP


def _shows_a_wrapping(place: Place | None) -> bool:
    return place is not None and any(call in place.source for call in ("Parameter(", "Variable("))


def _at_the_wrapping(op: Op) -> Op:
    """The op, moved to the line that passes its result to `Parameter` or `Variable`, if any."""
    place, made = op.place, expression_at(op.place)
    name = assigned_to(place) if place else None
    if place is None or made is None or name is None:
        return op
    lines = [
        node.lineno
        for node in own_nodes(scope_around(place, made))
        if isinstance(node, ast.Call)
        and ast.unparse(node.func).endswith(("Parameter", "Variable"))
        and any(ast.unparse(arg) == name for arg in node.args)
        and node.lineno >= place.line
    ]
    if not lines:
        return op
    source = place.lines[min(lines) - 1].strip()
    return op.moved_to(replace(place, line=min(lines), source=source, span=None))


def feeds_another_loss(recording: Recording, cut: Cut) -> bool:
    """Undoing the cut would then undo it for that one too."""
    op = cut.op
    reached = {each.key for each in op.outputs}
    latest = history.latest_ops(recording, history.MOST_OPS_OF_A_STEP)
    later = [each for each in latest if each.id > op.id]
    waiting: set[tuple[int, int]] = set()  # Losses that no call has taken yet.
    for each in later:
        if not reached.isdisjoint(taken := [tensor.key for tensor in value_inputs(each)]):
            reached.update(tensor.key for tensor in each.outputs)
            waiting.difference_update(taken)
            waiting.update(t.key for t in each.outputs if t.requires_grad and t.shape == ())
    passes = [b for b in recording.backwards.values() if b.id > op.id and not b.is_grad]
    fed = {b.stack for b in passes if any(each.key in reached for each in b.outputs)}
    waiting.difference_update(each.key for b in passes for each in b.outputs)
    if len(fed) > 1 or (fed and waiting):
        return True
    return recording.failure is not None and _is_yet_to_be_read(op, later)


def _is_yet_to_be_read(op: Op, later: Sequence[Op]) -> bool:
    """An error has stopped the program before a line that names the op's result."""
    place, node = op.place, expression_at(op.place)
    name = assigned_to(place) if place else None
    if not (place and node and name):
        return False
    places = (each.place for each in later)
    last = max((each.line for each in places if each and each.code == place.code), default=0)
    mentions = mentions_after(place, statement_around(place, node), name)
    return any(mention.lineno > max(last, place.line) for mention in mentions)


def is_certain(cuts: Sequence[Cut]) -> bool:
    """Whether the first of some ranked cuts is beyond doubt."""
    first = cuts[0]
    if is_unrecorded_rewrap(first):
        return _shows_a_wrapping(first.op.place)
    return not any(
        other.reason is first.reason and other.blocked_bits & first.blocked_bits
        for other in cuts[1:]
    )


def are_in_one_library_call(*events: Event) -> bool:
    """One expression of the user's led to them all, in one package other than torch."""
    places = [event.place for event in events]
    packages = {place.most_telling.package if place else None for place in places}
    is_one_call = len({event.user_frame for event in events}) == len(packages) == 1
    return is_one_call and packages.isdisjoint((None, "torch"))


def pass_of(recording: Recording, op: Op) -> Backward | None:
    """The pass that a call of `grad` ran."""
    return next((each for each in recording.backwards.values() if each.id > op.id), None)
