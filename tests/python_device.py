"""A strict stand-in for a GPU, with the CPU's kernels. python_device.cpp is the device itself.

As on a GPU, backward runs on a thread of the device's own, a non-blocking copy to the host arrives
only at the next wait, a bad index fails a later call and every one after it, and memory runs out.
Errors have CUDA's words. Importing this changes torch for good, so only subprocesses and
`pytest --workbench-device python_device` do.
"""

import contextlib
import ctypes
import hashlib
import os
import subprocess
import types
from pathlib import Path

import torch

NAME = "python_device"


class State(ctypes.Structure):
    """`waits` counts each time that the host waits for the device, and `races` each use of memory
    that another stream may still be writing. `lag` launches still succeed after a `fault`."""

    _fields_ = (
        *((name, ctypes.c_int64) for name in ("allocated", "peak", "reserved", "limit")),
        *((name, ctypes.c_int64) for name in ("waits", "races", "launches", "lag")),
        ("fault", ctypes.c_char * 256),
    )


def _built():
    """Once for each version of torch. `cpp_extension.load` would need ninja."""
    source, root = Path(__file__).with_suffix(".cpp"), Path(torch.__file__).parent
    key = hashlib.sha256(source.read_bytes() + torch.__version__.encode()).hexdigest()[:12]
    library = source.parent.parent / "build" / f"{NAME}-{key}.so"
    if not library.exists():
        library.parent.mkdir(exist_ok=True)
        unfinished = library.with_suffix(f".{os.getpid()}")
        flags = ["-std=c++20", "-shared", "-fPIC", f"-I{root / 'include'}", f"-L{root / 'lib'}"]
        command = ["g++", *flags, source, "-lc10", "-ltorch_cpu", "-o", unfinished]
        subprocess.run(command, check=True)
        unfinished.replace(library)
    return str(library)


def _statistics(_device=None):
    return {
        "allocated_bytes": {"all": {"current": state.allocated, "peak": state.peak}},
        "reserved_bytes": {"all": {"current": state.reserved}},
    }


torch.utils.rename_privateuse1_backend(NAME)
_library = ctypes.CDLL(_built())
state = State.in_dll(_library, "state")
DEVICE = torch.device(NAME, 0)


@contextlib.contextmanager
def _own_generator():
    _library.swap_random_states()
    try:
        yield
    finally:
        _library.swap_random_states()


# What `torch.cuda` is for CUDA.
_module = types.ModuleType(f"torch.{NAME}")
vars(_module).update(
    is_available=lambda: True,
    is_initialized=lambda: True,
    _initialized=True,  # A checkpoint keeps the random state only if this is set.
    _is_in_bad_fork=lambda: False,
    device_count=lambda: 1,
    current_device=lambda: 0,
    device=lambda _device: torch.accelerator.device_index(None),
    manual_seed_all=_own_generator()(torch.default_generator.manual_seed),
    get_rng_state=_own_generator()(lambda _device=None: torch.get_rng_state()),
    set_rng_state=_own_generator()(lambda state, _device=None: torch.set_rng_state(state)),
    get_amp_supported_dtype=lambda: [torch.float16, torch.bfloat16],
    memory_stats_as_nested_dict=_statistics,
    memory_allocated=lambda: state.allocated,
    max_memory_allocated=lambda: state.peak,
    reset_peak_memory_stats=lambda: setattr(state, "peak", state.allocated),
)
torch._register_device_module(NAME, _module)


def ones(*shape):
    return torch.ones(shape, device=DEVICE)
