"""`inplace-mutation`: autograd refused a write whose gradient it could not get right.

That is a write to a leaf that requires grad, through `out=`, or to a view that it cannot replay.

| Torch says | The cause is |
|---|---|
| a leaf, or a view of a leaf, "is being used in an in-place operation" | the refused write |
| a view "is being modified inplace": one from `chunk`, `split`, `unbind` or a custom Function, or one taken under `no_grad` | the refused write |
| "its base or another view of its base has been modified" | the first write after the view was taken |
| "functions with out=... arguments don't support automatic differentiation" | that call |

A full backward hook makes such a view of its module's inputs and outputs. The finding then names
the hook, since the write is often a library's.
"""  # noqa: E501

from __future__ import annotations

import ast
import re

from workbench.analysis import history, naming
from workbench.analysis.edits import blocks, updates
from workbench.analysis.edits.aliases import Aliases
from workbench.analysis.edits.out_of_place import copying_the_parts, out_of_place
from workbench.analysis.syntax import callee_of, nodes_in, place_of
from workbench.checks.check import on_failure
from workbench.checks.support import phrases
from workbench.record.failures import Failure
from workbench.record.findings import Evidence, Finding, Fix, Focus
from workbench.record.messages import (
    Refusal,
    is_from_a_data_loaders_worker,
    refusal,
    refuses_an_earlier_write,
)
from workbench.record.ops import TORCHSCRIPT, Op, tensors_in
from workbench.record.recording import Recording
from workbench.record.source import Place
from workbench.record.tensors import TensorState

KIND = "inplace-mutation"
_WHAT_IT_IS = {
    Refusal.LEAF: "a leaf that requires grad",
    Refusal.VIEW_OF_LEAF: "a view of a leaf that requires grad",
    Refusal.ONE_OF_SEVERAL_VIEWS: "one of several views from one call",
    Refusal.CUSTOM_FUNCTION_VIEW: "a view that a custom Function returned",
    Refusal.NO_GRAD_VIEW: "a view taken under no_grad",
    Refusal.INFERENCE_VIEW: "a view taken under inference_mode",
}
_WRITABLE_VIEW = {
    Refusal.ONE_OF_SEVERAL_VIEWS: "Take each view by itself{}, with indexing or `narrow`.",
    Refusal.NO_GRAD_VIEW: "Take the view{} with gradients on.",
    Refusal.INFERENCE_VIEW: "Take the view{} outside `inference_mode`.",
}
_LEAVES = (Refusal.LEAF, Refusal.VIEW_OF_LEAF)
_ADDS_A_FULL_HOOK = re.compile(r"register_(module_)?full_backward_(pre_)?hook")


@on_failure(KIND)
def explain(recording: Recording, failure: Failure) -> Finding | None:
    reason = refusal(failure.message)
    if reason is None:
        return None
    if refuses_an_earlier_write(failure.message):
        return _base_was_written(recording, failure, reason)

    op = failure.op
    place = op.place if op else failure.place
    target = _target_of(op) if op else None
    detail = f"{naming.op_in_module(op)}, {target}" if op and target else ""
    refused = Evidence("refused", place, detail, is_cause=True, event=op.id if op else None)
    if reason is Refusal.OUT_ARGUMENT and is_from_a_data_loaders_worker(failure.message):
        return Finding(
            KIND,
            "a DataLoader's worker batches with `out=`, and the data set's tensors require grad",
            evidence=(refused,),
            fix=Fix(
                "No graph can pass between processes. Give the data set a `.detach()` of its "
                "tensors, and have its `__getitem__` call any model under `torch.no_grad()`.",
                place,
            ),
        )
    if reason is Refusal.OUT_ARGUMENT:
        return Finding(
            KIND,
            "a call with `out=` cannot be differentiated, but one of its tensors requires grad",
            evidence=(refused,),
            fix=Fix(
                "Drop `out=` and `copy_` the result into that tensor. Or, if no gradient should "
                "flow through the call, make it under `torch.no_grad()`.",
                place,
            ),
        )

    name = naming.tensor_name(recording, target, failure.id) if target else "a tensor"
    chain = history.view_chain(recording, target, failure.id) if target else []
    maker = _maker(chain, reason)
    what = _WHAT_IT_IS[reason]
    if op and maker and any(frame.label == "torch/utils/hooks.py" for frame in maker.op.stack[-2:]):
        return _under_a_hook(recording, op, refused, maker)
    if reason is Refusal.VIEW_OF_LEAF and target and naming.parameter_name(recording, target):
        message = f"autograd refuses a write to a view of {name}, {_WHAT_IT_IS[Refusal.LEAF]}"
    else:
        message = f"autograd refuses a write to {name}, {what}"
    return Finding(
        KIND,
        message,
        evidence=(*([_maker_evidence(maker, reason)] if maker else []), refused),
        node=failure.node,
        fix=_fix(recording, op, place, reason, maker),
        focus=Focus(target) if target else None,
    )


