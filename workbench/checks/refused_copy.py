"""`op-error`: a tensor that has a graph is given to `copy.deepcopy`, or sent to another process.

The cause is the line that made that tensor. Most often a module keeps a result of its `forward` in
an attribute, or `weight_norm`, `spectral_norm` or pruning keeps the weight that it computes.
"""

from __future__ import annotations

from workbench.analysis import history, naming
from workbench.checks.check import on_failure
from workbench.checks.support import phrases
from workbench.record.failures import Failure
from workbench.record.findings import Finding, Fix
from workbench.record.messages import refuses_a_copy, refuses_to_send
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
    is_sent = refuses_to_send(failure.message)
    if failed is None or not (failed.inputs and (is_sent or refuses_a_copy(failure.message))):
        return None
    if (made := history.producer(recording, tensor := failed.inputs[0], failed.id)) is None:
        return None
    advice = _UTILITIES.get(made.op.frame.library_file or "") or (
        "Replace it with its `.detach()` before the copy, once any backward call through it is "
        "over." + " To keep only a model's weights, copy its `state_dict()`." * (not is_sent)
    )
    held = (each.name for each in recording.names_over(tensor.storage) if "." in each.name)
    name = next(held, None) or naming.tensor_name(recording, tensor, failed.id)
    outcome = "it cannot be sent to another process" if is_sent else "`deepcopy` refuses it"
    return Finding(
        KIND,
        f"{name} has a graph, so {outcome}",
        evidence=(
            phrases.line("made", made.op.place, f"by {naming.op_in_module(made.op)}", True),
            phrases.line("refused", failed.place),
        ),
        fix=Fix(advice, made.op.place),
    )
