"""Values, gradients and each loss term's share of them, computed again when someone asks."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import GradientEdge, get_gradient_edge, saved_tensors_hooks

from workbench.analysis import naming, reentrant
from workbench.analysis.parameters import Histories, layers_of
from workbench.record.graph import Backward, Node
from workbench.record.log import Log
from workbench.record.messages import is_out_of_memory
from workbench.record.ops import Op, tensors_in
from workbench.record.recomputed import Attribution, Statistics
from workbench.record.recording import Recording
from workbench.recorder.probes.tape import Tape
from workbench.recorder.replay.calls import IS_GONE, Call, Gone, apart_from_the_program
from workbench.recorder.replay.recomputation import Recomputation
from workbench.recorder.replay.terms import Part, terms_of
from workbench.torchapi.graph import LiveNode
from workbench.torchapi.modes import may_compute
from workbench.torchapi.tensors import base_of

Tensors = list[Tensor | None]
_BINS = 32
_WOULD_HAVE = "That backward pass failed first. This is the gradient that it would have sent."


@contextlib.contextmanager
def _answering(what: str) -> Iterator[None]:
    problem = ""
    if not may_compute():
        raise ValueError(f"{what} cannot be computed inside a transform or a dispatch mode")
    try:
        with apart_from_the_program(), torch.enable_grad():
            yield
    except (Gone, RuntimeError, MemoryError) as error:
        is_full = isinstance(error, MemoryError) or is_out_of_memory(str(error))
        problem = "the replay ran out of memory" if is_full else str(error).partition("\n")[0]
    if problem.endswith(IS_GONE):
        problem += ". Ask while a variable still holds that step's batch, as at the end of the step"
    if problem:  # Raised out here, it holds none of the replay's tensors.
        raise ValueError(f"{what} cannot be computed: {problem}")


class Queries:
    """Each answer comes with its doubts. `recording` is the asker's, and gives the names."""

    def __init__(self, log: Log, tape: Tape) -> None:
        self._log, self._tape = log, tape

    def _step_of(self, op: Op) -> tuple[Recomputation, Op]:
        step = Recomputation(self._log, self._tape, op.id)
        op = step.first_run_of(op) or op
        own = step.record.ops.get(op.id)
        if op.is_in_backward:
            raise Gone("it ran inside a backward pass, and only forward calls are replayed")
        if not (own or op).outputs:
            raise Gone("it gave no tensor")
        if own is None or own != op:
            raise Gone("it is not in this trace, or the buffer has dropped it")
        if self._tape.has_only_a_sample_of(own):
            raise Gone("it ran under vmap, and cannot be repeated there")
        return step, own

    def value(self, op: Op, recording: Recording) -> tuple[Tensors, list[str]]:
        with _answering(f"the value of {naming.op_name(op)} {naming.at(op.place)}"):
            step, op = self._step_of(op)
            (results,) = [call.results for call in step.forward([op], []) if call.op.id == op.id]
            return [each.detach().clone() for each in results], step.doubts(recording)

    def gradient(self, op: Op, recording: Recording) -> tuple[Tensors, list[str]]:
        with _answering(f"the gradient of {naming.op_name(op)} {naming.at(op.place)}"):
            found, obstacles, doubts = self._gradients([op], recording)
            if obstacles:
                raise Gone(*obstacles.values())
            own = next(iter(found.values()), None) or [None] * len(op.outputs)
            return [None if each is None else each.clone() for each in own], doubts

    def gradient_norms(
        self, ops: Sequence[Op], recording: Recording
    ) -> tuple[dict[int, float], list[str]]:
        """By op id, for those that a gradient reached."""
        with _answering("the gradients"):
            found, obstacles, doubts = self._gradients(ops, recording)
            doubts += [f"Some are left out: {each}." for each in list(obstacles.values())[:1]]
            reached = {key: own for key, own in found.items() if any(g is not None for g in own)}
            return {key: math.sqrt(_dot(own, own)) for key, own in reached.items()}, doubts

    def statistics(
        self, op: Op, recording: Recording, of_gradient: bool
    ) -> tuple[list[Statistics | None], list[str]]:
        tensors, doubts = (self.gradient if of_gradient else self.value)(op, recording)
        with _answering("the statistics"):
            return list(map(_statistics_of, tensors)), doubts

    def _gradients(
        self, ops: Sequence[Op], recording: Recording, is_repaired: bool = False
    ) -> tuple[dict[int, Tensors], dict[int, str], list[str]]:
        """By op id the gradients, and why others cannot be had; then the doubts."""
        step, first = self._step_of(ops[0])
        ops = [first, *(step.record.ops[op.id] for op in ops[1:] if op.id in step.record.ops)]
        targets = {op.id: step.nodes_for(op) for op in ops}
        ids = {node.id for own in targets.values() for node in own}
        if not (passes := _passes_that_reach(step, ids, first.id)):
            return {}, {}, []
        edges: dict[int, list[_Arrival | None]] = {}
        with _saving_copies(is_repaired):
            for call in step.forward(ops, passes):
                if call.op.id in targets:
                    edges[call.op.id] = _arrivals(call, step.is_rewritten(call.op))
        nodes = step.nodes_under(passes)
        blocked, obstacles = step.obstacles(nodes), {}
        for op in ops:
            reasons = [blocked.get(node.id) for node in targets[op.id]]
            reasons += [step.replay.failed.get(op.id)]
            if reentrant.region_of(op):
                reasons += map(step.obstacle, targets[op.id])
            if reason := next(filter(None, reasons), None):
                obstacles[op.id], edges[op.id] = reason, []
        wanted = [each.edge for own in edges.values() for each in own if each]
        roots = [pair for own in step.roots.values() for pair in own]
        try:
            got = iter(_backward(roots, wanted))
        except RuntimeError as error:
            if is_repaired or passes[-1].finished or is_out_of_memory(str(error)):
                raise
            found, obstacles, doubts = self._gradients(ops, recording, True)
            return found, obstacles, [*doubts, _WOULD_HAVE]
        found = {
            key: [each.part_of(next(got)) if each else None for each in own]
            for key, own in edges.items()
        }
        way = set(ids)
        for node in nodes:
            way.update([node.id] if way.intersection(node.parents) else ())
        hooks = _hook_doubts(step, passes, [node for node in nodes if node.id in way])
        return found, obstacles, step.doubts(recording) + hooks

    def attribution(
        self, recording: Recording, moment: int | None = None
    ) -> tuple[list[Attribution], list[str]]:
        """Of the latest loss, or of the one whose backward pass began at `moment`."""
        with _answering("the attribution"):
            passes = [b for b in recording.backwards.values() if not b.is_nested]
            passes = [each for each in passes if moment in (None, each.id)]
            if not passes:
                raise Gone("no backward pass was recorded, so there is no loss to split")
            backward = ([each for each in passes if not each.is_grad] or passes)[-1]
            step = Recomputation(self._log, self._tape, backward.id)
            makers: dict[LiveNode, Op] = {}
            with _saving_copies(not backward.finished):
                for call in step.forward([], [backward]):
                    _note_makers(call, makers)
            nodes = step.nodes_under([backward])
            layers, left_out = _layers(step, backward, nodes, recording)
            if not layers:
                raise Gone(left_out or "the loss reaches no parameter")
            terms = terms_of(step.roots[backward.id], makers, step.record)
            rows = []
            for place, parts in terms:
                others = [part for _, own in terms if own is not parts for part in own]
                own, rest = _sent(parts, layers), _sent(others, layers)
                rows += [
                    Attribution(place, name, *_sizes(own[name], rest[name])) for name in layers
                ]
            scaling = (op for op in step.ops if op.frame.in_scaler)
            scales = [s for op in scaling for s in op.inputs if s.shape in ((), (1,))]
            doubts = step.doubts(recording, scales) + _hook_doubts(step, [backward], nodes)
            doubts += [f"Some modules are left out: {left_out}."] * bool(left_out)
            return rows, doubts + [_WOULD_HAVE] * (not backward.finished)


