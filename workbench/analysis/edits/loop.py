"""Edits that put `zero_grad`, `backward` or a clipping call where it belongs."""

from __future__ import annotations

import ast
from collections.abc import Iterator

from workbench.analysis import history
from workbench.analysis.edits import playing, rewrites
from workbench.analysis.edits.blocks import names_in, statement_at
from workbench.analysis.edits.playing import Act, Addition
from workbench.analysis.syntax import (
    ancestors_of,
    assigned_to,
    block_around,
    callee_of,
    expression_at,
    last_name,
    nodes_in,
    own_nodes,
    parent_of,
    scope_around,
)
from workbench.record.findings import Rewrite
from workbench.record.frames import OPTIMIZER_FILE, Event
from workbench.record.graph import Backward
from workbench.record.recording import Recording
from workbench.record.source import Place
from workbench.record.training import Clip, GradEvent, Optimizer, Step

_LOOPS = (ast.For, ast.While)
_CLIPS = "makes each step apply clipped gradients"


def call_of(row: Event | None, name: str) -> tuple[Place, ast.stmt, ast.Call] | None:
    """The user's statement, if all that it does is to call torch's function of this name."""
    place = row.place if row else None
    call, statement = expression_at(place), statement_at(place)
    if place is None or not isinstance(call, ast.Call) or not isinstance(statement, ast.Expr):
        return None
    is_direct = place.library is None or place.library.package == "torch"
    is_whole = statement.value is call and callee_of(call) == name
    return (place, statement, call) if is_direct and is_whole else None


def _optimizer_in(step: Step) -> ast.expr | None:
    """What names it in `optimizer.step()` or `scaler.step(optimizer)`."""
    found = call_of(step, "step")
    if found is None or step.optimizer.is_hand_written or found[2].keywords:
        return None
    given = [getattr(found[2].func, "value", None), *found[2].args]
    is_plain = len(given) == 1 + step.is_unscaled
    return (
        given[-1] if is_plain and not any(map(callee_of, ast.walk(given[-1] or found[2]))) else None
    )


def _branches_to(place: Place, statement: ast.stmt) -> list[list[ast.AST]]:
    """The blocks around it that may run more or less often than their surroundings."""
    chain = [statement, *ancestors_of(place, statement)]
    return [block_around(place, n) for n in chain if not isinstance(parent_of(place, n), ast.With)]


def _means_the_same(place: Place, code: ast.AST, here: ast.stmt, there: ast.stmt) -> bool:
    """The variables of some code that is at one statement have the same values at another."""
    scopes, names = {scope_around(place, each) for each in (here, there)}, names_in(code)
    if len(scopes) > 1:
        return names == {"self"} and len({parent_of(place, each) for each in scopes}) == 1
    low, high = sorted((here.lineno, there.lineno))
    texts = {ast.unparse(each) for each in ast.walk(code) if last_name(each)}
    return not any(
        low <= node.lineno <= high and ast.unparse(node) in texts
        for node in own_nodes(scopes.pop())
        if isinstance(node, (ast.Name, ast.Attribute)) and isinstance(node.ctx, ast.Store)
        if here not in ancestors_of(place, node)
    )


def _is_all_seen(cycle: list[Act], step: Step) -> bool:
    """The loop has no backward call or step that only later iterations reach."""
    place, statement = step.place, statement_at(step.place)
    if place is None or statement is None:
        return False
    loops = [each for each in ancestors_of(place, statement) if isinstance(each, _LOOPS)]
    seen = {expression_at(frame) for act in cycle if act.row for frame in act.row.stack}
    nodes = own_nodes(loops[-1] if loops else scope_around(place, statement))
    return all(each in seen for each in nodes if callee_of(each) == "backward")


def _spots_to_clear(cycle: list[Act], step: Step, act: Act) -> Iterator[Addition]:
    """Just before the passes that a step is meant to apply, or else just after the step."""
    stepping = call_of(step, "step")
    if stepping is None or not _is_all_seen(cycle, step):
        return
    place, statement, _ = stepping
    for passes, steps in playing.rounds_of(cycle):
        if any(each.row is step for each in steps) and (row := passes[0].row):
            first = call_of(row, "backward")
            if first and _branches_to(*first[:2]) == _branches_to(place, statement):
                yield Addition(act, row)
            break
    # Code that has not run yet may read the gradients after the step.
    calls = {each.func for each in nodes_in(place) if isinstance(each, ast.Call)}
    if not any(last_name(each) == "grad" and each not in calls for each in nodes_in(place)):
        yield Addition(act, step, is_after=True)


