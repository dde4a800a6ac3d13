"""Measuring each leaf's `.grad` once a backward call is over, or what `grad` returns for it."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterable, Sequence
from operator import is_
from typing import Any
from weakref import ref

import torch
from torch import Tensor
from torch.nn import Parameter

from workbench.analysis.steps import scaling_of
from workbench.common import cpython
from workbench.common.backoff import Backoff
from workbench.common.clock import tick
from workbench.common.ranks import current_rank
from workbench.record.graph import Backward, Node, NodeRun
from workbench.record.ops import Op
from workbench.record.readings import NonfiniteEndpoint
from workbench.record.training import (
    Gradient,
    GradientNorms,
    GradientState,
    Leaf,
    ParameterPath,
    Step,
    Updates,
)
from workbench.recorder import values
from workbench.recorder.probe import LiveGradients, Probe, Probes, Returned
from workbench.recorder.probes.returned_gradients import ReturnedGradients, Share
from workbench.recorder.probes.step_numbers import StepNumbers
from workbench.recorder.probes.training import Training
from workbench.recorder.values import LEAST_FLOAT32_ROOT, Numbers
from workbench.torchapi import module_calls, modules, tensors
from workbench.torchapi.frames import LiveFrame
from workbench.torchapi.graph import (
    ACCUMULATE_GRAD,
    HeldLeaf,
    LiveNode,
    reachable,
    row_of,
    weak_leaf,
)
from workbench.torchapi.modes import may_compute
from workbench.torchapi.tensors import (
    LAZY_DEVICES,
    PLAIN_TENSORS,
    has_grad_hooks,
    is_readable,
    local_part,
    norms_and_peaks,
    read_state,
    version_of,
)
from workbench.torchapi.threads import grads_of

_LEAST_SWEPT = 256
_LAYOUTS = (torch.strided, torch.sparse_coo)
# Looking a member up in its enum is slow, and these are needed for each parameter.
_MEASURED, _NONFINITE = GradientState.MEASURED, GradientState.NONFINITE
_MISSING, _UNMEASURED = Gradient(GradientState.MISSING), Gradient(GradientState.UNMEASURED)


class GradientNormProbe(Probe):
    def __init__(self, probes: Probes) -> None:
        super().__init__(probes)
        self._measured_at = 0
        self.numbers = StepNumbers(probes)
        self._calls = ReturnedGradients(self.numbers)
        self._loose: dict[int, ref[HeldLeaf]] = {}
        """The leaves in live graphs that no model or optimizer was last seen to list."""
        self._next_sweep = _LEAST_SWEPT
        self._walks = Backoff(2)
        self._paths: dict[int, tuple[Any, Any]] = {}
        """By model, the names in its tree at the last pass, and its parameters' paths."""
        self._leaves: dict[int, tuple[Leaf, int]] = {}
        """Those of the last pass, each with its `storage_key`."""
        self.backward_ended(None)

    def cell_started(self) -> None:
        self._measured_at = tick()

    def stopped(self) -> None:
        self.values.known_finite = []

    def backward_ended(self, backward: Backward | None) -> None:
        self._reached: dict[int, tuple[Tensor, bool]] = {}
        """By id, each leaf that the pass came to, and whether a gradient arrived there."""
        self._has_an_unhooked_pass = False
        """In a routine step, a reentrant checkpoint's own pass has none, even if the outer has."""
        self._runs_python = False
        self._sent: dict[int, float | None] = {}
        """By a leaf's node, the norm on its way there. None once a second one has been sent."""
        self._norms: dict[int, float] = {}
        self._before_hooks: dict[int, Numbers] = {}
        """By leaf, what arrived there, in case a hook takes a step with it and then clears it."""
        self._measured: list[tuple[Leaf, Numbers | None]] = []
        self._scale: Numbers = []
        self.is_scaled = False
        self.latest: list[tuple[Leaf, Gradient]] = []
        """Of the pass that is ending."""
        self.returned: dict[int, Numbers] = {}
        """By leaf, the norm and extremes of what `grad` has returned for a step."""
        self._before: dict[int, tuple[Tensor, object]] = {}
        """By id, each loose leaf, with a mark of its gradient as the pass began."""

    @property
    def loss_scale(self) -> float:
        return next(filter(None, self._scale), 1.0)

    @property
    def first_parameter(self) -> int | None:
        """Of the largest model that this pass reached. A wrapper made anew has the same one."""
        reached = (leaf.owner for leaf, reading in self._measured if reading is not None)
        if (path := next(filter(None, reached), None)) is None:
            return None
        own = (leaf for leaf, _ in self._measured if leaf.owner and leaf.owner.model == path.model)
        return next(own).tensor.identity

    def leaf_added(self, node: LiveNode, op: Op | None) -> None:
        if (identity := id(node.variable)) not in self.probes.parameters:
            self._loose[identity] = weak_leaf(node)
            if len(self._loose) > self._next_sweep:
                self._sweep()

    def _sweep(self) -> list[Tensor]:
        listed = self.probes.parameters
        known = ((key, each) for key, each in self._loose.items() if key not in listed)
        held = {key: leaf for key, each in known if (leaf := each()) is not None}
        self._loose = {key: ref(leaf) for key, leaf in held.items()}
        self._next_sweep = max(_LEAST_SWEPT, 2 * len(held))
        return [leaf.tensor for leaf in held.values()]

    def backward_started(self, backward: Backward, roots: list[LiveNode], outputs: Any) -> None:
        self._has_an_unhooked_pass |= not backward.has_hooks
        self._runs_python |= backward.has_hooks or any(
            row and row.needs_hooks for row in map(row_of, roots)
        )
        if backward.is_nested or backward.has_hooks:
            return
        # A leaf's node can be older than the trace, if each graph overlaps with the next.
        for node in reachable(roots) if self._walks.is_due(backward.user_frame) else ():
            if type(node) is ACCUMULATE_GRAD:
                self.leaf_added(node, None)
        self._before = _with_marks(self._sweep())

    def _reach_without_hooks(self) -> None:
        filled = self.probes.get(Training).filled_in_this_pass()
        now = _with_marks([leaf for leaf, _ in self._before.values()])
        for key, (leaf, mark) in now.items():
            if mark not in (None, self._before[key][1]):
                filled.append(leaf)
        self._reached |= {cpython.identity(tensor): (tensor, True) for tensor in filled}
        self._norms.clear()  # An inner pass may have had hooks, and this one has added more.

    def node_ended(
        self, node: LiveNode, row: Node, sent: LiveGradients, got: LiveGradients, frees: bool
    ) -> None:
        """A norm also shows that a gradient is finite, so the largest tensors are read once."""
        if not (row.leaves and row.run and row.run.sent and may_compute()):
            return
        leaves, finite = [leaf.id for leaf in row.leaves], []
        for parent, gradient, state in zip(row.parents, sent, row.run.sent, strict=False):
            if gradient is not None and state and parent in leaves:
                norm = None if parent in self._sent else self.values.norm(gradient)
                self._sent[parent] = norm
                finite += [state] if norm else []
        self.values.known_finite = finite

    def node_started(self, node: LiveNode, row: Node, run: NodeRun, got: LiveGradients) -> None:
        if row.leaf is None:
            return
        leaf, norm = node.variable, self._sent.get(row.id)
        # Reentrant checkpoints reach their parameters in passes of their own.
        if len(self.probes.running) == 1 or isinstance(leaf, Parameter):
            had_arrived = self._reached.get(id(leaf), (None, False))[1]
            self._reached[id(leaf)] = leaf, had_arrived or any(run.received)
        # The norm is that of `.grad` only if nothing else goes into it.
        if norm and not has_grad_hooks(leaf) and leaf.is_leaf and leaf.grad is None:
            self._norms[id(leaf)] = norm
        else:
            self._norms.pop(id(leaf), None)
        if tensors.has_post_accumulate_hooks(leaf) and may_compute():
            is_all = leaf.is_leaf and leaf.grad is None
            summary = norm_and_extremes(got[0]) if is_all else None
            self._before_hooks[id(leaf)] = [] if summary is None else self.values.of(summary)

    def grad_read(self, leaf: Tensor, frame: LiveFrame, offset: int) -> None:
        """Another leaf's hook or a callback may go on to change it before the pass is over."""
        self._norms.pop(id(leaf), None)

    def grad_set(self, leaf: Tensor, grad: Any, frame: LiveFrame, offset: int) -> None:
        self._norms.pop(id(leaf), None)

    def backward_returned(self, backward: Backward, returned: Returned) -> None:
        """Also lists the parameters that got nothing, in the models that took part."""
        if not may_compute():
            return
        if scaling := scaling_of(self.log, backward):
            self._scale, self.is_scaled = self.values.factor_of(scaling), True
        if returned:
            # A custom backward can fill `.grad` by a pass of its own.
            if not self._reached:
                self._read_returned(backward, returned)
                return
        elif not backward.has_hooks:
            self._reach_without_hooks()
        elif self._has_an_unhooked_pass:
            for leaf in self.probes.get(Training).filled_in_this_pass():
                self._reached[id(leaf)] = leaf, True
                self._norms.pop(id(leaf), None)
        if not (reached := self._reached):
            return
        norms = {} if current_rank() else self._norms  # Other ranks add to them after they arrive.
        owned = self._parameters_of_models(backward)
        loose = [(tensor, None) for key, (tensor, _) in reached.items() if key not in owned]
        if sharded := _shards_among(owned):
            # FSDP's graph has gathered copies, whose gradients it has by now moved to the shards.
            loose = [(tensor, None) for tensor, _ in loose if tensor.grad is not None]
            reached = reached | {key: (t, t.grad is not None) for key, t in sharded.items()}
        self._calls.filled(reached)
        grads = {key: leaf.grad for key, (leaf, has_arrived) in reached.items() if has_arrived}
        self._list_leaves([*owned.values(), *loose], self._read_gradients(grads, norms))

    def _read_returned(self, call: Backward, returned: Returned) -> None:
        given = (pair for pair in returned if isinstance(pair[0], Tensor))
        pairs = [pair for pair in given if tensors.is_plain_leaf(pair[0])]
        share = self._calls.share_of(call, [leaf for leaf, _ in pairs])
        if share is Share.NONE:
            return
        grads = {id(leaf): gradient for leaf, gradient in pairs if gradient is not None}
        if share is not Share.FURTHER_PART:
            self.returned = self._read_gradients(grads, {})
        if share is not Share.PART:
            self._reached = {id(leaf): (leaf, True) for leaf, _ in pairs}
            owned = self._parameters_of_models(call)
            loose = [(leaf, None) for key, (leaf, _) in self._reached.items() if key not in owned]
            readings = {key: self.returned.get(key, []) for key in grads}
            self._list_leaves([*owned.values(), *loose], readings)

    def _list_leaves(
        self, leaves: list[tuple[Tensor, ParameterPath | None]], readings: dict[int, Numbers]
    ) -> None:
        known, self._leaves = self._leaves, {}
        for tensor, path in leaves:
            key, storage = cpython.identity(tensor), tensors.storage_key(tensor)
            entry = known.get(key)
            if entry is None or not _is_still(entry, storage, path):
                entry = Leaf(read_state(tensor), path), storage
            self._leaves[key] = entry
            self._measured.append((entry[0], readings.get(key)))
        self._measured_at = tick()

    def _read_gradients(self, grads: dict[int, Any], norms: dict[int, float]) -> dict[int, Numbers]:
        """A few calls read all the plain gradients of one accelerator and dtype."""
        readings: dict[int, Numbers] = {}
        others: dict[int, Any] = {}
        for key, grad in grads.items():
            if grad is not None and (norm := norms.get(key) or self.values.norm(grad)):
                readings[key] = [norm, norm, norm]  # The extremes would add nothing.
            elif grad is None and key in self._before_hooks:
                readings[key] = self._before_hooks[key]
            else:
                others[key] = grad
        alike: dict[object, dict[int, Tensor]] = defaultdict(dict)
        for key, grad in others.items():
            is_elsewhere = is_readable(grad) and not values.is_cpu(grad)
            if is_elsewhere and grad.is_floating_point() and grad.dtype is not torch.float64:
                alike[grad.device, grad.dtype][key] = grad
            else:
                summary = norm_and_extremes(grad)
                readings[key] = [] if summary is None else self.values.of(summary)
        for own in alike.values():
            readings |= zip(own, self.values.rows(norms_and_peaks(list(own.values()))), strict=True)
        return readings

    def values_fetched(self, backward: Backward) -> None:
        if not self._measured:
            return
        given = self.numbers.of_pass([(leaf, read is not None) for leaf, read in self._measured])
        by_number: dict[int, list[tuple[Leaf, Gradient]]] = defaultdict(list)
        scale = self.loss_scale
        for (leaf, read), number in zip(self._measured, given, strict=True):
            gradient = _gradient_of(read, scale)
            if number:
                by_number[number].append((leaf, gradient))
            if self.returned:  # These are in no `.grad`.
                continue
            self.latest.append((leaf, gradient))
            if gradient.state is _NONFINITE and current_rank():
                self.probes.write(NonfiniteEndpoint(tick(), "reduced", "nan or inf", leaf.tensor))
        for number, pairs in by_number.items():
            leaves = shared([leaf for leaf, _ in pairs], self.log.norms)
            self.probes.write(GradientNorms(tick(), number, leaves, [each for _, each in pairs]))

    def step_written(self, step: Step) -> None:
        if counted := self.numbers.counted_by_pass(step):
            self.log.norms.renumber(counted, 1)
        self.numbers.advance(step)
        self._calls.stepped(step.applied)

    def _parameters_of_models(self, backward: Backward) -> dict[int, tuple[Tensor, ParameterPath]]:
        models, known, self._paths = [], self._paths, {}
        # FSDP's hooks put other parameters into the modules as the pass goes.
        walks = {} if self._runs_python else self.probes.get(Training).walks
        for called, model in module_calls.outermost_modules().items():
            parameters, _, names = walks.get(id(model)) or modules.walk_parameters(model)
            listed, paths = known.get(called.id, ((), ()))
            if listed != names:
                paths = _paths_in(called.id, model)
            self._paths[called.id] = names, paths
            trained = {}
            for tensor, path in zip(parameters, paths, strict=True):
                if tensor.requires_grad and (key := cpython.identity(tensor)) not in trained:
                    trained[key] = tensor, path
            if called.called_at > self._measured_at or not self._reached.keys().isdisjoint(trained):
                models.append(trained)
        # A part of a model can be called on its own too, and the whole has the better names.
        models.sort(key=len, reverse=True)
        owned = models[0] if models else {}
        for trained in models[1:]:
            owned |= {key: pair for key, pair in trained.items() if key not in owned}
        return owned


