"""Writing a reproduction notebook, for the three ways in."""

from __future__ import annotations

import json
import math
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from workbench.common.settings import check_time_limit
from workbench.record.stored import Stored
from workbench.store.output import check_output, write_output
from workbench.store.privacy import check_whole_source, scrubbed_json, scrubber
from workbench.store.redaction import redacted
from workbench.store.sorts import REPRODUCTION, digest_of
from workbench.tools.repro.notebook import notebook_of
from workbench.tools.repro.search import Result, reproduce
from workbench.tools.repro.trials import environment_for_children
from workbench.torchapi.devices import DEVICE_VARIABLE
from workbench.tracing.traces import LoadedTracing, Tracing

_SECONDS_BETWEEN_REPORTS = 2


@dataclass(frozen=True, repr=False)
class Reproduction:
    path: Path
    code: str | None
    """The cell that reproduces the finding, or None."""
    _remark: str

    def __repr__(self) -> str:
        if self.code is None:
            return (
                f"workbench: not reproduced: {self._remark}. {self.path} has the diagnosis and the "
                "recorded lines."
            )
        count = sum(bool(line.strip()) for line in self.code.splitlines())
        remark = f"; {self._remark}" * bool(self._remark)
        return f"workbench: {self.path} reproduces it in {count} lines{remark}."


def write_reproduction(
    tracing: Tracing, path: Path, seconds: float, with_values: bool, whole_source: bool
) -> Reproduction:
    check_time_limit(seconds)
    check_whole_source(whole_source)
    if not isinstance(with_values, bool):
        raise ValueError(f"values takes True or False, not {with_values!r}")
    if isinstance(tracing, LoadedTracing):
        raise ValueError("a loaded trace gives no reproduction, since that would run its code")
    if path.suffix != ".ipynb":
        raise ValueError(f"a notebook's name ends in .ipynb, and {str(path)!r} does not")
    path = tracing.output_path(path)
    check_output(path, REPRODUCTION)
    findings, recording = tracing.subject()
    if not findings:
        raise ValueError("there is no finding to reproduce")
    shared = Stored(tracing.level, tracing.environment(), recording, findings[:1], None)
    shared = shared if whole_source else redacted(shared)
    progress = _Progress()
    try:
        result = reproduce(recording, findings[0], shared, seconds, with_values, progress)
        notebook = notebook_of(shared, result, with_values)
        if result.code is not None:
            progress("executing the notebook")
            if executed := _executed(notebook, result.requires or "cpu"):
                notebook = executed
            else:
                result = Result(
                    None, "the program that was found did not do the same in a notebook"
                )
                notebook = notebook_of(shared, result, with_values)
    finally:
        progress.close()
    notebook = json.loads(scrubbed_json(notebook, scrubber()))
    notebook["metadata"]["workbench"]["digest"] = digest_of(notebook)
    write_output(path, REPRODUCTION, (json.dumps(notebook, indent=1) + "\n").encode())
    return Reproduction(path, result.code, result.remark)


def _executed(notebook: dict[str, Any], device: str) -> Any:
    """In a process of its own, since the caller may be a kernel with its event loop running."""
    with tempfile.TemporaryDirectory(prefix="workbench-") as folder:
        # Without the user's own IPython profile and its startup files.
        settings = {DEVICE_VARIABLE: device, "IPYTHONDIR": folder}
        done = subprocess.run(
            [sys.executable, "-m", "workbench.tools.repro.execution"],
            cwd=folder,
            env=environment_for_children() | settings,
            input=json.dumps(notebook).encode(),
            capture_output=True,
        )
        return None if done.returncode else json.loads(Path(folder, "executed.json").read_bytes())


class _Progress:
    """One line that is overwritten, or where that cannot be, a line now and then."""

    def __init__(self) -> None:
        self._rewrites = sys.stderr.isatty() or "ipykernel" in sys.modules
        self._shown_at, self._width = -math.inf, 0

    def __call__(self, text: str) -> None:
        interval = _SECONDS_BETWEEN_REPORTS / (10 if self._rewrites else 1)
        if "tried" in text and time.monotonic() - self._shown_at < interval:
            return
        line, self._shown_at = f"workbench: {text}", time.monotonic()
        self._width = max(self._width, len(line))
        shown = f"\r{line:{self._width}}" if self._rewrites else f"{line}\n"
        print(shown, end="", file=sys.stderr, flush=True)

    def close(self) -> None:
        if self._rewrites and self._width:
            print(f"\r{'':{self._width}}\r", end="", file=sys.stderr, flush=True)
