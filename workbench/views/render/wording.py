"""What the renderers agree on."""

from __future__ import annotations

import itertools
import re
import textwrap
from collections.abc import Iterator, Sequence
from difflib import SequenceMatcher

from workbench.record.findings import Evidence, Finding, Rewrite
from workbench.record.source import Place
from workbench.views.explore.life import Happening
from workbench.views.explore.scene import Badge

_LONGEST_SOURCE = 100
_SIGNS = {
    "broken": "\N{MULTIPLICATION X} ",
    "cause": "\N{BLACK RIGHT-POINTING SMALL TRIANGLE} ",
    "note": "",
    "start": "",
}
# Control characters, and the marks that reorder text, would act on a terminal or a browser.
_UNPRINTABLE = re.compile("[\x00-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff\ufffe\uffff]")


def printable(text: str) -> str:
    if text.isprintable():
        return text
    return _UNPRINTABLE.sub(lambda match: ascii(match[0])[1:-1], text.replace("\t", " "))


def heading(finding: Finding) -> str:
    return f"{finding.severity}[{finding.kind}]"


def title(finding: Finding) -> str:
    facts = [ranks_text(finding.ranks), f"{finding.count:,} times" * (finding.count > 1)]
    return (
        f"{finding.message} ({'; '.join(filter(None, facts))})" if any(facts) else finding.message
    )


def ranks_text(ranks: Sequence[int]) -> str:
    """`ranks 0-3, 7`, of numbers in order."""
    groups = itertools.groupby(enumerate(ranks), key=lambda pair: pair[1] - pair[0])
    runs = [[rank for _, rank in group] for _, group in groups]
    text = ", ".join(f"{run[0]}-{run[-1]}" if run[1:] else str(run[0]) for run in runs)
    return f"rank{'s' * (len(ranks) > 1)} {text}" if ranks else ""


def diff_of(rewrite: Rewrite) -> Iterator[tuple[str, str]]:
    """Each sign, and its line as it is shown. Of the lines that stay, those beside a change."""
    lines = textwrap.dedent(f"{rewrite.before}\n{rewrite.after}").split("\n")
    label, first, count = rewrite.place.label, rewrite.place.line, rewrite.before.count("\n") + 1
    old, new, width = lines[:count], lines[count:], len(str(first + count - 1))
    for tag, start, end, new_start, new_end in SequenceMatcher(None, old, new).get_opcodes():
        if tag == "equal":
            rows = [(" ", index, old[index]) for index in sorted({start, end - 1})]
        else:
            rows = [("-", index, old[index]) for index in range(start, end)]
            rows += [("+", min(start, count - 1), line) for line in new[new_start:new_end]]
        for sign, index, line in rows:
            yield sign, f"{label}:{first + index:<{width}} {sign} {line}"


def effect_of(rewrite: Rewrite) -> str:
    return rewrite.effect and f"This edit {rewrite.effect}."


def source_of(place: Place | None) -> str:
    return shortened(place.source if place else "", _LONGEST_SOURCE)


def shortened(text: str, most: int) -> str:
    return text if len(text) <= most else f"{text[: most - 3]}..."


def library_line(item: Evidence) -> Place | None:
    """The library line to show under a row. Torch's own matter only at the cause."""
    library = item.place.library if item.place else None
    return library if library and (item.is_cause or library.package != "torch") else None


def badge_text(badge: Badge) -> str:
    """With a sign, so that colour is not the only signal."""
    return _SIGNS[badge.tone] + badge.text


def versions_text(happening: Happening) -> str:
    if happening.version is None:
        return ""
    if happening.new_version is None:
        return f"v{happening.version}"
    link = ", found " if happening.kind == "needed" else "\N{RIGHTWARDS ARROW}"
    return f"v{happening.version}{link}v{happening.new_version}"
