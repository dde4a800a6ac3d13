"""Assembling the recording of an error that the program did not handle."""

from __future__ import annotations

from dataclasses import replace

from workbench.analysis.op_facts import IN_PLACE
from workbench.common import faults
from workbench.common.faults import contained
from workbench.record import messages
from workbench.record.failures import Failure
from workbench.record.recording import Recording
from workbench.recorder.failures import RaisedError, message_of, underlying_errors
from workbench.recorder.mode import Recorder
from workbench.recorder.names import names_at
from workbench.recorder.probes.leaves import LeafProbe
from workbench.recorder.unrecorded import raised_outside_the_mode
from workbench.torchapi import ddp, devices
from workbench.torchapi.frames import stack_of_traceback
from workbench.torchapi.tracebacks import entries_of

_OPS_SEARCHED = 64


def failed_recording(
    recorder: Recorder, error: BaseException
) -> tuple[Recording, BaseException] | None:
    """With torch's own error, which `error` may wrap. None if there is none."""
    for candidate in underlying_errors(error):
        raised = recorder.errors.find(candidate)
        if raised is None or not raised.lies_on_traceback_of(candidate):
            raised = recorder.errors.quoted_by(candidate) or raised_outside_the_mode(candidate)
        if raised is not None:
            return _recording_of(recorder, raised, candidate), candidate
    has_read_a_none = recorder.probes.get(LeafProbe).has_read_a_none
    for candidate in underlying_errors(error) if has_read_a_none else ():
        if messages.may_be_about_a_missing_grad(message_of(candidate)):
            return _recording_of(recorder, RaisedError.of(candidate), candidate), candidate
    return None


def _device_error(recorder: Recorder, raised: RaisedError) -> str:
    """cuBLAS and cuDNN have their own words for finding the device in ruins, so it is asked."""
    if not messages.is_from_a_device_library(raised.message):
        return ""
    ops = [raised.op] if raised.op else recorder.log.newest_ops(_OPS_SEARCHED)
    error = devices.error_on({tensor.device for op in ops for tensor in op.inputs})
    return error if messages.is_device_fault(error) else ""


def _recording_of(recorder: Recorder, raised: RaisedError, error: BaseException) -> Recording:
    recorder.probes.notify("error_raised", raised.message)
    recorder.probes.notify("failure_escaped", raised.message, raised.op)
    recording = recorder.probes.recording()
    failure = Failure(
        id=raised.id,
        error_type=type(error).__name__,
        message=raised.message,
        stack=stack_of_traceback(entries_of(error.__traceback__)),
        op=raised.op,
        backward=raised.backward,
        suspects=tuple(raised.suspects),
        custom=raised.custom.as_row() if raised.custom else None,
        in_hook=raised.in_hook,
        ranges=raised.ranges,
        # After the first, every call fails with the same error.
        launch_blocking=faults.device_failed_at == raised.id and devices.launches_block(),
        device_error=_device_error(recorder, raised),
        freed_by=raised.freed_by,
        ddp_parameters=ddp.parameters_meant_by(error, raised.message),
    )
    names = []
    with contained():  # It reads the user's objects, and a finding can do without.
        names = names_at(error)
    # The failed graph holds its own rows, so its nodes and its writes outlive the buffer.
    graph = [*raised.graph, *(suspect.node for suspect in raised.suspects)]
    writes = [node.op for node in graph if recording.evicted and node.op and IN_PLACE[node.op.name]]
    return replace(
        recording,
        op_rows=[*writes, *recording.op_rows],
        node_rows=[*recording.node_rows, *graph],
        failure=failure,
        names=names,
    )
