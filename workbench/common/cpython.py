"""A few functions of CPython's. Compiled modules get them from `cpython.pxd`, as calls in C."""

import ctypes
import math
import weakref
from collections.abc import Callable
from operator import attrgetter, call
from types import CodeType, FrameType, FunctionType
from typing import Any

identity = address = id
"""Compiled, the second gives a number in C."""
weak_reference = weakref.ref
offset_of: Callable[[FrameType], int] = attrgetter("f_lasti")
code_run_by: Callable[[FrameType], CodeType] = attrgetter("f_code")
untrack: Callable[[object], None] = ctypes.PYFUNCTYPE(None, ctypes.py_object)(
    ("PyObject_GC_UnTrack", ctypes.pythonapi)
)
"""Hides from Python's collector a container of ours that can be part of no garbage cycle.

Each one that outlives a few young collections brings the next full one nearer, and with torch
imported that takes a tenth of a second.
"""


def getter(owner: type, name: str) -> Any:
    """For `get`. Compiled, it is the descriptor, which then need not be looked up at each read."""
    return attrgetter(name)


get: Callable[[Any, Any], Any] = call


def function_in(frame: FrameType, code: CodeType) -> Callable[..., Any]:
    """It has the frame's globals."""
    return FunctionType(code, frame.f_globals)


def memory_at(address: int, nbytes: int) -> Any:
    return (ctypes.c_char * nbytes).from_address(address)


MOST_SCANNED = 4096
"""Past this many floats, torch's `sum` is quicker than a look at their bytes. It is more in C."""
MOST_SQUARED = 64
"""Likewise for torch's `vector_norm`, which is never the quicker in C."""


def has_a_huge_float(address: int, size: int, count: int) -> bool:
    """A NaN or an infinity has every bit of its exponent set, and its last byte holds seven."""
    last_bytes = ctypes.string_at(address, size * count)[size - 1 :: size]
    return 0x7F in last_bytes or 0xFF in last_bytes


def sum_of_squares(address: int, count: int) -> float:
    """Of float32 values. It overflows where a float32 does, as it does in C."""
    return ctypes.c_float(math.hypot(*(ctypes.c_float * count).from_address(address)[:]) ** 2).value
