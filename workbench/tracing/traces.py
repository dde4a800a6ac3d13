"""A trace's findings and recording, live or loaded. It imports no torch until the program has."""

from __future__ import annotations

import os
import sys
from collections.abc import Callable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from workbench.common.clock import tick
from workbench.common.collector import without_gc
from workbench.common.faults import contained
from workbench.common.ranks import current_rank, filled_in, own_path
from workbench.common.settings import BreakRequest, Level, Options
from workbench.engine import Engine, Standing, joined
from workbench.record.findings import Finding
from workbench.record.owners import MemorySnapshot
from workbench.record.recording import Recording
from workbench.record.stored import Diagnosis, Ranks, Stored
from workbench.torchapi.imports import AfterTorchImport
from workbench.torchapi.tracebacks import restore_traceback
from workbench.tracing.strict import StrictError, Strictness
from workbench.tracing.termination import pause_if_terminated
from workbench.views.render.wording import ranks_text

if TYPE_CHECKING:
    from workbench.analysis.verdicts import Verdicts
    from workbench.recorder.replay.queries import Queries
    from workbench.tracing.session import Session


class Tracing:
    def __init__(
        self, level: Level, checks_gradients: bool = False, summarises: bool = False
    ) -> None:
        Options(level, checks_gradients, summarises)  # It refuses bad ones at once.
        self.level, self.checks_gradients, self.summarises = level, checks_gradients, summarises
        self.break_request: BreakRequest | None = None
        self.is_on = False
        self.engine = Engine()
        self.strictness = Strictness(self.engine)
        self._session: Session | None = None
        self._waiting: AfterTorchImport | None = None
        self._diagnosis: Diagnosis | None = None
        """Of the last failure."""
        self._verdicts: Verdicts | None = None
        """Kept only while nothing is recorded."""
        self.pauses = 0
        self.at_next_pause: list[Callable[[], None]] = []
        self._levels: dict[int, Level] = {}
        """By the moment at which each began."""

    def start(self, level: Level | None = None) -> None:
        """Safe to call again, to change the level or the options."""
        self.level = level or self.level
        self._levels[tick()] = self.level
        self.is_on, self._verdicts = True, None
        current_rank()  # It is remembered, for the group may be gone when the trace ends.
        if self._waiting:
            self._waiting.cancel()
        with contained():
            self._waiting = AfterTorchImport(self._attach)

    def _attach(self) -> None:
        from workbench.tracing.session import Session

        self._session = self._session or Session(
            self.engine, self._stop_if_due, self._thread_failed
        )
        options = self.level, self.checks_gradients, self.summarises, self.break_request
        self._session.start(Options(*options))

    def _stop_if_due(self) -> None:
        self.pauses += 1
        while self.at_next_pause:
            with contained():
                self.at_next_pause.pop()()
        pause_if_terminated()
        self.strictness.stop_if_due()

    def stop(self, namespace: Mapping[str, Any] | None = None) -> None:
        """`namespace` has the variables to name tensors by, if not those of `__main__`."""
        self.is_on = False
        if self._waiting:
            self._waiting.cancel()
        if self._session:
            with contained():
                self._session.stop(namespace)

    def look_for_leaks(self, error: BaseException | None, is_final: bool = False) -> None:
        """When a cell or a block ends, or finally the program."""
        if self._session:
            with contained():
                self._session.conclude(error, is_final)

    def memory_snapshot(self) -> MemorySnapshot:
        if "torch" not in sys.modules:
            return MemorySnapshot((), {})
        from workbench.tracing.session import Session

        return (self._session or Session(self.engine)).memory_snapshot()

    @property
    def diagnosis(self) -> Diagnosis | None:
        diagnosis = joined(self._diagnosis, self._silent())
        return diagnosis and diagnosis._replace(findings=self._with_rank(diagnosis.findings))

    def findings_so_far(self, least: Standing = Standing.TENTATIVE) -> list[Finding]:
        """Those that no error has brought. Any thread may ask."""
        return self._with_rank(self.engine.findings(least))

    def _with_rank(self, findings: list[Finding]) -> list[Finding]:
        ranks = tuple(self.rank_numbers)
        return [replace(each, ranks=ranks) for each in findings] if ranks else findings

    @property
    def rank_numbers(self) -> list[int]:
        return [rank.number] if (rank := current_rank()) else []

    def of_rank(self, rank: int) -> Tracing:
        if rank not in (known := self.rank_numbers or [0]):
            raise ValueError(f"this trace has no rank {rank!r}, but {ranks_text(known)}")
        return self

    def ranks(self) -> Ranks | None:
        """If there are several to choose from."""
        return None

    def output_path(self, path: str | os.PathLike[str]) -> Path:
        return own_path(path)

    def _silent(self) -> Diagnosis | None:
        if not (findings := self.engine.findings()):
            return None
        then, now = self.engine.evidence(), self.recording()
        return Diagnosis(findings, now.with_rows_of(then) if then else now)

    @property
    def findings(self) -> list[Finding]:
        diagnosis = self.diagnosis
        return diagnosis.findings if diagnosis else []

    def recording(self) -> Recording:
        return self._session.recording() if self._session else Recording()

    def queries(self) -> Queries | None:
        """None unless it was recorded in this process."""
        return self._session.queries() if self._session else None

    def subject(self) -> Diagnosis:
        """What to show: the run as its failure left it, or else as it is now."""
        return self.diagnosis or Diagnosis([], self.recording())

    @without_gc
    def verdicts(self) -> Verdicts:
        from workbench.analysis.verdicts import Verdicts

        verdicts = self._verdicts or Verdicts(self.recording(), self.findings)
        self._verdicts = None if self.is_on else verdicts
        return verdicts

    def stored(self) -> Stored:
        subject, recording = self.diagnosis, self.recording()
        return Stored(
            self._level_of(recording),
            self.environment(),
            recording,
            self.findings,
            subject.recording if subject else None,
        )

    def _level_of(self, recording: Recording) -> Level:
        """That of its latest node: `%%workbench` has put the level back by the time it is asked."""
        latest = recording.node_rows[-1].id if recording.node_rows else tick()
        return next((own for at, own in reversed(self._levels.items()) if at < latest), self.level)

    def environment(self) -> Mapping[str, str]:
        from workbench.tracing.environment import environment

        return environment()

    def summary(self) -> str:
        recording = self.recording()
        kinds = ", ".join(finding.kind for finding in self.findings) or "no findings"
        counts = f"{len(recording.ops):,} calls, {len(recording.nodes):,} nodes"
        return f"<Trace, {self._level_of(recording)}: {counts}, {kinds}>"

    @without_gc
    def explain(self, error: BaseException) -> Diagnosis | None:
        """Diagnose an error that the program did not handle, and tidy its traceback."""
        with contained():
            restore_traceback(error)
            if diagnosis := self._diagnosis_of(error):
                self._diagnosis = diagnosis
                return diagnosis
        return None

    def _thread_failed(self, error: BaseException) -> None:
        if diagnosis := self._diagnosis_of(error):
            self.engine.add(diagnosis)

    def _diagnosis_of(self, error: BaseException) -> Diagnosis | None:
        if isinstance(error, StrictError) or not (self._session and self.is_on):
            return None
        recording = self._session.recording_of(error)
        finding = self.engine.diagnose(recording) if recording else None
        return Diagnosis([finding], recording) if recording and finding else None


