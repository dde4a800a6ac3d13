"""`pytest --nbval` for notebooks with our metadata, and `pytest --workbench` for other tests."""

from __future__ import annotations

import os
import re
from collections.abc import Generator, Mapping
from typing import Any

import pytest

from workbench import api
from workbench.capture.devices import DEVICE_VARIABLE, chosen_device
from workbench.testing.outputs import NOT_COMPARED, sanitised

_FIXED = re.compile(r"^FIXED\s*=\s*True\b", re.MULTILINE)
_FINDINGS = pytest.StashKey[str]()


def pytest_addoption(parser: pytest.Parser) -> None:
    group = parser.getgroup("workbench")
    group.addoption(
        "--workbench", action="store_true", help="add the diagnosis to each failing test"
    )
    group.addoption(
        "--workbench-device",
        metavar="DEVICE",
        help="what workbench.device() gives, such as cuda; the run fails if it is not there",
    )


def pytest_configure(config: pytest.Config) -> None:
    if wanted := config.getoption("workbench_device"):
        try:
            chosen_device(wanted)
        except RuntimeError as problem:
            raise pytest.UsageError(f"--workbench-device: {problem}") from None
        # Kernels inherit it.
        patch = pytest.MonkeyPatch()
        patch.setenv(DEVICE_VARIABLE, wanted)
        config.add_cleanup(patch.undo)


def _is_cell(item: pytest.Item) -> bool:
    return type(item).__module__.startswith("nbval.")


def _metadata_of(item: Any) -> Mapping[str, Any] | None:
    metadata = item.parent.nb.metadata.get("workbench") if _is_cell(item) else None
    return metadata if isinstance(metadata, Mapping) else None


def pytest_itemcollected(item: Any) -> None:
    metadata = _metadata_of(item)
    if metadata is None:
        return
    notebook = item.parent
    users_own = item.sanitize
    item.sanitize = lambda output: sanitised(users_own(output))
    if item.cell_num == 0:
        notebook.skip_compare += NOT_COMPARED
    if any(_FIXED.search(cell.source) for cell in notebook.nb.cells if cell.cell_type == "code"):
        # The stored outputs are the bug's.
        item.options["check"] = False
        if "reproduction" in item.cell.metadata.get("tags", ()):
            item.options["check_exception"] = False
    if reason := _reason_to_skip(metadata.get("requires")):
        item.add_marker(pytest.mark.skip(reason=reason))


def _reason_to_skip(required: object) -> str | None:
    if not required:
        return None
    found = chosen_device(os.environ.get(DEVICE_VARIABLE)).type
    return (
        None
        if found == required
        else f"this notebook requires {required}, and the device is {found}"
    )


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call(item: Any) -> Generator[None, None, None]:
    __tracebackhide__ = True
    if (
        _metadata_of(item) is not None
        and item.cell.source.strip()
        and not item.cell.execution_count
    ):
        item.raise_cell_error("This cell was never executed: run the notebook and save it")
    if _is_cell(item) or not item.config.getoption("workbench"):
        return (yield)
    trace = api.trace()
    try:
        with trace:
            return (yield)
    except BaseException:
        item.stash[_FINDINGS] = "\n\n".join(map(repr, trace.findings))
        raise


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(
    item: pytest.Item,
) -> Generator[None, pytest.TestReport, pytest.TestReport]:
    report = yield
    findings = item.stash.get(_FINDINGS, "")
    if findings and report.when == "call" and report.failed:
        add_section = getattr(report.longrepr, "addsection", None)
        if add_section:
            add_section("workbench", findings)
        else:
            report.sections.append(("workbench", findings))
    return report
