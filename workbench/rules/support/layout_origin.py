"""Following a layout back to where it arose: through views, through ops that keep their
operand's order, and through the backward nodes that a gradient came down."""

from __future__ import annotations

import functools
import sys
from bisect import bisect
from collections.abc import Iterator
from dataclasses import dataclass

from workbench.record import history, naming, strides
from workbench.record.events import Backward, Node, Op, Recording
from workbench.record.source import Place
from workbench.record.strides import Flaw
from workbench.record.tensors import TensorState

# These choose their result's layout themselves, so an operand that matches is a coincidence.
_OWN_LAYOUT = (
    "lstm",
    "gru",
    "rnn_",
    "linalg_",
    "einsum",
    "svd",
    "qr",
    "cholesky",
    "inverse",
    "stft",
)
_LONGEST_CHAIN = 100_000


@dataclass(frozen=True)
class Link:
    """One step on the way, and the tensor that it gave."""

    name: str
    place: Place | None
    tensor: TensorState
    operands: tuple[TensorState, ...]
    moment: int
    op: Op | None = None
    node: Node | None = None
    """Set when the tensor is a gradient that this node sent."""

    @property
    def event(self) -> int | None:
        return self.node.id if self.node else self.op.id if self.op else None


@dataclass(frozen=True)
class Origin:
    links: list[Link]
    """Earliest first."""
    unexplained: TensorState | None
    """The tensor that already had the layout when the record begins, if the trail runs out."""


def trace_layout(
    recording: Recording, backward: Backward | None, tensor: TensorState, flaw: Flaw, moment: int
) -> Origin:
    return _Tracer(recording, backward).trace(tensor, flaw, moment)


class _Tracer:
    def __init__(self, recording: Recording, backward: Backward | None) -> None:
        self._recording = recording
        self._pass_start = backward.id if backward else None

    def trace(self, tensor: TensorState, flaw: Flaw | None, moment: int) -> Origin:
        links: list[Link] = []
        while len(links) < _LONGEST_CHAIN and (link := self._link_to(tensor, moment)):
            links.append(link)
            inherited = _inherited_from(link, tensor, flaw)
            if inherited is None:
                return Origin(links[::-1], None)
            tensor, flaw = inherited
            moment = link.moment
        return Origin(links[::-1], tensor)

    def _link_to(self, tensor: TensorState, moment: int) -> Link | None:
        if step := history.producer(self._recording, tensor, moment):
            op = step.op
            link = Link(naming.op_name(op), op.place, step.tensor, op.inputs, op.id, op=op)
            return (self._sender_within(op, tensor) if op.name == "grad" else None) or link
        # Autograd lays out a `.grad` like its leaf.
        leaf = naming.leaf_behind(self._recording, tensor)
        if leaf is not None and strides.passes_order_on(leaf, tensor):
            return Link(".grad", None, tensor, (leaf,), moment)
        seen = history.first_sight(self._recording, tensor)
        if self._pass_start is None or (seen is not None and seen.id < self._pass_start):
            return None
        return next(self._senders(tensor, moment), None)

    def _sender_within(self, call: Op, gradient: TensorState) -> Link | None:
        """Go into the backward pass whose result `torch.autograd.grad` returned."""
        self._pass_start = call.id
        passes = [pass_id for pass_id in self._recording.backwards if pass_id > call.id]
        end = passes[1] if len(passes) > 1 else sys.maxsize  # The first is the call's own.
        return next(self._senders(gradient, end), None)

    @functools.cached_property
    def _runs(self) -> list[tuple[int, int]]:
        """Nodes as (run id, node id), in the order that they ran."""
        outlines = self._recording.outlines.items()
        return sorted((outline.run_id, node_id) for node_id, outline in outlines if outline.run_id)

    def _senders(self, gradient: TensorState, moment: int) -> Iterator[Link]:
        first, last = (bisect(self._runs, (time + 1,)) for time in (self._pass_start or 0, moment))
        earlier = (self._runs[index][1] for index in reversed(range(first, last)))
        receiver = None
        for count, node_id in enumerate(earlier):
            if receiver and receiver not in self._recording.outlines[node_id].parents:
                continue
            node = self._recording.nodes[node_id]
            assert node.run is not None
            if count == 0 and any(_alike(got, gradient) for got in node.run.received):
                receiver = node_id
                continue
            for edge, sent in zip(node.edges, node.run.sent or (), strict=False):
                if sent and _alike(sent, gradient) and edge and receiver in (None, edge.node):
                    # Backward formulas also follow the layout of the forward tensors that they use.
                    operands = (*filter(None, node.run.received), *node.inputs, *node.outputs)
                    yield Link(node.name, node.place, sent, operands, node.run.id, node=node)


def _alike(one: TensorState | None, other: TensorState) -> bool:
    return one is not None and one.has_layout_of(other) and one.dtype == other.dtype


def _inherited_from(
    link: Link, tensor: TensorState, flaw: Flaw | None
) -> tuple[TensorState, Flaw | None] | None:
    base = next((old for old in link.operands if old.storage == link.tensor.storage), None)
    if base is not None:
        if (base.shape, base.strides) == (tensor.shape, tensor.strides):
            return base, flaw
        earlier = strides.flaw_before_view(tensor, flaw, base) if flaw else None
        return (base, earlier) if earlier else None
    if isinstance(flaw, strides.Repeat) or (link.op and _chooses_its_layout(link.op)):
        return None
    for operand in link.operands:
        if strides.passes_order_on(operand, tensor):
            return operand, strides.flaw_before_copy(tensor, flaw, operand)
    return None


def _chooses_its_layout(op: Op) -> bool:
    asks_for_format = op.argument("memory_format") not in (None, "torch.preserve_format")
    return asks_for_format or op.name.startswith(_OWN_LAYOUT)
