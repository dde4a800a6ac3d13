"""Sentences and evidence that several checks use."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace

from workbench.analysis import cuts, naming
from workbench.analysis.cached_casts import CACHES_A_CAST
from workbench.analysis.dataflow import Cut, CutReason
from workbench.analysis.indices import class_dim
from workbench.common.advice import Advice
from workbench.record.failures import Failure
from workbench.record.findings import Evidence, Finding
from workbench.record.graph import Node
from workbench.record.messages import without_script_traceback
from workbench.record.ops import TORCHSCRIPT, Op
from workbench.record.recording import END_OF_TIME, Recording
from workbench.record.source import Place, principal_place
from workbench.record.tensors import TensorState
from workbench.record.training import Optimizer, Step

_LONGEST_MESSAGE = 200
RERUN = Advice(
    "rerun at the full level, under `%%workbench`",
    'rerun at the full level: without `--light`, or under `trace(level="full")`',
)
FROM_ANOTHER_RANK = "It most likely came from another rank: give `workbench show` their files."
_RAISE_THE_BUFFER = Advice(
    "`workbench.configure(buffer_mb=...)`", "`workbench.configure(buffer_mb=...)` or `--buffer-mb`"
)
_NAMES_SHOWN = 4
_OTHER_CUTS_SHOWN, _SUSPECTS_SHOWN = 3, 4
_DOES = {
    CutReason.CACHED_CAST: CACHES_A_CAST,
    CutReason.NUMBER: "turns it into a plain number",
    CutReason.REWRAP: "copies the values into a new tensor",
    CutReason.FIRST_DERIVATIVE: "gives a gradient with no graph",
    CutReason.DISCRETE: "has no derivative",
    CutReason.FLAT: "has a derivative of zero",
    CutReason.FUNCTION: "gives a result with no graph",
    CutReason.NO_ARGUMENT: "uses a tensor that is not itself one of its arguments",
    CutReason.NONE_RETURNED: "has a backward that returns None for a tensor which requires grad",
    CutReason.DETACH: "leaves the graph behind",
    CutReason.GRAD_OFF: "runs with gradients off",
}
_ENTRY_FILE = "torch/_dynamo/eval_frame.py"


def error_summary(failure: Failure) -> str:
    line = next(iter(without_script_traceback(failure.message).strip().splitlines()), "")
    if len(line) > _LONGEST_MESSAGE:
        line = line[:_LONGEST_MESSAGE].rsplit(" ", 1)[0] + " ..."
    return line or failure.error_type


def forward_evidence(node: Node, is_cause: bool = False) -> Evidence:
    return Evidence("forward", node.place, naming.node_in_module(node), is_cause, node.id)


def backward_evidence(failure: Failure) -> tuple[Evidence, ...]:
    return (Evidence("backward", failure.backward.place),) if failure.backward else ()


def suspect_evidence(failure: Failure) -> list[Evidence]:
    """The nodes that may have failed, when the light level cannot tell which one did."""
    nodes = [suspect.node for suspect in failure.suspects[:_SUSPECTS_SHOWN]]
    return [Evidence("suspect", node.place, node.name, event=node.id) for node in nodes]


def outside_constructors(op: Op) -> Place | None:
    callers = [frame for frame in op.stack if frame.is_user and frame.function != "__init__"]
    return replace(callers[-1], library=None) if callers else op.place


def op_with_inputs(op: Op) -> str:
    return f"{naming.op_name(op)} of {', '.join(map(str, op.inputs))}"


def writer_text(op: Op) -> str:
    return (f"{op.optimizer}.step, " if op.optimizer else "") + naming.op_in_module(op)


def blind_spots(recording: Recording) -> str:
    """Why something may be missing from the record, and what to do about it."""
    if recording.evicted:
        return (
            "The buffer had filled up and dropped the oldest calls: raise it with "
            f"{_RAISE_THE_BUFFER}, and rerun."
        )
    return (
        "Calls are not recorded while tracing is off, on threads that started before it, or inside "
        "TorchScript, compiled or C++ code: rerun with tracing on from the start, in eager mode."
    )


def sentence(clause: str) -> str:
    return f"{clause[0].upper()}{clause[1:]}."


def either(clauses: Sequence[str]) -> str:
    return " Or ".join([sentence(clauses[0]), *(f"{clause}." for clause in clauses[1:])])


def names_of(recording: Recording, tensors: Sequence[TensorState]) -> str:
    shown = tensors[: _NAMES_SHOWN + 1]
    names = dict.fromkeys(naming.tensor_name(recording, t, END_OF_TIME) for t in shown)
    return listed(list(names), len(tensors))


def line(label: str, place: Place | None, detail: str = "", is_cause: bool = False) -> Evidence:
    return Evidence(label, place and place.without_torchs_line, detail, is_cause)


def step_name(step: Step) -> str:
    optimizer = step.optimizer
    return "a hand-written update" if optimizer.is_hand_written else f"{optimizer.type_name}.step"


def clear(optimizer: Optimizer, step: Step | None = None) -> str:
    """Give the step where a finding tells of two optimizers."""
    if optimizer.is_hand_written:
        return "Set each one's `.grad` to `None`"
    if step:
        return f"Call `zero_grad()` of the optimizer that steps {naming.at(step.place)},"
    return "Call this optimizer's `zero_grad()`"


def listed(names: list[str], count: int = 0) -> str:
    """Join names with commas. `count` is how many there are, if only some are given."""
    count = count or len(names)
    if count > min(len(names), _NAMES_SHOWN + 1):
        shown = names[:_NAMES_SHOWN]
        names = [*shown, f"{count - len(shown):,} more"]
    return " and ".join(filter(None, (", ".join(names[:-1]), *names[-1:])))


def cut_evidence(recording: Recording, cut: Cut, is_cause: bool = True) -> Iterator[Evidence]:
    if (
        is_cause
        and cut.reason in (CutReason.GRAD_OFF, CutReason.CACHED_CAST)
        and (switch := cuts.switch_before(recording, cut.op))
    ):
        yield Evidence("off", principal_place(switch.stack), "turns gradients off")
    op, does = cut.op, _DOES[cut.reason]
    if cuts.is_unrecorded_rewrap(cut):
        does = "is then wrapped in a new leaf"
    detail = f"{naming.op_in_module(op)} {does}"
    yield Evidence("cut" if is_cause else "also cut", op.place, detail, is_cause, op.id)


def other_cut_evidence(recording: Recording, ranked: Sequence[Cut]) -> Iterator[Evidence]:
    for cut in ranked[1 : 1 + _OTHER_CUTS_SHOWN]:
        yield from cut_evidence(recording, cut, is_cause=False)


def library_checkpoint_note(place: Place | None) -> str:
    """A sentence, with a space before it, if a library and not the user calls `checkpoint`."""
    call = place.most_telling if place else None
    if call is None or call.is_user:
        return ""
    return (
        f" That call is inside {call.package}, at {call}: give the option where checkpointing is "
        "turned on."
    )


def with_compiled_note(recording: Recording, finding: Finding) -> Finding:
    """Add a note to any finding whose evidence is in TorchScript or a region of `torch.compile`."""
    ops = [finding.node.op if finding.node else None]
    for event in filter(None, (item.event for item in finding.evidence)):
        node = recording.nodes.get(event)
        ops.append(recording.op_with_id(event) or (node.op if node else None))
    if region := next((op for op in ops if op and op.is_compiled), None):
        note = (
            f"{region.place} is where a compiled region starts{_caller(region)}. To see inside it, "
            'rerun with `torch.compiler.set_stance("force_eager")` or `TORCHDYNAMO_DISABLE=1`.'
        )
    elif script := next((op for op in ops if op and op.name == TORCHSCRIPT), None):
        note = (
            f"{script.place} calls TorchScript. To see inside it, call the Python that it was made "
            "from. With `PYTORCH_JIT=0`, `torch.jit.script` and `trace` give that back."
        )
    else:
        return finding
    return replace(finding, notes=(*finding.notes, note))


def _caller(op: Op) -> str:
    depth = next((i for i, place in enumerate(op.stack) if place.label == _ENTRY_FILE), 0)
    call = principal_place(op.stack[:depth])
    return f", which {call} called" if call and str(call) != str(op.place) else ""


def swap_the_two(first: str = "predictions") -> str:
    return f"Only the target has a graph, so swap the two: the {first} come first."


def for_raw_scores(op: Op) -> str:
    """For a call that takes probabilities."""
    if op.name == "binary_cross_entropy":
        return "If its input is raw scores, use `binary_cross_entropy_with_logits` in its place."
    way = "`.softmax(-1)`" if op.name == "multinomial" else "`.sigmoid()`"
    return f"If its input is raw scores, give it their {way}."


def more_rows(lookup: Op, index: int, rows: int) -> str:
    built = f", built at {lookup.module.built}," if lookup.module and lookup.module.built else ""
    return f"Give the table{built} at least {index + 1} rows, or keep the indices below {rows}."


def labels_in_range(loss: Op) -> str:
    shape = loss.inputs[0].shape or (0,)
    axis = class_dim(shape)
    return (
        f"Labels must run from 0 to {shape[axis] - 1}, or equal `ignore_index`, since dim {axis} "
        "of the input is taken for the classes. Shift labels that start at 1, move the classes to "
        "that dim, or give the last layer an output for each."
    )
