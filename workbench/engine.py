"""Running the checks of one trace: each on its own, and each finding once, with its count."""

from __future__ import annotations

import functools
import importlib
import operator
import pkgutil
import re
import time
from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass, field, replace
from enum import IntEnum
from typing import Any

from workbench import checks
from workbench.analysis.edits.rewrites import with_the_like
from workbench.checks.check import Check, Explain
from workbench.checks.support.phrases import with_compiled_note
from workbench.common.backoff import Backoff
from workbench.common.collector import without_gc
from workbench.common.faults import contained
from workbench.common.settings import settings
from workbench.record.findings import Finding
from workbench.record.log import Log
from workbench.record.recording import Recording
from workbench.record.stored import Diagnosis

_IGNORE = re.compile(r"#.*\bworkbench:\s*ignore\[([^\]]*)\]")
_MOST_FINDINGS = 50
# A warm-up or an accumulation can last for hundreds of steps. What is shown can be taken back and
# a stop cannot, so a stop waits longer, though not for hours if the steps are slow.
_LIKELY_COUNT, _LIKELY_SECONDS = 200, 10
_SETTLED_COUNT, _SETTLED_SECONDS = 2000, 30 * 60


@functools.cache
def all_checks() -> tuple[type[Check], ...]:
    for module in pkgutil.iter_modules(checks.__path__):
        importlib.import_module(f"{checks.__name__}.{module.name}")
    ours = [each for each in Check.__subclasses__() if each.__module__.startswith(checks.__name__)]
    return tuple(sorted(ours, key=lambda check: (check.breadth, check.__module__)))


def known_kinds(kinds: Iterable[str] | str) -> frozenset[str]:
    """Raises ValueError for one that no check has."""
    known = sorted({check.kind for check in all_checks()})
    given = [kinds] if isinstance(kinds, str) else list(kinds)
    for kind in given:
        if kind not in known:
            raise ValueError(f"unknown kind {kind!r}; the kinds are {', '.join(known)}")
    return frozenset(given)


def is_ignored(finding: Finding) -> bool:
    """By the setting, or by a comment on a line that the finding names."""
    if finding.kind in settings.ignore:
        return True
    for place in filter(None, (*(item.place for item in finding.evidence), finding.definition)):
        last = place.span.end_line if place.span else place.line
        for match in filter(None, map(_IGNORE.search, place.lines[place.line - 1 : last])):
            if finding.kind in (kind.strip() for kind in match[1].split(",")):
                return True
    return False


def identity_of(finding: Finding) -> Hashable:
    where = (cause.file, cause.line) if (cause := finding.cause) else finding.message
    return finding.kind, finding.severity == "note", where


def joined(failed: Diagnosis | None, silent: Diagnosis | None) -> Diagnosis | None:
    """An error comes first, unless it is a plain one that a NaN may have brought about."""
    if failed is None or silent is None:
        return failed or silent
    first, lead = silent.findings[0], failed
    is_a_nan = first.kind == "nonfinite" and first.severity == "error"
    if is_a_nan and failed.findings[0].kind == "op-error":
        lead, silent = silent, failed
    known = set(map(identity_of, lead.findings))
    others = [finding for finding in silent.findings if identity_of(finding) not in known]
    return Diagnosis([*lead.findings, *others], lead.recording)


def _merged(found: list[Finding]) -> list[Finding]:
    """Of two warnings about one line, the later has seen more of a step."""
    merged: dict[Hashable, Finding] = {}
    for finding in found:
        earlier = merged.get(identity_of(finding))
        if earlier is None or earlier.severity == "warning":
            merged[identity_of(finding)] = finding
    return [_with_every_occurrence(each, found) for each in merged.values()]


def _with_every_occurrence(finding: Finding, found: list[Finding]) -> Finding:
    """The same slip on several lines is several findings, and one edit mends them all."""
    others = (each.fix for each in found if each.kind == finding.kind)
    return replace(finding, fix=finding.fix and with_the_like(finding.fix, others))


class Standing(IntEnum):
    """How far a finding can be relied on while the program still runs."""

    TENTATIVE = 0
    LIKELY = 1
    """It is worth showing."""
    SETTLED = 2
    """It is worth stopping for."""


@dataclass
class _Entry:
    finding: Finding
    recording: Recording | None
    moment: int
    """The latest backward pass when it was first found."""
    is_provisional: bool
    count: int = 1
    found_at: float = field(default_factory=time.monotonic)

    def standing(self) -> Standing:
        if not self.is_provisional:
            return Standing.SETTLED
        seconds = time.monotonic() - self.found_at
        if self.count < _LIKELY_COUNT or seconds < _LIKELY_SECONDS:
            return Standing.TENTATIVE
        is_settled = self.count >= _SETTLED_COUNT or seconds >= _SETTLED_SECONDS
        return Standing.SETTLED if is_settled else Standing.LIKELY


