"""`freed-graph`: "Trying to backward through the graph a second time".

The finding names the backward call that freed the node. The cause is the first call after it that
took a tensor of the old graph, or, if both losses were built before it, that backward call itself.

`retain_graph=True` is the fix only if no weight under the shared part has changed in between,
and the line is not a loop's next step. Otherwise it would turn this error into a stale-value error
or a leak, and the finding says to detach the carried state, or to recompute the cached value.
"""

from __future__ import annotations

from collections import defaultdict

from workbench.record import history, naming
from workbench.record.events import Backward, Failure, Node, Recording
from workbench.record.findings import Evidence, Finding, Fix
from workbench.record.messages import is_freed_graph
from workbench.record.paths import reachable_from
from workbench.record.tensors import TensorState
from workbench.rules.support import parameters, phrases, rewrites
from workbench.rules.support.rule import Rule

KIND = "freed-graph"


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
    rows = [
        Evidence("built", node.place, node.name + naming.in_module(node.op), event=node.id),
        Evidence(
            "freed", earlier.place, "" if earlier.finished else "which then failed", carrier is None
        ),
    ]
    tensor = _carried_tensor(carrier, old) if carrier and old else None
    name = naming.tensor_name(recording, tensor, carrier.id) if carrier and tensor else "a result"
    if carrier:
        rows.append(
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
        evidence=(*rows, Evidence("needed", failed.place)),
        node=node,
        fix=fix,
        notes=(verdict,),
        certain=carrier is None or carrier.op is not None,
    )


def _crossings(
    recording: Recording, failed: Backward, earlier: Backward, broken: Node
) -> list[tuple[Node, Node]]:
    """The first new nodes that lead to `broken`, each with the old node that it joins."""
    outlines = recording.outlines
    children = defaultdict(list)
    for key in reachable_from(recording, failed.roots):
        for parent in outlines[key].parents if key in outlines else ():
            children[parent].append(key)
    old, seen, pairs = [broken.id], {broken.id}, []
    for key in old:
        for child in children[key]:
            if (outlines[child].op_id or child) > earlier.id:
                pairs.append((child, key))
            elif child not in seen:
                seen.add(child)
                old.append(child)
    return [(recording.nodes[new], recording.nodes[key]) for new, key in sorted(pairs)[:2]]


def _carried_tensor(carrier: Node, old: Node) -> TensorState | None:
    storages = {tensor.storage for tensor in old.outputs}
    return next((tensor for tensor in carrier.inputs if tensor.storage in storages), None)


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
    leaves = parameters.leaves_under(recording, [node.id])
    updated = [
        leaf for leaf in leaves if any(history.writes_to(recording, leaf.storage, earlier.id))
    ]
    is_next_step = earlier.stack == failed.stack
    if not updated and not (is_next_step and crossings):
        rewrite = rewrites.with_keyword(earlier.place, "retain_graph", "True")
        return (
            Fix(
                f"Pass `retain_graph=True` {phrases.at(earlier.place)}, or add the "
                "losses and call `backward` once.",
                earlier.place,
                rewrite,
            ),
            "`retain_graph=True` is a true fix here: no weight under the shared part "
            "has changed in between.",
        )
    why = (
        f"{parameters.names_of(recording, updated)} changed in between, so the old "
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
    site = recording.sites.get(old.op.id) if old.op else None
    since = [key for key in recording.ops if key > earlier.id]
    lines = {str(recording.ops[key].place) for key in since[-5000:]}
    if site is None or str(old.place) not in lines:
        return Fix(
            f"It is computed once, {phrases.at(old.place)}. Compute it anew in each step, or "
            "`.detach()` it there if its inputs should not train.",
            old.place,
        ), verdict
    own = recording.sites.get(carrier.op.id) if carrier.op else None
    is_once = len(crossings) == 1 and sum(recording.sites.get(key) is own for key in since) == 1
    rewrite = rewrites.on_operand(carrier.op, tensor, "detach") if is_once and tensor else None
    return Fix(
        "`.detach()` it where it passes from one step to the next.", carrier.place, rewrite
    ), verdict


RULE = Rule(KIND, explain)
