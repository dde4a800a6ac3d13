"""`detached-graph`: what the program takes for a parameter is a result computed from one.

`nn.Parameter(x).to(device)` and `torch.randn(3, requires_grad=True) * 0.01` make a leaf and drop
it, as does `w = w - rate * w.grad`. The gradient goes to that leaf, which nothing can reach. The
cause is that line. It is noticed when backward comes through it, when its `.grad` is read, or when
an optimizer refuses it.

The `.grad` of any other non-leaf, such as an activation, is `None` too. Reading it after a backward
pass is a warning, whether the `None` then raises, is printed or is skipped. A line that also reads
the gradients of leaves draws none, unless it needs them all. Nor does one that only clears a
gradient, or a library that probes for one.
"""

from __future__ import annotations

import ast
from collections.abc import Hashable
from dataclasses import replace
from functools import partial

from workbench.analysis import expressions, history, naming, op_facts
from workbench.analysis.edits import rewrites, updates
from workbench.analysis.grad_reads import GradUse, use_at
from workbench.analysis.paths import reachable_from
from workbench.analysis.syntax import assigned_to, callee_of, expression_at, last_name, mentions_of
from workbench.checks.check import Breadth, Check, on
from workbench.common.backoff import Backoff
from workbench.record.failures import Failure
from workbench.record.findings import Evidence, Finding, Fix, Rewrite
from workbench.record.frames import Event
from workbench.record.graph import Backward, Node
from workbench.record.ops import Op
from workbench.record.readings import CellEnd, NonLeafGradRead, ParameterUsed
from workbench.record.recording import Recording

KIND = "detached-graph"
_MAKERS = ("Parameter", "requires_grad_", "Variable")
_READS_JUDGED = 3
_NOTICED = {
    "backward": ("backward", "sends the gradient to the dropped leaf"),
    "grad": ("read", "`.grad` is None"),
    "optimizer": ("refused", "an optimizer takes only leaves"),
}


class LostLeaf(Check):
    kind, breadth = KIND, Breadth.SEEN_COMING

    def start(self) -> None:
        self._inline: list[Op] = []
        self._due, self._reads = Backoff(_READS_JUDGED, then="never"), list[NonLeafGradRead]()
        self._last_read: NonLeafGradRead | None = None

    @on(ParameterUsed)
    def on_parameter_used(self, row: ParameterUsed) -> None:
        # Elsewhere than in a constructor, a plain leaf is mostly an input that need not train.
        is_kept = bool(row.op.stack) and row.op.stack[-1].function.endswith("__init__")
        if _makes_inline(row.op, _MAKERS if is_kept else ("Parameter",)):
            self._inline.append(row.op)

    @on(Backward)
    def on_backward(self, backward: Backward) -> None:
        self._judge_reads()
        while self._inline and backward.finished and not backward.is_nested:
            self._report(self._inline.pop(0), backward, "backward")

    @on(NonLeafGradRead)
    def on_grad_read(self, row: NonLeafGradRead) -> None:
        self._last_read, key = row, self._key_of(row)
        # Reads before the first pass must not use up the line's turns.
        if not self.findings.report(key, None) and self._due.is_due((key, not self.log.backwards)):
            self._reads.append(row)

    @on(CellEnd)
    def on_cell_end(self, _end: CellEnd) -> None:
        self._judge_reads()
        self._due.clear()

    def _judge_reads(self) -> None:
        """Not at once, since the same line may go on to read the gradients of leaves."""
        reads, self._reads = self._reads, []
        for row in reads:
            if use_at(row.read.stack[-1]) is not GradUse.HARMLESS:
                since = row.node.op_id or row.node.id
                self.findings.report(self._key_of(row), partial(_explain_read, row), since, True)

    def _key_of(self, row: NonLeafGradRead) -> Hashable:
        return self, row.read.user_frame, row.node.op and row.node.op.user_frame

    def _report(self, op: Op, noticed: Event, how: str) -> None:
        self.findings.report((self, op.user_frame), partial(_explain, op, noticed, how))

    def explain_failure(self, recording: Recording, failure: Failure) -> Finding | None:
        refusal, row = failure.op, self._last_read
        # A torch function that is given the None refuses it, before any other call.
        is_refused = "NoneType" in failure.message and not failure.is_bare
        if row and is_refused and not self.log.ops_since(row.id):
            finding = _explain_read(row, recording)
            return finding and replace(finding, severity="error")
        for tensor in refusal.inputs if refusal and refusal.name == "add_param_group" else ():
            if refusal and (made := history.producer(recording, tensor, refusal.id)):
                return _explain(made.op, refusal, "optimizer", recording)
        return None


