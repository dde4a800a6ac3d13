"""Running each call into torch, and logging it. This is the hot path."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from sys import _getframe
from types import FrameType, FunctionType
from typing import Any

from msgspec.structs import force_setattr
from torch import Tensor, int32, int64, is_grad_enabled, is_inference_mode_enabled
from torch.nn import Parameter

from workbench.analysis import op_facts
from workbench.common import cpython
from workbench.common.clock import tick
from workbench.common.faults import call_each, contained, report_fault
from workbench.record.data import as_builtin, without_data
from workbench.record.messages import is_device_fault, is_out_of_memory
from workbench.record.ops import UPDATE, Op, states_in
from workbench.record.tensors import TensorState
from workbench.recorder import compiled_steps
from workbench.recorder.backward import BackwardPasses
from workbench.recorder.custom import CustomFunctions
from workbench.recorder.failures import RecentErrors
from workbench.recorder.grad_mode import GradMode
from workbench.recorder.nodes import NodeWriter
from workbench.recorder.probe import Probes
from workbench.recorder.repeats import Repeat
from workbench.recorder.templates import BATCH_NORM_FILE
from workbench.torchapi import frames, modes
from workbench.torchapi.arguments import encode, flatten_tensors
from workbench.torchapi.frames import LiveFrame
from workbench.torchapi.functions import (
    CALLEES,
    TorchCallee,
    autocast_dtype,
    callee_of,
    is_repeatable,
)
from workbench.torchapi.graph import LAST_SEQUENCE_NR, may_be_outdated, next_sequence_nr
from workbench.torchapi.modes import (
    DisableTorchFunction,
    function_mode_count,
    is_any_autocast_enabled,
    is_in_a_transform,
    is_jit_tracing,
)
from workbench.torchapi.module_calls import CalledModule
from workbench.torchapi.tensors import (
    PLAIN_TENSORS,
    Reader,
    base_of,
    is_plain_leaf,
    note_graph_dropped,
    read_state,
    read_unusual_state,
    version_of,
    with_what_they_wrap,
)
from workbench.torchapi.threads import grad_to_hold
from workbench.torchapi.tracebacks import CALL_THROUGH

Args = tuple[Any, ...]
Kwargs = dict[str, Any]
Begun = tuple[Repeat | None, Op | None, list[Tensor] | None, bool]
"""A call as a repeat or as an op, what it will write to, and whether only its memory counts."""
_SET_GRAD = ("set_grad", "set__grad")
_MOST_RANGES = 8
_ONLY_PLAIN = (Tensor,)
_NO_KEYWORDS: Kwargs = {}
# A compiled function has no frame, so the mode's caller is one nearer.
_CALLER_DEPTH = 2 if type(lambda: None) is FunctionType else 1


class _Starting(threading.local):
    """The mode is off the stack while it handles `backward()`, so it leaves word here."""

    call: tuple[Any, Op] | None = None


starting_backward = _Starting()


class CallWriter:
    def __init__(
        self,
        probes: Probes,
        nodes: NodeWriter,
        passes: BackwardPasses,
        custom: CustomFunctions,
        errors: RecentErrors,
    ) -> None:
        self.is_on = False
        self._probes, self._log, self._on = probes, probes.log, probes.on
        self._write_node, self._passes, self._errors = nodes.write, passes, errors
        self._repeats, self._next_node, self._moved = nodes.repeats, 0, nodes.moved
        self._on_model_call = partial(_tell_of_model_call, probes)
        self._is_main_thread = False
        """Known after the first pass. Sequence numbers are per thread, so only one has repeats."""
        self._on_method, self._grad_mode = custom.on_method, GradMode(probes.log)

    def run(
        self, mode: Any, func: Callable[..., Any], types: Any, args: Args, given: Kwargs | None
    ) -> Any:
        real_args, real_kwargs = args, given
        callee: Any = None
        repeat: Any = None
        op = call_through = caller = _old_grad = None
        begun: Any = None
        first_node = 0
        is_observed = is_plain = is_repeat = is_unlogged = starts_backward = False
        try:
            callee = CALLEES.get(func)
            if callee is None:
                callee = callee_of(func)
            if not args and given and callee.is_in_place:
                args, given = _with_the_target_first(given)
            if callee.is_attribute and callee.name in _SET_GRAD:
                _old_grad = grad_to_hold(args[0])
            if not callee.is_query:
                try:  # noqa: SIM105
                    caller = _getframe(_CALLER_DEPTH)
                except ValueError:  # A torch function used as a hook, on a device's thread.
                    pass
            if caller is not None:
                if types or type(func) is FunctionType:
                    caller = frames.past_dispatcher(caller)
                call_through = cpython.function_in(caller, CALL_THROUGH)
            # torch.jit.trace would take our reads for the program's.
            if caller is not None and self.is_on and not is_jit_tracing():
                first_node = next_sequence_nr()
                if first_node != self._next_node:
                    self._next_node = first_node
                    self._repeats.era += 1
                # Subclasses and the user's own modes must not see our reads.
                has_a_subclass = bool(types and types != _ONLY_PLAIN)
                is_observed = has_a_subclass or bool(function_mode_count())
                # Either could make a call do something else the next time. A default device only
                # moves what is made from nothing, and a repeat compares the device of that.
                is_plain = not is_observed or (not has_a_subclass and modes.is_only_a_device())
                if is_observed:
                    with DisableTorchFunction():
                        begun = self._before(callee, caller, args, given, is_plain)
                else:
                    begun = self._before(callee, caller, args, given, is_plain)
                repeat, op, _, is_unlogged = begun
                is_repeat = repeat is not None and repeat.template is not None
                if op is not None and callee.starts_backward:
                    starts_backward, starting_backward.call = True, (mode, op)
                    self._repeats.era += 1  # It unpacks saved tensors into new ones.
        except Exception:
            report_fault()

        try:
            if call_through is not None:
                result = call_through(func, real_args, real_kwargs)
            else:
                result = func(*args) if real_kwargs is None else func(*real_args, **real_kwargs)
        except Exception as error:
            if callee is not None and self.is_on:
                with contained(), DisableTorchFunction():
                    kwargs = given or _NO_KEYWORDS
                    if is_repeat:
                        op = repeat.op()
                    elif op is None:  # It would not have been logged, had it not failed.
                        caller = frames.past_dispatcher(_getframe(_CALLER_DEPTH))
                        op = self._op_of(callee, self.frame_of(caller), caller, args, kwargs)
                    self._fail(error, op, args, kwargs)
            raise
        finally:
            if starts_backward:
                starting_backward.call = None

        try:
            if is_repeat or op is not None:
                if is_observed:
                    with DisableTorchFunction():
                        self._after(begun, callee, first_node, args, given, result, is_plain)
                else:
                    self._after(begun, callee, first_node, args, given, result, is_plain)
            elif is_unlogged and not isinstance(result, (int, float)):
                self._tell_of_memory(callee, caller, result)
        except Exception:
            report_fault()
        if starts_backward:
            self._is_main_thread = threading.current_thread() is threading.main_thread()
            self._repeats.pass_ended()
            mode.stop_if_due()
        return result

    def run_unlogged(
        self, mode: Any, check: Callable[..., Any], args: Args, kwargs: Kwargs
    ) -> bool:
        """For a method of torch's that only checks values. False if it has to be run as usual."""
        is_torchs = bool(args) and type(args[0]).__module__.startswith("torch.")
        if not (is_torchs and function_mode_count() == 1):
            return False
        knows_all_nodes = next_sequence_nr() == self._next_node
        try:
            modes.pop_mode()
            check(*args, **kwargs)
        except ValueError:  # It will be raised again, after calls that say of which tensor.
            return False
        finally:
            modes.push_mode(mode)
        if knows_all_nodes:  # The tensors that it has given nodes are gone.
            self._next_node = next_sequence_nr()
        return True

    def _may_repeat(self) -> bool:
        probes = self._probes
        return self._is_main_thread and not probes.reads_each_call and not probes.running

    def _before(
        self,
        callee: TorchCallee,
        caller: FrameType,
        args: Args,
        given: Kwargs | None,
        is_plain: bool,
    ) -> Begun:
        repeat = self._begin_repeat(callee, caller, args, given) if is_plain else None
        if repeat is not None and repeat.template is not None:
            if callee.may_assert:
                self._before_checked_call(repeat.id, callee, args, given)
            return repeat, None, None, False
        op, targets, is_unlogged = self._begin(callee, caller, args, given or _NO_KEYWORDS)
        if callee.may_assert and op is not None:
            self._before_checked_call(op.id, callee, args, given)
        return repeat, op, targets, is_unlogged

    def _before_checked_call(
        self, op_id: int, callee: TorchCallee, args: Args, given: Kwargs | None
    ) -> None:
        if args and not getattr(args[0], "is_cpu", True):
            kwargs = given or _NO_KEYWORDS
            call_each(self._on["before_checked_call"], op_id, callee.name, args, kwargs)

    def _after(
        self,
        begun: Begun,
        callee: TorchCallee,
        first_node: int,
        args: Args,
        given: Kwargs | None,
        result: Any,
        is_plain: bool,
    ) -> None:
        repeat: Any
        repeat, op, targets, _ = begun
        if op is None and self._end_repeat(repeat, callee, first_node, args, given, result):
            return
        kwargs = given or _NO_KEYWORDS
        if op is None:
            op, repeat, targets = repeat.op(), None, _write_targets(callee, args, kwargs) or None
        results = self._finish(op, callee, first_node, args, kwargs, result, targets)
        if is_plain and self._may_repeat():
            self._learn(op, repeat, args, result, results)

    def _begin_repeat(
        self, callee: TorchCallee, caller: FrameType, args: Args, kwargs: Kwargs | None
    ) -> Repeat | None:
        if not (callee.may_repeat and self._may_repeat()):
            return None
        if callee.is_a_constructor and not _is_empty_list(args):
            return None
        frame = self.frame_of(caller)
        if frame.optimizer is not None or frame.region is not None:
            return None
        offset, grad_enabled = cpython.offset_of(caller), is_grad_enabled()
        if offset not in frame.code.offsets_seen:
            return None
        if not grad_enabled and (
            is_inference_mode_enabled() or _is_a_functions_result(callee, args)
        ):
            return None
        autocast = (autocast_dtype(args) or "") if is_any_autocast_enabled() else None
        repeat = self._repeats.begin(callee, grad_enabled, autocast, args, kwargs)
        if repeat is not None:
            repeat.id, repeat.frame, repeat.offset = tick(), frame, offset
            template = repeat.template
            if template is None:
                pass
            elif template.is_a_counter and frame.library_file != BATCH_NORM_FILE:
                return None
            elif callee.may_draw:
                call_each(self._on["before_random_call"], repeat.id, template.op, _NO_KEYWORDS)
        return repeat

    def _end_repeat(
        self,
        repeat: Repeat,
        callee: TorchCallee,
        first_node: int,
        args: Args,
        kwargs: Kwargs | None,
        result: Any,
    ) -> bool:
        """False if it has done something else than its template, and has to be read in full."""
        end = next_sequence_nr()
        is_alike = not callee.may_write or self._repeats.is_unwritten(repeat, args, kwargs)
        if is_alike and self._repeats.finish(repeat, result, first_node, end - first_node):
            self._next_node = end
            return True
        return False

    def _learn(
        self, op: Op, repeat: Repeat | None, args: Args, result: Any, results: list[Tensor]
    ) -> None:
        first, end = self._next_node, next_sequence_nr()
        if repeat is not None:
            self._repeats.learn(repeat, op, result, first, end - first)
        if end != first:
            self._repeats.note_edges(op, args, results)
            self._next_node = end

    def frame_of(self, caller: FrameType) -> LiveFrame:
        if type(frame := cpython.get(frames.F_TRACE, caller)) is LiveFrame:
            return frame
        running = self._passes.running if self._probes.running else None
        thread_root = (running[-1].row.frame, running[-1].row.offset) if running else None
        return frames.frame_of(caller, thread_root, self._on_method, self._on_model_call)

    def _begin(
        self, callee: TorchCallee, caller: FrameType, args: Args, kwargs: Kwargs
    ) -> tuple[Op | None, list[Tensor] | None, bool]:
        """The op so far, the tensors that it will write to, and whether only its memory counts."""
        if callee.is_attribute:
            self._before_attribute(callee.name, caller, args)
            return None, None, False
        frame, on = self.frame_of(caller), self._on
        code = frame.code
        # Most of a step's calls are the optimizer's arithmetic on its own state.
        is_in_step = frame.optimizer is not None and code.in_torch_optim and not is_grad_enabled()
        if is_in_step and not _writes_parameter(callee, args):
            return None, None, bool(on["optimizer_allocated"]) and not callee.is_in_place
        offset, seen = caller.f_lasti, code.offsets_seen
        if offset not in seen:
            spot = frame.expression(offset)[1]
            is_new = spot not in seen
            seen.update((offset, spot))
            # An optimizer's update is no news when it comes to be recorded as one op.
            if is_new and (frame.optimizer is None or not code.is_ours):
                call_each(on["line_first_run"])
        if not frame.in_function and _is_a_functions_result(callee, args):
            frame = frames.as_if_in_a_function(frame)
        op = self._op_of(callee, frame, caller, args, kwargs)
        if callee.may_draw:
            call_each(on["before_random_call"], op.id, op, kwargs)
        is_indexed_plainly = len(args) == 2 and type(args[1]) is int
        if (callee.takes_data and not is_indexed_plainly) or _has_an_outline(op):
            call_each(on["before_call_with_data"], op, (*args, *kwargs.values()))
        if is_in_a_transform():
            call_each(on["before_transformed_call"], op, args, kwargs)
        if before_call := on["before_call"]:
            call_each(before_call, op)
        if (kwargs or callee.may_write) and (targets := _write_targets(callee, args, kwargs)):
            call_each(on["before_write"], op, targets)
            return op, targets, False
        return op, None, False

    def _op_of(
        self, callee: TorchCallee, frame: LiveFrame, caller: FrameType, args: Args, kwargs: Kwargs
    ) -> Op:
        grad_enabled = is_grad_enabled()
        read = read_state if grad_enabled else self._reader_without_grad(callee)
        shown, keywords = args, kwargs
        if callee.takes_data:
            shown, keywords = without_data(callee.name, args, kwargs, Tensor)
        encoded = []
        for value in shown:
            kind = type(value)
            if kind is Tensor or kind is Parameter:
                encoded.append(read(value))
            else:
                encoded.append(value if kind is int or kind is float else encode(value, read))
        named = None
        if keywords:
            named = {}
            for name, value in keywords.items():
                named[name] = encode(value, read)
        autocast = autocast_dtype(args) if is_any_autocast_enabled() else None
        return Op(
            tick(), frame, caller.f_lasti, callee, grad_enabled, autocast, tuple(encoded), named
        )

    def _reader_without_grad(self, callee: TorchCallee) -> Reader:
        if is_inference_mode_enabled():
            return read_unusual_state
        is_routine = callee.name is UPDATE and self._may_repeat()
        return self._repeats.read_state if is_routine else read_state

    def _before_attribute(self, name: str, caller: FrameType, args: Args) -> None:
        if name == "_set_grad_enabled":
            if args and not self._passes.running:
                self._grad_mode.before_switch(caller, args[0], self.frame_of)
                if (around := caller.f_back) and around.f_code is frames.AROUND_A_STEP:
                    compiled_steps.note_switch(self._probes, around, self.frame_of(around))
        elif name == "grad":
            tensor, frame, offset = args[0], self.frame_of(caller), caller.f_lasti
            if is_plain_leaf(tensor):
                if not frame.code.in_torch or frame.code.in_scaler:
                    call_each(self._on["grad_read"], tensor, frame, offset)
            elif not tensor.retains_grad:
                call_each(self._on["non_leaf_grad_read"], tensor, frame, offset)
        elif name in _SET_GRAD:
            grad = args[1] if len(args) > 1 else None
            call_each(self._on["grad_set"], args[0], grad, self.frame_of(caller), caller.f_lasti)

    def _finish(
        self,
        op: Op,
        callee: TorchCallee,
        first_node: int,
        args: Args,
        kwargs: Kwargs,
        result: Any,
        targets: list[Tensor] | None,
    ) -> list[Tensor]:
        """The tensors whose nodes it has written."""
        grad_enabled, log, on = op.grad_enabled, self._log, self._on
        read = read_state if grad_enabled else self._reader_without_grad(callee)
        outputs: tuple[TensorState, ...]
        if type(result) is Tensor:
            results, outputs = [result], (read(result),)
        else:
            results = flatten_tensors(result)
            outputs = tuple(map(read, results))
            if len(results) > 1:
                log.pad_for(len(results))
        written: Sequence[Tensor] = ()
        if callee.may_write or targets is not None:
            written = _written_but_not_returned(op, args, kwargs, outputs)
            outputs += tuple(map(read, written))
            if callee.name == "register_hook":
                self._passes.tensor_hook_was_added = True
                self._repeats.forget_parameters()
            elif op_facts.SETS_REQUIRES_GRAD[callee.name]:
                call_each(on["requires_grad_set"], op, args[0])
            if op_facts.MAY_DROP_A_GRAPH[callee.name] and op.inputs[0].requires_grad:
                note_graph_dropped(args[0])
        force_setattr(op, "outputs", outputs)  # It is not in the log yet, and a copy takes time.
        encoded = op.args
        if encoded and type(encoded[0]) is tuple:
            log.pad_for(len(states_in(encoded)))
        log.ops.append(op)

        if targets is not None:
            if callee.name == "set_data":  # That can change a layout and keep the version.
                self._repeats.era += 1
                self._repeats.forget_parameters()
                self._moved.update([id(each) for each in targets if each.requires_grad])
            call_each(on["after_write"], op, targets)
        if after_call := on["after_call"]:
            inputs = states_in(op.given if kwargs else encoded)
            touched = [*results, *written] if written else results
            # Not through `call_each`, since a call with `*args` is slow for this path.
            for listener in after_call:
                try:
                    listener(op, args, inputs, touched, targets is not None)
                except Exception:
                    report_fault()
        if is_transformed := is_in_a_transform():
            call_each(on["after_transformed_call"], op, [*results, *written])
        if self._probes.running:
            call_each(on["after_call_in_a_pass"], op, [*results, *written], targets is not None)
        if callee.escapes_autograd:
            call_each(on["after_escape"], op, args, result)
        elif callee.tests_finiteness:
            call_each(on["finiteness_tested"], op, args)
        if op.frame.region is not None:  # type: ignore[attr-defined]
            call_each(on["after_checkpointed_call"], op, [*results, *written])

        for tensor in written:
            # Asking a view for its node would rebuild it early, and so reorder the backward pass.
            results.append(tensor if (base := base_of(tensor)) is None else base)
        end = next_sequence_nr()
        if end == first_node and grad_enabled:
            self._write_unclaimed(op, args)
        if callee.starts_backward:
            # The nodes that `grad` makes may be numbered by a device's thread.
            first, last = 0, LAST_SEQUENCE_NR
        elif end != first_node:
            first, last = first_node, end - 1
            if targets is None and len(results) > 1:
                results = _without_outdated_views(results, args)
            if is_transformed:
                results = with_what_they_wrap(results)
            if on["constant_used"]:
                self._tell_what_a_replay_needs(op)
        elif not grad_enabled:
            return []
        else:
            first = last = LAST_SEQUENCE_NR
            results = _new_and_differentiable(results, args)
        for tensor in results:
            try:
                node = tensor.grad_fn
            except RuntimeError:  # A view whose base was written to in a way that autograd refuses.
                continue
            if node is not None:
                self._write_node(node, op, first, last, args)
        return results

    def _write_unclaimed(self, op: Op, args: Args) -> None:
        """A Function's result is known as such once it is used, even by a call that cuts it off."""
        tensor = args[0] if args else None
        if type(tensor) is not Tensor or op.frame.in_function or self._probes.running:
            return
        if base_of(tensor) is None and (node := tensor.grad_fn) is not None:
            self._write_node(node, None, 1, 0, args)

    def _tell_what_a_replay_needs(self, op: Op) -> None:
        can_repeat = is_repeatable(op)
        for state in states_in(op.given):
            if state.strides is None:  # It is sparse or nested.
                can_repeat = False
            elif not state.requires_grad and state.reference is not None:
                for listener in self._on["constant_used"]:
                    listener(state.reference, state.storage_nbytes)
        for state in () if can_repeat else op.outputs:
            call_each(self._on["result_not_repeatable"], state)

    def _tell_of_memory(self, callee: TorchCallee, caller: Any, result: object) -> None:
        with DisableTorchFunction():
            unlogged = Op(tick(), self.frame_of(caller), caller.f_lasti, callee, False)
            states = list(map(read_state, flatten_tensors(result)))
            self._probes.notify("optimizer_allocated", unlogged, states)

    def _fail(self, error: Exception, op: Op, args: Args, kwargs: Kwargs) -> None:
        raised = self._errors.open(error, since=op.id)
        if op.frame.region is not None:  # type: ignore[attr-defined]
            self._probes.notify("after_checkpointed_call", op, None)
        if raised.op is None and (raised.backward is None or raised.outside_any_node):
            raised.op = op
            self._probes.notify("error_raised", raised.message)
            raised.ranges = _integer_ranges(raised.message, [*args, *kwargs.values()])


