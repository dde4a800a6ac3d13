"""Showing findings wherever the user is."""

from __future__ import annotations

import sys
import uuid
from collections.abc import Iterable
from dataclasses import fields
from typing import Any, Self

from workbench.common.collector import without_gc
from workbench.common.faults import contained
from workbench.common.settings import settings
from workbench.common.shell import running_shell
from workbench.record.findings import Finding
from workbench.record.owners import MemorySnapshot
from workbench.record.recomputed import Live
from workbench.record.stored import Diagnosis, Ranks, Source
from workbench.views.render.graphviz_process import one_process
from workbench.views.render.html import (
    finding_html,
    no_picture_html,
    summary_html,
)
from workbench.views.render.links import marks_of
from workbench.views.render.text import finding_text


class ShownFinding(Finding):
    """A finding that prints and displays as it does under a failing cell."""

    @classmethod
    def of(cls, finding: Finding) -> Self:
        return cls(**{field.name: getattr(finding, field.name) for field in fields(finding)})

    def __repr__(self) -> str:
        return finding_text(self)

    def _repr_html_(self) -> str:
        return finding_html(self)


def print_findings(findings: Iterable[Finding]) -> None:
    for finding in findings:
        print(f"\n{finding_text(finding)}", file=sys.stderr, flush=True)


def bundle_of(findings: list[Finding], summary: str = "") -> dict[str, str]:
    return {
        "text/plain": "\n\n".join(map(finding_text, findings)) or summary,
        "text/html": "\n".join(map(finding_html, findings)) or summary_html(summary),
    }


def show(
    subject: Diagnosis,
    summary: str = "",
    ranks: Ranks | None = None,
    live: Live | None = None,
    source: Source | None = None,
) -> None:
    """With panels in a notebook, as text at an IPython prompt, and on standard error elsewhere.

    `summary` stands in for the findings if there are none. `live` computes values for the panels,
    and they can follow `source` while it records.
    """
    shell = running_shell()
    if shell is None:
        print_findings(subject.findings)
        return
    from IPython.display import display

    findings = subject.findings
    still, widget = "", None
    are_only_notes = bool(findings) and findings[0].severity == "note"
    if settings.panels and not are_only_notes and hasattr(shell, "kernel"):
        with contained(), one_process() as graphviz:
            graphviz.start_early()
            still, widget = _panels_of(subject, ranks, live, source)
    # Two outputs: in one bundle with the widget, the finding would need a kernel to be read.
    bundle = bundle_of(findings, summary)
    bundle["text/html"] += still
    display(bundle, raw=True, metadata=marks_of(findings))  # type: ignore[no-untyped-call]
    if widget:
        display(widget, raw=True)  # type: ignore[no-untyped-call]


@without_gc
def _panels_of(
    subject: Diagnosis, ranks: Ranks | None, live: Live | None, source: Source | None
) -> tuple[str, dict[str, Any] | None]:
    try:
        from workbench.views.panels.editions import Editions
        from workbench.views.panels.explorer import Explorer
        from workbench.views.panels.kept import kept_html
        from workbench.views.panels.still import before_widget_html, still_html
        from workbench.views.panels.widget import Panels
    except ModuleNotFoundError as error:
        return no_picture_html(f"The panels need a package: `pip install {error.name}`."), None
    findings, recording = ranks.subject_of(ranks.first) if ranks else subject
    explorer = Explorer(recording, *findings, live=live)
    if explorer.graphs.foremost is None and not ranks:
        return "", None
    editions = Editions(source, live) if source and source.is_on else None
    name = f"workbench-still-{uuid.uuid4().hex}"
    widget = Panels(explorer, name, ranks, editions)
    still = still_html(explorer)
    with contained():
        still += kept_html(explorer, Diagnosis(findings, recording))
    return before_widget_html(still, name), widget.view_bundle()


def show_owners(snapshot: MemorySnapshot) -> None:
    """In IPython."""
    from IPython.display import display

    from workbench.views.render.memory_tables import OwnersSheet

    sheet = OwnersSheet(snapshot)
    display({"text/plain": repr(sheet), "text/html": sheet._repr_html_()}, raw=True)  # type: ignore[no-untyped-call]


def close_panels() -> None:
    if widgets := sys.modules.get("workbench.views.panels.widget"):
        widgets.retire_all()
