"""What torch tells of each of its functions: its name, its path and its parameters."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable
from typing import Any

import torch

from workbench.analysis import op_facts
from workbench.common.quiet import without_warnings
from workbench.record.data import CONSTRUCTORS, TAKE_DATA
from workbench.record.ops import Op
from workbench.record.source import Place
from workbench.sources.code import Code
from workbench.torchapi.tensors import dtype_name

_STARTS_BACKWARD = (torch.Tensor.backward, torch.autograd.backward, torch.autograd.grad)
_STAND_INS = torch.overrides.get_testing_overrides()
"""Asking for these makes Python forget which warnings it has shown, so it is done at import."""
_NAMESPACES = (
    "torch.Tensor",
    "torch.nn.functional",
    "torch",
    "torch.autograd",
    "torch.linalg",
    "torch.fft",
    "torch.special",
    "torch.nn.init",
    "torch._C._nn",
)


class TorchCallee:
    """A record's `Callee`, with the flags that the recorder needs at every call."""

    def __init__(
        self, name: str, function: Callable[..., Any] | None = None, forward: Code | None = None
    ) -> None:
        self.name, self.function = name, function
        """Only torch's own function, since another's closure could hold tensors."""
        self.forward = forward
        """Of a custom Function."""
        self.is_query = self.is_attribute = self.starts_backward = False
        self.takes_data = self.is_a_constructor = self.is_in_place = False
        self.may_draw = False
        """It may take random numbers."""
        self.escapes_autograd = False
        """It hands out values or memory that autograd does not follow."""
        self.tests_finiteness = False
        self.may_assert = False
        """On a device, its kernel checks indices or values."""
        self.may_write = False
        """Its name need not tell, so versions are compared afterwards."""
        self.is_repeatable = False
        """A replay may call it."""
        self.may_repeat = False
        """What it makes follows from its arguments, so a call can be logged as a `Repeat`."""

    @property
    def path(self) -> str | None:
        return _public_path(self.function)

    @property
    def definition(self) -> Place | None:
        return self.forward.first_line() if self.forward else None

    def names(self, args: tuple[Any, ...]) -> tuple[str | None, ...]:
        names: list[str | None] = list(_parameter_names(self.function))
        if op_facts.RUNS_A_SEQUENCE[self.name]:  # Its stand-in has one of the two overloads.
            is_packed = len(args) > 3 and type(args[3]) is tuple
            names = list(op_facts.OF_A_PACKED_RNN if is_packed else op_facts.OF_AN_RNN)
        scalars = op_facts.LEADING_SCALARS.get(self.name.removesuffix("_"), ())
        if scalars and len(args) > 2:
            tensors, numbers = iter(names), iter(scalars)
            is_number = [isinstance(arg, (int, float, complex)) for arg in args[:-1]]
            names = [next(numbers if each else tensors, None) for each in (*is_number, False)]
        return (*names, *[None] * len(args))[: len(args)]


CALLEES: dict[object, TorchCallee] = {}


def is_in_torch(module_name: str | None) -> bool:
    return (module_name or "").partition(".")[0] == "torch"


def is_torch_builtin(function: object) -> bool:
    if inspect.isbuiltin(function):
        return is_in_torch(function.__module__)
    owner = function.__objclass__ if type(function) is type(str.join) else None  # type: ignore[attr-defined]
    return owner is torch._C.TensorBase


def _only_computes(function: Callable[..., Any]) -> bool:
    """A collective would wait for its peers, and another library's op can be anyone's Python."""
    if isinstance(function, (torch._ops.OpOverload, torch._ops.OpOverloadPacket)):
        return str(function).startswith(("aten.", "torchvision."))
    return not (getattr(function, "__module__", None) or "").startswith("torch.distributed")


def callee_of(function: Callable[..., Any]) -> TorchCallee:
    name = _name_of(function)
    is_torchs = is_in_torch(getattr(function, "__module__", None) or "torch")
    starts_backward = any(function is start for start in _STARTS_BACKWARD)
    is_builtin = inspect.isbuiltin(function) or inspect.ismethoddescriptor(function)
    escapes = (op_facts.SKIPS_THE_VERSION, op_facts.GIVES_A_FLOAT, op_facts.EXPORTS)
    writes = (op_facts.IN_PLACE, op_facts.UPDATES_RUNNING_STATISTICS)
    callee = TorchCallee(name, function if is_torchs else None)
    callee.is_query = is_torchs and op_facts.QUERIES[name]
    callee.is_attribute = op_facts.ATTRIBUTES[name] and not starts_backward
    callee.starts_backward, callee.takes_data = starts_backward, name in TAKE_DATA
    callee.may_draw = op_facts.RANDOM[name] or op_facts.MAY_DRAW[name]
    callee.escapes_autograd = any(names[name] for names in escapes)
    callee.tests_finiteness = op_facts.TESTS_FINITENESS[name]
    checks = op_facts.CHECKS_INDICES[name] or op_facts.TAKES_PROBABILITIES[name]
    callee.may_assert = is_torchs and checks
    callee.is_in_place = op_facts.IN_PLACE[name]
    callee.may_write = any(names[name] for names in writes) or not (is_builtin or starts_backward)
    # No probe needs to hear of a number that is finite, and any other is not logged as a repeat.
    is_always_heard = callee.escapes_autograd and not op_facts.GIVES_A_FLOAT[name]
    is_always_heard |= callee.tests_finiteness
    is_special = starts_backward or is_always_heard or callee.is_attribute or name == "__setitem__"
    callee.is_a_constructor = name in CONSTRUCTORS
    callee.is_repeatable = is_torchs and _only_computes(function)
    callee.may_repeat = callee.is_repeatable and not is_special
    if is_torchs:
        CALLEES[function] = callee
    return callee


