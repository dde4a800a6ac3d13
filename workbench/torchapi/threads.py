"""What may be read while other threads run torch, whether or not they are recorded.

Torch frees a `.grad` or a saved tensor before it forgets it, and lets go of the GIL in between.
Whoever reads it at that moment gets freed memory, and the process soon dies.
"""

from __future__ import annotations

import sys
import time
from collections.abc import Callable, Iterable
from dis import opmap
from operator import attrgetter
from threading import get_ident
from types import FrameType

from torch import Tensor

from workbench.common.collector import without_gc
from workbench.torchapi.modes import DisableTorchFunction
from workbench.torchapi.tensors import is_plain_leaf

_MOST_SECONDS = 5
_SETS_AN_ATTRIBUTE = (opmap["STORE_ATTR"], opmap["DELETE_ATTR"])
_GRAD = attrgetter("grad")
current_frames = without_gc(sys._current_frames)
"""Before Python 3.11.9, a collection inside this call can deadlock."""


def is_backward_running_elsewhere() -> bool:
    return _is_another_thread(_runs_backward)


def grads_of(leaves: Iterable[Tensor]) -> list[Tensor | None]:
    """For tensors that the program is not itself reading. It waits for a thread that clears one."""
    listed, deadline = list(leaves), 0.0
    while listed and _is_another_thread(_sets_a_grad):
        deadline = deadline or time.monotonic() + _MOST_SECONDS
        if time.monotonic() > deadline:  # A gradient's finalizer is waiting for this thread.
            return [None] * len(listed)
        time.sleep(0)
    return list(map(_GRAD, listed))  # One call of a builtin keeps the GIL throughout.


def grad_to_hold(tensor: Tensor) -> Tensor | None:
    """Held while the program clears it, it is freed only after torch has forgotten it."""
    with DisableTorchFunction():
        return tensor.grad if is_plain_leaf(tensor) or tensor.retains_grad else None


def _is_another_thread(does_it: Callable[[FrameType | None], bool]) -> bool:
    frames = current_frames()
    del frames[get_ident()]
    return any(map(does_it, frames.values()))


def _runs_backward(frame: FrameType | None) -> bool:
    while frame is not None and frame.f_code.co_name != "_engine_run_backward":
        frame = frame.f_back
    return frame is not None


def _sets_a_grad(frame: FrameType | None) -> bool:
    """A recorder holds the old gradient, and may be waiting for the lock that this thread has."""
    while frame is not None and (code := frame.f_code).co_qualname != "Recorder.__torch_function__":
        names = code.co_names
        if ("grad" in names or "_grad" in names) and (
            code.co_code[frame.f_lasti] in _SETS_AN_ATTRIBUTE
        ):
            return True
        frame = frame.f_back
    return False
