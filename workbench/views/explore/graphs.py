"""Splitting a recording into its separate graphs: as a rule, one per training step.

Leaves join nothing, or a model's parameters would join every step to every other.
"""

from __future__ import annotations

import functools
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterable, Sequence
from itertools import pairwise

from workbench.record.graph import Backward
from workbench.views.explore.groups import Tree
from workbench.views.explore.scene import Scene

_CALLS_FOLLOWED, _LAYOUT_STEPS_DRAWN, _INPUTS_FOLLOWED = 20, 8, 8
_NEAR = 32


class Graph:
    """Its events are nodes other than leaves, and the calls that the finding names."""

    def __init__(
        self, scene: Scene, events: Iterable[int], call_edges: Sequence[tuple[int, int]] = ()
    ):
        self.scene = scene
        self.events = sorted(events, key=scene.moment)
        self.position = {event: index for index, event in enumerate(self.events)}
        self.call_edges = [edge for edge in call_edges if edge[0] in self.position]
        """Where data passed to or from a call that has no node."""
        self.passes: list[Backward] = [
            backward
            for backward in scene.passes
            if any(root in self.position for root in backward.roots)
        ]

    @functools.cached_property
    def tree(self) -> Tree:
        return Tree(self.scene, self.events)

    @functools.cached_property
    def ends(self) -> list[int]:
        """Where its latest backward call started, or else its last event."""
        failure = self.scene.failure
        latest = failure.backward if failure and failure.backward in self.passes else None
        roots = (latest or self.passes[-1]).roots if self.passes else self.events[-1:]
        return [root for root in roots if root in self.position]

    @functools.cached_property
    def backward_order(self) -> list[int]:
        """As watched. The engine takes the newest node first, which gives the order of the rest."""
        nodes = self.scene.nodes
        ids = [event for event in reversed(self.events) if event in nodes]
        if not self.passes:
            return ids
        watched = [node for node in ids if nodes[node].run]
        watched.sort(key=lambda node: nodes[node].run_id or 0)
        reached = self.scene.reached_by(self.passes[-1])
        return watched + [node for node in ids if node in reached and not nodes[node].run]

    @functools.cached_property
    def backward_position(self) -> dict[int, int]:
        return {event: index for index, event in enumerate(self.backward_order)}

    def sources(self, start: int, end: int) -> set[int]:
        """The positions outside a stretch that feed it. Most nodes are fed by one just before."""
        nodes, far = self.scene.nodes, self._far_edges if end - start > _NEAR else []
        first = (nodes[e] for e in self.events[start : min(end, start + _NEAR)] if e in nodes)
        found = {self.position.get(parent, -1) for node in first for parent in node.parents}
        found.update(at for _, at in far[bisect_left(far, (start,)) : bisect_left(far, (end,))])
        return {at for at in found if at >= 0 and not start <= at < end}

    @functools.cached_property
    def _far_edges(self) -> list[tuple[int, ...]]:
        """The position of a node, and that of a parent which is not just before it."""
        nodes, position = self.scene.nodes, self.position
        return [
            (at, position[parent])
            for at, event in enumerate(self.events)
            if event in nodes
            for parent in nodes[event].parents
            if parent in position and not 0 < at - position[parent] <= _NEAR
        ]

    def path_steps(self, start: int, end: int) -> Sequence[int]:
        """The steps of the path from the loss that lie in a stretch."""
        positions, steps = self._path
        return steps[bisect_left(positions, start) : bisect_left(positions, end)]

    @functools.cached_property
    def _path(self) -> tuple[list[int], list[int]]:
        path = enumerate(self.scene.path)
        pairs = sorted((self.position[event], n) for n, event in path if event in self.position)
        return [at for at, _ in pairs], [step for _, step in pairs]

    def repeats(self, event: int) -> list[int]:
        """All the events that come from its stack and have its name."""
        signature = self.tree.signatures[self.position[event]]
        return self._by_signature[signature] if signature[0] else [event]

    @functools.cached_property
    def _by_signature(self) -> dict[object, list[int]]:
        alike: dict[object, list[int]] = defaultdict(list)
        for event, signature in zip(self.events, self.tree.signatures, strict=True):
            alike[signature].append(event)
        return alike

    @functools.cached_property
    def first_user(self) -> dict[int, int]:
        """For each leaf, the first node that sends it a gradient."""
        nodes = self.scene.nodes
        return {
            parent: event
            for event in reversed(self.events)
            if event in nodes
            for parent in nodes[event].parents
            if parent in nodes and nodes[parent].is_leaf
        }


