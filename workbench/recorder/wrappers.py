"""What the recorder does at the few places that no function mode sees.

Each function here is called with the recorder and torch's original, by `torchapi.wrapping.wrap`.
So the frame that called torch is two up.
"""

from __future__ import annotations

import inspect
import sys
from collections.abc import Callable
from functools import partial
from types import FrameType
from typing import Any
from weakref import WeakKeyDictionary

import torch
from msgspec.structs import replace
from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling
from torch.distributions import Distribution

from workbench.common.clock import tick
from workbench.common.faults import contained
from workbench.record.frames import Event
from workbench.record.ops import BROADCAST, DECLARED_WRITE, TORCHSCRIPT, UPDATE, Op, states_in
from workbench.record.readings import InferenceEntered, SavedTensorsHooksEntered
from workbench.recorder import compiled_steps, threads
from workbench.recorder.calls import starting_backward
from workbench.recorder.mode import Recorder, recorder_in_use
from workbench.recorder.scratch import Scratch
from workbench.torchapi import ddp, frames, graph, modes, module_calls, modules, wrapping
from workbench.torchapi.arguments import encode, flatten_tensors
from workbench.torchapi.functions import CALLEES, TorchCallee
from workbench.torchapi.modes import DisableTorchFunction, never_compiled, not_compiled_itself
from workbench.torchapi.tensors import is_plain_leaf, read_state
from workbench.torchapi.threads import grad_to_hold
from workbench.torchapi.tracebacks import show_at_the_users_line
from workbench.torchapi.wrapping import Function, Patch

_ZERO_GRAD_CODE = frames.code_of(inspect.unwrap(torch.optim.Optimizer.zero_grad).__code__)


def _event_at(recorder: Recorder, caller: FrameType) -> Event:
    return Event(tick(), recorder.frame_of(caller), caller.f_lasti)


def _at_the_start_of(code: frames.FrameCode, call: Event) -> Event:
    """As if that call had entered this function."""
    return Event(call.id, frames.called_by(call.frame, call.offset, code), 0)  # type: ignore[arg-type]


@never_compiled
def _recorder_of_backward() -> Recorder | None:
    return recorder_in_use() or (starting_backward.call or [None])[0]


@never_compiled
def _run_engine(recorder: Recorder, run: Function, /, outputs: Any, *args: Any, **kw: Any) -> Any:
    """A mode is off inside the call that it handles, so this puts it back while the engine runs."""
    current, puts_mode_back = None, False
    try:
        with contained():
            op = starting_backward.call[1] if starting_backward.call else None
            event = op or _event_at(recorder, sys._getframe(2))
            is_on_the_stack = recorder_in_use() is not None
            with DisableTorchFunction():
                current = recorder.passes.begin(event.frame, event.offset, op, outputs, args)
            if puts_mode_back := not is_on_the_stack:
                modes.push(recorder)
        result = run(outputs, *args, **kw)
        if current:
            with contained(), DisableTorchFunction():
                recorder.passes.succeed(current, result)
        return result
    except Exception as error:
        if current:
            with contained(), DisableTorchFunction():
                recorder.passes.fail(current, error)
        raise
    finally:
        if puts_mode_back:
            modes.remove(recorder)
        if current:
            with contained(), DisableTorchFunction():
                recorder.passes.end(current)


@never_compiled
def _call_backward(recorder: Recorder, backward: Function, /, *args: Any, **kwargs: Any) -> Any:
    return recorder.record_as_one_op(backward, *args, **kwargs)


@never_compiled
def _run_custom_backward(recorder: Recorder, apply: Function, /, node: Any, *gradients: Any) -> Any:
    """No hook sees the gradients that a custom backward returns if the engine rejects them."""
    run, custom = None, recorder.custom  # A worker gets another if the trace ends meanwhile.
    if recorder.passes.running:
        with contained(), DisableTorchFunction():
            run = custom.begin_backward(node, gradients)
            recorder.passes.running[-1].last_custom = run
    if run is None:
        return apply(node, *gradients)
    try:
        result = apply(node, *gradients)
        with contained(), DisableTorchFunction():
            run.note_result(result)
            recorder.probes.notify("custom_backward_returned", node, run)
        return result
    except Exception as error:
        with contained():
            raised = recorder.errors.open(error, since=run.id)
            if raised.custom is None and raised.backward is None:
                raised.custom = run
                run.note_error()
        raise
    finally:
        with contained():
            custom.end_backward(run)


