"""What the probes read from live tensors and nodes.

Only summaries are saved. The rest can hold the user's data, and the findings have what it showed.
"""

from __future__ import annotations

import math
from enum import Enum, auto
from typing import Literal, NamedTuple

from msgspec import Struct

from workbench.record.frames import Event
from workbench.record.graph import Backward, Node
from workbench.record.ops import Op
from workbench.record.source import Place
from workbench.record.tensors import TensorState


class Reading(Struct, frozen=True, gc=False):
    id: int


class Summary(NamedTuple):
    """Four numbers that stand for a tensor's values, so that two runs can be compared."""

    norm: float
    first: float
    second: float
    """Two fixed projections. Between two tensors, each moves by about the norm of their gap."""
    nonfinite: float
    """How many elements are NaN or infinite. The other numbers take those for 0."""


Summaries = tuple[Summary | None, ...]


class ResultSummaries(Reading, frozen=True, gc=False):
    """Its id is the op's."""

    outputs: Summaries


class GradientSummaries(Reading, frozen=True, gc=False):
    """What a node sent along each edge in one backward pass, or what a leaf received."""

    node: int
    gradients: Summaries


def nonfinite_name(least: float, greatest: float) -> str | None:
    """`nan`, `inf` or `-inf`, from a tensor's extremes. None if it is finite."""
    if math.isnan(least):
        return "nan"
    return "inf" if greatest == math.inf else "-inf" if least == -math.inf else None


class Operand(NamedTuple):
    """A tensor from which a NaN or an infinity was computed."""

    name: str
    tensor: TensorState | None
    extremes: tuple[float, float] | None
    """None if its values could no longer be read, or are no floats."""
    element: complex | None = None
    """Where the result's first bad element is, if the two line up."""

    @property
    def value(self) -> str | None:
        return nonfinite_name(*self.extremes) if self.extremes else None


class Elements(NamedTuple):
    """Which elements of a tensor are not finite."""

    bad: int
    total: int
    first: tuple[int, ...]


class NonfiniteResult(Reading, frozen=True, gc=False):
    op: Op
    tensor: TensorState
    value: str | None
    """None once an op has overwritten the whole storage with finite values."""
    operands: tuple[Operand, ...] = ()
    elements: Elements | None = None


class NonfiniteGradient(Reading, frozen=True, gc=False):
    """A node has sent a NaN or an infinity to one of its parents."""

    node: Node
    parent: int
    value: str
    received_finite: bool
    operands: tuple[Operand, ...] = ()
    elements: Elements | None = None


class NonfiniteEndpoint(Reading, frozen=True, gc=False):
    """A NaN or an infinity at either end of a backward pass."""

    where: Literal["loss", "given", "leaf", "returned", "filled", "reduced"]
    """`given` is a starting gradient, and `returned` is by `torch.autograd.grad`. `filled` is in
    `.grad` after a pass whose nodes were all read, and `reduced` is there among several ranks."""
    value: str
    tensor: TensorState | None = None
    node: int | None = None
    op: Op | None = None


class LossScale(Reading, frozen=True, gc=False):
    scale: float | None
    """What a GradScaler has multiplied the loss by. None after its `update`."""


class NonfiniteNumber(Reading, frozen=True, gc=False):
    """The program read a NaN or an infinity out of a tensor that has a graph."""

    op: Op
    value: str


class Replayed(Reading, frozen=True, gc=False):
    """The rows just before this one came from a replay, since the step had not been watched."""

    problem: str
    """Why it falls short, as a clause. It is empty if the replay was whole and exact."""
    leaves: tuple[TensorState, ...] = ()
    """Those whose real gradient is not finite."""


Extremes = tuple[float, float]


class CheckedValues(Reading, frozen=True, gc=False):
    """A kernel has failed. This is what the latest calls whose kernels assert were given."""

    by_op: dict[int, dict[int, Extremes | None]]
    """By a tensor's identity, or the complement of a list's position in the brackets.

    None if the device did not come as far as that call.
    """


MagnitudeOf = Literal["weight", "input", "operand", "result", "gradient"]


class Magnitude(NamedTuple):
    """The largest element, by absolute value, of a tensor that an op took, made or sent back."""

    of: MagnitudeOf
    op: Op
    tensor: TensorState | None
    size: float


class Leap(NamedTuple):
    magnitude: Magnitude
    usual: float
    is_new: bool = False
    """No healthy step made this call, and `usual` is of the first known tensor that it fed."""
    led_to: Leap | None = None
    """Set if it grew only a little itself: the first tensor that leapt."""

    @property
    def ratio(self) -> float:
        return self.magnitude.size / self.usual


class Spike(Reading, frozen=True, gc=False):
    """The norm of all the gradients of a pass has left its history."""

    backward: Backward
    norm: float
    usual: float
    leap: Leap | None
    """The first in the step, if a replay showed one."""
    problem: str
    """As in `Replayed`."""

    @property
    def is_of_the_weights(self) -> bool:
        """Weights that went from healthy to infinite in one step did not grow: they broke."""
        magnitude = self.leap.magnitude if self.leap else None
        return bool(magnitude and magnitude.of == "weight" and math.isfinite(magnitude.size))


