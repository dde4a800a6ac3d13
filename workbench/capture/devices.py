"""Choosing the device that a notebook runs on. Imports torch only when asked."""

from __future__ import annotations

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    import torch

DEVICE_VARIABLE = "WORKBENCH_DEVICE"


def chosen_device(wanted: str | None) -> torch.device:
    """Raises RuntimeError if the one that is wanted is not there."""
    import torch

    accelerator = torch.accelerator.current_accelerator(check_available=True)
    if not wanted:
        return accelerator or torch.device("cpu")
    try:
        device = torch.device(wanted)
    except RuntimeError:
        raise RuntimeError(f"{wanted!r} is not the name of a device") from None
    is_there = accelerator is not None and accelerator.type == device.type
    if device.type != "cpu" and not (
        is_there and (device.index or 0) < torch.accelerator.device_count()
    ):
        raise RuntimeError(f"there is no {wanted} device here")
    return device
