"""A device's memory, rolled up by node, by module and by line."""

from __future__ import annotations

import functools
from bisect import bisect_right
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass
from operator import add
from typing import Generic, TypeVar

from workbench.analysis import naming
from workbench.analysis.parameters import dotted
from workbench.record.frames import Module, ModuleCall, Site
from workbench.record.graph import Node
from workbench.record.memory import Block, MemoryLog, Role, Saving
from workbench.record.ops import Op
from workbench.record.recording import END_OF_TIME
from workbench.record.source import Place
from workbench.record.tensors import TensorState
from workbench.views.explore.memory_timeline import Timeline
from workbench.views.explore.scene import Scene

Of = TypeVar("Of")


@dataclass(frozen=True, slots=True)
class Alive:
    nbytes: int
    role: str
    name: str
    tensor: TensorState
    op: Op | None
    """The call that made it."""
    event: int | None


@dataclass(frozen=True, slots=True)
class NodeShare:
    node: Node
    allocated: int
    """By its forward call."""
    gradients: int
    saved: int
    freed: int | None
    """When the last of what it saved was freed."""
    released: int | None = None
    """When it let go of what it saved, which others may still hold."""


@dataclass(frozen=True, slots=True)
class Share(Generic[Of]):
    of: Of
    allocated: int
    at_peak: int
    saved: int
    """Alive when the saved activations were at their most."""
    event: int | None
    parameters: int = 0
    optimizer_state: int = 0
    """Both are as they were at the latest step."""


@dataclass(frozen=True, slots=True)
class Checkpoint:
    module: Module
    saves: int
    event: int | None


