"""A reentrant checkpoint makes its graph in backward, and only that shows where it is cut."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable
from itertools import zip_longest
from typing import Any

from workbench.record.ops import Op


def region_of(op: Op) -> Any:
    """The run of a reentrant checkpoint that made the call, or None. A saved trace has none."""
    region = getattr(op.frame, "region", None)
    return region if region and region.is_reentrant else None


def is_recomputed(op: Op) -> bool:
    return bool((region := region_of(op)) and region.is_recomputation)


def recomputations(ops: Iterable[Op]) -> dict[Op, Op | None]:
    """By a call in such a checkpoint's forward, the same call as backward has made it again."""
    runs: dict[Any, tuple[list[Op], list[Op]]] = defaultdict(lambda: ([], []))
    for op in filter(region_of, ops):
        runs[id(region_of(op).owner), op.expression][is_recomputed(op)].append(op)
    pairs = (pair for first, again in runs.values() for pair in zip_longest(first, again))
    return {first: again for first, again in pairs if first}
