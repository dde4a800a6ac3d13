"""`lost-update`: a parameter is overwritten after each step, before anything has read its update.

That happens if `forward` initialises a weight, or if the training loop loads a checkpoint at each
turn. The cause is the line that overwrites it. This is a warning, from the third such step in a
row. It is withdrawn if a later update is kept.

These draw none: weights that are used or copied first, as in Reptile, in federated averaging or
between the folds of a cross-validation; a write to only some elements; a loop that takes the
gradients itself; and a parameter that the loop holds at fixed values, or copies a trained one to,
while others train.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Sequence
from functools import partial
from itertools import pairwise

from workbench.analysis import naming, op_facts, overwrites
from workbench.analysis.gradient_history import among
from workbench.checks.check import Check, on
from workbench.checks.support import phrases
from workbench.common.backoff import Backoff
from workbench.record.findings import Evidence, Finding, Fix
from workbench.record.frames import INIT_FILE
from workbench.record.ops import COMPILED_REGION, Op
from workbench.record.readings import CellStart, WeightsOverwritten
from workbench.record.recording import Recording
from workbench.record.training import Optimizer, Step

KIND = "lost-update"
_LEAST_STEPS = 3


class OverwrittenUpdate(Check):
    kind = KIND
    is_provisional = True

    def start(self) -> None:
        self._steps: dict[int, deque[Step]] = {}
        """By optimizer, its latest. Some of its parameters were set after each but the last."""
        self._overwritten: set[int] = set()
        self._looks = Backoff()

    @on(CellStart)
    def on_cell_start(self, _row: CellStart) -> None:
        """A cell that starts afresh and takes one step may well be run again and again."""
        self._steps.clear()

    @on(Optimizer)
    def on_optimizer(self, row: Optimizer) -> None:
        if not row.groups:
            self._steps.pop(row.key, None)
            self._overwritten.discard(row.key)

    @on(WeightsOverwritten)
    def on_overwritten(self, row: WeightsOverwritten) -> None:
        self._overwritten.add(row.optimizer)

    @on(Step)
    def on_step(self, step: Step) -> None:
        key = step.optimizer.key
        if key not in self._overwritten:
            if self._steps.pop(key, None):
                self.findings.withdraw((self, key))
            return
        self._overwritten.remove(key)
        steps = self._steps.setdefault(key, deque(maxlen=_LEAST_STEPS + 1))
        steps.append(step)
        if len(steps) > _LEAST_STEPS:
            explain, anew = partial(_explain, list(steps)), self._looks.is_due(key)
            self.findings.report((self, key), explain, steps[0].id, anew)


def _discarded(recording: Recording, step: Step, later: Step) -> dict[int, Op]:
    """By a parameter's identity, the call that overwrote its update unread."""
    return {
        leaf.identity: op
        for leaf in among([step.optimizer], step.applied)
        if (op := overwrites.before_any_read(recording, leaf, step.id, later.id))
    }


def _explain(steps: Sequence[Step], recording: Recording) -> Finding | None:
    # What compiled code reads under `no_grad` is not recorded.
    if recording.evicted or any(op.name == COMPILED_REGION for op in recording.op_rows):
        return None
    turns = [_discarded(recording, *pair) for pair in pairwise(steps)]
    lost = {key: op for key, op in turns[-1].items() if all(key in each for each in turns)}
    if len(lost) < len(steps[-2].applied):
        lost = {key: op for key, op in lost.items() if not _may_be_meant(op)}
    reads = (each for each in recording.grad_events if each.action in ("read", "exported"))
    if not lost or any(not lost.keys().isdisjoint(each.leaves) for each in reads):
        return None
    write = next(iter(lost.values()))
    step = steps[-1]
    keys = [key for key, op in lost.items() if op.place == write.place]
    parameters = among([step.optimizer], keys)
    return Finding(
        KIND,
        f"each update of {phrases.names_of(recording, parameters)} is overwritten before anything "
        "reads it",
        evidence=(
            phrases.line("stepped", step.place, f"{phrases.step_name(step)} makes the update"),
            Evidence("overwritten", write.place, naming.op_in_module(write), True, write.id),
        ),
        fix=Fix(
            "Do this once, before the training loop, and not in `forward` or at every step. If the "
            "values are not meant to be trained, turn `requires_grad` off for them.",
            write.place,
        ),
        severity="warning",
        parameters=tuple(parameters),
    )


def _may_be_meant(write: Op) -> bool:
    """Putting values back is a way to freeze a part of a model, or to keep a target network."""
    is_a_number = write.name == "__setitem__" and len(write.inputs) == 1
    if is_a_number or op_facts.FILLS_WITH_ONE_NUMBER[write.name]:
        return True
    is_an_initialiser = op_facts.RANDOM[write.name] or write.frame.library_file == INIT_FILE
    return not (is_an_initialiser or write.module)
