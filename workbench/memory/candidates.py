"""Finding, in a searched heap, the owners that have gained memory in many iterations.

An iteration starts with a backward pass, a call of an outermost module, or a cell, since a loop
need not have an optimizer. Findings call it a step.
"""

from __future__ import annotations

from array import array
from bisect import bisect_left
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterator
from dataclasses import dataclass
from functools import partial
from types import CodeType, FunctionType, MethodType
from typing import Any

from workbench.common.clock import tick
from workbench.memory.allocations import Allocations
from workbench.memory.chains import Ownership, OwnershipResolver
from workbench.memory.heap import Heap, Hop
from workbench.memory.snapshot import OwnedStorage, group_by_owner
from workbench.record.frames import Module
from workbench.record.graph import Backward
from workbench.record.memory import Role
from workbench.record.ops import Op
from workbench.record.owners import (
    LEAST_BYTES,
    LEAST_ITERATIONS,
    LEAST_NOTEBOOK_BYTES,
    KeptGraphs,
    MemoryGrowth,
    ModuleHook,
    OwnerKind,
    ReferenceChain,
)
from workbench.record.tensors import TensorState
from workbench.torchapi import module_calls, modules
from workbench.torchapi.frames import code_of
from workbench.torchapi.graph import LiveNode, parents_of, row_of, sequence_nr

BACKWARD, CELL, INNER_BACKWARD = -1, -2, -3
"""What started an iteration. For a call of a module, the cause is that module's id instead."""
_MOST_KEPT = 8192
_LEAST_BYTES_PER_ITERATION, _LEAST_KEPT_NODES = 4096, 2000
BACKWARD_ROOT = "workbench.root"


