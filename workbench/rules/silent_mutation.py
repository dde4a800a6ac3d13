"""`silent-mutation`: a value kept for backward changed, and autograd did not notice.

Autograd compares version counters, not values. It misses a write through `.data`, NumPy, DLPack or
a second tensor over the same storage, a fused optimizer's step, an update of running
statistics, and in recent torch, DDP's buffer broadcast. It never checks a tensor that is stashed on
`ctx`, or packed by saved-tensor hooks. Backward then runs on the new values, and the gradients are
wrong.

The full level takes a digest of each kept value, and another when backward reads it. The cause is
the first write after which they differ. There is no finding if the values are as they were, if the
write went to another part of the memory, or if no gradient that was computed depends on them, as
with BatchNorm's running statistics in training.

After a line's first 8 backward passes, the digest waits until a call writes to that memory or
shares it. A write that no call shows, by C++, another thread or `to_dlpack`, is from then on looked
for in the first pass of each cell or trace, and in every 16th.

A write that torch never sees is narrowed to its line by looking at the memory after each of your
lines. That is done in the first steps for memory that NumPy or DLPack shares, and for any tensor
whose change went unexplained in an earlier step.
"""

from __future__ import annotations

from collections.abc import Iterator

from workbench.record import history, naming
from workbench.record.events import BROADCAST, Op, Recording
from workbench.record.findings import Evidence, Finding, Fix, Focus
from workbench.record.incidents import ChangedValue, Keeping, Victim
from workbench.rules.support import parameters, phrases, replicas, rewrites
from workbench.rules.support.rule import Rule

KIND = "silent-mutation"


def explain(recording: Recording, incident: ChangedValue) -> Finding:
    victim, writer = incident.victims[0], incident.writer
    node = victim.node
    name = naming.known_name(recording, victim.tensor, node.op.id + 1 if node.op else node.id)
    if name is None:
        operand = rewrites.operand_text(node.op, victim.tensor)
        name = f"`{operand}`" if operand else f"a {victim.tensor} tensor"
    spoils = [parent for each in incident.victims for parent in each.spoils]
    leaves = parameters.leaves_under(recording, spoils, since=incident.backward.id)
    kept = f"ctx.{victim.name}" if victim.keeping is Keeping.STASHED else str(victim.tensor)
    evidence = [
        Evidence(
            "saved", node.place, f"{node.name}{naming.in_module(node.op)}, {kept}", event=node.id
        )
    ]
    if writer is not None:
        by = f"{writer.optimizer}.step, " if writer.optimizer else ""
        detail = f"{by}{naming.op_name(writer)}{naming.in_module(writer)}"
        evidence.append(Evidence("changed", writer.place, detail, True, writer.id))
    elif incident.line is not None:
        evidence.append(Evidence("changed", incident.line, "by no call into torch", True))
    evidence.append(Evidence("read", incident.backward.place, "with the new values"))
    notes = (
        [f"It spoiled the gradient of {parameters.names_of(recording, leaves)}."] if leaves else []
    )
    return Finding(
        KIND,
        f"{name} changed after the forward pass saved it, so gradients are wrong",
        evidence=tuple(evidence),
        node=node,
        fix=_fix(recording, victim, writer),
        notes=(*notes, *_why_unnoticed(recording, victim, incident)),
        certain=writer is not None or incident.line is not None,
        focus=Focus(victim.tensor),
    )


def _why_unnoticed(recording: Recording, victim: Victim, incident: ChangedValue) -> Iterator[str]:
    writer = incident.writer
    if writer is None and incident.line is None:
        yield (
            "No recorded call wrote to it. Run the step again in this cell or script, with no "
            "debugger attached, and it is watched line by line."
        )
    elif victim.keeping is Keeping.STASHED:
        yield "Autograd checks only what `ctx.save_for_backward` was given."
    elif victim.keeping is Keeping.PACKED:
        yield "Saved-tensor hooks turn off autograd's version check."
    elif writer is None:
        yield "The write came from outside torch, so no version counter moved."
    elif writer.name == BROADCAST:
        yield "DDP hides this write from the version counter."
    elif writer.name.startswith("_fused_"):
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


def _fix(recording: Recording, victim: Victim, writer: Op | None) -> Fix:
    node = victim.node
    if writer and writer.name == BROADCAST:
        return replicas.broadcast_fix(writer, rewrites.with_a_copy_saved(node.op, victim.tensor))
    if writer and (writer.optimizer or naming.parameter_name(recording, victim.tensor)):
        return Fix(
            "Move the write after the last backward call, or redo the forward pass after it.",
            writer.place,
        )
    rewrite = rewrites.with_a_copy_saved(node.op, victim.tensor)
    apart = (
        f"Keep the write away from it with a `.clone()` {phrases.at(node.place)}"
        if rewrite
        else "Write to other memory, such as a copy"
    )
    advice = f"{apart}, or move the write after the backward call."
    if victim.keeping is Keeping.STASHED:
        advice += " With `ctx.save_for_backward`, such a write raises."
    return Fix(advice, writer.place if writer and not rewrite else node.place, rewrite)


RULE = Rule(KIND, explain, about=ChangedValue)
