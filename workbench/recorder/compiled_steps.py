"""Seeing an optimizer's step under `torch.compile`, which traces our hook away.

Torch's optimizers turn gradients off and on again around their step, in a function that Dynamo
cannot compile. So the second of those calls stands for the hook.
"""

from __future__ import annotations

from types import FrameType

from workbench.common.clock import tick
from workbench.common.weak import WeakIdDict
from workbench.record.frames import Event
from workbench.recorder.probe import Probes
from workbench.torchapi.frames import LiveFrame, optimizer_if_finished

SEEN: WeakIdDict[bool] = WeakIdDict()
"""The optimizers whose compiled steps are known that way, though a graph break may run the hook."""


def note_switch(probes: Probes, around: FrameType, frame: LiveFrame) -> None:
    """`around` runs that function, and `frame` is its row."""
    caller = frame.caller
    if caller is not None and not caller.optimizer and (optimizer := optimizer_if_finished(around)):
        SEEN.set(optimizer, True)
        probes.notify("optimizer_stepped", optimizer, Event(tick(), caller, frame.caller_offset))
