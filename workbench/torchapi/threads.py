"""What may be read while other threads run torch, whether or not they are recorded.

Torch frees a `.grad` or a saved tensor before it forgets it, and lets go of the GIL in between.
Whoever reads it at that moment gets freed memory, and the process soon dies.
"""

from __future__ import annotations

import sys
import time
from collections.abc import Iterable, Iterator
from dis import get_instructions, opmap
from functools import lru_cache
from itertools import chain, compress, starmap
from operator import attrgetter
from threading import get_ident
from types import CodeType
from typing import Any
from weakref import ref

from torch import Tensor

from workbench.common.collector import list_without_gc, without_gc
from workbench.torchapi.modes import DisableTorchFunction
from workbench.torchapi.tensors import is_plain_leaf
from workbench.torchapi.wrapping import ENGINE

_MOST_SECONDS = 5
_SETS_AN_ATTRIBUTE = (opmap["STORE_ATTR"], opmap["DELETE_ATTR"])
_GRAD, _INSTRUCTION = attrgetter("grad"), attrgetter("f_code", "f_lasti")
# Before Python 3.11.9, a collection inside `sys._current_frames` can deadlock.
current_frames = without_gc(sys._current_frames)

thread_of_pass: dict[ref[Any], int] = {}
"""Of the recorded ones. The keys are weak, since Ctrl-C can keep a pass from taking its own out."""


def is_backward_running_elsewhere() -> bool:
    return _has_a_pass(list_without_gc(_instructions()))


def _has_a_pass(instructions: list[tuple[CodeType, int]]) -> bool:
    return bool(set(thread_of_pass.values()) - {get_ident()}) or any(
        code.co_name == ENGINE.name for code, _ in instructions
    )


def grads_of(leaves: Iterable[Tensor]) -> list[Tensor | None]:
    """For tensors that the program is not itself reading. It waits for a thread that clears one."""
    listed = list(leaves)
    return _read_grads(listed, beside_a_pass=True) or [None] * len(listed)


def grads_between_passes(leaves: list[Tensor]) -> list[Tensor | None] | None:
    """None while another thread is in a pass, which may be replacing one without the GIL."""
    return _read_grads(leaves, beside_a_pass=False) if leaves else []


def _read_grads(listed: list[Tensor], beside_a_pass: bool) -> list[Tensor | None] | None:
    deadline = time.monotonic() + _MOST_SECONDS
    while listed and time.monotonic() < deadline:
        before = list_without_gc(_instructions())
        if not beside_a_pass and _has_a_pass(before):
            return None
        if not any(starmap(_may_set_a_grad, before)):
            # A thread may have run on since, so the read goes with a second look, in one call.
            has_not_moved = map(before.__eq__, map(list, [_instructions()]))
            read = compress([map(_GRAD, listed)], has_not_moved)
            if grads := list_without_gc(chain.from_iterable(read)):
                return grads
        time.sleep(0)
    return None


def grad_to_hold(tensor: Tensor) -> Tensor | None:
    """Held while the program clears it, it is freed only after torch has forgotten it."""
    with DisableTorchFunction():
        return tensor.grad if is_plain_leaf(tensor) or tensor.retains_grad else None


def _instructions() -> Iterator[tuple[CodeType, int]]:
    """Where each thread is, once this is given to `list_without_gc`.

    No frame outlives that call, since holding one while its thread runs on can crash Python 3.11.
    """
    frames = chain.from_iterable(map(dict.values, starmap(sys._current_frames, [()])))
    return map(_INSTRUCTION, frames)


def _may_set_a_grad(code: CodeType, offset: int) -> bool:
    names = code.co_names
    if ("grad" in names or "_grad" in names) and code.co_code[offset] in _SETS_AN_ATTRIBUTE:
        return True
    return "grad" in code.co_consts and offset in _calls_of_setattr(code)


@lru_cache(maxsize=64)
def _calls_of_setattr(code: CodeType) -> set[int]:
    """The calls on the lines that name it. A thread may wait for long in any other call."""
    listed = [(each, each.positions and each.positions.lineno) for each in get_instructions(code)]
    lines = {line for each, line in listed if each.argval in ("setattr", "delattr", "__setattr__")}
    return {each.offset for each, line in listed if line in lines and "CALL" in each.opname}
