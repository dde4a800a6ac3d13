"""Edits that give a `GradScaler` its calls. They go by the source, since no step has run yet."""

from __future__ import annotations

import ast

from workbench.analysis.edits import rewrites
from workbench.analysis.edits.blocks import statement_at
from workbench.analysis.edits.loop import call_of, with_its_guards
from workbench.analysis.syntax import block_around, callee_of, expression_at, nodes_in
from workbench.record.findings import Rewrite
from workbench.record.graph import Backward
from workbench.record.ops import Op
from workbench.record.recording import Recording
from workbench.record.source import Place
from workbench.record.training import Clip, Step


def _in_one_function(one: Place, other: Place) -> bool:
    return (one.code, one.function) == (other.code, other.function)


def _scaler_of(scaling: Op, place: Place) -> str | None:
    call = expression_at(scaling.place)
    if not (isinstance(call, ast.Call) and isinstance(call.func, ast.Attribute) and scaling.place):
        return None
    is_near = _in_one_function(scaling.place, place)
    return ast.unparse(call.func.value) if is_near and call.func.attr == "scale" else None


def _calls(node: ast.AST, *names: str) -> bool:
    return any(callee_of(each).startswith(names) for each in ast.walk(node))


def _given_to(statement: ast.AST, function: str) -> str | None:
    """The arguments, if the statement only calls that function."""
    text = ast.unparse(statement) if isinstance(statement, ast.Expr) else ""
    return text[len(function) + 1 : -1] if text.startswith(f"{function}(") else None


def unscaling_first(clip: Clip, scaling: Op, holders: int) -> Rewrite | None:
    """Before each clip of a block, unscale every optimizer that steps before the next pass."""
    place, inner = clip.place, statement_at(clip.place)
    if place is None or inner is None or not (scaler := _scaler_of(scaling, place)):
        return None
    block = block_around(place, with_its_guards(place, inner))
    parts: list[list[ast.stmt]] = [[]]
    for each in block:
        assert isinstance(each, ast.stmt)
        parts += [[]] * _calls(each, "backward")
        parts[-1].append(each)
    # A second `unscale_` raises, so there must be none out of sight.
    known = [each for each in block if _given_to(each, f"{scaler}.unscale_")]
    if len(known) != sum(callee_of(each) == "unscale_" for each in nodes_in(place)):
        return None
    splices = []
    for part in parts:
        first = next((each for each in part if _calls(each, "clip_grad", "clamp_")), None)
        if first is None:
            continue
        before, after = part[: part.index(first)], part[part.index(first) :]
        stepped = [name for each in after if (name := _given_to(each, f"{scaler}.step"))]
        done = {_given_to(each, f"{scaler}.unscale_") for each in before}
        if len(stepped) < max(holders, 1) or "," in "".join(stepped) or _calls(first, "backward"):
            return None
        splices += [rewrites.cut(place, each)[0] for each in after if each in known]
        lines = [f"{scaler}.unscale_({name})" for name in stepped if name not in done]
        splices += [rewrites.beside(place, first, "\n".join(lines))] if lines else []
    effect = "applies the limit to the true gradients, so steps get larger"
    return rewrites.saying(rewrites.splicing(place, splices), effect)


def scaling_the_loss(backward: Backward, step: Step) -> Rewrite | None:
    """`scaler.scale(loss).backward()`, if the same function calls `scaler.step`."""
    found, stepped = call_of(backward, "backward"), call_of(step, "step")
    if not (found and stepped):
        return None
    (place, _, call), (there, _, other) = found, stepped
    loss, scaler = getattr(call.func, "value", None), getattr(other.func, "value", None)
    if not (loss and scaler and other.args and _in_one_function(place, there)) or call.args:
        return None
    text = f"{ast.unparse(scaler)}.scale({rewrites.text_of(place, loss)})"
    effect = "gives this loss its true gradients, so they count for far more"
    return rewrites.saying(rewrites.replacing(place, loss, text), effect)


def stepping_through_it(recording: Recording, step: Step, scaling: Op) -> Rewrite | None:
    """`scaler.step(optimizer)` for each plain step of the block, and one `update()` after them."""
    found = call_of(step, "step")
    if found is None or found[2].args or not (scaler := _scaler_of(scaling, found[0])):
        return None
    place, statement, call = found
    names = {ast.unparse(getattr(call.func, "value", call))}
    for row in recording.optimizers:
        binding = statement_at(row.built.place) if row.built else None
        names.update(map(ast.unparse, getattr(binding, "targets", ())))
    block = [each for each in block_around(place, statement) if isinstance(each, ast.stmt)]
    plain = {e: name for e in block for name in names if _given_to(e, f"{name}.step") == ""}
    passes = [each for each in nodes_in(place) if callee_of(each) == "backward"]
    if statement not in plain or any(f"{scaler}.scale(" not in ast.unparse(n) for n in passes):
        return None
    # A step that is not known to be a schedule's or the scaler's may be one more optimizer's.
    steps = (
        ast.unparse(n)
        for e in block
        if e not in plain
        for n in ast.walk(e)
        if callee_of(n) == "step"
    )
    if any(not (text.startswith(f"{scaler}.") or "sched" in text.lower()) for text in steps):
        return None
    # A clip would still see scaled gradients.
    if any(_calls(each, "clip_grad", "unscale_") for each in block):
        return None
    last = max((e for e in block if e in plain or _given_to(e, f"{scaler}.step")), key=block.index)
    splices: list[rewrites.Splice | None] = [
        rewrites.swap(each, f"{scaler}.step({name})") for each, name in plain.items()
    ]
    updates = [each for each in block if _given_to(each, f"{scaler}.update") is not None]
    if f"{scaler}.update(" not in place.code:
        splices.append(rewrites.beside(place, last, f"{scaler}.update()", is_after=True))
    elif len(updates) != 1 or updates[0].lineno < last.lineno:
        return None
    effect = "steps on the true gradients, and skips a step when they overflow"
    return rewrites.saying(rewrites.splicing(place, splices), effect)
