"""When checks run, and that none can harm another or stall the loop."""

import gc

import pytest
import torch
from support import findings_of, leaf, train
from torch import nn

import workbench
from workbench import engine
from workbench.analysis.nonfinite import Origins
from workbench.checks import nonfinite
from workbench.checks.check import Check, on
from workbench.common import faults
from workbench.record.findings import Evidence, Finding
from workbench.record.log import Log
from workbench.record.training import Step
from workbench.recorder.mode import recorder_in_use
from workbench.recorder.probes.finiteness import FinitenessProbe
from workbench.recorder.values import ValueReader


def broken(*args, **kwargs):
    raise ZeroDivisionError("planted")


def three_bugs():
    w, v = leaf(), leaf()
    optimizer = torch.optim.SGD([w], lr=0.0)
    for _ in range(2):
        loss = (w * w).sum() + (v * 0).sqrt().sum()
        w.data.add_(1)
        loss.backward()
        optimizer.step()


@pytest.mark.parametrize(
    ("owner", "name"),
    [
        (FinitenessProbe, "after_call"),
        (FinitenessProbe, "node_ended"),
        (FinitenessProbe, "values_fetched"),
        (Origins, "add_gradient"),
        (nonfinite.Nonfinite, "_conclude"),
        (nonfinite, "_explain"),
    ],
)
def test_a_fault_in_one_check_or_its_probe_costs_no_other_finding(owner, name, monkeypatch, capsys):
    assert len(findings_of(three_bugs)) == 3
    monkeypatch.setattr(owner, name, broken)
    kinds = {finding.kind for finding in findings_of(three_bugs)}
    assert kinds >= {"silent-mutation", "stale-gradient"}
    assert "planted" in capsys.readouterr().err
    faults.first_fault = None


@pytest.mark.parametrize(
    ("kind", "reader"), [("nonfinite", "finiteness"), ("silent-mutation", "digest")]
)
def test_ignoring_a_kind_turns_off_its_probe_and_no_other(kind, reader, monkeypatch):
    calls, read = [], getattr(ValueReader, reader)
    monkeypatch.setattr(ValueReader, reader, lambda *args: calls.append(1) or read(*args))
    with workbench.trace() as trace:
        workbench.configure(ignore=[kind])
        three_bugs()
        assert calls == []
        assert len(trace.findings) == 2
        workbench.configure(ignore=[])
        three_bugs()
    assert calls
    assert kind in [finding.kind for finding in trace.findings]


class WithAnUnusedHead(nn.Module):
    def __init__(self):
        super().__init__()
        self.body, self.head, self.unused = (nn.Linear(4, 4) for _ in range(3))

    def forward(self, x):
        return self.head(self.body(x))


def unused_parameter(steps):
    model = WithAnUnusedHead()
    train(lambda: model(torch.ones(4)).sum(), model.parameters(), steps)


def only_the_heads_in_the_optimizer(steps):
    model = WithAnUnusedHead()
    model.load_state_dict(WithAnUnusedHead().state_dict())
    heads = [*model.head.parameters(), *model.unused.parameters()]
    train(lambda: model(torch.ones(4)).sum(), heads, steps)


def averaged_target_in_the_optimizer(steps):
    online, target = nn.Linear(4, 4), nn.Linear(4, 4)
    target.load_state_dict(online.state_dict())

    def loss():
        with torch.no_grad():
            for old, new in zip(target.parameters(), online.parameters(), strict=True):
                old.lerp_(new, 0.1)
            wanted = target(torch.ones(4))
        return (online(torch.zeros(4)) - wanted).pow(2).sum()

    train(loss, [*online.parameters(), *target.parameters()], steps)


def constant_in_the_loss(steps):
    w = leaf()
    train(lambda: (w * w).sum() + 1.0, [w], steps)


def a_view_that_is_kept(steps):
    flat = leaf(8)
    part, optimizer = flat[:4], torch.optim.SGD([flat], lr=0.01, fused=True)
    for _ in range(steps):
        optimizer.zero_grad()
        (part * part).sum().backward()
        optimizer.step()


def under_a_scaler(steps):
    w, scaler = leaf(), torch.amp.GradScaler("cpu")
    optimizer = torch.optim.SGD([w], lr=0.01)
    for _ in range(steps):
        optimizer.zero_grad()
        scaler.scale((w * w).sum()).backward()
        scaler.step(optimizer)
        scaler.update()


def a_policy(steps):
    w = leaf()
    train(lambda: torch.distributions.Categorical(w.softmax(0)).entropy(), [w], steps)


@pytest.mark.parametrize(
    "program",
    [
        a_view_that_is_kept,
        under_a_scaler,
        a_policy,
        unused_parameter,
        only_the_heads_in_the_optimizer,
        averaged_target_in_the_optimizer,
        constant_in_the_loss,
    ],
)
def test_a_correct_loop_is_never_judged_on_more_than_a_few_steps(program, level):
    sizes = []

    def measured(since=0):
        rows = Log.recording(log, since)
        sizes.append(len(rows.op_rows))
        return rows

    with workbench.trace(level) as trace:
        log = recorder_in_use().log
        log.recording = measured
        program(130)
        del log.recording
    assert trace.findings == []
    assert max(sizes, default=0) < len(trace.ops) / 12
    assert len(sizes) <= 10


def test_a_new_check_is_one_class_and_no_wiring(level, monkeypatch):
    class ZeroRate(Check):
        kind = "stale-gradient"

        @on(Step)
        def on_step(self, step):
            if not any(step.rates):
                row = Evidence("stepped", step.place, is_cause=True)
                self.findings.report(
                    (self, step.user_frame), lambda _: Finding(self.kind, "0", (row,))
                )

    def program():
        optimizer = torch.optim.SGD([leaf()], lr=0.0)
        for _ in range(3):
            optimizer.step()

    monkeypatch.setattr(engine, "all_checks", lambda: (ZeroRate,))
    (finding,) = findings_of(program, level)
    assert (finding.cause.source, finding.count) == ("optimizer.step()", 3)


def test_a_recording_stays_as_it_was_while_the_program_runs_on():
    with workbench.trace() as trace:
        loss = (leaf().exp() * 2).sum()
        before = trace._tracing.recording()
        loss.backward()
        del loss
        gc.collect()
        assert all(node.run for node in trace.nodes)
    assert not any(node.run for node in before.nodes.values())
    assert not before.backwards
    assert [saving.until for saving in before.memory.savings] == [None]
