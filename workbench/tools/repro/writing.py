"""A program as Python."""

from __future__ import annotations

import keyword
import math
import re
from collections.abc import Iterator, Sequence
from itertools import groupby, takewhile
from typing import Any, NamedTuple

from workbench.record.ops import Op
from workbench.record.source import Place
from workbench.store.arguments import string_in
from workbench.tools.repro.functions import USUAL_IMPORTS, Definitions
from workbench.tools.repro.private import StandInStrings, shared_definitions
from workbench.tools.repro.program import Changing, Listed, Program, Statement, Summed, Variable
from workbench.tools.repro.stand_ins import stand_in
from workbench.views.render.wording import printable

_OPERATORS = {"add": "+", "sub": "-", "mul": "*", "div": "/", "matmul": "@", "pow": "**"}
_COMPARISONS = {"eq": "==", "ne": "!=", "lt": "<", "gt": ">", "le": "<=", "ge": ">="}
_GIVE_A_TUPLE = ("grad", "split", "chunk", "unbind", "tensor_split", "broadcast_tensors")
_DEVICE = re.compile(r"'?(cpu|cuda|mps|xpu|meta)(:\d+)?'?")
_MOST_UNPACKED, _LONGEST_NAME, _LEAST_RESIZED = 6, 28, 3
_INDENT = "    "


class Script(NamedTuple):
    text: str
    cause_lines: list[int]


def written(program: Program, places: Sequence[Place], whole_source: bool) -> Script:
    """`places` lie in the cells and files where a Function's helpers may be."""
    forwards = [s.op.definition for s in program.statements if s.op and s.op.definition]
    definitions = Definitions(forwards, places)
    strings = None if whole_source else StandInStrings()
    source = shared_definitions(definitions.source, strings) if strings else definitions.source
    body = list(_Writer(program, definitions.names, strings).lines())
    imports = {"import torch": None, **definitions.imports}
    if any(re.search(r"(?<![\w.])F\.", line) for line, _ in body):
        imports[USUAL_IMPORTS["F"]] = None
    if program.checkpoint:
        imports["from torch.utils.checkpoint import checkpoint"] = None
    head = "\n".join(sorted(imports, key=lambda line: (line.startswith("from"), line)))
    head += f"\n\n\n{source}\n\n\n" if source else "\n\n"
    head += "torch.manual_seed(0)\n"
    causes = (head.count("\n") + number for number, (_, is_cause) in enumerate(body, 1) if is_cause)
    return Script(head + "".join(f"{line}\n" for line, _ in body), list(causes))


def _plain(*lines: str) -> Iterator[tuple[str, bool]]:
    return ((line, False) for line in lines)


