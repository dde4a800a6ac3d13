"""Fixes for a call that refuses the shapes of its tensors.

Each is worked out from the shapes themselves, since torch words these errors in many ways.
"""

from __future__ import annotations

import math
from typing import NamedTuple

from workbench.analysis import history, naming, op_facts
from workbench.analysis.syntax import callee_of, expression_at
from workbench.record.findings import Evidence, Fix
from workbench.record.messages import refused_state_shapes
from workbench.record.ops import Op, tensors_in
from workbench.record.recording import Recording
from workbench.record.tensors import TensorState

_OPS_FOLLOWED = 200
_DROP_LAST = "give the `DataLoader` `drop_last=True`"
_Shape = tuple[int, ...]


class Remedy(NamedTuple):
    fix: Fix
    cause: Evidence | None = None
    """An earlier call that gave a tensor its wrong shape."""


def remedy_for(recording: Recording, message: str, op: Op) -> Remedy | None:
    if not op.inputs or any(tensor.shape is None for tensor in op.inputs):
        return None
    if advice := _for_an_rnns_result(recording, op) or _for_a_state(message, op):
        return Remedy(Fix(advice, op.place))
    if op_facts.LOSSES[op.name] and len(op.inputs) > 1:
        return _for_a_loss(recording, op) or _for_a_fixed_batch(recording, op)
    if op_facts.RESHAPES[op.name]:
        return _for_a_reshape(op)
    return _for_a_layer(recording, op) or _for_a_fixed_batch(recording, op)


def _shape(tensor: TensorState) -> _Shape:
    return tensor.shape or ()


def _says(op: Op, advice: str) -> Remedy:
    return Remedy(Fix(advice, op.place))


def _blames(op: Op, advice: str) -> Remedy:
    change = f"{naming.op_name(op)} turns {[*_shape(op.inputs[0])]} into {[*_shape(op.outputs[0])]}"
    return Remedy(Fix(advice, op.place), Evidence("reshaped", op.place, change, True, op.id))


def _first_dim_from(recording: Recording, tensor: TensorState, reader: Op) -> Op | None:
    """The earliest call on a tensor's way whose result had a first dim of this size."""
    for _ in range(_OPS_FOLLOWED):
        if (made := history.producer(recording, tensor, reader.id)) is None:
            return None
        alike = [each for each in made.op.inputs if _shape(each)[:1] == _shape(tensor)[:1]]
        if not alike:
            return made.op
        reader, tensor = made.op, alike[0]
    return None


def _batch_changed_by(recording: Recording, tensor: TensorState, reader: Op) -> Op | None:
    """The program's own reshape that gave a tensor the size of its first dim."""
    op = _first_dim_from(recording, tensor, reader)
    if not (op and op_facts.RESHAPES[op.name] and op.frame.library_file is None):
        return None
    before, after = _shape(op.inputs[0]), _shape(op.outputs[0])
    return op if len(before) > 1 and len(after) in (1, 2) else None


# Layers.


def _for_a_layer(recording: Recording, op: Op) -> Remedy | None:
    shape, others = _shape(op.inputs[0]), op.inputs[1:]
    if not (shape and others and (own := _shape(others[0]))):
        return None
    if op.name == "linear" and shape[-1] != own[-1]:
        return _for_features(recording, op, shape, own[-1])
    if op_facts.LAYERS[op.name] and op.name.startswith("conv"):
        groups = op.argument("groups")
        per_group = own[1] if len(own) > 1 else 0
        wanted = per_group * (groups if isinstance(groups, int) else 1)
        wanted = own[0] if "transpose" in op.name else wanted
        return _for_channels(recording, op, shape, wanted, len(own) - 2)
    if op.name == "batch_norm" and len(shape) > 1:
        if shape[1] != own[0]:
            return _for_channels(recording, op, shape, own[0], len(shape) - 2)
        if op.argument("training") and math.prod(shape) == shape[1]:
            return _says(
                op,
                f"One sample has no variance. If it is the last batch of an epoch, {_DROP_LAST}. "
                "If this is no training, call `.eval()` on the model first.",
            )
    return None


