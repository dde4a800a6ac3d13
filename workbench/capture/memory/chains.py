"""Spelling out the way from a root to an object, in the program's own names."""

from __future__ import annotations

import contextlib
import functools
import gc
from collections import deque
from collections.abc import Iterator
from itertools import pairwise
from types import (
    CellType,
    FrameType,
    FunctionType,
    GeneratorType,
    MemberDescriptorType,
    MethodType,
    TracebackType,
)
from typing import Any, NamedTuple

import torch

from workbench.capture.memory.heap import Heap, Step
from workbench.capture.memory.roots import locals_of, module_of
from workbench.record.holders import ANY_ITEM, Chain, Keeper, Link, Via
from workbench.record.memory import Role

_LINKS_AT_EACH_END, _LONGEST_KEY, _MOST_IN_A_CYCLE = 6, 30, 2000
_GAP = Link(Via.ARROW, "...")
_PRIORITY = list(Keeper).index
_LRU_CACHE = type(functools.cache(len))


class Trail(NamedTuple):
    """A chain, with what was passed on the way."""

    chain: Chain = ()
    keeper: Keeper = Keeper.VARIABLE
    role: Role = Role.OTHER
    stem: Chain | None = None
    """The chain up to where it fans out: a container's items, a graph, a model's parameters."""
    is_bounded: bool = False
    graph: Step | None = None
    owner: type | None = None
    """The user's class that the stem last passes through."""
    start: object = None

    @property
    def group(self) -> tuple[Chain, Keeper, Role]:
        return self.stem or self.chain, self.keeper, self.role


class Trails:
    def __init__(self, heap: Heap) -> None:
        self._heap = heap
        self._known: dict[int, Trail] = {}
        self._labels: dict[int, dict[int, Chain]] = {}

    def to(self, end: object) -> Trail:
        unknown = []
        item = end
        while item is not None and id(item) not in self._known:
            unknown.append(item)
            item = self._heap.parents[id(item)]
        trail = Trail() if item is None else self._known[id(item)]
        for child in reversed(unknown):
            trail = self._known[id(child)] = self._extended(trail, item, child)
            item = child
        return trail

    def _extended(self, trail: Trail, parent: object, child: Any) -> Trail:
        chain, keeper, role, stem, is_bounded, graph, owner, start = trail
        keepers = [keeper]
        if type(child) is Step:
            links = child.links
            keepers.append(child.keeper)
            stem = links if child.keeper is Keeper.CYCLE else stem
            role = role if child.role is Role.OTHER else child.role
            graph = graph or (child if child.head is not None else None)
            if stem is None and (child.role is Role.PARAMETER or child.keeper is Keeper.GRAPH):
                stem = chain
        else:
            start = child if start is None else start
            links = self._links(parent, child)
            kind = type(child)
            is_bounded = is_bounded or _is_bounded(child)
            if role is Role.PARAMETER and issubclass(type(parent), torch.Tensor):
                role, stem = (
                    Role.OTHER,
                    None,
                )  # A parameter's hooks and attributes are no part of it.
            if role is Role.OTHER and issubclass(kind, torch.nn.Parameter):
                role = Role.PARAMETER
            if issubclass(kind, torch.optim.Optimizer):
                role, stem = Role.OPTIMIZER, stem or chain
            own = child if issubclass(kind, type) else kind
            if stem is None and module_of(own) in self._heap.roots.users_modules:
                owner = own
        for link in links:
            if link.via is Via.ATTRIBUTE and link.text.endswith("_hooks"):
                keepers.append(Keeper.HOOK)
            if stem is None and link.via is Via.ITEM:
                stem = (*chain, ANY_ITEM)
            if stem is None and link.via is not Via.NAME and link in chain:  # A linked list.
                stem = chain[: chain.index(link) + 1]
            if link.via is not Via.ARROW or chain[-1:] != (link,):
                chain = _shortened((*chain, link))
        keeper = min(keepers, key=_PRIORITY)
        return Trail(chain, keeper, role, stem, is_bounded, graph, owner, start)

    def _links(self, parent: object, child: object) -> Chain:
        if type(parent) is Step:
            return ()
        if id(parent) not in self._labels:
            labels = self._labels[id(parent)] = {}
            for value, links in _labelled(parent, self._heap.parents.get(id(parent))):
                labels.setdefault(id(value), links)
        return self._labels[id(parent)].get(id(child), ())

    def cycle_through(self, start: object) -> Chain:
        """The links by which an object leads back to itself. Empty if none were found."""
        parents: dict[int, object] = {}
        queue = [start]
        for item in queue:
            for child in gc.get_referents(item):
                if child is start:
                    path = [start, item]
                    while path[-1] is not start:
                        path.append(parents[id(path[-1])])
                    return _links_along(path[::-1])
                is_near = id(child) not in parents and len(queue) < _MOST_IN_A_CYCLE
                if is_near and self._is_garbage(child):
                    parents[id(child)] = item
                    queue.append(child)
        return ()

    def _is_garbage(self, item: object) -> bool:
        parent = self._heap.parents.get(id(item), self)
        if parent is self:
            return gc.is_tracked(item)
        return parent is not None and self.to(item).keeper is Keeper.CYCLE