class _Writer:
    def __init__(self, program: Program, taken: set[str], strings: StandInStrings | None) -> None:
        self._program, self._strings = program, strings
        self._taken = {*taken, *USUAL_IMPORTS, *keyword.kwlist, "workbench", "FIXED", "inner", "_"}
        self._taken |= {"step", "model", "Model", "checkpoint"}
        self._parameters = program.parameters
        self._names: dict[Variable, str] = {}
        self._used = {variable for statement in program.statements for variable in statement.inputs}

    def lines(self) -> Iterator[tuple[str, bool]]:
        """Each with whether it is the cause."""
        program, transform = self._program, self._program.transform
        for variable in program.stand_ins:
            yield f"{self._name(variable)} = {stand_in(variable, program)}", False
        yield from self._statements([each for each in program.statements if each.is_setup], "")
        body = [each for each in program.statements if not each.is_setup]
        if program.checkpoint:
            names, options = self._name(program.checkpoint[0]), program.checkpoint[1]
            call = f"checkpoint(inner, {names}, {options}).sum().backward()"
        elif transform:
            names = ", ".join(map(self._name, transform.arguments))
            call = f"torch.func.{transform.name}(inner)({names or 'torch.ones(2)'})"
        else:
            yield from self._loop(body)
            return
        yield from _plain("", "", f"def inner({names or '_'}):")
        yield from self._statements(body, _INDENT)
        yield from _plain("", "", call)

    def _loop(self, body: list[Statement]) -> Iterator[tuple[str, bool]]:
        program, call = self._program, []
        if program.has_model:
            before = takewhile(lambda statement: not statement.starts_backward, body)
            forward = [statement for statement in before if statement.op]
            body = [statement for statement in body if statement not in forward]
            used = {variable for statement in body for variable in statement.inputs}
            yield from _plain("", "", "class Model(torch.nn.Module):", "    def forward(self):")
            yield from self._statements(forward, _INDENT * 2)
            results = ", ".join(self._name(v) for s in forward for v in s.made if v in used)
            weights = ", ".join(map(self._name, self._parameters))
            yield from _plain(f"{_INDENT * 2}return {results}", "", "", "model = Model()")
            yield from _plain(f"model.weights = torch.nn.ParameterList([{weights}])")
            call = [f"{results or '_'} = model()"]
        indent = _INDENT * (program.rounds > 1)
        if indent:
            yield from _plain(f"for step in range({program.rounds}):")
        yield from _plain(*(indent + line for line in call))
        yield from self._statements(body, indent)

    def _statements(self, listed: list[Statement], indent: str) -> Iterator[tuple[str, bool]]:
        for mode, statements in groupby(listed, lambda statement: statement.mode):
            if mode:
                yield f"{indent}with {mode}:", False
            for statement in statements:
                remark = f"  # {printable(statement.remark)}" * bool(statement.remark)
                line = indent + _INDENT * bool(mode) + self._statement(statement) + remark
                yield line, statement.is_cause

    def _name(self, variable: Variable, fallback: str = "x") -> str:
        if variable not in self._names:
            wish = variable.name.removeprefix("self.").removeprefix("view of ")
            if not variable.is_leaf and variable in self._parameters:
                wish = "weight"
            is_plain = re.fullmatch(r"[\w. ]+(\[\w+\])*", wish) is not None
            words = re.findall(r"\w+", wish if is_plain else fallback)
            while len(words) > 1 and len("_".join(words)) > _LONGEST_NAME:
                del words[0]
            base = re.sub(r"^(?=\d)", "layer_", "_".join(words).strip("_"))
            name = base = base if base.isidentifier() else "x"
            number = 1
            while name in self._taken:
                number += 1
                name = f"{base}_{number}"
            self._taken.add(name)
            self._names[variable] = name
        return self._names[variable]

    def _statement(self, statement: Statement) -> str:
        op, outputs = statement.op, statement.outputs
        if op is None or statement.template:
            result = next(map(self._name, statement.made), "")
            return statement.template.format(*map(self._value, statement.positional), out=result)
        call = self._call(op, statement)
        wanted = {i: each for i, each in enumerate(outputs) if each and each in self._used}
        fallback = (
            "gradient"
            if op.starts_backward
            else f"{op.name.removesuffix('.apply').strip('_')} output"
        )
        names = {index: self._name(each, fallback.lower()) for index, each in wanted.items()}
        if not names:
            return call
        if len(outputs) - len(statement.written) <= 1 and op.name not in _GIVE_A_TUPLE:
            return f"{next(iter(names.values()))} = {call}"
        if len(outputs) > _MOST_UNPACKED:
            picked = (
                f"({call}[i] for i in {list(names)})" if len(names) > 1 else f"{call}[{min(names)}]"
            )
            return f"{', '.join(names.values())} = {picked}"
        targets = ", ".join(names.get(index, "_") for index in range(len(outputs)))
        return f"({targets},) = {call}" if len(outputs) == 1 else f"{targets} = {call}"

    def _call(self, op: Op, statement: Statement) -> str:
        given = statement.positional
        words = [self._value(value, op.name) for value in given]
        words += [f"{name}={self._value(value)}" for name, value in statement.keywords]
        path = op.function or op.name
        if not path.startswith("torch.Tensor."):
            return f"{path.replace('torch.nn.functional.', 'F.')}({', '.join(words)})"
        name, _, accessor = path.removeprefix("torch.Tensor.").partition(".")
        subject, *rest = words
        if accessor:
            return f"{subject}.{name}" + "".join(f" = {value}" for value in rest)
        if name in ("__getitem__", "__setitem__"):
            index = rest[0][1:-1] if isinstance(given[1], tuple) and given[1] else rest[0]
            return f"{subject}[{index}]" + "".join(f" = {value}" for value in rest[1:])
        if len(given) == len(words) == 2:
            bare = name.strip("_")
            if (
                name.endswith("_")
                and name == f"{bare}_"
                and bare in _OPERATORS
                and not self._program.transform
            ):
                return f"{subject} {_OPERATORS[bare]}= {rest[0]}"
            if name in (bare, f"__{bare}__") and (sign := {**_OPERATORS, **_COMPARISONS}.get(bare)):
                return f"{subject} {sign} {rest[0]}"
        return f"{subject}.{name}({', '.join(rest)})"

    def _value(self, value: Any, call: str = "") -> str:
        if isinstance(value, Summed):
            return f"{self._name(value.variable)}.sum()"
        if isinstance(value, Variable):
            return self._name(value)
        if isinstance(value, Listed):
            wanted = value.variables - self._program.constants
            held = filter(wanted.__contains__, self._program.stand_ins)
            return f"[{', '.join(map(self._name, held))}]"
        if isinstance(value, Changing):
            return (
                f"[{self._value(value.first)}, {self._value(value.again)}][{self._name(value.run)}]"
            )
        if isinstance(value, tuple):
            return f"({', '.join(map(self._value, value))}{',' * (len(value) == 1)})"
        if type(value) is int and value >= _LEAST_RESIZED:
            return str(self._program.sizes.get(value, value))
        if isinstance(value, float) and not math.isfinite(value):
            return f'float("{value}")'
        if isinstance(value, str) and _DEVICE.fullmatch(value):
            return (
                repr(value.strip("'"))
                if self._program.keeps_devices
                else "torch.get_default_device()"
            )
        if self._strings and (text := string_in(value)) is not None:
            return repr(self._strings.of(text, call))
        return str(value)
