"""Copying autograd nodes into the log, without keeping them."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch.autograd.function import BackwardCFunction

from workbench.capture.blame import restore_formatted_stack
from workbench.capture.clock import tick
from workbench.capture.log import Log, NodeRecord, RawCall, RawSaved
from workbench.capture.states import RawState, read_state

LiveNode = Any
TAG = "workbench"
"""Our key in `node.metadata`. Sequence numbers would not do: each thread counts its own."""

_PARENTS = "workbench.parents"
"""Nodes that Python has seen are freed recursively, and a deep graph would overflow the C stack.

A node's edges keep its parents alive anyway. Holding them here as well makes their last release
go through Python's containers, which unwind such chains in a loop.
"""

ACCUMULATE_GRAD = torch._C._functions.AccumulateGrad
_BUILTIN_NAMES = {
    kind: kind.__name__
    for kind in vars(torch._C._functions).values()
    if isinstance(kind, type) and kind is not ACCUMULATE_GRAD
}
ANY_NUMBER = range(2**64)
RUNS_FIRST = range(2**64 - 1, 2**64)
"""The sequence number of the node that an op with no derivative leaves, to fail early."""
_ANOMALY_STACK = "traceback_"
_RAW_SAVED = "_raw_saved_"
_UNCLAIMED_CALLS_KEPT = 1024


class GraphReader:
    def __init__(self, log: Log) -> None:
        self.log = log
        self._custom_calls: dict[tuple[int, int], RawCall] = {}
        self.reads_saved = False
        self.deriving: NodeRecord | None = None
        """The node whose backward is making new ones."""
        self.on_made: Callable[[LiveNode, NodeRecord], None] | None = None
        """Told of each node just after its call, where saved tensors are read."""
        self.on_added: Callable[[LiveNode, NodeRecord], None] | None = None
        """Told of every node, where saved tensors are read."""
        self.on_parameter_used: Callable[[RawCall], None] | None = None

    def expect_custom_node(self, node: LiveNode, call: RawCall) -> None:
        """Keep a `Function.apply` call until its node, which cannot be tagged yet, turns up."""
        if len(self._custom_calls) >= _UNCLAIMED_CALLS_KEPT:
            del self._custom_calls[next(iter(self._custom_calls))]
        self._custom_calls[id(node), id(type(node))] = call

    def expected_call(self, node: LiveNode) -> RawCall | None:
        return self._custom_calls.get((id(node), id(type(node))))

    def read(
        self,
        root: LiveNode,
        call: RawCall | None = None,
        made: range = range(0),
        operands: Iterable[object] = (),
    ) -> NodeRecord:
        """Record `root` and every unrecorded node under it.

        `call` made those whose sequence number is in `made`, and was given `operands`.
        """
        record: NodeRecord | None = root.metadata.get(TAG) or self._add(root, call, made, operands)
        pending = [] if record else [root]
        while pending:
            node = pending[-1]
            record = node.metadata.get(TAG) or self._add(node, call, made, operands)
            if record:
                pending.pop()
            else:
                parents = [parent for parent, _ in node.next_functions if parent is not None]
                pending += [parent for parent in reversed(parents) if TAG not in parent.metadata]
        assert record is not None
        return record

    def _add(
        self, node: LiveNode, call: RawCall | None, made: range, operands: Iterable[object]
    ) -> NodeRecord | None:
        """None if one of the node's parents has to be added first."""
        edges: list[int] = []
        needs_watching = False
        parents = []
        leaves: tuple[NodeRecord, ...] = ()
        for parent, slot in node.next_functions:
            if parent is None:
                edges += (0, 0)
                continue
            known = parent.metadata.get(TAG)
            if known is None:
                if type(parent) is not ACCUMULATE_GRAD:
                    return None
                known = self._add(parent, call, made, operands)
            edges += (known.id, slot)
            parents.append(parent)
            if known.needs_watching:
                needs_watching = True
            if known.leaf:
                leaves += (known,)
        kind = type(node)
        maker = call if node._sequence_nr() in made else None
        name = _BUILTIN_NAMES.get(kind)
        record = NodeRecord(tick(), name or kind.__name__, tuple(edges), maker, needs_watching)
        record.leaves = leaves
        if self.deriving is not None:
            record.derived_from, record.needs_watching = self.deriving, True
        if name is not None:
            pass
        elif kind is ACCUMULATE_GRAD:
            record.call = record.derived_from = maker = None
            variable = node.variable
            record.leaf = read_state(variable)
            record.needs_watching = bool(variable._backward_hooks)
            if call and self.on_parameter_used and type(variable) is torch.nn.Parameter:
                self.on_parameter_used(call)
        elif isinstance(node, BackwardCFunction):
            record.call = self._claim_custom_call(node, operands) or maker
            record.needs_watching = True
        else:
            record.name = node.name()
        if self.reads_saved and maker is not None:
            record.saved, record.saved_when_made = read_saved(node), True
            self.log.pad_for(len(record.saved) + len(edges))
            if self.on_made is not None:
                self.on_made(node, record)
        if self.reads_saved and self.on_added is not None:
            self.on_added(node, record)
        metadata = node.metadata
        if _ANOMALY_STACK in metadata:
            metadata[_ANOMALY_STACK] = restore_formatted_stack(metadata[_ANOMALY_STACK])
        metadata[TAG], metadata[_PARENTS] = record, parents
        self.log.nodes.append(record)
        return record

    def _claim_custom_call(self, node: LiveNode, operands: Iterable[object]) -> RawCall | None:
        call = self._custom_calls.pop((id(node), id(type(node))), None)
        if call is not None:
            # `apply` returns out of our sight, so its outputs are read where they are first used.
            for operand in operands:
                if isinstance(operand, torch.Tensor) and _is_output_of(operand, node):
                    # Those of a compiled region were read before they had a graph.
                    others = [state for state in call.outputs if state.identity != id(operand)]
                    call.outputs = (*others, read_state(operand))
        return call


def _is_output_of(tensor: torch.Tensor, node: LiveNode) -> bool:
    try:
        return tensor.requires_grad and tensor.grad_fn is node
    except RuntimeError:
        return False


def parents_of(node: LiveNode) -> list[LiveNode]:
    """For a node that may never have been recorded."""
    metadata = node.metadata
    if _PARENTS not in metadata:
        metadata[_PARENTS] = [parent for parent, _ in node.next_functions if parent is not None]
    return metadata[_PARENTS]  # type: ignore[no-any-return]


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
    if type(node).__name__ == "CopySlices":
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


def read_saved(node: LiveNode) -> RawSaved:
    saved: list[tuple[str, RawState | None]] = []
    for name, slot in saved_slots(node):
        if slot.unpack_hook is not None:
            saved.append((name, None))
        elif (tensor := slot.data) is not None:
            saved.append((name, read_state(tensor)))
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
