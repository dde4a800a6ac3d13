"""Which cell a code object came from, with line numbers as the editor shows them."""

from __future__ import annotations

import ast
import linecache
import re
import warnings
from collections.abc import Iterator
from types import CodeType
from typing import Any

from workbench.capture.sources import Source

_TIMED = ("<timed exec>", "<timed eval>")
_CELL_MAGIC_LINES = re.compile(r"(\s*%%.*\n)+")


class CellSources:
    def __init__(self, shell: Any) -> None:
        self._shell = shell

    def source_of(self, code: CodeType) -> Source | None:
        file = code.co_filename
        if file in _TIMED:
            return self._timed(code)
        named = self._shell.compile.format_code_name(file)
        count = re.search(r"\d+", named[1]) if named else None
        if count is None:
            return None
        python, number = "".join(linecache.getlines(file)), int(count[0])
        history = self._shell.history_manager
        if _same_code(history.input_hist_parsed[number : number + 1], python):
            return self._source(file, number, python)
        # A cell magic ran its body as a cell of its own, under this number or the next.
        for outer in (number, number - 1):
            if _same_code(self._magic_body(outer), python):
                return self._source(file, outer, python)
        return Source(file, f"In[{number}]", python.splitlines(), python)

    def _timed(self, code: CodeType) -> Source | None:
        """All `%%time` bodies share one file name, so the code itself has to be matched."""
        raw_cells = self._shell.history_manager.input_hist_raw
        latest = len(raw_cells) - 1
        numbers = [latest] if code.co_name == "<module>" else range(latest, 0, -1)
        for number in numbers:
            magics = _CELL_MAGIC_LINES.match(raw_cells[number])
            if magics and re.search(r"%%time\b", magics[0]):
                python = self._magic_body(number)[0]
                if code.co_name == "<module>" or _defines(python, code):
                    return self._source(code.co_filename, number, python)
        return None

    def _magic_body(self, number: int) -> list[str]:
        """The Python under a cell's `%%` lines, if it has any."""
        cells = self._shell.history_manager.input_hist_raw[number : number + 1]
        magics = _CELL_MAGIC_LINES.match(cells[0]) if cells else None
        return [self._shell.transform_cell(cells[0][magics.end() :])] if magics else []

    def _source(self, file: str, number: int, python: str) -> Source:
        raw = self._shell.history_manager.input_hist_raw[number]
        magics = _CELL_MAGIC_LINES.match(raw)
        start = magics.end() if magics else 0
        # IPython drops `%%` lines, and some versions drop leading blank lines too.
        shift = raw.count("\n", 0, start) + _blank_lines(raw[start:]) - _blank_lines(python)
        return Source(file, f"In[{number}]", raw.split("\n"), "\n" * shift + python, shift)


def _blank_lines(text: str) -> int:
    return text.count("\n", 0, len(text) - len(text.lstrip()))


def _same_code(candidates: list[str], python: str) -> bool:
    return any(candidate.split() == python.split() for candidate in candidates)


def _defines(python: str, wanted: CodeType) -> bool:
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            module = compile(ast.parse(python), wanted.co_filename, "exec", dont_inherit=True)
    except (SyntaxError, ValueError):
        return False
    return _fingerprint(wanted) in map(_fingerprint, _code_within(module))


def _fingerprint(code: CodeType) -> tuple[object, ...]:
    return code.co_qualname, code.co_code, code.co_names, tuple(code.co_positions())


def _code_within(code: CodeType) -> Iterator[CodeType]:
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield constant
            yield from _code_within(constant)
