"""The tensors that live nodes have saved for backward, each with a digest of its values."""

from __future__ import annotations

import inspect
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple
from weakref import ref

from msgspec import Struct
from torch import Tensor
from torch.autograd.function import BackwardCFunction

from workbench.analysis.op_facts import READS_ONLY_SIGNS
from workbench.common import cpython
from workbench.record.graph import Node
from workbench.record.ops import Op
from workbench.record.readings import SavedBy
from workbench.record.tensors import TensorState
from workbench.recorder.values import Numbers, ValueReader, differ
from workbench.torchapi.arguments import flatten_tensors
from workbench.torchapi.frames import FrameCode
from workbench.torchapi.graph import LiveNode, saved_slots
from workbench.torchapi.tensors import is_readable, span_of, tensor_over

Line = tuple[FrameCode, int]
_CHANGES_KEPT, _SEARCHED_PER_WRITE, _LEAST_SWEPT = 8, 256, 4096


class Change(NamedTuple):
    """A digest, taken after a call or a line. With neither, after something unseen."""

    digest: Numbers
    op: Op | None = None
    line: Line | None = None


class SavedTensorWatch(Struct, eq=False, weakref=True):
    """Lives in its node's metadata."""

    node_name: str
    saved_at: Op
    name: str
    saved_by: SavedBy
    state: TensorState
    edges: tuple[int, ...] | None
    is_shared: bool = False
    """NumPy or another storage may share its memory."""
    digest: Sequence[Any] = ()
    changes: tuple[Change, ...] = ()
    is_released: bool = False
    is_unread: bool = False
    """Its digest is put off until something is seen to come near it."""
    moved_to: TensorState | None = None
    """Where `.data =` has put it since."""
    _span: tuple[int, int] | None = None

    def tensor(self) -> Tensor | None:
        return tensor_over(self.moved_to or self.state)

    @property
    def span(self) -> tuple[int, int]:
        if self._span is None:
            tensor = self.tensor()
            self._span = (0, 0) if tensor is None else span_of(tensor)
        return self._span

    def digest_of(self, tensor: Tensor | None, values: ValueReader) -> Numbers:
        if tensor is None or not is_readable(tensor):
            return []
        return values.digest(tensor, READS_ONLY_SIGNS[self.node_name])

    def read(self, tensor: Tensor | None, values: ValueReader) -> None:
        self.digest, self.is_unread = self.digest_of(tensor, values), False
        self._span = (0, 0) if tensor is None else span_of(tensor)

    def read_if_unread(self, values: ValueReader) -> None:
        if self.is_unread:
            self.read(self.tensor(), values)

    def look(self, values: ValueReader, op: Op | None = None, line: Line | None = None) -> bool:
        """Note who has just had the chance to change it. False if it is known to be as it was."""
        if self.is_unread:
            self.read_if_unread(values)
            return False
        digest = self.digest_of(self.tensor(), values)
        if digest and digest == (self.changes[-1].digest if self.changes else self.digest):
            return False
        if digest and digest == self.digest:
            self.changes = ()
            return False
        if len(self.changes) < _CHANGES_KEPT:
            self.changes += (Change(digest, op, line),)
        return True

    def first_change(self) -> Change | None:
        """Since it last had the values that were saved."""
        first = None
        for change in self.changes:
            if differ(change.digest, self.digest):
                first = first or change
            elif change.digest:
                first = None
        return first


def tensors_saved_by(node: LiveNode) -> Iterator[tuple[str, SavedBy, Tensor]]:
    for name, slot in saved_slots(node):
        if slot.unpack_hook is None:
            if (tensor := slot.data) is not None:
                yield name, SavedBy.AUTOGRAD, tensor
        else:
            yield from (
                (name, SavedBy.HOOKS, tensor)
                for tensor in _held_by(slot.data, slot.unpack_hook)[:1]
            )
    if isinstance(node, BackwardCFunction):
        for name, value in list(vars(node).items()):
            tensors = flatten_tensors(list(value.values()) if type(value) is dict else value)
            for index, tensor in enumerate(tensors):
                yield name if tensor is value else f"{name}[{index}]", SavedBy.CTX_ATTRIBUTE, tensor


