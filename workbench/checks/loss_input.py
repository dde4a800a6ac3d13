"""`loss-input`: a loss is given the wrong sort of values, as the op that made them shows.

| Argument | Is reported if it is |
|---|---|
| input of `cross_entropy` or `binary_cross_entropy_with_logits` | a softmax or a sigmoid |
| input of `log_softmax` or `gumbel_softmax`, or `logits` of `Categorical` | a softmax |
| `probs` of `Categorical` | log-probabilities, or a layer's raw scores |
| input of `nll_loss`, `kl_div` or `ctc_loss` | probabilities, raw scores, or normalised twice |
| input of `nll_loss` or `ctc_loss`, or `probs` | normalised over another axis than the classes' |
| input of `binary_cross_entropy` | a sigmoid of a sigmoid |
| a target that should be probabilities | log-probabilities, or swapped with the input |
| target of `binary_cross_entropy` | the predictions, while the input is the labels |
| target of `cross_entropy` or `kl_div` | raw scores |
| target of `kl_div` under `log_target=True` | probabilities |

The values are followed back through views, slices, casts, joins and averages. Nothing raises, and
the loss often falls, but the model learns less or learns something else. The cause is the call of
the loss. This is a warning, at both levels.

Values whose origin does not settle their sort draw none: `log(softmax + eps)`, a hand-written
`log_softmax`, or a sigmoid that is scaled up. Nor does `log_softmax` into `cross_entropy`, which
leaves it as it is. Nor does an `nll_loss` that only picks elements for a formula of your own.

A long loop is examined at its 1st, 2nd, 4th... backward pass, and when the cell or the script ends.
A loss that no backward pass follows, as in validation, counts too, unless it is `nll_loss` or
`ctc_loss`.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from enum import StrEnum
from functools import partial
from typing import NamedTuple

from workbench.analysis import naming, op_facts
from workbench.analysis.dataflow import value_inputs
from workbench.analysis.edits import loss_operands
from workbench.analysis.losses import LossOps, LossSearch, number_in, numel
from workbench.checks.check import Check, on
from workbench.checks.support.phrases import swap_the_two
from workbench.record.findings import Evidence, Finding, Fix, Rewrite
from workbench.record.frames import CATEGORICAL_FILE
from workbench.record.graph import Backward
from workbench.record.ops import Op, tensors_in
from workbench.record.readings import CellEnd
from workbench.record.recording import Recording
from workbench.record.tensors import TensorState

KIND = "loss-input"
_AS_LOGITS = "Pass them as `logits=`."
_MOST_ADDITIONS = 4
_OPS_TRACED_BACK = (500, 20, 5)
"""From a loss, and from the operand of a `log`, an `exp` or a product on the way."""


class _Sort(StrEnum):
    LOGITS = "logits"
    PROBABILITIES = "probabilities"
    LOGARITHMS = "log-probabilities"


class _Origin(NamedTuple):
    sort: _Sort
    op: Op
    is_direct: bool = True
    """Its values were only moved about since, and not averaged or weighted."""


class _Fault(NamedTuple):
    message: str
    origins: tuple[_Origin, ...]
    advice: str


class LossInput(Check):
    kind = KIND

    def start(self) -> None:
        self._search = LossSearch(self.log, _wanted_by)

    @on(Backward)
    def on_backward(self, row: Backward) -> None:
        self._look(row)

    @on(CellEnd)
    def on_cell_end(self, row: CellEnd) -> None:
        self._look(row)

    def _look(self, row: Backward | CellEnd) -> None:
        for op, around in self._search.run(row.id) if self._search.is_due(row) else ():
            key = self, op.user_frame
            if not self.findings.report(key, None) and around and (fault := _fault_of(op, around)):
                self.findings.report(key, partial(_explain, op, fault), around.ops[0].id)


def _wanted_by(op: Op) -> _Sort | None:
    name = op.name
    if name in ("logsumexp", "sum") and _is_categoricals(op) and op.argument("keepdim"):
        return _Sort.PROBABILITIES if name == "sum" else _Sort.LOGITS
    if op_facts.NEEDS_LOGITS[name] or name in ("log_softmax", "gumbel_softmax"):
        return _Sort.LOGITS
    if op_facts.NEEDS_LOG_PROBABILITIES[name]:
        return _Sort.LOGARITHMS
    return _Sort.PROBABILITIES if name == "binary_cross_entropy" else None


def _is_categoricals(op: Op) -> bool:
    """Its constructor normalises what it is given, and those calls stand for it."""
    return op.frame.library_file == CATEGORICAL_FILE


def _fault_of(loss: Op, around: LossOps) -> _Fault | None:
    # A keyword can put the target first.
    named, wanted = loss.argument("input"), _wanted_by(loss)
    given = named if isinstance(named, TensorState) else loss.inputs[0]
    origin = _origin_of(
        given, loss, around, [_Sort.PROBABILITIES] if wanted is _Sort.LOGITS else _Sort
    )
    of_input = _wrong_input(loss, given, wanted, origin, around) if wanted and origin else None
    of_target = _wrong_target(loss, given, around)
    # An input with no graph may be the target, in the wrong place.
    return (of_input or of_target) if given.requires_grad else (of_target or of_input)


def _wrong_input(
    loss: Op, given: TensorState, wanted: _Sort, origin: _Origin, around: LossOps
) -> _Fault | None:
    if origin.sort is wanted:
        return _normalised_twice(loss, origin, around) or _wrong_axis(loss, given, origin)
    if wanted is _Sort.LOGARITHMS and not _is_part_of_a_formula(loss, origin, around):
        if origin.sort is _Sort.LOGITS:
            advice = "Apply `log_softmax` over the classes to the input first."
            advice += " `cross_entropy` does that itself." * (loss.name == "nll_loss")
        elif origin.is_direct and origin.op.name == "softmax":
            advice = f"Pass `log_softmax` of the values from before {_call(origin.op)}."
        else:
            advice = "Pass their logarithm, after clamping them away from 0."
        return _wrong_sort(loss, "input", wanted, origin, advice)
    if wanted is not _Sort.LOGITS:
        # Scores that an activation has made positive are weights, which it may well be given.
        is_wrong = _is_categoricals(loss) and origin.is_direct
        return _wrong_sort(loss, "`probs`", wanted, origin, _AS_LOGITS) if is_wrong else None
    if not op_facts.NEEDS_LOGITS[loss.name]:
        # A policy may bound its logits with a sigmoid, and a loss of torch's is named itself.
        has_a_loss = any(_wanted_by(op) is _Sort.LOGARITHMS for op in around.after(loss))
        if origin.op.name != "softmax" or (has_a_loss and loss.name == "log_softmax"):
            return None
    return _wrong_sort(loss, "input", wanted, origin, _to_logits(loss, origin))


def _normalised_twice(loss: Op, origin: _Origin, around: LossOps) -> _Fault | None:
    again = origin.op
    if not ("softmax" in again.name or "sigmoid" in again.name):
        return None
    inner = _origin_of(again.inputs[0], again, around, [_Sort.PROBABILITIES])
    if inner is None or ("softmax" in inner.op.name) != ("softmax" in again.name):
        return None
    message = f"the input of {_name(loss)} is normalised twice"
    return _Fault(message, (inner, origin), _to_logits(again, inner))


def _wrong_axis(loss: Op, given: TensorState, origin: _Origin) -> _Fault | None:
    has_classes = loss.name in ("nll_loss", "ctc_loss") or _is_categoricals(loss)
    if not (has_classes and origin.op.name in ("softmax", "log_softmax") and origin.is_direct):
        return None
    dim, made = origin.op.argument("dim"), origin.op.outputs[0]
    if not (isinstance(dim, int) and made.shape and given.shape) or numel(made) != numel(given):
        return None
    size = made.shape[dim]
    classes = given.shape[:2][-1] if loss.name == "nll_loss" else given.shape[-1]
    if size == classes or classes not in made.shape:
        return None
    message = (
        f"{_name(loss)} has {classes} classes, but its input is normalised over an axis of {size}"
    )
    return _Fault(message, (origin,), f"Give {_call(origin.op)} the `dim` that holds the classes.")


def _wrong_target(loss: Op, given: TensorState, around: LossOps) -> _Fault | None:
    target = loss.argument("target")
    if not isinstance(target, TensorState):
        return None
    wanted = _Sort.LOGARITHMS if loss.argument("log_target") else _Sort.PROBABILITIES
    origin = _origin_of(target, loss, around)
    if origin and _is_given_labels_as_input(loss, given, target, around):
        message = "binary_cross_entropy is given the predictions as its target"
        return _Fault(message, (origin,), swap_the_two())
    if origin is None or origin.sort is wanted or _is_part_of_a_formula(loss, origin, around):
        return None
    if origin.sort is _Sort.PROBABILITIES:
        advice = "Pass `log_target=False`."
    elif target.requires_grad and not given.requires_grad and origin.sort is _wanted_by(loss):
        advice = swap_the_two(origin.sort)
    elif origin.sort is _Sort.LOGARITHMS:
        advice = "Pass `target.exp()`" + ", or `log_target=True`" * (loss.name == "kl_div") + "."
    elif loss.name in ("kl_div", "cross_entropy") and len(origin.op.inputs) > 2:
        function = "log_softmax" if wanted is _Sort.LOGARITHMS else "softmax"
        advice = f"Apply `{function}` over the classes to the target first."
    else:
        # Labels can be smoothed by a fixed layer, which has no bias, and masks drawn by any.
        return None
    return _wrong_sort(loss, "target", wanted, origin, advice)


def _is_given_labels_as_input(
    loss: Op, given: TensorState, target: TensorState, around: LossOps
) -> bool:
    """A reverse cross entropy is meant that way round, and clamps its labels or has a teacher's."""
    if loss.name != "binary_cross_entropy" or given.requires_grad or not target.requires_grad:
        return False
    source = around.source(given, loss)
    return not ((source and op_facts.CLAMPS[source.name]) or _origin_of(given, loss, around))


