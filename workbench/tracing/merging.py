"""Several ranks' traces as one. Only one rank's records are in memory at a time."""

from __future__ import annotations

import glob
import os
import re
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from workbench.common.ranks import PLACEHOLDER
from workbench.engine import identity_of
from workbench.record.findings import Finding
from workbench.record.recording import Recording
from workbench.record.stored import Diagnosis, Ranks, Stored
from workbench.store.file import load
from workbench.store.redaction import is_redacted, redacted
from workbench.tracing.traces import LoadedTracing, Tracing
from workbench.views.render.wording import ranks_text

_VARIANTS_KEPT = 4
_SEVERITIES = ("error", "warning", "note")


def files_of(paths: Iterable[str | os.PathLike[str]]) -> list[Path]:
    """With `{rank}` in a name standing for any number."""
    files: list[Path] = []
    for path in (os.fspath(each) for each in paths):
        if PLACEHOLDER not in path or os.path.exists(path):
            files.append(Path(path))
            continue
        pieces = os.path.normpath(path).split(PLACEHOLDER)
        exact = re.compile(r"\d+".join(map(re.escape, pieces)))
        found = list(filter(exact.fullmatch, glob.glob("*".join(map(glob.escape, pieces)))))
        if not found:
            raise ValueError(f"no file matches {path!r}")
        files += map(Path, found)
    if not files:
        raise ValueError("there is no file to load")
    return list(dict.fromkeys(files))


@dataclass
class _Common:
    """A finding as the first file with it has it, and the files that have it too."""

    finding: Finding
    files_by_message: dict[str, list[int]] = field(default_factory=dict)
    count: int = 1


class MergedTracing(LoadedTracing):
    """Its records are those of the first rank with the first finding."""

    def __init__(self, files: Sequence[Path], redacts: bool = False) -> None:
        self._redacts, self._is_redacted = redacts, True
        self._files = sorted(files, key=_naturally)
        self._open: tuple[int, LoadedTracing] | None = None
        self._common: dict[Hashable, _Common] = {}
        self._kinds: list[str] = []
        stated = [self._take_in(index) for index in range(len(self._files))]
        self._are_stated = None not in stated and len(set(stated)) == len(stated)
        self._numbers = [
            n if self._are_stated and n is not None else i for i, n in enumerate(stated)
        ]
        self._merged = _telling([self._finished(each) for each in self._common.values()])
        self._lead = self._merged[0].ranks[0] if self._merged else min(self._numbers)
        lead = self.of_rank(self._lead)
        environment = {k: v for k, v in lead.environment().items() if k != "rank"}
        super().__init__(Stored(lead.level, environment, Recording(), (), None))

    def _read(self, path: Path) -> Stored:
        return redacted(load(path)) if self._redacts else load(path)

    def _take_in(self, index: int) -> int | None:
        stored = self._read(self._files[index])
        self._is_redacted &= is_redacted(stored)
        for finding in stored.findings:
            common = self._common.setdefault(identity_of(finding), _Common(finding))
            common.files_by_message.setdefault(finding.message, []).append(index)
            common.count = max(common.count, finding.count)
        self._kinds.append(next((finding.kind for finding in stored.findings), "no findings"))
        return stored.rank

    def _finished(self, common: _Common) -> Finding:
        ranks = {
            message: sorted({self._numbers[index] for index in files})
            for message, files in common.files_by_message.items()
        }
        variants = [f"On {ranks_text(own)}: {text}." for text, own in ranks.items()]
        if len(variants) > _VARIANTS_KEPT:
            variants[_VARIANTS_KEPT:] = ["Other ranks differ in their details too."]
        return replace(
            common.finding,
            ranks=tuple(sorted({rank for own in ranks.values() for rank in own})),
            count=common.count,
            notes=(*(variants if variants[1:] else ()), *common.finding.notes),
        )

    @property
    def rank_numbers(self) -> list[int]:
        return sorted(self._numbers)

    def of_rank(self, rank: int) -> Tracing:
        if rank not in self._numbers:
            return super().of_rank(rank)
        if self._open is None or self._open[0] != rank:
            self._open = None
            self._open = rank, LoadedTracing(self._read(self._files[self._numbers.index(rank)]))
        return self._open[1]

    @property
    def findings(self) -> list[Finding]:
        return list(self._merged)

    @property
    def diagnosis(self) -> Diagnosis | None:
        return self.subject() if self._merged else None

    def recording(self) -> Recording:
        return self.of_rank(self._lead).recording()

    def subject(self) -> Diagnosis:
        return Diagnosis(self.findings, self._subject_of(self._lead).recording)

    def _subject_of(self, rank: int) -> Diagnosis:
        return self.of_rank(rank).subject()

    def ranks(self) -> Ranks:
        labels = dict(sorted(zip(self._numbers, self._kinds, strict=True)))
        return Ranks(labels, self._lead, self._subject_of)

    def redacted(self) -> MergedTracing:
        return self if self._is_redacted else MergedTracing(self._files, redacts=True)

    def stored(self) -> Stored:
        raise ValueError("a file holds one rank, so pick one first: `trace.rank(0).save(path)`")

    def summary(self) -> str:
        kinds = ", ".join(dict.fromkeys(each.kind for each in self._merged)) or "no findings"
        ranks = ranks_text(self.rank_numbers)
        if not self._are_stated:
            ranks += " by the order of the files, which state no distinct ranks"
        elif (size := self.environment().get("ranks")) != str(len(self._numbers)):
            ranks += f" of {size}"
        return f"<Trace, {self.level}: {ranks}, {kinds}>"


def _telling(findings: list[Finding]) -> list[Finding]:
    """Without what a rank only suffered from the bug that another is seen to have."""
    own = {(each.kind, each.severity) for each in findings if not each.follows_a_peer}
    has_an_error = any(severity == "error" for _, severity in own)
    kept = [
        each
        for each in findings
        if not each.follows_a_peer
        or not (has_an_error if each.kind == "op-error" else own & _as_grave_as(each))
    ]
    return sorted(kept, key=lambda each: (each.follows_a_peer, _SEVERITIES.index(each.severity)))


def _as_grave_as(finding: Finding) -> set[tuple[str, str]]:
    return {(finding.kind, "error"), (finding.kind, finding.severity)}


def _naturally(path: Path) -> list[tuple[int, str]]:
    parts = re.split(r"([0-9]+)", str(path))
    return [(int(part), "") if index % 2 else (0, part) for index, part in enumerate(parts)]