def _paths_in(key: int, model: torch.nn.Module) -> list[ParameterPath]:
    found, type_name = modules.parameters_under(model), type(model).__name__
    return [ParameterPath(key, type_name, path, name) for path, _, name, _ in found]


def _shards_among(owned: dict[int, tuple[Tensor, ParameterPath]]) -> dict[int, Tensor]:
    return {
        key: tensor
        for key, (tensor, _) in owned.items()
        if type(tensor) is not Parameter and local_part(tensor) is not None
    }


def _is_still(known: tuple[Leaf, int], storage: int, path: ParameterPath | None) -> bool:
    """A new storage can have the address of one that has been freed."""
    state, owner = known[0].tensor, known[0].owner
    is_alive = state.live_storage() is not None
    return owner is path and known[1] == storage and is_alive and state.shard is None


def _with_marks(listed: list[Tensor]) -> dict[int, tuple[Tensor, object]]:
    """A mark differs once a pass has filled or added to the gradient. None if there is none."""
    leaves = [each for each in listed if tensors.is_plain_leaf(each)]
    return {
        id(leaf): (leaf, None if grad is None else (id(grad), version_of(grad)))
        for leaf, grad in zip(leaves, grads_of(leaves), strict=True)
    }


def shared(leaves: list[Leaf], rows: Sequence[GradientNorms | Updates]) -> Sequence[Leaf]:
    """Rows over the same leaves keep one list between them."""
    if rows and len(latest := rows[-1].leaves) == len(leaves) and all(map(is_, latest, leaves)):
        return latest
    keys, recent = _keys(leaves), (rows[-index].leaves for index in range(1, min(len(rows), 6) + 1))
    return next((each for each in recent if len(each) == len(keys) and _keys(each) == keys), leaves)


