"""`inplace-mutation`: a tensor that backward needs was written to after forward saved it.

Autograd reports the node that noticed. The line to change is the first write that took the
tensor past its saved version, through any alias that shares its version counter.

The finding shows where it was `saved`, `changed` and `needed`. A note says why backward reached
that node: a `stack` that joins separate losses, a result carried over from before an earlier
backward call, or the lines between the node and the loss.

Writes are seen through views and `detach()`, under `no_grad`, and through `out=`, item assignment,
foreach ops and `optimizer.step()`. A write through `.data` has a version counter of its own, so it
never causes this error and is never blamed for it.

The fix keeps every forward value. It makes the write out of place only if no other name, view,
container or hook can see the tensor, and the dtype stays the same; for a module with
`inplace=True`, that is an edit of the line that built it. Otherwise it adds a `.clone()` at each
call that saved the tensor. After an optimizer's step, it says to redo the forward pass: to put the
step off would let the later loss train those weights too.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

import msgspec

from workbench.analysis import history, naming
from workbench.analysis.edits import blocks, copies, custom, ordering, rewrites
from workbench.analysis.edits.aliases import Aliases
from workbench.analysis.edits.out_of_place import out_of_place
from workbench.analysis.paths import reach_of
from workbench.checks.check import on_failure
from workbench.checks.support import phrases, remedies
from workbench.record.failures import Failure, Suspect
from workbench.record.findings import Evidence, Finding, Fix, Focus
from workbench.record.graph import Backward, Node
from workbench.record.messages import StaleVersion, stale_version
from workbench.record.ops import BROADCAST, TORCHSCRIPT, Op, Write
from workbench.record.recording import Recording
from workbench.record.source import Place
from workbench.record.tensors import TensorState

KIND = "inplace-mutation"
_MOST_EDITS = 12
_MOST_SUSPECTS, _OPS_SEARCHED = 200, 10_000
_NODES_READ_AT_EACH_END, _LINES_SHOWN = 40, 4


@dataclass(frozen=True)
class _StaleTensor:
    node: Node
    tensor: TensorState
    writer: tuple[Op, Write] | None


@on_failure(KIND)
def explain(recording: Recording, failure: Failure) -> Finding | None:
    stale = stale_version(failure.message)
    if stale is None:
        return None
    candidates = [
        _StaleTensor(
            suspect.node, tensor, _first_write(recording, suspect.node, tensor, stale, failure)
        )
        for suspect in failure.suspects[:_MOST_SUSPECTS]
        for tensor in _possibly_stale(recording, suspect, stale, failure.id)
    ]
    explained = [candidate for candidate in candidates if candidate.writer]
    if explained:
        return _with_writer(recording, failure, stale, explained)
    if candidates:
        return _without_writer(recording, failure, stale, candidates[0])
    return _by_shape_and_version(recording, failure, stale)


def _possibly_stale(
    recording: Recording, suspect: Suspect, stale: StaleVersion, moment: int
) -> Iterator[TensorState]:
    """The node's tensors that fit torch's report, as the forward call knew them if possible."""
    if any(saved.tensor is None for saved in suspect.saved):
        return  # Packed tensors get no version check, so the error came from unpacking them.
    # What TorchScript saves is read only after the whole call, which may have written to it.
    is_scripted = suspect.node.op is not None and suspect.node.op.name == TORCHSCRIPT
    read = [
        saved.tensor
        for saved in suspect.saved
        if saved.tensor
        and (saved.tensor.shape, saved.tensor.version) == (stale.shape, stale.found)
        and (is_scripted or saved.version in (None, stale.expected))
    ]
    operands = [
        tensor
        for tensor in suspect.node.inputs + suspect.node.outputs
        if tensor.version == stale.expected
    ]
    for saved in read:
        alike = [tensor for tensor in operands if tensor.storage == saved.storage]
        yield from sorted(alike, key=lambda tensor: not tensor.is_same_tensor(saved))[:1]
        # `.data =` moves a saved tensor to another storage, but leaves it its version counter.
        move = history.producer(recording, saved, moment)
        if move and move.op.name == "set_data":
            yield move.op.inputs[0]
        yield saved
    # Some nodes do not show what they saved, and a wrapper subclass gives each alias a storage of
    # its own. Then the call's operands stand in.
    taken = recording.consumers
    if not any(saved.storage in recording.producers or saved.storage in taken for saved in read):
        yield from (tensor for tensor in operands if tensor.shape == stale.shape)


def _first_write(
    recording: Recording, node: Node, tensor: TensorState, stale: StaleVersion, failure: Failure
) -> tuple[Op, Write] | None:
    saved_at = node.op.id if node.op else 0
    found = None
    for op, write in history.writes_to(recording, tensor.storage, since=saved_at):
        before, after = write.before.version, write.after.version
        if op.id > failure.id or before is None or after is None:
            break
        if before <= stale.expected < after and (
            history.counter_of(recording, write.before, op.id)
            == history.counter_of(recording, tensor, op.id)
        ):
            found = (op, write)
            # A custom Function's `apply` spans its forward, which may hold the very line.
            if not op.name.endswith(".apply"):
                break
    return found


def _with_writer(
    recording: Recording, failure: Failure, stale: StaleVersion, candidates: list[_StaleTensor]
) -> Finding:
    candidate = candidates[0]
    assert candidate.writer is not None
    op, write = candidate.writer
    name = _name_of(recording, candidate, failure)
    notes = list(_alias_note(recording, candidate, name))
    if failure.backward:
        notes.append(_reach_note(recording, failure.backward, candidate.node))

    other_lines = {str(other.writer[0].place) for other in candidates if other.writer} - {
        str(op.place)
    }
    is_ambiguous = bool(other_lines) and not any(suspect.saved for suspect in failure.suspects)
    if is_ambiguous:
        notes.append(
            "Torch does not show what this node saved, and the write at "
            f"{', '.join(sorted(other_lines))} fits its report just as well."
        )
    return Finding(
        KIND,
        f"{name} changed after the forward pass saved it",
        evidence=(
            _saved_evidence(candidate.node, candidate.tensor, stale),
            _changed_evidence(op, write),
            _needed_evidence(failure, stale),
        ),
        node=candidate.node,
        fix=_fix(recording, failure, candidate, op),
        notes=tuple(notes),
        certain=not is_ambiguous,
        focus=Focus(candidate.tensor),
    )


def _name_of(recording: Recording, candidate: _StaleTensor, failure: Failure) -> str:
    moment = candidate.node.op.id + 1 if candidate.node.op else failure.id
    name = naming.known_name(recording, candidate.tensor, moment)
    if name is None and candidate.writer:
        return naming.tensor_name(recording, candidate.writer[1].before, candidate.writer[0].id)
    return name or f"a {candidate.tensor} tensor"


def _saved_evidence(node: Node, tensor: TensorState | None, stale: StaleVersion) -> Evidence:
    what = msgspec.structs.replace(tensor, shape=stale.shape) if tensor else list(stale.shape)
    detail = f"{naming.node_in_module(node)}, {what}, version {stale.expected}"
    return Evidence("saved", node.place, detail, event=node.id)


def _changed_evidence(op: Op, write: Write) -> Evidence:
    versions = f"version {write.before.version} -> {write.after.version}"
    detail = f"{phrases.writer_text(op)}, {versions}"
    return Evidence("changed", op.place, detail, is_cause=True, event=op.id)


def _needed_evidence(failure: Failure, stale: StaleVersion) -> Evidence:
    place = failure.backward.place if failure.backward else failure.place
    return Evidence("needed", place, f"found version {stale.found}")


def _alias_note(recording: Recording, candidate: _StaleTensor, name: str) -> Iterator[str]:
    assert candidate.writer is not None
    op, write = candidate.writer
    if write.before.is_same_tensor(candidate.tensor):
        return
    alias = naming.tensor_name(recording, write.before, op.id)
    if alias != name:
        yield (
            f"The write went through {alias}, which shares its memory and its version counter; "
            "a write to any part counts against the whole."
        )
    elif (made := history.producer(recording, write.before, op.id)) and history.viewed_input(made):
        yield f"The write went through a view of it, taken {naming.at(made.op.place)}."


def _fix(recording: Recording, failure: Failure, candidate: _StaleTensor, op: Op) -> Fix:
    """Torch stops at the first stale tensor, but the edit has to mend those behind it too."""
    aliases, backward = Aliases(recording), failure.backward
    fix = _fix_of_one(aliases, failure, candidate.node, candidate.tensor, op)
    if fix.rewrite is None or backward is None:
        return fix
    others = {
        write.place: (node, tensor, write)
        for node, tensor, write in copies.overwritten(aliases, backward)
        if write.place != op.place
    }
    if not others:
        return fix
    edits = [
        _fix_of_one(aliases, failure, *each).rewrite for each in [*others.values()][:_MOST_EDITS]
    ]
    found = list(dict.fromkeys(filter(None, [fix.rewrite, *edits])))
    is_whole = all(edits) and len(others) <= _MOST_EDITS
    more = f"Treat the write {phrases.listed([naming.at(each) for each in others])} likewise."
    return Fix(f"{fix} {more}", fix.place, rewrites.joined(found) if is_whole else None)


def _fix_of_one(aliases: Aliases, failure: Failure, node: Node, tensor: TensorState, op: Op) -> Fix:
    recording = aliases.recording
    if op.is_in_backward and op.in_function:
        return Fix(
            "Make this write out of place, or write to a `.clone()`. It is inside a custom "
            "backward, and each pass through the node needs the tensor as it was saved.",
            op.place,
            custom.sparing_what_is_saved(op),
        )
    if ordering.is_a_step(recording, node, op, tensor):
        return remedies.around_a_step(recording, node, op, failure.backward)
    if node.op is None:
        return Fix(phrases.sentence(f"run the forward pass under {copies.SAVE_COPIES}"), None)

    savers = copies.savers_of(aliases, [(node.op, tensor)], op)
    cloning = copies.cloning(aliases, savers, op)
    if op.name == BROADCAST:
        return remedies.for_a_broadcast(op, cloning)
    moving = None
    if failure.backward and ordering.can_wait(recording, op, failure.backward):
        moved = blocks.after_backward(recording, op, failure.backward)
        moving = Fix("move the write after the backward call", op.place, moved)
    plain = out_of_place(aliases, op)
    # One write made out of place leaves the calls that another write reaches as they were.
    writers = (
        next((each for each, _ in history.writes_to(recording, t.storage, saver.id + 1)), op)
        for saver, t, _ in savers
    )
    is_whole = all(writer.place == op.place for writer in writers)
    ways = [plain, cloning] if is_whole or cloning is None else [cloning]
    fixes = [fix for fix in (*ways, moving) if fix]
    if not fixes:
        return Fix(phrases.sentence(copies.saving_copies(savers)), node.place)
    return Fix(phrases.either([fix.message for fix in fixes]), fixes[0].place, fixes[0].rewrite)


def _without_writer(
    recording: Recording, failure: Failure, stale: StaleVersion, candidate: _StaleTensor
) -> Finding:
    node, name = candidate.node, _name_of(recording, candidate, failure)
    between = list(_uses_around_the_write(recording, candidate, stale))
    notes = [phrases.blind_spots(recording)]
    passes = [other for other in recording.backwards.values() if other.id > node.id]
    if naming.leaf_behind(recording, candidate.tensor) and passes and passes[0].finished:
        between = [Evidence("changed", passes[0].place, "adds into `.grad` in place", True)]
        notes = ["The engine's own writes are not recorded; this is the first that could be it."]
    if failure.backward:
        notes.append(_reach_note(recording, failure.backward, node))
    return Finding(
        KIND,
        f"{name} changed after the forward pass saved it, by a write that was not recorded",
        evidence=(
            _saved_evidence(node, candidate.tensor, stale),
            *between,
            _needed_evidence(failure, stale),
        ),
        node=node,
        fix=Fix(f"Run the call {naming.at(node.place)} under {copies.SAVE_COPIES}.", node.place),
        notes=tuple(notes),
        certain=False,
        focus=Focus(candidate.tensor),
    )


def _by_shape_and_version(recording: Recording, failure: Failure, stale: StaleVersion) -> Finding:
    """No node shows the tensor, as when a checkpoint holds its inputs. Go by torch's report."""
    node = failure.node
    saved = [_saved_evidence(node, None, stale)] if node else []
    needed = _needed_evidence(failure, stale)
    for op in reversed(history.latest_ops(recording, _OPS_SEARCHED)):
        for write in op.writes:
            if (write.before.shape, write.before.version) != (stale.shape, stale.expected):
                continue
            *_, (_, latest) = history.writes_to(recording, write.before.storage, op.id)
            if latest.after.version != stale.found:
                continue
            name = naming.tensor_name(recording, write.before, op.id)
            plain = out_of_place(Aliases(recording), op)
            return Finding(
                KIND,
                f"a tensor that backward needs has changed, most likely {name}",
                evidence=(*saved, _changed_evidence(op, write), needed),
                node=node,
                fix=Fix(phrases.sentence(plain.message), plain.place)
                if plain
                else Fix("Give a `.clone()` of it to the call that keeps it.", op.place),
                notes=(
                    "No node shows the tensor, as when a checkpoint holds its inputs. This is the "
                    "latest write that fits the shape and the versions that torch reports.",
                ),
                certain=False,
                focus=Focus(write.before),
            )
    return Finding(
        KIND,
        f"a {list(stale.shape)} tensor that backward needs has changed, and no recorded write fits",
        evidence=(*saved, needed),
        node=node,
        notes=(phrases.blind_spots(recording),),
        certain=False,
    )


