"""Questions about the latest rows that are cheap enough to ask at every step."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable
from itertools import islice
from typing import TypeVar

from msgspec.structs import replace

from workbench.analysis.op_facts import PASSES_GRADIENTS_ON, SCALE_NODES, SUM_NODES, UNINITIALISED
from workbench.common.backoff import Backoff
from workbench.common.clock import tick
from workbench.record.graph import Backward
from workbench.record.log import Log
from workbench.record.ops import Op
from workbench.record.training import Optimizer, Step

LEAST_OF_THE_HIGHEST_RATE = 1e-9
"""A rate counts as 0 within this share of its highest. A decay to 0 can end a little below it."""
_PASSES_READ, _NODES_READ, _ROWS_BEFORE_A_PASS = 4, 64, 16
_STEPS_KEPT, _MOST_OPTIMIZERS = 3, 20_000
_CLOSE_STEPS_DUE = (2, 5)
"""A spot check lasts for two steps, and the watch of a new line for at least five."""
T = TypeVar("T")


def passes_since(log: Log, moment: int, optimizer: Optimizer | None = None) -> list[Backward]:
    """The last few outermost passes that finished, earliest first.

    With an optimizer, not those that ask only for other tensors' gradients, as an attack does,
    unless there are no others.
    """
    passes: list[Backward] = []
    for backward in reversed(log.backwards):
        if backward.id < moment or len(passes) == _PASSES_READ:
            break
        if backward.finished and not backward.is_nested and _may_train(backward, optimizer):
            passes.insert(0, backward)
    return passes or (passes_since(log, moment) if optimizer else [])


def _may_train(backward: Backward, optimizer: Optimizer | None) -> bool:
    if not (optimizer and backward.is_partial and (inputs := backward.inputs)):
        return True
    asked = {each.identity for each in inputs}
    return any(each.identity in asked for each in optimizer.parameters)


def adds_a_constant(log: Log, backward: Backward) -> bool:
    """Whether a sum at the end of the loss has a term with no graph, or one that is a leaf."""
    wanted, count = set(backward.roots), 0
    for node in log.newest_nodes():
        if node.id in wanted:
            wanted.remove(node.id)
            if SUM_NODES[node.name] and 0 in node.parents:
                return True
            is_linear = SUM_NODES[node.name] or SCALE_NODES[node.name]
            if is_linear and any(math.prod(n.outputs[0].shape or ()) == 1 for n in node.leaves):
                return True
            is_passed_on = node.op is not None and PASSES_GRADIENTS_ON[node.op.name]
            if (count := count + 1) < _NODES_READ and (is_linear or is_passed_on):
                wanted.update(set(node.parents) - {0, *(leaf.id for leaf in node.leaves)})
        if not wanted:
            break
    return False


def is_a_warm_up(log: Log, backward: Backward) -> bool:
    """`make_graphed_callables` runs passes from uninitialised gradients, and discards them."""
    call = backward.op
    if not (call and call.name == "grad" and call.frame.library_file):
        return False
    made = (op for op in log.ops_since(call.id - _ROWS_BEFORE_A_PASS) if UNINITIALISED[op.name])
    unwritten = {op.outputs[0] for op in made if op.outputs and op.frame.library_file}
    return not unwritten.isdisjoint(backward.starting_gradients)


def is_a_scaling(op: Op) -> bool:
    """`ShardedGradScaler` also casts the product, which is none."""
    return op.frame.in_scaler and "mul" in op.name and any(t.requires_grad for t in op.outputs)


def scaling_of(log: Log, backward: Backward) -> Op | None:
    """The product by which a `GradScaler` scaled the loss."""
    wanted = set(backward.roots)
    for node in islice(log.newest_nodes(), _NODES_READ):
        if node.id in wanted:
            wanted.remove(node.id)
            if node.op and is_a_scaling(node.op):
                return node.op
            if SUM_NODES[node.name] or SCALE_NODES[node.name]:
                wanted.update(filter(None, node.parents))
        if not wanted:
            break
    return None


class LiveOptimizers(dict[int, Optimizer]):
    """By key. Give it each row of an optimizer."""

    def add(self, row: Optimizer) -> bool:
        """False if it has been freed."""
        if row.groups:
            self[row.key] = row
        else:
            self.pop(row.key, None)
        return bool(row.groups)

    def held(self) -> set[int]:
        """The identities of all their parameters."""
        return {parameter.identity for row in self.values() for parameter in row.parameters}


class StepLooks:
    """When to go through an optimizer's last two steps, for what a loop does at each one.

    That is at its 3rd, 4th, 8th... step, and in each close watch, whose rows are already made.
    """

    def __init__(self, log: Log) -> None:
        self._log, self._backoff = log, Backoff(_STEPS_KEPT)
        self._steps: dict[Hashable, tuple[list[int], int]] = {}
        """By optimizer, the ids of its latest, and how many in a row were watched closely."""

    def add(self, step: Step) -> tuple[list[int], bool]:
        """The ids of the steps before, between and after those two, and whether a look is due."""
        return self.add_turn(step.optimizer.key, step.id)

    def add_turn(self, key: Hashable, moment: int) -> tuple[list[int], bool]:
        """The same for anything else that a loop does once in each turn."""
        if len(self._steps) > _MOST_OPTIMIZERS:
            self._steps.clear()
        passes = self._log.backwards
        ids, close = self._steps.get(key, ([], 0))
        ids = [*ids[1 - _STEPS_KEPT :], moment]
        close = close + 1 if passes and passes[-1].has_hooks else 0
        self._steps[key] = ids, close
        is_due = self._backoff.is_due(key) or close in _CLOSE_STEPS_DUE
        return ids, is_due and len(ids) == _STEPS_KEPT and bool(passes)


class WholeSteps:
    """Makes one step of those that hooks take inside a pass, with an optimizer for each parameter.

    A parameter that gets no gradient never has its hook run. So the whole step is also of the
    optimizers that were built by the same call, and it comes once the pass has been measured.
    """

    def __init__(self) -> None:
        self.optimizers = LiveOptimizers()
        self._in_pass: list[Step] = []

    def add(self, step: Step) -> bool:
        """False if it is not whole, and so is kept for `of_pass`."""
        if step.optimizer.key not in self.optimizers:
            self.optimizers.add(step.optimizer)
        if step.frame.in_backward:
            self._in_pass.append(step)
        return not step.frame.in_backward

    def of_pass(self, backward: Backward) -> list[Step]:
        if not (self._in_pass and backward.has_ended) or backward.is_nested:
            return []
        steps, self._in_pass = _by_builder(self._in_pass, lambda step: step.optimizer), []
        alike = _by_builder(self.optimizers.values(), lambda optimizer: optimizer)
        wholes = []
        for builder, own in steps.items() if backward.finished else ():
            rows = alike.get(builder) or [own[0].optimizer]
            optimizer = replace(rows[0], groups=tuple(g for row in rows for g in row.groups))
            applied = tuple(leaf for step in own for leaf in step.applied)
            wholes.append(replace(own[-1], id=tick(), optimizer=optimizer, applied=applied))
        return wholes


def _by_builder(rows: Iterable[T], optimizer_of: Callable[[T], Optimizer]) -> dict[object, list[T]]:
    groups: dict[object, list[T]] = defaultdict(list)
    for row in rows:
        built = optimizer_of(row).built
        groups[(built.user_frame, optimizer_of(row).type_name) if built else None].append(row)
    return groups
