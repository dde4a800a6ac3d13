"""Telling which parameters a bug has reached."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from workbench.record import naming
from workbench.record.events import END_OF_TIME, Recording
from workbench.record.paths import reachable_from
from workbench.record.tensors import TensorState

_NAMES_SHOWN = 4


def leaves_under(recording: Recording, roots: Iterable[int], since: int = 0) -> list[TensorState]:
    """Nearest the loss first. With `since`, not those that a pass from then on is known to miss."""
    outlines = recording.outlines
    ids = [key for key in reachable_from(recording, roots) if key in outlines]
    leaves = [key for key in sorted(ids, reverse=True) if outlines[key].is_leaf]
    ran = [key for key in leaves if (outlines[key].run_id or 0) > since] if since else leaves
    return [leaf for key in ran or leaves if (leaf := recording.nodes[key].leaf)]


def names_of(recording: Recording, tensors: Sequence[TensorState]) -> str:
    shown = tensors[: _NAMES_SHOWN + 1]
    return listed([naming.tensor_name(recording, t, END_OF_TIME) for t in shown], len(tensors))


def listed(names: list[str], count: int = 0) -> str:
    """`count` is how many there are, if more than were named."""
    count = count or len(names)
    if count > _NAMES_SHOWN + 1:
        names = [*names[:_NAMES_SHOWN], f"{count - _NAMES_SHOWN:,} more"]
    return " and ".join(filter(None, (", ".join(names[:-1]), *names[-1:])))
