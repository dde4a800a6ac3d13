"""The `workbench` command."""

from __future__ import annotations

import argparse
import os
import sys
from collections.abc import Callable, Sequence
from pathlib import Path

from workbench.capture.blame import drop_leading_frames
from workbench.capture.faults import contained
from workbench.capture.settings import BreakRequest, update_settings
from workbench.cli.program import CannotRun, Program, execute
from workbench.display import print_findings
from workbench.render.report import report_json
from workbench.rules import known_kinds
from workbench.tracing import Tracing
from workbench.version import __version__

Writer = Callable[[Path, Tracing], None]
_USAGE_ERROR = 2


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="workbench", description="Debug PyTorch's autograd.")
    parser.add_argument("--version", action="version", version=__version__)
    commands = parser.add_subparsers(dest="command", required=True)
    run = commands.add_parser(
        "run",
        usage="%(prog)s [options] (script.py | -m module) [args ...]",
        help="run a program and explain its bugs",
        description="Run a program as `python` would, and explain its bugs on standard error.",
        allow_abbrev=False,
    )
    run.add_argument("--light", action="store_true", help="record at the light level, not the full")
    run.add_argument(
        "--check-gradients", action="store_true", help="check each custom Function numerically"
    )
    run.add_argument(
        "--break",
        dest="breaks",
        action="store_true",
        help="stop in pdb at a write to a saved tensor, or the birth of a NaN",
    )
    run.add_argument(
        "--ignore", action="append", metavar="KIND", help="leave out this kind; may be repeated"
    )
    run.add_argument("--json", metavar="FILE", help="also write the findings to FILE")
    run.add_argument("--html", metavar="FILE", help="also write the findings and panels to FILE")
    run.add_argument(
        "--user-package",
        action="append",
        metavar="NAME",
        help="count this installed package as your own code; may be repeated",
    )
    run.add_argument("--buffer-mb", type=float, metavar="MB", help="bound the recorder's memory")
    run.add_argument("-m", dest="is_module", action="store_true", help="run a module, not a script")
    run.add_argument("program", nargs=argparse.REMAINDER, help="the program and its arguments")
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    options = _parser().parse_args(argv)
    words = options.program[1:] if options.program[:1] == ["--"] else options.program
    try:
        if not words:
            raise CannotRun("run needs a script, or -m and a module")
        if options.breaks and options.light:
            raise CannotRun("--break needs the full level, so it cannot go with --light")
        ignore = known_kinds(options.ignore or ())
        update_settings(options.user_package, options.buffer_mb, ignore=ignore)
        program = Program(words[0], words[1:], options.is_module)
        source = program.prepare()
        reports = _reports(options, program)
    except (CannotRun, ValueError) as problem:
        print(f"workbench: {problem}", file=sys.stderr)
        return _USAGE_ERROR
    tracing = Tracing("light" if options.light else "full", options.check_gradients)
    tracing.break_request = BreakRequest() if options.breaks else None
    return _run(program, source, tracing, reports)


def _reports(options: argparse.Namespace, program: Program) -> dict[str, Writer]:
    """By absolute path."""
    asked = [(options.json, _write_json), (options.html, _write_html)]
    reports = [(_writable_path(path, program), write) for path, write in asked if path is not None]
    if len({os.path.realpath(path) for path, _ in reports}) < len(reports):
        raise CannotRun("--json and --html name the same file")
    return dict(reports)


def _write_json(path: Path, tracing: Tracing) -> None:
    path.write_text(report_json(tracing.findings), encoding="utf-8")


def _write_html(path: Path, tracing: Tracing) -> None:
    from workbench.panels.page import write_page

    subject = tracing.subject()
    write_page(path, subject.recording, subject.findings, tracing.summary())


def _writable_path(path: str, program: Program) -> str:
    """Absolute, since the program may change directory. An existing file is left as it is."""
    existed = os.path.exists(path)
    if existed and not program.is_module and os.path.samefile(path, program.target):
        raise CannotRun(f"cannot write the report to {path!r}: that is the script itself")
    if path.endswith(".py"):
        raise CannotRun(f"cannot write the report to {path!r}: that names a Python file")
    try:
        with open(path, "a"):
            pass
        if not existed:
            os.remove(os.path.realpath(path))
    except OSError as error:
        raise CannotRun(f"cannot write the report to {path!r}: {error.strerror}") from None
    return os.path.abspath(path)


def _run(
    program: Program, source: bytes | None, tracing: Tracing, reports: dict[str, Writer]
) -> int:
    process = os.getpid()
    error = None
    tracing.start()
    try:
        execute(program, source)
    except BaseException as raised:
        drop_leading_frames(raised)
        error = raised
    if error is not None:
        tracing.explain(error)
    has_failed = error is not None and not (isinstance(error, SystemExit) and not error.code)
    tracing.look_for_leaks(error if has_failed else None, is_final=True)
    tracing.stop()

    if error is not None and not isinstance(error, SystemExit):
        sys.excepthook(type(error), error, error.__traceback__)
    # A forked child that runs on to the program's end has no report of its own.
    if os.getpid() == process:
        _report(tracing, reports)
    if isinstance(error, (SystemExit, KeyboardInterrupt)):
        # Python ends the process for these in its own way. The traceback is shown already.
        sys.excepthook = lambda *_: None
        raise error
    return 0 if error is None else 1


def _report(tracing: Tracing, reports: dict[str, Writer]) -> None:
    with contained():
        print_findings(tracing.findings)
    for path, write in reports.items():
        with contained():
            try:
                write(Path(path), tracing)
            except OSError as error:
                problem = f"cannot write the report to {path!r}: {error.strerror}"
                print(f"workbench: {problem}", file=sys.stderr)
