"""Checking custom Functions numerically, on copies of the inputs that they really got."""

from __future__ import annotations

import contextlib
import copy
import functools
from collections import Counter
from collections.abc import Callable, Hashable, Iterator
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from workbench.capture.blame import drop_leading_frames
from workbench.capture.checks.finite_differences import Outcome, check
from workbench.capture.checks.incidents import Incidents
from workbench.capture.checks.isolation import isolated
from workbench.capture.custom import CustomRun, parameters_of, takes_ctx
from workbench.capture.custom_source import definition_of, return_taken
from workbench.capture.decode import Decoder
from workbench.capture.faults import contained
from workbench.capture.graph import LiveNode
from workbench.capture.operations import is_in_torch
from workbench.capture.readings import may_compute
from workbench.record.incidents import CheckedGradient, Verdict

_Arguments = list[Any] | str
"""Copies, or why there are none."""


class GradientCheck:
    def __init__(self, incidents: Incidents, paused: Callable[[], Any]) -> None:
        self._incidents, self._paused = incidents, paused
        self._calls: Counter[Hashable] = Counter()
        self._arguments: WeakKeyDictionary[LiveNode, _Arguments] = WeakKeyDictionary()
        self._due: list[tuple[Any, _Arguments, CustomRun]] = []

    def renew(self) -> None:
        self._calls.clear()

    def applied(self, node: LiveNode, line: Hashable) -> None:
        """Each line's first, second, fourth, eighth... call is checked."""
        function = node._forward_cls
        if is_in_torch(function.__module__) or not (torch.is_grad_enabled() and may_compute()):
            return
        self._calls[function, line] += 1
        if self._calls[function, line].bit_count() == 1:
            self._catch_arguments(function, node)

    def _catch_arguments(self, function: Any, node: LiveNode) -> None:
        """`apply` is about to look `forward` up, and nothing else shows what it was given."""
        own, forward = vars(function).get("forward"), function.forward

        @functools.wraps(forward)
        def forward_once(*args: Any, **kwargs: Any) -> Any:
            if own is None:
                del function.forward
            else:
                function.forward = own
            with contained(), torch._C.DisableTorchFunction():
                given = args[1:] if takes_ctx(function) else args
                if any(node.needs_input_grad):
                    self._arguments[node] = "it takes keywords" if kwargs else _copies(given)
            try:
                return forward(*args, **kwargs)
            except BaseException as error:
                drop_leading_frames(error)
                raise

        function.forward = staticmethod(forward_once)

    def ran(self, node: LiveNode, run: CustomRun) -> None:
        if (arguments := self._arguments.pop(node, None)) is not None:
            self._due.append((node._forward_cls, arguments, run))

    def conclude(self) -> None:
        """After the real pass, so that the program's own calls come first."""
        due, self._due = self._due, []
        for function, arguments, run in due:
            if torch.distributed.is_available() and torch.distributed.is_initialized():
                arguments = "a process group is active, and an extra call could wait for its peers"
            if isinstance(arguments, str):
                outcome: Outcome | None = Outcome(Verdict.UNCHECKED, reason=arguments)
            else:
                outcome = self._check(function, arguments)
            if outcome is not None:
                key = ("checked", function, outcome.verdict is Verdict.UNCHECKED)
                self._incidents.report(key, functools.partial(_describe, run, outcome))

    def end_pass(self) -> None:
        self._due.clear()

    def _check(self, function: Any, arguments: list[Any]) -> Outcome | None:
        with self._paused(), isolated() as rewind, _attributes_kept(function), torch.enable_grad():

            def apply(*args: Any) -> Any:
                rewind()
                return function.apply(*(a if isinstance(a, Tensor) else _copy(a) for a in args))

            with torch._C._DisableAutocast():
                return check(apply, arguments, parameters_of(function))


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


def _describe(run: CustomRun, outcome: Outcome, decoder: Decoder) -> CheckedGradient:
    node = decoder.node(run.node)
    return CheckedGradient(run.function, node, return_taken(run), definition_of(run), *outcome)
