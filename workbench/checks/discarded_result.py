"""`discarded-result`: a line of the training loop computes a new tensor, and throws it away.

| The line | Changes nothing, since |
|---|---|
| `p.data.clamp(-c, c)`, `h.masked_fill(mask, 0)` or `F.relu(h)` | none of them works in place |
| `p = p - rate * p.grad`, where a loop or a call gives `p` | it only rebinds the name |
| `w.grad[rows].zero_()` or `h[mask][:, 0] = 0` | indexing by a tensor or a list gives a copy |
| `model.state_dict()[key] = value` | that dictionary is made anew at each call |
| `+ 0.1 * penalty`, under the line that it should continue | it is a statement of its own |
| `x[mask] == 0` | it only compares |

The cause is that line. This is a warning, if the line has run in each of the last two steps. In a
loop that takes no step, backward calls count in their place.

These draw none: a conversion, a view, a reduction or a whole model whose result is dropped, as for
a warm-up or to wait for a device; a result that a hook has used; and a library's own lines.
"""

from __future__ import annotations

import ast
from collections.abc import Hashable, Iterator, Sequence
from functools import partial

from workbench.analysis import expressions, naming, op_facts
from workbench.analysis.steps import StepLooks
from workbench.analysis.syntax import (
    ancestors_of,
    callee_of,
    is_shared,
    mentions_of,
    own_nodes,
    parent_of,
)
from workbench.checks.check import Check, on
from workbench.record.findings import Evidence, Finding, Fix
from workbench.record.graph import Backward
from workbench.record.ops import Op
from workbench.record.readings import CellStart
from workbench.record.recording import Recording
from workbench.record.source import Place
from workbench.record.training import Step

KIND = "discarded-result"
_IN_PLACE = "give the result to its `copy_`, under `torch.no_grad()`"
_FROM_A_HOOK = "Return the result. What a hook returns takes the place of the gradient."
_THROUGH_A_COPY = (
    "Indexing by a tensor or a list gives a copy, and this line writes to that. Assign through one "
    "pair of brackets, as in `x[rows] = 0` or `x[rows, 0] = 0`."
)


class DiscardedResult(Check):
    kind = KIND

    def start(self) -> None:
        self._looks = StepLooks(self.log)
        self._searched, self._has_stepped = (0, False), False
        self._judged: set[Hashable] = set()

    @on(CellStart)
    def on_cell_start(self, _row: CellStart) -> None:
        self.start()

    @on(Step)
    def on_step(self, step: Step) -> None:
        self._has_stepped = True
        self._look(*self._looks.add(step))

    @on(Backward)
    def on_backward(self, backward: Backward) -> None:
        """An update by hand that is thrown away is no step."""
        if backward.finished and not (self._has_stepped or backward.is_nested):
            self._look(*self._looks.add_turn(backward.user_frame, backward.id))

    def _look(self, turns: list[int], is_due: bool) -> None:
        # Several optimizers can step after one pass.
        if not is_due or self._searched == (self.log.backwards[-1].id, self._has_stepped):
            return
        self._searched = self.log.backwards[-1].id, self._has_stepped
        for op in _suspects(self.log.ops_since(turns[0]), turns[1]):
            if op.user_frame not in self._judged:
                self._judged.add(op.user_frame)
                if advice := _advice(op):
                    explain = partial(_explain, op, advice)
                    self.findings.report((self, op.user_frame), explain, turns[0])


def _suspects(ops: Sequence[Op], middle: int) -> Iterator[Op]:
    """A call for each expression that ran in both turns, unless a result is known to be used."""
    candidates = [op for op in ops if op_facts.CHANGES_VALUES[op.name] or op.name == "__getitem__"]
    taken = {tensor.storage for op in ops for tensor in op.inputs} if candidates else set()

    def may_be_unused(op: Op) -> bool:
        if op.name == "__getitem__":
            return bool(op.new_storages)
        # `+x` gives `x` itself, so what is read later says nothing of that call.
        return bool(op.outputs) and (op.name == "positive" or op.outputs[0].storage not in taken)

    runs: dict[Hashable, list[Op]] = {
        (op.user_frame, op.name): [] for op in filter(may_be_unused, candidates)
    }
    for op in candidates if runs else ():
        runs.get((op.user_frame, op.name), []).append(op)
    for own in runs.values():
        if own[0].id < middle < own[-1].id and all(map(may_be_unused, own)):
            yield own[-1]


