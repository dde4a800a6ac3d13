"""Finding, in a searched heap, the holders that have gained memory step after step."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from types import CodeType, FunctionType, MethodType
from typing import Any

from workbench.capture import modules
from workbench.capture.checks.turns import PASS, Turns, line_of
from workbench.capture.decode import Decoder, state_of
from workbench.capture.graph import LiveNode, parents_of
from workbench.capture.log import BackwardRecord, NodeRecord, RawCall
from workbench.capture.memory.allocations import Allocations
from workbench.capture.memory.census import Found, grouped
from workbench.capture.memory.chains import Trail, Trails
from workbench.capture.memory.heap import Heap, Step, record_of
from workbench.capture.scopes import code_of
from workbench.capture.states import RawState
from workbench.record.events import Module
from workbench.record.holders import Chain, Keeper
from workbench.record.incidents import Growth, Hook, SpentGraphs
from workbench.record.memory import Role
from workbench.record.source import Place

LEAST_STEPS, LEAST_BYTES, LEAST_IN_NOTEBOOK = 8, 500_000, 50_000_000
_LEAST_PER_STEP, _LEAST_SPENT_NODES = 4096, 2000
ROOT_MARK = "workbench.root"
_HOOK_TABLES = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")


class RootMark:
    """Rides on the node that a backward pass started from."""

    __slots__ = ("__weakref__", "backward")

    def __init__(self, backward: BackwardRecord) -> None:
        self.backward = backward


@dataclass(eq=False)
class Pile:
    """Holds no tensor and no node."""

    stem: Chain
    keeper: Keeper
    line: Hashable
    """Of the call that was repeated most."""
    anchor: RawCall
    beats: list[tuple[int, Any]]
    """For each step, when that call ran, and a weak reference to what it made."""
    members: dict[int, tuple[int, RawState]]
    """By storage, when it was made."""
    nbytes: int
    passes: int
    """Backward passes during its growth."""
    is_in_training: bool
    savers: list[NodeRecord]
    is_recurrent: bool
    """Each step's graph builds on the last one's, or all feed one result."""
    is_sliced: bool
    """Its tensors are small views of large storages."""
    was_made: bool
    has_unused: bool
    """Its holder has other such tensors, which no call has used yet."""
    describe: partial[Growth] = field(repr=False)

    @property
    def key(self) -> Hashable:
        return self.stem, self.keeper, self.line


def piles_in(heap: Heap, allocations: Allocations, turns: Turns, collects: bool) -> Iterator[Pile]:
    trails = Trails(heap)
    for group in grouped(heap, trails, allocations):
        trail = group[0].trail
        may_leak = trail.role in (Role.OTHER, Role.SAVED) and not trail.is_bounded
        if may_leak and (pile := _pile_of(group, heap, trails, turns, collects)):
            yield pile


def _maker(found: Found) -> RawCall:
    assert found.call is not None
    return found.call


def _birth(found: Found) -> int:
    return _maker(found).id


def _pile_of(
    whole: list[Found], heap: Heap, trails: Trails, turns: Turns, collects: bool
) -> Pile | None:
    group = sorted((found for found in whole if found.call), key=_birth)
    if len(group) < LEAST_STEPS:
        return None
    stem, keeper, _ = group[0].trail.group
    lines: dict[Hashable, dict[int, Found]] = defaultdict(dict)
    sizes = Counter[Hashable]()
    for found in group:
        # Each cell is a step of the notebook's, whatever its lines.
        line = None if keeper is Keeper.NOTEBOOK else line_of(_maker(found))
        lines[line].setdefault(turns.at(_birth(found)), found)
        sizes[line] += found.nbytes
    most = max(map(len, lines.values()))
    if most < LEAST_STEPS:
        return None
    line = max((line for line in lines if len(lines[line]) >= most - 2), key=sizes.__getitem__)
    beats = list(lines[line].values())
    causes = turns.between(_birth(beats[0]), _birth(beats[-1]))
    if max(causes.values()) < LEAST_STEPS - 1:
        return None  # A loop over layers, say.
    # Whole steps, and not the first or the last, which other variables may have a part in.
    first, last = _birth(beats[1]), _birth(beats[-2])
    per_step = sum(f.nbytes for f in group if first <= _birth(f) < last) // (len(beats) - 3)
    nbytes = sum(found.nbytes for found in group)
    least = LEAST_IN_NOTEBOOK if keeper is Keeper.NOTEBOOK else LEAST_BYTES
    if per_step < _LEAST_PER_STEP or per_step * len(beats) < least:
        return None

    example = beats[len(beats) // 2]
    trail, graph = example.trail, example.trail.graph
    viewed = sum(min(heap.viewed[id(f.held.state.storage)], f.nbytes) for f in group)
    is_sliced = graph is None and viewed * 4 <= nbytes
    head = record_of(graph.head) if graph else None
    savers = [record for found in beats if (record := record_of(found.held.saver))]
    assert example.call is not None
    was_made = example.allocation is None or example.allocation.was_made
    if example.call.scope.code.in_torch_optim or heap.are_in_one_array(beats[1].held, example.held):
        return None
    is_in_training = 2 * causes[PASS] >= len(beats)
    describe = partial(
        _growth,
        example.call,
        example.held.state,
        head,
        savers,
        _hooks(),
        _methods_of(trail.owner),
        keeper=keeper,
        chain=trail.chain,
        steps=len(beats),
        is_in_training=is_in_training,
        nbytes=nbytes,
        per_step=per_step,
        was_made=was_made,
        saved_count=sum(found.trail.graph is graph for found in group) if graph else 0,
        viewed=heap.viewed[id(example.held.state.storage)] if is_sliced else None,
        cycle=trails.cycle_through(trail.start) if keeper is Keeper.CYCLE else (),
        collects=collects,
    )
    return Pile(
        stem,
        keeper,
        line,
        example.call,
        [(_birth(found), found.held.state.storage) for found in beats],
        {id(found.held.state.storage): (_birth(found), found.held.state) for found in group},
        nbytes,
        causes[PASS],
        is_in_training,
        savers,
        graph is not None and _is_recurrent(beats, graph),
        is_sliced,
        was_made,
        sum(f.call is None and f.nbytes == example.nbytes for f in whole) > 1,
        describe,
    )


def _is_recurrent(beats: list[Found], graph: Step) -> bool:
    if beats[1].trail.graph is beats[-2].trail.graph:
        head = record_of(graph.head)
        if head is None or not head.name.startswith("Add"):
            return True
    earlier, later = beats[-3].held.saver, beats[-2].held.saver
    return earlier is not None and later is not None and _leads_to(later, earlier)


def _leads_to(start: LiveNode, goal: LiveNode) -> bool:
    queue, seen = [start], {start}
    for node in queue:
        for parent in parents_of(node):
            if parent not in seen and parent._sequence_nr() >= goal._sequence_nr():
                seen.add(parent)
                queue.append(parent)
    return goal in seen


def _growth(
    call: RawCall,
    state: RawState,
    head: NodeRecord | None,
    savers: list[NodeRecord],
    hooks: list[tuple[CodeType, str]],
    methods: list[CodeType],
    decoder: Decoder,
    **facts: Any,
) -> Growth:
    return Growth(
        made=decoder.op(call),
        tensor=state_of(state),
        head=decoder.node(head) if head else None,
        has_run=has_run(savers) if savers else None,
        hooks=tuple(Hook(_first_line(code), module) for code, module in hooks),
        methods=tuple(map(_first_line, methods)),
        **facts,
    )


def has_run(savers: Sequence[NodeRecord]) -> bool:
    """A pass that keeps its graph is always watched."""
    return any(saver.run is not None for saver in savers)


def _first_line(code: CodeType) -> Place:
    return code_of(code).place_of_line(code.co_firstlineno)


def _hooks() -> list[tuple[CodeType, str]]:
    found: dict[CodeType, str] = {}
    for model in modules.outermost.modules():
        for path, module in modules.descendants(model, ""):
            for table in _HOOK_TABLES:
                for hook in list(vars(module).get(table, {}).values()):
                    if code := _code_behind(hook):
                        found.setdefault(code, str(Module(path, type(module).__name__)))
    return list(found.items())


def _code_behind(hook: Any) -> CodeType | None:
    hook = hook.func if type(hook) is partial else hook
    hook = hook.__func__ if type(hook) is MethodType else hook
    hook = hook if type(hook) is FunctionType else vars(type(hook)).get("__call__")
    return hook.__code__ if type(hook) is FunctionType else None


def _methods_of(owner: type | None) -> list[CodeType]:
    members = vars(owner).values() if owner else ()
    return [member.__code__ for member in members if type(member) is FunctionType]


def spent_graphs_in(heap: Heap) -> Iterator[tuple[Chain, int, partial[SpentGraphs]]]:
    """Graphs that are kept after their backward pass: each holder's stem, and its latest pass."""
    trails = Trails(heap)
    groups: dict[Chain, list[tuple[RootMark, Step, Trail]]] = defaultdict(list)
    for node, graph in heap.nodes.items():
        if (mark := node.metadata.get(ROOT_MARK)) is not None:
            trail = trails.to(graph)
            if not trail.is_bounded:
                groups[trail.group[0]].append((mark, graph, trail))
    for stem, group in groups.items():
        node_count = sum(graph.node_count for graph in {graph for _, graph, _ in group})
        if len(group) >= LEAST_STEPS and node_count >= _LEAST_SPENT_NODES:
            group.sort(key=lambda entry: entry[0].backward.id)
            mark, graph, trail = group[len(group) // 2]
            facts = trail.chain, len(group), node_count
            yield (
                stem,
                group[-1][0].backward.id,
                partial(_spent, facts, record_of(graph.head), mark.backward),
            )


def _spent(
    facts: tuple[Chain, int, int],
    head: NodeRecord | None,
    backward: BackwardRecord,
    decoder: Decoder,
) -> SpentGraphs:
    return SpentGraphs(*facts, decoder.node(head) if head else None, decoder.backward(backward))
