"""The values that live nodes have kept for backward, and who changes them."""

from __future__ import annotations

import inspect
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple
from weakref import ref

from msgspec import Struct
from torch import Tensor
from torch.autograd.function import BackwardCFunction

from workbench.capture.checks import reads
from workbench.capture.graph import LiveNode, saved_slots
from workbench.capture.log import RawCall
from workbench.capture.readings import (
    Reading,
    Readings,
    differ,
    is_readable,
    span_of,
    tensor_over,
)
from workbench.capture.scopes import ScopeCode, Site
from workbench.capture.states import RawState, tensors_in
from workbench.record.incidents import Keeping

Line = tuple[ScopeCode, int]
_CHANGES_KEPT, _SEARCHED_PER_WRITE, _LEAST_SWEPT = 8, 256, 4096


class Change(NamedTuple):
    """A digest, taken after a call or a line. With neither, after something unseen."""

    digest: Reading
    call: RawCall | None = None
    line: Line | None = None


class Kept(Struct, eq=False, weakref=True):
    """Lives in its node's metadata."""

    node_name: str
    site: Site | None
    name: str
    keeping: Keeping
    state: RawState
    edges: tuple[int, ...] | None
    is_foreign: bool = False
    """NumPy or another storage may share its memory."""
    digest: Sequence[Any] = ()
    changes: tuple[Change, ...] = ()
    is_spent: bool = False
    is_unread: bool = False
    """Its digest is put off until something is seen to come near it."""
    _span: tuple[int, int] | None = None

    @property
    def span(self) -> tuple[int, int]:
        if self._span is None:
            tensor = tensor_over(self.state)
            self._span = (0, 0) if tensor is None else span_of(tensor)
        return self._span

    def digest_of(self, tensor: Tensor | None, readings: Readings) -> Reading:
        if tensor is None or not is_readable(tensor):
            return []
        return readings.digest(tensor, reads.reads_only_signs(self.node_name))

    def read(self, tensor: Tensor | None, readings: Readings) -> None:
        self.digest, self.is_unread = self.digest_of(tensor, readings), False
        self._span = (0, 0) if tensor is None else span_of(tensor)

    def read_if_unread(self, readings: Readings) -> None:
        if self.is_unread:
            self.read(tensor_over(self.state), readings)

    def look(
        self, readings: Readings, call: RawCall | None = None, line: Line | None = None
    ) -> bool:
        """Note who has just had the chance to change it. False if it is known to be as it was."""
        if self.is_unread:
            self.read_if_unread(readings)
            return False
        digest = self.digest_of(tensor_over(self.state), readings)
        if digest and digest == (self.changes[-1].digest if self.changes else self.digest):
            return False
        if digest and digest == self.digest:
            self.changes = ()
            return False
        if len(self.changes) < _CHANGES_KEPT:
            self.changes += (Change(digest, call, line),)
        return True

    def first_change(self) -> Change | None:
        """Since it last had the values that were kept."""
        first = None
        for change in self.changes:
            if differ(change.digest, self.digest):
                first = first or change
            elif change.digest:
                first = None
        return first


def kept_tensors(node: LiveNode) -> Iterator[tuple[str, Keeping, Tensor]]:
    for name, slot in saved_slots(node):
        if slot.unpack_hook is None:
            if (tensor := slot.data) is not None:
                yield name, Keeping.SAVED, tensor
        else:
            yield from (
                (name, Keeping.PACKED, tensor)
                for tensor in _held_by(slot.data, slot.unpack_hook)[:1]
            )
    if isinstance(node, BackwardCFunction):
        for name, value in list(vars(node).items()):
            tensors = tensors_in(list(value.values()) if type(value) is dict else value)
            for index, tensor in enumerate(tensors):
                yield name if tensor is value else f"{name}[{index}]", Keeping.STASHED, tensor


def _held_by(packed: object, unpack: Any) -> list[Tensor]:
    """A pack hook may return the tensor, something around it, or its key in a store."""
    if not isinstance(packed, (int, str)):
        return tensors_in(packed) or tensors_in(_members(packed))
    code, owner = getattr(unpack, "__code__", None), getattr(unpack, "__self__", None)
    stores = [owner, *_members(owner)]
    if code is not None:
        variables = inspect.getclosurevars(unpack)
        stores += [*variables.nonlocals.values(), *variables.globals.values()]
    entries = [store.get(packed) for store in stores if type(store) is dict]
    if isinstance(packed, int):
        entries += [
            store[packed] for store in stores if type(store) is list and 0 <= packed < len(store)
        ]
    found = [tensors for entry in entries if (tensors := tensors_in(entry))]
    return found[0] if len(found) == 1 else []


def _members(value: object) -> list[Any]:
    if type(value) is dict:
        return list(value.values())
    has_attributes = inspect.getattr_static(value, "__dict__", None) is not None
    return list(vars(value).values()) if has_attributes else []


class KeptIndex:
    """Finds what a write may have changed. It keeps nothing alive."""

    def __init__(self) -> None:
        self._by_storage: dict[int, list[ref[Kept]]] = {}
        self._foreign: list[ref[Kept]] = []
        self._added, self._next_sweep = 0, _LEAST_SWEPT

    def add(self, kept: Kept) -> None:
        self._by_storage.setdefault(id(kept.state.storage), []).append(ref(kept))
        if kept.is_foreign:
            self._foreign.append(ref(kept))
        self._added += 1
        if self._added >= self._next_sweep:
            self.sweep()

    def mark_foreign(self, kept: Kept) -> None:
        kept.is_foreign = True
        self._foreign.append(ref(kept))

    def sweep(self) -> None:
        live = {key: _live(references) for key, references in self._by_storage.items()}
        self._by_storage = {key: list(map(ref, kept)) for key, kept in live.items() if kept}
        self._foreign = list(map(ref, _live(self._foreign)))
        self._added, self._next_sweep = 0, max(_LEAST_SWEPT, sum(map(len, live.values())))

    def on_storage_of(self, tensor: Tensor) -> list[Kept]:
        return self.on_storage(tensor.untyped_storage())

    def on_storage(self, storage: object) -> list[Kept]:
        references = self._by_storage.get(id(ref(storage)), [])
        return _live(references[-_SEARCHED_PER_WRITE:])

    def overlapping(self, tensor: Tensor) -> list[Kept]:
        if not self._by_storage:
            return []
        candidates = self.on_storage_of(tensor)
        if not tensor.untyped_storage().resizable():
            candidates = [kept for each in self._by_storage.values() for kept in _live(each)]
        elif self._foreign:
            candidates += _live(self._foreign[-_SEARCHED_PER_WRITE:])
        if not candidates:
            return []
        start, end = span_of(tensor)
        hit = [kept for kept in candidates if kept.span[0] < end and start < kept.span[1]]
        return list(dict.fromkeys(hit))[-_SEARCHED_PER_WRITE:]


def _live(references: list[ref[Kept]]) -> list[Kept]:
    return [kept for reference in references if (kept := reference()) and not kept.is_spent]
