"""Telling when a line, and no optimizer, writes a gradient's values into its leaf."""

from __future__ import annotations

from collections.abc import Hashable, Iterable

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
        self.waiting: dict[tuple[int, int], tuple[TensorState, int, int]] = {}
        """By its storage and offset: a leaf, its gradient's storage, and when that was taken."""
        self._optimizers: dict[Hashable, Optimizer] = {}
        self._looks = Backoff()

    def gradient_taken(self, leaf: TensorState, gradient: TensorState) -> None:
        """The program has read `.grad`, or been given the result of `torch.autograd.grad`."""
        if len(self.waiting) >= 16 * _MOST_KNOWN:
            self.waiting.clear()
        key = leaf.storage, leaf.offset
        known = self.waiting.get(key)
        moment = known[2] if known and known[1] == gradient.storage else tick()
        self.waiting[key] = leaf, gradient.storage, moment

    def updated_by(self, op: Op, targets: Iterable[TensorState]) -> list[TensorState]:
        """The leaves among a write's targets that it gives their gradient."""
        keys = [key for each in targets if (key := (each.storage, each.offset)) in self.waiting]
        if not keys or not self._is_update(op, *self.waiting[keys[0]][1:]):
            return []
        return [self.waiting.pop(key)[0] for key in dict.fromkeys(keys)]

    def _is_update(self, op: Op, gradient: int, since: int) -> bool:
        """A line that has once written a gradient into its leaf is taken to do so every time."""
        line = op.expression
        if line not in self._optimizers and self._looks.is_due(line):
            derived = {gradient}
            for each in self._log.ops_since(since):
                if any(tensor.storage in derived for tensor in each.inputs):
                    derived.update(tensor.storage for tensor in each.outputs)
            if any(tensor.storage in derived for tensor in op.inputs[1:]):
                if len(self._optimizers) >= _MOST_KNOWN:
                    self._optimizers.clear()
                self._optimizers[line] = Optimizer(0, tick(), "the update", None, (), True)
        return line in self._optimizers

    def optimizer_of(self, op: Op, leaves: tuple[TensorState, ...]) -> Optimizer:
        """The row that stands for the op's line. It is a new one if the leaves have changed."""
        row = self._optimizers.get(op.expression) or Optimizer(0, tick(), "the update", None, ())
        if list(map(_key, row.parameters)) != list(map(_key, leaves)):
            row = Optimizer(tick(), row.key, row.type_name, None, (leaves,), True)
            self._optimizers[op.expression] = row
        return row


def _key(leaf: TensorState) -> tuple[int, int]:
    return leaf.identity, leaf.storage
