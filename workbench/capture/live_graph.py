"""Reading the graph under some tensors as it is now, whether or not it was traced.

No saved tensor is unpacked through a hook, so a checkpoint recomputes nothing.
"""

from __future__ import annotations

import sys
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from workbench.capture.decode import Decoder, state_of
from workbench.capture.graph import GraphReader, LiveNode, reachable, read_saved, unpack_error
from workbench.capture.log import Log, NodeRecord
from workbench.capture.names import names_in
from workbench.capture.recorder import recorder_in_use
from workbench.capture.states import read_state
from workbench.record.events import Saved
from workbench.record.live import LiveGraph, NodeNow, Output
from workbench.record.messages import is_freed_graph, stale_version
from workbench.record.tensors import NamedTensor

_SAVED = "_saved_"


def read_live_graph(outputs: object, params: object, with_settings: bool) -> LiveGraph:
    tensors: list[Any] = list(outputs) if isinstance(outputs, (tuple, list)) else [outputs]
    named = {} if params is None else params
    if not isinstance(named, Mapping):
        raise TypeError(f"params takes a dict of tensors by name, not {type(params).__name__}")
    for value in (*tensors, *named.values()):
        if not isinstance(value, Tensor):
            raise TypeError(f"make_dot takes tensors, not {type(value).__name__}")
    recorder = recorder_in_use()
    log = recorder.log if recorder else Log()
    reader = recorder.graph if recorder else GraphReader(log)
    with torch._C.DisableTorchFunction():
        bases = [tensor._base for tensor in tensors if tensor._base is not None]
        roots = [node for tensor in (*tensors, *bases) if (node := tensor.grad_fn) is not None]
        records = {node: reader.read(node, operands=tensors) for node in reachable(roots)}
        decoder = Decoder(log, extra_nodes=records.values())

        def output(tensor: Tensor) -> Output:
            node = records[tensor.grad_fn].id if tensor.grad_fn is not None else None
            base = output(tensor._base) if tensor._base is not None else None
            return Output(state_of(read_state(tensor)), node, base)

        states = {str(name): read_state(tensor) for name, tensor in named.items()}
        names = [NamedTensor(name, state_of(state), True) for name, state in states.items()]
        names += names_in([getattr(sys.modules.get("__main__"), "__dict__", {})])
        return LiveGraph(
            replace(decoder.recording(), names=names),
            tuple(map(output, tensors)),
            {r.id: _node_now(decoder, node, r, with_settings) for node, r in records.items()},
        )


def _node_now(decoder: Decoder, node: LiveNode, record: NodeRecord, with_settings: bool) -> NodeNow:
    if record.leaf is not None:
        return NodeNow(leaf=state_of(read_state(node.variable)))
    reading = read_saved(node)
    refusal = unpack_error(node) or ""
    stale = stale_version(refusal)

    def as_saved(saved: Saved) -> Saved:
        tensor = saved.tensor
        if tensor and stale and (tensor.shape, tensor.version) == (stale.shape, stale.found):
            return replace(saved, version=stale.expected)
        # Autograd names only the first stale tensor of a node; the record knows of the others.
        return saved if stale or tensor is None else replace(saved, version=tensor.version)

    return NodeNow(
        saved=tuple(map(as_saved, decoder.saved(record, reading))),
        settings=tuple(_settings_of(node)) if with_settings else (),
        is_custom=isinstance(node, torch.autograd.function.BackwardCFunction),
        is_freed=is_freed_graph(refusal),
    )


def _settings_of(node: LiveNode) -> Iterator[tuple[str, str]]:
    """What a node keeps beside tensors."""
    names = dir(type(node))
    for name in names:
        if name.startswith(_SAVED) and f"_raw{name}" not in names:
            yield name.removeprefix(_SAVED), str(getattr(node, name))