@never_compiled
def _init_custom_node(recorder: Recorder, initialise: Function, /, node: Any) -> None:
    """`apply` calls this first. Programs keep aliases of `apply` itself, so that is left alone."""
    initialise(node)
    with contained():
        if (function := graph.function_of(node)) is not None:
            caller = sys._getframe(2)
            op = recorder.custom.on_apply(node, recorder.frame_of(caller), caller.f_lasti)
            # Each compiled region has a Function of its own. Its wrapper stays, and goes inert.
            if graph.is_compiled(node) and not hasattr(function.forward, "__wrapped__"):
                forward = wrapping.wrap(function.forward, _run_compiled_region, recorder_in_use)
                function.forward = staticmethod(forward)
            with DisableTorchFunction(), modes.without_aliasing_check():
                recorder.probes.notify("function_applied", node, op)


@not_compiled_itself
def _run_compiled_region(recorder: Recorder, forward: Function, /, node: Any, *inputs: Any) -> Any:
    op = position = None
    with contained():
        if op := recorder.nodes.custom_op(node):
            op = replace(op, args=tuple(map(encode, inputs)))
            position = modes.remove(recorder)
    try:
        result = forward(node, *inputs)
        if op:
            with contained(), DisableTorchFunction(), modes.without_aliasing_check():
                results, states = flatten_tensors(result), states_in(op.args)
                op = replace(op, outputs=tuple(map(read_state, results)))
                recorder.log.pad_for(len(results) + len(states))
                recorder.nodes.write_custom_op(node, op)
                recorder.probes.notify("after_call", op, inputs, states, results, False)
                _hold_for_a_replay(recorder, op)
        return result
    except Exception as error:
        if op:
            with contained():
                recorder.errors.open(error, since=op.id).op = op
        raise
    finally:
        if position is not None:
            modes.push(recorder, position)


@never_compiled
def _hold_for_a_replay(recorder: Recorder, region: Op) -> None:
    if modes.may_use_cuda_graphs():
        return
    for state in region.inputs:
        if state.reference is not None and not state.requires_grad:
            recorder.probes.notify("constant_used", state.reference, state.storage_nbytes)
    for state in region.outputs:
        recorder.probes.notify("result_not_repeatable", state)


@not_compiled_itself
def _init_module(recorder: Recorder, init: Function, module: Any, /, *args: Any, **kw: Any) -> None:
    _note_construction(recorder, module, sys._getframe(2))
    init(module, *args, **kw)


@never_compiled
def _note_construction(recorder: Recorder, module: nn.Module, caller: FrameType) -> None:
    with contained():
        constructors = [vars(cls).get("__init__") for cls in type(module).__mro__]
        codes = {id(getattr(constructor, "__code__", None)) for constructor in constructors}
        # Step out of the chain of `super().__init__()` calls.
        while caller.f_back is not None and id(caller.f_code) in codes:
            codes.remove(id(caller.f_code))
            caller = caller.f_back
        module_calls.built_at.set(module, _event_at(recorder, caller))


@not_compiled_itself
def _make_parameter(recorder: Recorder, new: Function, /, *args: Any, **kwargs: Any) -> Any:
    parameter = new(*args, **kwargs)
    _notify(recorder, sys._getframe(2), "parameter_made", parameter)
    return parameter


@not_compiled_itself
def _clip_by_norm(recorder: Recorder, clip: Function, /, *args: Any, **kwargs: Any) -> Any:
    """With no gradients to clip, it makes no call that a mode would see."""
    result = clip(*args, **kwargs)
    if len(args) > 1 and type(args[0]) is list:
        _notify(recorder, sys._getframe(2), "clipped_by_norm", *args[:2])
    return result


@never_compiled
def _notify(recorder: Recorder, caller: FrameType, event: str, *args: Any) -> None:
    with contained(), DisableTorchFunction():
        recorder.probes.notify(event, *args, _event_at(recorder, caller))


@never_compiled
def _enter_inference_mode(recorder: Recorder, enter: Function, block: Any, /) -> None:
    was_on = torch.is_inference_mode_enabled()
    enter(block)
    with contained(), DisableTorchFunction():
        if torch.is_inference_mode_enabled() and not was_on:
            recorder.log.add(InferenceEntered(tick(), _event_at(recorder, sys._getframe(2))))


