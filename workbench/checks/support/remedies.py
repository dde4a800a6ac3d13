"""Fixes that several checks offer: for a NaN, a cut graph, and a write to a saved tensor."""

from __future__ import annotations

import ast
import itertools
import re
from collections.abc import Sequence
from dataclasses import replace

from workbench.analysis import cuts, expressions, history, naming, op_facts, weights
from workbench.analysis.dataflow import Cut, CutReason
from workbench.analysis.edits import blocks, derivatives, detaching, rewrites
from workbench.analysis.paths import carried_tensor, reach_of
from workbench.analysis.syntax import ancestors_of, expression_at, last_name
from workbench.checks.support import odd_cuts, phrases
from workbench.record.findings import Evidence, Finding, Fix, Rewrite, Severity
from workbench.record.frames import DISTRIBUTIONS_FOLDER
from workbench.record.graph import Backward, Node
from workbench.record.ops import TORCHSCRIPT, Op
from workbench.record.readings import NonfiniteGradient
from workbench.record.recording import Recording
from workbench.record.source import principal_place
from workbench.record.tensors import TensorState

_AT_ZERO = "Keep its input above 0, as with `.clamp(min=1e-12)` or by adding a small number."
_NOTHING_TO_AVERAGE = (
    "Check that there is something to average: no empty selection, and not only ignored targets."
)
_BY_OP = (
    (
        r"exp|exp2|expm1|cosh|sinh",
        "Stay in logs, with `log_softmax`, `logsumexp` or `softplus`, or subtract "
        "the maximum first.",
    ),
    (
        r"log|log2|log10|xlogy",
        f"{_AT_ZERO} After a softmax or a sigmoid, use `log_softmax` or `logsigmoid`.",
    ),
    (r"log1p", "Keep its input above -1, as with `.clamp(min=-1 + 1e-6)`."),
    (r"sqrt|rsqrt|[ri]?pow|float_power|lgamma|digamma|(special_)?entr", _AT_ZERO),
    (r"(special_)?logit", "Pass `eps=1e-6`, which keeps its input inside 0 and 1."),
    (r"acosh|arccosh", "Keep its input above 1, as with `.clamp(min=1 + 1e-6)`."),
    (
        r"r?(true)?div|true_divide|reciprocal|addcdiv|floor_?div(ide)?|remainder|f?mod",
        "Keep the divisor away from 0, as by adding a small number to it.",
    ),
    (
        r"acos|asin|atanh|arccos|arcsin|arctanh|erfinv",
        "Clamp its input just inside the range, as with `.clamp(-1 + 1e-6, 1 - 1e-6)`.",
    ),
    (
        r"std|var|std_mean|var_mean",
        "It needs two or more elements that differ. Use `(x.var(correction=0) + eps).sqrt()`.",
    ),
    (
        r"atan2|hypot|norm|cdist|angle",
        "Keep its inputs away from the origin, as by adding a small number.",
    ),
    (r"mean|nanmean|cross_entropy|nll_loss", _NOTHING_TO_AVERAGE),
    (
        r"poisson_nll_loss",
        "Its input is the log of the rate, and has to stay below about 80. With "
        "`log_input=False` it is the rate itself, which `softplus` keeps above 0.",
    ),
    (
        r"ctc_loss",
        "A target needs a frame for each label, and one more between two equal labels. Drop the "
        "samples whose input is shorter than that, or pass `zero_infinity=True`.",
    ),
    (
        r"(linalg_)?(svd|eigh?|qr|cholesky|inv|det|logdet|slogdet)",
        "Keep the matrix well conditioned, with distinct eigenvalues, as by adding a "
        "small diagonal.",
    ),
    (
        r"to|half|type|type_as",
        "The values are past the range of the new dtype. Scale them, or use bfloat16.",
    ),
)
_FROM_A_MASK = (
    "Leave each row at least one unmasked entry, and no target masked. Or mask with "
    "`torch.finfo(dtype).min` instead of an infinity."
)
_TOO_LARGE = (
    "The result is past the range of its dtype. Make its input smaller, as by normalising the data "
    "or lowering the rate that grew it, or compute it in a wider dtype."
)
_EPS_IN_FLOAT16 = (
    "Compute it in float32, with `.float()` on its inputs. In float16 its `eps` rounds to 0, so a "
    "vector of zeros is divided by 0."
)
_AT_THE_EDGE = (
    "Keep the value strictly inside the distribution's support, as with "
    "`.clamp(1e-6, 1 - 1e-6)` for a `Beta`, and its parameters strictly inside their ranges."
)
_IN_GENERAL = "Keep its inputs in the range where it is finite, or compute it in a wider dtype."
_MASKING_IS_TOO_LATE = (
    " Guard the input itself: a `where` or a mask on the result still multiplies this "
    "derivative by 0."
)
DIFFERENTIABLE_BACKWARD = (
    "Write its backward with differentiable torch ops, from saved inputs and outputs alone, and "
    "with no `@once_differentiable`. Or have it apply a second Function."
)
REGISTER_THEM = (
    "Register them, so that `parameters()` lists them: keep layers in an `nn.ModuleList` "
    "or `nn.ModuleDict`, and tensors as an `nn.Parameter` attribute or in an "
    "`nn.ParameterList`. Convert a tensor before it is wrapped in `nn.Parameter`."
)
_RECOMPUTED_BY_A_HOOK = {
    "torch/nn/utils/weight_norm.py": "use `nn.utils.parametrizations.weight_norm`, {}",
    "torch/nn/utils/spectral_norm.py": "use `nn.utils.parametrizations.spectral_norm`, {}",
    "torch/nn/utils/prune.py": "multiply its `_orig` by its `_mask` before each such read",
}
_TRAINS_THROUGH_IT = "keeps every forward value, and lets the loss train what comes before this"


