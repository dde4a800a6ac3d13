"""From rows that hold each other to tables that refer to each other.

It converts many rows of a column at a time, so that builtins run the loops over a million rows.
"""

from __future__ import annotations

import functools
import itertools
import math
import types
import typing
from collections import defaultdict
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import replace
from operator import attrgetter, is_not, not_
from typing import Any

from workbench.record.ops import value_of
from workbench.record.recording import Recording
from workbench.record.stored import Stored
from workbench.record.tensors import TensorState
from workbench.store import schema
from workbench.store.resolution import Resolver
from workbench.store.schema import Convert, Document

Changes = Mapping[type, Convert]
"""By type of row, what is to be written in place of each. The rows that it holds get their own."""
_ConvertAll = Callable[[Sequence[Any]], Sequence[Any]]
_AT_A_TIME = 512
"""Each column goes over the rows again, so they should stay in the processor's cache."""


def document_of(
    stored: Stored, resolver: Resolver, *changes: Changes, kept_as: _ConvertAll = list
) -> Document:
    """`kept_as` gives what a table is to hold in place of some of its rows."""
    return _Writer(resolver).document(stored, ({Recording: _with_latest_rows}, *changes), kept_as)


def _with_latest_rows(recording: Recording) -> Recording:
    def latest(rows: Sequence[Any]) -> list[Any]:
        return list({(type(row), row.id): row for row in rows}.values())

    return replace(
        recording,
        op_rows=list(recording.ops.values()),
        node_rows=list(recording.nodes.values()),
        backward_rows=latest(recording.backward_rows),
        switch_rows=latest(recording.switch_rows),
        training_rows=latest(recording.training_rows),
        norm_rows=latest(recording.norm_rows),
        update_rows=latest(recording.update_rows),
        summary_rows=latest(recording.summary_rows),
    )


class _Writer:
    def __init__(self, resolver: Resolver) -> None:
        self._getters: dict[str, _ConvertAll] = {
            "frame": resolver.frames,
            "callee": resolver.callees,
        }
        self._texts: dict[str, int] = defaultdict(itertools.count().__next__)
        self._values: list[Any] = []
        self._value_numbers: dict[Hashable, int] = {}
        self._tables = {kind: _Table(kind) for kind in schema.tables().values()}

    def document(
        self, stored: Stored, changes: Sequence[Changes], kept_as: _ConvertAll
    ) -> Document:
        self._tables[Stored].numbers([stored])
        tables: dict[str, list[Any]] = {name: [] for name in reversed(schema.tables())}
        # In this order, a table is whole by the time that it is written.
        for name, kind in reversed(schema.tables().items()):
            rows = self._tables[kind].rows
            for at in range(0, len(rows), _AT_A_TIME):
                part = rows[at : at + _AT_A_TIME]
                for change in filter(None, (each.get(kind) for each in changes)):
                    part = list(map(change, part))
                tables[name] += kept_as(self._table(kind, part))
        return Document(schema.field_names(), list(self._texts), self._values, tables)

    def _table(self, kind: Any, rows: list[Any]) -> list[tuple[Any, ...]]:
        if kind in schema.SHARED_LISTS:
            return self._lists(schema.item_of(kind), rows)
        columns = []
        for name, hint in schema.fields_of(kind).items():
            getter = self._getters.get(name)
            values = getter(rows) if getter else list(map(attrgetter(name), rows))
            columns.append(self._column(hint, values))
        return list(zip(*columns, strict=True))

    def _column(self, hint: Any, values: Sequence[Any]) -> Sequence[Any]:
        if _is_written_as_it_is(hint):
            return values
        if schema.has_table(hint):
            return self._tables[hint].numbers(values)
        if choices := schema.choices_in(hint):
            return self._choices(choices, values)
        if item := schema.item_of(hint):
            return self._lists(item, values)
        if schema.is_mapping(hint):
            key, value = typing.get_args(hint)
            items = self._lists(value, [own.values() for own in values])
            return list(zip(self._lists(key, values), items, strict=True))
        if hint is Any:
            return _in_two_parts(
                values,
                [type(value) is TensorState for value in values],
                self._tables[TensorState].numbers,
                lambda others: list(map(self._value, others)),
            )
        plain: dict[Any, Convert] = {str: self._texts.__getitem__, float: _float, bool: bool}
        return list(map(attrgetter("name") if schema.is_enum(hint) else plain[hint], values))

    def _lists(self, item: Any, lists: Sequence[Any]) -> list[tuple[Any, ...]]:
        items = iter(self._column(item, list(itertools.chain.from_iterable(lists))))
        return list(map(tuple, map(itertools.islice, itertools.repeat(items), map(len, lists))))

    def _choices(self, choices: list[Any], values: Sequence[Any]) -> Sequence[Any]:
        """A row says which table it is in, if there are several that it could be in."""

        def convert(rows: Sequence[Any]) -> Sequence[Any]:
            if not choices[1:]:
                return self._column(choices[0], rows)
            return [
                (kind.__name__, number)
                for kind, own in itertools.groupby(rows, type)
                for number in self._tables[kind].numbers(list(own))
            ]

        return _in_two_parts(values, list(map(is_not, values, itertools.repeat(None))), convert)

    def _value(self, value: Any) -> int:
        if type(value) is TensorState:
            return self._tables[TensorState].numbers([value])[0]
        key: Hashable
        row: Any
        if type(value) is tuple:
            key = row = schema.TupleValue(tuple(map(self._value, value)))
        else:
            row = self._scalar(value_of(value))
            key = repr(row)  # 0, False, 0.0 and -0.0 are all equal.
        if key not in self._value_numbers:
            self._values.append(row)
            self._value_numbers[key] = -len(self._values)
        return self._value_numbers[key]

    def _scalar(self, value: Any) -> Any:
        if isinstance(value, int) and value.bit_length() > schema.MOST_BITS:
            value = "<a very large int>"
        if isinstance(value, str):
            return schema.TextValue(self._texts[value])
        if isinstance(value, float):
            return schema.FloatValue(_float(value))
        if isinstance(value, complex):
            return schema.ComplexValue(_float(value.real), _float(value.imag))
        return value


