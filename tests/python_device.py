"""A device written in Python. As on a GPU, backward runs on a thread of the device's own.

Importing this changes torch for good, so only subprocesses do.
"""

import torch
from torch.utils._pytree import tree_map
from torch.utils.backend_registration import _setup_privateuseone_for_python_backend

_setup_privateuseone_for_python_backend(rename="python_device")
DEVICE = torch.device("python_device", 0)


class OnDevice(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl

    @staticmethod
    def __new__(cls, host):
        tensor = torch.Tensor._make_wrapper_subclass(
            cls, host.shape, host.stride(), host.storage_offset(), dtype=host.dtype, device=DEVICE
        )
        tensor.host = host
        return tensor

    @classmethod
    def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
        def to_host(value):
            if isinstance(value, torch.device):
                return torch.device("cpu")
            return value.host if isinstance(value, OnDevice) else value

        def to_device(value):
            return OnDevice(value) if isinstance(value, torch.Tensor) else value

        result = func(*tree_map(to_host, args), **tree_map(to_host, kwargs or {}))
        return args[0] if func._schema.is_mutable else tree_map(to_device, result)


def ones(*shape):
    return OnDevice(torch.ones(shape))