def remedy_for(op: Op | None, value: str, is_in_backward: bool, is_from_mask: bool = False) -> str:
    # Only a row that is all -inf gives the backward of `logsumexp` a NaN.
    if is_from_mask or (op and op.name == "logsumexp" and is_in_backward):
        return _FROM_A_MASK
    if op and op.inputs and op.inputs[0].is_empty:
        return _NOTHING_TO_AVERAGE
    if op and op.name == "binary_cross_entropy" and is_in_backward:
        given, target = op.inputs[:2]
        if target.requires_grad and not given.requires_grad:
            return phrases.swap_the_two()
    if op and op.name in ("normalize", "cosine_similarity") and op.inputs[0].dtype == "float16":
        return _EPS_IN_FLOAT16
    if op and op.name in ("log", "log1p", "xlogy") and _is_in_a_log_prob(op):
        return _AT_THE_EDGE
    if op and value != "nan" and _has_overflowed(op, is_in_backward):
        return _TOO_LARGE
    name = op.name.strip("_").removeprefix("foreach_") if op else ""
    advice = next((text for names, text in _BY_OP if re.fullmatch(names, name)), _IN_GENERAL)
    if op and op.inputs and _rounds_away(advice, dtype := op.inputs[0].dtype):
        advice += f" Call `.float()` on it before that, since {dtype} would round the guard away."
    return advice + (_MASKING_IS_TOO_LATE if is_in_backward else "")


def _rounds_away(advice: str, dtype: str) -> bool:
    """bfloat16 holds numbers as small as float32 does, but no more of them near 1."""
    if dtype == "float16":
        return re.search(r"1e-\d|small|\beps\b", advice) is not None
    return dtype == "bfloat16" and "1e-6" in advice


def _is_in_a_log_prob(op: Op) -> bool:
    own = op.stack[-1] if op.stack else None
    return bool(own and own.label.startswith(DISTRIBUTIONS_FOLDER) and own.function == "log_prob")


def _has_overflowed(op: Op, is_in_backward: bool) -> bool:
    """Given that it made an infinity. Outside their domain, these ops make NaN."""
    if op.name.strip("_") in ("pow", "ipow", "float_power", "rpow"):
        # Neither `x ** 2` nor `2 ** x` has a pole.
        return any(isinstance(each, int | float) and each >= 1 for each in op.given[:2])
    return not is_in_backward and op_facts.INFINITE_ONLY_BY_OVERFLOW[op.name]


def _limits_for(op: Op) -> str | None:
    """The arguments of a `clamp` that keeps the op's input where its slope is finite."""
    if op.name in ("acos", "asin", "arccos", "arcsin"):
        return "-1 + 1e-6, 1 - 1e-6"
    power = op.given[-1] if op.name in ("pow", "__pow__") else None
    is_a_root = op.name == "sqrt" or (isinstance(power, float) and 0 < power < 1)
    return "min=1e-12" if is_a_root else None


