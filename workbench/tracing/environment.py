"""The versions and the device that a bug report should name. Imports no torch of its own."""

from __future__ import annotations

import platform
import sys

from workbench.common.ranks import current_rank
from workbench.version import __version__


def environment() -> dict[str, str]:
    facts = {}
    if torch := sys.modules.get("torch"):
        # Asking for a GPU's name would start CUDA in a program that has not.
        is_used = torch.cuda.is_initialized()
        facts = {
            "torch": str(torch.__version__),
            "CUDA": torch.version.cuda or "none",
            "device": torch.cuda.get_device_name() if is_used else "CPU",
        }
    if rank := current_rank():
        facts |= {"rank": str(rank.number), "ranks": str(rank.of)}
    system = f"{platform.system()} {platform.machine()}"
    return facts | {"Python": platform.python_version(), "system": system, "workbench": __version__}
