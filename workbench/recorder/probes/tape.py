"""What a replay needs beside the log: random states, small lists, and a step's outside inputs."""

from __future__ import annotations

import copy
import math
import mmap
import operator
import re
from collections import OrderedDict, deque
from collections.abc import Callable, Iterator
from numbers import Number
from typing import Any, NamedTuple

import torch
import xxhash
from torch import Tensor

from workbench.common import cpython
from workbench.common.clock import tick
from workbench.common.collector import without_gc
from workbench.record.data import Data, as_builtin
from workbench.record.graph import Backward
from workbench.record.ops import Op
from workbench.record.tensors import TensorState
from workbench.recorder.probe import Probe, Probes
from workbench.torchapi import vmap
from workbench.torchapi.devices import random_state_of, without_sync_debug_mode
from workbench.torchapi.modes import beneath_modes, default_device, may_compute
from workbench.torchapi.tensors import storage_address

MOST_HELD_BYTES = 64 * 2**20
_MOST_HELD, _MOST_ELEMENTS, _TOO_LARGE, _LEAST_COUNTED = 4096, 2**20, 2**16 + 1, 256
_DEEPEST, _MOST_BATCHED = 8, 4096
_OUTLINE = re.compile(r"<ndarray|<(list|tuple|Size) of |[-\d:]*\?")
_LEAST_STATES, _MOST_STATES = 512, 4096
_LARGEST_STATE = 5120
"""The CPU's takes 5,056 bytes, and CUDA's 16."""
_CPU = torch.device("cpu")


class RandomState(NamedTuple):
    device: torch.device
    state: Tensor
    is_default: bool
    """It is that of the device's own generator, and not of one that the call was given."""


class Tape(Probe):
    def __init__(self, probes: Probes) -> None:
        super().__init__(probes)
        self._states = mmap.mmap(-1, _MOST_STATES * _LARGEST_STATE, access=mmap.ACCESS_COPY)
        """Kept as tensors, each would split the heap's room for an activation, and so cost one."""
        self._slots: list[tuple[int, torch.device, int, bool] | None] = [None] * _MOST_STATES
        """For each state, its op's id, its device, its length and whether it is the default one."""
        self._latest_slot, self._draws = -1, 0
        self._slots_in_use = _LEAST_STATES
        """The others take no memory, until a step needs them."""
        self.data: OrderedDict[int, list[Any]] = OrderedDict()
        """By op id, the lists and arrays that the log has only the outline of."""
        self._sizes: deque[int] = deque()
        self._elements = 0
        self._begun: vmap.Unbatched | None = None
        self.unbatched: OrderedDict[int, vmap.Unbatched] = OrderedDict()
        """By the id of an op under `vmap`, what a replay runs in its place."""

    @without_gc  # For the same reason as `random_state_of`.
    def before_random_call(self, op_id: int, like: Op, kwargs: dict[str, Any]) -> None:
        if may_compute():
            self._keep_state(op_id, like, kwargs)
        else:
            beneath_modes(self._keep_state, op_id, like, kwargs)

    def _keep_state(self, op_id: int, like: Op, kwargs: dict[str, Any]) -> None:
        if (generator := kwargs.get("generator")) is not None:
            device, state = generator.device, generator.get_state()
        else:
            device = _device_of(like, kwargs)
            if device == _CPU:  # Most draws are here, and asking a device for its type is slow.
                state = torch.default_generator.get_state()
            elif _has_a_random_state(device):
                state = random_state_of(device)
            else:
                return
        if state.is_cpu and (length := state.nbytes) <= _LARGEST_STATE:
            slot = self._latest_slot = (self._latest_slot + 1) % self._slots_in_use
            self._draws += 1
            start = slot * _LARGEST_STATE
            self._states[start : start + length] = cpython.memory_at(storage_address(state), length)
            self._slots[slot] = op_id, device, length, generator is None

    def digest_of_state(self, op: Op) -> int:
        """For the latest call that may draw. 0 for any other."""
        slot = self._latest_slot
        if (kept := self._slots[slot]) is None or kept[0] != op.id:
            return 0
        start = slot * _LARGEST_STATE
        return xxhash.xxh3_64_intdigest(self._states[start : start + kept[2]])

    def backward_ended(self, backward: Backward) -> None:
        self._slots_in_use = min(max(self._slots_in_use, 2 * self._draws), _MOST_STATES)
        self._draws = 0

    def random_states(self) -> dict[int, RandomState]:
        """By op id, as each was before the call."""
        states = {}
        for slot, (op_id, device, length, is_default) in enumerate(filter(None, self._slots)):
            start = slot * _LARGEST_STATE
            copied = bytearray(self._states[start : start + length])
            states[op_id] = RandomState(
                device, torch.frombuffer(copied, dtype=torch.uint8), is_default
            )
        return states

    def before_call_with_data(self, op: Op, given: Any) -> None:
        data = list(_data_in(op.given, given))
        if not data or any(size >= _TOO_LARGE for size, _ in data):
            return
        try:
            self.data[op.id] = [_copy_of(value) for _, value in data]
        except (TypeError, RuntimeError):  # A bound is no index, as the call will now say.
            return
        self._sizes.append(size := max(_LEAST_COUNTED, sum([size for size, _ in data])))
        self._elements += size
        while self._elements > _MOST_ELEMENTS:
            self.data.popitem(last=False)
            self._elements -= self._sizes.popleft()

    def before_transformed_call(self, op: Op, args: Any, kwargs: dict[str, Any]) -> None:
        self._begun = vmap.unbatched(op, args, kwargs)

    def after_transformed_call(self, op: Op, results: list[Tensor]) -> None:
        begun, self._begun = self._begun, None
        if begun is not None and begun.op.id == op.id:
            self.unbatched[op.id] = begun.with_outputs(results)
            if len(self.unbatched) > _MOST_BATCHED:
                self.unbatched.popitem(last=False)

    def has_only_a_sample_of(self, op: Op) -> bool:
        return op.id not in self.unbatched and vmap.is_under_vmap(op)


