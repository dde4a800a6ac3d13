"""A call's arguments and results, in a form that is safe to keep."""

from __future__ import annotations

from numbers import Integral, Number
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map

from workbench.record.data import Data, as_builtin
from workbench.torchapi.tensors import PLAIN_TENSORS, Reader, read_state

__all__ = ["KEPT_AS_IS", "encode", "flatten_tensors", "subclasses_in", "tree_leaves", "tree_map"]

KEPT_AS_IS = frozenset(
    {int, float, bool, complex, type(None), type(...), Data}
    | {torch.dtype, torch.device, torch.layout, torch.memory_format}
)
_DTYPES = {int: torch.int64, float: torch.float64, bool: torch.bool, complex: torch.complex128}
"""What torch takes Python's own types for."""
_NUMPY_BOOLS = ("bool", "bool_")
_LONGEST_LIST, _LONGEST_TEXT, _DEEPEST_LIST = 16, 200, 2


def encode(value: Any, read: Reader = read_state, depth: int = 0) -> Any:
    """An argument in a form that is safe to keep: a state, a tuple, a scalar or text."""
    kind = type(value)
    if kind in KEPT_AS_IS:
        return value
    if issubclass(kind, Tensor):
        return read(value)
    if issubclass(kind, (list, tuple)):
        value = value if kind is tuple or kind is list else as_builtin(value)
        holds_tensors = len(value) > 0 and issubclass(type(value[0]), Tensor)
        if depth < _DEEPEST_LIST and (holds_tensors or len(value) <= _LONGEST_LIST):
            return tuple([encode(item, read, depth + 1) for item in value])
        return f"<{kind.__name__} of {len(value)}>"
    if kind is slice:
        bounds = (value.start, value.stop) + (() if value.step is None else (value.step,))
        return ":".join("" if n is None else str(n) if _is_whole(n) else "?" for n in bounds)
    if issubclass(kind, str):  # It may be an enum's member.
        return repr(str.__getitem__(value, slice(_LONGEST_TEXT)))
    if kind.__module__ == "numpy" and (isinstance(value, Number) or kind.__name__ in _NUMPY_BOOLS):
        return value.item()
    if issubclass(kind, int):
        return int.__index__(value)
    if kind is type and value in _DTYPES:
        return _DTYPES[value]
    if kind.__module__ == "numpy" and kind.__name__ == "ndarray":
        return f"<ndarray {value.dtype} {list(value.shape)}>"
    return f"<{kind.__name__}>"


def _is_whole(bound: object) -> bool:
    return type(bound) is int or (type(bound).__module__ == "numpy" and isinstance(bound, Integral))


def subclasses_in(args: Any, kwargs: dict[str, Any]) -> tuple[type, ...]:
    """What torch gives a mode as `types`."""
    given = [tensor for each in (*args, *kwargs.values()) for tensor in flatten_tensors(each)]
    return tuple(set(map(type, given)) - PLAIN_TENSORS)


def flatten_tensors(value: Any, depth: int = 0) -> list[Tensor]:
    """The tensors in a result or in an argument."""
    kind = type(value)
    if issubclass(kind, Tensor):
        return [value]
    if depth < _DEEPEST_LIST and issubclass(kind, (list, tuple)):
        value = value if kind is tuple or kind is list else as_builtin(value)
        if len(value) > _LONGEST_LIST and not issubclass(type(value[0]), Tensor):
            return []
        return [tensor for item in value for tensor in flatten_tensors(item, depth + 1)]
    return flatten_tensors(list(value.values()), depth) if kind is dict else []
