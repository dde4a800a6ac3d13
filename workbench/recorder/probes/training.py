"""Models, optimizers and their steps, and what happens to each `.grad`, without its values."""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass, field, replace
from typing import Any
from weakref import ref

from torch import Tensor, nn
from torch.nn.parameter import Parameter, is_lazy

from workbench.analysis import op_facts
from workbench.analysis.history import is_a_move
from workbench.analysis.steps import LiveOptimizers
from workbench.common import cpython
from workbench.common.clock import tick
from workbench.common.weak import WeakIdDict
from workbench.record.frames import Event, Frame, ResolvedFrame
from workbench.record.graph import Backward
from workbench.record.ops import Op, states_in
from workbench.record.recording import Recording
from workbench.record.tensors import TensorState
from workbench.record.training import (
    CLIP_FILE,
    Clip,
    GradAction,
    GradEvent,
    Model,
    Optimizer,
    Step,
)
from workbench.recorder.probe import Probe, Probes, Returned
from workbench.recorder.probes.hand_written import HandWrittenUpdates
from workbench.recorder.probes.origins import Origins
from workbench.torchapi import modules, tensors
from workbench.torchapi.frames import LiveFrame
from workbench.torchapi.graph import LiveNode
from workbench.torchapi.modes import is_capturing, may_compute
from workbench.torchapi.module_calls import CalledModule
from workbench.torchapi.tensors import extent_of, read_state, version_of
from workbench.torchapi.threads import grads_of

_PASSES_FOLLOWED = 8
"""Backward passes stop looking at a model or an optimizer that this many in a row gave nothing."""
_LEAST_SWEPT, _MOST_GATHERED, _STATES_KEPT = 1024, 1024, 8
_UNSEEN = ResolvedFrame()


@dataclass(eq=False)
class _Source:
    """A model or an optimizer. Parameters are reached through it, so that none is kept alive."""

    key: int
    built: Event | None = None
    row: Any = None
    signature: object = None
    passes_left: int = 0
    used_at: int = 0
    states: tuple[int, ...] = ()


@dataclass(eq=False)
class _Gathered:
    """What a loop over parameters does, which makes one row."""

    op: Op | None
    moment: int = field(default_factory=tick)
    just_after: int = field(default_factory=tick)
    """The id of a second row about the same thing."""
    leaves: list[int] = field(default_factory=list)
    updated: list[TensorState] = field(default_factory=list)


