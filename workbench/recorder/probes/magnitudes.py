"""The largest element of each input, result and gradient of one step."""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any

from msgspec import Struct
from torch import Tensor

from workbench.analysis.op_facts import HOLDS_NO_DATA, OVERWRITES, UNINITIALISED
from workbench.record.graph import Backward, Node
from workbench.record.ops import Op
from workbench.record.readings import Magnitude, MagnitudeOf, Spike
from workbench.record.tensors import TensorState
from workbench.recorder.probe import LiveGradients, Probe, Probes
from workbench.recorder.values import Numbers
from workbench.torchapi.arguments import flatten_tensors
from workbench.torchapi.graph import LiveNode
from workbench.torchapi.modes import beneath_modes, may_compute
from workbench.torchapi.tensors import is_plain_leaf, read_state, tensor_over, unwrapped

_MOST_READ = 50_000


class _Read(Struct, gc=False):
    key: Hashable
    of: MagnitudeOf
    op: Op
    tensor: TensorState | None
    extremes: Numbers


class MagnitudeProbe(Probe):
    writes = (Spike,)

    def __init__(self, probes: Probes) -> None:
        super().__init__(probes)
        self.is_reading = False
        self.tensor_of: Callable[[TensorState], Tensor | None] = tensor_over
        self.is_a_result: Callable[[TensorState], bool] = lambda state: False
        """A replay has a leaf in place of a result that it cannot compute."""
        self._reads: list[_Read] = []
        self._seen: set[int] = set()

    def before_write(self, op: Op, targets: list[Tensor]) -> None:
        """In `batch += offsets`, what came in cannot be read afterwards."""
        if not (self.is_reading and op.grad_enabled and not op.is_in_backward and may_compute()):
            return
        state, *others = op.inputs
        is_new = state.storage not in self._seen and not state.requires_grad
        if is_new and any(each.requires_grad for each in others):
            self._seen.add(state.storage)
            if not OVERWRITES[op.name]:  # What `empty` has left there is no input.
                self._read(op, 0, "input", state, self.tensor_of(state))

    def after_call(
        self, op: Op, args: Any, inputs: list[TensorState], results: list[Tensor], is_write: bool
    ) -> None:
        self.values.just_read.clear()
        if not self.is_reading or op.is_in_backward or UNINITIALISED[op.name]:
            return
        # A Function's kernel may be about to fill it, so it is read where it is used.
        is_a_buffer = op.in_function and HOLDS_NO_DATA[op.name]
        if len(self._reads) > _MOST_READ or is_a_buffer or not results:
            return
        if may_compute():
            self._read_call(op, args, inputs, results, op.outputs, is_write)
        else:
            args, results = [*map(unwrapped, flatten_tensors(args))], [*map(unwrapped, results)]
            inputs, outputs = [*map(read_state, args)], [*map(read_state, results)]
            beneath_modes(self._read_call, op, args, inputs, results, outputs, is_write)

    def _read_call(
        self,
        op: Op,
        args: Any,
        inputs: list[TensorState],
        results: list[Tensor],
        outputs: Sequence[TensorState],
        is_write: bool,
    ) -> None:
        # A Function's calls stand for its node. Initialising a weight is no part of a step.
        if op.grad_enabled and any(each.requires_grad for each in outputs):
            if is_plain_leaf(results[0]) and not self.is_a_result(outputs[0]):
                return
        elif not op.in_function:
            return
        with_a_graph = [id(t) for t in flatten_tensors(args) if not is_plain_leaf(t)]
        for index, state in enumerate(inputs):
            if state.storage not in self._seen and state.is_floating:
                self._seen.add(state.storage)
                of: MagnitudeOf = "weight" if state.requires_grad else "input"
                # What a kernel or compiled code has made is first seen where it is used.
                if of == "weight" and (state.identity in with_a_graph or self.is_a_result(state)):
                    of = "operand"
                self._read(op, index, of, state, self.tensor_of(state))
        for tensor, state in zip(results, outputs, strict=False):
            if is_write or state.storage not in self._seen:
                self._seen.add(state.storage)
                self._read(op, None, "result", state, tensor)

    def backward_started(self, backward: Backward, roots: list[LiveNode], outputs: Any) -> None:
        if self.is_reading and backward.op and not backward.is_nested and may_compute():
            for index, state in enumerate(backward.starting_gradients):
                if state is not None:
                    self._read(backward.op, index, "input", state, tensor_over(state))

    def node_ended(
        self, node: LiveNode, row: Node, sent: LiveGradients, got: LiveGradients, frees: bool
    ) -> None:
        self.values.just_read.clear()
        if self.is_reading and row.op and len(self._reads) < 2 * _MOST_READ and may_compute():
            for edge, gradient in enumerate(sent):
                self._read(row.op, (row.name, edge), "gradient", None, gradient)

    def _read(
        self, op: Op, part: Hashable, of: MagnitudeOf, state: TensorState | None, tensor: Any
    ) -> None:
        if (extremes := self.values.extremes(tensor)) is not None:
            if of in ("result", "gradient"):  # The others are tensors of ours, and soon freed.
                self.values.just_read[id(tensor)] = extremes
            self._reads.append(_Read(key_of(op, part), of, op, state, extremes))

    @property
    def has_read(self) -> bool:
        return bool(self._reads)

    def take(self, loss_scale: float = 1.0) -> Iterator[tuple[Hashable, Magnitude]]:
        """In the order in which they were computed. Their numbers must have been fetched."""
        reads = self._reads
        self.stopped()
        return ((read.key, _magnitude(read, loss_scale)) for read in reads if read.extremes)

    def stopped(self) -> None:
        self._reads, self._seen = [], set()
        self.values.just_read.clear()


def key_of(op: Op, part: Hashable) -> Hashable:
    """It is the same in every step."""
    frame: Any = op.frame
    # Its path would change with each wrapper that a step makes, such as `model[:3]`.
    module = frame.called_module and id(frame.called_module.module())
    # A checkpoint's calls are made again from the line that runs backward.
    return frame.region is None and op.user_frame, module, op.expression, part


def _magnitude(read: _Read, loss_scale: float) -> Magnitude:
    least, greatest = read.extremes
    size = math.inf if math.isnan(least) else max(-least, greatest)
    scale = loss_scale if read.of == "gradient" else 1.0
    return Magnitude(read.of, read.op, read.tensor, size / scale)
