"""`nonfinite`: the light level has reason to suspect one.

It reads no values, but it sees what `.item()` returns. A NaN or an infinity out of a tensor that
has a graph is a note, which says how to rerun.
"""

from __future__ import annotations

from workbench.record.events import Recording
from workbench.record.findings import Evidence, Finding, Fix
from workbench.record.incidents import NonfiniteNumber
from workbench.rules.support import phrases
from workbench.rules.support.rule import Rule

KIND = "nonfinite"


def explain(_recording: Recording, incident: NonfiniteNumber) -> Finding:
    return Finding(
        KIND,
        f"a tensor that has a graph is {incident.value}",
        evidence=(Evidence("read", incident.op.place),),
        fix=Fix(f"To find where it was born, start from finite weights and {phrases.RERUN}.", None),
        severity="note",
        certain=False,
    )


RULE = Rule(KIND, explain, about=NonfiniteNumber)
