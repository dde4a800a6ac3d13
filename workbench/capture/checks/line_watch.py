"""Narrowing a write that torch never sees, such as NumPy's, to its line.

While a graph holds memory that is shared with the outside, a trace function looks at that memory
after each of the user's lines. That is slow, so it has an allowance, which a normal run uses up in
its first steps. A change that then goes unexplained earns a new one.
"""

from __future__ import annotations

import sys
from collections.abc import Callable
from types import FrameType
from typing import Any
from weakref import ref

from torch._C import DisableTorchFunction

from workbench.capture.checks.kept import Kept, Line
from workbench.capture.faults import report_fault
from workbench.capture.mode_stack import never_compiled
from workbench.capture.readings import Readings, may_compute
from workbench.capture.scopes import Scope, code_of

# In looks at a small tensor.
_ALLOWANCE, _ALLOWANCE_FOR_A_SUSPECT = 10_000, 500_000
_BYTES_PER_LOOK, _COST_OF_A_CALL = 100_000, 0.05


class LineWatch:
    def __init__(self, readings: Readings, on_change: Callable[[Kept, FrameType], None]) -> None:
        self._readings, self._on_change = readings, on_change
        self._watched: list[ref[Kept]] = []
        self._allowance: float = _ALLOWANCE
        self._line: Line | None = None

    def renew(self, for_a_suspect: bool = False) -> None:
        fresh = _ALLOWANCE_FOR_A_SUSPECT if for_a_suspect else _ALLOWANCE
        self._allowance = max(self._allowance, fresh)
        if self._watched and sys.gettrace() is None:
            self._start()

    def watch(self, kept: Kept) -> None:
        tracer = sys.gettrace()
        # A debugger or a coverage tool keeps its place.
        if self._allowance <= 0 or (tracer is not None and tracer is not self):
            return
        self._watched.append(ref(kept))
        if tracer is None:
            self._start()

    def _start(self) -> None:
        self._line = _users_line(sys._getframe())
        for frame in _frames(sys._getframe()):
            is_free = frame.f_trace is None or type(frame.f_trace) is Scope
            if is_free and code_of(frame.f_code).package is None:
                frame.f_trace = self
        sys.settrace(self)

    def stop(self) -> None:
        self._watched.clear()
        self.pause()

    def pause(self) -> None:
        """Until it is renewed."""
        if sys.gettrace() is self:
            sys.settrace(None)
            for frame in _frames(sys._getframe()):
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
                self._look(frame)
                self._line = _users_line(frame.f_back if event == "return" else frame)
            if self._allowance <= 0 or not self._watched:
                self.stop()
                return None
            return self if is_users else None
        except Exception:
            self.stop()
            report_fault()
            return None

    def _look(self, frame: FrameType) -> None:
        live = [kept for each in self._watched if (kept := each()) and not kept.is_spent]
        self._watched = list(map(ref, live))
        for kept in live if may_compute() else ():
            self._allowance -= 1 + (kept.span[1] - kept.span[0]) / _BYTES_PER_LOOK
            with DisableTorchFunction():
                is_new = not kept.changes and kept.look(self._readings, line=self._line)
                if is_new:
                    self._on_change(kept, frame)


def _frames(frame: FrameType | None) -> list[FrameType]:
    frames = []
    while frame is not None:
        frames.append(frame)
        frame = frame.f_back
    return frames


def _users_line(frame: FrameType | None) -> Line | None:
    while frame is not None:
        code = code_of(frame.f_code)
        if code.package is None:
            return code, frame.f_lineno
        frame = frame.f_back
    return None
