"""A few functions of CPython's. Compiled modules get them from `cpython.pxd`, as calls in C."""

import ctypes
import weakref
from collections.abc import Callable

identity = address = id
"""Compiled, the second gives a number in C."""
weak_reference = weakref.ref
untrack: Callable[[object], None] = ctypes.PYFUNCTYPE(None, ctypes.py_object)(
    ("PyObject_GC_UnTrack", ctypes.pythonapi)
)
"""Hides from Python's collector a container of ours that can be part of no garbage cycle.

Each one that outlives a few young collections brings the next full one nearer, and with torch
imported that takes a tenth of a second.
"""


def every_nth_byte(address: int, step: int, count: int) -> bytes:
    return ctypes.string_at(address, step * (count - 1) + 1)[::step]
