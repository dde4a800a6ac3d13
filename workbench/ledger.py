"""The findings of one run: each once, with a count, most important first."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Hashable, Iterable
from dataclasses import dataclass, replace
from typing import NamedTuple

from workbench.capture.settings import settings
from workbench.record.events import Recording
from workbench.record.findings import Finding
from workbench.record.incidents import CheckedGradient, Incident
from workbench.record.source import Place
from workbench.rules import diagnose

_IGNORE = re.compile(r"#.*\bworkbench:\s*ignore\[([^\]]*)\]")
_MOST_FINDINGS, _MOST_KEYS = 50, 10_000


class Diagnosis(NamedTuple):
    """Findings, with the recording that the first was drawn from."""

    findings: list[Finding]
    recording: Recording


def is_ignored(finding: Finding, *also_at: Place | None) -> bool:
    """By the setting, or by a comment on a line that the finding names."""
    if finding.kind in settings.ignore:
        return True
    for place in filter(None, (*(item.place for item in finding.evidence), *also_at)):
        last = place.span.end_line if place.span else place.line
        for match in filter(None, map(_IGNORE.search, place.lines[place.line - 1 : last])):
            if finding.kind in (kind.strip() for kind in match[1].split(",")):
                return True
    return False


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


def identity_of(finding: Finding) -> Hashable:
    cause = finding.cause
    return (
        finding.kind,
        finding.severity == "note",
        (cause.file, cause.line) if cause else finding.message,
    )


@dataclass
class _Entry:
    finding: Finding
    recording: Recording | None
    is_provisional: bool
    count: int = 1


class Ledger:
    """Hears the incidents of a running program, and has the rules judge each sort once."""

    def __init__(self) -> None:
        self._entries: dict[Hashable, _Entry] = {}
        self._dismissed: Counter[Hashable] = Counter()

    def wants(self, key: Hashable) -> bool:
        if entry := self._entries.get(key):
            entry.count += 1
            return entry.is_provisional and entry.count.bit_count() == 1
        if len(self._dismissed) > _MOST_KEYS:
            self._dismissed.clear()
        # What proved harmless is judged again ever more rarely.
        self._dismissed[key] += 1
        return self._dismissed[key].bit_count() == 1 and len(self._entries) < _MOST_FINDINGS

    def hear(self, key: Hashable, recording: Recording, incident: Incident) -> None:
        finding = diagnose(recording, incident)
        definition = incident.definition if isinstance(incident, CheckedGradient) else None
        if finding is None or is_ignored(finding, definition):
            self.retract(key)
            return
        self._dismissed.pop(key, None)
        count = self._entries[key].count if key in self._entries else 1
        self._entries[key] = _Entry(finding, recording, incident.is_provisional, count)
        # A recording can be as large as the buffer, and the panels show only the first.
        for entry in self._in_order()[1:]:
            entry.recording = None

    def retract(self, key: Hashable) -> None:
        self._entries.pop(key, None)

    def forget(self, findings: Iterable[Finding]) -> None:
        shown = set(map(identity_of, findings))
        self._entries = {
            k: e for k, e in self._entries.items() if identity_of(e.finding) not in shown
        }

    def _in_order(self) -> list[_Entry]:
        """Earliest first, since one bug brings on others: stale gradients end in a NaN."""
        return sorted(self._entries.values(), key=lambda entry: entry.finding.severity == "note")

    def findings(self) -> list[Finding]:
        """Of two warnings about one line, the later has seen more of the step."""
        merged: dict[Hashable, Finding] = {}
        for entry in self._in_order():
            earlier = merged.get(identity_of(entry.finding))
            count = max(entry.count, earlier.count if earlier else 0)
            stands = earlier if earlier and earlier.severity != "warning" else entry.finding
            merged[identity_of(entry.finding)] = replace(stands, count=count)
        return list(merged.values())

    def recording(self) -> Recording | None:
        return next((entry.recording for entry in self._in_order()), None)