@never_compiled
def _enter_saved_tensors_hooks(recorder: Recorder, enter: Function, block: Any, /) -> Any:
    """A pack hook runs inside a call that the mode is handling, so none of its own are seen."""
    entered = enter(block)
    with contained():
        code = frames.code_behind(block.pack_hook)
        if code is None or not (code.in_torch or code.is_ours):
            at = _event_at(recorder, sys._getframe(2))
            at = at if code is None else _at_the_start_of(code, at)
            recorder.probes.write(SavedTensorsHooksEntered(tick(), at))
    return entered


@not_compiled_itself
def _call_attention(
    recorder: Recorder, run: Function, module: Any, /, *args: Any, **kw: Any
) -> Any:
    """These avoid their fused kernel under any mode. Where it could run, the call is one op."""
    if not _may_take_fused_path(module, args, kw):
        return run(module, *args, **kw)

    def call(*args: Any, **kwargs: Any) -> Any:
        return run(module, *args, **kwargs)

    call.__name__ = type(module).__name__
    return recorder.record_as_one_op(call, *args, **kw)


@never_compiled
def _may_take_fused_path(module: nn.Module, args: Any, kwargs: Any) -> bool:
    with contained(), DisableTorchFunction():
        if module.training or not torch.is_grad_enabled():
            return not module.training
        operands = [*flatten_tensors([*args, *kwargs.values()]), *module.parameters()]
        return not any(tensor.requires_grad for tensor in operands)
    return False


@not_compiled_itself
def _call_script(recorder: Recorder, run: Function, script: Any, /, *args: Any, **kw: Any) -> Any:
    """No mode sees into the interpreter, so the call is one op."""

    @not_compiled_itself
    def call(*_args: Any, **_kwargs: Any) -> Any:
        return run(script, *args, **kw)

    call.__name__, named = TORCHSCRIPT, {name: _listed(each) for name, each in kw.items()}
    with contained():
        if weights := modules.weights_of_script(script):
            named.setdefault("weights", weights)
    return recorder.record_as_one_op(call, *map(_listed, args), **named)


@never_compiled
def _listed(argument: object) -> object:
    """A row keeps nothing of a dict."""
    return flatten_tensors(argument) if type(argument) is dict else argument


@not_compiled_itself
def _check_distribution(recorder: Recorder, check: Function, /, *args: Any, **kwargs: Any) -> Any:
    """Checking arguments is most of a distribution's calls, and they lead nowhere if it passes."""
    is_alone = bool(args) and not _wraps_another(args[0])
    if is_alone and recorder.calls.run_unlogged(recorder, check, args, kwargs):
        return None
    return check(*args, **kwargs)


_WRAPS_ANOTHER: WeakKeyDictionary[type, bool] = WeakKeyDictionary()


def _wraps_another(distribution: object) -> bool:
    """Checking `logits` then has the inner one compute them and keep them, for `log_prob` too."""
    if (kind := type(distribution)) not in _WRAPS_ANOTHER:
        parts = vars(distribution).values()
        _WRAPS_ANOTHER[kind] = any(issubclass(type(each), Distribution) for each in parts)
    return _WRAPS_ANOTHER[kind]


def _write_named(name: str) -> Function:
    """A function that stands in the log for some work that writes to a list of tensors."""

    @not_compiled_itself
    def write(_tensors: list[Tensor], run: Callable[[], Any], **_facts: object) -> Any:
        return run()

    callee = CALLEES[write] = TorchCallee(name)
    callee.is_in_place = callee.may_write = True
    return write


_UPDATE, _BROADCAST, _DECLARED_WRITE = map(_write_named, (UPDATE, BROADCAST, DECLARED_WRITE))


@never_compiled
def _broadcast_buffers(recorder: Recorder, broadcast: Function, model: Any, /) -> Any:
    """DDP writes to them from C++."""
    tree = modules.descendants(model)
    buffers = [buffer for _, module in tree for buffer in modules.own_buffers(module).values()]
    run, setting = partial(broadcast, model), ddp.broadcast_setting(model)
    return recorder.record_as_one_op(_BROADCAST, buffers, run, setting=setting)


@never_compiled
def _build_reducer(
    recorder: Recorder, build: Function, model: Any, /, *args: Any, **kw: Any
) -> None:
    build(model, *args, **kw)
    with contained():
        event = _event_at(recorder, sys._getframe(2))
        recorder.probes.notify("reducer_built", model, args[0], event)


