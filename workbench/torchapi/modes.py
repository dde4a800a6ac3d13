"""This thread's modes: torch function modes, dispatch modes, autocast and `torch.compile`."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from types import CodeType
from typing import Any, TypeVar

import torch
from torch import _C
from torch.utils._device import DeviceContext
from torch.utils._python_dispatch import _get_current_dispatch_mode, _pop_mode_temporarily

F = TypeVar("F", bound=Callable[..., Any])

DisableTorchFunction = _C.DisableTorchFunction
EnableTorchFunction = _C._EnableTorchFunction
DisableAutocast = _C._DisableAutocast
function_mode_count = _C._len_torch_function_stack
mode_at = _C._get_function_stack_at
pop_mode, push_mode = _C._pop_torch_function_stack, _C._push_on_torch_function_stack
are_function_modes_enabled = _C._is_torch_function_mode_enabled
are_functions_disabled = _C._is_torch_function_all_disabled
dispatch_mode_count = _C._len_torch_dispatch_stack
is_any_autocast_enabled = _C._is_any_autocast_enabled
is_jit_tracing = _C._is_tracing
is_forward_ad_enabled = _C._is_fwd_grad_enabled
is_in_a_transform = _C._are_functorch_transforms_active


def enable_functions() -> None:
    _C._set_torch_function_state(_C._TorchFunctionState.ENABLED)  # type: ignore[attr-defined]


def may_compute() -> bool:
    """Not where the user's own mode, a transform or a graph capture would see our ops."""
    if dispatch_mode_count() or is_in_a_transform():
        return False
    return not is_capturing()


def beneath_modes(read: Callable[..., object], *args: Any) -> None:
    """Runs ops on unwrapped tensors so that no dispatch mode or transform sees them."""
    if not is_capturing():
        with _C._DisableTorchDispatch(), _C._DisableFuncTorch():
            read(*args)


def is_capturing() -> bool:
    return torch.cuda._initialized and torch.cuda.is_current_stream_capturing()


def is_only_a_device() -> bool:
    """The one mode that is on is that of `set_default_device`, or of `with torch.device(...)`."""
    return function_mode_count() == 1 and type(mode_at(0)) is DeviceContext


def default_device() -> torch.device:
    """`torch.get_default_device` can make a tensor, and misses `set_default_tensor_type`."""
    for mode in reversed(current_modes()):
        if type(mode) is DeviceContext:
            return mode.device
    return torch.device(_C._get_default_device())


def current_modes() -> list[Any]:
    return list(map(mode_at, range(function_mode_count())))


def push(mode: object, position: int | None = None) -> None:
    above = [] if position is None else _pop_down_to(position)
    _push_all([mode, *above])


def remove(mode: object) -> int | None:
    """Returns where the mode was, if it was there."""
    for position in range(function_mode_count()):
        if mode_at(position) is mode:
            _push_all([other for other in _pop_down_to(position) if other is not mode])
            return position
    return None


def remove_when_back(mode: object) -> None:
    """For a mode that is handling a call. Torch pushes it again after that, whatever it does."""

    @never_compiled
    def on_event(*_event: object) -> None:
        if remove(mode) is not None:
            sys.setprofile(None)

    if sys.getprofile() is None:
        sys.setprofile(on_event)


def _pop_down_to(position: int) -> list[Any]:
    return [pop_mode() for _ in range(function_mode_count() - position)][::-1]


def _push_all(modes: list[Any]) -> None:
    for mode in modes:
        push_mode(mode)


def never_compile_code(code: CodeType, callees_too: bool = True) -> None:
    """Keep torch.compile from taking our frame for the user's after a graph break."""
    frames: Any = _C._dynamo.eval_frame
    skip = frames._FrameAction.SKIP
    callees = skip if callees_too else frames._FrameAction.DEFAULT
    frames.set_code_exec_strategy(code, frames._FrameExecStrategy(skip, callees))


def never_compiled(function: F) -> F:
    never_compile_code(function.__code__)
    return function


def not_compiled_itself(function: F) -> F:
    """For a function that calls the user's code, which may well be meant to be compiled."""
    never_compile_code(function.__code__, callees_too=False)
    return function


def without_saved_tensors_hooks() -> AbstractContextManager[object]:
    """The program's hooks cannot be taken off, but the innermost pair is the only one that runs."""
    if _C._autograd._top_saved_tensors_default_hooks(True) is None:
        return nullcontext()
    return torch.autograd.graph.saved_tensors_hooks(torch.Tensor.detach, lambda tensor: tensor)


@contextmanager
def autocasting(device: str, dtype: str | None) -> Iterator[None]:
    """Unlike `torch.autocast`, it neither fills nor empties the program's cache of cast weights."""
    if not torch.amp.is_autocast_available(device):
        yield
        return
    was_on, old_dtype = torch.is_autocast_enabled(device), torch.get_autocast_dtype(device)
    was_caching = torch.is_autocast_cache_enabled()
    try:
        torch.set_autocast_enabled(device, dtype is not None)
        torch.set_autocast_dtype(device, getattr(torch, dtype) if dtype else old_dtype)
        torch.set_autocast_cache_enabled(False)
        yield
    finally:
        torch.set_autocast_enabled(device, was_on)
        torch.set_autocast_dtype(device, old_dtype)
        torch.set_autocast_cache_enabled(was_caching)


def is_compiling_autograd() -> bool:
    module = sys.modules.get("torch._dynamo.compiled_autograd")
    return bool(getattr(module, "compiled_autograd_enabled", False))


def may_use_cuda_graphs() -> bool:
    """`torch.compile` would record a graph again if a result lived longer than it first had."""
    return "torch._inductor.cudagraph_trees" in sys.modules


def without_aliasing_check() -> AbstractContextManager[object]:
    """A compiled region first runs under a dispatch mode, which need not see our readings."""
    is_torchs = type(_get_current_dispatch_mode()).__name__ == "_AnalyzeCustomOpInputOutputMode"
    return _pop_mode_temporarily() if is_torchs else nullcontext()
