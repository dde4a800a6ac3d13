"""Reading a tensor's state and finding its memory. Nothing here keeps a tensor or reads a value."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterable
from functools import cache, lru_cache
from operator import attrgetter, mul
from typing import Any
from weakref import ref

import torch
from torch import Tensor
from torch._C import (  # type: ignore[attr-defined]
    DisableTorchFunction,
    TensorBase,
    _data_address,
    _functorch,
    _has_storage,
    _storage_id,
)
from torch.nn.parameter import Parameter, is_lazy

from workbench.common import cpython
from workbench.common.weak import WeakIdDict
from workbench.record.graph import Gradients
from workbench.record.tensors import Shard, TensorState
from workbench.torchapi.modes import is_in_a_transform

PLAIN_TENSORS = frozenset({Tensor, Parameter})
_dropped: WeakIdDict[bool] = WeakIdDict()
"""By storage, since a tensor must get no weak reference."""
LAZY_DEVICES = ("meta", "xla", "lazy")
_MOST_SHAPES, _MOST_OF_A_SHAPE = 1024, 16
Reader = Callable[[Tensor], TensorState]

base_of: Callable[[Tensor], Tensor | None] = attrgetter("_base")
storage_address: Callable[[Tensor], int] = _data_address

# After a large kernel Python's caches are cold, and looking an attribute up costs more than torch
# takes to answer. So those that are read at each call are looked up here, for plain tensors.
SHAPE, DTYPE = cpython.getter(TensorBase, "shape"), cpython.getter(TensorBase, "dtype")
VERSION, BASE = cpython.getter(TensorBase, "_version"), cpython.getter(TensorBase, "_base")
IS_CPU, IS_LEAF = cpython.getter(TensorBase, "is_cpu"), cpython.getter(TensorBase, "is_leaf")
REQUIRES_GRAD = cpython.getter(TensorBase, "requires_grad")
strides_of, storage_offset_of = TensorBase.stride, TensorBase.storage_offset
storage_of, nbytes_of = TensorBase.untyped_storage, torch.UntypedStorage.nbytes


@cache
def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


@cache
def _device_name(device: torch.device) -> str:
    return sys.intern(str(device))


class Layout:
    """What many tensors have in common. Rows share one copy of each."""

    __slots__ = (
        "device",
        "dtype",
        "dtype_name",
        "itemsize",
        "other",
        "requires_grad",
        "shape",
        "size",
        "strides",
    )

    def __init__(self, tensor: Tensor, other: Layout | None) -> None:
        self.size, self.shape, self.strides = tensor.shape, tuple(tensor.shape), tensor.stride()
        self.dtype, self.itemsize = tensor.dtype, tensor.itemsize
        self.dtype_name, self.device = dtype_name(tensor.dtype), _device_name(tensor.device)
        self.requires_grad = tensor.requires_grad
        self.other = other
        """An earlier one of the same shape."""


_layouts: dict[tuple[int, ...], Layout] = {}


def layout_of(tensor: Tensor) -> Layout:
    """Symbolic sizes cannot be hashed, and raise TypeError."""
    shape, strides = cpython.get(SHAPE, tensor), strides_of(tensor)
    dtype, requires_grad = cpython.get(DTYPE, tensor), cpython.get(REQUIRES_GRAD, tensor)
    device, count = "cpu" if cpython.get(IS_CPU, tensor) else _device_name(tensor.device), 0
    first = layout = _layouts.get(shape)
    while layout is not None:
        if (
            layout.dtype is dtype
            and layout.requires_grad == requires_grad
            and layout.strides == strides
            and layout.device == device
        ):
            return layout
        layout, count = layout.other, count + 1
    if len(_layouts) >= _MOST_SHAPES:
        _layouts.clear()
    layout = Layout(tensor, first if count < _MOST_OF_A_SHAPE else None)
    _layouts[layout.shape] = layout
    return layout


def has_layout(tensor: Tensor, layout: Layout) -> bool:
    """The table of layouts is emptied now and then, so an equal one can be another object."""
    own = layout_of(tensor)
    return own is layout or (
        own.shape == layout.shape
        and own.strides == layout.strides
        and own.dtype is layout.dtype
        and own.device == layout.device
        and own.requires_grad == layout.requires_grad
    )


def state_of(
    layout: Layout, offset: Any, version: int, nbytes: int, identity: int, reference: Any
) -> TensorState:
    return TensorState(
        layout.shape,
        layout.strides,
        offset,
        layout.dtype_name,
        layout.device,
        version,
        layout.requires_grad,
        cpython.identity(reference),
        nbytes,
        layout.itemsize,
        identity,
        None,
        reference,
    )


def reference_to(storage: Any) -> Any:
    """Torch makes a storage's Python object only because we ask, and then keeps it."""
    reference = cpython.weak_reference(storage)
    cpython.untrack(storage)
    cpython.untrack(reference)
    return reference


