"""What one call that was read in full says of every later call with the same arguments."""

from __future__ import annotations

from typing import Any

from torch import Tensor

from workbench.analysis.op_facts import PICKS_A_KERNEL, SHAPED_BY_ITS_OPERANDS
from workbench.record.data import Data
from workbench.record.ops import Op
from workbench.record.tensors import TensorState
from workbench.torchapi import graph, tensors
from workbench.torchapi.arguments import tree_leaves
from workbench.torchapi.functions import is_repeatable
from workbench.torchapi.graph import BUILTIN_NAMES, ROW
from workbench.torchapi.modes import is_any_autocast_enabled

NO_INDEX = -1
_MOST_RESULTS, _MOST_NODES = 8, 32
BATCH_NORM_FILE = "torch/nn/modules/batchnorm.py"
_NUMBERS = (bool, int, float)
Edges = tuple[tuple[int, int], ...]
"""Each is an index into a call's tensors followed by its nodes, and a slot."""


class Result:
    __slots__ = (
        "inputs",
        "is_foreseen",
        "is_its_input",
        "is_written",
        "layout",
        "may_differ",
        "nbytes",
        "node",
        "node_type",
        "offset",
        "slot",
        "version",
        "viewed",
    )

    def __init__(self, tensor: Tensor, state: TensorState, op: Op) -> None:
        given = op.inputs
        self.layout = tensors.layout_of(tensor)
        self.offset, self.nbytes = state.offset, state.storage_nbytes
        self.version = state.version or 0
        identities, storages = [t.identity for t in given], [t.storage for t in given]
        self.is_its_input = state.identity in identities
        self.viewed = NO_INDEX
        """The input that it is, or whose storage it has."""
        if self.is_its_input:
            self.viewed = identities.index(state.identity)
        elif state.storage in storages:
            self.viewed = storages.index(state.storage)
        self.is_written = self.is_its_input and state.version != given[self.viewed].version
        # `x.cuda()` goes to whichever device is current.
        has_moved = not given or state.device != given[0].device
        self.may_differ = has_moved or PICKS_A_KERNEL[op.name]
        """Its strides, device or node do not follow from the arguments, so they are compared."""
        has_only_floats = all(each.is_floating for each in given)
        is_plain = has_only_floats and not is_any_autocast_enabled()
        self.is_foreseen = is_plain and SHAPED_BY_ITS_OPERANDS[op.name]
        """Not even its shape and dtype need to be compared."""
        self.node, self.slot = NO_INDEX, 0
        self.node_type: type | None = None
        self.inputs: tuple[int, ...] = ()
        """Those that its gradient reaches."""


class Template:
    __slots__ = (
        "count",
        "is_a_counter",
        "nodes",
        "op",
        "padding",
        "result_type",
        "results",
        "written",
    )

    def __init__(self, op: Op, result_type: type, count: int) -> None:
        self.op, self.result_type = op, result_type
        self.count = count
        """How many sequence numbers the call takes."""
        self.nodes: list[tuple[str, int, Edges]] = []
        """Each has its name, and by how much its number is above the call's first."""
        self.results: list[Result] = []
        self.written = NO_INDEX
        """The input that it writes to."""
        self.is_a_counter = False
        """It holds only for the count of batches that a BatchNorm keeps."""
        self.padding = len(op.outputs) + len(op.inputs) if len(op.outputs) > 2 else 0

    def tensors_in(self, result: Any) -> tuple[Any, ...]:
        return () if self.result_type in _NUMBERS else tuple(result)


def template_of(
    op: Op, result: Any, edges: list[tuple[int, int]], first_number: int, count: int
) -> Template | None:
    """`edges` are those of the op's inputs. None if a like call could do something else."""
    template, given = Template(op, type(result), count), op.inputs
    if type(result) is not Tensor and not isinstance(result, (tuple, *_NUMBERS)):
        return None
    results = (result,) if type(result) is Tensor else template.tensors_in(result)
    is_all_told = len(results) == len(op.outputs) and len(given) == len(edges)
    if not is_all_told or len(results) > _MOST_RESULTS or count > _MOST_NODES:
        return None
    if op.callee.takes_data and Data in map(type, tree_leaves(op.args)):  # type: ignore[attr-defined]
        return None
    if not is_repeatable(op):  # A probe has to hear of its results.
        return None
    for tensor, state in zip(results, op.outputs, strict=True):
        is_plain = state.reference is not None and state.version is not None
        if not is_plain or type(tensor) not in tensors.PLAIN_TENSORS:
            return None
        try:
            template.results.append(like := Result(tensor, state, op))
        except (RuntimeError, TypeError):
            return None
        if like.is_written:
            if not _is_a_routine_write(op, tensor) or len(results) > 1:
                return None
            template.written, template.is_a_counter = like.viewed, not state.requires_grad
    if op.callee.is_in_place and template.written == NO_INDEX:  # type: ignore[attr-defined]
        return None
    return template if _add_nodes(template, results, edges, first_number) else None


def _is_a_routine_write(op: Op, target: Tensor) -> bool:
    """No probe is told of a repeat's write, so it must not be to a leaf, a gradient or a view."""
    before, after = op.inputs[0], op.outputs[0]
    is_a_counter = not after.is_floating and op.frame.library_file == BATCH_NORM_FILE
    is_whole = tensors.base_of(target) is None and before.footprint == after.footprint
    if not (is_whole and before.is_same_tensor(after)):
        return False
    return is_a_counter or (op.grad_enabled and before.requires_grad and target.grad_fn is not None)


def _add_nodes(
    template: Template, results: tuple[Tensor, ...], edges: list[tuple[int, int]], first_number: int
) -> bool:
    op = template.op
    owners = {(edge, state.identity) for edge, state in zip(edges, op.inputs, strict=True)}
    shared = [edge for edge, _ in owners if edge[0]]
    if len(set(shared)) < len(shared):
        return False
    own: dict[int, int] = {}
    reached = [{index} for index in range(len(edges))]
    likes = zip(results, template.results, strict=True)
    made = [(tensor, like) for tensor, like in likes if like.is_written or not like.is_its_input]
    for node in graph.made_by(op, [tensor for tensor, _ in made]):
        row, links = node.metadata[ROW], []
        if type(node) not in BUILTIN_NAMES:
            return False
        for edge in row.edges:
            if edge is None:
                links.append((NO_INDEX, 0))
            elif edge.node in own:
                links.append((len(edges) + own[edge.node], edge.slot))
            elif edge in edges:
                links.append((edges.index(edge), 0))
            else:
                return False
        reached.append(set().union(*[reached[index] for index, _ in links if index != NO_INDEX]))
        own[row.id] = len(own)
        template.nodes.append((row.name, graph.sequence_nr(node) - first_number, tuple(links)))
    if template.nodes and is_any_autocast_enabled() and _skips_an_input(op, reached[len(edges) :]):
        return False
    for tensor, like in made:
        if tensor.requires_grad:
            row = graph.row_of(graph.grad_fn_of(tensor))
            if row is None or row.id not in own:
                return False
            like.node, like.slot = own[row.id], tensor.output_nr
            like.node_type = type(tensor.grad_fn)
            like.inputs = tuple(reached[len(edges) + like.node])
    return True


def _skips_an_input(op: Op, reached: list[set[int]]) -> bool:
    """In torch 2.10, autocast may cache a weight's cast with no graph, and next time with one."""
    linked = {op.inputs[index].identity for each in reached for index in each}
    return any(state.requires_grad and state.identity not in linked for state in op.inputs)