def _advice(op: Op) -> str | None:
    """None unless the source shows that nothing can ever read the result."""
    found = expressions.expression_of(op) if expressions.is_one_layer(op) else None
    if found is None:
        return None
    place, node = found
    if op.name == "__getitem__":
        return _THROUGH_A_COPY if _is_only_written(place, node) else None
    statement = parent_of(place, node)
    # A hook must not write to the gradient that it is given, but may to a leaf's `.grad`.
    is_a_hooks = op.is_in_a_hook and ".grad" not in ast.unparse(node)
    if isinstance(statement, ast.Expr):
        if isinstance(node, ast.Compare):
            return "If it is meant to assign, write `=` in place of `==`."
        if place.source.startswith(("+", "-")):
            return "If it is meant to continue the line before, put brackets around the whole sum."
        assign = f"To change a weight or a gradient, {_IN_PLACE}. Otherwise, assign the result."
        return _FROM_A_HOOK if is_a_hooks else assign
    if not (isinstance(statement, ast.Assign) and len(statement.targets) == 1):
        return None
    target = statement.targets[0]
    if isinstance(target, ast.Subscript) and callee_of(target.value) == "state_dict":
        return f"That dictionary is made anew at each call. To change a weight, {_IN_PLACE}."
    if isinstance(target, ast.Name) and _is_rebound_in_vain(place, statement, target.id):
        rebinds = f"This only rebinds `{target.id}`. To change what it named, {_IN_PLACE}."
        return _FROM_A_HOOK if is_a_hooks else rebinds
    return None


def _is_only_written(place: Place, node: ast.AST) -> bool:
    """The statement does nothing with this value but to write to it, or to a part of it."""
    for parent in ancestors_of(place, node):
        if isinstance(parent, ast.Call) and parent.func is node:
            is_a_write = op_facts.is_in_place_write(callee_of(parent))
            return is_a_write and isinstance(parent_of(place, parent), ast.Expr)
        if not (isinstance(parent, ast.Subscript | ast.Attribute) and parent.value is node):
            return False
        if isinstance(parent.ctx, ast.Store):
            return isinstance(parent, ast.Subscript)
        node = parent
    return False


def _is_rebound_in_vain(place: Place, statement: ast.Assign, name: str) -> bool:
    """It is the last mention of a loop's item, or of a parameter where nothing is returned."""
    owners = (ast.For, ast.While, ast.FunctionDef)
    owner = next(
        (each for each in ancestors_of(place, statement) if isinstance(each, owners)), None
    )
    if isinstance(owner, ast.For):
        is_given = any(mentions_of(owner.target, name))
    elif isinstance(owner, ast.FunctionDef):
        exits = (each for each in own_nodes(owner) if isinstance(each, ast.Return | ast.Yield))
        is_given = name in [each.arg for each in owner.args.args]
        is_given &= not (any(each.value for each in exits) or is_shared(place, owner, name))
    else:
        return False
    end = statement.end_lineno or 0, statement.end_col_offset or 0
    return is_given and not any((e.lineno, e.col_offset) > end for e in mentions_of(owner, name))


def _explain(op: Op, advice: str, recording: Recording) -> Finding:
    detail = f"gives {op.outputs[0]}, and leaves its input as it was"
    return Finding(
        KIND,
        f"the result of {naming.op_in_module(op)} is thrown away",
        evidence=(Evidence("dropped", op.place, detail, True, op.id),),
        fix=Fix(advice, op.place),
        severity="warning",
    )
