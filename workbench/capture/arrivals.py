"""The norm of a gradient on its way to a leaf, so that the largest tensors are read only once."""

from __future__ import annotations

from collections.abc import Sequence

from torch import Tensor

from workbench.capture.graph import LiveNode
from workbench.capture.log import NodeRecord
from workbench.capture.ranks import current_rank
from workbench.capture.readings import Readings


class Arrivals:
    def __init__(self, readings: Readings) -> None:
        self._readings = readings
        self._sent: dict[int, float | None] = {}
        """By the leaf's node. None once a second gradient has been sent there."""
        self._norms: dict[int, float] = {}

    def sent(self, record: NodeRecord, gradients: Sequence[Tensor | None]) -> list[int]:
        """Gives the edges whose gradient is thereby known to be finite."""
        finite = []
        leaves = [leaf.id for leaf in record.leaves]
        for edge, (parent, gradient) in enumerate(zip(record.edges[::2], gradients, strict=False)):
            if gradient is not None and parent in leaves:
                norm = None if parent in self._sent else self._readings.norm(gradient)
                self._sent[parent] = norm
                finite += [edge] if norm else []
        return finite

    def reached(self, node: LiveNode, record: NodeRecord) -> None:
        """The norm is that of `.grad` only if nothing else goes into it."""
        leaf, norm = node.variable, self._sent.get(record.id)
        has_hooks = leaf._backward_hooks or leaf._post_accumulate_grad_hooks
        if norm and not has_hooks and leaf.is_leaf and leaf.grad is None:
            self._norms[id(leaf)] = norm
        else:
            self._norms.pop(id(leaf), None)

    def norms(self) -> dict[int, float]:
        """By the id of the leaf. Other ranks add to a gradient after it has arrived."""
        return {} if current_rank() else self._norms

    def end_pass(self) -> None:
        self._sent, self._norms = {}, {}
