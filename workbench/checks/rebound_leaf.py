"""`detached-graph`: the program has made a new leaf of the tensor that its optimizer holds.

`x = x.detach().clamp(0, 1).requires_grad_()` leaves the optimizer with the old `x`, which gets no
more gradients. The cause is that line. This is a warning, from the second step with nothing to
apply. It is withdrawn if the optimizer goes on to apply a gradient.
"""

from __future__ import annotations

from collections import Counter
from functools import partial

from workbench.analysis.dataflow import Dataflow
from workbench.analysis.paths import leaves_under
from workbench.analysis.steps import passes_since
from workbench.checks.check import Check, on
from workbench.checks.support import phrases, remedies
from workbench.record.findings import Evidence, Finding
from workbench.record.graph import Backward
from workbench.record.recording import Recording
from workbench.record.training import Optimizer, Step

KIND = "detached-graph"
_LEAST_STEPS = 2


class ReboundLeaf(Check):
    kind = KIND
    is_provisional = True

    def start(self) -> None:
        self._empty_steps = Counter[int]()
        """By optimizer, how many in a row have applied nothing."""
        self._applied_at: dict[int, int] = {}

    @on(Optimizer)
    def on_optimizer(self, row: Optimizer) -> None:
        if not row.groups:
            self._empty_steps.pop(row.key, None)
            self._applied_at.pop(row.key, None)

    @on(Step)
    def on_step(self, step: Step) -> None:
        key = step.optimizer.key
        if step.applied:
            self._applied_at[key] = step.id
            if self._empty_steps.pop(key, None):
                self.findings.withdraw((self, key))
            return
        self._empty_steps[key] += 1
        since = self._applied_at.get(key, step.optimizer.built_at)
        # Only once, since an optimizer may idle for long, and the rows since then only grow.
        passes = passes_since(self.log, since) if self._empty_steps[key] == _LEAST_STEPS else []
        explain = partial(_explain, step, passes[-1]) if passes else None
        self.findings.report((self, key), explain, since)


def _explain(step: Step, backward: Backward, recording: Recording) -> Finding | None:
    in_modules = {named.tensor.identity for named in recording.names if named.in_module}
    held = {p.identity for row in recording.optimizers for p in row.parameters}
    old = {each.key: each for each in step.optimizer.parameters if each.identity not in in_modules}
    shapes = {each.shape for each in old.values()}
    leaves = leaves_under(recording, backward.roots)
    new = [each for each in leaves if each.shape in shapes and each.identity not in held]
    for op in Dataflow(recording, new, backward.id).ops() if new else ():
        taken = [old[each.key] for each in op.inputs if each.key in old]
        if taken and (fix := remedies.for_a_rebound_leaf(recording, op, taken)):
            return Finding(
                KIND,
                f"{step.optimizer.type_name} holds a tensor that a new leaf has replaced, so its "
                "steps change nothing",
                evidence=(
                    Evidence("replaced", op.place, "makes the new leaf", True, op.id),
                    phrases.line("backward", backward.place, "gives that one the gradient"),
                    phrases.line("stepped", step.place, "there is nothing to apply"),
                ),
                fix=fix,
                severity="warning",
                parameters=tuple(taken),
            )
    return None
