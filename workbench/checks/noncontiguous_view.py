"""`noncontiguous-view`: a view, or a write, failed on a tensor's strides.

The line to change is the op that brought the offending layout about. That can be far from the
failure: views and most elementwise ops pass a layout on, and so do backward nodes.

The check finds the two dimensions that the view has to merge and cannot, and follows that pair back
for as long as it was inherited: through views, through ops that keep an operand's order, and from a
`.grad` to its parameter. So a slice that does no harm is not blamed for what a later `transpose`
did. For a gradient, the cause is the forward line of the node that laid it out. It also explains a
write to an expanded tensor, and an op such as `view_as_complex` that refuses a layout.

`reshape` copies where `view` fails, so a later write to its result, or to the original, would no
longer reach the other. The code after the `view` never ran, so the fix reads the source of the
enclosing function, and gives the first of these that holds:

| What is known | Fix |
|---|---|
| nothing else can reach the original | `reshape` |
| the result is only read, before anything can write to the original | `reshape` |
| nothing else holds the tensor where it got its layout | `.contiguous()` there |
| none of these | no edit; write to the tensor in its own shape |
"""

from __future__ import annotations

import ast
import functools
import re
import sys
from bisect import bisect
from collections.abc import Iterator
from dataclasses import dataclass
from enum import IntEnum
from typing import NamedTuple

from workbench.analysis import expressions, history, naming, op_facts
from workbench.analysis.edits import rewrites
from workbench.analysis.edits.aliases import Aliases
from workbench.analysis.syntax import (
    READING_BUILTINS,
    ancestors_of,
    binds,
    expression_at,
    is_shared,
    mentions_after,
    own_nodes,
    parent_of,
    place_of,
    scope_around,
    statement_around,
)
from workbench.checks.check import on_failure
from workbench.checks.support import phrases
from workbench.record import strides
from workbench.record.failures import Failure
from workbench.record.findings import Evidence, Finding, Fix, Focus, LayoutStep, Table
from workbench.record.graph import Backward, Node
from workbench.record.messages import LayoutNeed, layout_need, refused_for_its_layout
from workbench.record.ops import Op, tensors_in
from workbench.record.recording import Recording
from workbench.record.source import Place
from workbench.record.strides import Flaw, Repeat, Seam
from workbench.record.tensors import TensorState

KIND = "noncontiguous-view"
_ENDS_IN_STRIDES = re.compile(r"(\.(permute|transpose|t|expand)\([^()]*\)|\.m?T|:[^][]*\])$")
_HOPS_SHOWN = 10
_RNN_STATES = ("hx", "cx")
_LONGEST_CHAIN = 100_000
_TORCH_MODULES = ("torch", "F", "torch.nn.functional", "nn.functional", "torch.linalg")
_INITIALISERS = ("nn.init", "torch.nn.init")
_READING_SYNTAX = (ast.BinOp, ast.UnaryOp, ast.Compare, ast.Expr, ast.FormattedValue, ast.Assert)


@dataclass(frozen=True)
class _BadLayout:
    tensor: TensorState
    flaws: list[Flaw]
    target: tuple[int, ...] | None = None
    is_guess: bool = False


@dataclass(frozen=True)
class _Hop:
    """An op or a backward node that a layout came through, and the tensor that it gave."""

    name: str
    place: Place | None
    tensor: TensorState
    operands: tuple[TensorState, ...]
    moment: int
    op: Op | None = None
    node: Node | None = None
    """Set when the tensor is a gradient that this node sent."""

    @property
    def event(self) -> int | None:
        return self.node.id if self.node else self.op.id if self.op else None


@dataclass(frozen=True)
class _Trail:
    hops: list[_Hop]
    """Earliest first."""
    unexplained: TensorState | None
    """The tensor that already had the layout when the record begins, if the trail runs out."""