def read_state(tensor: Tensor) -> TensorState:
    """It never raises."""
    kind = type(tensor)
    # No weak reference to the tensor itself: torch.utils.swap_tensors would refuse it.
    if kind is Tensor or kind is Parameter:
        try:
            storage = storage_of(tensor)
            reference = reference_to(storage)
            return state_of(
                layout_of(tensor),
                storage_offset_of(tensor),
                cpython.get(VERSION, tensor),
                nbytes_of(storage),
                cpython.identity(tensor),
                reference,
            )
        except (RuntimeError, TypeError):
            pass
    return read_unusual_state(tensor)


def read_unusual_state(tensor: Tensor) -> TensorState:
    """For subclasses, and for sparse, nested, inference and `torch.func` tensors."""
    with DisableTorchFunction():
        inner = unwrapped(tensor)
        if (local := local_part(inner)) is not None:
            inner = local
        if type(inner) not in PLAIN_TENSORS and inner._base is not None:
            inner = inner._base  # A wrapper subclass need not give its views the same storage.
        return _state_over(tensor, _attempt(inner.untyped_storage) if _has_storage(inner) else None)


def version_of(tensor: Tensor) -> int:
    """Under `vmap`, a write moves the version of the whole batch, and not that of its wrapper."""
    while is_in_a_transform() and _functorch.is_batchedtensor(tensor):
        tensor = _functorch.get_unwrapped(tensor)
    return tensor._version


def with_what_they_wrap(tensors: list[Tensor]) -> list[Tensor]:
    """Under `torch.func`, the program's graph is on a tensor inside the wrapper."""
    layers = list(tensors)
    for tensor in layers:
        if _functorch.is_functorch_wrapped_tensor(tensor):
            layers.append(_functorch.get_unwrapped(tensor))
    return layers


def unwrapped(tensor: Any) -> Any:
    """Under `torch.func`, the tensor that has the values of all the samples."""
    while isinstance(tensor, Tensor) and _functorch.is_functorch_wrapped_tensor(tensor):
        tensor = _functorch.get_unwrapped(tensor)
    return tensor


def read_unobserved(tensor: Tensor) -> TensorState:
    """Without the recorder, or the user's own modes, seeing it."""
    with DisableTorchFunction():
        return read_state(tensor)


def read_gradients(gradients: Iterable[Tensor | None]) -> Gradients:
    """Call with torch functions disabled."""
    states: list[TensorState | None] = []
    last = state = None
    for gradient in gradients:
        if gradient is not last:  # A sum sends the same one both ways.
            last, state = gradient, None if gradient is None else _read_gradient(gradient)
        states.append(state)
    return tuple(states)


def _read_gradient(gradient: Tensor) -> TensorState:
    """Identifies the storage by its negated address, which holds for as long as the gradient lives.

    A storage with a Python object counts as shared, and autograd would stop adding into it.
    """
    if type(gradient) is Tensor:
        try:
            layout = layout_of(gradient)
            return TensorState(
                layout.shape,
                layout.strides,
                gradient.storage_offset(),  # type: ignore[arg-type]
                layout.dtype_name,
                layout.device,
                gradient._version,
                layout.requires_grad,
                -_storage_id(gradient),
                0,
                layout.itemsize,
                cpython.identity(gradient),
            )
        except (RuntimeError, TypeError):
            pass
    return _state_over(gradient, None)


