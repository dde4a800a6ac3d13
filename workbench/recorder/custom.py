"""Custom `torch.autograd.Function`s, whose `apply` no function mode sees."""

from __future__ import annotations

import ast
import inspect
import threading
import weakref
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from types import FrameType
from typing import Any

import msgspec
import torch
from torch.autograd import Function
from torch.autograd.function import BackwardCFunction

from workbench.analysis.syntax import function_at, own_nodes, place_of
from workbench.common.clock import tick
from workbench.record.failures import CustomBackward, ExpectedGradient
from workbench.record.graph import Gradients, Node
from workbench.record.log import Log
from workbench.record.ops import Op, value_of
from workbench.record.source import Place
from workbench.record.tensors import TensorState
from workbench.recorder.nodes import NodeWriter
from workbench.torchapi import checkpoint, graph
from workbench.torchapi.arguments import encode, flatten_tensors
from workbench.torchapi.frames import FrameCode, LiveFrame, Purpose, code_of
from workbench.torchapi.functions import TorchCallee, autocast_dtype, is_in_torch
from workbench.torchapi.graph import LiveNode
from workbench.torchapi.modes import DisableTorchFunction
from workbench.torchapi.tensors import dtype_name, read_gradients, read_unobserved


@dataclass(eq=False)
class CustomRun:
    """One run of a custom backward."""

    node: Node
    function: str
    is_torchs: bool
    code: FrameCode | None
    received: Gradients
    id: int = field(default_factory=tick)
    returned: list[Any] | None = None
    return_offset: int | None = None
    python_frame: FrameType | None = None
    """Held until the call returns, to learn which `return` it took."""
    expected: tuple[ExpectedGradient, ...] = ()
    recomputed: tuple[TensorState, ...] = ()

    def note_error(self) -> None:
        results = checkpoint.recomputed_in(self.python_frame)
        self.recomputed = tuple(map(read_unobserved, flatten_tensors(results)))

    def note_result(self, result: Any) -> None:
        self.returned = [
            read_gradients([value])[0] if isinstance(value, torch.Tensor) else encode(value)
            for value in (result if isinstance(result, tuple) else (result,))
        ]
        self.return_offset = self.python_frame.f_lasti if self.python_frame else None

    def read_expected(self, node: LiveNode) -> None:
        names = graph.forward_parameters(graph.function_of(node))
        given = self.node.op.given if self.node.op else ()
        edges = (edge for edge in node.next_functions if edge[0] is not None)
        for index, is_needed in enumerate(node.needs_input_grad):
            name = names[index] if index < len(names) else f"argument {index}"
            tensors = [each for each in given[index : index + 1] if isinstance(each, TensorState)]
            is_tensor, state = bool(tensors) if index < len(given) else None, None
            if is_needed and (edge := next(edges, None)):
                wanted = graph.expected_gradients(edge[0])[edge[1]]
                device = next((t.device for t in (*tensors, *self.received) if t), "cpu")
                shape, dtype = tuple(wanted.shape), dtype_name(wanted.dtype)
                is_tensor, state = True, TensorState(shape, None, dtype=dtype, device=device)
            self.expected += (ExpectedGradient(name, is_tensor, state),)

    def as_row(self) -> CustomBackward:
        returned = None if self.returned is None else tuple(map(value_of, self.returned))
        return CustomBackward(
            self.function,
            self.is_torchs,
            self.definition(),
            self.received,
            self.expected,
            returned,
            self.returned_at(),
            self.recomputed,
        )

    def definition(self) -> Place | None:
        """Past the decorators, at which a code object starts."""
        if self.code is None:
            return None
        function = function_at(first_line := self.code.first_line())
        return _line_of(function, first_line) if function else first_line

    def returned_at(self) -> Place | None:
        if self.code is None or self.returned is None:
            return None
        function = function_at(first_line := self.code.first_line())
        returns = [s for s in own_nodes(function) if isinstance(s, ast.Return)] if function else []
        if self.return_offset is not None:
            last = self.code.place(self.return_offset)
            # A `return` inside `with` or `try` is not the last line to run, nor is a missing one.
            around = [s for s in returns if s.lineno <= last.line <= (s.end_lineno or s.lineno)]
            if not (returns := around or returns):
                return last
        returns = [
            s
            for s in returns
            if not isinstance(s.value, ast.Tuple)
            or any(isinstance(item, ast.Starred) for item in s.value.elts)
            or len(s.value.elts) == len(self.returned)
        ]
        return _line_of(returns[0], first_line) if len(returns) == 1 else None


