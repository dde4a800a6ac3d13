"""Replaying a step for probes, which see it as if they had been on when it ran."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from itertools import starmap

import torch
from msgspec.structs import replace
from torch import Tensor

from workbench.analysis import naming
from workbench.analysis.paths import reachable_from
from workbench.common.clock import tick
from workbench.record.graph import Backward, Node, NodeRun, Saved
from workbench.record.log import Log
from workbench.record.messages import is_out_of_memory
from workbench.record.ops import Op
from workbench.record.recording import Recording
from workbench.record.tensors import TensorState
from workbench.record.training import Step
from workbench.recorder.probe import LiveGradients, Probe
from workbench.recorder.probes.tape import Tape
from workbench.recorder.replay.calls import Gone, Replay
from workbench.recorder.replay.functions import has_its_own_backward
from workbench.torchapi.graph import ACCUMULATE_GRAD, LiveNode
from workbench.torchapi.wrapping import OwnHook

_PASSES_READ = 4
"""A graph can be made a few passes before its own, as a generator's is."""


def recent_rows(log: Log, tape: Tape, moment: int) -> tuple[list[Op], list[Node]]:
    """Those from a few passes before a moment up to now.

    If a pass began then, they go back as far as its graph does, unless a step came in between.
    """
    rows = [row for row in list(log.backwards) if not row.is_nested]
    passes = sorted({row.id for row in rows if row.id < moment})
    roots = [root for row in rows if row.id == moment for root in row.roots]
    steps = (row.id for row in filter(None, list(log.training)) if type(row) is Step)
    stepped_at, count = max((each for each in steps if each < moment), default=0), _PASSES_READ
    since = passes[-count] if len(passes) >= count else 0
    nodes = log.nodes_since(since)
    while since > stepped_at and _begins_earlier(nodes, roots):
        count *= _PASSES_READ
        since = max(stepped_at, passes[-count] if len(passes) >= count else 0)
        nodes = log.nodes_since(since)
    ops = log.ops_since(since)
    return [own.op if (own := tape.unbatched.get(op.id)) else op for op in ops], nodes


def _begins_earlier(nodes: list[Node], roots: list[int]) -> bool:
    known = {each.id for node in nodes for each in (node, *node.leaves)}
    # An input that needs no gradient has 0 for its parent.
    return any(reachable_from(Recording(node_rows=nodes), roots) - known)


def lacks_an_input(ops: Iterable[Op]) -> bool:
    """Whether a graph has taken a tensor that is gone, and that these calls cannot make again."""
    made: set[int] = set()
    for op in ops:
        if op.is_in_backward or op.optimizer:
            continue
        constants = (s for s in op.inputs if not s.requires_grad and s.storage not in made)
        if all(state.live_storage() is not None for state in constants):
            made |= op.new_storages
        elif any(state.requires_grad for state in op.outputs):
            return True
    return False


