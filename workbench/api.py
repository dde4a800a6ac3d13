"""What users import. docs/api.md says which parts are public."""

from __future__ import annotations

import importlib
from collections.abc import Iterable
from types import TracebackType

from workbench import tracing
from workbench.capture.settings import Level, update_settings
from workbench.display import ShownFinding, show_findings
from workbench.record.events import Node, Op
from workbench.record.findings import Finding
from workbench.rules import all_rules


class Trace:
    """A recording and its findings. Get one from `trace()`, `expect()` or `last()`."""

    def __init__(self, source: tracing.Tracing) -> None:
        self._tracing = source

    @property
    def level(self) -> Level:
        return self._tracing.level

    @property
    def findings(self) -> list[Finding]:
        """Most important first."""
        return [ShownFinding.of(finding) for finding in self._tracing.findings]

    @property
    def nodes(self) -> list[Node]:
        """The autograd nodes, each after those that it sends gradients to."""
        return list(self._tracing.recording().nodes.values())

    @property
    def ops(self) -> list[Op]:
        """The calls into torch, in order."""
        return list(self._tracing.recording().ops.values())

    def __repr__(self) -> str:
        recording = self._tracing.recording()
        kinds = ", ".join(finding.kind for finding in self._tracing.findings) or "no findings"
        counts = f"{len(recording.ops):,} calls, {len(recording.nodes):,} nodes"
        return f"<Trace, {self.level}: {counts}, {kinds}>"

    def __enter__(self) -> Trace:
        if self._tracing.is_on or self._tracing is tracing.notebook:
            raise RuntimeError("this trace is already in use; call workbench.trace() for a new one")
        importlib.import_module("torch")
        self._tracing = tracing.Tracing(self.level)
        self._tracing.start()
        return self

    def __exit__(
        self,
        error_type: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> bool | None:
        try:
            if error is not None:
                self._tracing.explain(error)
        finally:
            self._tracing.stop()
        return None


class _Expectation(Trace):
    def __init__(self, source: tracing.Tracing, kind: str) -> None:
        super().__init__(source)
        self._kind = kind

    def __exit__(
        self,
        error_type: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> bool:
        __tracebackhide__ = True
        super().__exit__(error_type, error, traceback)
        if error is not None and not isinstance(error, Exception):
            return False
        findings = self._tracing.findings
        if any(finding.kind == self._kind for finding in findings):
            if tracing.notebook is not None:
                tracing.notebook.keep(findings)
            show_findings(findings)
            return True
        if findings:
            outcome = f"got {findings[0].kind}: {findings[0].message}"
        elif error is not None:
            outcome = f"the block raised {type(error).__name__}, which is not an error of torch's"
        else:
            outcome = "the block ran with no finding"
        raise AssertionError(f"expected a finding of kind {self._kind}, but {outcome}") from error


def trace(level: Level = "full") -> Trace:
    """Record a `with` block. An error in it is diagnosed, and passes through unchanged."""
    return Trace(tracing.Tracing(level))


def expect(kind: str, level: Level = "full") -> Trace:
    """Like `trace`, but show the finding and swallow its error; fail if none of `kind` comes."""
    kinds = sorted({rule.kind for rule in all_rules()})
    if kind not in kinds:
        raise ValueError(f"unknown kind {kind!r}; the kinds are {', '.join(kinds)}")
    return _Expectation(tracing.Tracing(level), kind)


def last() -> Trace:
    """The notebook's trace."""
    if tracing.notebook is None:
        raise RuntimeError(
            "there is no notebook trace: run `%load_ext workbench` first, or use "
            "`with workbench.trace() as t:`"
        )
    return Trace(tracing.notebook)


def configure(
    *, user_packages: Iterable[str] | None = None, buffer_mb: float | None = None
) -> None:
    """Change the settings that are given, for every trace in this process.

    `user_packages` are installed packages whose lines count as the user's own.
    `buffer_mb` bounds the recorder's memory, from the next cell or trace on.
    """
    update_settings(user_packages, buffer_mb)
