"""`bad-backward`: autograd rejects what a tensor's hook has returned.

Whatever a hook returns takes the place of the gradient, and a `lambda` always returns its value.
The cause is the call of `register_hook`.
"""

from __future__ import annotations

from workbench.analysis import naming
from workbench.analysis.paths import reachable_from
from workbench.checks.check import Breadth, on_failure
from workbench.checks.support import phrases
from workbench.record.failures import Failure
from workbench.record.findings import Evidence, Finding, Fix
from workbench.record.graph import Backward, Node
from workbench.record.messages import rejects_a_hooks_result
from workbench.record.recording import Recording

KIND = "bad-backward"
_SUSPECTS_SHOWN = 4


@on_failure(KIND, Breadth.ONE_CAUSE)
def explain(recording: Recording, failure: Failure) -> Finding | None:
    # A tensor's hooks run before its node starts, unlike a node's or a module's.
    if failure.backward is None or failure.suspects or not rejects_a_hooks_result(failure.message):
        return None
    ready = {each.key for node in _ready(recording, failure.backward) for each in node.outputs}
    added = (op for op in recording.ops.values() if op.name == "register_hook")
    hooks = list({op.user_frame: op for op in added if op.inputs[0].key in ready}.values())
    if not hooks:
        return None
    *others, hook = hooks
    name = naming.tensor_name(recording, hook.inputs[0], hook.id)
    return Finding(
        KIND,
        f"a hook on {name} returns something other than its gradient",
        evidence=(
            Evidence("hooked", hook.place, phrases.error_summary(failure), True, hook.id),
            *(Evidence("suspect", op.place, event=op.id) for op in others[:_SUSPECTS_SHOWN]),
            *phrases.backward_evidence(failure),
        ),
        fix=Fix(
            "Have it return `None`, or a tensor with the gradient's shape, dtype and device.",
            hook.place,
        ),
        certain=not others,
    )


def _ready(recording: Recording, backward: Backward) -> list[Node]:
    """The nodes that had not started, though all that send them a gradient had."""
    graph = filter(None, map(recording.nodes.get, reachable_from(recording, backward.roots)))
    waiting = [node for node in graph if (node.run_id or 0) < backward.id]
    behind = {parent for node in waiting for parent in node.parents}
    return [node for node in waiting if node.id not in behind]
