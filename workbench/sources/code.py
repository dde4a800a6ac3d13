"""From a code object and an instruction offset to a place that the user recognises."""

from __future__ import annotations

import csv
import functools
import os
import sys
import sysconfig
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from importlib import metadata
from pathlib import Path
from types import CodeType, ModuleType

from workbench.common.settings import settings
from workbench.record.source import Place, Span
from workbench.sources.autoreload import Namespace, home_of
from workbench.sources.instrumented import before_torch_compile, has_import_hook
from workbench.sources.relocation import Position, locate, origin_of, starts_in
from workbench.sources.versions import Version, versions_of

OWN_FOLDER = str(Path(__file__).parent.parent) + os.sep
OWN_FILES = OWN_FOLDER, "workbench/"
"""How our files' names begin. Cython gives a traceback the name relative to the checkout."""
_INSTALL_FOLDERS = ("site-packages", "dist-packages")
_NOWHERE: Position = (None, None, None, None)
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
    """A code object with its source, which is pinned now because cells and files get edited.

    Its places are those in the file on disk for as long as that has the same code.
    """

    def __init__(self, code: CodeType) -> None:
        self.code = code.replace()  # A copy: torch.compile cleans up when the original dies.
        self.name = code.co_name
        self._file = code.co_filename
        self._cell = cell_lookup(code) if cell_lookup else None
        self.is_in_a_cell = self._cell is not None
        written = before_torch_compile(code)
        self._written = self.code if written is code else written.replace()
        self._home = None if self._cell else home_of(written, _users_modules)
        if self._home and self._home.file != self._file:
            is_patch = origin_of(written, self._home, versions_of(self._home.file))
            self._file = self._home.file if is_patch else self._file
        self.installed_in = None if self._cell else _installed_path(self._file)
        self._versions = () if self._cell or self.installed_in else versions_of(self._file)
        self._label = self.installed_in or _short_name(self._file)
        self._located: tuple[Version | None, Source, Sequence[Position]] | None = None
        self.is_ours = self._file.startswith(OWN_FILES)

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
        """One offset for each expression.

        Python 3.11 moves a call's own once the code is warm, and from 3.12 on each branch of
        `return x * (a if c else b)` has its own copy of the product.
        """
        spots = self._spots
        return spots[offset // 2] if 0 <= offset < 2 * len(spots) else offset

    @functools.cached_property
    def _spots(self) -> list[int]:
        first: dict[object, int] = {}
        positions = enumerate(self.code.co_positions())
        return [first.setdefault(position, 2 * index) for index, position in positions]

    def place(self, offset: int) -> Place:
        source, positions = self._locate()
        index = max(offset, 0) // 2
        line, end_line, column, end_column = (
            positions[index] if index < len(positions) else _NOWHERE
        )
        if not line:
            return self.place_of_line(self.code.co_firstlineno)
        if end_line is None or column is None or end_column is None:
            return self._place(source, line, None)
        return self._place(source, line, Span(line, end_line, column, end_column))

    def first_line(self) -> Place:
        """Of the definition, or of its first decorator."""
        return self.place_of_line(self.code.co_firstlineno)

    def place_of_line(self, line: int) -> Place:
        """`line` is as the interpreter counts it."""
        source, positions = self._locate()
        pairs = zip(self.code.co_positions(), positions, strict=True)
        lines = [now[0] for compiled, now in pairs if compiled[0] == line and now[0]]
        return self._place(source, min(lines, default=line), None)

    def _place(self, source: Source, line: int, span: Span | None) -> Place:
        shift = source.line_shift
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

    def _locate(self) -> tuple[Source, Sequence[Position]]:
        if self._cell:
            self._located = self._located or (None, self._cell, list(self.code.co_positions()))
        elif self._located is None or self.package is None:
            versions = versions_of(self._file)
            if self._located is None or self._located[0] is not versions[0]:
                version, positions = self._search(versions)
                source = Source(self._file, self._label, version.lines, version.text)
                self._located = versions[0], source, positions
        return self._located[1:]

    def _search(self, versions: Sequence[Version]) -> tuple[Version, Sequence[Position]]:
        self._versions = self._versions or tuple(versions)
        pinned, positions = self._versions[0], list(self.code.co_positions())
        is_unchanged = pinned.stamp == versions[0].stamp and pinned.predates_the_process
        if is_unchanged or self.package is not None:
            return pinned, positions
        written = self._written
        origin = origin_of(written, self._home, self._versions)
        if location := locate(written, origin, [*versions, *self._versions]):
            moves = dict(zip(written.co_positions(), location.positions, strict=True))
            lines = {old[0]: (new[0], None, None, None) for old, new in reversed(moves.items())}
            return location.version, [
                moves.get(own) or lines.get(own[0], _NOWHERE) for own in positions
            ]
        if has_import_hook(self._file) and starts_in(pinned, written):
            return pinned, positions
        return Version(self._file, ()), positions  # Better no text than one that did not run.


def remember_users_files() -> None:
    """As they are now, since one may be edited before its code is first traced."""
    if "torch" in sys.modules:
        for module in _users_modules():
            versions_of(module["__file__"])


def _users_modules() -> list[Namespace]:
    names = _users_module_names(len(sys.modules), next(reversed(sys.modules)))
    modules = (getattr(sys.modules.get(name), "__dict__", {}) for name in names)
    return [module for module in modules if module.get("__file__")]


@functools.lru_cache(maxsize=1)
def _users_module_names(_count: int, _latest: str) -> list[str]:
    modules = {name: each for name, each in sys.modules.copy().items() if type(each) is ModuleType}
    files = {name: str(vars(module).get("__file__")) for name, module in modules.items()}
    return [name for name, file in files.items() if file.endswith(".py") and is_users_file(file)]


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
    searched = set(map(os.path.abspath, sys.path))
    for folder in (each for each in path.parents if str(each) in searched and each.is_dir()):
        name = path.relative_to(folder).as_posix()
        if name in _installed_into(str(folder), folder.stat().st_mtime_ns):
            return name
    return None


@functools.lru_cache(maxsize=32)
def _installed_into(folder: str, _changed_at: int) -> frozenset[str]:
    """The files that `pip install --target` has put there, perhaps among the user's own."""
    lists = (each.read_text("RECORD") or "" for each in metadata.distributions(path=[folder]))
    return frozenset(row[0] for text in lists for row in csv.reader(text.splitlines()) if row)
