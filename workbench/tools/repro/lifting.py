"""Turning recorded calls into statements over variables."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

import msgspec

from workbench.analysis import naming, op_facts, reentrant
from workbench.record.data import CONSTRUCTORS, Data
from workbench.record.frames import ResolvedFrame
from workbench.record.ops import CHECKPOINT, UPDATE, Op, Value
from workbench.record.tensors import Footprint, TensorState
from workbench.store.arguments import shared_arguments
from workbench.tools.repro.functions import output_count
from workbench.tools.repro.program import Statement, Variable
from workbench.tools.repro.stand_ins import literal_for
from workbench.views.explore.scene import Scene

MOST_CALLS = 5000
_OPAQUE = re.compile(r"<.*>|[-\d?:]*\?[-\d?:]*")
_STORAGE = "<UntypedStorage>"


class Lifted:
    """The calls after `since` and up to `last`, which need not have returned."""

    def __init__(self, scene: Scene, last: Op, since: int = 0) -> None:
        self._scene = scene
        self._by_identity: dict[tuple[int, int], Variable] = {}
        self._by_footprint: dict[Footprint, Variable] = {}
        self._inside: dict[object, Op] = {}
        """The Function whose forward made a tensor, by its identity and by its footprint."""
        self._results: dict[int, list[Variable]] = defaultdict(list)
        self._workspaces: dict[int, Variable] = {}
        self._exported: Variable | None = None
        self._statements: list[Statement] = []
        self.standing_for: dict[int, int] = {}
        """By call, the call whose statement runs it."""
        ops = scene.recording.ops
        ids = [key for key in ops if since < key < last.id][-MOST_CALLS:]
        applying = None
        calls = [*map(ops.__getitem__, ids), last]
        recomputed = reentrant.recomputations(scene.recording.op_rows[-2 * MOST_CALLS :])
        calls = [op for op in calls if op.is_in_backward == last.is_in_backward]
        for op in calls if last.is_in_backward else _through_torchs_functions(calls, recomputed):
            if last.is_in_backward or not (op.in_function and ids):
                applying = op if op.definition else None
                self._add(op)
                self.standing_for[op.id] = op.id
            if applying:
                self.standing_for[op.id] = applying.id
                for tensor in op.outputs:
                    if op is applying or tensor.key not in self._by_identity:
                        self._by_identity.pop(tensor.key, None)
                        self._inside[tensor.key] = self._inside[tensor.footprint] = applying
                        self._by_footprint.pop(tensor.footprint, None)
        # A finding about a node of a reentrant checkpoint names the call that backward made again.
        for first, again in recomputed.items():
            if again and first.id in self.standing_for:
                self.standing_for.setdefault(again.id, first.id)
        self.statements = [self._with_results(statement) for statement in self._statements]

    def variable_over(self, tensor: TensorState) -> Variable | None:
        return self._by_footprint.get(tensor.footprint)

    def _add(self, op: Op) -> None:
        values = [self._lifted(value, op, name == "index") for name, value in shared_arguments(op)]
        given = {tensor.key: self._variable(tensor, op) for tensor in op.inputs}
        is_write = bool(op.writes) or bool(re.search(r"[^_]_$|^__set|^set_", op.name))
        outputs = [
            None if t.key in given or op.definition else self._new(t, op.id + 1, not op.inputs)
            for t in op.outputs
        ]
        written = [given[t.key] for t in op.outputs if t.key in given and is_write]
        if op.name == "__dlpack__":
            self._exported = next(iter(given.values()))
        count = len(values) if op.definition else len(op.args)
        keywords = [
            (name, value)
            for (name, _), value in zip(op.arguments[count:], values[count:], strict=True)
            if name and value is not None and not name.startswith("_") and name != "generator"
        ]
        statement = Statement(
            op,
            tuple(values[:count]),
            tuple(keywords),
            tuple(outputs),
            tuple(written),
            mode=_mode_of(op),
        )
        if op.optimizer and op.name == UPDATE:
            adding = "torch._foreach_add_({0}, 1)"
            self._statements.append(replace(statement, positional=(values[0],), template=adding))
        if (op.function or op.definition) and not _is_opaque(
            (statement.positional, statement.keywords)
        ):
            self._statements.append(statement)

    def _lifted(self, value: Value, op: Op, is_index: bool) -> Any:
        if isinstance(value, TensorState):
            return self._variable(value, op)
        if value == _STORAGE and op.outputs:
            return self._workspace(op.outputs[0])
        if isinstance(value, tuple):
            return tuple(self._lifted(item, op, is_index) for item in value)
        # What a constructor makes from data becomes a stand-in as a whole.
        if (data := Data.parse(value)) and op.name not in CONSTRUCTORS:
            return _index_for(data, op) if is_index else literal_for(data)
        return value

    def _workspace(self, over: TensorState) -> Variable:
        if over.storage not in self._workspaces:
            state = TensorState((over.storage_nbytes,), (1,), dtype="storage", storage=over.storage)
            self._workspaces[over.storage] = Variable("workspace", state, True)
        return self._workspaces[over.storage]

    def _variable(self, tensor: TensorState, user: Op) -> Variable:
        key = tensor.key
        known, twin = self._by_identity.get(key), self._by_footprint.get(tensor.footprint)
        # An id is used again once its tensor has gone.
        if known and (known.tensor.has_layout_of(tensor) or known is twin):
            return known
        if applied := self._inside.pop(key, None) or self._inside.get(tensor.footprint):
            self._inside.pop(tensor.footprint, None)
            self._results[applied.id].append(self._new(tensor, user.id, False, applied))
            return self._results[applied.id][-1]
        if twin and twin.tensor.requires_grad == tensor.requires_grad:
            return twin
        variable = self._new(tensor, user.id, True)
        exported, self._exported = self._exported, None
        if exported and exported.tensor.shape == tensor.shape and not user.in_function:
            template = "{out} = torch.from_dlpack({0})"
            alias = replace(
                variable, tensor=msgspec.structs.replace(tensor, storage=exported.tensor.storage)
            )
            variable = self._by_identity[key] = self._by_footprint[tensor.footprint] = alias
            self._statements.append(Statement(None, (exported,), (), (alias,), template=template))
        return variable

    def _new(
        self, tensor: TensorState, moment: int, is_leaf: bool, applied: Op | None = None
    ) -> Variable:
        recording = self._scene.recording
        name = (
            naming.assigned_name(applied)
            if applied
            else naming.short_name(recording, tensor, moment)
        )
        variable = Variable(name or "", tensor, is_leaf)
        self._by_identity[tensor.key] = variable
        self._inside.pop(tensor.key, None)
        if tensor.requires_grad or tensor.footprint not in self._by_footprint:
            self._by_footprint[tensor.footprint] = variable
        return variable

    def _with_results(self, statement: Statement) -> Statement:
        op = statement.op
        if op is None or op.definition is None:
            return statement
        results, count = self._results[op.id], output_count(op.definition)
        if count == 1:
            return replace(statement, outputs=tuple(results[:1]))
        own = set(self._scene.nodes_of.get(op.id, ()))
        users = (n for n, row in self._scene.nodes.items() if own.intersection(row.parents))
        edges = (edge for user in users for edge in self._scene.recording.nodes[user].edges)
        slots = list(dict.fromkeys(edge.slot for edge in edges if edge and edge.node in own))
        slots += [slot for slot in range(count) if slot not in slots]
        ordered = sorted(results, key=lambda variable: not variable.tensor.requires_grad)
        by_slot = dict(zip(slots, ordered, strict=False))
        return replace(statement, outputs=tuple(by_slot.get(slot) for slot in range(count)))


def _through_torchs_functions(calls: list[Op], recomputed: Mapping[Op, Op | None]) -> Iterator[Op]:
    """The calls in a reentrant checkpoint, or in DDP's sink, as if the program had made them."""
    with_a_graph: set[tuple[int, int]] = set()
    is_torchs = False

    def marked(value: Any) -> Any:
        if isinstance(value, TensorState) and value.key in with_a_graph:
            return msgspec.structs.replace(value, requires_grad=True)
        return tuple(map(marked, value)) if type(value) is tuple else value

    for op in calls:
        if not op.in_function:
            is_torchs = op.name == CHECKPOINT or op_facts.PASSES_GRADIENTS_ON[op.name]
        if not is_torchs:
            yield op
        elif not op.name.endswith(".apply"):
            again = recomputed.get(op)
            inner = msgspec.structs.replace(
                op,
                frame=ResolvedFrame(op.stack, op.module),
                grad_enabled=again is None or again.grad_enabled,
                args=marked(op.args),
                kwargs=op.kwargs and {name: marked(each) for name, each in op.kwargs.items()},
            )
            keeps_graph = inner.grad_enabled and not op_facts.DETACHES[op.name]
            with_a_graph -= {each.key for each in op.outputs}
            if keeps_graph and any(each.requires_grad for each in inner.inputs):
                with_a_graph |= {each.key for each in op.outputs if each.is_floating}
            yield msgspec.structs.replace(inner, outputs=marked(op.outputs))


def _index_for(data: Data, op: Op) -> Variable:
    """A tensor indexes as a list does, and can be filled in several ways."""
    dtype = {"bool": "bool", "int": "int64"}.get(data.kind, "float32")
    return Variable("index", TensorState(data.shape, None, dtype=dtype, storage=-op.id), True)


def _is_opaque(value: Any) -> bool:
    if isinstance(value, tuple):
        return any(map(_is_opaque, value))
    return isinstance(value, str) and _OPAQUE.fullmatch(value) is not None


def _mode_of(op: Op) -> str:
    modes = []
    taken = {tensor.storage for tensor in op.inputs}
    if not op.grad_enabled and not op.starts_backward:
        is_inference = any(t.version is None and t.storage not in taken for t in op.outputs)
        modes.append("torch.inference_mode()" if is_inference else "torch.no_grad()")
    if op.autocast:
        modes.append(f"torch.autocast(torch.get_default_device().type, torch.{op.autocast})")
    return ", ".join(modes)
