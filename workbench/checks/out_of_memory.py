"""`out-of-memory`: an allocator refused a request.

The cause is the line that asked, or for a backward node its forward call. The finding gives the
request, and the largest holders of that device's memory as the error left them. Finding those
allocates nothing on the device. It says so when two operands broadcast to the size that was asked
for, when other processes or kept graphs hold the most, and when CUDA's allocator has much memory
in reserve but not in one piece.
"""

from __future__ import annotations

import itertools
import math
from collections import Counter

from workbench.analysis import naming
from workbench.analysis.owner_tables import owners_table, unattributed_note
from workbench.checks.check import Breadth, on_failure
from workbench.checks.support import phrases
from workbench.common.sizes import bytes_text
from workbench.record.failures import Failure
from workbench.record.findings import Evidence, Finding, Fix
from workbench.record.memory import Role
from workbench.record.messages import Shortage, is_from_a_device_library, is_out_of_memory, shortage
from workbench.record.ops import Op
from workbench.record.owners import MemorySnapshot, OwnerKind
from workbench.record.recording import Recording

KIND = "out-of-memory"
_OWNERS_SHOWN, _OPERANDS_SHOWN = 6, 4
_WORTH_RECLAIMING = 0.1
"""A full device always has some scraps in reserve."""
_ADVICE = {
    Role.SAVED: "Lower the batch size, checkpoint some modules, or use `torch.no_grad()` if no "
    "backward call follows.",
    Role.OPTIMIZER: "Train fewer parameters, or use an optimizer with less state.",
    Role.GRADIENT: "Freeze some parameters, or call `zero_grad()` before the forward pass.",
    Role.PARAMETER: "Use a smaller dtype, or let go of models that are no longer needed.",
    Role.OTHER: "Let go of the largest holder below, or move it off the device.",
}


@on_failure(KIND, Breadth.ONE_CAUSE)
def explain(recording: Recording, failure: Failure) -> Finding | None:
    if not is_out_of_memory(failure.message) or failure.may_be_late:
        return None
    node, snapshot = failure.node, failure.memory_snapshot or MemorySnapshot((), {})
    op = failure.op or (node.op if node else None)
    short = shortage(failure.message)
    device = _device(short, op, snapshot)
    if failure.op:
        asker = naming.op_in_module(failure.op)
        asked = Evidence("asked", failure.op.place, _operands(failure.op), True, failure.op.id)
    elif node and node.op:
        asker, asked = node.name, phrases.forward_evidence(node, is_cause=True)
    else:
        asker = "backward" if failure.backward else "a call"
        asked = Evidence("asked", failure.place, is_cause=True)
    request = bytes_text(short.requested) if short.requested else "more memory"
    owners = snapshot.on(device)
    notes = _notes(short, snapshot, device)
    is_vague = failure.backward is not None and op is None
    if is_vague:
        notes.append(f"To learn which node asked, {phrases.RERUN}.")
    if is_librarys := is_from_a_device_library(failure.message):
        notes.append(
            "cuBLAS and cuDNN also say this after a kernel has failed, as on a bad index. If "
            "memory is not short, restart with `CUDA_LAUNCH_BLOCKING=1`."
        )
    context = phrases.suspect_evidence(failure) if is_vague else phrases.backward_evidence(failure)
    return Finding(
        KIND,
        f"{asker} asked for {request}, which {device} could not give",
        evidence=(asked, *context),
        node=node,
        fix=Fix(_advice(short, failure.op, snapshot, device), asked.place),
        notes=tuple(notes),
        table=owners_table(owners, _OWNERS_SHOWN) if owners else None,
        certain=not (is_vague or is_librarys),
    )


def _device(short: Shortage, op: Op | None, snapshot: MemorySnapshot) -> str:
    """Some messages give no index, and some no device at all."""
    seen = [tensor.device for tensor in op.inputs] if op else []
    seen += [owner.device for owner in snapshot.owners]
    if short.device is None:
        return next((device for device in seen if device != "cpu"), "cpu")
    return next((d for d in seen if short.device in (d, d.partition(":")[0])), short.device)


def _operands(op: Op) -> str:
    shown = [str(tensor) for tensor in op.inputs[:_OPERANDS_SHOWN]]
    sizes = [
        naming.value_text(value) for _, value in op.arguments if isinstance(value, (int, tuple))
    ]
    return ", ".join(shown or sizes)


def _notes(short: Shortage, snapshot: MemorySnapshot, device: str) -> list[str]:
    held = sum(owner.nbytes for owner in snapshot.on(device))
    sentences = [f"Tensors there held {bytes_text(held)}."]
    if short.capacity is not None and short.free is not None:
        sentences.append(
            f"It has {bytes_text(short.capacity)}, with {bytes_text(short.free)} free."
        )
    if short.allowed is not None:
        sentences.append(f"This process is limited to {bytes_text(short.allowed)}.")
    return [" ".join(sentences), *filter(None, [unattributed_note(snapshot, device)])]


def _advice(short: Shortage, op: Op | None, snapshot: MemorySnapshot, device: str) -> str:
    owners, requested = snapshot.on(device), short.requested or 0
    held = sum(owner.nbytes for owner in owners)
    if op and (broadcast := _broadcast(op, requested)):
        return broadcast
    if short.capacity and short.free is not None and short.own and short.allowed is None:
        others = short.capacity - short.free - short.own
        if others > max(short.own, requested):
            return (
                f"Other processes hold {bytes_text(others)} of it. `nvidia-smi` lists them: stop "
                "any that are left over, such as another notebook's kernel, or use another device."
            )
    most = owners[0] if owners and owners[0].nbytes > max(held / 2, requested) else None
    if most and most.role is Role.SAVED and "[*]" in most.chain:
        return (
            f"Most is in the graphs of `{most.chain.partition(' -> grad_fn')[0]}`. If no backward "
            "call is to go through them, keep `.detach()` or `.item()` of each. If one is, call it "
            "sooner, or lower the batch size."
        )
    # The message has the figures from before the failed call's temporary tensors were freed.
    reserve = short.in_reserve or 0
    if 0 < requested < reserve and reserve > _WORTH_RECLAIMING * (short.allocated or 0):
        return (
            f"The allocator has {bytes_text(reserve)} in reserve, but not in one piece. Start "
            "Python with `PYTORCH_ALLOC_CONF=expandable_segments:True`."
        )
    if requested > max(held, short.allocated or 0):
        return (
            "This one request is more than all that was held. Check its sizes, or work in chunks."
        )
    if not owners:
        return "No tensor was found there. See what else uses the device, or work in chunks."
    if owners[0].kind is OwnerKind.NOTEBOOK:
        return (
            "The notebook itself holds the most. `%reset -f out` drops the outputs, and the next "
            "error replaces the last traceback: `1 / 0` will do."
        )
    if owners[0].kind is OwnerKind.CYCLE:
        return "Most is garbage in reference cycles. Call `gc.collect()`, or break the cycles."
    sizes = Counter[Role]()
    for owner in owners:
        sizes[owner.role] += owner.nbytes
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