def guarding_the_input(recording: Recording, op: Op) -> Rewrite | None:
    """For an op whose slope was infinite, though the loss was finite."""
    found, limits = expressions.expression_of(op), _limits_for(op)
    operand = expressions.operand_at(op, found.node, 0) if found and limits else None
    if not (found and limits and operand) or op.inputs[0].dtype not in ("float32", "float64"):
        return None
    # The program may rely on the NaN, or another line may have made one as well.
    if any("nan" in other.name for other in history.latest_ops(recording)):
        return None
    spoiled = (row.node.op for row in recording.readings if isinstance(row, NonfiniteGradient))
    if any(other and _limits_for(other) and other.place != op.place for other in spoiled):
        return None
    rewrite = rewrites.calling([expressions.Expression(found.place, operand)], "clamp", limits)
    return rewrites.saying(
        rewrite, "moves inputs past that limit onto it, and gives them no gradient"
    )


# A cut graph. The cut may be deliberate, and undoing such a cut would train other weights.


def for_a_cut(recording: Recording, cut: Cut, is_only_suspect: bool) -> Fix:
    """A `detach()` or a `no_grad` block is undone outright only if nothing else can be at fault."""
    if odd := odd_cuts.fix_for(recording, cut):
        return odd
    fix = undo_cut(recording, cut)
    if is_only_suspect or not is_often_deliberate(cut):
        return fix
    return on_condition(fix, "If what comes before this line should train")


def on_condition(fix: Fix, condition: str) -> Fix:
    """The fix with a condition and no edit, since only the user knows whether it holds."""
    return Fix(f"{condition}, {fix.message[0].lower()}{fix.message[1:]}", fix.place)


def is_often_deliberate(cut: Cut) -> bool:
    return cut.reason in (CutReason.DETACH, CutReason.GRAD_OFF)


def undo_cut(recording: Recording, cut: Cut) -> Fix:
    fix = _way_around(recording, cut)
    return replace(fix, rewrite=rewrites.saying(fix.rewrite, _TRAINS_THROUGH_IT))


