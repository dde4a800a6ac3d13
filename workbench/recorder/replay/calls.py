"""Running recorded calls again, on tensors of our own.

It runs only torch's functions, and never a hook, a custom Function's Python or a collective. It
reads the program's memory through new tensors, and copies whatever a call would write to.
"""

from __future__ import annotations

import ast
import contextlib
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from workbench.analysis import naming, op_facts, reentrant
from workbench.analysis.history import is_a_move, statistics_updated_by, written_by
from workbench.common.quiet import without_warnings
from workbench.record.data import CONSTRUCTORS, Data
from workbench.record.messages import is_out_of_memory
from workbench.record.ops import Op
from workbench.record.tensors import TensorState
from workbench.recorder.mode import unrecorded
from workbench.recorder.probes.tape import Tape, is_outlined
from workbench.recorder.replay.functions import only_passing_on, with_own_kernels
from workbench.torchapi import modes
from workbench.torchapi.arguments import flatten_tensors
from workbench.torchapi.devices import random_state_of, set_random_state, without_sync_debug_mode
from workbench.torchapi.functions import is_repeatable
from workbench.torchapi.tensors import base_of, tensor_over

_ALWAYS_COPIED_BYTES = 2**16
"""Running statistics and observers are written to with no sign, and are this small."""
_RENORMALISING = ("embedding", "embedding_bag")
"""Their `max_norm` shortens some rows of the weight, and a second time changes nothing."""
IS_GONE = "is gone"
_SLICE = re.compile(r"-?\d*:-?\d*(:-?\d*)?")


class Gone(LookupError):
    """A tensor cannot be had. The message says why, as a clause."""


class Call(NamedTuple):
    """One recorded call, made again."""

    op: Op
    args: tuple[Any, ...]
    results: list[Tensor]
    """One for each of the op's outputs."""


@contextlib.contextmanager
def apart_from_the_program() -> Iterator[None]:
    """With none of the modes, hooks and warnings that the program has turned on."""
    with (
        unrecorded(),
        modes.DisableTorchFunction(),
        modes.without_saved_tensors_hooks(),
        modes.DisableAutocast(),
        torch.inference_mode(False),
        torch.autograd.set_detect_anomaly(False),
        without_warnings(),
        without_sync_debug_mode(),
    ):
        yield