def _uses_around_the_write(
    recording: Recording, candidate: _StaleTensor, stale: StaleVersion
) -> Iterator[Evidence]:
    """The recorded ops on either side of the unrecorded write."""
    since = candidate.node.op.id + 1 if candidate.node.op else 0
    intact = changed = None
    for use in history.uses_of(recording, candidate.tensor.storage, since):
        if (use.tensor.version or 0) > stale.expected:
            changed = use
            break
        intact = use if use.tensor.version == stale.expected else intact
    if intact:
        yield Evidence("intact", intact.op.place, f"last seen at version {stale.expected}")
    if changed:
        yield Evidence(
            "already", changed.op.place, f"next seen at version {changed.tensor.version}"
        )


def _reach_note(recording: Recording, backward: Backward, node: Node) -> str:
    path, earlier, joined, carried = reach_of(recording, backward, node)
    if joined:
        return (
            f"Backward reaches this node because {joined} `{joined.source}` joins the graphs: "
            "one part of that tensor leads back into all of them."
        )
    if earlier and carried:
        return (
            f"Backward reaches this node because {carried} `{carried.source}` uses a result "
            f"from before the backward call at {earlier.place}, and so carries that graph in."
        )
    if earlier:
        return (
            "Backward reaches this node through a graph that was built before the earlier "
            f"backward call at {earlier.place}."
        )
    if lines := _lines_along(recording, path[:-1], skipping=node.place):
        return f"Backward reaches this node because its result flows on through {lines}."
    return "Backward reaches this node because it starts from that line's result."


def _lines_along(recording: Recording, path: list[int], skipping: Place | None) -> str:
    forward = path[::-1]
    ends = dict.fromkeys(forward[:_NODES_READ_AT_EACH_END] + forward[-_NODES_READ_AT_EACH_END:])
    places = (recording.nodes[node_id].place for node_id in ends)
    lines = list(dict.fromkeys(str(place) for place in places if place))
    if len(lines) > 1 and lines[0] == str(skipping):
        del lines[0]
    if len(lines) > _LINES_SHOWN:
        lines = [*lines[: _LINES_SHOWN - 1], "...", lines[-1]]
    return " -> ".join(lines)
