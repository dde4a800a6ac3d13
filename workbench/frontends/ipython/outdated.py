"""Saying so when a finding quotes code that the user has since replaced.

An instance keeps its class when the class's cell is rerun, and a module keeps its code when its
file is saved. Either way the user has made a fix, and sees the same finding again.
"""

from __future__ import annotations

import sys
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from types import CodeType
from typing import Any, NamedTuple

from workbench.record.findings import Evidence, Finding, Fix
from workbench.record.frames import Event
from workbench.record.recording import Recording
from workbench.record.source import Place
from workbench.sources.autoreload import functions_in
from workbench.sources.relocation import unplaced
from workbench.sources.versions import versions_of
from workbench.torchapi.frames import LiveFrame, code_of
from workbench.torchapi.module_calls import built_at

Namespace = Mapping[str, Any]


class _Outdated(NamedTuple):
    advice: str
    file: str
    """The cell or file of the code that ran."""
    now: Sequence[str]
    """The lines that have taken its place."""
    built: Place | None = None


def with_next_step(finding: Finding, recording: Recording, variables: Namespace) -> Finding:
    fix = finding.fix
    rewrite = fix.rewrite if fix else None
    places = [item.place for item in finding.evidence]
    places += [fix.place if fix else None, rewrite.place if rewrite else None]
    quoted = [place for place in places if place and place.is_user]
    frames = _frames_of(finding, recording)
    for old in (*_instances(frames, variables), *_functions(frames, variables), *_files(quoted)):
        if not (own := [place for place in quoted if place.file == old.file]):
            continue
        now = {line.strip() for line in old.now}
        is_mended = any(place.source not in now for place in own)
        if rewrite and rewrite.place.file == old.file:
            is_mended |= _squeezed(rewrite.after.split("\n")) in _squeezed(old.now)
        # The old code may be kept on purpose, and then its own fix is still the one to make.
        if not is_mended:
            return replace(finding, notes=(*finding.notes, old.advice))
        built = [Evidence("built", old.built, "from the old class")] if old.built else []
        evidence = (*built, *finding.evidence)
        return replace(finding, evidence=evidence, fix=Fix(old.advice, old.built))
    return finding


def _squeezed(lines: Sequence[str]) -> str:
    return "".join(f"\n{line.strip()}\n" for line in lines)


def _frames_of(finding: Finding, recording: Recording) -> list[LiveFrame]:
    """Those that made the calls which it tells of, innermost first."""
    ids = [item.event for item in finding.evidence if item.event]
    nodes = [finding.node, *(recording.nodes.get(each) for each in ids)]
    calls: list[Event | None] = list(map(recording.op_with_id, ids))
    calls += [node.op for node in nodes if node]
    calls += [recording.failure.op] if recording.failure else []
    stacks = (
        call.frame.outwards(call.offset)
        for call in calls
        if call and isinstance(call.frame, LiveFrame)
    )
    return list(dict.fromkeys(frame for stack in stacks for frame, _ in stack))


def _instances(frames: list[LiveFrame], variables: Namespace) -> Iterator[_Outdated]:
    called = dict.fromkeys(each.called_module for each in frames if each.called_module is not None)
    for call in called:
        model = call
        while not model.is_model and model.caller:
            model = model.caller
        instance, root = call.module(), model.module()
        if instance is None or root is None:
            continue
        own: type = type(instance)
        for old in own.__mro__:
            if (new := _replacement_of(old)) is None:
                continue
            before, after = _methods(old), _methods(new)
            if not (before and after) or {*map(unplaced, before)} == {*map(unplaced, after)}:
                continue
            builds = [event.stack for event in map(built_at.get, (instance, root)) if event]
            starts = [stack[0] for stack in builds if stack and stack[0].is_user]
            cells = " and ".join(dict.fromkeys(place.label for place in starts))
            step = f"{cells}, which built it" if cells else "the cell that built it"
            if not _replacement_of(own):
                step = f"the cell that defines `{own.__name__}`, then {step}"
            defined = code_of(after[0]).first_line()
            yield _Outdated(
                f"{_name_of(root, call.path, variables)} is an instance of the old "
                f"`{old.__name__}`, which {defined.label} has since redefined. To use the new "
                f"one, rerun {step}.",
                code_of(before[0]).first_line().file,
                defined.lines,
                starts[0] if starts else None,
            )


def _functions(frames: list[LiveFrame], variables: Namespace) -> Iterator[_Outdated]:
    """Of cells: a method of any other object, or a function that something has kept."""
    for code in dict.fromkeys(frame.code for frame in frames if frame.code.is_in_a_cell):
        name = code.code.co_qualname
        found = [each.__code__ for each in functions_in(_named(variables, name))]
        namesakes = [each for each in found if each.co_qualname == name]
        if namesakes and unplaced(code.code) not in map(unplaced, namesakes):
            defined = code_of(namesakes[0]).first_line()
            yield _Outdated(
                f"This ran the old `{name}`, which {defined.label} has since redefined. To use "
                "the new one, rerun the cell that made the object or the graph that keeps it.",
                code.first_line().file,
                defined.lines,
            )


def _files(quoted: list[Place]) -> Iterator[_Outdated]:
    """A place is in the text on disk for as long as that has its function unchanged."""
    for place in quoted:
        if place.file.endswith(".py") and not place.label.startswith("In["):
            now = versions_of(place.file)[0].lines
            if now and place.function != "<module>" and list(now) != list(place.lines):
                yield _Outdated(
                    f"{place.label} has changed, and the kernel still runs its old code. Restart "
                    "the kernel, or `importlib.reload` the module and rerun the cells that "
                    "import from it.",
                    place.file,
                    now,
                )


def _named(namespace: Namespace, qualified_name: str) -> object:
    first, *rest = qualified_name.split(".")
    value = namespace.get(first)
    for name in rest:
        value = vars(value).get(name) if issubclass(type(value), type) else None
    return value


def _replacement_of(cls: type) -> type | None:
    """The other class that its name stands for now."""
    new: Any = _named(getattr(sys.modules.get(cls.__module__), "__dict__", {}), cls.__qualname__)
    return new if new is not cls and issubclass(type(new), type) else None


def _methods(cls: type) -> list[CodeType]:
    found = (each.__code__ for value in vars(cls).values() for each in functions_in(value))
    return [code for code in found if code.co_qualname.startswith(f"{cls.__qualname__}.")]


def _name_of(model: object, path: str, variables: Namespace) -> str:
    names = [name for name, value in variables.items() if value is model and name[:1] != "_"]
    if not names:
        return f"The model's `{path}`" if path else "The model"
    parts = (f"[{part}]" if part.isdigit() else f".{part}" for part in path.split(".") if part)
    return f"`{names[0]}{''.join(parts)}`"
