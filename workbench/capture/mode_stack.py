"""Getting on and off this thread's stack of torch function modes, among the user's own."""

from __future__ import annotations

from collections.abc import Callable
from types import CodeType
from typing import Any, TypeVar

import torch

F = TypeVar("F", bound=Callable[..., Any])


def current_modes() -> list[Any]:
    count = torch._C._len_torch_function_stack()
    return [torch._C._get_function_stack_at(index) for index in range(count)]


def push(mode: object, position: int | None = None) -> None:
    modes = current_modes()
    modes.insert(len(modes) if position is None else position, mode)
    _replace(modes)


def remove(mode: object) -> int | None:
    """Returns where the mode was, if it was there."""
    modes = current_modes()
    position = next((index for index, other in enumerate(modes) if other is mode), None)
    if position is not None:
        _replace([other for other in modes if other is not mode])
    return position


def _replace(modes: list[Any]) -> None:
    for _ in range(torch._C._len_torch_function_stack()):
        torch._C._pop_torch_function_stack()
    for mode in modes:
        torch._C._push_on_torch_function_stack(mode)


def never_compile_code(code: CodeType, callees_too: bool = True) -> None:
    """Keep torch.compile from taking our frame for the user's after a graph break."""
    frames: Any = torch._C._dynamo.eval_frame
    skip = frames._FrameAction.SKIP
    callees = skip if callees_too else frames._FrameAction.DEFAULT
    frames.set_code_exec_strategy(code, frames._FrameExecStrategy(skip, callees))


def never_compiled(function: F) -> F:
    never_compile_code(function.__code__)
    return function