@on_failure(KIND)
def explain(recording: Recording, failure: Failure) -> Finding | None:
    need = layout_need(failure.message)
    bad = _bad_layout(failure, need) if need else None
    if need is None or bad is None:
        return None
    op, tensor = failure.op, bad.tensor
    moment = op.id if op else failure.id
    traced = [
        (_LayoutTracer(recording, failure.backward).trace(tensor, flaw, moment), flaw)
        for flaw in bad.flaws
    ]
    trail, flaw = max(traced, key=lambda pair: len(pair[0].hops))

    cause = _cause(recording, trail, failure)
    notes = [_flaw_note(tensor, flaw)]
    if trail.unexplained:
        notes.append(
            "The op that made this layout was not recorded. It may have come with the data, from "
            f"NumPy or a file. {phrases.blind_spots(recording)}"
        )
    if bad.is_guess:
        notes.append("The failure came from inside the call; this is its likeliest tensor.")
    is_gradient = bool(trail.hops and trail.hops[-1].node)
    name = "the incoming gradient" if is_gradient else naming.tensor_name(recording, tensor, moment)
    failed = op or (failure.node and failure.node.op)
    what = naming.op_name(op) if op else failure.node.name if failure.node else "backward"
    return Finding(
        KIND,
        _headline(name, need, bad, what),
        evidence=(
            cause,
            *([phrases.forward_evidence(failure.node)] if op and failure.node else []),
            Evidence(
                "failed",
                failed.place if failed else failure.place,
                _layout_text(tensor),
                event=failed.id if failed else None,
            ),
        ),
        node=failure.node,
        fix=_fix(Aliases(recording), need, op, bad, trail, cause.place),
        notes=tuple(notes),
        table=_hops_table(trail),
        certain=not (trail.unexplained or bad.is_guess),
        focus=Focus(tensor, _layout_steps(trail), flaw, bad.target),
    )


def _bad_layout(failure: Failure, need: LayoutNeed) -> _BadLayout | None:
    op, node = failure.op, failure.node
    if op and need is LayoutNeed.VIEWABLE and (target := _view_target(op)) is not None:
        crossed: list[Flaw] = [*strides.seams_crossed(op.inputs[0], target)]
        return _BadLayout(op.inputs[0], crossed, target) if crossed else None
    if op:
        operands = [*tensors_in(op.argument("out")), *op.inputs]
    elif node:
        operands = [*filter(None, node.run.received if node.run else ()), *node.inputs]
    else:
        return None
    flawed = [(tensor, flaws) for tensor in operands if (flaws := _flaws(tensor, need))]
    named = _named_by(failure.message, op or (node.op if node else None))
    flawed = [pair for pair in flawed if pair[0] in named] or flawed
    if not flawed:
        return None
    is_evident = op is not None and need is not LayoutNeed.VIEWABLE
    is_sole = need is LayoutNeed.NO_OVERLAP or len({tensor for tensor, _ in flawed}) == 1
    return _BadLayout(*flawed[0], is_guess=not (is_evident and is_sole))


def _named_by(message: str, op: Op | None) -> list[TensorState]:
    name = refused_for_its_layout(message)
    if name is None or op is None:
        return []
    if name in _RNN_STATES:  # An LSTM's one argument has both.
        return [*tensors_in(op.argument("hx"))][_RNN_STATES.index(name) :][:1]
    return [*tensors_in(op.argument(name))]


def _flaws(tensor: TensorState, need: LayoutNeed) -> list[Flaw]:
    if need is LayoutNeed.NO_OVERLAP:
        return [*strides.repeats(tensor)]
    if need is LayoutNeed.DENSE_LAST_DIMENSION:
        return [*strides.skips(tensor)]
    return strides.contiguity_flaws(tensor)


def _view_target(op: Op) -> tuple[int, ...] | None:
    if op.name == "view_as" and len(op.inputs) == 2:
        return op.inputs[1].shape
    if op.name != "view" or not op.inputs:
        return None
    values = tuple(argument.value for argument in op.arguments[1:])
    sizes = values[0] if len(values) == 1 and isinstance(values[0], tuple) else values
    whole = tuple(size for size in sizes if isinstance(size, int))
    return whole if len(whole) == len(sizes) else None


def _headline(name: str, need: LayoutNeed, bad: _BadLayout, what: str) -> str:
    if need is LayoutNeed.NO_OVERLAP:
        return f"{name} cannot be written to: several of its elements are one cell of memory"
    if bad.target is not None:
        return f"{name} cannot be viewed as {list(bad.target)}: it is not laid out in that order"
    return f"{what} cannot take the strides of {name}"


def _cause(recording: Recording, trail: _Trail, failure: Failure) -> Evidence:
    if trail.unexplained:
        seen = history.first_use(recording, trail.unexplained) or failure.op
        detail = f"first seen here, already with {_layout_text(trail.unexplained)}"
        place, event = (seen.place, seen.id) if seen else (None, None)
        return Evidence("arrived", place, detail, True, event)
    first = trail.hops[0]
    action = f"its backward, {first.name}, gives" if first.node else f"{first.name} gives"
    detail = f"{action} {_layout_text(first.tensor)}"
    return Evidence("laid out", first.place, detail, True, first.event)


