"""`transform-mutation`: a `torch.func` transform refuses a write.

Under `grad`, `vjp` or `jvp`, a function may not write to a tensor from outside it. Under `vmap`, it
may not write batched values into a tensor that is not batched. The cause is the line that runs the
write. For BatchNorm, whose running statistics are such a tensor, the fix lists the ways out.
"""

from __future__ import annotations

import ast

from workbench.analysis import expressions, history, naming, op_facts
from workbench.analysis.edits import blocks, rewrites
from workbench.analysis.syntax import mentions_of, scope_around, statement_around
from workbench.checks.check import on_failure
from workbench.record.failures import Failure
from workbench.record.findings import Evidence, Finding, Fix, Rewrite
from workbench.record.frames import VMAP_FILE
from workbench.record.messages import TransformRefusal, is_broadcast_into_smaller, transform_refusal
from workbench.record.ops import Op
from workbench.record.recording import Recording

KIND = "transform-mutation"
_OBJECTIONS = {
    TransformRefusal.CAPTURED: (
        "which comes from outside the transformed function",
        "Pass the tensor in as an argument, or return the new value and store it outside.",
    ),
    TransformRefusal.UNBATCHED: (
        "which `vmap` has not batched",
        "Make it from a batched tensor, as with `x.new_zeros(...)`.",
    ),
    TransformRefusal.OUT_ARGUMENT: (
        "by way of `out=`",
        "Drop `out=` and `copy_` the result into it.",
    ),
    TransformRefusal.THROUGH_DATA: ("by way of `.data`", "Compute a new tensor instead."),
    TransformRefusal.NOT_FUNCTIONAL: (
        "which comes from outside `functionalize`",
        "Pass the tensor in as an argument.",
    ),
}
_WAYS_OUT = (
    "If it can do without running statistics, in eval mode too, build it with "
    "`track_running_stats=False`, or call `torch.func.replace_all_batch_norm_modules_(model)` to "
    "do that throughout. `GroupNorm` needs none, but computes something else. If the stored "
    "statistics will do, put the model in `.eval()`."
)
_READS_THE_STATISTICS = ("eval", ".train(", "running_mean", "running_var", "state_dict", ".save(")


@on_failure(KIND)
def explain(recording: Recording, failure: Failure) -> Finding | None:
    reason, op = transform_refusal(failure.message), failure.op
    if op is not None and _fits_but_for_the_batch(op, failure):
        reason = TransformRefusal.UNBATCHED
    if reason is None or op is None:
        return None
    objection, advice = _OBJECTIONS[reason]
    refused = Evidence("refused", op.place, naming.op_in_module(op), True, op.id)
    if _is_a_norm(op):
        built = op.module.built if op.module else None
        return Finding(
            KIND,
            f"{op.module or op.name} updates its running statistics, which `torch.func` refuses",
            evidence=(*([Evidence("built", built)] if built else []), refused),
            fix=Fix(_WAYS_OUT, built or op.place, _without_statistics(recording, op)),
        )
    target = next(iter(op.inputs), None) if reason is not TransformRefusal.OUT_ARGUMENT else None
    chain = history.view_chain(recording, target, op.id) if target else []
    name = naming.tensor_name(recording, target, op.id) if target else "a tensor"
    is_plain = reason is TransformRefusal.UNBATCHED and chain
    made = [Evidence("made", s.op.place, naming.op_name(s.op), event=s.op.id) for s in chain[-1:]]
    return Finding(
        KIND,
        f"`torch.func` refuses a write to {name}, {objection}",
        evidence=(*made, refused),
        fix=Fix(advice, op.place, _batched(chain[-1].op, op) if is_plain else None),
    )


def _batched(maker: Op, write: Op) -> Rewrite | None:
    """`torch.zeros(n)` to `value.new_zeros(n)`, where the written value can be had that early."""
    made, refused = expressions.expression_of(maker), blocks.statement_at(write.place)
    if made is None or not isinstance(refused, (ast.Assign, ast.AugAssign)) or maker.kwargs:
        return None
    place, call = made
    first, kinds = statement_around(place, call), {(t.dtype, t.device) for t in write.inputs}
    if not isinstance(call, ast.Call) or maker.name not in ("zeros", "ones", "empty"):
        return None
    if (
        len(kinds) > 1
        or len(call.args) != 1
        or scope_around(place, refused) is not scope_around(place, first)
    ):
        return None
    plain = (ast.Name, ast.BinOp, ast.Constant, ast.operator, ast.Load)
    names = blocks.names_in(refused.value)
    later = (n for name in names for n in mentions_of(scope_around(place, first), name))
    if not all(isinstance(each, plain) for each in ast.walk(refused.value)) or any(
        isinstance(each.ctx, ast.Store) and each.lineno >= first.lineno for each in later
    ):
        return None
    size = rewrites.text_of(place, call.args[0])
    value = rewrites.grouped(place, refused.value)
    return rewrites.replacing(place, call, f"{value}.new_{maker.name}({size})")


def _without_statistics(recording: Recording, op: Op) -> Rewrite | None:
    """This edit changes what eval mode computes, so it needs a script that never uses that mode."""
    if op.module is None or "Norm" not in op.module.type_name:
        return None
    for code, place in expressions.sources_seen(recording, op).items():
        if place.label.startswith("In[") or any(word in code for word in _READS_THE_STATISTICS):
            return None
    callees = [op.module.type_name]
    return rewrites.with_keyword(op.module.built, callees, "track_running_stats", "False")


def _fits_but_for_the_batch(op: Op, failure: Failure) -> bool:
    """Some writes under `vmap` fail as a shape error, on a dimension that the code never saw."""
    if not (is_broadcast_into_smaller(failure.message) and op.inputs):
        return False
    target = op.inputs[0].shape or ()
    fits = all(op_facts.broadcasts_to(tensor.shape or (), target) for tensor in op.inputs)
    return fits and any(frame.label == VMAP_FILE for frame in op.stack)


def _is_a_norm(op: Op) -> bool:
    in_torchs_norm = bool(op.stack) and op.stack[-1].label.endswith(
        ("batchnorm.py", "instancenorm.py")
    )
    return op_facts.UPDATES_RUNNING_STATISTICS[op.name] or in_torchs_norm