def _splice(spot: Addition, text: str, code: ast.AST, origin: Event) -> rewrites.Splice | None:
    """`code` is what the text has taken from the statement of `origin`."""
    place, here, there = origin.place, statement_at(origin.place), statement_at(spot.anchor.place)
    if not (
        place and here and there and spot.anchor.place and spot.anchor.place.code == place.code
    ):
        return None
    is_valid = _means_the_same(place, code, here, there)
    return rewrites.beside(place, there, text, spot.is_after) if is_valid else None


def _added_clearing(cycle: list[Act], steps: list[Step]) -> Rewrite | None:
    options, place = [], steps[0].place
    for step in steps:
        optimizer = _optimizer_in(step)
        own = [act for act in cycle if act.action == "step" and act.line == step.user_frame]
        if not (optimizer and place) or len({act.leaves for act in own}) != 1:
            return None
        if place.code != getattr(step.place, "code", None):
            return None
        text = f"{rewrites.text_of(place, optimizer)}.zero_grad()"
        spots = _spots_to_clear(cycle, step, Act("cleared", own[0].leaves))
        options.append([(spot, _splice(spot, text, optimizer, step)) for spot in spots])
    for choice in (0, -1) if all(options) else ():
        spots_chosen, splices = zip(*(each[choice] for each in options), strict=True)
        if place and all(splices) and playing.is_sound(playing.edited(cycle, spots_chosen)):
            effect = "makes each step apply only the backward calls that lead up to it"
            return rewrites.saying(rewrites.splicing(place, splices), effect)
    return None


def clearing_strays(recording: Recording, step: Step) -> Rewrite | None:
    cycle = playing.cycle_of(recording, step)
    own = [row for row in _steps_in(cycle) if row.optimizer.key == step.optimizer.key]
    return _added_clearing(cycle, own) if own else None


def _steps_in(cycle: list[Act]) -> list[Step]:
    """The latest of each line."""
    return list({act.line: act.row for act in cycle if isinstance(act.row, Step)}.values())


def clearing_the_stale(recording: Recording, step: Step) -> Rewrite | None:
    """For each optimizer of the loop that is never cleared."""
    cycle = playing.cycle_of(recording, step)
    cleared = set[int]().union(*(act.leaves for act in cycle if act.action == "cleared"))
    stale = [each for each in _steps_in(cycle) if cleared.isdisjoint(each.applied)]
    if not stale or _may_mean_to_accumulate(recording, step):
        return None
    return None if _may_be_a_trunk(recording, cycle, stale) else _added_clearing(cycle, stale)


def _may_mean_to_accumulate(recording: Recording, step: Step) -> bool:
    """Then it may be the step that runs too often, and not `zero_grad` too seldom."""
    place, statement = step.place, statement_at(step.place)
    if place is None or statement is None:
        return True
    passes = history.finished_passes(recording)[-1:]
    roots = (recording.nodes.get(key) for each in passes for key in each.roots)
    is_divided = any(node and node.name.startswith("Div") for node in roots)
    own = _branches_to(place, statement)
    for call in own_nodes(scope_around(place, statement)):
        if callee_of(call) == "zero_grad" and isinstance(clear := parent_of(place, call), ast.Expr):
            branches = _branches_to(place, clear)
            is_outside = branches == own[-len(branches) :]
            if branches != own and (is_divided or not is_outside):
                return True
    return False


def _may_be_a_trunk(recording: Recording, cycle: list[Act], steps: list[Step]) -> bool:
    """Another optimizer's loss reaches these weights after its own, so it may be meant to."""

    def last_use(weights: Act, moment: int) -> int:
        ops = reversed(history.latest_ops(recording, before=moment))
        uses = (op for op in ops if op.grad_enabled and not op.starts_backward and op.outputs)
        return next((op.id for op in uses if weights.leaves & {t.identity for t in op.inputs}), 0)

    own = [act for act in cycle if act.row in steps]
    return any(
        last_use(mine, fill.row.id) <= last_use(others[0], fill.row.id)
        for passes, others in playing.rounds_of(cycle)
        for mine in own
        if all(each.leaves != mine.leaves for each in others)
        for fill in passes
        if fill.row and fill.leaves & mine.leaves
    )


def pass_cut_by_a_step(recording: Recording, step: Step) -> Backward | None:
    """A backward call whose loss was computed before a step of this optimizer."""
    own = [each.id for each in recording.steps if each.optimizer.key == step.optimizer.key]
    passes = (each for each in history.finished_passes(recording) if each.roots)
    return next((b for b in passes if any(min(b.roots) < key < b.id for key in own)), None)