def _saving_copies(is_on: bool) -> contextlib.AbstractContextManager[object]:
    """Backward can then go on past a write to a saved tensor."""
    if not is_on:
        return contextlib.nullcontext()
    return saved_tensors_hooks(lambda tensor: tensor.detach().clone(), lambda copy: copy)


def _passes_that_reach(step: Recomputation, nodes: set[int], moment: int) -> list[Backward]:
    """Gradients add up over calls of `backward`, as in `.grad`. Failing those, the latest pass."""
    later = [each for each in step.record.backwards.values() if each.id > moment]
    if not later:
        raise Gone("no backward pass has run since")
    passes = [each for each in later if any(n.id in nodes for n in step.nodes_under([each]))]
    return [each for each in passes if each.finished and not each.is_grad] or passes[-1:]


def _hook_doubts(step: Recomputation, passes: Sequence[Backward], way: Sequence[Node]) -> list[str]:
    return [
        f"This lacks any change that a hook made to the gradient: {each}."
        for each in step.hooks(passes, way)
    ]


class _Arrival:
    """Where the gradient of a result arrives, whatever is written to that result later."""

    def __init__(self, result: Tensor, is_written: bool) -> None:
        # After a write, the gradient of a view goes to its base and not through its own node.
        base = base_of(result) if is_written else None
        self.edge = get_gradient_edge(result if base is None else base)
        self._tensors = None if base is None else (result, base)

    def part_of(self, gradient: Tensor | None) -> Tensor | None:
        if gradient is None or self._tensors is None:
            return gradient
        view, base = self._tensors
        whole = gradient.new_empty_strided(base.shape, base.stride()).copy_(gradient)
        offset = view.storage_offset() - base.storage_offset()
        return whole.as_strided(view.shape, view.stride(), offset)


def _arrivals(call: Call, is_written: bool) -> list[_Arrival | None]:
    op = call.op
    has_a_graph = op.grad_enabled or reentrant.region_of(op)
    return [
        _Arrival(each, is_written) if has_a_graph and each.requires_grad else None
        for each in call.results
    ]


