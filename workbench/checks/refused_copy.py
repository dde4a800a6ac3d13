"""`op-error`: `copy.deepcopy` comes to a tensor that has a graph.

The cause is the line that made that tensor. Most often a module keeps a result of its `forward` in
an attribute, or `weight_norm`, `spectral_norm` or pruning keeps the weight that it computes.
"""

from __future__ import annotations

from workbench.analysis import history, naming
from workbench.checks.check import on_failure
from workbench.checks.support import phrases
from workbench.record.failures import Failure
from workbench.record.findings import Finding, Fix
from workbench.record.messages import refuses_a_copy
from workbench.record.recording import Recording

KIND = "op-error"
_UTILITIES = {
    "torch/nn/utils/weight_norm.py": "Use `torch.nn.utils.parametrizations.weight_norm`.",
    "torch/nn/utils/spectral_norm.py": "Use `torch.nn.utils.parametrizations.spectral_norm`.",
    "torch/nn/utils/prune.py": "Copy the model before it is pruned, or after `prune.remove`.",
}


@on_failure(KIND)
def explain(recording: Recording, failure: Failure) -> Finding | None:
    failed = failure.op
    if failed is None or not (failed.inputs and refuses_a_copy(failure.message)):
        return None
    if (made := history.producer(recording, tensor := failed.inputs[0], failed.id)) is None:
        return None
    advice = _UTILITIES.get(made.op.frame.library_file or "") or (
        "Replace it with its `.detach()` before the copy, once its backward call is over. To keep "
        "only a model's weights, copy its `state_dict()`."
    )
    held = (each.name for each in recording.names_over(tensor.storage) if "." in each.name)
    name = next(held, None) or naming.tensor_name(recording, tensor, failed.id)
    return Finding(
        KIND,
        f"{name} has a graph, so `deepcopy` refuses it",
        evidence=(
            phrases.line("made", made.op.place, f"by {naming.op_in_module(made.op)}", True),
            phrases.line("refused", failed.place),
        ),
        fix=Fix(advice, made.op.place),
    )
