"""`memory-leak`: graphs outlive their steps, however small their tensors.

`total += loss`, or a running average of it, builds one graph on top of every step's. That is a
warning once it has grown for 12 steps, with no backward call through it. The cause is the line that
takes the last step's graph.

A total that starts anew in each epoch is bounded, and a list of losses holds host memory alone.
Those are a note, and it takes 2,000 nodes.
"""

from __future__ import annotations

from functools import partial
from itertools import islice, takewhile

from workbench.analysis import naming
from workbench.analysis.chains import longest_chain
from workbench.analysis.containers import Container
from workbench.analysis.edits import detaching
from workbench.analysis.paths import reachable_from
from workbench.checks.check import Check, on
from workbench.record.findings import Evidence, Finding, Fix
from workbench.record.graph import Backward
from workbench.record.owners import KeptGraphs, MemoryGrowth, OwnerKind, chain_text
from workbench.record.readings import CellEnd, CellStart
from workbench.record.recording import Recording

KIND = "memory-leak"
_LEAST_STEPS, _PASSES_SEARCHED, _NODES_SEARCHED = 12, 64, 100_000


class KeptAfterBackward(Check):
    kind = KIND

    def start(self) -> None:
        self._since, self._is_told = 0, False
        self._kept: list[KeptGraphs] = []

    @on(CellStart)
    def on_cell_start(self, row: CellStart) -> None:
        self._since = row.id

    @on(MemoryGrowth)
    def on_growth(self, growth: MemoryGrowth) -> None:
        self._is_told |= growth.owner_kind is OwnerKind.GRAPH

    @on(KeptGraphs)
    def on_kept_graphs(self, spent: KeptGraphs) -> None:
        self._kept.append(spent)

    @on(CellEnd)
    def on_cell_end(self, end: CellEnd) -> None:
        kept, is_told, since = self._kept, self._is_told, max(self._since, end.since)
        self._kept, self._is_told = [], False
        is_growing = not is_told and self._has_a_chain(since)
        if not (is_growing and self.findings.report((self, end.id), _explain_growth, since)):
            for spent in kept:
                self.findings.report((self, spent.id), partial(_explain, spent))

    def _has_a_chain(self, since: int) -> bool:
        """This runs after every cell, so it reads only the latest steps."""
        passes = _steps([each for each in self.log.backwards if each.id > since])
        if len(passes) < _LEAST_STEPS:
            return False
        start = passes[-_PASSES_SEARCHED] if len(passes) > _PASSES_SEARCHED else since
        latest = takewhile(lambda node: node.id > start, self.log.newest_nodes())
        nodes = list(islice(latest, _NODES_SEARCHED))
        return len(longest_chain(reversed(nodes), passes)) >= _LEAST_STEPS


def _steps(passes: list[Backward]) -> list[int]:
    """A gradient that is taken to be differentiated again is part of a forward pass."""
    return [b.id for b in passes if b.finished and not (b.is_nested or b.create_graph)]


def _explain_growth(recording: Recording) -> Finding | None:
    passes = list(recording.backwards.values())
    steps = _steps(passes)
    chain = longest_chain(recording.nodes.values(), steps)
    op = chain[len(chain) // 2].op if len(chain) >= _LEAST_STEPS else None
    if op is None or op.place is None:
        return None
    used = reachable_from(recording, [root for each in passes for root in each.roots])
    if any(node.id in used for node in chain):
        return None
    # If the line also ran well before or after this graph grew, the program starts it anew.
    runs = [run.id for run in recording.ops.values() if run.user_frame == op.user_frame] or [op.id]
    start, end = chain[0].id, chain[-1].id
    outside = sum(runs[0] < step < start or end < step < runs[-1] for step in steps)
    if outside > sum(start < step < chain[3].id for step in steps):
        return None
    held = reachable_from(recording, [chain[-1].id])
    is_spent = any(not recording.nodes[key].is_leaf for key in held & used & recording.nodes.keys())
    # A meter's method may be given plain numbers too.
    is_in_the_loop = getattr(passes[-1].place, "function", None) == op.place.function
    advice = "`.detach()` what this line carries from step to step, or compute it from `.item()`s."
    growth = max(len(held) // len(chain), 1)
    return Finding(
        KIND,
        f"a graph grows at every step, by about {growth:,} node{'s' * (growth > 1)}",
        evidence=(
            Evidence("kept", op.place, f"{naming.op_name(op)} takes the old graph", True, op.id),
            Evidence("backward", passes[-1].place, "does not go through it"),
        ),
        fix=Fix(advice, op.place, detaching.in_a_total(recording, op, is_spent and is_in_the_loop)),
        notes=(
            f"It had come to {len(held):,} nodes in {len(chain):,} steps."
            + ("" if is_spent else " If a backward call is yet to come, this is no leak."),
        ),
        severity="warning",
    )


def _explain(spent: KeptGraphs, _recording: Recording) -> Finding | None:
    op = spent.head.op if spent.head else None
    container = Container(spent.chain, [*spent.backward.stack, *(op.stack if op else ())])
    if container.is_capped():
        return None
    place = container.filled_at() or (op.place if op else None)
    return Finding(
        KIND,
        f"each step's graph, of {spent.node_count // spent.iterations:,} nodes, outlives "
        "its backward call",
        evidence=(
            Evidence("backward", spent.backward.place),
            Evidence("kept", place, is_cause=True),
            Evidence("held by", None, chain_text(spent.chain)),
        ),
        fix=Fix("Keep `.item()` or `.detach()` of the loss.", place),
        notes=(
            f"That is {spent.node_count:,} nodes in {spent.iterations:,} steps. "
            "They take host memory only, since backward has freed their saved tensors.",
        ),
        severity="note",
        certain=place is not None,
    )
