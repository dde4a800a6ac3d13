"""What the source does with a container that holds tensors: the statement that fills it, and
whether anything caps it or reads it whole."""

from __future__ import annotations

import ast
import re
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from workbench.record.holders import Chain, Via
from workbench.record.incidents import Hook
from workbench.record.source import Place
from workbench.record.syntax import nodes_in, own_nodes, parent_of, place_of, scope_around

_FILLS = frozenset({"append", "appendleft", "extend", "add", "insert", "put", "update"})
_LEADS_ON = frozenset({"setdefault", "get", "values", "items"})
_READS_WHOLE = re.compile(
    r"cat|concat(enate)?|[vhd]?stack|(as)?array|tensor|pad_sequence|save\w*|dumps?|sample|choices?"
    r"|sum|mean|zip|enumerate|DataFrame|\w*Dataset|DataLoader"
)
_REGISTERS = re.compile(r"register_\w*hook")


class Mention(NamedTuple):
    near: Place
    node: ast.expr
    """The container, with any subscripts that follow it."""

    @property
    def parent(self) -> ast.AST | None:
        return parent_of(self.near, self.node)


class Container:
    def __init__(self, chain: Chain, places: Iterable[Place]) -> None:
        """`places` lie in the cells and files to read."""
        self._places = [place for place in places if place.is_user]
        self._sources = list({place.code: place for place in self._places}.values())
        items = [index for index, link in enumerate(chain) if link.via is Via.ITEM]
        text = chain[items[0] - 1].text if items else ""
        self.name = re.split(r"[. ]", text)[-1]
        self._keys = {chain[index].text for index in items}
        self._mentions = list(self._find_mentions()) if self.name else []

    def _find_mentions(self) -> Iterator[Mention]:
        for near in self._sources:
            for node in nodes_in(near):
                if _last_name(node) != self.name or not isinstance(node, ast.expr):
                    continue
                whole = self._with_subscripts(near, node)
                if whole is not None and not self._is_a_namesake(near, node):
                    yield Mention(near, whole)

    def _is_a_namesake(self, near: Place, node: ast.expr) -> bool:
        """A local variable of a function that had no part in it."""
        scope = scope_around(near, node)
        if not isinstance(node, ast.Name) or self._has_a_part(near, node):
            return False
        if any(isinstance(own, ast.arg) and own.arg == node.id for own in own_nodes(scope)):
            return not self._is_called(getattr(scope, "name", ""))
        names = (own for own in own_nodes(scope) if isinstance(own, ast.Name) and own.id == node.id)
        return any(isinstance(name.ctx, ast.Store) for name in names)

    def _is_called(self, function: str) -> bool:
        return any(
            isinstance(node, ast.Call)
            and _last_name(node.func) == function
            and self._has_a_part(near, node)
            for near in self._sources
            for node in nodes_in(near)
        )

    def _has_a_part(self, near: Place, node: ast.AST) -> bool:
        scope = scope_around(near, node)
        if not isinstance(scope, (ast.FunctionDef, ast.Lambda)):
            return True
        lines = range(scope.lineno, (scope.end_lineno or 0) + 1)
        return any(place.code == near.code and place.line in lines for place in self._places)

    def _with_subscripts(self, near: Place, node: ast.expr) -> ast.expr | None:
        """None if a key shows that it is another of the container's entries."""
        while True:
            parent = parent_of(near, node)
            call = parent_of(near, parent) if parent else None
            if isinstance(parent, ast.Subscript) and parent.value is node:
                key = parent.slice
                is_text = isinstance(key, ast.Constant) and isinstance(key.value, str)
                if is_text and ast.unparse(key) not in self._keys:
                    return None
                node = parent
            elif (
                _last_name(parent) in _LEADS_ON
                and isinstance(call, ast.Call)
                and call.func is parent
            ):
                node = call
            else:
                return node

    def filled_at(self) -> Place | None:
        """None unless there is just one such statement, or one in the functions that had a part."""
        found: list[tuple[Place, ast.expr | ast.stmt]]
        if self.name.endswith("_hooks"):
            found = [(near, call) for near, call in self._registrations() if _repeats(near, call)]
        else:
            found = [(m.near, node) for m in self._mentions if (node := _filling(m)) is not None]
        found = [(near, node) for near, node in found if self._has_a_part(near, node)] or found
        places = {(p.file, p.line): p for near, node in found if (p := place_of(near, node))}
        return next(iter(places.values())) if len(places) == 1 else None

    def _registrations(self) -> Iterator[tuple[Place, ast.Call]]:
        for near in self._sources:
            for node in nodes_in(near):
                if isinstance(node, ast.Call) and _REGISTERS.fullmatch(_last_name(node.func) or ""):
                    yield near, node

    def is_capped(self) -> bool:
        """Its length is tested against a bound, or it is cut back to a slice of itself."""
        lengths = [
            m for m in self._mentions if _last_name(getattr(m.parent, "func", None)) == "len"
        ]
        for mention in lengths:
            comparison = parent_of(mention.near, mention.parent) if mention.parent else None
            test = parent_of(mention.near, comparison) if comparison else None
            if isinstance(comparison, ast.Compare) and isinstance(test, (ast.If, ast.While)):
                bounds = [comparison.left, *comparison.comparators]
                if not any(isinstance(n, ast.Constant) and n.value in (0, 1) for n in bounds):
                    return True
        return any(_is_trimmed(mention) for mention in self._mentions)

    def is_read_whole(self) -> bool:
        for mention in self._mentions:
            node, parent = mention.node, mention.parent
            if isinstance(node, ast.Subscript) and not _has_text_key(node):
                continue
            if isinstance(parent, ast.Call) and _last_name(parent.func) in ("list", "tuple"):
                node, parent = parent, parent_of(mention.near, parent)
            if isinstance(parent, (ast.For, ast.comprehension)) and parent.iter is node:
                return True
            is_argument = isinstance(parent, ast.Call) and parent.func is not node
            if is_argument and _READS_WHOLE.fullmatch(
                _last_name(getattr(parent, "func", None)) or ""
            ):
                return True
        return False

    def hook_around(self, place: Place, hooks: Iterable[Hook]) -> str | None:
        """What to call the hook that a statement is in, if it is in one."""
        statement = next(
            (n for n in nodes_in(place) if getattr(n, "lineno", 0) == place.line), None
        )
        if statement is None:
            return None
        function = scope_around(place, statement)
        starts = {
            n.lineno
            for n in (function, *getattr(function, "decorator_list", ()))
            if hasattr(n, "lineno")
        }
        for definition, module in hooks:
            if definition.file == place.file and definition.line in {*starts, place.line}:
                return f"a hook on {module}"
        for near, call in self._registrations():
            names = {_last_name(node) for argument in call.args for node in ast.walk(argument)}
            if (near.file, call.lineno) == (place.file, place.line) or getattr(
                function, "name", ""
            ) in names:
                return "a hook"
        return None


