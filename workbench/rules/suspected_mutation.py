"""`silent-mutation`: the light level has reason to suspect one.

It reads no values, but it sees a write through `.data`, or by a fused optimizer, go to memory that
a node has saved. That is a note, which says how to rerun.
"""

from __future__ import annotations

from workbench.record import naming
from workbench.record.events import Recording
from workbench.record.findings import Evidence, Finding, Fix
from workbench.record.incidents import SuspectedWrite
from workbench.rules.support import phrases
from workbench.rules.support.rule import Rule

KIND = "silent-mutation"


def explain(recording: Recording, incident: SuspectedWrite) -> Finding:
    node, writer = incident.node, incident.writer
    name = naming.tensor_name(recording, incident.tensor, writer.id)
    return Finding(
        KIND,
        f"{name} was written to behind autograd's back, so gradients may be wrong",
        evidence=(
            Evidence("saved", node.place, node.name + naming.in_module(node.op), event=node.id),
            Evidence("written", writer.place, naming.op_name(writer), True, writer.id),
            Evidence("read", incident.backward.place),
        ),
        node=node,
        fix=Fix(f"To learn whether its values changed, {phrases.RERUN}.", None),
        severity="note",
        certain=False,
    )


RULE = Rule(KIND, explain, about=SuspectedWrite)
