"""Comparing what backward reads with what forward kept."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from functools import partial
from types import FrameType
from weakref import ref

import torch
from torch import Tensor
from torch.autograd.function import BackwardCFunction

from workbench.capture.checks import reads
from workbench.capture.checks.breaks import Breaks
from workbench.capture.checks.incidents import Incidents
from workbench.capture.checks.kept import Change, Kept, KeptIndex, kept_tensors
from workbench.capture.checks.line_watch import LineWatch
from workbench.capture.custom import is_compiled
from workbench.capture.decode import Decoder, state_of
from workbench.capture.graph import LiveNode
from workbench.capture.log import BackwardRecord, Log, NodeRecord, RawCall
from workbench.capture.readings import Reading, Readings, differ, is_readable
from workbench.capture.scopes import Site, users_site
from workbench.capture.states import RawState, read_state, states_in
from workbench.record.incidents import ChangedValue, Keeping, Victim

_KEPT = "workbench.values"
_VICTIMS_DESCRIBED = 64
_FIRST_PASSES_IN_FULL, _THEN_ONE_PASS_IN, _MOST_SITES = 8, 16, 20_000


@dataclass
class _Use:
    """A node read a value that may have changed."""

    record: NodeRecord
    kept: Kept
    digests: list[Reading]
    """Before the node ran, and after: a backward may restore what it needs."""
    spoils: tuple[int, ...] = ()


class SavedValues:
    def __init__(self, log: Log, readings: Readings, incidents: Incidents, breaks: Breaks) -> None:
        self._log, self._readings, self._incidents, self._breaks = log, readings, incidents, breaks
        self._index = KeptIndex()
        self.lines = LineWatch(readings, self._changed_by_a_line)
        self.applied: list[tuple[ref[LiveNode], Site]] = []
        """Custom nodes whose `forward` may still be running."""
        self._suspects: set[Hashable] = set()
        self._entered: dict[int, list[_Use]] = {}
        self._uses: list[_Use] = []
        self._passes = self._passes_before_the_cell = 0
        self._first_passes: dict[Hashable, int] = {}

    def renew(self) -> None:
        self._passes_before_the_cell = self._passes
        self.lines.renew()

    def node_made(self, node: LiveNode, record: NodeRecord) -> None:
        call = record.call
        if not (record.saved and call) or isinstance(node, BackwardCFunction):
            return
        visible = {id(state.storage) for state in states_in(call.given + call.outputs)}
        exposed = [(name, s) for name, s in record.saved if s is None or id(s.storage) in visible]
        site, put_off = (call.scope, call.offset), []
        if exposed and self._is_routine(site):
            put_off = [(name, state) for name, state in exposed if state and _is_torchs_own(state)]
        for name, state in put_off:
            visible.discard(id(state.storage))
            if (edges := reads.edges_reading(node, name)) != ():
                kept = Kept(record.name, site, name, Keeping.SAVED, state, edges, is_unread=True)
                self._add(node, kept)
        if len(put_off) < len(exposed):
            self._keep(node, record.name, site, visible)

    def _is_routine(self, site: Site) -> bool:
        """Only a write that no call shows needs a digest in advance, and such bugs repeat."""
        if len(self._first_passes) > _MOST_SITES:
            self._first_passes.clear()
        scope, offset = site
        key = scope.module and scope.module.id, scope.code, offset, scope.caller_offset
        age = self._passes - self._first_passes.setdefault(key, self._passes)
        is_due = (self._passes - self._passes_before_the_cell) % _THEN_ONE_PASS_IN == 0
        return age >= _FIRST_PASSES_IN_FULL and not (
            is_due or self._suspects or self._breaks.is_armed
        )

    def read_applied(self) -> None:
        # Forward-mode AD is off for as long as a Function's `forward` runs.
        if torch._C._is_fwd_grad_enabled():
            applied, self.applied = self.applied, []
            for reference, site in applied:
                node = reference()
                if node is not None and any(node.needs_input_grad) and _has_metadata(node):
                    self._keep(node, type(node).__name__, site, None)

    def _keep(self, node: LiveNode, node_name: str, site: Site, visible: set[int] | None) -> None:
        """Only the `visible` storages can be written to; the others are the op's own."""
        for name, keeping, tensor in kept_tensors(node):
            if not is_readable(tensor):
                continue
            state = read_state(tensor)
            if keeping is Keeping.PACKED:
                if tensor.is_cpu and torch.cuda.is_initialized():  # type: ignore[no-untyped-call]
                    continue  # An offloaded copy may not have arrived yet.
            elif visible is not None and id(state.storage) not in visible:
                continue
            edges = reads.edges_reading(node, name) if visible is not None else None
            if edges == ():
                continue
            is_foreign = not tensor.untyped_storage().resizable()
            kept = Kept(node_name, site, name, keeping, state, edges, is_foreign)
            kept.read(tensor, self._readings)
            self._add(node, kept)
            # Weights that were mapped from a file look foreign too, and are large.
            is_shared = is_foreign and not (tensor.requires_grad and _is_weight(tensor))
            # A pack hook runs inside a call, where no mode sees what it writes.
            is_shared |= keeping is Keeping.PACKED and id(state.storage) not in (visible or ())
            if kept.digest and (is_shared or (self._suspects and _key_of(kept) in self._suspects)):
                self.lines.watch(kept)

    def _add(self, node: LiveNode, kept: Kept) -> None:
        node.metadata.setdefault(_KEPT, []).append(kept)
        self._index.add(kept)

    def exported(self, tensor: Tensor) -> None:
        for kept in self._index.on_storage_of(tensor) if is_readable(tensor) else ():
            kept.read_if_unread(self._readings)
            if kept.digest and not kept.is_foreign:
                self._index.mark_foreign(kept)
                self.lines.watch(kept)

    def before_resize(self, storage: object) -> None:
        for kept in self._index.on_storage(storage):
            kept.read_if_unread(self._readings)

    def before_write(self, call: RawCall, targets: list[Tensor]) -> list[Kept]:
        threatened = [k for t in targets if is_readable(t) for k in self._index.overlapping(t)]
        if call.operation.name == "set_data":
            threatened = [kept for kept in threatened if kept.state.identity == id(targets[0])]
        for kept in threatened:
            kept.look(self._readings)
        if self._breaks.is_armed:
            siblings = (k for t in targets if is_readable(t) for k in self._index.on_storage_of(t))
            if victim := next(iter(threatened), None) or next(siblings, None):
                self._breaks.at_write(victim, "is about to write to")
        return threatened

    def after_write(self, call: RawCall, threatened: list[Kept], targets: list[Tensor]) -> None:
        for kept in threatened:
            if call.operation.name == "set_data":
                kept.changes += (Change(kept.digest_of(targets[0], self._readings), call),)
            else:
                kept.look(self._readings, call)

    def _changed_by_a_line(self, kept: Kept, frame: FrameType) -> None:
        if self._breaks.is_armed:
            self._breaks.at_write(kept, "has just changed", frame, kept.changes[-1].line)

    def entering(self, node: LiveNode, record: NodeRecord) -> None:
        if (values := node.metadata.get(_KEPT)) is None:
            return
        read = [_Use(record, kept, []) for kept in values if not kept.is_unread]
        if read and (uses := self._still_suspect(node, read)):
            self._entered[record.id] = uses

    def left(
        self, node: LiveNode, record: NodeRecord, sent: Sequence[Tensor | None], frees: bool
    ) -> None:
        uses = self._entered.pop(record.id, None)
        for use in self._still_suspect(node, uses) if uses else ():
            if isinstance(node, BackwardCFunction) and not self._custom_backward_read(node, use):
                continue
            edges, parents = use.kept.edges, record.edges[::2]
            use.spoils = tuple(
                parent
                for edge, (parent, gradient) in enumerate(zip(parents, sent, strict=False))
                if parent and gradient is not None and (edges is None or edge in edges)
            )
            if use.spoils:
                self._uses.append(use)
        for kept in node.metadata.pop(_KEPT, ()) if frees else ():
            kept.is_spent = True

    def _still_suspect(self, node: LiveNode, uses: list[_Use]) -> list[_Use]:
        now = {(name, keeping): tensor for name, keeping, tensor in kept_tensors(node)}
        suspect = []
        for use in uses:
            tensor = now.get((use.kept.name, use.kept.keeping))
            if tensor is not None:
                use.digests.append(use.kept.digest_of(tensor, self._readings))
            if use.digests and not (use.digests[-1] and use.digests[-1] == use.kept.digest):
                suspect.append(use)
        return suspect

    def _custom_backward_read(self, node: LiveNode, use: _Use) -> bool:
        if is_compiled(node):  # Its kernels are not seen, but it saves only what they read.
            return True
        now = {(name, keeping): tensor for name, keeping, tensor in kept_tensors(node)}
        tensor = now.get((use.kept.name, use.kept.keeping))
        calls = self._log.calls_since(use.record.run.id) if use.record.run else []
        return reads.is_read_by(calls, use.kept.state if tensor is None else read_state(tensor))

    def conclude(self, backward: BackwardRecord) -> None:
        """Call once the readings are fetched."""
        by_writer: dict[Hashable, list[_Use]] = defaultdict(list)
        for use in self._uses:
            if all(differ(digest, use.kept.digest) for digest in use.digests):
                by_writer[_writer_key(use.kept)].append(use)
        for key, uses in by_writer.items():
            change = uses[0].kept.first_change()
            sites = {_key_of(use.kept) for use in uses}
            if change is not None and (change.call or change.line):
                for site in sites:
                    self._incidents.retract(("unseen write", site))
            elif not sites <= self._suspects:
                self._suspects |= sites
                self.lines.renew(for_a_suspect=True)
            self._incidents.report(key, partial(_describe, backward, uses, change))

    def end_pass(self) -> None:
        self._passes += 1
        self._entered.clear()
        self._uses.clear()
        self._index.sweep()


