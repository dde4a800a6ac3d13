"""Which of a call's arguments are the user's data, and what is recorded in their place."""

from __future__ import annotations

import re
from collections.abc import Callable
from typing import Any

from msgspec import Struct

CONSTRUCTORS = {
    **dict.fromkeys(("tensor", "as_tensor", "asarray", "scalar_tensor"), 1),
    **dict.fromkeys(("nested_tensor", "as_nested_tensor"), 1),
    **dict.fromkeys(("new", "new_tensor", "sparse_coo_tensor"), 2),
    **{f"sparse_{kind}_tensor": 3 for kind in ("csr", "csc", "bsr", "bsc", "compressed")},
}
"""By name, how many of its first arguments may be data, counting `self`."""
DATA_KEYWORDS = re.compile(r"data|obj|object|s|values|tensor_list|\w*indices")
TAKE_DATA = frozenset({*CONSTRUCTORS, "__getitem__", "__setitem__"})
_SCALARS = (bool, int, float, complex, str)
_DATA = re.compile(r"<(bool|int|float|complex|str)(?: list \[([\d, ]*)\])?>")
_MOST_DIMENSIONS, _DEEPEST_TENSOR, _MOST_SEARCHED = 64, 2, 16


class Data(Struct, frozen=True, gc=False):
    """Stands for a number, or for nested lists of them."""

    kind: str
    shape: tuple[int, ...] = ()

    def __str__(self) -> str:
        return f"<{self.kind} list {list(self.shape)}>" if self.shape else f"<{self.kind}>"

    @classmethod
    def parse(cls, text: object) -> Data | None:
        match = _DATA.fullmatch(text) if isinstance(text, str) else None
        return cls(match[1], tuple(map(int, re.findall(r"\d+", match[2] or "")))) if match else None


def as_builtin(value: Any) -> Any:
    """A plain list or tuple in place of a subclass, whose own methods are the program's code."""
    kind = type(value)
    if kind is list or kind is tuple or not issubclass(kind, (list, tuple)):
        return value
    return (list if issubclass(kind, list) else tuple).__getitem__(value, slice(None))


def without_data(
    name: str, args: tuple[Any, ...], kwargs: dict[str, Any], tensor_type: type
) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """The arguments of a call that is in `TAKE_DATA`."""

    def in_lists(value: Any) -> Any:
        return outlined(value, tensor_type) if isinstance(value, (list, tuple, range)) else value

    if name in CONSTRUCTORS:
        count = CONSTRUCTORS[name]
        # The numbers in `x.new(2, 3)` are sizes.
        hide: Callable[[Any], Any] = (
            in_lists if name == "new" else lambda value: outlined(value, tensor_type)
        )
        keywords = {k: hide(v) if DATA_KEYWORDS.fullmatch(k) else v for k, v in kwargs.items()}
        return (*map(hide, args[:count]), *args[count:]), keywords
    if len(args) < 2:
        return args, kwargs
    index = tuple(map(in_lists, args[1])) if type(args[1]) is tuple else in_lists(args[1])
    return (args[0], index, *map(in_lists, args[2:])), kwargs


def outlined(value: Any, tensor_type: type, depth: int = 0) -> Any:
    """With `Data` for all but the tensors in it. The shape is that of the first elements."""
    if isinstance(value, _SCALARS):
        return Data(next(kind for kind in _SCALARS if isinstance(value, kind)).__name__)
    if type(value) is range:
        return Data("int", (len(value),))
    if not isinstance(value, (list, tuple)) or type(value).__name__ == "Size":
        return value
    if not (value := as_builtin(value)):
        return value
    if _has_more_than_data(value, tensor_type):
        if depth == _DEEPEST_TENSOR:
            return Data(type(value).__name__)
        return [outlined(item, tensor_type, depth + 1) for item in value]
    shape: list[int] = []
    while isinstance(value, (list, tuple)) and len(shape) < _MOST_DIMENSIONS:
        shape.append(len(value))
        value = as_builtin(value[0]) if value else 0.0
    kind = next((kind for kind in _SCALARS if isinstance(value, kind)), None)
    is_whole = kind is None and "int" in type(value).__name__  # One of NumPy's.
    return Data((kind or (int if is_whole else float)).__name__, tuple(shape))


def _has_more_than_data(items: Any, tensor_type: type, depth: int = 1) -> bool:
    """Tensors, or the slices of an index."""
    for item in as_builtin(items)[:_MOST_SEARCHED]:
        if isinstance(item, (tensor_type, slice)):
            return True
        is_nested = depth < _DEEPEST_TENSOR and isinstance(item, (list, tuple))
        if is_nested and _has_more_than_data(item, tensor_type, depth + 1):
            return True
    return False