class IterationCounter:
    def __init__(self) -> None:
        self.count = 0
        self._moments, self._causes = array("q"), array("q")

    def add(self, cause: int) -> None:
        self.count += 1
        self._moments.append(tick())
        self._causes.append(cause)
        if len(self._moments) > _MOST_KEPT:
            del self._moments[: _MOST_KEPT // 2], self._causes[: _MOST_KEPT // 2]

    def at(self, moment: int) -> int:
        """An index that is equal within one iteration. Moments that are too old all give 0."""
        return bisect_left(self._moments, moment)

    def between(self, start: int, end: int) -> Counter[int]:
        """How many iterations each cause started."""
        return Counter(self._causes[self.at(start) : self.at(end)])


def repeat_key(op: Op) -> Hashable:
    """Equal for ops from the same line and module, so a loop over layers gives different keys."""
    frame: Any = op.frame
    code, spot = frame.user_frame(op.offset)
    return code.fingerprint, spot, op.name, frame.called_module


class BackwardRoot:
    """Stored in the metadata of the node that a backward pass started from."""

    __slots__ = ("__weakref__", "backward")

    def __init__(self, backward: Backward) -> None:
        self.backward = backward


@dataclass(eq=False)
class LeakCandidate:
    """An owner that has grown. This refers to no live tensor or node, so it keeps none alive."""

    owner_chain: ReferenceChain
    line: Hashable
    """The `repeat_key` of the op that was repeated most."""
    samples: list[tuple[int, TensorState]]
    """For each iteration, when that op ran and the tensor that was kept."""
    storages: dict[int, int]
    """Every storage that the owner holds, with when it was made."""
    passes: int
    """How many backward passes ran while it grew."""
    savers: list[int]
    """The nodes that saved its tensors."""
    has_run: bool
    is_recurrent: bool
    """Each iteration's graph builds on the last one's, or all feed one result."""
    has_unused: bool
    """The owner has more tensors of this size that no op has used yet, as a dataset has."""
    growth: MemoryGrowth
    """The row to write if it proves to be a leak."""

    @property
    def key(self) -> Hashable:
        return self.owner_chain, self.growth.owner_kind, self.line

    @property
    def is_sliced(self) -> bool:
        """Its tensors are small views of large storages."""
        return self.growth.viewed is not None


def candidates_in(
    heap: Heap, allocations: Allocations, iterations: IterationCounter, gc_enabled: bool
) -> Iterator[LeakCandidate]:
    resolver = OwnershipResolver(heap)
    for group in group_by_owner(heap, resolver, allocations):
        ownership = group[0].ownership
        may_leak = ownership.role in (Role.OTHER, Role.SAVED) and not ownership.is_bounded
        if may_leak and (candidate := _candidate_of(group, heap, resolver, iterations, gc_enabled)):
            yield candidate


def _op_of(owned: OwnedStorage) -> Op:
    assert owned.op is not None
    return owned.op


def _made_at(owned: OwnedStorage) -> int:
    return _op_of(owned).id


def _candidate_of(
    whole: list[OwnedStorage],
    heap: Heap,
    resolver: OwnershipResolver,
    iterations: IterationCounter,
    gc_enabled: bool,
) -> LeakCandidate | None:
    group = sorted((owned for owned in whole if owned.op), key=_made_at)
    if len(group) < LEAST_ITERATIONS:
        return None
    owner_chain, owner_kind, _ = group[0].ownership.group
    lines: dict[Hashable, dict[int, OwnedStorage]] = defaultdict(dict)
    sizes = Counter[Hashable]()
    for owned in group:
        # The notebook keeps an output from each cell, whichever line made it.
        line = None if owner_kind is OwnerKind.NOTEBOOK else repeat_key(_op_of(owned))
        lines[line].setdefault(iterations.at(_made_at(owned)), owned)
        sizes[line] += owned.nbytes
    most = max(map(len, lines.values()))
    if most < LEAST_ITERATIONS:
        return None
    line = max((line for line in lines if len(lines[line]) >= most - 2), key=sizes.__getitem__)
    samples = list(lines[line].values())
    causes = iterations.between(_made_at(samples[0]), _made_at(samples[-1]))
    if max(causes.values()) < LEAST_ITERATIONS - 1:
        return None  # No one cause repeats, as when a loop calls many different modules.
    # The first and last iterations are left out, since other variables may own part of them.
    first, last = _made_at(samples[1]), _made_at(samples[-2])
    gained = sum(owned.nbytes for owned in group if first <= _made_at(owned) < last)
    per_iteration = gained // (len(samples) - 3)
    nbytes = sum(owned.nbytes for owned in group)
    least = LEAST_NOTEBOOK_BYTES if owner_kind is OwnerKind.NOTEBOOK else LEAST_BYTES
    if per_iteration < _LEAST_BYTES_PER_ITERATION or per_iteration * len(samples) < least:
        return None

    example = samples[len(samples) // 2]
    ownership, graph = example.ownership, example.ownership.graph
    viewed = sum(min(heap.viewed[each.state.storage], each.nbytes) for each in group)
    is_sliced = graph is None and viewed * 4 <= nbytes
    savers = [node for owned in samples if (node := row_of(owned.reached.saver))]
    # `run` can be trusted here, since a pass that retains its graph always has hooks.
    has_run = any(saver.run is not None for saver in savers)
    made = _op_of(example)
    is_optimizers = (made.frame.library_file or "").startswith("torch/optim/")
    if is_optimizers or heap.are_in_one_array(samples[1].reached, example.reached):
        return None
    growth = MemoryGrowth(
        id=tick(),
        made=made,
        tensor=example.state,
        head=row_of(graph.head) if graph else None,
        has_run=has_run if savers else None,
        hooks=_hooks(),
        methods=tuple(code_of(code).first_line() for code in _methods_of(ownership.user_class)),
        owner_kind=owner_kind,
        chain=ownership.chain,
        iterations=len(samples),
        is_in_training=2 * causes[BACKWARD] >= len(samples),
        nbytes=nbytes,
        bytes_per_iteration=per_iteration,
        was_made=example.was_made,
        saved_count=sum(owned.ownership.graph is graph for owned in group) if graph else 0,
        viewed=heap.viewed[example.state.storage] if is_sliced else None,
        cycle=resolver.cycle_through(ownership.start) if owner_kind is OwnerKind.CYCLE else (),
        gc_enabled=gc_enabled,
    )
    return LeakCandidate(
        owner_chain=owner_chain,
        line=line,
        samples=[(_made_at(each), each.state) for each in samples],
        storages={each.state.storage: _made_at(each) for each in group},
        passes=causes[BACKWARD],
        savers=[saver.id for saver in savers],
        has_run=has_run,
        is_recurrent=graph is not None and _is_recurrent(samples, graph),
        has_unused=sum(each.op is None and each.nbytes == example.nbytes for each in whole) > 1,
        growth=growth,
    )


def _is_recurrent(samples: list[OwnedStorage], graph: Hop) -> bool:
    is_one_graph = samples[1].ownership.graph is samples[-2].ownership.graph
    if is_one_graph and not type(graph.head).__name__.startswith("Add"):
        return True
    earlier, later = samples[-3].reached.saver, samples[-2].reached.saver
    return earlier is not None and later is not None and _leads_to(later, earlier)


def _leads_to(start: LiveNode, goal: LiveNode) -> bool:
    queue, seen = [start], {start}
    for node in queue:
        for parent in parents_of(node):
            if parent not in seen and sequence_nr(parent) >= sequence_nr(goal):
                seen.add(parent)
                queue.append(parent)
    return goal in seen


def _hooks() -> tuple[ModuleHook, ...]:
    hooks: dict[CodeType, str] = {}
    for model in module_calls.outermost_modules().values():
        for path, module in modules.descendants(model):
            for code in filter(None, map(_code_behind, modules.own_hooks(module))):
                hooks.setdefault(code, str(Module(path, type(module).__name__)))
    return tuple(ModuleHook(code_of(code).first_line(), module) for code, module in hooks.items())


def _code_behind(hook: Any) -> CodeType | None:
    hook = hook.func if type(hook) is partial else hook
    hook = hook.__func__ if type(hook) is MethodType else hook
    hook = hook if type(hook) is FunctionType else vars(type(hook)).get("__call__")
    return hook.__code__ if type(hook) is FunctionType else None


def _methods_of(user_class: type | None) -> list[CodeType]:
    values = vars(user_class).values() if user_class else ()
    return [value.__code__ for value in values if type(value) is FunctionType]


def kept_graphs_in(heap: Heap) -> Iterator[tuple[ReferenceChain, int, KeptGraphs]]:
    """Graphs that outlive their backward pass, with their owner and the id of its latest pass."""
    resolver = OwnershipResolver(heap)
    groups: dict[ReferenceChain, list[tuple[BackwardRoot, Hop, Ownership]]] = defaultdict(list)
    for node, graph in heap.nodes.items():
        if (mark := node.metadata.get(BACKWARD_ROOT)) is not None:
            ownership = resolver.of(graph)
            if not ownership.is_bounded:
                groups[ownership.group[0]].append((mark, graph, ownership))
    for owner_chain, group in groups.items():
        node_count = sum(graph.node_count for graph in {graph for _, graph, _ in group})
        if len(group) >= LEAST_ITERATIONS and node_count >= _LEAST_KEPT_NODES:
            group.sort(key=lambda entry: entry[0].backward.id)
            mark, graph, ownership = group[len(group) // 2]
            facts = ownership.chain, len(group), node_count
            yield (
                owner_chain,
                group[-1][0].backward.id,
                KeptGraphs(tick(), *facts, row_of(graph.head), mark.backward),
            )
