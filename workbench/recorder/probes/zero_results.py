"""Finding the call at which a tensor of only zeros began, in the steps that `ZeroProbe` asks for.

A dead ReLU gets no gradient if a square or a product comes after it. So the backward pass alone
would point to that later op.
"""

from __future__ import annotations

from collections.abc import Hashable
from typing import Any

from torch import Tensor

from workbench.analysis import op_facts
from workbench.record.graph import Backward
from workbench.record.ops import Op
from workbench.record.tensors import TensorState
from workbench.record.training import ZeroedGradient
from workbench.recorder.probe import Probe, Probes
from workbench.recorder.values import Numbers, count_nonzero
from workbench.torchapi.modes import may_compute
from workbench.torchapi.tensors import is_readable, tensor_over

_MOST_READ, _PASSES_READ = 50_000, 2
"""A GAN's other pass can come between a forward pass and its own."""


class ZeroResultProbe(Probe):
    writes = (ZeroedGradient,)

    def __init__(self, probes: Probes) -> None:
        super().__init__(probes)
        self._passes_left = 0
        self._ops: list[Op] = []
        self._counts: dict[Hashable, Numbers | None] = {}
        """For each tensor that those calls took or gave, how many of its elements are not zero."""

    def read_the_next_step(self) -> None:
        """Call it before the current pass ends."""
        self._passes_left = _PASSES_READ + 1

    def after_call(
        self, op: Op, args: Any, inputs: list[TensorState], results: list[Tensor], is_write: bool
    ) -> None:
        is_read = self._passes_left and (op.grad_enabled or op.in_function)
        if not is_read or len(self._ops) > _MOST_READ:
            return
        if op_facts.UNINITIALISED[op.name] or not may_compute():
            return
        self._ops.append(op)
        for tensor, state in zip(results, op.outputs, strict=False):
            self._counts[_values_of(state)] = self.count(tensor)
        written = {state.storage for state in op.outputs if is_write}
        for state in inputs:
            if _values_of(state) not in self._counts and state.storage not in written:
                self._counts[_values_of(state)] = self.count(tensor_over(state))

    def count(self, tensor: Tensor | None) -> Numbers | None:
        if tensor is None or not is_readable(tensor) or self.values.may_be_on_its_way(tensor):
            return None
        return self.values.of(count_nonzero(tensor).reshape(1))

    def backward_ended(self, backward: Backward) -> None:
        self._passes_left = max(self._passes_left - 1, 0)
        if not self._passes_left:
            self._ops, self._counts = [], {}

    def take_sources(self) -> dict[int, Op]:
        """By the id of a call that was given zeros, the call that made those of other values."""
        ops, counts = self._ops, self._counts
        self._ops, self._counts, self._passes_left = [], {}, 0
        sources: dict[int, Op] = {}
        begun_by: dict[Hashable, Op] = {}
        for op in ops:
            states = op.inputs[1:] if op_facts.TAKES_ONLY_A_SHAPE[op.name] else op.inputs
            given = [_values_of(s) for s in sorted(states, key=lambda s: not s.requires_grad)]
            if known := [begun_by[each] for each in given if each in begun_by]:
                sources[op.id] = known[0]
            # What only passes on zeros that were made as such, or picks them out, began nothing.
            picks = op_facts.SELECTS[op.name] and not op_facts.CONVERTS[op.name]
            has_values = given and all((counts.get(each) or [0])[0] for each in given)
            is_first = has_values and not (picks or op_facts.HOLDS_NO_DATA[op.name])
            if source := op if is_first else sources.get(op.id):
                made = map(_values_of, op.outputs)
                begun_by |= {each: source for each in made if counts.get(each) == [0]}
        return sources


def _values_of(state: TensorState) -> Hashable:
    """A checkpoint gives its function new tensors over the same memory."""
    return state.footprint, state.version
