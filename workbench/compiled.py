"""Importing the hot path from what Cython made of it, if that was built from this very source.

The build reads this file too, so it imports only the standard library.
"""

from __future__ import annotations

import functools
import hashlib
import os
import re
import sys
from importlib.machinery import EXTENSION_SUFFIXES, ModuleSpec
from importlib.util import spec_from_file_location
from pathlib import Path

PACKAGE = Path(__file__).parent
_BY_FOLDER = {
    "common": "faults locks",
    "memory": "allocations in_flight ledger",
    "record": "log ops thinning",
    "recorder": "calls grad_mode node_hooks nodes probe repeats templates values",
    "recorder.probes": (
        "digests finiteness gradient_norms magnitudes saved_tensors step_numbers tape training"
    ),
    "torchapi": "arguments frames functions graph module_calls modules seen tensors",
}
MODULES = [f"workbench.{at}.{name}" for at, names in _BY_FOLDER.items() for name in names.split()]
_CIMPORT = re.compile(r"^from (workbench[\w.]*) cimport (\w+)", re.MULTILINE)


def source_of(module: str) -> Path:
    return PACKAGE.parent.joinpath(*module.split(".")).with_suffix(".py")


@functools.cache
def _declarations(module: str) -> str:
    """Its `.pxd` file, which gives Cython the types, followed by those that it takes types from."""
    path = source_of(module).with_suffix(".pxd")
    text = path.read_text("utf-8") if path.exists() else ""
    used = [each for owner, name in _CIMPORT.findall(text) for each in (owner, f"{owner}.{name}")]
    return "".join([text, *map(_declarations, used)])


@functools.cache
def binary_of(module: str) -> Path:
    """Its name has a digest of its source, so that an edit in a checkout is never shadowed."""
    digest = hashlib.sha256(source_of(module).read_bytes() + _declarations(module).encode())
    return PACKAGE / "binaries" / f"{module}-{digest.hexdigest()[:16]}{EXTENSION_SUFFIXES[0]}"


class _Finder:
    def find_spec(self, name: str, _path: object, _target: object = None) -> ModuleSpec | None:
        return spec_from_file_location(name, binary_of(name)) if name in MODULES else None


IS_WANTED = os.environ.get("WORKBENCH_COMPILED") != "0"
# Compiled modules call each other in C, so it is all of them or none.
IS_IN_USE = IS_WANTED and all(binary_of(module).exists() for module in MODULES)
if IS_IN_USE and __name__ == "workbench.compiled":
    sys.meta_path.insert(0, _Finder())


def status() -> str:
    if IS_IN_USE:
        return "compiled"
    reason = "install it again with a C compiler" if IS_WANTED else "unset WORKBENCH_COMPILED"
    return f"uncompiled, which is slower on small ops; to compile it, {reason}"
