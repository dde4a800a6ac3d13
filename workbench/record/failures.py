"""An error that came out of torch, with the evidence that was gathered as it did."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from workbench.record.frames import DISTRIBUTIONS_FOLDER
from workbench.record.graph import Backward, Gradients, Node, Saved
from workbench.record.messages import (
    is_device_fault,
    may_be_about_a_missing_grad,
    type_with_no_backward,
)
from workbench.record.ops import Op, Value
from workbench.record.owners import MemorySnapshot
from workbench.record.source import Place, Stack, principal_place
from workbench.record.tensors import TensorState


@dataclass(frozen=True, slots=True)
class ExpectedGradient:
    """What autograd wants from a custom backward for one argument of the forward."""

    name: str
    is_tensor: bool | None
    """None if the forward call was not recorded and the argument needs no gradient."""
    tensor: TensorState | None
    """The shape, dtype and device wanted, or None if no gradient is needed."""


@dataclass(frozen=True, slots=True)
class CustomBackward:
    """A run of the `backward` of a `torch.autograd.Function`."""

    function: str
    is_torchs: bool
    """Checkpointing and torch.compile are custom Functions too."""
    definition: Place | None
    received: Gradients
    expected: tuple[ExpectedGradient, ...]
    returned: tuple[Value, ...] | None
    """None if it raised."""
    returned_at: Place | None
    recomputed: tuple[TensorState, ...] = ()
    """If it is a reentrant checkpoint's and has raised, what its function had given."""


@dataclass(frozen=True, slots=True)
class Suspect:
    """A node that may be the broken one, with its saved tensors as the failure left them."""

    node: Node
    saved: tuple[Saved, ...]


class ParentModule(NamedTuple):
    """A module on the way down to a parameter."""

    attribute: str
    """Its name for the next module, or for the parameter."""
    forward: Place | None
    built: Place | None


class DdpParameter(NamedTuple):
    name: str
    tensor: TensorState
    chain: tuple[ParentModule, ...]
    is_new: bool = False
    """It took the place of the one that DDP waits for."""


@dataclass(frozen=True, slots=True)
class Failure:
    """An error that the program did not handle."""

    id: int
    error_type: str
    message: str
    stack: Stack = field(default=(), repr=False)
    """Where it was raised."""
    op: Op | None = None
    backward: Backward | None = None
    suspects: tuple[Suspect, ...] = ()
    """Likeliest first. Exactly one when the broken node is known."""
    custom: CustomBackward | None = None
    in_hook: bool = False
    ranges: Mapping[TensorState, tuple[int, int]] = field(default_factory=dict)
    """The extremes of the op's integer inputs. If a kernel failed, of those sent to its device."""
    launch_blocking: bool = False
    """It is the device's first failure, and each call surely waited for its kernels."""
    device_error: str = ""
    """What the device itself said when asked, if a library of its kernels raised this."""
    freed_by: Backward | None = None
    """The earlier pass that freed the broken node."""
    ddp_parameters: tuple[DdpParameter, ...] = ()
    """Those that an error of DDP's reducer gives by number, in each model that it could mean."""
    memory_snapshot: MemorySnapshot | None = None
    """What held memory, if an allocation failed."""

    @property
    def place(self) -> Place | None:
        return principal_place(self.stack)

    @property
    def node(self) -> Node | None:
        return self.suspects[0].node if len(self.suspects) == 1 else None

    @property
    def may_be_late(self) -> bool:
        """It may be that of a kernel which an earlier call launched."""
        return self.is_of_a_kernel and not self.launch_blocking

    @property
    def is_of_a_kernel(self) -> bool:
        return bool(self.device_error) or is_device_fault(self.message)

    @property
    def is_from_a_distribution(self) -> bool:
        """`torch.distributions` checks its arguments in Python, so no op fails."""
        return self.is_bare and self.stack[-1].label.startswith(DISTRIBUTIONS_FOLDER)

    @property
    def is_pythons(self) -> bool:
        """By itself it says nothing of torch, so it gets no finding unless it is tied to a call."""
        words = may_be_about_a_missing_grad(self.message) or type_with_no_backward(self.message)
        return self.is_bare and bool(words)

    @property
    def is_bare(self) -> bool:
        """It came out of no op and no backward pass."""
        return self.op is None and self.backward is None and bool(self.stack)
