"""Running the user's code an extra time without the program noticing."""

from __future__ import annotations

import contextlib
import io
import random
import sys
from collections.abc import Callable, Iterator
from typing import Any

import torch


def random_state_restorer() -> Callable[[], None]:
    """Of torch on every device in use, of `random` and of NumPy's global generator."""
    numpy = sys.modules.get("numpy")
    kind = torch.accelerator.current_accelerator()
    device: Any = getattr(torch, kind.type, None) if kind else None
    # Asking for its state would start a device that the program has not used.
    is_in_use = device is not None and getattr(device, "is_initialized", device.is_available)()
    count = device.device_count() if is_in_use else 0
    on_devices = [device.get_rng_state(index) for index in range(count)]
    on_cpu, in_python = torch.get_rng_state(), random.getstate()
    in_numpy = numpy.random.get_state() if numpy else None

    def restore() -> None:
        torch.set_rng_state(on_cpu)
        random.setstate(in_python)
        if numpy:
            numpy.random.set_state(in_numpy)
        for index, state in enumerate(on_devices):
            device.set_rng_state(state, index)

    return restore


@contextlib.contextmanager
def isolated() -> Iterator[Callable[[], None]]:
    """Silences printing, and gives the function that rewinds the random state."""
    rewind = random_state_restorer()
    try:
        with contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(io.StringIO()):
            yield rewind
    finally:
        rewind()
