"""A probe reads live tensors and nodes at some events, and writes rows. It decides nothing."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from enum import Enum, auto
from functools import partial
from typing import Any, ClassVar, TypeVar

from torch import Tensor

from workbench.common.clock import tick
from workbench.common.faults import call_each
from workbench.common.locks import ExpiringLock
from workbench.record.frames import Event
from workbench.record.graph import Backward, Node, NodeRun
from workbench.record.log import Log
from workbench.record.ops import Op
from workbench.record.recording import Recording
from workbench.record.tensors import TensorState
from workbench.record.training import Model, Step
from workbench.recorder.values import ValueReader
from workbench.torchapi.frames import LiveFrame, forget_places
from workbench.torchapi.graph import LiveNode
from workbench.torchapi.module_calls import CalledModule

LiveGradients = Sequence[Tensor | None]
Returned = Sequence[tuple[Any, Tensor | None]]
"""Each input of a call of `grad`, which is a tensor or an edge, with its gradient."""
Listeners = Mapping[type, Sequence[Callable[[Any], object]]]
P = TypeVar("P", bound="Probe")


class Watch(Enum):
    ROUTINE = auto()
    """Only the loss and the gradients' norms are read."""
    FINITENESS = auto()
    """As `ROUTINE`, but no replay could compute the step, so values are read as they come."""
    JOINING = auto()
    """The watch is close from here on, but this step's first calls were not read."""
    CLOSE = auto()


