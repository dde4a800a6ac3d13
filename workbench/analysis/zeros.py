"""Which of the nodes that sent only zeros is to blame."""

from __future__ import annotations

import heapq
import math
from collections.abc import Iterable, Mapping, Sequence

from workbench.analysis import history, op_facts, weights
from workbench.analysis.paths import reachable_from
from workbench.record.graph import Node
from workbench.record.ops import Op, tensors_in
from workbench.record.recording import Recording
from workbench.record.training import ZeroedGradient


def blamed(recording: Recording, rows: Iterable[ZeroedGradient]) -> list[ZeroedGradient]:
    """Likeliest first. A product comes last, since its zero factor may be another node's result."""
    nodes = recording.nodes
    own = [row for row in rows if row.node in nodes and _is_to_blame(row, nodes[row.node])]
    return sorted(own, key=lambda r: (op_facts.PRODUCT_NODES[nodes[r.node].name], -len(r.leaves)))


def selecting_nothing(recording: Recording, rows: Iterable[ZeroedGradient]) -> list[ZeroedGradient]:
    """Masks, indices and writes that kept no element. Often that is only up to the data."""
    names = ((row, recording.nodes[row.node].name) for row in rows if row.node in recording.nodes)
    own = (row for row, name in names if op_facts.SELECTION_NODES[name])
    return [row for row in own if not (row.is_underflow or op_facts.RECURRENT[row.name])]


def state_picked(recording: Recording, row: ZeroedGradient, zero: set[int]) -> Op | None:
    """The indexing of an RNN's last state that leaves a whole layer or direction out."""
    node = recording.nodes.get(row.node)
    rnn = node.op if node and op_facts.RUNS_A_SEQUENCE[row.name] else None
    params = list(tensors_in(rnn.argument("params"))) if rnn else []
    if rnn is None or not params:
        return None
    # An input or a first state of zeros leaves only some of a layer's weights at zero.
    size = len(params) // (rnn.outputs[1].shape or (1,))[0]
    layers = (params[start : start + size] for start in range(0, len(params), size))
    if not any(zero.issuperset(each.identity for each in layer) for layer in layers):
        return None
    uses = (use for state in rnn.outputs[1:] for use in history.uses_of(recording, state.storage))
    picks = (op for op, _ in uses if op.name == "__getitem__" and op.outputs[0].requires_grad)
    return next(picks, None)


def is_starved_by(node: Node, source: Op) -> bool:
    """Whether the zeros that began at `source` are why the node sends none."""
    name = node.name
    if op_facts.CLAMP_NODES[name] or "Softmax" in name:  # They do so for their own reasons.
        return False
    # Attention is often given a mask of zeros, which takes nothing away.
    has_a_graph = source.in_function or any(each.requires_grad for each in source.outputs)
    return has_a_graph or op_facts.PRODUCT_NODES[name]


def fork_before(receiver: int, senders: Mapping[int, Sequence[Node]]) -> Node | None:
    """The last node that all the gradients went through which came to another."""
    pending: list[tuple[int, Node]] = []
    seen = set()
    while True:
        for node in senders.get(receiver, ()):
            if node.id not in seen:
                seen.add(node.id)
                heapq.heappush(pending, (-(node.run_id or 0), node))
        node = heapq.heappop(pending)[1]
        if not pending:
            return node
        if not senders.get(receiver := node.id):  # It is one of several roots.
            return None


def first_node(recording: Recording, row: ZeroedGradient) -> Node:
    """The ReLU or the clamp whose result of zeros the row's node was given, or else that node."""
    made = (n for n in recording.nodes.values() if row.source and _is_made_by(n, row.source))
    flat = (n for n in made if op_facts.READS_ONLY_SIGNS[n.name] or op_facts.CLAMP_NODES[n.name])
    return next(flat, recording.nodes[row.node])


def _is_made_by(node: Node, source: Op) -> bool:
    """A reentrant checkpoint makes its nodes when it runs the same call again."""
    op = node.op
    if op is None or not (source.in_function and op.is_in_backward):
        return node.op_id == source.id
    return op.name == source.name and op.outputs[0].has_layout_of(source.outputs[0])


