"""Searching Python's heap, and the graphs that hang off it, for what holds each storage.

It runs none of the program's code and allocates on no device. Use it with the collector paused and
torch functions disabled, and close it soon: it holds all that it has seen.
"""

from __future__ import annotations

import gc
import sys
from collections import Counter, deque
from collections.abc import Iterable
from contextlib import closing
from dataclasses import dataclass
from datetime import datetime_CAPI
from types import FrameType, ModuleType
from typing import Any, NamedTuple
from weakref import ref

import torch
from torch import Tensor
from torch.autograd.function import BackwardCFunction

from workbench.capture import modules
from workbench.capture.graph import ACCUMULATE_GRAD, TAG, LiveNode, parents_of, saved_slots
from workbench.capture.log import NodeRecord
from workbench.capture.memory.addresses import Spans, address_in_capsule, address_of
from workbench.capture.memory.roots import Root, Roots, module_of
from workbench.capture.memory.strays import Strays
from workbench.capture.states import RawState, read_state
from workbench.record.holders import NO_OBJECT, Chain, Keeper, Link, Via
from workbench.record.memory import Role

_MOST_NEAR, _MOST_IN_ALL = 300_000, 5_000_000
_CAPSULE = type(datetime_CAPI)


@dataclass(slots=True, eq=False)
class Step:
    """A step on a chain that no Python object stands for."""

    links: Chain
    keeper: Keeper = Keeper.VARIABLE
    role: Role = Role.OTHER
    head: LiveNode = None
    """For a graph, the node that it is held by."""
    node_count: int = 0


class Held(NamedTuple):
    state: RawState
    by: object
    """The end of its chain."""
    saver: LiveNode = None


