"""`op-error`: a distribution refuses a parameter or a value that is out of its range.

The cause is the line that builds the distribution, or that calls `log_prob`. The finding also names
the call that made the tensor. One that holds a NaN is `nonfinite` instead.
"""

from __future__ import annotations

from workbench.analysis import history, naming, op_facts
from workbench.checks.check import on_failure
from workbench.record.failures import Failure
from workbench.record.findings import Evidence, Finding, Fix
from workbench.record.frames import DISTRIBUTIONS_FOLDER
from workbench.record.messages import is_about_nonfinite, outside_a_constraint
from workbench.record.ops import Op
from workbench.record.recording import Recording

KIND = "op-error"
_CONSTRAINTS = "torch/distributions/constraints.py"


@on_failure(KIND)
def explain(recording: Recording, failure: Failure) -> Finding | None:
    refused = outside_a_constraint(failure.message) if failure.is_from_a_distribution else None
    if refused is None or is_about_nonfinite(failure.message.partition("invalid values")[2]):
        return None
    distribution, name, constraint = refused
    evidence = [Evidence("refused", failure.place, is_cause=True)]
    if maker := _maker_of_the_checked(recording):
        evidence.insert(
            0, Evidence("made", maker.place, naming.op_in_module(maker), event=maker.id)
        )
    advice = _advice(name, constraint, maker)
    return Finding(
        KIND,
        f"{distribution} is given a `{name}` outside its constraint, {constraint}",
        evidence=tuple(evidence),
        fix=Fix(advice, evidence[0 if name != "probs" else -1].place) if advice else None,
    )


def _maker_of_the_checked(recording: Recording) -> Op | None:
    """The last call outside the distribution that did more than to pick its elements."""
    ops = history.latest_ops(recording, history.OPS_OF_A_VALIDATION)
    checks = [op for op in ops if op.frame.library_file == _CONSTRAINTS and op.inputs]
    results = {each.storage for op in checks for each in op.outputs}
    op = next((op for op in reversed(checks) if op.inputs[0].storage not in results), None)
    tensor = op.inputs[0] if op else None
    while op and tensor and (made := history.producer(recording, tensor, op.id)):
        op = made.op
        is_inside = (op.frame.library_file or "").startswith(DISTRIBUTIONS_FOLDER)
        if not (is_inside or op_facts.SELECTS[op.name]):
            return op
        if op.name == "stack":  # `Beta` checks both its parameters at once.
            break
        tensor = history.viewed_input(made) or next(iter(op.inputs), None)
    return None


def _advice(name: str, constraint: str, maker: Op | None) -> str | None:
    if name == "value":
        return None
    if name == "probs":
        return "If these are raw scores or log-probabilities, pass them as `logits=`."
    if not constraint.startswith("GreaterThan"):
        return None
    if maker and maker.name in ("exp", "softplus", "sigmoid", "relu", "abs"):
        return f"The result of `{maker.name}` has come to 0. Add a small number, such as 1e-6."
    return "Keep it above 0, as with `softplus(x) + 1e-6`."
