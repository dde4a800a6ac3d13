"""`Trace.to_dot` and `make_dot`."""

from __future__ import annotations

from workbench import tracing
from workbench.explore.folding import MOST_BOXES, MOST_BOXES_IN_DOT, Folding
from workbench.explore.graphs import Graphs
from workbench.explore.live_picture import Options, live_picture
from workbench.explore.picture import picture_of
from workbench.explore.scene import Scene
from workbench.ledger import Diagnosis
from workbench.render.dot import Drawing, picture_dot

__all__ = ["Options", "live_dot", "trace_dot"]


def trace_dot(subject: Diagnosis) -> Drawing:
    scene = Scene(subject.recording, next(iter(subject.findings), None))
    graphs = Graphs(scene)
    graph = (
        graphs[graphs.foremost]
        if scene.badges and graphs.foremost is not None
        else graphs.everything()
    )
    folding = Folding(graph)
    opened = folding.at_first(MOST_BOXES_IN_DOT, unrolled=len(graph.events) <= MOST_BOXES)
    return picture_dot(picture_of(folding, opened, in_detail=True))


def live_dot(outputs: object, params: object, options: Options) -> Drawing:
    from workbench.capture.live_graph import read_live_graph

    live = read_live_graph(outputs, params, options.show_attrs)
    findings = tracing.notebook.findings if tracing.notebook else []
    return picture_dot(live_picture(live, next(iter(findings), None), options))