class SavedBy(Enum):
    AUTOGRAD = auto()
    CTX_ATTRIBUTE = auto()
    HOOKS = auto()


class ChangedTensor(Reading, frozen=True, gc=False):
    """A node ran on other values than the forward pass saved for it."""

    node: Node
    name: str
    saved_by: SavedBy
    tensor: TensorState
    now: TensorState
    sent_to: tuple[int, ...]
    """The nodes to which it sent a gradient that may depend on the tensor."""
    writer: Op | None
    line: Place | None
    """The line that was running when it changed, if no call into torch did it."""
    is_custom: bool
    """Its backward is Python whose ops were recorded, so they show whether it read the tensor."""


class WriteToSaved(Reading, frozen=True, gc=False):
    """An op is about to write to a saved tensor, or a line has just done so without torch."""

    node_name: str
    saved_at: Event
    line: Place | None = None


class CheckpointedOp(NamedTuple):
    op: Op
    key: object
    """Equal for the same call in both runs of a region."""
    has_finished: bool
    sketches: list[list[float]] | None
    """A norm and two projections for each result. None if its values were not read."""
    constants: list[list[float]]
    """The same for its operands from outside the region, for when it has no result to compare."""
    random_state: int
    """A digest of its generator's state before it. 0 if it draws nothing."""


class Recomputation(Reading, frozen=True, gc=False):
    """Both runs of one checkpointed region."""

    backward: Backward
    is_reentrant: bool
    first: tuple[CheckpointedOp, ...]
    again: tuple[CheckpointedOp, ...]
    has_values: bool
    """Both runs were watched closely."""


class ParameterUsed(Reading, frozen=True, gc=False):
    """The first time that one line of the user's gave an op a `Parameter` with no node yet.

    In a constructor, any leaf counts.
    """

    op: Op


class NonLeafGradRead(Reading, frozen=True, gc=False):
    """The program read `.grad` of a tensor that is no leaf, and so got None."""

    read: Event
    node: Node


class NoneGradRead(Reading, frozen=True, gc=False):
    """One line's latest read of a `.grad` that was None. It is written when the program fails."""

    read: Event
    tensor: TensorState
    is_of_a_view: bool
    call: Backward | None
    """Set if it was no `.grad`, but what this call of `grad` returned for the tensor."""
    is_latest: bool
    """That line has read no other `.grad` since."""


class Reduction(Reading, frozen=True, gc=False):
    """The part that one DistributedDataParallel took in a backward call."""

    backward: Backward
    wrapped: Event | None
    """None if that was before recording began."""
    parameters: dict[int, str]
    """By identity, the names of its module's trainable ones that it is not told to ignore."""
    unhooked: dict[int, Op | None]
    """Those that its reducer has no hook on, each with the conversion that dropped it, if any."""
    has_run: bool
    was_paused: bool
    """Its latest forward call was under `no_sync` or `no_grad`."""

    def reduces(self, leaf: int) -> bool:
        return self.has_run and leaf not in self.unhooked


class WeightsOverwritten(Reading, frozen=True, gc=False):
    """The first time since an optimizer's step that other code has set one of its parameters."""

    optimizer: int
    """Its `key`."""


class TargetValues(Reading, frozen=True, gc=False):
    """Of the `target` of a loss that has a graph."""

    op: Op
    least: float
    greatest: float
    total: float
    """Its sum. It is taken only for `cross_entropy`."""


class Verdict(Enum):
    WRONG = auto()
    IGNORES_INCOMING = auto()
    FLAT_FORWARD = auto()
    """Forward is piecewise constant, as in a straight-through estimator."""
    IDENTITY_FORWARD = auto()
    """Forward changes nothing, as in a gradient reversal."""
    UNCHECKED = auto()


class Slope(NamedTuple):
    """A derivative along one direction in one argument."""

    argument: str
    tensor: str
    returned: float
    numeric: float
    ratio: float | None
    """Returned over numeric, if that is the same in every direction."""


class GradientMismatch(Reading, frozen=True, gc=False):
    """A custom backward disagrees with finite differences, or could not be compared with them."""

    function: str
    node: Node
    returned_at: Place | None
    definition: Place | None
    verdict: Verdict
    slopes: tuple[Slope, ...]
    reason: str
    """Why it went unchecked, or else the dtype in which it was checked."""


class InferenceEntered(Reading, frozen=True, gc=False):
    """`inference_mode` was off, and a block or a decorator has turned it on."""

    call: Event


class SavedTensorsHooksEntered(Reading, frozen=True, gc=False):
    """A block with other hooks than torch's own has begun."""

    pack_hook: Event
    """Its definition, as if the block had called it. The block itself, if it is no Python."""


class CellStart(Reading, frozen=True, gc=False):
    """A cell or a trace begins, or the level has changed."""


class CellEnd(Reading, frozen=True, gc=False):
    """A cell, a trace or the program is ending."""

    since: int
    """When the trace that is ending began."""
