"""What the Memory panel shows, and the Node panel's line about memory."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable
from itertools import islice
from typing import Any

from workbench.common.sizes import bytes_text
from workbench.views.explore import captions
from workbench.views.explore.memory_shares import Shares, devices_of
from workbench.views.explore.memory_timeline import Timeline
from workbench.views.explore.scene import Scene
from workbench.views.panels import Answer
from workbench.views.render import memory_tables as tables
from workbench.views.render.memory_figure import memory_figure, thinned
from workbench.views.render.tables import Row
from workbench.views.render.wording import printable

_ROWS_SHOWN = 50
_OF_OTHER_RUNS = "The ledger has the latest steps to be watched closely, and none is of this run."


class MemoryAnswers:
    """Of one run."""

    def __init__(self, scene: Scene, run: int) -> None:
        self._scene, self._run = scene, scene.runs[run]

    @functools.cached_property
    def _devices(self) -> list[tuple[Timeline, Shares]]:
        log = self._run.part_of(self._scene.recording.memory)
        first = self._scene.step_at(log.start)
        timelines = (Timeline(log, device, first) for device in devices_of(log))
        return [(timeline, Shares(self._scene, timeline)) for timeline in timelines]

    def memory(self, index: int) -> Answer:
        if not self._devices:
            note = _OF_OTHER_RUNS if self._scene.recording.memory.blocks else tables.NO_LEDGER
            return {"figure": None, "devices": [], "tables": [], "notes": [note]}
        timeline, shares = self._devices[min(index, len(self._devices) - 1)]
        points = thinned(timeline.points)
        events = [shares.event_of(point.event) for point in points]
        listed = (
            _table(
                "Alive at the peak", tables.ALIVE, shares.at_peak(_ROWS_SHOWN), tables.alive_row
            ),
            _table(
                "If checkpointed", tables.CHECKPOINT, shares.checkpoints(), tables.checkpoint_row
            ),
            _table("By module", tables.MODULE, shares.by_module(), tables.module_row),
            _table("By line", (*tables.SHARE, "at", "source"), shares.by_line(), tables.share_row),
        )
        return {
            "devices": [each.device for each, _ in self._devices],
            "title": tables.peak_title(timeline, self._scene),
            "figure": memory_figure(points, [self._caption(event) for event in events]),
            "moments": [point.moment for point in points],
            "events": events,
            "tables": [table for table in listed if table["rows"]],
            "notes": tables.ledger_notes(timeline, self._scene),
        }

    def _caption(self, event: int | None) -> str:
        if event is None:
            return ""
        place = captions.place_of(self._scene.op(event))
        return captions.title_of(self._scene, event) + (f" at {place}" if place else "")

    def of_node(self, event: int) -> Answer:
        """Asked apart from the rest of a node, since it replays the whole ledger."""
        sentences = []
        for timeline, shares in self._devices:
            if share := shares.of_node(event):
                parts = []
                if share.allocated:
                    parts.append(f"its call allocated {bytes_text(share.allocated)}")
                if share.gradients:
                    parts.append(f"its gradients took {bytes_text(share.gradients)}")
                if share.saved:
                    saved = bytes_text(share.saved)
                    parts.append(f"it saved {saved} of activations, {shares.fate_of(share)}")
                sentences += [f"On {timeline.device}, {'; '.join(parts)}."] * bool(parts)
        return {"text": printable(" ".join(sentences))}


def _table(
    title: str, headings: Row, records: Iterable[Any], row_of: Callable[[Any], Row]
) -> Answer:
    rows = [
        {"cells": list(map(printable, row_of(record))), "event": record.event}
        for record in islice(records, _ROWS_SHOWN)
    ]
    return {"title": title, "headings": headings, "rows": rows}
