"""Turning recording on and off. Sessions on one thread share a recorder, so they can nest."""

from __future__ import annotations

import contextlib
import os
import sys
import threading
from collections import defaultdict
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

from workbench.common.clock import tick
from workbench.common.faults import contained
from workbench.common.settings import Options, settings
from workbench.engine import Engine
from workbench.memory.leaks import LeakProbe
from workbench.memory.ledger import Ledger
from workbench.memory.snapshot import take_snapshot
from workbench.record.messages import is_out_of_memory
from workbench.record.owners import MemorySnapshot
from workbench.record.readings import CellEnd, CellStart
from workbench.record.recording import Recording
from workbench.recorder.failure_report import failed_recording
from workbench.recorder.mode import Recorder, recorder_in_use
from workbench.recorder.names import names_in_main
from workbench.recorder.probe import Probe, Probes, Watch
from workbench.recorder.probes.beyond_replay import BeyondReplayProbe
from workbench.recorder.probes.checked_values import CheckedValueProbe
from workbench.recorder.probes.checkpoints import CheckpointProbe
from workbench.recorder.probes.digests import DigestProbe
from workbench.recorder.probes.finiteness import FinitenessProbe
from workbench.recorder.probes.gradient_norms import GradientNormProbe
from workbench.recorder.probes.leaves import LeafProbe
from workbench.recorder.probes.magnitudes import MagnitudeProbe
from workbench.recorder.probes.novelty import Novelty, NoveltyBetweenPasses
from workbench.recorder.probes.origins import Origins
from workbench.recorder.probes.overwrites import OverwriteProbe
from workbench.recorder.probes.reductions import ReductionProbe
from workbench.recorder.probes.summaries import SummaryProbe
from workbench.recorder.probes.tape import HeldInputs, Tape
from workbench.recorder.probes.targets import TargetProbe
from workbench.recorder.probes.training import Training
from workbench.recorder.probes.unversioned import UnversionedWriteProbe
from workbench.recorder.probes.updates import UpdateProbe
from workbench.recorder.probes.zero_results import ZeroResultProbe
from workbench.recorder.probes.zeros import ZeroProbe
from workbench.recorder.replay.probe import ReplayProbe
from workbench.recorder.replay.queries import Queries
from workbench.recorder.wrappers import apply_patches, revert_patches
from workbench.tools.breaks import Breaks
from workbench.tools.gradient_check import GradientCheck
from workbench.torchapi import modes
from workbench.torchapi.devices import note_launch_blocking
from workbench.torchapi.modes import DisableTorchFunction

_ALWAYS = (Origins, Training, Tape, CheckpointProbe, ReductionProbe, LeafProbe, CheckedValueProbe)
_NORMS = (GradientNormProbe, UpdateProbe, OverwriteProbe, ZeroProbe, ReplayProbe)
_VALUES = (ZeroResultProbe, TargetProbe, MagnitudeProbe, FinitenessProbe)
_CLOSE = (Ledger, DigestProbe, *_ALWAYS, LeakProbe, *_NORMS, *_VALUES)
_UNREAD = (BeyondReplayProbe, *_ALWAYS, *_NORMS, HeldInputs, LeakProbe)
"""For a step that may be replayed. Its inputs are let go before a search for leaks."""

SCHEDULE: dict[str, dict[Watch, tuple[type[Probe], ...]]] = {
    "light": {
        Watch.ROUTINE: (UnversionedWriteProbe, *_UNREAD, NoveltyBetweenPasses),
        Watch.FINITENESS: (
            UnversionedWriteProbe,
            *_ALWAYS,
            LeakProbe,
            *_NORMS,
            MagnitudeProbe,
            FinitenessProbe,
            NoveltyBetweenPasses,
        ),
        # Half a step would show a NaN arrive from nowhere, so that step is left to a replay.
        Watch.JOINING: (
            UnversionedWriteProbe,
            Ledger,
            DigestProbe,
            *_UNREAD,
            Novelty,
            NoveltyBetweenPasses,
        ),
        Watch.CLOSE: (UnversionedWriteProbe, *_CLOSE, Novelty, NoveltyBetweenPasses),
    },
    "full": {Watch.CLOSE: _CLOSE},
}
"""The probes of each level, in the order in which they are told of an event."""

_OVERLAP = (
    "workbench: two threads ran backward at once, so from here on only errors are diagnosed. To "
    "check their training too, give each a `workbench.trace()` of its own."
)