def moving_the_clearing(recording: Recording, clear: GradEvent, step: Step) -> Rewrite | None:
    cycle, found = playing.cycle_of(recording, step), call_of(clear, "zero_grad")
    if found is None or not cycle:
        return None
    # With gradients to apply, a step before backward would change what the graph has saved.
    if backward := pass_cut_by_a_step(recording, step):
        return _moving_the_step(cycle, step, backward)
    place, statement, _ = found
    leaves = frozenset[int]().union(*(a.leaves for a in cycle if a.line == clear.user_frame))
    removal, text = rewrites.cut(place, statement)
    last = next(each for each in _steps_in(cycle) if each.optimizer.key == step.optimizer.key)
    for spot in _spots_to_clear(cycle, last, Act("cleared", leaves)):
        splice = _splice(spot, text, statement, clear)
        if splice and playing.is_sound(playing.edited(cycle, [spot], clear.user_frame)):
            effect = "makes each step apply all the backward calls since the last"
            return rewrites.saying(rewrites.splicing(place, [removal, splice]), effect)
    return None


def _moving_the_step(cycle: list[Act], step: Step, backward: Backward) -> Rewrite | None:
    stepping, passing = call_of(step, "step"), call_of(backward, "backward")
    fills = [act.row for act in cycle if act.action == "filled" and act.row]
    if not (stepping and passing and fills and _is_all_seen(cycle, step)) or step.is_unscaled:
        return None
    place, statement, _ = stepping
    block = block_around(place, statement)
    if passing[1] not in block[block.index(statement) :] or len(_steps_in(cycle)) > 1:
        return None
    spot = Addition(cycle[-1], fills[0], is_after=True)
    if not playing.is_sound(playing.edited(cycle, [spot], step.user_frame)):
        return None
    removal, text = rewrites.cut(place, statement)
    rewrite = rewrites.splicing(place, [removal, _splice(spot, text, statement, step)])
    return rewrites.saying(
        rewrite, "takes the step after backward, where it has gradients to apply"
    )


def with_its_guards(place: Place, statement: ast.stmt) -> ast.stmt:
    """The statement with any `if`, `with` or `for` that holds nothing else."""
    for parent in ancestors_of(place, statement):
        if not isinstance(parent, (ast.If, ast.For, ast.With)) or parent.body != [statement]:
            break
        if getattr(parent, "orelse", None):
            break
        statement = parent
    return statement


def moving_the_clip(recording: Recording, clip: Clip, step: Step) -> Rewrite | None:
    cycle, place, inner = playing.cycle_of(recording, step), clip.place, statement_at(clip.place)
    if place is None or not isinstance(inner, (ast.Expr, ast.Assign)):
        return None
    statement = with_its_guards(place, inner)
    leaves = frozenset[int]().union(*(a.leaves for a in cycle if a.line == clip.user_frame))
    rounds = (steps for _, steps in playing.rounds_of(cycle))
    anchor = next((act.row for steps in rounds for act in steps if act.leaves & leaves), None)
    stepping = call_of(anchor, "step")
    if not (isinstance(anchor, Step) and stepping and _is_all_seen(cycle, anchor)):
        return None
    there, is_clip = stepping[1], callee_of(inner.value).startswith(("clip", "clamp"))
    if not is_clip or scope_around(place, there) is not scope_around(place, statement):
        return None
    # What the statement assigns must not be read by the lines that it passes.
    low, high = sorted((statement.lineno, there.lineno))
    bound = names_in(*getattr(inner, "targets", ()))
    passed = (n for n in nodes_in(place) if isinstance(n, ast.Name) and low < n.lineno < high)
    if any(each.id in bound and statement not in ancestors_of(place, each) for each in passed):
        return None
    if bound and block_around(place, there) is not block_around(place, statement):
        return None
    (removal, text), spots = rewrites.cut(place, statement), [Addition(Act("clip", leaves), anchor)]
    if anchor.is_unscaled and "unscale_" not in place.code:
        own = next(act.leaves for act in cycle if act.row is anchor)
        spots.insert(0, Addition(Act("unscaled", own), anchor))
        text = f"{rewrites.text_of(place, stepping[2]).replace('.step(', '.unscale_(')}\n{text}"
    if not _means_the_same(place, statement, statement, there):
        return None
    if not playing.is_sound(playing.edited(cycle, spots, clip.user_frame)):
        return None
    rewrite = rewrites.splicing(place, [removal, rewrites.beside(place, there, text)])
    return rewrites.saying(rewrite, _CLIPS)


