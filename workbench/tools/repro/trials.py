"""Running candidate programs, never in the user's own process."""

from __future__ import annotations

import contextlib
import json
import os
import queue
import re
import subprocess
import sys
import threading
import time
from pathlib import Path
from typing import IO, Any, NamedTuple

from workbench.record.failures import Failure
from workbench.record.findings import Finding
from workbench.store.quotes import ELIDED
from workbench.tools.repro.assertions import ASSERTED, birth_of
from workbench.tools.repro.writing import Script

_PARTICULARS = re.compile(
    r"\[[^\[\]]*\]+|\([^()]*\)|which is output.*?,|\bHint:.*|-?\d[\d.e+]*|cpu|cuda"
)
_SECONDS_TO_VERIFY = 120
_PACKAGE_ROOT = str(Path(__file__).parents[2])


class OutOfTime(Exception):
    pass


class Goal(NamedTuple):
    error: str | None
    """None for a program that runs to its end, and only draws the finding."""
    message: str | None
    """Without its numbers and shapes. None if any will do."""
    kind: str
    node: str | None
    birth: str

    @classmethod
    def of(cls, finding: Finding, failure: Failure | None) -> Goal:
        node = finding.node.name if finding.node else None
        if failure is None:
            error = "AssertionError" if finding.kind in ASSERTED else None
            return cls(error, None, finding.kind, node, birth_of(finding))
        if finding.kind == "checkpoint-mismatch":  # Another call may have raised first.
            return cls("CheckpointError", None, finding.kind, node, "")
        return cls(
            failure.error_type,
            _gist(failure.message),
            finding.kind,
            node,
            birth_of(finding),
        )

    def is_its_error(self, error: str | None, message: str) -> bool:
        # A stand-in takes the place of whatever was elided from the message.
        pattern = ".*".join(map(re.escape, (self.message or ELIDED).split(ELIDED)))
        return error == self.error and re.fullmatch(pattern, _gist(message)) is not None


def _gist(message: str) -> str:
    return _PARTICULARS.sub("", next(iter(message.strip().splitlines()), "")).strip()


def environment_for_children() -> dict[str, str]:
    """They run in a folder of their own, and must find this very workbench."""
    paths = [_PACKAGE_ROOT, *os.environ.get("PYTHONPATH", "").split(os.pathsep)]
    paths = [os.path.abspath(path) for path in paths if path]
    return {**os.environ, "PYTHONPATH": os.pathsep.join(paths), "PYTHONIOENCODING": "utf-8"}


class Trials:
    def __init__(self, goal: Goal, folder: Path, seconds: float) -> None:
        self._goal, self._folder = goal, folder
        self._deadline = time.monotonic() + seconds
        self._oddities: set[str] | None = None
        """Of the last program that reproduced. Shrinking may not add to them."""
        self._verdicts: dict[str, bool] = {}
        self._worker: subprocess.Popen[str] | None = None
        self._replies: queue.Queue[str] = queue.Queue()

    def __len__(self) -> int:
        return len(self._verdicts)

    def reproduces(self, source: Script) -> bool:
        """Raises OutOfTime."""
        if time.monotonic() > self._deadline:
            raise OutOfTime
        if source.text not in self._verdicts:
            goal, outcome = self._goal, self._outcome_of(source.text)
            self._verdicts[source.text] = bool(
                outcome
                and goal.is_its_error(outcome["error"], outcome["message"])
                and outcome["kind"] == goal.kind
                and outcome["birth"] == goal.birth
                and (self._oddities is None or self._oddities.issuperset(outcome["oddities"]))
                and goal.node in (None, outcome["node"])
                and (not source.cause_lines or outcome["cause_line"] in source.cause_lines)
            )
            if self._verdicts[source.text]:
                self._oddities = set(outcome["oddities"])
        return self._verdicts[source.text]

    def _outcome_of(self, text: str) -> Any:
        """None if the program took the worker down with it."""
        worker = self._worker = self._worker or self._started()
        assert worker.stdin is not None
        with contextlib.suppress(BrokenPipeError):
            print(json.dumps(text), file=worker.stdin, flush=True)
        try:
            reply = self._replies.get(timeout=max(self._deadline - time.monotonic(), 0))
        except queue.Empty:
            raise OutOfTime from None
        if not reply:
            self.close()
        return json.loads(reply or "null")

    def _started(self) -> subprocess.Popen[str]:
        worker = subprocess.Popen(
            [sys.executable, "-m", "workbench.frontends.repro_worker", self._goal.kind],
            cwd=self._folder,
            env=environment_for_children(),
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            text=True,
        )
        self._replies = queue.Queue()
        threading.Thread(target=_relay, args=(worker.stdout, self._replies), daemon=True).start()
        return worker

    def close(self) -> None:
        worker, self._worker = self._worker, None
        if worker is not None and worker.stdin is not None:
            worker.kill()
            worker.wait()
            with contextlib.suppress(BrokenPipeError):
                worker.stdin.close()

    def fails_on_its_own(self, text: str) -> bool:
        """In a fresh Python, with no tracer. One that should not raise has to run to its end."""
        (self._folder / "reproduction.py").write_text(text, encoding="utf-8")
        try:
            done = subprocess.run(
                [sys.executable, "-c", _ON_ITS_OWN],
                cwd=self._folder,
                env=environment_for_children(),
                capture_output=True,
                encoding="utf-8",
                timeout=_SECONDS_TO_VERIFY,
            )
            return self._goal.is_its_error(*json.loads(done.stdout.splitlines()[-1]))
        except (subprocess.TimeoutExpired, IndexError, ValueError, TypeError):
            return False


_ON_ITS_OWN = """
import json, runpy, sys
sys.modules["workbench"] = None
try:
    runpy.run_path("reproduction.py")
except Exception as error:
    print("\\n" + json.dumps([type(error).__name__, str(error)]))
else:
    print("\\n" + json.dumps([None, ""]))
"""


def _relay(stream: IO[str], replies: queue.Queue[str]) -> None:
    with stream:
        for line in stream:
            replies.put(line)
    replies.put("")
