"""Searching Python's heap, and the graphs that hang off it, for what owns each storage.

It runs none of the program's code and allocates on no device. Use it with the collector paused and
torch functions disabled, and close it soon, since it keeps every visited object alive.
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
from msgspec.structs import replace
from torch import Tensor
from torch.autograd.function import BackwardCFunction

from workbench.memory.addresses import AddressMap, address_in_capsule, address_of
from workbench.memory.roots import Root, Roots, UnreachableObjects, module_of
from workbench.record.memory import Role
from workbench.record.owners import NO_OBJECT, Access, OwnerKind, Reference, ReferenceChain
from workbench.record.tensors import TensorState
from workbench.torchapi import modules
from workbench.torchapi.graph import ACCUMULATE_GRAD, LiveNode, parents_of, saved_slots, sequence_nr
from workbench.torchapi.tensors import base_of, read_state
from workbench.torchapi.threads import grads_between_passes, is_backward_running_elsewhere

_MOST_PER_STAGE, _MOST_IN_ALL = 300_000, 5_000_000
_CAPSULE = type(datetime_CAPI)


@dataclass(slots=True, eq=False)
class Hop:
    """A part of a reference chain that is no Python object: a variable's name, a whole graph."""

    references: ReferenceChain
    owner_kind: OwnerKind = OwnerKind.VARIABLE
    role: Role = Role.OTHER
    head: LiveNode = None
    """For a graph, the `grad_fn` through which it was reached."""
    node_count: int = 0


class ReachedStorage(NamedTuple):
    state: TensorState
    referrer: object
    """The last object or hop on its chain."""
    saver: LiveNode = None
    """The node that saved it for backward."""