def gradient_storage(storage: Any) -> int:
    """The number that a storage has in the state of a gradient on its way through backward."""
    return -storage._cdata  # type: ignore[no-any-return]


def storage_key(tensor: Tensor) -> int:
    """A quick way to notice that a tensor has moved to other memory."""
    try:
        return _storage_id(tensor)  # type: ignore[no-any-return]
    except RuntimeError:  # A sparse tensor has no storage.
        return 0


def _state_over(tensor: Tensor, storage: Any) -> TensorState:
    is_regular = not tensor.is_nested
    is_strided = is_regular and tensor.layout == torch.strided
    reference = None if storage is None else ref(storage)
    return TensorState(
        _concrete(_attempt(tensor.size)) if is_regular else None,
        _concrete(_attempt(tensor.stride)) if is_strided else None,
        _concrete_int(_attempt(tensor.storage_offset)) if is_strided else 0,
        dtype_name(tensor.dtype),
        _device_name(tensor.device),
        None if tensor.is_inference() else _attempt(lambda: version_of(tensor)),
        tensor.requires_grad,
        id(reference) if reference else -id(tensor),
        _concrete_int(_attempt(storage.nbytes)) if reference else 0,
        tensor.dtype.itemsize,
        id(tensor),
        _shard_of(tensor),
        reference,
    )


def _attempt(read: Callable[[], Any]) -> Any:
    try:
        return read()
    except Exception:
        return None


def _concrete(sizes: tuple[Any, ...] | None) -> tuple[int, ...] | None:
    return tuple(sizes) if sizes is not None and all(type(n) is int for n in sizes) else None


def _concrete_int(number: object) -> int:
    return number if type(number) is int else 0


def local_part(tensor: Any) -> Tensor | None:
    """Of a DTensor. Unlike `to_local`, this makes no node."""
    kind = getattr(sys.modules.get("torch.distributed.tensor"), "DTensor", ())
    return tensor._local_tensor if isinstance(tensor, kind) else None


@lru_cache(maxsize=1024)
def _shard(shape: tuple[int, ...], placements: tuple[object, ...]) -> Shard:
    return Shard(shape, tuple(map(repr, placements)))


def _shard_of(tensor: Any) -> Shard | None:
    local = local_part(tensor)
    shape = None if local is None else _concrete(local.shape)
    return None if shape is None else _shard(shape, tuple(tensor.placements))


def is_plain_leaf(tensor: Tensor) -> bool:
    """Asking a view of a tensor that requires grad could rebuild the view's node, or raise."""
    base = tensor._base
    if base is not None and (base.requires_grad or (tensor.requires_grad and _had_a_graph(base))):
        return False
    try:
        return tensor.is_leaf
    except RuntimeError:  # An outdated view of a tensor that a Function made with no graph.
        return False


def note_graph_dropped(tensor: Tensor) -> None:
    """If it no longer requires grad, the views that were taken of it before keep their nodes."""
    if not tensor.requires_grad and tensor._base is None and _has_storage(tensor):
        _dropped.set(TensorBase.untyped_storage(tensor), True)


def _had_a_graph(base: Tensor) -> bool:
    return _has_storage(base) and bool(_dropped.get(TensorBase.untyped_storage(base)))


def is_in_a_leaf(tensor: Tensor) -> bool:
    """It is a leaf, or a view of one."""
    return (tensor if (base := tensor._base) is None else base).is_leaf


def backward_hooks_of(tensor: Tensor) -> Any:
    return tensor._backward_hooks


def has_grad_hooks(leaf: Tensor) -> bool:
    return bool(leaf._backward_hooks) or has_post_accumulate_hooks(leaf)