def _way_around(recording: Recording, cut: Cut) -> Fix:
    op, place = cut.op, cut.op.place
    name = naming.op_name(op)
    if cut.reason is CutReason.NUMBER:
        advice = "Keep it a tensor on its way to the loss, and join several with `torch.stack`."
        return Fix(advice, place, _without_item(cut))
    if cut.reason is CutReason.REWRAP or cuts.is_unrecorded_rewrap(cut):
        items = op.arguments[0].value if op.arguments else None
        if op.name == "tensor" and isinstance(items, tuple):
            kinds = {(t.shape, t.dtype, t.device) for t in op.inputs}
            is_alike = kinds == {((), t.dtype, t.device) for t in op.outputs}
            is_flat = is_alike and len(op.arguments) == 1 and len(op.inputs) == len(items)
            rewrite = rewrites.renaming(place, "tensor", "stack") if is_flat else None
            return Fix(
                "Join the tensors with `torch.stack`, which keeps their graphs.", place, rewrite
            )
        if any(naming.parameter_name(recording, each) for each in op.outputs):
            return Fix(odd_cuts.TO_FUNCTIONAL_CALL, place)
        advice = "Use the tensor itself or a `.clone()` of it, and do not wrap it anew."
        return Fix(advice, place, derivatives.unwrapping_a_loss(op))
    if op.name == "normal":
        return Fix(
            "Draw the noise apart, `mean + std * torch.randn_like(mean)`, or use `rsample`.", place
        )
    if fix := odd_cuts.inside_a_library(recording, cut) or odd_cuts.past_its_backward(op):
        return fix
    if cut.reason is CutReason.DISCRETE and op_facts.HOLDS_NO_DATA[op.name]:
        return Fix(
            f"Give `{name}` only numbers, and then scale and shift its result by the tensor, as in "
            "`start + (end - start) * torch.linspace(0, 1, steps)`.",
            place,
        )
    if cut.reason in (CutReason.DISCRETE, CutReason.FLAT):
        return Fix(
            f"Use a smooth stand-in for `{name}`, such as a softmax or a sigmoid, or pass the "
            "gradient straight through: `soft + (hard - soft).detach()`.",
            place,
        )
    if cut.reason is CutReason.FUNCTION:
        if op.name == TORCHSCRIPT:
            return Fix("Look in it for a `detach`, a `no_grad` or an op with no derivative.", place)
        if op.name.startswith("CheckpointFunction"):
            return Fix(
                "A reentrant checkpoint keeps a graph only if one of its inputs requires grad. "
                f"Pass it `use_reentrant=False`.{phrases.library_checkpoint_note(place)}",
                place,
                rewrites.not_reentrant(place),
            )
        return odd_cuts.for_a_function(recording, cut)
    if cut.reason is CutReason.NO_ARGUMENT:
        return Fix(odd_cuts.AS_AN_ARGUMENT, place)
    if cut.reason is CutReason.NONE_RETURNED:
        return Fix("Return a gradient for each argument that `ctx.needs_input_grad` marks.", place)
    if cut.reason is CutReason.GRAD_OFF:
        switch = cuts.switch_before(recording, op)
        block = f"what {principal_place(switch.stack)} turns off" if switch else "`inference_mode`"
        if cuts.feeds_another_loss(recording, cut):
            advice = f"Move this call out of {block}, and give any other loss that takes its result"
            return Fix(f"{advice} a `.detach()` of it.", place)
        return Fix(
            f"Move this call, and all that leads from it to the loss, out of {block}. To freeze "
            "weights and still let a gradient through them, use `requires_grad_(False)`.",
            place,
            blocks.out_of_its_block(op, principal_place(switch.stack)) if switch else None,
        )
    if op.name == "set_data":
        return Fix("Pass the computed weights in, as with `torch.func.functional_call`.", place)
    if op.name in ("detach", "data") and not _feeds_numpy(op):
        spelling = ".detach()" if op.name == "detach" else ".data"
        if cuts.feeds_another_loss(recording, cut):
            advice = f"Compute this loss from the tensor itself, from before `{spelling}`."
            return Fix(f"{advice} Keep that for the other line that takes its result.", place)
        if any(_needs_no_graph(recording, run) for run in expressions.runs_of(recording, op)):
            return Fix(f"Give the loss the tensor itself, from before `{spelling}`.", place)
        return Fix(f"Drop `{spelling}`.", place, rewrites.dropping(place, op.name))
    return Fix(
        f"Compute this with torch's ops, on the tensor that has the graph {naming.at(place)}.",
        place,
    )


def _without_item(cut: Cut) -> Rewrite | None:
    """Drop `.item()`, if the number goes straight into arithmetic with tensors of its dtype."""
    op, reader = cut.op, cut.reader
    own, taker = expressions.expression_of(op), expressions.expression_of(reader)
    if own is None or taker is None or reader is None or not reader.inputs:
        return None
    source = op.inputs[0]
    kinds = {(each.dtype, each.device) for each in (source, *reader.inputs)}
    for node in ancestors_of(*own):
        if not isinstance(node, (ast.BinOp, ast.UnaryOp, ast.AugAssign)):
            break
        if node is taker.node and source.shape == () and len(kinds) == 1:
            return rewrites.dropping(own.place, "item")
    return None


def _needs_no_graph(recording: Recording, op: Op) -> bool:
    """The program writes to the detached tensor, makes a leaf of it, or hands it to NumPy."""
    return any(
        op_facts.SETS_REQUIRES_GRAD[use.op.name]
        or op_facts.EXPORTS_TO_NUMPY[use.op.name]
        or any(write.before.is_same_tensor(output) for write in use.op.writes)
        for output in op.outputs
        for use in history.uses_of(recording, output.storage, op.id + 1)
        if use.tensor.is_same_tensor(output)
    )


def _feeds_numpy(op: Op) -> bool:
    node = expression_at(op.place)
    around = ancestors_of(op.place, node) if op.place and node else ()
    return any(getattr(each, "attr", None) in ("numpy", "tolist", "item") for each in around)


# A gradient that is differentiated again, but has no graph.


