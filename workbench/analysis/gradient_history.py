"""What has happened to each `.grad` over the last few steps."""

from __future__ import annotations

from collections import defaultdict, deque
from collections.abc import Hashable, Iterable, Iterator
from dataclasses import dataclass, field
from itertools import islice

from workbench.analysis.op_facts import WATCHES_A_GRADIENT
from workbench.common.backoff import Backoff
from workbench.record.frames import OPTIMIZER_FILE, Event
from workbench.record.log import Log
from workbench.record.recording import Recording
from workbench.record.tensors import TensorState
from workbench.record.training import Clip, GradEvent, Optimizer, Step

_MOST_ROWS, _MOST_KEYS, _CROWD, _LONGEST_WAIT = 2000, 1000, 8, 256
_CLIP_FILE, _FSDP = "torch/nn/utils/clip_grad.py", "torch/distributed/fsdp/"


@dataclass(eq=False)
class Accumulation:
    """The `.grad` of leaves that all fare alike, from one clearing to the next."""

    leaves: frozenset[int]
    events: list[GradEvent | Clip] = field(default_factory=list)
    cleared: GradEvent | None = None
    """What ended it."""
    is_whole: bool = False
    """Its start is among the rows too."""

    def of(self, *actions: str, before: int | None = None) -> list[GradEvent]:
        events = (each for each in self.events if isinstance(each, GradEvent))
        return [e for e in events if e.action in actions and (before is None or e.id < before)]

    def is_used(self, or_clipped: bool = True) -> bool:
        """Anything at all was done with the gradient that a pass left."""
        fills = self.of("filled")
        others = (each for each in self.events if getattr(each, "action", None) != "filled")
        others = (each for each in others if or_clipped or not _only_clips(each))
        # An optimizer that calls a closure reads its gradients where nothing is recorded.
        return any(map(is_in_a_closure, fills)) or self._follow_a_fill(others)

    @property
    def is_applied(self) -> bool:
        return self._follow_a_fill(self.of("applied"))

    def _follow_a_fill(self, events: Iterable[GradEvent | Clip]) -> bool:
        fills = self.of("filled")
        return bool(fills) and any(each.id > fills[0].id for each in events)


def is_in_a_closure(fill: GradEvent) -> bool:
    return any(place.label == OPTIMIZER_FILE for place in fill.stack)


def _only_clips(event: GradEvent | Clip) -> bool:
    if isinstance(event, Clip):
        return not event.only_measures
    return event.frame.library_file == _CLIP_FILE


class GradientHistory:
    def __init__(self, log: Log, since: int) -> None:
        """`since` is the id of a step or a clip, which is left out."""
        rows = log.training_since(since, _MOST_ROWS)
        self.steps = {row.id: row for row in rows if isinstance(row, Step)}
        self.clips = [row for row in rows if isinstance(row, Clip)]
        events = [row for row in rows if isinstance(row, (GradEvent, Clip))]
        self.accumulations = list(_accumulations(events))

    def used_passes(self, or_clipped: bool = True) -> set[int | None]:
        """The ids of those that filled any gradient which was then used."""
        used = (each for each in self.accumulations if each.is_used(or_clipped))
        return {fill.by for each in used for fill in each.of("filled")}

    def applications(self) -> Iterator[tuple[Step, Accumulation, list[GradEvent]]]:
        """Each step with each gradient that it applied, and the events that had filled that."""
        for accumulation in self.accumulations:
            for applied in accumulation.of("applied"):
                if step := self.steps.get(applied.by or 0):
                    yield step, accumulation, accumulation.of("filled", before=applied.id)


def _accumulations(events: list[GradEvent | Clip]) -> Iterator[Accumulation]:
    """Most events are about the same few sets of leaves, so the work is by set and not by leaf."""
    by_set, sets_of, alike = defaultdict(list), defaultdict(list), defaultdict(list)
    for index, event in enumerate(events):
        by_set[event.leaves].append(index)
    indexes = list(by_set.values())
    for number, leaves in enumerate(by_set):
        for leaf in leaves:
            sets_of[leaf].append(number)
    for leaf, numbers in sets_of.items():
        alike[tuple(numbers)].append(leaf)
    for sets, members in alike.items():
        current = Accumulation(frozenset(members))
        for event in map(events.__getitem__, sorted({k for each in sets for k in indexes[each]})):
            if isinstance(event, GradEvent) and event.action == "cleared":
                current.cleared = event
                yield current
                current = Accumulation(current.leaves, is_whole=True)
            else:
                current.events.append(event)
        yield current


class Looks:
    """When to look at the history of something that repeats: at first, then ever more rarely."""

    def __init__(self, repeats: int) -> None:
        self._repeats, self._backoff = repeats, Backoff(repeats + 3, longest=_LONGEST_WAIT)
        self._moments: dict[Hashable, deque[int]] = {}
        """The key that came last is last."""
        self._in_a_crowd = Backoff(2)
        self.standing: set[Hashable] = set()
        """The keys that have a finding, and so are looked at each time."""

    def since(self, key: Hashable, moment: int) -> int | None:
        """If a look is due, the moment of that many repeats ago, or of the first."""
        if len(self._moments) > _MOST_KEYS:
            self._moments.clear()
        moments = self._moments[key] = self._moments.pop(key, deque(maxlen=self._repeats + 1))
        moments.append(moment)
        if not (self._backoff.is_due(key) or key in self.standing) or len(moments) < 3:
            return None
        # With an optimizer for each parameter, every one would go through the rows of them all.
        others = islice(reversed(self._moments.values()), _CROWD, _CROWD + 1)
        is_crowded = any(each[-1] > moments[-2] for each in others)
        return moments[0] if not is_crowded or self._in_a_crowd.is_due() else None

    def note(self, key: Hashable, is_standing: bool) -> None:
        (self.standing.add if is_standing else self.standing.discard)(key)

    def start_over(self) -> None:
        self._backoff.clear()
        self._in_a_crowd.clear()
        self._moments.clear()


def among(optimizers: Iterable[Optimizer], identities: Iterable[int]) -> list[TensorState]:
    """Those of their parameters that have these identities."""
    wanted = set(identities)
    held = {p.identity: p for row in optimizers for p in row.parameters if p.identity in wanted}
    return list(held.values())


def clear_between(
    recording: Recording, start: int, end: int, leaves: Iterable[TensorState]
) -> GradEvent | None:
    identities = {each.identity for each in leaves}
    clears = (e for e in recording.grad_events if e.action == "cleared" and start < e.id < end)
    return next((each for each in clears if not identities.isdisjoint(each.leaves)), None)


def is_watched(recording: Recording) -> bool:
    """A hook may be what a backward call was made for."""
    hooks = (op for op in recording.ops.values() if WATCHES_A_GRADIENT[op.name])
    leaves = (node for node in recording.nodes.values() if node.is_leaf)
    return not all(map(is_fsdps, hooks)) or any(node.needs_hooks for node in leaves)


def is_fsdps(event: Event) -> bool:
    """Its hooks gather the weights again, and it fills a shard's gradient by assigning it."""
    return (event.frame.library_file or "").startswith(_FSDP)