class Graphs:
    """Oldest first."""

    def __init__(self, scene: Scene) -> None:
        self._scene = scene
        self._call_edges = _call_edges(scene)
        self._members = _components(scene, self._call_edges)
        self._built: dict[int, Graph] = {}

    def __len__(self) -> int:
        return len(self._members)

    def __getitem__(self, index: int) -> Graph:
        if index not in self._built:
            self._built[index] = Graph(self._scene, self._members[index], self._call_edges)
        return self._built[index]

    def size(self, index: int) -> int:
        return len(self._members[index])

    def last_event(self, index: int) -> int:
        return self._members[index][-1]

    def last_pass(self, index: int) -> Backward | None:
        passes = reversed(self._scene.passes)
        return next((b for b in passes if index in map(self.index_of.get, b.roots)), None)

    def holding(self, event: int) -> int | None:
        """A leaf can be in many. It gets the foremost if that has it, or else the latest."""
        node = self._scene.nodes.get(event)
        if node is None or not node.is_leaf:
            return self.index_of.get(event)
        if self.foremost is not None and event in self[self.foremost].first_user:
            return self.foremost
        users = reversed(list(self._scene.nodes.values()))
        return next((self.index_of[user.id] for user in users if event in user.parents), None)

    @functools.cached_property
    def index_of(self) -> dict[int, int]:
        return {event: index for index, events in enumerate(self._members) for event in events}

    @functools.cached_property
    def foremost(self) -> int | None:
        """The finding's graph, or else the largest from the latest backward call on."""
        scene = self._scene
        if scene.culprit in self.index_of:
            return self.index_of[scene.culprit]
        latest = next((b for b in reversed(scene.passes) if not b.is_nested), None)
        roots = latest.roots if latest else ()
        candidates = {self.index_of[root] for root in roots if root in self.index_of}
        since = scene.passes[-1].id if scene.passes else 0
        candidates |= {index for index, events in enumerate(self._members) if events[-1] > since}
        return max(
            sorted(candidates or range(len(self)), reverse=True), key=self.size, default=None
        )

    def everything(self) -> Graph:
        return Graph(self._scene, self.index_of, self._call_edges)


def _call_edges(scene: Scene) -> list[tuple[int, int]]:
    focus = scene.finding.focus if scene.finding else None
    steps = [scene.event_of(step.event) for step in (focus.layouts if focus else ()) if step.event]
    if len(steps) > _LAYOUT_STEPS_DRAWN:
        steps = steps[: _LAYOUT_STEPS_DRAWN // 2] + steps[-_LAYOUT_STEPS_DRAWN // 2 :]
    failed = scene.failure.op if scene.failure else None
    chain = [*steps, failed.id] if steps and failed else steps
    call_edges = [pair for pair in pairwise(chain) if not all(e in scene.nodes for e in pair)]
    ops = [event for event in (*scene.badges, *chain) if event not in scene.nodes]
    for op_id in dict.fromkeys(ops):
        call_edges += [(source, op_id) for source in _sources(scene, op_id, ops)]
    return list(dict.fromkeys(call_edges))


def _sources(scene: Scene, op_id: int, drawn: list[int]) -> Iterable[int]:
    """The nearest events upstream of a call that are drawn."""
    op = scene.op(op_id)
    for tensor in op.inputs[:_INPUTS_FOLLOWED] if op and not op.optimizer else ():
        moment = op_id
        for _ in range(_CALLS_FOLLOWED):
            feeder = scene.feeder(tensor, moment)
            if feeder and (feeder.id in scene.nodes_of or feeder.id in drawn):
                yield scene.event_of(feeder.id)
            elif feeder and feeder.inputs:
                tensor, moment = feeder.inputs[0], feeder.id
                continue
            break


def _components(scene: Scene, call_edges: list[tuple[int, int]]) -> list[list[int]]:
    leader: dict[int, int] = {}

    def find(event: int) -> int:
        while (above := leader[event]) != event:
            leader[event] = event = leader[above]
        return event

    for node_id, node in scene.nodes.items():
        if node.leaf is None:
            own = 0
            for parent in node.parents:
                if parent in leader:
                    other = leader[parent]
                    other = other if leader[other] == other else find(other)
                    leader[other] = own = own or other
            leader[node_id] = own or node_id

    of_finding = [*scene.badges, *(event for edge in call_edges for event in edge)]
    leader.update({event: event for event in of_finding if event not in scene.nodes})
    for together in (of_finding, *(backward.roots for backward in scene.passes)):
        for one, other in pairwise(event for event in together if event in leader):
            leader[find(other)] = find(one)
    members = defaultdict(list)
    for event in sorted(leader):
        above = leader[event]
        members[above if leader[above] == above else find(above)].append(event)
    return sorted(members.values(), key=lambda events: events[-1])
