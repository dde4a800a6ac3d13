"""`silent-mutation`: a value kept for backward changed, and autograd did not notice.

Autograd compares version counters, not values. It misses a write through `.data`, NumPy, DLPack or
a second tensor over the same storage, a fused optimizer's step, an update of running
statistics, and in recent torch, DDP's buffer broadcast. It never checks a tensor that is stashed on
`ctx`, or packed by saved-tensor hooks. Backward then runs on the new values, and the gradients are
wrong.

A step that is watched closely takes a digest of each kept value, and another when backward reads
it. The cause is the first write after which they differ. There is no finding if the values are as
they were, if the write went to another part of the memory, or if no gradient that was computed
depends on them, as with BatchNorm's running statistics in training.

After a line's first 8 backward passes, the digest waits until a call writes to that memory or
shares it. A write that no call shows, by C++, another thread or `to_dlpack`, is from then on looked
for in the first pass of each cell, trace or spot check, and in every 16th.

In the other steps of the light level, the digest is taken just before a write through `.data`, by a
fused optimizer, or to what a Function may keep on `ctx`. A line whose write has reached a saved
tensor is checked in every step, so a clamp that first changes a weight at step 5,000 is found. Any
other line is checked in its first two steps, and then ever more rarely.

A write that torch never sees is narrowed to its line by looking at the memory after each of your
lines. That is done in the first steps for memory that NumPy or DLPack shares, and for any tensor
whose change went unexplained in an earlier step.
"""

from __future__ import annotations

import ast
from collections import defaultdict
from collections.abc import Hashable, Iterator
from functools import partial

from workbench.analysis import expressions, history, naming
from workbench.analysis.custom_backward import is_read_by
from workbench.analysis.edits import copies, ordering
from workbench.analysis.edits.aliases import Aliases
from workbench.analysis.paths import leaves_under
from workbench.checks.check import Check, on
from workbench.checks.support import phrases, remedies
from workbench.record.findings import Evidence, Finding, Fix, Focus
from workbench.record.graph import Backward
from workbench.record.ops import BROADCAST, Op
from workbench.record.readings import ChangedTensor, SavedBy
from workbench.record.recording import Recording
from workbench.record.tensors import TensorState

KIND = "silent-mutation"
_CHANGES_EXPLAINED = 64


class SilentMutation(Check):
    kind = KIND

    def start(self) -> None:
        self._by_writer: dict[Hashable, list[ChangedTensor]] = defaultdict(list)

    @on(ChangedTensor)
    def on_change(self, row: ChangedTensor) -> None:
        if row.is_custom and row.node.run:
            ops = (op for op in self.log.ops_since(row.node.run.id) if op.id < row.id)
            if not is_read_by(ops, row.now):
                return
        writer = row.writer.user_frame if row.writer else row.line
        self._by_writer[writer or _saved_at(row)].append(row)

    @on(Backward)
    def on_backward(self, backward: Backward) -> None:
        if not (self._by_writer and backward.finished):
            return
        by_writer, self._by_writer = self._by_writer, defaultdict(list)
        for writer, changes in by_writer.items():
            # An earlier pass may have seen the change without learning who made it.
            for saved_at in set(map(_saved_at, changes)) - {writer}:
                self.findings.withdraw((self, saved_at))
            explain = partial(_explain, backward, changes[:_CHANGES_EXPLAINED])
            self.findings.report((self, writer), explain)


def _saved_at(row: ChangedTensor) -> Hashable:
    return row.node.op and row.node.op.user_frame, row.name


