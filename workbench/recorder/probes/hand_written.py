"""Telling when a line, and no optimizer, writes a gradient's values into its leaf."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Hashable, Iterable

from workbench.common.backoff import Backoff
from workbench.common.clock import tick
from workbench.record.log import Log
from workbench.record.ops import Op
from workbench.record.tensors import TensorState
from workbench.record.training import Optimizer

_MOST_KNOWN = 4096


class HandWrittenUpdates:
    def __init__(self, log: Log) -> None:
        self._log = log
        self.waiting: dict[tuple[int, int], tuple[TensorState, TensorState, int]] = {}
        """By its storage and offset: a leaf, its gradient, and when that was taken.

        A storage's key lasts only as long as some state of it is held.
        """
        self._optimizers: dict[Hashable, Optimizer] = {}
        self._looks = Backoff()
        self._taken: dict[Hashable, dict[int, TensorState | None]] = defaultdict(dict)
        """By what asked for their gradients: some leaves, each with a state if it had none."""

    def forget_gradients(self) -> None:
        self.waiting.clear()
        self._taken.clear()

    def none_taken(self, leaf: TensorState, asker: Hashable) -> None:
        if len(self._taken[asker]) < _MOST_KNOWN:
            self._taken[asker].setdefault(leaf.identity, leaf)

    def gradient_taken(self, leaf: TensorState, gradient: TensorState, asker: Hashable) -> None:
        """The program has read `.grad`, or been given the result of `torch.autograd.grad`."""
        if len(self.waiting) >= 16 * _MOST_KNOWN:
            self.forget_gradients()
        self._taken[asker][leaf.identity] = None
        key = leaf.storage, leaf.offset
        known = self.waiting.get(key)
        moment = known[2] if known and known[1].storage == gradient.storage else tick()
        self.waiting[key] = leaf, gradient, moment

    def updated_by(self, op: Op, targets: Iterable[TensorState]) -> list[TensorState]:
        """The leaves among a write's targets that it gives their gradient."""
        keys = [key for each in targets if (key := (each.storage, each.offset)) in self.waiting]
        if not keys or not self._is_update(op, *self.waiting[keys[0]][1:]):
            return []
        return [self.waiting.pop(key)[0] for key in dict.fromkeys(keys)]

    def _is_update(self, op: Op, gradient: TensorState, since: int) -> bool:
        """A line that has once written a gradient into its leaf is taken to do so every time."""
        line = op.expression
        if line not in self._optimizers and self._looks.is_due(line):
            derived = {gradient.storage}
            for each in self._log.ops_since(since):
                if any(tensor.storage in derived for tensor in each.inputs):
                    derived.update(tensor.storage for tensor in each.outputs)
            if any(tensor.storage in derived for tensor in op.inputs[1:]):
                if len(self._optimizers) >= _MOST_KNOWN:
                    self._optimizers.clear()
                self._optimizers[line] = Optimizer(0, tick(), "the update", None, (), True)
        return line in self._optimizers

    def skipped_beside(self, updated: Collection[int]) -> dict[int, TensorState]:
        """The leaves that had no gradient, where the program asked for those of these."""
        loops = (own for own in self._taken.values() if not own.keys().isdisjoint(updated))
        return {key: leaf for own in loops for key, leaf in own.items() if leaf}

    def optimizer_of(self, op: Op, leaves: tuple[TensorState, ...]) -> Optimizer:
        """The row that stands for the op's line. It is a new one if the leaves have changed."""
        row = self._optimizers.get(op.expression) or Optimizer(0, tick(), "the update", None, ())
        if list(map(_key, row.parameters)) != list(map(_key, leaves)):
            row = Optimizer(tick(), row.key, row.type_name, None, (leaves,), True)
            self._optimizers[op.expression] = row
        return row


def _key(leaf: TensorState) -> tuple[int, int]:
    return leaf.identity, leaf.storage
