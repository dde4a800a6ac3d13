"""The temporary tensors of an optimizer's update, whose calls are not recorded one by one."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from torch import Tensor
from torch.overrides import TorchFunctionMode

from workbench.record.tensors import TensorState
from workbench.torchapi.modes import DisableTorchFunction, never_compiled, not_compiled_itself
from workbench.torchapi.tensors import base_of, read_state
from workbench.torchapi.tracebacks import drop_leading_frames


class Scratch(TorchFunctionMode):
    """Keeps only those that were alive together when they took the most memory."""

    def __init__(self) -> None:
        super().__init__()
        self.at_peak: list[TensorState] = []
        self._alive: list[TensorState] = []
        self._peak = 0

    @not_compiled_itself
    def run(self, update: Callable[[], Any]) -> Any:
        with self:
            return update()

    @never_compiled
    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        try:
            result = func(*args, **kwargs) if kwargs else func(*args)
        except BaseException as error:
            drop_leading_frames(error)
            raise
        if isinstance(result, Tensor) and not (args and result is args[0]):
            with DisableTorchFunction():
                if base_of(result) is None:
                    self._add(read_state(result))
        return result

    def _add(self, state: TensorState) -> None:
        alive, total = [], 0
        for each in (*self._alive, state):
            if each.storage_nbytes and each.reference and each.reference() is not None:
                alive.append(each)
                total += each.storage_nbytes
        self._alive = alive
        if total > self._peak:
            self._peak, self.at_peak = total, alive
