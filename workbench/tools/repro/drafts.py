"""Programs that may reproduce a finding, the smallest and likeliest first."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

from workbench.record.findings import Finding
from workbench.record.ops import Op
from workbench.record.source import Place, principal_place
from workbench.tools.repro.assertions import ASSERTED, CAUSE, CHECKED, asserting, remark_on
from workbench.tools.repro.checkpoints import regions
from workbench.tools.repro.lifting import MOST_CALLS, Lifted
from workbench.tools.repro.loops import loops
from workbench.tools.repro.program import Program, Statement, Transform, Variable, a_number
from workbench.tools.repro.stand_ins import FILLS
from workbench.views.explore.scene import Scene

_TRANSFORMS = ("vmap", "grad", "functionalize")
_MOST_VARIED = 3
_EXTREMES, _LEAP_AT = ("-1", "0", "100", "0.001"), 4


def drafts(scene: Scene, finding: Finding, with_values: bool) -> Iterator[Program]:
    if finding.kind == "checkpoint-mismatch":
        for region in regions(scene, finding):
            yield from _on_each_device([region], (Program.pruned,), scene, finding, with_values)
    elif scene.failure is None and _needs_a_loop(scene, finding):
        for loop in loops(scene, finding):
            wholes = [loop, replace(loop, has_model=True)]
            cuts = _between_the_marks, _the_graph, Program.pruned
            yield from _on_each_device(wholes, cuts, scene, finding, with_values)
    else:
        for last in _last_calls(scene, finding):
            yield from _ending_in(last, scene, finding, with_values)


def _needs_a_loop(scene: Scene, finding: Finding) -> bool:
    return finding.kind not in (*ASSERTED, CHECKED) or _is_a_steps(scene, finding)


def _is_a_steps(scene: Scene, finding: Finding) -> bool:
    """Whether an optimizer's own arithmetic made the NaN."""
    places = (str(step.place) for step in scene.recording.steps)
    return finding.kind == "nonfinite" and str(finding.cause) in places


def _ending_in(last: Op, scene: Scene, finding: Finding, with_values: bool) -> Iterator[Program]:
    lifted = Lifted(scene, last)
    statements = _marked(scene, finding, lifted, last)
    if not any(statement.is_pinned for statement in statements):
        return
    wholes = [Program(tuple(statements))]
    if scene.failure is None and finding.kind != CHECKED:
        wholes = list(asserting(wholes[0], finding, lifted))
    elif any("_functorch" in place.label for place in last.stack):
        wholes = list(_transformed(statements[-1]))
    cuts = _between_the_marks, _from_the_first_mark, Program.pruned
    yield from _on_each_device(wholes, cuts, scene, finding, with_values)


def _on_each_device(
    wholes: Sequence[Program],
    cuts: Sequence[Callable[[Program], Program]],
    scene: Scene,
    finding: Finding,
    with_values: bool,
) -> Iterator[Program]:
    inputs = (v for whole in wholes for statement in whole.statements for v in statement.inputs)
    is_off_the_cpu = any(variable.tensor.device != "cpu" for variable in inputs)
    for keeps_devices in (False, True)[: 1 + is_off_the_cpu]:
        programs = [replace(cut(w), keeps_devices=keeps_devices) for cut in cuts for w in wholes]
        for program in programs:
            yield from _with_fills(program, scene, finding, with_values)
        for program in programs:
            yield from _with_extremes(program, finding) if program.rounds else ()


def _last_calls(scene: Scene, finding: Finding) -> list[Op]:
    """A reentrant checkpoint's own pass makes a program of what it recomputed."""
    failure = scene.failure
    if failure is not None and failure.backward is None:
        return [failure.op] if failure.op else []
    nested = (
        [failure.backward] if failure and failure.backward and failure.backward.is_nested else []
    )
    outer = [backward for backward in scene.passes if not backward.is_nested]
    # A program runs on after a silent bug, so its last pass need not be the one that had it.
    moment = max((scene.moment(item.event) for item in finding.evidence if item.event), default=0)
    noticed = [backward for backward in outer if backward.id > moment and not failure][:1]
    if finding.node and finding.node.op and finding.node.op.is_in_backward and not failure:
        noticed += [backward for backward in outer if backward.id < moment][-1:]
    return list(dict.fromkeys(b.op for b in (*nested, *noticed, *outer[-1:]) if b.op))