class Heap:
    def __init__(self, error: BaseException | None, known: Iterable[TensorState]) -> None:
        """`known` are the storages to look for. Some may have no Python object."""
        self.reached: dict[int, ReachedStorage] = {}
        """By the id of a storage's weak reference."""
        self.viewed: Counter[int] = Counter()
        """How many bytes of each storage are covered by the tensors that were reached."""
        self.parents: dict[int, object] = {}
        self.nodes: dict[LiveNode, Hop] = {}
        self.is_partial = False
        self.roots = Roots(error)
        self._known = {state.storage: state for state in known}
        self._seen: list[object] = []
        self._queue: deque[object] = deque()
        self._heads: list[tuple[Tensor, LiveNode]] = []
        """Each with its `grad_fn`, which another thread may change before it is walked."""
        self._leaves: list[Tensor] = []
        """There can be very many, so their gradients are read together."""
        self._pointers: list[tuple[int, Hop]] = []
        self._to_base: dict[int, Hop] = {}
        """Hops from a view to its base. A base reached that way does not count as `viewed`."""
        self._arrays: list[Any] = []
        self._deferred: list[object] | None = []
        self._is_ours: dict[type, bool] = {}
        numpy = sys.modules.get("numpy")
        self._array: Any = getattr(numpy, "ndarray", ())
        self._untracked = {dict, tuple, _CAPSULE, self._array, torch.UntypedStorage}
        # Module namespaces count as visited, so that each variable is reached as a root.
        self.parents.update(dict.fromkeys(map(id, self.roots.namespaces.values())))

    def search_program(self) -> None:
        """Search from the program's own variables, which usually takes milliseconds."""
        roots = self.roots
        for stage in (roots.of_the_user, roots.of_the_notebook, roots.of_running_libraries):
            if stage == roots.of_running_libraries and self._known and not self.missing():
                continue
            self._search(stage(), len(self._seen) + _MOST_PER_STAGE)

    def search_everything(self) -> None:
        """Search every library, and then the unreachable objects, which takes seconds."""
        deferred, self._deferred = self._deferred or [], None
        self._queue += deferred
        self.parents.update(dict.fromkeys(map(id, [self, deferred, *vars(self).values()])))
        self._search(self.roots.of_libraries(), _MOST_IN_ALL)
        self.is_partial |= bool(self._queue)
        if not self.is_partial:
            with closing(UnreachableObjects(self.parents)) as unreachable:
                self.parents[id(unreachable)] = None
                for root in unreachable.roots():
                    self._search([root], _MOST_IN_ALL, is_last=False)
            self._resolve_pointers()
        for key, state in self.missing().items():
            hop = Hop((NO_OBJECT,), OwnerKind.UNKNOWN)
            self.reached[key] = ReachedStorage(state, self._add(hop, None))

    def close(self) -> None:
        """Drop all references now. A search that reached its own objects is in a cycle."""
        for value in vars(self).values():
            if isinstance(value, (list, dict, deque)):
                value.clear()
        self.roots.close()

    def missing(self) -> dict[int, TensorState]:
        return {
            key: state
            for key, state in self._known.items()
            if key not in self.reached and state.live_storage() is not None
        }

    def are_in_one_array(self, *reached: ReachedStorage) -> bool:
        """Tensors over slices of a NumPy array add nothing to its memory."""
        addresses = [address_of(each.state.live_storage()) for each in reached]
        for array in self._arrays:
            start = self._array.__array_interface__.__get__(array)["data"][0]
            if all(
                0 <= address - start < self._array.nbytes.__get__(array) for address in addresses
            ):
                return True
        return False

    def _search(self, roots: Iterable[Root], limit: int, is_last: bool = True) -> None:
        for chain, value, owner_kind in roots:
            if id(value) not in self.parents and self._may_hold_tensors(value):
                self._visit(value, self._add(Hop(chain, owner_kind), None))
        queue = self._queue
        while (queue or self._leaves or self._heads) and len(self._seen) < limit:
            if queue:
                self._expand(queue.popleft())
                continue
            if self._leaves:
                leaves, self._leaves = self._leaves, []
                self._expand_grads(leaves)
                continue
            # Graphs are walked last, so that a tensor in a variable is named after the variable.
            # The oldest is first, so that a carried-over state owns it and not the latest loss.
            heads, self._heads = self._heads, []
            for tensor, head in sorted(heads, key=lambda pair: sequence_nr(pair[1])):
                self._expand_graph(tensor, head)
        if self._deferred is not None:
            self._deferred += queue
            queue.clear()
        if is_last:
            self._resolve_pointers()

    def _add(self, item: Hop, parent: object) -> Hop:
        self.parents[id(item)] = parent
        self._seen.append(item)
        return item

    def _hop(self, parent: object, access: Access, text: str, **traits: Any) -> Hop:
        return self._add(Hop((Reference(access, text),), **traits), parent)

    def _may_hold_tensors(self, value: object) -> bool:
        return gc.is_tracked(value) or type(value) in self._untracked or _is_a(value, Tensor)

    def _visit(self, value: object, parent: object) -> None:
        if id(value) not in self.parents and self._may_hold_tensors(value):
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
            self._reach_storage(item)
        elif kind is _CAPSULE:
            self._add_pointer(address_in_capsule(item), item, "DLPack")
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
        if self._deferred is None:
            return False
        is_library_class = (
            issubclass(kind, type) and module_of(item) not in self.roots.users_modules
        )
        if self._is_ours[kind] or is_library_class:
            self._deferred.append(item)
            return True
        return False

    def _expand_module(self, root: torch.nn.Module) -> None:
        """Visit parameters now, so that they are named by module path and not by optimizer."""
        for path, module in modules.descendants(root, ""):
            if module is not root and id(module) not in self.parents:
                self._visit(module, self._hop(root, Access.ATTRIBUTE, path))
            elif module is not root:
                continue
            for name, tensor in modules.own_tensors(module).items():
                if id(tensor) not in self.parents:
                    text = f"{path}.{name}" if path else name
                    self._visit(
                        tensor, self._hop(root, Access.ATTRIBUTE, text, role=Role.PARAMETER)
                    )

    def _expand_tensor(self, tensor: Tensor) -> None:
        if torch.nn.parameter.is_lazy(tensor):
            return
        state = read_state(tensor)
        if state.storage not in self.reached or self.parents[id(tensor)] is not self._to_base.get(
            id(tensor)
        ):
            self._reach(state, tensor)
        # Reading a view's `grad_fn` can rebuild it, and the base's leads to all saved tensors.
        if (base := base_of(tensor)) is not None:
            self._visit(base, self._to_base.setdefault(id(base), self._add(Hop(()), tensor)))
            return
        if (head := tensor.grad_fn) is not None:
            self._heads.append((tensor, head))
        if tensor.retains_grad or _is_a(tensor, torch.nn.Parameter):
            self._expand_grads([tensor])
        elif head is None:
            self._leaves.append(tensor)

    def _expand_grads(self, tensors: list[Tensor]) -> None:
        if (grads := grads_between_passes(tensors)) is None:
            self.is_partial = True
            return
        for tensor, grad in zip(tensors, grads, strict=True):
            if grad is not None:
                role = Role.GRADIENT if _is_a(tensor, torch.nn.Parameter) else Role.OTHER
                self._visit(grad, self._hop(tensor, Access.ATTRIBUTE, "grad", role=role))

    def _reach(self, state: TensorState, referrer: object, saver: LiveNode = None) -> None:
        storage = state.live_storage() if state.storage_nbytes else None
        if storage is None or storage.device.type == "meta":
            return
        key = state.storage
        self.viewed[key] += torch.Size(state.shape or ()).numel() * state.itemsize
        if key not in self.reached:
            self.reached[key] = ReachedStorage(state, referrer, saver)

    def _reach_storage(self, storage: torch.UntypedStorage) -> None:
        size, reference = storage.nbytes(), ref(storage)
        state = TensorState((size,), (1,), dtype="uint8", device=str(storage.device), itemsize=1)
        state = replace(state, storage=id(reference), storage_nbytes=size, reference=reference)
        self._reach(state, storage)

    def _expand_array(self, array: Any) -> None:
        base = self._array.base.__get__(array)
        if _is_a(base, Tensor):
            self._visit(
                base, self._hop(array, Access.INTERNAL, "NumPy", owner_kind=OwnerKind.EXTERNAL)
            )
        elif base is not None:
            self._visit(base, self._add(Hop(()), array))
        if not _is_a(base, (Tensor, _CAPSULE, self._array)):
            self._arrays.append(array)

    def _add_pointer(self, address: int, referrer: object, text: str) -> None:
        if address:
            self._pointers.append(
                (address, self._hop(referrer, Access.INTERNAL, text, owner_kind=OwnerKind.EXTERNAL))
            )

    def _resolve_pointers(self) -> None:
        """Give each storage that has no owner yet to the DLPack object that points into it."""
        aliases = [
            (address_of(storage), key)
            for key, reached in self.reached.items()
            if (storage := reached.state.live_storage()) is not None and not storage.resizable()
        ]
        if not (aliases or self._pointers):
            return
        states = {**self._known, **{key: reached.state for key, reached in self.reached.items()}}
        storages = {key: state.live_storage() for key, state in states.items()}
        address_map = AddressMap(
            {key: own for key, own in storages.items() if own is not None}, self._known
        )
        for address, key in aliases:
            target = address_map.storage_at(address)
            if target not in (None, key):
                alias = self.reached.pop(key)
                self._known.pop(key, None)
                self._add_pointer(address, alias.referrer, "DLPack")
        pointers, self._pointers = self._pointers, []
        for address, hop in pointers:
            if (target := address_map.storage_at(address)) is not None:
                self.viewed[target] += states[target].storage_nbytes
                if target not in self.reached or self._is_unexplained(target):
                    self.reached[target] = ReachedStorage(states[target], hop)
            else:
                self._pointers.append((address, hop))

    def _is_unexplained(self, key: int) -> bool:
        """True if only C++ seems to hold it, which is how a DLPack consumer's tensor looks."""
        parent = self.parents.get(id(self.reached[key].referrer))
        return isinstance(parent, Hop) and parent.owner_kind is OwnerKind.UNKNOWN

    def _expand_graph(self, tensor: Tensor, head: LiveNode) -> None:
        if head in self.nodes:
            return
        graph = self._hop(
            tensor, Access.INTERNAL, "grad_fn", owner_kind=OwnerKind.GRAPH, role=Role.SAVED
        )
        graph.head, pending = head, [head]
        self.nodes[head] = graph
        for node in pending:
            self._expand_node(node, graph)
            for parent in parents_of(node):
                if parent not in self.nodes:
                    self.nodes[parent] = graph
                    pending.append(parent)
        graph.node_count = len(pending)

    def _expand_node(self, node: LiveNode, graph: Hop) -> None:
        if type(node) is ACCUMULATE_GRAD:
            if id(node.variable) not in self.parents:
                self._visit(node.variable, self._hop(graph, Access.INTERNAL, "leaf"))
            return
        slots = saved_slots(node)
        if slots and is_backward_running_elsewhere():
            self.is_partial = True
            return
        for _, slot in slots:
            if slot.unpack_hook is not None:
                for packed in (slot.data, slot.unpack_hook):
                    self._visit(packed, self._hop(graph, Access.INTERNAL, "saved-tensor hooks"))
            elif (tensor := slot.data) is not None:
                self._reach(read_state(tensor), graph, node)
        if _is_a(node, BackwardCFunction) and vars(node):
            self._visit(vars(node), self._hop(graph, Access.INTERNAL, "ctx"))


def _is_a(value: object, kind: Any) -> bool:
    """`isinstance` would ask a proxy for its `__class__`."""
    return issubclass(type(value), kind)
