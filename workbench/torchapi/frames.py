"""The call stack of an op, at the price of one attribute read.

A Python frame's callers cannot change while it runs, so each is described once, by a LiveFrame.
Python's frames take no weak reference, and holding one would keep its tensors alive. So the
LiveFrame rides in the frame's own `f_trace` slot. A slower table takes its place while a debugger
or a coverage tool may want that slot, and for a generator, whose callers do change.
"""

from __future__ import annotations

import functools
import inspect
import weakref
from collections.abc import Callable, Iterator, Sequence
from enum import Enum, auto
from sys import gettrace
from types import CodeType, FrameType, FunctionType, MethodType, TracebackType
from typing import Any

import torch
from torch.optim.optimizer import _use_grad_for_differentiable
from torch.overrides import handle_torch_function

from workbench.common import cpython
from workbench.common.frame_table import FrameTable
from workbench.common.weak import forgetting
from workbench.record.frames import MODULE_FILE, SCALER_FILES, Module, ModuleCall, Site
from workbench.record.source import Place, Stack
from workbench.sources.code import Code
from workbench.torchapi import checkpoint, module_calls
from workbench.torchapi.module_calls import CalledModule
from workbench.torchapi.wrapping import ENGINE

DISPATCHER = handle_torch_function.__code__
F_TRACE, _F_BACK = cpython.getter(FrameType, "f_trace"), cpython.getter(FrameType, "f_back")
_RESUMABLE = inspect.CO_GENERATOR | inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR
_PLUMBING_FILES = (
    MODULE_FILE,
    "torch/utils/_contextlib.py",
    "torch/utils/_device.py",
    "torch/autograd/grad_mode.py",
    "torch/_jit_internal.py",
    "torch/overrides.py",
    "threading.py",
)


class Purpose(Enum):
    MODULE_CALL = auto()
    OPTIMIZER_STEP = auto()
    FUNCTION_METHOD = auto()
    """The `forward` or `backward` of a custom Function."""
    LAUNCHER = auto()
    """Runs a cell or a script, so nothing outside it is of interest."""


# Looking a member up in its enum is slow for the hot path.
_MODULE_CALL, _LAUNCHER = Purpose.MODULE_CALL, Purpose.LAUNCHER
AROUND_A_STEP = _use_grad_for_differentiable(lambda: None).__code__
_PURPOSES = {
    id(AROUND_A_STEP): Purpose.OPTIMIZER_STEP,
    id(torch.nn.Module._wrapped_call_impl.__code__): Purpose.MODULE_CALL,
    id(torch.optim.Optimizer.profile_hook_step(lambda: None).__code__): Purpose.OPTIMIZER_STEP,
}
_LAUNCHERS = {
    ("IPython/core/interactiveshell.py", "run_code"),
    ("workbench/frontends/cli/program.py", "execute"),
    ("workbench/frontends/cli/running.py", "launch"),
}


class CodeFlags:
    """What is read of a code object for each frame. Compiled, these are fields in C."""

    purpose: Purpose | None
    is_resumable: bool
    is_engine: bool
    in_torch: bool
    in_scaler: bool
    in_checkpoint: bool
    offsets_seen: set[int]
    """The instructions that have called torch."""


class FrameCode(CodeFlags, Code):
    def __init__(self, code: CodeType) -> None:
        Code.__init__(self, code)
        is_launcher = (self.installed_in, self.name) in _LAUNCHERS
        self.purpose = Purpose.LAUNCHER if is_launcher else _PURPOSES.get(id(code))
        self._original = weakref.ref(code, forgetting(_codes, id(code)))
        self.is_resumable = bool(code.co_flags & _RESUMABLE)
        self.is_engine = self.name == ENGINE.name
        self.in_torch = (self.installed_in or "").startswith("torch/")
        self.in_torch_optim = (self.installed_in or "").startswith("torch/optim/")
        self.offsets_seen = set()
        self.in_scaler = self.installed_in in SCALER_FILES or _is_method_of(code, torch.GradScaler)
        self.in_checkpoint = self.installed_in == checkpoint.CHECKPOINT_FILE


def _is_method_of(code: CodeType, base: Any) -> bool:
    """Of any subclass, or a function nested in one."""
    for cls in base.__subclasses__():
        if code.co_qualname.startswith(f"{cls.__qualname__}.") or _is_method_of(code, cls):
            return True
    return False


_codes: dict[int, FrameCode] = {}


def code_of(code: CodeType) -> FrameCode:
    # By id: code objects hash slowly, and equal ones may come from different cells.
    known = _codes.get(cpython.identity(code))
    if known is None:
        known = _codes[id(code)] = FrameCode(code)
    return known