def _has_metadata(node: LiveNode) -> bool:
    try:
        return node.metadata is not None
    except RuntimeError:  # It was applied with gradients off, so it never joined a graph.
        return False


def _is_torchs_own(state: RawState) -> bool:
    storage = state.storage() if callable(state.storage) else None
    return storage is not None and storage.resizable()


def _is_weight(tensor: Tensor) -> bool:
    return isinstance(tensor if tensor._base is None else tensor._base, torch.nn.Parameter)


def _key_of(kept: Kept) -> Hashable:
    return kept.site and users_site(*kept.site), kept.name


def _writer_key(kept: Kept) -> Hashable:
    change = kept.first_change()
    if change is not None and change.call is not None:
        return "write", users_site(change.call.scope, change.call.offset)
    return ("write", change.line) if change and change.line else ("unseen write", _key_of(kept))


def _describe(
    backward: BackwardRecord, uses: list[_Use], change: Change | None, decoder: Decoder
) -> ChangedValue:
    victims = [
        Victim(
            decoder.node(u.record), u.kept.name, u.kept.keeping, state_of(u.kept.state), u.spoils
        )
        for u in uses[:_VICTIMS_DESCRIBED]
    ]
    line = change.line if change else None
    return ChangedValue(
        decoder.backward(backward),
        tuple(victims),
        decoder.op(change.call) if change and change.call else None,
        line[0].place_of_line(line[1]) if line else None,
    )
