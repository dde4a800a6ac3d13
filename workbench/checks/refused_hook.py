"""`detached-graph`: `register_hook` or `retain_grad` is called on a tensor with no graph.

The cause is the call that cut its graph, or the line that froze the weights which it comes from.
The fix also says how to leave the call out, since a hook is often added in evaluation by accident.
"""

from __future__ import annotations

from workbench.analysis import cuts, naming
from workbench.analysis.dataflow import Dataflow, requires_grad_bit
from workbench.analysis.weights import freezes_of
from workbench.checks.check import on_failure
from workbench.checks.support import phrases, remedies
from workbench.record.failures import Failure
from workbench.record.findings import Evidence, Finding, Fix
from workbench.record.messages import refuses_a_hook
from workbench.record.recording import Recording

KIND = "detached-graph"
_GUARD = "Otherwise, make this call only `if` the tensor's `requires_grad` is true."


@on_failure(KIND)
def explain(recording: Recording, failure: Failure) -> Finding | None:
    failed = failure.op
    if failed is None or not (failed.inputs and refuses_a_hook(failure.message)):
        return None
    tensor, certain = failed.inputs[0], True
    flow = Dataflow(recording, [tensor], failed.id, only_constants=True)
    sources = [tensor, *(each for op in flow.ops() for each in op.inputs)]
    if ranked := cuts.ranked(recording, flow.cuts(requires_grad_bit)[0]):
        causes, certain = list(phrases.cut_evidence(recording, ranked[0])), cuts.is_certain(ranked)
        fix = remedies.for_a_cut(recording, ranked[0], is_only_suspect=True)
    elif freezes := freezes_of(recording, sources, failed.id):
        freeze = freezes[-1]
        causes = [phrases.line("frozen", freeze.place, "turns requires_grad off", True)]
        advice = "Call `.requires_grad_()` on it or on the model's input, which trains no weight."
        fix = Fix(advice, freeze.place)
    else:
        causes, certain = [], not recording.evicted
        fix = Fix(
            "Call `.requires_grad_()` on it, or on an input, before it is used.", failed.place
        )
    fix = remedies.on_condition(fix, "If a gradient should reach it")
    name = naming.tensor_name(recording, tensor, failed.id)
    return Finding(
        KIND,
        f"{name} does not require grad, so `{failed.name}` refuses it",
        evidence=(*causes, Evidence("refused", failed.place, "", not causes, failed.id)),
        fix=Fix(f"{fix.message} {_GUARD}", fix.place),
        certain=certain,
    )
