"""What was read of a plain tensor, in a form that is cheaper to make and to check than its row."""

from __future__ import annotations

from typing import Any

from torch import Tensor

from workbench.common import cpython
from workbench.record.graph import Node
from workbench.record.tensors import TensorState
from workbench.torchapi import tensors
from workbench.torchapi.tensors import Layout


class SeenTensor:
    """Its reads raise RuntimeError for a sparse or inference tensor, or one of `torch.func`."""

    __slots__ = (
        "_state",
        "depth",
        "era",
        "identity",
        "layout",
        "leaf",
        "nbytes",
        "needs_hooks",
        "node_id",
        "offset",
        "reference",
        "slot",
        "version",
        "weak_leaf",
    )

    def place(self, tensor: Tensor, layout: Layout, offset: Any, version: int, nbytes: Any) -> None:
        """If `nbytes` is None, the storage is asked."""
        self.identity, self.layout = cpython.address(tensor), layout
        storage = tensors.storage_of(tensor)
        self.reference, self.offset, self.version = tensors.reference_to(storage), offset, version
        self.nbytes = tensors.nbytes_of(storage) if nbytes is None else nbytes
        self._state: TensorState | None = None
        self.node_id = self.slot = self.depth = self.era = 0
        """The edge that an op which uses it gets, and the `Repeats.era` in which that holds."""
        self.needs_hooks = False
        self.leaf: Node | None = None
        self.weak_leaf: Any = None
        cpython.untrack(self)

    def read(self, tensor: Tensor, layout: Layout) -> None:
        version = cpython.get(tensors.VERSION, tensor)
        self.place(tensor, layout, tensors.storage_offset_of(tensor), version, None)

    def link_to(self, row: Node, slot: int) -> None:
        self.node_id, self.slot = row.id, slot
        self.depth, self.needs_hooks = row.depth, row.needs_hooks
        self.leaf = None if row.leaf is None else row

    def has_its_storage(self, tensor: Tensor) -> bool:
        return cpython.weak_reference(tensors.storage_of(tensor)) is self.reference

    def has_its_version(self, tensor: Tensor) -> bool:
        return bool(cpython.get(tensors.VERSION, tensor) == self.version)

    def is_still(self, tensor: Tensor) -> bool:
        """For one with an edge: whether the tensor at its address is the same, and unchanged."""
        # The version comes first, since asking an outdated view would rebuild its node.
        if not (self.has_its_storage(tensor) and self.has_its_version(tensor)):
            return False
        if self.leaf is None:
            return not cpython.get(tensors.IS_LEAF, tensor)
        return self.weak_leaf() is not None and tensor.requires_grad

    def state(self) -> TensorState:
        if self._state is None:
            self._state = tensors.state_of(
                self.layout, self.offset, self.version, self.nbytes, self.identity, self.reference
            )
        return self._state
