"""The least and greatest of the indices and probabilities that a device's kernel will assert on.

After a kernel has asserted, nothing on its device can be read any more. So those two numbers are
copied to pinned memory just before the call, on its stream, and nothing waits for them.
"""

from __future__ import annotations

import ctypes
import functools
import itertools
from collections import defaultdict, deque
from typing import Any, NamedTuple

import torch
from torch import Tensor

from workbench.analysis import op_facts
from workbench.common.clock import tick
from workbench.record import messages
from workbench.record.ops import Op
from workbench.record.readings import CheckedValues, Extremes
from workbench.recorder.probe import Probe, Probes
from workbench.recorder.values import ORDERED_FLOATS, extremes_of
from workbench.torchapi.arguments import flatten_tensors
from workbench.torchapi.devices import kernels_may_assert
from workbench.torchapi.modes import may_compute
from workbench.torchapi.tensors import is_readable

_ROWS = 4096
"""More than the launches that CUDA queues, so no row is used again before its copy has arrived."""
_INDICES = (torch.int64, torch.int32)
_LARGEST = torch.iinfo(torch.int64).max
_numbers = itertools.count()


class _Sent(NamedTuple):
    op_id: int
    key: int
    dtype: torch.dtype
    number: int


class CheckedValueProbe(Probe):
    writes = (CheckedValues,)

    def __init__(self, probes: Probes) -> None:
        super().__init__(probes)
        self._sent: deque[_Sent] = deque(maxlen=_ROWS)

    def before_checked_call(self, op_id: int, name: str, args: Any, kwargs: dict[str, Any]) -> None:
        if not (
            isinstance(args[0], Tensor) and kernels_may_assert(args[0].device) and may_compute()
        ):
            return
        checked = {id(tensor): tensor for tensor in _checked_by(name, args, kwargs)}
        for key, tensor in (checked | _listed_in_brackets(name, args)).items():
            if not is_readable(tensor) or self.values.may_be_on_its_way(tensor):
                continue
            (table, not_arrived), number = _table_for(tensor.dtype), next(_numbers)
            row = table[number % _ROWS].copy_(not_arrived)
            # This comes first, since a launch raises if the device has already failed.
            self._sent.append(_Sent(op_id, key, tensor.dtype, number))
            values, ignored = tensor.detach(), kwargs.get("ignore_index")
            if type(ignored) is int:  # A 255 that is ignored would hide a 21 that is not.
                values = values.masked_fill(values == ignored, 0)
            row.copy_(torch.stack(extremes_of(values)), non_blocking=True)

    def failure_escaped(self, message: str, op: Op | None) -> None:
        if not (messages.is_device_fault(message) or messages.is_from_a_device_library(message)):
            return
        by_op: dict[int, dict[int, Extremes | None]] = defaultdict(dict)
        oldest = next(_numbers) - _ROWS  # Other threads' traces use the same rows.
        for op_id, key, dtype, number in self._sent:
            if number >= oldest:
                least, greatest = _table_for(dtype)[0][number % _ROWS].tolist()
                by_op[op_id][key] = None if least > greatest else (least, greatest)
        self.probes.write(CheckedValues(tick(), dict(by_op)))


def _checked_by(name: str, args: Any, kwargs: dict[str, Any]) -> list[Tensor]:
    """Not the tensor that is indexed, which can be a whole data set of integers."""
    if op_facts.TAKES_PROBABILITIES[name]:
        return [each for each in flatten_tensors(args[:2]) if each.dtype in ORDERED_FLOATS]
    if op_facts.LOOKS_UP_ROWS[name] or name == "one_hot":
        given = args[:2]
    else:
        given = args[1:2] if name.startswith("__") else (*args[1:], *kwargs.values())
    return [each for each in flatten_tensors(given) if each.dtype in _INDICES]


def _listed_in_brackets(name: str, args: Any) -> dict[int, Tensor]:
    """The extremes of each flat list or array of integers, by the complement of its position."""
    given = args[1] if name.startswith("__") and len(args) > 1 else ()
    found = {}
    for position, part in enumerate(given if type(given) is tuple else (given,)):
        kind = type(part)
        if kind.__module__ == "numpy" and kind.__name__ == "ndarray":
            part = [part.min(), part.max()] if part.dtype.kind == "i" and part.size else []
        elif kind not in (list, tuple, range):
            continue
        # Comparing anything else could run the program's own code.
        if part and all(map(_is_a_plain_integer, set(map(type, part)))):
            extremes = [max(-_LARGEST, min(int(each), _LARGEST)) for each in (min(part), max(part))]
            found[~position] = torch.tensor(extremes, dtype=torch.int64, device="cpu")
    return found


def _is_a_plain_integer(kind: type) -> bool:
    return kind is int or (kind.__module__ == "numpy" and kind.__name__.startswith("int"))


@functools.cache
def _table_for(dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """With what a row holds until its copy arrives, which no tensor has for its extremes."""
    with torch.inference_mode(False):
        table = torch.empty(_ROWS, 2, dtype=dtype, device="cpu", pin_memory=True)
    # Freeing pinned memory records an event, which aborts the process once the device has failed.
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(table))
    return table, torch.tensor([1, 0], dtype=dtype, device="cpu")
