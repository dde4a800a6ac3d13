"""Comparing saved tensors in a step that is not watched closely, if a call may change them unseen.

No digest was taken as they were saved, and no live node can be reached until backward starts. So
the digest is taken just before such a write, of each view that an op has used since.
"""

from __future__ import annotations

from collections import defaultdict, deque
from collections.abc import Hashable, Iterator
from typing import Any, NamedTuple

from msgspec.structs import replace
from torch import Tensor
from torch.autograd.function import BackwardCFunction

from workbench.analysis.history import written_by
from workbench.analysis.op_facts import (
    READS_ONLY_SIGNS,
    SKIPS_THE_VERSION,
    STARTS_A_VERSION_COUNTER,
)
from workbench.analysis.paths import ops_by_reach
from workbench.common.backoff import Backoff
from workbench.common.clock import tick
from workbench.common.weak import WhileAllocated
from workbench.record.graph import Backward, Node
from workbench.record.ops import Op, states_in
from workbench.record.readings import ChangedTensor, SavedBy
from workbench.record.tensors import Footprint, TensorState
from workbench.record.training import Step
from workbench.recorder.probe import Probe, Probes
from workbench.recorder.probes.digests import is_watched
from workbench.recorder.probes.novelty import Novelty
from workbench.recorder.probes.saved_tensors import sent_to_by, tensors_saved_by
from workbench.recorder.values import Numbers, differ
from workbench.torchapi import graph
from workbench.torchapi.functions import is_in_torch
from workbench.torchapi.graph import LiveNode
from workbench.torchapi.modes import may_compute
from workbench.torchapi.tensors import read_state, tensor_over

_LEAST_SWEPT, _MOST_VIEWS, _MOST_READS = 1024, 8, 8
_PASSES_KEPT = 3
"""A graph can be made a few passes before its own, as a generator's is."""
_MOST_PASSES_WAITED = 256
"""With a pass for each action or task, it can be made many passes before, in the same step."""
_View = tuple[Footprint, bool]
"""With whether only the signs of its elements count."""


class _Write(NamedTuple):
    op: Op
    digests: dict[_View, Numbers]
    """From just before it. Empty if it was not read."""


class _Suspect(NamedTuple):
    """A saved tensor whose memory has been written to."""

    node: Node
    name: str
    saved_by: SavedBy
    states: tuple[TensorState, TensorState]
    """As it was saved, and as it is now."""
    edges: tuple[int, ...] | None
    is_custom: bool
    writes: list[Op]
    digests: list[Numbers]
    """One from before each write, and one from after them all."""
    is_a_part: bool
    """The digests are of a larger tensor, so what changed may lie outside it."""


