from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from enum import IntEnum
from typing import Any

from workbench.record.events import Failure, Recording
from workbench.record.findings import Finding


class Breadth(IntEnum):
    ONE_CAUSE = -1
    """It tells apart one cause of an error that another rule also explains."""
    ONE_ERROR = 0
    ANY_ERROR_IN_ONE_PLACE = 1
    ANY_ERROR = 2


@dataclass(frozen=True)
class Rule:
    kind: str
    explain: Callable[[Recording, Any], Finding | None]
    breadth: Breadth = Breadth.ONE_ERROR
    about: type = Failure
    """What `explain` takes: a failure, or one sort of incident."""
