"""`accidental-broadcast`: two tensors with one value for each sample broadcast to a square.

`[N]` against `[N, 1]` gives `[N, N]`, as `[B, H, W]` against `[B, 1, H, W]` gives `[B, B, H, W]`.
The loss then averages over every pair of samples, and the model learns to predict the mean. The
cause is the op that broadcasts, with a graph or under `no_grad`. This is a warning, at both levels.

It is reported if only elementwise ops, sums and means lie between the square and the loss, and
they make an error (`(y - x) ** 2`, or one of torch's losses) or a weighted sum of it. These draw
none:

- a square that is indexed, multiplied as a matrix, normalised, or combined with a matrix or a mask;
- a tensor against a parameter, a constant or a grid;
- a loss that also pairs a tensor of that size with itself, or a line that pairs other lengths;
- a difference that goes into a hinge, a sigmoid or a kernel, or that the loss rewards;
- an axis added on the spot, as in `x[:, None] - y`, unless the square is then compared with one
  value for each sample, or is a product that is only summed;
- a sum that is only averaged, since its mean is the same.

A long loop is examined at its 1st, 2nd, 4th... backward pass, and when the cell or the script ends.
Where no backward pass follows, as in validation, only torch's own losses count.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Hashable, Iterator
from enum import IntEnum
from functools import partial
from typing import NamedTuple

from workbench.analysis import naming, op_facts
from workbench.analysis.dataflow import value_inputs
from workbench.analysis.edits import loss_operands
from workbench.analysis.losses import LossOps, LossSearch, number_in, numel
from workbench.checks.check import Check, on
from workbench.record.findings import Evidence, Finding, Fix
from workbench.record.frames import CATEGORICAL_FILE
from workbench.record.graph import Backward
from workbench.record.ops import Op
from workbench.record.readings import CellEnd
from workbench.record.recording import Recording
from workbench.record.source import Place
from workbench.record.tensors import TensorState

KIND = "accidental-broadcast"
_OPS_TRACED_BACK = 16


class AccidentalBroadcast(Check):
    kind = KIND

    def start(self) -> None:
        self._search = LossSearch(self.log, _square_of)
        # A later search may no longer reach the ops which showed that a square is meant.
        self._meant: set[Hashable] = set()

    @on(Backward)
    def on_backward(self, row: Backward) -> None:
        self._look(row)

    @on(CellEnd)
    def on_cell_end(self, row: CellEnd) -> None:
        self._look(row)

    def _look(self, row: Backward | CellEnd) -> None:
        named: set[int] = set()
        for op, around in self._search.run(row.id) if self._search.is_due(row) else ():
            key, square = (self, op.user_frame), _square_of(op)
            if op.id in named or self.findings.report(key, None) or not (around and square):
                continue
            if (call := (op.user_frame, op.expression, square.shapes)) in self._meant:
                continue
            uses = _uses_of(square, around)
            if uses and _is_an_accident(square, uses, around):
                named.update(use.op.id for use in uses)
                self.findings.report(key, partial(_explain, square, uses), around.ops[0].id)
            else:
                self._meant.add(call)


class _Square(NamedTuple):
    op: Op
    operands: tuple[TensorState, TensorState]
    shapes: tuple[tuple[int, ...], tuple[int, ...]]
    """The one with more dimensions comes first, here and in `operands`."""

    @property
    def samples(self) -> int:
        return math.prod(self.shapes[0])


class _Form(IntEnum):
    """What the ops so far have made of the square. Where two meet, the later one wins."""

    MASK = 0
    CURVED = 1
    """A difference that went through a hinge or the like, as in a ranking loss."""
    SUM = 2
    PRODUCT = 3
    ERROR = 4
    """The size of a difference."""


class _Use(NamedTuple):
    """An op from the square to the loss, and what its result is."""

    op: Op
    form: _Form
    is_negated: bool = False
    is_reduced: bool = False
    meets_samples: bool = False
    """The op has another operand with one value for each sample."""


def _square_of(op: Op) -> _Square | None:
    if not (op_facts.BROADCASTS[op.name] or op_facts.PAIRS_ITS_OPERANDS[op.name]):
        return None
    # `Categorical.log_prob` broadcasts with one more axis, which holds the classes.
    end = (
        -1 if op.name == "broadcast_tensors" and op.frame.library_file == CATEGORICAL_FILE else None
    )
    for pair in itertools.combinations(op.inputs, 2):
        if pair[0].shape != pair[1].shape:
            first, second = sorted(pair, key=lambda tensor: -len(tensor.shape or ()))
            a, b = (first.shape or ())[:end], (second.shape or ())[:end]
            if _sizes(a) == _sizes(b) and a != (1,) * (len(a) - len(b)) + b:
                return _Square(op, (first, second), (a, b))
    return None


def _sizes(shape: tuple[int, ...]) -> list[int]:
    return [size for size in shape if size != 1]


def _is_elementwise(op: Op) -> bool:
    if op_facts.SELECTS[op.name]:
        return numel(op.outputs[0]) == numel(op.inputs[0])
    facts = (op_facts.BROADCASTS, op_facts.GIVES_A_MASK, op_facts.ELEMENTWISE)
    keeps_size = len(op.outputs) == 1 and all(numel(t) <= numel(op.outputs[0]) for t in op.inputs)
    return op_facts.PAIRS_ITS_OPERANDS[op.name] or (keeps_size and any(f[op.name] for f in facts))


def _is_linear(op: Op) -> bool:
    name = op.name
    is_arithmetic = op_facts.SUMS[name] or op_facts.MULTIPLIES[name] or name == "neg"
    is_plain = is_arithmetic or op_facts.TOTALS[name] or op_facts.SELECTS[name] or name == "cat"
    return is_plain and not op_facts.INVERTS[name]


def _uses_of(square: _Square, around: LossOps) -> list[_Use]:
    """From the op to the loss. Empty if any op treats the square as a matrix of pairs."""
    first = square.op
    form = _Form.PRODUCT if op_facts.MULTIPLIES[first.name] else _Form.SUM
    if (
        first.name in ("where", "masked_fill", "xlogy")
        or first.frame.library_file == CATEGORICAL_FILE
    ):
        form = _Form.PRODUCT
    uses = [_Use(first, _Form.ERROR if op_facts.PAIRS_ITS_OPERANDS[first.name] else form)]
    made = {tensor.footprint: uses[0] for tensor in first.outputs}
    for op in around.after(first):
        ours = [t for t in op.inputs if t.footprint in made]
        if not ours or not op.outputs:
            continue
        before = max((made[t.footprint] for t in ours), key=lambda use: use.form)
        is_whole = all(numel(t) == 1 for t in ours)
        if is_whole and numel(op.outputs[0]) > 1 and op.name != "stack":
            continue
        others = [t for t in value_inputs(op) if t.footprint not in made]
        is_second = op.inputs[0].footprint not in made or made[op.inputs[0].footprint] is not before
        use = _Use(
            op,
            before.form,
            before.is_negated != (_negates(op, is_second) or _inverts(op, is_second)),
            before.is_reduced or (op_facts.REDUCES[op.name] and numel(op.outputs[0]) > 1),
            any(numel(t) == square.samples for t in others),
        )
        is_inside = op.frame is first.frame and op.frame.library_file == CATEGORICAL_FILE
        if not (is_whole or is_inside):
            matrices = (t for t in others if numel(t) > square.samples)
            if _reads_pairs(before, use, is_second) or not all(
                _is_spread(t, op, around) for t in matrices
            ):
                return []
            use = use._replace(form=_form_after(use, [made[t.footprint].form for t in ours]))
            if use.form is _Form.ERROR and before.form is not _Form.ERROR:
                use = use._replace(is_negated=False)
        uses.append(use)
        made |= {tensor.footprint: use for tensor in op.outputs}
    return uses


def _negates(op: Op, is_second: bool) -> bool:
    if op_facts.SUBTRACTS[op.name]:
        return is_second != ("rsub" in op.name)
    return op.name == "neg" or (op_facts.MULTIPLIES[op.name] and (number_in(op) or 0) < 0)


def _inverts(op: Op, is_second: bool) -> bool:
    is_power = "pow" in op.name and (number_in(op) or 0) < 0
    return op_facts.INVERTS[op.name] or is_power or ("div" in op.name and is_second)


def _reads_pairs(before: _Use, use: _Use, is_second: bool) -> bool:
    op = use.op
    if before.form is _Form.ERROR and not before.is_reduced and _inverts(op, is_second):
        return True
    if before.form is _Form.MASK and use.meets_samples:
        return True  # Quantile regression weighs each pair by its sign and its quantile.
    if _is_linear(op):
        return op_facts.SELECTS[op.name] and not _is_elementwise(op)
    is_a_kernel = before.form is _Form.ERROR and before.is_negated
    return (
        is_a_kernel or before.is_reduced or not (op_facts.REDUCES[op.name] or _is_elementwise(op))
    )


def _form_after(use: _Use, forms: list[_Form]) -> _Form:
    name, form = use.op.name, use.form
    if op_facts.GIVES_A_MASK[name]:
        return _Form.MASK
    if op_facts.PAIRS_ITS_OPERANDS[name]:
        return _Form.ERROR if use.meets_samples or len(forms) > 1 else form
    if form is _Form.CURVED:
        return _Form.SUM if op_facts.SUBTRACTS[name] and use.meets_samples else form
    # `d * d` squares a difference, and `max(a * d, b * d)` is a pinball loss.
    is_twice = forms.count(_Form.SUM) > 1 and ("mul" in name or op_facts.CHOOSES[name])
    if form is not _Form.MASK and (op_facts.MAGNITUDES[name] or is_twice):
        return _Form.ERROR
    if form is not _Form.SUM:
        return form
    if op_facts.MULTIPLIES[name] and (use.meets_samples or len(forms) > 1):
        return _Form.CURVED if _Form.MASK in forms else _Form.PRODUCT
    # A policy's ratio is the `exp` of a difference, which is then clamped on both sides.
    is_bounded = op_facts.CLAMPS[name] and sum(each is not None for each in use.op.given) > 2
    keeps = _is_linear(use.op) or is_bounded or name in ("exp", "std", "var")
    return form if keeps else _Form.CURVED


def _traced_back(tensor: TensorState, reader: Op, around: LossOps) -> Iterator[Op]:
    """The elementwise ops that gave a tensor, as far back as it had its size, and those before."""
    queue = [(tensor, reader)]
    for each, later in itertools.islice(queue, _OPS_TRACED_BACK):
        if op := around.source(each, later):
            yield op
            if _is_elementwise(op):
                queue += [(t, op) for t in op.inputs if numel(t) == numel(tensor)]


def _is_spread(tensor: TensorState, reader: Op, around: LossOps) -> bool:
    """It is the square of another such slip, as both of PPO's clipped terms can be."""
    squares = filter(None, map(_square_of, _traced_back(tensor, reader, around)))
    return any(not _is_spelled_out(square, around) for square in squares)