def without_graph(
    recording: Recording, grad: Op, outcome: str, later: list[Evidence], severity: Severity
) -> Finding | None:
    """The finding for a `grad` call. It is None if the gradient is constant with a graph too."""
    first = cuts.pass_of(recording, grad)
    if first is not None and first.create_graph:
        return graphless_function(first, outcome, later, severity)
    advice, call = "Pass `create_graph=True`.", expression_at(grad.place) or ast.Pass()
    if "retain_graph=False" in ast.unparse(call):
        advice = "Pass `create_graph=True` in place of `retain_graph=False`."
    rewrite = derivatives.creating_graphs(grad)
    return Finding(
        "double-backward",
        f"a gradient was taken without `create_graph`, so {outcome}",
        evidence=(Evidence("derived", grad.place, "with no graph", True, grad.id), *later),
        fix=Fix(advice, grad.place, rewrites.saying(rewrite, _TRAINS_THROUGH_IT)),
        notes=(
            "`retain_graph` keeps the old graph; only `create_graph` builds the gradient's own.",
        ),
        severity=severity,
    )


def graphless_function(
    first: Backward, outcome: str, later: list[Evidence], severity: Severity
) -> Finding | None:
    if not first.graphless:
        return None
    node = first.graphless[0]
    name = naming.forward_name(node)
    return Finding(
        "double-backward",
        f"the backward of {name} drops the graph of its gradient, so {outcome}",
        evidence=(
            phrases.forward_evidence(node, is_cause=True),
            Evidence("derived", first.place, "create_graph=True"),
            *later,
        ),
        node=node,
        fix=Fix(DIFFERENTIABLE_BACKWARD, node.place),
        severity=severity,
    )


# A graph that one step hands to the next.


def for_a_bypassed_hook(carrier: Node, old: Node) -> Fix | None:
    """The carrier takes a weight that only a call of its module would have computed anew."""
    labels = [place.label for place in old.op.stack] if old.op else []
    way = next(filter(None, map(_RECOMPUTED_BY_A_HOOK.get, labels)), None)
    if way is None:
        return None
    return Fix(
        "A hook computes this weight anew when its module is called, and this line bypasses that "
        f"hook. Call the module itself, or {way.format('which computes it at each read')}.",
        carrier.place,
    )


def for_a_rebound_leaf(
    recording: Recording, op: Op | None, leaves: Sequence[TensorState]
) -> Fix | None:
    """For `x = x.clamp(0, 1)`, where `x` was the one leaf behind that line, and is trained."""
    statement = blocks.statement_at(op.place) if op else None
    if not (op and isinstance(statement, ast.Assign) and len(leaves) == 1):
        return None
    name = ast.unparse(statement.targets[0])
    is_rebound = any(ast.unparse(node) == name for node in ast.walk(statement.value))
    if not (is_rebound and [each.shape for each in op.outputs] == [leaves[0].shape]):
        return None
    # A learned first state has a name of its own, and the line then carries a state on.
    if last_name(statement.targets[0]) not in _names_given_to(recording, leaves[0]):
        return None
    return Fix(
        f"This line gives the name `{name}` a new tensor, while the steps go on updating the old "
        f"one. To change its values, write `{name}.copy_(...)` under `torch.no_grad()`. If only "
        "the loss should have the new values, give them another name.",
        op.place,
    )


def _names_given_to(recording: Recording, leaf: TensorState) -> set[str]:
    """Those that its making was assigned to, and those that its optimizer was built from."""
    maker = weights.maker_of(recording, leaf)
    nodes = list(getattr(blocks.statement_at(maker.place if maker else None), "targets", ()))
    for row in recording.optimizers:
        call = expression_at(row.built.place) if row.built else None
        if call and any(each.key == leaf.key for each in row.parameters):
            nodes += ast.walk(call)
    return set(map(last_name, nodes)) - {""}


