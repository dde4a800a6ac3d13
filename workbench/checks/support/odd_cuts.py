"""Fixes for the cuts that the usual advice would not mend."""

from __future__ import annotations

import ast

from workbench.analysis import cuts, history, naming, op_facts
from workbench.analysis.dataflow import Cut, CutReason, is_in_inference_mode
from workbench.analysis.edits import rewrites
from workbench.analysis.syntax import callee_of, expression_at, parent_of, scope_around
from workbench.record.findings import Fix
from workbench.record.frames import DISTRIBUTIONS_FOLDER, MODULE_FILE, PARAMETER_FILE
from workbench.record.ops import Op
from workbench.record.recording import Recording
from workbench.record.source import principal_place
from workbench.record.tensors import TensorState

TO_FUNCTIONAL_CALL = (
    "Run the module on the weights themselves, or on those computed from them, with "
    "`torch.func.functional_call`. `deepcopy`, `load_state_dict` and `nn.Parameter` take only "
    "values."
)
AS_AN_ARGUMENT = (
    "Pass each tensor that should get a gradient as an argument of `apply`, and return its "
    "gradient from `backward`. One inside a list does not count, so spread a list with `*`."
)
_TO_RSAMPLE = (
    "Use `rsample()`, which keeps the graph. A distribution that has none, such as `Categorical`, "
    "trains through the `log_prob` of its sample."
)
_TO_PARAMETERS = (
    "Take the weights from `parameters()`, or pass `keep_vars=True`: `state_dict()` detaches them."
)


def fix_for(recording: Recording, cut: Cut) -> Fix | None:
    if cut.reason is CutReason.GRAD_OFF and is_in_inference_mode(cut.op):
        return _out_of_inference_mode(recording, cut.op)
    if cut.reason is CutReason.CACHED_CAST:
        return _without_the_cached_cast(recording, cut.op)
    if cut.reason is CutReason.DISCRETE and cut.op.name == "_values":
        return _with_public_values(recording, cut.op)
    return None


def inside_a_library(recording: Recording, cut: Cut) -> Fix | None:
    """There is then no `detach` of the user's to drop, and no block to move a call out of."""
    op = cut.op
    if cut.reason is CutReason.GRAD_OFF:
        switch = cuts.switch_before(recording, op)
        is_inside, does = switch and switch.user_frame == op.user_frame, "turns gradients off"
    else:
        is_inside, does = op_facts.DETACHES[op.name] and op.name != "set_data", "detaches it"
    if not is_inside:
        return None
    if op.frame.library_file in (MODULE_FILE, PARAMETER_FILE):
        is_loaded = cut.reader and cut.reader.frame.library_file == MODULE_FILE
        is_read = op.name == "detach" and not is_loaded
        return Fix(_TO_PARAMETERS if is_read else TO_FUNCTIONAL_CALL, op.place)
    depth = max((at for at, place in enumerate(op.stack) if place.is_user), default=len(op.stack))
    if not (calls := op.stack[depth + 1 :]):
        return None
    if calls[0].function == "sample" and calls[0].label.startswith(DISTRIBUTIONS_FOLDER):
        return Fix(_TO_RSAMPLE, op.place)
    name = callee_of(expression_at(op.place)) or calls[0].function
    return Fix(
        f"Compute this without `{name}`, or look for a setting of it that keeps the graph: it "
        f"{does} itself, on the way to {calls[-1]}.",
        op.place,
    )


def for_a_function(recording: Recording, cut: Cut) -> Fix:
    """For an `apply` whose result has no graph."""
    apply, reader = cut.op, cut.reader
    direct = [each for each in apply.given if isinstance(each, TensorState)]
    if not any(each.requires_grad for each in direct):
        return Fix(AS_AN_ARGUMENT, apply.place)
    made = (history.producer(recording, t, reader.id) for t in reader.inputs) if reader else ()
    own = (each for each in made if each and history.outermost_apply(recording, each.op) == apply)
    result = next((each.tensor for each in own), None)
    if result and not result.is_floating:
        advice = (
            f"Its `forward` returns {result.dtype}, which can have no gradient. Convert the result "
            "to floats inside `forward`."
        )
    else:
        advice = (
            "Have `forward` return tensors, alone or in a tuple. A number has no graph, nor has a "
            "tensor that is in a list or a dict, or that is given to `mark_non_differentiable`."
        )
    return Fix(advice, apply.definition or apply.place)


def past_its_backward(op: Op) -> Fix | None:
    """For a cut in the `forward` of a class that has a `backward`, which autograd never calls."""
    place, call = op.place, expression_at(op.place)
    if op.in_function or not (place and call and place.function.endswith("forward")):
        return None
    owner = parent_of(place, scope_around(place, call))
    if not isinstance(owner, ast.ClassDef):
        return None
    methods = {each.name: each for each in owner.body if isinstance(each, ast.FunctionDef)}
    backward = methods.get("backward")
    # A trainer's hook of that name takes a loss, and returns nothing.
    if not (backward and any(isinstance(n, ast.Return) and n.value for n in ast.walk(backward))):
        return None
    return Fix(
        f"Call it as `{owner.name}.apply(...)`, and have it be a `torch.autograd.Function` whose "
        "two methods are static and take a `ctx`. Autograd calls no other class's `backward`.",
        place,
    )


def _out_of_inference_mode(recording: Recording, op: Op) -> Fix | None:
    """None for a block of the user's own that nothing tries to undo, which may well be meant."""
    block = cuts.inference_block(recording, op)
    library = block.most_telling.package if block else None
    if library in (None, "torch") and not op.grad_enabled:
        return None
    advice = f"`enable_grad` does not undo `inference_mode`, which is entered {naming.at(block)}."
    if library in ("lightning", "pytorch_lightning"):
        return Fix(
            f"{advice} Build the `Trainer` with `inference_mode=False`, and compute this under "
            "`torch.enable_grad()`.",
            block,
        )
    return Fix(
        f"{advice} Compute this and its gradient under `torch.inference_mode(False)`, from a "
        "`.clone()` of each tensor that was made in the mode.",
        op.place,
    )


def _without_the_cached_cast(recording: Recording, op: Op) -> Fix:
    switch = cuts.switch_before(recording, op)
    block = principal_place(switch.stack) if switch else op.place
    return Fix(
        f"Call `torch.clear_autocast_cache()` right after the block {naming.at(block)} ends, or "
        "give `autocast` `cache_enabled=False`.",
        block,
    )


def _with_public_values(recording: Recording, op: Op) -> Fix:
    """`values()` refuses an uncoalesced tensor, and coalescing reorders the indices too."""
    made = history.producer(recording, op.inputs[0], op.id)
    advice = "`_values()` leaves the graph behind. Use `.values()`"
    if made and made.op.name == "coalesce":
        return Fix(f"{advice}.", op.place, rewrites.renaming(op.place, "_values", "values"))
    return Fix(f"{advice}, and take both it and the indices from `.coalesce()`.", op.place)
