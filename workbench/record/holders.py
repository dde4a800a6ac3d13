"""What keeps memory alive, in the program's own names."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from enum import Enum, auto
from typing import NamedTuple

from workbench.record.memory import Role
from workbench.record.source import Place


class Via(Enum):
    NAME = auto()
    ATTRIBUTE = auto()
    ITEM = auto()
    ARROW = auto()
    """A step that Python has no syntax for."""


class Link(NamedTuple):
    via: Via
    text: str

    def __str__(self) -> str:
        forms = {Via.NAME: "{}", Via.ATTRIBUTE: ".{}", Via.ITEM: "[{}]", Via.ARROW: " -> {}"}
        return forms[self.via].format(self.text)


ANY_ITEM = Link(Via.ITEM, "*")
NO_OBJECT = Link(Via.NAME, "no Python object")
Chain = tuple[Link, ...]


def chain_text(chain: Chain) -> str:
    return "".join(map(str, chain))


class Keeper(Enum):
    """The sort of thing that holds it. Of two on one chain, the earlier here is the reason."""

    NOTEBOOK = "the notebook"
    CYCLE = "a reference cycle"
    HOOK = "a hook"
    GRAPH = "a graph"
    OUTSIDE = "an owner outside torch"
    UNKNOWN = "no Python object"
    VARIABLE = "a variable"


@dataclass(frozen=True, slots=True)
class Holder:
    """All that is held on one device by chains that differ only in their indexes."""

    chain: str
    keeper: Keeper
    role: Role
    device: str
    nbytes: int
    count: int
    """Of storages."""
    made: Place | None
    """The line that made most of it."""


class AllocatorNow(NamedTuple):
    allocated: int
    reserved: int


@dataclass(frozen=True, slots=True)
class Census:
    holders: Sequence[Holder]
    """Largest first."""
    allocators: Mapping[str, AllocatorNow]
    is_partial: bool = False
    """The heap was too large to search to its end."""

    def on(self, device: str) -> list[Holder]:
        return [holder for holder in self.holders if holder.device == device]
