"""Writing a file so that it is either whole or as it was."""

from __future__ import annotations

import errno
import os
import secrets
import shutil
from pathlib import Path


def check_target(path: Path) -> None:
    """Call before the slow work, so that a bad path fails at once."""
    if path.is_dir():
        raise IsADirectoryError(errno.EISDIR, "that is a folder", str(path))
    if not path.parent.is_dir():
        raise FileNotFoundError(errno.ENOENT, "no such folder", str(path.parent))


def write_atomically(path: Path, data: bytes) -> None:
    check_target(path)
    if path.exists() and not path.is_file():  # Such as /dev/stdout.
        path.write_bytes(data)
        return
    target = Path(os.path.realpath(path))
    draft = target.with_name(f".workbench-{secrets.token_hex(8)}.tmp")
    try:
        with draft.open("xb") as file:
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        if target.exists():
            shutil.copymode(target, draft)
        os.replace(draft, target)
    finally:
        draft.unlink(missing_ok=True)
