"""Advice that depends on the way in, since a notebook has no command line."""

from __future__ import annotations

from dataclasses import dataclass

from workbench.common.shell import running_shell


@dataclass(frozen=True)
class Advice:
    """It is worded when it is put into a sentence."""

    in_ipython: str
    elsewhere: str

    def __str__(self) -> str:
        return self.in_ipython if running_shell() else self.elsewhere
