"""Where a search of the heap starts: the variables of frames, modules and the notebook."""

from __future__ import annotations

import inspect
import re
import sys
from collections.abc import Iterator, Mapping
from itertools import takewhile
from types import FrameType, ModuleType
from typing import Any, NamedTuple

from workbench.capture.blame import entries_of
from workbench.capture.scopes import Scope, code_of
from workbench.capture.sources import is_users_file
from workbench.record.holders import Chain, Keeper, Link, Via

_OUTPUT_NAME = re.compile(r"_{1,3}|_\d+")
_SHELLS_OWN = re.compile(r"In|Out|_[iod]h|_i+|_i\d+|exit|quit|get_ipython")


class Root(NamedTuple):
    chain: Chain
    value: object
    keeper: Keeper = Keeper.VARIABLE


def _named(name: str, value: object, keeper: Keeper = Keeper.VARIABLE) -> Root:
    return Root((Link(Via.NAME, name),), value, keeper)


def locals_of(frame: FrameType) -> dict[str, Any]:
    """Leaves no copy behind in the frame, which would keep its variables alive past a `del`."""
    live = frame.f_locals
    variables = dict(live)
    code = frame.f_code
    has_a_copy = sys.version_info < (3, 13) and code.co_flags & inspect.CO_OPTIMIZED
    # Not if the program holds its `locals()`, nor under a debugger, which writes the copy back.
    if has_a_copy and sys.getrefcount(live) <= 3 and type(frame.f_trace) in (Scope, type(None)):
        for name in (*code.co_varnames, *code.co_cellvars, *code.co_freevars):
            live.pop(name, None)
    return variables


def namespace_of(module: object) -> Mapping[str, Any]:
    """Wakes no lazy module."""
    is_module = issubclass(type(module), ModuleType)
    return object.__getattribute__(module, "__dict__") if is_module else {}


def module_of(kind: type) -> str:
    """Past any metaclass. Empty for a type that is written in C."""
    name = vars(type)["__dict__"].__get__(kind).get("__module__")
    return name if type(name) is str else ""


class Roots:
    """In the order in which they are the best explanation."""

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
                    (Link(Via.NAME, "Out"), Link(Via.ITEM, str(number))), value, Keeper.NOTEBOOK
                )
            for name in filter(_OUTPUT_NAME.fullmatch, map(str, list(space))):
                yield _named(name, space.get(name), Keeper.NOTEBOOK)
        for entry in entries_of(getattr(sys, "last_traceback", None)):
            if entry.tb_frame not in self._frames and _is_users(entry.tb_frame):
                for chain, value, _ in _locals(entry.tb_frame, is_qualified=True):
                    links = Link(Via.NAME, "the last traceback"), Link(Via.ARROW, chain[0].text)
                    yield Root(links, value, Keeper.NOTEBOOK)
        for name in ("last_traceback", "last_value"):
            yield _named("the last traceback", getattr(sys, name, None), Keeper.NOTEBOOK)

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
    """Outermost first. Without our own, which would hold themselves and all that they see."""
    frames = []
    frame: FrameType | None = innermost
    while frame is not None:
        if not code_of(frame.f_code).is_ours:
            frames.append(frame)
        frame = frame.f_back
    return frames[::-1]


def _frames_of_all_threads() -> list[FrameType]:
    tops = sys._current_frames()
    try:
        return [frame for top in tops.values() for frame in _stack_of(top)]
    finally:
        tops.clear()  # This very frame is among them.


def _locals(frame: FrameType, is_qualified: bool) -> Iterator[Root]:
    if frame.f_code.co_flags & inspect.CO_OPTIMIZED:
        prefix = f"{frame.f_code.co_name}(): " * is_qualified
        yield from (_named(prefix + name, value) for name, value in locals_of(frame).items())