def _explain(op: Op, noticed: Event, how: str, recording: Recording) -> Finding | None:
    if isinstance(noticed, Backward):
        reached = (recording.nodes.get(key) for key in reachable_from(recording, noticed.roots))
        leaves = [leaf for own in reached if own and own.op_id == op.id for leaf in own.leaves]
        # A module's weight is not dropped, and nor is its memory if a new leaf has that.
        is_dropped = any(not naming.parameter_name(recording, leaf.outputs[0]) for leaf in leaves)
        if noticed.is_partial or not is_dropped:
            return None
    name = naming.tensor_name(recording, op.outputs[0], op.id + 1)
    label, detail = _NOTICED[how]
    return Finding(
        KIND,
        f"{name} is computed from a leaf and is not one, so it has no `.grad` and cannot train",
        evidence=(
            Evidence("made", op.place, f"{naming.op_name(op)} gives a new tensor", True, op.id),
            Evidence(label, noticed.place, detail.replace("`", "")),
        ),
        fix=Fix(
            "Convert or scale the values first, and make the leaf last. To update a "
            "leaf, write to it in place under `no_grad`, or take `.detach().requires_grad_()` of "
            "the new values.",
            op.place,
            _inside_out(op) or updates.as_new_leaves(recording, op),
        ),
        severity="error" if how == "optimizer" else "warning",
    )


def _explain_read(row: NonLeafGradRead, recording: Recording) -> Finding | None:
    read, op, use = row.read, row.node.op, use_at(row.read.stack[-1])
    if op is None or use is GradUse.HARMLESS:
        return None
    leaves_read = (each.user_frame for each in recording.grad_events if each.action == "read")
    if use is not GradUse.REQUIRED and read.user_frame in leaves_read:
        return None
    if _makes_inline(op, _MAKERS) or _rebinds_a_leaf(op, row.node):
        return _explain(op, read, "grad", recording)
    if use is GradUse.TESTED:
        return None
    if any(last_name(node) == "grad" for node in ast.walk(expression_at(op.place) or ast.Pass())):
        return _explain(op, read, "grad", recording)
    passes = [each for each in history.finished_passes(recording, read.id) if not each.is_partial]
    roots = [root for each in passes if each.id > op.id for root in each.roots]
    name = naming.tensor_name(recording, op.outputs[0], op.id + 1)
    if row.node.id in reachable_from(recording, roots):
        advice = "call `retain_grad()` on it before the backward call."
    elif use is GradUse.REQUIRED or (row.node.leaves and op_facts.SELECTS[op.name]):
        advice = "read the `.grad` of its leaf, since no backward pass has gone through this."
    else:
        return None
    # An activation is as it should be, whereas a function of one leaf may be taken for a leaf.
    is_adjusted = any(f[op.name] for f in (op_facts.CONVERTS, op_facts.CLAMPS, op_facts.SCALES))
    is_activation = op.module is not None or len(set(row.node.parents) - {0}) > 1
    is_misread = is_activation or not (row.node.leaves or is_adjusted)
    if not is_misread:
        advice = (
            "If nothing that it is computed from needs a gradient, make it a leaf with "
            f"`.detach().requires_grad_()`. Otherwise, {advice}"
        )
    return Finding(
        KIND,
        f"{name} is not a leaf, so its `.grad` is None",
        evidence=(
            Evidence("made", op.place, f"by {naming.op_in_module(op)}", not is_misread, op.id),
            Evidence("read", read.place, ".grad is None", is_misread),
        ),
        fix=Fix(advice[0].upper() + advice[1:], op.place),
        severity="warning",
    )


def _makes_inline(op: Op, makers: tuple[str, ...]) -> bool:
    """Whether the op's own expression makes a leaf, which then has no name."""
    expression = expression_at(op.stack[-1]) if op.stack else None
    inner = [node for node in ast.walk(expression) if node is not expression] if expression else []
    if any(isinstance(node, ast.NamedExpr) for node in inner):
        return False
    return any(
        isinstance(node, ast.Call)
        and (
            callee_of(node) in makers
            or ("requires_grad_" in makers and any(k.arg == "requires_grad" for k in node.keywords))
        )
        for node in inner
    )


def _rebinds_a_leaf(op: Op, node: Node) -> bool:
    """The result takes the name of a leaf that it was computed from: `w = w - rate * w.grad`."""
    if not (op.stack and (place := op.stack[-1]).is_user and node.leaves):
        return False
    name, expression = assigned_to(place), expression_at(place)
    if not (name and expression and any(mentions_of(expression, name))):
        return False
    # In `x = x @ w`, the leaf is another operand.
    positions = (i for leaf in node.leaves for i in expressions.positions_of(op, leaf.outputs[0]))
    operands = (expressions.operand_at(op, expression, position) for position in positions)
    return len(op.inputs) == 1 or any(last_name(operand) == name for operand in operands)


def _inside_out(op: Op) -> Rewrite | None:
    """`Parameter(x).to(d)` to `Parameter(x.to(d))`."""
    place, call = expressions.expression_of(op) or (None, None)
    if place is None or not (isinstance(call, ast.Call) and isinstance(call.func, ast.Attribute)):
        return None
    inner = call.func.value
    if not (isinstance(inner, ast.Call) and ast.unparse(inner.func).endswith("Parameter")):
        return None
    # Of `exp`, say, it may be the argument that is meant to train.
    if len(inner.args) != 1 or inner.keywords or not op_facts.CONVERTS[op.name]:
        return None
    converted = ast.Call(ast.Attribute(inner.args[0], call.func.attr), call.args, call.keywords)
    return rewrites.replacing(place, call, ast.unparse(ast.Call(inner.func, [converted], [])))
