"""Compiles the hot path as the package is built. Without a C compiler it stays as Python."""

from __future__ import annotations

import os
import runpy
import shutil
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from contextlib import chdir
from pathlib import Path
from typing import Any

from Cython.Build import cythonize
from hatchling.builders.hooks.plugin.interface import BuildHookInterface
from setuptools import Distribution, Extension
from setuptools.errors import BaseError, CCompilerError

ROOT = Path(__file__).parent
COMPILED = runpy.run_path(str(ROOT / "workbench" / "compiled.py"))
# Annotations are for mypy alone, so that compiled code accepts just what the source does.
DIRECTIVES = {"language_level": 3, "annotation_typing": False}
FLAGS = [] if sys.platform == "win32" else ["-O2", "-ftree-vectorize", "-g0", "-w"]


def build() -> list[Path]:
    """The binaries that there are afterwards. Only those whose source has changed are made anew."""
    binaries = {module: COMPILED["binary_of"](module) for module in COMPILED["MODULES"]}
    missing = {module: binary for module, binary in binaries.items() if not binary.exists()}
    with tempfile.TemporaryDirectory() as folder, chdir(ROOT):
        try:
            with ThreadPoolExecutor(os.cpu_count()) as pool:
                jobs = [
                    pool.submit(compile_c, to_c(module, folder), binary, folder)
                    for module, binary in missing.items()
                ]
            for job in jobs:
                job.result()
        except (BaseError, CCompilerError) as error:
            print(f"The hot path stays uncompiled: {error}", file=sys.stderr)
    return [binary for binary in binaries.values() if binary.exists()]


def to_c(module: str, folder: str) -> Extension:
    source = COMPILED["source_of"](module).relative_to(ROOT).as_posix()
    extension = Extension(module, [source], extra_compile_args=FLAGS)
    return cythonize(extension, build_dir=folder, compiler_directives=DIRECTIVES, quiet=True)[0]


def compile_c(extension: Extension, binary: Path, folder: str) -> None:
    command = Distribution({"ext_modules": [extension]}).get_command_obj("build_ext")
    command.build_lib = command.build_temp = folder
    command.ensure_finalized()
    command.run()
    binary.parent.mkdir(exist_ok=True)
    for stale in binary.parent.glob(f"{extension.name}-*{''.join(binary.suffixes[-2:])}"):
        stale.unlink()
    # A process that starts meanwhile must not load half a file.
    whole = shutil.copy(command.get_ext_fullpath(extension.name), binary.with_suffix(".part"))
    os.replace(whole, binary)


class Hook(BuildHookInterface[Any]):
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        binaries = build() if COMPILED["IS_WANTED"] else []
        if binaries and version != "editable":
            build_data["force_include"] |= {
                str(b): b.relative_to(ROOT).as_posix() for b in binaries
            }
            build_data |= {"pure_python": False, "infer_tag": True}


if __name__ == "__main__":
    sys.exit(len(build()) < len(COMPILED["MODULES"]))
