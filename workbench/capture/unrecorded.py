"""Errors that torch raises before, or instead of, calling a function mode."""

from __future__ import annotations

import ast
import inspect
from types import FrameType, TracebackType
from typing import Any

import torch

from workbench.capture import modules
from workbench.capture.blame import entries_of
from workbench.capture.clock import tick
from workbench.capture.failures import FailureRecord, fingerprint
from workbench.capture.operations import Operation
from workbench.capture.scopes import Role, Scope, code_of
from workbench.capture.states import encode
from workbench.record import messages
from workbench.record.syntax import expression_at

_OP_NAMESPACES = (torch._C._VariableFunctions, torch._C.TensorBase, torch._C._nn)


def failure_outside_the_mode(error: BaseException) -> FailureRecord | None:
    entries = entries_of(error.__traceback__)
    if not entries or not isinstance(error, Exception):
        return None
    failure = FailureRecord(fingerprint(error))
    if isinstance(error, RuntimeError) and messages.refusal(failure.message):
        return failure  # From Function.apply, which no mode sees.
    if isinstance(error, RuntimeError) and messages.is_device_fault(failure.message):
        return failure  # From a synchronisation, say.

    name = messages.rejected_signature(failure.message) if isinstance(error, TypeError) else None
    forward = _torch_forward(entries)
    if forward is not None:
        values = forward.f_locals
        parameters = inspect.getargs(forward.f_code).args[1:]
        arguments = {parameter: values.get(parameter) for parameter in parameters}
        name = type(values["self"]).__name__
    elif name and _is_torchs_parser(name, failure.message, entries[-1]):
        arguments = _named_operands(entries[-1])
    else:
        return None
    scope, offset = _site_of(entries)
    encoded = {parameter: encode(value) for parameter, value in arguments.items()}
    grad_enabled = torch.is_grad_enabled()
    failure.call = (tick(), Operation(name), scope, offset, grad_enabled, None, [], encoded, [])
    failure.id = tick()
    return failure


def _torch_forward(entries: list[TracebackType]) -> FrameType | None:
    """The `forward` of a torch.nn layer whose own checks refused its input."""
    for entry in reversed(entries):
        code = code_of(entry.tb_frame.f_code)
        path = code.installed_in or ""
        if not (code.is_ours or path.startswith("torch/")):
            return None
        if path.startswith("torch/nn/modules/") and code.name == "forward":
            return entry.tb_frame
    return None


def _call_at(entry: TracebackType) -> ast.Call | None:
    place = code_of(entry.tb_frame.f_code).place(entry.tb_lasti)
    node = expression_at(place)
    return node if isinstance(node, ast.Call) else None


def _is_torchs_parser(name: str, message: str, entry: TracebackType) -> bool:
    if not any(hasattr(namespace, name) for namespace in _OP_NAMESPACES):
        return False
    if "invalid combination" in message or "(): argument '" in message:
        return True
    # Python words its own complaints the same way, so look at what was called.
    call = _call_at(entry)
    if call is None or not isinstance(call.func, ast.Attribute):
        return False
    owner = _look_up(call.func.value, entry.tb_frame)
    is_torch_module = inspect.ismodule(owner) and owner.__name__.split(".")[0] == "torch"
    return is_torch_module or issubclass(type(owner), torch.Tensor)


def _named_operands(entry: TracebackType) -> dict[str, Any]:
    """The arguments that are plain variables. Evaluating any other could have effects."""
    call = _call_at(entry)
    if call is None:
        return {}
    operands = [*call.args, *(keyword.value for keyword in call.keywords)]
    if isinstance(call.func, ast.Attribute):
        operands.insert(0, call.func.value)
    names = [
        name
        for operand in operands
        for name in (operand.elts if isinstance(operand, (ast.List, ast.Tuple)) else [operand])
        if isinstance(name, ast.Name)
    ]
    found = {name.id: _look_up(name, entry.tb_frame) for name in names}
    return {name: value for name, value in found.items() if not inspect.ismodule(value)}


def _look_up(expression: ast.expr, frame: FrameType) -> Any:
    if not isinstance(expression, ast.Name):
        return None
    return frame.f_locals.get(expression.id, frame.f_globals.get(expression.id))


def _site_of(entries: list[TracebackType]) -> tuple[Scope, int]:
    scope, offset = None, 0
    for entry in entries:
        scope = Scope(code_of(entry.tb_frame.f_code), scope, offset)
        offset = entry.tb_lasti
        if scope.code.role is Role.MODULE_CALL:
            scope.module = modules.record_of(entry.tb_frame.f_locals["self"], scope.module)
    assert scope is not None
    return scope, offset
