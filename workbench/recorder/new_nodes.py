"""Whether a graph has a node of a sort that no pass with hooks has run.

Only hooks on every node show where a gradient got its layout, or which node failed in a pass that
frees nothing. But nodes that were made from the same layouts do the same again.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Hashable

from workbench.analysis.op_facts import REFUSING_NODES
from workbench.common.clock import tick
from workbench.record.graph import Node
from workbench.record.log import Log

_PASSES, _MOST_KNOWN = 3, 20_000
"""A graph can be made a few passes before its own, as a generator's is."""


class NewNodes:
    def __init__(self, log: Log, differentiated_twice: set[tuple[str, str]]) -> None:
        self._log, self._differentiated_twice = log, differentiated_twice
        self._known: set[Hashable] = set()
        self._passes = deque([0], maxlen=_PASSES)
        """When each of the latest ended."""
        self._read_until = self._latest_new = 0
        self._may_refuse_values = False

    @property
    def since(self) -> int:
        """Nodes from before this are taken to have had their pass."""
        return self._passes[0]

    def pass_ended(self) -> None:
        self._passes.append(tick())

    def are_there(self) -> bool:
        """A repeat is never new, since its template's call was read in full."""
        if len(self._known) > _MOST_KNOWN:
            self._known.clear()
        since, self._read_until = max(self.since, self._read_until), tick()
        for node in self._log.written_nodes_since(since):
            key = node.name, *[(state.shape, state.strides) for state in node.inputs]
            if key not in self._known or self._is_never_routine(node):
                self._known.add(key)
                self._latest_new = node.id
                self._may_refuse_values |= REFUSING_NODES[node.name]
        return self._latest_new > self.since

    def may_fail(self) -> bool:
        """In a way that only the order of the nodes' runs would tie to one of them."""
        return self.are_there() or self._may_refuse_values

    def _is_never_routine(self, node: Node) -> bool:
        """No replay can run it, or only hooks would show that it has no derivative."""
        source = node.derived_from
        is_untried = source and (node.name, source.name) not in self._differentiated_twice
        return bool(is_untried) or not node.is_repeatable