def _layout_steps(trail: _Trail) -> tuple[LayoutStep, ...]:
    return tuple(LayoutStep(hop.name, hop.place, hop.tensor, hop.event) for hop in trail.hops)


def _layout_text(tensor: TensorState) -> str:
    return f"shape {list(tensor.shape or ())}, strides {tensor.strides}"


def _flaw_note(tensor: TensorState, flaw: Flaw) -> str:
    shape, actual = tensor.shape or (), tensor.strides or ()
    if isinstance(flaw, Seam):
        size, stride = shape[flaw.inner], actual[flaw.inner]
        return (
            f"Dimensions {flaw.outer} and {flaw.inner} run on into each other only if the stride "
            f"of the first is {size} x {stride} = {size * stride}; it is {actual[flaw.outer]}."
        )
    if isinstance(flaw, Repeat):
        return (
            f"Dimension {flaw.dim} has stride 0: its {shape[flaw.dim]} entries are the same memory."
        )
    return f"Dimension {flaw.dim} has stride {actual[flaw.dim]}, not 1."


def _fix(
    aliases: Aliases,
    need: LayoutNeed,
    op: Op | None,
    bad: _BadLayout,
    trail: _Trail,
    cause: Place | None,
) -> Fix:
    if need is LayoutNeed.NO_OVERLAP:
        if trail.hops and trail.hops[0].node and op:
            return Fix("Write to a `.clone()` of the gradient.", op.place)
        hop = next((each for each in trail.hops if each.op and each.place == cause), None)
        result = aliases.replaceable_result(hop.op, hop.tensor) if hop and hop.op else None
        is_spread = hop and 0 in (hop.tensor.strides or ())
        return Fix(
            f"`.clone()` it {naming.at(cause)}, so that each element has a cell. A write will "
            "then not reach the tensor that it was expanded from.",
            cause,
            rewrites.calling([result], "clone") if result and is_spread else None,
        )
    if op is None or bad.target is None or not op.stack:
        if op and (op_facts.is_in_place_write(op.name) or op.argument("out")):
            return Fix("Write to a `.contiguous()` copy, and `copy_` that back into it.", op.place)
        place = op.place if op else cause
        advice = f"Call `.contiguous()` on it {naming.at(place)}"
        if op and op_facts.MAY_ALIAS[op.name]:
            advice += ", unless a write to the result has to reach the original"
        return Fix(f"{advice}.", place)

    view, twin = op.stack[-1], op.name.replace("view", "reshape")
    use = _riskiest_later_use(view)
    swap = f"use `{twin}` instead of `{op.name}` at {view}"
    is_alone = all(aliases.owns_its_input(run) for run in aliases.distinct_runs(op))
    if is_alone or use.risk is _Risk.READ:
        why = "nothing else holds the original" if is_alone else "the result is only read"
        if not view.is_user:
            swap = f"hand the library a `.contiguous()` tensor, or {swap}"
        fix = Fix(
            f"{phrases.sentence(swap)} It will copy, which is safe: {why}.",
            op.place if view.is_user else cause,
            rewrites.renaming(view, op.name, twin),
        )
        later = [
            each
            for each in _later_views(view)
            if _riskiest_later_use(each).risk <= use.risk < _Risk.WRITTEN
        ]
        if fix.rewrite and later:
            edit = rewrites.renaming_all([view, *later], op.name, twin)
            return Fix(fix.message, fix.place, edit or fix.rewrite)
        return fix

    where = f" at {view.label}:{use.line}" if use.line else ""
    is_written = use.risk is _Risk.WRITTEN
    risk = (
        f"`{twin}` is not safe here: it would copy, and the write{where} would not reach the "
        "original."
        if is_written
        else f"`{twin}` would copy, which is safe unless the result or the original is written to "
        f"later; the source does not settle that{where}."
    )
    if result := _where_to_call_contiguous(aliases, trail.hops):
        return Fix(
            f"Call `.contiguous()` on the result at {result.place}, where nothing else holds it "
            f"yet. {risk}",
            result.place,
            rewrites.calling([result], "contiguous"),
        )
    advice = (
        f"Write to the tensor in its own shape, with no `{op.name}`."
        if is_written
        else f"If neither is, {swap}. If one is, use the tensor in its own shape."
    )
    return Fix(f"{risk} {advice}", op.place)


