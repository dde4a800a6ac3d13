"""The tables of a saved trace, and their types in JSON, as the record's annotations give them.

JSON cannot share an object. So each type of row has a table, and a field holds a row's number.
"""

from __future__ import annotations

import functools
import graphlib
import types
import typing
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import is_dataclass
from enum import Enum
from typing import Annotated, Any, Literal

from msgspec import Meta, Struct, defstruct

from workbench.record.failures import CustomBackward, Failure
from workbench.record.frames import Frame, ResolvedFrame
from workbench.record.graph import Backward, Node
from workbench.record.ops import Callee, ResolvedCallee
from workbench.record.recording import Recording
from workbench.record.source import Stack
from workbench.record.stored import Stored
from workbench.record.tensors import TensorState

Convert = Callable[[Any], Any]
Integer = Annotated[int, Meta(ge=-(2**63), le=2**63 - 1)]
Index = Annotated[int, Meta(ge=0, le=2**32)]
Float = float | Literal["nan", "inf", "-inf"]

MOST_BITS = 64
"""Of an integer argument."""
SHARED_LISTS = {Stack: "Stack", Sequence[str]: "Lines"}
"""These have tables too, since many rows hold the same one."""
_NOT_SAVED = {
    Recording: ("readings",),
    TensorState: ("reference",),
    Failure: ("memory_snapshot", "ddp_parameters", "device_error"),
    Node: ("leaves", "depth", "needs_hooks", "freed_by", "is_repeatable"),
    Backward: ("has_hooks",),
    CustomBackward: ("recomputed",),
}
_RESOLVED = {Frame: ResolvedFrame, Callee: ResolvedCallee}


class TextValue(Struct, array_like=True, tag="str", frozen=True):
    text: Index


class TupleValue(Struct, array_like=True, tag="tuple", frozen=True):
    items: tuple[Integer, ...]


class FloatValue(Struct, array_like=True, tag="float", frozen=True):
    number: Float


class ComplexValue(Struct, array_like=True, tag="complex", frozen=True):
    real: Float
    imag: Float


class Document(Struct):
    types: dict[str, list[str]]
    texts: list[str]
    values: list[bool | int | TextValue | TupleValue | FloatValue | ComplexValue | None]
    """Arguments other than tensors. The first is referred to as -1, the second as -2."""
    tables: dict[str, list[Any]]


@functools.cache
def fields_of(kind: Any) -> dict[str, Any]:
    """The annotation of each field that is saved. `Any` stands for an argument."""
    if kind in SHARED_LISTS:
        return {}
    hints = {name: _RESOLVED.get(own, own) for name, own in typing.get_type_hints(kind).items()}
    if kind is CustomBackward:
        hints["returned"] = tuple[Any, ...] | None
    left_out = ("offset",) if "frame" in hints else ()  # A resolved frame needs none.
    return {k: v for k, v in hints.items() if k not in (*left_out, *_NOT_SAVED.get(kind, ()))}


def has_table(hint: Any) -> bool:
    if not isinstance(hint, type):
        return hint in SHARED_LISTS
    return is_dataclass(hint) or issubclass(hint, (Struct, tuple))


def name_of(kind: Any) -> str:
    return SHARED_LISTS.get(kind) or str(kind.__name__)


def choices_in(hint: Any) -> list[Any]:
    """The members of a union, other than None. Empty for any other annotation."""
    is_union = typing.get_origin(hint) in (types.UnionType, typing.Union)
    return [own for own in typing.get_args(hint) if is_union and own is not types.NoneType]


def is_mapping(hint: Any) -> bool:
    return typing.get_origin(hint) in (dict, Mapping)


def is_enum(hint: Any) -> bool:
    return isinstance(hint, type) and issubclass(hint, Enum)


def item_of(hint: Any) -> Any:
    """None unless it is a sequence of any length."""
    origin, inner = typing.get_origin(hint), typing.get_args(hint)
    return inner[0] if origin is Sequence or (origin is tuple and inner[-1] is ...) else None


def chain_field(kind: Any) -> str | None:
    """The field by which a row refers to another in its own table, which must be an earlier one."""
    return next((name for name, hint in fields_of(kind).items() if hint == kind | None), None)


def _tables_in(hints: Any) -> Iterator[Any]:
    for hint in hints:
        if hint is Any or has_table(hint):
            yield TensorState if hint is Any else hint
        else:
            yield from _tables_in(typing.get_args(hint))


@functools.cache
def tables() -> dict[str, Any]:
    """By name. Each comes after those that it refers to."""
    refers_to: dict[Any, list[Any]] = {}
    pending: list[Any] = [Stored]
    for kind in pending:
        if kind not in refers_to:
            hints = fields_of(kind).values() or [item_of(kind)]
            refers_to[kind] = [own for own in _tables_in(hints) if own is not kind]
            pending += refers_to[kind]
    return {name_of(own): own for own in graphlib.TopologicalSorter(refers_to).static_order()}


def field_names() -> dict[str, list[str]]:
    return {name: list(fields_of(kind)) for name, kind in tables().items()}


@functools.cache
def checked_document() -> Any:
    """`Document` with the type of every field of every row, for msgspec to check."""
    rows = {name: _list_of(_row_type(kind)) for name, kind in tables().items()}
    typed: Any = typing.TypedDict
    return defstruct("Document", [("tables", typed("Tables", rows))], bases=(Document,))


def _list_of(item: Any) -> Any:
    return types.GenericAlias(list, item)


def _tuple_of(*items: Any) -> Any:
    return types.GenericAlias(tuple, items)


def _row_type(kind: Any) -> Any:
    if kind in SHARED_LISTS:
        return tuple[Index, ...]
    return _tuple_of(*map(_json_type, fields_of(kind).values()))


def _json_type(hint: Any) -> Any:
    inner = typing.get_args(hint)
    if hint is str or has_table(hint):
        return Index
    if choices := choices_in(hint):
        own = _json_type(choices[0])
        if choices[1:]:
            own = _tuple_of(Literal[tuple(map(name_of, choices))], Index)
        return own | None if types.NoneType in inner else own
    if is_mapping(hint):
        return _tuple_of(*(_tuple_of(_json_type(each), ...) for each in inner))
    if item := item_of(hint):
        return _tuple_of(_json_type(item), ...)
    if typing.get_origin(hint) is tuple:
        return _tuple_of(*map(_json_type, inner))
    if is_enum(hint):
        return Literal[tuple(hint.__members__)]
    return {int: Integer, Any: Integer, float: Float}.get(hint, hint)


def unchanged(value: Any) -> Any:
    return value


def converter(hint: Any, for_item: Callable[[Any], Convert]) -> Convert:
    """Applies what `for_item` gives to the items of sequences, and to all but None."""
    if choices := choices_in(hint):
        present = for_item(hint) if choices[1:] else converter(choices[0], for_item)
        if present is unchanged or types.NoneType not in typing.get_args(hint):
            return present
        return lambda value: None if value is None else present(value)
    if not has_table(hint) and (item := item_of(hint)):
        each = converter(item, for_item)
        return each if each is unchanged else lambda values: tuple(map(each, values))
    return for_item(hint)
