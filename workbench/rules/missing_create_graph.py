"""`double-backward`: a gradient that has no graph is differentiated again, and torch raises.

The cause is the `grad` call that lacks `create_graph=True`. If it has it, the cause is the custom
Function whose backward dropped the graph.
"""

from __future__ import annotations

from workbench.record.events import Failure, Recording
from workbench.record.findings import Evidence, Finding
from workbench.record.flow import Cutting, Flow
from workbench.rules.support import cuts
from workbench.rules.support.first_derivative import KIND, graphless_function, without_graph
from workbench.rules.support.rule import Breadth, Rule

_OUTCOME = "it cannot be differentiated again"


def explain(recording: Recording, failure: Failure) -> Finding | None:
    found = cuts.cuts_behind(recording, failure)
    if found is None or failure.op is None:
        return None
    needed = [Evidence("needed", failure.op.place, event=failure.op.id)]
    for cut in reversed(found):
        if cut.how is Cutting.FIRST_DERIVATIVE:
            return without_graph(recording, cut.op, _OUTCOME, needed, "error")
    if found or not any(each.graphless for each in recording.backwards.values()):
        return None
    for op in Flow(recording, cuts.differentiated(failure.op)[0], failure.op.id).ops():
        if op.name == "grad" and (first := cuts.pass_of(recording, op)) and first.graphless:
            return graphless_function(first, _OUTCOME, needed, "error")
    return None


RULE = Rule(KIND, explain, Breadth.ONE_CAUSE)
