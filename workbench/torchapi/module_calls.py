"""The paths of called modules, and the lines that built them. Modules are held weakly."""

from __future__ import annotations

from weakref import ref

from torch import nn

from workbench.common import cpython
from workbench.common.backoff import Backoff
from workbench.common.clock import tick
from workbench.common.weak import WeakIdDict, forgetting
from workbench.record.frames import Event, Module
from workbench.torchapi import modules

_SMALL_TREE, _LEAST_SWEPT = 256, 64

built_at: WeakIdDict[Event] = WeakIdDict()
_outermost: dict[int, CalledModule] = {}
_originals: dict[int, tuple[ref[nn.Module], ref[nn.Module]]] = {}
"""By the id of each of DataParallel's replicas: itself, and the module that it stands for."""


class CalledModule:
    """A module as seen from the module that called it."""

    __slots__ = (
        "_built",
        "_callees",
        "_index",
        "_next_sweep",
        "_row",
        "_type_name",
        "called_at",
        "caller",
        "id",
        "is_model",
        "module",
        "path",
    )

    def __init__(self, module: nn.Module, caller: CalledModule | None) -> None:
        self.id = self.called_at = tick()
        # A callback for each submodule would triple the objects that Python's collector scans.
        self.module = ref(module, None if caller else forgetting(_outermost, id(module)))
        self.caller = caller
        self._callees: dict[int, CalledModule] | None = None
        self._next_sweep = _LEAST_SWEPT
        path = _path_of(module, caller)
        self.path, self.is_model = path or "", path is None
        """A model is no submodule of any module that is calling it."""
        self._type_name, self._built = type(module).__name__, built_at.get(module)
        self._row: Module | None = None
        self._index: _PathIndex | None = None

    @property
    def row(self) -> Module:
        if self._row is None:
            self._row = Module(
                self.path, self._type_name, self._built.place if self._built else None
            )
        return self._row

    def callees(self) -> dict[int, CalledModule]:
        """By the id of their module, which may have been freed."""
        if self._callees is None:
            self._callees = {}
        elif len(self._callees) > self._next_sweep:
            self._callees = _still_alive(self._callees)
            self._next_sweep = max(_LEAST_SWEPT, 2 * len(self._callees))
        return self._callees

    def path_to(self, descendant: nn.Module) -> str | None:
        if (root := self.module()) is None or not (
            root is descendant or modules.has_children(root)
        ):
            return None
        self._index = self._index or _PathIndex()
        return self._index.find(root, descendant, self.called_at)


def _still_alive(callees: dict[int, CalledModule]) -> dict[int, CalledModule]:
    return {key: each for key, each in list(callees.items()) if each.module() is not None}


class _PathIndex:
    """One walk over a module's submodules serves all that it calls."""

    def __init__(self) -> None:
        self._paths: dict[int, str] = {}
        self._walks = Backoff()

    def find(self, root: nn.Module, descendant: nn.Module, call: int) -> str | None:
        path = self._paths.get(id(descendant))
        if path is not None and modules.submodule(root, path) is descendant:
            return path
        # Any miss may be a submodule that was just added, but most are modules that are built in
        # `forward` and never registered. So a large tree is walked ever more rarely in one call.
        if path is None and len(self._paths) > _SMALL_TREE and not self._walks.is_due(call):
            return None
        self._paths = {id(module): path for path, module in modules.descendants(root)}
        return self._paths.get(id(descendant))


def _path_of(module: nn.Module, caller: CalledModule | None) -> str | None:
    while caller is not None:
        if (path := caller.path_to(module)) is not None:
            return ".".join(filter(None, (caller.path, path)))
        caller = caller.caller
    return None


def note_replica(replica: nn.Module, original: nn.Module) -> None:
    _originals[id(replica)] = ref(replica, forgetting(_originals, id(replica))), ref(original)


def note_call(module: nn.Module, caller: CalledModule | None) -> CalledModule:
    if _originals and (pair := _originals.get(id(module))) and (original := pair[1]()) is not None:
        module = original
    known = caller.callees() if caller is not None else _outermost
    called = known.get(cpython.identity(module))
    if called is None or called.module() is not module:
        called = known[id(module)] = CalledModule(module, caller)
    called.called_at = tick()
    return called


def outermost_modules() -> dict[CalledModule, nn.Module]:
    """Those that were called by no other module, and are still alive."""
    pairs = ((called, called.module()) for called in list(_outermost.values()))
    return {called: module for called, module in pairs if module is not None}