@never_compiled
def _increment_version(recorder: Recorder, increment: Function, /, tensors: Any) -> Any:
    """Compiled code tells autograd by this what its kernels write."""
    listed = list(tensors)
    return recorder.record_as_one_op(_DECLARED_WRITE, listed, partial(increment, listed))


@never_compiled
def _resize_storage(
    recorder: Recorder, resize: Function, own: Any, /, *args: Any, **kw: Any
) -> Any:
    """FSDP frees and refills its gathered weights by this."""
    with DisableTorchFunction():
        recorder.probes.notify("storage_resizing", own)
    result = resize(own, *args, **kw)
    with DisableTorchFunction():
        recorder.probes.notify("storage_resized", own)
        if not own.nbytes():
            recorder.probes.notify("replay_ruled_out")
    return result


@never_compiled
def _replay_graph(recorder: Recorder, replay: Function, /, *args: Any, **kwargs: Any) -> Any:
    result = replay(*args, **kwargs)
    _notify(recorder, sys._getframe(2), "graph_replayed")
    return result


@never_compiled
def _add_param_group(recorder: Recorder, add: Function, optimizer: Any, /, param_group: Any) -> Any:
    """Every optimizer's constructor calls this."""
    event = None
    with contained():
        event = _event_at(recorder, sys._getframe(2))
        recorder.probes.notify("optimizer_built", optimizer, event)
    try:
        return add(optimizer, param_group)
    except ValueError as error:
        if event and "non-leaf" in str(error):
            with contained(), DisableTorchFunction():
                given = [each for each in param_group["params"] if isinstance(each, Tensor)]
                refused = tuple(read_state(each) for each in given if graph.grad_fn_of(each))
                callee = TorchCallee("add_param_group")
                op = Op(tick(), event.frame, event.offset, callee, args=(refused,))
                recorder.errors.open(error, since=op.id).op = op
        raise


@never_compiled
def _zero_grad(recorder: Recorder, clear: Function, /, *args: Any, **kwargs: Any) -> Any:
    """Setting gradients to None makes two calls for each parameter, and one row for them all."""
    position = None
    try:
        with contained(), DisableTorchFunction():
            if args and (args[1] if args[1:] else kwargs.get("set_to_none", True)) is True:
                inside = _at_the_start_of(_ZERO_GRAD_CODE, _event_at(recorder, sys._getframe(2)))
                listed = [group["params"] for group in vars(args[0]).get("param_groups", ())]
                # This holds the old gradients until `clear` has returned.
                held = [(leaf, grad_to_hold(leaf)) for leaf in flatten_tensors(listed)]
                leaves = [leaf for leaf, grad in held if grad is not None]
                recorder.probes.notify("optimizer_clearing", leaves, inside)
                position = modes.remove(recorder)
        return clear(*args, **kwargs)
    finally:
        if position is not None:
            modes.push(recorder, position)


@never_compiled
def _list_group(
    recorder: Recorder, gather: Function, optimizer: Any, /, *args: Any, **kwargs: Any
) -> Any:
    """It asks five questions of each parameter, and makes no tensor once they all have a state."""
    position = None
    with contained(), DisableTorchFunction():
        if args and _has_all_states(optimizer, args[0]["params"]):
            position = modes.remove(recorder)
    try:
        return gather(optimizer, *args, **kwargs)
    finally:
        if position is not None:
            modes.push(recorder, position)


def _has_all_states(optimizer: Any, parameters: list[Tensor]) -> bool:
    if isinstance(optimizer, torch.optim.SGD):  # It makes its states as it updates.
        return True
    known = {id(parameter) for parameter, state in optimizer.state.items() if state}
    return known.issuperset(map(id, parameters)) or all(
        id(each) in known or (is_plain_leaf(each) and each.grad is None) for each in parameters
    )


@not_compiled_itself
def _update_parameters(recorder: Recorder, update: Function, /, *args: Any, **kwargs: Any) -> Any:
    """An optimizer's arithmetic is most of a step's calls, so it is soon recorded as one op."""
    run = partial(update, *args, **kwargs)
    if not _is_routine(recorder, args, kwargs):
        return run()
    if not recorder.probes.on["optimizer_allocated"]:
        return recorder.record_as_one_op(_UPDATE, args[0], run)
    scratch = Scratch()
    result = recorder.record_as_one_op(_UPDATE, args[0], partial(scratch.run, run))
    _note_scratch(recorder, scratch, sys._getframe(2))
    return result


