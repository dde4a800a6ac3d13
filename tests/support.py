"""Tests mark the lines that a finding should name with comments such as `# @cause`."""

import contextlib
import os
import sys
from unittest import mock

import pytest
import torch

import workbench
from workbench.views.panels.explorer import Explorer


def finding_of(program, level):
    with pytest.raises(Exception), workbench.trace(level) as trace:  # noqa: B017
        program()
    (finding,) = trace.findings
    return finding


def both_ways(program, level, is_healthy=False):
    """What it returns untraced, and traced."""
    results, trace = [], workbench.trace(level)
    for context in (contextlib.nullcontext(), trace):
        torch.manual_seed(0)
        with context:
            results.append(program())
    assert not (is_healthy and trace.findings), trace.findings
    return results


@contextlib.contextmanager
def tracing_with(function):
    """As a debugger does. A coverage tool gets its place back afterwards."""
    previous = sys.gettrace()
    sys.settrace(function)
    try:
        yield
    finally:
        sys.settrace(previous)


def op_at(trace, mark):
    return [op for op in trace.ops if mark in op.place.source and not op.is_in_backward][-1]


def fingerprint(value):
    if isinstance(value, torch.Tensor):
        version = None if value.is_inference() else value._version
        if value.is_nested:
            return fingerprint(value.unbind())
        if value.layout != torch.strided:
            return fingerprint(value.to_dense())
        values = None if value.is_meta else value.tolist()
        return type(value), value.dtype, value.shape, value.stride(), version, values
    return [fingerprint(item) for item in value] if isinstance(value, (list, tuple)) else value


def explorer_of(program, level="full"):
    """The program may fail in torch, or not at all."""
    with contextlib.suppress(RuntimeError), workbench.trace(level) as trace:
        kept = program()  # noqa: F841  Its models give the tensors their names.
    findings, recording = trace._tracing.subject()
    return Explorer(recording, next(iter(findings), None))


def assert_located(finding, kind, *, node=False, certain=True):
    assert finding.kind == kind, finding
    assert "@cause" in finding.cause.source, finding
    assert finding.certain is certain, finding
    if node:
        assert "@node" in finding.node.place.source, finding


def evidence(finding, label):
    (item,) = [item for item in finding.evidence if item.label == label]
    return item


def findings_of(program, level="full", **options):
    """Of a program that does not fail."""
    with workbench.trace(level, **options) as trace:
        program()
    return trace.findings


def silent_finding_of(program, level="full", **options):
    findings = findings_of(program, level, **options)
    assert len(findings) == 1, findings
    return findings[0]


def train(loss_of, parameters, steps=2):
    optimizer = torch.optim.SGD(parameters, lr=0.01)
    for _ in range(steps):
        optimizer.zero_grad()
        loss_of().backward()
        optimizer.step()


def leaf(*shape):
    return torch.randn(shape or (4,), requires_grad=True)


def collected():
    """A list, and a decorator that adds to it."""
    programs = []

    def collect(program):
        programs.append(pytest.param(program, id=program.__name__))
        return program

    return programs, collect


def save_ranks(folder, programs):
    """As the ranks of one job would, each as `trace-<rank>.wbtrace`. Gives the pattern."""
    pattern = folder / "trace-{rank}.wbtrace"
    for rank, program in enumerate(programs):
        with (
            mock.patch.dict(os.environ, RANK=str(rank), WORLD_SIZE=str(len(programs))),
            contextlib.suppress(RuntimeError),
            workbench.trace(save=pattern, whole_source=True),
        ):
            program()
    return pattern


def a_stale_result():
    y = leaf().exp()
    y += 1  # @cause
    y.sum().backward()


def in_forward(scores, is_bad):
    return (scores.abs() + (-99.0 if is_bad else 1.0)).log()  # @cause


def in_backward(scores, is_bad):
    return (scores.square() * (not is_bad) + (not is_bad)).sqrt()  # @cause


def a_healthy_step():
    leaf().tanh().sum().backward()


class Loop:
    """A small regression, with the parts of a training step as methods."""

    def __init__(self, model=None, parameters=None, optimizer=torch.optim.SGD, **options):
        self.model = model or torch.nn.Sequential(
            torch.nn.Linear(4, 4), torch.nn.Tanh(), torch.nn.Linear(4, 2)
        )
        self.x, self.y = torch.randn(8, 4), torch.randn(8, 2)
        self.optimizer = optimizer(parameters or self.model.parameters(), **{"lr": 0.1} | options)

    def loss(self):
        return torch.nn.functional.mse_loss(self.model(self.x).float(), self.y)

    def run(self, steps=6):
        for _ in range(steps):
            self.model.zero_grad()
            self.loss().backward()
            self.optimizer.step()
        return self


def weights_after(program):
    torch.manual_seed(0)
    return [parameter.tolist() for parameter in program().parameters()]
