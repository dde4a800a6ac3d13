"""`nonfinite`: anomaly mode stopped backward at a NaN.

The cause is the forward line of the node that returned it. That node may only have passed on a NaN
from the forward pass, so the finding is marked uncertain.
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
        notes=("It may have been born earlier. With anomaly mode off, the finding says where.",),
        certain=False,
    )
