"""The torch function mode. It stays in Python, since `torch.compile` traces into it."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from typing import Any
from weakref import ref

from torch.compiler import is_dynamo_compiling
from torch.overrides import TorchFunctionMode

from workbench.common.backoff import Backoff
from workbench.recorder.backward import BackwardPasses
from workbench.recorder.calls import Args, CallWriter, Kwargs, starting_backward
from workbench.recorder.custom import CustomFunctions
from workbench.recorder.failures import RecentErrors
from workbench.recorder.nodes import NodeWriter
from workbench.recorder.probe import Probes
from workbench.torchapi import modes
from workbench.torchapi.arguments import subclasses_in
from workbench.torchapi.tracebacks import CALL_THROUGH, drop_leading_frames

_UPDATES_IN_DETAIL = 3

modes.never_compile_code(CALL_THROUGH)


class Recorder(TorchFunctionMode):
    """Of one thread, and of the devices' threads that run its backward passes."""

    def __init__(self, parent: Recorder | None = None) -> None:
        """It writes to the same log as `parent`, whose thread has started this one's."""
        super().__init__()
        self.is_for_a_worker, self._is_retired = parent is not None, False
        self.probes: Probes = parent.probes if parent else Probes()
        self.errors: RecentErrors = parent.errors if parent else RecentErrors()
        self.workers: list[ref[Recorder]] = parent.workers if parent else []
        self.stops: list[Callable[[], None]] = parent.stops if parent else []
        self.on_thread_error: list[Callable[[BaseException], None]] = (
            parent.on_thread_error if parent else []
        )
        self.log = self.probes.log
        self.nodes: NodeWriter = NodeWriter(self.probes, parent.nodes if parent else None)
        self.passes = BackwardPasses(self.probes, self.nodes, self.errors)
        self.custom = CustomFunctions(self.log, self.nodes)
        self.calls = CallWriter(self.probes, self.nodes, self.passes, self.custom, self.errors)
        self.calls.is_on, self.frame_of = parent is not None, self.calls.frame_of
        self.detailed_updates = Backoff(_UPDATES_IN_DETAIL, then="never")
        """An optimizer's first steps are where it fails, so those are recorded op by op."""

    @property
    def is_on(self) -> bool:
        return self.calls.is_on

    def for_a_new_thread(self) -> Recorder:
        self.probes.expect_threads()
        worker = Recorder(self)
        self.workers.append(ref(worker, self.workers.remove))
        return worker

    def retire_workers(self) -> None:
        """A thread can outlive the trace. It lets go of the log now, and of its mode soon."""
        # A collection can shorten the list, and unlike a slice, `list` starts none halfway through.
        for worker in filter(None, [reference() for reference in list(self.workers)]):
            Recorder.__init__(worker)
            worker._is_retired = True

    @modes.never_compiled
    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Args = (), kwargs: Kwargs | None = None
    ) -> Any:
        if is_dynamo_compiling():
            return func(*args, **(kwargs or {}))
        if self._is_retired:
            modes.remove_when_back(self)
        try:
            return self.calls.run(self, func, types, args, kwargs)
        except BaseException as error:
            drop_leading_frames(error)
            raise

    def stop_if_due(self) -> None:
        """Strict mode raises from here, so call it outside `contained`."""
        for stop in () if self.passes.running else self.stops:
            stop()

    @modes.not_compiled_itself
    def record_as_one_op(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Log a function as if it were torch's, and none of the calls that it makes."""
        position = modes.remove(self)
        try:
            return self.__torch_function__(function, subclasses_in(args, kwargs), args, kwargs)
        finally:
            modes.push(self, position)


@modes.never_compiled
def recorder_in_use() -> Recorder | None:
    """The recorder that sees this thread's calls right now. Modes follow backward's threads."""
    if modes.are_function_modes_enabled():
        for position in range(modes.function_mode_count()):
            mode = modes.mode_at(position)
            if type(mode) is Recorder and mode.calls.is_on:
                return mode
    return None


@contextlib.contextmanager
def unrecorded() -> Iterator[None]:
    """Run torch code of our own, from a probe, as the program would run it untraced."""
    starting, starting_backward.call = starting_backward.call, None
    recorders = [mode for mode in modes.current_modes() if type(mode) is Recorder]
    positions = [(recorder, modes.remove(recorder)) for recorder in recorders]
    try:
        with modes.EnableTorchFunction():
            yield
    finally:
        starting_backward.call = starting
        for recorder, position in reversed(positions):
            modes.push(recorder, position)