def for_carried_state(
    recording: Recording,
    earlier: Backward,
    failed: Backward,
    crossings: list[tuple[Node, Node]],
    tensor: TensorState | None = None,
) -> Fix:
    """Each crossing is a node of the new graph and the old one that it takes."""
    carrier, old = crossings[0]
    if carrier.op and op_facts.ADDS[carrier.op.name] and carrier.outputs[0].shape == ():
        advice = "This sum still holds the last step's losses. Start it from 0 in each step."
        if old.place and carrier.place and old.place.span == carrier.place.span:
            return Fix(advice, carrier.place)
    write = next((n.op for n in (carrier, old) if n.op and op_facts.WRITES_A_PART[n.op.name]), None)
    if write and write.writes:
        return Fix(
            f"The tensor that {write.place} writes to keeps the graph of all that was ever put "
            "into it. If each step fills it anew, make it inside the loop. If its values carry "
            "over, replace it with its `.detach()` at the end of each step.",
            write.place,
            detaching.after_backward(recording, earlier, failed),
        )
    if _is_taken_again(recording, earlier, carrier, old):
        return Fix(
            f"What {old.place} gave in an earlier step is still kept, and is taken again. If it is "
            "in a list of one step's terms, empty that list after each backward call. If it is "
            "kept as data, as in a replay buffer, `.detach()` it as it goes in.",
            old.place,
        )
    op = carrier.op if len(crossings) == 1 else None
    if (
        op
        and tensor
        and (edit := detaching.where_it_is_taken(recording, earlier, failed, op, tensor))
    ):
        return Fix("`.detach()` it where it passes from one step to the next.", op.place, edit)
    return Fix(
        f"Replace the state that {carrier.place} takes with its `.detach()` once in each step, "
        "after the backward call. If it is a tuple, as an LSTM's is, detach each part. If each "
        "step should start afresh, make the state anew instead.",
        carrier.place,
        detaching.after_backward(recording, earlier, failed),
    )


def _is_taken_again(recording: Recording, earlier: Backward, carrier: Node, old: Node) -> bool:
    """A state is new to the call that takes it over, or has moved to another argument."""
    op, tensor = carrier.op, carried_tensor(carrier, old)
    if op is None or tensor is None:
        return False
    return any(
        use.id < earlier.id
        and use.user_frame == op.user_frame
        and taken.is_same_tensor(tensor)
        and (len(op.inputs) > 2 or use.inputs.index(taken) == op.inputs.index(tensor))
        for use, taken in history.uses_of(recording, tensor.storage)
    )


# A write to a saved tensor.


def around_a_step(recording: Recording, node: Node, step: Op, backward: Backward | None) -> Fix:
    """The fix for an optimizer's step between a forward pass and its backward call.

    Delaying the step is no fix. The later loss would add its gradient to these weights before they
    are stepped, and a `zero_grad()` in between would wipe out their own gradient.
    """
    reach = reach_of(recording, backward, node) if backward else None
    if reach and reach.joined_at:
        return Fix(f"Keep the parts apart in a list at {reach.joined_at}.", reach.joined_at)
    if backward and reach and reach.earlier and reach.earlier.stack == backward.stack:
        path = [recording.nodes[key] for key in reach.path]
        pairs = [(a, b) for a, b in itertools.pairwise(path) if b.id < reach.earlier.id < a.id]
        since = (op for op in history.latest_ops(recording) if op.id > reach.earlier.id)
        if pairs and pairs[0][1].place in {op.place for op in since}:
            return for_carried_state(recording, reach.earlier, backward, pairs)
    redo = "redo the forward pass of the later loss after the step"
    if backward and not backward.is_partial:
        redo += (
            ". That loss adds to these weights' gradients too, so clear them just before their "
            "own backward call"
        )
    if reach and reach.carried_at:
        return Fix(
            f"If gradients should stop at {reach.carried_at}, `.detach()` the old result there. "
            f"If not, {redo}.",
            reach.carried_at,
        )
    earlier = history.finished_passes(recording, step.id)
    is_only_loss = backward and all(each.stack == backward.stack for each in earlier)
    if is_only_loss and not (earlier and earlier[-1].id > node.id):
        return Fix("Call `zero_grad()`, `backward()` and `step()` in that order.", step.place)
    return Fix(phrases.sentence(redo), step.place)


def for_a_broadcast(broadcast: Op, cloning: Fix | None) -> Fix:
    setting = str(broadcast.argument("setting")).strip("'")
    return Fix(
        "Each forward call of DDP starts by overwriting the buffers with rank 0's. If ranks may "
        f"keep buffers of their own, build DDP with `{setting}=False`. Or give each forward call "
        "its backward call before the next." + (f" Or {cloning}." if cloning else ""),
        broadcast.place,
        cloning.rewrite if cloning else None,
    )
