"""Running Graphviz in another process, where it can be stopped and its crash harms nobody."""

from __future__ import annotations

import functools
import importlib.util
import shutil
import subprocess
import sys
from collections.abc import Iterator

TIME_LIMIT = 10.0
# The wheels of pygraphviz hold the layout library, though not the `dot` program.
_THROUGH_PYGRAPHVIZ = (
    "import sys; format, sys.path[:] = sys.argv[1], sys.argv[2:]; import pygraphviz; "
    "graph = pygraphviz.AGraph(string=sys.stdin.buffer.read().decode()); "
    "sys.stdout.buffer.write(graph.draw(format=format, prog='dot'))"
)


class NoLayout(Exception):
    """Its message is one line for the user."""


@functools.lru_cache(maxsize=32)
def run_graphviz(source: str, output_format: str) -> str:
    problem = "The graph needs Graphviz: `pip install pygraphviz`, or install the `dot` program."
    for command in _commands(output_format):
        try:
            done = subprocess.run(
                command, input=source.encode(), capture_output=True, timeout=TIME_LIMIT
            )
        except subprocess.TimeoutExpired:
            raise NoLayout(
                f"Graphviz did not lay out this graph within {TIME_LIMIT:g} s."
            ) from None
        except OSError as error:
            problem = f"Graphviz did not start: {error.strerror}."
            continue
        if done.returncode == 0 and done.stdout:
            return done.stdout.decode(errors="replace")
        complaint = done.stderr.decode(errors="replace").strip().splitlines()
        problem = f"Graphviz failed: {complaint[-1] if complaint else f'status {done.returncode}'}"
    raise NoLayout(problem)


def _commands(output_format: str) -> Iterator[list[str]]:
    if dot := shutil.which("dot"):
        yield [dot, f"-T{output_format}"]
    if importlib.util.find_spec("pygraphviz"):
        # Without the working directory, whose `random.py` or `warnings.py` is not Python's.
        folders = [folder for folder in sys.path if folder not in ("", ".")]
        yield [sys.executable, "-I", "-S", "-c", _THROUGH_PYGRAPHVIZ, output_format, *folders]
