"""Reading the gradients that a replay cannot compute again."""

from __future__ import annotations

from typing import Any

from msgspec.structs import replace
from torch import Tensor
from torch.autograd.function import BackwardCFunction

from workbench.common.clock import tick
from workbench.record.graph import Backward, Node, Saved
from workbench.record.ops import Op
from workbench.record.readings import NonfiniteGradient, NonfiniteResult
from workbench.recorder.probe import LiveGradients, Probe, Probes
from workbench.recorder.probes.finiteness import FinitenessProbe, is_read_in_a_hook
from workbench.torchapi.functions import is_in_torch
from workbench.torchapi.graph import LiveNode, function_of


class BeyondReplayProbe(Probe):
    """For custom backwards, hooks, TorchScript, `vmap` and libraries' ops, in a routine step."""

    writes = (NonfiniteGradient,)

    def __init__(self, probes: Probes) -> None:
        super().__init__(probes)
        self.backward_ended(None)

    def backward_ended(self, backward: Backward | None) -> None:
        self._reader: FinitenessProbe | None = None
        self._rows: list[Any] = []

    def _started_reader(self) -> FinitenessProbe:
        if self._reader is None:
            self._reader = FinitenessProbe(self.probes)
            self._reader.write = self._rows.append
        return self._reader

    def node_ended(
        self, node: LiveNode, row: Node, sent: LiveGradients, got: LiveGradients, frees: bool
    ) -> None:
        """An adjoint method makes a graph inside its backward, and differentiates that."""
        op = row.op
        is_inner = op is not None and op.is_in_backward and op.in_function and not op.frame.region  # type: ignore[attr-defined]
        is_custom = isinstance(node, BackwardCFunction)
        if (
            is_inner
            or not row.is_repeatable
            or (is_custom and not is_in_torch(function_of(node).__module__))
        ):
            self._started_reader().node_ended(node, row, sent, got, frees)

    def after_call_in_a_pass(self, op: Op, results: list[Tensor], is_write: bool) -> None:
        if is_read_in_a_hook(op):
            self._started_reader().after_call(op, (), list(op.inputs), results, is_write)

    def values_fetched(self, backward: Backward) -> None:
        if self._reader is not None:
            self._reader.values_fetched(backward)

    def write_rows(self) -> None:
        """Call it once the forward pass has been replayed, since that may explain them."""
        for row in self._rows:
            if type(row) is NonfiniteResult:
                self.probes.write(replace(row, id=tick()))
            elif row.received_finite:  # What it only passed on is for the replay to find.
                inputs = row.node.op.inputs if row.node.op else ()
                node = replace(row.node, saved=tuple(Saved("input", t, None) for t in inputs))
                self.probes.write(replace(row, id=tick(), node=node))