def _tell_of_model_call(probes: Probes, called: CalledModule) -> None:
    if not is_jit_tracing():
        with DisableTorchFunction():
            probes.notify_between_passes("model_called", called)


def _is_a_functions_result(callee: TorchCallee, args: Args) -> bool:
    """If a Function returns its argument, `apply` makes a view of it once `forward` is over."""
    is_own_view = callee.name == "view_as" and len(args) == 2 and args[0] is args[1]
    return is_own_view and not (modes.is_forward_ad_enabled() or is_inference_mode_enabled())


def _has_an_outline(op: Op) -> bool:
    """As of a long list of sizes."""
    for each in op.given:  # noqa: SIM110
        if type(each) is str and each.startswith("<"):
            return True
    return False


def _with_the_target_first(kwargs: Kwargs) -> tuple[Args, Kwargs]:
    """`torch.nn.init` passes it on by name, and whatever reads a write looks for it there."""
    names = [name for name in ("tensor", "input", "self") if name in kwargs][:1]
    rest = {name: value for name, value in kwargs.items() if name not in names}
    return tuple([kwargs[name] for name in names]), rest


def _is_empty_list(args: Args) -> bool:
    """Then the call has no data for a replay to keep. A cache starts from such a tensor."""
    return len(args) == 1 and type(args[0]) is list and not args[0]


