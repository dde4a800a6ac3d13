"""Telling whether a call of `torch.autograd.grad` gives the gradients that a step will apply."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from enum import Enum, auto

from torch import Tensor

from workbench.record.graph import Backward
from workbench.recorder.probes.step_numbers import StepNumbers

_MOST_LEAVES = 100_000


class Share(Enum):
    """What a call's results are to the next step of their leaves."""

    NONE = auto()
    WHOLE = auto()
    PART = auto()
    """It is the first call to free a graph, and other passes came before it."""
    FURTHER_PART = auto()
    """An earlier call's results were taken for the whole, and are only a part."""


class ReturnedGradients:
    def __init__(self, numbers: StepNumbers) -> None:
        self._numbers = numbers
        self._asked: dict[int, bool] = {}
        """By each leaf that a call has asked for since its step, whether one has freed a graph."""
        self._whole: set[int] = set()

    def share_of(self, call: Backward, leaves: Sequence[Tensor]) -> Share:
        """Calls under `create_graph` go into a loss, as those of MAML or of a PINN do."""
        if call.create_graph or not any(map(self._numbers.is_trained, leaves)):
            return Share.NONE
        if len(self._asked) > _MOST_LEAVES:
            self.stepped(list(self._asked))
        keys, frees = list(map(id, leaves)), not call.retain_graph
        before = list(map(self._asked.get, keys))
        self._asked.update((key, frees or bool(was)) for key, was in zip(keys, before, strict=True))
        if not self._whole.isdisjoint(keys):
            self._whole.difference_update(keys)
            return Share.FURTHER_PART
        if not frees or all(before):
            return Share.NONE
        if set(before) != {None} or any(map(self._numbers.is_filled, leaves)):
            return Share.PART
        self._whole.update(keys)
        return Share.WHOLE

    def filled(self, leaves: Iterable[int]) -> None:
        """A step applies their `.grad`, whatever other calls return."""
        if self._whole:
            self._whole.difference_update(leaves)

    def stepped(self, leaves: Sequence[int]) -> None:
        self.filled(leaves)
        for leaf in leaves if self._asked else ():
            self._asked.pop(leaf, None)
