"""Gathering the ops of both runs of each checkpointed region."""

from __future__ import annotations

from collections import Counter
from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import Any
from weakref import WeakKeyDictionary

from torch import Tensor

from workbench.analysis import op_facts
from workbench.common.clock import tick
from workbench.record import messages
from workbench.record.graph import Backward
from workbench.record.ops import Op, states_in
from workbench.record.readings import CheckpointedOp, Recomputation
from workbench.recorder.probe import Probe, Probes
from workbench.recorder.probes.tape import Tape
from workbench.recorder.values import Numbers
from workbench.torchapi.checkpoint import CHECKPOINT_FILE, RegionRun
from workbench.torchapi.modes import may_compute
from workbench.torchapi.tensors import is_readable, tensor_over

_SKETCHES_PER_OP = 4


@dataclass
class _Run:
    ops: list[CheckpointedOp] = field(default_factory=list)
    counts: Counter[Hashable] = field(default_factory=Counter)
    made: set[int] = field(default_factory=set)
    has_values: bool = True


class CheckpointProbe(Probe):
    """In a step that is watched closely, it also takes a sketch of each result's values."""

    writes = (Recomputation,)

    def __init__(self, probes: Probes) -> None:
        super().__init__(probes)
        self._first: WeakKeyDictionary[Any, _Run] = WeakKeyDictionary()
        self._again: dict[RegionRun, tuple[_Run, _Run]] = {}

    def after_checkpointed_call(self, op: Op, results: list[Tensor] | None) -> None:
        frame: Any = op.frame
        if (run := self._run_of(frame.region)) is None:
            return
        sketches, constants = None, []
        if self.probes.is_close and may_compute():
            sketches = None if results is None else self._sketches(op, results)
            constants = [] if frame.region.is_reentrant else self._constants(op, run)
        # Under a selective checkpoint's mode nothing is read, and arguments alone would mislead.
        run.has_values &= self.probes.is_close
        state = self.probes.get(Tape).digest_of_state(op) if op_facts.RANDOM[op.name] else 0
        # An op goes by its place and its number there, so that an extra op shifts no other.
        place = op.expression, op.name
        run.counts[place] += 1
        run.made.update(state.storage for state in op.outputs)
        key = place, run.counts[place]
        run.ops.append(CheckpointedOp(op, key, results is not None, sketches, constants, state))

    def _run_of(self, region: RegionRun) -> _Run | None:
        if (owner := region.owner()) is None:
            return None
        if not region.is_recomputation:
            return self._first.get(owner) or self._first.setdefault(owner, _Run())
        if region not in self._again and owner in self._first:
            self._again[region] = self._first[owner], _Run()
        return self._again[region][1] if region in self._again else None

    def _sketches(self, op: Op, results: list[Tensor]) -> list[Numbers] | None:
        given = {state.storage for state in states_in(op.args)}
        is_view = not op_facts.IN_PLACE[op.name] and all(s.storage in given for s in op.outputs)
        if is_view or op_facts.UNINITIALISED[op.name] or op_facts.WRITES_A_PART[op.name]:
            return None
        return list(map(self.values.sketch, filter(is_readable, results[:_SKETCHES_PER_OP])))

    def _constants(self, op: Op, run: _Run) -> list[Numbers]:
        # Running statistics move on, and a write has changed what it was given.
        if op_facts.UPDATES_RUNNING_STATISTICS[op.name] or op_facts.IN_PLACE[op.name]:
            return []
        states = [s for s in states_in(op.args) if not (s.requires_grad or s.storage in run.made)]
        tensors = map(tensor_over, states[:_SKETCHES_PER_OP])
        return [self.values.sketch(tensor) for tensor in tensors if tensor is not None]

    def values_fetched(self, backward: Backward) -> None:
        for region, (first, again) in self._again.items():
            runs = tuple(first.ops), tuple(again.ops)
            has_values = first.has_values and again.has_values
            self.probes.write(
                Recomputation(tick(), backward, region.is_reentrant, *runs, has_values)
            )

    def backward_failed(self, backward: Backward, error: Exception, op: Op | None) -> None:
        region = op and op.frame.region  # type: ignore[attr-defined]
        # A reentrant one checks nothing itself, but gives `backward` gradients for the first run.
        is_refused = op and op.starts_backward and op.stack[-1].label == CHECKPOINT_FILE
        is_its_error = is_refused or type(error).__name__ == "CheckpointError"
        if self._again and (is_its_error or (region and region.is_recomputation)):
            if not (messages.is_device_fault(str(error)) or messages.is_out_of_memory(str(error))):
                self.values.fetch()
            self._again = dict(list(self._again.items())[-1:])
            self.values_fetched(backward)

    def backward_ended(self, backward: Backward) -> None:
        self._again.clear()
