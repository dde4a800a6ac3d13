"""Seeded programs that write through `.data`. A routine step has to agree with the full level."""

import random
import runpy

import pytest
from support import findings_of

VIEWS = ["{}", "{}.t()", "{}[:2]", "{}[2:]", "{}[:, 0]", "{}[1].expand(4, 4)"]
USES = [
    "(x[0] * {}).sum()",
    "({} @ x).sum()",
    "(x[0] + {}).sum()",
    "F.linear(x[None], {}).sum()",
    "({} + x[0]).relu().sum()",
    "{}.sin().sum()",
]
WRITES = [
    "{view}.mul_(2)",
    "{view}.mul_(0.5)",
    "{view}.clamp_(-99, 99)",
    "{view}.neg_()",
    "{name}.data.copy_({name}_before)",
    "{name}.data = {name}.data * 2",
    "{name}.data = {name}_before.clone()",
]
START = """import torch, torch.nn.functional as F
torch.manual_seed(0)
x, w = torch.randn(2, 4, 4).unbind()
x, w, c = x.clone().requires_grad_(), w.clone().requires_grad_(), torch.randn(4, 4)
h = (x * 2).relu()
w_before, c_before, h_before = w.detach().clone(), c.clone(), h.detach().clone()
loss = x.sum()
"""


def program_text(seed):
    chooser, lines = random.Random(seed), []
    for _ in range(chooser.randint(4, 12)):
        name, view = chooser.choice("wch"), chooser.choice(VIEWS)
        if chooser.random() < 0.5:
            lines.append(f"loss = loss + {chooser.choice(USES).format(view.format(name))}")
        else:
            target = chooser.choice(VIEWS[:-1]).format(f"{name}.data")
            lines.append(chooser.choice(WRITES).format(name=name, view=target))
    return START + "\n".join([*lines, "loss.backward()\n"])


def causes(path, level):
    findings = findings_of(lambda: runpy.run_path(str(path)), level)
    return {each.cause and each.cause.line for each in findings if each.kind == "silent-mutation"}


@pytest.mark.parametrize("first", range(0, 200, 50))
def test_both_levels_name_the_same_lines(first, tmp_path, routine):
    found = 0
    for seed in range(first, first + 50):
        path = tmp_path / f"seed_{seed}.py"
        path.write_text(program_text(seed))
        expected = causes(path, "full")
        assert causes(path, "light") == expected, path.read_text()
        found += bool(expected)
    assert 5 < found < 45