_running: list[Session] = []
_lock = threading.RLock()


class _SetAside(threading.local):
    recorder: Recorder | None = None


_set_aside = _SetAside()


class Session:
    def __init__(
        self,
        engine: Engine,
        stop_if_due: Callable[[], None] = lambda: None,
        on_thread_error: Callable[[BaseException], None] = lambda error: None,
    ) -> None:
        self._engine, self._options, self._stop_if_due = engine, Options(), stop_if_due
        self._on_thread_error = on_thread_error
        self._recorder: Recorder | None = None
        self._thread = self._first_id = 0
        self._had_functions = False
        """Torch functions were not disabled as it started."""
        self._at_stop: Recording | None = None

    def start(self, options: Options) -> None:
        """Also resumes a stopped session, or changes a running one's options."""
        with _lock:
            changes_level = self._options.level != options.level
            self._options, is_new = options, self not in _running
            if is_new:
                self._thread, self._at_stop = threading.get_ident(), None
                self._had_functions = not modes.are_functions_disabled()
                shared = (other._recorder for other in _running if other._thread == self._thread)
                recorder = self._recorder = next(shared, None) or self._recorder or Recorder()
                if self._engine.log is not recorder.log:
                    self._engine.attach(recorder.log, partial(_recording_since, recorder))
                _running.append(self)
            assert self._recorder is not None
            apply_patches()
            _configure(self._recorder)
            is_first, self._first_id = not self._first_id, self._first_id or tick()
            if is_first:
                self._recorder.probes.get(Novelty).start_over()
            if is_new or changes_level:
                _start_cell(self._recorder, is_new)
            if self._recorder not in modes.current_modes():
                self._repair_mode_stack()

    def start_cell(self) -> None:
        """Also undoes what an interrupt may have left, so no torch call may be running.

        One that lands in torch's own mode handling drops the mode, and pushes it again later.
        """
        if (recorder := self._recorder) is not None:
            for unfinished in recorder.passes.running[::-1]:
                recorder.passes.end(unfinished)
            _configure(recorder)
            recorder.probes.get(Novelty).start_over()
            _start_cell(recorder, True)
            self._repair_function_state()
            self._repair_mode_stack()

    def _repair_mode_stack(self) -> None:
        if self._recorder is not None and self._thread == threading.get_ident():
            _remove_idle_recorders()
            # A thread's own trace takes it over from that of the thread which started it.
            for mode in modes.current_modes():
                if type(mode) is Recorder and mode.is_for_a_worker:
                    modes.remove(mode)
                    _set_aside.recorder = mode
            position = modes.remove(self._recorder)
            if self._recorder.is_on:
                modes.push(self._recorder, position)

    def _repair_function_state(self) -> None:
        """From Python 3.14 on, an interrupt can come between `__enter__` and its `with` block."""
        is_on_its_thread = self._thread == threading.get_ident()
        if is_on_its_thread and self._had_functions and modes.are_functions_disabled():
            modes.enable_functions()

    def conclude(self, error: BaseException | None, is_final: bool) -> None:
        """At the end of a cell or a trace, or finally, of the program."""
        if self._recorder is not None and self in _running:
            with DisableTorchFunction():
                self._recorder.probes.notify("cell_ending", error, is_final, self._first_id)
                self._recorder.probes.write(CellEnd(tick(), self._first_id))

    def end_cell(self) -> None:
        if self._recorder is not None:
            self._recorder.probes.notify("cell_ended")

    def stop(self, namespace: Mapping[str, Any] | None = None) -> None:
        if self in _running and self._recorder is not None:
            self._repair_function_state()
            self._recorder.probes.notify("flush")
            self._detach()
            self._at_stop = self.recording(namespace)

    def _detach(self) -> None:
        with _lock:
            _running.remove(self)
            assert self._recorder is not None
            _configure(self._recorder)
            _remove_idle_recorders()
            if _set_aside.recorder and recorder_in_use() is None:
                modes.push(_set_aside.recorder)
                _set_aside.recorder = None
            if not _running:
                revert_patches()

    def recording(self, namespace: Mapping[str, Any] | None = None) -> Recording:
        """What was recorded since this session first started, with the names in use now."""
        if self._at_stop is not None or self._recorder is None:
            return self._at_stop or Recording()
        recording = self._recorder.probes.recording(self._first_id)
        return replace(recording, names=names_in_main(namespace))

    def recording_of(self, error: BaseException) -> Recording | None:
        """All evidence about an error, even from before this session. None if it is not torch's."""
        with DisableTorchFunction():
            found = failed_recording(self._recorder, error) if self._recorder else None
        if found is None:
            return None
        recording, original = found
        if (failure := recording.failure) and is_out_of_memory(failure.message):
            with contained():
                return replace(
                    recording,
                    failure=replace(failure, memory_snapshot=self.memory_snapshot(original)),
                )
        return recording

    def memory_snapshot(self, error: BaseException | None = None) -> MemorySnapshot:
        with DisableTorchFunction():
            if self._recorder is None:
                return take_snapshot(None, error)
            probes = self._recorder.probes
            return probes.lock.run(
                lambda: take_snapshot(probes.get(Ledger).with_logged_results(), error)
            )

    def queries(self) -> Queries | None:
        probes = self._recorder.probes if self._recorder else None
        return Queries(probes.log, probes.get(Tape)) if probes else None

    def last_finished_backward(self) -> int:
        passes = list(self._recorder.log.backwards) if self._recorder else []
        return max((backward.id for backward in passes if backward.finished), default=0)


