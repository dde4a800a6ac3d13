"""Finding IPython without importing it."""

from __future__ import annotations

import sys
from typing import Any


def running_shell() -> Any:
    """None outside IPython."""
    ipython = sys.modules.get("IPython")
    return ipython.get_ipython() if ipython else None
