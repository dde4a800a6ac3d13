"""`exploding-gradient`: the gradient's norm leaps far above its own history.

That is a thousand times what it has lately been, at once or by steady growth, and above 100, or
above 1 if the loss leaps too. Steady growth has to reach a million times while the loss has not
doubled. The step is then replayed and compared with a healthy one, by the largest element of each
tensor.

| What leapt first | The cause is |
|---|---|
| the weights | the `step()` that grew them, or a line that may have magnified their gradient |
| a tensor with no graph, such as the batch | the call that takes it into the graph |
| the same, after a call such as `/ x.std()` or `exp` | most likely that call |
| an op's result, or the gradient that it sends back | that op |
| what a call on a new path through the code fed | the first large one of those calls |
| nothing | most likely a hook, or another rank's batch |

A product leaps when its factors have each grown a little, so it is followed back to the weights or
the batch. Weights that leap soon after such a spike, and the NaN that they end in, get a note.

This is a warning, at both levels. These draw none: a model that leaves a plateau, a norm that
returns to what it was at the start, a sample that a trained model gets wrong, a step that a
`GradScaler` skips, a new model on old lines, and the points that a line search tries, in `LBFGS` or
in a library that takes no optimizer's step.
"""

from __future__ import annotations

import math
from dataclasses import replace
from functools import partial
from typing import NamedTuple

from workbench.analysis import cuts, history, naming
from workbench.analysis.dataflow import Dataflow, value_inputs
from workbench.analysis.gradient_edits import edit_before, suspect_hooks
from workbench.analysis.spikes import may_magnify
from workbench.checks.check import Check, on
from workbench.checks.support import phrases
from workbench.common.ranks import current_rank
from workbench.record.findings import Evidence, Finding, Fix
from workbench.record.ops import Op
from workbench.record.readings import CellStart, Leap, Spike
from workbench.record.recording import Recording
from workbench.record.tensors import TensorState
from workbench.record.training import Step

KIND = "exploding-gradient"
_ROWS_WITHOUT_A_STEP = 2 * 256
"""A backward pass has two rows, and few programs accumulate more passes than that."""
_STEPS_OF_AN_AFTERMATH, _OPS_SEARCHED = 32, 64
_BOUND = "Bound what it is given, as by an `eps` in a divisor or a limit on an exponent."
_STEEP = "Its derivative is steep here. Keep its input away from that point, as by an `eps`."
_LESS_THAN_ITS_EFFECT = (
    "It grew less than what was computed from it, so weights may have grown too."
)
_FSDP_FOLDER = "torch/distributed/fsdp/"
_CLIP = "`clip_grad_norm_` limits the harm, and does not remove the cause."


class ExplodingGradient(Check):
    kind = KIND

    def start(self) -> None:
        self._stepped_at = 0
        self._steps_since: int | None = None
        """Since a recent spike that the weights had no part in."""

    @on(CellStart)
    def on_cell_start(self, row: CellStart) -> None:
        self._steps_since = None

    @on(Step)
    def on_step(self, step: Step) -> None:
        self._stepped_at = step.id
        if self._steps_since is not None:
            is_over = self._steps_since >= _STEPS_OF_AN_AFTERMATH
            self._steps_since = None if is_over else self._steps_since + 1

    @on(Spike)
    def on_spike(self, spike: Spike) -> None:
        if self._is_a_librarys_search(spike):
            return
        # An infinite norm is `nonfinite`'s to explain, unless the weights had grown first.
        if spike.is_of_the_weights:
            explain = _explain_after_a_spike if self._steps_since else _explain
            self.findings.report((self, explain), partial(explain, spike))
        elif math.isfinite(spike.norm):
            op = spike.leap.magnitude.op if spike.leap else spike.backward
            self.findings.report((self, op.user_frame), partial(_explain, spike))
            self._steps_since = 0

    def _is_a_librarys_search(self, spike: Spike) -> bool:
        """SciPy moves the weights where no call shows it, and back if the loss is worse there."""
        passes = self.log.backwards
        has_stepped = self._stepped_at > passes[-min(len(passes), _ROWS_WITHOUT_A_STEP)].id
        return not has_stepped and cuts.are_in_one_library_call(spike.backward)


class _Cause(NamedTuple):
    rows: list[Evidence]
    fix: Fix
    doubt: str = ""


def _explain(spike: Spike, recording: Recording) -> Finding:
    now = f"{spike.norm:.3g}" if math.isfinite(spike.norm) else "more than its dtype holds"
    rows, fix, doubt = _cause(recording, spike.leap) if spike.leap else _unseen(recording, spike)
    if spike.leap and spike.leap.led_to:
        rows.append(_leapt(spike.leap.led_to, spike.leap.led_to.magnitude.op, is_cause=False))
    problem = spike.problem and f"The replay of this step falls short: {spike.problem}."
    return Finding(
        KIND,
        f"the gradient's norm leapt from {spike.usual:.3g} or less to {now}",
        evidence=(*rows, Evidence("backward", spike.backward.place)),
        fix=fix,
        notes=tuple(filter(None, (problem, doubt))),
        severity="warning",
        certain=any(row.is_cause for row in rows) and not (problem or doubt),
        follows_a_peer=spike.leap is None and current_rank() is not None,
    )


def _explain_after_a_spike(spike: Spike, recording: Recording) -> Finding:
    advice = (
        "Mend the earlier spike first, since its step has most likely grown the weights. If it "
        "had no other cause, lower the learning rate. Start again from new weights or a checkpoint."
    )
    return replace(
        _explain(spike, recording), fix=Fix(advice, None), severity="note", certain=False
    )


