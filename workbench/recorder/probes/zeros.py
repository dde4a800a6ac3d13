"""Finding the node at which a gradient turns into zeros.

That takes a look at every gradient in a pass. So it is done only where a line's last two passes
to a leaf left its gradient at zero, and ever more rarely while that stays the same.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch

from workbench.analysis import naming
from workbench.analysis.op_facts import MAY_UNDERFLOW_NODES, PICK_NODES
from workbench.analysis.zeros import fork_before, is_starved_by
from workbench.common.backoff import Backoff
from workbench.common.clock import tick
from workbench.record.graph import Backward, Node, NodeRun
from workbench.record.ops import Op
from workbench.record.training import GradientState, ZeroedGradient
from workbench.recorder.probe import LiveGradients, Probe, Probes
from workbench.recorder.probes.novelty import Novelty
from workbench.recorder.probes.zero_results import ZeroResultProbe
from workbench.recorder.values import Numbers, count_nonzero, pieces_of
from workbench.torchapi import fsdp, module_calls, modules
from workbench.torchapi.graph import LiveNode, row_of, running_node
from workbench.torchapi.modes import may_compute
from workbench.torchapi.tensors import is_readable

_MOST_LINES, _MOST_ROWS, _MOST_FOLLOWED, _MOST_TURNS = 256, 64, 256, 32
_MOSTLY = 0.5


class _Run(NamedTuple):
    node: Node
    got: list[Numbers | None]
    sent: list[Numbers | None]
    """For each, how many of its elements are not zero. None if there is none to read."""
    kept: Numbers | None
    """For a cast to float16, the share of the gradient's size that did not round to zero."""


@dataclass
class _Line:
    """One backward call. The models of an ensemble take turns at it."""

    passes: int = 0
    zeros: dict[int, int] = field(default_factory=dict)
    """The leaves that it has lately left at zero, each with the number of that pass."""
    looks_until: int = 0
    casts_to_float16: bool = False