def _explain(backward: Backward, changes: list[ChangedTensor], recording: Recording) -> Finding:
    change, writer = changes[0], changes[0].writer
    node = change.node
    name = naming.known_name(recording, change.tensor, node.op.id + 1 if node.op else node.id)
    if name is None:
        operand = _operand_text(node.op, change.tensor)
        name = f"`{operand}`" if operand else f"a {change.tensor} tensor"
    receivers = [parent for each in changes for parent in each.sent_to]
    leaves = leaves_under(recording, receivers, since=backward.id)
    kept = f"ctx.{change.name}" if change.saved_by is SavedBy.CTX_ATTRIBUTE else str(change.tensor)
    evidence = [
        Evidence("saved", node.place, f"{naming.node_in_module(node)}, {kept}", event=node.id)
    ]
    if writer is not None:
        detail = phrases.writer_text(writer)
        evidence.append(Evidence("changed", writer.place, detail, True, writer.id))
    elif change.line is not None:
        evidence.append(Evidence("changed", change.line, "by no call into torch", True))
    evidence.append(Evidence("read", backward.place, "with the new values"))
    notes = [f"It spoiled the gradient of {phrases.names_of(recording, leaves)}."] if leaves else []
    return Finding(
        KIND,
        f"{name} changed after the forward pass saved it, so gradients are wrong",
        evidence=tuple(evidence),
        node=node,
        fix=_fix(recording, backward, changes),
        notes=(*notes, *_why_unnoticed(recording, change)),
        certain=writer is not None or change.line is not None,
        focus=Focus(change.tensor),
    )


def _operand_text(op: Op | None, tensor: TensorState) -> str | None:
    found = expressions.expression_of(op)
    positions = expressions.positions_of(op, tensor) if op and expressions.is_one_layer(op) else []
    operand = (
        expressions.operand_at(op, found.node, positions[0]) if op and found and positions else None
    )
    return ast.unparse(operand) if isinstance(operand, (ast.Name, ast.Attribute)) else None


def _why_unnoticed(recording: Recording, change: ChangedTensor) -> Iterator[str]:
    writer = change.writer
    if writer is None and change.line is None:
        yield (
            "No recorded call wrote to it. Run the step again in this cell or script, with no "
            "debugger attached, and it is watched line by line."
        )
    elif change.saved_by is SavedBy.CTX_ATTRIBUTE:
        yield "Autograd checks only what `ctx.save_for_backward` was given."
    elif change.saved_by is SavedBy.HOOKS:
        yield "Saved-tensor hooks turn off autograd's version check."
    elif writer is None:
        yield "The write came from outside torch, so no version counter moved."
    elif writer.name == BROADCAST:
        yield "DDP hides this write from the version counter."
    elif writer.is_a_fused_update:
        yield "A fused optimizer moves no version counter."
    elif writer.name.endswith("_norm"):
        yield "Running statistics are updated without moving their version counter."
    elif writer.name == "set_data" or any(
        history.counter_of(recording, tensor, writer.id) for tensor in writer.inputs[:1]
    ):
        yield "The write went through `.data`, which has a version counter of its own."
    else:
        yield (
            "The write went through another tensor over the same memory, with its own "
            "version counter."
        )


def _fix(recording: Recording, backward: Backward, changes: list[ChangedTensor]) -> Fix:
    change, writer = changes[0], changes[0].writer
    node, tensor, aliases = change.node, change.tensor, Aliases(recording)
    if writer and ordering.is_a_step(recording, node, writer, tensor):
        return remedies.around_a_step(recording, node, writer, backward)
    known = [(each.node.op, each.tensor) for each in changes if each.node.op]
    savers = copies.savers_of(aliases, known, writer) if known else []
    cloning = copies.cloning(aliases, savers, writer)
    if writer and writer.name == BROADCAST:
        return remedies.for_a_broadcast(writer, cloning)

    if cloning:
        ways = [cloning.message]
    elif change.saved_by is SavedBy.CTX_ATTRIBUTE:
        ways = [f"keep a `.clone()` of it as `ctx.{change.name}`"]
    elif change.saved_by is SavedBy.HOOKS:
        ways = ["have the pack hook keep a `.clone()` of it"]
    elif savers:
        ways = [copies.saving_copies(savers)]
    else:
        ways = [f"run the forward pass under {copies.SAVE_COPIES}"]
    if writer and ordering.can_wait(recording, writer, backward):
        ways.append("move the write after the backward call")
    advice = phrases.either(ways)
    if change.saved_by is SavedBy.CTX_ATTRIBUTE:
        advice += " With `ctx.save_for_backward`, such a write raises."
    return Fix(advice, node.place, cloning.rewrite if cloning else None)