def keeping_a_list(recording: Recording, clip: Clip, step: Step) -> Rewrite | None:
    """The clipping call is in its place, but is given a variable that holds a spent generator."""
    place, call = clip.place, expression_at(clip.place)
    if place is None or not (isinstance(call, ast.Call) and call.args):
        return None
    name = last_name(call.args[0])
    stores = [n for n in nodes_in(place) if isinstance(getattr(n, "ctx", None), ast.Store)]
    bindings = [parent_of(place, each) for each in stores if name and last_name(each) == name]
    if len(bindings) != 1 or not isinstance(bindings[0], ast.Assign):
        return None
    value, cycle = bindings[0].value, playing.cycle_of(recording, step)
    text, own = rewrites.text_of(place, value), frozenset(step.applied)
    played = [act._replace(leaves=own) if act.line == clip.user_frame else act for act in cycle]
    if "parameters()" not in text or not playing.is_sound(played):
        return None
    if isinstance(value, ast.GeneratorExp):
        return rewrites.saying(rewrites.replacing(place, value, f"[{text[1:-1]}]"), _CLIPS)
    if callee_of(value) in ("parameters", "filter", "chain"):
        return rewrites.saying(rewrites.replacing(place, value, f"list({text})"), _CLIPS)
    return None


def calling_step(recording: Recording, optimizer: Optimizer, fill: GradEvent) -> Rewrite | None:
    """If one block clears the only optimizer's gradients and fills them, and nothing steps."""
    found = call_of(fill, "backward")
    if found is None or any(each.key != optimizer.key for each in recording.optimizers):
        return None
    place, statement, _ = found
    own = (n for n in recording.grad_events if n.frame.library_file == OPTIMIZER_FILE)
    rows = {each[1]: each[2] for row in own if (each := call_of(row, "zero_grad"))}
    block = block_around(place, statement)
    callees = [callee_of(each) for each in nodes_in(place)]
    if len(rows) != 1 or {"step", "scale"} & set(callees) or callees.count("backward") > 1:
        return None
    ((clear, call),) = rows.items()
    if clear not in block or not isinstance(call.func, ast.Attribute):
        return None
    text = f"{rewrites.text_of(place, call.func.value)}.step"
    later = [each for each in block[block.index(statement) :] if isinstance(each, ast.stmt)]
    later = later[: later.index(clear)] if clear in later else later
    # The step goes after whatever looks at the gradients.
    last = [each for each in later if each is statement or "grad" in ast.unparse(each)][-1]
    splice = rewrites.beside(place, last, f"{text}()", is_after=True)
    for bare in later[later.index(last) :]:
        splice = rewrites.swap(bare, f"{text}()") if ast.unparse(bare) == text else splice
    return rewrites.saying(rewrites.splicing(place, [splice]), "applies the gradients")


def calling_backward(recording: Recording, step: Step) -> Rewrite | None:
    """If the loop has one optimizer and one loss, clears its gradients, and does nothing else."""
    stepping, optimizer = call_of(step, "step"), _optimizer_in(step)
    graph = [node.op for node in recording.nodes.values() if node.op and node.op.outputs]
    if not (stepping and optimizer and graph) or step.is_unscaled or recording.backwards:
        return None
    place, statement, _ = stepping
    if recording.clips or len({each.optimizer.key for each in recording.steps}) > 1:
        return None
    needed = {graph[-1].outputs[0].storage}
    for op in reversed(graph):
        if needed.isdisjoint(each.storage for each in op.outputs):
            return None
        needed.update(each.storage for each in op.inputs)
    block = block_around(place, statement)
    made = next((each for each in graph[-1].stack if statement_at(each) in block), None)
    loss, binding = made and assigned_to(made), statement_at(made)
    if not (loss and binding) or graph[-1].outputs[0].shape != ():
        return None
    between = block[block.index(binding) + 1 : block.index(statement)]
    clears = [each for each in block if callee_of(getattr(each, "value", None)) == "zero_grad"]
    is_summed = loss in names_in(getattr(binding, "value", binding))
    if not clears or is_summed or binding.lineno > statement.lineno or len(clears) > 1:
        return None
    bare = [each for each in between if ast.unparse(each) == f"{loss}.backward"]
    if any(each not in (*clears, *bare) for each in between):
        return None
    if any(callee_of(each) == "backward" for each in nodes_in(place)):
        return None
    if bare and clears[0] not in between[between.index(bare[0]) :]:
        splice: rewrites.Splice | None = rewrites.swap(bare[0], f"{loss}.backward()")
    else:
        splice = rewrites.beside(place, statement, f"{loss}.backward()")
    return rewrites.saying(rewrites.splicing(place, [splice]), f"trains the weights on `{loss}`")
