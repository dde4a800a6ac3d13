"""Logging a call that has been seen before, with few reads and no rows.

Showing a node to Python costs half of what a tiny op does, and so does making the rows. But a
function that is given the same layouts and settings again gives results of the same layouts, and
links its nodes in the same way. So one such call is read in full and becomes a template. A later
one logs only what is its own, and its rows are made if someone asks for them.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Iterator
from math import isfinite
from typing import Any

from torch import Size, Tensor, device, dtype, memory_format
from torch.nn import Parameter

from workbench.common import cpython
from workbench.common.clock import tick
from workbench.record.graph import Node
from workbench.record.log import Unwritten
from workbench.record.ops import Op
from workbench.record.tensors import TensorState
from workbench.recorder.probe import Probes
from workbench.recorder.templates import NO_INDEX, Result, Template, template_of
from workbench.torchapi import graph, tensors
from workbench.torchapi.graph import ACCUMULATE_GRAD, LiveNode
from workbench.torchapi.modes import is_in_a_transform
from workbench.torchapi.seen import SeenTensor

_DEEPEST = 2048
"""These nodes lack `graph.PARENTS`. Freeing a chain of so many takes under 0.5 MB of stack."""
_SLOTS, _MOST_BRANCHES, _MOST_TENSORS, _LONGEST_LIST, _DEEPEST_LIST = 4093, 16384, 8, 16, 2
_MOST_FLOATS = 64
"""For one argument. A schedule gives it a new value at each step."""
_SETTINGS = frozenset({type(...), dtype, device, memory_format})
_NEGATIVE_ZERO = object()
_append = deque.append


class Branch:
    """The calls that begin with the same function and arguments."""

    __slots__ = ("last", "last_key", "others", "template", "visits")

    def __init__(self) -> None:
        self.others: dict[object, Branch] = {}
        self.last_key: object = self.others
        self.last: Branch | None = None
        self.template: Template | None = None
        self.visits = 0


class Repeat(Unwritten):
    """One call. It stands in the log for its op, and for its nodes."""

    __slots__ = (
        "_nodes",
        "_op",
        "branch",
        "first_number",
        "frame",
        "inputs",
        "later_ids",
        "node_id",
        "offset",
        "others",
        "output",
        "template",
    )
    frame: Any
    offset: int
    template: Any
    """None while the call has yet to be read in full."""
    branch: Branch | None
    """Where its template goes, if it is the one to learn from."""
    inputs: tuple[SeenTensor, ...]
    output: SeenTensor | None
    others: tuple[SeenTensor, ...]
    """Its outputs after the first. Most calls have none, and so need no tuple of their own."""
    node_id: int
    later_ids: tuple[int, ...]
    """Those of its nodes after the first."""
    first_number: int
    """The sequence number that its first node has."""
    _op: Op | None
    _nodes: list[Node] | None

    def op(self) -> Op:
        """It has no outputs until the call has returned."""
        if self._op is not None:
            return self._op
        template, given = self.template, []
        for seen in self.inputs:
            given.append(seen.state())
        outputs = []
        for seen in () if self.output is None else (self.output, *self.others):
            outputs.append(seen.state())
        like, states = template.op, iter(given)
        args = _with_states(like.args, states)
        named = like.kwargs and dict(
            zip(like.kwargs, _with_states(like.kwargs.values(), states), strict=True)
        )
        facts = like.callee, like.grad_enabled, like.autocast, args, named, tuple(outputs)
        self._op = Op(self.id, self.frame, self.offset, *facts)
        return self._op

    def nodes(self) -> list[Node]:
        if self._nodes is not None:
            return self._nodes
        op, inputs = self.op(), self.inputs
        ids = (self.node_id, *self.later_ids)
        rows: list[Node] = []
        for node_id, (name, _, edges) in zip(ids, self.template.nodes, strict=True):
            links: list[int] = []
            leaves: tuple[Node, ...] = ()
            needs_hooks, depth = False, 0
            for index, slot in edges:
                if index == NO_INDEX:
                    links += (0, 0)
                elif index < len(inputs):
                    seen = inputs[index]
                    links += (seen.node_id, seen.slot)
                    leaves += () if seen.leaf is None else (seen.leaf,)
                    needs_hooks, depth = needs_hooks or seen.needs_hooks, max(depth, seen.depth)
                else:
                    own = rows[index - len(inputs)]
                    links += (own.id, slot)
                    needs_hooks, depth = needs_hooks or own.needs_hooks, max(depth, own.depth)
            rows.append(Node(node_id, name, tuple(links), op, needs_hooks, leaves, depth + 1))
        self._nodes = rows
        return rows

    def node_numbered(self, number: int) -> Node | None:
        for index, (_, later, _) in enumerate(self.template.nodes):
            if self.first_number + later == number:
                return self.nodes()[index]
        return None

    def has_a_live_result(self) -> bool:
        if self.output is not None and self.output.reference() is not None:
            return True
        for seen in self.others:  # noqa: SIM110
            if seen.reference() is not None:
                return True
        return False


def _with_states(values: Any, states: Iterator[TensorState]) -> tuple[Any, ...]:
    filled: list[Any] = []
    for value in values:
        if type(value) is TensorState:
            filled.append(next(states))
        else:
            filled.append(_with_states(value, states) if type(value) is tuple else value)
    return tuple(filled)


class Repeats:
    def __init__(self, probes: Probes) -> None:
        self._probes, self._log = probes, probes.log
        self._unseen = graph.UnseenNodes()
        self._young, self._room = self._unseen.young, 0
        self._roots: list[Branch] = [Branch(), Branch()]
        self._branches = 0
        self._seen: list[SeenTensor | None] = [None] * _SLOTS
        """By address, tensors that have an edge. Another can take one's place, so it is checked."""
        self._parameters: dict[int, SeenTensor] = {}
        """By identity. Each keeps one row, though autograd makes it a new node for each graph."""
        self.era = 1
        """It moves on when tensors may have got nodes that did not pass through here."""

    def pass_ended(self) -> None:
        """Only now are calls forgotten, so that a graph of any size has its own until its pass."""
        most = self._log.capacity // 2
        if len(self._young) > most // 2:
            self._young = self._unseen.age()
        self._room = most - len(self._young)
        self._seen = [None] * _SLOTS  # The pass has begun a new era.

    # Before the call.

    def begin(
        self, callee: Any, grad_enabled: bool, autocast: str | None, args: Any, kwargs: Any
    ) -> Repeat | None:
        """None if it cannot be a repeat. Otherwise it is one if it has a template."""
        if self._branches > _MOST_BRANCHES:
            self._roots, self._branches = [Branch(), Branch()], 0
        inputs: list[SeenTensor] = []
        branch: Any = self._next(self._roots[grad_enabled], callee)
        if autocast is not None:
            branch = self._next(branch, autocast)
        try:
            branch = self._follow(branch, args, inputs, grad_enabled, 0)
            if kwargs is not None:
                for name, value in kwargs.items():
                    if branch is None:
                        break
                    branch = self._next(self._next(branch, str), name)
                    branch = self._follow(branch, (value,), inputs, grad_enabled, 0)
        except (RuntimeError, TypeError):  # A tensor is not so plain as its type says.
            return None
        if branch is None:
            return None
        repeat = Repeat.__new__(Repeat)
        repeat.template, repeat.inputs = branch.template, tuple(inputs)
        repeat.output = repeat._op = repeat._nodes = None
        repeat.others = repeat.later_ids = ()
        # Most calls that come only once have a shape or a number that will not come again.
        repeat.branch, branch.visits = branch if branch.visits == 1 else None, branch.visits + 1
        if repeat.template is not None and repeat.template.nodes:
            for seen in inputs:
                if seen.depth >= _DEEPEST or self._room <= 0:
                    repeat.template = None
        cpython.untrack(repeat.inputs)
        cpython.untrack(repeat)
        return repeat

    def _next(self, branch: Branch, key: object) -> Branch:
        if branch.last_key is not key:
            following = branch.others.get(key)
            if following is None:
                following = branch.others[key] = Branch()
                self._branches += 1
            branch.last_key, branch.last = key, following
        return branch.last  # type: ignore[return-value]

    def _follow(
        self, branch: Any, values: Any, inputs: list[SeenTensor], has_edges: bool, depth: int
    ) -> Branch | None:
        """None if one of the values is more than a plain tensor, a number or a setting."""
        for value in values:
            kind = type(value)
            if kind is Tensor or kind is Parameter:
                address, index = cpython.address(value), 0
                seen: Any
                # `x * x` has other nodes than `x * y`, and does not show which edge is whose.
                for seen in inputs:
                    if seen.identity == address:
                        branch = self._next(self._next(branch, Tensor), index)
                        break
                    index += 1  # noqa: SIM113
                else:
                    seen = self._look_at(value, address, has_edges)
                    if seen is None or index >= _MOST_TENSORS:
                        return None
                    branch = self._next(branch, seen.layout)
                inputs.append(seen)
            elif kind is int or kind is float or kind is bool:
                is_negative_zero = kind is float and not value and str(value) == "-0.0"
                branch = self._next(branch, kind)
                is_crowded = kind is float and len(branch.others) >= _MOST_FLOATS
                if is_crowded and value not in branch.others:
                    return None
                branch = self._next(branch, _NEGATIVE_ZERO if is_negative_zero else value)
            elif value is None or kind in _SETTINGS:
                branch = self._next(branch, value)
            elif kind is str:
                branch = self._next(self._next(branch, repr), value)
            elif kind is slice:
                bounds, count = (value.start, value.stop, value.step), len(inputs)
                branch = self._follow(self._next(branch, kind), bounds, inputs, has_edges, depth)
                if branch is None or len(inputs) > count:
                    return None
            elif kind is tuple or kind is Size or kind is list:
                if depth >= _DEEPEST_LIST or len(value) > _LONGEST_LIST:
                    return None
                branch = self._next(self._next(branch, kind), len(value))
                branch = self._follow(branch, tuple(value), inputs, has_edges, depth + 1)
                if branch is None:
                    return None
            else:
                return None
        return branch  # type: ignore[no-any-return]

    def _look_at(self, tensor: Tensor, address: int, needs_edge: bool) -> SeenTensor | None:
        if type(tensor) is Parameter and (seen := self._parameter(tensor)) is not None:
            return seen
        seen = self._seen[(address >> 4) % _SLOTS]
        is_known = seen is not None and seen.identity == address and seen.era == self.era
        if is_known and seen is not None and seen.is_still(tensor):
            return seen
        layout = tensors.layout_of(tensor)
        if needs_edge and layout.requires_grad:
            return None
        seen = SeenTensor.__new__(SeenTensor)
        seen.read(tensor, layout)
        return seen

    def _parameter(self, tensor: Tensor) -> SeenTensor | None:
        identity = cpython.identity(tensor)
        seen = self._parameters.get(identity)
        if seen is None or not seen.has_its_storage(tensor):
            return None
        if not cpython.get(tensors.REQUIRES_GRAD, tensor):
            return None
        if not seen.has_its_version(tensor):
            known, seen = seen, SeenTensor.__new__(SeenTensor)
            seen.read(tensor, tensors.layout_of(tensor))
            seen.link_to(known.leaf, 0)  # type: ignore[arg-type]
            self._parameters[identity] = seen
        return seen

    def row_of_parameter(self, tensor: Tensor) -> Node | None:
        """The row that repeats link to, and that its node therefore has to get."""
        seen = self._parameter(tensor) if type(tensor) is Parameter else None
        return None if seen is None else seen.leaf

    def read_state(self, tensor: Tensor) -> TensorState:
        """One read of a parameter serves the update that wrote it, its uses and the next update."""
        try:
            seen = self._parameter(tensor) if type(tensor) is Parameter else None
        except (RuntimeError, TypeError):
            seen = None
        return tensors.read_state(tensor) if seen is None else seen.state()

    def forget_parameters(self) -> None:
        self._parameters = {}

    # After it.

    def finish(self, repeat: Repeat, result: Any, first_number: int, count: int) -> bool:
        """Logs it, unless it has done something else than its template did."""
        template, inputs = repeat.template, repeat.inputs
        if count != template.count or type(result) is not template.result_type:
            return False
        if template.result_type is Tensor:
            repeat.output = _result_like(template.results[0], result, inputs)
            if repeat.output is None:
                return False
        elif template.result_type is float:
            if not isfinite(result):
                return False
        elif not _read_results(repeat, template.tensors_in(result)):
            return False
        log = self._log
        if template.padding:
            log.pad_for(template.padding)
        _append(log.ops, repeat)
        if template.nodes:
            self._link(repeat, first_number)
            _append(log.nodes, repeat)
        return True

    def _link(self, repeat: Repeat, first_number: int) -> None:
        template = repeat.template
        repeat.node_id, repeat.first_number = tick(), first_number
        if len(template.nodes) > 1:
            repeat.later_ids = _ticks(len(template.nodes) - 1)
        if not self._young:
            self._unseen.start()
        self._young.append(repeat)
        self._room -= 1
        self._give_edge(repeat.output, template.results[0], repeat)
        index = 1
        for seen in repeat.others:
            self._give_edge(seen, template.results[index], repeat)
            index += 1
        for seen in repeat.inputs:
            if not seen.layout.requires_grad:
                for listener in self._probes.on_constant_used:
                    listener(seen.reference, seen.nbytes)

    def _give_edge(self, seen: Any, like: Result, repeat: Repeat) -> None:
        if like.node == NO_INDEX:
            return
        depth, needs_hooks = 0, False
        for place in like.inputs:
            given = repeat.inputs[place]
            depth, needs_hooks = max(depth, given.depth), needs_hooks or given.needs_hooks
        seen.node_id = repeat.later_ids[like.node - 1] if like.node else repeat.node_id
        seen.slot, seen.needs_hooks = like.slot, needs_hooks
        seen.depth = depth + 1 + len(repeat.later_ids)
        self._keep(seen)

    def _keep(self, seen: SeenTensor) -> None:
        seen.era = self.era
        self._seen[(seen.identity >> 4) % _SLOTS] = seen

    def is_unwritten(self, repeat: Repeat, args: Any, kwargs: Any) -> bool:
        """A function in Python can write to an argument without saying so in its name."""
        index = _count_unwritten(args, repeat, 0)
        if kwargs is not None:
            index = _count_unwritten(kwargs.values(), repeat, index)
        return index == len(repeat.inputs)

    # After a call that was read in full.

    def learn(self, repeat: Repeat, op: Op, result: Any, first_number: int, count: int) -> None:
        if (branch := repeat.branch) is not None and not is_in_a_transform():
            edges = []
            for seen in repeat.inputs:
                edges.append((seen.node_id, seen.slot))
            branch.template = template_of(op, result, edges, first_number, count)

    def note_edges(self, op: Op, args: Any, results: list[Tensor]) -> None:
        """Of the tensors that an op has just made or used, whose nodes all have rows by now."""
        if is_in_a_transform():
            self.era += 1
            return
        given = [each for each in args if type(each) is Tensor and not graph.may_be_outdated(each)]
        for tensor in (*given, *results):
            if type(tensor) is Tensor and (node := graph.grad_fn_of(tensor)) is not None:
                self._note_edge(tensor, node, tensor.output_nr)
        for node in graph.made_by(op, results):
            for parent, _ in node.next_functions:
                if type(parent) is ACCUMULATE_GRAD:
                    self._note_edge(parent.variable, parent, 0)

    def _note_edge(self, tensor: Tensor, node: LiveNode, slot: int) -> None:
        seen, row = SeenTensor.__new__(SeenTensor), graph.row_of(node)
        if row is None or type(tensor) not in tensors.PLAIN_TENSORS:
            return
        try:
            seen.read(tensor, tensors.layout_of(tensor))
        except (RuntimeError, TypeError):
            return
        seen.link_to(row, slot)
        identity = cpython.identity(tensor)
        if row.leaf is None:
            self._keep(seen)
        elif type(tensor) is Parameter and identity in self._probes.parameters:
            if len(self._parameters) > 2 * len(self._probes.parameters) + _SLOTS:
                self.forget_parameters()
            self._parameters[identity] = seen
        else:  # The probes have to hear of each node that such a leaf gets.
            seen.weak_leaf = graph.weak_leaf(node)
            self._keep(seen)


