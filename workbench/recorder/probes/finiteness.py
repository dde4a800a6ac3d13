"""Looking at every result and every gradient for a NaN or an infinity. Only those get a row."""

from __future__ import annotations

import math
from collections import deque
from collections.abc import Callable, Hashable, Sequence
from functools import partial
from operator import itemgetter
from typing import Any

import torch
from torch import Tensor

from workbench.analysis import op_facts
from workbench.analysis.nonfinite import (
    has_unread_results,
    may_leave_its_domain,
    nonfinite_literals,
)
from workbench.analysis.steps import is_a_scaling
from workbench.common.clock import tick
from workbench.common.weak import WhileAllocated
from workbench.record import messages
from workbench.record.graph import Backward, Node, NodeRun
from workbench.record.ops import BROADCAST, DECLARED_WRITE, Op, states_in
from workbench.record.readings import (
    Elements,
    LossScale,
    NonfiniteEndpoint,
    NonfiniteGradient,
    NonfiniteResult,
    Operand,
    nonfinite_name,
)
from workbench.record.tensors import TensorState
from workbench.recorder.probe import LiveGradients, Probe, Probes, Returned
from workbench.recorder.probes.saved_tensors import tensors_saved_by
from workbench.recorder.values import FINITE, Numbers, has_nonfinite
from workbench.torchapi.arguments import flatten_tensors
from workbench.torchapi.graph import ACCUMULATE_GRAD, LiveNode
from workbench.torchapi.modes import (
    DisableTorchFunction,
    beneath_modes,
    is_in_a_transform,
    may_compute,
)
from workbench.torchapi.tensors import (
    extent_of,
    is_in_a_leaf,
    is_readable,
    read_state,
    stored_values,
    tensor_over,
    unwrapped,
)

_MOST_WAITING, _LEAST_SWEPT = 200_000, 256
Wholes = dict[int, TensorState]
"""By identity, what a call's tensors wrap. Under `vmap`, the record has one sample's layout."""


