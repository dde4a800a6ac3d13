"""Copying autograd nodes into the log, without keeping them."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Iterable
from weakref import ref

from msgspec.structs import replace
from torch import Tensor
from torch.autograd.function import BackwardCFunction

from workbench.common import cpython
from workbench.common.clock import tick
from workbench.common.faults import call_each, report_fault
from workbench.record.graph import Node, Saved
from workbench.record.ops import CHECKPOINT, COMPILED_REGION, Op
from workbench.record.tensors import TensorState
from workbench.recorder.probe import Probes
from workbench.recorder.repeats import Repeats
from workbench.torchapi.arguments import flatten_tensors
from workbench.torchapi.functions import is_repeatable
from workbench.torchapi.graph import (
    ACCUMULATE_GRAD,
    ANOMALY_STACK,
    BUILTIN_NAMES,
    PARENTS,
    ROW,
    LiveNode,
    grad_fn_of,
    is_in_a_graph,
    may_be_outdated,
    reachable,
    read_saved,
    row_by_number,
    sequence_nr,
)
from workbench.torchapi.modes import is_in_a_transform
from workbench.torchapi.tensors import backward_hooks_of, read_state
from workbench.torchapi.tracebacks import restore_formatted_stack

_UNCLAIMED_OPS_KEPT, _MOST_CUSTOM_NODES = 1024, 16_384
_LEAF_NAME = ACCUMULATE_GRAD.__name__


class NodeWriter:
    def __init__(self, probes: Probes, other: NodeWriter | None = None) -> None:
        """`other` is another thread's, which may use what this one's Functions return."""
        self._probes, self._log = probes, probes.log
        self._custom_ops: dict[tuple[int, int], Op] = other._custom_ops if other else {}
        self.repeats, self.is_for_a_worker = Repeats(probes), other is not None
        self._row_of_parameter: Callable[[Tensor], Node | None] = (
            other._row_of_parameter if other else self.repeats.row_of_parameter
        )
        self.moved: set[int] = other.moved if other else set()
        """The leaves that `.data =` has given other memory. Their nodes may outlive that."""
        self._custom_nodes: deque[tuple[int, ref[LiveNode]]] = deque(maxlen=_MOST_CUSTOM_NODES)
        """Each after the moment at which it got its row."""
        self.deriving: Node | None = None
        """The node whose backward is making new ones."""
        self.differentiated_twice: set[tuple[str, str]] = set()
        """The names of a node that was made that way and has run, and of the one that made it."""

    def write_custom_op(self, node: LiveNode, op: Op) -> None:
        """Keep a `Function.apply` op until its node, which has no `metadata` yet, turns up."""
        if len(self._custom_ops) >= _UNCLAIMED_OPS_KEPT:
            self._custom_ops.pop(next(iter(self._custom_ops)), None)
        self._custom_ops[id(node), id(type(node))] = op
        self._log.ops.append(op)

    def custom_op(self, node: LiveNode) -> Op | None:
        return self._custom_ops.get((id(node), id(type(node))))

    def custom_nodes_since(self, moment: int) -> list[LiveNode]:
        """Those that are still there and that no pass has freed. Empty if there were too many."""
        nodes = []
        for count, (made_at, reference) in enumerate(reversed(self._custom_nodes), 1):
            if made_at < moment:
                break
            if count == _MOST_CUSTOM_NODES:
                return []
            node = reference()
            if node is not None and is_in_a_graph(node) and not node.metadata[ROW].freed_by:
                nodes.append(node)
        return nodes

    def write(
        self,
        root: LiveNode,
        op: Op | None = None,
        first: int = 1,
        last: int = 0,
        operands: Iterable[object] = (),
    ) -> Node:
        """Record `root` and every unrecorded node under it.

        `op` made those with a sequence number from `first` to `last`, and was given `operands`.
        """
        row: Node | None = self._add(root, op, first, last, operands)
        if row is not None:
            return row
        pending = [root]
        while pending:
            node = pending[-1]
            row = self._add(node, op, first, last, operands)
            if row is not None:
                pending.pop()
                continue
            for parent, _ in reversed(node.next_functions):
                if parent is not None and ROW not in parent.metadata:
                    pending.append(parent)
        assert row is not None
        return row

    def write_all(self, roots: Iterable[LiveNode]) -> list[LiveNode]:
        """The nodes that can be reached from the roots, each with its row in its metadata."""
        nodes = reachable(roots)
        for node in nodes:
            self.write(node)
        return nodes

    def _add(
        self, node: LiveNode, op: Op | None, first: int, last: int, operands: Iterable[object]
    ) -> Node | None:
        """None if one of the node's parents has to be added first."""
        metadata = node.metadata
        row: Node | None = metadata.get(ROW)
        if row is not None:
            return row
        # What a pass makes may have been numbered by a device's thread.
        number = sequence_nr(node)
        is_made = first <= number <= last
        if not is_made and self.deriving is None and (row := row_by_number(node)) is not None:
            return row
        links: list[int] = []
        needs_hooks, depth = False, 0
        parents = []
        leaves: tuple[Node, ...] = ()
        for parent, slot in node.next_functions:
            if parent is None:
                links.append(0)
                links.append(0)
                continue
            theirs = parent.metadata
            known = theirs.get(ROW)
            is_leaf = type(parent) is ACCUMULATE_GRAD
            if known is None:
                if not is_leaf:
                    return None
                known = self._add(parent, op, first, last, operands)
            links.append(known.id)
            links.append(slot)
            parents.append(parent)
            if is_leaf:
                if self.moved and id(parent.variable) in self.moved:
                    known = self._with_its_new_memory(parent, known)
                leaves += (known,)
            if known.needs_hooks:
                needs_hooks = True
                if is_made and _has_left_a_transform(known) and not self._probes.running:
                    self._tell_of_results(parent, None, operands)
            depth = max(depth, known.depth + 1)
        probes, kind = self._probes, type(node)
        is_close, is_fresh, is_custom = probes.is_close, False, False
        if kind is ACCUMULATE_GRAD:
            leaf = node.variable
            if (row := self._row_of_parameter(leaf)) is None:
                has_hooks = bool(backward_hooks_of(leaf))
                row = Node(tick(), _LEAF_NAME, (), None, has_hooks, (), 0, None, read_state(leaf))
            call_each(probes.on["leaf_added"], node, op)
        else:
            maker = op if is_made else None
            is_fresh, saved = maker is not None, None
            if (name := BUILTIN_NAMES.get(kind)) is None:
                if is_custom := isinstance(node, BackwardCFunction):
                    needs_hooks, maker = True, self._claim_custom_op(node, operands) or maker
                name = kind.__name__ if is_custom else node.name()
            if (is_custom or not is_fresh) and not probes.running:
                self._tell_of_results(node, maker, operands)
            can_repeat = not is_made or op is None or is_repeatable(op)
            if is_in_a_transform():
                can_repeat = False
                call_each(probes.on["replay_ruled_out"])
            # Only hooks show which node has no derivative, as many that backward makes have not.
            if self.deriving and (name, self.deriving.name) not in self.differentiated_twice:
                needs_hooks = True
            if is_fresh and is_close:
                saved = read_saved(node)
                self._log.pad_for(len(saved) + len(links))
            row = Node(
                tick(),
                name,
                tuple(links),
                maker,
                needs_hooks or not can_repeat,
                leaves,
                depth,
                saved,
                None,
                self.deriving,
                None,
                0,
                can_repeat,
            )
        if is_close:
            for listener in probes.on["node_added"]:
                try:
                    listener(node, row, is_fresh)
                except Exception:
                    report_fault()
        if ANOMALY_STACK in metadata:
            metadata[ANOMALY_STACK] = restore_formatted_stack(metadata[ANOMALY_STACK])
        metadata[ROW], metadata[PARENTS] = row, parents
        # The node holds its metadata from C++, so the collector could free neither anyway.
        cpython.untrack(parents)
        cpython.untrack(metadata)
        self._log.nodes.append(row)
        if is_custom:
            self._custom_nodes.append((row.id, ref(node)))
            probes.workers_use_graphs |= self.is_for_a_worker
        return row

    def _with_its_new_memory(self, node: LiveNode, row: Node) -> Node:
        self.moved.discard(id(node.variable))
        node.metadata[ROW] = row = replace(row, leaf=read_state(node.variable))
        self._log.nodes.append(row)
        return row

    def _tell_of_results(
        self, node: LiveNode, maker: Op | None, operands: Iterable[object]
    ) -> None:
        """Of a node that a custom Function has made, or code that no mode sees."""
        listeners = self._probes.on["result_not_repeatable"]
        if listeners and not (maker and maker.name in (COMPILED_REGION, CHECKPOINT)):
            for state in _results_among(operands, node).values():
                call_each(listeners, state)

    def _claim_custom_op(self, node: LiveNode, operands: Iterable[object]) -> Op | None:
        """`apply` returns out of our sight, so its outputs are read where they are first used."""
        op = self._custom_ops.pop((id(node), id(type(node))), None)
        used = _results_among(operands, node)
        if op is not None and used:
            # Those of a compiled region were read before they had a graph.
            others = [state for state in op.outputs if state.identity not in used]
            op = replace(op, outputs=(*others, *used.values()))
            self._log.ops.append(op)
        return op