def _wrong_sort(loss: Op, argument: str, wanted: _Sort, origin: _Origin, advice: str) -> _Fault:
    message = f"{_name(loss)} takes {wanted} as its {argument}, but is given {origin.sort}"
    return _Fault(message, (origin,), advice)


def _to_logits(taker: Op, origin: _Origin) -> str:
    if origin.is_direct and op_facts.GIVES_PROBABILITIES[origin.op.name]:
        return (
            f"Give {_name(taker)} the values from before {_call(origin.op)}. "
            "Keep that call for predictions only."
        )
    if any(word in taker.name for word in ("binary", "multilabel", "sigmoid")):
        return f"Give {_name(taker)} `torch.logit` of these probabilities, with `eps=1e-6`."
    return f"Give {_name(taker)} their logarithm, after clamping them away from 0."


def _is_part_of_a_formula(loss: Op, origin: _Origin, around: LossOps) -> bool:
    """The program normalises the scores elsewhere, or uses `nll_loss` as it would `gather`."""
    if origin.sort is _Sort.LOGITS and any(
        op_facts.EXPONENTIATES[op.name] and not _wanted_by(op)
        for op in _first_curves(origin.op, around, _keeps_scores)
    ):
        return True
    if loss.name != "nll_loss":
        return False
    if not loss.outputs[0].requires_grad or any(_first_curves(loss, around, _keeps_a_loss)):
        return True
    # Attacks and saliency maps take the gradient of one class's score with respect to the input.
    layers = (op for op in around.on_the_way.values() if op_facts.LAYERS[op.name])
    is_partial = all(each.is_partial for each in around.passes)
    return is_partial or any(around.is_leaf(op.inputs[0]) for op in layers)