def _under_a_hook(
    recording: Recording, op: Op, refused: Evidence, maker: history.TensorAtOp
) -> Finding:
    calls = [
        place_of(near, node)
        for near in {place.code: place for place in op.stack if place.is_user}.values()
        for node in nodes_in(near)
        if isinstance(node, ast.Call) and _ADDS_A_FULL_HOOK.fullmatch(callee_of(node))
    ]
    hooked = calls[0] if len(calls) == 1 else None
    # A hook on a view is lost when the view is written to, and a layer's output can be one.
    fix = Fix(
        "Replace the full backward hook by a tensor hook, which makes no view: in a forward hook, "
        "call `output.register_hook(...)` and return `output.clone()`.",
        hooked,
    )
    if (plain := out_of_place(Aliases(recording), op)) and plain.place and plain.place.is_user:
        fix = Fix(phrases.sentence(plain.message), plain.place, plain.rewrite)
    module = maker.op.module or "a module"
    return Finding(
        KIND,
        f"autograd refuses a write to a view that a full backward hook on {module} made",
        evidence=(
            *([Evidence("hooked", hooked)] if hooked else []),
            _maker_evidence(maker, Refusal.CUSTOM_FUNCTION_VIEW),
            refused,
        ),
        fix=fix,
        focus=Focus(target) if (target := _target_of(op)) else None,
    )


def _target_of(op: Op) -> TensorState | None:
    if op.name == TORCHSCRIPT:  # It may be any argument, or a tensor of its own.
        return None
    targets = list(
        tensors_in(op.argument("out") or (op.arguments[0].value if op.arguments else ()))
    )
    if not targets:
        return None
    return next((tensor for tensor in targets if tensor.requires_grad), targets[0])


def _maker(chain: list[history.TensorAtOp], reason: Refusal) -> history.TensorAtOp | None:
    """The call that made the tensor what autograd objects to."""
    views = [made for made in chain if history.viewed_input(made) and made.op.name != "set_data"]
    if reason is Refusal.LEAF:
        return chain[0] if chain else None
    if reason is Refusal.VIEW_OF_LEAF:
        views = [made for made in views if made.tensor.requires_grad]
    elif reason is Refusal.ONE_OF_SEVERAL_VIEWS:
        views = [made for made in views if len(made.op.outputs) > 1] or views[:1]
    else:
        views = [made for made in views if not made.op.grad_enabled]
    return views[-1] if views else None


def _maker_evidence(maker: history.TensorAtOp, reason: Refusal) -> Evidence:
    label = "made" if reason is Refusal.LEAF else "viewed"
    detail = f"{naming.op_name(maker.op)}, {maker.tensor}"
    return Evidence(label, maker.op.place, detail, event=maker.op.id)


def _fix(
    recording: Recording,
    op: Op | None,
    place: Place | None,
    reason: Refusal,
    maker: history.TensorAtOp | None,
) -> Fix:
    if reason in _LEAVES:
        edit = blocks.initialising_without_a_graph(op) if op else None
        return Fix(
            "If the leaf itself should change, put the write under `with torch.no_grad():`. "
            "If not, write to a `.clone()` of it, and use that from there on.",
            place,
            edit or (updates.under_no_grad(recording, op) if op else None),
        )
    if op and (plain := out_of_place(Aliases(recording), op)):
        return Fix(phrases.sentence(plain.message), plain.place, plain.rewrite)
    if maker and (copying := copying_the_parts(Aliases(recording), maker.op)):
        advice = "`.clone()` the views. Nothing else holds their base, so no write has to reach it."
        return Fix(advice, maker.op.place, copying)
    made_at = maker.op.place if maker else None
    advice = (
        "If the write is not meant to reach the base, a `.clone()` of the view can take it, and "
        "stand for the view from there on."
    )
    if way := _WRITABLE_VIEW.get(reason):
        advice = f"{way.format(f' at {made_at}' if made_at else '')} {advice}"
    return Fix(advice, made_at or place)


def _base_was_written(recording: Recording, failure: Failure, reason: Refusal) -> Finding:
    use = failure.op
    used = Evidence("used", use.place, event=use.id) if use else Evidence("used", failure.place)
    for tensor in use.inputs if use else ():
        maker = _maker(history.view_chain(recording, tensor, failure.id), reason)
        writes = history.writes_to(recording, tensor.storage, maker.op.id + 1) if maker else ()
        for op, write in writes:
            if maker is None or write.before.version != maker.tensor.version:
                break
            name = naming.tensor_name(recording, tensor, failure.id)
            versions = f"version {write.before.version} -> {write.after.version}"
            return Finding(
                KIND,
                f"{name} is {_WHAT_IT_IS[reason]}, and its base changed before it was used",
                evidence=(
                    _maker_evidence(maker, reason),
                    Evidence("changed", op.place, f"{naming.op_name(op)}, {versions}", True, op.id),
                    used,
                ),
                fix=Fix(
                    f"Take the view after the write, or `.clone()` it "
                    f"{naming.at(maker.op.place)} to keep the old values.",
                    maker.op.place,
                ),
                focus=Focus(tensor),
            )
    return Finding(
        KIND,
        f"the base of {_WHAT_IT_IS[reason]} changed, by a write that was not recorded",
        evidence=(used,),
        notes=(phrases.blind_spots(recording),),
        certain=False,
    )
