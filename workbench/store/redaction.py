"""A trace as it is shared. docs/sharing.md says what stays in it.

Each change is to one type of row, and is made wherever such a row is. So no place is missed.
"""

from __future__ import annotations

import ast
import types
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace

import msgspec

from workbench.analysis.naming import value_text
from workbench.analysis.syntax import expression_at
from workbench.common.collector import without_gc
from workbench.record.data import TAKE_DATA
from workbench.record.failures import Failure
from workbench.record.findings import Evidence, Finding, Fix, LayoutStep, Rewrite, Table
from workbench.record.frames import Event
from workbench.record.ops import TORCHSCRIPT, Op, Value, value_of
from workbench.record.source import Place
from workbench.record.stored import Stored
from workbench.record.tensors import NamedTensor, TensorState
from workbench.store.arguments import leaves_of, shared_arguments, shared_value, string_in
from workbench.store.excerpts import Excerpt, elided_statement
from workbench.store.literals import is_option
from workbench.store.quotes import Quotes
from workbench.store.reading import stored_from
from workbench.store.resolution import Resolver
from workbench.store.writing import Changes, document_of

_MARK = {"source": "excerpts"}
_RAISE_WHAT_THEY_ARE_GIVEN = ("_check_with", "_assert", "assert_close")
_ALWAYS_SHARED = frozenset({TensorState, int, float, bool, types.NoneType})


def is_redacted(stored: Stored) -> bool:
    return _MARK.items() <= stored.environment.items()


@without_gc
def redacted(stored: Stored) -> Stored:
    if is_redacted(stored):
        return stored
    resolver = Resolver()
    return stored_from(document_of(stored, resolver, redaction_of(stored, resolver)))


def redaction_of(stored: Stored, resolver: Resolver) -> Changes:
    return {} if is_redacted(stored) else _Redactor(stored, resolver).changes()


def _events_in(stored: Stored) -> list[Event]:
    rows: list[object] = [finding.node.op for finding in stored.findings if finding.node]
    for recording in filter(None, (stored.recording, stored.subject)):
        backwards = list(recording.backwards.values())
        if failure := recording.failure:
            rows.append(failure.op)
            backwards += filter(None, (failure.backward, failure.freed_by))
        rows += (*recording.all_ops.values(), *backwards, *(each.op for each in backwards))
        rows += (*recording.switch_rows, *recording.training_rows)
        rows += (optimizer.built for optimizer in recording.optimizers)
        leaves = [each for model in recording.models for each in model.parameters]
        leaves += (row.leaf for row in recording.loose_leaves)
        rows += (event for leaf in leaves for event in (leaf.made, leaf.switched))
    return [row for row in {id(row): row for row in rows}.values() if isinstance(row, Event)]


def _places_in(stored: Stored, events: list[Event], resolver: Resolver) -> Iterator[Place]:
    """What events and findings point at. Any other place is shared without its source."""
    places: list[Place | None] = []
    for frame in dict.fromkeys(resolver.frames(events)):
        places += (*frame.places, frame.module.built if frame.module else None)
    by_callee = {id(event.callee): event for event in events if type(event) is Op}
    places += (callee.definition for callee in resolver.callees(list(by_callee.values())))
    for failure in _failures_in(stored):
        places += failure.stack
    for finding in stored.findings:
        places += (finding.definition, *(item.place for item in finding.evidence))
        places += (step.place for step in (finding.focus.layouts if finding.focus else ()))
        if fix := finding.fix:
            places += (fix.place, fix.rewrite.place if fix.rewrite else None)
    for place in {id(place): place for place in places if place}.values():
        yield from filter(None, (place, place.library))


def _failures_in(stored: Stored) -> list[Failure]:
    return [own.failure for own in (stored.recording, stored.subject) if own and own.failure]


