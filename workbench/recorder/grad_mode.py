"""Remembering which line turned gradients off."""

from __future__ import annotations

from collections.abc import Callable
from types import FrameType
from typing import Any

import torch
from msgspec.structs import replace

from workbench.common.clock import tick
from workbench.record.frames import Frame
from workbench.record.graph import GradSwitch
from workbench.record.log import Log
from workbench.torchapi.frames import code_of
from workbench.torchapi.wrapping import PARALLEL_APPLY_FILE


class GradMode:
    def __init__(self, log: Log) -> None:
        self._switches = log.switches
        self._latest: GradSwitch | None = None
        """Of this thread. The table has those of all."""
        self._suspended: GradSwitch | None = None
        """The switch that an inner `enable_grad` will give way to again."""
        self._is_just_off = False

    def before_switch(
        self, caller: FrameType, enabled: bool, frame_of: Callable[[FrameType], Frame]
    ) -> None:
        """`no_grad` goes by way of `set_grad_enabled.__init__`."""
        if caller.f_back and code_of(caller.f_back.f_code).installed_in == PARALLEL_APPLY_FILE:
            return  # It only hands a replica the mode that the program has set.
        methods = (caller.f_code.co_name, caller.f_back.f_code.co_name if caller.f_back else "")
        is_on = torch.is_grad_enabled()
        was_just_off, self._is_just_off = self._is_just_off, False
        if enabled:
            if not is_on and "__exit__" not in methods:
                self._suspended = self._latest
        elif not is_on:
            # `with set_grad_enabled(False):`
            if was_just_off and self._latest and methods[0] == "__enter__":
                self._write(replace(self._latest, is_block=True))
            elif "__enter__" in methods:
                # A reentrant checkpoint runs the block again with gradients on.
                frame: Any = frame_of(caller)
                if frame.region is not None and frame.region.is_reentrant:
                    self._switches.append(GradSwitch(tick(), frame, caller.f_lasti, True))
        elif "__exit__" not in methods:
            is_block = "__enter__" in methods
            self._write(GradSwitch(tick(), frame_of(caller), caller.f_lasti, is_block))
            self._is_just_off = True
        elif self._suspended is not None:
            self._write(replace(self._suspended, id=tick()))

    def _write(self, switch: GradSwitch) -> None:
        self._latest = switch
        self._switches.append(switch)