def sent_to_by(row: Node, sent: Sequence[object], edges: tuple[int, ...] | None) -> tuple[int, ...]:
    """The nodes that it sent a gradient to along these edges, or along any if that is None."""
    return tuple(
        parent
        for edge, (parent, gradient) in enumerate(zip(row.parents, sent, strict=False))
        if parent and gradient is not None and (edges is None or edge in edges)
    )


def _held_by(packed: object, unpack: Any) -> list[Tensor]:
    """A pack hook may return the tensor, something around it, or its key in a store."""
    if not isinstance(packed, (int, str)):
        return flatten_tensors(packed) or flatten_tensors(_members(packed))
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
    found = [tensors for entry in entries if (tensors := flatten_tensors(entry))]
    return found[0] if len(found) == 1 else []


def _members(value: object) -> list[Any]:
    if type(value) is dict:
        return list(value.values())
    has_attributes = inspect.getattr_static(value, "__dict__", None) is not None
    return list(vars(value).values()) if has_attributes else []


class WatchIndex:
    """Finds what a write may have changed. It keeps nothing alive."""

    def __init__(self) -> None:
        self._by_storage: dict[int, list[ref[SavedTensorWatch]]] = {}
        self._shared: list[ref[SavedTensorWatch]] = []
        self._added, self._next_sweep = 0, _LEAST_SWEPT

    def add(self, watch: SavedTensorWatch) -> None:
        storage = (watch.moved_to or watch.state).storage
        reference, known = ref(watch), self._by_storage.setdefault(storage, [])
        known.append(reference)
        cpython.untrack(watch)
        cpython.untrack(reference)
        cpython.untrack(known)
        if watch.is_shared:
            self._shared.append(ref(watch))
        self._added += 1
        if self._added >= self._next_sweep:
            self.sweep()

    def move(self, watch: SavedTensorWatch, state: TensorState) -> None:
        watch.moved_to, watch._span = state, None
        self.add(watch)

    def mark_shared(self, watch: SavedTensorWatch) -> None:
        watch.is_shared = True
        self._shared.append(ref(watch))

    def sweep(self) -> None:
        live = {key: _live(references) for key, references in self._by_storage.items()}
        self._by_storage = {key: list(map(ref, watch)) for key, watch in live.items() if watch}
        self._shared = list(map(ref, _live(self._shared)))
        self._added, self._next_sweep = 0, max(_LEAST_SWEPT, sum(map(len, live.values())))

    def on_storage_of(self, tensor: Tensor) -> list[SavedTensorWatch]:
        return self.on_storage(tensor.untyped_storage())

    def on_storage(self, storage: object) -> list[SavedTensorWatch]:
        references = self._by_storage.get(id(ref(storage)), [])
        return _live(references[-_SEARCHED_PER_WRITE:])

    def overlapping(self, tensor: Tensor) -> list[SavedTensorWatch]:
        if not self._by_storage:
            return []
        candidates = self.on_storage_of(tensor)
        if not tensor.untyped_storage().resizable():
            candidates = [watch for each in self._by_storage.values() for watch in _live(each)]
        elif self._shared:
            candidates += _live(self._shared[-_SEARCHED_PER_WRITE:])
        if not candidates:
            return []
        start, end = span_of(tensor)
        hit = [watch for watch in candidates if watch.span[0] < end and start < watch.span[1]]
        return list(dict.fromkeys(hit))[-_SEARCHED_PER_WRITE:]


def _live(references: list[ref[SavedTensorWatch]]) -> list[SavedTensorWatch]:
    return [watch for reference in references if (watch := reference()) and not watch.is_released]
