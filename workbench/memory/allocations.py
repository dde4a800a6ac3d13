"""The table of live storages. A weak reference tells when each is really freed, on any device."""

from __future__ import annotations

import itertools
from collections import deque
from typing import Any
from weakref import ref

import torch
from msgspec import Struct
from msgspec.structs import astuple, replace

from workbench.common import cpython
from workbench.common.clock import tick
from workbench.memory.addresses import address_of
from workbench.record.memory import Block, Role, Saving
from workbench.record.ops import Op
from workbench.record.tensors import TensorState
from workbench.torchapi.tensors import gradient_storage

_EXPORTS_KEPT, _RECENT_SEARCHED, _EMPTIED_KEPT = 256, 64, 4096
_OTHER, _META = Role.OTHER, torch.device("meta")


class Allocation(Struct, gc=False, eq=False):
    born: int
    state: TensorState
    nbytes: int
    op: Op | None
    was_made: bool
    role: Role = Role.OTHER
    node: int | None = None
    is_older: bool = False
    impl: int = 0
    """The storage's address in C++, negated, as a gradient's state gives it."""
    is_watched: bool = False
    """A weak reference reports its end. False for a gradient that `InFlight` follows instead."""
    buffer_count: int = 0
    """How many of the engine's buffers hold that gradient."""
    parameter: TensorState | None = None

    def as_block(self, freed: int | None = None) -> Block:
        return Block(
            self.born,
            freed,
            self.nbytes,
            self.role,
            self.state,
            self.op,
            self.node,
            self.was_made,
            self.is_older,
            self.parameter,
        )


class NodeSentinel:
    """Stored in a node's metadata to show when the node dies, since nodes take no weakref."""

    __slots__ = ("__weakref__",)


class _WeakEntry(ref[Any]):
    __slots__ = ("key", "record")
    key: int
    record: Any


class Allocations:
    def __init__(self) -> None:
        self.live: dict[int, _WeakEntry] = {}
        """By the id of a storage's weak reference. A DLPack alias shares its base's record."""
        self.by_impl: dict[int, Allocation] = {}
        self._savings: dict[int, _WeakEntry] = {}
        """By node id."""
        self.ended: deque[Block | Saving | None] = deque(maxlen=0)
        """Padded with None like the log, since each row keeps its op, which may be large."""
        self.most_live = 0
        self._exported: deque[Allocation] = deque(maxlen=_EXPORTS_KEPT)
        self._aliases: dict[int, TensorState] = {}
        self._emptied: dict[int, Allocation] = {}
        self._freed: list[_WeakEntry] = []
        # A weakref callback written in Python could swallow a KeyboardInterrupt.
        self._on_freed = self._freed.append

    def settle(self, moment: int = 0) -> None:
        """Record the end of every storage and node that was freed since the last call."""
        while self._freed:
            entry, moment = self._freed.pop(), moment or tick()
            if type(entry.record) is Saving:
                self.end_saving(entry.key, moment)
            elif self.live.get(entry.key) is entry:
                del self.live[entry.key]
                if self._aliases.pop(entry.key, None) is None:
                    self.end(entry.record, moment)

    def end(self, allocation: Allocation, moment: int) -> None:
        if self.by_impl.get(allocation.impl) is allocation:
            del self.by_impl[allocation.impl]
        born = allocation.born
        self.ended.append(allocation.as_block(moment if moment > born else born + 1))

    def find(self, state: TensorState) -> Allocation | None:
        entry = self.live.get(state.storage)
        return None if entry is None else entry.record

    def note(self, state: TensorState, op: Op | None, was_made: bool) -> Allocation | None:
        """Find or start the record of a tensor's storage. None if it has no visible memory."""
        key, nbytes, role = state.storage, state.storage_nbytes, _OTHER
        if (entry := self.live.get(key)) is not None:
            known: Allocation = entry.record
            if known.nbytes == nbytes or key in self._aliases:
                return known
            del self.live[key]  # It has been resized.
            self.end(known, tick())
            role = known.role
        storage = state.live_storage() if nbytes else None
        if storage is None or storage.device == _META:
            return None
        impl = gradient_storage(storage)
        allocation = self.by_impl.get(impl)
        if allocation is not None and not allocation.is_watched:
            allocation.state, allocation.nbytes = state, nbytes
        elif not storage.resizable() and (allocation := self._allocation_containing(storage)):
            self._aliases[key] = state
        else:
            allocation = Allocation(tick(), state, nbytes, op, was_made, role)
            allocation.impl, self.by_impl[impl] = impl, allocation
        allocation.is_watched = True
        if len(self.live) >= self.most_live > 0:
            self._forget_the_smallest()
        self.live[key] = self._watch(storage, key, allocation)
        return allocation

    def resized(self, storage: Any) -> None:
        """A storage that is resized to 0, as FSDP's are, keeps its role for when it is refilled."""
        self.settle()
        entry = self.live.get(id(ref(storage)))
        old = entry.record if entry else self._emptied.pop(id(ref(storage)), None)
        if old is not None:
            state = replace(old.state, storage_nbytes=storage.nbytes())
            if new := self.note(state, old.op, old.was_made):
                new.role = old.role
            else:
                self._emptied[id(ref(storage))] = old
                if len(self._emptied) > _EMPTIED_KEPT:
                    del self._emptied[next(iter(self._emptied))]

    def _forget_the_smallest(self) -> None:
        """Each record holds its op, so a list of a million losses would cost us gigabytes."""
        entries = sorted(self.live.values(), key=lambda entry: entry.record.nbytes)
        for entry in entries[: len(entries) // 2]:
            del self.live[entry.key]
            if self._aliases.pop(entry.key, None) is None:
                self.by_impl.pop(entry.record.impl, None)

    def exported(self, state: TensorState) -> None:
        if allocation := self.find(state):
            self._exported.append(allocation)

    def _allocation_containing(self, storage: Any) -> Allocation | None:
        """Memory that comes back from NumPy or DLPack has a second storage, which owns nothing."""
        start = address_of(storage)
        latest = list(itertools.islice(reversed(self.live.values()), _RECENT_SEARCHED))
        for allocation in (*self._exported, *(entry.record for entry in latest)):
            other = allocation.state.live_storage()
            if other is not None and other.device == storage.device:
                offset = start - address_of(other)
                if start and 0 <= offset <= allocation.nbytes - storage.nbytes():
                    return allocation
        return None

    def begin_saving(self, saving: Saving) -> NodeSentinel:
        """The saving ends when the returned sentinel is freed, or at `end_saving`."""
        sentinel = NodeSentinel()
        cpython.untrack(sentinel)
        self._savings[saving.node] = self._watch(sentinel, saving.node, saving)
        return sentinel

    def end_saving(self, node_id: int, moment: int) -> None:
        if (entry := self._savings.pop(node_id, None)) is not None:
            node, op, blocks, since, _ = astuple(entry.record)
            self.ended.append(Saving(node, op, blocks, since, max(moment, since + 1)))

    def savings(self) -> list[Saving]:
        return [entry.record for entry in list(self._savings.values())]

    def _watch(self, target: object, key: int, record: Allocation | Saving) -> _WeakEntry:
        entry = _WeakEntry(target, self._on_freed)
        entry.key, entry.record = key, record
        cpython.untrack(entry)
        return entry

    def alive(self) -> list[Allocation]:
        return list(self.by_impl.values())
