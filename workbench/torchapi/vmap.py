"""Calls under `vmap`, told in terms of the tensors that hold all the samples.

An op's row has the layout of one sample, as the program sees it, and not that of the memory. So a
replay is given another row, whose function puts the batch dimensions back for that one call.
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

from workbench.record.ops import Op
from workbench.record.tensors import TensorState
from workbench.torchapi.arguments import flatten_tensors, tree_map
from workbench.torchapi.functions import TorchCallee, is_repeatable
from workbench.torchapi.tensors import read_state, unwrapped

_INDEXING = ("torch._dynamo._trace_wrapped_higher_order_op", "ModIndex")
"""Attention masks are made with this Function of torch's, which only indexes a tensor."""


class _Level(NamedTuple):
    """One of the calls of `vmap` around an op."""

    in_dims: tuple[int | None, ...]
    """For each of the op's inputs."""
    batch_size: int
    randomness: str


def with_whole_inputs(op: Op, args: Sequence[Any], kwargs: dict[str, Any]) -> Op | None:
    """For an op that is about to run. None if no replay may make it, as under another transform."""
    transforms: list[Any] = retrieve_all_functorch_interpreters()
    given = {id(t): t for each in (*args, *kwargs.values()) for t in flatten_tensors(each)}
    is_only_vmap = all(type(each) is VmapInterpreter for each in transforms)
    if not (is_only_vmap and is_repeatable(op) and all(s.identity in given for s in op.inputs)):
        return None

    def whole(value: Any) -> Any:
        is_a_tensor = type(value) is TensorState
        return read_state(unwrapped(given[value.identity])) if is_a_tensor else value

    own: Any = op.callee
    function, (shown, named) = own.function, tree_map(whole, (op.args, op.kwargs))
    if args and type(args[0]) is FunctionMeta:
        if (args[0].__module__, args[0].__name__) != _INDEXING:
            return None
        function, shown = _index, shown[1:]
    dims = [_batch_dims_of(given[state.identity]) for state in op.inputs]
    levels = [
        _Level(tuple(d.get(each.level()) for d in dims), each.batch_size(), each.randomness())
        for each in transforms
    ]
    callee = TorchCallee(op.name, partial(_call_under_vmap, function, levels))
    callee.is_repeatable, callee.is_in_place = True, own.is_in_place
    return replace(op, callee=callee, args=shown, kwargs=named)


def with_whole_outputs(op: Op, outputs: Sequence[Tensor]) -> Op:
    return replace(op, outputs=tuple([read_state(unwrapped(each)) for each in outputs]))


def is_of_one_sample(op: Op) -> bool:
    """It is the recorded row of a call under `vmap`."""
    if type(getattr(op.callee, "function", None)) is partial:
        return False
    frames = op.frame.outwards(op.offset)  # type: ignore[attr-defined]
    own = (frame for frame, _ in frames if frame.library_file == "torch/_functorch/vmap.py")
    return any(frame.code.name == "_flat_vmap" for frame in own)


def _batch_dims_of(tensor: Tensor) -> dict[int, int]:
    """By level."""
    dims = {}
    while _functorch.is_batchedtensor(tensor):
        dims[_functorch.maybe_get_level(tensor)] = _functorch.maybe_get_bdim(tensor)
        tensor = _functorch.get_unwrapped(tensor)
    return dims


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
