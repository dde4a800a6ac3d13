"""`memory-leak`: losses are kept with their graphs after backward.

`total += loss` keeps every step's nodes. Backward has freed what they saved, so this costs host
memory alone, and is a note. It takes 2,000 nodes.
"""

from __future__ import annotations

from workbench.record.events import Recording
from workbench.record.findings import Evidence, Finding, Fix
from workbench.record.holders import chain_text
from workbench.record.incidents import SpentGraphs
from workbench.rules.memory_leak import KIND
from workbench.rules.support.retention import Container
from workbench.rules.support.rule import Rule


def explain(_recording: Recording, spent: SpentGraphs) -> Finding | None:
    op = spent.head.op if spent.head else None
    container = Container(spent.chain, [*spent.backward.stack, *(op.stack if op else ())])
    if container.is_capped():
        return None
    place = container.filled_at() or (op.place if op else None)
    return Finding(
        KIND,
        f"each step's graph, of {spent.node_count // spent.steps:,} nodes, outlives "
        "its backward call",
        evidence=(
            Evidence("backward", spent.backward.place),
            Evidence("kept", place, is_cause=True),
            Evidence("held by", None, chain_text(spent.chain)),
        ),
        fix=Fix("Keep `.item()` or `.detach()` of the loss.", place),
        notes=(
            f"That is {spent.node_count:,} nodes in {spent.steps:,} steps. They take host memory "
            "only, since backward has freed their saved tensors.",
        ),
        severity="note",
        certain=place is not None,
    )


RULE = Rule(KIND, explain, about=SpentGraphs)