def _marked(scene: Scene, finding: Finding, lifted: Lifted, last: Op) -> list[Statement]:
    """With the finding's rows as remarks. The cause, the node and the last call are pinned."""
    remarks: dict[int | None, str] = {}
    cause = None
    for item in sorted(finding.evidence, key=lambda item: item.is_cause):
        op = scene.op(item.event) if item.event else None
        op = op or (_latest_at(scene, item.place, last) if item.is_cause else None)
        if op and (key := lifted.standing_for.get(op.id)):
            step = f", in {op.optimizer}.step" * bool(op.optimizer)
            remarks[key] = remark_on(item) + step
            cause = (key, key == op.id) if item.is_cause else cause
    node_op = finding.node.op if finding.node else None
    pinned = {lifted.standing_for.get(op.id) for op in (node_op, last) if op}
    pinned |= {cause[0]} if cause else set()
    freeing = scene.failure.freed_by if scene.failure else None
    if freeing and freeing.op:
        remarks.setdefault(freeing.op.id, f"frees the graph, at {freeing.place}")
    statements = [
        replace(
            statement,
            remark=remarks.get(statement.op.id, ""),
            is_pinned=statement.op.id in pinned,
            is_cause=cause == (statement.op.id, True) and not statement.op.definition,
        )
        if statement.op
        else statement
        for statement in lifted.statements
    ]
    return _with_gradients_off(scene, finding, statements)


def _latest_at(scene: Scene, place: Place | None, last: Op) -> Op | None:
    ops = scene.recording.ops
    earlier = (ops[key] for key in reversed(list(ops)[-MOST_CALLS:]) if key < last.id)
    return next((op for op in earlier if str(op.place) == str(place)), None) if place else None


def _with_gradients_off(
    scene: Scene, finding: Finding, statements: list[Statement]
) -> list[Statement]:
    """A switch that is never undone is no call, and no `with` block either."""
    switches = scene.recording.grad_switches.values()
    guilty = [
        s
        for s in switches
        if not s.is_block and str(principal_place(s.stack)) == str(finding.cause)
    ]
    if finding.kind != "grad-mode-off" or not guilty:
        return statements
    before = [s for s in statements if s.op is None or s.op.id < guilty[-1].id]
    after = [replace(s, mode="") for s in statements if s.op and s.op.id > guilty[-1].id]
    remark = f"{CAUSE}at {finding.cause}"
    switch = Statement(
        None, template="torch.set_grad_enabled(False)", remark=remark, is_pinned=True
    )
    return [*before, switch, *after]


def _transformed(statement: Statement) -> Iterator[Program]:
    """Which tensors a transform had wrapped is not recorded, so each choice is tried."""
    variables = list(dict.fromkeys(statement.inputs))[:5]
    for count in range(len(variables) + 1):
        for arguments in itertools.combinations(variables[::-1], count):
            for name in _TRANSFORMS:
                yield Program((replace(statement, mode=""),), transform=Transform(name, arguments))


def _is_marked(statement: Statement) -> bool:
    return statement.is_pinned or bool(statement.remark)


def _between_the_marks(program: Program) -> Program:
    """What follows from a marked statement, and the views that lead to one."""
    kept: set[Statement] = set()
    reached: set[Variable] = set()
    for statement in program.statements:
        if statement.is_setup or statement.has_effect:
            kept.add(statement)
        elif _is_marked(statement) or not reached.isdisjoint(statement.inputs):
            kept.add(statement)
            reached.update([*statement.made, *statement.written])
    viewed = {v for statement in kept if _is_marked(statement) for v in statement.inputs}
    for statement in reversed(program.statements):
        if statement.is_view and not viewed.isdisjoint(statement.made):
            kept.add(statement)
            viewed.update(statement.inputs)
    return program.keeping(kept)


def _the_graph(program: Program) -> Program:
    """Without the calls that make a batch or set a new layer's weights."""
    calls = (s for s in program.statements if s.op and not (s.starts_backward or _is_marked(s)))
    return program.without(
        [
            call
            for call in calls
            if any(variable.is_leaf for variable in call.written)
            or not any(variable.tensor.requires_grad for variable in call.inputs)
        ]
    )


