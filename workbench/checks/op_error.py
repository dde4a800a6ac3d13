"""`op-error`: any other error out of a torch op or a backward node.

The line to change is the call, or for a node its forward call. A `torch.nn` layer's own checks
count too. Each tensor argument is listed with its dtype, shape and device, and the line that made
it. Mixed dtypes and devices are followed back to where each came in, and a tensor that was
left on the CPU is named, as is a `.to` whose result was dropped. It adds the range of each integer
argument.

If torch complains of a layer's setting and not of its input, as of a stride of 0, the cause is the
line that built the layer.

For shapes that do not fit, the fix says which dim to move, add or flatten, or which size to build
the layer with. If a `view` has changed the size of the batch, or a bare `squeeze()` has dropped a
batch of one, the cause is that call.
"""

from __future__ import annotations

import ast
import re
from collections.abc import Iterator

from workbench.analysis import history, indices, naming, op_facts
from workbench.analysis.syntax import expression_at
from workbench.checks.check import Breadth, on_failure
from workbench.checks.support import mismatches, phrases, shapes
from workbench.record.failures import Failure
from workbench.record.findings import Evidence, Finding, Fix
from workbench.record.messages import (
    is_about_nonfinite,
    is_label_out_of_range,
    is_not_positive_definite,
    needs_an_rnn_in_training_mode,
    refuses_to_export_a_graph,
    wants_probabilities,
    words_about_settings,
)
from workbench.record.ops import Op
from workbench.record.recording import Recording
from workbench.record.training import GradientState

KIND = "op-error"
_ARGUMENTS_SHOWN = 8
_REDUCTION_FILE = "torch/nn/_reduction.py"
"""A loss's constructor has its first arguments tested there."""


@on_failure(KIND, Breadth.ANY_ERROR)
def explain(recording: Recording, failure: Failure) -> Finding | None:
    if failure.is_from_a_distribution or failure.is_pythons:
        return None
    if failure.op is not None:
        return _in_op(recording, failure, failure.op)
    if failure.node is not None and failure.custom is None:
        return _in_node(recording, failure)
    summary = phrases.error_summary(failure)
    if failure.in_hook or failure.custom or failure.backward is None:
        return Finding(
            KIND,
            f"{'code run by backward' if failure.backward else 'a call'} raised "
            f"{failure.error_type}: {summary}",
            evidence=(
                *([phrases.forward_evidence(failure.node)] if failure.node else []),
                Evidence("raised", failure.place, is_cause=True),
                *phrases.backward_evidence(failure),
            ),
            node=failure.node,
        )
    return Finding(
        KIND,
        f"backward failed, and the node is uncertain: {summary}",
        evidence=(*phrases.suspect_evidence(failure), *phrases.backward_evidence(failure)),
        notes=(f"To watch every node, {phrases.RERUN}.",),
        certain=False,
    )


def _in_op(recording: Recording, failure: Failure, op: Op) -> Finding:
    settings = _refused_settings(failure, op)
    built = op.module.built if op.module and settings else None
    cause = Evidence("built", built, is_cause=True) if built else None
    advice = f"Correct {settings} where the layer is built."
    fix = Fix(advice, built) if built else _fix(recording, failure, op)
    if fix is None:
        fix, cause = shapes.remedy_for(recording, failure.message, op) or (_to_check(op), None)
    return Finding(
        KIND,
        f"{naming.op_in_module(op)} failed: {phrases.error_summary(failure)}",
        evidence=(
            *([cause] if cause else []),
            Evidence("failed", op.place, _plain_arguments(op), not cause, op.id),
            *_tensor_arguments(recording, failure, op),
            *([phrases.forward_evidence(failure.node)] if failure.node else []),
            *phrases.backward_evidence(failure),
        ),
        node=failure.node,
        fix=fix,
    )


def _refused_settings(failure: Failure, op: Op) -> str:
    """The arguments of a layer's constructor that torch complains of. Empty if there are none."""
    built = op.module.built if op.module else None
    call = expression_at(built)
    is_layer = bool(op.stack) and op.stack[-1].label.startswith("torch/nn/modules/")
    # Where a library built the layer, the user's line does not show its arguments.
    if not (is_layer and built and built.most_telling is built and isinstance(call, ast.Call)):
        return ""
    words = words_about_settings(failure.message)
    keywords = {each.arg: each.value for each in call.keywords if each.arg}
    given = {name: value for name, value in op.arguments if naming.is_shown_as_text(name, value)}
    named = [
        name
        for name in filter(None, dict.fromkeys([*keywords, *given]))
        if re.search(rf"\b{name.replace('_', '[_ ]')}\b", words)
    ]
    for name in named:
        node, value = keywords.get(name), given.get(name)
        if isinstance(node, ast.Constant) and isinstance(value, int) and node.value != value:
            return ""  # The program has changed it since.
    # A few layers take settings when they are called, too.
    is_positional = call.args and not getattr(expression_at(op.place), "keywords", ())
    blamed = [name for name in named if name in keywords] or (named if is_positional else [])
    return " or ".join(f"`{name}`" for name in blamed)


