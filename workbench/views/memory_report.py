"""`Trace.memory`: the ledger as data that displays as tables."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence

from workbench.common.sizes import bytes_text
from workbench.record.findings import Table
from workbench.record.frames import Module
from workbench.record.recording import Recording
from workbench.record.source import Place
from workbench.views.explore.memory_shares import (
    Alive,
    Checkpoint,
    NodeShare,
    Share,
    Shares,
    devices_of,
)
from workbench.views.explore.memory_timeline import Timeline, Usage
from workbench.views.explore.scene import Scene
from workbench.views.render import memory_tables as tables
from workbench.views.render.memory_tables import Section, Sheet
from workbench.views.render.tables import Listing, Row

_LARGEST_SHOWN = 5


class DeviceMemory(Sheet):
    def __init__(self, scene: Scene, device: str) -> None:
        log, self._scene = scene.recording.memory, scene
        self._timeline = Timeline(log, device, scene.step_at(log.start))
        self._shares = Shares(scene, self._timeline)

    @property
    def peak(self) -> Usage:
        return self._timeline.peak

    @property
    def timeline(self) -> list[Usage]:
        return Listing(self._timeline.points, tables.USAGE, tables.usage_row)

    @property
    def at_peak(self) -> list[Alive]:
        """Largest first."""
        return Listing(self._shares.at_peak(), tables.ALIVE, tables.alive_row)

    @property
    def by_node(self) -> list[NodeShare]:
        def row(share: NodeShare) -> Row:
            sizes = map(bytes_text, (share.allocated, share.gradients, share.saved))
            fate = self._shares.fate_of(share).removeprefix("freed ") if share.saved else ""
            return share.node.name, str(share.node.place or ""), *sizes, fate

        headings = ("node", "at", "allocated", "gradients", "saved", "freed")
        return Listing(self._shares.by_node(), headings, row)

    @property
    def by_module(self) -> list[Share[Module]]:
        return Listing(self._shares.by_module(), tables.MODULE, tables.module_row)

    @property
    def by_line(self) -> list[Share[Place]]:
        return Listing(self._shares.by_line(), (*tables.SHARE, "at", "source"), tables.share_row)

    @property
    def checkpoints(self) -> list[Checkpoint]:
        """The modules that would free the most if they were checkpointed."""
        return Listing(self._shares.checkpoints(), tables.CHECKPOINT, tables.checkpoint_row)

    def _sections(self) -> Sequence[Section]:
        timeline = self._timeline
        largest = tuple(map(tables.alive_row, self._shares.at_peak(_LARGEST_SHOWN)))
        return [
            Section(
                tables.peak_title(timeline, self._scene),
                tables.roles_table(timeline),
                tables.ledger_notes(timeline, self._scene),
            ),
            Section("Largest at the peak", Table(tables.ALIVE, largest)),
        ]


class Memory(Sheet, Mapping[str, DeviceMemory]):
    def __init__(self, recording: Recording) -> None:
        scene = Scene(recording)
        self._devices = {
            device: DeviceMemory(scene, device) for device in devices_of(recording.memory)
        }

    def __getitem__(self, device: str) -> DeviceMemory:
        if str(device) not in self._devices:
            known = ", ".join(self._devices)
            raise KeyError(
                f"no memory was recorded on {device}"
                + (f", only on {known}" if known else f". {tables.NO_LEDGER}")
            )
        return self._devices[str(device)]

    def __iter__(self) -> Iterator[str]:
        return iter(self._devices)

    def __len__(self) -> int:
        return len(self._devices)

    def _sections(self) -> Sequence[Section]:
        sections = [section for own in self._devices.values() for section in own._sections()]
        return sections or [Section("", Table((), ()), [tables.NO_LEDGER])]