def _added_axes(square: _Square, around: LossOps) -> list[Op]:
    """The calls that moved or added an axis of an operand, so that the two no longer line up."""
    return [
        op
        for tensor in square.operands
        for op in _traced_back(tensor, square.op, around)
        if op_facts.SELECTS[op.name]
        and op.frame.library_file != CATEGORICAL_FILE
        and (before := op.inputs[0].shape or ()) != (after := op.outputs[0].shape or ())
        and 1 in after
        and (len(after) > len(before) or sorted(after) == sorted(before))
    ]


def _is_within(inner: Place | None, outer: Place | None) -> bool:
    if inner is None or outer is None or inner.file != outer.file:
        return False
    return outer.line <= inner.line <= (outer.span.end_line if outer.span else outer.line)


def _is_spelled_out(square: _Square, around: LossOps) -> bool:
    """It is a column against a row, or gets its axis in the same expression."""
    return len(square.shapes[0]) == len(square.shapes[1]) or any(
        _is_within(op.stack[-1], outer)
        for op in _added_axes(square, around)
        for outer in (square.op.stack[-1], square.op.place)
    )


def _pairs_on_purpose(square: _Square, around: LossOps) -> bool:
    """The loss also pairs as many values with themselves, or this call pairs other lengths."""
    call = square.op.user_frame, square.op.expression
    for op in around.on_the_way.values():
        if (op is square.op or op_facts.BROADCASTS[op.name]) and len(op.inputs) == 2:
            a, b = op.inputs
            if op is square.op or numel(op.outputs[0]) > max(numel(a), numel(b)):
                if (a.storage, a.offset) == (b.storage, b.offset) and numel(a) == square.samples:
                    return True
                if (
                    op is not square.op
                    and numel(a) != numel(b)
                    and call == (op.user_frame, op.expression)
                ):
                    return True
    return False


