"""A few numbers that stand for a tensor's values. On an accelerator they stay there for a while."""

from __future__ import annotations

import functools
import math
import sys
from collections import defaultdict, deque
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any

import torch
import xxhash
from torch import Tensor
from torch.linalg import vector_norm

from workbench.common import cpython
from workbench.common.faults import contained
from workbench.record.ops import Op
from workbench.record.tensors import TensorState
from workbench.torchapi.devices import on_stream, stream_of, was_started, without_sync_debug_mode
from workbench.torchapi.modes import DisableAutocast
from workbench.torchapi.tensors import (
    PLAIN_TENSORS,
    extent_of,
    is_readable,
    is_within_storage,
    span_of,
    storage_address,
    tensor_over,
    without_subclass,
)

Numbers = list[Any]
"""Empty until it has been fetched from its device, and for good if it could not be taken."""

FINITE: Numbers = [0.0, 0.0]
"""In place of the extremes, where all that is asked is whether they are finite."""

ORDERED_FLOATS = frozenset({torch.float64, torch.float32, torch.float16, torch.bfloat16})
_WORDS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
_SUMMED = frozenset({"float64", "float32", "bfloat16"})
_NORMED = (torch.float32, torch.float64)
LEAST_FLOAT32_ROOT = 1e-18
_ROW = 1021  # A prime, so that rows do not line up with a tensor's own dimensions.
_FEW = 4096
"""So many cells are scanned even if most lie between a tensor's elements."""
_IS_LITTLE_ENDIAN = sys.byteorder == "little"
_BATCH, _BATCHES_KEPT = 1024, 256
_PIECE_BYTES, _PIECE_BYTES_ON_A_DEVICE = 2**22, 2**26
"""No more of a tensor is copied at a time. A GPU reads 4 MiB sooner than a kernel is launched."""
_PIECES_READ_IN_PLACE, _ROWS_ADDED = 4, 127
"""A digest reads so many at a time where it needs no copy, and adds up that many rows."""


def is_cpu(tensor: Tensor) -> bool:
    """Reading it waits for no device."""
    return tensor.is_cpu


