"""The rows of a run at one moment, with indexes that are built when they are first asked for."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import chain, pairwise
from operator import attrgetter
from typing import Any, TypeVar

from workbench.record.failures import Failure
from workbench.record.frames import Site
from workbench.record.graph import Backward, GradSwitch, Node
from workbench.record.memory import MemoryLog
from workbench.record.ops import Op, states_in
from workbench.record.readings import GradientSummaries, Reading, ResultSummaries, Summaries
from workbench.record.tensors import Footprint, NamedTensor, TensorState
from workbench.record.training import (
    Clip,
    GradEvent,
    GradientNorms,
    LooseLeaf,
    Model,
    Optimizer,
    Step,
    TrainingRow,
    Updates,
    ZeroedGradient,
)

END_OF_TIME = 2**63
"""A moment after every id."""

Key = TypeVar("Key")
Row = TypeVar("Row")

_ID, _OP, _LEAVES = attrgetter("id"), attrgetter("op"), attrgetter("leaves")


@dataclass(frozen=True)
class Recording:
    """All that is known of a run. Rows are in the order of writing, and mappings in that of ids."""

    op_rows: Sequence[Op] = ()
    node_rows: Sequence[Node] = ()
    backward_rows: Sequence[Backward] = ()
    switch_rows: Sequence[GradSwitch] = ()
    training_rows: Sequence[TrainingRow] = ()
    norm_rows: Sequence[GradientNorms] = ()
    update_rows: Sequence[Updates] = ()
    summary_rows: Sequence[ResultSummaries | GradientSummaries] = ()
    readings: Sequence[Reading] = ()
    memory: MemoryLog = field(default_factory=MemoryLog)
    """Empty unless the full level was on."""
    names: Sequence[NamedTensor] = ()
    failure: Failure | None = None
    evicted: bool = False
    """The buffer filled up, so the oldest ops are gone."""

    def __repr__(self) -> str:
        return f"<Recording of {len(self.ops):,} ops and {len(self.nodes):,} nodes>"

    @cached_property
    def ops(self) -> Mapping[int, Op]:
        return _by_id(self.op_rows)

    @cached_property
    def nodes(self) -> Mapping[int, Node]:
        return _by_id([*chain.from_iterable(map(_LEAVES, self.node_rows)), *self.node_rows])

    @cached_property
    def backwards(self) -> Mapping[int, Backward]:
        return _by_id(self.backward_rows)

    @cached_property
    def grad_switches(self) -> Mapping[int, GradSwitch]:
        return _by_id(self.switch_rows)

    @cached_property
    def gradient_norms(self) -> Mapping[int, GradientNorms]:
        return _by_id(self.norm_rows)

    @cached_property
    def models(self) -> Sequence[Model]:
        return self._training(Model)

    @cached_property
    def optimizers(self) -> Sequence[Optimizer]:
        return list(
            _by_id([*self._training(Optimizer), *(s.optimizer for s in self.steps)]).values()
        )

    @cached_property
    def steps(self) -> Sequence[Step]:
        return self._training(Step)

    @cached_property
    def grad_events(self) -> Sequence[GradEvent]:
        return self._training(GradEvent)

    @cached_property
    def loose_leaves(self) -> Sequence[LooseLeaf]:
        return self._training(LooseLeaf)

    @cached_property
    def clips(self) -> Sequence[Clip]:
        return self._training(Clip)

    @cached_property
    def zeroed_gradients(self) -> Sequence[ZeroedGradient]:
        return self._training(ZeroedGradient)

    def _training(self, kind: type[Row]) -> list[Row]:
        return list(_by_id(row for row in self.training_rows if isinstance(row, kind)).values())

    @cached_property
    def summaries(self) -> Mapping[int, Summaries]:
        """By op id, one for each output. Only if they were asked for."""
        return {r.id: r.outputs for r in self.summary_rows if isinstance(r, ResultSummaries)}

    @cached_property
    def gradient_summaries(self) -> Mapping[int, GradientSummaries]:
        return _by_id(row for row in self.summary_rows if isinstance(row, GradientSummaries))

    @cached_property
    def all_ops(self) -> Mapping[int, Op]:
        """The `ops`, and those outside the buffer that a node, the ledger or the failure holds."""
        rows: list[Any] = [*self.node_rows, *self.memory.blocks, *self.memory.savings]
        held = filter(None, map(_OP, [*rows, self.failure] if self.failure else rows))
        return _by_id([*held, *self.op_rows])

    def op_with_id(self, op_id: int) -> Op | None:
        """One of `all_ops`, which are gathered only if it is neither among the ops nor a node."""
        if op_id in self.ops or op_id in self.nodes:
            return self.ops.get(op_id)
        return self.all_ops.get(op_id)

    @cached_property
    def consumers(self) -> Mapping[int, Sequence[int]]:
        """By storage, the ids of the ops that were given it."""
        return self._index(lambda op: [tensor.storage for tensor in states_in(op.given)])

    @cached_property
    def producers(self) -> Mapping[int, Sequence[int]]:
        """By storage, the ids of the ops that made it, viewed it or wrote to it."""
        return self._index(lambda op: [tensor.storage for tensor in op.outputs])

    @cached_property
    def producers_by_layout(self) -> Mapping[Footprint, Sequence[int]]:
        return self._index(lambda op: [tensor.footprint for tensor in op.outputs])

    @cached_property
    def applies(self) -> Sequence[int]:
        """The ids of the calls of custom Functions."""
        return [op_id for op_id, op in self.ops.items() if op.name.endswith(".apply")]

    def _index(self, keys_of: Callable[[Op], list[Key]]) -> dict[Key, list[int]]:
        index: dict[Key, list[int]] = defaultdict(list)
        for op_id, op in self.ops.items():
            for key in keys_of(op):
                ids = index[key]
                if not ids or ids[-1] != op_id:
                    ids.append(op_id)
        return dict(index)

    def as_used(self, parameter: TensorState) -> TensorState:
        """In a graph, FSDP's gathered copy stands for a shard. Any other stands for itself."""
        return self._shards_and_copies.get(parameter.key, (parameter, parameter))[1]

    def as_registered(self, leaf: TensorState) -> TensorState:
        """The other way round."""
        return self._shards_and_copies.get(leaf.key, (leaf, leaf))[0]

    @cached_property
    def _shards_and_copies(self) -> Mapping[tuple[int, int], tuple[TensorState, TensorState]]:
        """A copy is listed after its shard, and by the same name."""
        pairs = (
            (one.tensor, other.tensor)
            for one, other in pairwise(named for named in self.names if named.in_module)
            if one.name == other.name and one.tensor.shard not in (None, other.tensor.shard)
        )
        return {each.key: pair for pair in pairs for each in pair}

    def names_over(self, storage: int) -> Sequence[NamedTensor]:
        return self._names_by_storage.get(storage, ())

    @cached_property
    def _names_by_storage(self) -> Mapping[int, Sequence[NamedTensor]]:
        index = defaultdict(list)
        for named in self.names:
            index[named.tensor.storage].append(named)
        return index

    @cached_property
    def sites(self) -> Mapping[int, Site]:
        """By the id of each of `all_ops`."""
        known: dict[Any, Site] = {}
        return {key: op.frame.site(op.offset, known) for key, op in self.all_ops.items()}

    def with_rows_of(self, earlier: Recording) -> Recording:
        """For a finding's evidence, which the buffer may have dropped as the program ran on."""
        known = {named.tensor.key for named in earlier.names}
        return replace(
            self,
            op_rows=list(_by_id([*earlier.op_rows, *self.op_rows]).values()),
            node_rows=list(_by_id([*earlier.node_rows, *self.node_rows]).values()),
            backward_rows=list(_by_id([*earlier.backward_rows, *self.backward_rows]).values()),
            names=[*earlier.names, *(n for n in self.names if n.tensor.key not in known)],
        )


def _by_id(rows: Iterable[Any]) -> dict[int, Any]:
    """The sort is stable, so of the rows with one id the last is the one that stays."""
    ordered = sorted(rows, key=_ID)
    return dict(zip(map(_ID, ordered), ordered, strict=True))
