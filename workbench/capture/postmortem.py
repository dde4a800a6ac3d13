"""Finding the node that broke, in the graph that a failed backward pass left behind."""

from __future__ import annotations

import re

from workbench.capture.custom import CustomRun
from workbench.capture.failures import FailureRecord
from workbench.capture.graph import (
    ACCUMULATE_GRAD,
    TAG,
    LiveNode,
    read_saved,
    saved_slots,
    saving_node,
    unpack_error,
)
from workbench.capture.log import NodeRecord
from workbench.record.messages import is_freed_graph, stale_version

# These only rearrange, add up or cast a gradient whose shape the engine has already checked.
_ONLY_MOVES = re.compile(
    r"(Add|Sub|Rsub|Neg|Sum|Mean|Clone|ToCopy|Alias|View|UnsafeView|ReshapeAlias|AsStrided|Expand"
    r"|T|Transpose|Permute|Select|Slice|Squeeze|Unsqueeze|Cat|Stack|Split|SplitWithSizes|Unbind)"
    r"Backward"
)
_NO_DERIVATIVE = re.compile(r"derivative for '?(?:\w+::)?(\w+)")
_CAN_BREAK_ANY_NODE = re.compile(r"memory|alloc|sparse|backend|CUDA", re.IGNORECASE)


def examine(
    failure: FailureRecord,
    nodes: list[LiveNode],
    running: list[NodeRecord] | None,
    last_custom: CustomRun | None,
    raised_in_python: bool,
) -> None:
    """Fill in a failure's suspects. `running` is None if the pass was not watched."""
    if failure.custom is not None:
        running = [failure.custom.node]
    elif running is None and last_custom and _names(failure.message, last_custom.node):
        running = [last_custom.node]

    if running is not None:
        suspects = [node for node in nodes if node.metadata[TAG] in running]
    elif raised_in_python:
        suspects = []
    else:
        suspects = _infer(failure.message, nodes)
    failure.suspects = [(node.metadata[TAG], read_saved(node)) for node in suspects]
    for record, saved in failure.suspects:
        record.saved = record.saved or saved
    failure.in_hook = raised_in_python and not suspects
    failure.outside_any_node = not raised_in_python and (running == [] or not nodes)

    custom = failure.custom or last_custom
    if custom is not None and [record for record, _ in failure.suspects] == [custom.node]:
        custom.read_expectations(suspects[0])
        failure.custom = custom


def _names(message: str, record: NodeRecord) -> bool:
    if missing := _NO_DERIVATIVE.search(message):
        op = missing[1].replace("_", "")
        return record.name in ("Error", "NotImplemented") or op in record.name.lower()
    if "differentiate twice" in message:
        return record.name == "Error"
    return re.search(rf"[Ff]unction '?{re.escape(record.name)}\b", message) is not None


def _infer(message: str, nodes: list[LiveNode]) -> list[LiveNode]:
    # The engine runs the newest node first, and frees a node's saved tensors once it has run.
    in_order = sorted(
        (node for node in nodes if type(node) is not ACCUMULATE_GRAD),
        key=lambda node: node._sequence_nr(),
        reverse=True,
    )
    stale = stale_version(message)
    if stale is not None:
        return _with_stale_tensor(message, stale.found, in_order)
    if is_freed_graph(message):
        return []  # Nodes that this pass freed look the same; `freeing.py` tells them apart.
    unfinished = _between_freed_and_holding(in_order)
    named = [node for node in unfinished if _names(message, node.metadata[TAG])]
    if named or _CAN_BREAK_ANY_NODE.search(message):
        return named or unfinished
    return [node for node in unfinished if not _ONLY_MOVES.match(node.name())] or unfinished


def _with_stale_tensor(message: str, version: int, in_order: list[LiveNode]) -> list[LiveNode]:
    sealed = []
    for node in in_order:
        if type(saving_node(node)).__name__ == "CopySlices":
            sealed.append(node)  # Before torch 2.14, its saved tensors cannot be read.
        elif any(state and state.version == version for _, state in read_saved(node)):
            refusal = unpack_error(node)
            if refusal is not None and stale_version(refusal) == stale_version(message):
                return [node]
    return sealed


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
