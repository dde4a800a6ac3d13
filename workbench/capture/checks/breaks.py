"""Stopping in the debugger, in the user's frame, at the moment that a bug happens."""

from __future__ import annotations

import sys
import threading
from collections.abc import Hashable
from types import FrameType
from typing import TYPE_CHECKING, Any

from torch._C import DisableTorchFunction

from workbench.capture.checks.kept import Kept, Line, kept_tensors
from workbench.capture.graph import LiveNode
from workbench.capture.log import RawCall
from workbench.capture.scopes import code_of, users_site
from workbench.capture.settings import BreakRequest
from workbench.record.source import Place

if TYPE_CHECKING:
    from workbench.capture.checks.taint import Origin


class Breaks:
    def __init__(self) -> None:
        self.is_armed = False
        self._request: BreakRequest | None = None
        self._stopped_at: set[Hashable] = set()
        self._thread = 0

    def arm(self, request: BreakRequest | None) -> None:
        if request is not self._request:
            self._stopped_at.clear()
        self._request, self.is_armed = request, request is not None
        self._thread = threading.get_ident()

    def at_call(self, call: RawCall) -> None:
        """For a finding that has no moment of its own: before the first call on its line."""
        if self._request and self._request.at_any_call:
            self._stop("is the cause of the finding, and is about to run", _place_of(call))

    def at_write(
        self, kept: Kept, verb: str, frame: FrameType | None = None, line: Line | None = None
    ) -> None:
        code, offset = users_site(*kept.site) if kept.site else (None, 0)
        where = f" at {code.place(offset)}" if code else ""
        place = line[0].place_of_line(line[1]) if line else None
        self._stop(f"{verb} a tensor that {kept.node_name} saved{where}", place, frame)

    def at_birth(self, origin: Origin, node: LiveNode | None = None) -> None:
        news = f"has just made {origin.value}{' in backward' if origin.node else ''}"
        news += f": {origin.sample}" if origin.sample else ""
        saved = {name: tensor for name, _, tensor in kept_tensors(node)} if node else None
        if saved:
            news += ". Its forward frame is gone; `__saved__` has what the node saved"
        self._stop(news, _place_of(origin.call) if origin.call else None, saved=saved)

    def _stop(
        self,
        news: str,
        place: Place | None,
        frame: FrameType | None = None,
        saved: dict[str, Any] | None = None,
    ) -> None:
        # On a device's thread, the user's frames are those of the thread that waits for it.
        frame = _users_frame(frame or sys._getframe()) or _users_frame(
            sys._current_frames().get(self._thread)
        )
        if frame is None or self._request is None:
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
        self.is_armed = False
        try:
            with DisableTorchFunction():
                _interact(frame)
        finally:
            self.is_armed = True
            frame.f_globals.pop("__saved__", None)


def _place_of(call: RawCall) -> Place:
    code, offset = users_site(call.scope, call.offset)
    return code.place(offset)


def _users_frame(frame: FrameType | None) -> FrameType | None:
    while frame is not None and code_of(frame.f_code).package is not None:
        frame = frame.f_back
    return frame


def _interact(frame: FrameType) -> None:
    """`set_trace` would stop only after the line has run."""
    ipython = sys.modules.get("IPython")
    shell = ipython.get_ipython() if ipython else None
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