def _for_features(recording: Recording, op: Op, shape: _Shape, wanted: int) -> Remedy | None:
    reshape = _batch_changed_by(recording, op.inputs[0], op)
    if reshape and math.prod(_shape(reshape.inputs[0])[1:]) == wanted:
        return _blames(reshape, "Use `.flatten(1)` in its place, which fits a batch of any size.")
    opening = f"It takes {wanted} features in the last dim, and is given {shape[-1]}."
    if len(shape) > 2 and math.prod(shape[1:]) == wanted:
        return _says(op, f"{opening} Give it `input.flatten(1)`, as an `nn.Flatten()` does.")
    if len(shape) > 2 and wanted in shape[1:]:
        move = f"`input.movedim({shape.index(wanted, 1)}, -1)`"
        return _says(op, f"{opening} If that other dim has the features, give it {move}.")
    if len(shape) == wanted == 1:
        return _says(op, f"{opening} If each number is a sample, give it `input.unsqueeze(1)`.")
    if len(shape) > 3:
        return _says(op, f"{opening} If it is to take each sample whole, {_flatten(shape)}")
    if len(shape) == 2 and shape[0] == wanted:
        opening += " If they are in dim 0, give it `input.T`."
    return _resized(recording, op, opening, f"in_features={shape[-1]}")


def _for_channels(
    recording: Recording, op: Op, shape: _Shape, wanted: int, spatial: int
) -> Remedy | None:
    axis = len(shape) - spatial - 1
    if axis not in (0, 1) or shape[axis] == wanted:
        return None
    channels = f"{wanted} channel{'s' * (wanted != 1)}"
    opening = f"It takes {channels} in dim {axis}, and is given {shape[axis]}."
    if shape[-1] == wanted:
        return _says(
            op,
            f"{opening} If they are in the last dim, give it `input.movedim(-1, {axis})`. A `view` "
            "to that shape would mix them up.",
        )
    if axis == 0:
        if wanted == 1:
            return _says(op, f"{opening} If that dim is the batch, give it `input.unsqueeze(1)`.")
        return None  # That dim may be the batch, whose size is no setting of a layer.
    setting = "num_features" if op.name == "batch_norm" else "in_channels"
    return _resized(recording, op, opening, f"{setting}={shape[axis]}")


def _resized(recording: Recording, op: Op, opening: str, setting: str) -> Remedy | None:
    """A layer that has run on other inputs, or that a library built, is not what is wrong."""
    weight, module = op.inputs[1], op.module
    uses = (use for use, _ in history.uses_of(recording, weight.storage) if use.id < op.id)
    if earlier := next((use for use in uses if use.name == op.name and use.outputs), None):
        before = [*_shape(earlier.inputs[0])]
        return _says(op, f"{opening} It has run on {before}, so find why this input is not alike.")
    if module is None or callee_of(expression_at(built := module.built)) != module.type_name:
        return None
    if op.frame.library_file is None:  # A layer of the user's has its own settings.
        return None
    advice = f"If the input is as it should be, build the layer at {built} with `{setting}`."
    return Remedy(Fix(f"{opening} {advice}", built))


def _for_an_rnns_result(recording: Recording, op: Op) -> str | None:
    given = op.arguments[0].value
    parts = list(tensors_in(given)) if isinstance(given, tuple) and op.module else []
    chain = history.view_chain(recording, parts[0], op.id) if len(parts) > 1 else []
    if op_facts.JOINS[op.name] or not (chain and op_facts.RUNS_A_SEQUENCE[chain[-1].op.name]):
        return None
    return (
        "An RNN returns its output and its state. Give this call the output alone, `[0]`, which "
        "an `nn.Sequential` cannot do."
    )


def _for_a_state(message: str, op: Op) -> str | None:
    wanted, given = refused_state_shapes(message) or ((), ())
    if len(wanted) != 3 or len(given) != 3:
        return None
    if wanted[::2] != given[::2]:
        return (
            f"The state has the shape {[*wanted]}: a row for each layer and direction, then the "
            "batch, then `hidden_size`. That holds with `batch_first=True` too."
        )
    opening = f"The state is for a batch of {given[1]}, and the RNN sees one of {wanted[1]}."
    if _shape(op.inputs[0])[:2] == given[1:2] + wanted[1:2]:
        return f"{opening} If the batch is dim 0, build the RNN with `batch_first=True`."
    return (
        f"{opening} Pass no state to start from zeros. If it is carried from batch to batch, "
        f"{_DROP_LAST}."
    )


# Losses and reshapes.


