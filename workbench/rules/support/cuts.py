"""What the rules about a cut graph share: which cut to name, and how to mend it."""

from __future__ import annotations

import ast
from bisect import bisect_left
from collections.abc import Iterator, Sequence
from dataclasses import replace

from workbench.record import naming
from workbench.record.events import Backward, Failure, GradSwitch, Op, Recording, tensors_in
from workbench.record.findings import Evidence, Fix
from workbench.record.flow import Cut, Cutting, Flow, any_gradient
from workbench.record.messages import is_unused_input, lacks_a_graph
from workbench.record.source import principal_place
from workbench.record.syntax import assigned_to, expression_at, own_nodes, parent_of, scope_around
from workbench.record.tensors import TensorState
from workbench.rules.support import phrases, rewrites

_RIVALS_SHOWN, _OPS_SEARCHED = 3, 5000
_DOES = {
    Cutting.NUMBER: "turns it into a plain number",
    Cutting.REWRAP: "copies the values into a new tensor",
    Cutting.FIRST_DERIVATIVE: "gives a gradient with no graph",
    Cutting.DISCRETE: "has no derivative",
    Cutting.FLAT: "has a derivative of zero",
    Cutting.FUNCTION: "gives a result with no graph",
    Cutting.DETACH: "leaves the graph behind",
    Cutting.GRAD_OFF: "runs with gradients off",
}


def differentiated(op: Op) -> tuple[list[TensorState], list[TensorState]]:
    """The outputs of a call of `backward` or `grad`, and its `inputs`."""
    outputs = list(tensors_in(op.arguments[0].value)) if op.arguments else []
    return outputs, list(tensors_in(op.argument("inputs")))


def cuts_behind(recording: Recording, failure: Failure) -> list[Cut] | None:
    """None unless torch complains that something has no graph, or is not in one."""
    if failure.op is None:
        return None
    outputs, inputs = differentiated(failure.op)
    if lacks_a_graph(failure.message):
        bare = [output for output in outputs if not output.requires_grad]
        return Flow(recording, bare, failure.op.id, only_constants=True).cuts(any_gradient)[0]
    if is_unused_input(failure.message):
        return starving_cuts(Flow(recording, outputs, failure.op.id), inputs)
    return None


def starving_cuts(flow: Flow, tensors: Sequence[TensorState]) -> list[Cut]:
    """Those that leave some of the tensors with no other way to the end. Seed i is tensor i."""
    bits = {(t.storage, t.identity): 1 << i for i, t in enumerate(tensors) if t.requires_grad}
    cuts, surviving = flow.cuts(lambda tensor: bits.get((tensor.storage, tensor.identity), 0))
    return [cut._replace(seeds=cut.seeds & ~surviving) for cut in cuts if cut.seeds & ~surviving]


def switch_before(recording: Recording, op: Op) -> GradSwitch | None:
    ids = list(recording.grad_switches)
    index = bisect_left(ids, op.id)
    is_inference = any(output.version is None for output in op.outputs)
    return recording.grad_switches[ids[index - 1]] if index and not is_inference else None


def grouped(recording: Recording, cuts: Sequence[Cut]) -> list[Cut]:
    """One for each line, or each stretch with gradients off. The least likely to be meant first."""
    groups: dict[object, Cut] = {}
    for cut in cuts:
        key: object = str(cut.op.place)
        if cut.how is Cutting.GRAD_OFF:
            switch = switch_before(recording, cut.op)
            key = ("off", switch and str(principal_place(switch.stack)))
        elif cut.how is Cutting.FUNCTION:
            cut = cut._replace(op=_application_around(recording, cut.op))
            key = str(cut.op.place)
        elif _is_wrapped_unseen(cut):
            cut = cut._replace(op=_at_the_wrapping(cut.op))
        first = groups.setdefault(key, cut)
        groups[key] = first._replace(
            seeds=first.seeds | cut.seeds, is_last=first.is_last or cut.is_last
        )
    mendable = [cut for cut in groups.values() if cut.is_last] or list(groups.values())
    return sorted(mendable, key=lambda cut: (cut.how, -cut.seeds.bit_count(), -cut.op.id))


def _application_around(recording: Recording, op: Op) -> Op:
    ids = list(recording.ops)
    end = bisect_left(ids, op.id) + 1
    earlier = (recording.ops[key] for key in reversed(ids[max(end - _OPS_SEARCHED, 0) : end]))
    return next(
        (each for each in earlier if each.name.endswith(".apply") and not each.in_function), op
    )


def cut_evidence(recording: Recording, cut: Cut, is_cause: bool = True) -> Iterator[Evidence]:
    if is_cause and cut.how is Cutting.GRAD_OFF and (switch := switch_before(recording, cut.op)):
        yield Evidence("off", principal_place(switch.stack), "turns gradients off")
    op, does = cut.op, _DOES[cut.how]
    if _is_wrapped_unseen(cut):
        does = "is then wrapped in a new leaf"
    detail = f"{naming.op_name(op)}{naming.in_module(op)} {does}"
    yield Evidence("cut" if is_cause else "also cut", op.place, detail, is_cause, op.id)


