"""`loss-input`: a loss is given targets for which it is not defined, and torch does not check.

- `binary_cross_entropy_with_logits` and `multilabel_soft_margin_loss` take 0 to 1. They are
  reported for values well beyond that, such as a mask of 0 and 255, or labels of -1 and 1.
- `cosine_embedding_loss`, `hinge_embedding_loss`, `margin_ranking_loss` and `soft_margin_loss` take
  -1 and 1. They are reported once three calls have had a 0, and withdrawn if one has a -1.
- `cross_entropy` is reported if it gets a layer's one score for each sample, and labels as floats.
  It then takes the batch for the classes of one sample.

The cause is the call of the loss. This is a warning. Targets are read in the steps that are watched
closely.

These draw none: a loss with a `weight` or with `reduction="none"`, which may mask such targets out,
and labels that smoothing or resizing has taken a little past 0 or 1.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Hashable
from functools import partial

from workbench.analysis import history, op_facts
from workbench.checks.check import Check, on
from workbench.record.findings import Evidence, Finding, Fix
from workbench.record.ops import Op
from workbench.record.readings import CellStart, TargetValues
from workbench.record.recording import Recording
from workbench.record.tensors import TensorState

KIND = "loss-input"
_MARGIN, _LEAST_CALLS, _ROWS_BEFORE_A_LOSS = 0.5, 3, 200
_LABELS = "labels of 0"


class LossTarget(Check):
    kind = KIND

    def start(self) -> None:
        self._with_zeros: Counter[Hashable] = Counter()
        """By line, how many of its calls were given only 0 and 1."""
        self._with_signs: set[Hashable] = set()

    def may_withdraw(self, key: Hashable) -> bool:
        return isinstance(key, tuple) and _LABELS in key

    @on(CellStart)
    def on_cell_start(self, _row: CellStart) -> None:
        self.start()

    @on(TargetValues)
    def on_targets(self, row: TargetValues) -> None:
        op, line = row.op, row.op.user_frame
        if op.outputs[0].shape:  # It is not reduced, so a mask may follow.
            return
        since = op.id - _ROWS_BEFORE_A_LOSS
        if op_facts.TAKES_SIGNS_AS_TARGETS[op.name]:
            self._follow_signs(row, (self, line, _LABELS), since)
        elif op.name == "cross_entropy":
            if abs(row.total - 1) > _MARGIN and row.least >= 0 and row.greatest == 1:
                self.findings.report((self, line), partial(_explain_batch, row), since)
        elif op.argument("weight") is None and (row.least < -_MARGIN or row.greatest > 1 + _MARGIN):
            self.findings.report((self, line), partial(_explain_range, row), since)

    def _follow_signs(self, row: TargetValues, key: Hashable, since: int) -> None:
        if row.least < 0:
            self._with_signs.add(key)
            self.findings.withdraw(key)
        elif row.least == 0 and row.greatest in (0, 1) and key not in self._with_signs:
            self._with_zeros[key] += 1
            if self._with_zeros[key] >= _LEAST_CALLS:
                self.findings.report(key, partial(_explain_labels, row), since)


def _finding(recording: Recording, row: TargetValues, message: str, advice: str) -> Finding:
    loss, target = row.op, row.op.argument("target")
    assert isinstance(target, TensorState)
    detail = f"its target is {target}, from {row.least:g} to {row.greatest:g}"
    evidence = [Evidence("loss", loss.place, detail, True, loss.id)]
    made = history.producer(recording, target, loss.id)
    if made and str(made.op.place) != str(loss.place):
        evidence.insert(0, Evidence("target", made.op.place, made.op.name, event=made.op.id))
    return Finding(KIND, message, tuple(evidence), fix=Fix(advice, loss.place), severity="warning")


def _explain_range(row: TargetValues, recording: Recording) -> Finding | None:
    target = row.op.argument("target")
    if isinstance(target, TensorState) and target.requires_grad:
        return None  # Its origin tells more than its values do.
    if (row.least, row.greatest) in ((-1, 1), (-1, -1)):
        advice = "If the labels are -1 and 1, pass `(target + 1) / 2`."
    elif row.least >= 0 and row.greatest == 255:
        advice = "If they are an image's bytes, pass `target / 255`."
    else:
        advice = "Scale them to that range. For class numbers, use `cross_entropy` instead."
    advice += " If such a value marks what is to be ignored, select the other elements first."
    message = f"{row.op.name} takes targets from 0 to 1, so with these it has no minimum"
    return _finding(recording, row, message, advice)


def _explain_labels(row: TargetValues, recording: Recording) -> Finding:
    message = f"{row.op.name} takes targets of -1 and 1, but is given 0 where -1 belongs"
    return _finding(recording, row, message, "If the labels are 0 and 1, pass `2 * target - 1`.")


def _explain_batch(row: TargetValues, recording: Recording) -> Finding | None:
    scores = row.op.inputs[0]
    if not (scores.shape and _is_one_score_for_each_sample(recording, row.op, scores)):
        return None
    message = f"cross_entropy takes these {scores.shape[0]:,} samples for the classes of one sample"
    advice = (
        "With one score for each sample, use `binary_cross_entropy_with_logits`. `cross_entropy` "
        "needs a score for each class, and labels as integers. If the samples are meant to "
        "compete, as in ranking, divide the target by its sum."
    )
    return _finding(recording, row, message, advice)


def _is_one_score_for_each_sample(recording: Recording, loss: Op, scores: TensorState) -> bool:
    chain = history.view_chain(recording, scores, loss.id)
    column = (*(scores.shape or ()), 1)
    return any(op_facts.LAYERS[op.name] and made.shape == column for op, made in chain[-1:])
