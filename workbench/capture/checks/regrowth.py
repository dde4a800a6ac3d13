"""A tensor that is replaced, at every training step, by a longer copy of itself."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from functools import partial

from workbench.capture.checks.piles import LEAST_BYTES, LEAST_STEPS
from workbench.capture.checks.turns import PASS, Turns, line_of
from workbench.capture.decode import Decoder
from workbench.capture.log import RawCall
from workbench.capture.states import states_in
from workbench.record.incidents import Regrowth

_JOINS = frozenset({"cat", "concat", "concatenate", "hstack", "vstack"})


def regrowths(calls: Sequence[RawCall], turns: Turns) -> Iterator[partial[Regrowth]]:
    """Only those that no other call reads."""
    chains: dict[int, list[RawCall]] = {}
    for call in calls:
        if call.operation.name in _JOINS and call.outputs:
            earlier = (chains.pop(key) for key in _given(call) if key in chains)
            chain = max(earlier, key=len, default=[])
            chain = chain if chain and line_of(chain[-1]) == line_of(call) else []
            chain.append(call)
            chains[id(call.outputs[0].storage)] = chain
    for chain in chains.values():
        first, last = chain[0], chain[-1]
        gained = last.outputs[0].storage_nbytes - first.outputs[0].storage_nbytes
        if len(chain) < LEAST_STEPS or gained < LEAST_BYTES:
            continue
        if turns.between(first.id, last.id)[PASS] * 2 >= len(chain):
            made, own = {id(call.outputs[0].storage) for call in chain}, {call.id for call in chain}
            if all(call.id in own or made.isdisjoint(_given(call)) for call in calls):
                yield partial(_describe, last, len(chain), gained // (len(chain) - 1))


def _given(call: RawCall) -> list[int]:
    return [id(state.storage) for state in states_in(call.given)]


def _describe(call: RawCall, steps: int, per_step: int, decoder: Decoder) -> Regrowth:
    return Regrowth(decoder.op(call), steps, per_step)