def _device_of(op: Op, kwargs: dict[str, Any]) -> torch.device:
    """Where a call that is about to run will draw."""
    if kwargs or op.kwargs:
        named = (kwargs or op.kwargs or kwargs).get("device")
        if named is not None:  # A row has its `repr`.
            return torch.device(named.strip("'") if type(named) is str else named)
    first = op.args[0] if op.args else None
    if type(first) is not TensorState and (first := next(iter(op.inputs), None)) is None:
        return default_device()
    return _CPU if first.device == "cpu" else torch.device(first.device)


def _has_a_random_state(device: torch.device) -> bool:
    module = getattr(torch, device.type, None)
    is_ready = getattr(module, "is_initialized", lambda: True)
    return device.type == "cpu" or (hasattr(module, "get_rng_state") and is_ready())


def is_outlined(value: object) -> bool:
    """The log has only its shape, or it is a slice with a bound that is no plain number."""
    return type(value) is Data or (type(value) is str and bool(_OUTLINE.match(value)))


def _data_in(encoded: Any, values: Any) -> Iterator[tuple[int, Any]]:
    """Each with its number of elements."""
    for outline, value in zip(encoded, values, strict=False):
        value = as_builtin(value)
        if type(outline) is tuple:
            yield from _data_in(outline, value)
        elif type(outline) is Data:
            yield _TOO_LARGE if _ends_in_a_tensor(value) else math.prod(outline.shape), value
        elif is_outlined(outline):
            yield _size_of(value), value


def _ends_in_a_tensor(value: Any) -> bool:
    """To keep it would keep that tensor's graph."""
    for _ in range(_DEEPEST):
        if isinstance(value, (list, tuple)) and value:
            value = as_builtin(value[-1])
    return isinstance(value, Tensor)


def _size_of(value: Any) -> int:
    """It is too large if it cannot be kept, as a list that holds tensors cannot."""
    if type(value) is slice:
        bounds = value.start, value.stop, value.step
        is_plain = all(each is None or type(each) in (int, Tensor) for each in bounds)
        return len(bounds) if is_plain and may_compute() else _TOO_LARGE
    if not isinstance(value, (list, tuple)):
        return math.prod(value.shape)
    is_plain = len(value) < _TOO_LARGE and all(isinstance(each, Number) for each in value)
    return len(value) if is_plain else _TOO_LARGE


def _copy_of(value: Any) -> Any:
    if type(value) is not slice:
        return copy.copy(value)
    # The call itself is about to wait for these, so that reading them adds no wait.
    with without_sync_debug_mode():
        bounds = value.start, value.stop, value.step
        return slice(*(None if each is None else operator.index(each) for each in bounds))


class HeldInputs(Probe):
    """Keeps the memory that a replay starts from, until a pass frees a graph.

    That is of tensors with no graph that go into one, and of results that it cannot compute.
    """

    def __init__(self, probes: Probes) -> None:
        super().__init__(probes)
        self._held: dict[int, tuple[Any, Any]] = {}
        """By the id of its weak reference, that and the storage."""
        self._results: deque[tuple[Any, TensorState]] = deque()
        """Each with its storage. The earliest make room, being the furthest from the loss."""
        self._bytes = 0
        self._let_go: list[tuple[Any, int]] = []
        """Weakly, with their sizes. A graph that is still waiting for its pass may have them."""
        self._let_go_at = 0

    def constant_used(self, storage: Callable[[], Any], nbytes: int) -> None:
        held, key = self._held, cpython.identity(storage)
        # One that is larger is most likely a frozen weight or a data set, which stays anyway.
        if key in held or nbytes > MOST_HELD_BYTES // 2:
            return
        # The first are the batch, so it is the latest that do not fit.
        if len(held) < _MOST_HELD and self._takes_room(nbytes):
            held[key] = pair = storage, storage()
            cpython.untrack(pair)

    def result_not_repeatable(self, state: TensorState) -> None:
        nbytes = state.storage_nbytes
        if state.reference and nbytes <= MOST_HELD_BYTES // 2 and self._takes_room(nbytes):
            self._results.append((state.live_storage(), state))

    def _takes_room(self, nbytes: int) -> bool:
        results = self._results
        while results and (self._bytes + nbytes > MOST_HELD_BYTES or len(results) >= _MOST_HELD):
            self._bytes -= results.popleft()[1].storage_nbytes
        fits = self._bytes + nbytes <= MOST_HELD_BYTES
        self._bytes += nbytes * fits
        return fits

    def storages(self) -> set[int]:
        return {*self._held, *(state.storage for _, state in self._results)}

    def release(self) -> None:
        self._held.clear()
        self._results.clear()
        self._bytes, self._let_go = 0, []

    def backward_started(self, backward: Backward, roots: Any, outputs: Any) -> None:
        let_go, self._let_go = self._let_go, []
        for storage, nbytes in let_go if backward.has_a_root_before(self._let_go_at) else ():
            if storage() is not None:
                self.constant_used(storage, nbytes)

    def backward_ended(self, backward: Backward) -> None:
        if not backward.retain_graph:
            self.stopped()

    def stopped(self) -> None:
        held = [(reference, storage.nbytes()) for reference, storage in self._held.values()]
        let_go = self._let_go + held
        self.release()
        self._let_go, self._let_go_at = let_go, tick()

    def cell_ending(self, error: BaseException | None, is_final: bool, since: int) -> None:
        self.release()

    cell_ended = release
