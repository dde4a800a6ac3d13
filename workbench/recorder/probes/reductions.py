"""Whether DDP's reducer took part in a backward pass, and for which parameters it could."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

from workbench.common.clock import tick
from workbench.common.weak import WeakIdDict
from workbench.record.frames import Event
from workbench.record.graph import Backward
from workbench.record.ops import Op
from workbench.record.readings import Reduction
from workbench.recorder.probe import Probe, Probes, Returned
from workbench.torchapi import ddp
from workbench.torchapi.graph import LiveNode


@dataclass
class _Wrapper:
    wrapped: Event | None
    hooked: set[int]
    """The reducer keeps these alive, so no other tensor can take their identity."""
    converted: dict[int, Op] = field(default_factory=dict)
    parameters: dict[int, str] = field(default_factory=dict)
    progress: object = None


class ReductionProbe(Probe):
    writes = (Reduction,)

    def __init__(self, probes: Probes) -> None:
        super().__init__(probes)
        self._wrappers: WeakIdDict[_Wrapper] = WeakIdDict()
        self._has_searched = False

    def started(self) -> None:
        """A wrapper from before the trace may never be called, which is the bug."""
        for model in () if self._has_searched else ddp.existing_wrappers():
            if self._wrappers.get(model) is None:
                self._wrappers.set(model, _Wrapper(None, set(map(id, ddp.at_wrapping(model)))))
        self._has_searched = True

    def stopped(self) -> None:
        self._has_searched = False

    def reducer_built(self, model: Any, parameters: list[Tensor], event: Event) -> None:
        self._wrappers.set(model, _Wrapper(event, set(map(id, parameters))))

    def after_write(self, op: Op, targets: list[Tensor]) -> None:
        """For a new dtype or device, `.data =` drops the AccumulateGrad node that has the hook."""
        if op.name == "set_data" and len({(t.dtype, t.device) for t in op.inputs}) > 1:
            for _, wrapper in self._wrappers.items():
                if (leaf := id(targets[0])) in wrapper.hooked:
                    wrapper.hooked.remove(leaf)
                    wrapper.converted[leaf] = op

    def backward_started(self, backward: Backward, roots: list[LiveNode], outputs: Any) -> None:
        for model, wrapper in () if backward.is_nested else self._wrappers.items():
            wrapper.progress = ddp.reducer_progress(model)

    def backward_returned(self, backward: Backward, returned: Returned) -> None:
        for model, wrapper in self._wrappers.items():
            if wrapper.progress is None:
                continue
            # Rows share one table for as long as it holds.
            if (parameters := ddp.parameters_to_reduce(model)) != wrapper.parameters:
                wrapper.parameters = parameters
            row = Reduction(
                tick(),
                backward,
                wrapper.wrapped,
                wrapper.parameters,
                {leaf: wrapper.converted.get(leaf) for leaf in parameters.keys() - wrapper.hooked},
                has_run=ddp.reducer_progress(model) != wrapper.progress,
                was_paused=not model.require_forward_param_sync,
            )
            self.probes.write(row)
