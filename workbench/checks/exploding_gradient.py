"""`exploding-gradient`: the gradient's norm leaps far above its own history.

That is a thousand times what it has lately been, at once or by steady growth, and above 100, or
above 1 if the loss leaps too. Steady growth has to reach a million times while the loss has not
doubled. The step is then replayed and compared with a healthy one, by the largest element of each
tensor.

| What leapt first | The cause is |
|---|---|
| the weights | the optimizer's `step()` that grew them |
| a tensor with no graph, such as the batch | the call that takes it into the graph |
| an op's result, or the gradient that it sends back | that op |
| nothing on this rank | most likely another rank's batch |

This is a warning, at both levels. These draw none: a model that leaves a plateau, a norm that
returns to what it was at the start, a sample that a trained model gets wrong, a step that a
`GradScaler` skips, a new model on old lines, and the points that a line search tries, in `LBFGS` or
in a library that takes no optimizer's step.
"""

from __future__ import annotations

import math
from functools import partial

from workbench.analysis import cuts, history, naming
from workbench.checks.check import Check, on
from workbench.checks.support import phrases
from workbench.common.ranks import current_rank
from workbench.record.findings import Evidence, Finding, Fix
from workbench.record.readings import Leap, Spike
from workbench.record.recording import Recording
from workbench.record.training import Step

KIND = "exploding-gradient"
_ROWS_WITHOUT_A_STEP = 2 * 256
"""A backward pass has two rows, and few programs accumulate more passes than that."""
_FSDP_FOLDER = "torch/distributed/fsdp/"
_CLIP = "`clip_grad_norm_` limits the harm, and does not remove the cause."


class ExplodingGradient(Check):
    kind = KIND

    def start(self) -> None:
        self._stepped_at = 0

    @on(Step)
    def on_step(self, step: Step) -> None:
        self._stepped_at = step.id

    @on(Spike)
    def on_spike(self, spike: Spike) -> None:
        if self._is_a_librarys_search(spike):
            return
        # An infinite norm is `nonfinite`'s to explain, unless the weights had grown first.
        if math.isfinite(spike.norm) or spike.is_of_the_weights:
            op = spike.leap.magnitude.op if spike.leap else spike.backward
            key = self, spike.is_of_the_weights or op.user_frame
            self.findings.report(key, partial(_explain, spike))

    def _is_a_librarys_search(self, spike: Spike) -> bool:
        """SciPy moves the weights where no call shows it, and back if the loss is worse there."""
        passes = self.log.backwards
        has_stepped = self._stepped_at > passes[-min(len(passes), _ROWS_WITHOUT_A_STEP)].id
        return not has_stepped and cuts.are_in_one_library_call(spike.backward)


def _explain(spike: Spike, recording: Recording) -> Finding:
    now = f"{spike.norm:.3g}" if math.isfinite(spike.norm) else "more than its dtype holds"
    rows, fix = _cause(recording, spike.leap) if spike.leap else ([], None)
    notes = [f"The replay of this step falls short: {spike.problem}."] if spike.problem else []
    if spike.leap is None:
        notes.append("No one input, result or gradient that could be compared stands out.")
    if follows_a_peer := spike.leap is None and current_rank() is not None:
        fix = Fix(phrases.FROM_ANOTHER_RANK, None)
    return Finding(
        KIND,
        f"the gradient's norm leapt from {spike.usual:.3g} or less to {now}",
        evidence=(*rows, Evidence("backward", spike.backward.place)),
        fix=fix or Fix(f"Look at this step's batch, and at the learning rate. {_CLIP}", None),
        notes=tuple(notes),
        severity="warning",
        certain=any(row.is_cause for row in rows) and not spike.problem,
        follows_a_peer=follows_a_peer,
    )


def _cause(recording: Recording, leap: Leap) -> tuple[list[Evidence], Fix]:
    of, op, tensor, size = leap.magnitude
    sizes = f"reaches {size:.3g}, from at most {leap.usual:.3g}"
    name = naming.tensor_name(recording, tensor, op.id) if tensor else ""
    if of == "weight" and tensor:
        used = Evidence("used", op.place, f"{name} {sizes} in any weight", event=op.id)
        tensor = recording.as_registered(tensor)
        makers = (recording.ops[key] for key in recording.producers.get(tensor.storage, ()))
        writers = [each for each in makers if each.writes or each.name == "set_data"]
        writer = next((each for each in reversed(writers) if each.id < op.id), None)
        steps = [each for each in reversed(recording.steps) if each.id < op.id]
        step = next((each for each in steps if tensor.identity in each.applied), None)
        # FSDP's flat parameter is filled anew from shards that the optimizer holds.
        is_gathered = writer and (writer.frame.library_file or "").startswith(_FSDP_FOLDER)
        step = step or (steps[0] if is_gathered and steps else None)
        if writer is None:
            return [used], Fix("Find what wrote to it, and check the learning rate.", None)
        if step is None or not (is_gathered or writer.optimizer or step.optimizer.is_hand_written):
            grown = phrases.line("written", writer.place, naming.op_name(writer), True)
            return [grown, used], Fix("Check the values that this writes.", writer.place)
        rate = max((each for each in step.rates if each), default=None)
        detail = phrases.step_name(step) + (f", at a rate of {rate:g}" if rate else "")
        advice = (
            "Lower the learning rate, or scale the inputs and targets to a size near 1. Start "
            "again from new weights or a checkpoint, since these have diverged."
        )
        return [phrases.line("grown", step.place, detail, True), used], Fix(advice, step.place)
    if of == "input":
        advice = f"Look for an outlier or a missing normalisation in this step's data. {_CLIP}"
        return [Evidence("given", op.place, f"{name} {sizes}", True, op.id)], Fix(advice, op.place)
    if of == "operand" and tensor:
        if (made := history.producer(recording, tensor, op.id)) is None:
            used = Evidence("used", op.place, f"{name} {sizes}", event=op.id)
            return [used], Fix("Look at the code that made it, which was not recorded.", None)
        op = history.outermost_apply(recording, made.op)
    call = naming.op_in_module(op)
    if of != "gradient":
        detail = f"the result of {call} {sizes}"
        advice = "Bound what it is given, as by an `eps` in a divisor or a limit on an exponent."
    else:
        detail = f"the gradient out of {call} {sizes}"
        advice = (
            "Its derivative is steep here. Keep its input away from that point, as by an `eps`."
        )
    return [Evidence("leapt", op.place, detail, True, op.id)], Fix(f"{advice} {_CLIP}", op.place)