def assigned_at(attributes: Iterable[str], places: Iterable[Place]) -> Place | None:
    """The one statement that sets any of these attributes to something other than a constant."""
    wanted = set(attributes)
    found = [
        place_of(near, node)
        for near in {place.code: place for place in places if place.is_user}.values()
        for node in nodes_in(near)
        if isinstance(node, ast.Assign) and not isinstance(node.value, ast.Constant)
        if any(isinstance(t, ast.Attribute) and t.attr in wanted for t in node.targets)
    ]
    return found[0] if len(found) == 1 else None


def _last_name(node: object) -> str | None:
    if isinstance(node, ast.Attribute):
        return node.attr
    return node.id if isinstance(node, ast.Name) else None


def _has_text_key(node: ast.Subscript) -> bool:
    return isinstance(node.slice, ast.Constant) and isinstance(node.slice.value, str)


def _filling(mention: Mention) -> ast.expr | ast.stmt | None:
    node, parent = mention.node, mention.parent
    if isinstance(parent, ast.Attribute) and parent.attr in _FILLS:
        return parent
    if isinstance(parent, ast.AugAssign) and parent.target is node:
        return parent
    is_stored = isinstance(node, ast.Subscript) and isinstance(node.ctx, ast.Store)
    is_empty = isinstance(getattr(parent, "value", None), ast.List) and not parent.value.elts  # type: ignore[union-attr]
    return node if is_stored and not is_empty else None


def _is_trimmed(mention: Mention) -> bool:
    """As by `kept = kept[-n:]` or `del kept[:-n]`."""
    node = mention.node
    if not (isinstance(node, ast.Subscript) and isinstance(node.slice, ast.Slice)):
        return False
    targets = getattr(mention.parent, "targets", ())
    return isinstance(node.ctx, ast.Del) or any(
        _last_name(t) == _last_name(node.value) for t in targets
    )


def _repeats(near: Place, node: ast.AST) -> bool:
    """It is in a loop, or in a function other than a constructor."""
    current: ast.AST | None = node
    while current is not None and not isinstance(current, (ast.For, ast.While, ast.FunctionDef)):
        current = parent_of(near, current)
    return current is not None and getattr(current, "name", "") != "__init__"
