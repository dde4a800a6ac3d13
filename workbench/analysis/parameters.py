"""The rows of a recording, sorted by the parameter that they are about, and each one's name."""

from __future__ import annotations

import math
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable
from dataclasses import dataclass, field
from itertools import islice
from operator import attrgetter
from typing import Any

from msgspec.structs import replace

from workbench.analysis import naming, op_facts
from workbench.record.frames import Event
from workbench.record.ops import Op
from workbench.record.recording import END_OF_TIME, Recording
from workbench.record.tensors import TensorState
from workbench.record.training import (
    GradEvent,
    Gradient,
    GradientNorms,
    GradientState,
    Leaf,
    LooseLeaf,
    Model,
    Optimizer,
    Parameter,
    ParameterPath,
    Step,
    Update,
    Updates,
    ZeroedGradient,
)

Series = list[tuple[int, float]]
"""Pairs of a step and a value."""
_HAVE_NO_NORM = (GradientState.MISSING, GradientState.UNMEASURED)


@dataclass(eq=False)
class History:
    """All that was recorded of one leaf, earliest first."""

    row: Parameter
    """The latest."""
    name: str = ""
    aliases: set[str] = field(default_factory=set)
    """Its name, with and without that of its model, and under each module that shares it."""
    storages: set[int] = field(default_factory=set)
    paths: list[ParameterPath] = field(default_factory=list)
    holders: dict[int, tuple[Optimizer, int]] = field(default_factory=dict)
    """By key, the optimizers that have held it, each with the number of its group."""
    is_parameter: bool = False
    used_at: int = 0
    """The latest use that was noted of it, if no model registers it."""
    fills: list[Event] = field(default_factory=list)
    """The calls that gave it a `.grad`."""
    clears: list[Event] = field(default_factory=list)
    steps: list[tuple[Step, float | None]] = field(default_factory=list)
    """Those at which it had a gradient, each with its rate."""
    gradients: dict[int, Gradient] = field(default_factory=dict)
    updates: dict[int, Update] = field(default_factory=dict)
    zeroed: ZeroedGradient | None = None

    @property
    def tensor(self) -> TensorState:
        return self.row.tensor

    @property
    def gradient_norms(self) -> Series:
        return [
            (step, math.nan if gradient.state is GradientState.NONFINITE else gradient.norm)
            for step, gradient in sorted(self.gradients.items())
            if gradient.state not in _HAVE_NO_NORM
        ]

    @property
    def update_ratios(self) -> Series:
        pairs = sorted(self.updates.items())
        return [(step, update.ratio) for step, update in pairs if update.ratio is not None]


def layers_of(parameters: Iterable[History]) -> dict[str, list[History]]:
    """A parameter that is in no model is a layer of its own."""
    layers = defaultdict(list)
    for each in parameters:
        module = each.paths and (each.name.rpartition(".")[0] or each.paths[0].model_type)
        layers[module or each.name].append(each)
    return layers


