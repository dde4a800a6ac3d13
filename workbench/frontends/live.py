"""Showing findings while the program runs. A correct program starts no thread and shows nothing."""

from __future__ import annotations

import _thread
import contextlib
import contextvars
import sys
import threading
import uuid
from collections.abc import Hashable
from typing import Any

from workbench.common.faults import contained
from workbench.engine import Standing, identity_of
from workbench.record.findings import Finding
from workbench.tracing.traces import Tracing
from workbench.views.display import bundle_of
from workbench.views.render.text import finding_line, finding_text

_SECONDS = 2
"""Between updates, and before the first, so that a short run has only its final output."""


class Live:
    """A thread does the showing, since the program may not call torch again for a long time."""

    def __init__(self, tracing: Tracing) -> None:
        self._tracing, self._is_started = tracing, False
        self._lock, self._closed = threading.Lock(), threading.Event()
        # ipykernel keeps the cell that an output belongs to in a context variable.
        self._context = contextvars.copy_context()
        tracing.engine.on_finding = self._start

    def _start(self) -> None:
        if not self._is_started:
            self._is_started = True
            # Not a `threading.Thread`, which the program could see, and try to join.
            _thread.start_new_thread(self._context.run, (self._keep_updating,))

    def _keep_updating(self) -> None:
        with contained():
            while not self._closed.wait(_SECONDS):
                with self._lock:
                    if not self._closed.is_set():
                        self._update(self._tracing.findings_so_far(Standing.LIKELY))

    def close(self, findings: list[Finding]) -> list[Finding]:
        """Of the run's final findings, those that are left to show."""
        self._closed.set()
        with self._lock, contained():
            return self._finish(findings)
        return findings

    def _update(self, findings: list[Finding]) -> None:
        raise NotImplementedError

    def _finish(self, findings: list[Finding]) -> list[Finding]:
        raise NotImplementedError


class OnStandardError(Live):
    """A log cannot be edited, so a finding is printed once, and a line says what became of it."""

    def __init__(self, tracing: Tracing) -> None:
        super().__init__(tracing)
        self._stream = sys.stderr  # The program may redirect it, and read what it collects.
        self._shown: dict[Hashable, Finding] = {}

    def _update(self, findings: list[Finding]) -> None:
        self._take_back()
        for finding in findings:
            if identity_of(finding) not in self._shown and self._print(finding_text(finding)):
                self._shown[identity_of(finding)] = finding

    def _finish(self, findings: list[Finding]) -> list[Finding]:
        final = {identity_of(finding): finding for finding in findings}
        self._take_back(*final)
        shown, self._shown = self._shown, {}
        rest = []
        for key, finding in final.items():
            # An error that torch raised can have the line and the kind of an earlier warning.
            if key in shown and shown[key].severity == finding.severity:
                self._print(f"workbench: shown above: {finding_line(finding)}")
            else:
                rest.append(finding)
        return rest

    def _take_back(self, *kept: Hashable) -> None:
        standing = {*kept, *map(identity_of, self._tracing.engine.findings())}
        for key in [key for key in self._shown if key not in standing]:
            self._print(f"workbench: withdrawn: {finding_line(self._shown.pop(key))}")

    def _print(self, text: str) -> bool:
        with contextlib.suppress(OSError, ValueError, AttributeError):  # It is closed, or None.
            self._stream.write(f"\n{text}\n")
            self._stream.flush()
            return True
        return False


class UnderTheCell(Live):
    """An output that starts and ends empty. nbval ignores updates, so it sees no more than that."""

    def __init__(self, tracing: Tracing, publisher: Any) -> None:
        super().__init__(tracing)
        self._publisher = publisher  # `%%capture` puts another in the shell.
        self._display_id: str | None = None
        self._shown: dict[str, str] = {}
        # Not a hook of the publisher's: Colab's ipykernel calls none when it clears.
        self._clear_output, publisher.clear_output = publisher.clear_output, self._notice_clearing

    def _notice_clearing(self, *args: Any, **kwargs: Any) -> None:
        """A loop that redraws a plot clears our output with its own."""
        self._clear_output(*args, **kwargs)
        self._display_id, self._shown = None, {}

    def _update(self, findings: list[Finding]) -> None:
        bundle = bundle_of(findings) if findings else {}
        if bundle == self._shown:
            return
        display_id, self._shown = self._display_id, bundle
        if display_id is None:
            display_id = self._display_id = uuid.uuid4().hex
            self._publisher.publish({}, transient={"display_id": display_id})
        self._publisher.publish(bundle, transient={"display_id": display_id}, update=True)

    def _finish(self, findings: list[Finding]) -> list[Finding]:
        if self._publisher.clear_output == self._notice_clearing:
            self._publisher.clear_output = self._clear_output
        self._update([])
        return findings