class Replay:
    """Use it `apart_from_the_program`."""

    def __init__(self, ops: Sequence[Op], leaves: Iterable[TensorState], tape: Tape) -> None:
        """`ops` go up to the present, so that later writes are known."""
        self._ops = [op for op in ops if not (op.is_in_backward or _moves_nowhere(op))]
        self._leaves, self._tape = {leaf.storage for leaf in leaves}, tape
        self._random_states = tape.random_states()
        pairs = reentrant.recomputations(ops).items()
        self._checkpointed = {op.id for op, again in pairs if again is None or again.grad_enabled}
        # A reentrant checkpoint makes leaves of its arguments, which are no weights for that.
        self._leaves -= {
            key for op in ops if op.id in self._checkpointed for key in op.new_storages
        }
        self._passing_on = only_passing_on(self._ops)
        self._written_at = {each.storage: op.id for op in ops for each in written_by(op)}
        self._kernels = with_own_kernels(self._ops, self._written_at)
        self._moved: dict[int, TensorState] = {}
        """By a weight's old storage, what `.data =` has put in its place since."""
        for op in reversed(ops):
            if op.name == "set_data" and op.outputs and op.outputs[0].has_layout_of(op.inputs[0]):
                now = self._moved.get(op.outputs[0].storage, op.outputs[0])
                if now.dtype == op.inputs[0].dtype and op.inputs[0].storage in self._leaves:
                    self._moved[op.inputs[0].storage] = now
        self._tensors: dict[tuple[int, int], Tensor] = {}
        self._from_vmap: dict[int, list[Tensor]] = defaultdict(list)
        """By recorded storage, the results of calls under `vmap`."""
        self._over: dict[int, Any] = {}
        """By recorded storage, the one that stands for it."""
        self._gone: dict[int, str] = {}
        self._to_copy: set[int] = set()
        self._recomputed: set[int] = set()
        self.leaves: list[tuple[TensorState, Tensor]] = []
        self.changed: list[TensorState] = []
        """Inputs that have been written to since, and so were taken as they are now."""
        self.taken: dict[TensorState, int] = {}
        """All the inputs that were read from the program's memory, each with its first op's id."""
        self.failed: dict[int, str] = {}
        """By op id, why it could not be repeated."""
        self.stand_ins: list[str] = []
        """Why some results were taken from memory, and so not seen being computed."""
        self.cuts: list[tuple[TensorState, Tensor]] = []
        """Tensors whose graph could not be made again, each with the leaf that stands for it."""

    # Which calls to make.

    def plan(
        self, wanted: Iterable[TensorState], until: int, is_suspect: Callable[[Tensor], bool] | None
    ) -> list[Op]:
        """The calls up to `until` that lead to these tensors, which are always recomputed.

        An input that is still in memory is taken from there, unless it `is_suspect`. If that is
        given, the calls before a Function with its own kernel are planned too.
        """
        wanted = list(wanted)
        alive = {each.storage: each.live_storage() is not None for each in wanted}
        given = {each.key for each in wanted}
        needed, planned, judged = set(alive), [], set()
        if is_suspect:
            self._leaves -= self._detached_results(needed, is_suspect)
        self._recomputed = {key for key in needed if not (alive[key] and key in self._leaves)}
        in_kernels = {op.id for inside in self._kernels.values() for op in inside}
        for op in reversed(self._ops):
            touched = [each for each in op.outputs if each.storage in needed]
            if op.id > until or not touched or op.id in in_kernels:
                continue
            if op.name.endswith(".apply") and not (is_suspect and op.id in self._kernels):
                # The calls inside it make its results, unless it has a kernel of its own.
                if op.id in self._kernels:
                    planned.append(op)
                continue
            if self._recomputed.isdisjoint(each.storage for each in touched):
                # Of a weight, only the views in use count: its values are there already.
                is_a_view = any(each.storage == touched[0].storage for each in op.inputs)
                views = {each.key for each in touched} & given
                views -= {each.key for each in op.inputs}
                is_in_use = views or op.id in self._tape.unbatched
                if not (is_a_view and is_in_use and self._makes_a_graph(op) and not written_by(op)):
                    continue
                given -= views
            planned.append(op)
            given.update(each.key for each in op.inputs)
            self._to_copy.update(each.storage for each in written_by(op))
            for state in op.inputs[1:] if op_facts.TAKES_ONLY_A_SHAPE[op.name] else op.inputs:
                storage, is_alive = state.storage, state.live_storage() is not None
                if state.requires_grad or not is_alive:
                    needed.add(storage)
                if (is_alive and storage in self._leaves) or storage in self._moved:
                    continue
                is_current = is_alive and self._written_at.get(storage, 0) < op.id
                if is_current and is_suspect and not state.requires_grad and storage not in judged:
                    judged.add(storage)
                    is_current = (live := tensor_over(state)) is None or not is_suspect(live)
                if state.requires_grad or op.id in self._checkpointed or not is_current:
                    needed.add(storage)
                    self._recomputed.add(storage)
        return self._without_old_writes(planned[::-1])

    def _detached_results(self, wanted: set[int], is_suspect: Callable[[Tensor], bool]) -> set[int]:
        """A pass that is split in two makes a leaf over a result, which is no weight for that."""
        made = (
            state
            for op in self._ops
            for state in op.outputs
            if state.requires_grad and state.storage in self._leaves
            if all(each.storage != state.storage for each in op.inputs)
            if any(each.requires_grad for each in op.inputs)
        )
        return {
            state.storage
            for state in made
            if state.storage in wanted
            or ((live := tensor_over(state)) is not None and is_suspect(live))
        }

    def _makes_a_graph(self, op: Op) -> bool:
        return op.grad_enabled or op.id in self._checkpointed or op.id in self._passing_on

    def _without_old_writes(self, planned: list[Op]) -> list[Op]:
        """Memory that no planned call makes has had its writes already."""
        made, kept = set(), []
        for op in planned:
            made |= (new := op.new_storages)
            made.update(state.storage for state in op.inputs[:1] if _fills_what_is_gone(op))
            written = written_by(op)
            is_old = written and all(each.storage not in made for each in written)
            has_a_graph = op.grad_enabled and any(each.requires_grad for each in op.outputs)
            if not is_old or has_a_graph or new:
                kept.append(op)
        return kept

    # Making them.

    def run(self, op: Op) -> Call | None:
        """None if it cannot be repeated. Its results may then be taken from memory."""
        try:
            call = self._call(op)
        except Gone as error:
            reason = str(error)
        except Exception as error:
            if is_out_of_memory(str(error)) or isinstance(error, MemoryError):
                raise
            reason = f"{_named(op)} failed when it was repeated: {str(error).splitlines()[0]}"
        else:
            for state, tensor in zip(op.outputs, call.results, strict=True):
                self._tensors[state.key] = tensor
                if state.strides is not None:  # A sparse tensor has no storage.
                    self._over[state.storage] = tensor.untyped_storage()
                    if op.id in self._tape.unbatched:
                        self._from_vmap[state.storage].append(tensor)
            return call
        self.failed[op.id] = reason
        for state in op.outputs:
            self._gone.setdefault(state.storage, reason)
            self._tensors.pop(state.key, None)
        for state in written_by(op):
            self._over.pop(state.storage, None)
        return None

    def from_memory(self, op: Op) -> Call | None:
        """A call that could not be repeated, if its inputs and the program's results are there."""
        end = [op, *self._kernels.get(op.id, ())][-1].id
        is_lost = any(tensor_over(s) is None or self.was_written_after(s, end) for s in op.outputs)
        is_unread = any(state.strides is None and state.requires_grad for state in op.inputs)
        if is_lost or is_unread or not op.inputs or self._tape.has_only_a_sample_of(op):
            return None
        try:
            args = tuple(self.tensor_of(s) for s in op.inputs if s.strides is not None)
        except Gone:
            return None
        for state in op.outputs:
            self._gone.pop(state.storage, None)
        return Call(op, args, list(map(self.tensor_of, op.outputs)))

    def _call(self, op: Op) -> Call:
        callee: Any = self._tape.unbatched.get(op.id, op.callee)
        if not is_repeatable(op) or self._tape.has_only_a_sample_of(op):
            raise Gone(f"{_named(op)} cannot be repeated")
        data = list(self._tape.data.get(op.id, ()))
        args = tuple(self._argument(each, op, data) for each in op.args)
        given = {name: each for name, each in (op.kwargs or {}).items() if name != "generator"}
        kwargs = {name: self._argument(each, op, data) for name, each in given.items()}
        if op.name == "grad":
            kwargs["retain_graph"] = True
        elif not op.inputs and op.outputs[0].device != "cpu":
            kwargs["device"] = op.outputs[0].device
        device = torch.device((op.inputs or op.outputs)[0].device).type
        with (
            torch.set_grad_enabled(self._makes_a_graph(op)),
            modes.autocasting(device, op.autocast),
            self._random_state(op, kwargs),
        ):
            results = flatten_tensors(callee.function(*args, **kwargs))
        if op.in_function and not self._makes_a_graph(op):
            # Such a view says that it requires grad, which would hide that the graph is cut here.
            results = [r.detach() if base_of(r) is not None else r for r in results]
        for state in op.outputs[len(results) :]:
            results.append(self.tensor_of(state, op))
        for state, tensor in zip(op.outputs, results, strict=True):
            if tuple(tensor.shape) != state.shape:
                raise Gone(f"{_named(op)} gave another shape when it was repeated")
        return Call(op, args, results)

    @contextlib.contextmanager
    def _random_state(self, op: Op, kwargs: dict[str, Any]) -> Iterator[None]:
        """The generator is put back after any call, since a name need not show that it draws."""
        recorded = self._random_states.get(op.id)
        made_on = torch.device(op.outputs[0].device)
        if recorded and recorded.device.type != made_on.type:
            recorded = None  # Else the call would draw from a generator that is not put back.
        if recorded is None and op_facts.RANDOM[op.name]:
            raise Gone(f"the random state for {_named(op)} is no longer kept")
        if recorded and not recorded.is_default:
            kwargs["generator"] = torch.Generator(recorded.device).set_state(recorded.state)
        current = random_state_of(made_on)
        try:
            if recorded and recorded.is_default:
                set_random_state(made_on, recorded.state)
            yield
        finally:
            set_random_state(made_on, current)

    def _argument(self, value: Any, op: Op, data: list[Any]) -> Any:
        if type(value) is TensorState:
            is_new = value.storage not in self._over and _fills_what_is_gone(op)
            if (is_new or op_facts.TAKES_ONLY_A_SHAPE[op.name]) and value is op.args[0]:
                return _shaped_like(value)
            return self.tensor_of(value, op)
        if type(value) is tuple:
            return tuple(self._argument(each, op, data) for each in value)
        if data and is_outlined(value):
            return data.pop(0)
        if is_outlined(value) or (type(value) is str and value.startswith("<")):
            what = (
                "data" if type(value) is Data and op.name in CONSTRUCTORS else f"argument {value}"
            )
            raise Gone(f"the {what} that {_named(op)} was given is not recorded")
        if type(value) is not str:
            return value
        if _SLICE.fullmatch(value):
            return slice(*(int(bound) if bound else None for bound in value.split(":")))
        return ast.literal_eval(value)

    def tensor_of(self, state: TensorState, user: Op | None = None) -> Tensor:
        """What stands for a recorded tensor, as of the calls so far. Raises Gone."""
        tensor = self._tensors.get(key := state.key)
        if tensor is None or tuple(tensor.shape) != state.shape:
            tensor = self._returned_by_vmap(state)
            if tensor is None:
                tensor = self._from_memory(state, user)
            self._tensors[key] = tensor
        if state.requires_grad and not tensor.requires_grad:
            tensor = tensor.detach().requires_grad_()
            is_leaf = state.storage in self._leaves
            (self.leaves if is_leaf else self.cuts).append((state, tensor))
            self._tensors[key] = tensor
        elif tensor.requires_grad and not state.requires_grad and user and user.grad_enabled:
            # A reentrant checkpoint has no graph if none of its arguments has one.
            return tensor if any(state == each for each in user.outputs) else tensor.detach()
        return tensor

    def _returned_by_vmap(self, state: TensorState) -> Tensor | None:
        """No call shows it moving the batch dimension of a result, or expanding one with none."""
        own = _extents(state.shape or (), state.strides or ())
        for tensor in reversed(self._from_vmap.get(state.storage, ())):
            starts_alike = tensor.storage_offset() == state.offset
            if starts_alike and _extents(tensor.shape, tensor.stride()) == own:
                return tensor.as_strided(state.shape, state.strides)  # type: ignore[arg-type]
        return None

    def _from_memory(self, state: TensorState, user: Op | None) -> Tensor:
        storage = self._over.get(state.storage)
        if storage is None and state.is_empty:
            # It has no values to lose. The cache of a transformer starts as such a tensor.
            return _shaped_like(state)
        if state.strides is None:
            raise Gone(f"{_input_named(state, user)} is sparse or nested, and cannot be read again")
        if storage is None:
            source = state if state.live_storage() is not None else self._moved.get(state.storage)
            if source is None or tensor_over(source) is None:
                reason = self._gone.get(state.storage)
                raise Gone(reason or f"{_input_named(state, user)} {IS_GONE}")
            storage = source.live_storage()
            if state.requires_grad and state.storage in self._gone:
                self.stand_ins.append(self._gone[state.storage])
            if user and state not in statistics_updated_by(user):
                self.taken.setdefault(state, user.id)
                # A write that reads its target would be made twice.
                may_repeat = op_facts.OVERWRITES[user.name] or user.name in _RENORMALISING
                if self.was_written_after(state, user.id - (not may_repeat)):
                    self.changed.append(state)
            if state.storage in self._to_copy or storage.nbytes() <= _ALWAYS_COPIED_BYTES:
                storage = storage.clone()
            self._over[state.storage] = storage
        empty = torch.empty(0, dtype=getattr(torch, state.dtype), device=storage.device)
        return empty.set_(storage, state.offset, state.shape, state.strides)  # type: ignore[arg-type]

    def is_a_result(self, state: TensorState) -> bool:
        return state.storage not in self._leaves

    def was_written_after(self, state: TensorState, moment: int) -> bool:
        return self._written_at.get(state.storage, 0) > moment

    def known(self, state: TensorState) -> Tensor | None:
        """Without making anything."""
        tensor = self._tensors.get(state.key)
        return None if tensor is None else tensor.detach()

    def with_its_graph(self, state: TensorState) -> Tensor | None:
        tensor = self._tensors.get(state.key)
        return None if tensor is None or tensor.grad_fn is None else tensor

    def agrees_with(self, state: TensorState, moment: int) -> bool | None:
        """With the program's own tensor, to within rounding. None if that is gone or changed."""
        own, ours = tensor_over(state), self.known(state)
        if own is None or ours is None or self.was_written_after(state, moment):
            return None
        # An accelerator's kernels may add in another order each time.
        tolerance = 0 if own.is_cpu else 1e-2 if own.itemsize < 4 else 1e-4
        return own.dtype == ours.dtype and torch.allclose(own, ours, tolerance, 0, equal_nan=True)


