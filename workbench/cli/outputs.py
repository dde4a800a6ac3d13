"""The files that the command writes."""

from __future__ import annotations

import argparse
import os
import sys
from collections.abc import Callable, Iterable
from functools import partial
from pathlib import Path

from workbench.api import Trace
from workbench.capture.faults import contained
from workbench.capture.ranks import own_path
from workbench.cli.program import CannotRun
from workbench.render.report import report_json

Writer = Callable[[Trace, Path], object]


def outputs_of(options: argparse.Namespace, inputs: Iterable[str]) -> dict[str, Writer]:
    """By absolute path, since the program may change directory. Raises CannotRun."""
    # The slow ones last: a rank that is being terminated has little time.
    writers: dict[str, Writer] = {
        "json": _write_json,
        "save": Trace.save,
        "html": Trace.to_html,
        "repro": partial(_write_reproduction, options),
    }
    asked = {flag: path for flag in writers if (path := getattr(options, flag, None)) is not None}
    flags: dict[str, str] = {}
    for flag, path in asked.items():
        check_writable(path if own_path(path) == Path(path) else str(own_path(path)), inputs)
        if (other := flags.setdefault(os.path.realpath(path), flag)) != flag:
            raise CannotRun(f"--{other} and --{flag} name the same file")
    if not asked.get("repro", ".ipynb").endswith(".ipynb"):
        raise CannotRun("--repro takes the name of a notebook, which ends in .ipynb")
    return {os.path.abspath(path): writers[flag] for flag, path in asked.items()}


def check_writable(path: str, inputs: Iterable[str]) -> None:
    """An existing file is left as it is."""
    existed = os.path.exists(path)
    for own in inputs:
        if existed and os.path.exists(own) and os.path.samefile(path, own):
            what = "the script" if own.endswith(".py") else "the input"
            raise CannotRun(f"cannot write the report to {path!r}: that is {what} itself")
    if path.endswith(".py"):
        raise CannotRun(f"cannot write the report to {path!r}: that names a Python file")
    try:
        with open(path, "a"):
            pass
        if not existed:
            Path(os.path.realpath(path)).unlink(missing_ok=True)
    except OSError as error:
        raise CannotRun(f"cannot write the report to {path!r}: {error.strerror}") from None


def write_all(trace: Trace, outputs: dict[str, Writer]) -> None:
    for path, write in outputs.items():
        with contained():
            try:
                write(trace, Path(path))
            except OSError as error:
                problem = f"cannot write the report to {path!r}: {error.strerror}"
                print(f"workbench: {problem}", file=sys.stderr)
            except ValueError as refusal:
                print(f"workbench: {refusal}", file=sys.stderr)


def _write_json(trace: Trace, path: Path) -> None:
    trace._tracing.output_path(path).write_text(report_json(trace.findings), encoding="utf-8")


def _write_reproduction(options: argparse.Namespace, trace: Trace, path: Path) -> None:
    result = trace.to_notebook(path, time_limit=options.time_limit, values=options.values)
    print(f"\n{result}", file=sys.stderr)
