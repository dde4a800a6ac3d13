"""Where a search of the heap starts: variables first, then objects that no variable leads to."""

from __future__ import annotations

import ctypes
import gc
import inspect
import re
import sys
from collections import Counter
from collections.abc import Container, Iterator, Mapping
from itertools import takewhile
from types import CellType, FrameType, FunctionType, MethodType, ModuleType
from typing import Any, NamedTuple

from torch import Tensor, UntypedStorage

from workbench.common.collector import objects_but_tuples
from workbench.record.owners import NO_OBJECT, Access, OwnerKind, Reference, ReferenceChain
from workbench.sources.code import is_users_file
from workbench.torchapi.frames import LiveFrame, code_of, python_frames
from workbench.torchapi.threads import current_frames
from workbench.torchapi.tracebacks import entries_of

_OUTPUT_NAME = re.compile(r"_{1,3}|_\d+")
_SHELLS_OWN = re.compile(r"In|Out|_[iod]h|_i+|_i\d+|exit|quit|get_ipython")
_GENERIC_TYPES = (dict, list, tuple, set, CellType, FunctionType, MethodType, FrameType)


class Root(NamedTuple):
    chain: ReferenceChain
    value: object
    owner_kind: OwnerKind = OwnerKind.VARIABLE


def _named(name: str, value: object, owner_kind: OwnerKind = OwnerKind.VARIABLE) -> Root:
    return Root((Reference(Access.NAME, name),), value, owner_kind)


def locals_of(frame: FrameType) -> dict[str, Any]:
    """Leaves no copy behind in the frame, which would keep its variables alive past a `del`."""
    live = frame.f_locals
    variables = dict(live)
    code = frame.f_code
    has_a_copy = sys.version_info < (3, 13) and code.co_flags & inspect.CO_OPTIMIZED
    # The copy must stay if the program or a debugger holds it.
    if not has_a_copy or sys.getrefcount(live) > 3:
        return variables
    is_waiting = frame in python_frames(sys._getframe())
    # Another thread's trace function could write the emptied copy back, and so delete variables.
    if is_waiting or type(frame.f_trace) in (LiveFrame, type(None)):
        for name in (*code.co_varnames, *code.co_cellvars, *code.co_freevars):
            live.pop(name, None)
    if is_waiting:
        # It writes nothing back now, but it stops a trace function from filling the copy again.
        ctypes.pythonapi.PyFrame_LocalsToFast(ctypes.py_object(frame), 0)
    return variables


def namespace_of(module: object) -> Mapping[str, Any]:
    """Bypasses `__getattribute__`, which would make a lazy module import itself."""
    is_module = issubclass(type(module), ModuleType)
    return object.__getattribute__(module, "__dict__") if is_module else {}


def module_of(kind: type) -> str:
    """`__module__`, read without running a metaclass's code. Empty for a type written in C."""
    name = vars(type)["__dict__"].__get__(kind).get("__module__")
    return name if type(name) is str else ""


class Roots:
    """The variables to search from. The user's come first, since they make the clearest names."""

    def __init__(self, error: BaseException | None) -> None:
        self.namespaces = {name: namespace_of(each) for name, each in list(sys.modules.items())}
        self.users_modules = {
            name
            for name, space in self.namespaces.items()
            if name == "__main__" or is_users_file(space.get("__file__"))
        }
        ipython = sys.modules.get("IPython")
        self._shell = getattr(ipython, "get_ipython", lambda: None)()
        frames = _stack_of(sys._getframe())
        self._outer = set(takewhile(lambda frame: not _is_users(frame), frames))
        if error is not None:
            frames += [entry.tb_frame for entry in entries_of(error.__traceback__)]
        self._frames = [f for f in dict.fromkeys(frames) if not code_of(f.f_code).is_ours]

    def close(self) -> None:
        self._frames.clear()
        self._outer.clear()

    def of_the_user(self) -> Iterator[Root]:
        frames = [frame for frame in self._frames if _is_users(frame)]
        spaces = [self.namespaces.get("__main__", {}), *(frame.f_globals for frame in frames)]
        near = {id(space): space for space in spaces}
        for space in near.values():
            yield from self._variables(space)
        for frame in frames:
            yield from _locals(frame, is_qualified=False)
        for name in sorted(self.users_modules):
            if id(self.namespaces[name]) not in near:
                yield from self._variables(self.namespaces[name], f"{name}.")

    def of_running_libraries(self) -> Iterator[Root]:
        for frame in self._frames:
            if code_of(frame.f_code).package not in (None, "IPython") and frame not in self._outer:
                yield from _locals(frame, is_qualified=True)

    def of_the_notebook(self) -> Iterator[Root]:
        if self._shell is not None:
            space = self._shell.user_ns
            for number, value in list(space.get("_oh", {}).items()):
                yield Root(
                    (Reference(Access.NAME, "Out"), Reference(Access.ITEM, str(number))),
                    value,
                    OwnerKind.NOTEBOOK,
                )
            for name in filter(_OUTPUT_NAME.fullmatch, map(str, list(space))):
                yield _named(name, space.get(name), OwnerKind.NOTEBOOK)
        for entry in entries_of(getattr(sys, "last_traceback", None)):
            if entry.tb_frame not in self._frames and _is_users(entry.tb_frame):
                for chain, value, _ in _locals(entry.tb_frame, is_qualified=True):
                    references = (
                        Reference(Access.NAME, "the last traceback"),
                        Reference(Access.INTERNAL, chain[0].text),
                    )
                    yield Root(references, value, OwnerKind.NOTEBOOK)
        for name in ("last_traceback", "last_value"):
            yield _named("the last traceback", getattr(sys, name, None), OwnerKind.NOTEBOOK)

    def of_libraries(self) -> Iterator[Root]:
        for name, space in self.namespaces.items():
            if name not in self.users_modules and name.partition(".")[0] != "workbench":
                yield from (_named(f"{name}.{key}", value) for key, value in list(space.items()))
        for frame in _frames_of_all_threads():
            yield from _locals(frame, is_qualified=True)

    def _variables(self, space: Mapping[str, Any], prefix: str = "") -> Iterator[Root]:
        is_shells = self._shell is not None and space is self._shell.user_ns
        for name, value in list(space.items()):
            if not isinstance(name, str) or (name.startswith("__") and name.endswith("__")):
                continue
            if not (is_shells and (_OUTPUT_NAME.fullmatch(name) or _SHELLS_OWN.fullmatch(name))):
                yield _named(prefix + name, value)


