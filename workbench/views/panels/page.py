"""The panels as one HTML file that needs no kernel and no network."""

from __future__ import annotations

import base64
import gzip
import html
import string
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any

from workbench.common.collector import without_gc
from workbench.record.findings import Finding
from workbench.record.recording import Recording
from workbench.record.stored import Diagnosis, Ranks
from workbench.store.privacy import scrubbed_json, scrubber
from workbench.views.explore.graphs import Graph
from workbench.views.panels import Answer, assets
from workbench.views.panels.explorer import Explorer, key_of, rank_choices
from workbench.views.panels.still import still_html
from workbench.views.render.graphviz_process import one_process
from workbench.views.render.html import finding_html, summary_html
from workbench.views.render.wording import heading, printable

MOST_NODES, MOST_VIEWS, MOST_RANKS = 3000, 150, 8
_MOST_LAYERS, _MOST_REPEATS = 200, 50
Question = Sequence[Any]


@without_gc
@one_process()
def page_html(
    recording: Recording, findings: Sequence[Finding], summary: str, ranks: Ranks | None = None
) -> str:
    finding = findings[0] if findings else None
    explorer = _explorer(
        ranks.subject_of(ranks.first) if ranks else Diagnosis([*findings], recording)
    )
    answers = Answers(explorer).gathered()
    others = _answers_of_other_ranks(ranks, findings) if ranks else {}
    if ranks:
        answers["start"] |= rank_choices(ranks, [ranks.first, *map(int, others)])
    title = f"{heading(finding)}: {finding.message}" if finding else summary
    has_figures = any(
        answer.get("figure") or answer.get("figures")
        for own in (answers, *others.values())
        for answer in own.values()
    )
    scrub = scrubber()
    return string.Template(assets.static_text("page.html")).substitute(
        title=html.escape(printable(scrub(title))),
        styles=assets.styles(),
        findings="\n".join(scrub(finding_html(each)) for each in findings) or summary_html(summary),
        still=still_html(explorer, scrub),
        answers=packed(scrubbed_json(answers | {"ranks": others}, scrub)),
        plotly=packed(assets.plotly_script()) if has_figures else "",
        script=assets.script("page.js"),
    )


def _explorer(subject: Diagnosis) -> Explorer:
    return Explorer(subject.recording, *subject.findings, one_life_per_storage=True)


def _answers_of_other_ranks(
    ranks: Ranks, findings: Sequence[Finding]
) -> dict[str, dict[str, Answer]]:
    """First come those with a finding of their own."""
    wanted = [ranks.first, *(rank for each in findings for rank in each.ranks[:1]), *ranks.kinds]
    return {
        str(rank): Answers(_explorer(ranks.subject_of(rank))).gathered()
        for rank in list(dict.fromkeys(wanted))[1:MOST_RANKS]
    }


def packed(text: str) -> str:
    """Base64 also keeps the user's text from ever being read as markup."""
    return base64.b64encode(gzip.compress(text.encode(), 4, mtime=0)).decode()


