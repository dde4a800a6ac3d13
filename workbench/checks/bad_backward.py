"""`bad-backward`: the `backward` of a custom Function raised, or autograd rejected its result.

The line to change is the one that raised, or the `return` that was taken. The finding gives
the line of the `apply`, and a table of what was expected and returned for each input. If
`saved_tensors` is not unpacked, or `save_for_backward` is called twice, it is that line.

An op from `torch.library` counts too. With no formula registered, the cause is its forward call.

A stale saved tensor or a failed `view` inside a custom backward gets its own, narrower kind.
"""

from __future__ import annotations

import ast
from collections.abc import Iterator
from itertools import zip_longest
from typing import NamedTuple

from workbench.analysis import naming, op_facts
from workbench.analysis.edits import rewrites
from workbench.analysis.syntax import (
    callee_of,
    expression_at,
    function_at,
    last_name,
    mentions_of,
    nodes_in,
    own_nodes,
    parent_of,
    place_of,
    scope_around,
)
from workbench.checks.check import Breadth, on_failure
from workbench.checks.support import phrases
from workbench.record.failures import CustomBackward, ExpectedGradient, Failure
from workbench.record.findings import Evidence, Finding, Fix, Rewrite, Table
from workbench.record.graph import Node
from workbench.record.messages import (
    has_other_parameters,
    is_device_fault,
    is_freed_graph,
    may_be_about_dtypes,
    op_without_formula,
)
from workbench.record.ops import Value
from workbench.record.recording import Recording
from workbench.record.source import Place, principal_place
from workbench.record.tensors import TensorState

KIND = "bad-backward"
_ABSENT, _SAVE = "nothing", "save_for_backward"


class _Returned(NamedTuple):
    input: str
    expected: str
    returned: str
    problem: str


@on_failure(KIND, Breadth.ANY_ERROR_IN_ONE_PLACE)
def explain(recording: Recording, failure: Failure) -> Finding | None:
    custom, node = failure.custom, failure.node
    if node is None or is_device_fault(failure.message) or is_freed_graph(failure.message):
        return None
    if op_facts.LIBRARY_OP_NODES[node.name] and not failure.in_hook:
        return _of_a_library_op(failure, node)
    if custom is None or custom.is_torchs:
        return None
    if custom.definition is not None and custom.definition.package == "torch":
        return _missing(failure, custom)
    if custom.returned is None:
        return _raised(failure, custom)
    return _rejected(failure, custom, custom.returned)


def _of_a_library_op(failure: Failure, node: Node) -> Finding:
    """Torch makes its Function, which calls whatever `register_autograd` was given."""
    place, called = failure.place, failure.backward.place if failure.backward else None
    raised = []
    if name := op_without_formula(failure.message):
        message = f"the op {name} has no registered formula for its backward"
        fix = Fix(
            "Give it one with `register_autograd(backward, setup_context=...)`. Or, if nothing "
            "before it should train, detach its inputs.",
            node.place,
        )
    else:
        summary = phrases.error_summary(failure)
        message = f"the backward that is registered for this op failed: {summary}"
        advice = "one gradient for each input, in that input's shape, or None."
        if str(place) == str(called):
            fix = Fix(f"Have the function given to `register_autograd` return {advice}", None)
        else:
            raised = [Evidence("raised", place, is_cause=True)]
            fix = Fix(f"Mend that line. The backward has to return {advice}", place)
    forward = phrases.forward_evidence(node, is_cause=not raised)
    evidence = (forward, *raised, *phrases.backward_evidence(failure))
    return Finding(KIND, message, evidence=evidence, node=node, fix=fix)


def _missing(failure: Failure, custom: CustomBackward) -> Finding:
    assert failure.node is not None
    return Finding(
        KIND,
        f"{custom.function} has no backward",
        evidence=(
            phrases.forward_evidence(failure.node, is_cause=True),
            *phrases.backward_evidence(failure),
        ),
        node=failure.node,
        fix=Fix(
            f"Give {custom.function} a `backward` that returns the gradients below. Or, if nothing "
            "before it should train, detach its inputs.",
            failure.node.place,
        ),
        table=_expectations(custom),
    )


