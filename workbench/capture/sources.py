"""From a code object and an instruction offset to a place that the user recognises."""

from __future__ import annotations

import functools
import itertools
import linecache
import os
import sys
import sysconfig
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from types import CodeType

from workbench.capture.settings import settings
from workbench.record.source import Place, Span

OWN_FOLDER = str(Path(__file__).parent.parent) + os.sep
_INSTALL_FOLDERS = ("site-packages", "dist-packages")
_TYPED_AT_A_PROMPT = ("<string>", "<stdin>", "<python-input")


@dataclass(frozen=True)
class Source:
    """A cell or a file, as it was when it ran."""

    file: str
    label: str
    lines: Sequence[str]
    code: str
    line_shift: int = 0
    """Added to the interpreter's line numbers to get the editor's."""


cell_lookup: Callable[[CodeType], Source | None] | None = None
"""Set by the IPython extension."""


class Code:
    """A code object with its source, which is pinned now because cells and files get edited."""

    def __init__(self, code: CodeType) -> None:
        self.code = code.replace()  # A copy: torch.compile cleans up when the original dies.
        self.name = code.co_name
        self._source = cell_lookup(code) if cell_lookup else None
        self.installed_in = None if self._source else _installed_path(code.co_filename)
        if self._source is None and self.installed_in is None:
            self._source = _read_file(code.co_filename, None)
        self.is_ours = code.co_filename.startswith(OWN_FOLDER)

    @property
    def package(self) -> str | None:
        if self.installed_in is None:
            return None
        package = self.installed_in.split("/")[0].removesuffix(".py")
        return None if package in settings.user_packages else package

    @functools.cached_property
    def fingerprint(self) -> int:
        """The same for a cell that is run again."""
        return hash((self.code, self.installed_in))

    def spot(self, offset: int) -> int:
        """One offset for each expression. Python 3.11 moves a call's own once the code is warm."""
        spots = self._spots
        return spots[offset // 2] if 0 <= offset < 2 * len(spots) else offset

    @functools.cached_property
    def _spots(self) -> list[int]:
        first: dict[object, int] = {}
        positions = enumerate(self.code.co_positions())
        return [first.setdefault(position, 2 * index) for index, position in positions]

    def place(self, offset: int) -> Place:
        positions = itertools.islice(self.code.co_positions(), max(offset, 0) // 2, None)
        line, end_line, column, end_column = next(positions, (None, None, None, None))
        if line is None or end_line is None or column is None or end_column is None:
            return self.place_of_line(line or self.code.co_firstlineno)
        return self.place_of_line(line, Span(line, end_line, column, end_column))

    def place_of_line(self, line: int, span: Span | None = None) -> Place:
        if self._source is None:
            self._source = _read_file(self.code.co_filename, self.installed_in)
        source, shift = self._source, self._source.line_shift
        line += shift
        return Place(
            file=source.file,
            line=line,
            source=source.lines[line - 1].strip() if 0 < line <= len(source.lines) else "",
            label=source.label,
            function=self.name,
            package=self.package,
            span=span and span._replace(line=line, end_line=span.end_line + shift),
            code=source.code,
            lines=source.lines,
        )


def _read_file(file: str, installed_path: str | None) -> Source:
    try:
        status = os.stat(file)
    except (OSError, ValueError):
        return _source_of(file, installed_path, linecache.getlines(file))
    return _read_version(file, installed_path, status.st_mtime_ns, status.st_size)


@functools.lru_cache(maxsize=512)
def _read_version(file: str, installed_path: str | None, _modified: int, _size: int) -> Source:
    linecache.checkcache(file)
    return _source_of(file, installed_path, linecache.getlines(file))


def _source_of(file: str, installed_path: str | None, lines: Sequence[str]) -> Source:
    return Source(file, installed_path or _short_name(file), lines, "".join(lines))


def _short_name(file: str) -> str:
    try:
        return str(Path(file).relative_to(Path.cwd()))
    except (OSError, ValueError):
        return Path(file).name


@functools.cache
def _library_roots() -> list[Path]:
    # torch and workbench are libraries even when they run from a checkout.
    checkouts = [Path(OWN_FOLDER), Path(sys.modules["torch"].__file__ or "").parent]
    return [*checkouts, *(Path(sysconfig.get_path(name)) for name in ("stdlib", "scripts"))]


def is_users_file(file: object) -> bool:
    """Quick enough to ask of every module."""
    if not isinstance(file, str) or any(folder in file for folder in _INSTALL_FOLDERS):
        return False
    return _installed_path(file) is None


@functools.lru_cache(maxsize=4096)
def _installed_path(file: str) -> str | None:
    """A library file's path from its package down, or None for the user's own file."""
    if file.startswith("<"):
        return None if file.startswith(_TYPED_AT_A_PROMPT) else file
    path = Path(file)
    for depth in reversed(range(len(path.parts) - 1)):
        if path.parts[depth] in _INSTALL_FOLDERS:
            return "/".join(path.parts[depth + 1 :])
        if path.parts[depth].startswith("torchinductor_"):
            return f"torch/{path.name}"
    for root in _library_roots():
        if path.is_relative_to(root):
            base = root.parent if root.name in ("torch", "workbench") else root
            return path.relative_to(base).as_posix()
    return None