class FinitenessProbe(Probe):
    writes = (NonfiniteResult, NonfiniteGradient, NonfiniteEndpoint, LossScale)

    def __init__(self, probes: Probes) -> None:
        super().__init__(probes)
        self.tensor_of: Callable[[TensorState], Tensor | None] = tensor_over
        self.write: Callable[[Any], None] = probes.write
        self._waiting: deque[Callable[[], None]] = deque(maxlen=_MOST_WAITING)
        """Rows to write, in order, once their numbers have been fetched from a device."""
        self._rewritten = WhileAllocated[TensorState](lambda state: state, _LEAST_SWEPT)
        """The storages that have been written to since the first of those."""
        self._is_catching_up = False
        self._overwritten: dict[int, Numbers | None] = {}
        self._nonfinite = WhileAllocated[tuple[TensorState, Any]](itemgetter(0), _LEAST_SWEPT)
        """By storage, the extremes of what is known not to be finite."""
        self._sent_to: set[int] = set()
        self._last_sent: dict[int, tuple[Hashable, Numbers]] = {}
        """By node, a gradient on its way there and its reading, so that a device reads it once."""

    def catch_up(self) -> None:
        if self._waiting:
            with DisableTorchFunction():
                beneath_modes(self._fetch)

    def _fetch(self) -> None:
        self.values.fetch()
        self.values_fetched(None)

    def cell_started(self) -> None:
        """What the last cell left on a device would seem to have happened in this one."""
        self.catch_up()

    def stopped(self) -> None:
        self.catch_up()
        self.write(LossScale(tick(), None))

    def _when_read(self, numbers: Sequence[Numbers | None], write: Callable[[], None]) -> None:
        if self._waiting or [] in numbers:
            self._waiting.append(write)
        else:
            write()

    def values_fetched(self, backward: Backward | None) -> None:
        self._is_catching_up = True
        try:
            while self._waiting:
                self._waiting.popleft()()
        finally:
            self._is_catching_up = False
            self._rewritten.clear()

    def error_raised(self, message: str) -> None:
        self._overwritten.clear()
        is_about_values = messages.is_about_nonfinite(message)
        if is_about_values and not messages.is_device_fault(message):
            beneath_modes(self._fetch)

    # The forward pass.

    def before_checked_call(self, op_id: int, name: str, args: Any, kwargs: dict[str, Any]) -> None:
        """If it is given a NaN, its kernel asserts, and what is still on the device is lost."""
        if op_facts.TAKES_PROBABILITIES[name]:
            self.catch_up()

    def before_write(self, op: Op, targets: list[Tensor]) -> None:
        """A tensor with a graph was read when it was made. A leaf may have come from anywhere."""
        takes_other_memory = op_facts.TAKES_OTHER_MEMORY[op.name]
        is_single = len(targets) == 1 and is_in_a_leaf(targets[0]) and not takes_other_memory
        if is_single and not self.probes.running and _is_read(op) and may_compute():
            self._overwritten[op.id] = self.values.extremes(targets[0])

    def after_call(
        self, op: Op, args: Any, inputs: list[TensorState], results: list[Tensor], is_write: bool
    ) -> None:
        before = self._overwritten.pop(op.id, None) if is_write else None
        frame: Any = op.frame
        if frame.region is None:  # A hook may write to a gradient, in a way that moves no version.
            self._last_sent.clear()
        # A custom backward is read as a whole, by its node.
        if self.probes.running and frame.region is None and not is_read_in_a_hook(op):
            return
        if not _is_read(op):
            return
        if may_compute():
            self._read_results(op, inputs, results, is_write, before, None)
            return
        wholes = None
        if is_in_a_transform():
            wholes = {id(t): read_state(unwrapped(t)) for t in flatten_tensors(args)}
        inner = list(map(unwrapped, results))
        beneath_modes(self._read_results, op, inputs, inner, is_write, before, wholes)

    def after_escape(self, op: Op, args: Any, result: object) -> None:
        self._last_sent.clear()

    def _read_results(
        self,
        op: Op,
        inputs: list[TensorState],
        results: list[Tensor],
        is_write: bool,
        before: Numbers | None,
        wholes: Wholes | None,
    ) -> None:
        if op.frame.code.in_scaler:  # type: ignore[attr-defined]
            self._note_scale(op)
        given = [state.storage for state in inputs]
        for tensor, state in zip(results, op.outputs, strict=False):
            if is_write or state.storage not in given:
                extremes = self.values.finiteness(tensor, state if wholes is None else None)
                # Even a finite result is news, if it overwrites one that is not.
                if extremes is not None and (is_write or extremes is not FINITE):
                    write = partial(self._write_result, op, state, extremes, before, wholes)
                    self._when_read([extremes], write)
                    if self._waiting:
                        self._rewritten[state.storage] = state
                        self._rewritten.sweep()

    def _note_scale(self, op: Op) -> None:
        if is_a_scaling(op):
            scale = self.values.factor_of(op)
        elif "update" in op.frame.code.name:  # type: ignore[attr-defined]
            scale = None
        else:
            return
        self._when_read([scale], lambda: self.write(LossScale(tick(), scale[0] if scale else None)))

    def _write_result(
        self,
        op: Op,
        result: TensorState,
        extremes: Numbers,
        before: Numbers | None,
        wholes: Wholes | None,
    ) -> None:
        value = nonfinite_name(*extremes) if extremes else None
        if value is None:
            is_whole = math.prod(result.shape or ()) * result.itemsize >= result.storage_nbytes
            if extremes and is_whole and result.storage in self._nonfinite:
                del self._nonfinite[result.storage]
                self.write(NonfiniteResult(tick(), op, result, None))
            return
        operands = self._operands(op, result, extremes, before, wholes)
        self._remember(result, extremes)
        # A mask is passed on at every step, and finding its elements each time would be slow.
        given = {operand.value for operand, _ in operands} | set(nonfinite_literals(op))
        is_new = value not in given or math.prod(result.shape or ()) == 1
        is_at_hand = not self._is_catching_up and wholes is None
        tensor = self.tensor_of(result) if is_new and is_at_hand else None
        row = NonfiniteResult(tick(), op, result, value, *_located(tensor, value, operands))
        self.write(row)

    def _operands(
        self,
        op: Op,
        result: TensorState,
        own: Numbers,
        before: Numbers | None,
        wholes: Wholes | None,
    ) -> list[tuple[Operand, Tensor | None]]:
        if op_facts.TAKES_ONLY_A_SHAPE[op.name] or op.name == "new_tensor":
            return []
        names = [name or f"argument {i}" for i, name in enumerate(op.callee.names(op.args))]
        named = [*zip(names, op.args, strict=True), *(op.kwargs or {}).items()]
        if op_facts.FOREACH[op.name] and result in op.outputs:
            at = op.outputs.index(result)
            named = [(n, each[at : at + 1] if type(each) is tuple else each) for n, each in named]
        states = [(name, s) for name, each in named if name != "out" for s in states_in([each])]
        # Masks come at every step, and reading their operands again would wait for the device.
        is_nan = math.isnan(own[0])
        may_be_a_mask = self._is_catching_up and not is_nan
        is_known = may_be_a_mask and any(state.storage in self._nonfinite for _, state in states)
        operands = []
        for name, state in states:
            tensor, extremes = None, before
            if is_known:
                extremes = self._nonfinite.get(state.storage, (None, None))[1]
            elif state.storage != result.storage:
                is_lost = self._is_catching_up and state.storage in self._rewritten
                whole = state if wholes is None else wholes.get(state.identity)
                tensor = None if is_lost or whole is None else self.tensor_of(whole)
                extremes = None if tensor is None else self._extremes_now(tensor)
                # A batch is often freed once it is on the device, and a copy makes no NaN.
                is_copied = state.device != result.device and state.shape == result.shape != ()
                if extremes is None and is_copied and (is_nan or state.dtype == result.dtype):
                    extremes = own
                if has_nonfinite(extremes) and state.storage not in self._nonfinite:
                    self._remember(state, extremes)
            operands.append((Operand(name, state, tuple(extremes or ()) or None), tensor))
        return operands

    def _extremes_now(self, tensor: Tensor) -> Numbers | None:
        if (extremes := self.values.extremes(tensor, self._is_catching_up)) == []:
            self.values.fetch()
        return extremes

    def _remember(self, state: TensorState, extremes: Numbers | None) -> None:
        self._nonfinite[state.storage] = state, extremes
        if not self._waiting:
            self._nonfinite.sweep()

    # The backward pass.

    def backward_started(self, backward: Backward, roots: list[LiveNode], outputs: Any) -> None:
        if backward.is_nested:
            return
        read = partial(self._read_endpoint, op=backward.op)
        for output in outputs:
            beneath_modes(read, "loss", unwrapped(output))
        for state in filter(None, backward.starting_gradients):
            beneath_modes(lambda given: read("given", self.tensor_of(given), given), state)

    def _read_endpoint(self, where: Any, tensor: Any, state: Any = None, **facts: Any) -> None:
        if (extremes := self.values.extremes(stored_values(tensor))) is not None:
            state = state or (read_state(tensor) if where == "loss" else None)
            self._write_endpoint(where, extremes, state, **facts)

    def _write_endpoint(self, where: Any, extremes: Numbers, state: Any, **facts: Any) -> None:
        def write() -> None:
            if extremes and (value := nonfinite_name(*extremes)):
                self.write(NonfiniteEndpoint(tick(), where, value, state, **facts))

        self._when_read([extremes], write)

    def node_started(self, node: LiveNode, row: Node, run: NodeRun, got: LiveGradients) -> None:
        """Where a replay's graph is cut, it has a leaf that the program's has not."""
        is_news = self._waiting or row.id in self._sent_to
        if is_news and type(node) is ACCUMULATE_GRAD:
            is_inner = len(self.probes.running) > 1
            if is_inner and not isinstance(node.variable, torch.nn.Parameter):
                return
            key, extremes = self._take_last_sent(row)
            if key and key == _elements_of(run.received[0]):
                self._write_endpoint("leaf", extremes, row.leaf, node=row.id)
            else:
                beneath_modes(partial(self._read_endpoint, node=row.id), "leaf", got[0], row.leaf)

    def _take_last_sent(self, row: Node) -> tuple[Hashable, Numbers]:
        """A sum with an earlier gradient lies in other memory than the last one did."""
        last = self._last_sent.pop(row.id, None)
        return (None, []) if last is None or row.needs_hooks else last

    def node_ended(
        self, node: LiveNode, row: Node, sent: LiveGradients, got: LiveGradients, frees: bool
    ) -> None:
        if may_compute():
            self._read_gradients(node, row, sent, got)
        else:
            inner = list(map(unwrapped, sent)), list(map(unwrapped, got))
            beneath_modes(self._read_gradients, None, row, *inner)

    def _read_gradients(
        self, node: LiveNode | None, row: Node, sent: LiveGradients, got: LiveGradients
    ) -> None:
        """Without the `node`, the record's layouts and its saved tensors are not relied on."""
        states: Any = [None] * len(sent) if node is None else row.run and row.run.sent
        read: list[Numbers | None] = []
        last = extremes = None
        is_news = bool(self._waiting)
        key, known = self._take_last_sent(row) if self._last_sent else (None, None)
        came: Any = [*map(_elements_of, row.run.received)] if key and node and row.run else ()
        for edge, gradient in enumerate(sent):
            if gradient is not last:
                last, extremes = gradient, None
                if key in came and key == _elements_of(states[edge]):
                    extremes = known  # It is passed on as it came, or as a view of all of it.
                elif gradient is not None:
                    extremes = self.values.finiteness(gradient, states[edge])
                    if extremes is None:
                        extremes = self.values.extremes(stored_values(gradient))
                if extremes is not FINITE:
                    is_news = is_news or extremes == [] or has_nonfinite(extremes)
            read.append(extremes)
        if is_news:
            received = [
                known if came and came[slot] == key else self.values.extremes(each)
                for slot, each in enumerate(got)
            ]
            for parent, state, own in zip(row.parents, states, read, strict=False):
                if own == []:
                    self._last_sent[parent] = _elements_of(state), own
                else:
                    self._last_sent.pop(parent, None)
            live = None if self._waiting or [] in read or node is None else (node, sent, got)
            is_unread = received.count(None) > sum(each is None for each in got)
            write = partial(self._write_gradients, row, read, received, is_unread, live)
            self._when_read(read, write)

    def _write_gradients(
        self,
        row: Node,
        sent: list[Numbers | None],
        received: list[Numbers | None],
        is_unread: bool,
        live: tuple[LiveNode, LiveGradients, LiveGradients] | None,
    ) -> None:
        """A sparse or nested gradient `is_unread`, and is as bad as any that came before it."""
        is_finite = not (any(map(has_nonfinite, received)) or (is_unread and self._sent_to))
        incoming = "the incoming gradient"
        for edge, (parent, extremes) in enumerate(zip(row.parents, sent, strict=False)):
            if not (parent and extremes and (value := nonfinite_name(*extremes))):
                continue
            result, operands = None, []
            if is_finite and live:
                node, gradients, got = live
                tensors = [(f"saved {name}", tensor) for name, _, tensor in tensors_saved_by(node)]
                tensors += [(incoming, gradient) for gradient in got]  # type: ignore[misc]
                read = [(n, self._extremes_now(t), t) for n, t in tensors if is_readable(t)]
                result = gradients[edge] if is_readable(gradients[edge]) else None
            else:
                read = [(incoming, each, None) for each in received if each and is_finite]  # type: ignore[misc]
            operands = [(Operand(n, None, tuple(own or ()) or None), t) for n, own, t in read]
            located = _located(result, value, operands)  # type: ignore[arg-type]
            self._sent_to.add(parent)
            self.write(NonfiniteGradient(tick(), row, parent, value, is_finite, *located))

    def backward_returned(self, backward: Backward, returned: Returned) -> None:
        """The results of `torch.autograd.grad` reach no leaf."""
        for _, gradient in returned if self._waiting or self._sent_to else ():
            if gradient is not None:
                beneath_modes(self._read_endpoint, "returned", unwrapped(gradient))
        if not may_compute():  # Then the end of the pass fetches nothing.
            self.catch_up()

    def backward_ended(self, backward: Backward) -> None:
        self._sent_to.clear()
        self._last_sent.clear()


