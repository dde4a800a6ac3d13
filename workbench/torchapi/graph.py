"""Reading live autograd nodes, without unpacking what they saved through any hook."""

from __future__ import annotations

import functools
import inspect
from bisect import bisect_right
from collections import OrderedDict
from collections.abc import Callable, Iterable, Iterator
from operator import attrgetter, methodcaller
from typing import Any
from weakref import ref

import torch
from torch import Tensor
from torch.autograd import Function
from torch.autograd.function import BackwardCFunction

from workbench.analysis.op_facts import TRAINING_ONLY_NODES, saved_tensor_readers
from workbench.common import cpython
from workbench.record.graph import Node, Saved
from workbench.record.ops import Op
from workbench.torchapi.tensors import read_state
from workbench.torchapi.tracebacks import restore_formatted_stack
from workbench.torchapi.wrapping import OwnHook

LiveNode = Any
ROW = "workbench"
"""The key of a node's latest row in its `metadata`. Each thread counts its own sequence numbers."""
PARENTS = "workbench.parents"
"""Nodes that Python has seen are freed recursively, and a deep graph would overflow the C stack.

A node's edges keep its parents alive anyway. Holding them here as well makes their last release
go through Python's containers, which unwind such chains in a loop.
"""
_LEAF = "workbench.leaf"
ANOMALY_STACK = "traceback_"
ACCUMULATE_GRAD = torch._C._functions.AccumulateGrad
_COPY_SLICES = torch._C._functions.CopySlices  # type: ignore[attr-defined]
BUILTIN_NAMES = {
    kind: kind.__name__
    for kind in vars(torch._C._functions).values()
    if isinstance(kind, type) and kind is not ACCUMULATE_GRAD
}
LAST_SEQUENCE_NR = 2**64 - 1
"""An op with no derivative leaves a node with this one, so that it runs first and fails early."""
_creation_meta_of = torch._C._autograd._get_creation_meta
_ORDINARY_VIEW = torch._C._autograd.CreationMeta.DEFAULT
_RAW_SAVED, _SAVED = "_raw_saved_", "_saved_"

next_sequence_nr: Callable[[], int] = torch.autograd._get_sequence_nr  # type: ignore[attr-defined]
sequence_nr: Callable[[LiveNode], int] = methodcaller("_sequence_nr")
running_node: Callable[[], LiveNode] = torch._C._current_autograd_node


class UnseenNodes:
    """The main thread's calls whose nodes have not been shown to Python, in the order of making."""

    def __init__(self) -> None:
        self.young: list[Any] = []
        self._old: list[Any] = []

    def start(self) -> None:
        """Not before it has a call, since a node with no row is looked for in every table."""
        _tables.add(ref(self, _tables.discard))

    def age(self) -> list[Any]:
        self.young, self._old = [], self.young
        return self.young

    def row_numbered(self, number: int) -> Node | None:
        for calls in (self.young, self._old):
            if calls and calls[0].first_number <= number:
                call = calls[bisect_right(calls, number, key=_FIRST_NUMBER) - 1]
                return call.node_numbered(number)  # type: ignore[no-any-return]
        return None


_tables: set[ref[UnseenNodes]] = set()
_FIRST_NUMBER = attrgetter("first_number")


def row_of(node: LiveNode) -> Node | None:
    if node is None:
        return None
    row: Node | None = node.metadata.get(ROW)
    return row_by_number(node) if row is None else row


def row_by_number(node: LiveNode) -> Node | None:
    """The node keeps the row from then on. The name tells it from another thread's."""
    number = sequence_nr(node)
    for reference in list(_tables):  # Unlike `tuple`, it starts no collection halfway through.
        table = reference()
        row = None if table is None else table.row_numbered(number)
        if row is not None and row.name == BUILTIN_NAMES.get(type(node)):
            metadata = node.metadata
            metadata[ROW] = row
            if ANOMALY_STACK in metadata:
                metadata[ANOMALY_STACK] = restore_formatted_stack(metadata[ANOMALY_STACK])
            return row
    return None


