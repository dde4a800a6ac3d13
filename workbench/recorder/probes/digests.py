"""Comparing what each node reads in backward with what the forward pass saved for it."""

from __future__ import annotations

from collections.abc import Hashable
from typing import Any
from weakref import ref

import torch
from msgspec import Struct
from torch import Tensor
from torch.autograd.function import BackwardCFunction

from workbench.analysis.op_facts import EXPORTS
from workbench.common import cpython
from workbench.common.clock import tick
from workbench.record.graph import Backward, Node, NodeRun
from workbench.record.ops import Op, states_in
from workbench.record.readings import ChangedTensor, SavedBy, WriteToSaved
from workbench.record.tensors import TensorState
from workbench.recorder.probe import LiveGradients, Probe, Probes
from workbench.recorder.probes.line_watch import LineWatch
from workbench.recorder.probes.saved_tensors import (
    SavedTensorWatch,
    WatchIndex,
    sent_to_by,
    tensors_saved_by,
)
from workbench.recorder.values import Numbers, differ
from workbench.torchapi.graph import LiveNode, edges_reading, is_compiled, is_in_a_graph
from workbench.torchapi.modes import is_forward_ad_enabled, may_compute
from workbench.torchapi.tensors import base_of, is_readable, read_state

_WATCHES = "workbench.values"
_FIRST_PASSES_IN_FULL, _THEN_ONE_PASS_IN, _MOST_LINES = 8, 16, 20_000


class _Read(Struct, gc=False):
    """A node has read a tensor that may have changed."""

    watch: SavedTensorWatch
    digests: list[Numbers] = []
    """Before the node ran, and after: a backward may restore what it needs."""
    now: TensorState | None = None


