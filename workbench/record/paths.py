"""Walks over the recorded graph, in the direction that gradients flow."""

from __future__ import annotations

from collections.abc import Iterable

from workbench.record.events import Recording


def path_to(recording: Recording, roots: Iterable[int], target: int) -> list[int]:
    """The shortest chain of nodes from a root to the target."""
    came_from: dict[int, int | None] = dict.fromkeys(roots)
    queue = list(came_from)
    for node_id in queue:
        if node_id == target:
            path = [target]
            while (previous := came_from[path[-1]]) is not None:
                path.append(previous)
            return path[::-1]
        for parent in recording.outlines[node_id].parents if node_id in recording.outlines else ():
            if parent not in came_from:
                came_from[parent] = node_id
                queue.append(parent)
    return []


def reachable_from(recording: Recording, roots: Iterable[int]) -> set[int]:
    queue = list(roots)
    seen = set(queue)
    for node_id in queue:
        outline = recording.outlines.get(node_id)
        for parent in outline.parents if outline else ():
            if parent not in seen:
                seen.add(parent)
                queue.append(parent)
    return seen