def _name_of(function: Callable[..., Any]) -> str:
    name: str = getattr(function, "__name__", type(function).__name__)
    if name in ("__get__", "__set__", "__delete__"):
        descriptor = getattr(function, "__self__", None)
        attribute = getattr(getattr(descriptor, "fget", descriptor), "__name__", "attribute")
        return attribute if name == "__get__" else f"set_{attribute}"
    if isinstance(function, torch._ops.OpOverload):
        return name.split(".")[0]
    return name


@functools.cache
def _parameter_names(function: Callable[..., Any] | None) -> tuple[str, ...]:
    """The names of a function's positional parameters, as far as torch tells them."""
    if function is None:
        return ()
    if getattr(function, "__name__", "") in ("__getitem__", "__setitem__"):
        return ("self", "index", "value")
    if function is torch.Tensor.where:  # Its stand-in is that of `torch.where`.
        return ("input", "condition", "other")
    # Builtins have no signature, but torch keeps a stand-in with one for each.
    is_builtin = not inspect.isfunction(inspect.unwrap(function))
    if is_builtin:
        function = _STAND_INS.get(function)
    if function is None:
        return ()
    try:
        parameters = inspect.signature(function).parameters.values()
    except ValueError:
        return ()
    names = tuple(p.name for p in parameters if p.kind is p.POSITIONAL_OR_KEYWORD)
    # A builtin takes `out` only by keyword, whatever its stand-in says.
    return names[: names.index("out")] if is_builtin and "out" in names else names


@functools.cache
def _public_path(function: Callable[..., Any] | None) -> str | None:
    """The way to a function from `torch`, if there is one."""
    if function is None:
        return None
    name = getattr(function, "__name__", "")
    if name in ("__get__", "__set__"):
        return f"torch.Tensor.{_name_of(function).removeprefix('set_')}.{name}"
    if isinstance(function, (torch._ops.OpOverload, torch._ops.OpOverloadPacket)):
        return f"torch.ops.{function}"
    bare = name.removeprefix("linalg_").removeprefix("fft_").removeprefix("special_")
    for path in _NAMESPACES:
        owner = functools.reduce(getattr, path.split(".")[1:], torch)
        for spelling in (name, bare):
            found = inspect.getattr_static(owner, spelling, None)
            # While we record, one of our wrappers may stand in its place.
            if found is function or getattr(found, "__wrapped__", None) is function:
                return f"{path}.{spelling}"
    if inspect.getattr_static(torch._C.TensorBase, name, None) is function:
        return f"torch.Tensor.{name}"
    # Some that `F` offers are wrappers which pick between two inner functions.
    if getattr(function, "__module__", None) == "torch.nn.functional":
        return f"torch.nn.functional.{name.removeprefix('_')}"
    with without_warnings():
        return inspect.unwrap(torch.overrides.resolve_name)(function)  # type: ignore[no-any-return]


def is_repeatable(op: Op) -> bool:
    """Whether a replay may make this call again."""
    callee: Any = op.callee
    return bool(callee.is_repeatable) and not (callee.may_draw and _draws_in_cudnn(op))


def _draws_in_cudnn(op: Op) -> bool:
    """cuDNN keeps the random state of an RNN's dropout to itself, and each call moves that on."""
    if not (op_facts.RUNS_A_SEQUENCE[op.name] and op.inputs[0].device.startswith("cuda")):
        return False
    return bool(op.argument("dropout") and op.argument("train"))


def autocast_dtype(args: tuple[Any, ...]) -> str | None:
    """What autocast is casting to on the device of a call's first tensor, if it has one."""
    for arg in args:
        if isinstance(arg, torch.Tensor):
            # Asking a device for its type takes as long as a tiny op.
            return _cast_on("cuda" if arg.is_cuda else "cpu" if arg.is_cpu else arg.device.type)
    return _cast_on("cuda") or _cast_on("cpu")


def _cast_on(device: str) -> str | None:
    has_autocast = device in ("cuda", "cpu") or torch.amp.is_autocast_available(device)
    is_on = has_autocast and torch.is_autocast_enabled(device)
    return dtype_name(torch.get_autocast_dtype(device)) if is_on else None
