"""The autograd graph, and the backward passes over it."""

from __future__ import annotations

from typing import NamedTuple

from msgspec import Struct

from workbench.record.frames import Event, Module
from workbench.record.ops import Op, tensors_in
from workbench.record.source import Place
from workbench.record.tensors import TensorState

Gradients = tuple[TensorState | None, ...]


class Edge(NamedTuple):
    """Where one of a node's gradients goes: to output `slot` of the forward op behind `node`."""

    node: int
    slot: int


class Saved(Struct, frozen=True, gc=False):
    name: str
    tensor: TensorState | None
    """As it was when read. None if saved-tensor hooks had packed it."""
    version: int | None
    """Its version when it was saved, if that was recorded."""


class NodeRun(Struct, frozen=True, gc=False):
    """A node's part in a backward pass that had hooks on it."""

    id: int
    received: Gradients
    sent: Gradients | None = None
    """One per edge. None if the node did not finish, or is a leaf."""


class Node(Struct, frozen=True, gc=False, eq=False):
    """One node of the autograd graph. Each run under hooks adds a row that has its `run`."""

    id: int
    name: str
    links: tuple[int, ...] = ()
    """The edges as pairs of node id and slot, flattened. Id 0 is no edge."""
    op: Op | None = None
    """The forward call that made it, if that was recorded."""
    needs_hooks: bool = False
    """Backward from here runs Python, a new second derivative, or a node that no replay can."""
    leaves: tuple[Node, ...] = ()
    """Its parents that are leaves. Those can last a whole run, and so drop out of the buffer."""
    depth: int = 0
    """The most edges on any path from here to a leaf."""
    saved: tuple[Saved, ...] | None = None
    """None if they were not read."""
    leaf: TensorState | None = None
    derived_from: Node | None = None
    """The node whose backward made this one, under `create_graph`."""
    run: NodeRun | None = None
    freed_by: int = 0
    """The first pass with hooks that ran it without keeping the graph."""
    is_repeatable: bool = True
    """False for a node of TorchScript, a transform or a library's op, which a replay may lack."""

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Node) and (self.id, self.name) == (other.id, other.name)

    __ne__ = object.__ne__  # A Struct's own would not ask `__eq__`.

    def __hash__(self) -> int:
        return self.id

    def __repr__(self) -> str:
        return f"<Node {self.id}: {self.name}{f' at {self.place}' if self.op else ''}>"

    @property
    def edges(self) -> tuple[Edge | None, ...]:
        pairs = zip(self.links[::2], self.links[1::2], strict=False)
        return tuple(Edge(node, slot) if node else None for node, slot in pairs)

    @property
    def parents(self) -> tuple[int, ...]:
        """One id for each edge, or 0."""
        return self.links[::2]

    @property
    def op_id(self) -> int | None:
        return self.op.id if self.op else None

    @property
    def run_id(self) -> int | None:
        return self.run.id if self.run else None

    @property
    def is_leaf(self) -> bool:
        return self.leaf is not None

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


class Backward(Event, frozen=True, gc=False):
    """One call of `backward` or `grad`. It has a row as it starts, and another as it ends."""

    roots: tuple[int, ...] = ()
    retain_graph: bool = False
    create_graph: bool = False
    is_partial: bool = False
    """It was given `inputs`, so it ran only the nodes that lead to them."""
    is_nested: bool = False
    """Made from inside another, as a reentrant checkpoint's is."""
    outputs: tuple[TensorState, ...] = ()
    """The tensors that it started from."""
    op: Op | None = None
    """The call itself, which is among the ops only once it has returned."""
    has_hooks: bool = False
    """On every node. Those of custom Functions have them in any pass."""
    has_ended: bool = False
    finished: bool = False
    """It ended without an error."""
    graphless: tuple[Node, ...] = ()
    """Under `create_graph`, the custom nodes whose gradients lost all or part of their graph."""
    is_concurrent: bool = False
    """Two threads' passes had overlapped by then, so its gradients were not followed."""

    @property
    def is_starting(self) -> bool:
        """It is the first of the two rows of an outermost call."""
        return not (self.has_ended or self.is_nested)

    @property
    def is_grad(self) -> bool:
        """It is a call of `grad`, which returns its gradients and fills no `.grad`."""
        return self.op is not None and self.op.name == "grad"

    @property
    def inputs(self) -> list[TensorState]:
        return list(tensors_in(self.op.argument("inputs"))) if self.op else []

    def asks_for(self, tensor: TensorState) -> bool:
        return not (self.is_partial and self.op) or any(map(tensor.is_same_tensor, self.inputs))

    def has_a_root_before(self, moment: int) -> bool:
        """Its graph had been made by then, and has waited for this pass."""
        return any(root < moment for root in self.roots)

    @property
    def starting_gradients(self) -> tuple[TensorState | None, ...]:
        """One for each output, or none at all if the call was given none."""
        names = ("gradient", "grad_tensors", "grad_outputs")
        for name, given in self.op.arguments if self.op else ():
            if name in names and given is not None:
                listed = given if isinstance(given, tuple) else (given,)
                return tuple(each if isinstance(each, TensorState) else None for each in listed)
        return ()


class GradSwitch(Event, frozen=True, gc=False):
    """A call that turned gradients off."""

    is_block: bool
    """By `with` or a decorator, which turn them on again."""
