"""Memory as rows of text, for the tables in a cell and those in the panel."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

from workbench.analysis.owner_tables import owners_table, unattributed_note
from workbench.common.sizes import bytes_text
from workbench.record.findings import Table
from workbench.record.memory import Role
from workbench.record.owners import MemorySnapshot
from workbench.record.source import Place
from workbench.views.explore.captions import short_place
from workbench.views.explore.memory_shares import Alive, Checkpoint, Share
from workbench.views.explore.memory_timeline import Timeline, Usage
from workbench.views.explore.runs import steps_text
from workbench.views.explore.scene import Scene
from workbench.views.render.html import table_html
from workbench.views.render.tables import Row
from workbench.views.render.text import table_lines
from workbench.views.render.wording import printable, source_of

NO_LEDGER = (
    "The memory ledger is kept in steps that are watched closely, and the record has none that "
    "made a tensor. %workbench memory lists what holds memory now."
)
ALIVE = ("bytes", "is", "tensor", "shape", "made at")
SHARE = ("at the peak", "saved", "allocated in all")
MODULE = (*SHARE, "parameters", "optimizer state", "module")
CHECKPOINT = ("would free", "module")
USAGE = ("step", "phase", "total", *(role.value for role in Role), "unattributed", "reserved")
_OWNERS_SHOWN = 12
_PARTIAL = (
    "The heap was not searched to its end: it is too large, or another thread was running backward."
)


class Section(NamedTuple):
    title: str
    table: Table
    notes: Sequence[str] = ()


class Sheet:
    """Tables, one under another."""

    def _sections(self) -> Sequence[Section]:
        raise NotImplementedError

    def __repr__(self) -> str:
        blocks = (
            [title, *(table_lines(table) if table.rows else ()), *notes]
            for title, table, notes in self._sections()
        )
        return "\n\n".join(
            "\n".join(printable(line).rstrip() for line in b if line) for b in blocks
        )

    def _repr_html_(self) -> str:
        return "\n".join(
            table_html(table, title, notes) for title, table, notes in self._sections()
        )


class OwnersSheet(Sheet):
    def __init__(self, snapshot: MemorySnapshot) -> None:
        self._snapshot = snapshot

    def _sections(self) -> Sequence[Section]:
        snapshot, sections = self._snapshot, []
        devices = {*snapshot.allocators, *(owner.device for owner in snapshot.owners)}
        for device in sorted(devices, key=lambda device: (device == "cpu", device)):
            owners = snapshot.on(device)
            total = bytes_text(sum(owner.nbytes for owner in owners))
            notes = [note] if (note := unattributed_note(snapshot, device)) else []
            notes += [_PARTIAL] * snapshot.is_partial
            table = owners_table(owners, _OWNERS_SHOWN)
            sections.append(Section(f"{device}: {total} in tensors", table, notes))
        return sections or [Section("No tensor holds any memory.", Table((), ()))]


def alive_row(alive: Alive) -> Row:
    place = alive.op.place if alive.op else None
    made = short_place(place.most_telling) if place else ""
    return bytes_text(alive.nbytes), alive.role, alive.name, str(alive.tensor), made


def share_row(share: Share[Any]) -> Row:
    sizes = map(bytes_text, (share.at_peak, share.saved, share.allocated))
    source = [source_of(share.of)] if isinstance(share.of, Place) else []
    return *sizes, str(share.of), *source


def module_row(share: Share[Any]) -> Row:
    *sizes, name = share_row(share)
    return *sizes, bytes_text(share.parameters), bytes_text(share.optimizer_state), name


def checkpoint_row(checkpoint: Checkpoint) -> Row:
    return bytes_text(checkpoint.saves), str(checkpoint.module)


def usage_row(usage: Usage) -> Row:
    figures = ("" if n is None else bytes_text(n) for n in (usage.unattributed, usage.reserved))
    return str(usage.step), usage.phase, *map(bytes_text, (usage.total, *usage.by_role)), *figures


def peak_title(timeline: Timeline, scene: Scene) -> str:
    peak = timeline.peak
    during = {"optimizer": "the optimizer"}.get(peak.phase, peak.phase)
    when = "after" if _is_after_training(timeline, scene) else f"in {during} of"
    return f"{timeline.device}: a peak of {bytes_text(peak.total)}, {when} step {peak.step}"


def _is_after_training(timeline: Timeline, scene: Scene) -> bool:
    log = timeline.log
    rows = scene.run_at(log.start).rows
    return not log.marks and bool(rows) and rows[-1].id < log.start


def roles_table(timeline: Timeline) -> Table:
    moments = timeline.peak, timeline.points[-1]
    rows = [
        (role.value, *(bytes_text(m.by_role[i]) for m in moments)) for i, role in enumerate(Role)
    ]
    rows.append(("total", *(bytes_text(moment.total) for moment in moments)))
    for label, name in (("not attributed", "unattributed"), ("reserved", "reserved")):
        figures = [getattr(moment, name) for moment in moments]
        if figures[-1] is not None:
            rows.append((label, *("" if n is None else bytes_text(n) for n in figures)))
    return Table(("", "at the peak", "at the end"), tuple(rows))


def ledger_notes(timeline: Timeline, scene: Scene) -> list[str]:
    notes = ["The buffer has dropped the earlier steps."] * timeline.log.is_cut
    first, last = timeline.points[0].step, timeline.points[-1].step
    if (latest := scene.step_at(scene.run_at(timeline.log.start).end - 1) or 0) > last:
        steps = steps_text(first, last)
        notes.append(f"This shows {steps} of {latest:,}, the latest to be watched closely.")
    if _is_after_training(timeline, scene):
        notes.append("This began after the last step. At the full level, it shows every step.")
    if (peak := timeline.points[-1].allocator_peak) is not None:
        notes.append(f"The allocator's own peak, since it was last reset, is {bytes_text(peak)}.")
    return notes
