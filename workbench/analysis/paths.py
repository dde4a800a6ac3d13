"""Walks over the recorded graph, in the direction that gradients flow."""

from __future__ import annotations

from collections.abc import Container, Iterable
from typing import NamedTuple

from workbench.analysis import history, op_facts
from workbench.record.graph import Backward, Node
from workbench.record.recording import Recording
from workbench.record.source import Place
from workbench.record.tensors import TensorState


def path_to(recording: Recording, roots: Iterable[int], target: int) -> list[int]:
    """The shortest chain of nodes from a root to the target."""
    came_from: dict[int, int | None] = dict.fromkeys(roots)
    queue, nodes = list(came_from), recording.nodes
    for node_id in queue:
        if node_id == target:
            path = [target]
            while (previous := came_from[path[-1]]) is not None:
                path.append(previous)
            return path[::-1]
        for parent in nodes[node_id].parents if node_id in nodes else ():
            if parent not in came_from:
                came_from[parent] = node_id
                queue.append(parent)
    return []


def reachable_from(
    recording: Recording, roots: Iterable[int], stopping_at: Container[int] = ()
) -> set[int]:
    queue = list(roots)
    seen, nodes = set(queue), recording.nodes
    for node_id in queue:
        is_passed = node_id in nodes and node_id not in stopping_at
        for parent in nodes[node_id].parents if is_passed else ():
            if parent not in seen:
                seen.add(parent)
                queue.append(parent)
    return seen


def ops_by_reach(
    nodes: list[Node], passes: Iterable[Backward]
) -> tuple[set[int | None], set[int | None]]:
    """The ids of the ops with a node that the passes lead to, then of those with any other."""
    recording = Recording(node_rows=nodes)
    reached = reachable_from(recording, [root for each in passes for root in each.roots])
    rows = recording.nodes.values()
    return (
        {node.op_id for node in rows if node.id in reached},
        {node.op_id for node in rows if node.id not in reached},
    )


def carried_tensor(carrier: Node, old: Node) -> TensorState | None:
    """The result of a node's op that a later node's op took."""
    storages = {tensor.storage for tensor in old.outputs}
    return next((tensor for tensor in carrier.inputs if tensor.storage in storages), None)


def leaves_under(recording: Recording, roots: Iterable[int], since: int = 0) -> list[TensorState]:
    """The leaves that some nodes lead to, nearest the loss first.

    With `since`, only those that have run since then count, if any has.
    """
    nodes = recording.nodes
    ids = [key for key in reachable_from(recording, roots) if key in nodes]
    leaves = [key for key in sorted(ids, reverse=True) if nodes[key].is_leaf]
    ran = [key for key in leaves if (nodes[key].run_id or 0) > since] if since else leaves
    return [leaf for key in ran or leaves if (leaf := nodes[key].leaf)]


class Reach(NamedTuple):
    """How a backward pass came to a node."""

    path: list[int]
    earlier: Backward | None = None
    """The first pass that finished between the making of the node and this pass."""
    joined_at: Place | None = None
    """Where separate results were packed into one tensor, of which backward wanted one part."""
    carried_at: Place | None = None
    """Where a graph that the earlier pass had used was taken into the new one."""


def reach_of(recording: Recording, backward: Backward, node: Node) -> Reach:
    nodes, path = recording.nodes, path_to(recording, backward.roots, node.id)
    passes = (each for each in recording.backwards.values() if node.id < each.id < backward.id)
    earlier = next((each for each in passes if each.finished), None)
    if earlier is None or not path:
        return Reach(path)
    if joined_at := _joined_at(recording, path, earlier):
        return Reach(path, earlier, joined_at=joined_at)
    newer = [node_id for node_id in path if node_id > earlier.id]
    return Reach(path, earlier, carried_at=nodes[newer[-1]].place if newer else None)


def _joined_at(recording: Recording, path: list[int], earlier: Backward) -> Place | None:
    """The join behind a pick, unless a layer between the two really mixes the parts."""
    shared = reachable_from(recording, earlier.roots)
    is_picked = is_adjacent = False
    for node in (recording.nodes[key] for key in path):
        name = node.name
        if op_facts.JOIN_NODES[name] and (is_adjacent or (is_picked and node.id in shared)):
            # If the forward pass has run again since, it has taken over a part as its state.
            later = (op for op in history.latest_ops(recording) if op.id > earlier.id)
            is_state = any(op.place == recording.nodes[path[-1]].place for op in later)
            return None if is_state and name != "CopySlices" else node.place
        is_layer = op_facts.PRODUCT_NODES[name] and not op_facts.SCALE_NODES[name]
        is_adjacent = op_facts.PICK_NODES[name]
        is_picked = is_adjacent or (
            is_picked and not (is_layer or op_facts.NORMALISING_NODES[name])
        )
    return None
