"""`freed-graph`: "Trying to backward through the graph a second time".

The finding names the backward call that freed the node. The cause is the first call after it that
took a tensor of the old graph, or, if both losses were built before it, that backward call itself.

`retain_graph=True` is the fix only if no weight under the shared part has changed in between,
and the line is not a loop's next step. Otherwise it would turn this error into a stale-value error
or a leak, and the finding says to detach the carried state, or to recompute the cached value. A
loop over the parts of one result, as for the rows of a Jacobian, is no such step.

It also lets both losses train the shared weights, which is wrong in a GAN that lacks
`fake.detach()`. So where the losses may belong to different optimizers, the finding gives both
repairs and no edit, unless the program clears what the first loss gave the shared weights. Nor
is there one for a second `backward()` of the same loss.

A sum of losses that is carried from step to step is told to start from 0, since a `.detach()` would
leave the old losses in its value.

`x = x.clamp(0, 1)`, where an optimizer holds `x`, is told to write in place.

`weight_norm`, `spectral_norm` and pruning compute a weight in a hook, when its module is called. A
line that reads the weight without that call is told so.
"""

from __future__ import annotations

import ast
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import replace

from workbench.analysis import history, naming, op_facts
from workbench.analysis.edits import derivatives, detaching
from workbench.analysis.paths import carried_tensor, leaves_under, reachable_from
from workbench.analysis.syntax import ancestors_of, expression_at, own_nodes, scope_around
from workbench.checks.check import on_failure
from workbench.checks.support import phrases, remedies
from workbench.record.failures import Failure
from workbench.record.findings import Evidence, Finding, Fix
from workbench.record.graph import Backward, Node
from workbench.record.messages import is_freed_graph
from workbench.record.recording import Recording
from workbench.record.source import Place
from workbench.record.tensors import TensorState

KIND = "freed-graph"
_COMPREHENSIONS = (ast.ListComp, ast.DictComp, ast.GeneratorExp)


@on_failure(KIND)
def explain(recording: Recording, failure: Failure) -> Finding | None:
    if not is_freed_graph(failure.message):
        return None
    node, earlier, failed = failure.node, failure.freed_by, failure.backward
    if node is None or earlier is None or failed is None:
        return Finding(
            KIND,
            "backward came to a freed graph, and the call that freed it was not recorded",
            evidence=(
                *([phrases.forward_evidence(node)] if node else []),
                *phrases.backward_evidence(failure),
            ),
            node=node,
            notes=(phrases.blind_spots(recording),),
            certain=False,
        )
    crossings = _crossings(recording, failed, earlier, node)
    carrier, old = crossings[0] if crossings else (None, None)
    evidence = [
        Evidence("built", node.place, naming.node_in_module(node), event=node.id),
        Evidence(
            "freed", earlier.place, "" if earlier.finished else "which then failed", carrier is None
        ),
    ]
    tensor = carried_tensor(carrier, old) if carrier and old else None
    name = naming.tensor_name(recording, tensor, carrier.id) if carrier and tensor else "a result"
    if carrier:
        evidence.append(
            Evidence(
                "carried",
                carrier.place,
                f"takes {name.replace('`', '')} of the old graph",
                True,
                carrier.id,
            )
        )
    fix, verdict = _fix(recording, failed, earlier, node, crossings, tensor)
    return Finding(
        KIND,
        f"{name} leads back into a graph that an earlier backward call freed"
        if carrier
        else "two backward calls share a graph, and the first freed it",
        evidence=(*evidence, Evidence("needed", failed.place)),
        node=node,
        fix=fix,
        notes=(verdict,),
        certain=carrier is None or carrier.op is not None,
    )


def _crossings(
    recording: Recording, failed: Backward, earlier: Backward, broken: Node
) -> list[tuple[Node, Node]]:
    """The first new nodes that lead to `broken`, each with the old node that it joins."""
    nodes = recording.nodes
    children = defaultdict(list)
    for key in reachable_from(recording, failed.roots):
        for parent in nodes[key].parents if key in nodes else ():
            children[parent].append(key)
    old, seen, pairs = [broken.id], {broken.id}, []
    for key in old:
        for child in children[key]:
            if (nodes[child].op_id or child) > earlier.id:
                pairs.append((child, key))
            elif child not in seen:
                seen.add(child)
                old.append(child)
    return [(nodes[new], nodes[key]) for new, key in sorted(pairs)[:2]]


