"""Recording the threads that a recorded thread starts. A function mode is one thread's own."""

from __future__ import annotations

import sys
import threading
from functools import partial
from types import FrameType
from typing import Any

from workbench.common.clock import tick
from workbench.common.faults import contained
from workbench.recorder.mode import Recorder, recorder_in_use
from workbench.recorder.unrecorded import raised_outside_the_mode
from workbench.torchapi import modes, module_calls, wrapping
from workbench.torchapi.frames import LiveFrame, called_by, code_of
from workbench.torchapi.functions import CALLEES, TorchCallee
from workbench.torchapi.modes import DisableTorchFunction, never_compiled, not_compiled_itself
from workbench.torchapi.tracebacks import restore_traceback
from workbench.torchapi.wrapping import PARALLEL_APPLY_FILE, Function, Patch

_POOLS = ("concurrent/futures/", "multiprocessing/")


@never_compiled
def _start_thread(
    parent: Recorder, start: Function, bootstrap: Any, /, *args: Any, **kwargs: Any
) -> Any:
    with contained():
        thread, starter = getattr(bootstrap, "__self__", None), sys._getframe(3)
        file = code_of(starter.f_code).installed_in or ""
        # A DataLoader's threads only pin batches and pass them on.
        if isinstance(thread, threading.Thread) and not file.startswith("torch/utils/data/"):
            root = _root_frame(parent, starter, file)
            bootstrap = partial(_run_recorded, parent.for_a_new_thread(), root, thread, bootstrap)
    return start(bootstrap, *args, **kwargs)


def _root_frame(parent: Recorder, starter: FrameType, file: str) -> LiveFrame:
    """A thread's stacks go on into that of the line which started it."""
    code = code_of(_run_recorded.__code__)
    root = called_by(None, 0, code)
    root.thread = tick()
    if not file.startswith(_POOLS):  # There, that line gave it only the first of its tasks.
        root.caller, root.caller_offset = parent.frame_of(starter), starter.f_lasti
        if file == PARALLEL_APPLY_FILE:  # A replica is part of the call, and gets its grad mode.
            root.called_module, root.thread = root.caller.called_module, root.caller.thread
    return root


@not_compiled_itself
def _run_recorded(recorder: Recorder, root: LiveFrame, thread: Any, bootstrap: Function) -> None:
    with contained():
        # Under gevent a thread is a greenlet, which has its parent's modes.
        if recorder_in_use() is None:
            sys._getframe().f_trace = root
            wrapping.wrap_excepthook(thread, partial(_explain, recorder))
            modes.push(recorder)
    try:
        bootstrap()
    finally:
        modes.remove(recorder)


@never_compiled
def _explain(recorder: Recorder, invoke_excepthook: Function, thread: threading.Thread) -> None:
    """An error has ended the thread, and the program may never hear of it."""
    with contained():
        if (error := sys.exception()) is not None:
            restore_traceback(error)
            for explain in recorder.on_thread_error:
                explain(error)
    invoke_excepthook(thread)


@never_compiled
def _wrap_error(recorder: Recorder, wrap: Function, wrapper: Any, /, *args: Any, **kw: Any) -> None:
    """A replica's error reaches the program as a new one, with the traceback in its message."""
    error, raised = sys.exception(), None
    with contained(), DisableTorchFunction():
        if error is not None:
            restore_traceback(error)
            raised = recorder.errors.find(error) or raised_outside_the_mode(error)
    wrap(wrapper, *args, **kw)
    if raised is not None:
        recorder.errors.note_wrapping(raised, wrapper.exc_msg)


@never_compiled
def _replicate(recorder: Recorder, replicate: Function, module: Any, /) -> Any:
    replica = replicate(module)
    with contained():
        module_calls.note_replica(replica, module)
        recorder.probes.notify("replay_ruled_out")
    return replica


@never_compiled
def _copy_between_devices(recorder: Recorder, copy: Function, /, *args: Any, **kwargs: Any) -> Any:
    """DataParallel moves its tensors in C++."""
    if copy not in CALLEES:
        CALLEES[copy] = TorchCallee(f"comm.{copy.__name__}", copy)
    return recorder.record_as_one_op(copy, *args, **kwargs)


PATCHES = [
    *(Patch(target, _start_thread, recorder_in_use) for target in wrapping.THREAD_STARTS),
    *(Patch(target, _copy_between_devices, recorder_in_use) for target in wrapping.COMM_CALLS),
    Patch(wrapping.EXCEPTION_WRAPPER_INIT, _wrap_error, recorder_in_use),
    Patch(wrapping.REPLICATE, _replicate, recorder_in_use),
]
