"""Calls, writes, nodes and backward passes. Their ids share one clock: lower is earlier."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, NamedTuple, TypeAlias

from workbench.record.gradients import GradientStep
from workbench.record.holders import Census
from workbench.record.memory import MemoryLog
from workbench.record.source import Place, Stack, principal_place
from workbench.record.summaries import Flow, Summaries
from workbench.record.tensors import Footprint, NamedTensor, TensorState

if TYPE_CHECKING:
    from workbench.record.incidents import Incident

END_OF_TIME = 2**63
"""A moment after every id."""

_STARTS_BACKWARD = ("torch.Tensor.backward", "torch.autograd.backward", "torch.autograd.grad")
EXPORTS = ("numpy", "__array__", "__dlpack__")
"""The calls that hand a tensor's memory to another library."""
UPDATE = "update"
"""The name of the one call that stands for all the sums of an optimizer's routine step."""
BROADCAST = "DDP's buffer broadcast"
DECLARED_WRITE = "increment_version"
"""Code that writes where no mode sees it tells autograd by this call."""
_COMPILED_RUNTIME = ("torch/_functorch/aot_autograd.py", "torch/_functorch/_aot_autograd/")

Value: TypeAlias = "TensorState | tuple[Value, ...] | str | int | float | complex | None"
"""An argument. Anything but a tensor, a sequence or a number is kept as source-like text."""


def tensors_in(value: Value) -> Iterator[TensorState]:
    if isinstance(value, TensorState):
        yield value
    elif isinstance(value, tuple):
        for item in value:
            yield from tensors_in(item)


class Argument(NamedTuple):
    name: str | None
    value: Value


@dataclass(frozen=True, slots=True)
class Module:
    path: str
    """As in `named_modules()` of the outermost module that was called; empty for that one."""
    type_name: str
    built: Place | None = None

    def __str__(self) -> str:
        if not self.path:
            return self.type_name
        return f"{'layer ' if self.path[0].isdigit() else ''}{self.path} ({self.type_name})"


class Write(NamedTuple):
    """The tensor that a write went through, on either side of it."""

    before: TensorState
    after: TensorState


@dataclass(frozen=True, slots=True)
class Op:
    """One call into torch."""

    id: int
    name: str
    arguments: tuple[Argument, ...] = ()
    outputs: tuple[TensorState, ...] = ()
    writes: tuple[Write, ...] = ()
    stack: Stack = field(default=(), repr=False)
    module: Module | None = None
    optimizer: str | None = None
    """The class of the optimizer whose `step` made the call."""
    grad_enabled: bool = True
    autocast: str | None = None
    """The dtype that autocast was casting to."""
    in_function: bool = False
    """Made inside a custom Function, whose own node stands for it in the graph."""
    is_in_backward: bool = False
    """Made by a custom backward, a hook or a recomputation."""
    positional_count: int = 0
    function: str | None = None
    """Where torch keeps it: `torch.Tensor.add`, `torch.nn.functional.relu`."""
    definition: Place | None = field(default=None, repr=False)
    """For `Function.apply`, the first line of that Function's `forward`."""
    _by_footprint: dict[Footprint, list[TensorState]] = field(
        default_factory=dict, init=False, repr=False, compare=False
    )

    @property
    def place(self) -> Place | None:
        return principal_place(self.stack)

    @property
    def inputs(self) -> tuple[TensorState, ...]:
        return tuple(tensors_in(tuple(argument.value for argument in self.arguments)))

    @property
    def starts_backward(self) -> bool:
        return self.function in _STARTS_BACKWARD

    @property
    def is_compiled(self) -> bool:
        """A region of `torch.compile`, or a call that one made."""
        for place in reversed(self.stack):
            if place.is_user or place.label.startswith(_COMPILED_RUNTIME):
                return not place.is_user
        return False

    def outputs_over(self, footprint: Footprint) -> Sequence[TensorState]:
        # `unbind` can give many thousands, and is asked about each.
        if not self._by_footprint:
            for output in self.outputs:
                self._by_footprint.setdefault(output.footprint, []).append(output)
        return self._by_footprint.get(footprint, ())

    def argument(self, name: str) -> Value:
        return next((value for key, value in self.arguments if key == name), None)


class Edge(NamedTuple):
    """Where one of a node's gradients goes: to output `slot` of the forward op behind `node`."""

    node: int
    slot: int


@dataclass(frozen=True, slots=True)
class Saved:
    name: str
    tensor: TensorState | None
    """As it was when read. None if saved-tensor hooks had packed it."""
    version: int | None
    """Its version when it was saved, if that was recorded."""


Gradients = tuple[TensorState | None, ...]


@dataclass(frozen=True, slots=True)
class NodeRun:
    """A node's part in the latest watched backward pass that reached it."""

    id: int
    received: Gradients
    sent: Gradients | None
    """One per edge. None if the node did not finish, or is a leaf."""


@dataclass(frozen=True, slots=True)
class Node:
    """One node of the autograd graph."""

    id: int
    name: str
    edges: tuple[Edge | None, ...] = ()
    op: Op | None = field(default=None, repr=False)
    """The forward call that made it, if that was recorded."""
    saved: tuple[Saved, ...] | None = field(default=None, repr=False)
    """None if they were not read."""
    run: NodeRun | None = field(default=None, repr=False)
    leaf: TensorState | None = field(default=None, repr=False)
    derived_from: Node | None = field(default=None, repr=False)
    """The node whose backward made this one, under `create_graph`."""

    @property
    def place(self) -> Place | None:
        return self.op.place if self.op else None

    @property
    def module(self) -> Module | None:
        return self.op.module if self.op else None

    @property
    def inputs(self) -> tuple[TensorState, ...]:
        return self.op.inputs if self.op else ()

    @property
    def outputs(self) -> tuple[TensorState, ...]:
        if self.leaf:
            return (self.leaf,)
        return self.op.outputs if self.op else ()