class Training(Probe):
    def __init__(self, probes: Probes) -> None:
        super().__init__(probes)
        self._sources: WeakIdDict[_Source] = WeakIdDict()
        self._followed: WeakIdDict[_Source] = WeakIdDict()
        self._optimizers: dict[int, tuple[ref[Any], _Source]] = {}
        self._freed: list[ref[Any]] = []
        self._in_pass: list[tuple[Any, _Source, list[Tensor]]] = []
        self._in_pass_leaves: dict[int, Tensor] = {}
        self.walks: dict[int, modules.Walk] = {}
        """By the id of each model that this pass follows, what it had as the pass began."""
        self._last_pass: Backward | None = None
        self._is_in_pass = False
        self._filled: dict[int, bool] = {}
        """The leaves that this pass or its hooks have filled, and whether a row says so yet."""
        self._grads: dict[int, tuple[TensorState, Backward | None]] = {}
        """By leaf, its `.grad` as it was last seen, and the last pass that had begun by then."""
        self._leaves: dict[int, dict[int, int]] = {}
        """By a gradient's storage and offset, its leaf. DDP and FSDP put many in one storage."""
        self._eager: set[int] = set()
        """The leaves that were last filled by a pass which no CUDA graph captured."""
        self._next_sweep = _LEAST_SWEPT
        self._gathered: dict[tuple[GradAction, Frame, int], _Gathered] = {}
        self._live, self._by_hand = LiveOptimizers(), HandWrittenUpdates(self.log)
        self.held: set[int] = set()
        """The leaves that a live optimizer holds."""
        self._stepped: set[int] = set()
        """Those of them whose optimizer has stepped."""

    # Models and optimizers.

    def model_called(self, called: CalledModule) -> None:
        model = called.module()
        if (source := self._sources.get(model)) is None:
            source = self._sources.set(model, _Source(called.id))
            self._parameters_of(model, source)
        if source.signature:
            self._follow(model, source)

    def optimizer_built(self, optimizer: Any, event: Event) -> None:
        self._follow_optimizer(optimizer, event)

    def _follow_optimizer(self, optimizer: Any, built: Event | None) -> _Source:
        if (source := self._sources.get(optimizer)) is None:
            source = self._sources.set(optimizer, _Source(tick(), built))
            reference = ref(optimizer, self._freed.append)
            self._optimizers[id(reference)] = reference, source
        self._follow(optimizer, source)
        return source

    def _follow(self, owner: object, source: _Source) -> None:
        if not source.passes_left:
            self._followed.set(owner, source)
        source.passes_left, source.used_at = _PASSES_FOLLOWED, tick()

    def _parameters_of(
        self, owner: Any, source: _Source, is_for_a_pass: bool = False
    ) -> list[Tensor]:
        """Writes a new row if they have changed."""
        if is_a_model := isinstance(owner, nn.Module):
            parameters, modes, _ = walk = modules.walk_parameters(owner)
            if is_for_a_pass:
                self.walks[id(owner)] = walk
        else:
            parameters, modes = _tensors_among(vars(owner).get("param_groups", ())), []
        has_any = bool(parameters)  # Lazy ones count, since the model has to be followed for them.
        parameters, facts = _with_facts(parameters, is_a_model)
        signature = (facts, modes) if has_any else ()
        if signature == source.signature:
            return parameters
        if source.signature is None:
            self._forget_freed_grads(map(id, parameters))
            self._write_freed_optimizers()
        source.signature, name = signature, type(owner).__name__
        if not is_a_model:
            groups = (_tensors_among([each]) for each in vars(owner).get("param_groups", ()))
            states = tuple(tuple(map(read_state, own)) for own in groups)
            source.row = Optimizer(tick(), source.key, name, source.built, states)
            self._write_optimizer(source.row)
            return parameters
        found = (each for each in modules.parameters_under(owner) if not is_lazy(each[3]))
        named = tuple(self.probes.get(Origins).registered(*each) for each in found)
        source.row = Model(tick(), source.key, name, named) if named else None
        if source.row:
            self.probes.write(source.row)
            if self._is_news(source, [each.tensor for each in named], modes):
                self.probes.notify("model_changed", source.row)
        return parameters

    def _is_news(self, source: _Source, parameters: list[TensorState], modes: list[object]) -> bool:
        """A GAN freezes its parts in turn, and `w.data = ...` is an update like any other."""
        facts = [(p.identity, p.requires_grad, p.dtype, p.device, p.shape) for p in parameters]
        earlier, state = source.states, hash((*facts, *modes))
        if state in earlier:
            return False
        source.states = (*earlier[-_STATES_KEPT:], state)
        # `model[:3]` and an ODE solver make a module at each step, around weights that train.
        trainable = {each.identity for each in parameters if each.requires_grad}
        return bool(earlier) or not (trainable and trainable <= self._stepped)

    def _forget_freed_grads(self, new_parameters: Iterable[int]) -> None:
        """A new parameter can have the identity of one that has been freed."""
        for leaf in new_parameters:
            if leaf in self._grads and not _is_alive(self._grads[leaf][0]):
                del self._grads[leaf]

    def _write_freed_optimizers(self) -> None:
        while self._freed:
            _, freed = self._optimizers.pop(id(self._freed.pop()))
            if freed.row:
                self._write_optimizer(Optimizer(tick(), freed.key, freed.row.type_name, None, ()))

    def _write_optimizer(self, row: Optimizer) -> None:
        self._live.add(row)
        self.held = self._live.held()
        self._stepped &= self.held
        self.probes.write(row)

    def optimizer_stepped(self, optimizer: Any, event: Event) -> None:
        self._write_freed_optimizers()
        source = self._follow_optimizer(optimizer, built=None)
        parameters = self._parameters_of(optimizer, source)
        # An optimizer that clears gradients inside its step has used them first.
        inside = [key for key in self._gathered if key[0] == "cleared" and key[1].optimizer]
        clears = {key: self._gathered.pop(key) for key in inside if self._is_after_a_pass(key)}
        self._look_at(parameters)
        used = {leaf for each in clears.values() for leaf in each.leaves}
        identities = list(map(id, parameters))
        applied = tuple(leaf for leaf in identities if leaf in self._grads or leaf in used)
        self._stepped.update(identities)
        rates = tuple(map(_rate_of, vars(optimizer).get("param_groups", ())))
        step = Step(tick(), event.frame, event.offset, source.row, rates, applied)
        self._write_step(step, tick())
        for key, each in clears.items():
            each.moment, self._gathered[key] = tick(), each

    def _is_after_a_pass(self, key: tuple[GradAction, Frame, int]) -> bool:
        return self._last_pass is not None and self._gathered[key].moment > self._last_pass.id

    def _write_step(self, step: Step, just_after: int) -> None:
        self.probes.write(step)
        if step.applied:
            at = step.frame, step.offset
            self.probes.write(GradEvent(just_after, *at, "applied", step.applied, step.id))
        self.probes.notify("step_written", step)

    def clipped_by_norm(self, parameters: list[Tensor], limit: object, event: Event) -> None:
        self.flush()
        self._write_clip(Event(tick(), event.frame, event.offset), map(id, parameters), limit)

    def _write_clip(self, at: Event, leaves: Iterable[int], limit: object) -> None:
        number = float(limit) if isinstance(limit, (int, float)) else None
        self.probes.write(Clip(at.id, at.frame, at.offset, tuple(leaves), number))

    # Gradients.

    def backward_started(self, backward: Backward, roots: list[LiveNode], outputs: Any) -> None:
        """Once a pass has added into a gradient, its version no longer shows an earlier write."""
        if backward.is_nested:
            return
        self.flush()
        self._by_hand.forget_gradients()
        if backward.is_grad:
            return
        followed = self._followed.items()
        self._in_pass, leaves = [], {}
        for owner, source in followed:
            parameters = self._parameters_of(owner, source, is_for_a_pass=True)
            self._in_pass.append((owner, source, parameters))
            for parameter in parameters:
                leaves[cpython.identity(parameter)] = parameter
        self._in_pass_leaves, self.probes.parameters = leaves, set(leaves)
        self._look_at(self._in_pass_leaves.values())
        self._last_pass, self._is_in_pass = backward, True

    def backward_returned(self, backward: Backward, returned: Returned) -> None:
        if backward.is_grad:
            self._note_results(returned, backward.id)
            return
        self._look_at(self._in_pass_leaves.values())
        filled = self._filled
        (self._eager.difference_update if is_capturing() else self._eager.update)(filled)
        unwritten = [leaf for leaf in filled if not filled[leaf] and leaf in self._grads]
        self._write("filled", unwritten, backward, backward.id)
        for owner, source, parameters in self._in_pass:
            is_idle = filled.keys().isdisjoint(map(id, parameters))
            source.passes_left = source.passes_left - 1 if is_idle else _PASSES_FOLLOWED
            if not source.passes_left:
                self._followed.discard(owner)

    def graph_replayed(self, event: Event) -> None:
        """It may have written any other gradient, and bumped no version."""
        if not self._is_in_pass:
            self.flush()
            self._write("replaced", self._grads.keys() - self._eager, event)

    def filled_in_this_pass(self) -> list[Tensor]:
        return [leaf for key, leaf in self._in_pass_leaves.items() if key in self._filled]

    def _note_results(self, returned: Returned, call: int) -> None:
        for leaf, gradient in returned:
            if isinstance(leaf, Tensor) and id(leaf) not in self._stepped:
                self._hand_over(leaf, gradient, call)

    def _hand_over(self, leaf: Tensor, gradient: Tensor | None, asker: Hashable) -> None:
        """The program may write it into the leaf, or skip a leaf that has none."""
        if gradient is not None:
            self._by_hand.gradient_taken(read_state(leaf), read_state(gradient), asker)
        elif leaf.requires_grad:
            self._by_hand.none_taken(read_state(leaf), asker)

    def backward_ended(self, backward: Backward) -> None:
        self._in_pass, self._in_pass_leaves, self._is_in_pass, self._filled = [], {}, False, {}
        self.walks = {}

    def _look_at(self, leaves: Iterable[Tensor]) -> None:
        self.flush()
        plain, others = [], []
        for leaf in leaves:
            if tensors.is_plain_leaf(leaf):
                plain.append(leaf)
            else:
                others.append((leaf, None))
        self._write_changes([*zip(plain, grads_of(plain), strict=True), *others])

    def _write_changes(self, pairs: list[tuple[Tensor, Tensor | None]]) -> None:
        """What has happened to each leaf's gradient since the last look."""
        filled, changed, replaced, cleared = [], [], [], []
        grads, last_pass = self._grads, self._last_pass
        for leaf, grad in pairs:
            known = grads.get(key := cpython.identity(leaf))
            if grad is None:
                if known:
                    cleared.append(key)
                    del grads[key]
            elif known and _is_unchanged(grad, known[0]):
                if known[1] is not last_pass:
                    grads[key] = known[0], last_pass
            else:
                state = tensors.read_state(grad)
                has_run = self._is_in_pass or last_pass is not (known[1] if known else None)
                # Under `create_graph`, a pass adds to a gradient out of place.
                may_move = has_run and last_pass is not None and last_pass.create_graph
                if known and known[0].storage != state.storage and not may_move:
                    replaced.append(key)
                elif known and not has_run:
                    changed.append(key)
                if has_run:
                    filled.append(key)
                self._remember(key, state)
        self._write("cleared", cleared)
        self._write("replaced", replaced)
        self._write("changed", changed)
        self._write("filled", filled, last_pass, last_pass.id if last_pass else None)
        if self._is_in_pass:
            self._filled |= dict.fromkeys(filled, True)

    def _remember(self, leaf: int, grad: TensorState) -> None:
        self._grads[leaf] = grad, self._last_pass
        self._leaves.setdefault(grad.storage, {})[grad.offset] = leaf
        if len(self._leaves) > self._next_sweep:
            known = [(key, each) for key, each in self._grads.items() if _is_alive(each[0])]
            self._grads.clear()
            self._eager &= {key for key, _ in known}
            self._leaves.clear()
            for key, each in known:
                self._grads[key] = each
                self._leaves.setdefault(each[0].storage, {})[each[0].offset] = key
            self._next_sweep = max(_LEAST_SWEPT, 2 * len(self._leaves))

    def grad_read(self, leaf: Tensor, frame: LiveFrame, offset: int) -> None:
        """This is also how a leaf that is in no model and no optimizer comes to be known."""
        known = self._grads.get(id(leaf))
        if (grad := leaf.grad) is not None:
            if not (known and _is_unchanged(grad, known[0])):
                # A flush would split the rows of a loop over parameters.
                self._write_changes([(leaf, grad)])
            self._gather("unscaled" if frame.code.in_scaler else "read", [id(leaf)], frame, offset)
        if not (id(leaf) in self._stepped or frame.optimizer or frame.code.in_scaler):
            self._hand_over(leaf, grad, (frame.code, offset))

    def grad_set(self, leaf: Tensor, grad: Any, frame: LiveFrame, offset: int) -> None:
        known = self._grads.pop(key := cpython.identity(leaf), None)
        if grad is None or not isinstance(grad, Tensor):
            self._gather("cleared", [key], frame, offset)
            return
        self._remember(id(leaf), read_state(grad))
        # `p.grad *= 2` writes in place, and then assigns the very same tensor.
        if not (known and _is_unchanged(grad, known[0])):
            self._gather("replaced", [id(leaf)], frame, offset)

    def optimizer_clearing(self, leaves: list[Tensor], event: Event) -> None:
        cleared = list(map(id, leaves))
        for key in cleared:
            self._grads.pop(key, None)
        if cleared:
            self._gather("cleared", cleared, event.frame, event.offset)

    def after_write(self, op: Op, targets: list[Tensor]) -> None:
        if op.name == "set_data" and is_a_move(op):
            self._follow_a_move(op.inputs[0], op.outputs[0])
            return
        self._note_use(op, op.outputs, _action_of)
        if self._by_hand.waiting and not op.optimizer:
            before = states_in(op.args[:1] if op.callee.is_in_place else op.outputs)  # type: ignore[attr-defined]
            leaves = self._by_hand.updated_by(op, before)
            if leaves:
                identities = [leaf.identity for leaf in leaves]
                row = self._gather("applied", identities, op.frame, op.offset, op)
                row.updated += map(read_state, targets) if op.name == "set_data" else leaves

    def _follow_a_move(self, before: TensorState, after: TensorState) -> None:
        """`Module.to` takes each gradient along, with the values that it had."""
        for leaf in self._leaves_under(before) if before.storage in self._leaves else ():
            if self._grads[leaf][0].identity == before.identity:
                self._remember(leaf, after)

    def after_escape(self, op: Op, args: Any, result: object) -> None:
        if op_facts.EXPORTS[op.name]:
            self._note_use(op, op.inputs, lambda _: "exported")

    def _note_use(
        self, op: Op, states: Iterable[TensorState], action_of: Callable[[Op], GradAction]
    ) -> None:
        leaves = []
        for tensor in states:
            for leaf in self._leaves_under(tensor) if tensor.storage in self._leaves else ():
                leaves.append(leaf)
                if tensor.identity == self._grads[leaf][0].identity:
                    self._remember(leaf, tensor)
        if leaves:
            self._gather(action_of(op), leaves, op.frame, op.offset, op)

    def _leaves_under(self, tensor: TensorState) -> list[int]:
        by_offset = self._leaves[tensor.storage]
        exact = self._grads.get(by_offset.get(tensor.offset, 0))
        is_exact = exact and exact[0].footprint == tensor.footprint
        candidates = [by_offset[tensor.offset]] if is_exact else by_offset.values()
        known = ((leaf, self._grads.get(leaf)) for leaf in candidates)
        return [leaf for leaf, grad in known if grad and _overlap(grad[0], tensor)]

    def _gather(
        self,
        action: GradAction,
        leaves: list[int],
        frame: Frame,
        offset: int,
        op: Op | None = None,
    ) -> _Gathered:
        if len(self._gathered) > _MOST_GATHERED:
            self.flush()
        if self._is_in_pass and action in ("replaced", "changed"):
            # FSDP assigns a gradient, or adds to it, from Python.
            self._filled.update(dict.fromkeys(leaves, False))
        key = action, frame, offset
        if (row := self._gathered.get(key)) is None:
            row = self._gathered[key] = _Gathered(op)
        row.leaves += leaves
        if len(row.leaves) > 64 * _MOST_GATHERED:
            row.leaves = list(dict.fromkeys(row.leaves))
            row.updated = list({leaf.identity: leaf for leaf in row.updated}.values())
        return row

    def flush(self) -> None:
        gathered, self._gathered = self._gathered, {}
        for (action, frame, offset), row in gathered.items():
            leaves, op = tuple(dict.fromkeys(row.leaves)), row.op
            if op and row.updated:
                updated = {leaf.identity: leaf for leaf in row.updated}
                # Until an optimizer has stepped, a trial move of its weights looks like one.
                if self.held.isdisjoint(updated):
                    updated = self._by_hand.skipped_beside(updated) | updated
                optimizer = self._by_hand.optimizer_of(op, tuple(updated.values()))
                step = Step(row.moment, frame, offset, optimizer, (None,), leaves)
                self._write_step(step, row.just_after)
                continue
            by = op.id if op else None
            self.probes.write(GradEvent(row.moment, frame, offset, action, leaves, by))
            # `clip_grad_value_` can take two ops, of which this is the second.
            if op and op_facts.CLAMPS[op.name] and op.name != "_foreach_clamp_max_":
                bounds = (
                    abs(n) if isinstance(n, (int, float)) else n
                    for n in op.given[1:]
                    if n is not None
                )
                self._write_clip(Event(row.just_after, frame, offset), leaves, next(bounds, None))

    def cell_ending(self, error: BaseException | None, is_final: bool, since: int) -> None:
        self.flush()

    def _write(
        self, action: GradAction, leaves: Iterable[int], at: Event | None = None, by: Any = None
    ) -> None:
        if leaves:
            frame, offset = (at.frame, at.offset) if at else (_UNSEEN, 0)
            self.probes.write(GradEvent(tick(), frame, offset, action, tuple(leaves), by))

    def completed(self, recording: Recording, since: int) -> Recording:
        """A model's row can be older than the buffer, or than the trace."""
        sources = (source for _, source in self._sources.items())
        current = [source.row for source in sources if source.row and source.used_at >= since]
        return replace(recording, training_rows=[*current, *recording.training_rows])


