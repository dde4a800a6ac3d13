"""Eliding what a finding's words quote: source, strings, and an error's message."""

from __future__ import annotations

import re
from collections.abc import Iterable

from workbench.record.messages import without_script_traceback
from workbench.store.excerpts import elided_statement
from workbench.store.literals import is_option

ELIDED = "..."
_STRING = re.compile(
    r"""(?:(?<!\w)|(?<=\b[rbfut])|(?<=\b[rbf]{2}))(?!(?<=[`)\]])'s\b)  # It is no apostrophe.
    (?P<quote>['"])(?P<text>(?:(?!(?P=quote))[^\\]|\\.)*?)
    (?:(?P=quote)|(?<=\.\.\.)(?=\])|\\\.\.\.(?=\]))  # A long key is cut short.""",
    re.VERBOSE | re.IGNORECASE | re.DOTALL,
)
_CODE = re.compile(r"`([^`]+)`")
_COMMENT = re.compile(r"\s*#(?! workbench: ignore\[[\w-]+\]$).*", re.DOTALL)
_NAME_IN_AN_ERROR = re.compile(
    r"""(?:(?<!keyword\ )argument(?:\ \#\d+)?|data\ type|dimensions)\ '(\w+)'
    | (?:implemented|derivative)\ for\ '([\w:.]+)'
    | shape\ '(\[[-\d,\ ]*\])'
    | ['"]([\w:.]+)['"]\ (?=object|backend|not\ implemented)""",
    re.VERBOSE,
)
_DEVICE_STRING = re.compile(r"(?<=device string: ).*")
_LONGEST_SUMMARY, _LENGTH_TO_RECOGNISE = 200, 20


class Quotes:
    def __init__(self, shared_source: Iterable[str]) -> None:
        """A string that the shared source shows anyway, as a key or a name, may be quoted."""
        self._visible: set[str] = set()
        for source in shared_source:
            self._visible.update(re.findall(r"\w+", source))
            self._visible.update(match["text"] for match in _STRING.finditer(source))
        self._replacements: dict[str, str] = {}
        self._errors: dict[str, str] = {}

    def allow(self, text: str) -> None:
        self._visible.add(text)

    def replace(self, old: str, new: str) -> None:
        """Wherever a finding has it."""
        if old != new:
            self._replacements[old] = new

    def without_strings(self, text: str) -> str:
        return _STRING.sub(self._string, text) if "'" in text or '"' in text else text

    def _string(self, match: re.Match[str]) -> str:
        if match["text"] in self._visible or is_option(match["text"]):
            return match[0]
        return f"{match['quote']}{ELIDED}{match['quote']}"

    def error(self, message: str, is_the_programs: bool, strings: Iterable[str]) -> str:
        """Its first line, since later ones may list source. `strings` were the call's arguments."""
        message = without_script_traceback(message)
        shared = ELIDED if is_the_programs and message else message
        for string in sorted(strings, key=len, reverse=True):
            # Only the start of a long one was recorded.
            rest = ".*" if len(string) >= _LONGEST_SUMMARY else _boundary(string[-1])
            pattern = _boundary(string[0]) + re.escape(string) + rest
            shared = re.sub(pattern, ELIDED, shared, flags=re.DOTALL)
        shared = _DEVICE_STRING.sub(ELIDED, _first_line(shared))
        self._visible.update(map("".join, _NAME_IN_AN_ERROR.findall(shared)))
        shared = self.without_strings(shared)
        if shared != _first_line(message):
            self._errors[_first_line(message)] = shared[:_LONGEST_SUMMARY]
        return shared

    def words(self, text: str) -> str:
        """A message, a note or a cell of a table."""
        for old, new in self._errors.items():
            text = _with_start_replaced(text, old, new)
        for old in sorted(filter(text.__contains__, self._replacements), key=len, reverse=True):
            text = text.replace(old, self._replacements[old])
        return _CODE.sub(_code, self.without_strings(text))


def _code(match: re.Match[str]) -> str:
    return f"`{elided_statement(match[1]) or _COMMENT.sub('', match[1])}`"


def _first_line(message: str) -> str:
    return next(iter(message.strip().splitlines()), "")


def _boundary(character: str) -> str:
    return r"\b" if re.match(r"\w", character) else ""


def _with_start_replaced(text: str, old: str, new: str) -> str:
    """Replaces as much of `old` as the text has, since a finding cuts a long message short."""
    start = old[:_LENGTH_TO_RECOGNISE]
    end = _boundary(old[-1]) if start == old else ""
    match = re.search(_boundary(old[0]) + re.escape(start) + end, text)
    if match is None:
        return text
    before, rest = text[: match.start()], text[match.start() :]
    differences = (at for at, (a, b) in enumerate(zip(rest, old, strict=False)) if a != b)
    return before + new + _with_start_replaced(rest[next(differences, len(old)) :], old, new)
