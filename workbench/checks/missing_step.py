"""`unapplied-gradient`: a loop fills the gradients of an optimizer that never steps.

The cause is the backward call. This is a warning, at both levels, once the loop has gone round
twice, and is withdrawn if their optimizer does step.

These draw none: passes that add up with no clearing, a model in eval mode, a pass that a hook
watches, and weights that something else updates. Nor do gradients that the program reads, unless
the optimizer clears them and no earlier one has trained these weights.
"""

from __future__ import annotations

from functools import partial

from workbench.analysis import weights
from workbench.analysis.edits import loop
from workbench.analysis.gradient_history import (
    GradientHistory,
    Looks,
    among,
    is_fsdps,
    is_watched,
)
from workbench.analysis.steps import LiveOptimizers
from workbench.checks.check import Check, on
from workbench.checks.support import phrases
from workbench.record.findings import Finding, Fix
from workbench.record.frames import OPTIMIZER_FILE
from workbench.record.readings import CellStart
from workbench.record.recording import Recording
from workbench.record.training import GradEvent, Optimizer, Step

KIND = "unapplied-gradient"


class MissingStep(Check):
    kind = KIND
    is_provisional = True

    def start(self) -> None:
        self._optimizers, self._looks = LiveOptimizers(), Looks(repeats=4)
        self._unstepped: dict[int, frozenset[int]] = {}
        """By each optimizer that has not stepped, its parameters that no other has stepped."""
        self._stepped: set[int] = set()
        self._adding_up: set[int] = set()
        """The optimizers whose gradients have been filled since they were last cleared."""
        self._latest: Optimizer | None = None
        """The last that stepped."""

    @on(CellStart)
    def on_cell_start(self, _row: CellStart) -> None:
        self._looks.start_over()

    @on(Optimizer)
    def on_optimizer(self, row: Optimizer) -> None:
        if not self._optimizers.add(row):
            self._unstepped.pop(row.key, None)
            self._stepped.discard(row.key)
            self._adding_up.discard(row.key)
        elif row.built and row.key not in self._stepped:
            self._unstepped[row.key] = frozenset(each.identity for each in row.parameters)

    @on(Step)
    def on_step(self, step: Step) -> None:
        self._stepped.add(step.optimizer.key)
        self._latest = step.optimizer
        for key, leaves in list(self._unstepped.items()):
            if key == step.optimizer.key or not leaves.isdisjoint(step.applied):
                del self._unstepped[key]
                self._stepped.add(key)
                self.findings.withdraw((self, key))

    @on(GradEvent)
    def on_grad_event(self, event: GradEvent) -> None:
        for key, leaves in self._unstepped.items() if event.action in ("filled", "cleared") else ():
            if leaves.isdisjoint(event.leaves):
                continue
            if event.action == "cleared":
                self._adding_up.discard(key)
                continue
            # With accumulation, only the first passes are far enough apart to span two clearings.
            look = key, event.user_frame, key in self._adding_up
            self._adding_up.add(key)
            if since := self._looks.since(look, event.id):
                history = GradientHistory(self.log, since)
                if fill := _never_applied(history, leaves, self._was_trained(key)):
                    explain = partial(_explain, self._optimizers[key], fill, since)
                    is_standing = self.findings.report((self, key), explain, since)
                    self._looks.note(look, is_standing)

    def _was_trained(self, key: int) -> bool:
        trained = {each.storage for each in self._latest.parameters} if self._latest else set()
        return any(each.storage in trained for each in self._optimizers[key].parameters)


def _never_applied(
    history: GradientHistory, leaves: frozenset[int], was_trained: bool
) -> GradEvent | None:
    """The latest pass, if the loop has gone round twice and nothing was done with its gradients."""
    own = [each for each in history.accumulations if not each.leaves.isdisjoint(leaves)]
    uses = (use for each in own for use in each.of("applied", "unscaled", "replaced", "exported"))
    if not all(map(is_fsdps, uses)):
        return None
    # A read of the input's gradient shows what the pass was for. One that is a step's does not.
    others = (each for each in history.accumulations if each.leaves.isdisjoint(leaves))
    if any(each.of("read") and not each.of("applied") for each in others):
        return None
    clears = {each.cleared.id for each in own if each.cleared and each.of("filled")}
    is_training = not was_trained and any(
        each.cleared and each.cleared.frame.library_file == OPTIMIZER_FILE for each in own
    )
    if any(each.of("read") for each in own) and not is_training:
        return None
    if len(clears) < 2 and len(history.steps) < 3:
        return None
    fills = sorted((fill for each in own for fill in each.of("filled")), key=lambda fill: fill.id)
    used = history.used_passes()
    unused = [fill for fill in fills[:-1] if fill.by not in used]
    return next(reversed(unused or fills), None)


def _explain(
    optimizer: Optimizer, fill: GradEvent, since: int, recording: Recording
) -> Finding | None:
    filled = among([optimizer], fill.leaves)
    if is_watched(recording) or any(weights.is_written_since(recording, p, since) for p in filled):
        return None
    described = weights.described(recording)
    modes = [described[p.identity].is_training for p in filled if p.identity in described]
    if modes and not any(modes):
        return None
    assert optimizer.built is not None
    return Finding(
        KIND,
        f"{optimizer.type_name} never steps, so the gradients of "
        f"{phrases.names_of(recording, filled)} are never applied",
        evidence=(
            phrases.line("built", optimizer.built.place, "this optimizer holds them"),
            phrases.line("backward", fill.place, "no step of it follows", is_cause=True),
        ),
        fix=Fix(
            "If they are meant to train, call this optimizer's `step()`, with its parentheses, "
            "after this backward call and before the gradients are cleared.",
            fill.place,
            loop.calling_step(recording, optimizer, fill),
        ),
        severity="warning",
        parameters=tuple(filled),
    )
