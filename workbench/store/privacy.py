"""Taking home directories and login names out of text that is about to be shared."""

from __future__ import annotations

import builtins
import contextlib
import functools
import getpass
import json
import keyword
import os
import re
import sys
from collections.abc import Callable
from typing import Any

_SEPARATOR = r"(?:/|\\{1,4})"
_ANY_HOME = rf"(?:(?<![\w.~])/(?:home|Users)/|\b[A-Za-z]:{_SEPARATOR}Users{_SEPARATOR})[\w.@-]+"
_GENERIC = frozenset(
    "root user admin test data model main work app node graph stack python torch code text".split()  # noqa: SIM905
)


def check_whole_source(whole_source: object) -> None:
    """A string such as "no" would count as true, and give everything away."""
    if not isinstance(whole_source, bool):
        raise ValueError(f"whole_source takes True or False, not {whole_source!r}")


def scrubber() -> Callable[[str], str]:
    """For this user, as the environment is now."""
    home = os.path.expanduser("~")
    homes = {path.rstrip("/\\") for path in (home, os.path.realpath(home))} - {"", "~"}
    own = [_home_pattern(path) for path in sorted(homes, key=len, reverse=True)]
    any_home = re.compile("|".join([*own, _ANY_HOME]))
    logins = {os.environ.get(name, "") for name in ("USER", "LOGNAME", "USERNAME")}
    with contextlib.suppress(OSError, KeyError):
        logins.add(getpass.getuser())
    patterns = list(map(_login_pattern, sorted(logins - {""}, key=len, reverse=True)))
    any_login = re.compile("|".join(patterns) or "(?!)")
    signs = {"home", "Users", *(re.split(r"[/\\]", path)[-1] for path in homes), *logins - {""}}

    @functools.cache
    def scrub(text: str) -> str:
        # Looking for a word takes a hundredth of the time of a pattern that looks behind.
        is_suspect = any(sign in text for sign in signs)
        return any_login.sub("user", any_home.sub("~", text)) if is_suspect else text

    return scrub


def scrubbed_json(value: Any, scrub: Callable[[str], str]) -> str:
    """Every text in it, but not its keys. A page has a million texts, few of which differ."""
    # JSON has no control character of its own, so two can stand in for its escapes.
    text = json.dumps(value, separators=(",", ":"), check_circular=False)
    parts = text.replace("\\\\", "\0").replace('\\"', "\1").split('"')
    changes = {}
    for part in set(parts[1::2]):
        plain = json.loads('"' + part.replace("\0", "\\\\").replace("\1", '\\"') + '"')
        if (changed := scrub(plain)) != plain:
            changes[part] = json.dumps(changed)[1:-1]
    for at in range(1, len(parts), 2) if changes else ():
        if parts[at] in changes and not parts[at + 1].startswith(":"):
            parts[at] = changes[parts[at]]
    return '"'.join(parts).replace("\0", "\\\\").replace("\1", '\\"')


def _login_pattern(login: str) -> str:
    """A login that is also a word of code is taken out of paths only."""
    torch = sys.modules.get("torch")
    vocabularies = [builtins, *([torch, torch.Tensor] if torch else [])]
    is_a_word = keyword.iskeyword(login) or any(login in dir(own) for own in vocabularies)
    name = re.escape(login)
    if is_a_word or login in _GENERIC or len(login) < 3:
        return rf"(?<=[/\\]){name}(?=[/\\])|(?<=[_-]){name}(?=[/\\])"
    return rf"(?<![^\W_]){name}(?![^\W_])"


def _home_pattern(path: str) -> str:
    parts = _SEPARATOR.join(map(re.escape, re.split(r"[/\\]", path)))
    return rf"(?<![\w.~]){parts}(?![\w-])"
