"""A Jupyter-first debugger for PyTorch's autograd. Start with `%load_ext workbench`."""

from __future__ import annotations

from typing import TYPE_CHECKING

from workbench import compiled  # noqa: F401  It has to come before what it finds.
from workbench.api import (
    Trace,
    check_double_backward,
    configure,
    device,
    diff,
    expect,
    last,
    load,
    make_dot,
    trace,
)
from workbench.tracing.strict import StrictError
from workbench.version import __version__

if TYPE_CHECKING:
    from IPython.core.interactiveshell import InteractiveShell

__all__ = [
    "StrictError",
    "Trace",
    "__version__",
    "check_double_backward",
    "configure",
    "device",
    "diff",
    "expect",
    "last",
    "load",
    "make_dot",
    "trace",
]


def load_ipython_extension(shell: InteractiveShell) -> None:
    from workbench.frontends.ipython import extension

    extension.load(shell)


def unload_ipython_extension(shell: InteractiveShell) -> None:
    from workbench.frontends.ipython import extension

    extension.unload(shell)