class Probe:
    """Override the events that you need. Torch functions are disabled while they run."""

    writes: ClassVar[tuple[type, ...]] = ()
    """It is on only while something listens to one of these rows. With none, it is always on."""

    def __init__(self, probes: Probes) -> None:
        self.probes, self.log, self.values = probes, probes.log, probes.values

    def started(self) -> None:
        """It has been turned on, or the settings may have changed."""

    def stopped(self) -> None: ...

    def cell_started(self) -> None:
        """Or a trace."""

    def cell_ending(self, error: BaseException | None, is_final: bool, since: int) -> None:
        """Or a trace that began at `since`. `is_final` is for the end of the program."""

    def cell_ended(self) -> None:
        """Between cells, nothing of ours should run."""

    def before_call(self, op: Op) -> None: ...

    def line_first_run(self) -> None:
        """It is about to call torch."""

    def before_random_call(self, op_id: int, like: Op, kwargs: dict[str, Any]) -> None:
        """`like` is the op, or an earlier one with the same devices."""

    def before_checked_call(self, op_id: int, name: str, args: Any, kwargs: dict[str, Any]) -> None:
        """Its first argument is on a device, whose kernel may assert on indices or values."""

    def before_call_with_data(self, op: Op, given: Any) -> None:
        """The log may have only the outline of some of its arguments."""

    def before_transformed_call(self, op: Op, args: Any, kwargs: dict[str, Any]) -> None:
        """Under `vmap` or another transform of `torch.func`."""

    def after_transformed_call(self, op: Op, results: list[Tensor]) -> None: ...

    def constant_used(self, storage: Callable[[], Any], nbytes: int) -> None:
        """An op that has made a node was given a tensor over it that does not require grad."""

    def result_not_repeatable(self, state: TensorState) -> None:
        """It has a graph, and no replay could compute it."""

    def before_write(self, op: Op, targets: list[Tensor]) -> None: ...

    def after_write(self, op: Op, targets: list[Tensor]) -> None:
        """A routine step need not tell of one to an activation, or to a norm layer's buffers."""

    def after_call(
        self, op: Op, args: Any, inputs: list[TensorState], results: list[Tensor], is_write: bool
    ) -> None:
        """`results` go with the op's outputs."""

    def after_call_in_a_pass(self, op: Op, results: list[Tensor], is_write: bool) -> None:
        """Unlike `after_call`, listening to it does not keep other calls from being repeats."""

    def after_escape(self, op: Op, args: Any, result: object) -> None:
        """An op has handed out values or memory that autograd does not follow."""

    def finiteness_tested(self, op: Op, args: Any) -> None:
        """By the program, as with `isnan`."""

    def after_checkpointed_call(self, op: Op, results: list[Tensor] | None) -> None:
        """`results` is None if it raised, as the last call of a recomputation is made to."""

    def error_raised(self, message: str) -> None:
        """By an op, or by a check of values in torch's Python."""

    def failure_escaped(self, message: str, op: Op | None) -> None:
        """The program has not handled it, and it is about to be explained."""

    def storage_resizing(self, storage: Any) -> None: ...

    def storage_resized(self, storage: Any) -> None: ...

    def replay_ruled_out(self) -> None:
        """FSDP and `DataParallel` free their copies of the weights, and `torch.func` wraps them."""

    def parameter_made(self, parameter: Tensor, event: Event) -> None: ...

    def requires_grad_set(self, op: Op, tensor: Tensor) -> None: ...

    def model_called(self, called: CalledModule) -> None:
        """At its first call into torch, each time that it is called."""

    def model_changed(self, row: Model) -> None:
        """It is new, or its parameters are in a state that they have not been in."""

    def function_applied(self, node: LiveNode, op: Op) -> None:
        """A custom Function's `forward` is about to run."""

    def node_added(self, node: LiveNode, row: Node, is_fresh: bool) -> None:
        """It is fresh if its op has only just returned."""

    def leaf_added(self, node: LiveNode, op: Op | None) -> None:
        """An op has used a leaf that had no node."""

    def grad_read(self, leaf: Tensor, frame: LiveFrame, offset: int) -> None:
        """By a `GradScaler`, or by other code than torch's."""

    def non_leaf_grad_read(self, tensor: Tensor, frame: LiveFrame, offset: int) -> None: ...

    def grad_set(self, leaf: Tensor, grad: Any, frame: LiveFrame, offset: int) -> None: ...

    def backward_started(self, backward: Backward, roots: list[LiveNode], outputs: Any) -> None:
        """Also for a nested pass, as is `backward_failed`."""

    def node_started(self, node: LiveNode, row: Node, run: NodeRun, got: LiveGradients) -> None: ...

    def node_ended(
        self, node: LiveNode, row: Node, sent: LiveGradients, got: LiveGradients, frees: bool
    ) -> None:
        """Not for a leaf. Its row has the whole run."""

    def custom_backward_returned(self, node: LiveNode, run: Any) -> None: ...

    def backward_returned(self, backward: Backward, returned: Returned) -> None:
        """The last chance to take a reading that is fetched from its device with this pass's."""

    def values_fetched(self, backward: Backward) -> None:
        """The row that says that the pass has finished comes after this."""

    def backward_failed(self, backward: Backward, error: Exception, op: Op | None) -> None: ...

    def backward_ended(self, backward: Backward) -> None:
        """However it went."""

    def clipped_by_norm(self, parameters: list[Tensor], limit: object, event: Event) -> None: ...

    def graph_replayed(self, event: Event) -> None:
        """A CUDA graph has run kernels that no call shows."""

    def reducer_built(self, model: Any, parameters: list[Tensor], event: Event) -> None:
        """DistributedDataParallel has put its hooks on these."""

    def optimizer_built(self, optimizer: Any, event: Event) -> None: ...

    def optimizer_clearing(self, leaves: list[Tensor], event: Event) -> None:
        """Its `zero_grad` is about to set their gradients to None, and no probe is told of each."""

    def optimizer_allocated(self, op: Op, states: list[TensorState]) -> None:
        """These were alive together inside `step`, whose arithmetic is not logged op by op."""

    def optimizer_stepped(self, optimizer: Any, event: Event) -> None: ...

    def step_written(self, step: Step) -> None:
        """An optimizer's, or a hand-written update's. That can be some time after the update."""

    def flush(self) -> None:
        """Write the rows that are being gathered."""

    def completed(self, recording: Recording, since: int) -> Recording:
        """With what is still going on, and so has no final row yet."""
        return recording


_EVENTS = [name for name, value in vars(Probe).items() if callable(value) and name[0] != "_"]


