"""What any finding adds if it runs into a region of `torch.compile`."""

from __future__ import annotations

from dataclasses import replace

from workbench.record.events import Op, Recording
from workbench.record.findings import Finding
from workbench.record.source import principal_place

_ENTRY_FILE = "torch/_dynamo/eval_frame.py"


def with_compiled_note(recording: Recording, finding: Finding) -> Finding:
    ops = [finding.node.op if finding.node else None]
    for event in filter(None, (item.event for item in finding.evidence)):
        is_node = event not in recording.ops and event in recording.nodes
        ops.append(recording.nodes[event].op if is_node else recording.calls.get(event))
    region = next((op for op in ops if op and op.is_compiled), None)
    if region is None:
        return finding
    note = (
        f"{region.place} is where a compiled region starts{_caller(region)}. To see inside it, "
        'rerun with `torch.compiler.set_stance("force_eager")` or `TORCHDYNAMO_DISABLE=1`.'
    )
    return replace(finding, notes=(*finding.notes, note))


def _caller(op: Op) -> str:
    depth = next((i for i, place in enumerate(op.stack) if place.label == _ENTRY_FILE), 0)
    call = principal_place(op.stack[:depth])
    return f", which {call} called" if call and str(call) != str(op.place) else ""