def _has_left_a_transform(row: Node) -> bool:
    """Only what comes out of a transform is held for a replay, and not each tensor inside it."""
    if row.is_repeatable or is_in_a_transform():
        return False
    return row.op is None or is_repeatable(row.op)


def _results_among(operands: Iterable[object], node: LiveNode) -> dict[int, TensorState]:
    tensors = (each for each in flatten_tensors(list(operands)) if each.requires_grad)
    # The call need not have used each of its operands' nodes, as `view_as` does not.
    current = (each for each in tensors if not may_be_outdated(each))
    return {id(tensor): read_state(tensor) for tensor in current if grad_fn_of(tensor) is node}


def saved_now(node: LiveNode, row: Node) -> tuple[Saved, ...]:
    """A node's saved tensors as they are now, each with the version at which it was saved."""
    versions = {each.name: each.version for each in row.saved or () if each.tensor}
    return tuple(
        replace(each, version=versions.get(each.name, _version_in(row.op, each)))
        for each in read_saved(node)
    )


def _version_in(op: Op | None, saved: Saved) -> int | None:
    """From the op's own operands."""
    if op is None or saved.tensor is None:
        return None
    operands = op.outputs if saved.name.startswith("result") else op.inputs + op.outputs
    return next((old.version for old in operands if old.storage == saved.tensor.storage), None)
