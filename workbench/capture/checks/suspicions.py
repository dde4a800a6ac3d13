"""What the light level can notice of silent bugs, without reading a value."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Hashable, Sequence
from functools import partial
from typing import Any

from torch.autograd import _get_sequence_nr  # type: ignore[attr-defined]

from workbench.capture.checks import reads
from workbench.capture.checks.incidents import Incidents
from workbench.capture.decode import Decoder, state_of
from workbench.capture.graph import TAG, LiveNode, reachable, read_saved
from workbench.capture.log import BackwardRecord, NodeRecord, RawCall
from workbench.capture.scopes import users_site
from workbench.capture.states import RawState, states_in
from workbench.record.incidents import NonfiniteNumber, SuspectedWrite

_MOST_STORAGES, _LOOKS_PER_LINE = 10_000, 2


class Suspicions:
    def __init__(self, incidents: Incidents) -> None:
        self._incidents = incidents
        self.unversioned: dict[int, Any] = {}
        """The storages that have an alias from `.data`, since the last pass."""
        self._writes: dict[int, RawCall] = {}
        self._looks: Counter[Hashable] = Counter()
        self._nodes_before = -1
        """The sequence number when the last graph was freed."""
        self._found: list[tuple[NodeRecord, RawState, RawCall]] = []

    def noted(self, call: RawCall, result: object) -> None:
        name = call.operation.name
        if name in ("data", "set_data") or name.startswith("_fused_"):
            if len(self.unversioned) < _MOST_STORAGES:
                storages = (state.storage for state in states_in(_written_by(call)))
                self.unversioned.update((id(storage), storage) for storage in storages)
        elif (
            type(result) is float
            and not math.isfinite(result)
            and any(state.requires_grad for state in states_in(call.args))
        ):
            key = ("number", users_site(call.scope, call.offset))
            self._incidents.report(key, partial(_number, call, str(result)), since=call.id)

    def wrote(self, call: RawCall) -> None:
        if _get_sequence_nr() != self._nodes_before:
            for state in states_in(_written_by(call)):
                if id(state.storage) in self.unversioned:
                    self._writes.setdefault(id(state.storage), call)

    def began(self, roots: Sequence[LiveNode]) -> None:
        """Saved tensors have to be read now, since the pass frees them."""
        keys = {key: _key_of(call) for key, call in self._writes.items()}
        writes = {
            s: self._writes[s] for s, key in keys.items() if self._looks[key] < _LOOKS_PER_LINE
        }
        self._looks.update({keys[storage] for storage in writes})
        self._writes, self._found = {}, []
        for node in reachable(roots) if writes else ():
            record = node.metadata[TAG]
            for name, state in read_saved(node):
                call = writes.get(id(state.storage)) if state else None
                if state and call and record.call and record.call.id < call.id:
                    edges = reads.edges_reading(node, name)
                    if edges is None or any(record.edges[2 * edge] for edge in edges):
                        self._found.append((record, state, call))

    def conclude(self, backward: BackwardRecord) -> None:
        """The pass got through, so no version gave the write away."""
        for record, state, call in (
            self._found[:1] if not backward.is_partial else self._ran(backward)
        ):
            self._incidents.report(_key_of(call), partial(_write, backward, record, state, call))
        self._found = []
        self.unversioned.clear()
        self._nodes_before = -1 if backward.retain_graph else _get_sequence_nr()

    def _ran(self, backward: BackwardRecord) -> list[tuple[NodeRecord, RawState, RawCall]]:
        return [each for each in self._found if each[0].run and each[0].run.id > backward.id][:1]


def _written_by(call: RawCall) -> tuple[Any, ...]:
    """After `x.data = y`, what was saved lies in the memory of `y`."""
    return call.args[1:2] if call.operation.name == "set_data" else call.args[:1]


def _key_of(call: RawCall) -> Hashable:
    return "suspected", users_site(call.scope, call.offset)


def _number(call: RawCall, value: str, decoder: Decoder) -> NonfiniteNumber:
    return NonfiniteNumber(decoder.op(call), value)


def _write(
    backward: BackwardRecord, record: NodeRecord, state: RawState, call: RawCall, decoder: Decoder
) -> SuspectedWrite:
    return SuspectedWrite(
        decoder.backward(backward), decoder.node(record), state_of(state), decoder.op(call)
    )