def _expectations(custom: CustomBackward) -> Table:
    rows = tuple((want.name, _wanted(want)) for want in custom.expected)
    return Table(("input", "expected"), rows)


def _raised(failure: Failure, custom: CustomBackward) -> Finding:
    assert failure.node is not None
    op = failure.op
    operands = phrases.op_with_inputs(op) if op else ""
    received = ", ".join(map(str, custom.received))
    place, count = failure.place, len(custom.received)
    advice = (
        f"Mend that line. The backward received {received}, and has to return the gradients below."
    )
    origin: list[Evidence] = []
    # Its parameters did not fit the gradients, so it was never entered.
    if custom.definition and not any(_is_in(frame, custom.definition) for frame in failure.stack):
        place = custom.definition
    if place is custom.definition and has_other_parameters(failure.message):
        advice = (
            f"Give it `ctx` and then {count} parameter{'s' * (count != 1)}: a gradient for each "
            "result of `forward`, even one that is not of floats."
        )
    elif _lacks_autocast(failure):
        advice = (
            "Its `forward` ran under autocast, and this did not. Put `torch.amp.custom_fwd` on "
            "the one and `custom_bwd` on the other, each with a `device_type` and under "
            "`@staticmethod`."
        )
    elif found := _left_as_a_tuple(failure) or _saved_twice(failure):
        origin, advice = [found[0]], found[1]
    return Finding(
        KIND,
        f"{custom.function}.backward raised {failure.error_type}: {phrases.error_summary(failure)}",
        evidence=(
            phrases.forward_evidence(failure.node),
            *origin,
            Evidence("raised", place, operands, not origin, op.id if op else None),
            *phrases.backward_evidence(failure),
        ),
        node=failure.node,
        fix=Fix(advice, origin[0].place if origin else place),
        table=_expectations(custom),
    )


def _lacks_autocast(failure: Failure) -> bool:
    op, apply = failure.op, failure.node.op if failure.node else None
    if not (op and apply and apply.autocast) or op.autocast:
        return False
    dtypes = {each.dtype for each in op.inputs if each.is_floating}
    return len(dtypes) > 1 and apply.autocast in dtypes and may_be_about_dtypes(failure.message)


def _left_as_a_tuple(failure: Failure) -> tuple[Evidence, str] | None:
    """`x = ctx.saved_tensors`, and then a use of `x` as a tensor."""
    place, raised = failure.place, expression_at(failure.place)
    if not (place and raised and "tuple" in failure.message):
        return None
    for node in own_nodes(scope_around(place, raised)):
        if not (isinstance(node, ast.Assign) and last_name(node.value) == "saved_tensors"):
            continue
        name = ast.unparse(node.targets[0])
        uses = (parent_of(place, mention) for mention in mentions_of(raised, name))
        if any(not isinstance(use, ast.Subscript | ast.Starred) for use in uses):
            return (
                Evidence("read", place_of(place, node), "gives a tuple", is_cause=True),
                f"Unpack it, with a name for each saved tensor: for one, `({name},) = ...`.",
            )
    return None


def _saved_twice(failure: Failure) -> tuple[Evidence, str] | None:
    apply = failure.node.op if failure.node else None
    place, raised = apply.definition if apply else None, failure.place
    forward = function_at(place) if place else None
    if not (place and forward and raised and "saved_tensors" in raised.source):
        return None
    # Calls in the branches of an `if` are not both made.
    calls = [each for each in forward.body if callee_of(getattr(each, "value", None)) == _SAVE]
    if len(calls) < 2:
        return None
    return (
        Evidence("saved", place_of(place, calls[-1]), "replaces what was saved before", True),
        f"Give all the tensors to one call of `{_SAVE}`.",
    )


def _is_in(frame: Place, definition: Place) -> bool:
    return (frame.file, frame.function) == (definition.file, definition.function)


