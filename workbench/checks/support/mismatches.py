"""Fixes for a call that refuses the dtypes or the devices of its tensors."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from operator import attrgetter

from workbench.analysis import history, indices, naming, op_facts
from workbench.analysis.syntax import expression_at, is_statement
from workbench.checks.support import phrases
from workbench.record import messages
from workbench.record.findings import Fix
from workbench.record.ops import Op, tensors_in
from workbench.record.recording import Recording
from workbench.record.tensors import TensorState

_OPS_FOLLOWED = 200
_EITHER = "Convert one with `.to(...)`."
_Trait = Callable[[TensorState], str]
_Labelled = tuple[str, TensorState]
_DTYPE: _Trait = attrgetter("dtype")
_DEVICE: _Trait = attrgetter("device")


def labelled_tensors(op: Op) -> Iterator[_Labelled]:
    for position, (name, value) in enumerate(op.arguments):
        label = name or f"arg {position}"
        for index, tensor in enumerate(tensors_in(value)):
            yield (label if value is tensor else f"{label}[{index}]"), tensor


def fix_for(recording: Recording, message: str, op: Op) -> Fix | None:
    if messages.is_device_fault(message) or not op.inputs:
        return None
    tensors = list(labelled_tensors(op))
    if messages.may_be_about_devices(message) and len(set(map(_DEVICE, op.inputs))) > 1:
        if fix := _left_behind(recording, op, tensors):
            return fix
        devices = _each(recording, op, tensors, _DEVICE)
        return Fix(f"The devices differ: {devices}. {_EITHER}", op.place)
    if messages.is_a_number_out_of_range(message):
        return _for_a_number(recording, op, tensors)
    advice = (
        _for_scores(recording, op, message)
        or _for_a_mask(op, tensors, message)
        or _for_indices(recording, op, tensors, message)
    )
    if advice:
        return Fix(advice, op.place)
    # Indices and masks are meant to have dtypes of their own.
    operands = [each for each in tensors if not (_serves_as_indices(op, each) or _is_a_mask(each))]
    if not messages.may_be_about_dtypes(message) or len({t.dtype for _, t in operands}) < 2:
        return None
    return _for_mixed_dtypes(recording, op, operands)


def _for_mixed_dtypes(recording: Recording, op: Op, operands: list[_Labelled]) -> Fix:
    opening = f"The dtypes differ: {_each(recording, op, operands, _DTYPE)}."
    for _, tensor in operands:
        if fix := _for_a_dropped_copy(recording, op, tensor, _DTYPE, opening):
            return fix
    floats = next((tensor for _, tensor in operands if tensor.is_floating), None)
    whole = next((label for label, tensor in operands if not tensor.is_floating), None)
    # Converting the floats would end the error too, but round them and cut their graph.
    advice = f"Convert {whole} with `.to(torch.{floats.dtype})`." if floats and whole else _EITHER
    return Fix(f"{opening} {advice}", op.place)


def _each(recording: Recording, op: Op, tensors: list[_Labelled], trait: _Trait) -> str:
    """The first tensor of each dtype or device, with where that came in."""
    firsts: dict[str, _Labelled] = {}
    for label, tensor in tensors:
        firsts.setdefault(trait(tensor), (label, tensor))
    return "; ".join(
        f"{label} is {value}{_since(recording, op, tensor, trait)}"
        for value, (label, tensor) in firsts.items()
    )


def _since(recording: Recording, op: Op, tensor: TensorState, trait: _Trait) -> str:
    since = _earliest_with(recording, tensor, op, trait)
    is_plain = since.id == op.id or naming.parameter_name(recording, tensor)
    return "" if is_plain else f" since {since.place}"


def _for_a_number(recording: Recording, op: Op, tensors: list[_Labelled]) -> Fix | None:
    tensor = next((each[1] for each in tensors if not _is_a_mask(each)), op.inputs[0])
    numbers = [each for each in op.given if type(each) in (int, float)]
    numbers = [each for each in numbers if math.isfinite(each) or not tensor.is_floating]
    if not numbers or op.argument("dtype") is not None:
        return None
    number = max(numbers, key=lambda each: math.inf if math.isnan(each) else abs(each))
    opening = f"The tensor is {tensor.dtype}{_since(recording, op, tensor, _DTYPE)}"
    if tensor.is_floating:
        advice = f"Use `torch.finfo(tensor.dtype).{'min' if number < 0 else 'max'}` in its place."
    else:
        advice = f"Convert the tensor with `.{'float' if type(number) is float else 'long'}()`."
    return Fix(f"{opening}, which cannot hold {number:g}. {advice}", op.place)


def _for_scores(recording: Recording, loss: Op, message: str) -> str | None:
    """Converting integers that stand in their place would end the error, and learn nothing."""
    if not op_facts.TAKES_CLASS_LABELS[loss.name] or len(loss.inputs) < 2:
        return None
    scores, target = loss.inputs[:2]
    if scores.is_floating:
        return _for_other_targets(loss) if messages.wants_other_targets(message) else None
    if target.requires_grad:
        return phrases.swap_the_two("scores")
    since = _earliest_with(recording, scores, loss, _DTYPE)
    before = f"{naming.op_name(since)} at {since.place}"
    own = f", from before {before}" if any(each.requires_grad for each in since.inputs) else ""
    return f"Its input is {scores.dtype}. Give it a score for each class{own}."


def _for_other_targets(loss: Op) -> str | None:
    scores, target = (each.shape or () for each in loss.inputs[:2])
    if scores == target and math.prod(scores[1:]) == 1:
        return (
            "With one score for each sample, use `binary_cross_entropy_with_logits` and "
            "`target.float()`. Or give the last layer an output for each class."
        )
    return "If the target is one-hot, pass `target.argmax(1)`." if scores == target else None


def _for_a_mask(op: Op, tensors: list[_Labelled], message: str) -> str | None:
    """Attention would take floats too, but add them to its scores and so mask nothing."""
    label = next((label for label, t in filter(_is_a_mask, tensors) if t.dtype != "bool"), None)
    if label is None or "bool" not in message.lower():
        return None
    is_attention = label.endswith("_mask")
    # The layers of `torch.nn` give True the opposite meaning.
    if is_attention and op.name != "scaled_dot_product_attention":
        return (
            f"Give it `{label}.bool()` if 1 marks what to leave out, or `{label} == 0` if 1 marks "
            "what to attend to."
        )
    meaning = ", where 1 marks what to attend to" if is_attention else ""
    return f"A mask must be of bools: give it `{label}.bool()`{meaning}."


def _for_indices(
    recording: Recording, op: Op, tensors: list[_Labelled], message: str
) -> str | None:
    if not (op_facts.CHECKS_INDICES[op.name] and messages.wants_integer_indices(message)):
        return None
    given = (tensor for label, tensor in tensors if _names_indices(op, label))
    index = next((each for each in given if each.dtype not in ("int64", "bool")), None)
    if index and index.requires_grad:
        return (
            "Indices and class labels must be integers, and these have a graph that `.long()` "
            "would cut. Give it the integers that they were computed from, or if they are "
            "features or scores, use a call that takes floats, such as `linear`."
        )
    advice = "Indices and class labels must be integers: give it their `.long()`."
    if index and indices.in_brackets(op):
        # The `.long()` of a mask would pick rows 0 and 1.
        made_from = _earliest_with(recording, index, op, _DTYPE).inputs
        if [each.dtype for each in made_from] == ["bool"]:
            return "A mask must be of bools: give it its `.bool()`."
        return f"{advice} If they are a mask of zeros and ones, give it their `.bool()` instead."
    return advice


def _names_indices(op: Op, label: str) -> bool:
    if op_facts.LOOKS_UP_ROWS[op.name] or op.name == "one_hot":
        return label in ("input", "tensor", "offsets")
    if op_facts.TAKES_CLASS_LABELS[op.name]:
        return label == "target"
    return label.startswith(("index", "indices"))


def _serves_as_indices(op: Op, labelled: _Labelled) -> bool:
    return not labelled[1].is_floating and _names_indices(op, labelled[0])


def _is_a_mask(labelled: _Labelled) -> bool:
    """One of floats is added to the scores of attention, and needs their dtype."""
    label, tensor = labelled
    return label in ("mask", "condition") or (label.endswith("_mask") and not tensor.is_floating)


def _left_behind(recording: Recording, op: Op, tensors: list[_Labelled]) -> Fix | None:
    """Where all of an op's tensors but those on the CPU are on one device."""
    devices = {tensor.device for tensor in op.inputs} - {"cpu"}
    # A number on the CPU goes with any device, and so do indices and a packed input's sizes.
    on_cpu = [(label, t) for label, t in tensors if t.device == "cpu" and t.shape]
    on_cpu.sort(key=lambda pair: not pair[1].is_floating)
    if len(devices) != 1 or not on_cpu:
        return None
    (device,), (label, tensor) = devices, on_cpu[0]
    name = naming.known_name(recording, tensor, op.id) or label
    opening = f"The devices differ: {name} was left on the CPU, and the rest is on {device}."
    move = f'`.to("{device}")`'
    if naming.parameter_name(recording, tensor):
        built = op.module.built if op.module else None
        return Fix(
            f"{opening} Call {move} on its module{f', built at {built}' if built else ''}. "
            "A model's own `.to` misses layers that are kept in a plain list or dict.",
            built or op.place,
        )
    if fix := _for_a_dropped_copy(recording, op, tensor, _DEVICE, opening):
        return fix
    since = _earliest_with(recording, tensor, op, _DEVICE)
    if since.id == op.id:
        return Fix(f"{opening} Give this call its {move}.", op.place)
    advice = f"{opening} It comes from {since.place}: make it on {device} there, or use its {move}."
    if since.place and since.place.function.endswith("__init__"):
        advice += " A module's `.to` moves it too if it is given to `register_buffer`."
    return Fix(advice, since.place)


