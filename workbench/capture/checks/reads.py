"""Which gradients depend on the values that a node has kept."""

from __future__ import annotations

import functools
import re

from workbench.capture.graph import LiveNode, saving_node
from workbench.capture.log import RawCall
from workbench.capture.states import RawState, states_in

_BILINEAR = r"(Mm|Bmm|Mv|Dot|Mul)Backward0"
_NORMS = r"\w*(Batch|Layer|Group)Norm(Legit|WithUpdate|NoUpdate|LegitNoTraining)?Backward\d"
_SHAPE_ONLY = (
    r"((Adaptive|Fractional)?(Avg|Max)Pool\dD(WithIndices)?|NllLoss(2D)?|Gather|Take"
    r"|(Reflection|Replication)Pad\dD)Backward0"
)
# By node and saved name, the edges whose gradient reads it. For any other, all do.
_READERS: tuple[tuple[str, dict[str, tuple[int, ...]]], ...] = (
    (_BILINEAR, {"self": (1,), "mat2": (0,), "vec": (0,), "tensor": (0,), "other": (0,)}),
    (
        r"(Addmm|Baddbmm|Addbmm)Backward0",
        {"mat1": (2,), "mat2": (1,), "batch1": (2,), "batch2": (1,)},
    ),
    (r"(Convolution|Linear)Backward0", {"input": (1,), "weight": (0,)}),
    (r"DivBackward0", {"self": (1,)}),
    (_NORMS, {"input": (0, 1), "weight": (0,), "bias": ()}),
    (_SHAPE_ONLY, {"self": ()}),
)
_SIGNS_ONLY = re.compile(r"(Relu|LeakyRelu)Backward\d")
_LENDS_A_SHAPE = re.compile(r"\w+_(like|as)|new_\w+|to")
_OVERWRITES = ("copy_", "zero_", "fill_", "__setitem__")
_ACCUMULATES = ("add_", "__iadd__", "addmm_", "addcmul_")


def edges_reading(node: LiveNode, saved_name: str) -> tuple[int, ...] | None:
    """None if every gradient may."""
    inner = saving_node(node)
    if saved_name in ("running_mean", "running_var") and getattr(inner, "_saved_training", False):
        return ()
    edges = _readers_of(type(inner).__name__).get(saved_name)
    return None if edges and inner is not node else edges


@functools.cache
def _readers_of(node_name: str) -> dict[str, tuple[int, ...]]:
    return next((readers for name, readers in _READERS if re.fullmatch(name, node_name)), {})


@functools.cache
def reads_only_signs(node_name: str) -> bool:
    return _SIGNS_ONLY.fullmatch(node_name) is not None


def is_read_by(calls: list[RawCall], tensor: RawState) -> bool:
    """Whether a custom backward took values from a tensor, rather than use it as scratch space."""
    for call in calls:
        name = call.operation.name
        keywords = dict(call.kwargs or {})
        target = keywords.pop("out", call.args[:1] if name in _OVERWRITES else None)
        if _holds(target, tensor):
            return False
        operands = [*call.args, *keywords.values()]
        if _LENDS_A_SHAPE.fullmatch(name):
            operands = operands[:1] if name == "to" or name.endswith("_as") else []
        elif name in _ACCUMULATES:
            operands = operands[1:]
        only_views = not call.operation.writes_first_argument and _holds(call.outputs, tensor)
        # A reentrant checkpoint hands its views to a pass of its own.
        if _holds(operands, tensor) and (not only_views or call.scope.code.in_checkpoint):
            return True
    return False


def _holds(encoded: object, tensor: RawState) -> bool:
    return any(state.storage is tensor.storage for state in states_in(encoded))