def _first_curves(start: Op, around: LossOps, keeps: Callable[[Op], bool]) -> Iterator[Op]:
    """The ops that take the result of `start`, or what is made of it by those that it `keeps`."""
    storages = {tensor.storage for tensor in start.outputs}
    for op in around.after(start):
        if any(tensor.storage in storages for tensor in op.inputs):
            if keeps(op):
                storages.update(tensor.storage for tensor in op.outputs)
            else:
                yield op


def _keeps_scores(op: Op) -> bool:
    return op_facts.SELECTS[op.name] or op_facts.MULTIPLIES[op.name] or op_facts.ADDS[op.name]


def _keeps_a_loss(op: Op) -> bool:
    name, number = op.name, number_in(op) or 0
    # `0 + loss` starts a sum, whereas `1 + loss` is the probability of the other classes.
    adds = op_facts.SUMS[name] and not op_facts.SUBTRACTS[name] and (name == "stack" or not number)
    scales = op_facts.MULTIPLIES[name] and number >= 0
    moves = op_facts.TOTALS[name] or op_facts.SELECTS[name]
    return (adds or scales or moves) and op.outputs[0].requires_grad


def _origin_of(
    tensor: TensorState, reader: Op, around: LossOps, among: Iterable[_Sort] = _Sort, depth: int = 0
) -> _Origin | None:
    """The op that settles what sort of values a tensor holds, if all its parts are of one sort."""
    queue, sorts, seen = [(tensor, reader)], set(among), set[int]()
    first, is_direct, additions = None, True, 0
    for each, later in queue:
        op = around.source(each, later)
        if op is None or not each.is_floating or len(queue) > _OPS_TRACED_BACK[depth]:
            return None
        if op.id in seen or op.name.removeprefix("new_").startswith(("zeros", "empty")):
            continue
        seen.add(op.id)
        name = op.name
        if name != "__setitem__" and any(w.after.nbytes < each.storage_nbytes for w in op.writes):
            return None
        if sort := _sort_made_by(op, sorts, around, depth):
            first = first or _Origin(sort, op)
            sorts &= {sort}
        else:
            kept, parts = _kept_by(op, around)
            sorts &= kept
            queue += [(part, op) for part in parts]
            is_direct &= _only_moves(op)
            additions += op_facts.ADDS[name] and len(parts) > 1
        # A sum of many probabilities spans enough to serve as logits.
        if not sorts or (additions > _MOST_ADDITIONS and _Sort.LOGITS not in sorts):
            return None
    return first and first._replace(is_direct=is_direct)


