"""Narrowing a write that torch never sees, such as NumPy's, to its line.

While a graph holds memory that is shared with the outside, a trace function looks at that memory
after each of the user's lines. That is slow, so it has an allowance, which a normal run uses up in
its first steps. A change that then goes unexplained earns a new one.
"""

from __future__ import annotations

import sys
import threading
from collections.abc import Callable
from types import FrameType
from typing import Any
from weakref import ref

from workbench.common.faults import report_fault
from workbench.recorder.probes.saved_tensors import Line, SavedTensorWatch
from workbench.recorder.values import ValueReader
from workbench.torchapi.frames import (
    LiveFrame,
    code_of,
    give_f_trace_to,
    innermost_user_frame,
    python_frames,
)
from workbench.torchapi.modes import DisableTorchFunction, may_compute, never_compiled

# The unit is the cost of one digest of a small tensor.
_ALLOWANCE, _ALLOWANCE_FOR_A_CHANGE = 10_000, 500_000
_BYTES_PER_LOOK, _COST_OF_A_CALL = 100_000, 0.05


class LineWatch:
    def __init__(self, values: ValueReader, on_change: Callable[[SavedTensorWatch], None]) -> None:
        self._values, self._on_change = values, on_change
        self._watched: list[ref[SavedTensorWatch]] = []
        self._allowance: float = _ALLOWANCE
        self._line: Line | None = None
        self._thread = threading.get_ident()

    def resume(self, for_an_unexplained_change: bool = False) -> None:
        fresh = _ALLOWANCE_FOR_A_CHANGE if for_an_unexplained_change else _ALLOWANCE
        self._allowance = max(self._allowance, fresh)
        if self._watched and sys.gettrace() is None and threading.get_ident() == self._thread:
            self._start()

    def add(self, watch: SavedTensorWatch) -> None:
        tracer = sys.gettrace()
        if threading.get_ident() != self._thread:  # A trace function follows one thread's lines.
            return
        # A debugger or a coverage tool keeps its place.
        if self._allowance <= 0 or (tracer is not None and tracer is not self):
            return
        self._watched.append(ref(watch))
        if tracer is None:
            self._start()

    def _start(self) -> None:
        self._line = _users_line(sys._getframe())
        for frame in python_frames(sys._getframe()):
            is_free = frame.f_trace is None or type(frame.f_trace) is LiveFrame
            if is_free and code_of(frame.f_code).package is None:
                give_f_trace_to(self, frame)
        sys.settrace(self)

    def stop(self) -> None:
        self._watched.clear()
        self.pause()

    def pause(self) -> None:
        """Until it is resumed."""
        if sys.gettrace() is self:
            sys.settrace(None)
            for frame in python_frames(sys._getframe()):
                if frame.f_trace is self:
                    frame.f_trace = None

    def __bool__(self) -> bool:
        """pdb takes over a frame's `f_trace` only if it is false."""
        return False

    @never_compiled
    def __call__(self, frame: FrameType, event: str, _argument: Any) -> LineWatch | None:
        if sys.gettrace() is not self:
            return None
        try:
            self._allowance -= _COST_OF_A_CALL
            is_users = code_of(frame.f_code).package is None
            if is_users:
                self._look()
                self._line = _users_line(frame.f_back if event == "return" else frame)
            if self._allowance <= 0 or not self._watched:
                self.stop()
                return None
            return self if is_users else None
        except Exception:
            self.stop()
            report_fault()
            return None

    def _look(self) -> None:
        live = [watch for each in self._watched if (watch := each()) and not watch.is_released]
        self._watched = list(map(ref, live))
        for watch in live if may_compute() else ():
            self._allowance -= 1 + (watch.span[1] - watch.span[0]) / _BYTES_PER_LOOK
            with DisableTorchFunction():
                is_new = not watch.changes and watch.look(self._values, line=self._line)
                if is_new:
                    self._on_change(watch)


def _users_line(innermost: FrameType | None) -> Line | None:
    frame = innermost_user_frame(innermost)
    return frame and (code_of(frame.f_code), frame.f_lineno)
