"""One storage's life: who made it, viewed it, saved it, wrote to it and needed it."""

from __future__ import annotations

import heapq
import re
from bisect import bisect_left
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Literal

from workbench.analysis import history, naming
from workbench.record.graph import Node, Saved
from workbench.record.ops import Op, Write
from workbench.record.source import Place
from workbench.record.tensors import TensorState
from workbench.views.explore.scene import Scene

HappeningKind = Literal["made", "viewed", "read", "saved", "written", "needed", "failed"]
_CALLS_READ, _MOST_HAPPENINGS, _MOST_LANES = 1500, 60, 10
_PRIVATE = re.compile("(set_)?_[a-z]")


@dataclass(slots=True)
class Happening:
    moment: float
    kind: HappeningKind
    lane: str
    event: int
    what: str
    place: Place | None
    version: int | None
    new_version: int | None = None
    """What a write left, or what backward found in place of the version that was saved."""
    count: int = 1
    is_fault: bool = False


@dataclass
class Life:
    lanes: list[str] = field(default_factory=list)
    happenings: list[Happening] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)


def life_of(scene: Scene, tensor: TensorState, near: int) -> Life:
    """A long life is cut down to what lies `near` an event, and what the finding names."""
    recording, storage = scene.recording, tensor.storage
    ids = sorted({*recording.consumers.get(storage, ()), *recording.producers.get(storage, ())})
    moment = scene.moment(near)
    at = bisect_left(ids, moment)
    around = ids[max(at - _CALLS_READ, 0) : at + _CALLS_READ]
    read = {*sorted(around, key=lambda i: abs(i - moment))[:_CALLS_READ], *ids[:1]}
    reader = _LifeReader(scene, storage)
    # A node can save a tensor that no call returned, such as the indices of a pooling.
    named = {scene.moment(event) for event in (near, *scene.badges)}
    ops = map(scene.op, sorted(read | named))
    found = [happening for op in ops if op for happening in reader.happenings(op)]
    happenings = _merged(sorted(found, key=lambda happening: happening.moment), scene)

    life = Life(happenings=_nearest(happenings, scene, moment))
    life.lanes = _lanes(life.happenings)
    left_out = sum(h.count for h in happenings) - sum(h.count for h in life.happenings)
    if left_out or len(ids) > len(read):
        life.notes.append(
            f"This is part of a life of {len(ids):,} calls: those nearest the selected node."
        )
    if not any(happening.kind == "made" for happening in found):
        why = "has dropped out of the buffer, or " if recording.evicted else ""
        life.notes.append(f"The call that made this memory {why}was not recorded.")
    if reader.met_unread_node:
        life.notes.append(
            "In a step that was not watched closely, only a broken node shows what it saved."
        )
    return life


