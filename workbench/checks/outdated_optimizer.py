"""`detached-graph`: an optimizer holds parameters that the model has since replaced.

Its parameters take no part in the loss, while newer ones get gradients and are in no optimizer. The
cause is the line that made the newer ones. Weights that the program updates itself draw none.
"""

from __future__ import annotations

from collections.abc import Hashable
from functools import partial

from workbench.analysis import history
from workbench.analysis.edits import holding
from workbench.analysis.gradient_history import clear_between
from workbench.analysis.paths import leaves_under
from workbench.analysis.steps import LiveOptimizers, passes_since
from workbench.analysis.weights import is_written_since, states_of
from workbench.checks.check import Check, on
from workbench.checks.support import phrases
from workbench.common.backoff import Backoff
from workbench.record.findings import Evidence, Finding, Fix
from workbench.record.graph import Backward
from workbench.record.ops import Op
from workbench.record.recording import END_OF_TIME, Recording
from workbench.record.tensors import TensorState
from workbench.record.training import GradEvent, Optimizer, Step

KIND = "detached-graph"


class OutdatedOptimizer(Check):
    kind = KIND
    is_provisional = True

    def start(self) -> None:
        self._optimizers = LiveOptimizers()
        self._filled: set[int] = set()
        """By the latest pass."""
        self._states: dict[int, tuple[int, Hashable, bool]] = {}
        """By optimizer: its last step, what that found, and whether it is a finding."""
        self._looks = Backoff(2, then="never")

    @on(Optimizer)
    def on_optimizer(self, row: Optimizer) -> None:
        if not self._optimizers.add(row):
            self._states.pop(row.key, None)

    @on(GradEvent)
    def on_grad_event(self, event: GradEvent) -> None:
        if event.action == "filled":
            self._filled = set(event.leaves)

    @on(Step)
    def on_step(self, step: Step) -> None:
        key, applied, parameters = step.optimizer.key, set(step.applied), step.optimizer.parameters
        previous, earlier, is_finding = self._states.get(key, (0, None, False))
        self._states[key] = step.id, earlier, is_finding
        without_grad = [
            each for each in parameters if each.identity not in applied and each.requires_grad
        ]
        passes = passes_since(self.log, previous, step.optimizer) if without_grad or earlier else []
        if not passes:
            return
        self._optimizers.add(step.optimizer)
        held = self._optimizers.held() if without_grad else set()
        unheld = len(self._filled - held) or len(without_grad) == len(parameters)
        # By the order of their numbers, which routing changes at every step.
        state = (
            (self, key, len(without_grad).bit_length(), unheld.bit_length())
            if without_grad and unheld
            else None
        )
        if state != earlier and is_finding:
            self.findings.withdraw(earlier)
            self._looks.forget(earlier)
        is_finding = is_finding and state == earlier
        is_due = state is not None and self._looks.is_due(state)
        if is_due or is_finding:
            explain = partial(_explain, step, without_grad, held, passes[-1])
            is_finding = self.findings.report(state, explain, anew=is_due and not is_finding)
        self._states[key] = step.id, state, is_finding


def _explain(
    step: Step,
    without_grad: list[TensorState],
    held: set[int],
    last: Backward,
    recording: Recording,
) -> Finding | None:
    optimizer = step.optimizer
    earlier = [
        each.id for each in recording.backwards.values() if each.id < last.id and not each.is_nested
    ]
    since = max([*earlier, optimizer.built_at])
    without_grad = [each for each in without_grad if not _is_used(recording, each, since)]
    if not without_grad:
        return None
    weights = {named.tensor.identity for named in recording.names if named.in_module}
    leaves = map(recording.as_registered, leaves_under(recording, last.roots))
    unheld = [leaf for leaf in leaves if leaf.identity in weights - held]
    unheld = [leaf for leaf in unheld if not is_written_since(recording, leaf, last.id)]
    made = {leaf: op for leaf in unheld if (op := _made_after(recording, leaf, optimizer.built_at))}
    has_no_grads = len(without_grad) == len(optimizer.parameters)
    if (
        optimizer.built
        and made
        and (has_no_grads or any(t.identity not in weights for t in without_grad))
    ):
        unheld = list(made)
    elif not (unheld and has_no_grads):
        return None
    elif clear_between(recording, last.id, step.id, [*without_grad, *unheld]):
        return None  # They may be master weights, whose gradients were lost on the way.
    maker = min(made.values(), key=lambda op: op.id) if made and optimizer.built else None
    built = optimizer.built.place if optimizer.built else None
    rows = (
        [Evidence("built", built, f"{optimizer.type_name} takes the old ones", maker is None)]
        if built
        else []
    )
    if maker:
        rows.append(
            Evidence(
                "replaced",
                phrases.outside_constructors(maker),
                "makes the new ones",
                True,
                maker.id,
            )
        )
    return Finding(
        KIND,
        f"{optimizer.type_name} holds parameters that the loss does not use, and no optimizer "
        f"holds {phrases.names_of(recording, unheld)}",
        evidence=(*rows, Evidence("stepped", step.place, "changes none of them")),
        fix=Fix(
            "Build the optimizer from the model's final parameters. To give a parameter new "
            "values, `copy_` into it under `no_grad`.",
            built,
            holding.building_it_later(optimizer, [*made.values()]) if maker else None,
        ),
        severity="warning",
        certain=maker is not None,
        parameters=tuple(unheld),
    )


def _is_used(recording: Recording, tensor: TensorState, since: int) -> bool:
    """Other than to make its replacement."""
    ops = (
        recording.ops[key]
        for key in recording.consumers.get(recording.as_used(tensor).storage, ())[-50:]
        if key > since
    )
    return any(any(output.requires_grad for output in op.outputs) and op.module for op in ops)


def _made_after(recording: Recording, tensor: TensorState, moment: int) -> Op | None:
    """A parameter can be new over old memory, as in `nn.Parameter(old.data)`."""
    # On some devices a move does make new parameters.
    tensor = [each for each in states_of(recording, tensor) if each.identity == tensor.identity][-1]
    ops = [
        recording.ops[key] for key in recording.producers_by_layout.get(tensor.footprint, ())[:50]
    ]
    ops = [
        op
        for op in ops
        if not any(tensor.is_same_tensor(each) for each in op.inputs) or op.name == "set_data"
    ]
    # An alias of a parameter that was in use already, such as its `.data`, is no new one.
    uses = history.uses_of(recording, tensor.storage)
    used_at = next((op.id for op, given in uses if tensor.is_same_tensor(given)), END_OF_TIME)
    return next((op for op in ops if moment < op.id < used_at and op.name != "set_data"), None)