def _from_the_first_mark(program: Program) -> Program:
    """From the start of its step."""
    statements = program.statements
    first = next(index for index, statement in enumerate(statements) if _is_marked(statement))
    ends = (i + 1 for i in reversed(range(first)) if statements[i].starts_backward)
    return program.keeping(statements[next(ends, 0) :])


def _with_fills(
    program: Program, scene: Scene, finding: Finding, with_values: bool
) -> Iterator[Program]:
    stand_ins = program.stand_ins
    if with_values:
        from workbench.tools.repro.values import real_values  # A live trace has imported torch.

        yield replace(program, fills=real_values(scene.recording, program))
    yield program
    ranges = scene.failure.ranges if scene.failure else {}
    indexes = [v for v in stand_ins if not v.tensor.is_floating and v.tensor.dtype != "bool"]
    if indexes and not program.rounds:
        # An index that is out of range, though not the user's own.
        yield replace(program, fills=dict.fromkeys(indexes, str(10**6)))
        if any(low < 0 for low, _ in ranges.values()):
            yield replace(program, fills=dict.fromkeys(indexes, str(-(10**6))))
    floats = [variable for variable in stand_ins if variable.tensor.is_floating]
    yield replace(program, fills=dict.fromkeys(floats, "rand"))
    if finding.kind == "nonfinite":
        causes = [
            v for statement in program.statements if statement.is_cause for v in statement.inputs
        ]
        varied = [variable for variable in floats if variable in causes][:_MOST_VARIED]
        masks = [variable for variable in stand_ins if variable.tensor.dtype == "bool"]
        for fills in itertools.product(FILLS, repeat=len(varied)):
            for mask in ("0", "1")[: 1 + bool(masks)]:
                chosen = dict(zip(varied, fills, strict=True)) | dict.fromkeys(masks, mask)
                yield replace(program, fills=chosen)


def _with_extremes(program: Program, finding: Finding) -> Iterator[Program]:
    """A dead unit or an underflow needs particular values, and a spike needs them to change."""
    floats = [variable for variable in program.stand_ins if variable.tensor.is_floating]
    causes = [v for s in program.statements if s.is_cause for v in s.inputs if v in floats]
    if finding.kind == "exploding-gradient":
        for (variable, at), factor in itertools.product(_may_leap(program), (1e6, 1e-6)):
            template = f"{{0}}.data.mul_({factor:g} if step == {_LEAP_AT} else 1)"
            remark = "stands in for the values that leapt"
            leap = Statement(None, (variable,), template=template, remark=remark, is_pinned=True)
            for fills in ({}, dict.fromkeys(floats, "rand")):
                statements = *program.statements[:at], leap, *program.statements[at:]
                yield replace(program, statements=statements, fills=fills)
        yield from _with_a_leaping_number(program)
    for varied in (*([each] for each in causes[:_MOST_VARIED]), floats):
        for fill in _EXTREMES:
            yield replace(program, fills=dict.fromkeys(varied, fill))


def _may_leap(program: Program) -> list[tuple[Variable, int]]:
    """The cause's inputs from outside the graph, each with the index at which to scale it."""
    stand_ins, found = program.stand_ins, []
    for index, statement in enumerate(program.statements):
        for variable in statement.inputs if statement.is_cause else ():
            is_given, tensor = variable in stand_ins, variable.tensor
            if tensor.is_floating and (is_given or not tensor.requires_grad):
                found.append((variable, 0 if is_given else index))
    return sorted(dict.fromkeys(found), key=lambda pair: pair[1])[:_MOST_VARIED]


def _with_a_leaping_number(program: Program) -> Iterator[Program]:
    """The recorded step has the number as it was after the leap, as with a schedule's weight."""
    for call in program.statements:
        if values := [each for each in call.positional if type(each) is float and call.op]:
            number, template = a_number(), f"{{out}} = {{0}} if step == {_LEAP_AT} else 1.0"
            leap = Statement(None, (values[0],), (), (number,), template=template, is_pinned=True)
            calls = [c.given_a_number(number) if c is call else c for c in program.statements]
            yield replace(program, statements=(leap, *calls))
