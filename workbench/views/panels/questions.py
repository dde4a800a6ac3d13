"""Hearing the panels' questions while a cell runs, on a thread that never calls torch.

ipykernel 7 reads the shell socket on a thread of its own, so the questions are taken out there.
A subshell would disturb the cell: each message in one fires `post_execute`, on which matplotlib
closes the open figures, and takes over the output of the program's other threads.
"""

from __future__ import annotations

import _thread
import contextlib
import queue
import threading
from collections.abc import Callable
from typing import Any

from IPython.core.getipython import get_ipython

from workbench.common.faults import contained

Message = dict[str, Any]
listeners: dict[str, Callable[[Message], None]] = {}
"""By the id of a comm."""
_heard: queue.SimpleQueue[tuple[Callable[[Message], None], Message]] = queue.SimpleQueue()
_is_listening = False


def kernel() -> Any:
    return getattr(get_ipython(), "kernel", None)


def is_on_the_programs_thread() -> bool:
    return _thread.get_ident() == threading.main_thread().ident


def answers_while_busy() -> bool:
    own = kernel()
    has_reader = getattr(own, "shell_channel_thread", None) is not None
    return has_reader and hasattr(own, "shell_channel_thread_main")


def listen(comm_id: str, listener: Callable[[Message], None]) -> None:
    """In an older kernel, the comm gets its messages as usual: when no cell runs."""
    global _is_listening
    listeners[comm_id], own = listener, kernel()
    if answers_while_busy() and not _is_listening:
        _is_listening, reader = True, own.shell_channel_thread
        reader.io_loop.add_callback(own.shell_stream.on_recv, _Sieve(own), copy=False)


class _Sieve:
    def __init__(self, own: Any) -> None:
        self._kernel, self._has_thread = own, False

    def __call__(self, frames: list[Any]) -> Any:
        with contextlib.suppress(Exception):  # The kernel reports a bad message itself.
            if listeners and self._took(frames):
                return None
        return self._kernel.shell_channel_thread_main(frames)

    def _took(self, frames: list[Any]) -> bool:
        session = self._kernel.session
        _, parts = session.feed_identities(frames, copy=False)
        # This checks the signature, but does not note it as used.
        message = session.deserialize(parts, content=False, copy=False)
        if message["msg_type"] != "comm_msg":
            return False
        content = session.unpack(message["content"])
        listener = listeners.get(content["comm_id"])
        if listener is None or content["data"]["method"] != "custom":
            return False
        if not self._has_thread:
            # Not a `threading.Thread`, which the program could try to join.
            _thread.start_new_thread(_keep_answering, ())
            self._has_thread = True
        _heard.put((listener, content["data"]["content"]))
        return True


def _keep_answering() -> None:
    while True:
        _pass_on(*_heard.get())


def _pass_on(listener: Callable[[Message], None], message: Message) -> None:
    with contained():
        listener(message)
