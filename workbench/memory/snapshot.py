"""What owns tensor memory right now. This works at any level."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from contextlib import closing
from typing import NamedTuple

import torch
from torch import Tensor

from workbench.common.collector import objects_but_tuples, without_gc
from workbench.memory.allocations import Allocation, Allocations
from workbench.memory.allocator import read_allocator
from workbench.memory.chains import Ownership, OwnershipResolver
from workbench.memory.heap import Heap, ReachedStorage
from workbench.record.memory import Role
from workbench.record.ops import Op
from workbench.record.owners import AllocatorStats, MemorySnapshot, Owner, OwnerKind, chain_text
from workbench.record.source import Place
from workbench.record.tensors import TensorState
from workbench.torchapi.devices import cuda_devices_in_use
from workbench.torchapi.graph import row_of
from workbench.torchapi.tensors import read_state

_NEGLIGIBLE_SHARE, _NEGLIGIBLE_BYTES = 0.01, 1_000_000


class OwnedStorage(NamedTuple):
    reached: ReachedStorage
    ownership: Ownership
    allocation: Allocation | None

    @property
    def state(self) -> TensorState:
        return self.reached.state

    @property
    def was_made(self) -> bool:
        """False if `op` only used it."""
        return self.allocation is None or self.allocation.was_made

    @property
    def nbytes(self) -> int:
        return self.state.storage_nbytes

    @property
    def op(self) -> Op | None:
        """The op that made it, or else the first that is known to have used it."""
        saver = row_of(self.reached.saver)
        return (self.allocation and self.allocation.op) or (saver and saver.op) or None


def group_by_owner(
    heap: Heap, resolver: OwnershipResolver, allocations: Allocations
) -> list[list[OwnedStorage]]:
    """One group for each owner and device."""
    groups = defaultdict(list)
    for reached in heap.reached.values():
        ownership = resolver.of(reached.referrer)
        owned = OwnedStorage(reached, ownership, allocations.find(reached.state))
        groups[ownership.group, reached.state.device].append(owned)
    return list(groups.values())


@without_gc
def take_snapshot(allocations: Allocations | None, error: BaseException | None) -> MemorySnapshot:
    """The frames in the traceback of `error` are searched as if they were still running."""
    allocations = allocations or Allocations()
    watched = (each.state for each in allocations.alive() if each.is_watched)
    known = [*_states_of_all_tensors(allocations), *watched]
    with closing(Heap(error, known)) as heap:
        heap.search_program()
        total, missing = _bytes_by_device(known), _bytes_by_device(heap.missing().values())
        if any(
            missing[device] > max(_NEGLIGIBLE_SHARE * total[device], _NEGLIGIBLE_BYTES)
            for device in missing
        ):
            heap.search_everything()
        owners = list(map(_owner_of, group_by_owner(heap, OwnershipResolver(heap), allocations)))
        owners += _untraced_owners(heap.missing().values())
        is_partial = heap.is_partial
    samples = filter(None, map(read_allocator, cuda_devices_in_use()))
    return MemorySnapshot(
        sorted(owners, key=lambda owner: -owner.nbytes),
        {sample.device: AllocatorStats(sample.allocated, sample.reserved) for sample in samples},
        is_partial,
    )


def _states_of_all_tensors(allocations: Allocations) -> Iterator[TensorState]:
    for item in objects_but_tuples():
        if issubclass(type(item), Tensor) and not torch.nn.parameter.is_lazy(item):
            state = read_state(item)
            storage = state.live_storage() if state.storage_nbytes else None
            if storage and storage.device.type != "meta" and allocations.find(state) is None:
                yield state


def _bytes_by_device(states: Iterable[TensorState]) -> Counter[str]:
    sizes = Counter[str]()
    for state in {state.storage: state for state in states}.values():
        sizes[state.device] += state.storage_nbytes
    return sizes


def _untraced_owners(states: Iterable[TensorState]) -> Iterator[Owner]:
    own = list(states)
    counts = Counter(each.device for each in own)
    for device, nbytes in _bytes_by_device(own).items():
        yield Owner(
            "(not traced)", OwnerKind.UNKNOWN, Role.OTHER, device, nbytes, counts[device], None
        )


def _owner_of(group: list[OwnedStorage]) -> Owner:
    first = group[0]
    owner_chain, owner_kind, role = first.ownership.group
    is_one = len({owned.ownership.chain for owned in group}) == 1
    tail = " -> grad_fn" if first.ownership.graph else ""
    return Owner(
        chain_text(first.ownership.chain) if is_one else chain_text(owner_chain) + tail,
        owner_kind,
        role,
        first.state.device,
        sum(owned.nbytes for owned in group),
        len(group),
        _main_place(group),
    )


def _main_place(group: list[OwnedStorage]) -> Place | None:
    """The line that made the most bytes."""
    sizes = Counter[object]()
    ops: dict[object, Op] = {}
    for owned in group:
        if owned.op and owned.was_made:
            line = owned.op.user_frame
            sizes[line] += owned.nbytes
            ops[line] = owned.op
    if not sizes:
        return None
    return ops[sizes.most_common(1)[0][0]].place