class ReplayedStep:
    """Use it `apart_from_the_program`."""

    def __init__(self, log: Log, tape: Tape, moment: int) -> None:
        ops, nodes = recent_rows(log, tape, moment)
        leaves = [leaf for node in nodes for leaf in node.leaves]
        self.replay = Replay(ops, (leaf.outputs[0] for leaf in leaves), tape)
        self._moment, self._ops = moment, ops
        self._leaf_rows = {leaf.outputs[0].footprint: leaf for leaf in leaves}
        self._rows_of: dict[tuple[int | None, str], list[Node]] = defaultdict(list)
        for node in {node.id: node for node in nodes}.values():
            self._rows_of[node.op_id, node.name].append(node)
        self._recorded = Recording(node_rows=nodes)
        self._nodes: dict[LiveNode, Node] = {}
        self.problem = ""
        """Why it falls short, as a clause. It is empty if the replay is whole and exact."""

    def forward(
        self, wanted: Sequence[TensorState], probes: Sequence[Probe], roots: Sequence[int] = ()
    ) -> list[Tensor]:
        """Those that could be recomputed. Their nodes, `roots`, lead past unseen calls."""
        replay = self.replay
        try:
            for op in replay.plan(
                [*wanted, *self._behind_cuts(roots)], self._moment, _is_nonfinite
            ):
                self._run(op, probes)
            results = [replay.tensor_of(state) for state in wanted]
        except Gone as error:
            self.problem = str(error)
            return []
        except (RuntimeError, MemoryError) as error:
            self._note_failure(error)
            return []
        if replay.changed:
            self.problem = f"a {replay.changed[0]} input had been written to since"
        elif any(replay.agrees_with(state, self._moment) is False for state in wanted):
            self.problem = "it gave other values than the program got"
        elif replay.stand_ins:
            self.problem = replay.stand_ins[0]
        return results

    def _run(self, op: Op, probes: Sequence[Probe]) -> None:
        is_write = bool(op.writes)
        if is_write and (target := self.replay.known(op.writes[0].before)) is not None:
            for probe in probes:
                probe.before_write(op, [target.requires_grad_(op.writes[0].before.requires_grad)])
        derivers = list(self._nodes.items()) if op.name == "grad" else []
        handles = [
            node.register_hook(OwnHook(self._name_derived, op, row))
            for node, row in derivers
            if row.op
        ]
        call = self.replay.run(op)
        for handle in handles:
            handle.remove()
        if (call := call or self.replay.from_memory(op)) is None:
            return
        for probe in probes:
            probe.after_call(op, call.args, list(op.inputs), call.results, is_write)
        if not is_write or op.grad_enabled:
            self._name_nodes(op, [each.grad_fn for each in call.results])

    def _name_derived(self, op: Op, source: Node, sent: LiveGradients, _got: object) -> None:
        self._name_nodes(op, [each.grad_fn for each in sent if each is not None], source)

    def _name_nodes(
        self, op: Op, roots: Iterable[LiveNode | None], source: Node | None = None
    ) -> None:
        """A node gets the id of the recorded one that it stands for, so that findings name that."""
        pending = [root for root in roots if root is not None]
        while pending:
            node = pending[-1]
            parents = [parent for parent, _ in node.next_functions]
            if unnamed := [
                each for each in parents if each is not None and each not in self._nodes
            ]:
                pending += reversed(unnamed)
            elif pending.pop() not in self._nodes:
                self._nodes[node] = replace(self._row_for(node, op), derived_from=source)

    def _row_for(self, node: LiveNode, op: Op) -> Node:
        if type(node) is ACCUMULATE_GRAD:
            state = next((s for s, leaf in self.replay.leaves if leaf is node.variable), None)
            known = self._leaf_rows.get(state.footprint) if state else None
            return known or Node(tick(), "AccumulateGrad")
        recorded = self._rows_of.get((op.id, node.name()))
        edges = node.next_functions
        links = [n for to, slot in edges for n in ((self._nodes[to].id, slot) if to else (0, 0))]
        saved = tuple(Saved("input", state, None) for state in op.inputs)
        node_id = recorded.pop(0).id if recorded else tick()
        return Node(node_id, node.name(), tuple(links), op, saved=saved)

    def backward(
        self,
        backward: Backward,
        roots: list[Tensor],
        probes: Sequence[Probe],
        usual_size: Callable[[Node, int], float],
    ) -> None:
        """A steep derivative shows with any gradient, so noise can stand in for one that is lost.

        `usual_size` gives the largest element that a node sends along an edge in a healthy step.
        """
        cuts = self._behind_cuts(backward.roots) if self.replay.cuts else {}
        found = ((self.replay.with_its_graph(s), usual_size(*edge)) for s, edge in cuts.items())
        behind = [(tensor, size) for tensor, size in found if tensor is not None and size]
        handles = []
        try:
            for node, row in self._nodes.items():
                if row.op is None:
                    handles.append(node.register_prehook(OwnHook(_at_leaf, probes, node, row)))
                else:
                    handles.append(node.register_hook(OwnHook(_after_node, probes, node, row)))
            given = backward.starting_gradients or [None] * len(roots)
            gradients = [self.replay.tensor_of(s, backward.op) if s else None for s in given]
            gradients += starmap(_noise_like, behind)
            starts = [*roots, *(tensor for tensor, _ in behind)]
            torch.autograd.backward(starts, gradients, inputs=self._inputs_of(backward))
        except Gone as error:
            self.problem = self.problem or str(error)
        except (RuntimeError, MemoryError) as error:
            self._note_failure(error)
        finally:
            for handle in handles:
                handle.remove()
        stood_in = ", so noise stood in for the gradient behind it" if behind else ""
        self.problem = self.problem or self.cut_graph() + stood_in

    def _behind_cuts(self, roots: Sequence[int]) -> dict[TensorState, tuple[Node, int]]:
        """The recorded tensors whose gradient came along an edge that the replay does not have."""
        nodes = self._recorded.nodes
        behind: dict[TensorState, tuple[Node, int]] = {}
        for node in map(nodes.get, reachable_from(self._recorded, roots)):
            if node and not node.is_leaf and not self._has_node_for(node):
                for edge, parent in enumerate(map(nodes.get, node.parents)):
                    if parent and self._has_node_for(parent):
                        behind |= {s: (node, edge) for s in parent.outputs if s.requires_grad}
        return behind

    def _has_node_for(self, node: Node) -> bool:
        op = node.op
        is_lost = op is None or op.id in self.replay.failed or has_its_own_backward(op)
        return node.is_repeatable and not is_lost

    def cut_graph(self) -> str:
        """Why some of the graph is missing, if it is."""
        for state, _ in self.replay.cuts[-1:]:
            made = (op for op in self._ops if any(s.storage == state.storage for s in op.outputs))
            for op in made:
                if op.name.endswith(".apply"):
                    return f"{naming.op_name(op)} {naming.at(op.place)} has a backward of its own"
                if op.id in self.replay.failed:
                    return self.replay.failed[op.id]
            return f"the graph behind a {state} tensor could not be made again"
        return ""

    def _inputs_of(self, backward: Backward) -> list[Tensor] | None:
        if not (backward.is_partial and backward.op):
            return None
        return [self.replay.tensor_of(state, backward.op) for state in backward.inputs]

    def _note_failure(self, error: BaseException) -> None:
        is_full = isinstance(error, MemoryError) or is_out_of_memory(str(error))
        first_line = next(iter(str(error).splitlines()), "")
        self.problem = "it ran out of memory" if is_full else f"it failed: {first_line}"


def _noise_like(tensor: Tensor, largest: float) -> Tensor:
    """Equal elements would add up to far more than a gradient's do, or cancel in a norm layer."""
    noise = torch.empty(tensor.shape, dtype=tensor.dtype, device=tensor.device)
    return noise.normal_(0, largest / 10, generator=torch.Generator(tensor.device))


def _is_nonfinite(tensor: Tensor) -> bool:
    return tensor.is_floating_point() and not bool(tensor.isfinite().all())


def _at_leaf(probes: Sequence[Probe], node: LiveNode, row: Node, got: LiveGradients) -> None:
    for probe in probes:
        probe.node_started(node, row, NodeRun(tick(), ()), got)


def _after_node(
    probes: Sequence[Probe], node: LiveNode, row: Node, sent: LiveGradients, got: LiveGradients
) -> None:
    row = replace(row, run=NodeRun(tick(), (), (None,) * len(sent)))
    for probe in probes:
        probe.node_ended(node, row, sent, got, True)