def _recording_since(recorder: Recorder, since: int) -> Recording:
    recording = recorder.probes.recording(since, with_ongoing=False)
    return replace(recorder.probes.get(Training).completed(recording, since), names=names_in_main())


def _start_cell(recorder: Recorder, is_whole_cell: bool) -> None:
    note_launch_blocking()
    if is_whole_cell:
        recorder.probes.notify("cell_started")
    recorder.probes.write(CellStart(tick()))


def _configure(recorder: Recorder) -> None:
    """A recorder does all that any of its sessions asks for."""
    sessions = [session for session in _running if session._recorder is recorder]
    options, probes = [session._options for session in sessions], recorder.probes
    request = next(filter(None, (each.break_request for each in options)), None)
    recorder.calls.is_on = bool(sessions)
    is_full = bool(request) or any(each.level == "full" or each.summaries for each in options)
    plans = SCHEDULE["full" if is_full else "light"]
    kinds: list[type[Probe]] = [SummaryProbe] * any(each.summaries for each in options)
    recorder.stops[:] = [session._stop_if_due for session in sessions]
    recorder.on_thread_error[:] = [session._on_thread_error for session in sessions]
    probes.has_overlapped = False
    probes.on_overlap = partial(_diagnose_only_errors, probes, [each._engine for each in sessions])
    if not sessions:
        recorder.retire_workers()
    kinds += [GradientCheck] * any(each.check_gradients for each in options)
    kinds += [Breaks] * bool(request)

    listeners = defaultdict(list)
    pairs = [pair for session in sessions for pair in session._engine.listeners()]
    for row_type, listener in (*pairs, *probes.get(Breaks).arm(request)):
        listeners[row_type].append(listener)
    probes.listeners = dict(listeners)
    if sessions:
        recorder.log.resize(settings.buffer_mb)
    probes.schedule({watch: (*own, *kinds) if sessions else () for watch, own in plans.items()})


def _diagnose_only_errors(probes: Probes, engines: list[Engine]) -> None:
    """The probes follow one pass at a time, and would credit it with the other's gradients."""
    probes.listeners = {}
    probes.notify("backward_ended", probes.running[0])
    probes.schedule({Watch.ROUTINE: ()})
    for engine in engines:
        engine.withdraw_provisional()
    with contextlib.suppress(OSError, ValueError):  # It is closed.
        print(_OVERLAP, file=sys.stderr)


def apply_ignore() -> None:
    """The setting has changed, and with it the probes that are needed."""
    with _lock:
        for session in _running:
            if session._recorder is not None and not session._recorder.probes.running:
                _configure(session._recorder)


def _remove_idle_recorders() -> None:
    """An interrupt can have one pushed again long after its session has ended."""
    for mode in modes.current_modes():
        if type(mode) is Recorder and not mode.is_on:
            modes.remove(mode)


def _stop_in_forked_child() -> None:
    """A DataLoader worker would otherwise record for nobody."""
    global _lock
    _lock = threading.RLock()
    for session in list(_running):
        assert session._recorder is not None
        session._recorder.probes.lock.renew()
        session._detach()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_stop_in_forked_child)