def _holds_no_samples(tensor: TensorState, reader: Op, around: LossOps) -> bool:
    source = around.source(tensor, reader)
    while source and op_facts.SELECTS[source.name] and _is_elementwise(source):
        source = around.source(source.inputs[0], source)
    return bool(source and op_facts.HOLDS_NO_DATA[source.name])


def _is_an_accident(square: _Square, uses: list[_Use], around: LossOps) -> bool:
    op, last = square.op, uses[-1]
    spread = [uses[0], *(use for use in uses[1:] if max(map(numel, use.op.inputs)) > 1)]
    is_constant = any(_holds_no_samples(tensor, op, around) for tensor in square.operands)
    if is_constant or numel(last.op.outputs[0]) > 1 or _pairs_on_purpose(square, around):
        return False
    is_column_and_row = len(square.shapes[0]) == len(square.shapes[1])
    added = _added_axes(square, around)
    if op_facts.PAIRS_ITS_OPERANDS[op.name] and len(spread) == 1:
        return not (is_column_and_row and added)
    if any(map(around.is_leaf, square.operands)):
        return False
    if any(use.meets_samples and op_facts.PAIRS_ITS_OPERANDS[use.op.name] for use in spread):
        return True
    if is_column_and_row or not any(use.op.outputs[0].requires_grad for use in spread):
        return False
    is_error = last.form is _Form.ERROR and not last.is_negated
    is_straight = all(_is_linear(use.op) for use in spread)
    is_flat = len(_sizes(square.shapes[0])) == 1
    if not last.is_reduced:
        is_compared = any(use.meets_samples and op_facts.SUBTRACTS[use.op.name] for use in spread)
        if is_error and is_compared and not op_facts.SUBTRACTS[op.name]:
            return True
        if op_facts.MULTIPLIES[op.name] and is_straight and is_flat:
            return True
    if _is_spelled_out(square, around):
        return False
    if last.form is _Form.SUM:
        return is_straight and any("sum" in use.op.name for use in spread)
    # Between two groups of scores or two sets of points, an axis added nearby is meant.
    is_near = any(each.frame is op.frame for each in added)
    both_train = all(tensor.requires_grad for tensor in square.operands)
    if is_near and op_facts.ADDS[op.name] and (both_train or not is_flat):
        return False
    return is_error or last.form is _Form.PRODUCT