def _fix(
    recording: Recording,
    failed: Backward,
    earlier: Backward,
    node: Node,
    crossings: list[tuple[Node, Node]],
    tensor: TensorState | None,
) -> tuple[Fix, str]:
    """The fix, and the verdict on `retain_graph`."""
    if not earlier.finished:
        return Fix("Run the forward pass again.", node.place), (
            "`retain_graph=True` is not the fix: the earlier call freed part of the "
            "graph before it failed."
        )
    leaves = leaves_under(recording, [node.id])
    updated = [leaf for leaf in leaves if history.was_updated(recording, leaf, earlier.id)]
    # With several calls in a step, the one that fails need not be the one that freed it.
    since = (each for each in history.finished_passes(recording, failed.id) if each.id > node.id)
    is_next_step = any(each.stack == failed.stack for each in (earlier, *since))
    if crossings and (fix := remedies.for_a_bypassed_hook(*crossings[0])):
        return fix, "A `.detach()` would freeze the weight, and `retain_graph=True` keeps it stale."
    if updated and (fix := remedies.for_a_rebound_leaf(recording, node.op, leaves)):
        return fix, "A `.detach()` would stop its training, and `retain_graph=True` hide the bug."
    if not updated and not (is_next_step and crossings):
        return _for_a_shared_part(recording, failed, earlier, leaves)
    why = (
        f"{phrases.names_of(recording, updated)} changed in between, so the old "
        "graph is out of date"
        if updated
        else "every step would go back through all the earlier ones, and keep them in memory"
    )
    verdict = f"`retain_graph=True` would only hide the bug: {why}."
    if not crossings:
        return Fix(
            "Run the forward pass again before the second backward call.", node.place
        ), verdict
    carrier, old = crossings[0]
    lines = {str(op.place) for op in history.latest_ops(recording) if op.id > earlier.id}
    if not (is_next_step or _has_other_leaves(recording, failed, old)):
        advice = "Run the forward pass again for the second loss, after the step."
        return Fix(f"{advice} A `.detach()` would leave that loss no graph.", old.place), verdict
    if not is_next_step:
        return Fix(
            f"If the second loss should train {phrases.names_of(recording, updated)}, run the "
            "forward pass again after the step. If not, `.detach()` the old result "
            f"{naming.at(carrier.place)}.",
            carrier.place,
        ), verdict
    if old.op is None or str(old.place) not in lines:
        takes_a_part = op_facts.PICK_NODES[carrier.name] or failed.is_grad
        if takes_a_part and not (updated or _has_other_leaves(recording, failed, old)):
            return _retaining(earlier, failed)
        inputs = phrases.names_of(recording, leaves_under(recording, [old.id])) or "its inputs"
        if not updated:
            verdict = "`retain_graph=True` would end the error too, but keep that graph in memory."
        return Fix(
            f"It is computed once, {naming.at(old.place)}. If it is to stay fixed, as a target or "
            f"an old policy's result is, `.detach()` it there. If {inputs} should train through "
            "it, compute it anew in each step.",
            old.place,
        ), verdict
    fix = remedies.for_carried_state(recording, earlier, failed, crossings, tensor)
    if not (updated or any(step.id > earlier.id for step in recording.steps)):
        once = "Or, as no step lies between them, add up the losses and call `backward` once."
        fix = replace(fix, message=f"{fix.message} {once}")
    return fix, verdict


def _has_other_leaves(recording: Recording, failed: Backward, old: Node) -> bool:
    """The pass would reach some without going through this node."""
    others = reachable_from(recording, failed.roots, stopping_at={old.id})
    return any(key not in recording.nodes or recording.nodes[key].leaf for key in others if key)


def _retaining(earlier: Backward, failed: Backward) -> tuple[Fix, str]:
    rewrite = derivatives.retaining_the_graph(earlier, failed)
    return (
        Fix(f"Pass `retain_graph=True` {naming.at(earlier.place)}.", earlier.place, rewrite),
        "`retain_graph=True` is a true fix here: no weight under the shared part has changed in "
        "between.",
    )


