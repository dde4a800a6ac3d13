"""What the renderers agree on."""

from __future__ import annotations

import re

from workbench.record.findings import Evidence, Finding
from workbench.record.source import Place

_LONGEST_SOURCE = 100
# Control characters, and the marks that reorder text, would act on a terminal or a browser.
_UNPRINTABLE = re.compile("[\x00-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def printable(text: str) -> str:
    return _UNPRINTABLE.sub(lambda match: ascii(match[0])[1:-1], text.replace("\t", " "))


def heading(finding: Finding) -> str:
    return f"{finding.severity}[{finding.kind}]"


def source_of(place: Place | None) -> str:
    source = place.source if place else ""
    return source if len(source) <= _LONGEST_SOURCE else f"{source[: _LONGEST_SOURCE - 3]}..."


def library_line(item: Evidence) -> Place | None:
    """The library line to show under a row. Torch's own matter only at the cause."""
    library = item.place.library if item.place else None
    return library if library and (item.is_cause or library.package != "torch") else None