def _later_views(view: Place) -> Iterator[Place]:
    """Those of its function that have yet to run, and that follow a slice or a transposition."""
    failed = expression_at(view)
    nodes = list(own_nodes(scope_around(view, failed))) if failed else []
    for call in nodes:
        if not (isinstance(call, ast.Call) and isinstance(call.func, ast.Attribute) and view.span):
            continue
        is_later = (call.lineno, call.col_offset) > (view.span.end_line, view.span.end_column)
        if call.func.attr == "view" and is_later:
            name = ast.unparse(call.func.value)
            bound = [n for n in nodes if isinstance(n, ast.Assign) and binds(n, name)]
            texts = [name, *(ast.unparse(n.value) for n in bound if n.lineno < call.lineno)]
            if any(map(_ENDS_IN_STRIDES.search, texts)):
                yield place_of(view, call)


def _where_to_call_contiguous(aliases: Aliases, hops: list[_Hop]) -> expressions.Expression | None:
    """The latest result on the way that may be copied, if its new layout would last."""
    for hop in reversed(hops):
        op = hop.op
        if op is None:
            return None
        if found := aliases.replaceable_result(op, hop.tensor):
            return found
        if not _keeps_contiguous(hop):
            return None
    return None


def _keeps_contiguous(hop: _Hop) -> bool:
    """It adds or drops a dimension of size 1, takes some rows, or works on each element."""
    if hop.name in ("squeeze", "unsqueeze"):
        return True
    shapes = {((each.shape or ())[1:], each.strides) for each in (*hop.operands, hop.tensor)}
    return len(hop.operands) == len(shapes) == 1


def _hops_table(trail: _Trail) -> Table | None:
    if len(trail.hops) < 2:
        return None
    return Table(("step", "at", "shape", "strides"), tuple(_hop_rows(trail)))


def _hop_rows(trail: _Trail) -> Iterator[tuple[str, ...]]:
    half, count = _HOPS_SHOWN // 2, len(trail.hops)
    for index, hop in enumerate(trail.hops):
        if index < half or index >= count - half:
            shape = list(hop.tensor.shape or ())
            yield hop.name, str(hop.place or "?"), str(shape), str(hop.tensor.strides)
        elif index == half:
            yield f"({count - _HOPS_SHOWN} more)", "", "", ""


# Following a layout back to the op or the backward node that made it.


class _LayoutTracer:
    def __init__(self, recording: Recording, backward: Backward | None) -> None:
        self._recording = recording
        self._pass_start = backward.id if backward else None

    def trace(self, tensor: TensorState, flaw: Flaw | None, moment: int) -> _Trail:
        hops: list[_Hop] = []
        while len(hops) < _LONGEST_CHAIN and (hop := self._hop_to(tensor, moment)):
            hops.append(hop)
            inherited = _inherited_from(hop, tensor, flaw)
            if inherited is None:
                return _Trail(hops[::-1], None)
            tensor, flaw = inherited
            moment = hop.moment
        return _Trail(hops[::-1], tensor)

    def _hop_to(self, tensor: TensorState, moment: int) -> _Hop | None:
        if made := history.producer(self._recording, tensor, moment):
            op = made.op
            hop = _Hop(naming.op_name(op), op.place, made.tensor, op.inputs, op.id, op=op)
            return (self._sender_within(op, tensor) if op.name == "grad" else None) or hop
        # Autograd lays out a `.grad` like its leaf.
        leaf = naming.leaf_behind(self._recording, tensor)
        if leaf is not None and strides.passes_order_on(leaf, tensor):
            return _Hop(".grad", None, tensor, (leaf,), moment)
        seen = history.first_use(self._recording, tensor)
        if self._pass_start is None or (seen is not None and seen.id < self._pass_start):
            return None
        return next(self._senders(tensor, moment), None)

    def _sender_within(self, grad: Op, gradient: TensorState) -> _Hop | None:
        """Go into the backward pass whose result `torch.autograd.grad` returned."""
        self._pass_start = grad.id
        passes = [pass_id for pass_id in self._recording.backwards if pass_id > grad.id]
        end = passes[1] if len(passes) > 1 else sys.maxsize  # The first is the call's own.
        return next(self._senders(gradient, end), None)

    @functools.cached_property
    def _runs(self) -> list[tuple[int, int]]:
        """Nodes as (run id, node id), in the order that they ran."""
        nodes = self._recording.nodes.items()
        return sorted((node.run_id, node_id) for node_id, node in nodes if node.run_id)

    def _senders(self, gradient: TensorState, moment: int) -> Iterator[_Hop]:
        first, last = (bisect(self._runs, (time + 1,)) for time in (self._pass_start or 0, moment))
        earlier = (self._runs[index][1] for index in reversed(range(first, last)))
        receiver = None
        for count, node_id in enumerate(earlier):
            if receiver and receiver not in self._recording.nodes[node_id].parents:
                continue
            node = self._recording.nodes[node_id]
            assert node.run is not None
            if count == 0 and any(_alike(got, gradient) for got in node.run.received):
                receiver = node_id
                continue
            for edge, sent in zip(node.edges, node.run.sent or (), strict=False):
                if sent and _alike(sent, gradient) and edge and receiver in (None, edge.node):
                    # Backward formulas also follow the layout of the forward tensors that they use.
                    operands = (*filter(None, node.run.received), *node.inputs, *node.outputs)
                    yield _Hop(node.name, node.place, sent, operands, node.run.id, node=node)