def _unseen(recording: Recording, spike: Spike) -> _Cause:
    doubt = "No one input, result or gradient that could be compared stands out."
    hooks = suspect_hooks(recording, spike.backward, partial(may_magnify, recording))
    if current_rank() is not None:
        return _Cause(hooks, Fix(phrases.FROM_ANOTHER_RANK, None), doubt)
    if hooks and not spike.problem:
        advice = "Check what these hooks make of the gradient, since a replay runs none."
        return _Cause(hooks, Fix(f"{advice} {_CLIP}", None), doubt)
    advice = "Look at this step's batch, and at the learning rate."
    return _Cause(hooks, Fix(f"{advice} {_CLIP}", None), doubt)


def _cause(recording: Recording, leap: Leap) -> _Cause:
    of, op, tensor, _ = leap.magnitude
    if tensor and of in ("weight", "input", "operand"):
        detail = f"{naming.tensor_name(recording, tensor, op.id)} {_sizes(leap)}"
        if of == "weight":
            used = Evidence("used", op.place, detail, event=op.id)
            return _grown(recording, recording.as_registered(tensor), op, used)
        if of == "input":
            cause = _given(recording, tensor, op, Evidence("given", op.place, detail, True, op.id))
            return cause._replace(
                doubt=cause.doubt or (_LESS_THAN_ITS_EFFECT if leap.led_to else "")
            )
        if (made := history.producer(recording, tensor, op.id)) is None:
            used = Evidence("used", op.place, detail, event=op.id)
            return _Cause(
                [used], Fix("Look at the code that made it, which was not recorded.", None)
            )
        op = history.outermost_apply(recording, made.op)
    advice = _STEEP if of == "gradient" else _BOUND
    return _Cause([_leapt(leap, op, is_cause=True)], Fix(f"{advice} {_CLIP}", op.place))


def _leapt(leap: Leap, op: Op, is_cause: bool) -> Evidence:
    part = "gradient out" if leap.magnitude.of == "gradient" else "result"
    detail = f"the {part} of {naming.op_in_module(op)} {_sizes(leap)}"
    return Evidence("leapt", op.place, detail, is_cause, op.id)


def _sizes(leap: Leap) -> str:
    if leap.is_new:
        return f"reaches {leap.magnitude.size:.3g}, in a call that the healthy steps did not make"
    return f"reaches {leap.magnitude.size:.3g}, from at most {leap.usual:.3g}"


def _given(recording: Recording, tensor: TensorState, use: Op, given: Evidence) -> _Cause:
    advice = f"an outlier or a missing normalisation in this step's data. {_CLIP}"
    ops = Dataflow(recording, [tensor], use.id, only_constants=True).ops()[-_OPS_SEARCHED:]
    if (op := next((op for op in reversed(ops) if may_magnify(recording, op)), None)) is None:
        if not any(each.requires_grad for op in ops for each in value_inputs(op)):
            return _Cause([given], Fix(f"Look for {advice}", use.place))
        fix = Fix(f"Lower the learning rate if they have grown. Otherwise look for {advice}", None)
        return _Cause([given], fix, "It is computed from weights that train, with no graph.")
    name = naming.op_name(op)
    return _Cause(
        [Evidence("suspect", op.place, name, True, op.id), replace(given, is_cause=False)],
        Fix(f"Check {name} first. {_BOUND} Otherwise look for {advice}", op.place),
        "The calls with no graph that computed it were not compared.",
    )


def _grown(recording: Recording, weight: TensorState, use: Op, used: Evidence) -> _Cause:
    makers = (recording.ops[key] for key in recording.producers.get(weight.storage, ()))
    changes = (each for each in makers if not history.is_a_move(each))
    writers = [each for each in changes if each.writes or each.name == "set_data"]
    writer = next((each for each in reversed(writers) if each.id < use.id), None)
    step = history.last_step_of(recording, weight, before=use.id)
    # FSDP's flat parameter is filled anew from shards that the optimizer holds.
    if writer and (writer.frame.library_file or "").startswith(_FSDP_FOLDER):
        step = step or next((each for each in reversed(recording.steps) if each.id < use.id), None)
    elif writer and step and not (writer.optimizer or step.optimizer.is_hand_written):
        step = step if step.id > writer.id else None
    if step is None and writer is not None:
        written = phrases.line("written", writer.place, naming.op_name(writer), True)
        return _Cause([written, used], Fix("Check the values that this writes.", writer.place))
    if step is None:
        return _Cause([used], Fix("Find what wrote to it, and check the learning rate.", None))
    rate = max((each for each in step.rates if each), default=None)
    detail = phrases.step_name(step) + (f", at a rate of {rate:g}" if rate else "")
    grown = phrases.line("grown", step.place, detail, True)
    again = "Start again from new weights or a checkpoint, since these have diverged."
    if edit := edit_before(recording, weight, step.id, partial(may_magnify, recording)):
        changed = phrases.line("changed", edit.place, "its gradient, after backward", True)
        return _Cause(
            [changed, replace(grown, is_cause=False), used],
            Fix(f"Check how large this line can make the gradient. {again}", edit.place),
            "Too high a rate could also have grown it.",
        )
    advice = "Lower the learning rate, or scale the inputs and targets to a size near 1."
    return _Cause([grown, used], Fix(f"{advice} {again}", step.place))
