"""Stopping in the debugger, in the user's frame, at the moment that a bug happens."""

from __future__ import annotations

import sys
import threading
from collections.abc import Callable, Hashable
from types import FrameType
from typing import Any

from workbench.analysis.nonfinite import Onset, Origin, Origins
from workbench.common.settings import BreakRequest
from workbench.common.shell import running_shell
from workbench.record.graph import Backward
from workbench.record.ops import Op
from workbench.record.readings import LossScale, NonfiniteGradient, NonfiniteResult, WriteToSaved
from workbench.record.source import Place
from workbench.recorder.probe import Probe, Probes
from workbench.recorder.probes.saved_tensors import tensors_saved_by
from workbench.torchapi.frames import code_of, innermost_user_frame
from workbench.torchapi.graph import running_node
from workbench.torchapi.modes import DisableTorchFunction
from workbench.torchapi.threads import current_frames


class Breaks(Probe):
    def __init__(self, probes: Probes) -> None:
        super().__init__(probes)
        self._request: BreakRequest | None = None
        self._stopped_at: set[Hashable] = set()
        self._origins = Origins()
        self._thread, self._is_scaled, self._is_stopped = 0, False, False

    def arm(self, request: BreakRequest | None) -> list[tuple[type, Callable[[Any], None]]]:
        """Gives the rows to listen to."""
        if request is not self._request:
            self._stopped_at.clear()
        self._request, self._thread = request, threading.get_ident()
        self.values.fetches_at_once = request is not None
        listeners: list[tuple[type, Callable[[Any], None]]] = [
            (WriteToSaved, self._on_write),
            (NonfiniteResult, self._on_result),
            (NonfiniteGradient, self._on_gradient),
            (LossScale, self._on_scale),
        ]
        return listeners if request else []

    def before_call(self, op: Op) -> None:
        """For a finding that has no moment of its own: before the first call on its line."""
        if self._request and self._request.at_any_call:
            self._stop("is the cause of the finding, and is about to run", op.place)

    def backward_ended(self, backward: Backward) -> None:
        self._origins.end_pass()

    def _on_write(self, row: WriteToSaved) -> None:
        verb = "has just changed" if row.line else "is about to write to"
        self._stop(f"{verb} a tensor that {row.node_name} saved at {row.saved_at.place}", row.line)

    def _on_scale(self, row: LossScale) -> None:
        self._is_scaled = row.scale is not None

    def _on_result(self, row: NonfiniteResult) -> None:
        origin = self._origins.add_result(row)
        if origin and origin.is_computed and origin.op == row.op:
            self._stop(_birth_text(origin), row.op.place)

    def _on_gradient(self, row: NonfiniteGradient) -> None:
        origin = self._origins.add_gradient(row)
        if origin.onset is Onset.IN_BACKWARD and origin.node is row.node and not self._is_scaled:
            saved = {name: tensor for name, _, tensor in tensors_saved_by(running_node())}
            hint = ". Its forward frame is gone; `__saved__` has what the node saved"
            self._stop(_birth_text(origin) + hint * bool(saved), row.node.place, saved)

    def _stop(self, news: str, place: Place | None, saved: dict[str, Any] | None = None) -> None:
        # On a device's thread, the user's frames are those of the thread that waits for it.
        frame = innermost_user_frame(sys._getframe())
        frame = frame or innermost_user_frame(current_frames().get(self._thread))
        if frame is None or self._request is None or self._is_stopped:
            return
        place = place or code_of(frame.f_code).place(frame.f_lasti)
        key = (place.file, place.line)
        if key in self._stopped_at or self._request.source not in (None, place.source):
            return
        self._stopped_at.add(key)
        self._request.stops += 1
        print(f"workbench: {place} `{place.source}` {news}.", file=sys.stderr, flush=True)
        if saved:
            frame.f_globals["__saved__"] = saved
        self._is_stopped = True
        try:
            with DisableTorchFunction():
                _interact(frame)
        finally:
            self._is_stopped = False
            frame.f_globals.pop("__saved__", None)


def _birth_text(origin: Origin) -> str:
    where = " in backward" if origin.node else ""
    return f"has just made {origin.value}{where}" + (f": {origin.sample}" if origin.sample else "")


def _interact(frame: FrameType) -> None:
    """`set_trace` would stop only after the line has run."""
    shell = running_shell()
    if shell is None:
        from pdb import Pdb

        debugger: Any = Pdb(skip=["workbench.*"], nosigint=True)
    else:
        debugger = shell.InteractiveTB.debugger_cls(skip=["workbench.*"])
    debugger.reset()
    debugger.botframe = frame
    while debugger.botframe.f_back is not None:
        debugger.botframe = debugger.botframe.f_back
    debugger.interaction(frame, None)
    if debugger.quitting:
        raise KeyboardInterrupt
    if debugger.stoplineno != -1 or debugger.breaks:  # It was told to step, or has a breakpoint.
        current: FrameType | None = frame
        while current is not None:
            current.f_trace, current = debugger.trace_dispatch, current.f_back
        sys.settrace(debugger.trace_dispatch)
