"""Custom `torch.autograd.Function`s, whose `apply` no function mode sees."""

from __future__ import annotations

import inspect
import threading
from collections.abc import Iterator
from dataclasses import dataclass, field
from types import FrameType
from typing import Any

import torch
from torch.autograd import Function
from torch.autograd.function import BackwardCFunction

from workbench.capture.clock import tick
from workbench.capture.failures import Failures
from workbench.capture.graph import GraphReader, LiveNode
from workbench.capture.log import Log, NodeRecord, RawCall
from workbench.capture.operations import Operation, autocast_dtype, is_in_torch
from workbench.capture.scopes import Role, Scope, ScopeCode, code_of
from workbench.capture.states import RawGradients, encode, read_gradients


@dataclass(eq=False)
class CustomRun:
    """One run of a custom backward."""

    node: NodeRecord
    function: str
    is_torchs: bool
    code: ScopeCode | None
    received: RawGradients
    id: int = field(default_factory=tick)
    returned: list[Any] | None = None
    return_offset: int | None = None
    frame: FrameType | None = None
    """Held until the call returns, to learn which `return` it took."""
    parameters: list[str] = field(default_factory=list)
    expected: list[tuple[tuple[int, ...], torch.dtype] | None] = field(default_factory=list)
    """One per forward argument: None where no gradient is needed."""

    def read_expectations(self, node: LiveNode) -> None:
        edges = (edge for edge in node.next_functions if edge[0] is not None)
        for is_needed in node.needs_input_grad:
            edge = next(edges, None) if is_needed else None
            wanted = edge[0]._input_metadata[edge[1]] if edge else None
            self.expected.append(wanted and (tuple(wanted.shape), wanted.dtype))
        self.parameters = parameters_of(node._forward_cls)


def is_compiled(node: LiveNode) -> bool:
    return hasattr(node._forward_cls, "_aot_id")


def takes_ctx(function: Any) -> bool:
    return function.setup_context is Function.setup_context


def parameters_of(function: Any) -> list[str]:
    parameters = inspect.signature(function.forward).parameters.values()
    names = [p.name for p in parameters if p.kind is not p.VAR_POSITIONAL]
    return names[1:] if takes_ctx(function) else names


class _Running(threading.local):
    def __init__(self) -> None:
        self.runs: list[CustomRun] = []
        self.forward: tuple[ScopeCode, dict[str, Any]] | None = None
        """The `forward` that is about to run, and where its arguments should go."""


class CustomFunctions:
    def __init__(self, log: Log, graph: GraphReader, failures: Failures) -> None:
        self._log, self._graph, self._failures = log, graph, failures
        self._running = _Running()

    def applied(self, node: LiveNode, scope: Scope, offset: int) -> None:
        """`apply` has just made its node, which is also the `ctx`."""
        function = node._forward_cls
        code = None if is_compiled(node) else _followed(function.forward)
        arguments: dict[str, Any] = {}
        call = RawCall(
            tick(),
            Operation(f"{function.__name__}.apply", forward=code),
            scope,
            offset,
            torch.is_grad_enabled(),
            autocast_dtype(()),
            kwargs=arguments,
        )
        self._log.calls.append(call)
        self._graph.expect_custom_node(node, call)
        self._running.forward = (code, arguments) if code else None

    def entered(self, frame: FrameType, code: ScopeCode) -> None:
        """The first op under a `forward` or `backward` is about to run."""
        runs, forward = self._running.runs, self._running.forward
        if runs and code is runs[-1].code:
            runs[-1].frame = runs[-1].frame or frame
        elif forward and code is forward[0]:
            self._running.forward = None
            with torch._C.DisableTorchFunction():
                forward[1].update(
                    (name, encode(value))
                    for name, value in _arguments_of(frame)
                    if not isinstance(value, BackwardCFunction)
                )
            self._log.pad_for(len(forward[1]))

    def begin(self, node: LiveNode, gradients: tuple[Any, ...]) -> CustomRun:
        function = node._forward_cls
        method = function.backward if function.vjp is Function.vjp else function.vjp
        code = _followed(method)
        if len(gradients) == 1 and isinstance(gradients[0], list):
            gradients = tuple(gradients[0])
        received = read_gradients(gradients)
        is_torchs = is_in_torch(function.__module__)
        run = CustomRun(self._graph.read(node), function.__name__, is_torchs, code, received)
        self._running.runs.append(run)
        return run

    def succeed(self, run: CustomRun, result: Any) -> None:
        run.returned = [
            read_gradients([value])[0] if isinstance(value, torch.Tensor) else encode(value)
            for value in (result if isinstance(result, tuple) else (result,))
        ]
        run.return_offset = run.frame.f_lasti if run.frame else None

    def fail(self, run: CustomRun, error: Exception) -> None:
        failure = self._failures.open(error, since=run.id)
        if failure.custom is None and failure.backward is None:
            failure.custom = run

    def end(self, run: CustomRun) -> None:
        run.frame = None
        self._running.runs.remove(run)


def _followed(method: Any) -> ScopeCode | None:
    """Have `entered` called for a method's frames."""
    raw = getattr(inspect.unwrap(method), "__code__", None)
    if raw is None:
        return None
    code = code_of(raw)
    code.role = Role.FUNCTION_METHOD
    return code


def _arguments_of(frame: FrameType) -> Iterator[tuple[str, Any]]:
    names, varargs, _, values = inspect.getargvalues(frame)
    for name in names[: frame.f_code.co_argcount]:
        yield name, values.get(name)
    extra = values.get(varargs) if varargs else None
    if isinstance(extra, (tuple, list)):
        yield from ((f"{varargs}[{index}]", value) for index, value in enumerate(extra))