def _sort_made_by(op: Op, possible: set[_Sort], around: LossOps, depth: int) -> _Sort | None:
    def is_given(*sorts: _Sort) -> bool:
        return depth < 2 and any(_origin_of(t, op, around, sorts, depth + 1) for t in op.inputs)

    if op_facts.GIVES_PROBABILITIES[op.name] or _normalises_by_hand(op, around):
        return _Sort.PROBABILITIES
    if op_facts.GIVES_LOG_PROBABILITIES[op.name]:
        return _Sort.LOGARITHMS
    if op.name == "exp" and is_given(_Sort.LOGARITHMS):
        return _Sort.PROBABILITIES
    if op.name == "log" and is_given(_Sort.PROBABILITIES):
        return _Sort.LOGARITHMS
    if _Sort.LOGITS in possible and (op_facts.LAYERS[op.name] or op_facts.MATRIX_PRODUCTS[op.name]):
        if op_facts.LAYERS[op.name] and len(op.inputs) > 2:
            return _Sort.LOGITS
        # With no bias, it may add up log-probabilities, as a hierarchical softmax does.
        if op.inputs[-1].requires_grad and not is_given(_Sort.PROBABILITIES, _Sort.LOGARITHMS):
            return _Sort.LOGITS
    return None


def _normalises_by_hand(op: Op, around: LossOps) -> bool:
    """It ends `e / e.sum()` for an exponential `e`, or `1 / (1 + x.exp())`."""
    divisor = around.source(op.inputs[-1], op) if "div" in op.name else None
    inner = around.source(divisor.inputs[0], divisor) if divisor and divisor.inputs else None
    if not (divisor and inner and inner.name == "exp"):
        return False
    if op_facts.INVERTS[op.name]:
        return "add" in divisor.name and number_in(op) == number_in(divisor) == 1
    top = around.source(op.inputs[0], op)
    return (
        divisor.name == "sum"
        and top is not None
        and (top.name, top.inputs) == ("exp", inner.inputs)
    )