def _alike(one: TensorState | None, other: TensorState) -> bool:
    return one is not None and one.has_layout_of(other) and one.dtype == other.dtype


def _inherited_from(
    hop: _Hop, tensor: TensorState, flaw: Flaw | None
) -> tuple[TensorState, Flaw | None] | None:
    base = next((old for old in hop.operands if old.storage == hop.tensor.storage), None)
    if base is not None:
        if (base.shape, base.strides) == (tensor.shape, tensor.strides):
            return base, flaw
        earlier = strides.flaw_before_view(tensor, flaw, base) if flaw else None
        return (base, earlier) if earlier else None
    if isinstance(flaw, strides.Repeat) or (hop.op and _chooses_its_layout(hop.op)):
        return None
    for operand in hop.operands:
        if strides.passes_order_on(operand, tensor):
            return operand, strides.flaw_before_copy(tensor, flaw, operand)
    return None


def _chooses_its_layout(op: Op) -> bool:
    asks_for_format = op.argument("memory_format") not in (None, "torch.preserve_format")
    return asks_for_format or op_facts.CHOOSES_ITS_LAYOUT[op.name]


# What the code after a failed `view` would do with its result and with the original. That code
# never ran, so these functions read the source, as far as the enclosing function.


class _Risk(IntEnum):
    READ = 0
    PASSED_ON = 1
    """Other code gets the result, or may write to the original while the result is in use."""
    WRITTEN = 2


class _LaterUse(NamedTuple):
    risk: _Risk
    line: int | None


def _riskiest_later_use(place: Place) -> _LaterUse:
    node = expression_at(place)
    if not isinstance(node, ast.expr):
        return _LaterUse(_Risk.PASSED_ON, None)
    readers: list[ast.AST] = []
    uses = [*_uses(place, node, readers, set())]
    uses += [_LaterUse(_Risk.PASSED_ON, each.lineno) for each in _effects(place, node, readers)]
    return max(uses, key=lambda use: use.risk, default=_LaterUse(_Risk.READ, None))