def _for_a_shared_part(
    recording: Recording, failed: Backward, earlier: Backward, leaves: list[TensorState]
) -> tuple[Fix, str]:
    if earlier.is_partial:
        return _retaining(earlier, failed)
    if not failed.is_partial and _is_repeated(earlier, failed):
        return Fix(
            "Call `backward` once for each forward pass: drop one of the two calls, or compute "
            "the loss anew between them.",
            failed.place,
        ), "`retain_graph=True` would add the same gradient twice."

    if not _may_train_apart(recording, earlier, failed):
        return _retaining(earlier, failed)
    names = phrases.names_of(recording, leaves)
    if edit := detaching.for_the_first_loss(recording, earlier, failed, leaves):
        return Fix(
            f"Give the first loss a `.detach()` of the shared result. What it adds to {names} "
            "is cleared before any step applies it.",
            edit.place,
            edit,
        ), "`retain_graph=True` would train the same, but computes those gradients for nothing."
    return Fix(
        f"If one of the losses should not train {names}, give it a forward pass of its own from "
        "a `.detach()`, as a discriminator's loss takes `fake.detach()`. Only if both should, "
        f"pass `retain_graph=True` {naming.at(earlier.place)}.",
        earlier.place,
    ), f"With `retain_graph=True` alone, both losses add to the gradient of {names}."


def _is_repeated(earlier: Backward, failed: Backward) -> bool:
    """The same loss went backward twice. A Jacobian's rows share roots too, but pass `gradient`."""
    is_seeded = failed.op is not None and len(failed.op.inputs) > len(failed.outputs)
    return earlier.roots == failed.roots and not is_seeded


def _may_train_apart(recording: Recording, earlier: Backward, failed: Backward) -> bool:
    """Whether each of the two losses may be meant for weights of its own."""
    first, second = (reachable_from(recording, each.roots) for each in (earlier, failed))
    nodes = recording.nodes

    def weights_taken_by(keys: set[int]) -> set[int]:
        parents = (parent for key in keys if key in nodes for parent in nodes[key].parents)
        return {leaf.storage for key in parents if key in nodes and (leaf := nodes[key].leaf)}

    # Both losses run the same module on the shared result, as they do a discriminator.
    twice = weights_taken_by(first - second) & weights_taken_by(second - first)
    has_stepped = any(
        history.was_updated(recording, leaf, earlier.id)
        for leaf in leaves_under(recording, earlier.roots)
    )
    is_applied_twice = bool(twice - weights_taken_by(first & second))
    return (
        has_stepped
        or is_applied_twice
        or _steps_several_optimizers([*earlier.stack, *failed.stack])
    )


def _steps_several_optimizers(frames: Iterable[Place]) -> bool:
    """Whether the running functions, or their classes, build or step more than one optimizer.

    This reads the source, since an optimizer that was built before tracing began is not in the
    record until it steps.
    """
    nodes = {node for frame in frames for node in _code_around(frame)}
    stepped = {
        ast.unparse(node.func.value)
        for node in nodes
        if isinstance(node, ast.Call)
        and isinstance(node.func, ast.Attribute)
        and (node.func.attr == "zero_grad" or (node.func.attr == "step" and not node.args))
    }
    # A scheduler has a `step` too. It is built from the optimizer.
    stepped -= {
        ast.unparse(node.targets[0])
        for node in nodes
        if isinstance(node, ast.Assign)
        and isinstance(node.value, ast.Call)
        and any(ast.unparse(each) in stepped for each in node.value.args[:1])
    }
    looped = {
        ast.unparse(name)
        for node in nodes
        if isinstance(node, (ast.For, ast.comprehension))
        for name in ast.walk(node.target)
        if isinstance(name, ast.Name)
    }
    built = [
        node
        for node in nodes
        if isinstance(node, ast.Call)
        and isinstance(node.func, ast.Attribute)
        and ast.unparse(node.func.value) in ("torch.optim", "optim")
    ]
    repeated = {
        each for node in nodes if isinstance(node, _COMPREHENSIONS) for each in ast.walk(node)
    }
    is_one_of_many = any(name in looped or name.endswith("]") for name in stepped) or any(
        node in repeated for node in built
    )
    return len(stepped) > 1 or len(built) > 1 or is_one_of_many


def _code_around(frame: Place) -> Iterator[ast.AST]:
    node = expression_at(frame) if frame.is_user else None
    if node is None:
        return iter(())
    classes = (each for each in ancestors_of(frame, node) if isinstance(each, ast.ClassDef))
    owner = next(classes, None)
    return ast.walk(owner) if owner else own_nodes(scope_around(frame, node))
