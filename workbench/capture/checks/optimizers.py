"""Looking at each optimizer step for gradients that are used again, or that never come."""

from __future__ import annotations

from collections import Counter
from collections.abc import Hashable, Iterator
from dataclasses import dataclass, field
from functools import partial
from typing import Any
from weakref import ref

from torch import Tensor

from workbench.capture.checks.incidents import Incidents
from workbench.capture.clock import tick
from workbench.capture.decode import Decoder, state_of
from workbench.capture.log import BackwardRecord, Log
from workbench.capture.modules import forgetting
from workbench.capture.scopes import Site, users_site
from workbench.capture.states import RawState, read_state, states_in, tensors_in
from workbench.record.incidents import IdleParameters, ReusedGradients, StarvedParameters, Step

_REPLACES = (
    "zero_",
    "fill_",
    "copy_",
    "__setitem__",
    "set_data",
    "_foreach_zero_",
    "_foreach_copy_",
)
_PASSES_READ, _CHANGES_FOLLOWED = 4, 8
_STEPS_IN_DETAIL, _GROUPS_COUNTED = 3, 4096


@dataclass
class _Book:
    """What is known of one optimizer. Parameters go by `id`, since it keeps them alive."""

    optimizer: ref[Any]
    built: Site | None
    built_at: int
    last_site: Site | None = None
    last_step: int = 0
    fresh_since: int = 0
    """The last pass before the last step."""
    used: dict[int, RawState] = field(default_factory=dict)
    """By parameter, the gradient that the last step took, until it is seen to be cleared."""
    next_pass: BackwardRecord | None = None
    fed: set[int] = field(default_factory=set)
    starving: tuple[str, int, frozenset[int]] | None = None
    changes: int = 0
    idling: Hashable = None


