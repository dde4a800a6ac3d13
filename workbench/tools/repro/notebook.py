"""The cells of a reproduction notebook. The user's text goes only into code and fenced blocks."""

from __future__ import annotations

import re
from dataclasses import replace
from typing import Any

from workbench.record.findings import Finding
from workbench.record.recording import Recording
from workbench.record.stored import Stored
from workbench.tools.repro.assertions import ASSERTED, CHECKED
from workbench.tools.repro.search import Result
from workbench.views.render.text import finding_text
from workbench.views.render.wording import printable, source_of

Cell = dict[str, Any]
FORMAT = 1
_LINES_LISTED = 30
_RANGE = re.compile(r", values -?\d+ to -?\d+")
_LARGEST = re.compile(r"reaches \S+, from at most \S+")
_SAMPLE = re.compile(r"It is -?(nan|inf)\b", re.IGNORECASE)
_SETUP = """%load_ext workbench
%workbench full{flag}

import torch

import workbench

FIXED = False  # Once the bug is mended, True makes this a regression test that expects no finding.
torch.set_default_device(workbench.device())"""
_CHECK = """kinds = [each.kind for each in workbench.last().findings if each.severity != "note"]
if FIXED:
    assert not kinds, f"it is not fixed: {{kinds}}"
else:
    assert {kind!r} in kinds, "the bug no longer reproduces\""""


def notebook_of(shared: Stored, result: Result, with_values: bool) -> dict[str, Any]:
    finding, recording, environment = shared.findings[0], shared.recording, shared.environment
    diagnosis = finding_text(finding if with_values else _without_values(finding))
    facts = "\n".join(f"{name}: {printable(value)}" for name, value in environment.items())
    failure = recording.failure
    error = f"{failure.error_type}: {failure.message}".strip() if failure else ""
    if result.code is None:
        cells = _unreproduced(finding, recording, result.remark)
        body = [
            "No standalone reproduction was found. These are the recorded lines.",
            _fenced(_recorded_lines(recording)),
        ]
    else:
        raises = failure is not None or finding.kind in ASSERTED
        cells = _reproducing(finding, result.code, raises)
        shows = "shows the wrong result" if raises else "has the same bug, and raises nothing,"
        body = [
            f"This {'raises the error' if failure else shows} with only torch installed.",
            _fenced(result.code, "python"),
        ]
    if error:
        body += ["The original error:", _fenced(error if with_values else error.split("\n")[0])]
    body += [
        "The diagnosis, in the original program:",
        _fenced(diagnosis),
        "Environment:",
        _fenced(facts),
    ]
    cells += [
        _markdown(f"## In the original program\n\n{_fenced(diagnosis)}"),
        _markdown(f"## Environment\n\n{_fenced(facts)}"),
        _markdown("## To paste into an issue\n\n" + _fenced("\n\n".join(body), "markdown")),
    ]
    ours = {"format": FORMAT, "kind": finding.kind, "reproduces": result.code is not None}
    return {
        "cells": [{"id": f"cell-{number}", **cell} for number, cell in enumerate(cells)],
        "metadata": {
            "kernelspec": {"display_name": "Python 3", "language": "python", "name": "python3"},
            "workbench": ours | ({"requires": result.requires} if result.requires else {}),
        },
        "nbformat": 4,
        "nbformat_minor": 5,
    }


def _reproducing(finding: Finding, code: str, raises: bool) -> list[Cell]:
    return [
        _markdown(
            f"# Reproduction: `{finding.kind}`\n\nIt was cut down from a recorded run, and checked "
            "in a fresh Python. `pytest --nbval` runs this notebook as a test."
        ),
        _code(_SETUP.format(flag=" --check-gradients" * (finding.kind == CHECKED))),
        _markdown("## The bug\n\nThis cell stands alone: it needs only torch."),
        _code(code.rstrip("\n"), "reproduction", *["raises-exception"] * raises),
        _code(_CHECK.format(kind=finding.kind)),
    ]


def _unreproduced(finding: Finding, recording: Recording, reason: str) -> list[Cell]:
    return [
        _markdown(
            f"# Not reproduced: `{finding.kind}`\n\nThis notebook has no reproduction: {reason}. "
            "It carries the diagnosis and the recorded lines instead."
        ),
        _markdown(f"## The last lines that ran\n\n{_fenced(_recorded_lines(recording))}"),
    ]


def _recorded_lines(recording: Recording) -> str:
    failed = recording.failure.place if recording.failure else None
    lines = {f"{failed}  {source_of(failed)}": None} if failed else {}
    for key in reversed(list(recording.ops)[-100 * _LINES_LISTED :]):
        if (place := recording.ops[key].place) and len(lines) < _LINES_LISTED:
            lines[f"{place}  {source_of(place)}"] = None
    return "\n".join(map(printable, reversed(lines)))


def _without_values(finding: Finding) -> Finding:
    evidence = tuple(
        replace(item, detail=_LARGEST.sub("leaps", _RANGE.sub("", item.detail)))
        for item in finding.evidence
    )
    notes = tuple(note for note in finding.notes if not _SAMPLE.match(note))
    table = None if finding.kind == CHECKED else finding.table
    return replace(finding, evidence=evidence, notes=notes, table=table)


def _fenced(text: str, language: str = "text") -> str:
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall(r"`+", text))])
    return f"{fence}{language}\n{text.rstrip()}\n{fence}"


def _markdown(source: str) -> Cell:
    return {"cell_type": "markdown", "metadata": {}, "source": source}


def _code(source: str, *tags: str) -> Cell:
    metadata = {"tags": list(tags)} if tags else {}
    return {
        "cell_type": "code",
        "execution_count": None,
        "metadata": metadata,
        "outputs": [],
        "source": source,
    }