class LiveFrame:
    """One run of one function. It is a record's `Frame`, and is made by `called_by`."""

    __slots__ = (
        "called_module",
        "caller",
        "caller_offset",
        "closure",
        "code",
        "in_backward",
        "in_function",
        "optimizer",
        "region",
        "thread",
    )
    code: FrameCode
    caller: LiveFrame | None
    caller_offset: int
    called_module: CalledModule | None
    optimizer: str | None
    """None again inside its closure, which is the program's own forward and backward pass."""
    closure: FrameCode | None
    """The one that the optimizer's `step` around this frame was given."""
    in_function: bool
    in_backward: bool
    region: checkpoint.RegionRun | None
    thread: int

    def __call__(self, *_event: object) -> None:
        """Do nothing as a trace function, should a debugger start while the frame runs."""

    def __bool__(self) -> bool:
        """pdb takes over a frame's `f_trace` only if it is false. So compare this with None."""
        return False

    @property
    def module(self) -> Module | None:
        return self.called_module.row if self.called_module else None

    @property
    def in_scaler(self) -> bool:
        return self.code.in_scaler

    @property
    def library_file(self) -> str | None:
        return self.code.installed_in

    def outwards(self, offset: int) -> Iterator[tuple[LiveFrame, int]]:
        """This frame and its callers, each with the instruction that it was running."""
        frame: LiveFrame | None = self
        while frame is not None:
            yield frame, offset
            offset, frame = frame.caller_offset, frame.caller

    def stack(self, offset: int) -> Stack:
        return _stack_at(self, offset)

    def user_frame(self, offset: int) -> tuple[FrameCode, int]:
        frame: Any = self
        at = offset
        while frame.code.package is not None:
            if frame.caller is None:
                return self.code, self.code.spot(offset)
            frame, at = frame.caller, frame.caller_offset
        return frame.code, frame.code.spot(at)

    def expression(self, offset: int) -> tuple[FrameCode, int]:
        code: Any = self.code
        return code, code.spot(offset)

    def site(self, offset: int, known: dict[Any, Site]) -> Site:
        entry = known.get(self) or self._entry(known)
        key = (entry, self.code.spot(offset))
        return known.get(key) or known.setdefault(key, Site(entry.inside))

    def _entry(self, known: dict[Any, Site]) -> Site:
        """The stack by which this run of the function was entered."""
        unknown = []
        outer: LiveFrame | None = self
        while outer is not None and outer not in known:
            unknown.append(outer)
            outer = outer.caller
        entry = known.setdefault(outer, Site(None))
        for frame in reversed(unknown):
            spot = 0 if frame.caller is None else frame.caller.code.spot(frame.caller_offset)
            key = (entry, spot, frame.code, frame.called_module)
            if key not in known:
                inside = entry.inside
                if frame.code.purpose is Purpose.MODULE_CALL and frame.module:
                    inside = ModuleCall(frame.module, inside)
                known[key] = Site(inside)
            entry = known[frame] = known[key]
        return entry


_beside_a_tracer: FrameTable[LiveFrame] = FrameTable()
_traced_addresses = _beside_a_tracer.by_address
_resumable: FrameTable[LiveFrame] = FrameTable()


def give_f_trace_to(tracer: Any, python_frame: FrameType) -> None:
    if type(described := python_frame.f_trace) is LiveFrame:
        _beside_a_tracer.set(python_frame, described)
    python_frame.f_trace = tracer


def frame_of(
    python_frame: FrameType,
    thread_root: tuple[Any, int] | None,
    on_function_method: Callable[[FrameType, FrameCode], None],
    on_model_call: Callable[[CalledModule], None],
) -> LiveFrame:
    """Describe a frame. `thread_root` stands in for the callers that a device thread lacks."""
    unknown: list[tuple[FrameType, FrameCode, bool]] = []
    frame: LiveFrame | None = None
    offset, in_backward = 0, False
    current: FrameType | None = python_frame
    is_untraced = gettrace() is None
    while current is not None:
        cached = tracer = cpython.get(F_TRACE, current)
        may_be_listed = type(cached) is not LiveFrame and bool(_traced_addresses)
        if may_be_listed and cpython.identity(current) in _traced_addresses:
            cached = _beside_a_tracer.get(current)
        if type(cached) is LiveFrame:
            frame, offset = cached, cpython.offset_of(current)
            break
        code = code_of(cpython.code_run_by(current))
        if unknown and code.purpose is _LAUNCHER:
            break
        unknown.append((current, code, is_untraced and tracer is None))
        current = cpython.get(_F_BACK, current)
    else:
        if thread_root is not None:
            (frame, offset), in_backward = thread_root, True
    while unknown:
        current, code, is_free = unknown.pop()
        caller, frame = frame, called_by(frame, offset, code)
        frame.in_backward |= in_backward
        offset = cpython.offset_of(current)
        if caller is not None and caller.code.in_checkpoint and not code.is_ours:
            frame.region = checkpoint.region_entered(current, code.installed_in) or frame.region
        if code.is_resumable:
            frame = _as_when_last_resumed(current, frame)
        elif is_free:
            current.f_trace = frame
        else:
            _beside_a_tracer.set(current, frame)
        if code is frame.closure:
            frame.optimizer = None
        if (purpose := code.purpose) is None:
            continue
        if purpose is _MODULE_CALL:
            called = module_calls.note_call(current.f_locals["self"], frame.called_module)
            frame.called_module = called
            if called.is_model:
                on_model_call(called)
        elif purpose is Purpose.OPTIMIZER_STEP:
            args, kwargs = current.f_locals["args"], current.f_locals["kwargs"]
            frame.optimizer = type(args[0]).__name__
            closure = args[1] if len(args) > 1 else kwargs.get("closure")
            frame.closure = code_behind(closure) or frame.closure
        elif purpose is Purpose.FUNCTION_METHOD:
            frame.in_function = True
            on_function_method(current, code)
    assert frame is not None
    return frame