def _for_a_dropped_copy(
    recording: Recording, op: Op, tensor: TensorState, trait: _Trait, opening: str
) -> Fix | None:
    """For `x.to(device)` on a line of its own, which does convert a module."""
    wanted = set(map(trait, op.inputs)) - {trait(tensor)}
    for earlier, state in _lineage(recording, tensor, op, trait):
        if state.requires_grad:  # A leaf that was assigned its copy would no longer train.
            continue
        for call, _ in history.uses_of(recording, state.storage):
            is_a_copy = op_facts.CONVERTS[call.name] and call.inputs[0].is_same_tensor(state)
            if not (is_a_copy and call.id < earlier.id and trait(call.outputs[0]) in wanted):
                continue
            node = None if call.frame.library_file else expression_at(call.place)
            if call.place and node and is_statement(call.place, node):
                return Fix(
                    f"{opening} The `.{call.name}` at {call.place} returns a new tensor, and that "
                    "line drops it. Assign the result.",
                    call.place,
                )
    return None


def _lineage(
    recording: Recording, tensor: TensorState, op: Op, trait: _Trait
) -> Iterator[tuple[Op, TensorState]]:
    """The tensor and those that it has its dtype or device from, each with the op that took it."""
    for _ in range(_OPS_FOLLOWED):
        yield op, tensor
        made = history.producer(recording, tensor, op.id)
        alike = [old for old in made.op.inputs if trait(old) == trait(tensor)] if made else []
        if not (made and alike):
            return
        op, tensor = made.op, alike[0]


def _earliest_with(recording: Recording, tensor: TensorState, op: Op, trait: _Trait) -> Op:
    *_, (op, tensor) = _lineage(recording, tensor, op, trait)
    made = history.producer(recording, tensor, op.id)
    return made.op if made else history.first_use(recording, tensor) or op
