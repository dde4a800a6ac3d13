"""The diagnoses. Each module defines a `RULE`: a pure function from a recording to a finding."""

from __future__ import annotations

import functools
import importlib
import pkgutil

from workbench.record.events import Recording
from workbench.record.findings import Finding
from workbench.rules.support.rule import Rule


@functools.cache
def all_rules() -> tuple[Rule, ...]:
    names = [module.name for module in pkgutil.iter_modules(__path__) if not module.ispkg]
    rules: list[Rule] = [importlib.import_module(f"{__name__}.{name}").RULE for name in names]
    return tuple(sorted(rules, key=lambda rule: rule.breadth))


def diagnose(recording: Recording) -> list[Finding]:
    """A failure gets one finding, from the narrowest rule that explains it."""
    if recording.failure is not None:
        for rule in all_rules():
            finding = rule.explain(recording, recording.failure)
            if finding is not None:
                return [finding]
    return []
