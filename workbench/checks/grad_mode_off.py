"""`grad-mode-off`: gradients were turned off and never on again, so the loss has no graph.

The cause is the line that turned them off: a bare `torch.set_grad_enabled(False)`, or a `no_grad`
block that was never left, as when a generator yields from inside one.

Autograd itself turns them off for a hook, and for both methods of a custom Function. If such code
takes a gradient of its own, the cause is its first call that needed a graph.
"""

from __future__ import annotations

from workbench.analysis import cuts, history, naming, op_facts
from workbench.analysis.dataflow import CutReason, Dataflow, value_inputs
from workbench.analysis.edits import blocks
from workbench.checks.check import Breadth, on_failure
from workbench.record.failures import Failure
from workbench.record.findings import Evidence, Finding, Fix
from workbench.record.graph import GradSwitch
from workbench.record.messages import lacks_a_graph
from workbench.record.ops import Op
from workbench.record.recording import Recording
from workbench.record.source import principal_place

KIND = "grad-mode-off"


@on_failure(KIND, Breadth.ONE_CAUSE)
def explain(recording: Recording, failure: Failure) -> Finding | None:
    failed = failure.op
    if failed is None:
        return None
    if failed.in_function or failed.is_in_backward:
        return _by_autograd(recording, failed) if lacks_a_graph(failure.message) else None
    if failed.grad_enabled:
        return None
    found = cuts.cuts_behind(recording, failure)
    first = next((cut.op for cut in found or () if cut.reason is CutReason.GRAD_OFF), None)
    if first is None and found == [] and lacks_a_graph(failure.message):
        # The weights may have been used where no call is recorded, as in compiled code.
        flow = Dataflow(recording, cuts.differentiated(failed)[0], failed.id)
        first = next((op for op in flow.ops() if not op.grad_enabled), None)
    if first is None or any(output.version is None for output in first.outputs):
        return None
    switch = cuts.switch_before(recording, failed)
    if switch is not None and switch.is_block and _encloses(switch, failed):
        return None
    place = principal_place(switch.stack) if switch else None
    if switch is None:
        advice = "They were off before recording began. Call `torch.set_grad_enabled(True)`."
    elif switch.is_block:
        advice = "Leave this block before training. A generator should yield outside it."
    else:
        advice = (
            "Use `with torch.no_grad():`, which turns them on again. In a notebook, also run "
            "`torch.set_grad_enabled(True)` once."
        )
    return Finding(
        KIND,
        "gradients were turned off and never on again, so the loss has no graph",
        evidence=(
            *([Evidence("off", place, is_cause=True)] if switch else []),
            Evidence("no graph", first.place, naming.op_in_module(first), event=first.id),
            Evidence("needed", failed.place, event=failed.id),
        ),
        fix=Fix(advice, place, blocks.off_for_one_call(place)),
        certain=switch is not None,
    )


def _by_autograd(recording: Recording, failed: Op) -> Finding | None:
    apply = history.function_around(recording, failed)
    if not (apply or failed.is_in_backward):
        return None  # It is in a reentrant checkpoint.
    flow = Dataflow(recording, cuts.differentiated(failed)[0], failed.id, only_constants=True)
    first = next((op for op in flow.ops() if _needed_a_graph(op)), None)
    if first is None or (apply and first.id < apply.id):
        return None
    switch = cuts.switch_before(recording, first)
    is_the_programs_block = switch is not None and (apply is None or switch.id > apply.id)
    if is_the_programs_block or first.is_in_backward != failed.is_in_backward:
        return None
    method = "`forward`" if apply else "`backward`"
    where = "a hook" if failed.is_in_a_hook else f"the {method} of a custom Function"
    return Finding(
        KIND,
        f"autograd runs {where} with gradients off, so what it computes has no graph",
        evidence=(
            Evidence("no graph", first.place, naming.op_in_module(first), True, first.id),
            Evidence("needed", failed.place, event=failed.id),
        ),
        fix=Fix(
            "Put this line, and those from there to the one that needs the graph, under "
            "`with torch.enable_grad():`.",
            first.place,
        ),
    )


def _needed_a_graph(op: Op) -> bool:
    is_meant = op_facts.DETACHES[op.name] or op_facts.SETS_REQUIRES_GRAD[op.name]
    return not (op.grad_enabled or is_meant) and any(t.requires_grad for t in value_inputs(op))


def _encloses(switch: GradSwitch, failed: Op) -> bool:
    """The block's function is still running, and has not merely called `__enter__`."""
    place = principal_place(switch.stack)
    if place is None or "__enter__" in place.source:
        return False
    return any(
        (frame.file, frame.function) == (place.file, place.function) for frame in failed.stack
    )