class _LifeReader:
    def __init__(self, scene: Scene, storage: int) -> None:
        self._scene, self._storage = scene, storage
        self._lanes: dict[object, str] = {}
        self._uses: Counter[str] = Counter()
        self.met_unread_node = False

    def happenings(self, op: Op) -> Iterator[Happening]:
        scene, what = self._scene, naming.op_name(op)
        what = f"{op.optimizer}.step, {what}" if op.optimizer else what
        event = scene.event_of(op.id)
        is_cause = any(badge.tone == "cause" for badge in scene.badges.get(event, ()))

        def happening(kind: HappeningKind, tensor: TensorState) -> Happening:
            is_new = kind in ("made", "viewed")
            lane = (
                self._lane_from(history.TensorAtOp(op, tensor), tensor, op.id + 1)
                if is_new
                else self._lane(tensor, op.id)
            )
            return Happening(op.id, kind, lane, event, what, scene.place(op), tensor.version)

        inputs = [tensor for tensor in op.inputs if tensor.storage == self._storage]
        own, writes = [], op.writes
        for write in writes:
            if write.before.storage == self._storage:
                own.append(happening("written", write.before))
                own[-1].new_version, own[-1].is_fault = write.after.version, is_cause
        for tensor in op.outputs:
            if tensor.storage == self._storage and not any(map(tensor.is_same_tensor, inputs)):
                own.append(happening("viewed" if inputs else "made", tensor))
        if inputs and scene.failure and scene.failure.op is op:
            own.append(happening("failed", inputs[0]))
            own[-1].is_fault = True
        for node_id in scene.nodes_of.get(op.id, ()):
            node = scene.nodes[node_id]
            self.met_unread_node |= node.saved is None
            for saved in node.saved or ():
                if saved.tensor and saved.tensor.storage == self._storage:
                    own += self._saving(op, writes, node, saved)
        # Torch gets and sets private attributes on its own, as in `register_hook` and `deepcopy`.
        if own or op.outputs or not _PRIVATE.match(op.name):
            yield from own or [happening("read", tensor) for tensor in inputs[:1]]

    def _saving(
        self, op: Op, writes: Sequence[Write], node: Node, saved: Saved
    ) -> Iterator[Happening]:
        scene, tensor = self._scene, saved.tensor
        assert tensor is not None
        lane = self._lane(tensor, op.id + 1)
        # An in-place op can save its input and then write to it.
        is_before = any(write.before.version == saved.version for write in writes)
        moment = op.id + (-0.5 if is_before else 0.5)
        yield Happening(moment, "saved", lane, node.id, node.name, scene.place(op), saved.version)

        failure = scene.failure
        if failure and failure.backward and failure.node and failure.node.id == node.id:
            now = next((s.tensor for s in failure.suspects[0].saved if s.name == saved.name), None)
            place = failure.backward.place
            needed = Happening(failure.id, "needed", lane, node.id, node.name, place, saved.version)
            if now and saved.version not in (None, now.version):
                needed.new_version, needed.is_fault = now.version, True
            yield needed
        elif node.run and (backward := scene.pass_at(node.run.id)):
            place = scene.place(backward)
            yield Happening(node.run.id, "needed", lane, node.id, node.name, place, saved.version)

    def _lane(self, tensor: TensorState, moment: int) -> str:
        """Aliases that one line makes again and again share a lane."""
        step = history.producer(self._scene.recording, tensor, moment)
        return self._lane_from(step, tensor, moment)

    def _lane_from(self, step: history.TensorAtOp | None, tensor: TensorState, moment: int) -> str:
        scene = self._scene
        if step and len(step.op.outputs) > _MOST_LANES:
            return f"parts from {naming.op_name(step.op)} ({step.op.place})"
        key: object = (tensor.shape, tensor.strides)
        if step:
            key = (scene.site(step.op.id), step.op.outputs.index(step.tensor))
        if key not in self._lanes:
            name = scene.name(tensor, moment) or str(tensor)
            if step and self._uses[name]:
                name = f"{name} ({step.op.place})"
            self._uses[name] += 1
            self._lanes[key] = name if self._uses[name] == 1 else f"{name} #{self._uses[name]}"
        return self._lanes[key]


def _merged(happenings: list[Happening], scene: Scene) -> list[Happening]:
    """Between two writes, what one line does again and again counts once."""
    merged: list[Happening] = []
    since_write: dict[object, Happening] = {}
    for happening in happenings:
        key = (happening.kind, happening.lane, happening.what, happening.place, happening.version)
        if happening.kind == "written":
            since_write.clear()
        elif happening.event not in scene.badges:
            if key in since_write:
                since_write[key].count += 1
                continue
            since_write[key] = happening
        merged.append(happening)
    return merged


def _nearest(happenings: list[Happening], scene: Scene, moment: int) -> list[Happening]:
    def distance(index: int) -> float:
        happening = happenings[index]
        is_kept = happening.kind == "made" or happening.event in scene.badges
        return -1 if is_kept else abs(scene.moment(happening.event) - moment)

    chosen = heapq.nsmallest(_MOST_HAPPENINGS, range(len(happenings)), key=distance)
    return [happenings[index] for index in sorted(chosen)]


def _lanes(happenings: list[Happening]) -> list[str]:
    lanes = list(dict.fromkeys(happening.lane for happening in happenings))
    if len(lanes) <= _MOST_LANES:
        return lanes
    telling = [h.lane for h in happenings if h.is_fault or h.kind == "made"]
    kept = list(dict.fromkeys([*telling, *lanes]))[: _MOST_LANES - 1]
    rest = f"{len(lanes) - len(kept):,} other aliases"
    for happening in happenings:
        happening.lane = happening.lane if happening.lane in kept else rest
    return [*(lane for lane in lanes if lane in kept), rest]