class UnversionedWriteProbe(Probe):
    writes = (ChangedTensor,)

    def __init__(self, probes: Probes) -> None:
        super().__init__(probes)
        self._aliased = WhileAllocated[TensorState](lambda state: state, _LEAST_SWEPT)
        """The storages that have an alias from `.data`."""
        self._function_applied_at = 0
        self._lines, self._unsettled = Backoff(2), Backoff()
        self._threats: set[Hashable] = set()
        """The lines that have written to a saved tensor, if only the values that it had."""
        self.stopped()

    def stopped(self) -> None:
        self._passes = [tick()] * _PASSES_KEPT
        """When each of the latest ended."""
        self._stepped_at, self._passes_since_the_step = tick(), 0
        self._writes: dict[int, list[_Write]] = {}
        self.probes.needs_runs = False
        self._start_anew()

    def _start_anew(self) -> None:
        self._write_count = 0
        self._is_due: dict[Hashable, bool] = {}
        self._used: dict[int, dict[_View, tuple[int, TensorState]]] = defaultdict(dict)
        """By storage, the views that ops of unfreed graphs have used, each with the latest op."""
        self._listed_until = 0
        self._suspects: list[_Suspect] = []
        self._written_in_the_pass: set[int] = set()

    # The writes.

    def after_escape(self, op: Op, args: Any, result: object) -> None:
        if STARTS_A_VERSION_COUNTER[op.name]:
            # After `x.data = y`, a write to `y` changes `x`.
            self._aliased.update((state.storage, state) for state in states_in(op.args[:2]))
            self._aliased.sweep()

    def function_applied(self, node: LiveNode, op: Op) -> None:
        """No version is checked of what it keeps on `ctx`."""
        if not is_in_torch(graph.function_of(node).__module__):
            self._function_applied_at = op.id

    def before_write(self, op: Op, targets: list[Tensor]) -> None:
        if self.probes.running:
            if self._suspects:
                self._written_in_the_pass.update(read_state(each).storage for each in targets)
            return
        has_a_function = self._function_applied_at > self._passes[0]
        is_any = SKIPS_THE_VERSION[op.name] or (has_a_function and not op.optimizer)
        if op.in_function or not (is_any or self._aliased):
            return
        identities = {id(each) for each in targets if is_any or not each.requires_grad}
        storages = {s.storage for s in op.inputs if s.identity in identities} if identities else ()
        if not (written := [each for each in storages if is_any or each in self._aliased]):
            return
        if (is_due := self._is_due.get(line := op.user_frame)) is None:
            is_due = self._is_due[line] = line in self._threats or self._lines.is_due(line)
        for storage in written if is_due or self.probes.needs_runs else ():
            self._note_write(op, line, storage, is_due)

    def _note_write(self, op: Op, line: Hashable, storage: int, is_due: bool) -> None:
        self._write_count += 1
        # A loop with no backward pass would have them pile up.
        if self._write_count + len(self._used) > self.log.capacity:
            self.stopped()
        writes = self._writes.setdefault(storage, [])
        has_room = len(writes) < _MOST_READS or writes[-_MOST_READS].op.id < self._passes[-1]
        used = self._views_of(storage, op) if is_due and may_compute() else {}
        latest = writes[-1] if writes else None
        is_same = latest and latest.digests and latest.op.user_frame == line
        read_at = latest.op.id if latest and is_same and op.name != "set_data" else 0
        if used and all(moment < read_at for moment, _ in used.values()):
            return  # A loop that writes element by element counts as one write.
        if used and has_room:
            digests = {view: self._digest(state, view[1]) for view, (_, state) in used.items()}
            writes.append(_Write(op, digests))
            self.probes.needs_runs = True
        elif latest and not (latest.digests or latest.op.name == "set_data"):
            writes[-1] = _Write(op, {})
        else:
            writes.append(_Write(op, {}))

    def _digest(self, state: TensorState, of_signs: bool) -> Numbers:
        tensor = tensor_over(state)
        return [] if tensor is None else self.values.digest(tensor, of_signs)

    def _views_of(self, storage: int, writer: Op) -> dict[_View, tuple[int, TensorState]]:
        since, self._listed_until = self._listed_until or self._passes[0], writer.id
        ops = self.log.ops_since(since) if since < writer.id else []
        unfreed = self._unfreed_ops(since) if ops else set()
        for op in ops:
            # A Function's node has no row until its result is used.
            if op.id in unfreed or op.in_function or op.name.endswith(".apply"):
                for state in (*op.inputs, *op.outputs):
                    views = self._used[state.storage]
                    view = state.footprint, READS_ONLY_SIGNS[op.name]
                    if view in views or len(views) < _MOST_VIEWS:
                        views[view] = op.id, state
            elif op.name == "set_data" and op.outputs:
                old, new = op.inputs[0], op.outputs[0]
                for footprint, of_signs in list(self._used.get(old.storage, ())):
                    if footprint == old.footprint:
                        self._used[new.storage][new.footprint, of_signs] = op.id, new
        return self._used.get(storage, {})

    def _unfreed_ops(self, since: int) -> set[int | None]:
        passes = (row for row in list(self.log.backwards) if row.id > since and row.finished)
        freeing = [row for row in passes if not (row.retain_graph or row.is_partial)]
        return ops_by_reach(self.log.nodes_since(since), freeing)[1]

    # What the pass reads.

    def backward_started(self, backward: Backward, roots: list[LiveNode], outputs: Any) -> None:
        """Saved tensors have to be found now, since the pass frees them."""
        if backward.is_nested or not (self.probes.needs_runs and may_compute()):
            return
        now: dict[_View, Numbers] = {}
        for node in graph.reachable(roots):
            if (row := graph.row_of(node)) and row.op:
                suspects = list(self._suspects_in(node, row, row.op, now))
                self._threats.update(op.user_frame for each in suspects for op in each.writes)
                if not (self.probes.is_close and is_watched(node)):
                    self._suspects += suspects

    def _suspects_in(
        self, node: LiveNode, row: Node, op: Op, now: dict[_View, Numbers]
    ) -> Iterator[_Suspect]:
        is_custom, of_signs = isinstance(node, BackwardCFunction), READS_ONLY_SIGNS[op.name]
        for name, saved_by, tensor in tensors_saved_by(node):
            state = read_state(tensor)
            # A node holds an operand itself, so `.data =` gives it other memory too.
            own = (each for each in op.inputs if each.identity == state.identity)
            saved = next((each for each in own if self._moves(each, op.id)), state)
            edges = None if is_custom else graph.edges_reading(node, name)
            is_read = edges is None or any(row.parents[edge] for edge in edges)
            if not (is_read and (writes := self._writes_after(saved, op.id))):
                continue
            # A node may have saved a view of its operand that no call shows, such as `weight.t()`.
            views = (saved, *(s for s in (*op.inputs, *op.outputs) if s.storage == saved.storage))
            read = next((s for s in views if (s.footprint, of_signs) in writes[0].digests), saved)
            latest = state if read is saved else read
            if (view := (latest.footprint, of_signs)) not in now:
                now[view] = self._digest(latest, of_signs)
            history = list(self._history(read, op.id, moves_along=saved is not state))
            digests = [each.digests.get((own.footprint, of_signs), []) for each, own in history]
            facts = (saved, state), edges, is_custom, [each.op for each, _ in history]
            is_a_part = read.unexpanded_numel != saved.unexpanded_numel
            yield _Suspect(row, name, saved_by, *facts, [*digests, now[view]], is_a_part)

    def _writes_after(self, state: TensorState, moment: int) -> list[_Write]:
        return [each for each in self._writes.get(state.storage, ()) if each.op.id > moment]

    def _moves(self, state: TensorState, moment: int) -> bool:
        return any(_assigns_data_of(each.op, state) for each in self._writes_after(state, moment))

    def _history(
        self, state: TensorState, moment: int, moves_along: bool
    ) -> Iterator[tuple[_Write, TensorState]]:
        """The writes to its memory, each with the view that it was then."""
        pending = deque(self._writes_after(state, moment))
        while pending:
            yield (write := pending.popleft()), state
            if moves_along and _assigns_data_of(write.op, state):
                state = write.op.outputs[0]
                pending = deque(self._writes_after(state, write.op.id))

    def values_fetched(self, backward: Backward) -> None:
        """The pass got through, so no version gave a write away."""
        changed = [each for each in self._suspects if differ(each.digests[0], each.digests[-1])]
        ran = {node.id: node for node in self.log.runs_since(backward.id)} if changed else {}
        for each in changed:
            # A hook may have put the values back in time.
            if any(state.storage in self._written_in_the_pass for state in each.states):
                continue
            if each.is_a_part:
                if self._unsettled.is_due(each.writes[0].user_frame):
                    self.probes.get(Novelty).look_again(2)
                continue
            node = ran.get(each.node.id) or replace(each.node, run=None)
            if backward.is_partial and not node.run:
                continue
            sent_to = sent_to_by(node, (node.run and node.run.sent) or node.parents, each.edges)
            if sent_to and (writer := _writer_of(each)) and self._was_read_in_time(each):
                kept = each.name, each.saved_by, *each.states
                row = ChangedTensor(tick(), node, *kept, sent_to, writer, None, each.is_custom)
                self.probes.write(row)

    def _was_read_in_time(self, suspect: _Suspect) -> bool:
        """Else the write that was read may have put back what an earlier one had changed."""
        storage, first = suspect.states[0].storage, suspect.writes[0]
        between = (op for op in self.log.ops_since(suspect.node.id) if op.id < first.id)
        return not any(
            each.storage == storage
            for op in between
            for each in (*written_by(op), *(op.outputs if op.name == "set_data" else ()))
        )

    def step_written(self, step: Step) -> None:
        self._stepped_at, self._passes_since_the_step = step.id, 0

    def backward_ended(self, backward: Backward) -> None:
        self._passes_since_the_step += 1
        self._passes = [*self._passes[1:], tick()]
        since, known = self._passes[0], self._writes.items()
        if self._passes_since_the_step < _MOST_PASSES_WAITED:
            since = min(since, self._stepped_at)
        kept = ((key, [each for each in own if each.op.id > since]) for key, own in known)
        self._writes = {key: own for key, own in kept if own}
        self.probes.needs_runs = any(each.digests for own in self._writes.values() for each in own)
        self._start_anew()


def _assigns_data_of(op: Op, state: TensorState) -> bool:
    return op.name == "set_data" and bool(op.outputs) and op.inputs[0].is_same_tensor(state)


def _writer_of(suspect: _Suspect) -> Op | None:
    """The write since which the values have differed. None if unread ones leave that open."""
    digests = suspect.digests
    last = max(index for index, each in enumerate(digests) if each == digests[0])
    following = next(index for index in range(last + 1, len(digests)) if digests[index])
    lines = {op.user_frame for op in suspect.writes[last:following]}
    return suspect.writes[last] if len(lines) == 1 else None
