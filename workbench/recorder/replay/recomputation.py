"""One replay for a question of the user's, and how far its answer can be trusted."""

from __future__ import annotations

from bisect import bisect_right
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from workbench.analysis import history, naming, reentrant
from workbench.analysis.paths import reachable_from
from workbench.common.collector import objects_but_tuples
from workbench.record.graph import Backward, Node
from workbench.record.log import Log
from workbench.record.ops import CHECKPOINT, Op
from workbench.record.recording import END_OF_TIME, Recording
from workbench.record.tensors import TensorState
from workbench.recorder.probes.tape import Tape
from workbench.recorder.replay.calls import Call, Replay
from workbench.recorder.replay.functions import calls_inside, has_its_own_backward
from workbench.recorder.replay.steps import recent_rows
from workbench.torchapi.tensors import PLAIN_TENSORS, read_state


class Recomputation:
    """Use it `apart_from_the_program`."""

    def __init__(self, log: Log, tape: Tape, moment: int) -> None:
        self.ops, nodes = recent_rows(log, tape, moment)
        passes = [row for row in list(log.backwards) if not row.is_nested]
        self.record = Recording(self.ops, [*nodes, *log.runs_since(moment)], passes)
        leaves = (leaf.outputs[0] for node in nodes for leaf in node.leaves)
        self.replay = Replay(self.ops, leaves, tape)
        self.roots: dict[int, list[tuple[Tensor, Tensor]]] = {}
        """By pass, each tensor that it started from, with its starting gradient."""
        self._calls: list[Op] = []
        self._differs = False

    def first_run_of(self, op: Op) -> Op | None:
        """For a call that a checkpoint has made again in backward."""
        again = getattr(op.frame, "region", None)
        if again is None or not again.is_recomputation:
            return None
        runs: dict[object, list[Op]] = defaultdict(list)
        for each in self.ops:
            frame: Any = each.frame
            is_inside = frame.region and frame.region.owner is again.owner
            if is_inside and each.expression == op.expression:
                runs[frame.region if frame.region.is_recomputation else None].append(each)
        pairs = zip(runs[None], runs[again], strict=False)
        first = next((first for first, later in pairs if later.id == op.id), None)
        shapes = [state.shape for state in op.outputs]
        return first if first and [state.shape for state in first.outputs] == shapes else None

    def forward(self, wanted: Sequence[Op], passes: Sequence[Backward]) -> Iterator[Call]:
        """Gives each call as it is made, since a later one may write to its results."""
        replay, own = self.replay, {op.id for op in wanted}
        states = [state for op in wanted for state in op.outputs]
        states += [s for each in passes for s in (*each.outputs, *each.starting_gradients) if s]
        ends = [(self._end_of(op), op) for op in wanted] + [(each.id, each) for each in passes]
        self._calls = replay.plan(states, max(moment for moment, _ in ends), None)
        steps: list[tuple[int, bool, Any]] = [(op.id, False, op) for op in self._calls]
        steps += [(moment, True, row) for moment, row in ends]
        for moment, is_an_end, row in sorted(steps, key=lambda step: step[:2]):
            if isinstance(row, Backward):
                self.roots[row.id] = list(self._roots_of(row))
            elif not is_an_end:
                if call := replay.run(row):
                    own.discard(row.id)
                    yield call
            elif row.id in own:
                # It is a custom Function or cannot be repeated, or its result is a weight.
                now = Op(moment + 1, row.frame, row.offset, row.callee)
                yield Call(row, (), [replay.tensor_of(state, now) for state in row.outputs])
            if is_an_end and not self._differs:
                self._differs = any(replay.agrees_with(s, moment) is False for s in row.outputs)

    def _end_of(self, op: Op) -> int:
        """A custom Function's results are made by the calls that follow its own row."""
        inside = self.inside(op) if op.name.endswith(".apply") else []
        return inside[-1].id if inside else op.id

    def _roots_of(self, backward: Backward) -> Iterator[tuple[Tensor, Tensor]]:
        starts = [*backward.starting_gradients, *[None] * len(backward.outputs)]
        for state, start in zip(backward.outputs, starts, strict=False):
            root = self.replay.tensor_of(state)
            if start is not None:
                yield root, self.replay.tensor_of(start, backward.op).detach()
            else:
                yield root, torch.ones_like(root)

    # What the replay's values may differ by.

    def doubts(self, names: Recording, ignored: Iterable[TensorState] = ()) -> list[str]:
        changed = dict.fromkeys([*self.replay.changed, *self._changed_unseen(names)])
        storages = {state.storage for state in ignored}
        doubts = []
        if found := [state for state in changed if state.storage not in storages]:
            first = naming.tensor_name(names, found[0], END_OF_TIME)
            more = " and others have" if found[1:] else " has"
            doubts.append(f"{first}{more} changed since that step, so this uses today's values.")
        elif self._differs and not changed:
            doubts.append(
                "The replay gave other values than the program holds, so a weight or an input "
                "may have changed since that step."
            )
        inner = {op.id for op in self._calls if op.name == "grad"}
        for each in self.record.backwards.values():
            if each.op and each.op.id in inner:
                nodes = self.nodes_under([each])
                reasons = [*filter(None, map(self.obstacle, nodes)), *self.hooks([each], nodes)]
                doubts += [f"`grad` {naming.at(each.place)} may differ: {r}." for r in reasons[:1]]
        return doubts

    def _changed_unseen(self, recording: Recording) -> Iterator[TensorState]:
        """By a write that no call shows. The record holds no tensor to ask for its version."""
        taken = {state.identity: state for state in self.replay.taken}
        for state, moment in self.replay.taken.items():
            if history.last_step_of(recording, state, moment):
                yield state
        for each in objects_but_tuples():
            if id(each) in taken and type(each) in PLAIN_TENSORS:
                then, now = taken[id(each)], read_state(each)
                if now.footprint == then.footprint and now.version != then.version:
                    yield then

    # What its gradients may differ by. The recorded graph is the judge of that.

    @cached_property
    def _nodes_of(self) -> dict[int | None, list[Node]]:
        made: dict[int | None, list[Node]] = {}
        for node in self.record.nodes.values():
            made.setdefault(node.op_id, []).append(node)
        return made

    def nodes_for(self, op: Op) -> list[Node]:
        """Those at which the gradient of its results arrives."""
        made = self._nodes_of.get(op.id, [])
        if made and not self.is_rewritten(op):
            return made
        nodes = self.record.nodes.values()
        if reentrant.region_of(op):
            around = [n for n in nodes if n.op and n.op.name == CHECKPOINT and n.op.id < op.id]
            return sorted(around, key=lambda node: node.op_id or 0)[-1:]
        # It made a leaf, gave back its argument, or made a view whose base has the node.
        storages = {state.storage for state in op.outputs}
        own = (n for n in nodes if any(state.storage in storages for state in n.outputs))
        return [node for node in own if node.leaf or (node.op_id or 0) < op.id] + made

    def is_rewritten(self, op: Op) -> bool:
        """It or a later op writes to its result in the graph, which cuts out a view's node."""
        return any(self._rewritten_at.get(state.storage, 0) >= op.id for state in op.outputs)

    @cached_property
    def _rewritten_at(self) -> dict[int, int]:
        writers = (op for op in self.ops if op.grad_enabled or reentrant.region_of(op))
        return {
            write.after.storage: op.id
            for op in writers
            for write in op.writes
            if not op.is_in_backward and (write.after.requires_grad or not op.grad_enabled)
        }

    def nodes_under(self, passes: Iterable[Backward]) -> list[Node]:
        return self.behind(root for each in passes for root in each.roots)

    def behind(self, ids: Iterable[int]) -> list[Node]:
        """These too. Each comes after those that it sends gradients to."""
        found, nodes = reachable_from(self.record, list(ids)), self.record.nodes
        return [nodes[each] for each in sorted(found) if each in nodes]

    def obstacles(self, nodes: Sequence[Node]) -> dict[int, str]:
        """By node, why the gradient that it receives cannot be computed again."""
        reasons: dict[int, str] = {}
        for node in reversed(nodes):
            if reason := reasons.get(node.id) or self.obstacle(node):
                reasons |= dict.fromkeys(node.parents, reason)
        return reasons

    def obstacle(self, node: Node) -> str:
        """Why the replay's graph has nothing that does this node's work."""
        op = node.op
        if op is None:
            # Autograd makes some nodes by itself, and does so in the replay too.
            is_lost = node.leaf is None and self.replay.cuts
            return f"the call that made {node.name} was not recorded" if is_lost else ""
        if op.name == CHECKPOINT:
            inside = self.inside(op)
            return next(filter(None, map(self._refusal, inside)), "")
        if op.id not in self.record.ops:
            why = "belongs to an earlier step, or the buffer has dropped it"
            return f"{naming.op_name(op)} {naming.at(op.place)} {why}"
        return self._refusal(op)

    def inside(self, apply: Op) -> list[Op]:
        return calls_inside(self.ops, apply)

    def _refusal(self, op: Op) -> str:
        if has_its_own_backward(op):
            what = f"{naming.op_name(op)} {naming.at(op.place)}"
            return f"{what} has a backward of its own, which a replay does not run"
        return self.replay.failed.get(op.id, "")

    def hooks(self, passes: Sequence[Backward], way: Sequence[Node]) -> list[str]:
        """Those that may have changed a gradient on its way through these nodes."""
        ids = {node.id for node in way}
        added = (op for op in self.ops if op.name == "register_hook")
        found = [
            op
            for op in added
            if op.is_in_backward or any(node.id in ids for node in self._holders(op))
        ]
        found += [op for each in passes for op in self._run_by_hooks(each, ids)]
        found += [n.op for n in way if n.op and n.op.name == "BackwardHookFunction.apply"]
        places = [op.place for op in found[:1]]
        return [f"a replay does not run the hook {naming.at(place)}" for place in places]

    def _holders(self, registration: Op) -> Iterator[Node]:
        tensor = registration.inputs[0]
        for node in self.record.nodes.values():
            if any(tensor.is_same_tensor(each) for each in node.outputs):
                yield node

    def _run_by_hooks(self, backward: Backward, way: set[int]) -> Iterator[Op]:
        """No mode sees a hook being put on a node, but it sees the calls that the hook makes."""
        later = (each for each in self.record.backwards if each > backward.id)
        end = next(later, END_OF_TIME)
        ran = {n.run.id: n for n in self.record.node_rows if n.run and backward.id < n.run.id < end}
        moments = sorted(ran) if backward.has_hooks else []
        for op in self.ops:
            # `save_on_cpu` only moves what was saved.
            is_a_hook = op.is_in_a_hook and op.frame.library_file != "torch/autograd/graph.py"
            if is_a_hook and backward.id < op.id < end:
                at = bisect_right(moments, op.id)
                around = [ran[moment] for moment in moments[max(at - 1, 0) : at + 1]]
                if around and around[-1].leaf and around[-1].needs_hooks:
                    around = around[-1:]
                if not around or any(node.id in way for node in around):
                    yield op
