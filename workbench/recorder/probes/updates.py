"""Measuring what each step does to a parameter, on a sample of its elements."""

from __future__ import annotations

import functools
import math
from collections import defaultdict
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from workbench.analysis.op_facts import NARROW_DTYPES
from workbench.common.clock import tick
from workbench.common.weak import WhileAllocated
from workbench.record.graph import Backward, Node, NodeRun
from workbench.record.tensors import TensorState
from workbench.record.training import Leaf, Step, Update, Updates
from workbench.recorder.probe import LiveGradients, Probe, Probes, Returned
from workbench.recorder.probes.gradient_norms import GradientNormProbe, shared
from workbench.recorder.probes.training import Training
from workbench.recorder.values import Numbers
from workbench.torchapi.graph import LiveNode
from workbench.torchapi.modes import DisableTorchFunction, may_compute
from workbench.torchapi.tensors import is_readable, norms_of, read_state, tensor_over

_SAMPLED, _LEAST_SWEPT, _MOSTLY = 1024, 64, 0.5


@dataclass(slots=True)
class _Sample:
    leaf: TensorState
    before: Tensor | None = None
    """As the first pass of a step found it. So a trial move between two passes is no update."""
    had_gradient: Tensor | None = None
    """Of each element, if the dtype is narrow enough to round an update away."""
    has_moved: Tensor | None = None


class _Move(NamedTuple):
    sample: _Sample
    before: Tensor
    change: Tensor


class UpdateProbe(Probe):
    def __init__(self, probes: Probes) -> None:
        super().__init__(probes)
        self._samples = WhileAllocated[_Sample](lambda each: each.leaf, _LEAST_SWEPT)
        self._has_sampled = False
        """Some sample is waiting for its step. In most routine steps, none is."""
        self._stuck: set[int] = set()
        self._unfetched: list[tuple[int, list[tuple[Leaf, Numbers]]]] = []

    def node_started(self, node: LiveNode, row: Node, run: NodeRun, got: LiveGradients) -> None:
        if row.leaf is not None and self.probes.is_close and may_compute():
            self._take(node.variable, got[0])

    def backward_returned(self, backward: Backward, returned: Returned) -> None:
        """Weights that have hardly moved are followed at every step, in case they do."""
        is_close, measured = self.probes.is_close, self.probes.get(GradientNormProbe).returned
        for leaf, gradient in returned if measured else ():
            if id(leaf) in measured and (is_close or id(leaf) in self._stuck):
                self._take(leaf, gradient)
        if self._stuck and not is_close and may_compute():
            for leaf in self.probes.get(Training).filled_in_this_pass():
                if id(leaf) in self._stuck:
                    self._take(leaf, leaf.grad)

    def _take(self, leaf: Tensor, gradient: Tensor | None) -> None:
        if gradient is None or not (is_readable(leaf) and leaf.is_floating_point()):
            return
        sample, state = self._samples.get(id(leaf)), read_state(leaf)
        if sample is None or sample.leaf.footprint != state.footprint:
            self._samples.sweep()
            sample = self._samples[id(leaf)] = _Sample(state)
        if sample.before is None:
            sample.before, self._has_sampled = _elements_of(leaf), True
        if state.dtype in NARROW_DTYPES and is_readable(gradient):
            sample.had_gradient = _either(sample.had_gradient, _elements_of(gradient) != 0)

    def stopped(self) -> None:
        self._samples.clear()
        self._stuck.clear()

    def step_written(self, step: Step) -> None:
        if self._has_sampled:
            self._compare(step)
        self._write_fetched()

    def _compare(self, step: Step) -> None:
        numbers, applied = self.probes.get(GradientNormProbe).numbers, set(step.applied)
        by_number: dict[int, list[tuple[Leaf, Numbers]]] = defaultdict(list)
        with DisableTorchFunction():
            moves = []
            for state in step.optimizer.parameters if may_compute() else ():
                sample = self._samples.get(state.identity) if state.identity in applied else None
                if sample and sample.before is not None and (move := _move_of(sample, state)):
                    moves.append(move)
            for move, reading in zip(moves, self._read(moves), strict=True):
                count = numbers.count_of(move.sample.leaf)
                by_number[count.steps or 1].append((count.leaf, reading))
        self._unfetched += by_number.items()
        self._has_sampled = any(each.before is not None for each in self._samples.values())

    def _read(self, moves: list[_Move]) -> list[Numbers]:
        """The norms of the values and of the change, then what `_counts_of` gives."""
        alike = defaultdict(list)
        for index, move in enumerate(moves):
            is_counted = move.sample.had_gradient is not None
            alike[move.before.device, move.before.dtype, is_counted].append(index)
        readings: dict[int, Numbers] = {}
        for (_, _, is_counted), indices in alike.items():
            own = [moves[index] for index in indices]
            table = norms_of([t for each in own for t in (each.before, each.change)]).view(-1, 2)
            if is_counted:
                table = torch.cat([table, torch.stack(list(map(_counts_of, own)))], dim=1)
            readings |= zip(indices, self.values.rows(table), strict=True)
        return [readings[index] for index in range(len(moves))]

    def values_fetched(self, backward: Backward) -> None:
        self._write_fetched()
        self._unfetched.clear()  # What the device could not give will never come.

    def cell_ending(self, error: BaseException | None, is_final: bool, since: int) -> None:
        if self._unfetched and error is None and may_compute():
            self.values.fetch()
            self._write_fetched()
        self._unfetched.clear()

    def _write_fetched(self) -> None:
        while self._unfetched and all(read for _, read in self._unfetched[0][1]):
            number, pairs = self._unfetched.pop(0)
            # A sample of a large table can miss every row that a batch used.
            told = [(leaf, read) for leaf, read in pairs if any(read[1:]) or _is_whole(leaf.tensor)]
            if told:
                leaves = shared([leaf for leaf, _ in told], self.log.updates)
                updates = [_update_of(*read) for _, read in told]
                for leaf, update in zip(leaves, updates, strict=True):
                    is_stuck = update.unmoved > _MOSTLY
                    (self._stuck.add if is_stuck else self._stuck.discard)(leaf.tensor.identity)
                self.probes.write(Updates(tick(), number, leaves, updates))