def _elements_of(gradient: TensorState | None) -> Hashable:
    """Equal for two views that have the same elements, in whichever order and however often."""
    if gradient is None or gradient.shape is None or gradient.strides is None:
        return None
    count, extent = gradient.unexpanded_numel, extent_of(gradient.shape, gradient.strides)
    return gradient.storage, gradient.version, gradient.dtype, gradient.offset, count, extent


def is_read_in_a_hook(op: Op) -> bool:
    """A library's hooks run for every parameter or module, so only their riskiest calls are."""
    frame: Any = op.frame
    return op.is_in_a_hook and (frame.code.package is None or may_leave_its_domain(op))


def _is_read(op: Op) -> bool:
    """What an optimizer, DDP or compiled code wrote is read when an op that takes it goes wrong."""
    frame: Any = op.frame
    if frame.optimizer and (frame.code.in_torch_optim or frame.code.is_ours):
        return False
    name = op.callee.name
    return not (name is BROADCAST or name is DECLARED_WRITE or has_unread_results(op))


def _located(
    result: Tensor | None, value: str, operands: list[tuple[Operand, Tensor | None]]
) -> tuple[tuple[Operand, ...], Elements | None]:
    """With the result's first bad element, and each operand's element there."""
    if result is None:
        return tuple(operand for operand, _ in operands), None
    bad = result.isnan() if value == "nan" else result.isinf()
    first = torch.tensor(int(bad.reshape(-1).byte().argmax()))
    index = tuple(map(int, torch.unravel_index(first, result.shape or (1,))))[: result.dim()]
    located = tuple(
        operand._replace(element=tensor.detach().expand(result.shape)[index].item())
        if tensor is not None and _broadcasts_to(tensor, result)
        else operand
        for operand, tensor in operands
    )
    return located, Elements(int(bad.sum()), result.numel(), index)


def _broadcasts_to(operand: Tensor, result: Tensor) -> bool:
    sizes = zip(reversed(operand.shape), reversed(result.shape), strict=False)
    return operand.dim() <= result.dim() and all(own in (1, size) for own, size in sizes)