def has_post_accumulate_hooks(leaf: Tensor) -> bool:
    return bool(leaf._post_accumulate_grad_hooks)


def without_subclass(tensor: Any) -> Any:
    """A subclass with no `__torch_dispatch__` has its values where a plain tensor does."""
    kind = type(tensor)
    if kind in PLAIN_TENSORS or not issubclass(kind, Tensor) or is_lazy(tensor):
        return tensor
    if kind.__torch_dispatch__ is not Tensor.__torch_dispatch__:
        return tensor
    with DisableTorchFunction():
        return TensorBase.detach(tensor)


def stored_values(tensor: Any) -> Any:
    """Of a sparse tensor, the elements that it has stored. Any other is given back."""
    return tensor._values() if type(tensor) is Tensor and tensor.is_sparse else tensor


def is_readable(tensor: Any) -> bool:
    """Whether its values lie in memory that plain ops can read."""
    if type(tensor) not in PLAIN_TENSORS:
        return False
    return bool(
        tensor.layout is torch.strided
        and not (tensor.is_nested or tensor.is_quantized or tensor._is_zerotensor())
        and (tensor.is_cpu or tensor.device.type not in LAZY_DEVICES)
        and _has_storage(tensor)
        and tensor.numel() > 0
        and _data_address(tensor) != 0
    )


@lru_cache(maxsize=1024)
def extent_of(shape: tuple[int, ...], strides: tuple[int, ...]) -> int:
    """How many cells lie from the first element to the last, both included."""
    return 1 + sum(map(mul, shape, strides)) - sum(strides)


def span_of(tensor: Tensor) -> tuple[int, int]:
    """The addresses that its elements lie between."""
    size = tensor.itemsize
    start = _data_address(tensor) + tensor.storage_offset() * size
    if tensor.is_contiguous():
        return start, start + tensor.nbytes
    return start, start + extent_of(tensor.shape, tensor.stride()) * size


def is_within_storage(tensor: Tensor) -> bool:
    """Sharding engines shrink a storage under its tensors."""
    return bool(span_of(tensor)[1] - _data_address(tensor) <= tensor.untyped_storage().nbytes())


def tensor_over(state: TensorState) -> Tensor | None:
    """A new tensor over the memory that a state tells of, if that is still there."""
    storage = None if state.shard else state.live_storage()
    if storage is None or state.shape is None or state.strides is None or 0 in state.shape:
        return None
    needed = (state.offset + extent_of(state.shape, state.strides)) * state.itemsize
    if storage.device.type in LAZY_DEVICES or needed > storage.nbytes():
        return None
    try:
        dtype = getattr(torch, state.dtype)
        # Making a tensor of complex halves warns, and viewing one as such does not.
        like = torch.int32 if dtype is torch.complex32 else dtype
        tensor = torch.empty(0, dtype=like, device=storage.device)
        tensor.set_(storage, state.offset, state.shape, state.strides)
        tensor = tensor if like is dtype else tensor.view(dtype)
    except RuntimeError:  # The stand-in storage of a subclass.
        return None
    return tensor if is_readable(tensor) else None


def norms_and_peaks(tensors: list[Any]) -> Tensor:
    """A row for each: its norm, and twice its largest absolute value. All are of one dtype."""
    with torch.no_grad():
        norms = torch.stack(torch._foreach_norm(tensors, 2, dtype=torch.float32))
        peaks = torch.stack(torch._foreach_norm(tensors, torch.inf, dtype=torch.float32))
        return torch.stack([norms, peaks, peaks], dim=1)


def norms_of(tensors: list[Tensor]) -> Tensor:
    """For dense tensors of one device and dtype, none of which requires grad."""
    return torch.stack(torch._foreach_norm(tensors))


def values_now(state: TensorState) -> object:
    """A tensor's elements as nested lists, or None if its memory is gone."""
    with DisableTorchFunction():
        tensor = tensor_over(state)
        return None if tensor is None else tensor.tolist()