def _uses(
    place: Place, node: ast.expr, readers: list[ast.AST], seen: set[ast.AST]
) -> Iterator[_LaterUse]:
    """Follow a value through the source, adding each expression that takes it to `readers`."""
    parent, line = parent_of(place, node), node.lineno
    if parent is None or node in seen:
        return
    seen.add(node)
    outer = parent_of(place, parent)
    if isinstance(parent, (ast.List, ast.Tuple)) and _calls_torch(outer):
        node = parent
        parent = outer
    elif isinstance(parent, ast.Attribute) and getattr(outer, "func", None) is parent:
        parent = outer
    assert parent is not None
    readers.append(parent)

    if isinstance(parent, (ast.Subscript, ast.Attribute)) and parent.value is node:
        if isinstance(parent.ctx, ast.Store):
            yield _LaterUse(_Risk.WRITTEN, line)
        elif isinstance(parent, ast.Subscript) or not op_facts.METADATA[parent.attr]:
            yield from _uses(place, parent, readers, seen)
    elif isinstance(parent, ast.AugAssign):
        if parent.target is node:
            yield _LaterUse(_Risk.WRITTEN, line)
    elif isinstance(parent, ast.keyword):
        yield _LaterUse(_Risk.WRITTEN if parent.arg == "out" else _Risk.PASSED_ON, line)
    elif isinstance(parent, ast.Call):
        is_method = node not in parent.args
        name = ast.unparse(parent.func).rpartition(".")[2]
        if not (is_method or _calls_torch(parent)):
            if ast.unparse(parent.func) not in READING_BUILTINS:
                yield _LaterUse(_Risk.PASSED_ON, line)
        elif _writes(parent) and (is_method or parent.args[0] is node):
            yield _LaterUse(_Risk.WRITTEN, line)
        elif op_facts.UPDATES_RUNNING_STATISTICS[name] and parent.args[0] is not node:
            yield _LaterUse(_Risk.PASSED_ON, line)
        elif op_facts.GIVES_SEVERAL_VIEWS[name] and isinstance(
            parent_of(place, parent), (ast.BinOp, ast.AugAssign)
        ):
            yield _LaterUse(_Risk.PASSED_ON, line)  # The views are added to a list or a tuple.
        elif op_facts.MAY_ALIAS[name]:
            yield from _uses(place, parent, readers, seen)
    elif isinstance(parent, ast.Assign) and all(isinstance(t, ast.Name) for t in parent.targets):
        scope = scope_around(place, parent)
        for name in map(ast.unparse, parent.targets):
            # Any later cell can reach a global.
            if isinstance(scope, ast.Module) or is_shared(place, scope, name):
                yield _LaterUse(_Risk.PASSED_ON, line)
            for mention in mentions_after(place, parent, name):
                yield from _uses(place, mention, readers, seen)
    elif not isinstance(parent, (*_READING_SYNTAX, ast.Subscript)):
        yield _LaterUse(_Risk.PASSED_ON, line)


def _calls_torch(node: ast.AST | None) -> bool:
    if not (isinstance(node, ast.Call) and isinstance(node.func, ast.Attribute)):
        return False
    return ast.unparse(node.func.value) in (*_TORCH_MODULES, *_INITIALISERS)


def _writes(call: ast.Call) -> bool:
    """The call writes to its first tensor. A bare `True` at the end may be `inplace`."""
    flags = [keyword.value for keyword in call.keywords if keyword.arg == "inplace"]
    path = ast.unparse(call.func)
    is_functional = _calls_torch(call) and (path.startswith("F.") or "functional." in path)
    can_be_flag = is_functional and len(call.args) > (3 if "dropout" in path else 1)
    has_flag = any(ast.unparse(flag) != "False" for flag in flags) or (
        can_be_flag and ast.unparse(call.args[-1]) == "True"
    )
    return has_flag or op_facts.is_in_place_write(path.rpartition(".")[2])


def _effects(place: Place, view: ast.expr, readers: list[ast.AST]) -> Iterator[ast.expr | ast.stmt]:
    """What may write to any tensor between the view and the last read of it."""

    def end(node: ast.AST) -> tuple[int, int]:
        return getattr(node, "end_lineno", 0), getattr(node, "end_col_offset", 0)

    around = set(ancestors_of(place, view))
    loops = [
        loop
        for reader in readers
        for loop in ancestors_of(place, reader)
        if isinstance(loop, (ast.For, ast.While)) and loop not in around
    ]
    last = max(map(end, (view, *readers)))
    for node in own_nodes(scope_around(place, view)):
        if isinstance(node, (ast.expr, ast.stmt)) and _may_write(node):
            # A target is written to once its whole statement has run.
            is_target = isinstance(node, (ast.Subscript, ast.Attribute))
            when = statement_around(place, node) if is_target else node
            is_inside = any(each in (*loops, *readers) for each in ancestors_of(place, node))
            if end(view) < end(when) < last or (is_inside and (loops or end(view) < end(when))):
                yield node


def _may_write(node: ast.AST) -> bool:
    if isinstance(node, (ast.Subscript, ast.Attribute)):
        return isinstance(node.ctx, ast.Store)
    if not isinstance(node, ast.Call):
        return isinstance(node, (ast.AugAssign, ast.Yield, ast.YieldFrom, ast.Await))
    if _writes(node) or any(keyword.arg == "out" for keyword in node.keywords):
        return True
    method = getattr(node.func, "attr", "")
    is_known = (
        op_facts.MAY_ALIAS[method] or op_facts.METADATA[method] or op_facts.ONLY_READS[method]
    )
    return not (is_known or _calls_torch(node) or ast.unparse(node.func) in READING_BUILTINS)
