"""Objects that no variable leads to: garbage in reference cycles, and what C++ holds.

They are told apart as Python's collector does it, by counting references. Nothing is collected.
"""

from __future__ import annotations

import gc
import sys
from collections import Counter
from collections.abc import Container, Iterator
from types import CellType, FrameType, FunctionType, MethodType

from torch import Tensor, UntypedStorage

from workbench.capture.memory.roots import Root, module_of
from workbench.record.holders import NO_OBJECT, Keeper, Link, Via

_PLUMBING = (dict, list, tuple, set, CellType, FunctionType, MethodType, FrameType)


class Strays:
    def __init__(self, seen: Container[int]) -> None:
        self._objects = {
            id(item): item
            for item in gc.get_objects()
            if id(item) not in seen and not module_of(type(item)).startswith("workbench.")
        }
        self._children = {key: self._children_of(key) for key in self._objects}
        inner = Counter(child for children in self._children.values() for child in children)
        # One more reference is our own, and one is the call's.
        self._anchored = [
            key for key in self._objects if sys.getrefcount(self._objects[key]) > inner[key] + 2
        ]

    def close(self) -> None:
        """Our own closures are among the objects, which makes a cycle."""
        self._objects.clear()

    def _children_of(self, key: int) -> list[int]:
        return list(
            filter(self._objects.__contains__, map(id, gc.get_referents(self._objects[key])))
        )

    def roots(self) -> Iterator[Root]:
        alive = self._reached_from(self._anchored)
        garbage = self._on_cycles({key for key in self._objects if key not in alive})
        objects = [self._objects[key] for key in garbage]
        for item in sorted(objects, key=lambda item: issubclass(type(item), _PLUMBING)):
            yield Root((Link(Via.NAME, f"<{_name_of(item)}>"),), item, Keeper.CYCLE)
        anchored = [self._objects[key] for key in self._anchored]
        # Torch keeps the Python object of a tensor or a storage for as long as C++ holds it.
        for item in sorted(anchored, key=lambda item: issubclass(type(item), Tensor)):
            if type(item) is not UntypedStorage:
                is_tensor = issubclass(type(item), Tensor)
                name = NO_OBJECT if is_tensor else Link(Via.NAME, f"<{_name_of(item)}>")
                yield Root((name,), item, Keeper.UNKNOWN)

    def _reached_from(self, starts: list[int]) -> set[int]:
        reached, queue = set(starts), list(starts)
        for key in queue:
            for child in self._children[key]:
                if child not in reached:
                    reached.add(child)
                    queue.append(child)
        return reached

    def _on_cycles(self, garbage: set[int]) -> list[int]:
        """What is left once all that merely hangs off a cycle has been trimmed away."""
        parents: dict[int, list[int]] = {key: [] for key in garbage}
        exits = Counter[int]()
        for key in garbage:
            for child in self._children[key]:
                if child in garbage:
                    parents[child].append(key)
                    exits[key] += 1
        ends = [key for key in garbage if not exits[key]]
        for key in ends:
            for parent in parents[key]:
                exits[parent] -= 1
                if not exits[parent]:
                    ends.append(parent)
        return [key for key in self._objects if exits[key]]


def _name_of(item: object) -> str:
    if type(item) is FrameType:
        return f"frame of {item.f_code.co_name}()"
    return str(vars(type)["__name__"].__get__(type(item)))
