"""A fault of ours is reported once, and never reaches the user's program."""

from __future__ import annotations

import contextlib
import sys
import traceback
from collections.abc import Callable, Iterable

from workbench.common.clock import tick
from workbench.record.messages import is_device_fault, is_out_of_memory

first_fault: str | None = None
device_failed_at = 0
"""When a kernel was first seen to have failed."""
has_lacked_memory = False


def note_error(message: str, moment: int) -> None:
    global device_failed_at
    if not device_failed_at and is_device_fault(message):
        device_failed_at = moment


def report_fault() -> None:
    """Call from an `except` block."""
    global first_fault, has_lacked_memory
    # Not warnings.warn, which the user's filters could turn into an error.
    with contextlib.suppress(Exception):
        error = sys.exception()
        message = str(error) if isinstance(error, RuntimeError) else ""
        if is_device_fault(message):
            # It is the program's kernel that failed, and its next call will say so.
            note_error(message, tick())
        elif is_out_of_memory(message):
            # The program may yet have enough.
            if not has_lacked_memory:
                has_lacked_memory = True
                print(
                    "workbench: a check was skipped for lack of memory, so findings may be "
                    "missing. This is shown once.",
                    file=sys.stderr,
                )
        elif first_fault is None:
            first_fault = traceback.format_exc()
            print(
                "workbench: internal error. Your program is unaffected, but findings may be "
                f"missing. Please report this; it is shown once.\n{first_fault}",
                file=sys.stderr,
            )


class contained:
    """A class, since a generator is slower to enter and to leave."""

    def __enter__(self) -> None:
        pass

    def __exit__(self, _kind: object, error: object, _traceback: object) -> bool:
        if is_a_fault := isinstance(error, Exception):
            report_fault()
        return is_a_fault


def call_each(functions: Iterable[Callable[..., object]], *args: object) -> None:
    """A fault in one stops no other."""
    for function in functions:
        try:
            function(*args)
        except Exception:
            report_fault()
