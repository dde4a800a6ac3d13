"""Ctrl-C at each moment at which Python can raise it: entering a function, or leaving a builtin."""

import gc
import itertools
import sys

import pytest
import torch
from support import a_stale_result, assert_located, finding_of

import workbench
from workbench.torchapi import module_calls


def interrupted(program, moment):
    """False once the program is over before that moment."""
    events = itertools.count()

    def interrupt(_frame, event, _argument):
        if event in ("call", "c_return") and next(events) == moment:
            raise KeyboardInterrupt

    try:
        sys.setprofile(interrupt)
        program()
    except (KeyboardInterrupt, RuntimeError):
        pass
    finally:
        sys.setprofile(None)
    return next(events) > moment


def a_step():
    (torch.ones(2, requires_grad=True) * 2).sum().backward()


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
@pytest.mark.parametrize("program", [a_step, a_stale_result])
def test_no_interrupt_leaves_anything_behind(program, level, monkeypatch):
    # Each of these thousands of traces would name the tensors of every earlier test's models.
    monkeypatch.setattr(module_calls, "_outermost", {})
    engine = torch.autograd._engine_run_backward
    for moment in itertools.count():
        with workbench.trace(level):
            if not interrupted(program, moment):
                break
        assert gc.isenabled(), moment
        assert torch.is_grad_enabled() and torch._C._is_torch_function_enabled(), moment
        assert torch._C._len_torch_function_stack() == 0, moment
        assert torch.autograd._engine_run_backward is engine
    # Python 3.14 has somewhat fewer of these moments.
    assert moment > (100 if sys.version_info < (3, 14) else 90)
    assert_located(finding_of(a_stale_result, level), "inplace-mutation")


def test_a_collector_that_the_program_turned_off_stays_off(level):
    gc.disable()
    try:
        finding_of(a_stale_result, level)
        assert not gc.isenabled()
    finally:
        gc.enable()
