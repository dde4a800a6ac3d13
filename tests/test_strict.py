"""Strict mode stops a broken program early, and never a correct one."""

import inspect
import subprocess
import sys

import pytest
import torch
from support import leaf

import workbench
from workbench import engine
from workbench.engine import Standing, all_checks


@pytest.fixture(autouse=True)
def _strict(_clean_slate, monkeypatch):
    workbench.configure(strict=True)
    # Only the counts are left to decide, so no test depends on the machine's speed.
    monkeypatch.setattr(engine, "_LIKELY_SECONDS", 0)


def never_clears(done, steps=50):
    w = leaf()
    optimizer = torch.optim.SGD([w], lr=0.1)
    for step in range(steps):
        (w * w).sum().backward()
        optimizer.step()
        done.append(step)


def second_optimizer(steps_at, steps):
    a, b = leaf(), leaf()
    first, second = torch.optim.SGD([a], lr=0.01), torch.optim.SGD([b], lr=0.01)
    for step in range(steps):
        (a * b).sum().backward()
        first.step()
        first.zero_grad()
        if steps_at(step):
            second.step()
            second.zero_grad()
        yield step


def gated(opens_at, steps):
    w = leaf()
    optimizer = torch.optim.SGD([w], lr=0.01)
    for step in range(steps):
        optimizer.zero_grad()
        (w * torch.tensor(float(step >= opens_at))).sum().backward()
        optimizer.step()
        yield step


def test_it_stops_at_the_step_and_the_error_tells_the_fix(level):
    done = []
    stops = pytest.raises(workbench.StrictError, match=r"^stale-gradient at ")
    with stops as raised, workbench.trace(level) as t:
        never_clears(done)
    assert len(done) < 5 and [finding.kind for finding in t.findings] == ["stale-gradient"]
    assert "Fix:" in raised.value.__notes__[0]


def test_a_nan_stops_it_before_the_weights_are_ruined():
    w = torch.zeros(2, requires_grad=True)
    optimizer = torch.optim.SGD([w], lr=0.1)
    with pytest.raises(workbench.StrictError, match=r"^nonfinite"), workbench.trace() as t:
        w.sqrt().sum().backward()
        optimizer.step()
    assert w.isfinite().all() and [finding.kind for finding in t.findings] == ["nonfinite"]


def test_a_loop_that_swallows_errors_is_ended():
    w = torch.zeros(2, requires_grad=True)
    with pytest.raises(SystemExit, match="ran on"), workbench.trace():
        for _ in range(3):
            try:
                w.sqrt().sum().backward()
            except Exception:
                continue


@pytest.mark.parametrize(
    "program",
    [
        lambda: second_optimizer(lambda step: step % 128 == 127, 130),
        lambda: second_optimizer(lambda step: step >= 300, 302),
        lambda: gated(300, 302),
    ],
    ids=["long accumulation", "late optimizer", "zero gate"],
)
def test_a_warning_that_is_withdrawn_stops_nothing(program):
    with workbench.trace() as t:
        for step in program():
            if step == 100:
                assert t.findings and not t._tracing.findings_so_far(Standing.LIKELY)
    assert t.findings == []


def test_one_that_lasts_is_shown_and_later_stops_the_run(monkeypatch):
    monkeypatch.setattr(engine, "_LIKELY_COUNT", 10)
    monkeypatch.setattr(engine, "_SETTLED_COUNT", 20)
    likely = []
    with pytest.raises(workbench.StrictError, match=r"^zero-gradient"), workbench.trace() as t:
        for _ in gated(100, 100):
            likely.append(bool(t._tracing.engine.findings(Standing.LIKELY)))
    assert (likely.count(False), likely.count(True)) == (11, 10)


def test_one_that_has_not_settled_fails_the_block_at_its_end():
    with pytest.raises(workbench.StrictError, match=r"^zero-gradient"), workbench.trace():
        done = list(gated(100, 10))
    assert len(done) == 10


def test_what_is_expected_or_ignored_stops_nothing():
    done = []
    with workbench.trace(), workbench.expect("stale-gradient"):
        never_clears(done, 5)
    workbench.configure(ignore=["stale-gradient"])
    with workbench.trace():
        never_clears(done, 5)
    assert len(done) == 10


def test_the_setting_takes_only_true_or_false():
    with pytest.raises(ValueError, match="strict takes True or False"):
        workbench.configure(strict="no")


def test_a_check_that_withdraws_says_so():
    """One withdraws a finding only to put a better one in its place."""
    withdraw = {check for check in all_checks() if _withdraws(check)}
    provisional = {
        check for check in all_checks() if check.is_provisional or "may_withdraw" in vars(check)
    }
    assert {check.__name__ for check in withdraw ^ provisional} == {"SilentMutation"}


def _withdraws(check):
    return "findings.withdraw(" in inspect.getsource(sys.modules[check.__module__])


TESTS = """\
import unittest, torch, workbench

def train(steps, clears=True, lr=0.1):
    w = torch.ones(2, requires_grad=True)
    optimizer = torch.optim.SGD([w], lr=lr)
    for _ in range(steps):
        if clears:
            optimizer.zero_grad()
        (w * w).sum().backward()
        optimizer.step()

def test_correct():
    train(5)

def test_expected():
    with workbench.expect("stale-gradient"):
        train(5, clears=False)

def test_stopped():
    train(10**9, clears=False)

def test_at_the_end():
    train(5, lr=0)

class Case(unittest.TestCase):
    def test_stopped(self):
        train(10**9, clears=False)

    def test_at_the_end(self):
        train(5, lr=0)
"""


def test_under_pytest(tmp_path):
    (tmp_path / "test_training.py").write_text(TESTS)
    command = [sys.executable, "-m", "pytest", "--workbench-strict"]
    output = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True).stdout
    assert "4 failed, 2 passed in" in output, output
    assert output.count("[stale-gradient]") == output.count("[unapplied-gradient]") == 2
