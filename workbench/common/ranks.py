"""Which process of a distributed job this is. It asks no peer, and imports no torch."""

from __future__ import annotations

import os
import sys
from pathlib import Path
from typing import NamedTuple

PLACEHOLDER = "{rank}"


class Rank(NamedTuple):
    number: int
    of: int


_last_seen: Rank | None = None
"""Programs destroy their process group before anything is saved."""
_spawned_as: Rank | None = None


def current_rank() -> Rank | None:
    """None in a job of one process."""
    global _last_seen
    distributed = sys.modules.get("torch.distributed")
    if hasattr(distributed, "is_initialized") and distributed and distributed.is_initialized():
        _last_seen = Rank(distributed.get_rank(), distributed.get_world_size())
    for rank in (_last_seen, _from_the_launcher(), _spawned_as):
        if rank and rank.of > 1:
            return rank
    return None


def note_spawning(rank: Rank) -> None:
    """This process is one of those that `mp.spawn` has started."""
    global _last_seen, _spawned_as
    _last_seen, _spawned_as = None, rank


def _from_the_launcher() -> Rank | None:
    try:
        return Rank(int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"]))
    except (KeyError, ValueError):
        return None


def own_path(path: str | os.PathLike[str]) -> Path:
    """Where this rank writes, so that no two write to one file."""
    rank, path = current_rank(), Path(path)
    number = rank.number if rank else 0
    if PLACEHOLDER in str(path) or not number or (path.exists() and not path.is_file()):
        return filled_in(path, number)
    return path.with_name(f"{path.stem}.rank{number}{path.suffix}")


def filled_in(path: str | os.PathLike[str], number: int) -> Path:
    return Path(os.fspath(path).replace(PLACEHOLDER, str(number)))
