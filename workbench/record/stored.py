"""All that a saved trace holds."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Literal, NamedTuple

from workbench.record.events import Recording
from workbench.record.findings import Finding


class Stored(NamedTuple):
    level: Literal["light", "full"]
    environment: Mapping[str, str]
    recording: Recording
    findings: Sequence[Finding]
    subject: Recording | None
    """The recording as it was at the first finding."""
