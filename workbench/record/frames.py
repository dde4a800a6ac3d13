"""Where in the program an event happened."""

from __future__ import annotations

from collections.abc import Hashable
from dataclasses import dataclass
from typing import Any, Protocol

from msgspec import Struct

from workbench.record.source import Place, Stack, principal_place

MODULE_FILE, OPTIMIZER_FILE = "torch/nn/modules/module.py", "torch/optim/optimizer.py"
DISTRIBUTIONS_FOLDER = "torch/distributions/"
CATEGORICAL_FILE = "torch/distributions/categorical.py"
PARAMETER_FILE, INIT_FILE = "torch/nn/parameter.py", "torch/nn/init.py"
VMAP_FILE = "torch/_functorch/vmap.py"
SCALER_FILES = ("torch/amp/grad_scaler.py", "torch/distributed/fsdp/sharded_grad_scaler.py")
"""A product that they make scales a loss, and they read a `.grad` only to unscale it."""


@dataclass(frozen=True, slots=True)
class Module:
    path: str
    """As in `named_modules()` of the outermost module that was called; empty for that one."""
    type_name: str
    built: Place | None = None

    def __str__(self) -> str:
        if not self.path:
            return self.type_name
        return f"{'layer ' if self.path[0].isdigit() else ''}{self.path} ({self.type_name})"


@dataclass(frozen=True, slots=True, eq=False)
class ModuleCall:
    """A module, as called from one place. Every pass through that place shares this object."""

    module: Module
    caller: ModuleCall | None


@dataclass(frozen=True, slots=True, eq=False)
class Site:
    """A call stack. Ops with the same stack, in the same modules, share this object."""

    inside: ModuleCall | None


class Frame(Protocol):
    """A function and its callers. An `offset` is the instruction that it was running.

    Source lines cost more to find than an op takes to run, so a row holds only these two.
    """

    @property
    def module(self) -> Module | None: ...

    @property
    def optimizer(self) -> str | None:
        """The class of the optimizer whose `step` is running, unless that is in its closure."""

    @property
    def in_function(self) -> bool:
        """Inside a custom Function, whose own node stands for all its ops in the graph."""

    @property
    def in_backward(self) -> bool:
        """Inside a custom backward, a hook or a recomputation."""

    @property
    def thread(self) -> int:
        """0 for the thread that began the trace. A replica or a device has its caller's."""

    @property
    def in_scaler(self) -> bool:
        """The function is a method of a `GradScaler`, or of any subclass."""

    @property
    def library_file(self) -> str | None:
        """The function's own file, such as `torch/optim/adam.py`, unless it is the user's."""

    def stack(self, offset: int) -> Stack: ...

    def user_frame(self, offset: int) -> Hashable:
        """Equal for events under the same expression of the user's own code."""

    def expression(self, offset: int) -> Hashable:
        """Equal for events of the same expression in this function, which offsets need not be."""

    def site(self, offset: int, known: dict[Any, Site]) -> Site:
        """`known` is where the sites of one recording are kept."""


@dataclass(frozen=True, slots=True, eq=False)
class ResolvedFrame:
    """A frame whose source lines have been looked up, as they are in a file."""

    places: Stack = ()
    module: Module | None = None
    optimizer: str | None = None
    in_function: bool = False
    in_backward: bool = False
    own_site: Site = Site(None)

    @property
    def thread(self) -> int:
        """Only the checks ask, and a file has their findings."""
        return 0

    @property
    def in_scaler(self) -> bool:
        return self.library_file in SCALER_FILES

    @property
    def library_file(self) -> str | None:
        return self.places[-1].label if self.places and self.places[-1].package else None

    def stack(self, offset: int) -> Stack:
        return self.places

    def user_frame(self, offset: int) -> Hashable:
        place = principal_place(self.places)
        return place and (place.file, place.line, place.span)

    def expression(self, offset: int) -> Hashable:
        return self.places[-1:]

    def site(self, offset: int, known: dict[Any, Site]) -> Site:
        return self.own_site


class Event(Struct, frozen=True, gc=False, eq=False):
    """A row that has a place in the program.

    Python's collector does not track rows, since scanning a full buffer would cost as much as
    recording does. So rows must form no cycle.
    """

    id: int
    frame: Frame
    offset: int

    @property
    def stack(self) -> Stack:
        return self.frame.stack(self.offset)

    @property
    def place(self) -> Place | None:
        return principal_place(self.stack)

    @property
    def user_frame(self) -> Hashable:
        return self.frame.user_frame(self.offset)

    @property
    def expression(self) -> Hashable:
        return self.frame.expression(self.offset)
