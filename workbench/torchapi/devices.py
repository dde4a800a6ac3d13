"""Devices: choosing one, and reading its state without starting it."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import os
import random
import sys
from collections.abc import Callable, Iterable, Iterator
from typing import TYPE_CHECKING, Any

from workbench.common.collector import without_gc

if TYPE_CHECKING:
    import torch

DEVICE_VARIABLE = "WORKBENCH_DEVICE"
_BLOCKING, _NOT_INITIALIZED = "CUDA_LAUNCH_BLOCKING", 3
_was_blocking_in_time = False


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


def cuda_devices_in_use() -> list[str]:
    """Asking about these creates no CUDA context."""
    torch: Any = sys.modules["torch"]
    count = torch.cuda.device_count() if torch.cuda.is_initialized() else 0
    return [f"cuda:{index}" for index in range(count) if torch._C._cuda_hasPrimaryContext(index)]


@functools.cache
def _accelerator() -> tuple[str, Callable[[], bool]]:
    """Its type, and a way to ask whether the program has used it."""
    torch = sys.modules["torch"]
    kind = getattr(torch.accelerator.current_accelerator(), "type", "")
    return kind, getattr(getattr(torch, kind, None), "is_initialized", lambda: False)


def was_started() -> bool:
    return _accelerator()[1]()


def kernels_may_assert(device: torch.device) -> bool:
    """Such a device also has pinned memory, which MPS has not."""
    return device.type == _accelerator()[0] != "mps"


def stream_of(tensor: torch.Tensor) -> torch.Stream | None:
    """The current one on its device. None where there are none to tell apart."""
    if tensor.device.type != _accelerator()[0] or not was_started():
        return None
    return sys.modules["torch"].accelerator.current_stream(tensor.device.index)  # type: ignore[no-any-return]


@contextlib.contextmanager
def on_stream(stream: torch.Stream | None) -> Iterator[None]:
    """It leaves the current device as it is, which `set_stream` alone does not."""
    accelerator = sys.modules["torch"].accelerator
    if stream is None or (before := accelerator.current_stream(stream.device_index)) == stream:
        yield
        return
    with accelerator.device_index(stream.device_index):
        accelerator.set_stream(stream)
        try:
            yield
        finally:
            accelerator.set_stream(before)


@contextlib.contextmanager
def without_sync_debug_mode() -> Iterator[None]:
    """A program that looks for its own waits for CUDA is not to be told of ours."""
    cuda = sys.modules["torch"].cuda
    if not (cuda.is_initialized() and (mode := cuda.get_sync_debug_mode())):
        yield
        return
    try:
        cuda.set_sync_debug_mode("default")
        yield
    finally:
        cuda.set_sync_debug_mode(mode)


def error_on(devices: Iterable[str]) -> str:
    """What a failed kernel has left on any of these. Asking does not wait for them."""
    torch = sys.modules["torch"]
    try:
        for device in map(torch.device, devices if was_started() else ()):
            if device.type == _accelerator()[0]:
                torch.accelerator.current_stream(device.index).query()
    except RuntimeError as error:
        return str(error).partition("\n")[0]
    return ""


def _has_cudas_driver_started() -> bool:
    """Even `torch.cuda.is_available()` starts it. This neither loads it nor starts it."""
    try:
        name = "nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1"
        driver = ctypes.CDLL(name, getattr(os, "RTLD_NOLOAD", 0))
    except OSError:
        return False
    return bool(driver.cuDeviceGetCount(ctypes.byref(ctypes.c_int())) != _NOT_INITIALIZED)


def note_launch_blocking() -> None:
    """CUDA reads the variable only as it starts, so what counts is its value until then."""
    global _was_blocking_in_time
    if os.environ.get(_BLOCKING) == "1" and not _was_blocking_in_time:
        is_in_use = "torch" in sys.modules and was_started()
        _was_blocking_in_time = not (is_in_use or _has_cudas_driver_started())


def launches_block() -> bool:
    """Only if that is sure."""
    import psutil

    if os.environ.get(_BLOCKING) != "1":
        return False
    with contextlib.suppress(psutil.Error):
        return _was_blocking_in_time or psutil.Process().environ().get(_BLOCKING) == "1"
    return False


@without_gc
def random_state_of(device: torch.device) -> torch.Tensor:
    """Torch holds the generator's lock meanwhile, so a finalizer that ran could hang on it."""
    torch = sys.modules["torch"]
    if device.type == "cpu":
        return torch.get_rng_state()  # type: ignore[no-any-return]
    return torch.get_device_module(device).get_rng_state(device)  # type: ignore[no-any-return]


def set_random_state(device: torch.device, state: torch.Tensor) -> None:
    torch = sys.modules["torch"]
    if device.type == "cpu":
        torch.set_rng_state(state)
    elif device.type == "cuda":
        # Setting the default generator would also make cuDNN seed its RNNs' dropout anew. This is
        # another generator over the same seed and offset.
        index = torch.cuda.current_device() if device.index is None else device.index
        torch.cuda.default_generators[index].graphsafe_get_state().set_state(state)
    else:
        torch.get_device_module(device).set_rng_state(state, device)


def random_state_restorer() -> Callable[[], None]:
    """Of torch on every device in use, of `random` and of NumPy's global generator."""
    torch, numpy = sys.modules["torch"], sys.modules.get("numpy")
    kind = torch.accelerator.current_accelerator()
    device: Any = getattr(torch, kind.type, None) if kind else None
    # Asking for its state would start a device that the program has not used.
    is_in_use = device is not None and getattr(device, "is_initialized", device.is_available)()
    count = device.device_count() if is_in_use else 0
    devices = [torch.device("cpu"), *(torch.device(kind.type, index) for index in range(count))]
    in_torch, in_python = {each: random_state_of(each) for each in devices}, random.getstate()
    in_numpy = numpy.random.get_state() if numpy else None

    def restore() -> None:
        random.setstate(in_python)
        if numpy:
            numpy.random.set_state(in_numpy)
        for each, state in in_torch.items():
            set_random_state(each, state)

    return restore


note_launch_blocking()