class LoadedTracing(Tracing):
    """What a file holds. It cannot be started."""

    def __init__(self, stored: Stored) -> None:
        super().__init__(stored.level)
        self._stored = stored
        if stored.findings:
            subject = stored.subject or stored.recording
            if subject.failure is None:  # The program ran on after the finding.
                subject = stored.recording.with_rows_of(subject)
            self._diagnosis = Diagnosis(list(stored.findings), subject)

    @property
    def diagnosis(self) -> Diagnosis | None:
        return self._diagnosis

    @property
    def rank_numbers(self) -> list[int]:
        return [] if self._stored.rank is None else [self._stored.rank]

    def output_path(self, path: str | os.PathLike[str]) -> Path:
        return filled_in(path, min(self.rank_numbers, default=0))

    def recording(self) -> Recording:
        return self._stored.recording

    def environment(self) -> Mapping[str, str]:
        return self._stored.environment


class NotebookTracing(Tracing):
    """Its findings are the last cell's that had any, until a later one finishes a backward pass."""

    def __init__(self) -> None:
        super().__init__("light")
        self._findings_settled_at: int | None = None

    @property
    def diagnosis(self) -> Diagnosis | None:
        settled = self._findings_settled_at
        if settled and self._session and self._session.last_finished_backward() > settled:
            self._diagnosis = None
        return super().diagnosis

    def keep(self, diagnosis: Diagnosis) -> None:
        self._diagnosis, self._findings_settled_at = diagnosis, None
        self.engine.forget(diagnosis.findings)

    def with_silent(self, failed: Diagnosis | None) -> Diagnosis | None:
        """All that there is to show for the cell that is ending."""
        diagnosis = joined(failed, self._silent())
        if diagnosis is not None:
            self.keep(diagnosis)
        return diagnosis

    def begin_cell(self) -> None:
        self.strictness.start_over()
        if self._session:
            with contained():
                self._session.start_cell()

    def end_cell(self) -> None:
        self._diagnosis = self.diagnosis
        self._findings_settled_at = tick()
        if self._session:
            self._session.end_cell()


notebook: NotebookTracing | None = None
"""Set while the IPython extension is loaded."""
