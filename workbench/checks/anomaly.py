"""`nonfinite`: anomaly mode stopped backward at a NaN.

It is followed back like any other. Where its values could not be read, the cause is the forward
line of the node that returned it. That may only have passed it on, so the finding is uncertain.
"""

from __future__ import annotations

from workbench.checks.check import on_failure
from workbench.checks.support import phrases
from workbench.checks.support.remedies import remedy_for
from workbench.record.failures import Failure
from workbench.record.findings import Finding, Fix
from workbench.record.messages import is_anomaly
from workbench.record.recording import Recording

KIND = "nonfinite"


@on_failure(KIND)
def explain(_recording: Recording, failure: Failure) -> Finding | None:
    node = failure.node
    if node is None or not is_anomaly(failure.message):
        return None
    return Finding(
        KIND,
        f"{node.name} returned nan",
        evidence=(
            phrases.forward_evidence(node, is_cause=True),
            *phrases.backward_evidence(failure),
        ),
        node=node,
        fix=Fix(remedy_for(node.op, "nan", True), node.place),
        notes=("It may have been born earlier, in values that were not read.",),
        certain=False,
    )
