"""Finding the node that broke, in the graph that a failed backward pass left behind."""

from __future__ import annotations

import re

from msgspec.structs import replace

from workbench.analysis.op_facts import MOVE_NODES
from workbench.record.failures import Suspect
from workbench.record.graph import Backward, Node
from workbench.record.log import Log
from workbench.record.messages import is_freed_graph, stale_version
from workbench.recorder.custom import CustomRun
from workbench.recorder.failures import RaisedError
from workbench.recorder.nodes import saved_now
from workbench.torchapi.graph import (
    ACCUMULATE_GRAD,
    ROW,
    LiveNode,
    read_saved,
    saved_slots,
    saving_node,
    sequence_nr,
    unpack_error,
)

_NO_DERIVATIVE = re.compile(r"derivative for '?(?:\w+::)?(\w+)")
_CAN_BREAK_ANY_NODE = re.compile(r"memory|alloc|sparse|backend|CUDA", re.IGNORECASE)


def examine(
    raised: RaisedError,
    nodes: list[LiveNode],
    running: list[int] | None,
    last_custom: CustomRun | None,
    raised_in_python: bool,
) -> None:
    """Fill in an error's suspects. `running` is None if the pass had no hooks."""
    if raised.custom is not None:
        running = [raised.custom.node.id]
    elif running is None and last_custom and _names(raised.message, last_custom.node):
        running = [last_custom.node.id]
    if running is not None:
        suspects = [node for node in nodes if node.metadata[ROW].id in running]
    else:
        suspects = [] if raised_in_python else _infer(raised.message, nodes)
    for node in suspects:
        saved = saved_now(node, row := node.metadata[ROW])
        raised.suspects.append(Suspect(replace(row, saved=row.saved or saved), saved))
    raised.in_hook = raised_in_python and not suspects
    raised.outside_any_node = not raised_in_python and (running == [] or not nodes)
    custom = raised.custom or last_custom
    if custom is not None and [suspect.node for suspect in raised.suspects] == [custom.node]:
        custom.read_expected(suspects[0])
        raised.custom = custom


def first_freed(
    log: Log, failed: Backward, nodes: list[LiveNode], is_known_broken: bool
) -> tuple[Node, Backward] | None:
    """Of some nodes of a failed pass, the first that an earlier pass had freed, and that pass."""
    rows = {
        row.id: row for row in (*log.nodes_since(0), *(node.metadata[ROW] for node in nodes)) if row
    }
    earlier = {b.id: b for b in list(log.backwards) if b.id < failed.id and not b.retain_graph}
    # A pass with hooks marks its own nodes. Any other freed all that it led to.
    freed_by: dict[int, Backward] = {}
    for backward in earlier.values():
        queue = [] if backward.has_hooks else list(backward.roots)
        for node_id in queue:
            if node_id in rows and node_id not in freed_by:
                freed_by[node_id] = backward
                queue += rows[node_id].parents
    for node in sorted(nodes, key=sequence_nr, reverse=True):
        row = node.metadata[ROW]
        freeing = freed_by.get(row.id) or earlier.get(row.freed_by)
        if freeing and (is_known_broken or is_freed_graph(unpack_error(node) or "")):
            return row, freeing
    return None


def _names(message: str, row: Node) -> bool:
    if missing := _NO_DERIVATIVE.search(message):
        op = missing[1].replace("_", "")
        return row.name in ("Error", "NotImplemented") or op in row.name.lower()
    if "differentiate twice" in message:
        return row.name == "Error"
    return re.search(rf"[Ff]unction '?{re.escape(row.name)}\b", message) is not None


def _infer(message: str, nodes: list[LiveNode]) -> list[LiveNode]:
    # The engine runs the newest node first, and frees a node's saved tensors once it has run.
    in_order = sorted(
        (node for node in nodes if type(node) is not ACCUMULATE_GRAD),
        key=sequence_nr,
        reverse=True,
    )
    stale = stale_version(message)
    if stale is not None:
        return _with_stale_tensor(message, stale.found, in_order)
    if is_freed_graph(message):
        return []  # Nodes that this pass freed look the same; `first_freed` tells them apart.
    unfinished = _between_freed_and_holding(in_order)
    named = [node for node in unfinished if _names(message, node.metadata[ROW])]
    if named or _CAN_BREAK_ANY_NODE.search(message):
        return named or unfinished
    return [node for node in unfinished if not MOVE_NODES[node.name()]] or unfinished


def _with_stale_tensor(message: str, version: int, in_order: list[LiveNode]) -> list[LiveNode]:
    unreadable = []
    for node in in_order:
        if type(saving_node(node)).__name__ == "CopySlices":
            unreadable.append(node)  # Before torch 2.14, its saved tensors cannot be read.
        elif any(saved.version == version for saved in read_saved(node)):
            refusal = unpack_error(node)
            if refusal is not None and stale_version(refusal) == stale_version(message):
                return [node]
    return unreadable


def _between_freed_and_holding(in_order: list[LiveNode]) -> list[LiveNode]:
    """The first node that still holds tensors, then those before it that never held any."""
    end = next((i for i, node in enumerate(in_order) if _holds_tensors(node)), len(in_order) - 1)
    unfinished = []
    for node in reversed(in_order[: end + 1]):
        if is_freed_graph(unpack_error(node) or ""):
            break
        unfinished.append(node)
    return unfinished


def _holds_tensors(node: LiveNode) -> bool:
    return any(slot.unpack_hook or slot.data is not None for _, slot in saved_slots(node))
