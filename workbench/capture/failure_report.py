"""Assembling the recording of an error that the program did not handle."""

from __future__ import annotations

import os
from dataclasses import replace

import torch

from workbench.capture.blame import entries_of
from workbench.capture.custom import CustomRun
from workbench.capture.custom_source import definition_of, return_taken
from workbench.capture.data_parallel import refusal_behind
from workbench.capture.decode import Decoder, gradients_of, state_of, value_of
from workbench.capture.failures import FailureRecord, fingerprint, message_of, underlying_errors
from workbench.capture.faults import contained
from workbench.capture.memory.census import take_census
from workbench.capture.names import names_at
from workbench.capture.operations import dtype_name
from workbench.capture.recorder import Recorder
from workbench.capture.scopes import code_of
from workbench.capture.unrecorded import failure_outside_the_mode
from workbench.record.events import (
    CustomBackward,
    ExpectedGradient,
    Failure,
    Recording,
    Suspect,
)
from workbench.record.messages import is_out_of_memory
from workbench.record.tensors import TensorState

_CALLS_OF_A_CHECK = 12


def describe_failure(recorder: Recorder, error: BaseException) -> Recording | None:
    with torch._C.DisableTorchFunction():
        for candidate in underlying_errors(error):
            record = recorder.failures.find(candidate)
            if record is None or not record.lies_on_traceback_of(candidate):
                record = recorder.failures.quoted_by(candidate) or failure_outside_the_mode(
                    candidate
                )
            record = record or _refused_by_a_distribution(recorder, candidate)
            if record is not None:
                if refusal := refusal_behind(candidate, record.message):
                    record = replace(record, incident=refusal)  # A copy, for it holds the model.
                decoder = Decoder(recorder.log, extra_nodes=record.graph, failed_call=record.call)
                failure = _decode_failure(decoder, record, candidate)
                if is_out_of_memory(failure.message):
                    with contained():
                        failure = replace(failure, census=take_census(recorder, candidate))
                names = []
                with contained():  # It reads the user's objects, and a finding can do without.
                    names = names_at(candidate)
                return replace(decoder.recording(), failure=failure, names=names)
    return None


def _refused_by_a_distribution(recorder: Recorder, error: BaseException) -> FailureRecord | None:
    """It checks its arguments in Python, so no call fails. Its last calls were given them."""
    entries = entries_of(error.__traceback__)
    raised_in = code_of(entries[-1].tb_frame.f_code).installed_in if entries else None
    if not (raised_in or "").startswith("torch/distributions/"):
        return None
    calls = list(filter(None, recorder.log.calls))[-_CALLS_OF_A_CHECK:]
    own = [call for call in calls if call.scope.code.installed_in]
    incident = recorder.inspector.nonfinite_behind(message_of(error), own[::-1])
    return FailureRecord(fingerprint(error), incident=incident) if incident else None


def _decode_failure(decoder: Decoder, record: FailureRecord, error: BaseException) -> Failure:
    return Failure(
        id=record.id,
        error_type=type(error).__name__,
        message=record.message,
        stack=decoder.stacks.of_error(error),
        op=decoder.op(record.call) if record.call else None,
        backward=decoder.backward(record.backward) if record.backward else None,
        suspects=tuple(
            Suspect(decoder.node(node), decoder.saved(node, saved))
            for node, saved in record.suspects
        ),
        custom=_decode_custom(decoder, record.custom) if record.custom else None,
        in_hook=record.in_hook,
        ranges={state_of(state): (low, high) for state, low, high in record.ranges},
        launch_blocking=os.environ.get("CUDA_LAUNCH_BLOCKING") == "1",
        freed_by=decoder.backward(record.freed_by) if record.freed_by else None,
        incident=record.incident(decoder) if record.incident else None,
    )


def _decode_custom(decoder: Decoder, run: CustomRun) -> CustomBackward:
    arguments = decoder.op(run.node.call).arguments if run.node.call else ()
    received = gradients_of(run.received)
    expected = []
    for index, wanted in enumerate(run.expected):
        name = run.parameters[index] if index < len(run.parameters) else f"argument {index}"
        given = arguments[index].value if index < len(arguments) else None
        is_tensor = isinstance(given, TensorState) if index < len(arguments) else None
        if wanted is None:
            expected.append(ExpectedGradient(name, is_tensor, None))
            continue
        like = given if isinstance(given, TensorState) else next(filter(None, received), None)
        device = like.device if like else "cpu"
        tensor = TensorState(wanted[0], None, dtype=dtype_name(wanted[1]), device=device)
        expected.append(ExpectedGradient(name, True, tensor))

    return CustomBackward(
        function=run.function,
        is_torchs=run.is_torchs,
        definition=definition_of(run),
        received=received,
        expected=tuple(expected),
        returned=None if run.returned is None else tuple(map(value_of, run.returned)),
        returned_at=return_taken(run),
    )
