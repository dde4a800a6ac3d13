"""A checkpointed region of one call, which is given what it was given in each of its two runs."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from workbench.record.findings import Finding
from workbench.record.ops import Op
from workbench.record.readings import Recomputation
from workbench.record.tensors import TensorState
from workbench.tools.repro.assertions import remark_on
from workbench.tools.repro.lifting import Lifted
from workbench.tools.repro.program import (
    Changing,
    Program,
    Statement,
    Variable,
    made_once,
)
from workbench.views.explore.scene import Scene


def regions(scene: Scene, finding: Finding) -> Iterator[Program]:
    cause = next((item for item in finding.evidence if item.is_cause), None)
    if cause is None or (found := _both_runs(scene, cause.event)) is None:
        return
    row, *ops = found
    lifted = [Lifted(scene, op, op.id - 1).statements for op in ops]
    if not all(lifted):
        return
    first, again = (statements[-1] for statements in lifted)
    runs, generator = (
        made_once("runs", "iter(range(2))"),
        made_once("rng", "torch.Generator(torch.get_default_device())"),
    )
    has_generator = (ops[0].kwargs or {}).get("generator") is not None
    weight = Variable("weight", TensorState((), (), requires_grad=True), True)
    for values_differ in (False, True):
        run = Variable("run", TensorState(None, None, storage=-1), True)
        call = replace(
            first,
            positional=_merged(first.positional, again.positional, run, values_differ),
            keywords=_merged(first.keywords, again.keywords, run, values_differ)
            + (("generator", generator.made[0]),) * has_generator,
            mode="",
            remark=remark_on(cause),
            is_pinned=True,
            is_cause=True,
        )
        counting = Statement(None, (*runs.made,), (), (run,), template="{out} = next({0})")
        for result in [*call.made, *call.written][:1]:
            # The product saves the call's result, and the sine makes the recomputation reach it.
            end = Statement(None, (result, weight), template="return ({0} * {1}).sin()")
            statements = runs, generator, counting, call, replace(end, is_pinned=True)
            for extra in ("", ", preserve_rng_state=False"):
                options = f"use_reentrant={row.is_reentrant and not scene.failure}{extra}"
                yield Program(statements, checkpoint=(weight, options)).pruned()


def _both_runs(scene: Scene, event: int | None) -> tuple[Recomputation, Op, Op] | None:
    """The finding's own pass may have left the log, and then a later one has the same call."""
    op = scene.op(event) if event else None
    found = []
    for row in scene.recording.readings if op else ():
        if op and isinstance(row, Recomputation):
            again = {entry.key: entry.op for entry in row.again}
            found += [
                (row, entry.op, again[entry.key])
                for entry in row.first
                if entry.key in again
                and (entry.op.user_frame, entry.op.name) == (op.user_frame, op.name)
            ]
    return min(found, key=lambda each: each[1].id != event, default=None)


def _merged(first: Any, again: Any, run: Variable, values_differ: bool) -> Any:
    if type(first) is tuple and type(again) is tuple and len(first) == len(again):
        return tuple(_merged(a, b, run, values_differ) for a, b in zip(first, again, strict=True))
    if isinstance(first, Variable) and isinstance(again, Variable):
        old, new = first.tensor, again.tensor
        is_alike = (old.shape, old.dtype) == (new.shape, new.dtype)
        is_unchanged = old.footprint == new.footprint and old.version == new.version
        if is_alike and (is_unchanged or not values_differ):
            return first
    return first if first == again else Changing(first, again, run)
