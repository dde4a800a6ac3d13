"""What is known of a tensor at one moment. Never its values."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from msgspec import Struct
from msgspec.structs import astuple

Footprint = tuple[int, tuple[int, ...] | None, tuple[int, ...] | None, int]
"""A storage, and a shape, strides and offset within it."""


@dataclass(frozen=True, slots=True)
class Shard:
    """This rank's part of a DTensor."""

    shape: tuple[int, ...]
    placements: tuple[str, ...]

    def __str__(self) -> str:
        return f"local {list(self.shape)}, {', '.join(self.placements)}"


class TensorState(Struct, frozen=True, gc=False, eq=False):
    shape: tuple[int, ...] | None
    """None for a ragged or symbolic shape."""
    strides: tuple[int, ...] | None
    """None for a layout that has none, such as sparse."""
    offset: int = 0
    dtype: str = "float32"
    device: str = "cpu"
    version: int | None = 0
    """None for an inference tensor, which keeps no count."""
    requires_grad: bool = False
    storage: int = 0
    """Equal for tensors that share memory."""
    storage_nbytes: int = 0
    itemsize: int = 4
    identity: int = 0
    """Tells apart the tensors over one storage."""
    shard: Shard | None = None
    """If it has one, the shape and strides are global, and the storage is the shard's."""
    reference: Callable[[], Any] | None = None
    """The weak reference to the storage. `storage` is its `id`, which is unique while it is held.

    A gradient on its way through backward has none, and neither does a loaded trace.
    """

    def __eq__(self, other: object) -> bool:
        return isinstance(other, TensorState) and astuple(self)[:-1] == astuple(other)[:-1]

    __ne__ = object.__ne__  # A Struct's own would not ask `__eq__`.

    def __hash__(self) -> int:
        return hash((self.storage, self.identity, self.version, self.offset))

    def __str__(self) -> str:
        shape = "[ragged]" if self.shape is None else list(self.shape)
        where = "" if self.device == "cpu" else f" on {self.device}"
        return f"{self.dtype} {shape}{f' ({self.shard})' if self.shard else ''}{where}"

    def __repr__(self) -> str:
        return f"<{self}, strides {self.strides}, version {self.version}>"

    @property
    def is_empty(self) -> bool:
        return 0 in (self.shape or ())

    @property
    def nbytes(self) -> int:
        if self.shape is None:
            return self.storage_nbytes
        return math.prod(self.shard.shape if self.shard else self.shape) * self.itemsize

    @property
    def unexpanded_numel(self) -> int:
        """How many elements it has, less those that a stride of 0 repeats."""
        dims = zip(self.shape or (), self.strides or (), strict=False)
        return math.prod(size if stride else min(size, 1) for size, stride in dims)

    @property
    def is_floating(self) -> bool:
        return "float" in self.dtype or "complex" in self.dtype

    @property
    def footprint(self) -> Footprint:
        return self.storage, self.shape, self.strides, self.offset

    @property
    def key(self) -> tuple[int, int]:
        """Of the tensor. A new one can have the identity of a freed one, but not its storage."""
        return self.storage, self.identity

    def live_storage(self) -> Any:
        """The `UntypedStorage`, or None once it is freed."""
        return self.reference() if self.reference else None

    def is_same_tensor(self, other: TensorState) -> bool:
        return self.identity == other.identity and self.storage == other.storage

    def has_layout_of(self, other: TensorState) -> bool:
        return (self.shape, self.strides, self.offset) == (other.shape, other.strides, other.offset)


@dataclass(frozen=True, slots=True)
class NamedTensor:
    """A tensor that the program could reach by name when it failed, or was looked at."""

    name: str
    tensor: TensorState
    in_module: bool
    """A parameter or a buffer, rather than a variable."""
    gradient_of: TensorState | None = None
    """The leaf whose `.grad` it is."""
    in_eval: bool = False
    """Its module is in eval mode, while another is in training mode."""