class _Redactor:
    def __init__(self, stored: Stored, resolver: Resolver) -> None:
        events = _events_in(stored)
        by_code: dict[str, set[Place]] = defaultdict(set)
        for place in _places_in(stored, events, resolver):
            by_code[place.code].add(place)
        self._excerpts = {code: Excerpt(code, own) for code, own in by_code.items()}
        self._quotes = Quotes("".join(excerpt.lines) for excerpt in self._excerpts.values())
        for own in by_code.values():
            for place in own:
                self._note_quotes_of(place)
        # These come before the findings, which quote arguments and errors.
        self._ops = {id(event): self._op(event) for event in events if type(event) is Op}
        self._failures = {id(own): self._failure(own) for own in _failures_in(stored)}

    def changes(self) -> Changes:
        words, without_strings = self._quotes.words, self._quotes.without_strings
        return {
            Stored: lambda own: own._replace(environment={**own.environment, **_MARK}),
            Place: self._place,
            Op: lambda op: self._ops.get(id(op)) or self._op(op),
            NamedTensor: lambda named: replace(named, name=without_strings(named.name)),
            Failure: lambda failure: self._failures[id(failure)],
            Finding: lambda own: replace(
                own, message=words(own.message), notes=tuple(map(words, own.notes))
            ),
            Evidence: lambda own: replace(own, label=words(own.label), detail=words(own.detail)),
            Table: lambda own: replace(own, rows=tuple(tuple(map(words, r)) for r in own.rows)),
            LayoutStep: lambda step: step._replace(name=words(step.name)),
            Rewrite: lambda own: replace(own, effect=words(own.effect)),
            Fix: lambda fix: replace(
                fix, message=words(fix.message), rewrite=fix.rewrite and self._rewrite(fix.rewrite)
            ),
        }

    def _note_quotes_of(self, place: Place) -> None:
        """A finding quotes lines, and names a tensor by the expression that made it."""
        self._quotes.replace(f"`{place.source}`", f"`{self._place(place).source}`")
        span = place.span if place.is_user else None
        is_short = span and span.end_line - span.line < 10 and span.end_column - span.column < 200
        if is_short and (node := expression_at(place)):
            text = ast.unparse(node)
            self._quotes.replace(text, elided_statement(text) or "...")

    def _excerpt(self, place: Place) -> Excerpt:
        if place.code not in self._excerpts:
            self._excerpts[place.code] = Excerpt(place.code, ())
        return self._excerpts[place.code]

    def _place(self, place: Place) -> Place:
        return self._excerpt(place).place(place)

    def _op(self, op: Op) -> Op:
        if _ALWAYS_SHARED.issuperset(map(type, op.given)) and op.name not in TAKE_DATA:
            return op
        values = []
        for old, (_, new) in zip(op.given, shared_arguments(op), strict=True):
            # What could be sizes may well be the strides that a finding tells of.
            if (before := value_of(old)) != new and shared_value(before) != before:
                self._quotes.replace(value_text(before), value_text(new))
            values.append(self._value(new, op.name))
        count = len(op.args)
        kwargs = dict(zip(op.kwargs, values[count:], strict=True)) if op.kwargs else None
        return msgspec.structs.replace(op, args=tuple(values[:count]), kwargs=kwargs)

    def _value(self, value: Value, call: str = "") -> Value:
        if isinstance(value, tuple):
            return tuple(self._value(item, call) for item in value)
        if not isinstance(value, str):
            return value
        if call == "einsum" and is_option(value[1:-1], call):
            self._quotes.allow(value[1:-1])
        return self._quotes.without_strings(value)

    def _failure(self, failure: Failure) -> Failure:
        calls = filter(None, (failure.op, failure.node.op if failure.node else None))
        values = leaves_of(tuple(value for call in calls for _, value in call.arguments))
        strings = filter(None, (string_in(each) for each in values if self._value(each) != each))
        message = self._quotes.error(failure.message, self._is_the_programs(failure), strings)
        if (custom := failure.custom) and custom.returned:
            custom = replace(custom, returned=tuple(map(self._returned, custom.returned)))
        return replace(failure, message=message, custom=custom, ranges={})

    def _returned(self, value: Value) -> Value:
        shared = self._value(shared_value(value))
        self._quotes.replace(value_text(value), value_text(shared))
        return shared

    def _is_the_programs(self, failure: Failure) -> bool:
        """Whether its message was written by the user or a library, and not by torch or Python."""
        if failure.op and failure.op.name == TORCHSCRIPT:
            return failure.error_type != "RuntimeError"  # Its `raise` gives a `torch.jit.Error`.
        if not failure.stack:
            return failure.op is None
        last = failure.stack[-1]
        if last.package == "torch":
            return last.function in _RAISE_WHAT_THEY_ARE_GIVEN
        calls = failure.op.stack[-1:] if failure.op else ()
        is_the_call = any((call.file, call.line) == (last.file, last.line) for call in calls)
        return not is_the_call and self._excerpt(last).may_raise_its_own(last)

    def _rewrite(self, rewrite: Rewrite) -> Rewrite | None:
        """None if anything was left out of its lines, since it could no longer be applied."""
        place, before = self._place(rewrite.place), rewrite.before.split("\n")
        shared = place.lines[place.line - 1 : place.line - 1 + len(before)]
        return rewrite if list(map(str.rstrip, shared)) == list(map(str.rstrip, before)) else None
