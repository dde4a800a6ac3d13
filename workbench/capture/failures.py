"""Evidence gathered as an error leaves torch, in case the program does not handle it."""

from __future__ import annotations

from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from workbench.capture.blame import entries_of
from workbench.capture.clock import tick
from workbench.capture.scopes import Scope, code_of

if TYPE_CHECKING:
    from workbench.capture.checks.incidents import Describe
    from workbench.capture.custom import CustomRun
    from workbench.capture.log import BackwardRecord, NodeRecord, RawCall, RawSaved
    from workbench.capture.states import RawState

_FAILURES_KEPT, _QUOTED_LENGTH = 8, 40
Fingerprint = tuple[int, type, str]


@dataclass
class FailureRecord:
    fingerprint: Fingerprint
    id: int = field(default_factory=tick)
    call: RawCall | None = None
    ranges: list[tuple[RawState, int, int]] = field(default_factory=list)
    backward: BackwardRecord | None = None
    graph: list[NodeRecord] = field(default_factory=list)
    suspects: list[tuple[NodeRecord, RawSaved]] = field(default_factory=list)
    custom: CustomRun | None = None
    in_hook: bool = False
    freed_by: BackwardRecord | None = None
    incident: Describe | None = None
    outside_any_node: bool = False
    """The engine refused the call itself, before or after running the graph."""

    @property
    def message(self) -> str:
        return self.fingerprint[2]

    def lies_on_traceback_of(self, error: BaseException) -> bool:
        """A later error can have the same address, type and message as one that was handled."""
        if self.call is not None:
            scope, offset = self.call.scope, self.call.offset
        elif self.backward is not None:
            scope, offset = self.backward.scope, self.backward.offset
        else:
            return False
        while scope.code.is_ours and scope.caller is not None:
            scope, offset = scope.caller, scope.caller_offset
        line = scope.code.place(offset).line
        return any(
            code_of(entry.tb_frame.f_code) is scope.code
            and scope.code.place(entry.tb_lasti).line == line
            for entry in entries_of(error.__traceback__)
        )


def fingerprint(error: BaseException) -> Fingerprint:
    """Errors take no weak reference, and holding one would keep its frames' tensors alive."""
    return id(error), type(error), message_of(error)


def message_of(error: BaseException) -> str:
    try:
        return str(error)
    except Exception:
        return ""


class Failures:
    def __init__(self) -> None:
        self._recent: deque[FailureRecord] = deque(maxlen=_FAILURES_KEPT)

    def find(self, error: BaseException, since: int = 0) -> FailureRecord | None:
        identity, kind, message = fingerprint(error)
        for record in reversed(list(self._recent)):
            # Frameworks add to the message of an error that passes through them.
            same = record.fingerprint[:2] == (identity, kind) and record.message in message
            if same and record.id >= since:
                return record
        return None

    def quoted_by(self, error: BaseException) -> FailureRecord | None:
        """A failure that torch itself caught and retold, as `load_state_dict` does."""
        entries = entries_of(error.__traceback__)
        raised_in = code_of(entries[-1].tb_frame.f_code) if entries else None
        if raised_in is None or raised_in.package != "torch":
            return None
        message = message_of(error)
        for record in reversed(list(self._recent)):
            opening = record.message[:_QUOTED_LENGTH]
            if record.call and len(opening) == _QUOTED_LENGTH and opening in message:
                scope: Scope | None = record.call.scope
                while scope is not None and scope.code is not raised_in:
                    scope = scope.caller
                if scope is not None:
                    return record
        return None

    def open(self, error: BaseException, since: int) -> FailureRecord:
        """The record that an inner call began for this error, or a new one."""
        record = self.find(error, since)
        if record is None:
            record = FailureRecord(fingerprint(error))
            self._recent.append(record)
        return record


def underlying_errors(error: BaseException) -> Iterator[BaseException]:
    """An error, then those that it stands for. Not those that were merely being handled."""
    queue = [error]
    for current in queue:
        yield current
        inner: list[BaseException | None] = [current.__cause__]
        if isinstance(current, BaseExceptionGroup):
            inner += current.exceptions
        context = current.__context__
        if context is not None:
            exits = isinstance(current, SystemExit) and current.code not in (None, 0)
            quoted = message_of(context)
            if exits or (quoted and quoted in message_of(current)):
                inner.append(context)
        queue += [e for e in inner if e is not None and not any(e is seen for seen in queue)]
