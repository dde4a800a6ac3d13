"""Replaying a step whose loss or gradient norms have gone bad, before any optimizer uses them."""

from __future__ import annotations

import math
from collections.abc import Hashable, Iterable, Sequence
from itertools import islice
from typing import Any

from workbench.analysis.history import OPS_OF_A_VALIDATION
from workbench.analysis.op_facts import DETACHES, TAKES_PROBABILITIES, TESTS_FINITENESS
from workbench.analysis.spikes import HealthyStep, NormHistory, Sizes
from workbench.analysis.steps import is_a_warm_up
from workbench.common.backoff import Backoff
from workbench.common.clock import tick
from workbench.record import messages
from workbench.record.graph import Backward, Node
from workbench.record.ops import Op
from workbench.record.readings import (
    LossScale,
    Magnitude,
    NonfiniteEndpoint,
    NonfiniteNumber,
    Replayed,
    Spike,
    nonfinite_name,
)
from workbench.record.tensors import TensorState
from workbench.record.training import GradientState, Model, Step
from workbench.recorder.failures import message_of
from workbench.recorder.probe import Probe, Probes, Returned
from workbench.recorder.probes.beyond_replay import BeyondReplayProbe
from workbench.recorder.probes.finiteness import FinitenessProbe
from workbench.recorder.probes.gradient_norms import GradientNormProbe
from workbench.recorder.probes.magnitudes import MagnitudeProbe, key_of
from workbench.recorder.probes.novelty import Novelty
from workbench.recorder.probes.tape import Tape
from workbench.recorder.replay.calls import apart_from_the_program
from workbench.recorder.replay.steps import ReplayedStep, lacks_an_input
from workbench.recorder.values import Numbers, has_nonfinite
from workbench.torchapi.devices import without_sync_debug_mode
from workbench.torchapi.graph import LiveNode, row_of
from workbench.torchapi.modes import may_compute
from workbench.torchapi.tensors import is_readable, read_state, tensor_over

_FIRST_READ, _ALSO_READ, _READ_EVERY, _MOST_LINES = 3, (16, 64), 256, 64
_PASSES_AFTER_TROUBLE = 12


