"""The tensors of one event: what it took, saved and gave, and its gradients."""

from __future__ import annotations

import heapq
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal

from workbench.analysis import history
from workbench.record.graph import Node
from workbench.record.ops import Op, tensors_in
from workbench.record.recording import END_OF_TIME
from workbench.record.tensors import TensorState
from workbench.views.explore import captions
from workbench.views.explore.scene import Scene

TensorRole = Literal["input", "saved", "output", "leaf", "gradient in", "gradient out"]
_SIGHTINGS_READ = 50


@dataclass(frozen=True, slots=True)
class EventTensor:
    role: TensorRole
    slot: str
    """The argument's or the saved tensor's own name."""
    tensor: TensorState | None
    moment: int
    """A time at which the tensor existed."""
    version: int | None = None
    """Its version at the event, or when it was saved."""
    remark: str = ""

    @property
    def is_gradient(self) -> bool:
        return self.role.startswith("gradient")


def operands_of(scene: Scene, event: int) -> list[EventTensor]:
    node, op = scene.node(event), scene.op(event)
    operands: list[EventTensor] = []
    if node and node.leaf:
        operands.append(EventTensor("leaf", "", node.leaf, END_OF_TIME))
    if op:
        operands += labelled_inputs(op)
    after = op.id + 1 if op else event
    for saved in node.saved or () if node else ():
        remark = "" if saved.tensor else "packed by saved-tensor hooks"
        operands.append(
            EventTensor("saved", saved.name, saved.tensor, after, saved.version, remark)
        )
    for index, tensor in enumerate(op.outputs if op else ()):
        slot = str(index) if op and len(op.outputs) > 1 else ""
        operands.append(EventTensor("output", slot, tensor, after, tensor.version))
    return operands + (list(_gradients(scene, node)) if node else [])


def labelled_inputs(op: Op) -> Iterator[EventTensor]:
    for name, value in op.arguments:
        for index, tensor in enumerate(tensors_in(value)):
            slot = name or "" if value is tensor else f"{name or ''}[{index}]"
            slot = "" if slot in ("input", "self") else slot
            yield EventTensor("input", slot, tensor, op.id, tensor.version)


def _gradients(scene: Scene, node: Node) -> Iterator[EventTensor]:
    if node.run is None:
        return
    received = node.run.received
    for index, gradient in enumerate(received):
        slot = str(index) if len(received) > 1 else ""
        yield EventTensor(
            "gradient in", slot, gradient, node.run.id, remark="" if gradient else "None"
        )
    for edge, gradient in zip(node.edges, node.run.sent or (), strict=False):
        if edge is not None:
            known = edge.node in scene.nodes
            slot = f"to {captions.title_of(scene, edge.node)}" if known else ""
            remark = "" if gradient else "None"
            yield EventTensor("gradient out", slot, gradient, node.run.id, remark=remark)


def version_now(scene: Scene, tensor: TensorState, moment: int) -> int | None:
    """The latest version that the record shows on a tensor's counter."""
    recording = scene.recording
    if tensor.version is None:
        return None
    counter = history.counter_of(recording, tensor, moment)
    versions = (
        other.version or 0
        for other, seen_at in _last_sightings(scene, tensor.storage)
        if history.counter_of(recording, other, seen_at) == counter
    )
    return max(tensor.version, next(versions, 0), _version_at_failure(scene, tensor))


def _last_sightings(scene: Scene, storage: int) -> Iterator[tuple[TensorState, int]]:
    """Latest first."""
    recording = scene.recording
    yield from ((n.tensor, END_OF_TIME) for n in recording.names_over(storage))
    indexes = recording.consumers, recording.producers
    ids = {op_id for index in indexes for op_id in index.get(storage, ())[-_SIGHTINGS_READ:]}
    for op_id in heapq.nlargest(_SIGHTINGS_READ, ids):
        op = recording.ops[op_id]
        yield from ((tensor, op_id + 1) for tensor in op.outputs if tensor.storage == storage)
        yield from ((tensor, op_id) for tensor in op.inputs if tensor.storage == storage)


def _version_at_failure(scene: Scene, tensor: TensorState) -> int:
    """The broken node's saved tensors were read as the error left them."""
    suspects = scene.failure.suspects[:1] if scene.failure else ()
    saved = (item.tensor for suspect in suspects for item in suspect.saved if item.tensor)
    return max((t.version or 0 for t in saved if t.footprint == tensor.footprint), default=0)


def staleness(scene: Scene, node: Node, operand: EventTensor, now: int | None) -> str:
    """Empty for a saved tensor that is as it was."""
    if operand.role != "saved" or None in (operand.version, now) or operand.version == now:
        return ""
    broke = scene.failure is not None and scene.failure.node == node
    return "stale" if broke or not scene.has_run(node) else "changed after backward"
