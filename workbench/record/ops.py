"""Calls into torch."""

from __future__ import annotations

import functools
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol, TypeAlias

from msgspec.structs import replace

from workbench.record.frames import Event, Module, ResolvedFrame
from workbench.record.source import Place
from workbench.record.tensors import Footprint, TensorState

UPDATE = "update"
"""The name of the one op that stands for all the arithmetic of an optimizer's step."""
BROADCAST = "DDP's buffer broadcast"
COMPILED_REGION, CHECKPOINT = "CompiledFunction.apply", "CheckpointFunction.apply"
TORCHSCRIPT = "TorchScript"
"""A call of a scripted or traced function. A module's parameters are its keyword `weights`."""
DECLARED_WRITE = "increment_version"
"""Code that writes where no mode sees it tells autograd by this call."""

_STARTS_BACKWARD = ("torch.Tensor.backward", "torch.autograd.backward", "torch.autograd.grad")
_COMPILED_RUNTIME = ("torch/_functorch/aot_autograd.py", "torch/_functorch/_aot_autograd/")

Value: TypeAlias = "TensorState | tuple[Value, ...] | str | int | float | complex | None"
"""An argument. Anything but a tensor, a sequence or a number is kept as source-like text."""


def states_in(values: Iterable[Any]) -> list[TensorState]:
    """The tensors among some arguments."""
    states = []
    for value in values:
        if type(value) is TensorState:
            states.append(value)
        elif type(value) is tuple:
            states += states_in(value)
    return states


def tensors_in(value: Value) -> Iterator[TensorState]:
    return iter(states_in((value,)))


def value_of(argument: Any) -> Value:
    """The recorder keeps a dtype or a device as it is, since making text of it takes time."""
    if type(argument) is tuple:
        return tuple(map(value_of, argument))
    if argument is None or isinstance(argument, (TensorState, int, float, complex, str)):
        return argument
    return "..." if argument is ... else str(argument)


class Argument(NamedTuple):
    name: str | None
    value: Value


class Write(NamedTuple):
    """The tensor that a write went through, on either side of it."""

    before: TensorState
    after: TensorState


class Callee(Protocol):
    """The function that an op called."""

    @property
    def name(self) -> str: ...

    @property
    def path(self) -> str | None:
        """Where torch keeps it: `torch.Tensor.add`, `torch.nn.functional.relu`."""

    @property
    def definition(self) -> Place | None:
        """For `Function.apply`, the first line of that Function's `forward`."""

    def names(self, args: tuple[Any, ...]) -> tuple[str | None, ...]:
        """One for each positional argument, or None where torch does not tell."""


@dataclass(frozen=True, slots=True)
class ResolvedCallee:
    """A callee that needs no torch to describe, as it is in a file."""

    name: str
    path: str | None = None
    definition: Place | None = None
    parameters: tuple[str | None, ...] = ()

    def names(self, args: tuple[Any, ...]) -> tuple[str | None, ...]:
        return (*self.parameters, *[None] * len(args))[: len(args)]


class Op(Event, frozen=True, gc=False, eq=False):
    """One call into torch."""

    callee: Callee
    grad_enabled: bool = True
    autocast: str | None = None
    """The dtype that autocast was casting to."""
    args: tuple[Any, ...] = ()
    kwargs: dict[str, Any] | None = None
    outputs: tuple[TensorState, ...] = ()
    """What it returned, then what it wrote to without returning it."""

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Op) and (self.id, self.name) == (other.id, other.name)

    __ne__ = object.__ne__  # A Struct's own would not ask `__eq__`.

    def __hash__(self) -> int:
        return self.id

    def __repr__(self) -> str:
        return f"<Op {self.name} at {self.place}>"

    @property
    def name(self) -> str:
        return self.callee.name

    @property
    def function(self) -> str | None:
        return self.callee.path

    @property
    def definition(self) -> Place | None:
        return self.callee.definition

    @property
    def module(self) -> Module | None:
        return self.frame.module

    @property
    def optimizer(self) -> str | None:
        return self.frame.optimizer

    @property
    def in_function(self) -> bool:
        return self.frame.in_function

    @property
    def is_in_backward(self) -> bool:
        return self.frame.in_backward

    @property
    def is_in_a_hook(self) -> bool:
        """One that a backward pass runs."""
        frame: Any = self.frame
        return frame.in_backward and not (frame.in_function or getattr(frame, "region", None))

    @property
    def given(self) -> tuple[Any, ...]:
        """Every argument, positional or not."""
        return (*self.args, *self.kwargs.values()) if self.kwargs else self.args

    @property
    def arguments(self) -> tuple[Argument, ...]:
        names = (*self.callee.names(self.args), *(self.kwargs or ()))
        return tuple(map(Argument, names, map(value_of, self.given)))

    @property
    def inputs(self) -> tuple[TensorState, ...]:
        return tuple(states_in(self.given))

    @property
    def new_storages(self) -> set[int]:
        return {each.storage for each in self.outputs} - {each.storage for each in self.inputs}

    @property
    def writes(self) -> tuple[Write, ...]:
        inputs = {tensor.identity: tensor for tensor in states_in(self.given)}
        is_fused = self.is_a_fused_update
        return tuple(
            Write(before, after)
            for after in self.outputs
            if (before := inputs.get(after.identity))
            and (is_fused or before.version != after.version)
        )

    @property
    def is_a_fused_update(self) -> bool:
        """A fused optimizer's kernel writes to the weights, and moves none of their versions."""
        return self.name.startswith("_fused_") and self.name.endswith("_")

    @property
    def starts_backward(self) -> bool:
        return self.name in ("backward", "grad") and self.function in _STARTS_BACKWARD

    @property
    def is_compiled(self) -> bool:
        """A region of `torch.compile`, or a call that one made."""
        for place in reversed(self.stack):
            if place.is_user or place.label.startswith(_COMPILED_RUNTIME):
                return not place.is_user
        return False

    def moved_to(self, place: Place) -> Op:
        """For a finding that is about a line which made no call of its own."""
        return replace(self, frame=ResolvedFrame((place,), self.module))

    def argument(self, name: str) -> Value:
        return next((value for key, value in self.arguments if key == name), None)

    def outputs_over(self, footprint: Footprint) -> Sequence[TensorState]:
        if len(self.outputs) < 16:
            return [output for output in self.outputs if output.footprint == footprint]
        return _outputs_by_footprint(self, id(self)).get(footprint, ())


@functools.lru_cache(maxsize=8)
def _outputs_by_footprint(op: Op, _identity: int) -> dict[Footprint, list[TensorState]]:
    """`unbind` can give many thousands, and is asked about each."""
    outputs: dict[Footprint, list[TensorState]] = {}
    for output in op.outputs:
        outputs.setdefault(output.footprint, []).append(output)
    return outputs