class ValueReader:
    def __init__(self) -> None:
        self.known_finite: list[TensorState] = []
        """Gradients of the running node whose norm was taken, so that each is read only once."""
        self.just_read: dict[int, Numbers] = {}
        """By identity, the extremes that an earlier probe has taken at this same event."""
        self.fetches_at_once = False
        self.is_replaying = False
        """A tensor then need not have the layout of the state that it stands for."""
        self._fresh: list[tuple[Numbers, Sequence[Tensor], Any]] = []
        """Each with its stream, the only one that can use it without waiting for another."""
        self._batches: deque[tuple[list[Numbers], Tensor, Any]] = deque(maxlen=_BATCHES_KEPT)
        self._weights: dict[Hashable, Tensor] = {}
        """Those of digests and sketches, which are kept until the next fetch."""
        self._has_seen_mps = False

    def may_be_on_its_way(self, tensor: Tensor) -> bool:
        """A non-blocking copy returns before it has filled pinned memory, or on MPS any memory."""
        return tensor.is_cpu and (self._has_seen_mps or (was_started() and tensor.is_pinned()))

    def finiteness(self, tensor: Tensor, state: TensorState | None) -> Numbers | None:
        """The extremes, unless a quicker look shows at once that they are `FINITE`."""
        if self.is_replaying:
            return self.extremes(tensor)
        if self.just_read and (extremes := self.just_read.get(id(tensor))) is not None:
            return FINITE if extremes and not has_nonfinite(extremes) else extremes
        if state is None:
            return self.extremes(tensor)
        if self.known_finite and any(state is known for known in self.known_finite):
            return FINITE
        if type(tensor) in PLAIN_TENSORS and state.dtype in _SUMMED and is_cpu(tensor):
            try:
                if self.may_be_on_its_way(tensor):
                    return None
                if _is_surely_finite(tensor, state):
                    return FINITE
            except RuntimeError:  # It has no storage.
                return None
        return self.extremes(tensor)

    def norm(self, tensor: Any) -> float | None:
        """Only where it is had at once, and shows that the tensor is finite and not zero."""
        if type(tensor) not in PLAIN_TENSORS or not is_cpu(tensor) or tensor.dtype not in _NORMED:
            return None
        try:
            norm = 0.0 if self.may_be_on_its_way(tensor) else _norm_of(tensor)
        except RuntimeError:  # It has no strides, or no storage.
            return None
        return norm if LEAST_FLOAT32_ROOT < norm < math.inf else None

    def extremes(self, tensor: Any, has_arrived: bool = False) -> Numbers | None:
        """The least and greatest element, which are NaN if any is. None if it has no floats."""
        tensor = without_subclass(tensor)
        if not is_readable(tensor) or (not has_arrived and self.may_be_on_its_way(tensor)):
            return None
        values = tensor.detach()
        if values.is_complex():
            values = torch.view_as_real(values.conj() if values.is_conj() else values)
        if values.dtype not in ORDERED_FLOATS:
            return None
        least, greatest = extremes_of(values)
        if is_cpu(values):
            return [least.item(), greatest.item()]
        return self._later((least, greatest))

    def digest(self, tensor: Tensor, of_signs: bool = False) -> Numbers:
        """Changes with any bit of any element, and with their order. Empty if it cannot be read."""
        if not is_within_storage(tensor) or self.may_be_on_its_way(tensor):
            return []
        values, at_hand = _in_memory_order(tensor), is_cpu(tensor)
        is_copied = of_signs or not values.is_contiguous()
        if at_hand and not is_copied:
            return [xxhash.xxh3_64_intdigest(_memory_of(values))]
        is_copied = is_copied or values.is_conj() or values.is_neg()
        if at_hand:
            hashed = xxhash.xxh3_64()
            for (piece,) in pieces_of(values.detach(), itemsize=values.itemsize):
                # On the CPU, `piece > 0` takes four times as long.
                piece = (piece.clamp_min(0).bool() if of_signs else piece).contiguous()
                hashed.update(_memory_of(piece))
            return [hashed.intdigest()]
        size = values.itemsize / (1 if is_copied else _PIECES_READ_IN_PLACE)
        pieces = pieces_of(values.detach(), itemsize=1 if of_signs else size)
        return self._later([self._checksum(each > 0 if of_signs else each) for (each,) in pieces])

    def _checksum(self, piece: Tensor) -> Tensor:
        """Sums wrap around in the dtype that they are given, since a wider one needs a copy."""
        if not piece.is_contiguous() or piece.is_conj() or piece.is_neg():
            piece = piece.contiguous().resolve_conj().resolve_neg()
        size, flat = math.gcd(piece.nbytes, 8), piece.as_strided((piece.numel(),), (1,))
        is_aligned = int(flat.storage_offset()) * flat.itemsize % size == 0
        words = (flat if is_aligned else flat.clone()).view(dtype := _WORDS[size])
        if count := words.numel() // (_ROWS_ADDED * _ROW):
            # For a sum down many rows at once, CUDA takes a large buffer.
            blocks = words.as_strided((count, _ROWS_ADDED, _ROW), (_ROWS_ADDED * _ROW, _ROW, 1))
            sums = blocks.sum(1, dtype=dtype).view(-1), blocks.sum(2, dtype=dtype).view(-1)
            words = torch.cat([*sums, words[blocks.numel() :]])
        # The weights would shift the top bits of a wider word out, and with them a sign.
        halves = words.view(torch.int32) if size == 8 else words
        return (self._weights_for(halves, halves.numel(), _cubes) * halves).sum()

    def _weights_for(
        self, tensor: Tensor, count: int, make: Callable[..., Tensor], *options: Hashable
    ) -> Tensor:
        """On a device, making them anew would take more kernels than the reading itself."""
        if is_cpu(tensor):
            return make(count, tensor.device, *options)
        key = make, options, tensor.device, stream_of(tensor)
        weights = self._weights.get(key)
        if weights is None or weights.shape[0] < count:
            weights = self._weights[key] = make(count, tensor.device, *options)
        return weights[:count]

    def sketch(self, tensor: Tensor) -> Numbers:
        """The norm and two fixed projections, which rounding moves only a little."""
        return self._sketch(tensor, torch.float32, is_summary=False)

    def summary(self, tensor: Tensor) -> Numbers:
        """The fields of a `Summary`, in double precision where the device has it."""
        dtype = torch.float32 if tensor.device.type == "mps" else torch.float64
        return self._sketch(tensor, dtype, is_summary=True)

    def _sketch(self, tensor: Tensor, dtype: torch.dtype, is_summary: bool) -> Numbers:
        if self.may_be_on_its_way(tensor):
            return []
        parts, start, total = [], 0, tensor.numel() * (1 + tensor.is_complex())
        # There are two or three copies of a piece at once.
        for (piece,) in pieces_of(tensor.detach(), itemsize=2 * dtype.itemsize):
            real = torch.view_as_real(piece.resolve_conj()) if piece.is_complex() else piece
            flat = real.reshape(-1).to(dtype)
            finite = flat.nan_to_num(0.0, 0.0, 0.0)
            if is_summary:
                nonfinite = (flat != finite).sum(dtype=dtype).reshape(1)
                parts.append(torch.cat([self._sketch_of(finite, start, total), nonfinite]))
            else:
                parts.append(self._sketch_of(finite.clamp_(-1e15, 1e15), start, total))
            start += len(flat)
            del flat, finite
        if len(parts) == 1:
            return self.of(parts[0])
        table = torch.stack(parts)
        return self.of(torch.cat([table[:, 0].norm().reshape(1), table[:, 1:].sum(0)]))

    def _sketch_of(self, flat: Tensor, start: int, total: int) -> Tensor:
        """Of the elements from `start` on, among `total`. The projections of all pieces add up."""
        with DisableAutocast():
            first_row, skipped = divmod(start, _ROW)
            end = start + len(flat)
            # Only the tensor's own last row may be short.
            padding = skipped, 0 if end > total - total % _ROW else -end % _ROW
            rows, rest = _in_rows(torch.nn.functional.pad(flat, padding) if any(padding) else flat)
            end_row = first_row + len(rows)
            waves = self._weights_for(flat, max(_ROW, end_row), _waves, flat.dtype)
            by_row = (rows @ waves[:_ROW]) * waves[first_row:end_row]
            projections = by_row.sum(0) + rest @ waves[: len(rest)]
            return torch.cat([flat.norm().reshape(1), projections])

    def factor_of(self, product: Op) -> Numbers:
        """What a tensor with a graph was multiplied by."""
        for factor in product.args:
            if isinstance(factor, (int, float)):
                return [factor]
            if not factor.requires_grad and (tensor := tensor_over(factor)) is not None:
                return self.of(tensor.flatten()[:1].clone())
        return []

    def of(self, summary: Tensor) -> Numbers:
        """A few numbers that have been worked out already."""
        return summary.tolist() if is_cpu(summary) else self._later((summary,))

    def rows(self, table: Tensor) -> list[Numbers]:
        """One reading for each row."""
        if is_cpu(table):
            return table.tolist()
        readings: list[Numbers] = [[] for _ in range(len(table))]
        self._batches.append((readings, table, stream_of(table)))
        return readings

    def _later(self, parts: Sequence[Tensor]) -> Numbers:
        """The parts are alike. Joining them is left to `_pack`, which does many with one kernel."""
        reading: Numbers = []
        self._fresh.append((reading, parts, stream_of(parts[0])))
        self._has_seen_mps |= parts[0].is_mps
        if len(self._fresh) >= _BATCH:
            self._pack()
        if self.fetches_at_once:
            self.fetch()
        return reading

    def _pack(self) -> None:
        fresh, self._fresh = self._fresh, []
        alike: dict[tuple[Any, ...], list[tuple[Numbers, Sequence[Tensor]]]] = defaultdict(list)
        for reading, parts, stream in fresh:
            first = parts[0]
            key = stream, first.device, first.dtype, first.shape, len(parts)
            alike[key].append((reading, parts))
        for (stream, *_), pairs in alike.items():
            with contained(), on_stream(stream):
                table = torch.stack([part for _, own in pairs for part in own]).view(len(pairs), -1)
                self._batches.append(([reading for reading, _ in pairs], table, stream))

    def fetch(self) -> None:
        """Fill in every reading that is still on a device, with one copy from each stream."""
        self._pack()
        self._weights.clear()
        by_stream: dict[tuple[Any, Any], list[tuple[list[Numbers], Tensor]]] = defaultdict(list)
        while self._batches:
            readings, table, stream = self._batches.popleft()
            by_stream[stream, table.device].append((readings, table))
        for (stream, _), batches in by_stream.items():
            # The checks that need no values go on, even if the device is full or has failed.
            with contained(), on_stream(stream), without_sync_debug_mode():
                on_host = self._to_host([rows for _, rows in batches])
                for (readings, _), rows in zip(batches, on_host, strict=True):
                    for reading, row in zip(readings, rows.tolist(), strict=True):
                        reading += row

    def _to_host(self, tables: list[Tensor]) -> list[Tensor]:
        as_bytes = [table.view(torch.uint8).flatten() for table in tables]
        parts = torch.split(torch.cat(as_bytes).cpu(), [len(each) for each in as_bytes])
        return [p.clone().view(t.dtype).view(t.shape) for p, t in zip(parts, tables, strict=True)]


