"""The names by which the program knows its tensors, read when it fails or someone looks."""

from __future__ import annotations

import itertools
import sys
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from typing import Any, NamedTuple

from torch import Tensor
from torch.nn import Module

from workbench.analysis.syntax import assigned_to
from workbench.common.faults import contained
from workbench.common.weak import WeakIdDict
from workbench.record.tensors import NamedTensor
from workbench.torchapi import fsdp, module_calls, modules
from workbench.torchapi.frames import code_of, python_frames
from workbench.torchapi.modes import DisableTorchFunction
from workbench.torchapi.tensors import is_plain_leaf, read_state
from workbench.torchapi.threads import grads_between_passes
from workbench.torchapi.tracebacks import entries_of

_ITEMS_PER_CONTAINER = 64
_layer_names: WeakIdDict[str] = WeakIdDict()
"""Kept, since the end of every trace would otherwise parse each layer's file again."""


class _Found(NamedTuple):
    name: str
    tensor: Tensor
    in_module: bool = False
    in_eval: bool = False


def names_at(error: BaseException) -> list[NamedTensor]:
    return names_in(_namespaces(error))


def names_in(namespaces: Iterable[Mapping[str, Any]]) -> list[NamedTensor]:
    """Best names first."""
    variables = [pair for space in namespaces for pair in _variables(space)]
    named_roots = [(name, value) for name, value in variables if issubclass(type(value), Module)]
    # `model.fc.weight` says more than the loop variable's `layer.weight`, or `self.weight`.
    trees = [list(modules.descendants(root, name)) for name, root in named_roots]
    trees.sort(key=lambda tree: (tree[0][0].startswith("self"), -len(tree)))
    trees += [
        list(modules.descendants(root, _name_of_a_layer(root)))
        for root in module_calls.outermost_modules().values()
    ]

    in_variables = (_Found(name, value) for name, value in variables if _is_a_tensor(value))
    found = [*_in_modules(trees), *in_variables]
    grads = _grads_by_leaf([each.tensor for each in found])
    names: dict[int, NamedTensor] = {}
    for name, tensor, in_module, in_eval in found:
        if id(tensor) not in names:
            state = read_state(tensor)
            names[id(tensor)] = NamedTensor(name, state, in_module)
            if (grad := grads.get(id(tensor))) is not None:
                named = NamedTensor(f"{name}.grad", read_state(grad), False, state)
                names.setdefault(id(grad), named)
        if in_eval:
            names[id(tensor)] = replace(names[id(tensor)], in_eval=True)
    return list(names.values())


def _in_modules(trees: list[list[tuple[str, Module]]]) -> Iterator[_Found]:
    listed = list(itertools.chain.from_iterable(trees))
    is_training = any(vars(module).get("training") for _, module in listed)
    gathered = fsdp.shards_and_copies(module for _, module in listed)
    pairs = {id(each): pair for pair in gathered for each in pair}
    for path, module in listed:
        attributes, owned = vars(module), modules.own_tensors(module)
        in_eval = is_training and not attributes.get("training")
        for name, held in {**attributes, **owned}.items():
            if _is_a_tensor(held):
                full_name, is_own = f"{path}.{name}" if path else name, name in owned
                for tensor in pairs.get(id(held), [held]):
                    yield _Found(full_name, tensor, is_own, is_own and in_eval)


def _grads_by_leaf(tensors: list[Tensor]) -> dict[int, Tensor | None]:
    """They are read together, since each read has to look at what the other threads do."""
    leaves = list(filter(is_plain_leaf, tensors))
    return dict(zip(map(id, leaves), grads_between_passes(leaves) or (), strict=False))


def _is_a_tensor(value: object) -> bool:
    return issubclass(type(value), Tensor)


def _name_of_a_layer(root: Module) -> str:
    """A bare `weight` says little, so a layer in a local variable is named from its line."""
    built = module_calls.built_at.get(root)
    if built is None or modules.has_children(root) or built.frame.library_file:
        return ""
    if (name := _layer_names.get(root)) is None:
        name = _layer_names.set(root, assigned_to(built.stack[-1]) or "")
    return name


def _namespaces(error: BaseException) -> Iterator[Mapping[str, Any]]:
    running = set(map(id, python_frames(sys._getframe())))
    frames = [entry.tb_frame for entry in entries_of(error.__traceback__)]
    frames = [frame for frame in frames if code_of(frame.f_code).package is None]
    for frame in frames:
        # Before Python 3.13, reading a running frame's locals keeps them alive past a `del`.
        if id(frame) not in running or sys.version_info >= (3, 13):
            yield frame.f_locals
    yield from {id(frame.f_globals): frame.f_globals for frame in frames}.values()


def _variables(namespace: Mapping[str, Any]) -> Iterator[tuple[str, Any]]:
    for name, value in list(namespace.items()):
        if not isinstance(name, str) or name.startswith("_") or name in ("In", "Out"):
            continue
        yield name, value
        if type(value) in (list, tuple):
            items = enumerate(value[:_ITEMS_PER_CONTAINER])
            yield from ((f"{name}[{index}]", item) for index, item in items)
        elif type(value) is dict:
            entries = itertools.islice(value.items(), _ITEMS_PER_CONTAINER)
            yield from ((f"{name}[{key!r}]", item) for key, item in entries if type(key) is str)


def names_in_main(namespace: Mapping[str, Any] | None = None) -> list[NamedTensor]:
    """Not by the locals of running frames: reading those would keep them alive."""
    with contained(), DisableTorchFunction():  # It reads the user's objects, and is not vital.
        return names_in([namespace or getattr(sys.modules.get("__main__"), "__dict__", {})])
    return []
