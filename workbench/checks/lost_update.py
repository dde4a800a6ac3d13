"""`lost-update`: updates or gradients round away in a narrow dtype.

bfloat16 keeps 8 bits of a number, so a weight near 1 ignores any update below 0.002. In float16, a
gradient below 3e-8 becomes zero. The cause is the `step()`, and the finding also names the line
that chose the dtype. This is a warning.

Updates count as lost when, after four steps, most of a parameter's elements that had a gradient
have never moved. That is judged on a sample of 1,024, and is withdrawn if they move later.
Gradients are lost when a cast to float16 drops most of one, and most of a parameter's is then zero.

These draw none: float32 weights under autocast, a loss that a `GradScaler` scales, a warm-up, and
an optimizer that keeps what was rounded off, in a float32 copy or by Kahan summation.
"""

from __future__ import annotations

from functools import partial

from workbench.analysis import naming, op_facts, weights
from workbench.analysis.gradient_history import among
from workbench.analysis.steps import scaling_of
from workbench.checks.check import Check, on
from workbench.checks.support import phrases
from workbench.record.findings import Evidence, Finding, Fix
from workbench.record.frames import OPTIMIZER_FILE
from workbench.record.ops import UPDATE, Op
from workbench.record.readings import CellStart
from workbench.record.recording import Recording
from workbench.record.tensors import TensorState
from workbench.record.training import Optimizer, Step, Updates, ZeroedGradient

KIND = "lost-update"
_LEAST_STEPS, _MOSTLY = 4, 0.5


class LostUpdate(Check):
    kind = KIND
    is_provisional = True

    def start(self) -> None:
        self._steps: dict[int, tuple[Step, int, int]] = {}
        """By optimizer: its latest step, the id of the one before, and how many had a full rate."""
        self._stuck: dict[int, float] = {}
        """By leaf, the share that has never moved, if that is most of it."""
        self._reported: dict[int, set[int]] = {}
        self._underflows: dict[int, ZeroedGradient] = {}
        """By backward pass, since the last report."""

    @on(CellStart)
    def on_cell_start(self, _row: CellStart) -> None:
        self._reported.clear()

    @on(Optimizer)
    def on_optimizer(self, row: Optimizer) -> None:
        if not row.groups:
            self._steps.pop(row.key, None)

    @on(ZeroedGradient)
    def on_zeroed(self, row: ZeroedGradient) -> None:
        # A scaler raises its scale for as long as nothing overflows.
        if row.is_underflow and not scaling_of(self.log, self.log.backwards[-1]):
            self._underflows.setdefault(row.backward, row)

    @on(Step)
    def on_step(self, step: Step) -> None:
        key = step.optimizer.key
        last, _, count = self._steps.get(key, (None, 0, 0))
        rates = zip(last.rates, step.rates, strict=False) if last else ()
        is_rising = any((before or 0) < (now or 0) for before, now in rates)
        count += not is_rising and any(rate != 0 for rate in step.rates)
        self._steps[key] = step, last.id if last else 0, count
        rows = [r for r in self._underflows.values() if not set(r.leaves).isdisjoint(step.applied)]
        if len(rows) > 1:
            self._underflows.clear()
            self.findings.report((self, key, "gradient"), partial(_underflow, step, rows[-1]))

    @on(Updates)
    def on_updates(self, row: Updates) -> None:
        for leaf, update in zip(row.leaves, row.updates, strict=True):
            if update.unmoved > _MOSTLY:
                self._stuck[leaf.tensor.identity] = update.unmoved
            elif self._stuck:
                self._stuck.pop(leaf.tensor.identity, None)
        if not (self._stuck or self._reported):
            return
        for key, (step, previous, count) in self._steps.items():
            if row.leaves[0].tensor.identity in step.applied and count >= _LEAST_STEPS:
                self._judge(key, step, previous)

    def _judge(self, key: int, step: Step, previous: int) -> None:
        groups = zip(step.optimizer.groups, step.rates, strict=False)
        stuck = [p for own, rate in groups if rate != 0 for p in own if p.identity in self._stuck]
        identities, known = {each.identity for each in stuck}, self._reported.get(key)
        if not stuck:
            self._reported.pop(key, None)
            self.findings.withdraw((self, key))
            return
        share = min(map(self._stuck.__getitem__, identities))
        # The list shrinks as more of them move. Explaining it anew at each change would stall.
        is_outdated = known is not None and len(identities) <= 0.8 * len(known)
        is_outdated |= known is not None and len(known) <= 8 and identities != known
        explain = partial(_rounded_away, step, previous, stuck, share)
        if self.findings.report((self, key), explain, anew=is_outdated) and (
            is_outdated or not known
        ):
            self._reported[key] = identities