def _norm_of(tensor: Tensor) -> float:
    """It is 0 if the tensor cannot be read."""
    count = tensor.numel()
    if tensor.dtype is _NORMED[0] and count <= cpython.MOST_SQUARED and tensor.is_contiguous():
        address = storage_address(tensor)
        start = address + 4 * int(tensor.storage_offset())
        return math.sqrt(cpython.sum_of_squares(start, count)) if address else 0.0
    return float(vector_norm(tensor.detach()).item()) if is_readable(tensor) else 0.0


def _is_surely_finite(tensor: Tensor, state: TensorState) -> bool:
    if state.shape is None or state.strides is None or not (address := storage_address(tensor)):
        return False
    size, count = state.itemsize, extent_of(state.shape, state.strides)
    is_dense = count <= _FEW or count <= math.prod(state.shape)
    if 0 in state.shape or count > cpython.MOST_SCANNED or not (is_dense and _IS_LITTLE_ENDIAN):
        return math.isfinite(tensor.detach().sum().item())
    return not cpython.has_a_huge_float(address + state.offset * size, size, count)


def has_nonfinite(extremes: Numbers | None) -> bool:
    return extremes is not FINITE and not all(map(math.isfinite, extremes or ()))


def differ(first: Sequence[Any], second: Sequence[Any]) -> bool:
    """Digests that were taken in other pieces cannot be compared."""
    return 0 < len(first) == len(second) and first != second


