"""Calls under `vmap`, told in terms of the tensors that hold all the samples.

An op's row has the layout of one sample, as the program sees it, and not that of the memory. So a
replay is given another row, and a function that puts the batch dimensions back for that one call.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from msgspec.structs import replace
from torch import Tensor
from torch._C import _functorch
from torch._functorch.pyfunctorch import VmapInterpreter, retrieve_all_functorch_interpreters
from torch._functorch.vmap import restore_vmap
from torch.autograd.function import FunctionMeta
from torch.utils._pytree import tree_flatten

from workbench.record.frames import VMAP_FILE
from workbench.record.ops import Op
from workbench.record.tensors import TensorState
from workbench.torchapi.arguments import flatten_tensors, tree_map
from workbench.torchapi.tensors import read_state, unwrapped

_INDEXING = ("torch._dynamo._trace_wrapped_higher_order_op", "ModIndex")
"""Attention masks are made with this Function of torch's, which only indexes a tensor."""


class _Level(NamedTuple):
    """One of the calls of `vmap` around an op."""

    in_dims: tuple[int | None, ...]
    """For each of the op's inputs."""
    batch_size: int
    randomness: str


class Unbatched(NamedTuple):
    op: Op
    function: Callable[..., list[Tensor]]

    def with_outputs(self, outputs: Sequence[Tensor]) -> Unbatched:
        states = tuple([read_state(unwrapped(each)) for each in outputs])
        return Unbatched(replace(self.op, outputs=states), self.function)


def unbatched(op: Op, args: Sequence[Any], kwargs: dict[str, Any]) -> Unbatched | None:
    """For an op that is about to run. None if no replay may make it, as under another transform."""
    transforms: list[Any] = retrieve_all_functorch_interpreters()
    if not all(type(each) is VmapInterpreter for each in transforms):
        return None
    given = (t for each in (*args, *kwargs.values()) for t in flatten_tensors(each))
    parts = {id(each): _without_batch_dims(each) for each in given}
    # `jacrev` maps over tensors that `vjp` has wrapped.
    plain = {key for key, (t, _) in parts.items() if not _functorch.is_functorch_wrapped_tensor(t)}
    if not plain.issuperset(state.identity for state in op.inputs):
        return None

    def whole(value: Any) -> Any:
        return read_state(parts[value.identity][0]) if type(value) is TensorState else value

    function = op.callee.function  # type: ignore[attr-defined]
    shown, named = tree_map(whole, (op.args, op.kwargs))
    if args and type(args[0]) is FunctionMeta:
        if (args[0].__module__, args[0].__name__) != _INDEXING:
            return None
        function, shown = _index, shown[1:]
    dims = [parts[state.identity][1] for state in op.inputs]
    levels = [
        _Level(tuple(d.get(each.level()) for d in dims), each.batch_size(), each.randomness())
        for each in transforms
    ]
    return Unbatched(
        replace(op, args=shown, kwargs=named), partial(_call_under_vmap, function, levels)
    )


def is_under_vmap(op: Op) -> bool:
    frames = op.frame.outwards(op.offset)  # type: ignore[attr-defined]
    own = (frame for frame, _ in frames if frame.library_file == VMAP_FILE)
    return any(frame.code.name == "_flat_vmap" for frame in own)


def _without_batch_dims(tensor: Tensor) -> tuple[Tensor, dict[int, int]]:
    """The tensor of all the samples, and its batch dimension at each level."""
    dims = {}
    while _functorch.is_batchedtensor(tensor):
        dims[_functorch.maybe_get_level(tensor)] = _functorch.maybe_get_bdim(tensor)
        tensor = _functorch.get_unwrapped(tensor)
    return tensor, dims


def _index(tensor: Tensor, indices: Sequence[Tensor]) -> Tensor:
    return torch.ops.aten.index(tensor, indices) if indices else tensor


def _call_under_vmap(
    function: Callable[..., Any], levels: Sequence[_Level], /, *args: Any, **kwargs: Any
) -> list[Tensor]:
    """Each batch dimension of its results stays where the kernel has put it."""
    if not levels:
        return flatten_tensors(function(*args, **kwargs))
    leaves, structure = tree_flatten((args, kwargs))

    def call(*batched: Tensor) -> list[Tensor]:
        tensors = iter(batched)
        filled = [next(tensors) if isinstance(each, Tensor) else each for each in leaves]
        own, named = structure.unflatten(filled)
        return _call_under_vmap(function, levels[1:], *own, **named)

    results, _ = restore_vmap(call, *levels[0])(*(t for t in leaves if isinstance(t, Tensor)))
    return list(results)
