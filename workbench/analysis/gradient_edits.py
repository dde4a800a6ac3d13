"""The program's own code that may have changed a gradient: its hooks, and lines after backward."""

from __future__ import annotations

from collections.abc import Callable

from workbench.analysis import naming, op_facts
from workbench.analysis.gradient_history import is_fsdps
from workbench.analysis.paths import reachable_from
from workbench.record.findings import Evidence
from workbench.record.frames import Event
from workbench.record.graph import Backward
from workbench.record.ops import Op
from workbench.record.recording import Recording
from workbench.record.tensors import TensorState

_EDITS, _MOST_LINES = ("scaled", "changed", "replaced"), 3
IsRisky = Callable[[Op], bool]


def edit_before(
    recording: Recording, weight: TensorState, moment: int, is_risky: IsRisky
) -> Event | None:
    """A line that has changed a weight's gradient since that was last cleared or applied."""
    identity = (naming.leaf_behind(recording, weight) or weight).identity
    events = [e for e in recording.grad_events if e.id < moment and identity in e.leaves]
    since = max((each.id for each in events if each.action in ("cleared", "applied")), default=0)
    edits = [each for each in events if each.id > since and each.action in _EDITS]
    if not edits:
        return None
    filled = (each.by for each in events if each.id > since and each.action == "filled")
    since = next(filter(None, filled), since)
    risky = [op for op in recording.op_rows if since < op.id < moment and is_risky(op)]
    for edit in edits:
        is_the_steps_own = edit.frame.optimizer and edit.frame.library_file
        if not is_the_steps_own and any(op.frame is edit.frame for op in risky):
            return edit
    return None


def suspect_hooks(recording: Recording, backward: Backward, is_risky: IsRisky) -> list[Evidence]:
    """Lines that hooks ran in this pass, and then the calls that put a hook on its graph."""
    ran = (op for op in recording.op_rows if op.id > backward.id and op.is_in_a_hook)
    own = (op for op in ran if op.user_frame != backward.user_frame)
    calls = {str(op.place): op for op in own if op_facts.EXPORTS[op.name] or is_risky(op)}
    nodes = filter(None, map(recording.nodes.get, reachable_from(recording, backward.roots)))
    storages = {tensor.storage for node in nodes for tensor in node.outputs}
    added = (op for op in recording.op_rows if op_facts.ADDS_A_HOOK[op.name] and not is_fsdps(op))
    hooks = {str(op.place): op for op in added if op.inputs[0].storage in storages}
    rows = [
        Evidence("suspect", op.place, f"{naming.op_name(op)} in a hook", event=op.id)
        for op in list(calls.values())[-_MOST_LINES:]
    ]
    return rows + [
        Evidence("suspect", op.place, "adds a hook", event=op.id)
        for line, op in list(hooks.items())[-_MOST_LINES:]
        if line not in calls
    ]
