"""`memory-leak`: one holder gains tensor memory with every step.

It gives the bytes per step, the line that made the tensors and the chain that holds them. The cause
is the statement that keeps them, where the source shows just one, and else the line that made them.
This is a warning, at both levels, and comes when the cell or the program ends.

| The holder | Is told by |
|---|---|
| a kept graph | a chain through `grad_fn`, to tensors that are saved for backward |
| a hook | a hook that stores what it sees, or hooks that are themselves registered at every step |
| a reference cycle | objects that nothing leads to, and that wait for Python's collector |
| an owner outside torch | a NumPy array, a DLPack capsule or its consumer |
| the notebook | `Out[7]`, `_`, or the frames of the last traceback |
| a small view | a slice that keeps a storage at least four times its size |
| a small result | a loss such as `mse_loss`, whose storage is as large as its input |

[Memory](../memory.md#leaks) says how much growth it takes, and what does not count.
"""

from __future__ import annotations

import ast
import re
from collections.abc import Iterable
from functools import partial
from typing import NamedTuple

from workbench.analysis import naming
from workbench.analysis.containers import Container, has_text_key
from workbench.analysis.edits import detaching
from workbench.analysis.op_facts import EXPORTS
from workbench.analysis.syntax import (
    callee_of,
    last_name,
    nodes_in,
    parent_of,
    place_of,
    scope_around,
)
from workbench.checks.check import Check, on
from workbench.common.sizes import bytes_text
from workbench.record.findings import Evidence, Finding, Fix
from workbench.record.frames import Event
from workbench.record.ops import Op
from workbench.record.owners import Access, MemoryGrowth, ModuleHook, OwnerKind, chain_text
from workbench.record.readings import InferenceEntered
from workbench.record.recording import Recording
from workbench.record.source import Place

KIND = "memory-leak"
_USES_READ = 32
_READS_WHOLE = re.compile(
    r"cat|concat(enate)?|[vhd]?stack|(as)?array|tensor|pad_sequence|save\w*|dumps?|sample|choices?"
    r"|sum|mean|zip|enumerate|DataFrame|\w*Dataset|DataLoader"
)


class _Wording(NamedTuple):
    owner: str
    fix: str
    notes: tuple[str, ...] = ()


class MemoryLeak(Check):
    """What holds memory is known only to the live heap, so `workbench/memory` writes this row."""

    kind = KIND

    @on(MemoryGrowth)
    def on_growth(self, growth: MemoryGrowth) -> None:
        self.findings.report((self, growth.id), partial(_explain, growth))


def _explain(growth: MemoryGrowth, recording: Recording) -> Finding | None:
    uses = _uses(recording, growth)
    head = growth.head.op if growth.head else None
    places = [place for op in (growth.made, *uses, *filter(None, [head])) for place in op.stack]
    places += [*growth.methods, *(hook.definition for hook in growth.hooks)]
    container = Container(growth.chain, places)
    is_collection = growth.owner_kind in (OwnerKind.VARIABLE, OwnerKind.EXTERNAL, OwnerKind.UNKNOWN)
    if container.is_capped() or (is_collection and not growth.viewed and _is_read_whole(container)):
        return None

    kept = _keeping_line(growth, container, places)
    if is_collection and kept is None and not (growth.is_in_training or growth.viewed):
        return None  # A library is collecting results, such as each generated token's scores.
    hook = (
        _hook_around(container, kept, growth.hooks)
        if kept and growth.owner_kind is not OwnerKind.HOOK
        else None
    )
    export = next((op for op in uses if EXPORTS[op.name]), None)
    wording = _wording(growth, hook, export)
    if growth.owner_kind is OwnerKind.GRAPH and _misses_no_grad(recording, growth):
        wording = wording._replace(
            fix="Enter `torch.no_grad()` inside the function that this thread runs. If a backward "
            "call needs these graphs, `.detach()` what outlives its step instead.",
            notes=(*wording.notes, "Another thread turned gradients off, which holds only there."),
        )
    kept = kept or (head.place if head else None)
    if _is_through_a_gradient(growth):
        passes = reversed(list(recording.backwards.values()))
        kept = next((backward.place for backward in passes if backward.create_graph), kept)
    made = growth.made
    is_one_line = kept is None or (made.place is not None and str(kept) == str(made.place))
    evidence = [_made(growth, is_cause=is_one_line)]
    if export and growth.owner_kind is not OwnerKind.GRAPH and str(export.place) != str(kept):
        evidence.append(Evidence("shared", export.place, naming.op_name(export), event=export.id))
    if not is_one_line:
        event = growth.head.id if growth.head else None
        evidence.append(Evidence("kept", kept, f"in {hook}" if hook else "", True, event))
    evidence.append(Evidence("held by", None, _chain(growth)))
    where = "" if growth.tensor.device == "cpu" else f" on {growth.tensor.device}"
    step = "cell" if growth.owner_kind is OwnerKind.NOTEBOOK else "step"
    return Finding(
        KIND,
        f"memory{where} grows by {bytes_text(growth.bytes_per_iteration)} a {step}, "
        f"held by {wording.owner}",
        evidence=tuple(evidence),
        fix=Fix(
            wording.fix, kept or made.place, detaching.in_a_total(recording, head, is_spent=False)
        ),
        notes=(
            f"It had come to {bytes_text(growth.nbytes)} in {growth.iterations} {step}s.",
            *wording.notes,
        ),
        severity="warning",
        certain=growth.owner_kind is not OwnerKind.UNKNOWN
        and (growth.was_made or kept is not None),
    )


