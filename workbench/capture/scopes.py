"""The call stack of an op, at the price of one attribute read.

A frame's callers cannot change while it runs, so each frame is described once, by a Scope.
Frames take no weak reference and holding one would keep its tensors alive, so the Scope rides
in the frame's own `f_trace` slot, which is free unless a debugger is using it.
"""

from __future__ import annotations

import inspect
import sys
import weakref
from collections.abc import Callable
from enum import Enum, auto
from types import CodeType, FrameType

import torch

from workbench.capture import modules, regions
from workbench.capture.modules import forgetting
from workbench.capture.sources import Code

_RESUMABLE = inspect.CO_GENERATOR | inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR


class Role(Enum):
    MODULE_CALL = auto()
    OPTIMIZER_STEP = auto()
    FUNCTION_METHOD = auto()
    """The `forward` or `backward` of a custom Function."""
    LAUNCHER = auto()
    """Runs a cell or a script, so nothing outside it is of interest."""


_ROLES = {
    id(torch.nn.Module._wrapped_call_impl.__code__): Role.MODULE_CALL,
    id(torch.optim.Optimizer.profile_hook_step(lambda: None).__code__): Role.OPTIMIZER_STEP,
}
_LAUNCHERS: dict[tuple[str | None, str], Role] = {
    ("IPython/core/interactiveshell.py", "run_code"): Role.LAUNCHER,
    ("workbench/cli/program.py", "execute"): Role.LAUNCHER,
}


class ScopeCode(Code):
    def __init__(self, code: CodeType) -> None:
        super().__init__(code)
        self.role = _ROLES.get(id(code)) or _LAUNCHERS.get((self.installed_in, self.name))
        self._original = weakref.ref(code, forgetting(_codes, id(code)))
        self.is_cacheable = not code.co_flags & _RESUMABLE
        self.in_torch_optim = (self.installed_in or "").startswith("torch/optim/")
        self.in_checkpoint = self.installed_in == regions.CHECKPOINT_FILE


_codes: dict[int, ScopeCode] = {}


def code_of(code: CodeType) -> ScopeCode:
    # By id: code objects hash slowly, and equal ones may come from different cells.
    known = _codes.get(id(code))
    if known is None:
        known = _codes[id(code)] = ScopeCode(code)
    return known


class Scope:
    """One run of one function."""

    __slots__ = (
        "caller",
        "caller_offset",
        "code",
        "in_backward",
        "in_function",
        "module",
        "optimizer",
        "region",
    )

    def __init__(self, code: ScopeCode, caller: Scope | None, caller_offset: int) -> None:
        self.code = code
        self.caller = caller
        self.caller_offset = caller_offset
        self.module: modules.ModuleRecord | None = None
        self.optimizer: str | None = None
        self.in_function = False
        self.in_backward = code.name == "_engine_run_backward"
        self.region: regions.Run | None = None
        if caller is not None:
            self.module, self.optimizer = caller.module, caller.optimizer
            self.in_function, self.region = caller.in_function, caller.region
            self.in_backward = self.in_backward or caller.in_backward

    def __call__(self, *_event: object) -> None:
        """Do nothing as a trace function, should a debugger start while the frame runs."""

    def __bool__(self) -> bool:
        """pdb takes over a frame's `f_trace` only if it is false."""
        return False


Site = tuple[Scope, int]


def users_site(scope: Scope, offset: int) -> tuple[ScopeCode, int]:
    """The innermost instruction of the user's own code, which tells repeats of an event."""
    current, at = scope, offset
    while current.code.package is not None:
        if current.caller is None:
            return scope.code, scope.code.spot(offset)
        current, at = current.caller, current.caller_offset
    return current.code, current.code.spot(at)


def scope_of(
    frame: FrameType,
    on_function_method: Callable[[FrameType, ScopeCode], None],
    thread_root: Site | None,
) -> Scope:
    """Describe a frame. `thread_root` stands in for the callers that a device thread lacks."""
    unknown: list[tuple[FrameType, ScopeCode]] = []
    caller: Scope | None = None
    offset = 0
    current: FrameType | None = frame
    while current is not None:
        cached = current.f_trace
        if type(cached) is Scope:
            caller, offset = cached, current.f_lasti
            break
        code = _codes.get(id(current.f_code)) or code_of(current.f_code)
        if code.role is Role.LAUNCHER and unknown:
            break
        unknown.append((current, code))
        current = current.f_back
    else:
        if thread_root is not None:
            caller, offset = thread_root

    may_cache = sys.gettrace() is None
    for current, code in reversed(unknown):
        caller = Scope(code, caller, offset)
        if thread_root is not None and caller.caller is thread_root[0]:
            caller.in_backward = True
        if caller.caller is not None and caller.caller.code.in_checkpoint and not code.is_ours:
            caller.region = regions.run_entered(current, code.installed_in) or caller.region
        offset = current.f_lasti
        if code.role is Role.MODULE_CALL:
            caller.module = modules.record_of(current.f_locals["self"], caller.module)
        elif code.role is Role.OPTIMIZER_STEP:
            caller.optimizer = type(current.f_locals["args"][0]).__name__
        elif code.role is Role.FUNCTION_METHOD:
            caller.in_function = True
            on_function_method(current, code)
        if may_cache and code.is_cacheable and current.f_trace is None:
            current.f_trace = caller
    assert caller is not None
    return caller
