"""Showing findings wherever the user is."""

from __future__ import annotations

import sys
from collections.abc import Iterable
from dataclasses import fields

from workbench.record.findings import Finding
from workbench.render.html import finding_html
from workbench.render.text import finding_text


class ShownFinding(Finding):
    """A finding that prints and displays as it does under a failing cell."""

    @classmethod
    def of(cls, finding: Finding) -> ShownFinding:
        return cls(**{field.name: getattr(finding, field.name) for field in fields(finding)})

    def __repr__(self) -> str:
        return finding_text(self)

    def _repr_html_(self) -> str:
        return finding_html(self)


def print_findings(findings: Iterable[Finding]) -> None:
    for finding in findings:
        print(f"\n{finding_text(finding)}", file=sys.stderr, flush=True)


def show_findings(findings: Iterable[Finding]) -> None:
    """As text and HTML under IPython, and on standard error elsewhere."""
    ipython = sys.modules.get("IPython")
    if ipython is None or ipython.get_ipython() is None:
        print_findings(findings)
        return
    from IPython.display import display

    for finding in findings:
        display(ShownFinding.of(finding))  # type: ignore[no-untyped-call]
