"""`lost-update`: each loss uses a value that was computed from a parameter only once.

That happens to `torch.cat` of two weights in `__init__`, to a distribution that is built before the
loop, and to whatever `retain_graph=True` keeps from one step to the next. Gradients arrive and the
parameter moves, but the loss never sees that. The cause is the line that computes the value. This
is a warning, from the third step. It is withdrawn if the program goes on to compute it anew, as
once in each epoch.

It also happens to every weight if the training loop is inside one `autocast` block, which casts
each weight once and keeps the result until the block ends. The cause is then the `with` line.

These draw none: a view of a parameter, a value that the program writes to, and a parameter that the
loss also uses as it is now.
"""

from __future__ import annotations

import ast
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import pairwise

from workbench.analysis import history, naming, op_facts, syntax
from workbench.analysis.gradient_history import among
from workbench.analysis.paths import leaves_under, reachable_from
from workbench.analysis.steps import StepLooks
from workbench.checks.check import Check, on
from workbench.checks.support import phrases, remedies
from workbench.record.findings import Evidence, Finding, Fix
from workbench.record.graph import Node
from workbench.record.log import Log
from workbench.record.readings import CellStart
from workbench.record.recording import Recording
from workbench.record.source import Place
from workbench.record.tensors import TensorState
from workbench.record.training import Step

KIND = "lost-update"
_ROWS_BEHIND = 20_000


@dataclass
class _Reach:
    """Where the passes of the last two steps went."""

    reused: set[int] = field(default_factory=set)
    """The nodes from before those steps that both went through."""
    fed: set[int] = field(default_factory=set)
    """The identities of the leaves that were reached by newer nodes alone."""
    given: set[tuple[int, int]] = field(default_factory=set)
    """The keys of the tensors that those newer nodes' ops were given."""

    def may_miss_updates_of(self, step: Step) -> bool:
        """A view that is kept for good is common, and is not worth going back to where it began."""
        unfed = among([step.optimizer], set(step.applied) - self.fed) if self.reused else []
        others = self.given - {each.key for each in unfed}
        return bool({each.storage for each in unfed} - {storage for storage, _ in others})


@dataclass
class _Subject:
    """What a finding is about. Explaining fills it in."""

    leaves: set[int] = field(default_factory=set)
    is_cached_by_autocast: bool = False


class OutdatedCopy(Check):
    kind = KIND
    is_provisional = True

    def start(self) -> None:
        self._looks = StepLooks(self.log)
        self._searched, self._reach = 0, _Reach()
        """Several optimizers can step after one pass, and share what was found before it."""
        self._reported: dict[int, _Subject] = {}
        """By optimizer."""
        self._refreshing: set[int] = set()

    @on(CellStart)
    def on_cell_start(self, _row: CellStart) -> None:
        self.start()

    @on(Step)
    def on_step(self, step: Step) -> None:
        own, (steps, is_due) = step.optimizer.key, self._looks.add(step)
        key, subject = (self, own), self._reported.get(own)
        if subject and subject.is_cached_by_autocast:  # A new block in each epoch is no repair.
            self.findings.report(key, None)
            return
        if own in self._refreshing or not (is_due or subject):
            return
        if self._searched != self.log.backwards[-1].id:
            self._searched, self._reach = self.log.backwards[-1].id, _reach_of(self.log, steps)
        if subject and not subject.leaves.isdisjoint(self._reach.fed):
            self._refreshing.add(own)
            self.findings.withdraw(key)
        elif self._reach.may_miss_updates_of(step):
            subject, reused = subject or _Subject(), self._reach.reused
            explain = partial(_explain, step, steps[0], reused, subject)
            if self.findings.report(key, explain, min(reused) - _ROWS_BEHIND):
                self._reported[own] = subject


def _reach_of(log: Log, steps: Sequence[int]) -> _Reach:
    recent = Recording(node_rows=[n for n in log.nodes_since(steps[0]) if n.id > steps[0]])
    older, nodes = [], list[Node]()
    for start, end in pairwise(steps):
        passes = (b for b in list(log.backwards) if start < b.id < end and b.finished)
        reached = reachable_from(recent, [root for each in passes for root in each.roots])
        older.append({key for key in reached if 0 < key < steps[0] and key not in recent.nodes})
        nodes += filter(None, map(recent.nodes.get, reached))
    reused = set.intersection(*older)
    given = {each.key for node in nodes for each in node.inputs} if reused else set()
    return _Reach(reused, {node.leaf.identity for node in nodes if node.leaf}, given)


def _is_autocasts(node: Node) -> bool:
    """It is the cast of a leaf that an op made for itself."""
    is_a_cast, op = node.name.startswith("ToCopy") and node.leaves, node.op
    return bool(is_a_cast and op and op.autocast and not op_facts.CONVERTS[op.name])


