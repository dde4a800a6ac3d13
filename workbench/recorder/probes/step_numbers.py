"""Counting steps for each leaf, since each optimizer goes at its own pace."""

from __future__ import annotations

from dataclasses import dataclass

from torch import Tensor
from torch.nn import Parameter

from workbench.common.clock import tick
from workbench.common.weak import WhileAllocated
from workbench.record.tensors import TensorState
from workbench.record.training import Leaf, Step
from workbench.recorder.probe import Probes
from workbench.recorder.probes.origins import Origins
from workbench.recorder.probes.training import Training
from workbench.torchapi.tensors import read_state

_LEAST_SWEPT = 256


@dataclass(slots=True)
class Count:
    leaf: Leaf
    since: int
    steps: int | None = None
    """None while nothing has stepped it."""
    filled_at: int = 0
    """The number of the latest pass that gave it a gradient."""


class StepNumbers:
    def __init__(self, probes: Probes) -> None:
        self._probes = probes
        self._counts = WhileAllocated[Count](lambda each: each.leaf.tensor, _LEAST_SWEPT)
        self._passes = 0
        """Since the last step, those that reached no leaf of an optimizer."""

    def count_of(self, tensor: TensorState) -> Count:
        count = self._counts.get(tensor.identity)
        if count is not None:
            if count.leaf.tensor.storage == tensor.storage:
                return count
            # It has moved to other memory, or it is a new leaf with a freed one's identity.
            made_at = self._probes.get(Origins).made_at(tensor.identity)
            is_same = count.steps is not None if made_at is None else made_at < count.since
            if is_same and count.leaf.tensor.shape == tensor.shape:
                count.leaf = Leaf(tensor, count.leaf.owner)
                return count
        self._counts.sweep()
        count = self._counts[tensor.identity] = Count(Leaf(tensor, None), tick())
        return count

    def is_trained(self, leaf: Tensor) -> bool:
        """It is a parameter, an optimizer holds it, or a line has written its gradient into it."""
        if isinstance(leaf, Parameter) or id(leaf) in self._probes.get(Training).held:
            return True
        count = self._counts.get(id(leaf))
        return bool(count and count.steps and count.leaf.tensor.storage == read_state(leaf).storage)

    def is_filled(self, leaf: Tensor) -> bool:
        """By a pass since its last step."""
        count = self._counts.get(id(leaf))
        return count is not None and count.filled_at > (count.steps or 0)

    def of_pass(self, leaves: list[tuple[Leaf, bool]]) -> list[int]:
        """For each leaf and whether it got a gradient, the step that the pass leads to.

        It is 0 where the pass gave nothing to a leaf that an earlier pass of that step filled.
        """
        held = self._probes.get(Training).held
        counts = [self.count_of(leaf.tensor) for leaf, _ in leaves]
        steps = [
            0 if each.steps is None and each.leaf.tensor.identity in held else each.steps
            for each in counts
        ]
        # A leaf that nothing steps goes by the others, and if there are none, each pass counts.
        latest = min([each for each in steps if each is not None], default=None)
        if latest is None:
            latest, self._passes = self._passes, self._passes + 1
        numbers = []
        for (leaf, is_filled), count, own in zip(leaves, counts, steps, strict=True):
            number = 1 + (latest if own is None else own)
            numbers.append(number if is_filled or count.filled_at != number else 0)
            count.leaf, count.filled_at = leaf, number if is_filled else count.filled_at
        return numbers

    def counted_by_pass(self, step: Step) -> set[int]:
        """An optimizer from before recording is known only at its first step, which they led to."""
        if not self._passes:
            return set()
        counts = list(map(self.count_of, step.optimizer.parameters))
        if any(each.steps is not None for each in counts):
            return set()
        for count in counts:
            count.filled_at = 1
        return set(step.applied)

    def advance(self, step: Step) -> None:
        counts = list(map(self.count_of, step.optimizer.parameters))
        # One that joins an optimizer late goes on from where the others are.
        latest = 0
        for count in counts:
            latest = max(latest, count.filled_at - 1 if count.steps is None else count.steps)
        for count in counts:
            count.steps = 1 + (latest if count.steps is None else count.steps)
        self._passes = 0