class ReplayProbe(Probe):
    writes = (Replayed, Spike)

    def __init__(self, probes: Probes) -> None:
        super().__init__(probes)
        self._losses: list[Numbers | None] = []
        self._returned: list[Numbers | None] = []
        self._histories: dict[Hashable, NormHistory] = {}
        self._healthy, self._passes, self._to_read = HealthyStep(), 0, _FIRST_READ
        self._spiking: dict[Hashable, bool] = {}
        """By call, whether its norms have stayed finite since they leapt."""
        self._replays = Backoff(4)
        """By occasion, so that spikes, or a loop over numbers, cannot use up the turns of a NaN."""
        self._is_in_a_step = False
        self._steps_in_backward = False
        """The latest step was taken by a hook, before its pass was over."""
        self._reads_every_step = False
        """A replay would fall short, so a step that is read anyway explains its own spike."""
        self._loses_inputs = False
        """They are gone when the pass ends, and a closely watched step holds none for a replay."""
        self._last_pass_ended = 0
        self._tested: tuple[Op, Numbers | None] | None = None
        """The program's latest test of a loss for a NaN, if no backward pass has followed it."""
        self._magnitudes = probes.get(MagnitudeProbe)

    def cell_started(self) -> None:
        self._replays.clear()
        self._spiking.clear()

    def started(self) -> None:
        is_due = self._to_read > 0 or self._replay_falls_short
        self._magnitudes.is_reading = is_due and self._finds_spikes

    def replay_ruled_out(self) -> None:
        self._reads_every_step = True

    @property
    def _replay_falls_short(self) -> bool:
        return self._reads_every_step or self._loses_inputs

    @property
    def _finds_spikes(self) -> bool:
        return Spike in self.probes.listeners

    def model_changed(self, row: Model) -> None:
        """Another model on the same lines has other norms."""
        self._histories.clear()
        self._healthy, self._passes, self._to_read = HealthyStep(), 0, _FIRST_READ
        self.started()

    def _count_pass(self, was_read: bool) -> None:
        """A healthy step is read now and then. That waits for a pass that is watched closely."""
        if was_read and self._to_read and self.probes.is_close:
            self._loses_inputs = lacks_an_input(self.log.ops_since(self._last_pass_ended))
        self._passes, self._last_pass_ended = self._passes + 1, tick()
        self._to_read -= was_read and self._to_read > 0
        if self._passes in _ALSO_READ or self._passes % _READ_EVERY == 0:
            self._to_read = 2
        if self._passes % _READ_EVERY == 0:  # What goes wrong much later is news again.
            self._replays.clear()
        self.started()

    def step_written(self, step: Step) -> None:
        self._is_in_a_step = False
        self._steps_in_backward = step.frame.in_backward
        self._reads_every_step |= self._steps_in_backward

    def backward_started(self, backward: Backward, roots: list[LiveNode], outputs: Any) -> None:
        if not backward.is_nested:
            self._tested = None
            self._reads_every_step |= any(row and row.needs_hooks for row in map(row_of, roots))
            self._losses = list(map(self.values.extremes, outputs)) if may_compute() else []
            if self._steps_in_backward:  # A NaN is explained from weights that this pass will ruin.
                self.probes.get(FinitenessProbe).catch_up()
            # A graph from a routine step can get its pass in a close watch.
            is_unread = backward.has_a_root_before(self.probes.unread_until)
            if self._losses and self.probes.reads_finiteness and is_unread:
                self.values.fetch()
                if any(map(has_nonfinite, self._losses)):
                    self._replay_forward(backward.outputs, backward.id, "NaN")

    def _write_losses(self, backward: Backward) -> None:
        for state, extremes in zip(backward.outputs, self._losses, strict=False):
            if extremes and (value := nonfinite_name(*extremes)):
                self.probes.write(NonfiniteEndpoint(tick(), "loss", value, state, op=backward.op))

    def backward_returned(self, backward: Backward, returned: Returned) -> None:
        """The results of `torch.autograd.grad` are in no `.grad`."""
        measured = self.probes.get(GradientNormProbe).returned
        is_read = may_compute() and not self.probes.reads_finiteness
        others = (gradient for given, gradient in returned if id(given) not in measured)
        self._returned = list(map(self.values.extremes, others)) if is_read else []

    def backward_failed(self, backward: Backward, error: Exception, op: Op | None) -> None:
        """Anomaly mode stops at the first gradient with a NaN, which is seldom where that began."""
        is_unwatched = not self.probes.reads_finiteness and not backward.is_nested
        if is_unwatched and messages.is_anomaly(message_of(error)) and may_compute():
            self.values.fetch()
            self._returned = []
            if self._replays.is_due("error"):
                self._replay(backward, True, None, Sizes(), [])

    def _uses_a_scaler(self) -> bool:
        """It may have scaled a part of the loss that lies far from the root."""
        passes = sorted({row.id for row in self.log.backwards})
        ops = self.log.ops_since(passes[-3] if len(passes) > 2 else 0)
        return any(op.frame.in_scaler for op in ops)

    def values_fetched(self, backward: Backward) -> None:
        if is_a_warm_up(self.log, backward):
            self._magnitudes.stopped()
            return
        norms, losses = self.probes.get(GradientNormProbe), [each for each in self._losses if each]
        nonfinite = GradientState.NONFINITE
        bad = [leaf for leaf, own in norms.latest if own.state is nonfinite]
        measured = [each for each in norms.returned.values() if each]
        extremes = [each[1:] for each in measured]
        if not self.probes.reads_finiteness:
            self._returned += extremes
        is_finite = not (bad or any(map(has_nonfinite, (*losses, *self._returned, *extremes))))
        loss = max((max(-each[0], each[1]) for each in losses), default=0.0) / norms.loss_scale
        returned = [each[0] / norms.loss_scale for each in measured]
        each_norm = [*returned, *(own.norm for _, own in norms.latest)]
        norm = math.hypot(*each_norm) if is_finite else math.inf
        sizes, is_scaled = (
            Sizes(norm, loss),
            norms.is_scaled or (not is_finite and self._uses_a_scaler()),
        )
        # A scaler skips the step, so there is time to watch the next ones. But it does not undo
        # what a forward pass has done to running statistics, and a scale below 1 is not at fault.
        is_skipped = is_scaled and norms.loss_scale >= 1 and not any(map(has_nonfinite, losses))
        is_unwatched = not (is_finite or is_skipped or self.probes.reads_finiteness)
        if is_scaled and (not is_finite or self.probes.reads_finiteness):
            self.probes.write(LossScale(tick(), norms.loss_scale))
        for leaf in bad if self.probes.reads_finiteness else ():
            self.probes.write(NonfiniteEndpoint(tick(), "filled", "nan or inf", leaf.tensor))
        was_read, read = self._magnitudes.has_read, self._magnitudes.take(norms.loss_scale)
        # A line search tries points that are far out, and takes none of them.
        frame: Any = backward.frame
        is_a_trial, self._is_in_a_step = self._is_in_a_step, bool(frame.optimizer or frame.closure)
        is_judged = (is_finite or not is_scaled) and not (is_a_trial and self._is_in_a_step)
        history = self._leaping(backward, sizes, read) if is_judged else None
        self._count_pass(was_read)
        if not is_finite:
            self.probes.get(Novelty).look_again(_PASSES_AFTER_TROUBLE if is_scaled else 2)
        if history and self._replay_falls_short and (was_read or self._steps_in_backward):
            leap = self._healthy.first_leap(list(read))
            self.probes.write(Spike(tick(), backward, norm, history.usual.norm, leap, ""))
            history = None
        is_wanted = (is_unwatched or history) and not self._steps_in_backward
        if is_wanted and self._replays.is_due("NaN" if is_unwatched else "spike"):
            self._replay(backward, is_unwatched, history, sizes, [leaf.tensor for leaf in bad])

    def _leaping(
        self, backward: Backward, sizes: Sizes, read: Iterable[tuple[Hashable, Magnitude]]
    ) -> NormHistory | None:
        """The history of this call's norms, if they have only just left it or overflowed."""
        # Models can share a line, and so can a call that starts from gradients which are scaled.
        norms = self.probes.get(GradientNormProbe)
        line = _callers_of(backward), norms.first_parameter, norms.is_scaled
        if len(self._histories) > _MOST_LINES:
            self._histories.clear()
        history = self._histories.setdefault(line, NormHistory())
        if history.is_leap(sizes):
            was_finite, is_finite = self._spiking.get(line), math.isfinite(sizes.norm)
            self._spiking[line] = is_finite and was_finite is not False
            is_new = was_finite is None or (was_finite and not is_finite)
            return history if is_new and self._finds_spikes else None
        if math.isfinite(sizes.norm) and sizes.norm:
            history.add(sizes)
            if history.is_usual(sizes):
                self._spiking.pop(line, None)
                self._healthy.add(read if self._to_read else ())
        return None

    def _replay(
        self,
        backward: Backward,
        is_unwatched: bool,
        history: NormHistory | None,
        sizes: Sizes,
        bad: list[TensorState],
    ) -> None:
        with apart_from_the_program():
            step, finiteness, magnitudes = self._step_before(backward.id)
            probes: list[Probe] = [finiteness] * is_unwatched + [magnitudes] * bool(history)
            given = self._nonfinite_starts(backward) if is_unwatched else {}
            roots = step.forward([*backward.outputs, *given], probes, backward.roots)
            del roots[len(backward.outputs) :]
            problem_in_forward = step.problem
            if is_unwatched:
                self._write_losses(backward)
                for state, name in given.items():
                    row = NonfiniteEndpoint(tick(), "given", name, state, op=backward.op)
                    self.probes.write(row)
                self.probes.get(BeyondReplayProbe).write_rows()
            if history:
                magnitudes.backward_started(backward, [], ())
            if roots:
                step.backward(
                    backward, roots, probes, _any_size if is_unwatched else self._usual_size
                )
            for extremes in filter(has_nonfinite, self._returned):
                value = nonfinite_name(*extremes or ()) or ""
                self.probes.write(NonfiniteEndpoint(tick(), "returned", value))
            scale = self.probes.get(GradientNormProbe).loss_scale
            leap = self._healthy.first_leap(list(magnitudes.take(scale)))
        if history:
            norms = sizes.norm, history.usual.norm
            is_in_forward = leap is not None and leap.magnitude.of != "gradient"
            problem = problem_in_forward if is_in_forward else step.problem
            self.probes.write(Spike(tick(), backward, *norms, leap, problem))
        if is_unwatched:
            is_in_loss = any(map(has_nonfinite, self._losses))
            problem = problem_in_forward if is_in_loss else step.problem
            self.probes.write(Replayed(tick(), problem, tuple(bad)))

    def _nonfinite_starts(self, backward: Backward) -> dict[TensorState, str]:
        given = filter(None, backward.starting_gradients)
        read = {state: self.values.extremes(tensor_over(state)) for state in given}
        self.values.fetch()
        return {s: name for s, own in read.items() if own and (name := nonfinite_name(*own))}

    def _usual_size(self, node: Node, edge: int) -> float:
        size = self._healthy.get(key_of(node.op, (node.name, edge)), 0.0) if node.op else 0.0
        return size * self.probes.get(GradientNormProbe).loss_scale

    def _step_before(self, moment: int) -> tuple[ReplayedStep, FinitenessProbe, MagnitudeProbe]:
        """The probes are new ones, which write to the same log."""
        own = Probes()
        own.log, own.listeners = self.log, self.probes.listeners
        own.values.fetches_at_once = own.values.is_replaying = True
        step = ReplayedStep(self.log, self.probes.get(Tape), moment)
        finiteness, magnitudes = FinitenessProbe(own), MagnitudeProbe(own)
        finiteness.tensor_of = magnitudes.tensor_of = step.replay.known
        magnitudes.is_reading, magnitudes.is_a_result = True, step.replay.is_a_result
        return step, finiteness, magnitudes

    # Values that go bad before any backward pass.

    def _replay_forward(self, wanted: Sequence[TensorState], moment: int, occasion: str) -> None:
        if not (may_compute() and self._replays.is_due(occasion)):
            return
        with apart_from_the_program():
            step, finiteness, _ = self._step_before(moment)
            step.forward(wanted, [finiteness])
        self.probes.write(Replayed(tick(), step.problem))

    def before_checked_call(self, op_id: int, name: str, args: Any, kwargs: dict[str, Any]) -> None:
        """It is worth a wait, since no replay can run once its kernel has asserted on a NaN."""
        probes, given = self.probes, args[0]
        is_unread = TAKES_PROBABILITIES[name] and not (probes.reads_finiteness or probes.running)
        if is_unread and is_readable(given) and may_compute():
            with without_sync_debug_mode():
                greatest = given.detach().amax().item()
            if not math.isfinite(greatest):
                self._replay_forward([read_state(given)], op_id, "error")

    def after_escape(self, op: Op, args: Any, result: object) -> None:
        is_nonfinite = type(result) is float and not math.isfinite(result)
        if is_nonfinite and op.inputs[0].requires_grad and not self.probes.running:
            self._write_number(op, str(result))

    def finiteness_tested(self, op: Op, args: Any) -> None:
        if _is_a_loss(op.inputs[0]) and not self.probes.running:
            self._look_at_the_skipped()
            self._tested = (op, self.values.extremes(args[0])) if args and may_compute() else None

    def _look_at_the_skipped(self) -> None:
        """A loop that tests its loss again, with no pass in between, has skipped a step."""
        tested, self._tested = self._tested, None
        if tested and may_compute():
            self._write_if_nonfinite(*tested)

    def _write_if_nonfinite(self, op: Op, extremes: Numbers | None) -> bool:
        self.values.fetch()
        if value := nonfinite_name(*extremes) if extremes else None:
            self._write_number(op, value)
        return bool(value)

    def cell_ending(self, error: BaseException | None, is_final: bool, since: int) -> None:
        """A program often tests its loss for a NaN by itself, and stops with no backward pass."""
        if error is None or not may_compute():
            self._look_at_the_skipped()
            return
        self._tested = None
        since = max(since, self.log.backwards[-1].id if self.log.backwards else 0)
        for op in self.log.newest_ops(OPS_OF_A_VALIDATION):
            if op.id > since and _may_test_a_loss(op):
                extremes = self.values.extremes(tensor_over(op.inputs[0]), has_arrived=True)
                if self._write_if_nonfinite(op, extremes):
                    return

    def _write_number(self, op: Op, value: str) -> None:
        self.probes.get(FinitenessProbe).catch_up()
        if not self.probes.reads_finiteness:
            self._replay_forward(op.inputs[:1], op.id, "number")
        self.probes.write(NonfiniteNumber(tick(), op, value))

    def failure_escaped(self, message: str, op: Op | None) -> None:
        is_about_values = messages.is_about_nonfinite(message)
        if self.probes.reads_finiteness or not is_about_values or messages.is_device_fault(message):
            return
        # A distribution checks its arguments with a few calls, and then raises in Python.
        latest = [
            each for each in self.log.newest_ops(OPS_OF_A_VALIDATION) if each.frame.library_file
        ]
        given = (state for each in ([op] if op else latest) for state in each.inputs)
        self._replay_forward([state for state in given if state.is_floating], tick(), "error")


def _any_size(_node: Node, _edge: int) -> float:
    return 1.0


def _is_a_loss(tensor: TensorState) -> bool:
    return tensor.requires_grad and tensor.shape == ()


def _may_test_a_loss(op: Op) -> bool:
    if not (op.inputs and op.inputs[0].requires_grad):
        return False
    return TESTS_FINITENESS[op.name] or (DETACHES[op.name] and _is_a_loss(op.inputs[0]))


def _callers_of(backward: Backward) -> Hashable:
    """One helper can run the passes of several losses."""
    outwards = backward.frame.outwards(backward.offset)  # type: ignore[attr-defined]
    users = (frame.expression(offset) for frame, offset in outwards if frame.code.package is None)
    return tuple(islice(users, 3))
