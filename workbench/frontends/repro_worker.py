"""Run as a subprocess: traces each program that it is sent, and says how it ended."""

from __future__ import annotations

import importlib
import itertools
import json
import os
import sys
import warnings
from pathlib import Path
from typing import Any

from workbench.api import Trace, trace
from workbench.tools.repro.assertions import CHECKED, birth_of


def outcome_of(source: str, path: Path, kind: str = "") -> dict[str, Any]:
    """`kind` is the one that is sought."""
    torch = importlib.import_module("torch")
    torch.set_grad_enabled(True)
    path.write_text(source, encoding="utf-8")
    traced, error, message = trace(check_gradients=kind == CHECKED), None, ""
    try:
        with traced:
            exec(compile(source, str(path), "exec"), {"__name__": "reproduction"})
    except Exception as raised:
        error, message = type(raised).__name__, str(raised)
    finding = next((each for each in traced.findings if each.severity != "note"), None)
    return {
        "error": error,
        "message": message,
        "kind": finding and finding.kind,
        "node": finding and finding.node and finding.node.name,
        "birth": finding and birth_of(finding),
        "oddities": _oddities(traced),
        "cause_line": finding and finding.cause and finding.cause.line,
    }


def _oddities(traced: Trace) -> list[str]:
    """What would leave a program senseless, or still broken once its bug is mended."""
    failure = traced._tracing.subject().recording.failure
    shapes = [(t.shape or ())[::-1] for t in failure.op.inputs] if failure and failure.op else []
    sizes = (set(own) - {1} for own in itertools.zip_longest(*shapes, fillvalue=1))
    found = {
        "an empty tensor": any(0 in (t.shape or ()) for op in traced.ops for t in op.outputs),
        "operands that do not broadcast": any(len(own) > 1 for own in sizes),
    }
    return [name for name, is_so in found.items() if is_so]


def main() -> None:
    # The programs may print.
    replies = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)
    warnings.simplefilter("ignore")
    for number, line in enumerate(sys.stdin):
        print(
            json.dumps(outcome_of(json.loads(line), Path(f"trial{number}.py"), sys.argv[1])),
            file=replies,
            flush=True,
        )


if __name__ == "__main__":
    main()