def _misses_no_grad(recording: Recording, growth: MemoryGrowth) -> bool:
    thread = growth.made.frame.thread
    has_trained = any(each.id > growth.made.id for each in recording.backwards.values())
    entries = [row.call for row in recording.readings if isinstance(row, InferenceEntered)]
    others = (
        each for each in (*recording.grad_switches.values(), *entries) if not each.frame.thread
    )
    return bool(thread) and not has_trained and any(map(_is_the_users, others))


def _is_the_users(switch: Event) -> bool:
    """Torch turns gradients off for its own ends, as when it initialises a layer."""
    return bool(switch.stack) and switch.stack[-1].package != "torch"


def _uses(recording: Recording, growth: MemoryGrowth) -> list[Op]:
    return [
        recording.ops[i] for i in recording.consumers.get(growth.tensor.storage, ())[:_USES_READ]
    ]


def _keeping_line(growth: MemoryGrowth, container: Container, places: list[Place]) -> Place | None:
    if growth.owner_kind is OwnerKind.CYCLE:
        return _assigned_at(
            (link.text for link in growth.cycle if link.access is Access.ATTRIBUTE), places
        )
    return None if growth.owner_kind is OwnerKind.NOTEBOOK else container.filled_at()


def _is_through_a_gradient(growth: MemoryGrowth) -> bool:
    return ".grad -> grad_fn" in chain_text(growth.chain)


def _made(growth: MemoryGrowth, is_cause: bool) -> Evidence:
    op = growth.made
    tensor = next((t for t in op.outputs if t.storage == growth.tensor.storage), growth.tensor)
    detail = f"{naming.op_in_module(op)}, {tensor}"
    return Evidence("made" if growth.was_made else "first used", op.place, detail, is_cause, op.id)


def _chain(growth: MemoryGrowth) -> str:
    text = chain_text(growth.chain)
    if text.endswith("grad_fn"):
        return f"{text} -> {growth.saved_count:,} saved tensor{'s' * (growth.saved_count != 1)}"
    return text


def _wording(growth: MemoryGrowth, hook: str | None, export: Op | None) -> _Wording:
    owner_kind = growth.owner_kind
    if owner_kind is OwnerKind.NOTEBOOK:
        return _Wording(
            "the notebook's own history",
            "Assign a cell's last value to a variable, or end its line with `;`. `%reset -f out` "
            "lets go of the outputs so far.",
        )
    if owner_kind is OwnerKind.CYCLE:
        return _in_a_cycle(growth)
    if owner_kind is OwnerKind.HOOK:
        return _Wording(
            "hooks that pile up",
            "Register the hook once, or keep its handle and call `remove()` on it after the step.",
        )
    if owner_kind is OwnerKind.GRAPH:
        return _in_a_graph(growth, hook)
    whole = bytes_text(growth.tensor.storage_nbytes)
    if growth.viewed and _makes_a_far_larger_storage(growth.made):
        return _Wording(
            "results whose storage is far larger than they are",
            "Keep `.item()` or `.detach().clone()` of it.",
            (
                f"{naming.op_name(growth.made)} returns {bytes_text(growth.viewed)} in a storage "
                f"of {whole}, which `.detach()` alone would share.",
            ),
        )
    if growth.viewed:
        return _Wording(
            "small views of large tensors",
            "Keep a `.clone()` of the view.",
            (f"A view of {bytes_text(growth.viewed)} keeps all {whole} of its base alive.",),
        )
    if owner_kind is OwnerKind.EXTERNAL or (owner_kind is OwnerKind.UNKNOWN and export):
        by_numpy = "NumPy" in chain_text(growth.chain) or (export and export.name != "__dlpack__")
        return _Wording(
            f"an owner outside torch, through {'NumPy' if by_numpy else 'DLPack'}",
            "Let go of what shares the tensor's memory, or keep a summary in its place.",
            ("Torch frees the memory only when its last consumer has gone.",),
        )
    if owner_kind is OwnerKind.UNKNOWN:
        return _Wording(
            "something that Python cannot see",
            "Look at what the tensor is handed to: a C++ extension, or a consumer of `to_dlpack`.",
        )
    return _Wording(
        hook or "a collection that only grows",
        "Drop the old entries, or keep a summary of each: a number, say.",
        ("No later call into torch read the old entries.",),
    )


