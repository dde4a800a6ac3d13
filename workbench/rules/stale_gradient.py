"""`stale-gradient`: an optimizer steps on gradients that its last step already used.

Nothing cleared or replaced them in between, so they pile up. The cause is that `step()`. This is a
warning, at both levels.

Several backward calls before one step draw none. Nor does any way of clearing or replacing `.grad`,
or a write to it between the step and the next backward call, such as a decay.
"""

from __future__ import annotations

from workbench.record.events import Recording
from workbench.record.findings import Evidence, Finding, Fix
from workbench.record.incidents import ReusedGradients
from workbench.record.source import principal_place
from workbench.rules.support import parameters
from workbench.rules.support.rule import Rule

KIND = "stale-gradient"


def explain(recording: Recording, incident: ReusedGradients) -> Finding:
    step, backward = incident.step, incident.backward
    place = principal_place(step.stack)
    return Finding(
        KIND,
        f"{step.optimizer} steps on gradients that its last step already used",
        evidence=(
            Evidence("used", principal_place(incident.earlier), "the step before"),
            *(
                [Evidence("added to", backward.place, "nothing has cleared them")]
                if backward
                else []
            ),
            Evidence("used again", place, f"{step.optimizer}.step", is_cause=True),
        ),
        fix=Fix("Call this optimizer's `zero_grad()` after each step.", place),
        notes=(f"They are those of {parameters.names_of(recording, incident.parameters)}.",),
        severity="warning",
    )


RULE = Rule(KIND, explain, about=ReusedGradients)