class _Table:
    def __init__(self, kind: Any) -> None:
        self.rows: list[Any] = []
        self._numbers: dict[Hashable, int] = {}
        # Each op reads its tensors afresh, so most states are equal to an earlier one.
        self._key_of: Convert = attrgetter(*schema.fields_of(kind)) if kind is TensorState else id
        self._chain = schema.chain_field(kind)

    def numbers(self, rows: Sequence[Any]) -> list[int]:
        """Those that are new are added, each after the row of this table that it refers to."""
        if self._chain and (earlier := list(filter(None, map(attrgetter(self._chain), rows)))):
            self.numbers(list({id(row): row for row in earlier}.values()))
        unused, known = map(len, itertools.repeat(self._numbers)), len(self.rows)
        numbers = list(map(self._numbers.setdefault, map(self._key_of, rows), unused))
        if len(self._numbers) - known == len(rows):
            self.rows += rows
        elif len(self._numbers) > known:
            by_number = dict(zip(numbers, rows, strict=True))
            self.rows += map(by_number.__getitem__, range(known, len(self._numbers)))
        return numbers


@functools.cache
def _is_written_as_it_is(hint: Any) -> bool:
    if hint in (int, types.NoneType, ...) or typing.get_origin(hint) is typing.Literal:
        return True
    inner = typing.get_args(hint)
    return bool(inner) and not schema.is_mapping(hint) and all(map(_is_written_as_it_is, inner))


def _in_two_parts(
    values: Sequence[Any], chosen: list[bool], convert: _ConvertAll, others: _ConvertAll = list
) -> Sequence[Any]:
    """`convert` gets the chosen values and `others` the rest. The results are in their order."""
    if all(chosen):
        return convert(values)
    rest = others(list(itertools.compress(values, map(not_, chosen))))
    parts = iter(rest), iter(convert(list(itertools.compress(values, chosen))))
    return list(map(next, map(parts.__getitem__, chosen)))


def _float(number: float) -> Any:
    """JSON has no NaN and no infinity."""
    return float(number) if math.isfinite(number) else str(float(number))
