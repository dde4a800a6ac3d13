"""Keeping a value for a running frame, without holding the frame or using its `f_trace`.

A frame takes no weak reference, and the next call of a function is apt to get the same address. So
an entry counts only while its frame has a mark, which a new frame lacks. The mark is a number
above 1 in the byte behind `f_trace_lines`, which the interpreter and a debugger take for True.
"""

from __future__ import annotations

import ctypes
import functools
import itertools
import sys
from types import FrameType
from typing import Generic, TypeVar

Value = TypeVar("Value")
_MOST_ENTRIES = 2048
_marks = itertools.cycle(range(2, 128))


@functools.cache
def _offset_of_the_flag() -> int:
    frame, images = sys._getframe(), []
    for is_on in (False, True):
        frame.f_trace_lines = is_on
        images.append(ctypes.string_at(id(frame), FrameType.__basicsize__))
    del frame  # It would hold itself.
    # The object's header holds its reference count, which may differ too.
    offsets = range(object.__basicsize__, FrameType.__basicsize__)
    (offset,) = (at for at in offsets if (images[0][at], images[1][at]) == (0, 1))
    return offset


def _flag_of(frame: FrameType) -> ctypes.c_byte:
    return ctypes.c_byte.from_address(id(frame) + _offset_of_the_flag())


class FrameTable(Generic[Value]):
    def __init__(self) -> None:
        self.by_address: dict[int, Value] = {}
        """The oldest come first. Most are of frames that have returned."""
        self._mark = next(_marks)
        """With another table's, a new frame would get what a dead one has left here."""

    def get(self, frame: FrameType) -> Value | None:
        value = self.by_address.get(id(frame))
        return value if value is not None and _flag_of(frame).value == self._mark else None

    def set(self, frame: FrameType, value: Value) -> None:
        """It is not kept if a debugger has turned the frame's line events off."""
        if not frame.f_trace_lines:
            return
        if len(self.by_address) >= _MOST_ENTRIES:
            self._forget_the_older_half(frame)
        self.by_address.pop(id(frame), None)
        self.by_address[id(frame)] = value
        _flag_of(frame).value = self._mark

    def _forget_the_older_half(self, running: FrameType | None) -> None:
        older = set(list(self.by_address)[: _MOST_ENTRIES // 2])
        while running is not None:
            older.discard(id(running))
            running = running.f_back
        for address in older:
            self.by_address.pop(address, None)
