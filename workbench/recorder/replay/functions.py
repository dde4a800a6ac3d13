"""Which custom Functions have a `forward` that their recorded calls do not add up to."""

from __future__ import annotations

from bisect import bisect_right
from collections.abc import Container, Sequence
from itertools import takewhile
from operator import attrgetter

from workbench.analysis.op_facts import PASSES_GRADIENTS_ON, TAKES_ONLY_A_SHAPE, UNINITIALISED
from workbench.record.ops import CHECKPOINT, COMPILED_REGION, Op


def calls_inside(ops: Sequence[Op], apply: Op) -> list[Op]:
    """A custom Function's `forward` makes the calls that follow its own row."""
    start = bisect_right(ops, apply.id, key=attrgetter("id"))
    later = map(ops.__getitem__, range(start, len(ops)))
    return list(takewhile(lambda each: each.in_function, later))


def only_passing_on(ops: Sequence[Op]) -> set[int]:
    """The calls inside the Functions whose backward gives what those calls' own would."""
    applies = (op for op in ops if PASSES_GRADIENTS_ON[op.name] and op.grad_enabled)
    return {inner.id for op in applies for inner in calls_inside(ops, op)}


def has_its_own_backward(op: Op) -> bool:
    is_repeated = op.name == CHECKPOINT or PASSES_GRADIENTS_ON[op.name]
    return op.name.endswith(".apply") and not is_repeated


def with_own_kernels(ops: Sequence[Op], written: Container[int]) -> dict[int, list[Op]]:
    """By the id of its `apply`, the calls inside each. `written` are the storages that ops wrote.

    Triton, C++ and NumPy compute out of our sight, often into a tensor from `torch.empty`.
    """
    found = {}
    for op in ops:
        if op.name.endswith(".apply") and not op.in_function:
            inside = calls_inside(ops, op)
            if op.name == COMPILED_REGION or _has_a_kernel(op, inside, written):
                found[op.id] = inside
    return found


def _has_a_kernel(apply: Op, inside: list[Op], written: Container[int]) -> bool:
    results = {state.storage for state in apply.outputs}
    seen = {state.storage for state in apply.inputs}
    for op in inside:
        is_blank = TAKES_ONLY_A_SHAPE[op.name] or not op.inputs
        for state in op.outputs:
            seen.add(state.storage)
            is_buffer = UNINITIALISED[op.name] or (is_blank and state.storage in results)
            if is_buffer and state.nbytes and state.storage not in written:
                return True
    return not results <= seen
