"""Custom `torch.autograd.Function`s, whose `apply` no function mode sees."""

from __future__ import annotations

import functools
import inspect
import threading
from collections.abc import Iterator
from dataclasses import dataclass, field
from types import CodeType, FrameType
from typing import Any

import torch
from torch.autograd import Function
from torch.autograd.function import BackwardCFunction

from workbench.capture.clock import tick
from workbench.capture.failures import Failures
from workbench.capture.graph import GraphReader, LiveNode
from workbench.capture.log import Log, NodeRecord
from workbench.capture.operations import Operation, autocast_dtype
from workbench.capture.scopes import FunctionMethods, Role, Scope, ScopeCode, code_of
from workbench.capture.states import RawState, encode, read_gradient, tensors_in


@dataclass(eq=False)
class CustomRun:
    """One run of a custom backward."""

    node: NodeRecord
    function: str
    code: ScopeCode | None
    received: list[RawState | None]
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
        function = node._forward_cls
        parameters = inspect.signature(function.forward).parameters.values()
        names = [p.name for p in parameters if p.kind is not p.VAR_POSITIONAL]
        takes_ctx = function.setup_context is Function.setup_context
        self.parameters = names[1:] if takes_ctx else names


class _Running(threading.local):
    def __init__(self) -> None:
        self.runs: list[CustomRun] = []


class CustomFunctions:
    def __init__(self, log: Log, graph: GraphReader, failures: Failures) -> None:
        self._log, self._graph, self._failures = log, graph, failures
        self._running = _Running()

    def entered(self, methods: FunctionMethods) -> None:
        """The first op under these frames is about to run."""
        runs = self._running.runs
        forwards = []
        for frame, scope in methods:
            if runs and scope.code is runs[-1].code:
                runs[-1].frame = runs[-1].frame or frame
            elif _function_with_forward(scope.code):
                forwards.append((frame, scope))
        # `apply` turns forward-mode AD off; a direct call of `forward` does not.
        if forwards and not torch._C._is_fwd_grad_enabled():
            newest = torch.autograd._get_sequence_nr()  # type: ignore[attr-defined]
            with torch._C.DisableTorchFunction():
                for sequence_nr, (frame, scope) in enumerate(forwards, newest - len(forwards)):
                    self._log_apply(frame, scope, sequence_nr)

    def _log_apply(self, frame: FrameType, scope: Scope, sequence_nr: int) -> None:
        found = _function_with_forward(scope.code)
        assert found is not None
        name, decorators = found
        arguments = dict(_arguments_of(frame))
        first = next(iter(arguments), None)
        if first is not None and isinstance(arguments[first], BackwardCFunction):
            sequence_nr = arguments.pop(first)._sequence_nr()
        while scope.caller is not None and scope.caller.code.code in decorators:
            scope = scope.caller
        if scope.caller is None:
            return
        values = tuple(arguments.values())
        call = (
            tick(),
            Operation(f"{name}.apply"),
            scope.caller,
            scope.caller_offset,
            True,  # Only a call with gradients on gets a node, and only nodes show this call.
            autocast_dtype(values),
            [],
            {parameter: encode(value) for parameter, value in arguments.items()},
            [],
        )
        if self._graph.expect_custom_node(sequence_nr, call):
            self._log.pad_for(len(tensors_in(values)))
            self._log.calls.append(call)

    def begin(self, node: LiveNode, gradients: tuple[Any, ...]) -> CustomRun:
        function = node._forward_cls
        method = function.backward if function.vjp is Function.vjp else function.vjp
        raw_code = getattr(inspect.unwrap(method), "__code__", None)
        code = raw_code and code_of(raw_code)
        if code:
            code.role = Role.FUNCTION_METHOD
        if len(gradients) == 1 and isinstance(gradients[0], list):
            gradients = tuple(gradients[0])
        received = [read_gradient(gradient) for gradient in gradients]
        run = CustomRun(self._graph.read(node), function.__name__, code, received)
        self._running.runs.append(run)
        return run

    def succeed(self, run: CustomRun, result: Any) -> None:
        run.returned = [
            read_gradient(value) if isinstance(value, torch.Tensor) else encode(value)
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


@functools.lru_cache(maxsize=4096)
def _function_with_forward(code: ScopeCode) -> tuple[str, tuple[CodeType, ...]] | None:
    """The name of the Function whose `forward` this is, and the code of its decorators."""
    classes: list[type] = [Function]
    for function in classes:
        classes += type.__subclasses__(function)
        forward = getattr(function, "forward", None) if "forward" in vars(function) else None
        decorators = []
        while (inner := getattr(forward, "__code__", None)) is not None:
            if inner is code.code:
                return function.__name__, tuple(decorators)
            decorators.append(inner)
            forward = getattr(forward, "__wrapped__", None)
    return None


def _arguments_of(frame: FrameType) -> Iterator[tuple[str, Any]]:
    names, varargs, _, values = inspect.getargvalues(frame)
    for name in names[: frame.f_code.co_argcount]:
        yield name, values.get(name)
    extra = values.get(varargs) if varargs else None
    if isinstance(extra, (tuple, list)):
        yield from ((f"{varargs}[{index}]", value) for index, value in enumerate(extra))