def _writes_parameter(callee: TorchCallee, args: Args) -> bool:
    if not (callee.is_in_place and args):
        return False
    target = args[0][0] if isinstance(args[0], (list, tuple)) and args[0] else args[0]
    return isinstance(target, Tensor) and (target.requires_grad or target.grad is not None)


def _new_and_differentiable(results: list[Tensor], args: Args) -> list[Tensor]:
    new = []
    for tensor in results:
        if tensor.requires_grad and base_of(tensor) is None and id(tensor) not in map(id, args):
            new.append(tensor)
    return new


def _without_outdated_views(results: list[Tensor], args: Args) -> list[Tensor]:
    """A call such as `broadcast_tensors` hands some of its arguments back, unused."""
    given = set(map(id, flatten_tensors(args)))
    return [each for each in results if id(each) not in given or not may_be_outdated(each)]


def _write_targets(callee: TorchCallee, args: Args, kwargs: Kwargs) -> list[Tensor]:
    """What a call is about to write to, whether or not it will bump their versions."""
    if callee.is_in_place or kwargs.get("inplace"):
        return (
            flatten_tensors(args[0]) if args and not op_facts.CHANGES_NO_VALUE[callee.name] else []
        )
    if "out" in kwargs:
        return flatten_tensors(kwargs["out"])
    if op_facts.UPDATES_RUNNING_STATISTICS[callee.name]:
        given = [*args[1:5], kwargs.get("running_mean"), kwargs.get("running_var")]
        return [each for each in given if isinstance(each, Tensor) and not each.requires_grad]
    return []


