"""`op-error`: a kernel on an accelerator failed.

Kernels run after the call that launched them has returned, so the error comes out of some later,
innocent call, often in the words of cuBLAS or cuDNN. Nothing on the device can be read after that.
So the least and greatest of a call's indices, labels or probabilities are sent to the host just
before it, in every step. A call that was given some out of range is the cause.

Otherwise this check lists the calls that could have asserted, less those whose values were in range
and those that the device got past or never came to. It recommends `CUDA_LAUNCH_BLOCKING=1`: if that
was set before CUDA started, the first call to fail is the cause. No values are sent from compiled
code, a CUDA graph or a transform of `torch.func`, nor those of nested lists in brackets.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping

from workbench.analysis import history, indices, naming, op_facts
from workbench.analysis.indices import Limits
from workbench.checks.check import Breadth, Check, on
from workbench.checks.support import phrases
from workbench.record.failures import Failure
from workbench.record.findings import Evidence, Finding, Fix
from workbench.record.messages import is_a_kernels_assertion
from workbench.record.ops import Op
from workbench.record.readings import CheckedValues, Extremes
from workbench.record.recording import Recording
from workbench.record.tensors import TensorState

KIND = "op-error"
_LINES_LISTED, _OPS_FOLLOWED = 5, 32
_RESTART = "Then restart Python, since the device stays unusable until then."
_Given = Mapping[int, Extremes | None]


class DeviceFault(Check):
    kind, breadth = KIND, Breadth.ONE_CAUSE

    def start(self) -> None:
        self._given: Mapping[int, _Given] = {}

    @on(CheckedValues)
    def on_values(self, row: CheckedValues) -> None:
        self._given = row.by_op

    def explain_failure(self, recording: Recording, failure: Failure) -> Finding | None:
        if not failure.is_of_a_kernel:
            return None
        error = failure.device_error or phrases.error_summary(failure)
        ops = filter(_may_assert, history.that_may_have_failed(recording, failure))
        calls = [(op, self._given.get(op.id, {})) for op in ops]
        for op, given in reversed(calls) if is_a_kernels_assertion(error) else ():
            for limits, value in _outside(op, given):
                return _out_of_range(recording, failure, op, limits, value)
        # With blocking launches the error is the failed call's own, which `op_error.py` covers.
        if not failure.may_be_late:
            return None
        return _uncertain(failure, error, _suspects(calls))


def _may_assert(op: Op) -> bool:
    if all(tensor.device == "cpu" for tensor in op.inputs):
        return False
    # Plain ints and slices are checked on the host, and the first tensor of `x[...]` is no index.
    has_integers = any("int" in each.dtype for each in op.inputs[op.name.startswith("__") :])
    has_index = has_integers or any(map(indices.is_listed, indices.in_brackets(op)))
    return op_facts.CHECKS_VALUES[op.name] or (op_facts.CHECKS_INDICES[op.name] and has_index)


def _outside(op: Op, given: _Given) -> Iterator[tuple[Limits, float]]:
    for limits in indices.limits_in(op):
        for value in reversed(given.get(limits.key) or ()):
            if not (limits.least <= value <= limits.greatest and math.isfinite(value)):
                yield limits, value


def _suspects(calls: list[tuple[Op, _Given]]) -> list[Op]:
    """A device was sound as it sent the last values that arrived, and failed before the next."""
    sound_at = {
        tensor.device: op.id
        for op, given in calls
        for tensor in op.inputs
        if given.get(tensor.identity)
    }
    return [
        op
        for op, given in calls
        if op.id >= sound_at.get(op.inputs[0].device, 0)
        and not (None in given.values() or _is_in_range(op, given))
    ]


def _is_in_range(op: Op, given: _Given) -> bool:
    if op.name == "multinomial":  # It refuses a row of zeros too.
        return False
    judged = {each.key for each in indices.limits_in(op)}
    listed = {~at for at, part in enumerate(indices.in_brackets(op)) if indices.is_listed(part)}
    is_known = bool(given) and listed <= judged == given.keys()
    return is_known and not any(_outside(op, given))


def _uncertain(failure: Failure, error: str, ops: list[Op]) -> Finding:
    by_line = {(op.user_frame, op.expression, op.module): op for op in ops}
    latest = sorted(by_line.values(), key=lambda op: -op.id)[:_LINES_LISTED]
    suspects = [
        Evidence("suspect", op.place, phrases.op_with_inputs(op), event=op.id) for op in latest
    ]
    listed = (
        "The suspects are the latest calls that index or check values on a device, newest first."
    )
    none = "No recent call on a device had an index that may be out of range."
    notes = [listed if suspects else none]
    if checker := next((op for op in latest if op_facts.CHECKS_VALUES[op.name]), None):
        notes.append(f"{naming.op_name(checker)} asserts on a NaN, and on values out of its range.")
    return Finding(
        KIND,
        f"a device kernel failed, and the line is uncertain: {error}",
        evidence=(Evidence("surfaced", failure.place, "probably not the cause"), *suspects),
        fix=Fix(
            "Restart with `CUDA_LAUNCH_BLOCKING=1` in the environment that Python starts in, or "
            "set it on the program's very first line: CUDA reads it only as it starts. The error "
            "then comes from the guilty call.",
            None,
        ),
        notes=tuple(notes),
        certain=False,
    )


def _out_of_range(
    recording: Recording, failure: Failure, op: Op, limits: Limits, value: float
) -> Finding:
    given = limits.given
    shown = indices.in_brackets(op)[given] if isinstance(given, int) else given
    evidence = [Evidence("failed", op.place, str(shown), True, op.id)]
    if source := None if isinstance(given, int) else _source_of(recording, given, op):
        evidence.append(Evidence("from", source.place, naming.op_name(source), event=source.id))
    if failure.may_be_late:
        evidence.append(Evidence("surfaced", failure.place, "kernels report their errors late"))
    advice = _advice(op, limits, value)
    if source and source.name == "arange":
        advice += " If they are positions, the sequence is too long."
    upwards = f"to {limits.greatest}" if limits.greatest < math.inf else "or more"
    return Finding(
        KIND,
        f"{naming.op_in_module(op)} was given {limits.noun} out of range: it takes "
        f"{limits.least} {upwards}, and got {value:{'g' if isinstance(value, float) else 'd'}}",
        evidence=tuple(evidence),
        fix=Fix(f"{advice} {_RESTART}", op.place),
    )


def _source_of(recording: Recording, tensor: TensorState, op: Op) -> Op | None:
    """The call that made its values, before views, copies and added numbers."""
    source = None
    for _ in range(_OPS_FOLLOWED):
        if (made := history.producer(recording, tensor, (source or op).id)) is None:
            break
        source, name = made.op, made.op.name
        is_shifted = name in ("add", "sub") and len(source.inputs) == 1 and not tensor.is_floating
        passes_them_on = op_facts.SELECTS[name] or is_shifted or name in ("long", "int")
        if not (passes_them_on and source.inputs):
            break
        tensor = source.inputs[0]
    return source


def _advice(op: Op, limits: Limits, value: float) -> str:
    if not math.isfinite(value):
        return f"Find what makes that {value} in the calls that lead here."
    if op_facts.TAKES_CLASS_LABELS[op.name]:
        return phrases.labels_in_range(op)
    if op_facts.LOOKS_UP_ROWS[op.name] and value >= 0:
        return phrases.more_rows(op, int(value), int(limits.greatest) + 1)
    if op_facts.TAKES_PROBABILITIES[op.name] and limits.given is op.inputs[0]:
        return phrases.for_raw_scores(op)
    return f"Keep each of them from {limits.least} to {limits.greatest}."