def _only_moves(op: Op) -> bool:
    return (
        op_facts.SELECTS[op.name] or op_facts.JOINS[op.name] or op.name in ("stack", "__setitem__")
    )


def _kept_by(op: Op, around: LossOps) -> tuple[set[_Sort], tuple[TensorState, ...]]:
    """The sorts that an op's result has if these inputs have them."""
    name, inputs, number = op.name, value_inputs(op), number_in(op)
    scores, probabilities = {_Sort.LOGITS}, {_Sort.PROBABILITIES}
    if name == "__setitem__":
        # Writing numbers can turn scores into labels.
        values = tuple(tensors_in(op.given[-1]))
        return set(_Sort) if values else probabilities, (inputs[0], *values)
    if op_facts.JOINS[name] or name == "stack" or name == "max":
        return set(_Sort), inputs
    if op_facts.SELECTS[name] or op_facts.KEEPS_THE_RANGE[name]:
        return set(_Sort), inputs[:1]
    if op_facts.CLAMPS[name]:
        return probabilities, inputs[:1]
    if name == "sum" or op_facts.ACTIVATIONS[name]:
        return probabilities if name == "sum" and _is_a_mixture(op, around) else scores, inputs[:1]
    if op_facts.MULTIPLIES[name] and not op_facts.INVERTS[name]:
        if number is None:
            return probabilities if "mul" in name else set(), inputs
        shrinks = number <= 1 if "mul" in name else number >= 1
        return set() if number <= 0 else scores | probabilities if shrinks else scores, inputs
    if op_facts.ADDS[name] and not (op_facts.SUBTRACTS[name] or op.kwargs) and (number or 0) >= 0:
        terms = tuple(tensor for tensor in inputs if not around.is_leaf(tensor))
        return scores | probabilities if terms == inputs else scores, terms
    return set(), ()


def _is_a_mixture(total: Op, around: LossOps) -> bool:
    """Weighted probabilities add up to a probability, whereas plain ones add up to a count."""
    product = around.source(total.inputs[0], total)
    return bool(product and product.name == "mul" and len(set(map(numel, product.inputs))) == 2)


def _name(loss: Op) -> str:
    return "Categorical" if _is_categoricals(loss) else loss.name


def _call(op: Op) -> str:
    return f"the {op.name} {naming.at(op.place)}"


def _edit(loss: Op, fault: _Fault) -> Rewrite | None:
    origin, wanted = fault.origins[0], _wanted_by(loss)
    if "as its input" not in fault.message or not origin.is_direct:
        return None
    if origin.sort is _Sort.LOGITS:
        return loss_operands.normalising_in_the_loss(loss)
    if wanted is _Sort.LOGARITHMS and origin.op.name == "softmax":
        return loss_operands.taking_logarithms(origin.op, loss)
    is_a_loss = op_facts.NEEDS_LOGITS[loss.name]
    return loss_operands.keeping_logits(origin.op, loss) if is_a_loss else None


def _explain(loss: Op, fault: _Fault, _recording: Recording) -> Finding:
    made = [
        Evidence(label, op.place, f"{naming.op_in_module(op)} gives {sort}", event=op.id)
        for label, (sort, op, _) in zip(("made", "again"), fault.origins, strict=False)
    ]
    taken = Evidence("loss", loss.place, f"{_name(loss)} takes {_wanted_by(loss)}", True, loss.id)
    fix = Fix(fault.advice, loss.place, _edit(loss, fault))
    return Finding(KIND, fault.message, (*made, taken), fix=fix, severity="warning")