def _for_a_loss(recording: Recording, loss: Op) -> Remedy | None:
    scores, target = map(_shape, loss.inputs[:2])
    made = history.producer(recording, loss.inputs[0], loss.id)
    is_a_bare_squeeze = made and made.op.name == "squeeze" and len(made.op.given) == 1
    if made and is_a_bare_squeeze and target[:1] == (1,) == _shape(made.op.inputs[0])[:1]:
        before = _shape(made.op.inputs[0])
        if dims := [dim for dim, size in enumerate(before) if dim and size == 1]:
            given = dims[0] if len(dims) == 1 else tuple(dims)
            advice = f"It also drops the dim of a batch of one. Write `.squeeze({given})`."
            return _blames(made.op, advice)
    if op_facts.TAKES_CLASS_LABELS[loss.name] and not loss.inputs[1].is_floating:
        if for_labels := _for_labels(scores, target):
            return _says(loss, for_labels)
    elif loss.name.startswith("binary_") and ((*target, 1) == scores or (*scores, 1) == target):
        which = "input" if len(scores) > len(target) else "target"
        return _says(loss, f"The two must have one shape, so pass `{which}.squeeze(-1)`.")
    reshape = _batch_changed_by(recording, loss.inputs[0], loss)
    if reshape is None or len(scores) != 2 or _shape(reshape.inputs[0])[:1] != target[:1]:
        return None
    before = _shape(reshape.inputs[0])
    if len(before) == 3 and before[-1] == _shape(reshape.outputs[0])[-1]:
        return _blames(
            reshape,
            "That makes a sample of each position, and there is a target for each sequence. Take "
            "one position, as with `[:, -1]`, or their `.mean(1)`.",
        )
    return _blames(reshape, f"That changes the size of the batch, so {_flatten(before)}")


def _for_labels(scores: _Shape, target: _Shape) -> str | None:
    if len(scores) > 2 and scores[:-1] == target != (scores[0], *scores[2:]):
        return "The classes go in dim 1. If they are in the last, pass `input.movedim(-1, 1)`."
    if len(scores) == 2 and len(target) > 1 and math.prod(target) == scores[0] != target[0]:
        return "The input has a row for each label, so pass `target.flatten()`."
    if len(scores) > 1 and target == (scores[0], 1, *scores[2:]) != scores:
        return "Pass `target.squeeze(1)`: labels have no dim for the classes."
    return None


def _flatten(shape: _Shape) -> str:
    count = math.prod(shape[1:])
    return f"use `.flatten(1)`, and build the layer that takes it with `in_features={count}`."


def _for_a_reshape(op: Op) -> Remedy | None:
    shape, asked = _shape(op.inputs[0]), op.given[1:] if op.name != "flatten" else ()
    sizes = asked[0] if len(asked) == 1 and isinstance(asked[0], tuple) else asked
    if len(shape) < 3 or len(sizes) != 2 or not all(type(size) is int for size in sizes):
        return None
    known = math.prod(size for size in sizes if size != -1)
    count = math.prod(shape)
    if known == 0 or (count % known == 0 if -1 in sizes else count == known):
        return None
    return _says(op, f"If dim 0 is the batch, {_flatten(shape)}")


def _for_a_fixed_batch(recording: Recording, op: Op) -> Remedy | None:
    """The call has run before, and one tensor alone has kept the first dim that it had then."""
    site = recording.sites[op.id]
    earlier = reversed(history.latest_ops(recording, history.MOST_OPS_OF_A_STEP, before=op.id))
    last = next((e for e in earlier if e.name == op.name and recording.sites[e.id] is site), None)
    if last is None or not last.outputs or len(last.inputs) != len(op.inputs):
        return None
    pairs = [(_shape(a), _shape(b), b) for a, b in zip(last.inputs, op.inputs, strict=True)]
    changed = {(then[0], now[0]) for then, now, _ in pairs if then != now and then[1:] == now[1:]}
    if len(changed) != 1:
        return None
    ((full, size),) = changed
    for then, now, tensor in pairs:
        is_kept = then == now and now[:1] == (full,) and not tensor.requires_grad
        maker = _first_dim_from(recording, tensor, op) if is_kept else None
        if maker and op_facts.MAKES_A_GIVEN_SHAPE[maker.name]:
            advice = (
                f"The tensor made at {maker.place} is for a batch of {full}, and this one has "
                f"{size}. Make it for each batch, from that batch's `len`, or {_DROP_LAST}."
            )
            return Remedy(Fix(advice, maker.place))
    return None