def _is_users(frame: FrameType) -> bool:
    return code_of(frame.f_code).package is None


def _stack_of(innermost: FrameType) -> list[FrameType]:
    """Outermost first. Our own frames are left out, since listing them would make a cycle."""
    frames = []
    frame: FrameType | None = innermost
    while frame is not None:
        if not code_of(frame.f_code).is_ours:
            frames.append(frame)
        frame = frame.f_back
    return frames[::-1]


def _frames_of_all_threads() -> list[FrameType]:
    tops = current_frames()
    try:
        return [frame for top in tops.values() for frame in _stack_of(top)]
    finally:
        tops.clear()  # It holds this frame, which would make a cycle.


def _locals(frame: FrameType, is_qualified: bool) -> Iterator[Root]:
    if frame.f_code.co_flags & inspect.CO_OPTIMIZED:
        prefix = f"{frame.f_code.co_name}(): " * is_qualified
        yield from (_named(prefix + name, value) for name, value in locals_of(frame).items())


class UnreachableObjects:
    """Objects that no variable leads to: garbage in reference cycles, and what C++ holds.

    They are told apart by counting references, as Python's collector does. Nothing is collected.
    """

    def __init__(self, seen: Container[int]) -> None:
        self._objects = {
            id(item): item
            for item in objects_but_tuples()
            if id(item) not in seen and not module_of(type(item)).startswith("workbench.")
        }
        # From Python 3.14 on, the collector lists an empty dict too, and so found this one.
        self._objects.pop(id(self._objects), None)
        self._add_tuples(seen)
        self._children = {key: self._children_of(key) for key in self._objects}
        inner = Counter(child for children in self._children.values() for child in children)
        # The 2 are the references from `_objects` and from the argument of `getrefcount`.
        self._externally_held = [
            key for key in self._objects if sys.getrefcount(self._objects[key]) > inner[key] + 2
        ]

    def _add_tuples(self, seen: Container[int]) -> None:
        """One that another object refers to is complete."""
        owners = list(self._objects.values())
        while owners:
            tuples = {id(each): each for each in gc.get_referents(*owners) if type(each) is tuple}
            new = (key for key in tuples.keys() - self._objects.keys() if key not in seen)
            owners = list(filter(gc.is_tracked, map(tuples.get, new)))
            self._objects.update(zip(map(id, owners), owners, strict=True))

    def close(self) -> None:
        """The objects include our own closures, so without this they would stay in a cycle."""
        self._objects.clear()

    def _children_of(self, key: int) -> list[int]:
        return list(
            filter(self._objects.__contains__, map(id, gc.get_referents(self._objects[key])))
        )

    def roots(self) -> Iterator[Root]:
        alive = self._reached_from(self._externally_held)
        garbage = self._on_cycles({key for key in self._objects if key not in alive})
        objects = [self._objects[key] for key in garbage]
        for item in sorted(objects, key=lambda item: issubclass(type(item), _GENERIC_TYPES)):
            yield Root((Reference(Access.NAME, f"<{_name_of(item)}>"),), item, OwnerKind.CYCLE)
        externally_held = [self._objects[key] for key in self._externally_held]
        # Torch keeps the Python object of a tensor or a storage for as long as C++ holds it.
        for item in sorted(externally_held, key=lambda item: issubclass(type(item), Tensor)):
            if type(item) is not UntypedStorage:
                is_tensor = issubclass(type(item), Tensor)
                name = NO_OBJECT if is_tensor else Reference(Access.NAME, f"<{_name_of(item)}>")
                yield Root((name,), item, OwnerKind.UNKNOWN)

    def _reached_from(self, starts: list[int]) -> set[int]:
        reached, queue = set(starts), list(starts)
        for key in queue:
            for child in self._children[key]:
                if child not in reached:
                    reached.add(child)
                    queue.append(child)
        return reached

    def _on_cycles(self, garbage: set[int]) -> list[int]:
        """The garbage that leads to a cycle, found by repeatedly removing childless objects."""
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