class ZeroProbe(Probe):
    writes = (ZeroedGradient,)

    def __init__(self, probes: Probes) -> None:
        super().__init__(probes)
        self._lines: dict[Hashable, _Line] = defaultdict(_Line)
        self._same, self._any, self._in_float16 = Backoff(3), Backoff(32), Backoff(4)
        self._results = probes.get(ZeroResultProbe)
        self._is_on = False
        self.backward_ended(None)

    def cell_started(self) -> None:
        for backoff in (self._same, self._any, self._in_float16):
            backoff.clear()

    def backward_started(self, backward: Backward, roots: list[LiveNode], outputs: Any) -> None:
        if backward.is_nested:
            if self._is_on and (outer := row_of(running_node())):
                self._inner_roots.setdefault(outer.id, []).extend(backward.roots)
                self._outer_nodes[backward.id] = outer
        elif backward.has_hooks and self.probes.is_close:
            line = self._lines[key := backward.user_frame]
            self._is_on = line.passes < line.looks_until
            self._is_on |= line.casts_to_float16 and self._in_float16.is_due(key)

    def backward_ended(self, backward: Backward | None) -> None:
        self._is_on = self._has_cast = False
        self._runs: list[_Run] = []
        self._inner_roots: dict[int, list[int]] = {}
        """By node, those of the passes that it has run, as a reentrant checkpoint does."""
        self._outer_nodes: dict[int, Node] = {}
        """By such a pass, that node."""
        self._stands_for: dict[int, int] = {}
        """By a leaf of such a pass, the node that made the argument which it was detached from."""
        self._shares: dict[int, Numbers] = {}
        """By leaf, the share of its gradient's elements that are not zero."""

    def node_started(self, node: LiveNode, row: Node, run: NodeRun, got: LiveGradients) -> None:
        if self._is_on and row.leaf and is_readable(gradient := got[0]) and may_compute():
            assert gradient is not None
            share = count_nonzero(gradient) / gradient.numel()
            self._shares[row.leaf.identity] = self.values.of(share.reshape(1))
            if outer := self._outer_nodes.get(self.probes.running[-1].id):
                given = (state.footprint for state in outer.inputs if state.requires_grad)
                makers = dict(zip(given, filter(None, outer.parents), strict=False))
                self._stands_for[row.id] = makers.get(row.leaf.footprint, 0)

    def _past_stand_ins(self, node_id: int) -> int:
        while maker := self._stands_for.get(node_id):
            node_id = maker
        return node_id

    def node_ended(
        self, node: LiveNode, row: Node, sent: LiveGradients, got: LiveGradients, frees: bool
    ) -> None:
        is_cast = MAY_UNDERFLOW_NODES[row.name] and getattr(sent[0], "dtype", 0) is torch.float16
        self._has_cast |= is_cast
        if self._is_on and may_compute():
            kept = self._share_kept(got[0], sent[0]) if is_cast else None
            count = self._results.count
            self._runs.append(_Run(row, [*map(count, got)], [*map(count, sent)], kept))

    def _share_kept(self, got: Any, sent: Any) -> Numbers | None:
        if not (is_readable(got) and is_readable(sent)):
            return None
        kept = total = torch.zeros(1, device=sent.device)
        sizes = got if got.shape == sent.shape and got.device == sent.device else kept + 1
        for size, piece in pieces_of(sizes.detach().expand(sent.shape), sent.detach()):
            size = size.abs().float()
            kept, total = kept + (size * (piece != 0)).sum(), total + size.sum()
        return self.values.of(kept / total)

    def values_fetched(self, backward: Backward) -> None:
        sources = self._results.take_sources() if self._runs else {}
        zeros = self._note_zeros(backward)
        sparse = [leaf for leaf, share in self._shares.items() if share and share[0] < _MOSTLY]
        if self._runs and (zeros or sparse):
            rows = self._rows(backward, zeros, list({*zeros, *sparse}), sources)
            for row in sorted(rows, key=lambda row: -len(row.leaves))[:_MOST_ROWS]:
                self.probes.write(row)

    def _note_zeros(self, backward: Backward) -> frozenset[int]:
        if len(self._lines) > _MOST_LINES:
            self._lines.clear()
        line, zero = self._lines[key := backward.user_frame], GradientState.ZERO
        line.passes += 1
        line.casts_to_float16 |= self._has_cast
        states = {
            leaf.tensor.identity: gradient.state
            for row in self.log.norms.since(backward.id)
            for leaf, gradient in zip(row.leaves, row.gradients, strict=True)
            if gradient.state is zero
            or (line.zeros and gradient.state is not GradientState.MISSING)
        }
        zeros = frozenset(leaf for leaf, state in states.items() if state is zero)
        lasting = zeros.intersection(line.zeros)
        if lasting and self._same.is_due((key, lasting)) and self._any.is_due(key):
            turns = line.passes - max(line.zeros[leaf] for leaf in lasting)
            line.looks_until = max(line.looks_until, line.passes + turns)
        since, known = line.passes - _MOST_TURNS, line.zeros.items()
        line.zeros = {leaf: at for leaf, at in known if at > since and leaf not in states}
        line.zeros |= dict.fromkeys(zeros, line.passes)
        if line.passes < line.looks_until:
            self._results.read_the_next_step()
            self.probes.get(Novelty).look_again(2)
        return zeros

    def _rows(
        self, backward: Backward, zeros: frozenset[int], leaves: list[int], sources: dict[int, Op]
    ) -> list[ZeroedGradient]:
        bits = {leaf: 1 << index for index, leaf in enumerate(leaves)}
        # A shard may well be zero, so its gathered copy has to have been sent only zeros too.
        for model in module_calls.outermost_modules().values():
            shards = fsdp.shards_by_copy(module for _, module in modules.descendants(model))
            bits |= {copy: bits.get(id(shard), 0) for copy, shard in shards.items()}
        ends = (each for run in self._runs for each in run.node.leaves)
        behind = {each.id: bits.get(each.outputs[0].identity, 0) for each in ends}
        starving = dict(behind)  # Those that lie behind nodes which got nothing at all.
        rows = []
        # A node starts before its parents and its inner passes do, so this comes to them first.
        for node, got, sent, kept in sorted(self._runs, key=lambda run: -(run.node.run_id or 0)):
            parents = map(self._past_stand_ins, node.parents)
            is_fed = any(count and count[0] for count in got) or _picks_nothing(node)
            inside = starving[node.id] = 0
            for root in map(self._past_stand_ins, self._inner_roots.get(node.id, ())):
                inside |= behind.get(root, 0)
                starving[node.id] |= 0 if is_fed else starving.get(root, 0)
            behind[node.id] = inside
            live = tuple(edge for edge, count in enumerate(sent) if count and count[0])
            for edge, (parent, count) in enumerate(zip(parents, sent, strict=False)):
                behind[node.id] |= behind.get(parent, 0)
                starving[node.id] |= 0 if is_fed else starving.get(parent, 0)
                is_underflow = edge == 0 and bool(kept and kept[0] < _MOSTLY)
                mask = (behind if is_underflow else starving).get(parent, 0) & ~inside
                is_lost = is_underflow or count == [0]
                if not (mask and is_lost and node.op and is_fed):
                    continue
                own = (leaf for leaf in leaves if mask & bits[leaf])
                if starved := tuple(leaf for leaf in own if is_underflow or leaf in zeros):
                    op, name = node.op, naming.forward_name(node)
                    facts = backward.id, node.id, name, starved, edge, live, is_underflow
                    source = sources.get(op.id)
                    if is_underflow or not (source and is_starved_by(node, source)):
                        source = None
                    rows.append(ZeroedGradient(tick(), op.frame, op.offset, *facts, source))
        return rows + self._cancelled(
            backward, [leaf for leaf in leaves if leaf in zeros], bits, starving
        )

    def _cancelled(
        self, backward: Backward, zeros: list[int], bits: dict[int, int], starving: dict[int, int]
    ) -> list[ZeroedGradient]:
        """`starving` has, by node, the `bits` of the leaves that it had only zeros to send to."""
        senders: dict[int, list[Node]] = defaultdict(list)
        live: dict[Node, tuple[int, ...]] = defaultdict(tuple)
        for run in self._runs:
            for edge, (parent, count) in enumerate(zip(run.node.parents, run.sent, strict=False)):
                if parent and count and count[0]:
                    senders[parent].append(run.node)
                    live[run.node] += (edge,)
        met = [key for key, own in senders.items() if len(own) > 1 and starving.get(key)]
        # A hook may have put the zeros in the place of their sum.
        if not met or any(op.is_in_a_hook for op in self.log.ops_since(backward.id)):
            return []
        masks: dict[Node | None, int] = defaultdict(int)
        for receiver in met[:_MOST_FOLLOWED]:
            masks[fork_before(receiver, senders)] |= starving[receiver]
        rows = []
        for node, mask in masks.items():
            if node and node.op and (starved := tuple(k for k in zeros if mask & bits[k])):
                op, facts = node.op, (backward.id, node.id, naming.forward_name(node), starved)
                rows.append(
                    ZeroedGradient(tick(), op.frame, op.offset, *facts, live[node][0], live[node])
                )
        return rows


def _picks_nothing(node: Node) -> bool:
    """It gets a gradient with no elements, so the zeros that it sends begin there."""
    received = filter(None, node.run.received if node.run else ())
    return PICK_NODES[node.name] and any(each.is_empty for each in received)