def _rejected(failure: Failure, custom: CustomBackward, returned: tuple[Value, ...]) -> Finding:
    assert failure.node is not None
    gradients = list(_compare(custom.expected, returned))
    wrong = [each for each in gradients if each.problem]
    count, wanted, rewrite = len(returned), len(custom.expected), None
    if count < wanted or any(each.problem == "extra" for each in wrong):
        what = f"{count} gradient{'s' * (count != 1)} for {wanted} input{'s' * (wanted != 1)}"
        names = ", ".join(want.name for want in custom.expected)
        advice = f"Return one value per input, in order ({names}), with None where none is needed."
        if all(each.problem == "missing" for each in wrong):
            rewrite = _with_nones(custom, count)
    elif wrong:
        what = (
            f"{wrong[0].returned} for `{wrong[0].input}`, but autograd expects {wrong[0].expected}"
        )
        advice = " ".join(f"Return {each.expected} for `{each.input}`." for each in wrong)
    else:
        what = f"gradients that autograd rejects: {phrases.error_summary(failure)}"
        advice = "Return gradients like the inputs in shape, dtype, device and layout."

    line = custom.returned_at or custom.definition
    outer = failure.backward.stack if failure.backward else ()
    place = principal_place((*outer, line)) if line else None
    rows = tuple((*each[:3], each.problem or "ok") for each in gradients)
    unsure = ("Which of its `return` statements ran was not recorded.",)
    return Finding(
        KIND,
        f"{custom.function}.backward returned {what}",
        evidence=(
            phrases.forward_evidence(failure.node),
            Evidence("returned", place, is_cause=True),
            *phrases.backward_evidence(failure),
        ),
        node=failure.node,
        fix=Fix(advice, line, rewrite),
        notes=() if custom.returned_at else unsure,
        # A row has no column for the layout, and so would call such a gradient right.
        table=Table(("input", "expected", "returned", ""), rows) if wrong else None,
        certain=custom.returned_at is not None,
    )


def _with_nones(custom: CustomBackward, count: int) -> Rewrite | None:
    """Add the missing values to the only `return`, if none of their inputs needs a gradient."""
    place, missing = custom.returned_at, custom.expected[count:]
    if place is None or any(want.tensor for want in missing):
        return None
    returns = (node for node in nodes_in(place) if isinstance(node, ast.Return))
    statement = next((node for node in returns if node.lineno == place.line), None)
    if statement is None or statement.value is None:
        return None
    if sum(isinstance(node, ast.Return) for node in own_nodes(scope_around(place, statement))) > 1:
        return None
    values = statement.value.elts if isinstance(statement.value, ast.Tuple) else [statement.value]
    if len(values) != count or any(isinstance(each, ast.Starred) for each in values):
        return None
    # Adding to the last value would put the new ones inside any brackets of its own.
    texts = [rewrites.text_of(place, each) for each in values] + ["None"] * len(missing)
    if any("\n" in text for text in texts):
        return None
    return rewrites.replacing(place, statement, f"return {', '.join(texts)}")


def _compare(
    expected: tuple[ExpectedGradient, ...], returned: tuple[Value, ...]
) -> Iterator[_Returned]:
    for index, (want, got) in enumerate(zip_longest(expected, returned)):
        if want is None:
            # Autograd allows surplus Nones.
            problem = "" if got is None else "extra"
            yield _Returned("(none)", _ABSENT, naming.value_text(got), problem)
        elif index >= len(returned):
            yield _Returned(want.name, _wanted(want), _ABSENT, "missing")
        else:
            yield _Returned(want.name, _wanted(want), naming.value_text(got), _problem(want, got))


def _wanted(want: ExpectedGradient) -> str:
    if want.tensor is not None:
        return str(want.tensor)
    return "None (not a tensor)" if want.is_tensor is False else "None (needs no gradient)"


def _problem(want: ExpectedGradient, got: Value) -> str:
    if got is None:
        return ""
    if want.is_tensor is False:
        return "must be None"
    if not isinstance(got, TensorState):
        return "not a tensor"
    if want.tensor is None:
        return ""
    # Autograd itself sums away the dimensions that broadcasting would have added.
    if not op_facts.broadcasts_to(want.tensor.shape or (), got.shape or ()):
        return "wrong shape"
    if got.device != want.tensor.device and got.shape != ():
        return "wrong device"
    if _is_complex(got.dtype) != _is_complex(want.tensor.dtype):
        return "wrong dtype"
    return ""


def _is_complex(dtype: str) -> bool:
    """Autograd casts between precisions, but not between real and complex."""
    return dtype.startswith("complex")