class Optimizers:
    def __init__(self, log: Log, incidents: Incidents) -> None:
        self._log, self._incidents = log, incidents
        self._books: dict[int, _Book] = {}
        self._updates: Counter[Hashable] = Counter()

    def is_routine(self, parameters: list[Tensor], states: object) -> bool:
        """Counts an update. A model that has moved, or a state that was loaded, starts anew."""
        firsts = [parameters[0], *tensors_in(states[:1] if type(states) is list else ())]
        key = (len(parameters), *(read_state(tensor).storage for tensor in firsts))
        if len(self._updates) > _GROUPS_COUNTED:
            self._updates.clear()
        self._updates[key] += 1
        return self._updates[key] > _STEPS_IN_DETAIL

    def built(self, optimizer: Any, site: Site | None) -> _Book:
        if id(optimizer) not in self._books:
            reference = ref(optimizer, forgetting(self._books, id(optimizer)))
            self._books[id(optimizer)] = _Book(reference, site, tick() if site else 0)
        return self._books[id(optimizer)]

    def began(self, backward: BackwardRecord) -> None:
        """Once a pass has added into a gradient, its version no longer shows a clearing."""
        for book in list(self._books.values()):
            if book.used and (optimizer := book.optimizer()) is not None:
                is_first = book.next_pass is None
                book.next_pass = book.next_pass or backward
                book.used = {
                    id(parameter): old
                    for parameter, old, now in _still_held(optimizer, book)
                    if not is_first or old.version == now.version
                }

    def stepped(self, optimizer: Any, site: Site, reads_values: bool) -> None:
        book = self.built(optimizer, None)
        parameters = _parameters_of(optimizer)
        step = partial(_step_of, book, type(optimizer).__name__, site, len(parameters), tick())
        passes: list[BackwardRecord] = []
        for backward in reversed(list(self._log.backwards)):
            if backward.id < book.last_step or len(passes) == _PASSES_READ:
                break
            passes += [backward] if backward.finished and not backward.is_nested else []

        if book.used and book.last_site and (reused := self._reused(optimizer, book)):
            describe = partial(_reuse, step, book.last_site, reused, book.next_pass)
            self._incidents.report(("reused", users_site(*site)), describe)
        gradients = ((p, p.grad) for p in parameters if p.is_leaf)
        book.used = {id(p): read_state(grad) for p, grad in gradients if grad is not None}
        if passes and len(book.fed) < len(parameters):
            flat = self._with_zero_gradient(book) if reads_values else set()
            book.fed |= book.used.keys() - flat
        if passes:
            self._look_for_starved(book, parameters, step, passes[::-1])
            self._look_for_idle(book, parameters, step, passes[::-1])
        book.fresh_since = passes[0].id if passes else book.fresh_since
        book.last_site, book.last_step, book.next_pass = site, tick(), None

    def _reused(self, optimizer: Any, book: _Book) -> list[RawState]:
        held: dict[int, list[Tensor]] = {}  # DDP and FSDP put many gradients in one storage.
        for parameter, old, now in _still_held(optimizer, book):
            if book.next_pass or old.version == now.version:
                held.setdefault(id(old.storage), []).append(parameter)
        if not held:
            return []
        calls = self._log.calls_since(book.fresh_since)
        oldest = next(filter(None, self._log.calls), None)
        if self._log.evicted and oldest and oldest.id > book.fresh_since:
            return []
        quiet_until = book.next_pass.id if book.next_pass else tick()
        for call in calls:
            # Between a step and the next pass, any write shows that the gradient is looked after.
            is_between = book.last_step < call.id < quiet_until
            is_clearing = call.operation.name in _REPLACES or (0 in call.args[1:2])
            is_write = call.operation.writes_first_argument
            if (is_write and (is_between or is_clearing)) or (
                is_between and call.operation.name == "numpy"
            ):
                for state in states_in(call.args[:1]):
                    held.pop(id(state.storage), None)
        return [read_state(parameter) for own in held.values() for parameter in own]

    def _with_zero_gradient(self, book: _Book) -> set[int]:
        if not self._log.steps or self._log.steps[-1].id < book.last_step:
            return set()
        latest = self._log.steps[-1]
        peaks = zip(latest.leaves, latest.sizes[1::2], strict=True)
        # One rank's shard of a gradient may well be zero.
        return {state.identity for (state, _), peak in peaks if peak == 0 and not state.shard}

    def _look_for_starved(
        self, book: _Book, parameters: list[Tensor], step: Any, passes: list[BackwardRecord]
    ) -> None:
        books = list(self._books.values())
        for other in books:
            if other is not book and other.starving and other.starving[-1] & book.fed:
                self._incidents.retract(other.starving)
        starved = [
            parameter
            for parameter in parameters
            if id(parameter) not in book.fed
            and parameter.requires_grad
            and not any(id(parameter) in other.fed for other in books)
        ]
        key = ("starved", id(book), frozenset(map(id, starved))) if starved else None
        if key != book.starving:
            self._incidents.retract(book.starving)
            book.starving, book.changes = key, book.changes + 1
        # With routing, the set shrinks at every step, and no one set is worth a look.
        if key and (book.changes <= _CHANGES_FOLLOWED or book.changes.bit_count() == 1):
            self._incidents.report(
                key, partial(self._unfed, StarvedParameters, step, starved, passes)
            )

    def _look_for_idle(
        self, book: _Book, parameters: list[Tensor], step: Any, passes: list[BackwardRecord]
    ) -> None:
        idle = [p for p in parameters if id(p) not in book.used and p.requires_grad]
        # By the order of their number, which routing changes at every step.
        key = ("idle", id(book), len(idle).bit_length()) if idle else None
        if key != book.idling:
            self._incidents.retract(book.idling)
            book.idling = key
        if key:
            self._incidents.report(key, partial(self._unfed, IdleParameters, step, idle, passes))

    def _unfed(
        self,
        sort: type[StarvedParameters | IdleParameters],
        step: Any,
        starved: list[Tensor],
        passes: list[BackwardRecord],
        decoder: Decoder,
    ) -> StarvedParameters | IdleParameters:
        optimizers = (book.optimizer() for book in list(self._books.values()))
        held = (id(p) for each in optimizers if each is not None for p in _parameters_of(each))
        return sort(
            step(decoder),
            tuple(state_of(read_state(parameter)) for parameter in starved),
            frozenset(held),
            tuple(map(decoder.backward, passes)),
        )


def _parameters_of(optimizer: Any) -> list[Tensor]:
    groups = vars(optimizer).get("param_groups", ())
    return [p for group in groups for p in group["params"] if isinstance(p, Tensor)]


def _still_held(optimizer: Any, book: _Book) -> Iterator[tuple[Tensor, RawState, RawState]]:
    """Each parameter whose gradient is in the memory that the last step read, then and now."""
    for parameter in _parameters_of(optimizer):
        old = book.used.get(id(parameter))
        if old is not None and (gradient := parameter.grad) is not None:
            now = read_state(gradient)
            if now.storage is old.storage:
                yield parameter, old, now


def _step_of(book: _Book, name: str, site: Site, count: int, at: int, decoder: Decoder) -> Step:
    built = decoder.stacks.at(*book.built) if book.built else ()
    return Step(at, name, decoder.stacks.at(*site), built, book.built_at, count)


def _reuse(
    step: Any,
    earlier: Site,
    parameters: list[RawState],
    backward: BackwardRecord | None,
    decoder: Decoder,
) -> ReusedGradients:
    return ReusedGradients(
        step(decoder),
        decoder.stacks.at(*earlier),
        tuple(map(state_of, parameters)),
        decoder.backward(backward) if backward else None,
    )