class Probes:
    """The probes that are on, and the listeners to their rows. A fault in one stops no other."""

    def __init__(self) -> None:
        self.log, self.values = Log(), ValueReader()
        self.watch = Watch.ROUTINE
        self.is_close = False
        """The watch is close, or joining."""
        self.reads_finiteness = False
        """Each result and gradient of this step is looked at for a NaN, so it needs no replay."""
        self.unread_until = 0
        """What was made before this moment may not have been looked at."""
        self.reads_each_call = False
        self.needs_runs = False
        """A probe has to know which nodes the next pass runs."""
        self._plans: Mapping[Watch, Sequence[type[Probe]]] = {}
        self.running: list[Backward] = []
        """The backward passes that are under way, outermost first."""
        self.parameters: set[int] = set()
        """The identities of those that a model or an optimizer listed as the last pass began."""
        self.listeners: Listeners = {}
        self.on: dict[str, tuple[Callable[..., Any], ...]] = dict.fromkeys(_EVENTS, ())
        """By event, the methods to call. The hot path tests for an empty one first."""
        self.on_constant_used = self.on["constant_used"]
        self._all: dict[type, Any] = {}
        self._active: list[Probe] = []
        self.lock = ExpiringLock()
        self._has_threads = False
        self.has_overlapped = False
        self.workers_use_graphs = False
        """A thread other than the first has begun a pass, or recorded a custom node."""
        self.on_overlap: Callable[[], None] = lambda: None
        """A thread is about to start a backward pass while another's is under way."""

    def expect_threads(self) -> None:
        """From now on, the probes run under the lock. Until then they are spared its cost."""
        if not self._has_threads:
            self._has_threads = True
            self._list_listeners()

    def get(self, kind: type[P]) -> P:
        """A probe keeps its state while it is off."""
        if kind not in self._all:
            self._all[kind] = kind(self)
        return self._all[kind]  # type: ignore[no-any-return]

    def schedule(self, plans: Mapping[Watch, Sequence[type[Probe]]]) -> None:
        """The probes for each watch that there may be."""
        self._plans = plans
        self.lock.run(self._turn_on, self.watch if self.watch in plans else next(iter(plans)))

    def set_watch(self, watch: Watch) -> None:
        if watch is not self.watch and watch in self._plans:
            if not self.is_close:  # Until now, the panels needed the last close watch.
                self.log.drop_old_runs(tick())
            self._turn_on(watch)

    def _turn_on(self, watch: Watch) -> None:
        self.watch, self.is_close = watch, watch in (Watch.JOINING, Watch.CLOSE)
        if not self.reads_finiteness:
            self.unread_until = tick()
        self.reads_finiteness = watch in (Watch.FINITENESS, Watch.CLOSE)
        kinds = self._plans[watch]
        needed = [k for k in kinds if not k.writes or any(map(self.listeners.get, k.writes))]
        active = list(map(self.get, dict.fromkeys(needed)))
        call_each([probe.stopped for probe in self._active if probe not in active])
        self._active = active
        self._list_listeners()
        self.notify("started")

    def _list_listeners(self) -> None:
        for event in _EVENTS:
            plain = getattr(Probe, event)
            methods = [
                getattr(p, event) for p in self._active if getattr(type(p), event) is not plain
            ]
            if self._has_threads and methods:
                methods = [partial(self.lock.run, self._call_if_active, methods)]
            self.on[event] = tuple(methods)
        self.on_constant_used = self.on["constant_used"]
        self.reads_each_call = bool(
            self.is_close or self.on["before_call"] or self.on["after_call"]
        )

    def _call_if_active(self, methods: list[Any], *args: Any) -> None:
        """Another thread may have turned a probe off while this one waited for the lock."""
        call_each([method for method in methods if method.__self__ in self._active], *args)

    def notify(self, event: str, *args: Any) -> None:
        call_each(self.on[event], *args)

    def notify_between_passes(self, event: str, *args: Any) -> None:
        """For probes that read `.grad`, which another thread's pass writes without the GIL."""
        if self._has_threads:
            self.lock.run(lambda: call_each(() if self.running else self.on[event], *args))
        elif not self.running:
            call_each(self.on[event], *args)

    def write(self, row: Any) -> None:
        self.lock.run(self._write, row)

    def _write(self, row: Any) -> None:
        self.log.add(row)
        call_each(self.listeners.get(type(row), ()), row)

    def recording(self, since: int = 0, with_ongoing: bool = True) -> Recording:
        return self.lock.run(self._recording, since, with_ongoing)

    def _recording(self, since: int, with_ongoing: bool) -> Recording:
        self.notify("flush")
        forget_places()
        recording = self.log.recording(since)
        for probe in list(self._all.values()) if with_ongoing else ():
            recording = probe.completed(recording, since)
        return recording