class Shares:
    def __init__(self, scene: Scene, timeline: Timeline) -> None:
        self._scene, self._timeline = scene, timeline
        self._recording = scene.recording
        self._most_saved = max(timeline.points, key=lambda point: point.saved_activations).moment
        self._modules_of = functools.cache(_modules_of)

    @functools.cached_property
    def _makers(self) -> dict[int, int | None]:
        """By block. A gradient goes by the forward call of the node that sent it."""
        return {
            key: (node and node.op_id) or (block.op_id if block.was_made else None)
            for key, block in self._timeline.blocks.items()
            for node in [self._scene.nodes.get(block.node or 0)]
        }

    def event_of(self, any_id: int | None) -> int | None:
        """What the panels can select for a call or a node."""
        event = self._scene.event_of(any_id) if any_id else None
        return event if event in self._scene.nodes or event in self._recording.ops else None

    def at_peak(self, most: int | None = None) -> Iterator[Alive]:
        peak = self._timeline.peak.moment
        for block, role in self._timeline.alive_at(peak)[:most]:
            op = self._recording.all_ops.get(block.op_id or 0) if block.was_made else None
            event = self.event_of(block.node or block.op_id)
            yield Alive(block.nbytes, role.value, self._name(block, op), block.tensor, op, event)

    def _name(self, block: Block, op: Op | None) -> str:
        if block.parameter and (parameter := self._names.get(block.parameter.storage)):
            return f"state of {parameter}"
        named = self._names.get(block.tensor.storage)
        if named:
            return named
        if node := self._scene.node(block.node or 0):
            leaf = self._names.get(node.leaf.storage) if node.leaf else None
            return f"{leaf}.grad" if leaf else f"from {node.name}{naming.in_module(node.op)}"
        if op and op.optimizer:
            return f"{op.optimizer}.step, {naming.op_name(op)}"
        return self._scene.name(block.tensor, block.born + 1) or (naming.op_name(op) if op else "")

    @functools.cached_property
    def _names(self) -> dict[int, str]:
        names = reversed(self._recording.names)
        # A model that has been freed has no name, but its rows have its parameters' paths.
        parameters = (each for model in self._recording.models for each in model.parameters)
        paths = {each.tensor.storage: dotted(each.path, each.attribute) for each in parameters}
        variables = {n.tensor.storage: n.name for n in self._recording.names[::-1]}
        owners = {b.parameter.storage for b in self._timeline.blocks.values() if b.parameter}
        loose = {storage: variables[storage] for storage in owners & variables.keys()}
        named = {n.tensor.storage: n.name for n in names if n.in_module or n.gradient_of}
        return loose | paths | named

    @functools.cached_property
    def _by_node(self) -> tuple[Counter[int], Counter[int], dict[int, Saving]]:
        allocated, gradients = Counter[int](), Counter[int]()
        for block in self._timeline.blocks.values():
            if block.node:
                gradients[block.node] += block.nbytes
            elif block.was_made and block.op_id:
                allocated[self._scene.event_of(block.op_id)] += block.nbytes
        return allocated, gradients, {saving.node: saving for saving in self._timeline.savings}

    def of_node(self, node_id: int) -> NodeShare | None:
        allocated, gradients, savings = self._by_node
        node = self._scene.node(node_id)
        if node is None or not any(node_id in each for each in self._by_node):
            return None
        keys = savings[node_id].blocks if node_id in savings else ()
        blocks = [b for b in map(self._timeline.blocks.get, keys) if b and b.role is Role.OTHER]
        ends = [block.freed for block in blocks if block.freed]
        freed = max(ends) if ends and len(ends) == len(blocks) else None
        saved = sum(block.nbytes for block in blocks)
        released = savings[node_id].until if node_id in savings else None
        return NodeShare(node, allocated[node_id], gradients[node_id], saved, freed, released)

    def fate_of(self, share: NodeShare) -> str:
        """Of what a node saved."""
        if share.freed:
            return f"freed {self.when(share.freed)}"
        if share.released:
            return f"released {self.when(share.released)}, though something else held on to some"
        return "not yet released"

    def by_node(self) -> Iterator[NodeShare]:
        return filter(None, map(self.of_node, self._scene.nodes))

    def when(self, moment: int) -> str:
        """Of a moment at which memory was found to be freed."""
        if op := self._recording.ops.get(moment):
            return f"before {op.place}"
        marks = self._timeline.log.marks
        index = bisect_right(marks, moment, key=lambda mark: mark.moment)
        backward = self._scene.pass_at(moment)
        if index and marks[index - 1].phase == "backward" and backward:
            return f"in backward at {backward.place}"
        return f"after backward at {backward.place}" if backward else "after its last use"

    def by_module(self) -> list[Share[Module]]:
        """Each includes the modules that it calls."""
        return self._rolled_up(
            lambda op_id: [(module, module) for module in self._modules_around(op_id)],
            self._user_of,
        )

    def _user_of(self, block: Block) -> int | None:
        """A parameter and its optimizer's state go by the latest call in a module that took it."""
        tensor = block.tensor if block.role is Role.PARAMETER else block.parameter
        ids = self._recording.consumers.get(tensor.storage, ()) if tensor else ()
        return next((i for i in reversed(ids) if self._recording.sites[i].inside), None)

    def by_line(self) -> list[Share[Place]]:
        def line_of(op_id: int) -> list[tuple[Hashable, Place]]:
            place = self._recording.all_ops[op_id].place
            place = place and place.most_telling
            return [((place.file, place.line), place)] if place else []

        return self._rolled_up(line_of, lambda _block: None)

    def _modules_around(self, op_id: int | None) -> list[Module]:
        site = self._recording.sites.get(op_id or 0)
        return self._modules_of(site.inside) if site else []

    def _rolled_up(
        self,
        sharers_of: Callable[[int], list[tuple[Hashable, Of]]],
        user_of: Callable[[Block], int | None],
    ) -> list[Share[Of]]:
        sums: dict[Hashable, list[int]] = defaultdict(lambda: [0] * 5)
        latest: dict[Hashable, tuple[int, Of, int]] = {}
        for own, key, op_id in self._by_site(user_of):
            for name, sharer in sharers_of(op_id):
                sums[name] = list(map(add, sums[name], own))
                if name not in latest or latest[name][0] < key:
                    latest[name] = key, sharer, op_id
        shares = [
            Share(sharer, allocated, peak, kept, self.event_of(op_id), parameters, state)
            for name, (_, sharer, op_id) in latest.items()
            for allocated, peak, kept, parameters, state in [sums[name]]
        ]
        return sorted(shares, key=lambda share: (-share.at_peak, -share.allocated))

    def _by_site(self, user_of: Callable[[Block], int | None]) -> list[tuple[list[int], int, int]]:
        """For each stack: its sums, its latest block, and the call that that block goes by."""
        timeline, sites = self._timeline, self._recording.sites
        at_peak = {block.born for block, _ in timeline.alive_at(timeline.peak.moment)}
        saved = {b.born for b, role in timeline.alive_at(self._most_saved) if role is Role.SAVED}
        last_step = max((mark.moment for mark in timeline.log.marks), default=0)
        found: dict[Site, tuple[list[int], int, int]] = {}
        for key, block in timeline.blocks.items():
            maker, size, role = self._makers[key], block.nbytes, block.role
            op_id = (role is not Role.OTHER and user_of(block)) or maker or 0
            if (site := sites.get(op_id)) is None:
                continue
            sums = found[site][0] if site in found else [0] * 5
            found[site] = sums, key, op_id
            sums[0] += size * (op_id == maker)
            sums[1] += size * (key in at_peak)
            sums[2] += size * (key in saved)
            if role is not Role.OTHER and (block.freed or END_OF_TIME) > last_step:
                sums[3] += size * (role is Role.PARAMETER)
                sums[4] += size * (role is Role.OPTIMIZER)
        return list(found.values())

    def checkpoints(self) -> list[Checkpoint]:
        """What only a module's own nodes keep, less the inputs that it would have to keep."""
        timeline, moment = self._timeline, self._most_saved
        savers: dict[int, list[Saving]] = defaultdict(list)
        for saving in timeline.savings_at(moment):
            for key in saving.blocks:
                savers[key].append(saving)
        op_ids = [s.op_id for own in savers.values() for s in own if s.op_id]
        released = min((s.until or END_OF_TIME for own in savers.values() for s in own), default=0)
        gains = Counter[Module]()
        events: dict[Module, int | None] = {}
        for key, block in timeline.blocks.items():
            if block.role is not Role.OTHER or block.born > moment:
                continue
            made_in = set(self._modules_around(self._makers[key]))
            if key in savers:
                for module in made_in.intersection(
                    *(self._modules_around(s.op_id) for s in savers[key])
                ):
                    gains[module] += block.nbytes
                    events[module] = self.event_of(block.op_id)
            elif op_ids and (block.freed or END_OF_TIME) < released:
                consumers = self._recording.consumers.get(block.tensor.storage, ())
                inside = {
                    m
                    for op_id in consumers
                    if op_ids[0] <= op_id <= moment
                    for m in self._modules_around(op_id)
                }
                gains.subtract(dict.fromkeys(inside - made_in, block.nbytes))
        return [
            Checkpoint(module, saves, events[module])
            for module, saves in gains.most_common()
            if saves > 0 and module.path
        ]


def _modules_of(call: ModuleCall | None) -> list[Module]:
    """Innermost first."""
    modules = []
    while call is not None:
        modules.append(call.module)
        call = call.caller
    return list(dict.fromkeys(modules))


def devices_of(log: MemoryLog) -> list[str]:
    """Accelerators first."""
    devices = {block.tensor.device for block in log.blocks}
    return sorted(devices, key=lambda device: (device == "cpu", device))
