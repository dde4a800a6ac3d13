"""Finding the node that broke, in the graph that a failed backward pass left behind."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Callable
from typing import Any

import torch
from msgspec.structs import replace
from torch import Tensor

from workbench.analysis.op_facts import MOVE_NODES, RESHAPE_NODES, SUM_NODES, WRAPS_A_NODE
from workbench.common.quiet import without_warnings
from workbench.record.failures import Suspect
from workbench.record.graph import Backward, Node
from workbench.record.log import Log
from workbench.record.messages import (
    is_device_fault,
    is_freed_graph,
    is_out_of_memory,
    is_unused_input,
    shortage,
    stale_version,
)
from workbench.recorder.custom import CustomRun
from workbench.recorder.failures import RaisedError, message_of
from workbench.recorder.nodes import saved_now
from workbench.torchapi.arguments import flatten_tensors
from workbench.torchapi.graph import (
    ACCUMULATE_GRAD,
    BUILTIN_NAMES,
    ROW,
    LiveNode,
    expected_gradients,
    function_of,
    read_saved,
    saved_slots,
    saving_node,
    sequence_nr,
    unpack_error,
)
from workbench.torchapi.modes import may_compute
from workbench.torchapi.tensors import storage_key

_NO_DERIVATIVE = re.compile(r"derivative for '?(?:\w+::)?(\w+)")
_CAN_BREAK_ANY_NODE = re.compile(r"memory|alloc|sparse|backend|CUDA", re.IGNORECASE)
_MOST_ROUNDED, _LARGEST_SEGMENT = 1.25, 20 * 2**20
"""CUDA's allocator rounds a request up, and asks for 20 MiB on behalf of one below 10 MiB."""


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
        suspects = [] if raised_in_python else _infer(raised.message, nodes, raised.backward)
    for node in suspects:
        saved = saved_now(node, row := node.metadata[ROW])
        raised.suspects.append(Suspect(replace(row, saved=row.saved or saved), saved))
    is_refused = running is None and is_unused_input(raised.message)
    raised.in_hook = raised_in_python and not suspects
    raised.outside_any_node = not raised_in_python and (running == [] or not nodes or is_refused)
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
    # One that was given `inputs` may have freed less, so it comes last.
    for backward in sorted(earlier.values(), key=lambda each: each.is_partial):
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


def _infer(message: str, nodes: list[LiveNode], backward: Backward | None) -> list[LiveNode]:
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
    if backward and (backward.retain_graph or backward.is_partial):  # It has left no trail.
        return [node for node in in_order if _names(message, node.metadata[ROW])]
    # A custom node is seen to start.
    between = _between_freed_and_holding(in_order)
    unfinished = [node for node in between if function_of(node) is None]
    named = [node for node in unfinished if _names(message, node.metadata[ROW])]
    if named or len(unfinished) < 2 or is_device_fault(message) or not may_compute():
        return named or unfinished
    if is_out_of_memory(message):
        requested = shortage(message).requested or 0
        senders = Counter(edge for node in in_order for edge in node.next_functions)
        return [node for node in unfinished if _may_ask_for(node, requested, senders)] or unfinished
    if _CAN_BREAK_ANY_NODE.search(message):
        return unfinished
    errors = {node: _errors_of(node) for node in unfinished if _can_be_tried(node)}
    alike = [node for node, own in errors.items() if message in own]
    return alike or [node for node in unfinished if errors.get(node, True)] or unfinished


def _can_be_tried(node: LiveNode) -> bool:
    """What it does then depends only on its gradient's layout, and calling it changes nothing."""
    is_plain = type(node) in BUILTIN_NAMES and not WRAPS_A_NODE[node.name()]
    return is_plain and not _holds_tensors(node)


def _tried_on(node: LiveNode, gradient_like: Callable[[Any], Tensor]) -> list[Tensor]:
    """The gradients that it sends, if they lie in new memory."""
    with torch.no_grad(), without_warnings():
        given = list(map(gradient_like, expected_gradients(node)))
        known = set(map(storage_key, given))
        return [each for each in flatten_tensors(node(*given)) if storage_key(each) not in known]


def _errors_of(node: LiveNode) -> list[str]:
    def dense(like: Any) -> Tensor:
        return torch.zeros(like.shape, dtype=like.dtype, device=like.device)

    def expanded(like: Any) -> Tensor:
        return torch.zeros(2, dtype=like.dtype, device=like.device)[1].expand(like.shape)

    errors = []
    for gradient_like in (dense, expanded):
        try:
            _tried_on(node, gradient_like)
        except Exception as error:
            errors.append(message_of(error))
    return errors


def _may_ask_for(node: LiveNode, requested: int, senders: Counter[Any]) -> bool:
    """On the meta device it shows how much it takes, and takes nothing."""

    def on_meta(like: Any) -> Tensor:
        return torch.empty(like.shape, dtype=like.dtype, device="meta")

    if not _can_be_tried(node):
        return True
    try:
        made = _tried_on(node, on_meta)
    except Exception:  # It names a device, as the backward of `.cuda()` does.
        return True
    given, name = expected_gradients(node), node.name()
    # Even the backward of a view copies a gradient whose strides do not allow one.
    likes = given[:] if RESHAPE_NODES[name] or (made and not MOVE_NODES[name]) else []
    for parent, slot in node.next_functions:
        # The engine adds it to another, sums it over what was broadcast, or copies it to `.grad`.
        like = None if parent is None else expected_gradients(parent)[slot]
        is_summed = like is not None and SUM_NODES[name] and like.shape != given[0].shape
        if like and (is_summed or senders[parent, slot] > 1 or type(parent) is ACCUMULATE_GRAD):
            likes.append(like)
    sizes = [each.untyped_storage().nbytes() for each in (*made, *map(on_meta, likes))]
    return any(requested <= max(size * _MOST_ROUNDED, _LARGEST_SEGMENT) for size in sizes)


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
