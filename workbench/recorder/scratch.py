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
                state = read_state(result)
                if state.storage_nbytes and base_of(result) is None:
                    self._add(state)
        return result

    def _add(self, state: TensorState) -> None:
        self._alive = [old for old in self._alive if old.live_storage() is not None] + [state]
        total = sum([each.storage_nbytes for each in self._alive])
        if total > self._peak:
            self._peak, self.at_peak = total, self._alive
