"""The diagnoses. Each module defines a `RULE`: a pure function from a recording to a finding.

A module's docstring is its part of the manual.
"""

from __future__ import annotations

import functools
import importlib
import pkgutil
from collections.abc import Iterable

from workbench.record.events import Failure, Recording
from workbench.record.findings import Finding
from workbench.record.incidents import Incident
from workbench.rules.support.compiled import with_compiled_note
from workbench.rules.support.rule import Rule


@functools.cache
def all_rules() -> tuple[Rule, ...]:
    names = [module.name for module in pkgutil.iter_modules(__path__) if not module.ispkg]
    rules: list[Rule] = [importlib.import_module(f"{__name__}.{name}").RULE for name in names]
    return tuple(sorted(rules, key=lambda rule: rule.breadth))


def known_kinds(kinds: Iterable[str] | str) -> frozenset[str]:
    """Raises ValueError for one that no rule has."""
    known = sorted({rule.kind for rule in all_rules()})
    given = [kinds] if isinstance(kinds, str) else list(kinds)
    for kind in given:
        if kind not in known:
            raise ValueError(f"unknown kind {kind!r}; the kinds are {', '.join(known)}")
    return frozenset(given)


def diagnose(recording: Recording, subject: Failure | Incident) -> Finding | None:
    """From the narrowest rule that explains it. A failure may have an incident behind it."""
    behind = subject.incident if isinstance(subject, Failure) else None
    for each in filter(None, (behind, subject)):
        for rule in all_rules():
            if isinstance(each, rule.about) and (finding := rule.explain(recording, each)):
                return with_compiled_note(recording, finding)
    return None