def _backward(roots: Sequence[tuple[Any, Tensor]], inputs: Sequence[GradientEdge]) -> Tensors:
    if not (roots and inputs):
        return [None] * len(inputs)
    outputs, starts = zip(*roots, strict=True)
    return list(torch.autograd.grad(outputs, inputs, starts, retain_graph=True, allow_unused=True))


def _note_makers(call: Call, makers: dict[LiveNode, Op]) -> None:
    pending = [each.grad_fn for each in call.results] if call.op.grad_enabled else []
    while pending:
        node: Any = pending.pop()
        if node is not None and node not in makers and node.next_functions:
            makers[node] = call.op
            pending += [parent for parent, _ in node.next_functions]


def _layers(
    step: Recomputation, backward: Backward, nodes: Sequence[Node], recording: Recording
) -> tuple[dict[str, list[Tensor]], str]:
    """Those that the step used, each with the replay's leaves; and why any is left out."""
    histories, blocked = Histories(recording), step.obstacles(nodes)
    reasons = {histories.find(n.leaf): blocked[n.id] for n in nodes if n.leaf and n.id in blocked}
    # What a reentrant checkpoint's parameters get is not in the recorded graph.
    for node in nodes:
        if reason := blocked.get(node.id) or step.obstacle(node):
            inside = step.inside(node.op) if node.op else []
            reasons |= {histories.find(s): reason for op in inside for s in op.inputs}
    leaves = {histories.find(s): t for s, t in (*step.replay.cuts, *step.replay.leaves)[::-1]}
    flat = {s.storage for s, _ in step.replay.leaves if not getattr(histories.find(s), "name", "")}
    for each in (each for each in histories.parameters if each not in leaves):
        if each.tensor.shard:
            reasons[each] = "some weights are sharded, and a replay runs no collective"
        elif each.paths and each.tensor.requires_grad and each.tensor.storage in flat:
            reasons[each] = "the graph has another leaf over some weights, as FSDP's flat one is"
    passes = [each for each in step.record.backwards if each < backward.id]
    calls = (op for op in step.ops if max(passes, default=0) < op.id < backward.id)
    given = (state for op in calls if op.grad_enabled for state in op.inputs)
    used = {histories.find(state) for state in given if state.requires_grad}
    if backward.op and (inputs := backward.op.argument("inputs")):
        chosen = set(map(histories.find, tensors_in(inputs)))
        leaves = {each: leaf for each, leaf in leaves.items() if each in chosen}
    layers, left_out = {}, ""
    for name, own in layers_of(histories.parameters).items():
        if reason := next(filter(None, map(reasons.get, own)), ""):
            left_out = reason
        elif any(each in leaves or each in used for each in own):
            layers[name] = [leaves[each] for each in own if each in leaves]
    return layers, left_out


def _sent(parts: Sequence[Part], layers: dict[str, list[Tensor]]) -> dict[str, Tensors]:
    """Backward runs with any scale, as the program's did, since float16 could underflow."""
    inputs = [get_gradient_edge(leaf) for own in layers.values() for leaf in own]
    scale = max((part.scale for part in parts), default=1.0)
    roots = [(part.edge, part.weight * (scale / part.scale)) for part in parts if part.edge]
    got = (each if each is None else each / scale for each in _backward(roots, inputs))
    return {name: [next(got) for _ in own] for name, own in layers.items()}


def _sizes(own: Tensors, rest: Tensors) -> tuple[float, float | None]:
    norm, others = math.sqrt(_dot(own, own)), math.sqrt(_dot(rest, rest))
    if not (norm and others):
        return norm, None
    return norm, min(max(_dot(own, rest) / norm / others, -1.0), 1.0)


def _dot(first: Tensors, second: Tensors) -> float:
    pairs = ((a, b) for a, b in zip(first, second, strict=True) if a is not None and b is not None)
    return sum(float(torch.vdot(_elements(a), _elements(b)).real) for a, b in pairs)


def _elements(tensor: Tensor) -> Tensor:
    """In double precision where the device has it, since squares overflow early."""
    dense = (tensor.cpu() if tensor.is_mps else tensor).to_dense().flatten()
    return dense.to(torch.complex128 if tensor.is_complex() else torch.float64)


def _statistics_of(tensor: Tensor | None) -> Statistics | None:
    if tensor is None or not (count := tensor.numel()):
        return None
    elements = _elements(tensor.abs() if tensor.is_complex() else tensor)
    finite = elements[elements.isfinite()].cpu()
    shares = int((finite == 0).sum()) / count, 1 - len(finite) / count
    if not len(finite):
        return Statistics(math.nan, math.nan, math.nan, math.nan, *shares, [])
    least, most = float(finite.min()), float(finite.max())
    positions = (finite / 2 - least / 2) / (most / 2 - least / 2 or 1.0)
    bins = (positions * _BINS).long().clamp(max=_BINS - 1).bincount(minlength=_BINS)
    return Statistics(
        least, most, float(finite.mean()), float(finite.norm()), *shares, bins.tolist()
    )