class Engine:
    def __init__(self) -> None:
        self._entries: dict[Hashable, _Entry] = {}
        self._merged: tuple[list[Finding], list[Finding]] = [], []
        """The findings that were last asked for, and what became of them."""
        self._harmless = Backoff()
        self.on_finding: Callable[[], None] = lambda: None
        self.on_finding_to_save: Callable[[], None] = lambda: None
        self.attach(Log(), lambda since: Recording())

    def attach(self, log: Log, recording_since: Callable[[int], Recording]) -> None:
        """The checks start afresh, and the findings stay."""
        self.log, self._recording_since = log, recording_since
        self._checks = [check(log, self) for check in all_checks()]

    def listeners(self) -> list[tuple[type, Callable[[Any], None]]]:
        wanted = (check for check in self._checks if check.kind not in settings.ignore)
        return [pair for check in wanted for pair in check.listeners()]

    def diagnose(self, recording: Recording) -> Finding | None:
        """For the recording's failure. If a check has a fault, a wider one may still explain it."""
        assert recording.failure is not None
        for check in self._checks:
            with contained():
                if finding := check.explain_failure(recording, recording.failure):
                    return None if is_ignored(finding) else with_compiled_note(recording, finding)
        return None

    def report(
        self, key: Hashable, explain: Explain | None, since: int = 0, anew: bool = False
    ) -> bool:
        if entry := self._entries.get(key):
            entry.count += 1
        elif len(self._entries) >= _MOST_FINDINGS:
            return False
        if explain and (anew or (entry is None and self._harmless.is_due(key))):
            self._explain(key, explain, since)
        return key in self._entries

    @without_gc
    def _explain(self, key: Hashable, explain: Explain, since: int) -> None:
        recording = self._recording_since(since)
        finding = explain(recording)
        if finding is None or is_ignored(finding):
            self.withdraw(key)
            return
        self._harmless.forget(key)
        finding = with_compiled_note(recording, finding)
        moment = max(recording.backwards, default=0)
        check = key[0] if isinstance(key, tuple) else key
        is_provisional = isinstance(check, Check) and check.may_withdraw(key)
        entry = self._entries.setdefault(key, _Entry(finding, None, moment, is_provisional))
        entry.finding, entry.recording = finding, recording
        self._announce()

    def _announce(self) -> None:
        # A recording can be as large as the buffer, and the panels show only the first.
        for later in self._in_order()[1:]:
            later.recording = None
        self.on_finding()
        self.on_finding_to_save()

    def withdraw(self, key: Hashable) -> None:
        self._entries.pop(key, None)

    def add(self, diagnosis: Diagnosis) -> None:
        """Of an error that the program has outlived."""
        (finding,), recording = diagnosis
        self.report(identity_of(finding), None)
        if len(self._entries) < _MOST_FINDINGS:
            entry = _Entry(finding, recording, max(recording.backwards, default=0), False)
            self._entries.setdefault(identity_of(finding), entry)
            self._announce()

    def withdraw_provisional(self) -> None:
        """For when the checks will see no more, and so could not withdraw them."""
        self._entries = {k: each for k, each in self._entries.items() if not each.is_provisional}

    def forget(self, findings: Iterable[Finding]) -> None:
        shown = set(map(identity_of, findings))
        entries = self._entries.items()
        self._entries = {k: each for k, each in entries if identity_of(each.finding) not in shown}

    def _in_order(self) -> list[_Entry]:
        """Earliest first, since one bug brings on others: stale gradients end in a NaN."""

        def order(entry: _Entry) -> tuple[bool, int, bool]:
            severity = entry.finding.severity
            return severity == "note", entry.moment, severity != "error"

        return sorted(self._entries.values(), key=order)

    def findings(self, least: Standing = Standing.TENTATIVE) -> list[Finding]:
        """Any thread may ask."""
        entries = [entry for entry in self._in_order() if entry.standing() >= least]
        found = [entry.finding for entry in entries]
        counts: dict[Hashable, int] = {}
        for entry, identity in zip(entries, map(identity_of, found), strict=True):
            counts[identity] = max(entry.count, counts.get(identity, 0))
        # Strict mode asks at each step, and as a rule only the counts have changed.
        known, merged = self._merged
        if len(found) != len(known) or not all(map(operator.is_, found, known)):
            merged = _merged(found)
            self._merged = found, merged
        return [replace(each, count=counts[identity_of(each)]) for each in merged]

    def evidence(self) -> Recording | None:
        """The rows as they were at the first finding."""
        return next((entry.recording for entry in self._in_order()), None)
