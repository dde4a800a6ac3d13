"""A recording and its finding, with the indexes that every panel needs.

An event is a node or a call, known by its id. A call that made nodes is shown as its last node.
"""

from __future__ import annotations

import functools
from bisect import bisect_left, bisect_right
from collections import defaultdict
from typing import Literal, NamedTuple

from workbench.analysis import history, naming
from workbench.analysis.parameters import dotted
from workbench.analysis.paths import path_to, reachable_from
from workbench.record.findings import Finding
from workbench.record.frames import Event, Site
from workbench.record.graph import Backward, Node
from workbench.record.ops import Op
from workbench.record.recording import Recording
from workbench.record.source import Place
from workbench.record.tensors import Footprint, TensorState
from workbench.views.explore.runs import Run, runs_of

Tone = Literal["broken", "cause", "note", "start"]


class Badge(NamedTuple):
    tone: Tone
    text: str


class Scene:
    def __init__(self, recording: Recording, finding: Finding | None = None) -> None:
        self.recording, self.nodes = recording, recording.nodes
        self.finding = finding
        self.failure = recording.failure
        self._storage_numbers: dict[int, int] = {}
        self._names: dict[object, str] = {}
        self._places: dict[object, Place | None] = {}
        self._reached: dict[int, set[int]] = {}

    @functools.cached_property
    def nodes_of(self) -> dict[int, list[int]]:
        """By op id, the ids of the nodes that it made."""
        made = defaultdict(list)
        for node in self.nodes.values():
            if node.op:
                made[node.op.id].append(node.id)
        return dict(made)

    def event_of(self, any_id: int) -> int:
        made = self.nodes_of.get(any_id)
        if made is None:
            return any_id
        # A write to a view leaves its node on the base, and then rebuilds the view's.
        return next((node for node in made if self.nodes[node].name == "CopySlices"), made[-1])

    def node(self, event: int) -> Node | None:
        return self.nodes.get(event)

    def op(self, event: int) -> Op | None:
        if node := self.node(self.event_of(event)):
            return node.op
        failed = self.failure.op if self.failure else None
        return failed if failed and failed.id == event else self.recording.ops.get(event)

    def moment(self, event: int) -> int:
        """When its forward call began. A custom Function's node is only recorded later."""
        node = self.node(event)
        return node.op.id if node and node.op else event

    def place(self, event: Event) -> Place | None:
        """As its own, but worked out once for all the turns of a loop."""
        key = event.frame, event.offset
        if key not in self._places:
            self._places[key] = event.place
        return self._places[key]

    def site(self, event: int) -> Site | None:
        return self.recording.sites.get(self.moment(event))

    @functools.cached_property
    def badges(self) -> dict[int, list[Badge]]:
        """What the finding says of each event, the gravest first."""
        badges: dict[int, list[Badge]] = defaultdict(list)
        if self.finding is None:
            return {}
        if self.finding.node:
            badges[self.finding.node.id].append(Badge("broken", "broke"))
        elif self.failure and self.failure.op:
            badges[self.failure.op.id].append(Badge("broken", "raised"))
        cause = "cause" if self.finding.certain else "likely cause"
        for item in sorted(self.finding.evidence, key=lambda item: not item.is_cause):
            if item.event is not None:
                own = badges[self.event_of(item.event)]
                if item.is_cause:
                    own.append(Badge("cause", cause if own else f"{cause}: {item.label}"))
                elif not own:
                    own.append(Badge("note", item.label))
        return {event: own for event, own in badges.items() if self.node(event) or self.op(event)}

    @property
    def culprit(self) -> int | None:
        """The broken node, or else the call to change."""
        if self.finding and self.finding.node and self.finding.node.id in self.badges:
            return self.finding.node.id
        causes = (e for e, own in self.badges.items() if any(b.tone == "cause" for b in own))
        return next(causes, next(iter(self.badges), None))

    @functools.cached_property
    def passes(self) -> list[Backward]:
        return list(self.recording.backwards.values())

    @functools.cached_property
    def path(self) -> list[int]:
        """From where backward started to the broken node."""
        if not (self.finding and self.finding.node and self.failure and self.failure.backward):
            return []
        return path_to(self.recording, self.failure.backward.roots, self.finding.node.id)

    def pass_at(self, moment: int) -> Backward | None:
        index = bisect_right(self.passes, moment, key=lambda backward: backward.id)
        return self.passes[index - 1] if index else None

    @functools.cached_property
    def runs(self) -> list[Run]:
        return runs_of(self.recording)

    @functools.cached_property
    def first_run(self) -> int:
        """The one to open on: the latest, unless the finding is about another's parameters."""
        named, numbers = self.finding.parameters if self.finding else (), range(len(self.runs))
        return next((n for n in numbers[::-1] if self.runs[n].has_measured(named)), numbers[-1])

    def run_number_at(self, moment: int) -> int:
        return bisect_right(self.runs, moment, key=lambda run: run.start) - 1

    def run_at(self, moment: int) -> Run:
        return self.runs[self.run_number_at(moment)]

    @functools.cached_property
    def _steps_by_optimizer(self) -> list[list[int]]:
        ids = defaultdict(list)
        for step in self.recording.steps:
            ids[step.optimizer.key].append(step.id)
        return list(ids.values())

    def step_at(self, moment: int) -> int | None:
        """Numbered as the gradient norms are. They are thinned, so it counts back from one."""
        rows = self.run_at(moment).rows
        if (index := bisect_right(rows, moment, key=lambda row: row.id)) == len(rows):
            return rows[-1].number if rows else None
        row = rows[index]
        if steps := self._steps_by_optimizer:
            between = max(bisect_left(ids, row.id) - bisect_right(ids, moment) for ids in steps)
        else:  # With no optimizer, each pass is a step.
            between = sum(moment <= b.id < row.id and not b.is_nested for b in self.passes) - 1
        return max(row.number - max(between, 0), 1)

    def has_run(self, node: Node) -> bool:
        if node.run is not None and node.run.sent is not None:
            return True
        whole = (b for b in self.passes if b.finished and not b.is_partial and b.id > node.id)
        return any(node.id in self.reached_by(backward) for backward in whole)

    def reached_by(self, backward: Backward) -> set[int]:
        if backward.id not in self._reached:
            self._reached[backward.id] = reachable_from(self.recording, backward.roots)
        return self._reached[backward.id]

    def name(self, tensor: TensorState, moment: int) -> str:
        made = history.producer(self.recording, tensor, moment)
        key = tensor.footprint, tensor.identity, made and made.op.id
        if key not in self._names:
            path = self._unnamed_parameters.get(tensor.footprint)
            self._names[key] = path or naming.short_name(self.recording, tensor, moment)
        return self._names[key]

    @functools.cached_property
    def _unnamed_parameters(self) -> dict[Footprint, str]:
        """A model that has been freed has no name, but its rows have its parameters' paths."""
        named = {each.tensor.storage for each in self.recording.names}
        return {
            each.tensor.footprint: dotted(each.path, each.attribute)
            for model in self.recording.models
            for each in model.parameters
            if each.tensor.storage not in named
        }

    def storage_label(self, tensor: TensorState) -> str:
        numbers = self._storage_numbers
        return f"#{numbers.setdefault(tensor.storage, len(numbers) + 1)}"

    def feeder(self, tensor: TensorState, moment: int) -> Op | None:
        """The call that gave a tensor its node: its producer, or a later write under grad mode."""
        step = history.producer(self.recording, tensor, moment)
        ids = self.recording.producers_by_layout.get(tensor.footprint, ())
        for op_id in reversed(ids[: bisect_left(ids, moment)]):
            if step and op_id <= step.op.id:
                break
            if op_id in self.nodes_of and self.recording.ops[op_id].writes:
                return self.recording.ops[op_id]
        return step.op if step else None
