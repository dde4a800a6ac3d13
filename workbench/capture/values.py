"""The values that the full level reads."""

from __future__ import annotations

from typing import Any

import torch

from workbench.capture.states import PLAIN_TENSORS, RawState, read_state, tensors_in
from workbench.record.messages import is_device_fault, is_out_of_memory

_INDEX_DTYPES = (torch.int32, torch.int64)
_MOST_TENSORS = 8


def integer_ranges(error: Exception, arguments: list[Any]) -> list[tuple[RawState, int, int]]:
    """The extremes of a failed call's integer tensors, which are usually indices."""
    if is_out_of_memory(str(error)) or is_device_fault(str(error)):
        return []
    if torch._C._len_torch_dispatch_stack():
        return []  # The user's dispatch mode would see our ops.
    ranges = []
    for tensor in tensors_in(arguments)[:_MOST_TENSORS]:
        if type(tensor) in PLAIN_TENSORS and tensor.dtype in _INDEX_DTYPES:
            try:
                ranges.append((read_state(tensor), int(tensor.min()), int(tensor.max())))
            except RuntimeError:  # Empty, meta, sparse or batched: there is no range to read.
                continue
    return ranges
