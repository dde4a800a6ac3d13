"""Recording as one call what no mode sees, or what is not worth seeing in detail."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from torch import Tensor

from workbench.capture import mode_stack
from workbench.capture.operations import KNOWN, Operation
from workbench.capture.recorder import Recorder


class WholeWrite:
    """Work that writes to a list of tensors."""

    def __init__(self, name: str) -> None:
        def call(_tensors: list[Tensor], run: Callable[[], Any], **_facts: object) -> Any:
            return run()

        self._call = call
        KNOWN[call] = Operation(name, writes_first_argument=True, may_write=True)
        mode_stack.never_compile_code(call.__code__, callees_too=False)

    def record(
        self, recorder: Recorder, tensors: list[Tensor], run: Callable[[], Any], **facts: object
    ) -> Any:
        position = mode_stack.remove(recorder)
        try:
            return recorder.__torch_function__(self._call, (), (tensors, run), facts)
        finally:
            mode_stack.push(recorder, position)


mode_stack.never_compile_code(WholeWrite.record.__code__, callees_too=False)