def _explain(
    step: Step, since: int, reused: set[int], subject: _Subject, recording: Recording
) -> Finding | None:
    nodes = recording.nodes
    old = {key: nodes[key] for key in sorted(reused) if key < since and key in nodes}
    roots = [root for b in recording.backwards.values() if b.id > since for root in b.roots]
    reached = [nodes[key] for key in reachable_from(recording, roots, old) if key in nodes]
    fresh = sorted((n for n in reached if n.id > since and not n.is_leaf), key=lambda n: -n.id)
    fed = {node.leaf.storage for node in reached if node.leaf}
    given = {each.storage for node in fresh for each in node.inputs}
    # A straight-through estimator can keep one graph, and refresh its values through `.data`.
    later = (op for op in recording.ops.values() if op.id > since and not op.optimizer)
    writes = [each for op in later for each in history.written_by(op)]
    written, assigned = {t.storage for t in writes}, {t.identity for t in writes if t.requires_grad}
    outdated: dict[Node, set[int]] = {}
    for node in old.values():
        made = {each.storage for each in node.outputs} if node.op else given
        is_refreshed = made & written or any(each.identity in assigned for each in node.outputs)
        if (is_cached := _is_autocasts(node)) or not is_refreshed:
            # A view shares the parameter's memory, and so has its updates.
            current = fed if is_cached else fed | given
            leaves = leaves_under(recording, [node.id])
            outdated[node] = {leaf.identity for leaf in leaves if leaf.storage not in current}
    cached = {leaf for node in filter(_is_autocasts, outdated) for leaf in outdated[node]}
    for node, own in outdated.items():
        identities = cached if _is_autocasts(node) else own
        if parameters := among([step.optimizer], identities.intersection(step.applied)):
            subject.leaves, subject.is_cached_by_autocast = identities, _is_autocasts(node)
            if _is_autocasts(node):
                return _cached_by_autocast(recording, step, node, parameters)
            user = next((each for each in fresh if node.id in each.parents), None)
            return _computed_once(recording, step, node, user, parameters)
    return None


def _computed_once(
    recording: Recording, step: Step, kept: Node, user: Node | None, parameters: list[TensorState]
) -> Finding:
    storages = {each.storage for each in parameters}
    behind = map(recording.nodes.get, sorted(reachable_from(recording, [kept.id])))
    takers = (n for n in behind if n and not storages.isdisjoint(t.storage for t in n.inputs))
    first = next((n for n in takers if n.op and n.op.new_storages), kept)
    evidence = [
        Evidence("computed", first.place, f"{naming.node_in_module(first)}, once", True, first.id)
    ]
    if str(kept.place) != str(first.place):
        evidence.append(
            Evidence("kept", kept.place, "its result outlives the steps", event=kept.id)
        )
    evidence.append(phrases.line("stepped", step.place, "which leaves that result as it was"))
    if user:
        evidence.append(Evidence("used", user.place, "takes the old result", event=user.id))
    particular = remedies.for_a_bypassed_hook(user, kept) if user else None
    particular = particular or remedies.for_a_rebound_leaf(recording, first.op, parameters)
    fix = Fix(
        "Compute it anew in each step, with all that leads from it to the loss: inside `forward` "
        "or the loop. No `retain_graph=True` is needed for it then.",
        first.place,
    )
    return Finding(
        KIND,
        f"the loss does not see the updates of {phrases.names_of(recording, parameters)}, since "
        "it uses a value from before them",
        evidence=tuple(evidence),
        fix=particular or fix,
        notes=() if first.op else ("That value was computed before recording began.",),
        severity="warning",
        certain=first.op is not None,
        parameters=tuple(parameters),
    )


def _cached_by_autocast(
    recording: Recording, step: Step, cast: Node, parameters: list[TensorState]
) -> Finding:
    block = next(_autocast_blocks_around(step), None)
    return Finding(
        KIND,
        f"the loss does not see the updates of {phrases.names_of(recording, parameters)}, since "
        "autocast keeps their first cast",
        evidence=(
            *([Evidence("autocast", block, "stays on from step to step", True)] if block else ()),
            Evidence("cast", cast.place, "once, in the block's first step", event=cast.id),
            phrases.line("stepped", step.place, "inside the same block", is_cause=not block),
        ),
        fix=Fix(
            "Put `autocast` around only the forward pass and the loss, inside the loop. Or give it "
            "`cache_enabled=False`.",
            block or step.place,
        ),
        severity="warning",
        parameters=tuple(parameters),
    )


def _autocast_blocks_around(step: Step) -> Iterator[Place]:
    """Outermost first, since only that one's end drops the casts. A decorator counts too."""
    for frame in (each for each in step.stack if each.is_user):
        call = syntax.expression_at(frame)
        scope = call and syntax.scope_around(frame, call)
        around = list(syntax.ancestors_of(frame, call)) if call else []
        for node in reversed(around[: around.index(scope) + 1] if scope in around else []):
            items = [item.context_expr for item in getattr(node, "items", ())]
            for each in (*getattr(node, "decorator_list", ()), *items):
                if isinstance(each, ast.Call) and syntax.callee_of(each) == "autocast":
                    yield syntax.place_of(frame, each)