def _explain(square: _Square, uses: list[_Use], recording: Recording) -> Finding:
    end = next(use.op for use in uses if numel(use.op.outputs[0]) == 1)
    op, (a, b) = square.op, square.shapes
    shape = [max(sizes) for sizes in itertools.zip_longest(a[::-1], b[::-1], fillvalue=1)][::-1]
    around, made = LossOps(list(recording.op_rows), []), []
    for tensor, own in zip(square.operands, square.shapes, strict=True):
        if source := around.source(tensor, op):
            detail = f"{naming.op_in_module(source)} gives {list(own)}"
            made.append(Evidence("operand", source.place, detail, event=source.id))
    reduced = [Evidence("reduced", end.place, naming.op_name(end), event=end.id)] * (end is not op)
    edit = loss_operands.squeezing(recording, op, square.operands, [use.op for use in uses[1:]])
    squares = {each.user_frame for each in recording.op_rows if _square_of(each)}
    squeezes = [
        f"`.squeeze({', '.join(axes)})` on the {list(own)} operand"
        for own in square.shapes
        if (axes := [str(axis) for axis, size in enumerate(own) if size == 1])
    ]
    return Finding(
        KIND,
        f"{list(a)} and {list(b)} broadcast to {shape}, which pairs each sample with every other",
        evidence=(
            *made,
            Evidence("broadcast", op.place, f"{naming.op_name(op)} to {shape}", True, op.id),
            *reduced,
        ),
        fix=Fix(
            f"Use {' and '.join(squeezes)}, and give this loss's other tensors with one value for "
            f"each sample the same shape, {_sizes(a)}.",
            op.place,
            edit if len(squares) == 1 else None,
        ),
        notes=(f"If every pair is meant, add `# workbench: ignore[{KIND}]` to the line.",),
        severity="warning",
    )
