"""Tracing one process from its start to its reports: the program's own, or a spawned rank."""

from __future__ import annotations

import sys
from collections.abc import Callable
from dataclasses import asdict, replace
from functools import partial
from typing import Any

from workbench import api
from workbench.common.faults import contained
from workbench.common.ranks import Rank, note_spawning
from workbench.common.settings import Options, settings, update_settings
from workbench.frontends.cli.outputs import Writer, relabelled, write_all, write_early
from workbench.frontends.cli.spawning import Spawning
from workbench.frontends.live import OnStandardError
from workbench.torchapi.imports import AfterTorchImport
from workbench.torchapi.tracebacks import drop_leading_frames
from workbench.tracing.early import SaveEarly
from workbench.tracing.termination import SaveOnSigterm
from workbench.tracing.traces import Tracing
from workbench.views.display import print_findings


class _Run:
    def __init__(self, options: Options, outputs: dict[str, Writer]) -> None:
        self._tracing = Tracing(options.level, options.check_gradients, options.summaries)
        self._tracing.break_request = options.break_request
        self._outputs, self._live = outputs, OnStandardError(self._tracing)
        # A rank has no terminal for a debugger to read.
        for_ranks = replace(options, break_request=None), asdict(settings), outputs
        self.spawning = Spawning(partial(_run_rank, *for_ranks))

    def trace(self, work: Callable[[], object], shows_traceback: bool) -> BaseException | None:
        """Gives the error that the process is to end with."""
        tracing, saver = self._tracing, SaveOnSigterm(self._report)
        saver.arm()
        SaveEarly(tracing, lambda so_far: write_early(self._own_outputs(True), so_far), saver)
        error = None
        tracing.start()
        try:
            launch(work)
        except BaseException as raised:
            drop_leading_frames(raised)
            error = raised
        with saver.lock:
            if error is not None:
                tracing.explain(error)
            is_a_good_exit = isinstance(error, SystemExit) and not error.code
            has_failed = error is not None and not is_a_good_exit
            tracing.look_for_leaks(error if has_failed else None, is_final=True)
            tracing.stop()
            if not has_failed:
                error = tracing.strictness.error() or error
            if shows_traceback and error is not None and not isinstance(error, SystemExit):
                sys.excepthook(type(error), error, error.__traceback__)
            saver.run()
        return error

    def _own_outputs(self, has_findings: bool) -> dict[str, Writer]:
        """Rank 0 has taken the names that were given."""
        if not self.spawning.jobs:
            return self._outputs
        return relabelled(self._outputs, "parent") if has_findings else {}

    def _report(self) -> None:
        self._tracing.stop()
        findings = []
        with contained():
            findings = self._tracing.findings
            print_findings(self._live.close(findings))
        write_all(api.Trace(self._tracing), self._own_outputs(bool(findings)))


def run_program(program: Callable[[], None], options: Options, outputs: dict[str, Writer]) -> int:
    run = _Run(options, outputs)
    AfterTorchImport(run.spawning.follow)
    error = run.trace(program, shows_traceback=True)
    if isinstance(error, (SystemExit, KeyboardInterrupt)):
        # Python ends the process for these in its own way. The traceback is shown already.
        sys.excepthook = lambda *_: None
        raise error
    return 0 if error is None else 1


def _run_rank(
    options: Options,
    chosen: dict[str, Any],
    outputs: dict[str, Writer],
    job: int,
    size: int,
    function: Callable[..., object],
    index: int,
    *args: Any,
) -> None:
    """Torch hands an error on to the parent, which shows its traceback."""
    update_settings(**chosen)
    note_spawning(Rank(index, size))
    run = _Run(options, relabelled(outputs, f"job{job}") if job > 1 else outputs)
    if (error := run.trace(partial(function, index, *args), shows_traceback=False)) is not None:
        try:
            raise error
        except BaseException:
            drop_leading_frames(error)
            raise


def launch(work: Callable[[], object]) -> None:
    """Stacks stop at this function, by its name."""
    work()
