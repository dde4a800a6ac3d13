"""The names by which the program knows its tensors, read when it fails or someone looks."""

from __future__ import annotations

import itertools
import sys
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from types import FrameType
from typing import Any

from torch import Tensor
from torch._C import DisableTorchFunction
from torch.nn import Module

from workbench.capture import modules
from workbench.capture.blame import entries_of
from workbench.capture.decode import state_of
from workbench.capture.scopes import code_of
from workbench.capture.states import read_state
from workbench.record.syntax import assigned_to
from workbench.record.tensors import NamedTensor, TensorState

_ITEMS_PER_CONTAINER = 64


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
        for root in modules.outermost.modules()
    ]

    names: dict[int, NamedTensor] = {}
    is_training = any(vars(module).get("training") for tree in trees for _, module in tree)
    for path, module in itertools.chain.from_iterable(trees):
        attributes = vars(module)
        owned = {**attributes.get("_parameters", {}), **attributes.get("_buffers", {})}
        for name, value in {**attributes, **owned}.items():
            _add(names, f"{path}.{name}" if path else name, value, name in owned)
            if (
                name in owned
                and id(value) in names
                and is_training
                and not attributes.get("training")
            ):
                names[id(value)] = replace(names[id(value)], in_eval=True)
    for name, value in variables:
        _add(names, name, value, False)
    return list(names.values())


def _name_of_a_layer(root: Module) -> str:
    """A bare `weight` says little, so a layer in a local variable is named from its line."""
    site = modules.built_at.get(root)
    if site is None or vars(root).get("_modules"):
        return ""
    place = site[0].code.place(site[1])
    return assigned_to(place) or "" if place.is_user else ""


def _add(names: dict[int, NamedTensor], name: str, value: Any, in_module: bool) -> None:
    if not issubclass(type(value), Tensor) or id(value) in names:
        return
    state = state_of(read_state(value))
    names[id(value)] = NamedTensor(name, state, in_module)
    # On a view, `is_leaf` can raise.
    if value._base is None and value.is_leaf and (gradient := value.grad) is not None:
        named = NamedTensor(f"{name}.grad", state_of(read_state(gradient)), False, state)
        names.setdefault(id(gradient), named)


def _namespaces(error: BaseException) -> Iterator[Mapping[str, Any]]:
    running = set()
    frame: FrameType | None = sys._getframe()
    while frame is not None:
        running.add(id(frame))
        frame = frame.f_back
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


def state_now(tensor: Tensor) -> TensorState:
    """Read without the recorder, or the user's own modes, seeing it."""
    with DisableTorchFunction():
        return state_of(read_state(tensor))