class Answers:
    """Asks what a reader could, nearest the finding first, up to the page's limits."""

    def __init__(self, explorer: Explorer) -> None:
        self._explorer = explorer
        self.answers: dict[str, Answer] = {}
        self._views_left, self._nodes_left = MOST_VIEWS, MOST_NODES

    def gathered(self) -> dict[str, Answer]:
        start = self.ask(["start"])
        graphs = [start["graph"], *(entry["graph"] for entry in start["graphs"])]
        events = [start["event"], *self._explorer.scene.badges]
        for entry in start["runs"]:
            run = [] if entry["run"] == start["run"] else [entry["run"]]
            events += self.gradients(run) + self.memory(run)
        self.nodes(events)
        for graph in dict.fromkeys(graph for graph in graphs if graph is not None):
            if self._views_left > 0 and self._nodes_left > 0:
                self._graph(graph)
        start["graphs"] = [
            e for e in start["graphs"] if key_of(["graph", e["graph"]]) in self.answers
        ]
        return self.answers

    def ask(self, question: Question) -> Answer:
        key = key_of(question)
        if key not in self.answers:
            self.answers[key] = self._explorer.answer(question)
        return self.answers[key]

    def gradients(self, run: list[int]) -> list[int | None]:
        """The events that its rows lead to."""
        rows = self.ask(["gradients", *run])["rows"]
        for row in range(len(rows)):
            self.ask(["reasons", row, *run])
        return [row["event"] for row in rows[:_MOST_LAYERS]]

    def memory(self, run: list[int]) -> list[int | None]:
        """The events that its tables lead to."""
        devices = range(len(self.ask(["memory", 0, *run])["devices"]))
        ledgers = [self.ask(["memory", device, *run]) for device in devices]
        rows = [row for ledger in ledgers for table in ledger["tables"] for row in table["rows"]]
        return [row["event"] for row in rows]

    def _graph(self, index: int) -> None:
        folding = self._explorer.folding(index)
        graph = folding.graph
        found = [entry["event"] for entry in self.ask(["search", index])["entries"]]
        units = folding.units(folding.first)
        shown = [graph.events[unit.start] for unit in units if not unit.groups]
        centre = graph.position[next(iter(folding.neighbourhood), graph.events[-1])]
        nearest = sorted(graph.events, key=lambda event: abs(graph.position[event] - centre))
        events = list(dict.fromkeys([*shown, *found, *_with_few_repeats(graph, nearest)]))[
            : self._nodes_left
        ]
        self.nodes(events)
        self._nodes_left -= len(events)
        for question in _views(self._explorer, index, events):
            if self._views_left <= 0 or "problem" in self.ask(question):
                break
            self._views_left -= 1

    def nodes(self, events: Sequence[int | None]) -> None:
        """Each with its tensors' lives and layouts, and with the calls that those lead to."""
        leads: list[int | None] = []
        for event in filter(None, events):
            leads += self._node(event)
        for event in list(dict.fromkeys(filter(None, leads)))[:MOST_NODES]:
            if event not in self._explorer.scene.nodes:
                self._node(event)

    def _node(self, event: int) -> list[int | None]:
        node = self.ask(["node", event])
        for question in filter(
            None, (node["stack"], node["memory"], (node.get("repeat") or {}).get("all"))
        ):
            self.ask(question)
        leads = []
        for row in node["rows"]:
            if row.get("life"):
                leads += [happening["event"] for happening in self.ask(row["life"])["happenings"]]
            for step in self.ask(row["layouts"])["steps"] if row.get("layouts") else ():
                leads.append(step["event"])
                if step["cells"]:
                    self.ask(step["cells"])
        return leads


def _with_few_repeats(graph: Graph, events: Sequence[int]) -> Iterator[int]:
    """The steps of a long loop would fill the page, and differ in little."""
    counts, signatures = Counter[object](), graph.tree.signatures
    for event in events:
        signature = signatures[graph.position[event]]
        counts[signature] += 1
        if counts[signature] <= _MOST_REPEATS or signature[0] is None:
            yield event


def _views(explorer: Explorer, index: int, events: Sequence[int]) -> Iterator[Question]:
    """The first view, then one for each group: unfolded if it starts folded, and the reverse."""
    yield ["graph", index]
    folding = explorer.folding(index)
    graph = folding.graph
    groups = [group for unit in folding.units(folding.first) for group in unit.groups[:1]]
    groups += [graph.tree.groups[group] for group in folding.first]
    for event in events:
        groups += (
            reversed(graph.tree.around(graph.position[event])) if event in graph.position else ()
        )
    for group in dict.fromkeys(groups):
        if group.kind not in ("whole", "loop") and group.id not in folding.pinned:
            yield ["fold" if group.id in folding.first else "unfold", index, group.id]
