"""Which tensors a call is about to write to, whether or not it will bump their versions."""

from __future__ import annotations

from typing import Any

from torch import Tensor

from workbench.capture.operations import Operation
from workbench.capture.states import tensors_in

_CHANGES_NO_VALUE = frozenset(
    {"requires_grad_", "detach_", "share_memory_", "t_", "transpose_", "squeeze_", "unsqueeze_"}
)
_RUNNING_STATISTICS = ("running_mean", "running_var")


def targets_of(operation: Operation, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Tensor]:
    name = operation.name
    if operation.writes_first_argument or kwargs.get("inplace"):
        return tensors_in(args[0]) if args and name not in _CHANGES_NO_VALUE else []
    if "out" in kwargs:
        return tensors_in(kwargs["out"])
    if name.endswith(("batch_norm", "instance_norm")):
        given = [*args[1:5], *(kwargs.get(key) for key in _RUNNING_STATISTICS)]
        return [tensor for tensor in tensors_in(given) if not tensor.requires_grad]
    return []
