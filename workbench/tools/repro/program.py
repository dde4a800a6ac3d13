"""A straight-line program, and the edits that make it smaller."""

from __future__ import annotations

import itertools
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from workbench.record.ops import Op
from workbench.record.tensors import TensorState

_UNUSED_STORAGES = itertools.count(-(2**62))


@dataclass(frozen=True, eq=False)
class Variable:
    name: str
    """A wish, which may clash with another's."""
    tensor: TensorState
    is_leaf: bool


class Summed(NamedTuple):
    """A tensor that backward starts from, in place of the loss."""

    variable: Variable


class Changing(NamedTuple):
    """An argument that differs between the two runs of a checkpointed region."""

    first: Any
    again: Any
    run: Variable


@dataclass(frozen=True)
class Listed:
    """Those of these variables that the program has as stand-ins. It keeps none alive."""

    variables: frozenset[Variable]


def variables_in(value: Any) -> Iterator[Variable]:
    if isinstance(value, Variable):
        yield value
    elif isinstance(value, tuple):
        for item in value:
            yield from variables_in(item)


@dataclass(frozen=True, eq=False)
class Statement:
    op: Op | None
    positional: tuple[Any, ...] = ()
    keywords: tuple[tuple[str, Any], ...] = ()
    outputs: tuple[Variable | None, ...] = ()
    """Those that it returns. None for one that is no new variable."""
    written: tuple[Variable, ...] = ()
    template: str = ""
    """Stands for a call: `{0}` is an argument, and `{out}` the output."""
    mode: str = ""
    """The context manager that it runs under."""
    remark: str = ""
    is_pinned: bool = False
    is_cause: bool = False
    is_setup: bool = False
    """It runs once, before a loop or a region."""
    has_effect: bool = False
    """It matters although it makes no variable, as a step does."""

    @property
    def inputs(self) -> list[Variable]:
        return list(variables_in((self.positional, self.keywords)))

    @property
    def made(self) -> list[Variable]:
        return list(filter(None, self.outputs))

    @property
    def starts_backward(self) -> bool:
        return self.op is not None and self.op.starts_backward

    @property
    def is_clearing(self) -> bool:
        """A `zero_grad` stays as long as its optimizer does, or the loop would gain a bug."""
        return self.has_effect and bool(self.written)

    @property
    def is_view(self) -> bool:
        storages = {variable.tensor.storage for variable in self.inputs}
        return any(variable.tensor.storage in storages for variable in self.made)

    def given_a_number(self, number: Variable) -> Statement:
        """In place of its first float."""
        at = next((i for i, each in enumerate(self.positional) if type(each) is float), None)
        given = (number if i == at else each for i, each in enumerate(self.positional))
        return replace(self, positional=tuple(given))

    def substituted(self, swaps: Mapping[Variable, Variable]) -> Statement:
        def swapped(value: Any) -> Any:
            if isinstance(value, Summed):
                return Summed(swapped(value.variable))
            if isinstance(value, Changing):
                return Changing(*map(swapped, value))
            if isinstance(value, tuple):
                return tuple(map(swapped, value))
            return swaps.get(value, value) if isinstance(value, Variable) else value

        if swaps.keys().isdisjoint(self.inputs):
            return self
        positional = swapped(self.positional)
        if self.starts_backward and positional[:1] != self.positional[:1]:
            positional = (_summed(positional[0]), *positional[1:])
        return replace(
            self,
            positional=positional,
            keywords=swapped(self.keywords),
            written=swapped(self.written),
        )


def a_number() -> Variable:
    return Variable("number", TensorState((), (), storage=next(_UNUSED_STORAGES)), True)


def made_once(name: str, template: str, *arguments: Any) -> Statement:
    """An object that is no tensor, such as an optimizer."""
    made = Variable(name, TensorState(None, None, storage=next(_UNUSED_STORAGES)), True)
    return Statement(None, arguments, (), (made,), template="{out} = " + template, is_setup=True)


def _summed(roots: Any) -> Any:
    if isinstance(roots, Variable):
        return Summed(roots)
    return roots if isinstance(roots, Summed) else tuple(map(_summed, roots))


class Transform(NamedTuple):
    """A function of `torch.func` that all statements run under."""

    name: str
    arguments: tuple[Variable, ...]


@dataclass(frozen=True)
class Program:
    statements: tuple[Statement, ...]
    fills: Mapping[Variable, str] = field(default_factory=dict)
    """How a stand-in is filled, if not at random."""
    sizes: Mapping[int, int] = field(default_factory=dict)
    """Replaces a number wherever it is a size or an argument."""
    dense: frozenset[Variable] = frozenset()
    leaves: frozenset[Variable] = frozenset()
    constants: frozenset[Variable] = frozenset()
    """These three are stand-ins that can do without their strides, their node or their gradient."""
    transform: Transform | None = None
    keeps_devices: bool = False
    rounds: int = 0
    """How many times its statements run, if it is a training loop."""
    has_model: bool = False
    """The loop's forward calls are made by a module, which registers the parameters."""
    checkpoint: tuple[Variable, str] | None = None
    """The argument and the options of a checkpoint that its statements run under."""

    @property
    def stand_ins(self) -> list[Variable]:
        """What no statement makes."""
        made = {variable for statement in self.statements for variable in statement.made}
        used = (variable for statement in self.statements for variable in statement.inputs)
        return [variable for variable in dict.fromkeys(used) if variable not in made]

    @property
    def parameters(self) -> list[Variable]:
        """In a training loop, the stand-ins that require grad."""
        trained = (v for v in self.stand_ins if v.tensor.requires_grad and self.rounds)
        return [variable for variable in trained if variable not in self.constants]

    def keeping(self, kept: Collection[Statement]) -> Program:
        return replace(self, statements=tuple(s for s in self.statements if s in kept)).pruned()

    def without(self, dropped: Collection[Statement]) -> Program:
        return self.keeping(set(self.statements).difference(dropped))

    def swapping(self, old: Statement, new: Statement) -> Program:
        return replace(
            self, statements=tuple(new if s is old else s for s in self.statements)
        ).pruned()

    def bypassing(self, statement: Statement, variable: Variable) -> Program:
        swaps = dict.fromkeys(statement.made, variable)
        rest = (own.substituted(swaps) for own in self.statements if own is not statement)
        return replace(self, statements=tuple(rest)).pruned()

    def pruned(self) -> Program:
        """Without the statements that nothing pinned can depend on."""
        live: set[Variable] = set()
        for _ in range(2):  # A write matters to what saved the tensor earlier, too.
            kept = []
            storages = {variable.tensor.storage for variable in live}
            for statement in reversed(self.statements):
                writes = any(variable.tensor.storage in storages for variable in statement.written)
                frees = statement.starts_backward and not statement.made
                acts = statement.is_pinned or writes or frees
                acts |= statement.has_effect and not statement.is_clearing
                if acts or not live.isdisjoint(statement.made):
                    kept.append(statement)
                    live.update(statement.inputs + statement.made * statement.is_setup)
                    storages.update(variable.tensor.storage for variable in statement.inputs)
        return replace(self, statements=tuple(reversed(kept)))
