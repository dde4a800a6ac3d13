"""Parameters, optimizers and their steps, and what happens to each `.grad`."""

from __future__ import annotations

from collections.abc import Sequence
from enum import Enum
from typing import Literal, NamedTuple

from msgspec import Struct

from workbench.record.frames import SCALER_FILES, Event
from workbench.record.ops import Op
from workbench.record.tensors import TensorState

CLIP_FILE = "torch/nn/utils/clip_grad.py"
_BEYOND_ANY_NORM = 1e4


class Parameter(NamedTuple):
    path: str
    """Of its module within the model."""
    attribute: str
    tensor: TensorState
    module_type: str = ""
    is_training: bool = True
    """The mode of its module."""
    made: Event | None = None
    """The call of `nn.Parameter`. None if that was before recording began."""
    switched: Event | None = None
    """The latest call that changed its `requires_grad`, or made it with that off."""
    switches: int = 0
    """How many calls have changed it."""


class Model(Struct, frozen=True, gc=False):
    """A called module that is no submodule of its caller.

    It is looked at when it is first called and as each backward pass starts. A new row comes when
    it has changed.
    """

    id: int
    key: int
    """The same in every row of one model."""
    type_name: str
    parameters: tuple[Parameter, ...]
    """Frozen ones too."""


class LooseLeaf(Event, frozen=True, gc=False):
    """A call in a module's `forward` used a leaf that requires grad, and that no model registers.

    A line that does so again and again writes ever fewer rows.
    """

    leaf: Parameter
    """Its `attribute` is empty unless the module has it as a plain attribute."""
    is_parameter: bool


class Optimizer(Struct, frozen=True, gc=False):
    """A new row comes when its parameters change, and one with no groups when it is freed."""

    id: int
    key: int
    """The same in every row of one optimizer."""
    type_name: str
    built: Event | None
    """None if that was before recording began."""
    groups: tuple[tuple[TensorState, ...], ...]
    is_hand_written: bool = False
    """It stands for a line that writes to leaves which no optimizer holds, from their gradients."""

    @property
    def parameters(self) -> list[TensorState]:
        return [parameter for group in self.groups for parameter in group]

    @property
    def built_at(self) -> int:
        return self.built.id if self.built else 0


class Step(Event, frozen=True, gc=False):
    """An optimizer's `step` has returned."""

    optimizer: Optimizer
    rates: tuple[float | None, ...]
    """For each group. None if it has no `lr`, or reading that would wait for a device."""
    applied: tuple[int, ...]
    """The identities of the parameters that had a gradient."""

    @property
    def is_unscaled(self) -> bool:
        """A `GradScaler` took it."""
        return self.frame.in_scaler or any(place.label in SCALER_FILES for place in self.stack)


class Clip(Event, frozen=True, gc=False):
    """A call of one of torch's functions that clip gradients has returned."""

    leaves: tuple[int, ...]
    """The identities of those that it was given, with or without a gradient."""
    limit: float | None
    """None if it is no plain number. Only that of a norm can be negative."""

    @property
    def is_torchs(self) -> bool:
        """And not the program's own `clamp_`."""
        return self.frame.library_file == CLIP_FILE

    @property
    def only_measures(self) -> bool:
        """Programs give a limit that no gradient reaches, to get the norm that is returned."""
        return self.limit is not None and self.limit >= _BEYOND_ANY_NORM


GradAction = Literal[
    "filled",
    "cleared",
    "replaced",
    "scaled",
    "unscaled",
    "clipped",
    "changed",
    "read",
    "exported",
    "applied",
]


class GradEvent(Event, frozen=True, gc=False):
    """Something happened to the `.grad` of some leaves. Its stack is empty if no call showed it."""

    action: GradAction
    leaves: tuple[int, ...]
    """Their identities."""
    by: int | None = None
    """The id of the backward pass, the op or the step that did it."""


class GradientState(Enum):
    """Worst first."""

    NONFINITE = "not finite"
    MISSING = "missing"
    ZERO = "zero"
    UNMEASURED = "not measured"
    BEYOND_RANGE = "beyond range"
    """Its squares under- or overflow, so the norm given is its largest element: a lower bound."""
    MEASURED = "measured"


class Gradient(Struct, frozen=True, gc=False):
    state: GradientState
    norm: float = 0.0


class ParameterPath(NamedTuple):
    """Where a parameter sits in a model."""

    model: int
    """The model's `key`."""
    model_type: str
    path: str
    attribute: str


class Leaf(NamedTuple):
    tensor: TensorState
    owner: ParameterPath | None


class GradientNorms(Struct, frozen=True, gc=False):
    """How large each leaf's `.grad` was after a backward call, without any loss scale.

    An old row may have been dropped, or cut down to the leaves whose extremes it holds.
    """

    id: int
    number: int
    """The step that it leads to, from 1. Of a leaf's rows with one number, the latest stands."""
    leaves: Sequence[Leaf]
    gradients: Sequence[Gradient]
    """One per leaf."""


class Update(Struct, frozen=True, gc=False):
    """What a step did to a parameter, judged by a sample of its elements."""

    ratio: float | None
    """The norm of the change over that of the values before it. None if those were all zero."""
    unmoved: float = 0.0
    """Of the elements that have had a gradient, the share that no step has changed so far."""


class Updates(Struct, frozen=True, gc=False):
    """Of the parameters that had a gradient at a step. Old rows are thinned as the norms are."""

    id: int
    number: int
    """As in `GradientNorms`."""
    leaves: Sequence[Leaf]
    updates: Sequence[Update]
    """One per leaf."""


class ZeroedGradient(Event, frozen=True, gc=False):
    """A node got a gradient, and nothing came of it along an edge. Its place is its op's."""

    backward: int
    node: int
    name: str
    """Of the op, or else of the node."""
    leaves: tuple[int, ...]
    """The identities of the leaves behind that edge whose whole gradient was then zero."""
    edge: int = 0
    live_edges: tuple[int, ...] = ()
    """Those along which the node did send something."""
    is_underflow: bool = False
    """What it should have sent is too small for the dtype. Some elements may have got through."""
    source: Op | None = None
    """If that is because its op was given only zeros, the call that made those of other values."""

    @property
    def is_cancelled(self) -> bool:
        """It did send something along that edge, which another gradient then brought to zero."""
        return self.edge in self.live_edges and not self.is_underflow


TrainingRow = Model | LooseLeaf | Optimizer | Step | Clip | GradEvent | ZeroedGradient
