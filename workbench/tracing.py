"""Joins capture and rules for the three ways in. Imports no torch until the program has."""

from __future__ import annotations

from typing import TYPE_CHECKING

from workbench.capture.blame import restore_traceback
from workbench.capture.clock import tick
from workbench.capture.faults import contained
from workbench.capture.imports import AfterTorchImport
from workbench.capture.settings import LEVELS, Level
from workbench.record.events import Recording
from workbench.record.findings import Finding
from workbench.rules import diagnose

if TYPE_CHECKING:
    from workbench.capture.session import Session


class Tracing:
    def __init__(self, level: Level) -> None:
        if level not in LEVELS:
            raise ValueError(f"level must be 'light' or 'full', not {level!r}")
        self.level = level
        self.is_on = False
        self._session: Session | None = None
        self._waiting: AfterTorchImport | None = None
        self._findings: list[Finding] = []

    def start(self, level: Level | None = None) -> None:
        """Safe to call again, to change the level."""
        self.level = level or self.level
        self.is_on = True
        if self._waiting:
            self._waiting.cancel()
        with contained():
            self._waiting = AfterTorchImport(self._attach)

    def _attach(self) -> None:
        from workbench.capture.session import Session

        self._session = self._session or Session(self.level)
        self._session.level = self.level
        self._session.start()

    def stop(self) -> None:
        self.is_on = False
        if self._waiting:
            self._waiting.cancel()
        if self._session:
            with contained():
                self._session.stop()

    @property
    def findings(self) -> list[Finding]:
        return self._findings

    def recording(self) -> Recording:
        return self._session.recording() if self._session else Recording()

    def explain(self, error: BaseException) -> list[Finding]:
        """Diagnose an error that the program did not handle, and tidy its traceback."""
        found: list[Finding] = []
        with contained():
            restore_traceback(error)
            recording = self._session.recording_of(error) if self._session and self.is_on else None
            found = diagnose(recording) if recording else []
        self._findings = found or self._findings
        return found


class NotebookTracing(Tracing):
    """Its findings are the last failure's, until a later cell gets through a backward pass."""

    def __init__(self) -> None:
        super().__init__("light")
        self._findings_settled_at: int | None = None

    @property
    def findings(self) -> list[Finding]:
        settled = self._findings_settled_at
        if settled and self._session and self._session.last_finished_backward() > settled:
            self._findings = []
        return self._findings

    def keep(self, findings: list[Finding]) -> None:
        self._findings, self._findings_settled_at = findings, None

    def begin_cell(self) -> None:
        if self._session:
            with contained():
                self._session.recover()

    def end_cell(self) -> None:
        self._findings = self.findings
        self._findings_settled_at = tick()


notebook: NotebookTracing | None = None
"""Set while the IPython extension is loaded."""