def _as_when_last_resumed(python_frame: FrameType, new: LiveFrame) -> LiveFrame:
    """The callers of a generator or a coroutine can change, so they are compared each time."""
    known = _resumable.get(python_frame)
    if known is not None and (known.caller, known.caller_offset) == (new.caller, new.caller_offset):
        return known
    _resumable.set(python_frame, new)
    return new


def optimizer_if_finished(around_a_step: FrameType) -> Any:
    """None before its step, and if that has raised."""
    names = around_a_step.f_locals
    return names["args"][0] if "ret" in names else None


def code_behind(function: Any) -> FrameCode | None:
    """Past partials, bound methods and decorators, whose own code other functions share."""
    while type(function) in (functools.partial, MethodType):
        function = function.__func__ if type(function) is MethodType else function.func
    if function is not None and type(function) is not FunctionType:
        function = inspect.getattr_static(type(function), "__call__", None)
    code = getattr(inspect.unwrap(function), "__code__", None) if function else None
    return None if code is None else code_of(code)


def called_by(caller: LiveFrame | None, offset: int, code: FrameCode) -> LiveFrame:
    frame = LiveFrame.__new__(LiveFrame)
    frame.code, frame.caller, frame.caller_offset = code, caller, offset
    if caller is None:
        frame.called_module = frame.optimizer = frame.closure = frame.region = None
        frame.in_function, frame.in_backward, frame.thread = False, code.is_engine, 0
    else:
        frame.called_module, frame.optimizer = caller.called_module, caller.optimizer
        frame.region, frame.thread = caller.region, caller.thread
        frame.in_function, frame.closure = caller.in_function, caller.closure
        frame.in_backward = code.is_engine or caller.in_backward
    cpython.untrack(frame)
    return frame


def as_if_in_a_function(frame: LiveFrame) -> LiveFrame:
    """For a call that `Function.apply` makes from C++, and so from its caller's frame."""
    twin = called_by(frame, frame.caller_offset, frame.code)
    twin.caller, twin.in_function = frame.caller, True
    return twin


def frame_at_end_of(entries: Sequence[TracebackType]) -> tuple[LiveFrame, int]:
    """Where a traceback ends."""
    frame, offset = None, 0
    for entry in entries:
        frame = called_by(frame, offset, code_of(entry.tb_frame.f_code))
        offset = entry.tb_lasti
        if frame.code.purpose is Purpose.MODULE_CALL:
            module = entry.tb_frame.f_locals["self"]
            frame.called_module = module_calls.note_call(module, frame.called_module)
    assert frame is not None
    return frame, offset


def past_dispatcher(frame: FrameType) -> FrameType:
    """A Python function reaches the mode by way of itself and `handle_torch_function`."""
    if cpython.code_run_by(frame) is not DISPATCHER:
        return frame
    function = cpython.get(_F_BACK, frame)
    caller = None if function is None else cpython.get(_F_BACK, function)
    return frame if caller is None else caller


def python_frames(innermost: FrameType | None) -> Iterator[FrameType]:
    while innermost is not None:
        yield innermost
        innermost = innermost.f_back


def innermost_user_frame(innermost: FrameType | None) -> FrameType | None:
    return next((f for f in python_frames(innermost) if code_of(f.f_code).package is None), None)


def stack_of_traceback(entries: Sequence[TracebackType]) -> Stack:
    frames = [(code_of(entry.tb_frame.f_code), entry.tb_lasti) for entry in entries]
    launchers = [i for i, (code, _) in enumerate(frames) if code.purpose is Purpose.LAUNCHER]
    return _without_plumbing(frames[launchers[-1] + 1 :] if launchers else frames)


@functools.lru_cache(maxsize=4096)
def _stack_at(frame: LiveFrame, offset: int) -> Stack:
    return _without_plumbing([(each.code, at) for each, at in frame.outwards(offset)][::-1])


@functools.lru_cache(maxsize=16384)
def _place_at(code: FrameCode, offset: int) -> Place:
    return code.place(offset)


def forget_places() -> None:
    """Files get edited, and `user_packages` changes which lines are the user's."""
    _stack_at.cache_clear()
    _place_at.cache_clear()


def _without_plumbing(frames: Sequence[tuple[FrameCode, int]]) -> Stack:
    callees = [*(code.name for code, _ in frames[1:]), None]
    return tuple(
        _place_at(code, offset)
        for (code, offset), callee in zip(frames, callees, strict=False)
        if not (code.is_ours or code.installed_in in _PLUMBING_FILES)
        # A mode or a subclass that passes a call on is not where the call was made.
        if callee != DISPATCHER.co_name and code.name != "__torch_function__"
    )
