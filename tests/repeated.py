"""A round of a program as the log has it, in a form that is the same for every round."""

import torch

from workbench.common.clock import tick
from workbench.record.ops import Op
from workbench.record.tensors import TensorState
from workbench.recorder.mode import recorder_in_use
from workbench.torchapi import graph


def become_routine():
    """Call within a light trace. Calls are logged as repeats once a pass has run."""
    torch.ones((), requires_grad=True).backward()


def one_round(run):
    """Its rows, how many of its ops were logged as repeats, and what it returned."""
    log, start = recorder_in_use().log, tick()
    result = run()
    repeats = sum(each.id > start and type(each) is not Op for each in filter(None, log.ops))
    ops = log.ops_since(start)
    nodes = [node for node in log.nodes_since(start) if node.leaf is None]
    places = {row.id: index for rows in (ops, nodes) for index, row in enumerate(rows)}
    storages = {}

    def described(value, op=None):
        if type(value) is tuple:
            return [described(each, op) for each in value]
        if type(value) is not TensorState:
            return repr(value)
        number, first = storages.setdefault(value.storage, (len(storages), value.version))
        writes = None if first is None else value.version - first
        same = [each.identity == value.identity for each in op.inputs] if op else None
        layout = value.shape, value.strides, value.offset, value.dtype, value.device
        return *layout, value.requires_grad, value.storage_nbytes, number, writes, same

    rows = [
        (
            op.name,
            op.place,
            op.module,
            op.grad_enabled,
            op.autocast,
            list(op.kwargs or ()),
            described(op.given, op),
            described(op.outputs, op),
        )
        for op in ops
    ]
    for node in nodes:
        leaves = {leaf.id: ("leaf", leaf.leaf.shape, leaf.needs_hooks) for leaf in node.leaves}
        edges = [e and (places.get(e.node, leaves.get(e.node)), e.slot) for e in node.edges]
        rows.append((node.name, places.get(node.op_id), node.needs_hooks, edges))
    return rows, repeats, result


def wrong_nodes(tensors):
    """The live nodes under some tensors that the log lacks, or has with other edges."""
    writer, start, wrong = recorder_in_use().nodes, tick(), []
    with torch._C.DisableTorchFunction():
        roots = [tensor.grad_fn for tensor in tensors if tensor.grad_fn is not None]
    for node in writer.write_all(roots):
        row = graph.row_of(node)
        links = [
            n for p, slot in node.next_functions for n in (graph.row_of(p).id if p else 0, slot)
        ]
        is_new = row.id > start and row.leaf is None
        if (
            is_new
            or list(row.links) != links
            or graph.BUILTIN_NAMES.get(type(node), row.name) != row.name
        ):
            wrong.append(row)
    return wrong