class DigestProbe(Probe):
    writes = (ChangedTensor, WriteToSaved)

    def __init__(self, probes: Probes) -> None:
        super().__init__(probes)
        self._index = WatchIndex()
        self._lines = LineWatch(self.values, self._changed_by_a_line)
        self._applied: list[tuple[ref[LiveNode], Op]] = []
        """Custom nodes whose `forward` may still be running."""
        self._threatened: dict[int, list[SavedTensorWatch]] = {}
        self._unexplained: set[Hashable] = set()
        """What has changed by no known call or line. It is followed line by line from then on."""
        self._running: dict[int, list[_Read]] = {}
        self._reads: list[tuple[_Read, Node, tuple[int, ...], bool, int]] = []
        self._passes = self._passes_before_the_cell = 0
        self._first_passes: dict[Hashable, int] = {}
        self._tells_of_writes = False

    def started(self) -> None:
        self._tells_of_writes = WriteToSaved in self.probes.listeners

    def stopped(self) -> None:
        self._lines.stop()
        self._passes_before_the_cell = self._passes  # So a spot check takes every digest.

    def cell_started(self) -> None:
        self._passes_before_the_cell = self._passes
        self._lines.resume()

    def cell_ended(self) -> None:
        self._lines.pause()

    # What the forward pass saves.

    def node_added(self, node: LiveNode, row: Node, is_fresh: bool) -> None:
        op = row.op
        if not (row.saved and op and is_fresh) or row.derived_from or not may_compute():
            return
        if isinstance(node, BackwardCFunction):
            return
        # Only these can be written to. Any other storage is the op's own.
        visible = {state.storage for state in states_in(op.given + op.outputs)}
        exposed = [s for s in row.saved if s.tensor is None or s.tensor.storage in visible]
        put_off = []
        if exposed and self._may_put_off(op):
            put_off = [(s.name, s.tensor) for s in exposed if s.tensor and _is_torchs(s.tensor)]
        for name, state in put_off:
            visible.discard(state.storage)
            if (edges := edges_reading(node, name)) != ():
                watch = SavedTensorWatch(row.name, op, name, SavedBy.AUTOGRAD, state, edges)
                watch.is_unread = True
                self._add(node, watch)
        if len(put_off) < len(exposed):
            self._watch(node, row.name, op, visible)

    def _may_put_off(self, op: Op) -> bool:
        """Only a write that no call shows needs a digest in advance, and such bugs repeat."""
        if len(self._first_passes) > _MOST_LINES:
            self._first_passes.clear()
        frame: Any = op.frame
        module = frame.called_module
        key = module and module.id, frame.code, op.offset, frame.caller_offset
        age = self._passes - self._first_passes.setdefault(key, self._passes)
        is_due = (self._passes - self._passes_before_the_cell) % _THEN_ONE_PASS_IN == 0
        is_urgent = is_due or self._unexplained or self._tells_of_writes
        return age >= _FIRST_PASSES_IN_FULL and not is_urgent

    def function_applied(self, node: LiveNode, op: Op) -> None:
        self.before_call(op)
        if torch.is_grad_enabled() and may_compute():
            self._applied.append((ref(node), op))

    def backward_started(self, backward: Backward, roots: list[LiveNode], outputs: Any) -> None:
        self.before_call(None)

    def before_call(self, op: Op | None) -> None:
        # Forward-mode AD is off for as long as a Function's `forward` runs.
        if self._applied and is_forward_ad_enabled() and may_compute():
            applied, self._applied = self._applied, []
            for reference, own in applied:
                node = reference()
                if node is not None and any(node.needs_input_grad) and is_in_a_graph(node):
                    self._watch(node, type(node).__name__, own, None)

    def _watch(self, node: LiveNode, node_name: str, op: Op, visible: set[int] | None) -> None:
        for name, saved_by, tensor in tensors_saved_by(node):
            if not is_readable(tensor):
                continue
            state = read_state(tensor)
            if self.values.may_be_on_its_way(tensor):
                continue
            if saved_by is not SavedBy.HOOKS and not (visible is None or state.storage in visible):
                continue
            if (edges := edges_reading(node, name) if visible is not None else None) == ():
                continue
            is_shared = not tensor.untyped_storage().resizable()
            watch = SavedTensorWatch(node_name, op, name, saved_by, state, edges, is_shared)
            watch.read(tensor, self.values)
            self._add(node, watch)
            # Weights that were mapped from a file look shared too, and are large.
            needs_lines = is_shared and not (tensor.requires_grad and _is_weight(tensor))
            # A pack hook runs inside a call, where no mode sees what it writes.
            needs_lines |= saved_by is SavedBy.HOOKS and state.storage not in (visible or ())
            needs_lines |= bool(self._unexplained) and _key_of(watch) in self._unexplained
            if watch.digest and needs_lines:
                self._lines.add(watch)

    def _add(self, node: LiveNode, watch: SavedTensorWatch) -> None:
        watches = node.metadata.setdefault(_WATCHES, [])
        watches.append(watch)
        cpython.untrack(watches)
        self._index.add(watch)

    # What may change it.

    def after_escape(self, op: Op, args: Any, result: object) -> None:
        if EXPORTS[op.name] and is_readable(args[0]) and may_compute():
            for watch in self._index.on_storage_of(args[0]):
                watch.read_if_unread(self.values)
                if watch.digest and not watch.is_shared:
                    self._index.mark_shared(watch)
                    self._lines.add(watch)

    def storage_resizing(self, storage: Any) -> None:
        for watch in self._index.on_storage(storage) if may_compute() else ():
            watch.read_if_unread(self.values)

    def before_write(self, op: Op, targets: list[Tensor]) -> None:
        readable = list(filter(is_readable, targets)) if may_compute() else []
        threatened = [watch for target in readable for watch in self._index.overlapping(target)]
        if op.name == "set_data":
            threatened = [watch for watch in threatened if watch.state.identity == id(targets[0])]
        for watch in threatened:
            watch.look(self.values)
        if threatened:
            self._threatened[op.id] = threatened
        if self._tells_of_writes:
            siblings = [watch for each in readable for watch in self._index.on_storage_of(each)]
            for watch in (threatened or siblings)[:1]:
                self.probes.write(WriteToSaved(tick(), watch.node_name, watch.saved_at))

    def after_write(self, op: Op, targets: list[Tensor]) -> None:
        for watch in self._threatened.pop(op.id, ()):
            if op.name == "set_data":
                self._index.move(watch, op.outputs[0])
            watch.look(self.values, op)

    def _changed_by_a_line(self, watch: SavedTensorWatch) -> None:
        if self._tells_of_writes and (line := watch.changes[-1].line):
            place = line[0].place_of_line(line[1])
            self.probes.write(WriteToSaved(tick(), watch.node_name, watch.saved_at, place))

    # What backward reads.

    def node_started(self, node: LiveNode, row: Node, run: NodeRun, got: LiveGradients) -> None:
        if (watches := node.metadata.get(_WATCHES)) is not None and may_compute():
            reads = [_Read(watch) for watch in watches if not watch.is_unread]
            if reads and (reads := self._still_different(node, reads)):
                self._running[row.id] = reads

    def node_ended(
        self, node: LiveNode, row: Node, sent: LiveGradients, got: LiveGradients, frees: bool
    ) -> None:
        reads = self._running.pop(row.id, None) if self._running else None
        for read in self._still_different(node, reads) if reads else ():
            sent_to = sent_to_by(row, sent, read.watch.edges)
            # A compiled region's kernels are not seen, but it saves only what they read.
            is_custom = isinstance(node, BackwardCFunction) and not is_compiled(node)
            self._reads += [(read, row, sent_to, is_custom, tick())] if sent_to else []
        for watch in node.metadata.pop(_WATCHES, ()) if frees else ():
            watch.is_released = True

    def _still_different(self, node: LiveNode, reads: list[_Read]) -> list[_Read]:
        """Or not yet known to be the same, since the digest is still on a device."""
        now = {(name, saved_by): tensor for name, saved_by, tensor in tensors_saved_by(node)}
        different = []
        for read in reads:
            tensor = now.get((read.watch.name, read.watch.saved_by))
            if tensor is not None:
                read.digests.append(read.watch.digest_of(tensor, self.values))
            if read.digests and not (read.digests[-1] and read.digests[-1] == read.watch.digest):
                read.now = read.now if tensor is None else read_state(tensor)
                different.append(read)
        return different

    def values_fetched(self, backward: Backward) -> None:
        for read, row, sent_to, is_custom, moment in self._reads:
            watch = read.watch
            if not all(differ(digest, watch.digest) for digest in read.digests):
                continue
            _, writer, line = watch.first_change() or (None, None, None)
            if not (writer or line or _key_of(watch) in self._unexplained):
                self._unexplained.add(_key_of(watch))
                self._lines.resume(for_an_unexplained_change=True)
            place = line[0].place_of_line(line[1]) if line else None
            tensors = watch.state, read.now or watch.state
            self.probes.write(
                ChangedTensor(
                    moment,
                    row,
                    watch.name,
                    watch.saved_by,
                    *tensors,
                    sent_to,
                    writer,
                    place,
                    is_custom,
                )
            )

    def backward_ended(self, backward: Backward) -> None:
        self._passes += 1
        self._threatened.clear()
        self._running.clear()
        self._reads.clear()
        self._index.sweep()


def is_watched(node: LiveNode) -> bool:
    """What it saved was read as it was made."""
    return _WATCHES in node.metadata


def _is_torchs(state: TensorState) -> bool:
    """A storage that NumPy or DLPack shares cannot be resized."""
    storage = state.live_storage()
    return storage is not None and storage.resizable()


def _is_weight(tensor: Tensor) -> bool:
    return isinstance(tensor if (base := base_of(tensor)) is None else base, torch.nn.Parameter)


def _key_of(watch: SavedTensorWatch) -> Hashable:
    return watch.saved_at.user_frame, watch.name