def _is_wrapped_unseen(cut: Cut) -> bool:
    """No mode sees `nn.Parameter(t)` or `Variable(t)`, so the call that made `t` stands in."""
    return (
        cut.how is Cutting.REWRAP
        and any(o.requires_grad for o in cut.op.outputs)
        and (cut.op.name not in ("tensor", "new_tensor"))
    )


def _at_the_wrapping(op: Op) -> Op:
    """Moved to the line that hands its variable to `Parameter` or `Variable`, if one does."""
    place, made = op.place, expression_at(op.place)
    name = assigned_to(place) if place else None
    if place is None or made is None or name is None:
        return op
    lines = [
        node.lineno
        for node in own_nodes(scope_around(place, made))
        if isinstance(node, ast.Call)
        and ast.unparse(node.func).endswith(("Parameter", "Variable"))
        and any(ast.unparse(arg) == name for arg in node.args)
        and node.lineno >= place.line
    ]
    if not lines:
        return op
    source = place.lines[min(lines) - 1].strip()
    return replace(op, stack=(replace(place, line=min(lines), source=source, span=None),))


def is_settled(cuts: Sequence[Cut]) -> bool:
    """Whether the first of some grouped cuts is beyond doubt."""
    first, place = cuts[0], cuts[0].op.place
    if _is_wrapped_unseen(first):
        return place is not None and any(w in place.source for w in ("Parameter(", "Variable("))
    return not any(other.how is first.how and other.seeds & first.seeds for other in cuts[1:])


def rival_evidence(recording: Recording, cuts: Sequence[Cut]) -> Iterator[Evidence]:
    for cut in cuts[1 : 1 + _RIVALS_SHOWN]:
        yield from cut_evidence(recording, cut, is_cause=False)


def mending(recording: Recording, cut: Cut) -> Fix:
    op, place = cut.op, cut.op.place
    name = naming.op_name(op)
    if cut.how is Cutting.NUMBER:
        is_direct = cut.reader is not None and bool(cut.reader.inputs)
        advice = "Keep it a tensor on its way to the loss, and join several with `torch.stack`."
        return Fix(advice, place, rewrites.dropping(place, "item") if is_direct else None)
    if cut.how is Cutting.REWRAP:
        is_list = bool(op.arguments) and isinstance(op.arguments[0].value, tuple)
        if op.name == "tensor" and is_list:
            is_bare = len(op.arguments) == 1 and all(t.shape == () for t in op.inputs)
            is_flat = is_bare and len(op.inputs) == len(op.arguments[0].value)  # type: ignore[arg-type]
            rewrite = rewrites.renaming(place, "tensor", "stack") if is_flat else None
            return Fix(
                "Join the tensors with `torch.stack`, which keeps their graphs.", place, rewrite
            )
        return Fix("Use the tensor itself, or a `.clone()` of it, and do not wrap it anew.", place)
    if op.name == "normal":
        return Fix(
            "Draw the noise apart, `mean + std * torch.randn_like(mean)`, or use `rsample`.", place
        )
    if cut.how in (Cutting.DISCRETE, Cutting.FLAT):
        return Fix(
            f"Use a smooth stand-in for `{name}`, such as a softmax or a sigmoid, or pass the "
            "gradient straight through: `soft + (hard - soft).detach()`.",
            place,
        )
    if cut.how is Cutting.FUNCTION:
        if op.name.startswith("CheckpointFunction"):
            return Fix(
                "A reentrant checkpoint keeps a graph only if one of its inputs requires grad. "
                "Pass `use_reentrant=False`.",
                place,
                rewrites.with_keyword(place, "use_reentrant", "False"),
            )
        return Fix("Pass each tensor that should get a gradient as an argument of `apply`.", place)
    if cut.how is Cutting.GRAD_OFF:
        switch = switch_before(recording, op)
        block = f"what {principal_place(switch.stack)} turns off" if switch else "`inference_mode`"
        return Fix(
            f"Move this call out of {block}. To freeze weights and still let a gradient through "
            "them, use `requires_grad_(False)`.",
            place,
        )
    if op.name == "set_data":
        return Fix("Pass the computed weights in, as with `torch.func.functional_call`.", place)
    if op.name in ("detach", "data") and not _feeds_numpy(op):
        spelling = ".detach()" if op.name == "detach" else ".data"
        return Fix(f"Drop `{spelling}`.", place, rewrites.dropping(place, op.name))
    return Fix(
        f"Compute this with torch's ops, on the tensor that has the graph {phrases.at(place)}.",
        place,
    )


def _feeds_numpy(op: Op) -> bool:
    node = expression_at(op.place)
    while op.place and node is not None and not isinstance(node, ast.stmt):
        if isinstance(node, ast.Attribute) and node.attr in ("numpy", "tolist", "item"):
            return True
        node = parent_of(op.place, node)
    return False


def pass_of(recording: Recording, op: Op) -> Backward | None:
    """The pass that a call of `grad` ran."""
    return next((each for each in recording.backwards.values() if each.id > op.id), None)