def _written_but_not_returned(
    op: Op, args: Args, kwargs: Kwargs, outputs: Sequence[TensorState]
) -> list[Tensor]:
    if op.callee.is_in_place:  # type: ignore[attr-defined]
        returned = {state.identity for state in outputs}
        return [t for t in flatten_tensors(args[0]) if id(t) not in returned] if args else []
    changed = _changed(args, op.args)
    if op.kwargs:
        changed += _changed(kwargs.values(), op.kwargs.values())
    if not changed:
        return changed
    by_storage = {state.storage: tensor for tensor, state in reversed(changed)}
    # A subclass gives back a new tensor over its `out`, which does not show that it was written.
    identities = {state.identity for _, state in changed}
    returned = {state.storage for state in outputs if state.identity in identities}
    return [tensor for storage, tensor in reversed(by_storage.items()) if storage not in returned]


def _changed(values: Iterable[Any], encoded: Iterable[Any]) -> list[Any]:
    """The tensors whose version has moved on, each with its earlier state."""
    changed = []
    for value, old in zip(values, encoded, strict=False):
        if type(old) is TensorState:
            is_same = id(value) == old.identity and old.version is not None
            if is_same and old.version != version_of(value):
                changed.append((value, old))
        elif type(old) is tuple:
            changed += _changed(as_builtin(value), old)
    return changed


def _integer_ranges(message: str, arguments: list[Any]) -> dict[TensorState, tuple[int, int]]:
    """The extremes of a failed call's integer tensors, which are usually indices."""
    ranges: dict[TensorState, tuple[int, int]] = {}
    if is_out_of_memory(message) or is_device_fault(message) or modes.dispatch_mode_count():
        return ranges
    for tensor in flatten_tensors(arguments)[:_MOST_RANGES]:
        if type(tensor) in PLAIN_TENSORS and tensor.dtype in (int32, int64):
            with contextlib.suppress(RuntimeError):  # It is empty, meta, sparse or batched.
                ranges[read_state(tensor)] = int(tensor.min()), int(tensor.max())
    return ranges