def _in_memory_order(tensor: Tensor) -> Tensor:
    """Its elements, each once, so that a permuted or expanded tensor needs no copy."""
    if tensor.is_contiguous():
        return tensor
    dims = sorted(zip(tensor.stride(), tensor.shape, strict=True), reverse=True)
    dims = [(stride, size) for stride, size in dims if stride]
    return tensor.detach().as_strided([size for _, size in dims], [stride for stride, _ in dims])


def pieces_of(*tensors: Tensor, itemsize: float = 8) -> Iterator[Sequence[Tensor]]:
    """Views of tensors of one shape, in the order of their elements.

    The caller may allocate `itemsize` bytes for each element of a piece.
    """
    most = int((_PIECE_BYTES if is_cpu(tensors[0]) else _PIECE_BYTES_ON_A_DEVICE) / itemsize)
    if tensors[0].numel() <= most:
        yield tensors
    elif all(each.is_contiguous() for each in tensors):
        yield from zip(*(torch.split(each.view(-1), most) for each in tensors), strict=True)
    elif count := most // tensors[0][0].numel():
        yield from zip(*(torch.split(each, count) for each in tensors), strict=True)
    else:
        for rows in zip(*tensors, strict=True):
            yield from pieces_of(*rows, itemsize=itemsize)


def extremes_of(tensor: Tensor) -> tuple[Tensor, Tensor]:
    """`aminmax` would copy all of a tensor that is not contiguous."""
    values = _in_memory_order(tensor)
    if values.is_contiguous() or values.nbytes <= _PIECE_BYTES:
        return values.aminmax()
    return values.amin(), values.amax()


def count_nonzero(tensor: Tensor) -> Tensor:
    """On CUDA, torch's own takes nine bytes for each element."""
    counts = [piece.count_nonzero() for (piece,) in pieces_of(_in_memory_order(tensor.detach()))]
    return counts[0] if len(counts) == 1 else torch.stack(counts).sum()


def _memory_of(contiguous: Tensor) -> Any:
    return cpython.memory_at(span_of(contiguous)[0], contiguous.nbytes)


def _in_rows(flat: Tensor) -> tuple[Tensor, Tensor]:
    count = len(flat) // _ROW
    return flat[: count * _ROW].view(count, _ROW), flat[count * _ROW :]


def _cubes(count: int, device: torch.device) -> Tensor:
    """Odd weights, whose differences follow no simple pattern."""
    odd = torch.arange(1, 2 * count + 1, 2, device=device)
    return (odd * odd).add_(2).mul_(odd)


@functools.lru_cache(maxsize=8)
def _frequencies(device: torch.device) -> Tensor:
    with without_sync_debug_mode():
        return torch.tensor([0.7548777, 0.5698403], dtype=torch.float32, device=device)


def _waves(count: int, device: torch.device, dtype: torch.dtype) -> Tensor:
    """Weights that look random, and use no generator."""
    steps = torch.arange(1, count + 1, dtype=dtype, device=device)
    return torch.sin(steps.square().remainder(8191).unsqueeze(1) * _frequencies(device)) * 2**0.5