def _keeps_the_rest(recording: Recording, tensor: TensorState, step: Step, since: int) -> bool:
    """An update that does more than add to a weight may be keeping what was rounded off."""
    passes = [each.id for each in recording.backwards.values() if since < each.id < step.id]
    ids = (k for k in recording.consumers.get(tensor.storage, ()) if k > max(passes, default=since))
    ops = (recording.ops[key] for key in ids)
    own = (op for op in ops if op.optimizer or step.optimizer.is_hand_written)
    return any(
        not (op_facts.ADDS_IN_PLACE[op.name] and op.inputs[0].storage == tensor.storage)
        for op in own
        if op.name != UPDATE and not _is_torchs(op)
        if not (op.module or op_facts.TAKES_ONLY_A_SHAPE[op.name])
    )


def _is_torchs(op: Op) -> bool:
    """Compiled, it is called from generated code. The base class only calls the program's step."""
    files = (place.label for place in op.stack if place.label != OPTIMIZER_FILE)
    return any(each.startswith("torch/optim/") for each in (op.frame.library_file or "", *files))


def _rounded_away(
    step: Step, previous: int, stuck: list[TensorState], share: float, recording: Recording
) -> Finding | None:
    if _keeps_the_rest(recording, stuck[0], step, previous):
        return None
    dtype, chosen = stuck[0].dtype, weights.narrowed_by(recording, stuck[0])
    amount = "all" if share == 1 else f"at least {int(100 * share)}%"
    return Finding(
        KIND,
        f"the updates of {phrases.names_of(recording, stuck)} round away in {dtype}",
        evidence=(
            *([phrases.line("dtype", chosen.place, f"makes them {dtype}")] if chosen else ()),
            phrases.line("stepped", step.place, "most of their elements have never moved", True),
        ),
        fix=Fix(
            "Keep the weights in float32, and run the forward pass under `torch.autocast` to "
            f"compute in {dtype}. That doubles the memory of the weights and the optimizer's state."
            + " With float16, use a `GradScaler` too."
            * (dtype == "float16"),
            chosen.place if chosen else step.place,
        ),
        notes=(
            f"When this was found, {amount} of the sampled elements that had had a gradient still "
            "had their first value.",
        ),
        severity="warning",
        parameters=tuple(stuck),
    )


def _underflow(step: Step, row: ZeroedGradient, recording: Recording) -> Finding:
    starved = among([step.optimizer], row.leaves)
    return Finding(
        KIND,
        f"most of the gradient of {phrases.names_of(recording, starved)} underflows in float16",
        evidence=(
            Evidence("underflows", row.place, f"in the backward of {row.name}", event=row.node),
            phrases.line("stepped", step.place, "what is left is mostly zeros", is_cause=True),
        ),
        fix=Fix(
            f"Compute in bfloat16 or float32 in place of float16, {naming.at(row.place)} and "
            "before it. Or, with float32 weights, scale the loss with a `GradScaler`.",
            row.place,
        ),
        severity="warning",
        parameters=tuple(starved),
    )
