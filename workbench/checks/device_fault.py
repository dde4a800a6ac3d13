"""`op-error`: a kernel on an accelerator failed.

Kernels run after the call that launched them has returned, so the error comes out of some later,
innocent call, often in the words of cuBLAS or cuDNN. Nothing on the device can be read after that.
So the least and greatest of each tensor of integers are noted as it is copied there, and followed
through views, casts, `arange` and added numbers. A call whose labels or indices were out of range
is the cause. If it got only a part of such a tensor, it is most likely the cause.

Otherwise this check lists the calls that could have asserted, less those whose indices were in
range, and recommends `CUDA_LAUNCH_BLOCKING=1`. If that was set before CUDA started, the first call
to fail is the cause. In a step that is not watched closely, tensors of over 65,536 integers are
not read.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

from workbench.analysis import history, indices, naming, op_facts
from workbench.analysis.indices import Bounds, Lookup
from workbench.checks.check import Breadth, on_failure
from workbench.checks.support import phrases
from workbench.record.failures import Failure
from workbench.record.findings import Evidence, Finding, Fix
from workbench.record.messages import is_a_kernels_assertion
from workbench.record.ops import Op
from workbench.record.recording import Recording
from workbench.record.tensors import TensorState

KIND = "op-error"
_LINES_LISTED, _CALLS_JUDGED = 5, 64
_RESTART = "Then restart Python, since the device stays unusable until then."


class _Call(NamedTuple):
    op: Op
    bad: tuple[Lookup, Bounds] | None
    is_in_range: bool


@on_failure(KIND, Breadth.ONE_CAUSE)
def explain(recording: Recording, failure: Failure) -> Finding | None:
    if not failure.is_of_a_kernel:
        return None
    error = failure.device_error or phrases.error_summary(failure)
    calls = list(_recent_indexing(recording, failure))
    bad = [each for each in calls if each.bad] if is_a_kernels_assertion(error) else []
    if bad:
        sure = (each for each in reversed(bad) if each.bad and each.bad[1].are_reached)
        return _out_of_range(recording, failure, next(sure, bad[0]))
    # With blocking launches the error is the failed call's own, which `op_error.py` covers.
    if not failure.may_be_late:
        return None
    suspects = [
        Evidence("suspect", op.place, phrases.op_with_inputs(op), event=op.id)
        for op in [each.op for each in calls if not each.is_in_range][:_LINES_LISTED]
    ]
    listed = (
        "The suspects are the latest calls that index or check values on a device, newest first."
    )
    none = "No recent call on a device had an index that may be out of range."
    notes = [listed if suspects else none]
    if checker := next((each.op for each in calls if op_facts.CHECKS_VALUES[each.op.name]), None):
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


def _out_of_range(recording: Recording, failure: Failure, call: _Call) -> Finding:
    assert call.bad is not None
    op, (lookup, bounds) = call.op, call.bad
    are_labels = op_facts.TAKES_CLASS_LABELS[op.name] or op.name == "one_hot"
    noun, values = "a label" if are_labels else "an index", f"{bounds.least} to {bounds.greatest}"
    given = f"{lookup.tensor}, {'with' if bounds.are_reached else 'taken from'} values {values}"
    evidence = [Evidence("failed", op.place, given, True, op.id)]
    if made := history.producer(recording, bounds.source, op.id):
        evidence.append(Evidence("from", made.op.place, naming.op_name(made.op), event=made.op.id))
    if failure.may_be_late:
        evidence.append(Evidence("surfaced", failure.place, "kernels report their errors late"))
    doubt = "It got only a part of those values. `CUDA_LAUNCH_BLOCKING=1` would make sure."
    is_certain = bounds.are_reached or failure.launch_blocking
    allowed, advice = f"{lookup.least_allowed} to {lookup.size - 1}", _advice(op, lookup, bounds)
    if made and made.op.name == "arange":
        advice += " If they are positions, the sequence is too long."
    return Finding(
        KIND,
        f"{naming.op_in_module(op)} was {'' if is_certain else 'most likely '}given {noun} out of "
        f"range: it takes {allowed}, and got {bounds.outside(lookup)}",
        evidence=tuple(evidence),
        fix=Fix(f"{advice} {_RESTART}", op.place),
        notes=() if is_certain else (doubt,),
        certain=is_certain,
    )


def _advice(op: Op, lookup: Lookup, bounds: Bounds) -> str:
    if op_facts.TAKES_CLASS_LABELS[op.name]:
        return phrases.labels_in_range(op)
    if op_facts.LOOKS_UP_ROWS[op.name] and bounds.least >= 0:
        built = f", built at {op.module.built}," if op.module and op.module.built else ""
        return (
            f"Give the table{built} at least {bounds.greatest + 1} rows, or keep the indices below "
            f"{lookup.size}."
        )
    return f"Keep each of them from {lookup.least_allowed} to {lookup.size - 1}."


def _recent_indexing(recording: Recording, failure: Failure) -> Iterator[_Call]:
    """Newest first. Each line comes once, with its worst call."""
    by_line: dict[object, list[Op]] = defaultdict(list)
    for op in filter(_may_assert, reversed(history.that_may_have_failed(recording, failure))):
        by_line[op.user_frame, op.expression, op.module].append(op)
    for own in by_line.values():
        calls = [_judged(recording, failure, op) for op in own[:_CALLS_JUDGED]]
        yield min(calls, key=lambda call: (call.bad is None, call.is_in_range))


def _judged(recording: Recording, failure: Failure, op: Op) -> _Call:
    lookups = list(indices.lookups_in(op))
    found = [indices.bounds_of(recording, failure.ranges, each.tensor, op.id) for each in lookups]
    known = [(lookup, own) for lookup, own in zip(lookups, found, strict=True) if own]
    within = [lookup.tensor for lookup, own in known if own.are_within(lookup)]
    is_in_range = bool(within) and all(each in within for each in _possible_indices(op))
    return _Call(op, next((p for p in known if p[1].outside(p[0]) is not None), None), is_in_range)


def _may_assert(op: Op) -> bool:
    if all(tensor.device == "cpu" for tensor in op.inputs):
        return False
    # Plain ints and slices are checked on the host; only index tensors reach a kernel.
    has_index = bool(_possible_indices(op))
    return op_facts.CHECKS_VALUES[op.name] or (op_facts.CHECKS_INDICES[op.name] and has_index)


def _possible_indices(op: Op) -> list[TensorState]:
    """Its tensors of integers, less the one that `__getitem__` or `__setitem__` indexes."""
    return [each for each in op.inputs[op.name.startswith("__") :] if "int" in each.dtype]