def factor_edges(node: Node) -> list[int]:
    bias = op_facts.bias_edge(node.name)
    return [edge for edge, parent in enumerate(node.parents) if parent and edge != bias]


def _is_to_blame(row: ZeroedGradient, node: Node) -> bool:
    name = node.name
    if row.is_cancelled:
        return True
    if row.is_underflow or op_facts.MOVE_NODES[name] or op_facts.SELECTION_NODES[name]:
        return False
    if op_facts.FLAT[row.name] or op_facts.RECURRENT[row.name] or op_facts.ROUNDING_NODES[name]:
        return False
    if not op_facts.PRODUCT_NODES[name] or (row.edge == 0 and _normalises_one_element(node.op)):
        return True
    # A factor that does get a gradient will move, and then the other gets one too.
    factors = factor_edges(node)
    return row.edge in factors and set(factors).isdisjoint(row.live_edges)


def _normalises_one_element(op: Op | None) -> bool:
    """Its result is its bias, however its weight moves."""
    sizes = op.argument("normalized_shape") if op else None
    return isinstance(sizes, tuple) and set(sizes) == {1}


def weighs_a_term(node: Node) -> bool:
    """It multiplies one number, such as a loss, by another."""
    sizes = [math.prod(each.shape or ()) for each in node.outputs]
    return node.name.startswith("MulBackward") and sizes == [1]


def cancels_harmlessly(recording: Recording, row: ZeroedGradient) -> bool:
    """It is only a bias, as in a difference of two scores, or a term such as `unused - unused`."""
    node = recording.nodes[row.node]
    if len(set(node.parents)) == 1 and [each.shape for each in node.outputs] == [()]:
        return True
    behind = filter(None, map(recording.nodes.get, reachable_from(recording, [node.id])))
    ops = (each.op for each in behind if each.op)
    products = (op for op in ops if op_facts.LAYERS[op.name] or op_facts.MATRIX_PRODUCTS[op.name])
    matrices = (each for op in products for each in op.inputs if len(each.shape or ()) > 1)
    return not any(each.identity in row.leaves for each in matrices)


def switches_off_a_term(recording: Recording, row: ZeroedGradient) -> bool:
    """It is a weight, a mask or a hinge, and only sums and factors lie between it and the loss."""
    node, backward = recording.nodes[row.node], recording.backwards.get(row.backward)
    first = first_node(recording, row)
    is_a_squared_hinge = first is not node and not is_a_layers_relu(recording, first)
    is_a_hinge = is_a_squared_hinge or op_facts.READS_ONLY_SIGNS[node.name]
    if not (node.name.startswith("MulBackward") or is_a_hinge):
        return False
    terms = list(backward.roots) if backward else []
    seen = set(terms)
    for each in filter(None, map(recording.nodes.get, terms)):
        parents = set(filter(None, each.parents))
        if op_facts.SUM_NODES[each.name] or (op_facts.SCALE_NODES[each.name] and len(parents) == 1):
            terms += parents - seen
            seen |= parents
    return node.id in seen


def starts_from_zeros(recording: Recording, node: Node) -> bool:
    """A layer is given zeros that were made as such, like a first state or a dummy batch."""
    if not (node.op and op_facts.LAYERS[node.op.name]):
        return False
    ops = weights.producers_of(recording, node.op.inputs[0])
    is_made_so = bool(ops and "zeros" in ops[0].name)
    return is_made_so and not any(op.writes for op in ops)


def is_a_layers_relu(recording: Recording, node: Node) -> bool:
    """And not a hinge, which is zero wherever its condition is met."""
    if not op_facts.READS_ONLY_SIGNS[node.name]:
        return False
    source = recording.nodes.get(node.parents[0])
    while source and op_facts.RESHAPE_NODES[source.name]:
        source = recording.nodes.get(source.parents[0])
    return bool(source and op_facts.PRODUCT_NODES[source.name] and "Mul" not in source.name)
