"""A region of `torch.compile` as one call, with its inputs, outputs and writes."""

from __future__ import annotations

import functools
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

from torch import Tensor
from torch._C import DisableTorchFunction
from torch.compiler import is_dynamo_compiling
from torch.utils._python_dispatch import _get_current_dispatch_mode, _pop_mode_temporarily

from workbench.capture import mode_stack
from workbench.capture.blame import drop_leading_frames
from workbench.capture.faults import contained
from workbench.capture.log import RawCall
from workbench.capture.recorder import Recorder, recorder_in_use
from workbench.capture.states import encode, read_state, states_in, tensors_in
from workbench.capture.whole_calls import WholeWrite
from workbench.record.events import DECLARED_WRITE

Function = Callable[..., Any]
_DECLARED = WholeWrite(DECLARED_WRITE)


def follow_forward(function: Any) -> None:
    """Each region has a Function of its own. The wrapper stays, and is inert without a recorder."""
    forward = function.forward
    if hasattr(forward, "__wrapped__"):
        return

    def run_region(node: Any, *inputs: Any) -> Any:
        recorder = call = position = None
        with contained():
            recorder = recorder_in_use()
            if recorder and (call := recorder.graph.expected_call(node)):
                call.args = tuple(map(encode, inputs))
                position = mode_stack.remove(recorder)
        try:
            result = forward(node, *inputs)
            if recorder and call:
                with contained(), DisableTorchFunction(), beneath_torchs_check():
                    _finish(recorder, call, inputs, tensors_in(result))
            return result
        except BaseException as error:
            if recorder and call and isinstance(error, Exception):
                with contained():
                    recorder.failures.open(error, since=call.id).call = call
            drop_leading_frames(error)
            raise
        finally:
            if position is not None:
                mode_stack.push(recorder, position)

    mode_stack.never_compile_code(run_region.__code__, callees_too=False)
    function.forward = staticmethod(functools.update_wrapper(run_region, forward))


def beneath_torchs_check() -> AbstractContextManager[object]:
    """A region's first run is under a dispatch mode, which has no interest in our readings."""
    is_torchs = type(_get_current_dispatch_mode()).__name__ == "_AnalyzeCustomOpInputOutputMode"
    return _pop_mode_temporarily() if is_torchs else nullcontext()


def _finish(recorder: Recorder, call: RawCall, inputs: Any, results: list[Tensor]) -> None:
    call.outputs = tuple(map(read_state, results))
    recorder.log.pad_for(len(results) + len(states_in(call.args)))
    if recorder.inspector.reads_values:
        recorder.inspector.after_call(call, inputs, results, None)


def noting_declared_writes(increment_version: Function) -> Function:
    """Wrap `_increment_version`, by which compiled code tells autograd what its kernels write."""

    def _increment_version(tensors: Any) -> Any:
        try:
            recorder = None if is_dynamo_compiling() else recorder_in_use()
            if recorder is None:
                return increment_version(tensors)
            listed = list(tensors)
            return _DECLARED.record(recorder, listed, functools.partial(increment_version, listed))
        except BaseException as error:
            drop_leading_frames(error)
            raise

    return mode_stack.never_compiled(_increment_version)