def _move_of(sample: _Sample, state: TensorState) -> _Move | None:
    before, sample.before = sample.before, None
    if before is None or (leaf := tensor_over(state)) is None:
        return None
    was, sample.leaf = sample.leaf, state
    if (was.shape, was.dtype, was.device) != (state.shape, state.dtype, state.device):
        sample.had_gradient = sample.has_moved = None
        return None
    return _Move(sample, before, _sampled(leaf).to(before.dtype) - before)


def _counts_of(move: _Move) -> Tensor:
    """How many elements have had a gradient, and how many of those have never moved."""
    sample = move.sample
    assert sample.had_gradient is not None
    sample.has_moved = _either(sample.has_moved, move.change != 0)
    masks = torch.stack([sample.had_gradient, sample.had_gradient & ~sample.has_moved])
    return masks.sum(1, dtype=move.before.dtype)


def _update_of(size: float, change: float, with_gradient: float = 0, unmoved: float = 0) -> Update:
    return Update(change / size if size else None, unmoved / (with_gradient or 1))


def _is_whole(leaf: TensorState) -> bool:
    return _stride_for(math.prod(leaf.shape or ())) == 1


def _either(known: Tensor | None, mask: Tensor) -> Tensor:
    return mask if known is None else known | mask


def _elements_of(tensor: Tensor) -> Tensor:
    dtype = torch.float64 if tensor.dtype is torch.float64 else torch.float32
    return _sampled(tensor.detach()).to(dtype, copy=True)


def _sampled(tensor: Tensor) -> Tensor:
    count = tensor.numel()
    stride = _stride_for(count)
    if tensor.is_contiguous():
        return tensor.as_strided((-(-count // stride),), (stride,))
    if stride == 1:
        return tensor.flatten()
    # `flatten` would copy all of it.
    return tensor.take(torch.arange(0, count, stride, device=tensor.device))


@functools.lru_cache(maxsize=1024)
def _stride_for(count: int) -> int:
    """It has no factor in common with any dimension, so that it does not stay in one column."""
    stride = -(-count // _SAMPLED) or 1
    while math.gcd(stride, count) > 1:
        stride += 1
    return stride