@never_compiled
def _is_routine(recorder: Recorder, args: Any, kwargs: Any) -> bool:
    with contained(), DisableTorchFunction():
        has_parameters = len(args) > 2 and type(args[0]) is list and args[0]
        if kwargs.get("fused") or torch.is_grad_enabled() or not has_parameters:
            return False
        # Foreach calls are few, so the full level can afford to log them.
        if recorder.probes.is_close and (kwargs.get("foreach") or not args[0][0].is_cpu):
            return False
        # A model that has moved, or a state that was loaded, starts anew.
        firsts = [args[0][0], *flatten_tensors(args[2][:1] if type(args[2]) is list else ())]
        key = (len(args[0]), *(read_state(tensor).reference for tensor in firsts))
        return not recorder.detailed_updates.is_due(key)
    return False


@never_compiled
def _note_scratch(recorder: Recorder, scratch: Scratch, caller: FrameType) -> None:
    with contained(), DisableTorchFunction():
        op = Op(tick(), recorder.frame_of(caller), caller.f_lasti, CALLEES[_UPDATE], False)
        recorder.probes.notify("optimizer_allocated", op, scratch.at_peak)


@not_compiled_itself
def _after_step(optimizer: Any, _args: Any, _kwargs: Any) -> None:
    if not is_dynamo_compiling():
        _note_step(optimizer, sys._getframe(1))


@never_compiled
def _note_step(optimizer: Any, step: FrameType) -> None:
    if (recorder := recorder_in_use()) is None:
        return
    with contained():
        frame = recorder.frame_of(step)
        if not frame.optimizer and compiled_steps.SEEN.get(optimizer):
            return
        # An optimizer that wraps another, or calls `super().step()`, takes one step and not two.
        if frame.caller is not None and not frame.caller.optimizer:
            with DisableTorchFunction():
                event = Event(tick(), frame.caller, frame.caller_offset)
                recorder.probes.notify("optimizer_stepped", optimizer, event)
    recorder.stop_if_due()


_AROUND: list[tuple[list[wrapping.Target], Function]] = [
    (wrapping.UNSEEN_BACKWARD, _call_backward),
    ([wrapping.CUSTOM_NODE_INIT], _init_custom_node),
    (wrapping.CUSTOM_BACKWARDS, _run_custom_backward),
    ([wrapping.MODULE_INIT], _init_module),
    (wrapping.PARAMETER_NEW, _make_parameter),
    ([wrapping.CLIP_BY_NORM], _clip_by_norm),
    (wrapping.ATTENTION_CALLS, _call_attention),
    (wrapping.SCRIPT_CALLS, _call_script),
    (wrapping.DISTRIBUTION_CHECKS, _check_distribution),
    ([wrapping.ADD_PARAM_GROUP], _add_param_group),
    ([wrapping.ZERO_GRAD], _zero_grad),
    (wrapping.GROUP_LISTINGS, _list_group),
    (wrapping.OPTIMIZER_UPDATES, _update_parameters),
    ([wrapping.DDP_BUFFER_BROADCAST], _broadcast_buffers),
    ([wrapping.DDP_REDUCER_INIT], _build_reducer),
    ([wrapping.STORAGE_RESIZE], _resize_storage),
    ([wrapping.INCREMENT_VERSION], _increment_version),
    ([wrapping.GRAPH_REPLAY], _replay_graph),
    ([wrapping.INFERENCE_ENTER], _enter_inference_mode),
    ([wrapping.SAVED_TENSORS_HOOKS_ENTER], _enter_saved_tensors_hooks),
]
_PATCHES = [
    Patch(wrapping.ENGINE, _run_engine, _recorder_of_backward),
    Patch(wrapping.REGISTER_HOOK, graph.register_hook, object),
    Patch(wrapping.SHOW_WARNING, show_at_the_users_line, object),
    *(Patch(target, around, recorder_in_use) for targets, around in _AROUND for target in targets),
    *threads.PATCHES,
]
_step_hooks: list[graph.HookHandle] = []


def apply_patches() -> None:
    for patch in _PATCHES:
        patch.apply()
    if not _step_hooks:
        _step_hooks.append(graph.HookHandle(wrapping.STEP_HOOKS, _after_step))


def revert_patches() -> None:
    for patch in _PATCHES:
        patch.revert()
    while _step_hooks:
        _step_hooks.pop().remove()
