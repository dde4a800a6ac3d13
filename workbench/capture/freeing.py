"""Finding the node that an earlier pass freed, and that pass."""

from __future__ import annotations

from workbench.capture.graph import TAG, LiveNode, unpack_error
from workbench.capture.log import BackwardRecord, Log, NodeRecord
from workbench.record.messages import is_freed_graph


def first_freed(
    log: Log, failed: BackwardRecord, nodes: list[LiveNode], is_known_broken: bool
) -> tuple[LiveNode, BackwardRecord] | None:
    """Of some nodes of a failed pass, the first that the engine would find already freed."""
    known = {
        record.id: record for record in (*log.nodes, *(n.metadata[TAG] for n in nodes)) if record
    }
    earlier = [b for b in list(log.backwards) if b.id < failed.id and not b.retain_graph]
    freed_by = _reached_unwatched(earlier, known)
    by_id = {backward.id: backward for backward in earlier}
    for node in sorted(nodes, key=lambda node: node._sequence_nr(), reverse=True):
        record = node.metadata[TAG]
        backward = freed_by.get(record.id) or by_id.get(record.freed_by)
        if backward and (is_known_broken or is_freed_graph(unpack_error(node) or "")):
            return node, backward
    return None


def _reached_unwatched(
    passes: list[BackwardRecord], known: dict[int, NodeRecord]
) -> dict[int, BackwardRecord]:
    """By node, the first unwatched pass that led to it. A watched pass marks its own nodes."""
    reached: dict[int, BackwardRecord] = {}
    for backward in passes:
        queue = [] if backward.is_watched else list(backward.roots)
        for node_id in queue:
            if node_id in known and node_id not in reached:
                reached[node_id] = backward
                queue += known[node_id].parent_ids()
    return reached
