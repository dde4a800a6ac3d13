"""Keeping our frames out of tracebacks and warnings. Imports no torch."""

from __future__ import annotations

import re
import sys
import warnings
from collections.abc import Callable, Sequence
from types import FrameType, TracebackType
from typing import Any

from workbench.common.faults import contained
from workbench.sources.code import OWN_FILES

_DISPATCHER = "handle_torch_function"
_FORMATTED_FRAME = re.compile(r' *File "(.*)", line \d+, in (.*)')


def _call_through(function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    return function(*args) if kwargs is None else function(*args, **kwargs)


CALL_THROUGH = _call_through.__code__
"""Run with the caller's globals, so that warning filters see the module that they expect."""


def added_by_tracing(frames: Sequence[tuple[str, str]]) -> list[bool]:
    """Which of a stack's (file, function) pairs, outermost first, an untraced run would lack."""
    added = [file.startswith(OWN_FILES) for file, _ in frames]
    for depth in range(1, len(frames) - 1):
        # A Python function hands itself to the mode, which calls it a second time.
        # In a traceback, our own frame between the two is already gone.
        reaches_us = added[depth + 1] or frames[depth + 1][1] != "__torch_function__"
        if frames[depth][1] == _DISPATCHER and reaches_us:
            added[depth - 1] = added[depth] = True
    return added


def _where(frame: FrameType) -> tuple[str, str]:
    return frame.f_code.co_filename, frame.f_code.co_name


def restore_formatted_stack(entries: list[str]) -> list[str]:
    """For the forward stacks that anomaly mode keeps as text."""
    matches = (_FORMATTED_FRAME.match(entry) for entry in entries)
    added = added_by_tracing([(match[1], match[2]) if match else ("", "") for match in matches])
    return [entry for entry, is_added in zip(entries, added, strict=True) if not is_added]


def drop_leading_frames(error: BaseException) -> None:
    """Call before a bare `raise`, which does not add the current frame again."""
    traceback = error.__traceback__
    while traceback and traceback.tb_frame.f_code.co_filename.startswith(OWN_FILES):
        traceback = traceback.tb_next
    BaseException.with_traceback(error, traceback)  # A frozen dataclass would refuse `=`.


def entries_of(traceback: TracebackType | None) -> list[TracebackType]:
    entries = []
    while traceback is not None:
        entries.append(traceback)
        traceback = traceback.tb_next
    return entries


def restore_traceback(error: BaseException) -> None:
    """Make the tracebacks of an error and its causes read as they would untraced."""
    queue = [error]
    for current in queue:
        entries = entries_of(current.__traceback__)
        added = added_by_tracing([_where(entry.tb_frame) for entry in entries])
        following = None
        for entry, is_added in reversed(list(zip(entries, added, strict=True))):
            if not is_added:
                entry.tb_next, following = following, entry
        BaseException.with_traceback(current, following or current.__traceback__)
        for linked in (current.__cause__, current.__context__):
            if linked is not None and not any(linked is seen for seen in queue):
                queue.append(linked)


def show_at_the_users_line(
    _: object, show: Callable[..., None], message: warnings.WarningMessage, /
) -> None:
    """Around the function that sees every warning which has passed the filters."""
    is_new = True
    with contained():
        is_new = _reattribute(message, sys._getframe(2))
    if is_new:
        show(message)


def _reattribute(message: warnings.WarningMessage, innermost: FrameType | None) -> bool:
    """Move a warning to the frame that its stack level means. False if shown there before."""
    frames = []
    while innermost is not None:
        frames.append(innermost)
        innermost = innermost.f_back
    added = added_by_tracing([_where(frame) for frame in reversed(frames)])[::-1]
    blamed = (message.filename, message.lineno)
    places = [(frame.f_code.co_filename, frame.f_lineno) for frame in frames]
    if blamed not in places:
        return True
    level = places.index(blamed)
    # A stack level that reaches past our frames has counted them too, unless it is our own.
    if not (added[level] or (any(added[:level]) and not added[0])):
        return True
    untraced = [frame for frame, is_added in zip(frames, added, strict=True) if not is_added]
    meant = untraced[min(level, len(untraced) - 1)]
    message.filename, message.lineno = meant.f_code.co_filename, meant.f_lineno

    # The "once per line" memory moves with it.
    kind = (str(message.message), message.category)
    old_registry = frames[level].f_globals.get("__warningregistry__", {})
    if not old_registry.pop((*kind, blamed[1]), False):
        return True
    registry = meant.f_globals.setdefault("__warningregistry__", {})
    if registry.get("version") != old_registry.get("version"):
        registry.clear()
        registry["version"] = old_registry.get("version")
    is_new = not registry.get((*kind, message.lineno))
    registry[(*kind, message.lineno)] = True
    return is_new
