"""Keeping the gradient norms or the updates of a long run in bounded memory."""

from __future__ import annotations

from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Sequence
from itertools import islice
from operator import attrgetter
from typing import Any, Generic, TypeVar

from msgspec.structs import replace

from workbench.record.training import Gradient, GradientNorms, GradientState, Leaf, Updates

Row = TypeVar("Row", GradientNorms, Updates)
_Entry = tuple[float, int, int, Leaf, Any]
"""A value's size, its row's id and number, its leaf, and the value."""

_MOST_ROWS, _ALWAYS_KEPT = 200, 4
_BYTES_PER_LEAF, _BYTES_PER_VALUE, _BYTES_PER_EXTREMES = 700, 64, 1200
_SIZES = {
    GradientState.NONFINITE: float("inf"),
    GradientState.MISSING: None,
    GradientState.UNMEASURED: None,
}


class ThinnedRows(deque[Row], Generic[Row]):
    """It iterates over the latest rows, which are all kept.

    Of older ones it keeps every second step, then every fourth and so on. Of the rows that it
    drops, it keeps each leaf's least, greatest and latest value.
    """

    def __init__(self, make: Callable[..., Row], sized: Callable[[Row], Iterable[Any]]) -> None:
        super().__init__()
        self.allowed_bytes = 0.0
        self._make: Callable[..., Row] = make
        self._sized: Callable[[Row], Iterable[Any]] = sized
        self._older: list[Row] = []
        self._stride = 1
        self._extremes: dict[int, tuple[_Entry, _Entry, _Entry]] = {}

    def add(self, row: Row) -> None:
        for earlier in list(islice(reversed(self), _ALWAYS_KEPT)):
            if earlier.number == row.number and earlier.leaves is row.leaves:
                self.remove(earlier)
        self.append(row)
        # A third of the bytes each for the latest rows, the older ones and the extremes.
        share = self.allowed_bytes / 3
        while len(self) > _ALWAYS_KEPT and _is_over(self, share):
            oldest = self.popleft()
            if self._is_on_the_stride(oldest):
                self._older.append(oldest)
                self._thin(share)
            else:
                self._drop(oldest, share)

    def renumber(self, identities: set[int], number: int) -> None:
        """The latest rows that have any of these leaves."""
        for index, row in enumerate(list(self)):
            if any(leaf.tensor.identity in identities for leaf in row.leaves):
                self[index] = replace(row, number=number)

    def _is_on_the_stride(self, row: Row) -> bool:
        return (row.number - 1) % self._stride == 0

    def _thin(self, share: float) -> None:
        if not _is_over(self._older, share):
            return
        rows = self._older
        if max(row.number for row in rows) > 4 * self._stride:
            self._stride *= 2
        self._older = list(filter(self._is_on_the_stride, rows))
        # Many short runs all have a first step, so no stride would thin them.
        if _is_over(self._older, share):
            del self._older[: (len(self._older) + 1) // 2]
        kept = set(map(id, self._older))
        for row in rows:
            if id(row) not in kept:
                self._drop(row, share)

    def _drop(self, row: Row, share: float) -> None:
        extremes = self._extremes
        for leaf, (size, value) in zip(row.leaves, self._sized(row), strict=True):
            if size is None:
                continue
            entry = size, row.id, row.number, leaf, value
            tensor = leaf.tensor
            known = extremes.pop(tensor.identity, None)
            if known is None or known[2][3].tensor.shape != tensor.shape:
                known = entry, entry, entry
            least, greatest, latest = known
            extremes[tensor.identity] = (
                entry if size < least[0] else least,
                entry if size > greatest[0] else greatest,
                entry if row.id > latest[1] else latest,
            )
        while len(extremes) > max(len(row.leaves), share / _BYTES_PER_EXTREMES):
            del extremes[next(iter(extremes))]

    def since(self, moment: int) -> list[Row]:
        """Earliest first."""
        if self and self[0].id <= moment:
            return [row for row in list(self) if row.id >= moment]
        parts: dict[tuple[int, int], dict[int, _Entry]] = defaultdict(dict)
        for identity, entries in list(self._extremes.items()):
            for entry in entries:
                parts[entry[1:3]][identity] = entry
        cut: list[Row] = [
            self._make(*key, [each[3] for each in own.values()], [each[4] for each in own.values()])
            for key, own in parts.items()
        ]
        cut += self._older + list(self)
        cut.sort(key=attrgetter("id"))
        return [row for row in cut if row.id >= moment]


def _is_over(rows: Sequence[GradientNorms | Updates], allowed_bytes: float) -> bool:
    if len(rows) > _MOST_ROWS:
        return True
    size, counted, last = 0, set(), None
    for row in rows:
        leaves = row.leaves
        size += len(leaves) * _BYTES_PER_VALUE
        if leaves is not last and id(leaves) not in counted:
            counted.add(id(leaves))
            size += len(leaves) * _BYTES_PER_LEAF
        last = leaves
    return size > allowed_bytes


def _sized_gradients(row: GradientNorms) -> list[tuple[float | None, Gradient]]:
    measured = GradientState.MEASURED  # An enum's member is slow to hash.
    return [
        (each.norm if each.state is measured else _SIZES.get(each.state, each.norm), each)
        for each in row.gradients
    ]


def thinned_norms() -> ThinnedRows[GradientNorms]:
    return ThinnedRows(GradientNorms, _sized_gradients)


def thinned_updates() -> ThinnedRows[Updates]:
    return ThinnedRows(Updates, lambda row: ((update.ratio, update) for update in row.updates))