class Histories:
    """Many rows know a leaf only by its `id`, which Python reuses, so they are read in order."""

    def __init__(self, recording: Recording) -> None:
        self._recording = recording
        self._all: list[History] = []
        self._by_identity: dict[int, list[History]] = defaultdict(list)
        self._models: dict[int, Model] = {}
        rows: list[Any] = [
            *recording.models,
            *recording.optimizers,
            *(row for row in recording.loose_leaves if not _is_fsdps(recording, row)),
            *recording.steps,
            *recording.grad_events,
            *recording.zeroed_gradients,
            *recording.norm_rows,
            *recording.update_rows,
            *(op for op in recording.op_rows if op_facts.SETS_REQUIRES_GRAD[op.name]),
        ]
        for row in sorted(rows, key=attrgetter("id")):
            self._read(row)
        if not self._models:
            self._add_leaves_of_the_graph()
        self._names = {
            history: named.name
            for named in reversed(recording.names)
            if (history := self.find(named.tensor))
        }
        self.parameters = self._name_parameters()
        """Model by model, each in the order of `named_parameters()`."""

    def find(self, tensor: TensorState) -> History | None:
        known = self._by_identity.get(tensor.identity, [])
        for history in reversed(known):
            if tensor.storage in history.storages:
                return history
        if not known or (last := known[-1].tensor).shape != tensor.shape:
            return None
        # `Module.to` and `.data =` give a parameter another storage.
        makers = (self._recording.ops[i] for i in self._recording.producers.get(tensor.storage, ()))
        was_converted = (last.dtype, last.device) != (tensor.dtype, tensor.device)
        return known[-1] if was_converted or any(op.name == "set_data" for op in makers) else None

    def _read(self, row: object) -> None:
        match row:
            case Model():
                self._models[row.key] = row
                for parameter in row.parameters:
                    path = ParameterPath(row.key, row.type_name, *parameter[:2])
                    self._of(Leaf(parameter.tensor, path)).row = parameter
            case Optimizer():
                for number, group in enumerate(row.groups):
                    for tensor in group:
                        history = self._of(Leaf(tensor, None), row.key)
                        history.holders[row.key], history.is_parameter = (row, number), True
                        if not history.paths:
                            history.row = history.row._replace(tensor=tensor)
            case LooseLeaf():
                history = self._of(Leaf(row.leaf.tensor, None))
                history.row = history.row if history.paths else row.leaf
                history.used_at = row.id
                history.is_parameter |= row.is_parameter or bool(row.leaf.attribute)
            case Op(inputs=[before]):
                # A model's next row comes only with the next backward pass.
                is_on = row.outputs[0].requires_grad if row.outputs else bool(row.given[-1])
                if is_on != before.requires_grad:
                    # A new model can be frozen before any row tells it from a freed one.
                    history = self.find(before) or self._begin(Leaf(before, None))
                    history.storages.add(before.storage)
                    tensor = replace(before, requires_grad=is_on)
                    history.row = history.row._replace(tensor=tensor, switched=row)
            case Step():
                for history in self._latest(row.applied):
                    _, own = history.holders.get(row.optimizer.key, (None, len(row.rates)))
                    history.steps.append((row, next(iter(row.rates[own:]), None)))
            case GradEvent(action="filled" | "replaced"):
                for history in self._latest(row.leaves):
                    history.fills.append(row)
            case GradEvent(action="cleared"):
                for history in self._latest(row.leaves):
                    history.clears.append(row)
            case ZeroedGradient():
                starved = self._latest(row.leaves)
                # A branch that is dropped now and then is not what keeps one of them at zero.
                if row.is_underflow or not any(map(_was_just_fed, starved)):
                    for history in starved:
                        history.zeroed = row
            case GradientNorms():
                for leaf, gradient in zip(row.leaves, row.gradients, strict=False):
                    gradients = self._of(leaf).gradients
                    # A call that sends it nothing leaves what an earlier one sent.
                    if gradient.state is not GradientState.MISSING or row.number not in gradients:
                        gradients[row.number] = gradient
            case Updates():
                for leaf, update in zip(row.leaves, row.updates, strict=False):
                    # From a device it comes late, when another tensor may have that identity.
                    (self.find(leaf.tensor) or self._of(leaf)).updates[row.number] = update

    def _latest(self, identities: Iterable[int]) -> list[History]:
        return [known[-1] for known in map(self._by_identity.get, identities) if known]

    def _of(self, leaf: Leaf, optimizer: int | None = None) -> History:
        tensor, path = leaf
        known = self._by_identity[tensor.identity]
        continues = known and _continues(known[-1], leaf, optimizer)
        history = known[-1] if continues else self._begin(leaf)
        history.storages.add(tensor.storage)
        if path and path not in history.paths:
            history.paths.append(path)
            history.is_parameter = True
        return history

    def _begin(self, leaf: Leaf) -> History:
        tensor, path = leaf
        module, attribute = (path.path, path.attribute) if path else ("", "")
        self._all.append(history := History(Parameter(module, attribute, tensor)))
        self._by_identity[tensor.identity].append(history)
        return history

    def _add_leaves_of_the_graph(self) -> None:
        """For a program with no module, and for a file of format 1, which has no models."""
        recording = self._recording
        named = (each.tensor for each in recording.names if each.in_module)
        leaves = [t for t in named if t.requires_grad and t.storage in recording.consumers]
        if not (leaves or any(history.is_parameter for history in self._all)):
            leaves = [node.leaf for node in recording.nodes.values() if node.leaf]
        for leaf in leaves:
            (self.find(leaf) or self._of(Leaf(leaf, None))).is_parameter = True

    def _name_parameters(self) -> list[History]:
        models, used = self._models_in_use(), Counter[str]()

        def unique(label: str) -> str:
            used[label] += 1
            return label if used[label] == 1 else f"{label} #{used[label]}"

        for members in models:
            path, first = next(iter(members.items()))
            own, full = dotted(*path[2:]), self._names.get(first, "")
            has_variable = full.endswith(f".{own}")
            label = unique(full.removesuffix(f".{own}") if has_variable else path.model_type)
            for path, history in members.items():
                own = dotted(*path[2:])
                history.name = history.name or (dotted(label, own) if models[1:] else own)
                history.aliases |= {own, dotted(label, own)}
        storages = {key for members in models for each in members.values() for key in each.storages}
        loose = [
            history
            for history in self._all
            if history.is_parameter and not history.paths
            # `weight_norm` puts a new parameter over the memory of the one that it removes.
            if history.holders or history.gradients or history.storages.isdisjoint(storages)
        ]
        loose = self._without_earlier_temporaries(loose)
        for history in loose:
            row = history.row
            history.name = unique(
                self._names.get(history)
                or (row.attribute and dotted(row.path, row.attribute))
                or naming.short_name(self._recording, row.tensor, END_OF_TIME)
                or f"leaf {row.tensor}"
            )
            history.aliases.add(history.name)
        return list(dict.fromkeys([*(h for own in models for h in own.values()), *loose]))

    def _without_earlier_temporaries(self, loose: list[History]) -> list[History]:
        """Of the parameters that one line makes anew at each call, only the latest is listed."""
        earlier, successors = set(), dict[Hashable, int]()
        # One that has the `id` of an earlier one continues its history, wherever that stands.
        for history in sorted(loose, key=lambda each: -each.row.made.id if each.row.made else 0):
            if made := history.row.made:
                key = made.stack, history.row.path, history.tensor.shape
                remade_at, successors[key] = successors.get(key), made.id
                used_at = history.fills[-1].id if history.fills else history.used_at
                is_held = history.holders or history in self._names
                if remade_at and used_at < remade_at and not is_held:
                    earlier.add(history)
        return [history for history in loose if history not in earlier]

    def _models_in_use(self) -> list[dict[ParameterPath, History]]:
        """Without one that is part of another, or that the program freed and then built again."""
        models: dict[int, dict[ParameterPath, History]] = defaultdict(dict)
        for key, model in self._models.items():
            for each in model.parameters:
                if history := self.find(each.tensor):
                    models[key][ParameterPath(key, model.type_name, *each[:2])] = history
        for history in self._all:
            for path in history.paths:
                if path.model not in self._models or self._stands_in(history, path, models):
                    models[path.model][path] = history
        covered: set[History] = set()
        for key in sorted(models, key=lambda key: -len(models[key])):
            if covered.issuperset(models[key].values()):
                del models[key]
            else:
                covered.update(models[key].values())
        successors: dict[Hashable, tuple[int, History]] = {}
        for key in sorted(models, reverse=True):
            layout = tuple((*path[1:], each.tensor.shape) for path, each in models[key].items())
            members, successor = list(models[key].values()), successors.get(layout)
            successors[layout] = key, members[0]
            if successor and self._was_rebuilt(members, *successor):
                del models[key]
        return [models[key] for key in sorted(models)]

    def _stands_in(
        self, leaf: History, path: ParameterPath, models: dict[int, dict[ParameterPath, History]]
    ) -> bool:
        """`functional_call` trains it in the place of the model's own, which gets nothing."""
        own, moment = models[path.model].get(path), self._models[path.model].id
        is_trained = bool(leaf.fills) and leaf.fills[-1].id > moment
        return is_trained and own is not None and not (own.fills or own.holders)

    def _was_rebuilt(self, members: list[History], moment: int, successor: History) -> bool:
        """As by running a cell again, or by building a layer in `forward`."""
        if any(h in self._names or (h.fills and h.fills[-1].id > moment) for h in members):
            return False
        old, new = members[0].row.made, successor.row.made
        return successor in self._names or bool(old and new and old.stack == new.stack)


def _was_just_fed(history: History) -> bool:
    latest = islice(reversed(history.gradients.values()), 2)
    return any(each.state is GradientState.MEASURED for each in latest)


def _is_fsdps(recording: Recording, row: LooseLeaf) -> bool:
    """A gathered or flat copy, or what it was cut from. The model's parameter stands for them."""
    places = (*row.stack, *(row.leaf.made.stack if row.leaf.made else ()))
    if any(place.label.endswith(("/_fsdp_param.py", "/_flat_param.py")) for place in places):
        return True
    return recording.as_registered(row.leaf.tensor).key != row.leaf.tensor.key


def _continues(history: History, leaf: Leaf, optimizer: int | None) -> bool:
    """Whether a leaf is the one that last had its `id`. Its storage may have been replaced."""
    if leaf.tensor.storage in history.storages:
        return True
    if leaf.owner and history.paths:
        return leaf.owner in history.paths
    if optimizer is not None and history.holders:
        return optimizer in history.holders
    return history.is_parameter and history.tensor.shape == leaf.tensor.shape


def dotted(*parts: str) -> str:
    return ".".join(filter(None, parts))
