"""Tests mark the lines that a finding should name with comments such as `# @cause`."""

import pytest

import workbench


def finding_of(program, level):
    with pytest.raises(Exception), workbench.trace(level) as trace:  # noqa: B017
        program()
    (finding,) = trace.findings
    return finding


def assert_located(finding, kind, *, node=False, certain=True):
    assert finding.kind == kind, finding
    assert "@cause" in finding.cause.source, finding
    assert finding.certain is certain, finding
    if node:
        assert "@node" in finding.node.place.source, finding


def evidence(finding, label):
    (item,) = [item for item in finding.evidence if item.label == label]
    return item