def _makes_a_far_larger_storage(op: Op | None) -> bool:
    made = [each for each in op.outputs if each.storage in op.new_storages] if op else []
    return bool(made) and all(4 * each.nbytes <= each.storage_nbytes for each in made)


def _in_a_cycle(growth: MemoryGrowth) -> _Wording:
    start = growth.chain[0].text
    notes = [f"The cycle is `{start}{chain_text(growth.cycle)}`."] if growth.cycle else []
    notes.append(
        "The collector counts objects and not bytes, so it is in no hurry."
        if growth.gc_enabled
        else "The collector is off, so nothing will free them."
    )
    return _Wording(
        "reference cycles that wait for the collector",
        "Break the cycle, or call `gc.collect()` every few steps.",
        tuple(notes),
    )


def _in_a_graph(growth: MemoryGrowth, hook: str | None) -> _Wording:
    owner = f"graphs that {hook} keeps" if hook else "graphs that are kept"
    if _is_through_a_gradient(growth):
        return _Wording(
            owner,
            "Take such gradients with `torch.autograd.grad`, or set `.grad` to `None` after use.",
            ("Under `create_graph`, a `.grad` has a graph, which each later pass adds to.",),
        )
    needs_a_copy = _makes_a_far_larger_storage(growth.head.op if growth.head else None)
    detach = "`.detach().clone()`" if needs_a_copy else "`.detach()`"
    if growth.has_run:
        return _Wording(
            owner,
            f"{detach} what outlives its step. Then see whether backward still has to keep its "
            "graph.",
            ("Backward has been through them, with `retain_graph` or `create_graph`.",),
        )
    return _Wording(
        owner,
        f"Keep `.item()` or {detach} of it. If it has yet to go through backward, call that "
        "first, in each step; if no backward needs it, compute it under `torch.no_grad()`.",
        (
            "A graph keeps its leaves, with their gradients, and all that is set on a `ctx`."
            if growth.has_run is None
            else "No backward call has been through them. If one is yet to come, this is no leak.",
        ),
    )


def _is_read_whole(container: Container) -> bool:
    for mention in container.mentions:
        node, parent = mention.node, mention.parent
        if isinstance(node, ast.Subscript) and not has_text_key(node):
            continue
        if isinstance(parent, ast.Call) and last_name(parent.func) in ("list", "tuple"):
            node, parent = parent, parent_of(mention.near, parent)
        if isinstance(parent, (ast.For, ast.comprehension)) and parent.iter is node:
            return True
        is_argument = isinstance(parent, ast.Call) and parent.func is not node
        if is_argument and _READS_WHOLE.fullmatch(callee_of(parent)):
            return True
    return False


def _hook_around(container: Container, place: Place, hooks: Iterable[ModuleHook]) -> str | None:
    """What to call the hook that a statement is in, if it is in one."""
    statement = next((n for n in nodes_in(place) if getattr(n, "lineno", 0) == place.line), None)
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
    for near, call in container.registrations():
        names = {last_name(node) for argument in call.args for node in ast.walk(argument)}
        is_inline = (near.file, call.lineno) == (place.file, place.line)
        if is_inline or getattr(function, "name", None) in names:
            return "a hook"
    return None


def _assigned_at(attributes: Iterable[str], places: Iterable[Place]) -> Place | None:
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