def _links_along(path: list[object]) -> Chain:
    links: list[Link] = []
    for index, (parent, child) in enumerate(pairwise(path)):
        labelled = _labelled(parent, path[index - 1] if index else None)
        own = (own for value, own in labelled if value is child)
        links += next(own, ())
    return _shortened(tuple(links))


def _is_ctx(item: object) -> bool:
    return type(item) is Step and item.links == (Link(Via.ARROW, "ctx"),)


def _shortened(chain: Chain) -> Chain:
    if len(chain) <= 2 * _LINKS_AT_EACH_END + 1:
        return chain
    return (*chain[:_LINKS_AT_EACH_END], _GAP, *chain[-_LINKS_AT_EACH_END:])


def _is_bounded(item: Any) -> bool:
    if issubclass(type(item), deque):
        return deque.maxlen.__get__(item) is not None
    return type(item) is _LRU_CACHE and item.cache_info().maxsize is not None


def _attributes_of(item: object) -> dict[str, Any] | None:
    try:
        attributes = object.__getattribute__(item, "__dict__")
    except Exception:
        return None
    return attributes if type(attributes) is dict else None


def _key_text(key: object) -> str:
    if type(key) in (int, str, float, bool) or key is None:
        text = repr(key)
        return text if len(text) <= _LONGEST_KEY else f"{text[:_LONGEST_KEY]}..."
    return f"<{type(key).__name__}>"


def _labelled(item: Any, owner: Any) -> Iterator[tuple[object, Chain]]:
    """Its children that have names. No code of the program's own is run to find them."""
    kind = type(item)
    if type(owner) is FunctionType and item is owner.__closure__:
        for name, cell in zip(owner.__code__.co_freevars, item or (), strict=True):
            yield cell, (Link(Via.ARROW, f"closure {name}"),)
    if type(owner) is FunctionType and item is owner.__defaults__:
        names = owner.__code__.co_varnames[: owner.__code__.co_argcount]
        for name, value in zip(reversed(names), reversed(item or ()), strict=False):
            yield value, (Link(Via.ARROW, f"default {name}"),)
    if issubclass(kind, dict):
        is_namespace = (
            _is_ctx(owner) or _attributes_of(owner) is item or issubclass(type(owner), type)
        )
        for key, value in list(dict.items(item)):
            if is_namespace and type(key) is str:
                yield value, (Link(Via.ATTRIBUTE, key),)
            else:
                yield value, (Link(Via.ITEM, _key_text(key)),)
                yield key, (Link(Via.ITEM, "<key>"),)
    for sequence in (list, tuple, deque):
        if issubclass(kind, sequence):
            values = list(sequence.__iter__(item))
            yield from ((value, (Link(Via.ITEM, str(i)),)) for i, value in enumerate(values))
    if kind in (set, frozenset):
        yield from ((value, (Link(Via.ITEM, "<member>"),)) for value in list(item))
    elif kind is MethodType:
        yield item.__self__, (Link(Via.ATTRIBUTE, "__self__"),)
    elif kind is TracebackType:
        yield item.tb_frame, (Link(Via.ARROW, f"{item.tb_frame.f_code.co_name}()"),)
    elif kind in (FrameType, GeneratorType) and (frame := getattr(item, "gi_frame", item)):
        yield from ((value, (Link(Via.ARROW, name),)) for name, value in locals_of(frame).items())
    elif kind is _LRU_CACHE:
        yield from ((each, (Link(Via.ARROW, "cache"),)) for each in gc.get_referents(item))
    elif issubclass(kind, BaseException):
        yield item.__traceback__, (Link(Via.ATTRIBUTE, "__traceback__"),)
    elif issubclass(kind, torch.Tensor):
        yield item._backward_hooks, (Link(Via.ATTRIBUTE, "_backward_hooks"),)
    if kind is not CellType:
        for name, value in [*_slots_of(item), *(_attributes_of(item) or {}).items()]:
            yield value, (Link(Via.ATTRIBUTE, str(name)),)


def _slots_of(item: object) -> Iterator[tuple[str, object]]:
    for base in vars(type)["__mro__"].__get__(type(item)):
        if "__slots__" in vars(base):
            for name, slot in vars(base).items():
                if type(slot) is MemberDescriptorType:
                    with contextlib.suppress(AttributeError):
                        yield name, slot.__get__(item)
