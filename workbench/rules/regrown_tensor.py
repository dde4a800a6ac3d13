"""`memory-leak`: a tensor is made longer at every training step, and never read.

The cause is the line that joins it to its new part, as in `log = torch.cat([log, new])`.
"""

from __future__ import annotations

from workbench.record import naming
from workbench.record.events import Recording
from workbench.record.findings import Evidence, Finding, Fix
from workbench.record.incidents import Regrowth
from workbench.record.sizes import bytes_text
from workbench.rules.memory_leak import KIND
from workbench.rules.support.rule import Rule


def explain(recording: Recording, growth: Regrowth) -> Finding:
    op, tensor = growth.op, growth.op.outputs[0]
    name = naming.tensor_name(recording, tensor, op.id + 1)
    return Finding(
        KIND,
        f"{name} grows by {bytes_text(growth.per_step)} a step",
        evidence=(Evidence("grown", op.place, f"{naming.op_name(op)}, {tensor}", True, op.id),),
        fix=Fix("Keep only its latest part, or a summary of each step.", op.place),
        notes=(
            f"It had come to {bytes_text(tensor.storage_nbytes)} in {growth.steps} steps, and no "
            "other call into torch read it.",
        ),
        severity="warning",
    )


RULE = Rule(KIND, explain, about=Regrowth)