def _in_node(recording: Recording, failure: Failure) -> Finding:
    node = failure.node
    assert node is not None
    received = ", ".join(map(str, node.run.received)) if node.run else ""
    notes = [f"It received {received}."] if received else []
    if node.op is None:
        notes.append(f"Its forward call was not recorded. {phrases.blind_spots(recording)}")
    return Finding(
        KIND,
        f"{node.name} failed: {phrases.error_summary(failure)}",
        evidence=(
            phrases.forward_evidence(node, is_cause=True),
            *(_tensor_arguments(recording, failure, node.op) if node.op else ()),
            *phrases.backward_evidence(failure),
        ),
        node=node,
        fix=_fix_of_node(recording, failure, node.op) if node.op else None,
        notes=tuple(notes),
        certain=node.op is not None,
    )


def _fix_of_node(recording: Recording, failure: Failure, op: Op) -> Fix | None:
    if not needs_an_rnn_in_training_mode(failure.message):
        return mismatches.fix_for(recording, failure.message, op)
    return Fix(
        "It ran in eval mode, where cuDNN keeps nothing for backward. If this is training, call "
        "`.train()` again after evaluating. To get gradients in eval mode, run the forward pass "
        "under `torch.backends.cudnn.flags(enabled=False)`.",
        op.place,
    )


def _plain_arguments(op: Op) -> str:
    plain = [
        f"{name}={naming.value_text(value)}" if name else naming.value_text(value)
        for name, value in op.arguments
        if naming.is_shown_as_text(name, value)
    ]
    if op.autocast:
        plain.append(f"under autocast to {op.autocast}")
    return ", ".join(plain)


def _tensor_arguments(recording: Recording, failure: Failure, op: Op) -> Iterator[Evidence]:
    labelled = list(mismatches.labelled_tensors(op))
    hidden = len(labelled) - _ARGUMENTS_SHOWN
    if hidden > 0:
        # In a long list, the odd one out is the one worth seeing.
        first_of_kind = {str(tensor): label for label, tensor in reversed(labelled)}.values()
        labelled.sort(key=lambda pair: pair[0] not in first_of_kind)
    for label, tensor in labelled[:_ARGUMENTS_SHOWN]:
        detail = str(tensor)
        if tensor in failure.ranges:
            detail += ", values {} to {}".format(*failure.ranges[tensor])
        made = history.producer(recording, tensor, op.id)
        if name := naming.parameter_name(recording, tensor):
            built = op.module.built if op.module else None
            is_own = op.module is not None and name.rpartition(".")[0].endswith(op.module.path)
            place = made.op.place if made else built if is_own else None
            yield Evidence(label, place, f"{detail}, {name}")
        elif made:
            detail += f", from {naming.op_name(made.op)}"
            yield Evidence(label, made.op.place, detail, event=made.op.id)
        else:
            yield Evidence(label, None, f"{detail}, made by no recorded call")
    if hidden > 0:
        yield Evidence("...", None, f"and {hidden} more tensors")


def _fix(recording: Recording, failure: Failure, op: Op) -> Fix | None:
    if fix := mismatches.fix_for(recording, failure.message, op):
        return fix
    if op.name == "__bool__" and op.frame.library_file == _REDUCTION_FILE:
        return Fix(
            "A loss's class takes its settings, and what it builds takes the tensors. Put `()` "
            "after its name, as in `nn.CrossEntropyLoss()(scores, labels)`.",
            op.place,
        )
    if is_label_out_of_range(failure.message) and op.inputs[0].shape:
        return Fix(phrases.labels_in_range(op), op.place)
    latest = (each for row in recording.norm_rows[-1:] for each in row.gradients)
    is_spoiled = any(each.state is GradientState.NONFINITE for each in latest)
    if is_spoiled and is_about_nonfinite(failure.message):
        return Fix("Mend the NaN of the last backward pass first: it may have spread here.", None)
    if wants_probabilities(failure.message):
        return Fix(phrases.for_raw_scores(op), op.place)
    if refuses_to_export_a_graph(failure.message):
        return Fix(
            "If the result goes into a loss, compute it with torch's own functions: the `detach` "
            "that the error suggests would cut the graph. If it is only to be shown or kept, give "
            "NumPy the tensor's `.detach()`.",
            op.place,
        )
    if is_not_positive_definite(failure.message):
        return Fix(
            "If the matrix is a covariance or a kernel, add a small diagonal to it, such as "
            "`1e-4 * torch.eye(n)`, or compute it in float64.",
            op.place,
        )
    for limits in indices.limits_in(op) if op_facts.LOOKS_UP_ROWS[op.name] else ():
        ranges = failure.ranges.items()
        highest = max((both[1] for tensor, both in ranges if tensor == limits.given), default=0)
        if highest > limits.greatest:
            return Fix(phrases.more_rows(op, highest, int(limits.greatest) + 1), op.place)
    return None


def _to_check(op: Op) -> Fix | None:
    module = op.module
    if module and module.built and op.stack and op.stack[-1].package == "torch":
        return Fix(
            f"Check its input against the settings of {module}, built at {module.built}: "
            f"`{module.built.source}`",
            module.built,
        )
    return None
