"""What torch tells of each of its functions: its name, its path and its parameters."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

import torch

from workbench.analysis import op_facts
from workbench.record.data import TAKE_DATA
from workbench.record.source import Place
from workbench.sources.code import Code
from workbench.torchapi.tensors import dtype_name

_STARTS_BACKWARD = (torch.Tensor.backward, torch.autograd.backward, torch.autograd.grad)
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


@dataclass(frozen=True, slots=True, eq=False)
class TorchCallee:
    """A record's `Callee`, with the flags that the recorder needs at every call."""

    name: str
    function: Callable[..., Any] | None = None
    """Only torch's own, since another's closure could hold tensors."""
    forward: Code | None = None
    """Of a custom Function."""
    is_query: bool = False
    is_attribute: bool = False
    starts_backward: bool = False
    takes_data: bool = False
    may_draw: bool = False
    """It may take random numbers."""
    escapes_autograd: bool = False
    """It hands out values or memory that autograd does not follow."""
    is_in_place: bool = False
    may_write: bool = False
    """Its name need not tell, so versions are compared afterwards."""
    may_repeat: bool = False
    """What it makes follows from its arguments, so a call can be logged as a `Repeat`."""
    is_plain: bool = field(init=False)
    """It is logged, and nothing more needs doing."""

    def __post_init__(self) -> None:
        special = self.is_attribute, self.starts_backward, self.takes_data, self.may_draw
        is_plain = not (any(special) or self.escapes_autograd or self.may_write)
        object.__setattr__(self, "is_plain", is_plain)

    @property
    def path(self) -> str | None:
        return _public_path(self.function)

    @property
    def definition(self) -> Place | None:
        return self.forward.first_line() if self.forward else None

    def names(self, args: tuple[Any, ...]) -> tuple[str | None, ...]:
        names: list[str | None] = list(_parameter_names(self.function))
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


def is_repeatable(function: Callable[..., Any]) -> bool:
    """A collective would wait for its peers, and a library's op can be anyone's Python."""
    if isinstance(function, (torch._ops.OpOverload, torch._ops.OpOverloadPacket)):
        return str(function).startswith("aten.")
    return not (getattr(function, "__module__", None) or "").startswith("torch.distributed")


def callee_of(function: Callable[..., Any]) -> TorchCallee:
    name = _name_of(function)
    is_torchs = is_in_torch(getattr(function, "__module__", None) or "torch")
    starts_backward = any(function is start for start in _STARTS_BACKWARD)
    is_builtin = inspect.isbuiltin(function) or inspect.ismethoddescriptor(function)
    escapes = (op_facts.SKIPS_THE_VERSION, op_facts.GIVES_A_FLOAT, op_facts.EXPORTS)
    writes = (op_facts.IN_PLACE, op_facts.UPDATES_RUNNING_STATISTICS)
    callee = TorchCallee(
        name=name,
        function=function if is_torchs else None,
        is_query=is_torchs and op_facts.QUERIES[name],
        is_attribute=op_facts.ATTRIBUTES[name] and not starts_backward,
        starts_backward=starts_backward,
        takes_data=name in TAKE_DATA,
        may_draw=op_facts.RANDOM[name] or op_facts.MAY_DRAW[name],
        escapes_autograd=any(names[name] for names in escapes),
        is_in_place=op_facts.IN_PLACE[name],
        may_write=any(names[name] for names in writes) or not (is_builtin or starts_backward),
    )
    is_special = starts_backward or callee.escapes_autograd or callee.is_attribute
    has_data = callee.takes_data and name != "__getitem__"
    if is_torchs and is_repeatable(function) and not (is_special or has_data):
        callee = replace(callee, may_repeat=True)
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
        function = torch.overrides.get_testing_overrides().get(function)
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
            if inspect.getattr_static(owner, spelling, None) is function:
                return f"{path}.{spelling}"
    if inspect.getattr_static(torch._C.TensorBase, name, None) is function:
        return f"torch.Tensor.{name}"
    # Some that `F` offers are wrappers which pick between two inner functions.
    if getattr(function, "__module__", None) == "torch.nn.functional":
        return f"torch.nn.functional.{name.removeprefix('_')}"
    return torch.overrides.resolve_name(function)  # type: ignore[no-any-return]


def autocast_dtype(args: tuple[Any, ...]) -> str | None:
    """What autocast is casting to on the device of a call's first tensor, if it has one."""
    devices = [arg.device.type for arg in args if isinstance(arg, torch.Tensor)]
    for device in devices[:1] or ("cuda", "cpu"):
        if torch.amp.is_autocast_available(device) and torch.is_autocast_enabled(device):
            return dtype_name(torch.get_autocast_dtype(device))
    return None
