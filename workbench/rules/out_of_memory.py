"""`out-of-memory`: an allocator refused a request.

The cause is the line that asked, or for a backward node its forward call. The finding gives the
request, and the largest holders of that device's memory as the error left them. Finding those
allocates nothing on the device. It says so when two operands broadcast to the size that was asked
for, and when CUDA's allocator has the memory but not in one piece.
"""

from __future__ import annotations

import itertools
import math
from collections import Counter

from workbench.record import naming
from workbench.record.events import Failure, Op, Recording
from workbench.record.findings import Evidence, Finding, Fix
from workbench.record.holder_tables import holders_table, unattributed_note
from workbench.record.holders import Census, Keeper
from workbench.record.memory import Role
from workbench.record.messages import Shortage, is_out_of_memory, shortage
from workbench.record.sizes import bytes_text
from workbench.rules.support import phrases
from workbench.rules.support.rule import Breadth, Rule

KIND = "out-of-memory"
_HOLDERS_SHOWN, _OPERANDS_SHOWN = 6, 4
_ADVICE = {
    Role.SAVED: "Lower the batch size, checkpoint some modules, or use `torch.no_grad()` if no "
    "backward call follows.",
    Role.OPTIMIZER: "Train fewer parameters, or use an optimizer with less state.",
    Role.GRADIENT: "Freeze some parameters, or call `zero_grad()` before the forward pass.",
    Role.PARAMETER: "Use a smaller dtype, or let go of models that are no longer needed.",
    Role.OTHER: "Let go of the largest holder below, or move it off the device.",
}


def explain(recording: Recording, failure: Failure) -> Finding | None:
    if not is_out_of_memory(failure.message):
        return None
    node, census = failure.node, failure.census or Census((), {})
    op = failure.op or (node.op if node else None)
    short = shortage(failure.message)
    device = _device(short, op, census)
    if failure.op:
        asker = naming.op_name(failure.op) + naming.in_module(op)
        asked = Evidence("asked", failure.op.place, _operands(failure.op), True, failure.op.id)
    elif node and node.op:
        asker, asked = node.name, phrases.forward_evidence(node, is_cause=True)
    else:
        asker = "backward" if failure.backward else "a call"
        asked = Evidence("asked", failure.place, is_cause=True)
    request = bytes_text(short.requested) if short.requested else "more memory"
    holders = census.on(device)
    notes = _notes(short, census, device)
    is_vague = failure.backward is not None and op is None
    if is_vague:
        notes.append(f"To learn which node asked, {phrases.RERUN}.")
    return Finding(
        KIND,
        f"{asker} asked for {request}, which {device} could not give",
        evidence=(asked, *(_suspects(failure) if is_vague else phrases.backward_evidence(failure))),
        node=node,
        fix=Fix(_advice(short, failure.op, census, device), asked.place),
        notes=tuple(notes),
        table=holders_table(holders, _HOLDERS_SHOWN) if holders else None,
        certain=not is_vague,
    )


def _suspects(failure: Failure) -> list[Evidence]:
    nodes = [suspect.node for suspect in failure.suspects[:_OPERANDS_SHOWN]]
    return [Evidence("suspect", node.place, node.name, event=node.id) for node in nodes]


def _device(short: Shortage, op: Op | None, census: Census) -> str:
    """Some messages give no index, and some no device at all."""
    seen = [tensor.device for tensor in op.inputs] if op else []
    seen += [holder.device for holder in census.holders]
    if short.device is None:
        return next((device for device in seen if device != "cpu"), "cpu")
    return next((d for d in seen if short.device in (d, d.partition(":")[0])), short.device)


def _operands(op: Op) -> str:
    shown = [str(tensor) for tensor in op.inputs[:_OPERANDS_SHOWN]]
    sizes = [
        naming.value_text(value) for _, value in op.arguments if isinstance(value, (int, tuple))
    ]
    return ", ".join(shown or sizes)


def _notes(short: Shortage, census: Census, device: str) -> list[str]:
    held = sum(holder.nbytes for holder in census.on(device))
    sentences = [f"Tensors there held {bytes_text(held)}."]
    if short.capacity is not None and short.free is not None:
        sentences.append(
            f"It has {bytes_text(short.capacity)}, with {bytes_text(short.free)} free."
        )
    return [" ".join(sentences), *filter(None, [unattributed_note(census, device)])]


def _advice(short: Shortage, op: Op | None, census: Census, device: str) -> str:
    holders, requested = census.on(device), short.requested or 0
    held = sum(holder.nbytes for holder in holders)
    if op and (broadcast := _broadcast(op, requested)):
        return broadcast
    figures = census.allocators.get(device)
    if figures and 0 < requested < figures.reserved - figures.allocated:
        return (
            "The allocator has that much in reserve, but not in one piece. Start Python with "
            "`PYTORCH_ALLOC_CONF=expandable_segments:True`."
        )
    if requested > held or not holders:
        return (
            "This one request is more than all that was held. Check its sizes, or work in chunks."
        )
    if holders[0].keeper is Keeper.NOTEBOOK:
        return (
            "The notebook itself holds the most. `%reset -f out` drops the outputs, and the next "
            "error replaces the last traceback: `1 / 0` will do."
        )
    if holders[0].keeper is Keeper.CYCLE:
        return "Most is garbage in reference cycles. Call `gc.collect()`, or break the cycles."
    sizes = Counter[Role]()
    for holder in holders:
        sizes[holder.role] += holder.nbytes
    return _ADVICE[sizes.most_common(1)[0][0]]


def _broadcast(op: Op, requested: int) -> str | None:
    for left, right in itertools.combinations(op.inputs[:_OPERANDS_SHOWN], 2):
        if left.shape is None or right.shape is None:
            continue
        pairs = list(itertools.zip_longest(left.shape[::-1], right.shape[::-1], fillvalue=1))
        if any(1 not in pair and pair[0] != pair[1] for pair in pairs):
            continue
        shape = [max(pair) for pair in reversed(pairs)]
        count = math.prod(shape)
        grows = count > max(math.prod(left.shape), math.prod(right.shape))
        # CUDA rounds the size that it reports.
        sizes = (count * itemsize for itemsize in (1, left.itemsize, right.itemsize))
        if grows and any(math.isclose(size, requested, rel_tol=0.02) for size in sizes):
            return (
                f"Shapes {list(left.shape)} and {list(right.shape)} broadcast to {shape}. If that "
                "is not meant, give them the same shape; if it is, work in chunks."
            )
    return None


RULE = Rule(KIND, explain, Breadth.ONE_CAUSE)
