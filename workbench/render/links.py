"""What the JupyterLab extension needs to find a place again: see `extensions/src/records.ts`."""

from __future__ import annotations

import functools
import json
import re
import zlib
from collections.abc import Iterable
from typing import Any

from workbench.record.findings import Finding, Rewrite
from workbench.record.privacy import scrubber
from workbench.record.source import Place
from workbench.render.wording import heading, printable, title

_CELL_LABEL = re.compile(r"In\[(?:(\d{1,9})|\?)\]")
_scrubber = functools.cache(scrubber)


def link_to(place: Place | None) -> str | None:
    """The value of a `data-workbench-place` attribute."""
    return json.dumps(_located(place)) if place and _is_reachable(place) else None


def link_to_fix(rewrite: Rewrite) -> str:
    before, after = rewrite.before, rewrite.after
    return json.dumps({"place": _located(rewrite.place), "before": before, "after": after})


def marks_of(findings: Iterable[Finding]) -> dict[str, Any]:
    """An output's metadata."""
    marks = []
    for finding in findings:
        for item in finding.evidence:
            if item.place and _is_reachable(item.place):
                hover = [f"{heading(finding)}: {title(finding)}"]
                hover += [f"{item.label}: {item.detail}"] if item.detail else []
                hover += [f"Fix: {finding.fix.message}"] if finding.fix and item.is_cause else []
                marks.append(
                    {
                        "place": _located(item.place),
                        "label": item.label,
                        "isCause": item.is_cause,
                        "hover": list(map(printable, hover)),
                    }
                )
    return {"workbench": {"marks": marks}}


def _is_reachable(place: Place) -> bool:
    """A library's files lie outside what Jupyter serves."""
    return place.is_user and 0 < place.line <= len(place.lines)


def _located(place: Place) -> dict[str, Any]:
    text = place.lines[place.line - 1] if _is_reachable(place) else ""
    located: dict[str, Any] = {
        "label": place.label,
        "line": place.line,
        "text": text.rstrip("\r\n"),
    }
    if match := _CELL_LABEL.fullmatch(place.label):
        checksum = zlib.crc32("\n".join(place.lines).encode(errors="replace"))
        return located | {"cell": {"count": match[1] and int(match[1]), "checksum": checksum}}
    return located | {"file": _scrubber()(place.file)}