class Outline(NamedTuple):
    """As much of a node as a walk over a very large graph can afford."""

    name: str
    parents: Sequence[int]
    run_id: int | None
    op_id: int | None
    is_leaf: bool


@dataclass(frozen=True, slots=True, eq=False)
class ModuleCall:
    """A module, as called from one place. Every pass through that place shares this object."""

    module: Module
    caller: ModuleCall | None


@dataclass(frozen=True, slots=True, eq=False)
class Site:
    """A call stack. Calls with the same stack, in the same modules, share this object."""

    inside: ModuleCall | None


@dataclass(frozen=True, slots=True)
class Backward:
    """One call of `backward` or `grad`."""

    id: int
    stack: Stack = field(repr=False)
    roots: tuple[int, ...] = ()
    retain_graph: bool = False
    create_graph: bool = False
    finished: bool = False
    is_partial: bool = False
    """It was given `inputs`, so it ran only the nodes that lead to them."""
    is_nested: bool = False
    """Made from inside another, as a reentrant checkpoint's is."""
    outputs: tuple[TensorState, ...] = field(default=(), repr=False)
    """The tensors that it started from."""
    graphless: tuple[Node, ...] = field(default=(), repr=False)
    """Under `create_graph`, the custom nodes whose gradients lost all or part of their graph."""
    op: Op | None = field(default=None, repr=False)
    """The call itself, which is among the `ops` only once it has returned."""

    @property
    def place(self) -> Place | None:
        return principal_place(self.stack)


class GradSwitch(NamedTuple):
    """A call that turned gradients off."""

    id: int
    stack: Stack
    is_block: bool
    """By `with` or a decorator, which turn them on again."""


@dataclass(frozen=True, slots=True)
class ExpectedGradient:
    """What autograd wants from a custom backward for one argument of the forward."""

    name: str
    is_tensor: bool | None
    """None if the forward call was not recorded and the argument needs no gradient."""
    tensor: TensorState | None
    """The shape, dtype and device wanted, or None if no gradient is needed."""


@dataclass(frozen=True, slots=True)
class CustomBackward:
    """A run of the `backward` of a `torch.autograd.Function`."""

    function: str
    is_torchs: bool
    """Checkpointing and torch.compile are custom Functions too."""
    definition: Place | None
    received: Gradients
    expected: tuple[ExpectedGradient, ...]
    returned: tuple[Value, ...] | None
    """None if it raised."""
    returned_at: Place | None


@dataclass(frozen=True, slots=True)
class Suspect:
    """A node that may be the broken one, with its saved tensors as the failure left them."""

    node: Node
    saved: tuple[Saved, ...]


@dataclass(frozen=True, slots=True)
class Failure:
    """An error that came out of torch and that the program did not handle."""

    id: int
    error_type: str
    message: str
    stack: Stack = field(default=(), repr=False)
    """Where it was raised."""
    op: Op | None = None
    backward: Backward | None = None
    suspects: tuple[Suspect, ...] = ()
    """Likeliest first. Exactly one when the broken node is known."""
    custom: CustomBackward | None = None
    in_hook: bool = False
    ranges: Mapping[TensorState, tuple[int, int]] = field(default_factory=dict)
    """The least and greatest value of the op's integer inputs, at the full level."""
    launch_blocking: bool = False
    freed_by: Backward | None = None
    """The earlier pass that freed the broken node."""
    incident: Incident | None = None
    """What the checks saw that brought the error about."""
    census: Census | None = None
    """What held memory, if an allocation failed."""

    @property
    def place(self) -> Place | None:
        return principal_place(self.stack)

    @property
    def node(self) -> Node | None:
        return self.suspects[0].node if len(self.suspects) == 1 else None


@dataclass(frozen=True, slots=True)
class Recording:
    """All that is known of a run. The mappings are in id order, and may decode on demand."""

    ops: Mapping[int, Op] = field(default_factory=dict)
    nodes: Mapping[int, Node] = field(default_factory=dict)
    outlines: Mapping[int, Outline] = field(default_factory=dict)
    ops_taking: Mapping[int, Sequence[int]] = field(default_factory=dict)
    """By storage, the ids of the calls that were given it."""
    ops_giving: Mapping[int, Sequence[int]] = field(default_factory=dict)
    """By storage, the ids of the calls that made it, viewed it or wrote to it."""
    ops_laying_out: Mapping[Footprint, Sequence[int]] = field(default_factory=dict)
    """The same calls, by the layout that they gave."""
    sites: Mapping[int, Site] = field(default_factory=dict)
    """By the id of each of the `calls`."""
    backwards: Mapping[int, Backward] = field(default_factory=dict)
    gradient_steps: Mapping[int, GradientStep] = field(default_factory=dict)
    grad_switches: Mapping[int, GradSwitch] = field(default_factory=dict)
    memory: Callable[[], MemoryLog] = MemoryLog
    """Empty unless the full level was on."""
    calls: Mapping[int, Op] = field(default_factory=dict)
    """The `ops`, and the evicted or unlogged calls that a node or the memory ledger tells of."""
    summaries: Mapping[int, Summaries] = field(default_factory=dict)
    """By call id, one for each output. Only if they were asked for, as are the `flows`."""
    flows: Mapping[int, Flow] = field(default_factory=dict)
    values_of: Callable[[TensorState], object] = lambda _tensor: None
    """A tensor's elements as they are now, if its memory is still there."""
    names: Sequence[NamedTensor] = ()
    failure: Failure | None = None
    evicted: bool = False
    """The buffer filled up, so the oldest calls are gone."""
