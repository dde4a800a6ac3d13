"""How to say a write without writing."""

from __future__ import annotations

import ast

from workbench.record import history
from workbench.record.events import Op, Recording
from workbench.record.findings import Fix, Rewrite
from workbench.record.syntax import expression_at
from workbench.rules.support import rewrites

# Their names without the underscore are not the same op, or do not exist.
_NO_PLAIN_TWIN = frozenset(
    {"copy_", "fill_", "zero_", "normal_", "uniform_", "random_", "exponential_", "set_", "resize_"}
    | {"fill_diagonal_", "bernoulli_", "apply_", "map_"}
)


def out_of_place(recording: Recording, op: Op) -> Fix | None:
    """A fix whose message is one clause, to be finished by the caller."""
    innermost = op.stack[-1] if op.stack else None
    if innermost is None:
        return None
    if op.argument("inplace") is True:
        fix = _without_inplace_flag(op)
        return Fix(
            fix.message, fix.place, _if_safe(recording, op, rewrites.without_inplace(fix.place))
        )
    if innermost.package == "torch":
        return None
    where = "" if innermost.is_user else f" at {innermost}"
    place = op.place if innermost.is_user else innermost
    node = expression_at(innermost)
    rewrite = _if_safe(recording, op, rewrites.not_in_place(innermost, op.name))
    if isinstance(node, ast.AugAssign) and not isinstance(node.target, ast.Subscript):
        rewritten = ast.unparse(ast.BinOp(node.target, node.op, node.value))
        return Fix(f"write `{ast.unparse(node.target)} = {rewritten}`{where}", place, rewrite)
    if op.name == "__setitem__" or isinstance(node, ast.AugAssign):
        return Fix(
            f"build a new tensor{where} instead of assigning into this one (collect the parts "
            "for `torch.stack` or `torch.cat`, use `torch.where`, or `.clone()` it first)",
            place,
        )
    if op.argument("out") is not None:
        return Fix(f"drop `out=`{where} and use the result", place)
    if op.name.endswith("_") and not op.name.endswith("__") and op.name not in _NO_PLAIN_TWIN:
        return Fix(
            f"call `{op.name[:-1]}` instead of `{op.name}`{where} and use its result",
            place,
            rewrite,
        )
    return None


def _if_safe(recording: Recording, op: Op, rewrite: Rewrite | None) -> Rewrite | None:
    """Not if the program counts on the write showing through another alias."""
    for target in op.inputs[:1] if rewrite else ():
        if (
            history.viewed_input(made)
            if (made := history.producer(recording, target, op.id))
            else None
        ):
            return None
        for step in history.sightings(recording, target.storage, op.id + 1):
            alias = history.producer(recording, step.tensor, step.op.id)
            if not step.tensor.is_same_tensor(target) and (alias is None or alias.op.id < op.id):
                return None
    return rewrite


def _without_inplace_flag(op: Op) -> Fix:
    module = op.module
    if module is None or op.stack[-1].package != "torch":
        return Fix("pass `inplace=False`", op.place)
    built = module.built
    if (
        built is not None
        and built.is_user
        and (not built.library or built.library.package == "torch")
    ):
        return Fix(f"build {module} with `inplace=False` at {built}", built)
    return Fix(f"set `inplace = False` on {module}", built or op.place)


def sentence(clause: str) -> str:
    return f"{clause[0].upper()}{clause[1:]}."
