"""What keeps tensor memory alive, and the chain of references by which it does."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from enum import Enum, auto
from typing import NamedTuple

from workbench.record.graph import Backward, Node
from workbench.record.memory import Role
from workbench.record.ops import Op
from workbench.record.readings import Reading
from workbench.record.source import Place
from workbench.record.tensors import TensorState

LEAST_ITERATIONS, LEAST_BYTES, LEAST_NOTEBOOK_BYTES = 8, 500_000, 50_000_000
"""How much growth it takes to count as a leak."""


class Access(Enum):
    NAME = auto()
    ATTRIBUTE = auto()
    ITEM = auto()
    INTERNAL = auto()
    """A reference that Python has no syntax for, such as a closure's to its variable."""


class Reference(NamedTuple):
    access: Access
    text: str

    def __str__(self) -> str:
        forms = {
            Access.NAME: "{}",
            Access.ATTRIBUTE: ".{}",
            Access.ITEM: "[{}]",
            Access.INTERNAL: " -> {}",
        }
        return forms[self.access].format(self.text)


ANY_ITEM = Reference(Access.ITEM, "*")
NO_OBJECT = Reference(Access.NAME, "no Python object")
ReferenceChain = tuple[Reference, ...]


def chain_text(chain: ReferenceChain) -> str:
    return "".join(map(str, chain))


class OwnerKind(Enum):
    """If several kinds occur on one chain, the one listed first is reported."""

    NOTEBOOK = "the notebook"
    CYCLE = "a reference cycle"
    HOOK = "a hook"
    GRAPH = "a graph"
    EXTERNAL = "an owner outside torch"
    UNKNOWN = "no Python object"
    VARIABLE = "a variable"


@dataclass(frozen=True, slots=True)
class Owner:
    """The storages on one device whose chains differ only in their indexes."""

    chain: str
    kind: OwnerKind
    role: Role
    device: str
    nbytes: int
    count: int
    """How many storages."""
    made: Place | None
    """The line that made most of it."""


class AllocatorStats(NamedTuple):
    allocated: int
    reserved: int


@dataclass(frozen=True, slots=True)
class MemorySnapshot:
    owners: Sequence[Owner]
    """Largest first."""
    allocators: Mapping[str, AllocatorStats]
    is_partial: bool = False
    """The heap was too large to search to its end, or another thread's pass was changing it."""

    def on(self, device: str) -> list[Owner]:
        return [owner for owner in self.owners if owner.device == device]


class ModuleHook(NamedTuple):
    definition: Place
    module: str


class MemoryGrowth(Reading, frozen=True, gc=False):
    """One owner has gained memory in each of many iterations."""

    owner_kind: OwnerKind
    chain: ReferenceChain
    """The chain to `tensor`, which is an example of what it gained."""
    iterations: int
    is_in_training: bool
    nbytes: int
    bytes_per_iteration: int
    made: Op
    was_made: bool
    """If false, `made` is only the first op that was seen to use the tensor."""
    tensor: TensorState
    viewed: int | None
    """For a small view of a large storage, how many bytes the view covers."""
    head: Node | None
    """For a graph, the `grad_fn` through which the owner holds it."""
    saved_count: int
    has_run: bool | None
    """Backward has been through the nodes that saved it. None if no node did."""
    cycle: ReferenceChain
    gc_enabled: bool
    hooks: tuple[ModuleHook, ...]
    """Every hook on the models, since one of them may be what stores the tensors."""
    methods: tuple[Place, ...]
    """The methods of the owner's class, since one of them may be what stores the tensors."""


class KeptGraphs(Reading, frozen=True, gc=False):
    """Graphs are kept after backward has freed their saved tensors."""

    chain: ReferenceChain
    iterations: int
    node_count: int
    head: Node | None
    backward: Backward
