"""A census in words, for a finding and for `%workbench memory` alike."""

from __future__ import annotations

from collections.abc import Sequence

from workbench.record.findings import Table
from workbench.record.holders import Census, Holder, Keeper
from workbench.record.sizes import bytes_text

_WORTH_NAMING = (Keeper.NOTEBOOK, Keeper.CYCLE, Keeper.HOOK, Keeper.OUTSIDE)


def holders_table(holders: Sequence[Holder], most: int) -> Table:
    rows = [
        (bytes_text(h.nbytes), f"{h.count:,}", h.chain, _purpose(h), str(h.made or ""))
        for h in holders[:most]
    ]
    if rest := holders[most:]:
        nbytes, count = sum(h.nbytes for h in rest), sum(h.count for h in rest)
        rows.append((bytes_text(nbytes), f"{count:,}", f"({len(rest):,} more)", "", ""))
    return Table(("bytes", "storages", "held by", "as", "made at"), tuple(rows))


def _purpose(holder: Holder) -> str:
    words = [holder.role.value] * (holder.role.name != "OTHER")
    return ", ".join(words + [f"kept by {holder.keeper.value}"] * (holder.keeper in _WORTH_NAMING))


def unattributed_note(census: Census, device: str) -> str | None:
    figures = census.allocators.get(device)
    if figures is None:
        return None
    rest = figures.allocated - sum(holder.nbytes for holder in census.on(device))
    return (
        f"Its allocator has handed out {bytes_text(figures.allocated)}, of which "
        f"{bytes_text(max(rest, 0))} is in no tensor that was found, and keeps "
        f"{bytes_text(figures.reserved - figures.allocated)} more in reserve."
    )
