"""Errors that torch raises before, or instead of, calling a function mode."""

from __future__ import annotations

import ast
import dis
import inspect
from types import FrameType, TracebackType
from typing import Any

import torch

from workbench.analysis.syntax import expression_at
from workbench.common.clock import tick
from workbench.record import messages
from workbench.record.data import CONSTRUCTORS, outlined
from workbench.record.frames import DISTRIBUTIONS_FOLDER
from workbench.record.ops import Op
from workbench.recorder.failures import RaisedError, message_of
from workbench.torchapi import modules
from workbench.torchapi.arguments import encode
from workbench.torchapi.frames import code_of, frame_at_end_of
from workbench.torchapi.functions import TorchCallee, is_torch_builtin
from workbench.torchapi.tracebacks import entries_of

# These come from Function.apply, a synchronisation, a collective or a bare storage.
_KNOWN_BY_THEIR_WORDS = (
    messages.refusal,
    messages.refuses_an_inference_tensor,
    messages.is_device_fault,
    messages.is_out_of_memory,
    messages.has_lost_a_peer,
    messages.unreduced_indices,
)


def raised_outside_the_mode(error: BaseException) -> RaisedError | None:
    entries, message = entries_of(error.__traceback__), message_of(error)
    if not entries or not isinstance(error, Exception):
        return None
    if isinstance(error, RuntimeError) and any(known(message) for known in _KNOWN_BY_THEIR_WORDS):
        return RaisedError.of(error)
    if messages.dtype_not_unscaled(message) or messages.type_with_no_backward(message):
        return RaisedError.of(error)
    name: str | None
    arguments: dict[str, Any]
    if messages.has_no_parameters(message):
        name, arguments = "Optimizer", _weights_meant_by(entries)
        if not arguments:
            return None
    elif messages.refuses_to_send(message):
        name, arguments = "reduce_tensor", {"tensor": entries[-1].tb_frame.f_locals.get("tensor")}
    elif messages.refuses_a_plain_tensor(message):
        name, arguments = "__setattr__", {"value": entries[-1].tb_frame.f_locals.get("value")}
    elif (forward := _torch_forward(entries)) is not None:
        values = forward.f_locals
        parameters = inspect.getargs(forward.f_code).args[1:]
        arguments = {parameter: values.get(parameter) for parameter in parameters}
        name = type(values["self"]).__name__
    elif name := _builtin_that_raised(entries[-1]) or messages.rejected_signature(message):
        arguments = _named_operands(entries[-1])
    else:
        raised_in = code_of(entries[-1].tb_frame.f_code).installed_in or ""
        return RaisedError.of(error) if raised_in.startswith(DISTRIBUTIONS_FOLDER) else None
    if name in CONSTRUCTORS:
        arguments = {key: outlined(value, torch.Tensor) for key, value in arguments.items()}
    encoded = {parameter: encode(value) for parameter, value in arguments.items()}
    frame, offset = frame_at_end_of(entries)
    op = Op(tick(), frame, offset, TorchCallee(name or ""), torch.is_grad_enabled(), kwargs=encoded)
    return RaisedError.of(error, op)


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


def _weights_meant_by(entries: list[TracebackType]) -> dict[str, list[torch.Tensor]]:
    """Of the models that a call of an optimizer names. Empty if they do not explain its error."""
    outside = (e for e in reversed(entries) if code_of(e.tb_frame.f_code).package != "torch")
    if (entry := next(outside, None)) is None or (call := _call_at(entry)) is None:
        return {}
    attributes = (each for each in ast.walk(call) if isinstance(each, ast.Attribute))
    owners = (each.value for each in attributes if each.attr in ("parameters", "named_parameters"))
    found = [_look_up(owner, entry.tb_frame) for owner in owners]
    models = [each for each in found if issubclass(type(each), torch.nn.Module)]
    registered = [own[3] for model in models for own in modules.parameters_under(model)]
    if any(each.requires_grad for each in registered):
        return {}
    unregistered = [each for model in models for each in modules.unregistered_weights(model)]
    if not (registered or unregistered):
        return {}
    return {"registered": registered, "unregistered": unregistered}


def _call_at(entry: TracebackType) -> ast.Call | None:
    """A failed `assert` has the position of its condition, though that call did not raise."""
    if dis.opname[entry.tb_frame.f_code.co_code[entry.tb_lasti]] == "RAISE_VARARGS":
        return None
    place = code_of(entry.tb_frame.f_code).place(entry.tb_lasti)
    node = expression_at(place)
    return node if isinstance(node, ast.Call) else None


def _builtin_that_raised(entry: TracebackType) -> str | None:
    """The name of the function that the innermost frame was calling, if it is torch's C++."""
    call = _call_at(entry)
    function = _look_up(call.func, entry.tb_frame) if call else None
    return getattr(function, "__name__", None) if is_torch_builtin(function) else None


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
    """The value of a dotted name, without running any property."""
    if isinstance(expression, ast.Attribute):
        owner = _look_up(expression.value, frame)
        value = inspect.getattr_static(owner, expression.attr, None)
        is_a_child = value is None and issubclass(type(owner), torch.nn.Module)
        return modules.submodule(owner, expression.attr) if is_a_child else value
    if isinstance(expression, ast.Name):
        # Reading a running frame's locals prolongs their lives, so only if the name is one.
        code = frame.f_code
        is_local = expression.id in (*code.co_varnames, *code.co_cellvars, *code.co_freevars)
        return (frame.f_locals if is_local else frame.f_globals).get(expression.id)
    return None