class HeldLeaf:
    """Stored in a leaf's node, which holds the leaf anyway. Neither takes a weak reference."""

    __slots__ = ("__weakref__", "tensor")

    def __init__(self, tensor: Tensor) -> None:
        self.tensor = tensor


def weak_leaf(node: LiveNode) -> ref[HeldLeaf]:
    """It is alive for as long as the AccumulateGrad node is."""
    metadata = node.metadata
    if _LEAF not in metadata:
        metadata[_LEAF] = HeldLeaf(node.variable)
        cpython.untrack(metadata[_LEAF])  # So that no search of the heap takes it for an owner.
    return ref(metadata[_LEAF])


def grad_fn_of(tensor: Tensor) -> LiveNode:
    try:
        return tensor.grad_fn
    except RuntimeError:  # A view whose base has changed in a way that autograd cannot replay.
        return None


def may_be_outdated(tensor: Tensor) -> bool:
    """Asking such a view for its node would rebuild it early, and so reorder the backward pass.

    Autograd never rebuilds one that a custom Function has returned. It raises instead.
    """
    if tensor._base is None or not (tensor.requires_grad and tensor._version > 0):
        return False
    return bool(_creation_meta_of(tensor) == _ORDINARY_VIEW)


def made_by(op: Op, results: Iterable[Tensor]) -> list[LiveNode]:
    """The nodes of an op that has just been recorded, each after its parents."""
    made: dict[int, LiveNode] = {}
    pending = list(map(grad_fn_of, results))
    for node in pending:
        row = None if node is None else node.metadata.get(ROW)
        if row is not None and row.op is op and row.id not in made:
            made[row.id] = node
            pending += [parent for parent, _ in node.next_functions]
    return [made[node_id] for node_id in sorted(made)]


def parents_of(node: LiveNode) -> list[LiveNode]:
    """For a node that may never have been recorded."""
    metadata = node.metadata
    if PARENTS not in metadata:
        metadata[PARENTS] = [parent for parent, _ in node.next_functions if parent is not None]
    return metadata[PARENTS]  # type: ignore[no-any-return]


def reachable(roots: Iterable[LiveNode]) -> list[LiveNode]:
    nodes = list(dict.fromkeys(roots))
    seen = set(nodes)
    for node in nodes:
        for parent, _ in node.next_functions:
            if parent is not None and parent not in seen:
                seen.add(parent)
                nodes.append(parent)
    return nodes


@functools.lru_cache(maxsize=2048)
def _saved_attributes(kind: type) -> list[tuple[str, str]]:
    attributes = (name for name in dir(kind) if name.startswith(_RAW_SAVED))
    return [(attribute, attribute.removeprefix(_RAW_SAVED)) for attribute in attributes]


def saving_node(node: LiveNode) -> LiveNode:
    """An in-place op on a view keeps its real node inside a CopySlices; torch 2.14 shows it."""
    if type(node) is _COPY_SLICES:
        return getattr(node, "_wrapped_node", None) or node
    return node


def saved_slots(node: LiveNode) -> list[tuple[str, Any]]:
    """Each place where a node may keep a tensor, without unpacking it."""
    node, slots = saving_node(node), []
    for attribute, name in _saved_attributes(type(node)):  # type: ignore[arg-type]
        try:
            slot = getattr(node, attribute)
        except RuntimeError:  # A list of saved tensors raises once it is freed.
            continue
        if type(slot) is tuple:
            slots += [(f"{name}[{i}]", item) for i, item in enumerate(slot) if item is not None]
        elif slot is not None:
            slots.append((name, slot))
    return slots


def read_saved(node: LiveNode) -> tuple[Saved, ...]:
    """Each has the version that it is at now."""
    saved = []
    for name, slot in saved_slots(node):
        if slot.unpack_hook is not None:
            saved.append(Saved(name, None, None))
        elif (tensor := slot.data) is not None:
            state = read_state(tensor)
            saved.append(Saved(name, state, state.version))
    return tuple(saved)


