"""Keeping facts about the program's objects without keeping the objects alive."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, Generic, TypeVar
from weakref import ref

from workbench.record.tensors import TensorState

Value = TypeVar("Value")


def forgetting(entries: dict[int, Any], key: int) -> Callable[[Any], object]:
    """A weak reference's callback that runs no Python, in which an interrupt would be lost."""
    return functools.partial(entries.pop, key)


class WeakIdDict(Generic[Value]):
    """Unlike `WeakKeyDictionary`, it goes by identity: a user's class may define `__eq__`."""

    def __init__(self) -> None:
        self._entries: dict[int, tuple[ref[Any], Value]] = {}

    def get(self, key: object) -> Value | None:
        entry = self._entries.get(id(key))
        return entry[1] if entry and entry[0]() is key else None

    def set(self, key: object, value: Value) -> Value:
        self._entries[id(key)] = (ref(key, forgetting(self._entries, id(key))), value)
        return value

    def items(self) -> list[tuple[Any, Value]]:
        pairs = ((reference(), value) for reference, value in list(self._entries.values()))
        return [(key, value) for key, value in pairs if key is not None]

    def discard(self, key: object) -> None:
        self._entries.pop(id(key), None)


class WhileAllocated(dict[int, Value]):
    """Each entry is about a tensor, and is needed only until that tensor's memory is freed."""

    def __init__(self, state_of: Callable[[Value], TensorState], least_swept: int) -> None:
        self._state_of, self._least, self._most = state_of, least_swept, least_swept

    def sweep(self) -> None:
        """It looks only when the entries have doubled, so it can be called at each addition."""
        if len(self) > self._most:
            for key, value in list(self.items()):
                if self._state_of(value).live_storage() is None:
                    del self[key]
            self._most = max(self._least, 2 * len(self))
