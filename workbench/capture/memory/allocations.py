"""The table of live storages. A weak reference tells when each is really freed, on any device."""

from __future__ import annotations

import itertools
from collections import deque
from typing import Any
from weakref import ref

from msgspec import Struct
from msgspec.structs import replace

from workbench.capture.clock import tick
from workbench.capture.log import NodeRecord, RawCall
from workbench.capture.memory.addresses import address_of
from workbench.capture.states import RawState
from workbench.record.memory import Role

_EXPORTS_KEPT, _RECENT_SEARCHED, _EMPTIED_KEPT = 256, 64, 4096
_OTHER = Role.OTHER


class Allocation(Struct, gc=False, eq=False):
    born: int
    state: RawState
    nbytes: int
    call: RawCall | None
    was_made: bool
    role: Role = Role.OTHER
    node: NodeRecord | None = None
    is_older: bool = False
    freed: int = 0
    impl: int = 0
    """The storage's address in C++, negated, as a gradient's state gives it."""
    is_watched: bool = False
    """If not, it is a gradient on its way through backward."""
    carriers: int = 0
    """How many of the engine's buffers hold that gradient."""


class Hold(Struct, gc=False, eq=False):
    """A node keeps these for backward."""

    since: int
    node: NodeRecord
    allocations: tuple[Allocation, ...]
    until: int = 0


class Token:
    """Rides in a node's metadata, since a node takes no weak reference itself."""

    __slots__ = ("__weakref__",)


class _Watcher(ref[Any]):
    __slots__ = ("key", "record")
    key: int
    record: Any


class Allocations:
    def __init__(self) -> None:
        self.live: dict[int, _Watcher] = {}
        """By the id of a storage's weak reference. A DLPack twin shares its owner's record."""
        self.by_impl: dict[int, Allocation] = {}
        self.holds: dict[int, _Watcher] = {}
        """By node id."""
        self.ended: deque[Allocation | Hold | None] = deque(maxlen=0)
        """Padded as the log is, since these hold on to their calls."""
        self.most_live = 0
        self._exported: deque[Allocation] = deque(maxlen=_EXPORTS_KEPT)
        self._twins: dict[int, RawState] = {}
        self._emptied: dict[int, Allocation] = {}
        self._gone: list[_Watcher] = []
        self._on_gone = self._gone.append  # A callback that ran Python could swallow an interrupt.

    def settle(self, moment: int = 0) -> None:
        """Book all that has been freed since the last time."""
        while self._gone:
            watcher, moment = self._gone.pop(), moment or tick()
            if type(watcher.record) is Hold:
                self.release(watcher.key, moment)
            elif self.live.get(watcher.key) is watcher:
                del self.live[watcher.key]
                if self._twins.pop(watcher.key, None) is None:
                    self.end(watcher.record, moment)

    def end(self, allocation: Allocation, moment: int) -> None:
        allocation.freed = moment if moment > allocation.born else allocation.born + 1
        if self.by_impl.get(allocation.impl) is allocation:
            del self.by_impl[allocation.impl]
        self.ended.append(allocation)

    def find(self, state: RawState) -> Allocation | None:
        watcher = self.live.get(id(state.storage))
        return None if watcher is None else watcher.record

    def note(self, state: RawState, call: RawCall | None, was_made: bool) -> Allocation | None:
        """None if the tensor takes no memory that we can see."""
        reference, nbytes = state.storage, state.storage_nbytes
        key, role = id(reference), _OTHER
        if (watcher := self.live.get(key)) is not None:
            known: Allocation = watcher.record
            if known.nbytes == nbytes or key in self._twins:
                return known
            del self.live[key]  # It has been resized.
            self.end(known, tick())
            role = known.role
        storage = reference() if nbytes else None
        if storage is None or (state.device is not None and storage.device.type == "meta"):
            return None
        impl = -storage._cdata
        allocation = self.by_impl.get(impl)
        if allocation is not None and not allocation.is_watched:
            allocation.state, allocation.nbytes = state, nbytes
        elif not storage.resizable() and (allocation := self._owner_of(storage)):
            self._twins[key] = state
        else:
            allocation = Allocation(tick(), state, nbytes, call, was_made, role)
            allocation.impl, self.by_impl[impl] = impl, allocation
        allocation.is_watched = True
        if len(self.live) >= self.most_live > 0:
            self._forget_the_smallest()
        self.live[key] = self._watch(storage, key, allocation)
        return allocation

    def resized(self, storage: Any) -> None:
        """One that is emptied keeps its role for when it is filled again."""
        self.settle()
        watcher = self.live.get(id(ref(storage)))
        old = watcher.record if watcher else self._emptied.pop(id(ref(storage)), None)
        if old is not None:
            state = replace(old.state, storage_nbytes=storage.nbytes())
            if new := self.note(state, old.call, old.was_made):
                new.role = old.role
            else:
                self._emptied[id(ref(storage))] = old
                if len(self._emptied) > _EMPTIED_KEPT:
                    del self._emptied[next(iter(self._emptied))]

    def _forget_the_smallest(self) -> None:
        """Each record holds its call, so a list of a million losses would cost us gigabytes."""
        watchers = sorted(self.live.values(), key=lambda watcher: watcher.record.nbytes)
        for watcher in watchers[: len(watchers) // 2]:
            del self.live[watcher.key]
            if self._twins.pop(watcher.key, None) is None:
                self.by_impl.pop(watcher.record.impl, None)

    def exported(self, state: RawState) -> None:
        if allocation := self.find(state):
            self._exported.append(allocation)

    def _owner_of(self, storage: Any) -> Allocation | None:
        """Memory that comes back from NumPy or DLPack has a second storage, which owns nothing."""
        start = address_of(storage)
        latest = list(itertools.islice(reversed(self.live.values()), _RECENT_SEARCHED))
        for allocation in (*self._exported, *(watcher.record for watcher in latest)):
            other = allocation.state.storage()
            if other is not None and other.device == storage.device:
                offset = start - address_of(other)
                if start and 0 <= offset <= allocation.nbytes - storage.nbytes():
                    return allocation
        return None

    def hold(self, node: NodeRecord, allocations: list[Allocation]) -> Token:
        """The hold lasts as long as the token, unless it is released."""
        token = Token()
        self.holds[node.id] = self._watch(token, node.id, Hold(tick(), node, tuple(allocations)))
        return token

    def release(self, node_id: int, moment: int) -> None:
        if (watcher := self.holds.pop(node_id, None)) is not None:
            watcher.record.until = max(moment, watcher.record.since + 1)
            self.ended.append(watcher.record)

    def _watch(self, target: object, key: int, record: Allocation | Hold) -> _Watcher:
        watcher = _Watcher(target, self._on_gone)
        watcher.key, watcher.record = key, record
        return watcher

    def alive(self) -> list[Allocation]:
        return list(self.by_impl.values())