def _line_of(statement: ast.stmt, first_line: Place) -> Place:
    return replace(place_of(first_line, statement), function=first_line.function, span=None)


class _Running(threading.local):
    def __init__(self) -> None:
        self.runs: list[CustomRun] = []
        self.forward: tuple[FrameCode, Any] | None = None
        """The `forward` that is about to run, and a weak reference to its node."""


class CustomFunctions:
    def __init__(self, log: Log, nodes: NodeWriter) -> None:
        self._log, self._nodes = log, nodes
        self._running = _Running()

    def on_apply(self, node: LiveNode, frame: LiveFrame, offset: int) -> Op:
        """`apply` has just made its node, which is also the `ctx`."""
        function = graph.function_of(node)
        code = None if graph.is_compiled(node) else _followed(function.forward)
        callee = TorchCallee(f"{function.__name__}.apply", forward=code)
        op = Op(tick(), frame, offset, callee, torch.is_grad_enabled(), autocast_dtype(()))
        self._nodes.write_custom_op(node, op)
        self._running.forward = (code, weakref.ref(node)) if code else None
        return op

    def on_method(self, python_frame: FrameType, code: FrameCode) -> None:
        """The first op under a `forward` or `backward` is about to run."""
        runs, forward = self._running.runs, self._running.forward
        if runs and code is runs[-1].code:
            runs[-1].python_frame = runs[-1].python_frame or python_frame
        elif forward and code is forward[0]:
            self._running.forward, node = None, forward[1]()
            if op := self._nodes.custom_op(node):
                with DisableTorchFunction():
                    arguments = {name: encode(value) for name, value in _arguments_of(python_frame)}
                self._log.pad_for(len(arguments))
                self._nodes.write_custom_op(node, msgspec.structs.replace(op, kwargs=arguments))

    def begin_backward(self, node: LiveNode, gradients: tuple[Any, ...]) -> CustomRun:
        function = graph.function_of(node)
        code = _followed(function.backward if function.vjp is Function.vjp else function.vjp)
        if len(gradients) == 1 and isinstance(gradients[0], list):
            gradients = tuple(gradients[0])
        row, is_torchs = self._nodes.write(node), is_in_torch(function.__module__)
        run = CustomRun(row, function.__name__, is_torchs, code, read_gradients(gradients))
        self._running.runs.append(run)
        return run

    def end_backward(self, run: CustomRun) -> None:
        run.python_frame = None
        self._running.runs.remove(run)


def _followed(method: Any) -> FrameCode | None:
    """Have `on_method` called for a method's frames."""
    raw = getattr(inspect.unwrap(method), "__code__", None)
    if raw is None:
        return None
    code = code_of(raw)
    code.purpose = Purpose.FUNCTION_METHOD
    return code


def _arguments_of(python_frame: FrameType) -> Iterator[tuple[str, Any]]:
    names, varargs, _, values = inspect.getargvalues(python_frame)
    for name in names[: python_frame.f_code.co_argcount]:
        if not isinstance(values.get(name), BackwardCFunction):
            yield name, values.get(name)
    extra = values.get(varargs) if varargs else None
    if isinstance(extra, (tuple, list)):
        numbered = ((f"{varargs}[{index}]", value) for index, value in enumerate(extra))
        yield from (pair for pair in numbered if not isinstance(pair[1], BackwardCFunction))
