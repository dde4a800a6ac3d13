"""Running Graphviz in another process, where it can be stopped and its crash harms nobody."""

from __future__ import annotations

import contextlib
import functools
import importlib.util
import json
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextvars import ContextVar

TIME_LIMIT = 10.0
# It answers each line with a line. Its watchdog is faulthandler's, which can end a call into C.
_SCRIPT = """
import faulthandler, json, sys
limit, sys.path[:] = float(sys.argv[1]), sys.argv[2:]
{loading}
for line in sys.stdin:
    faulthandler.dump_traceback_later(limit, exit=True)
    source, format = json.loads(line)
    {drawing}
    faulthandler.cancel_dump_traceback_later()
    print(json.dumps(drawn.decode(errors="replace")), flush=True)
"""
# The wheels of pygraphviz include the Graphviz library, so no `dot` program is needed.
_LOADING = "import pygraphviz"
_DRAWING = "drawn = pygraphviz.AGraph(string=source).draw(None, format, 'dot')"


class NoLayout(Exception):
    """Its message is one line for the user."""


class _Process:
    """It starts at the first graph, if not before."""

    def __init__(self) -> None:
        self._running: subprocess.Popen[bytes] | None = None
        self._resources = contextlib.ExitStack()

    def start_early(self) -> None:
        """It then loads Graphviz while the graph is being made."""
        with contextlib.suppress(NoLayout):  # The first graph will say so.
            self._running = self._running or self._start()

    def draw(self, source: str, output_format: str) -> str:
        running, began = self._running or self._start(), time.monotonic()
        assert running.stdin and running.stdout
        with contextlib.suppress(OSError, ValueError):  # It has died, and its errors say why.
            running.stdin.write(f"{json.dumps([source, output_format])}\n".encode())
            running.stdin.flush()
            if drawn := json.loads(running.stdout.readline()):
                return str(drawn)
        self._errors.seek(0)
        errors = self._errors.read().decode(errors="replace").strip().splitlines()
        self.close()
        if time.monotonic() - began >= TIME_LIMIT:
            raise NoLayout(f"Graphviz did not lay out this graph within {TIME_LIMIT:g} s.")
        why = errors[-1] if errors else f"status {running.returncode}"
        raise NoLayout(f"Graphviz failed: {why}")

    def _start(self) -> subprocess.Popen[bytes]:
        # The working directory is left out, since a `random.py` there would shadow Python's own.
        folders = [folder for folder in sys.path if folder not in ("", ".")]
        script = _SCRIPT.format(loading=_LOADING, drawing=_DRAWING)
        command = [sys.executable, "-I", "-S", "-c", script, str(TIME_LIMIT), *folders]
        keep, pipe = self._resources.enter_context, subprocess.PIPE
        try:
            self._errors = keep(tempfile.TemporaryFile())  # noqa: SIM115
            running = keep(subprocess.Popen(command, stdin=pipe, stdout=pipe, stderr=self._errors))
        except OSError as error:
            raise NoLayout(f"Graphviz did not start: {error.strerror}.") from None
        self._resources.callback(running.kill)
        self._running = running
        return running

    def close(self) -> None:
        self._running = None
        with contextlib.suppress(OSError):  # What a dead process has not read cannot be flushed.
            self._resources.close()


_shared: ContextVar[_Process | None] = ContextVar("graphviz", default=None)


@contextlib.contextmanager
def one_process() -> Iterator[_Process]:
    """For all the graphs in a block. Starting one takes longer than most layouts do."""
    if process := _shared.get():
        yield process
        return
    with contextlib.closing(_Process()) as process:
        token = _shared.set(process)
        try:
            yield process
        finally:
            _shared.reset(token)


@functools.lru_cache(maxsize=32)
def run_graphviz(source: str, output_format: str) -> str:
    if importlib.util.find_spec("pygraphviz") is None:
        raise NoLayout("The graph needs Graphviz: `pip install pygraphviz`.")
    with one_process() as process:
        return process.draw(source, output_format)