def _keys(leaves: Iterable[Leaf]) -> list[Any]:
    return [(state.identity, state.storage, path) for state, path in leaves]


def _gradient_of(numbers: Numbers | None, scale: float) -> Gradient:
    if not numbers:
        return _MISSING if numbers is None else _UNMEASURED
    norm, peak = numbers[0], max(-numbers[1], numbers[2])
    if not math.isfinite(peak):
        return Gradient(_NONFINITE)
    if peak == 0:
        return Gradient(GradientState.ZERO)
    if math.isinf(norm) or (peak < LEAST_FLOAT32_ROOT and norm < peak):
        return Gradient(GradientState.BEYOND_RANGE, peak / scale)
    return Gradient(_MEASURED, norm / scale)


def norm_and_extremes(gradient: Tensor | None) -> Tensor | None:
    """They stay on the device. A norm alone mistakes tiny for zero."""
    if (local := local_part(gradient)) is not None:
        gradient = local
    if gradient is None or type(gradient) not in PLAIN_TENSORS:
        return None
    if gradient.device.type in LAZY_DEVICES or gradient.layout not in _LAYOUTS:
        return None
    try:
        elements = gradient.detach()
        if elements.is_sparse:
            elements = elements.coalesce().values()
        if elements.is_complex():
            elements = torch.view_as_real(elements.resolve_conj())
        dtype = torch.float64 if elements.dtype is torch.float64 else torch.float32
        norm: Tensor = torch.linalg.vector_norm(elements, dtype=dtype)
        if values.is_cpu(norm) and LEAST_FLOAT32_ROOT < norm.item() < math.inf:
            return norm.expand(3)  # Neither zero nor out of range, so the extremes add nothing.
        return torch.stack([norm, *(extreme.to(dtype) for extreme in values.extremes_of(elements))])
    except (RuntimeError, IndexError):  # Empty, nested, or no memory to spare.
        return None
