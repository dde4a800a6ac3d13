"""Autocast casts a weight once in a block. In torch 2.10, a cast under `no_grad` has no graph."""

from __future__ import annotations

import functools
from bisect import bisect_left
from collections import defaultdict
from itertools import takewhile

from workbench.record.graph import Node
from workbench.record.ops import Op
from workbench.record.recording import Recording
from workbench.record.tensors import TensorState

CACHES_A_CAST = "casts the weight with gradients off, and autocast keeps that for the later call"
_USES_READ = 256


class CachedCasts:
    def __init__(self, recording: Recording) -> None:
        self._recording = recording

    def without_a_graph(self, op: Op, weight: TensorState) -> Op | None:
        """The call that cast a weight with gradients off, if this op was given that cast."""
        is_cast = weight.dtype == "float32" and any(t.dtype == op.autocast for t in op.outputs)
        if not (is_cast and weight.requires_grad and op.grad_enabled):
            return None
        ids = self._recording.consumers.get(weight.storage, ())
        end = bisect_left(ids, op.id)
        uses = (self._recording.ops[key] for key in reversed(ids[max(end - _USES_READ, 0) : end]))
        in_the_block = takewhile(lambda use: use.autocast, uses)
        casts = [use for use in in_the_block if not use.grad_enabled and weight in use.inputs]
        return casts[-1] if casts and not self._may_lead_to(op, weight) else None

    def _may_lead_to(self, op: Op, weight: TensorState) -> bool:
        """By its own nodes, or by those of a cast that an earlier op made."""
        nodes, own = self._recording.nodes, self._nodes_by_op[op.id]
        if not own:
            return any(each.requires_grad for each in op.outputs)
        parents = [nodes.get(key) for node in own for key in node.parents if key]
        casts = [each for each in parents if each and each.name.startswith("ToCopy")]
        parents += [nodes.get(key) for node in casts for key in node.parents if key]
        return any(not n or (n.leaf and n.leaf.identity == weight.identity) for n in parents)

    @functools.cached_property
    def _nodes_by_op(self) -> dict[int | None, list[Node]]:
        found = defaultdict(list)
        for node in self._recording.nodes.values():
            found[node.op_id].append(node)
        return found
