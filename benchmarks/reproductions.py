"""Write a reproduction notebook for each buggy program in a folder, and run nbval on them all.

The folder has one subfolder for each kind. Exits 1 unless 90% of the programs that raise are
reproduced, in a median of at most 20 lines, with the same kind and node.
"""

from __future__ import annotations

import argparse
import json
import statistics
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import NamedTuple


class Outcome(NamedTuple):
    program: Path
    raises: bool
    lines: int | None


def first_finding(script: Path, folder: Path, *flags: str | Path) -> tuple[bool, object]:
    report = folder / f"{script.stem}.json"
    command = [sys.executable, "-m", "workbench", "run", "--json", report, *flags, script]
    done = subprocess.run(command, cwd=folder, capture_output=True)
    findings = json.loads(report.read_text("utf-8"))["findings"]
    described = [(f["kind"], f["node"] and f["node"]["name"]) for f in findings]
    return done.returncode != 0, described[:1]


def outcome_of(folder: Path, program: Path) -> Outcome:
    path = folder / f"{program.stem}.ipynb"
    flags = ["--check-gradients"] * (program.parent.name == "wrong-gradient")
    raises, original = first_finding(program, folder, *flags, "--repro", path)
    cells = json.loads(path.read_text("utf-8"))["cells"] if path.exists() else []
    for cell in cells:
        if "reproduction" in cell["metadata"].get("tags", ()):
            script = folder / f"{program.stem}_cell.py"
            script.write_text(cell["source"], "utf-8")
            if first_finding(script, folder, *flags) == (
                "raises-exception" in cell["metadata"]["tags"],
                original,
            ):
                return Outcome(program, raises, len(cell["source"].splitlines()))
    return Outcome(program, raises, None)


def summary(title: str, outcomes: list[Outcome]) -> tuple[float, float]:
    lines = [outcome.lines for outcome in outcomes if outcome.lines]
    median = statistics.median(lines or [0])
    print(
        f"{title}: {len(lines)} of {len(outcomes)}, in a median of {median:g} lines, "
        f"at most {max(lines, default=0)}"
    )
    for outcome in outcomes:
        if outcome.lines is None:
            print(f"  not reproduced: {outcome.program.parent.name}/{outcome.program.name}")
    return len(lines) / len(outcomes) if outcomes else 1, median


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", type=Path)
    parser.add_argument("--jobs", type=int, default=2)
    options = parser.parse_args()
    cases = options.cases.resolve()
    programs = [
        path
        for path in sorted(cases.glob("*/*.py"))
        if path.parent.name != "healthy" and not path.name.endswith(".fixed.py")
    ]
    with tempfile.TemporaryDirectory() as folder, ThreadPoolExecutor(options.jobs) as pool:
        outcomes = list(pool.map(partial(outcome_of, Path(folder)), programs))
        share, median = summary("programs that raise", [each for each in outcomes if each.raises])
        silent = [each for each in outcomes if not each.raises]
        for kind in dict.fromkeys(each.program.parent.name for each in silent):
            summary(kind, [each for each in silent if each.program.parent.name == kind])
        nbval = [sys.executable, "-m", "pytest", "-q", "--nbval", "--nbval-current-env"]
        status = subprocess.run(nbval, cwd=folder).returncode
    return int(share < 0.9 or median > 20 or status != 0)


if __name__ == "__main__":
    sys.exit(main())
