"""When the light level watches closely: while something is new, and for a rare spot check."""

from __future__ import annotations

from collections import Counter
from typing import Any

from workbench.common.backoff import Backoff
from workbench.common.clock import tick
from workbench.record.graph import Backward
from workbench.record.ops import Op
from workbench.record.tensors import TensorState
from workbench.record.training import Model, Step
from workbench.recorder.probe import Probe, Probes, Watch
from workbench.recorder.probes.training import Training

FIRST_PASSES = 8
_FIRST_STEPS, _MOST_PASSES = 5, 64
"""With accumulation, it goes on past the first passes until each optimizer has taken some steps."""
_SPOT_CHECK_EVERY, _NEW_LINES, _NEW_MODELS = 256, 32, 4
_MOST_CALLS_WITHOUT_A_GRAPH, _MOST_CALLS = 5_000, 50_000


class Novelty(Probe):
    def __init__(self, probes: Probes) -> None:
        super().__init__(probes)
        self._passes = self._last_pass_ended = self._calls = self._calls_without_a_graph = 0
        self._window_began = self._window_ends = 0
        """Each is a count of passes."""
        self._steps: Counter[int] = Counter()
        self._is_waiting_for_steps = False
        self.usual = Watch.ROUTINE
        """For the steps that are not watched closely."""

    def start_over(self) -> None:
        """A cell or a trace begins, and may run old lines on new models."""
        self._passes = self._window_began = self._window_ends = 0
        self._steps.clear()
        self._last_pass_ended, self.usual = tick(), Watch.ROUTINE
        self.saw_something_new()

    def saw_something_new(self) -> None:
        if not FIRST_PASSES:
            return
        if not self.probes.is_close:
            newest = next(self.log.newest_nodes(), None)
            is_under_way = newest is not None and newest.id > self._last_pass_ended
            self._window_began = self._passes
            self._steps.clear()
            if not self.probes.running:
                is_half_read = is_under_way and not self.probes.reads_finiteness
                self.probes.set_watch(Watch.JOINING if is_half_read else Watch.CLOSE)
        self._calls = self._calls_without_a_graph = 0
        self._window_ends = min(self._passes + FIRST_PASSES, self._window_began + _MOST_PASSES)
        self._is_waiting_for_steps = True

    def look_again(self, passes: int) -> None:
        """Called during a pass. The next few will be watched closely."""
        self._window_ends = max(self._window_ends, self._passes + 1 + passes)

    def after_call(
        self, op: Op, args: Any, inputs: list[TensorState], results: Any, is_write: bool
    ) -> None:
        """Loading data and evaluating run no backward pass that could end the close watch."""
        self._calls += 1
        if not (op.outputs and op.outputs[0].requires_grad):
            self._calls_without_a_graph += 1
        is_long = self._calls_without_a_graph > _MOST_CALLS_WITHOUT_A_GRAPH
        if (is_long or self._calls > _MOST_CALLS) and not self.probes.running:
            self._calls = self._calls_without_a_graph = 0
            self.probes.set_watch(self.usual)

    def step_written(self, step: Step) -> None:
        if self._is_waiting_for_steps:
            self._steps[step.optimizer.key] += 1

    def next_watch(self) -> Watch:
        """For what comes after the pass that has just ended."""
        self._passes, self._last_pass_ended = self._passes + 1, tick()
        self._calls_without_a_graph = self._calls = 0
        count = self._passes
        if self._is_waiting_for_steps:
            has_an_optimizer = bool(self._steps or self.probes.get(Training).held)
            has_enough = min(self._steps.values(), default=0) >= _FIRST_STEPS
            is_over = count >= self._window_began + _MOST_PASSES
            if not has_an_optimizer or has_enough or is_over:
                self._is_waiting_for_steps = count < self._window_ends
            else:
                return Watch.CLOSE
        is_spot_check = count % _SPOT_CHECK_EVERY == 0 or count.bit_count() == 1
        # Two passes, so that both of a GAN's are seen, and a whole step lies between their ends.
        if FIRST_PASSES and is_spot_check and count > FIRST_PASSES:
            self._window_began, self._window_ends = count, max(self._window_ends, count + 2)
        return Watch.CLOSE if count < self._window_ends else self.usual


class NoveltyBetweenPasses(Probe):
    """It is on also while the watch is routine, and comes last, since it changes the probes."""

    def __init__(self, probes: Probes) -> None:
        super().__init__(probes)
        self._novelty = probes.get(Novelty)
        # A loop that does something new at every step is routine all the same.
        self._lines, self._models = Backoff(_NEW_LINES), Backoff(_NEW_MODELS)
        self._alike = Backoff(_NEW_MODELS)
        """A copy that is made for each step would keep a close watch from ending."""

    def cell_started(self) -> None:
        self._lines.clear()
        self._models.clear()
        self._alike.clear()

    def line_first_run(self) -> None:
        if self.probes.is_close or self._lines.is_due():
            self._novelty.saw_something_new()

    def model_changed(self, row: Model) -> None:
        sort = row.type_name, len(row.parameters)
        if self._alike.is_due(sort) if self.probes.is_close else self._models.is_due():
            self._novelty.saw_something_new()

    def replay_ruled_out(self) -> None:
        self._novelty.usual = Watch.FINITENESS

    def step_written(self, step: Step) -> None:
        if step.frame.in_backward:
            self.replay_ruled_out()

    def backward_ended(self, backward: Backward) -> None:
        self.log.drop_a_few_old_runs()
        self.probes.set_watch(self._novelty.next_watch())