def _tensors_among(groups: Iterable[Any]) -> list[Tensor]:
    found = []
    for group in groups:
        for each in group["params"]:
            if type(each) is Parameter or isinstance(each, Tensor):
                found.append(each)
    return found


def _rate_of(group: dict[str, Any]) -> float | None:
    """A tensor stands for it under `torch.compile`, so that a new rate compiles nothing anew."""
    rate = group.get("lr")
    if type(rate) is Tensor and rate.is_cpu and rate.numel() == 1 and may_compute():
        rate = rate.item()
    return float(rate) if isinstance(rate, (int, float)) else None


def _with_facts(listed: list[Tensor], skips_lazy: bool) -> tuple[list[Tensor], list[object]]:
    """What has to change in some parameters for their owner to get a new row."""
    parameters: list[Tensor] = []
    facts: list[object] = []
    for each in listed:
        if type(each) is Parameter or not (skips_lazy and is_lazy(each)):
            parameters.append(each)
            facts.append(cpython.identity(each))
            facts.append(each.requires_grad)
            facts.append(tensors.storage_key(each))
    return parameters, facts


def _is_alive(grad: TensorState) -> bool:
    return grad.reference is None or grad.reference() is not None


def _is_unchanged(grad: Tensor, known: TensorState) -> bool:
    """A new tensor can have the address and the version of one that has been freed."""
    is_same = cpython.identity(grad) == known.identity and _is_alive(known)
    return is_same and (known.version is None or version_of(grad) == known.version)


def _overlap(first: TensorState, second: TensorState) -> bool:
    def end(state: TensorState) -> float:
        if state.shape is None or state.strides is None or state.shard:
            return math.inf
        return state.offset + extent_of(state.shape, state.strides)

    is_shared = first.storage == second.storage
    return is_shared and first.offset < end(second) and second.offset < end(first)


def _action_of(op: Op) -> GradAction:
    name = op.name
    if op_facts.ZEROES[name] or (op_facts.ZEROES_IF_GIVEN_0[name] and op.given[1:2] == (0,)):
        return "cleared"
    if op_facts.OVERWRITES[name] or "out" in (op.kwargs or ()):
        return "replaced"
    if op_facts.CLAMPS[name] or op.frame.library_file == CLIP_FILE:
        return "clipped"
    if op.frame.in_scaler:
        return "unscaled"
    return "scaled" if op_facts.SCALES_IN_PLACE[name] else "changed"
