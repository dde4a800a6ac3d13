"""The two ways in which a custom Function whose result has a graph still cuts off a weight."""

from __future__ import annotations

import ast
from collections.abc import Iterator, Sequence

from workbench.analysis import history, op_facts
from workbench.analysis.dataflow import Cut, CutReason, Dataflow, value_inputs
from workbench.analysis.paths import leaves_under, reachable_from
from workbench.analysis.syntax import block_around, function_at, own_nodes, place_of
from workbench.record.graph import Backward, Node
from workbench.record.ops import CHECKPOINT, Op
from workbench.record.tensors import TensorState

_MOST_FOLLOWED = 8
"""Each takes a walk back over the step."""


def cuts_by_functions(
    flow: Dataflow, passes: Sequence[Backward], weights: Sequence[TensorState]
) -> list[Cut]:
    """What leaves weights with no gradient in the passes that `flow` ends in. Bit i is weight i."""
    recording = flow.recording
    bits = {recording.as_used(each).key: 1 << index for index, each in enumerate(weights)}
    roots = [root for backward in passes for root in backward.roots]
    nodes = list(filter(None, map(recording.nodes.get, sorted(reachable_from(recording, roots)))))
    fed, found = set(roots), []
    for node in reversed(nodes):
        unfed = _unfed_parents(node) if node.id in fed else list(node.parents)
        fed.update(parent for parent in node.parents if parent not in unfed)
        if unfed and node.op and node.id in fed:
            found.append((node.op, unfed))
    in_graph = {node.leaf.key for node in nodes if node.leaf}
    reached = {node.leaf.key for node in nodes if node.leaf and node.id in fed}
    cuts = []
    for op, parents in found:
        lost = {leaf.key for leaf in leaves_under(recording, parents)} - reached
        if blocked := sum(bits.get(key, 0) for key in lost):
            cuts.append(Cut(_at_its_return(op), CutReason.NONE_RETURNED, blocked, None, True))
    # A Function that runs a pass of its own gives such weights their gradient that way.
    if not any(each.is_nested for each in recording.backwards.values()):
        cuts += _past_apply(flow, {key: bit for key, bit in bits.items() if key not in in_graph})
    return cuts


def _is_the_programs(apply: Op) -> bool:
    is_torchs = apply.name == CHECKPOINT or op_facts.PASSES_GRADIENTS_ON[apply.name]
    return apply.definition is not None and not is_torchs


def _unfed_parents(node: Node) -> list[int]:
    if not (node.op and _is_the_programs(node.op) and node.run and node.run.sent):
        return []
    pairs = list(zip(node.parents, node.run.sent, strict=False))
    fed = {parent for parent, sent in pairs if sent is not None}
    return [parent for parent, _ in pairs if parent and parent not in fed]


def _at_its_return(apply: Op) -> Op:
    """The op, moved to the `return` of its `backward`, if that has only one."""
    place = apply.definition
    forward = function_at(place) if place else None
    methods = block_around(place, forward) if place and forward else []
    own = (each for each in methods if getattr(each, "name", "") == "backward")
    returns = [node for method in own for node in own_nodes(method) if isinstance(node, ast.Return)]
    return apply.moved_to(place_of(place, returns[0])) if place and len(returns) == 1 else apply


def _past_apply(flow: Dataflow, bits: dict[tuple[int, int], int]) -> Iterator[Cut]:
    """A `forward` that takes a weight or its result from a module, a list or a closure."""
    recording, followed = flow.recording, 0

    def bits_of(tensor: TensorState) -> int:
        return bits.get(tensor.key, 0)

    surviving = flow.cuts(bits_of)[1] if bits else 0
    for op in flow.ops() if surviving else ():
        taken = [tensor for tensor in value_inputs(op) if tensor.requires_grad]
        apply = history.function_around(recording, op) if taken else None
        if not (apply and _is_the_programs(apply)):
            continue
        used = sum(set(map(bits_of, taken)))
        direct = {each.storage for each in apply.given if isinstance(each, TensorState)}
        results = [t for t in taken if not (bits_of(t) or t.storage in direct)]
        if results and not op.grad_enabled and followed < _MOST_FOLLOWED:
            followed += 1
            used |= Dataflow(recording, results, op.id).cuts(bits_of)[1]
        if used & surviving:
            yield Cut(apply, CutReason.NO_ARGUMENT, used & surviving, None, True)