def _extents(shape: Sequence[int], strides: Sequence[int]) -> set[tuple[int, int]]:
    """They are equal for tensors whose dimensions differ only in order, or in being expanded."""
    return {
        (size, stride) for size, stride in zip(shape, strides, strict=True) if size > 1 and stride
    }


def _moves_nowhere(op: Op) -> bool:
    """Repeating it would read a buffer before the step that has since updated it."""
    return is_a_move(op) and not op.new_storages


def _fills_what_is_gone(op: Op) -> bool:
    """No mode sees `torch.FloatTensor(3)`, but the call that fills it needs none of its values."""
    if not op_facts.FILLS[op.name] or (target := op.inputs[0]).requires_grad:
        return False
    return target.nbytes == target.storage_nbytes and target.live_storage() is None


def _shaped_like(state: TensorState) -> Tensor:
    dtype = getattr(torch, state.dtype)
    return torch.empty_strided(state.shape, state.strides, dtype=dtype, device=state.device)  # type: ignore[arg-type]


def _input_named(state: TensorState, user: Op | None) -> str:
    if user is None:
        return f"the {state} tensor"
    name = next((name for name, each in user.arguments if each is state), None)
    argument = f" `{name}`" if name and name != "self" else ""
    return f"the {state} tensor{argument} that {_named(user)} was given"


def _named(op: Op) -> str:
    return f"{naming.op_name(op)} {naming.at(op.place)}"