def _ticks(count: int) -> tuple[int, ...]:
    ids = tuple([tick() for _ in range(count)])
    cpython.untrack(ids)
    return ids


def _count_unwritten(values: Any, repeat: Repeat, index: int) -> int:
    """Goes through the call's inputs from `index` on. `NO_INDEX` once one has been written to."""
    for value in values:
        kind = type(value)
        if index == NO_INDEX:
            break
        if kind is Tensor or kind is Parameter:
            seen = repeat.inputs[index]
            is_as_expected = index == repeat.template.written or seen.has_its_version(value)
            index = index + 1 if is_as_expected else NO_INDEX
        elif kind is tuple or kind is list:
            index = _count_unwritten(value, repeat, index)
    return index


def _read_results(repeat: Repeat, results: tuple[Any, ...]) -> bool:
    likes, outputs = repeat.template.results, []
    if len(results) != len(likes):
        return False
    for tensor, like in zip(results, likes):  # noqa: B905
        if (seen := _result_like(like, tensor, repeat.inputs)) is None:
            return False
        outputs.append(seen)
    if outputs:
        repeat.output, repeat.others = outputs[0], tuple(outputs[1:])
        cpython.untrack(repeat.others)
    return True


def _result_like(like: Result, tensor: Any, inputs: tuple[SeenTensor, ...]) -> SeenTensor | None:
    """A shape can depend on values, as that of `nonzero` does, and a dtype on torch's default."""
    layout = like.layout
    if like.is_its_input:
        seen = inputs[like.viewed]
        if seen.identity != cpython.address(tensor):
            return None
        if not like.is_written:
            return seen
        if cpython.get(tensors.BASE, tensor) is not None:  # Its base has got a new node as well.
            return None
    elif type(tensor) is not Tensor:
        return None
    if like.may_differ:
        has_its_node = like.node == NO_INDEX or type(tensor.grad_fn) is like.node_type
        if not (has_its_node and tensors.has_layout(tensor, layout)):
            return None
    elif not like.is_foreseen and (
        cpython.get(tensors.DTYPE, tensor) is not layout.dtype
        or cpython.get(tensors.SHAPE, tensor) != layout.size
    ):
        return None
    seen = SeenTensor.__new__(SeenTensor)
    if like.viewed == NO_INDEX:
        seen.place(tensor, layout, like.offset, like.version, like.nbytes)
        return seen
    seen.read(tensor, layout)
    viewed = inputs[like.viewed]
    return seen if seen.reference is viewed.reference else None
