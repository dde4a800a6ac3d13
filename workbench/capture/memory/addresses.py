"""Where memory lies, which is all that ties a tensor to its consumers outside torch."""

from __future__ import annotations

import ctypes
from bisect import bisect_right
from collections.abc import Container, Mapping
from typing import Any

# Where `dl_tensor.data` sits in the struct behind each capsule, from dlpack.h.
_DATA_OFFSETS = {
    b"dltensor": 0,
    b"numpy_dltensor": 0,
    b"dltensor_versioned": 32,
    b"numpy_dltensor_versioned": 32,
}
# Prototypes of our own, so that the shared ones on `ctypes.pythonapi` keep their types.
_name_of = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(
    ("PyCapsule_GetName", ctypes.pythonapi)
)
_pointer_in = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


def address_of(storage: Any) -> int:
    """0 for the stand-in storage of a tensor subclass."""
    try:
        return int(storage.data_ptr())
    except RuntimeError:
        return 0


def address_in_capsule(capsule: object) -> int:
    """0 unless it holds a DLPack tensor. One that has been consumed is renamed, and holds none."""
    name = _name_of(capsule)
    if name not in _DATA_OFFSETS:
        return 0
    field = ctypes.c_void_p.from_address(_pointer_in(capsule, name) + _DATA_OFFSETS[name])
    return field.value or 0


class Spans:
    """Which storage owns an address: of several over the same memory, the one that spans most."""

    def __init__(self, storages: Mapping[int, Any], preferred: Container[int]) -> None:
        spans = sorted(
            (
                address_of(storage),
                -storage.nbytes(),
                not storage.resizable(),
                key not in preferred,
                key,
            )
            for key, storage in storages.items()
        )
        self._owners: list[tuple[int, int, int]] = []
        for start, negated_size, *_, key in spans:
            end = start - negated_size
            if start and not (self._owners and end <= self._owners[-1][1]):
                self._owners.append((start, end, key))

    def owner_at(self, address: int) -> int | None:
        index = bisect_right(self._owners, address, key=lambda owner: owner[0]) - 1
        return self._owners[index][2] if index >= 0 and address < self._owners[index][1] else None
