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
    above = _pop_down_to(torch._C._len_torch_function_stack() if position is None else position)
    _push_all([mode, *above])


def remove(mode: object) -> int | None:
    """Returns where the mode was, if it was there."""
    position = next((index for index, other in enumerate(current_modes()) if other is mode), None)
    if position is not None:
        _push_all([other for other in _pop_down_to(position) if other is not mode])
    return position


def _pop_down_to(position: int) -> list[Any]:
    count = torch._C._len_torch_function_stack() - position
    return [torch._C._pop_torch_function_stack() for _ in range(count)][::-1]


def _push_all(modes: list[Any]) -> None:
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
