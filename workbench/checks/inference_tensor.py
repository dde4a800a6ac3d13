"""`inference-tensor`: a tensor made under `inference_mode` is needed outside it.

Such a tensor has no version counter, so it cannot be saved for backward, written to, or made to
require grad. Its views are the same. The cause is the line that made its memory.
"""

from __future__ import annotations

import ast

from workbench.analysis import expressions, history, naming
from workbench.analysis.edits import copies, rewrites
from workbench.analysis.edits.aliases import Aliases
from workbench.analysis.syntax import block_around, expression_at, parent_of
from workbench.checks.check import on_failure
from workbench.checks.support import phrases
from workbench.record.failures import Failure
from workbench.record.findings import Evidence, Finding, Fix, Focus, Rewrite
from workbench.record.messages import refuses_an_inference_tensor
from workbench.record.ops import Op
from workbench.record.recording import Recording
from workbench.record.tensors import TensorState

KIND = "inference-tensor"
_MODES = ("torch.inference_mode()", "torch.inference_mode")
_OPS_SEARCHED = 1000


@on_failure(KIND)
def explain(recording: Recording, failure: Failure) -> Finding | None:
    if not refuses_an_inference_tensor(failure.message):
        return None
    use = failure.op or _last_application(recording)
    tensors = [tensor for tensor in use.inputs if tensor.version is None] if use else []
    is_certain = bool(tensors)
    if not tensors:  # A checkpoint saves its arguments where no call shows it.
        ops = reversed(history.latest_ops(recording, _OPS_SEARCHED))
        use, tensors = None, [t for op in ops for t in op.outputs if t.version is None][:1]
    needed = Evidence(
        "needed",
        failure.place,
        phrases.error_summary(failure).split(". ")[0],
        event=use.id if use else None,
    )
    chains = [(tensor, history.view_chain(recording, tensor, failure.id)) for tensor in tensors]
    makers = [
        (tensor, chain[-1].op)
        for tensor, chain in chains
        if chain and not history.viewed_input(chain[-1])
    ]
    advice = (
        "Make it under `torch.no_grad()` instead, or take a `.clone()` of it outside the mode, "
        "and use that from there on."
    )
    if not makers:
        return Finding(
            KIND,
            "a tensor was made under `inference_mode`, by a call that was not recorded",
            evidence=(needed,),
            fix=Fix(advice, failure.place),
            notes=(phrases.blind_spots(recording),),
            certain=False,
        )
    tensor, maker = makers[0]
    rewrite = _with_no_grad(maker) or (_with_a_clone(recording, use, tensor) if use else None)
    return Finding(
        KIND,
        f"{naming.tensor_name(recording, maker.outputs[0], maker.id + 1)} was made "
        "under `inference_mode`, and is needed outside it",
        evidence=(
            Evidence("made", maker.place, naming.op_in_module(maker), True, maker.id),
            needed,
        ),
        fix=Fix(advice, rewrite.place if rewrite else maker.place, rewrite),
        notes=() if is_certain else ("No call shows which tensor it was. This is the latest.",),
        certain=is_certain,
        focus=Focus(tensor),
    )


def _with_a_clone(recording: Recording, use: Op, tensor: TensorState) -> Rewrite | None:
    savers = [copies.Saver(use, tensor, index) for index in expressions.positions_of(use, tensor)]
    cloning = copies.cloning(Aliases(recording), savers)
    return cloning.rewrite if cloning else None


def _last_application(recording: Recording) -> Op | None:
    ops = reversed(history.latest_ops(recording, _OPS_SEARCHED))
    return next((op for op in ops if op.name.endswith(".apply")), None)


def _with_no_grad(maker: Op) -> Rewrite | None:
    """Replace `inference_mode` in the innermost `with` or decorator around the op."""
    for place in reversed([frame for frame in maker.stack if frame.is_user]):
        node = expression_at(place)
        while node is not None:
            modes = [item.context_expr for item in node.items] if isinstance(node, ast.With) else []
            modes += node.decorator_list if isinstance(node, ast.FunctionDef) else []
            for mode in modes:
                if ast.unparse(mode) in _MODES:
                    # The blocks beside it may have made other tensors for the same loss.
                    beside = (n for n in block_around(place, node) if isinstance(n, ast.With))
                    others = (item.context_expr for each in beside for item in each.items)
                    alike = {mode, *(each for each in others if ast.unparse(each) in _MODES)}
                    swaps = [rewrites.swap(each, "torch.no_grad()") for each in alike]
                    return rewrites.splicing(place, swaps)
            node = None if isinstance(node, ast.FunctionDef) else parent_of(place, node)
    return None
