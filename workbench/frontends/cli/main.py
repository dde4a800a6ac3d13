"""The `workbench` command."""

from __future__ import annotations

import argparse
import os
import sys
from collections.abc import Callable, Sequence
from functools import partial

from workbench import api
from workbench.common.ranks import own_path
from workbench.common.settings import (
    DEFAULT_TIME_LIMIT,
    BreakRequest,
    Options,
    check_time_limit,
    update_settings,
)
from workbench.engine import known_kinds
from workbench.frontends.cli.outputs import outputs_of, write_all
from workbench.frontends.cli.program import CannotRun, Command, execute
from workbench.frontends.cli.running import run_program
from workbench.tracing.merging import files_of
from workbench.version import __version__
from workbench.views.render.wording import printable

_USAGE_ERROR, _BROKEN_PIPE = 2, 141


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
    run.add_argument(
        "--strict", action="store_true", help="stop at the first error or warning, with status 1"
    )
    run.add_argument("--json", metavar="FILE", help="also write the findings to FILE")
    run.add_argument("--html", metavar="FILE", help="also write the findings and panels to FILE")
    run.add_argument("--save", metavar="FILE", help="also write the trace to FILE")
    run.add_argument(
        "--summaries", action="store_true", help="record what `diff` compares values by"
    )
    run.add_argument(
        "--repro", metavar="FILE", help="also write a notebook that reproduces the first finding"
    )
    run.add_argument(
        "--time-limit",
        type=float,
        default=DEFAULT_TIME_LIMIT,
        metavar="SECONDS",
        help="bound the search for it",
    )
    run.add_argument("--values", action="store_true", help="let tensor values go into it")
    run.add_argument(
        "--user-package",
        action="append",
        metavar="NAME",
        help="count this installed package as your own code; may be repeated",
    )
    run.add_argument("--buffer-mb", type=float, metavar="MB", help="bound the recorder's memory")
    run.add_argument("-m", dest="is_module", action="store_true", help="run a module, not a script")
    run.add_argument("program", nargs=argparse.REMAINDER, help="the program and its arguments")

    show = commands.add_parser("show", help="print a saved trace's findings", allow_abbrev=False)
    show.add_argument("files", metavar="FILE", nargs="+", help="one, or one for each rank")
    show.add_argument("--json", metavar="FILE", help="also write the findings to FILE")
    show.add_argument("--html", metavar="FILE", help="also write the findings and panels to FILE")
    for command in (run, show):
        command.add_argument(
            "--whole-source",
            action="store_true",
            help="let whole files, comments and strings go into what is written",
        )

    diff = commands.add_parser("diff", help="find where two saved traces part", allow_abbrev=False)
    diff.add_argument("a", metavar="A")
    diff.add_argument("b", metavar="B")
    diff.add_argument("--tolerance", type=float, help="the relative gap to allow, for every dtype")
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    options = _parser().parse_args(argv)
    try:
        if options.command != "run":
            status = {"show": _show, "diff": _diff}[options.command](options)
            print(end="", flush=True)
            return status
        run = _prepared(options)
    except (CannotRun, ValueError) as problem:
        print(f"workbench: {printable(str(problem))}", file=sys.stderr)
        return _USAGE_ERROR
    except BrokenPipeError:  # Its reader, such as `head`, has had enough.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return _BROKEN_PIPE
    except OSError as error:
        print(f"workbench: cannot open {error.filename!r}: {error.strerror}", file=sys.stderr)
        return _USAGE_ERROR
    return run()


def _prepared(options: argparse.Namespace) -> Callable[[], int]:
    words = options.program[1:] if options.program[:1] == ["--"] else options.program
    if not words:
        raise CannotRun("run needs a script, or -m and a module")
    if options.light and (options.breaks or options.summaries):
        flag = "--break" if options.breaks else "--summaries"
        raise CannotRun(f"{flag} needs the full level, so it cannot go with --light")
    check_time_limit(options.time_limit)
    ignore = known_kinds(options.ignore or ())
    update_settings(options.user_package, options.buffer_mb, ignore=ignore, strict=options.strict)
    program = Command(words[0], words[1:], options.is_module)
    source = program.prepare()
    outputs = outputs_of(options, [] if program.is_module else [program.target], own_path)
    asked = Options(
        "light" if options.light else "full",
        options.check_gradients,
        options.summaries,
        BreakRequest() if options.breaks else None,
    )
    return partial(run_program, partial(execute, program, source), asked, outputs)


def _show(options: argparse.Namespace) -> int:
    files = files_of(options.files)
    trace = api.load(files)
    outputs = outputs_of(options, list(map(str, files)), trace._tracing.output_path)
    facts = ", ".join(f"{name} {value}" for name, value in trace._tracing.environment().items())
    print(printable(f"{trace!r}, recorded with {facts}"), *trace.findings, sep="\n\n")
    return 0 if write_all(trace, outputs) else _USAGE_ERROR


def _diff(options: argparse.Namespace) -> int:
    difference = api.diff(options.a, options.b, tolerance=options.tolerance)
    print(difference)
    return int(bool(difference))
