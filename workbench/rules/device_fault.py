"""`op-error`: a kernel on an accelerator failed.

Kernels run after the call that launched them has returned, so the error comes out of some later,
innocent call. This rule names no cause; it lists the calls that could have indexed out of range,
and recommends `CUDA_LAUNCH_BLOCKING=1`. With that set, the failing call is the cause.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator

from workbench.record import naming
from workbench.record.events import Failure, Op, Recording
from workbench.record.findings import Evidence, Finding, Fix
from workbench.record.messages import is_device_fault
from workbench.rules.support import phrases
from workbench.rules.support.rule import Rule

KIND = "op-error"
_INDEXING = (
    *("__getitem__", "__setitem__", "index", "embedding", "gather", "scatter", "take", "put"),
    *("one_hot", "nll_loss", "cross_entropy", "multi_margin", "multilabel_margin", "max_unpool"),
)
_CHECKS_VALUES = ("binary_cross_entropy", "multinomial", "bernoulli", "_assert_async")
_OPS_SEARCHED, _LINES_LISTED = 5000, 5


def explain(recording: Recording, failure: Failure) -> Finding | None:
    # With blocking launches the error is the failed call's own, which the general rule covers.
    if not is_device_fault(failure.message) or failure.launch_blocking:
        return None
    suspects = [
        Evidence(
            "suspect",
            op.place,
            f"{naming.op_name(op)} of {', '.join(map(str, op.inputs))}",
            event=op.id,
        )
        for op in itertools.islice(_recent_indexing(recording, failure), _LINES_LISTED)
    ]
    listed = (
        "The suspects are the latest calls that index or check values on a device, newest first."
    )
    return Finding(
        KIND,
        f"a device kernel failed, and the line is uncertain: {phrases.error_summary(failure)}",
        evidence=(Evidence("surfaced", failure.place, "probably not the cause"), *suspects),
        fix=Fix(
            "Restart, and rerun with `CUDA_LAUNCH_BLOCKING=1` set before torch is imported: the "
            "error then comes from the guilty call.",
            None,
        ),
        notes=(listed if suspects else "No recent call indexed a tensor on a device.",),
        certain=False,
    )


def _recent_indexing(recording: Recording, failure: Failure) -> Iterator[Op]:
    earlier = [op_id for op_id in recording.ops if op_id < failure.id][-_OPS_SEARCHED:]
    ops = (recording.ops[op_id] for op_id in reversed(earlier))
    seen = set()
    for op in itertools.chain([failure.op] if failure.op else [], ops):
        line = (str(op.place), op.name)
        if line not in seen and _may_assert(op):
            seen.add(line)
            yield op


def _may_assert(op: Op) -> bool:
    if all(tensor.device == "cpu" for tensor in op.inputs):
        return False
    # Plain ints and slices are checked on the host; only index tensors reach a kernel.
    has_index = any("int" in tensor.dtype for tensor in op.inputs[op.name.startswith("__") :])
    return op.name in _CHECKS_VALUES or (op.name.startswith(_INDEXING) and has_index)


RULE = Rule(KIND, explain)
