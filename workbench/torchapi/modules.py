"""Walking a module's tree without running any of the user's overrides."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from itertools import islice
from typing import Any

from torch import _C, Tensor
from torch.nn import Module

from workbench.common import cpython
from workbench.torchapi import fsdp

_HOOK_TABLES = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")
_NONE: Mapping[str, Any] = {}
_OF_EVERY_MODULE, _MOST_ITEMS = frozenset(vars(Module())), 10_000
Walk = tuple[list[Tensor], list[object], list[object]]


def _children(module: Module, prefix: str) -> list[tuple[str, Module]]:
    return [
        (f"{prefix}.{name}" if prefix else name, child)
        for name, child in vars(module).get("_modules", _NONE).items()
        if child is not None
    ]


def has_children(module: Module) -> bool:
    return bool(vars(module).get("_modules"))


def in_definition_order(root: Module) -> Iterator[tuple[str, Module]]:
    """As `named_modules` gives them."""
    pending, seen = [("", root)], set()
    while pending:
        prefix, module = pending.pop()
        if id(module) not in seen:
            seen.add(id(module))
            yield prefix, module
            if vars(module).get("_modules"):
                pending += reversed(_children(module, prefix))


def descendants(root: Module, path: str = "") -> Iterator[tuple[str, Module]]:
    """Nearest first, so that a module which is registered twice goes by its shorter path."""
    queue, seen = [(path, root)], {id(root)}
    for prefix, module in queue:
        yield prefix, module
        for child_path, child in _children(module, prefix):
            if id(child) not in seen:
                seen.add(id(child))
                queue.append((child_path, child))


def submodule(root: Module, path: str) -> Module | None:
    module: Module | None = root
    for name in filter(None, path.split(".")):
        module = None if module is None else vars(module).get("_modules", _NONE).get(name)
    return module


def parameters_under(root: Module) -> list[tuple[str, Module, str, Tensor]]:
    """Each after the path of its module, that module, and its name there.

    While FSDP has put a gathered copy in its place, it is still the shard that is given.
    """
    tree = list(in_definition_order(root))
    shards = fsdp.shards_by_copy(module for _, module in tree)
    return [
        (path, module, name, shards.get(id(tensor), tensor))
        for path, module in tree
        for name, tensor in vars(module).get("_parameters", _NONE).items()
        if tensor is not None
    ]


def unregistered_weights(root: Module) -> list[Tensor]:
    """What requires grad in plain attributes, and in the plain lists and dicts among them."""
    own = (pair for _, module in descendants(root) for pair in vars(module).items())
    queue, found = [value for name, value in own if name not in _OF_EVERY_MODULE], []
    for value in islice(queue, _MOST_ITEMS):
        if type(value) in (list, tuple, dict):
            queue += islice(value.values() if type(value) is dict else value, _MOST_ITEMS)
        elif issubclass(type(value), Module):
            queue += [each[3] for each in parameters_under(value)]
        elif issubclass(type(value), Tensor) and value.requires_grad:
            found.append(value)
    return found


def weights_of_script(function: object) -> list[Tensor]:
    """Those that a method of a scripted module may use. It is not given them as arguments."""
    owners = [function.owner] if isinstance(function, _C.ScriptMethod) else []
    for owner in owners:
        owners += [child for _, child in _C.ModuleDict(owner).items()]
    own = (tensor for owner in owners for _, tensor in _C.ParameterDict(owner).items())  # type: ignore[attr-defined]
    return [tensor for tensor in own if tensor is not None]


def walk_parameters(root: Module) -> Walk:
    """Those of `parameters_under`, each one's `training`, and the names that their paths are of.

    This is for every pass. The paths need to be joined again only if the names have changed. Each
    module's are followed by its number of children, which tells a child from a sibling.
    """
    parameters, modes, sharded, state_key = [], [], [], fsdp.state_key()
    names: list[object] = []
    pending, seen = [("", root)], set()
    while pending:
        name, module = pending.pop()
        if module is None or (key := cpython.identity(module)) in seen:
            continue
        seen.add(key)
        names.append(name)
        own = module.__dict__
        if state_key in own:
            sharded.append(module)
        for name, tensor in own.get("_parameters", _NONE).items():
            if tensor is not None:
                parameters.append(tensor)
                modes.append(own.get("training"))
                names.append(name)
        children = own.get("_modules", _NONE)
        names.append(len(children))
        if children:
            pending += list(children.items())[::-1]
    if sharded:
        shards = fsdp.shards_by_copy(sharded)
        parameters = [shards.get(id(tensor), tensor) for tensor in parameters]
    return parameters, modes, names


def own_buffers(module: Module) -> dict[str, Tensor]:
    return {name: t for name, t in vars(module).get("_buffers", _NONE).items() if t is not None}


def own_tensors(module: Module) -> dict[str, Tensor]:
    """Its parameters and buffers."""
    parameters = vars(module).get("_parameters", _NONE)
    return {name: t for name, t in parameters.items() if t is not None} | own_buffers(module)


def own_hooks(module: Module) -> list[Any]:
    return [hook for name in _HOOK_TABLES for hook in list(vars(module).get(name, _NONE).values())]
