"""Why a backward pass came to a node."""

from __future__ import annotations

from dataclasses import dataclass
from itertools import pairwise

from workbench.record.events import Backward, Node, Recording
from workbench.record.paths import path_to
from workbench.record.source import Place

_PICKS = ("SelectBackward", "UnbindBackward", "IndexBackward", "SliceBackward")
_JOINS = ("StackBackward", "CatBackward", "CopySlices")
_NODES_READ_AT_EACH_END, _LINES_SHOWN = 40, 4


@dataclass(frozen=True)
class Reach:
    sentence: str
    joined_at: Place | None = None
    """Where separate results were packed into one tensor, of which backward wanted one part."""
    carried_at: Place | None = None
    """Where a graph that an earlier pass had used was taken into the new one."""


def explain_reach(recording: Recording, backward: Backward, node: Node) -> Reach:
    path = path_to(recording, backward.roots, node.id)
    earlier = [
        other
        for other in recording.backwards.values()
        if other.finished and node.id < other.id < backward.id
    ]
    if earlier and path:
        first = earlier[0]
        if joined := _join_on(recording, path):
            return Reach(
                f"Backward reaches this node because {joined} `{joined.source}` joins the graphs: "
                "one part of that tensor leads back into all of them.",
                joined_at=joined,
            )
        newer = [node_id for node_id in path if node_id > first.id]
        if newer and (carried := recording.nodes[newer[-1]].place):
            return Reach(
                f"Backward reaches this node because {carried} `{carried.source}` uses a result "
                f"from before the backward call at {first.place}, and so carries that graph in.",
                carried_at=carried,
            )
        return Reach(
            f"Backward reaches this node through a graph that was built before the earlier "
            f"backward call at {first.place}."
        )
    lines = _lines_along(recording, path[:-1], skipping=node.place)
    if not lines:
        return Reach("Backward reaches this node because it starts from that line's result.")
    return Reach(f"Backward reaches this node because its result flows on through {lines}.")


def _join_on(recording: Recording, path: list[int]) -> Place | None:
    for pick, join in pairwise(path):
        if recording.outlines[pick].name.startswith(_PICKS) and (
            recording.outlines[join].name.startswith(_JOINS)
        ):
            return recording.nodes[join].place
    return None


def _lines_along(recording: Recording, path: list[int], skipping: Place | None) -> str:
    forward = path[::-1]
    ends = dict.fromkeys(forward[:_NODES_READ_AT_EACH_END] + forward[-_NODES_READ_AT_EACH_END:])
    places = (recording.nodes[node_id].place for node_id in ends)
    lines = list(dict.fromkeys(str(place) for place in places if place))
    if len(lines) > 1 and lines[0] == str(skipping):
        del lines[0]
    if len(lines) > _LINES_SHOWN:
        lines = [*lines[: _LINES_SHOWN - 1], "...", lines[-1]]
    return " -> ".join(lines)
