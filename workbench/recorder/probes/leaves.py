"""Uses of leaves that the graph alone does not show."""

from __future__ import annotations

from collections.abc import Hashable
from typing import Any

from torch import Tensor, nn

from workbench.common.backoff import Backoff
from workbench.common.clock import tick
from workbench.record.frames import Event
from workbench.record.graph import Backward
from workbench.record.messages import may_be_about_a_missing_grad
from workbench.record.ops import Op
from workbench.record.readings import NoneGradRead, NonLeafGradRead, ParameterUsed
from workbench.record.tensors import TensorState
from workbench.recorder.probe import Probe, Probes, Returned
from workbench.torchapi.frames import LiveFrame
from workbench.torchapi.graph import LiveNode, grad_fn_of, row_of
from workbench.torchapi.tensors import base_of, is_plain_leaf, read_state

_MOST_LINES = 32


class LeafProbe(Probe):
    writes = (ParameterUsed, NonLeafGradRead, NoneGradRead)

    def __init__(self, probes: Probes) -> None:
        super().__init__(probes)
        self._uses = Backoff(then="never")
        self._nones: dict[Hashable, tuple[Event, TensorState, bool, Backward | None]] = {}
        """By line, latest last. Loops skip a None all the time, so these are no rows as yet."""
        self._passed: set[Hashable] = set()
        """Those of the lines that have since read a gradient."""

    @property
    def has_read_a_none(self) -> bool:
        return bool(self._nones)

    def leaf_added(self, node: LiveNode, op: Op | None) -> None:
        if op is None or op.frame.library_file:
            return
        is_a_weight = type(node.variable) is nn.Parameter or op.frame.code.name == "__init__"  # type: ignore[attr-defined]
        if is_a_weight and self._uses.is_due(op.user_frame):
            self.probes.write(ParameterUsed(tick(), op))

    def non_leaf_grad_read(self, tensor: Tensor, frame: LiveFrame, offset: int) -> None:
        if base_of(tensor) is not None:  # Asking it for its node could rebuild that.
            self._note_none(tensor, frame, offset)
        elif row := row_of(grad_fn_of(tensor)):
            self._nones.pop((frame.code, offset), None)
            self.probes.write(NonLeafGradRead(tick(), Event(tick(), frame, offset), row))

    def grad_read(self, leaf: Tensor, frame: LiveFrame, offset: int) -> None:
        if leaf.grad is None:
            self._note_none(leaf, frame, offset)
        elif self._nones and (line := (frame.code, offset)) in self._nones:
            self._passed.add(line)

    def backward_returned(self, backward: Backward, returned: Returned) -> None:
        """`allow_unused` lets `grad` return None in place of an error."""
        unused = [t for t, gradient in returned if gradient is None and isinstance(t, Tensor)]
        if unused:
            self._note_none(unused[0], backward.frame, backward.offset, backward)
        elif returned and self._nones:
            self._nones.pop((backward.frame.code, backward.offset), None)  # type: ignore[attr-defined]

    def _note_none(
        self, tensor: Tensor, frame: Any, offset: int, call: Backward | None = None
    ) -> None:
        line = frame.code, offset
        if self._nones.pop(line, None) is None and len(self._nones) >= _MOST_LINES:
            del self._nones[oldest := next(iter(self._nones))]
            self._passed.discard(oldest)
        facts = read_state(tensor), not is_plain_leaf(tensor), call
        self._nones[line] = Event(tick(), frame, offset), *facts
        self._passed.discard(line)

    def failure_escaped(self, message: str, op: Op | None) -> None:
        for line, facts in self._nones.items() if may_be_about_a_missing_grad(message) else ():
            self.probes.write(NoneGradRead(tick(), *facts, line not in self._passed))

    def cell_started(self) -> None:
        """An error is explained before the next cell starts."""
        self._nones.clear()
        self._passed.clear()
