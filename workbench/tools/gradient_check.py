"""Checking custom Functions numerically, on copies of the inputs that they really got."""

from __future__ import annotations

import contextlib
import copy
import io
from collections.abc import Iterator
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from workbench.common.backoff import Backoff
from workbench.common.clock import tick
from workbench.common.faults import contained
from workbench.record.graph import Backward
from workbench.record.ops import Op
from workbench.record.readings import GradientMismatch, Verdict
from workbench.recorder.custom import CustomRun
from workbench.recorder.mode import unrecorded
from workbench.recorder.probe import Probe, Probes
from workbench.tools.finite_differences import Outcome, check
from workbench.torchapi.devices import random_state_restorer
from workbench.torchapi.functions import is_in_torch
from workbench.torchapi.graph import LiveNode, forward_parameters, function_of, takes_ctx
from workbench.torchapi.modes import (
    DisableAutocast,
    DisableTorchFunction,
    default_device,
    may_compute,
)
from workbench.torchapi.wrapping import Function, wrap

_Arguments = list[Any] | str
"""Copies, or why there are none."""


class GradientCheck(Probe):
    writes = (GradientMismatch,)

    def __init__(self, probes: Probes) -> None:
        super().__init__(probes)
        self._calls = Backoff()
        self._arguments: WeakKeyDictionary[LiveNode, _Arguments] = WeakKeyDictionary()
        self._due: list[tuple[Any, _Arguments, CustomRun]] = []
        self._device = default_device()
        """As of the latest `forward`, since its mode is off while backward runs."""

    def cell_started(self) -> None:
        self._calls.clear()

    def stopped(self) -> None:
        self._calls.clear()

    def function_applied(self, node: LiveNode, op: Op) -> None:
        function = function_of(node)
        if is_in_torch(function.__module__) or not (torch.is_grad_enabled() and may_compute()):
            return
        if self._calls.is_due((function, op.user_frame)):
            # `apply` is about to look `forward` up, and nothing else shows what it was given.
            around = partial(self._copy_arguments, node, vars(function).get("forward"))
            function.forward = staticmethod(wrap(function.forward, around, lambda: function))

    def _copy_arguments(
        self, node: LiveNode, own: Any, function: Any, forward: Function, /, *args: Any, **kw: Any
    ) -> Any:
        if own is None:
            del function.forward
        else:
            function.forward = own
        with contained(), DisableTorchFunction():
            given = args[1:] if takes_ctx(function) else args
            self._device = default_device()
            if any(node.needs_input_grad):
                self._arguments[node] = "it takes keywords" if kw else _copies(given)
        return forward(*args, **kw)

    def custom_backward_returned(self, node: LiveNode, run: CustomRun) -> None:
        if (arguments := self._arguments.pop(node, None)) is not None:
            self._due.append((function_of(node), arguments, run))

    def backward_ended(self, backward: Backward) -> None:
        """After the real pass, so that the program's own calls come first."""
        due, self._due = self._due, []
        for function, arguments, run in due if backward.finished and may_compute() else ():
            if torch.distributed.is_available() and torch.distributed.is_initialized():
                arguments = "a process group is active, and an extra call could wait for its peers"
            if isinstance(arguments, str):
                outcome: Outcome | None = Outcome(Verdict.UNCHECKED, reason=arguments)
            else:
                outcome = _check_unnoticed(function, arguments, self._device)
            if outcome is not None:
                facts = run.function, run.node, run.returned_at(), run.definition()
                self.probes.write(GradientMismatch(tick(), *facts, *outcome))


def _check_unnoticed(function: Any, arguments: list[Any], device: torch.device) -> Outcome | None:
    """The extra calls print nothing, and leave the random state as it was."""
    rewind = random_state_restorer()

    def apply(*args: Any) -> Any:
        rewind()
        with device:
            return function.apply(
                *(each if isinstance(each, Tensor) else _copy(each) for each in args)
            )

    try:
        with (
            unrecorded(),
            contextlib.redirect_stdout(io.StringIO()),
            contextlib.redirect_stderr(io.StringIO()),
            _attributes_kept(function),
            torch.enable_grad(),
            DisableAutocast(),
        ):
            return check(apply, arguments, forward_parameters(function))
    finally:
        rewind()


def _copy(value: Any) -> Any:
    if isinstance(value, Tensor):
        return value.detach().clone().requires_grad_(value.requires_grad)
    return copy.deepcopy(value)


def _copies(args: tuple[Any, ...]) -> _Arguments:
    try:
        return list(map(_copy, args))
    except Exception as error:
        return f"an argument cannot be copied ({type(error).__name__})"


@contextlib.contextmanager
def _attributes_kept(function: Any) -> Iterator[None]:
    """A Function may count its calls, or cache something, on its class."""
    before = dict(vars(function))
    for name, value in before.items():
        if type(value) in (list, dict, set) and not name.startswith("__"):
            setattr(function, name, copy.copy(value))
    try:
        yield
    finally:
        for name in vars(function).keys() - before.keys():
            delattr(function, name)
        for name, value in before.items():
            if vars(function).get(name) is not value:
                setattr(function, name, value)