class Heap:
    def __init__(self, error: BaseException | None, known: Iterable[RawState]) -> None:
        """`known` are storages that are worth finding, though no Python object may show them."""
        self.held: dict[int, Held] = {}
        """By the id of a storage's weak reference."""
        self.viewed: Counter[int] = Counter()
        """How many bytes of each storage its tensors show."""
        self.parents: dict[int, object] = {}
        self.nodes: dict[LiveNode, Step] = {}
        self.is_partial = False
        self.roots = Roots(error)
        self._known = {id(state.storage): state for state in known}
        self._seen: list[object] = []
        self._queue: deque[object] = deque()
        self._heads: list[Tensor] = []
        self._borrowers: list[tuple[int, Step]] = []
        self._to_base: dict[int, Step] = {}
        """A base that was reached only through a view shows nothing of its own."""
        self._arrays: list[Any] = []
        self._put_off: list[object] | None = []
        self._is_ours: dict[type, bool] = {}
        numpy = sys.modules.get("numpy")
        self._array: Any = getattr(numpy, "ndarray", ())
        self._untracked = {dict, tuple, _CAPSULE, self._array, torch.UntypedStorage}
        # The variables of every module are roots in their own right.
        self.parents.update(dict.fromkeys(map(id, self.roots.namespaces.values())))

    def search_near(self) -> None:
        """From the program's own variables. It takes milliseconds, as a rule."""
        roots = self.roots
        for stage in (roots.of_the_user, roots.of_the_notebook, roots.of_running_libraries):
            if stage == roots.of_running_libraries and self._known and not self.missing():
                continue
            self._search(stage(), len(self._seen) + _MOST_NEAR)

    def search_far(self) -> None:
        """Through every library, and then what no variable leads to. It takes seconds."""
        put_off, self._put_off = self._put_off or [], None
        self._queue += put_off
        self.parents.update(dict.fromkeys(map(id, [self, put_off, *vars(self).values()])))
        self._search(self.roots.of_libraries(), _MOST_IN_ALL)
        self.is_partial = bool(self._queue)
        if not self.is_partial:
            with closing(Strays(self.parents)) as strays:
                self.parents[id(strays)] = None
                for root in strays.roots():
                    self._search([root], _MOST_IN_ALL, is_last=False)
            self._lend()
        for key, state in self.missing().items():
            step = Step((NO_OBJECT,), Keeper.UNKNOWN)
            self.held[key] = Held(state, self._add(step, None))

    def close(self) -> None:
        """Lets go at once, even if the search has come upon itself."""
        for value in vars(self).values():
            if isinstance(value, (list, dict, deque)):
                value.clear()
        self.roots.close()

    def missing(self) -> dict[int, RawState]:
        return {
            key: state
            for key, state in self._known.items()
            if key not in self.held and state.storage() is not None
        }

    def are_in_one_array(self, *held: Held) -> bool:
        """Tensors over slices of a NumPy array add nothing to its memory."""
        addresses = [address_of(each.state.storage()) for each in held]
        for array in self._arrays:
            start = self._array.__array_interface__.__get__(array)["data"][0]
            if all(
                0 <= address - start < self._array.nbytes.__get__(array) for address in addresses
            ):
                return True
        return False

    def _search(self, roots: Iterable[Root], limit: int, is_last: bool = True) -> None:
        for chain, value, keeper in roots:
            if id(value) not in self.parents and self._is_worth_it(value):
                self._visit(value, self._add(Step(chain, keeper), None))
        queue = self._queue
        while (queue or self._heads) and len(self._seen) < limit:
            if queue:
                self._expand(queue.popleft())
                continue
            # Graphs wait until the variables have claimed their own. The oldest goes first,
            # so that a state which is carried over gets the blame, and not the latest loss.
            heads, self._heads = self._heads, []
            for head in sorted(heads, key=lambda tensor: tensor.grad_fn._sequence_nr()):  # type: ignore[union-attr]
                self._expand_graph(head)
        if self._put_off is not None:
            self._put_off += queue
            queue.clear()
        if is_last:
            self._lend()

    def _add(self, item: Step, parent: object) -> Step:
        self.parents[id(item)] = parent
        self._seen.append(item)
        return item

    def _step(self, parent: object, via: Via, text: str, **traits: Any) -> Step:
        return self._add(Step((Link(via, text),), **traits), parent)

    def _is_worth_it(self, value: object) -> bool:
        return gc.is_tracked(value) or type(value) in self._untracked or _is_a(value, Tensor)

    def _visit(self, value: object, parent: object) -> None:
        if id(value) not in self.parents and self._is_worth_it(value):
            self.parents[id(value)] = parent
            self._seen.append(value)
            self._queue.append(value)

    def _expand(self, item: Any) -> None:
        kind = type(item)
        if issubclass(kind, Tensor):
            self._expand_tensor(item)
        elif issubclass(kind, torch.nn.Module):
            self._expand_module(item)
        elif kind is torch.UntypedStorage:
            self._hold_storage(item)
        elif kind is _CAPSULE:
            self._borrow(address_in_capsule(item), item, "DLPack")
        elif issubclass(kind, self._array):
            self._expand_array(item)
        elif self._is_out_of_bounds(item, kind):
            return
        # A tensor's node is walked with its graph, and a frame does not hold its caller's.
        skipped = (
            BackwardCFunction if issubclass(kind, Tensor) else kind if kind is FrameType else None
        )
        for child in gc.get_referents(item):
            if id(child) not in self.parents and not (skipped and _is_a(child, skipped)):
                self._visit(child, item)

    def _is_out_of_bounds(self, item: Any, kind: type) -> bool:
        if issubclass(kind, ModuleType):
            return True
        if kind not in self._is_ours:
            self._is_ours[kind] = module_of(kind).partition(".")[0] == "workbench"
        if self._put_off is None:
            return False
        is_library_class = (
            issubclass(kind, type) and module_of(item) not in self.roots.users_modules
        )
        if self._is_ours[kind] or is_library_class:
            self._put_off.append(item)
            return True
        return False

    def _expand_module(self, root: torch.nn.Module) -> None:
        """Ahead of the queue, so that a parameter goes by its path and not by its optimizer."""
        for path, module in modules.descendants(root, ""):
            if module is not root and id(module) not in self.parents:
                self._visit(module, self._step(root, Via.ATTRIBUTE, path))
            elif module is not root:
                continue
            for group in ("_parameters", "_buffers"):
                for name, tensor in list(vars(module).get(group, {}).items()):
                    if tensor is not None and id(tensor) not in self.parents:
                        text = f"{path}.{name}" if path else name
                        self._visit(
                            tensor, self._step(root, Via.ATTRIBUTE, text, role=Role.PARAMETER)
                        )

    def _expand_tensor(self, tensor: Tensor) -> None:
        if torch.nn.parameter.is_lazy(tensor):
            return
        state = read_state(tensor)
        if id(state.storage) not in self.held or self.parents[id(tensor)] is not self._to_base.get(
            id(tensor)
        ):
            self._hold(state, tensor)
        # Asking a view for its node could rebuild it. All that is saved hangs off its base.
        if (base := tensor._base) is not None:
            self._visit(base, self._to_base.setdefault(id(base), self._add(Step(()), tensor)))
            return
        if tensor.grad_fn is not None:
            self._heads.append(tensor)
        if (tensor.is_leaf or tensor.retains_grad) and tensor.grad is not None:
            role = Role.GRADIENT if _is_a(tensor, torch.nn.Parameter) else Role.OTHER
            self._visit(tensor.grad, self._step(tensor, Via.ATTRIBUTE, "grad", role=role))

    def _hold(self, state: RawState, by: object, saver: LiveNode = None) -> None:
        storage = state.storage() if state.storage_nbytes else None
        if storage is None or storage.device.type == "meta":
            return
        key = id(state.storage)
        self.viewed[key] += torch.Size(state.shape or ()).numel() * state.dtype.itemsize
        if key not in self.held:
            self.held[key] = Held(state, by, saver)

    def _hold_storage(self, storage: torch.UntypedStorage) -> None:
        device = None if storage.device.type == "cpu" else storage.device
        size = storage.nbytes()
        state = RawState(0, ref(storage), None, (size,), (1,), 0, torch.uint8, device, False, size)
        self._hold(state, storage)

    def _expand_array(self, array: Any) -> None:
        base = self._array.base.__get__(array)
        if _is_a(base, Tensor):
            self._visit(base, self._step(array, Via.ARROW, "NumPy", keeper=Keeper.OUTSIDE))
        elif base is not None:
            self._visit(base, self._add(Step(()), array))
        if not _is_a(base, (Tensor, _CAPSULE, self._array)):
            self._arrays.append(array)

    def _borrow(self, address: int, by: object, text: str) -> None:
        if address:
            self._borrowers.append(
                (address, self._step(by, Via.ARROW, text, keeper=Keeper.OUTSIDE))
            )

    def _lend(self) -> None:
        """Give each storage that is still unclaimed to whatever points into it."""
        twins = [
            (address_of(storage), key)
            for key, held in self.held.items()
            if (storage := held.state.storage()) is not None and not storage.resizable()
        ]
        if not (twins or self._borrowers):
            return
        states = {**self._known, **{key: held.state for key, held in self.held.items()}}
        storages = {key: state.storage() for key, state in states.items()}
        spans = Spans({key: own for key, own in storages.items() if own is not None}, self._known)
        for address, key in twins:
            owner = spans.owner_at(address)
            if owner not in (None, key):
                twin = self.held.pop(key)
                self._known.pop(key, None)
                self._borrow(address, twin.by, "DLPack")
        borrowers, self._borrowers = self._borrowers, []
        for address, step in borrowers:
            if (owner := spans.owner_at(address)) is not None:
                self.viewed[owner] += states[owner].storage_nbytes
                if owner not in self.held or self._is_unexplained(owner):
                    self.held[owner] = Held(states[owner], step)
            else:
                self._borrowers.append((address, step))

    def _is_unexplained(self, key: int) -> bool:
        """A tensor that a DLPack consumer holds is one that C++ holds, as far as Python can see."""
        parent = self.parents.get(id(self.held[key].by))
        return isinstance(parent, Step) and parent.keeper is Keeper.UNKNOWN

    def _expand_graph(self, head: Tensor) -> None:
        if head.grad_fn in self.nodes:
            return
        graph = self._step(head, Via.ARROW, "grad_fn", keeper=Keeper.GRAPH, role=Role.SAVED)
        graph.head = head.grad_fn
        pending = [graph.head]
        self.nodes[graph.head] = graph
        for node in pending:
            self._expand_node(node, graph)
            for parent in parents_of(node):
                if parent not in self.nodes:
                    self.nodes[parent] = graph
                    pending.append(parent)
        graph.node_count = len(pending)

    def _expand_node(self, node: LiveNode, graph: Step) -> None:
        if type(node) is ACCUMULATE_GRAD:
            if id(node.variable) not in self.parents:
                self._visit(node.variable, self._step(graph, Via.ARROW, "leaf"))
            return
        for _, slot in saved_slots(node):
            if slot.unpack_hook is not None:
                for packed in (slot.data, slot.unpack_hook):
                    self._visit(packed, self._step(graph, Via.ARROW, "saved-tensor hooks"))
            elif (tensor := slot.data) is not None:
                self._hold(read_state(tensor), graph, node)
        if _is_a(node, BackwardCFunction) and vars(node):
            self._visit(vars(node), self._step(graph, Via.ARROW, "ctx"))


def record_of(node: LiveNode) -> NodeRecord | None:
    return None if node is None else node.metadata.get(TAG)


def _is_a(value: object, kind: Any) -> bool:
    """`isinstance` would ask a proxy for its `__class__`."""
    return issubclass(type(value), kind)
