"""A last chance to save when a scheduler or a launcher terminates this process.

It may be in a long call, or waiting in a collective, where Python runs no signal handler.
faulthandler's is written in C, and what it writes to a pipe wakes a thread of ours.
"""

from __future__ import annotations

import _thread
import contextlib
import faulthandler
import os
import signal
import threading
import time
from collections.abc import Callable

from workbench.common.faults import contained
from workbench.common.ranks import current_rank

_MOST_SECONDS, _MOST_SECONDS_OF_A_RANK = 120, 25
"""torchrun and `mp.spawn` kill a rank 30 s after they terminate it."""
_SECONDS_TO_PAUSE = 1
"""For the program to finish its backward pass or step."""


class SaveOnSigterm:
    """Runs `work` once: when told to, or on SIGTERM, after which the process dies of it."""

    def __init__(self, work: Callable[[], None]) -> None:
        self._work: Callable[[], None] | None = work
        self.lock = threading.RLock()
        """Held while an error is diagnosed, so that a signal waits for the finding."""
        self.has_begun = threading.Event()
        self._process = os.getpid()

    def arm(self) -> None:
        """A program that handles the signal itself is left to it."""
        global _pipe
        if hasattr(faulthandler, "register") and signal.getsignal(signal.SIGTERM) == signal.SIG_DFL:
            _armed.append(self)
            if _pipe is None:
                listening, _pipe = os.pipe()
                os.set_blocking(_pipe, False)
                faulthandler.register(signal.SIGTERM, _pipe, all_threads=False)
                _listening.acquire()
                # Not a `threading.Thread`, which the program could see, and try to join.
                _thread.start_new_thread(_listen, (listening,))

    def run(self) -> None:
        try:
            # A forked child that runs on to the program's end has no report of its own.
            if os.getpid() == self._process:
                self._work_once()
        finally:
            if self in _armed:
                _armed.remove(self)
            if not _armed and _disarm():
                # The program may have ended before the thread got to hear of the signal.
                with _listening:
                    if _heard.is_set():
                        _die(0)

    def _work_once(self) -> None:
        with self.lock:
            self.has_begun.set()
            work, self._work = self._work, None
            if work is not None:
                work()


_armed: list[SaveOnSigterm] = []
_pipe: int | None = None
_listening, _heard, _paused = threading.Lock(), threading.Event(), threading.Event()


def pause_if_terminated() -> None:
    """The program would be dead by now, so it should neither train on nor slow the saving down."""
    if _heard.is_set():
        _paused.set()
        time.sleep(_MOST_SECONDS)


def _listen(listening: int) -> None:
    if os.read(listening, 1):
        _heard.set()
    _listening.release()
    if _heard.is_set():
        seconds = _MOST_SECONDS_OF_A_RANK if current_rank() else _MOST_SECONDS
        _thread.start_new_thread(_die, (seconds,))
        _paused.wait(_SECONDS_TO_PAUSE)
        for each in reversed(list(_armed)):
            with contained():
                each._work_once()
        _die(0)
    os.close(listening)


def _die(after_seconds: float) -> None:
    time.sleep(after_seconds)
    faulthandler.unregister(signal.SIGTERM)
    os.kill(os.getpid(), signal.SIGTERM)


def _disarm() -> bool:
    """Whether it was armed."""
    global _pipe
    pipe, _pipe = _pipe, None
    _armed.clear()
    if pipe is not None:
        programs_own = signal.getsignal(signal.SIGTERM)
        faulthandler.unregister(signal.SIGTERM)
        if programs_own not in (signal.SIG_DFL, None):
            with contextlib.suppress(ValueError):  # Not on the main thread.
                signal.signal(signal.SIGTERM, programs_own)
        os.close(pipe)
    return pipe is not None


def _disarm_in_child() -> None:
    """Or its signal would end the parent. It has no thread that would release the lock."""
    global _listening, _heard
    _listening, _heard = threading.Lock(), threading.Event()
    _disarm()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_disarm_in_child)
