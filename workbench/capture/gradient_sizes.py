"""Measuring each leaf's `.grad` once a backward call is over, at the full level."""

from __future__ import annotations

import math
from array import array
from collections.abc import Iterable, Iterator

import torch
from torch import Tensor

from workbench.capture import modules, readings
from workbench.capture.clock import tick
from workbench.capture.log import Log, RawLeaf, StepRecord
from workbench.capture.readings import LAZY_DEVICES, Reading, Readings, may_compute
from workbench.capture.states import PLAIN_TENSORS, local_part, read_state
from workbench.record.gradients import Gradient, GradientState, Owner

# Stand-ins for the largest magnitude, which is never negative.
_MISSING, _UNMEASURED = -1.0, -2.0
_LAYOUTS = (torch.strided, torch.sparse_coo)

Reached = dict[int, tuple[Tensor, bool]]
"""By id, each leaf that a call came to, and whether a gradient arrived there."""


class GradientSizes:
    def __init__(self, log: Log, reader: Readings) -> None:
        self._log, self._readings = log, reader
        self._count = 0

    def measure(self, reached: Reached, previous_pass: int, norms: dict[int, float]) -> None:
        """Also lists the parameters that got nothing, in the models that took part."""
        if not reached or not may_compute():
            return
        owners = dict(_parameters_of_models(reached, previous_pass))
        loose = [(tensor, None) for key, (tensor, _) in reached.items() if key not in owners]
        sharded = {key: t for key, (t, _) in owners.items() if local_part(t) is not None}
        if sharded:
            # FSDP's graph has gathered copies, whose gradients it has by now moved to the shards.
            loose = [(tensor, None) for tensor, _ in loose if tensor.grad is not None]
            reached = reached | {key: (t, t.grad is not None) for key, t in sharded.items()}
        leaves = [*owners.values(), *loose]
        sizes = array("d", [0.0, _MISSING] * len(leaves))
        taken: dict[int, Reading] = {}
        for index, (tensor, _) in enumerate(leaves):
            if reached.get(id(tensor), (None, False))[1]:
                sizes[2 * index + 1] = _UNMEASURED
                if id(tensor) in norms and tensor.grad is not None:
                    taken[index] = [norms[id(tensor)]] * 3
                elif (summary := _summary(tensor.grad)) is not None:
                    taken[index] = self._readings.of(summary)
        self._readings.fetch()
        for index, reading in taken.items():
            if reading:
                norm, least, greatest = reading
                sizes[2 * index : 2 * index + 2] = array("d", [norm, max(-least, greatest)])
        self._count += 1
        described = [(read_state(tensor), owner) for tensor, owner in leaves]
        self._log.add_step(StepRecord(tick(), self._count, self._shared(described), sizes))

    def _shared(self, leaves: list[RawLeaf]) -> list[RawLeaf]:
        """Steps over the same leaves keep one list between them."""
        keys = _keys(leaves)
        recent = list(self._log.steps)[-4:]
        return next((step.leaves for step in recent if _keys(step.leaves) == keys), leaves)


def gradient_of(norm: float, peak: float) -> Gradient:
    if peak in (_MISSING, _UNMEASURED):
        return Gradient(GradientState.MISSING if peak == _MISSING else GradientState.UNMEASURED)
    if not math.isfinite(peak):
        return Gradient(GradientState.NONFINITE)
    if peak == 0:
        return Gradient(GradientState.ZERO)
    if math.isinf(norm) or (peak < readings.LEAST_FLOAT32_ROOT and norm < peak):
        return Gradient(GradientState.BEYOND_RANGE, peak)
    return Gradient(GradientState.MEASURED, norm)


def _keys(leaves: Iterable[RawLeaf]) -> list[object]:
    return [(state.identity, id(state.storage), owner) for state, owner in leaves]


def _parameters_of_models(
    reached: Reached, previous_pass: int
) -> Iterator[tuple[int, tuple[Tensor, Owner]]]:
    models = []
    for model in modules.outermost.modules():
        record = modules.outermost.get(model)
        assert record is not None
        parameters = [
            (tensor, Owner(record.id, record.type_name, path, name))
            for path, module in modules.in_definition_order(model)
            for name, tensor in vars(module).get("_parameters", {}).items()
            if tensor is not None and tensor.requires_grad
        ]
        if record.called_at > previous_pass or any(id(p) in reached for p, _ in parameters):
            models.append(parameters)
    # A part of a model can be called on its own too; the whole has the better names.
    seen = set()
    for parameters in sorted(models, key=len, reverse=True):
        for tensor, owner in parameters:
            if id(tensor) not in seen:
                seen.add(id(tensor))
                yield id(tensor), (tensor, owner)


def _summary(gradient: Tensor | None) -> Tensor | None:
    """Norm, least and greatest, on the device. A norm alone mistakes tiny for zero."""
    if (local := local_part(gradient)) is not None:
        gradient = local
    if gradient is None or type(gradient) not in PLAIN_TENSORS:
        return None
    if gradient.device.type in LAZY_DEVICES or gradient.layout not in _LAYOUTS:
        return None
    try:
        values = gradient.detach()
        if values.is_sparse:
            values = values.coalesce().values()
        if values.is_complex():
            values = torch.view_as_real(values.resolve_conj())
        dtype = torch.float64 if values.dtype is torch.float64 else torch.float32
        norm: Tensor = torch.linalg.vector_norm(values, dtype=dtype)
        if readings.is_at_hand(norm) and readings.LEAST_FLOAT32_ROOT < norm.item() < math.inf:
            return norm.expand(3)  # Neither zero nor out of range, so the extremes add nothing.
        return torch.stack([norm, *(extreme.to(dtype) for extreme in values.aminmax())])
    except (RuntimeError, IndexError):  # Empty, nested, or no memory to spare.
        return None
