"""`zero-gradient`: a trained parameter's gradient is exactly zero at every step.

The cause is the op whose backward turns a gradient into zeros, and not the layers that starve
behind it: a ReLU whose units are all dead, a saturated `clamp`, a factor of 0, a softmax over one
element, or a product of two weights that both start at zero. If that op was given only zeros, the
cause is the call where they began, such as a dead ReLU before a square, or a mask that is never
true. Where two gradients cancel, the cause is the op at which they part, such as the subtraction of
an old policy that is not detached. If an index into an RNN's last state leaves a layer or a
direction out, the cause is that index.

This is a warning, from the third such step. It is withdrawn if they get a gradient later.
Parameters that did learn at first draw one only if a layer's ReLU has died altogether.

These draw none: a factor that waits for another to move, as in LoRA or behind a closed gate; a loss
term that a weight, a mask or a hinge switches off; a layer that a model gives `zeros` once, as DETR
does; a bias that cancels out; and rows or branches that the data never selects, unless the
optimizer has nothing else.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial

from workbench.analysis import naming, op_facts, zeros
from workbench.analysis.gradient_history import among
from workbench.analysis.steps import WholeSteps
from workbench.checks.check import Check, on
from workbench.checks.support import phrases
from workbench.common.backoff import Backoff
from workbench.record.findings import Evidence, Finding, Fix
from workbench.record.graph import Backward, Node
from workbench.record.ops import Op
from workbench.record.readings import CellStart
from workbench.record.recording import Recording
from workbench.record.training import GradientNorms, GradientState, Optimizer, Step, ZeroedGradient

KIND = "zero-gradient"
_LEAST_STEPS, _LEAST_STEPS_LATE, _MOST_REMEMBERED = 3, 8, 200_000
_ONLY_ZEROS = (
    "gives only zeros",
    "Look at what it is given. A comparison that never holds gives only zeros, as do a factor of "
    "0, and a `//` or a cast to an integer of values below 1.",
)
_CANCELS = (
    "sends its operands gradients that cancel",
    "If one operand is meant to stay fixed, as an old policy's or a reference model's result is, "
    "call `.detach()` on it. If one is a mean or a sum of the other, check its `dim`: over one "
    "element, the two are the same.",
)


class ZeroGradient(Check):
    kind = KIND
    is_provisional = True

    def start(self) -> None:
        self._whole_steps = WholeSteps()
        self._zero: set[int] = set()
        """The leaves whose latest gradient is."""
        self._steps: dict[int, int] = {}
        """By leaf, how many steps in a row have applied zeros."""
        self._learned: set[int] = set()
        self._has_norms = False
        self._cases = Backoff(then="never")
        self._rows: list[ZeroedGradient] = []
        """Of the latest pass that has any."""
        self._reported: dict[int, set[int]] = {}
        """By optimizer, the leaves that its finding is about."""

    @on(CellStart)
    def on_cell_start(self, _row: CellStart) -> None:
        self._reported.clear()
        self._cases.clear()

    @on(GradientNorms)
    def on_norms(self, row: GradientNorms) -> None:
        self._has_norms = True
        for leaf, gradient in zip(row.leaves, row.gradients, strict=True):
            if gradient.state is GradientState.ZERO:
                self._zero.add(leaf.tensor.identity)
            elif self._zero and gradient.state is not GradientState.MISSING:
                self._zero.discard(leaf.tensor.identity)

    @on(ZeroedGradient)
    def on_zeroed(self, row: ZeroedGradient) -> None:
        if self._rows and self._rows[0].backward != row.backward:
            self._rows = []
        self._rows.append(row)

    @on(Step)
    def on_step(self, step: Step) -> None:
        if self._whole_steps.add(step):
            self._follow(step)

    @on(Optimizer)
    def on_optimizer(self, row: Optimizer) -> None:
        self._whole_steps.optimizers.add(row)

    @on(Backward)
    def on_backward(self, backward: Backward) -> None:
        for step in self._whole_steps.of_pass(backward):
            self._follow(step)

    def _follow(self, step: Step) -> None:
        key, zero = step.optimizer.key, self._zero.intersection(step.applied)
        others = set(step.applied) - zero
        if len(self._learned) > _MOST_REMEMBERED:
            self._learned, self._steps = set(), {}
        # Until a plain tensor has been stepped, what `grad` returns for it is not measured.
        self._learned |= others if self._has_norms else set()
        for leaf in others.intersection(self._steps):
            del self._steps[leaf]
        for leaf in zero:
            self._steps[leaf] = self._steps.get(leaf, 0) + 1
        if not others.isdisjoint(self._reported.get(key, ())):
            del self._reported[key]
            self.findings.withdraw((self, key))
        if key in self._reported:
            # A later cell's finding must not be about this pass.
            self._rows = [row for row in self._rows if zero.isdisjoint(row.leaves)]
            self.findings.report((self, key), None)
            return
        least = {False: _LEAST_STEPS, True: _LEAST_STEPS_LATE}
        due = {leaf for leaf in zero if self._steps[leaf] >= least[leaf in self._learned]}
        if not due:
            return
        # A node that starves some of its leaves only now and then, as a dropped branch does, is
        # not what keeps the others at zero.
        fed = {leaf for leaf in step.applied if self._steps.get(leaf, 0) < _LEAST_STEPS}
        rows = [row for row in self._rows if due.intersection(row.leaves)]
        if rows := [row for row in rows if fed.isdisjoint(row.leaves)]:
            self._rows = [row for row in self._rows if due.isdisjoint(row.leaves)]
            case = frozenset(row.user_frame for row in rows), frozenset(due)
            if not self._cases.is_due(case):
                return
            found: set[int] = set()
            explain = partial(_explain, step, rows, due, self._learned, found)
            if self.findings.report((self, key), explain, anew=True):
                self._reported[key] = found
                self._cases.forget(case)


def _explain(
    step: Step,
    rows: Sequence[ZeroedGradient],
    due: set[int],
    learned: set[int],
    found: set[int],
    recording: Recording,
) -> Finding | None:
    is_all_zero = due.issuperset(step.applied)
    for row in zeros.blamed(recording, rows):
        node = recording.nodes[row.node]
        leaves = due.intersection(row.leaves)
        is_a_term = zeros.weighs_a_term(node) or zeros.switches_off_a_term(recording, row)
        if is_a_term or not zeros.is_a_layers_relu(recording, zeros.first_node(recording, row)):
            leaves -= learned
        # A recurrence that gives its layer zeros at every turn has lost its state.
        is_once = sum(each.leaves == row.leaves for each in rows) == 1
        is_meant = is_a_term or (is_once and zeros.starts_from_zeros(recording, node))
        is_meant |= row.is_cancelled and zeros.cancels_harmlessly(recording, row)
        if not leaves or (is_meant and not is_all_zero):
            continue
        found |= leaves
        return _finding(recording, step, row, node, leaves, is_late=not leaves - learned)
    for row in rows:
        if learned.isdisjoint(row.leaves) and (pick := zeros.state_picked(recording, row, due)):
            own = (each for each in rows if each.user_frame == row.user_frame)
            found |= due.intersection(leaf for each in own for leaf in each.leaves) - learned
            return _finding(recording, step, row, recording.nodes[row.node], found, False, pick)
    # A branch that is never taken is often meant, unless it is all that this optimizer trains.
    if is_all_zero and learned.isdisjoint(due):
        for row in zeros.selecting_nothing(recording, rows):
            if due.issubset(row.leaves):
                found |= due
                return _finding(recording, step, row, recording.nodes[row.node], due, is_late=False)
    return None


def _finding(
    recording: Recording,
    step: Step,
    row: ZeroedGradient,
    node: Node,
    leaves: set[int],
    is_late: bool,
    pick: Op | None = None,
) -> Finding:
    starved = among([step.optimizer], leaves)
    names = phrases.names_of(recording, starved)
    when = "has become zero" if is_late else "is zero at every step"
    detail, advice = _cancelling(node) if row.is_cancelled else _wording(node)
    detail = f"{naming.op_in_module(node.op)} {detail}" if node.op else detail
    causes = [Evidence("zeroed", row.place, detail, True, node.id)]
    if pick:
        causes = [
            Evidence("picked", pick.place, "leaves their part of the state out", True, pick.id)
        ]
        advice = _for_a_state(node)
    elif source := row.source:
        first = zeros.first_node(recording, row)
        detail, advice = _ONLY_ZEROS if first is node else _wording(first)
        stopped = f"{naming.op_name(node.op) if node.op else node.name} is given those zeros"
        causes = [
            Evidence(
                "zeroed", source.place, f"{naming.op_in_module(source)} {detail}", True, source.id
            ),
            Evidence("used", row.place, f"{stopped}, and so sends no gradient", event=node.id),
        ]
    backward = recording.backwards.get(row.backward)
    return Finding(
        KIND,
        f"the gradient of {names} {when}",
        evidence=(
            *causes,
            *([phrases.line("backward", backward.place)] if backward else ()),
            phrases.line("stepped", step.place, f"{phrases.step_name(step)} applies zeros"),
        ),
        node=node,
        fix=Fix(advice, causes[0].place),
        severity="warning",
        parameters=tuple(starved),
    )


def _for_a_state(rnn: Node) -> str:
    if rnn.op and rnn.op.argument("bidirectional"):
        return (
            "The state `h` has a row for each layer and direction. Take both of the last layer's, "
            "with `torch.cat([h[-2], h[-1]], -1)`, and give what reads it twice the inputs."
        )
    return "The state `h` has a row for each layer, first to last. Take the last, `h[-1]`."


def _cancelling(node: Node) -> tuple[str, str]:
    if node.op and any(place.function == "log_prob" and place.package for place in node.op.stack):
        return _CANCELS[0], (
            "The value has a graph to the distribution's own parameters, as one from `rsample()` "
            "has. To train through its `log_prob`, draw it with `sample()`, or `.detach()` it."
        )
    return _CANCELS


def _wording(node: Node) -> tuple[str, str]:
    name = node.name
    if node.op and node.op.name == "grid_sample" and "nearest" in str(node.op.argument("mode")):
        return "takes the nearest pixel, wherever the grid points", 'Pass `mode="bilinear"`.'
    if op_facts.READS_ONLY_SIGNS[name]:
        return "has no input above zero", (
            "Find what makes its input negative everywhere: a bias, unscaled data, or a learning "
            "rate that is too high. `softplus` and `leaky_relu` pass a gradient on either side."
        )
    if op_facts.CLAMP_NODES[name]:
        return "has every input beyond its limits", (
            "Start the value inside the limits. To keep it there, clamp the parameter itself under "
            "`no_grad` after each step, or bound it with a smooth function such as `sigmoid`."
        )
    if op_facts.SELECTION_NODES[name]:
        return "keeps no element of what has the graph", (
            "Check its mask or its index, which may be inverted or empty, or which part it "
            "overwrites. `masked_fill` replaces the elements where its mask is true."
        )
    if op_facts.NORMALISING_NODES[name]:
        return "gives the same result for any small change of its input", (
            "Check its `dim` and its input's shape: over one element, the result is a constant. "
            "If the shape is right, look for inputs so large that it saturates."
        )
    if op_facts.PRODUCT_NODES[name]:
        if len(zeros.factor_edges(node)) > 1:
            return "has two factors that are both zero", (
                "Each one's gradient is a multiple of the other. Start one of them at random "
                "values, and check that the input is not all zeros."
            )
        if any(each.dtype == "float16" for each in node.outputs):
            return "multiplies by zero, or underflows", (
                "Compute in bfloat16 or float32 in place of float16, where a product below 6e-8 "
                "is 0. If the gradient is still zero, find where the other factor becomes 0."
            )
        is_summed = not name.startswith("Mul")
        return "multiplies by zero" + ", or adds up products that cancel" * is_summed, (
            "Find where the other factor becomes 0, such as a `//`, a cast to an integer, or a "
            "mask or a dropout that keeps nothing."
        )
    return "has a derivative of zero at these inputs", (
        "Look at the values that it is given: inputs far from zero saturate functions such as "
        "`sigmoid` and `tanh`. Scale them, or start the weights before it smaller."
    )
