"""`discarded-result`: a line of the training loop computes a new tensor, and throws it away.

| The line | Changes nothing, since |
|---|---|
| `p.data.clamp(-c, c)`, `h.masked_fill(mask, 0)` or `F.relu(h)` | none of them works in place |
| `+ 0.1 * penalty`, under the line that it should continue | it is a statement of its own |
| `x[mask] == 0` | it only compares |
| `p = 0.9 * p + 0.1 * q`, where a loop over the weights gives `p` | it only rebinds the name |
| `model.state_dict()[key] = value` | that dictionary is made anew at each call |

The cause is that line. This is a warning, if the line has run in each of the last two steps.

These draw none: a conversion, a view, a reduction or a whole model whose result is dropped, as for
a warm-up or to wait for a device; a result that a hook has used; and a library's own lines.
"""

from __future__ import annotations

import ast
from collections.abc import Hashable, Iterator, Sequence
from functools import partial

from workbench.analysis import expressions, naming, op_facts
from workbench.analysis.steps import StepLooks
from workbench.analysis.syntax import ancestors_of, callee_of, mentions_of, parent_of
from workbench.checks.check import Check, on
from workbench.record.findings import Evidence, Finding, Fix
from workbench.record.ops import Op
from workbench.record.readings import CellStart
from workbench.record.recording import Recording
from workbench.record.source import Place
from workbench.record.training import Step

KIND = "discarded-result"
_IN_PLACE = "give the result to its `copy_`, under `torch.no_grad()`"


class DiscardedResult(Check):
    kind = KIND

    def start(self) -> None:
        self._looks = StepLooks(self.log)
        self._searched = 0
        self._judged: set[Hashable] = set()

    @on(CellStart)
    def on_cell_start(self, _row: CellStart) -> None:
        self.start()

    @on(Step)
    def on_step(self, step: Step) -> None:
        steps, is_due = self._looks.add(step)
        # Several optimizers can step after one pass.
        if not is_due or self._searched == self.log.backwards[-1].id:
            return
        self._searched = self.log.backwards[-1].id
        for op in _unread_in_both(self.log.ops_since(steps[0]), steps[1]):
            if op.user_frame not in self._judged:
                self._judged.add(op.user_frame)
                if advice := _advice(op):
                    explain = partial(_explain, op, advice)
                    self.findings.report((self, op.user_frame), explain, steps[0])


def _unread_in_both(ops: Sequence[Op], middle: int) -> Iterator[Op]:
    """A call for each expression that ran in both steps, and none of whose results a call took."""
    candidates = [op for op in ops if op_facts.CHANGES_VALUES[op.name] and op.outputs]
    taken = {tensor.storage for op in ops for tensor in op.inputs} if candidates else set()

    def is_unread(op: Op) -> bool:
        """`+x` gives `x` itself, so what is read later says nothing of that call."""
        return op.name == "positive" or op.outputs[0].storage not in taken

    unread = {op.user_frame: op for op in candidates if is_unread(op)}
    runs: dict[Hashable, list[Op]] = {key: [] for key in unread}
    for op in candidates if unread else ():
        if op.user_frame in runs and op.name == unread[op.user_frame].name:
            runs[op.user_frame].append(op)
    for own in runs.values():
        if all(map(is_unread, own)) and own[0].id < middle < own[-1].id:
            yield own[-1]


def _advice(op: Op) -> str | None:
    """None unless the source shows that nothing can ever read the result."""
    found = expressions.expression_of(op) if expressions.is_one_layer(op) else None
    if found is None:
        return None
    place, node = found
    statement = parent_of(place, node)
    if isinstance(statement, ast.Expr):
        if isinstance(node, ast.Compare):
            return "If it is meant to assign, write `=` in place of `==`."
        if place.source.startswith(("+", "-")):
            return "If it is meant to continue the line before, put brackets around the whole sum."
        return f"To change a weight or a gradient, {_IN_PLACE}. Otherwise, assign the result."
    if not (isinstance(statement, ast.Assign) and len(statement.targets) == 1):
        return None
    target = statement.targets[0]
    if isinstance(target, ast.Subscript) and callee_of(target.value) == "state_dict":
        return f"That dictionary is made anew at each call. To change a weight, {_IN_PLACE}."
    if isinstance(target, ast.Name) and _ends_its_turn(place, statement, target.id):
        return f"This only rebinds `{target.id}`. To change the tensor that it named, {_IN_PLACE}."
    return None


def _ends_its_turn(place: Place, statement: ast.Assign, name: str) -> bool:
    """The name is that of a loop's item, and nothing in the rest of the loop mentions it."""
    around = ancestors_of(place, statement)
    loop = next((each for each in around if isinstance(each, ast.For | ast.While)), None)
    if not (isinstance(loop, ast.For) and any(mentions_of(loop.target, name))):
        return False
    end = statement.end_lineno or 0, statement.end_col_offset or 0
    return not any((each.lineno, each.col_offset) > end for each in mentions_of(loop, name))


def _explain(op: Op, advice: str, recording: Recording) -> Finding:
    detail = f"gives {op.outputs[0]}, and leaves its input as it was"
    return Finding(
        KIND,
        f"the result of {naming.op_in_module(op)} is thrown away",
        evidence=(Evidence("dropped", op.place, detail, True, op.id),),
        fix=Fix(advice, op.place),
        severity="warning",
    )
