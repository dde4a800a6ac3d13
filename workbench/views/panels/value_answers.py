"""The answers that take a replay. Only a live kernel gives them, and only when it is asked."""

from __future__ import annotations

import math
from typing import Any

from workbench.checks.support.phrases import sentence
from workbench.record.recomputed import Live, Statistics
from workbench.views.attribution import heat_map
from workbench.views.explore.graphs import Graphs
from workbench.views.explore.scene import Scene
from workbench.views.panels import Answer
from workbench.views.render.figures import size_text
from workbench.views.render.wording import printable

TOPICS = ("values", "sizes", "attribution")
_MOST_OUTPUTS = 12


class ValueAnswers:
    def __init__(self, scene: Scene, graphs: Graphs, live: Live) -> None:
        self._scene, self._graphs, self._live = scene, graphs, live

    def values(self, event: int) -> Answer:
        op, rows, notes = self._scene.op(event), [], []
        if op is None:
            return {"rows": [], "notes": ["Values are computed for calls, and this is none."]}
        for role in ("output", "gradient"):
            try:
                found, doubts = self._live.statistics(op, self._scene.recording, role != "output")
            except ValueError as problem:
                notes.append(_sentence(problem))
                continue
            notes += doubts
            for index, each in enumerate(found[:_MOST_OUTPUTS]):
                rows.append(_row(f"{role} {index}" if found[1:] else role, each))
        return {"rows": rows, "notes": list(map(printable, dict.fromkeys(notes)))}

    def sizes(self, index: int) -> Answer:
        """A folded group has the greatest of those in it."""
        graph, scene = self._graphs[index], self._scene
        ops = {e: op for e in graph.events if (op := scene.op(e)) and not op.is_in_backward}
        calls = [op for op in dict.fromkeys(ops.values()) if op.outputs]
        try:
            found = self._live.gradient_norms(calls, scene.recording) if calls else ({}, [])
        except ValueError as problem:
            found = {}, [_sentence(problem)]
        norms, notes = found
        plain = [norm for norm in norms.values() if 0 < norm < math.inf]
        least, most = min(plain, default=1.0), max(plain, default=1.0)

        def shade(norm: float) -> tuple[float, str]:
            """From 0 to 1 on a logarithmic scale; -1 is zero, and 2 is not finite."""
            if not 0 < norm < math.inf:
                return -1 if norm == 0 else 2, size_text(norm)
            span = math.log(most) - math.log(least)
            return (math.log(norm) - math.log(least)) / span if span else 1, size_text(norm)

        # Of a call's several nodes, only the last gets the gradient of its result.
        events = {scene.event_of(key): shade(norm) for key, norm in norms.items()}
        groups: dict[int, Any] = {}
        for event, own in events.items():
            for group in (
                graph.tree.around(graph.position[event]) if event in graph.position else ()
            ):
                groups[group.id] = max(groups.get(group.id, own), own)
        scale = [size_text(least), size_text(most)] if plain else None
        return {
            "events": events,
            "groups": groups,
            "range": scale,
            "notes": [*map(printable, notes)],
        }

    def attribution(self, index: int) -> Answer:
        passes = [each for each in self._graphs[index].passes if not each.is_nested]
        whole = [each for each in passes if not each.is_partial] or passes
        try:
            if not whole:
                raise ValueError("no backward pass went through the selected graph")
            rows, doubts = self._live.attribution(self._scene.recording, whole[-1].id)
        except ValueError as problem:
            return {"terms": [], "modules": [], "notes": [printable(_sentence(problem))]}
        step = self._scene.step_at(whole[-1].id)
        which = f"This is the loss at {whole[-1].place}{f', in step {step:,}' if step else ''}."
        return heat_map(rows, [which, *doubts])


def _sentence(problem: ValueError) -> str:
    return sentence(str(problem).rstrip("."))


def _row(label: str, found: Statistics | None) -> Answer:
    if found is None:
        return {"cells": [label, "none", *[""] * 5], "histogram": []}
    numbers = (f"{each:.4g}" for each in found[:4])
    shares = (f"{100 * each:.3g}%" for each in (found.zeros, found.nonfinite))
    return {"cells": [label, *numbers, *shares], "histogram": found.histogram}
