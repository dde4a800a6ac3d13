"""Call stacks as the user would draw them, without the plumbing."""

from __future__ import annotations

from collections.abc import Sequence

from workbench.capture.blame import entries_of
from workbench.capture.scopes import Role, Scope, ScopeCode, code_of
from workbench.record.source import Place, Stack

Frames = Sequence[tuple[ScopeCode, int]]
_PLUMBING_FILES = (
    "torch/nn/modules/module.py",
    "torch/utils/_contextlib.py",
    "torch/utils/_device.py",
    "torch/autograd/grad_mode.py",
    "torch/_jit_internal.py",
    "torch/overrides.py",
)


class StackReader:
    def __init__(self) -> None:
        self._places: dict[tuple[ScopeCode, int], Place] = {}

    def at(self, scope: Scope, offset: int) -> Stack:
        frames = []
        current: Scope | None = scope
        while current is not None:
            frames.append((current.code, offset))
            offset = current.caller_offset
            current = current.caller
        frames.reverse()
        return self._tidy(frames)

    def of_error(self, error: BaseException) -> Stack:
        entries = entries_of(error.__traceback__)
        frames = [(code_of(entry.tb_frame.f_code), entry.tb_lasti) for entry in entries]
        launchers = [depth for depth, (code, _) in enumerate(frames) if code.role is Role.LAUNCHER]
        return self._tidy(frames[launchers[-1] + 1 :] if launchers else frames)

    def _tidy(self, frames: Frames) -> Stack:
        stack = []
        for depth, frame in enumerate(frames):
            code = frame[0]
            callee = frames[depth + 1][0].name if depth + 1 < len(frames) else None
            if code.is_ours or callee == "handle_torch_function":
                continue
            # A mode or a subclass that passes a call on is not where the call was made.
            if code.name == "__torch_function__":
                continue
            if code.installed_in in _PLUMBING_FILES:
                continue
            if frame not in self._places:
                self._places[frame] = code.place(frame[1])
            stack.append(self._places[frame])
        return tuple(stack)
