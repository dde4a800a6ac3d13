"""Frames whose description cannot ride in `f_trace`: under a debugger, and those of generators."""

import sys

import pytest
import torch
from support import findings_of, leaf, tracing_with
from torch import nn

import workbench
from workbench.common.frame_table import FrameTable


def into_every_frame(*_):
    return into_every_frame


def into_no_frame(*_):
    return None


@pytest.fixture(params=[into_every_frame, into_no_frame])
def tracer(request):
    return request.param


def recursive(x, depth):
    return recursive(x.sin(), depth - 1).cos() if depth else x


def runs_of_functions(level):
    """For each op and each of its callers, the first op that was made in the same frame."""
    model, first = nn.Sequential(nn.Linear(2, 2), nn.Tanh()), {}
    with workbench.trace(level) as trace:
        for _ in range(3):
            recursive(model(model(torch.ones(2))), 2).sum().backward()
    return [
        [first.setdefault(frame, index) for frame, _ in op.frame.outwards(op.offset)]
        for index, op in enumerate(trace.ops)
    ]


def test_calls_share_the_same_frames(tracer, level):
    plain = runs_of_functions(level)
    with tracing_with(tracer):
        assert runs_of_functions(level) == plain


def test_pairs_that_are_meant_draw_no_alarm(tracer, level):
    def program():
        for _ in range(2):
            points = (leaf(6, 1) * torch.randn(3)).unsqueeze(1)
            (points - torch.randn(6, 3)).square().sum(-1).mean().backward()

    with tracing_with(tracer):
        assert findings_of(program, level) == []


def test_an_update_by_hand_is_one_step(tracer, level):
    model = nn.Linear(2, 2)
    with tracing_with(tracer), workbench.trace(level) as trace:
        for _ in range(3):
            model.zero_grad()
            model(torch.ones(2)).sum().backward()
            with torch.no_grad():
                for parameter in model.parameters():
                    parameter -= 0.1 * parameter.grad
    assert [len(step.applied) for step in trace._tracing.recording().steps] == [2, 2, 2]


def in_a_generator(model):
    for _ in range(3):
        model.zero_grad()
        points = (model(torch.randn(6, 2)) * torch.randn(3)).unsqueeze(1)
        (points - torch.randn(6, 3)).square().sum(-1).mean().backward()
        with torch.no_grad():
            for parameter in model.parameters():
                parameter -= 0.01 * parameter.grad
        yield


def test_a_loop_in_a_generator_is_as_any_other(level):
    with workbench.trace(level) as trace:
        list(in_a_generator(nn.Linear(2, 1)))
    assert trace.findings == []
    assert [len(step.applied) for step in trace._tracing.recording().steps] == [2, 2, 2]


def test_a_generator_has_the_caller_that_resumed_it(level):
    def ones():
        while True:
            yield torch.ones(1)

    def advance(generator):
        return next(generator)  # @inner

    with workbench.trace(level) as trace:
        generator = ones()
        next(generator)  # @first
        advance(generator)
        next(generator)  # @last
    marks = [op.stack[-2].source.partition("# ")[2] for op in trace.ops]
    assert marks == ["@first", "@inner", "@last"]


def test_the_debugger_still_gets_each_line_of_a_marked_frame():
    seen, table = [], FrameTable()

    def debugger(frame, event, _):
        if frame.f_code is program.__code__ and event == "line":
            seen.append((frame.f_lineno - frame.f_code.co_firstlineno, frame.f_trace_lines))
        return debugger

    def program():
        table.set(sys._getframe(), "own")
        found = table.get(sys._getframe())
        return found  # noqa: RET504

    with tracing_with(debugger):
        assert program() == "own"
    assert seen == [(1, True), (2, True), (3, True)]


def test_the_table_stays_small_and_keeps_what_is_running():
    table, finished = FrameTable(), []

    def call():
        finished.append(sys._getframe())  # So that each has an address of its own.
        assert table.get(finished[-1]) is None
        table.set(finished[-1], "inner")

    table.set(sys._getframe(), "outer")
    for _ in range(10_000):
        call()
    assert table.get(sys._getframe()) == "outer"
    assert len(table.by_address) < 3000
    finished.clear()


def test_a_generator_is_not_taken_for_a_dead_frame_at_its_address(level):
    def plain():
        torch.zeros(1)

    def generator():
        yield torch.ones(1), torch.ones(1)

    with workbench.trace(level) as trace:
        for _ in range(20):
            with tracing_with(into_no_frame):
                plain()
            list(generator())
    assert {op.place.function for op in trace.ops if op.name == "ones"} == {"generator"}


def test_one_table_does_not_go_by_the_mark_of_another():
    first, second = FrameTable(), FrameTable()
    first.by_address[id(sys._getframe())] = "of a dead frame"
    second.set(sys._getframe(), "own")
    assert (first.get(sys._getframe()), second.get(sys._getframe())) == (None, "own")
