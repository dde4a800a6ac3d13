import subprocess
import sys

import pytest
import torch

import workbench


def bad_view():
    torch.ones(2, 3).t().view(-1)


def test_the_error_passes_through_and_the_finding_is_not_printed(capsys):
    with pytest.raises(RuntimeError, match="view size"), workbench.trace() as trace:
        bad_view()
    (finding,) = trace.findings
    assert (trace.level, finding.kind, finding.severity) == ("full", "noncontiguous-view", "error")
    assert str(finding).startswith(f"error[noncontiguous-view]: {finding.message}")
    assert repr(trace) == "<Trace, full: 2 calls, 0 nodes, noncontiguous-view>"
    assert capsys.readouterr() == ("", "")


def test_expect_shows_the_finding_and_swallows_the_error(capsys):
    with workbench.expect("noncontiguous-view") as trace:
        bad_view()
    assert capsys.readouterr().err.strip() == str(trace.findings[0])


@pytest.mark.parametrize(
    ("block", "says"),
    [
        (lambda: None, "ran with no finding"),
        (bad_view, "got noncontiguous-view"),
        (lambda: 1 / 0, "raised ZeroDivisionError"),
    ],
)
def test_expect_fails_if_the_finding_does_not_come(block, says):
    with pytest.raises(AssertionError, match=says), workbench.expect("inplace-mutation"):
        block()


def test_expect_lets_an_interrupt_through():
    with pytest.raises(KeyboardInterrupt), workbench.expect("op-error"):
        raise KeyboardInterrupt


def test_a_trace_that_is_entered_again_starts_afresh():
    expectation = workbench.expect("noncontiguous-view")
    with expectation:
        bad_view()
    with pytest.raises(AssertionError, match="no finding"), expectation:
        torch.ones(1)
    assert [op.name for op in expectation.ops] == ["ones"]


@pytest.mark.parametrize(
    ("call", "says"),
    [
        (lambda: workbench.trace("lite"), "'light' or 'full', not 'lite'"),
        (lambda: workbench.expect("inplace"), "the kinds are accidental-broadcast, bad-backward"),
        (lambda: workbench.configure(buffer_mb=float("nan")), "1 to 100,000 MB"),
        (lambda: workbench.configure(user_packages=["a.b"]), "top-level import name"),
        (lambda: workbench.configure(panels="no"), "True or False"),
    ],
)
def test_bad_arguments(call, says):
    with pytest.raises(ValueError, match=says):
        call()


def test_importing_workbench_imports_neither_torch_nor_ipython():
    check = "import sys, workbench; print({'torch', 'IPython'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", check], text=True) == "set()\n"


def spoil():
    y = torch.ones(2, requires_grad=True).exp()
    y.data.zero_()
    y.sum().backward()


def test_expecting_a_silent_finding_lets_another_error_through(capsys):
    with workbench.expect("silent-mutation"):
        spoil()
    assert "error[silent-mutation]" in capsys.readouterr().err
    with pytest.raises(KeyError), workbench.expect("silent-mutation"):
        spoil()
        raise KeyError
    with pytest.raises(RuntimeError), workbench.expect("silent-mutation"):
        spoil()
        torch.ones(2) + torch.ones(3)


def test_a_note_is_not_what_expect_waits_for():
    with pytest.raises(AssertionError), workbench.expect("nonfinite") as trace:
        (-torch.ones(1, requires_grad=True)).log().item()
    assert [(f.kind, f.severity) for f in trace.findings] == [("nonfinite", "note")]


def test_ignoring_a_kind_covers_errors_too():
    workbench.configure(ignore=["silent-mutation", "op-error"])
    with pytest.raises(RuntimeError), workbench.trace() as trace:
        spoil()
        torch.ones(2) + torch.ones(3)
    assert trace.findings == []
    with pytest.raises(ValueError, match="unknown kind 'nan'"):
        workbench.configure(ignore="nan")


def test_rows_that_are_equal_are_not_also_unequal(tmp_path):
    with workbench.trace() as trace:
        torch.ones(2, requires_grad=True).exp().sum().backward()
    trace.save(tmp_path / "t.wbtrace")
    first, second = (workbench.load(tmp_path / "t.wbtrace") for _ in range(2))
    rows = [[t.ops[1], t.nodes[1], t.ops[1].outputs[0]] for t in (first, second)]
    assert [(a == b, a != b) for a, b in zip(*rows, strict=True)] == [(True, False)] * 3
    assert first.ops[0] != second.ops[1]