def unpack_error(node: LiveNode) -> str | None:
    """What autograd says when it unpacks this node's saved tensors, if it refuses."""
    if any(slot.unpack_hook is not None for _, slot in saved_slots(node)):
        return None  # Unpacking would run the user's hook.
    node = saving_node(node)
    is_custom = isinstance(node, BackwardCFunction)
    if is_custom and getattr(node._forward_cls, "clear_saved_tensors_on_access", False):
        return None
    for attribute, _ in _saved_attributes(type(node)):  # type: ignore[arg-type]
        try:
            getattr(node, "saved_tensors" if is_custom else attribute.removeprefix("_raw"))
        except RuntimeError as error:
            return str(error)
    return None


def saved_settings(node: LiveNode) -> Iterator[tuple[str, str]]:
    """What a node keeps beside tensors."""
    names = dir(type(node))
    for name in names:
        if name.startswith(_SAVED) and f"_raw{name}" not in names:
            yield name.removeprefix(_SAVED), str(getattr(node, name))


def edges_reading(node: LiveNode, saved_name: str) -> tuple[int, ...] | None:
    """The edges whose gradient depends on a saved tensor's values. None if every one may."""
    inner = saving_node(node)
    if saved_name in ("running_mean", "running_var") and _uses_the_batchs_statistics(inner):
        return ()
    edges = saved_tensor_readers(type(inner).__name__).get(saved_name)
    return None if edges and inner is not node else edges


def _uses_the_batchs_statistics(node: LiveNode) -> bool:
    """The flag has three names among the nodes of BatchNorm and of its backward."""
    flags = (getattr(node, f"_saved_{name}", False) for name in ("training", "train", "update"))
    return any(flags) or TRAINING_ONLY_NODES[type(node).__name__]


def expected_gradients(node: LiveNode) -> list[Any]:
    """The `shape`, `dtype` and `device` of each gradient that a node takes."""
    return list(node._input_metadata)


def function_of(node: LiveNode) -> Any:
    """The `torch.autograd.Function` behind a custom node, or None."""
    return getattr(node, "_forward_cls", None)


def is_in_a_graph(ctx: LiveNode) -> bool:
    """Not if it was applied with gradients off, or if the program has kept it past its graph."""
    try:
        return ctx.metadata is not None
    except RuntimeError:
        return False


def is_compiled(node: LiveNode) -> bool:
    return hasattr(node._forward_cls, "_aot_id")


def takes_ctx(function: Any) -> bool:
    return function.setup_context is Function.setup_context


def forward_parameters(function: Any) -> list[str]:
    parameters = inspect.signature(function.forward).parameters.values()
    names = [p.name for p in parameters if p.kind is not p.VAR_POSITIONAL]
    return names[1:] if takes_ctx(function) else names


def is_once_differentiable(node: LiveNode) -> bool:
    method = node._forward_cls.backward
    while method is not None:
        if getattr(getattr(method, "__code__", None), "co_qualname", "").startswith("once_diff"):
            return True
        method = getattr(method, "__wrapped__", None)
    return False


class HookHandle:
    """For one of our own hooks. Unlike a `RemovableHandle`, it takes none of the program's ids."""

    __slots__ = ("_hooks", "_key")

    def __init__(self, hooks: dict[int, Any], hook: Callable[..., Any]) -> None:
        self._hooks, self._key = hooks, -cpython.identity(hook)
        hooks[self._key] = hook

    def remove(self) -> None:
        self._hooks.pop(self._key, None)


def register_hook(_: object, register: Callable[..., Any], hooks: Any, hook: Any) -> Any:
    """Torch passes a node's table of hooks, if it has one yet, and wants the table back."""
    if type(hook) is not OwnHook:
        return register(hooks, hook)
    hooks = OrderedDict() if hooks is None else hooks
    return hooks, HookHandle(hooks, hook)
