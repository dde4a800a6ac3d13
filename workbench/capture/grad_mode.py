"""Remembering which line turned gradients off."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from types import FrameType

import torch

from workbench.capture.clock import tick
from workbench.capture.log import Log, SwitchRecord
from workbench.capture.scopes import Scope


class GradMode:
    def __init__(self, log: Log, scope_of: Callable[[FrameType], Scope]) -> None:
        self._log, self._scope_of = log, scope_of
        self._suspended: SwitchRecord | None = None
        """The switch that an inner `enable_grad` will give way to again."""
        self._is_just_off = False

    def switching(self, caller: FrameType, enabled: bool) -> None:
        """Call before the switch. `no_grad` goes by way of `set_grad_enabled.__init__`."""
        methods = (caller.f_code.co_name, caller.f_back.f_code.co_name if caller.f_back else "")
        switches, is_on = self._log.switches, torch.is_grad_enabled()
        was_just_off, self._is_just_off = self._is_just_off, False
        if enabled:
            if not is_on and "__exit__" not in methods:
                self._suspended = switches[-1] if switches else None
        elif not is_on:
            if was_just_off and methods[0] == "__enter__":  # `with set_grad_enabled(False):`
                switches[-1].is_block = True
        elif "__exit__" not in methods:
            scope, is_block = self._scope_of(caller), "__enter__" in methods
            switches.append(SwitchRecord(tick(), scope, caller.f_lasti, is_block))
            self._is_just_off = True
        elif self._suspended is not None:
            switches.append(replace(self._suspended, id=tick()))
