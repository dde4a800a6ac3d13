import contextlib

import pytest
import torch
from checks.programs import HEAD, Runner
from support import assert_located, collected, findings_of, leaf
from torch import nn

import workbench

pytestmark = pytest.mark.filterwarnings("ignore:The .grad attribute")
KIND = "detached-graph"
BUGS, bug = collected()
CORRECT, correct = collected()


def activation():
    hidden = nn.Linear(4, 4)(torch.randn(2, 4))
    return hidden, hidden.square().sum()


@bug
def scaled_then_updated():
    w = torch.randn(4, requires_grad=True) * 0.1  # @cause
    w.sum().backward()
    w.data -= 0.1 * w.grad


@bug
def converted_on_a_later_line():
    w = leaf()
    w = w.to(torch.float64)  # @cause
    w.sum().backward()
    print(w.grad)


@bug
def converted_under_another_name():
    start = leaf()
    w = start.double()  # @cause
    w.sum().backward()
    w.grad.zero_()


@bug
def skipped_by_its_update():
    start = leaf()
    weights = [leaf(), start * 0.1]  # @cause
    (weights[0] @ weights[1]).backward()
    for w in weights:
        if w.grad is not None:
            w.data -= 0.1 * w.grad


@bug
def rebound_in_a_list():
    weights = [leaf(), leaf()]
    for _ in range(2):
        (weights[0] @ weights[1]).backward()
        weights = [w - 0.1 * w.grad for w in weights]  # @cause


@bug
def rebound_and_clamped():
    x = leaf()
    for _ in range(2):
        x.square().sum().backward()
        x = (x + 0.1 * x.grad.sign()).clamp(0, 1)  # @cause


@bug
def an_activation_printed():
    hidden, loss = activation()
    loss.backward()
    print(hidden.grad)  # @cause


@bug
def an_activation_skipped():
    hidden, loss = activation()
    loss.backward()
    gradient = hidden.grad  # @cause
    return 0 if gradient is None else gradient.norm()


@bug
def an_activation_given_to_torch():
    hidden, loss = activation()
    loss.backward()
    torch.sign(hidden.grad)  # @cause


@bug
def an_activation_that_took_the_name_of_its_input():
    x, w = torch.randn(2, 4).exp() * leaf(), leaf(4, 4)
    x = x @ w
    x.sum().backward()
    x.grad.abs()  # @cause


@bug
def rows_picked_afterwards():
    table = leaf(4, 2)
    table.sum().backward()
    print(table[[0, 1]].grad)  # @cause


@pytest.mark.parametrize("program", BUGS)
def test_the_read_is_explained(program, level):
    with contextlib.suppress(TypeError, AttributeError), workbench.trace(level) as trace:
        program()
    (finding,) = trace.findings
    assert_located(finding, KIND)


def test_an_activation_is_never_to_be_detached(level):
    def program():
        hidden = nn.Linear(4, 4)(torch.randn(2, 4)).relu()
        hidden.sum().backward()
        print(hidden.grad)  # @cause

    (finding,) = findings_of(program, level)
    assert_located(finding, KIND)
    assert "retain_grad" in finding.fix.message and "detach" not in finding.fix.message


@correct
def a_sweep_over_leaves_and_results():
    w = leaf()
    hidden = w.exp()
    hidden.sum().backward()
    norms = [each.grad.norm() for each in (hidden, w) if each.grad is not None]
    return norms, [each.grad for each in (hidden, w)]


@correct
def a_sweep_that_clears():
    x = torch.rand(4, requires_grad=True) * 2
    (x * leaf()).sum().backward()
    if x.grad is not None:
        x.grad.data.zero_()


@correct
def an_activation_known_to_have_none():
    hidden, loss = activation()
    loss.backward()
    assert hidden.grad is None


@correct
def a_library_that_probes():
    hidden, loss = activation()
    loss.backward()
    nn.utils.clip_grad_norm_([hidden], 1.0)


@pytest.mark.parametrize("program", CORRECT)
def test_a_harmless_read_draws_nothing(program, level):
    assert findings_of(program, level) == []


@pytest.mark.parametrize(
    "source",
    [
        "h.retain_grad()\nh.sum().backward()\nresult = h.grad.sum()",
        "h = h.detach().requires_grad_()\nh.sum().backward()\nresult = h.grad.sum()",
        "h.sum().backward()\nh.grad = torch.ones(4)\nresult = h.grad.sum()",
        "h.sum().backward(inputs=[h])\nresult = h.grad.sum()",
    ],
)
def test_the_advice_and_other_ways_to_a_gradient(source, level, tmp_path):
    runner, source = (
        Runner(tmp_path),
        f"{HEAD}h = torch.ones(4, requires_grad=True).exp()\n{source}",
    )
    assert runner.findings(source, level) == []
    assert runner.result(source) == 4


OWN_WEIGHT = f"""{HEAD}
class Model(nn.Linear):
    def __init__(self):
        super().__init__(4, 2)
        self.shifts = [{{}}]  # @cause

    def forward(self, x):
        return super().forward(x) + self.shifts[0]

model = Model()
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
for _ in range(20):
    optimizer.zero_grad()
    model(torch.randn(8, 4)).square().mean().backward()
    optimizer.step()
"""


@pytest.mark.parametrize(
    ("weight", "kind"),
    [
        ("nn.Parameter(torch.ones(2)).double()", KIND),
        ("nn.Parameter(torch.ones(2)).unsqueeze(0)", KIND),
        ("torch.ones(2, requires_grad=True).double()", KIND),
        ("torch.ones(2).requires_grad_() + 1", KIND),
        ("nn.Parameter(torch.ones(2)).float()", "unapplied-gradient"),
    ],
)
def test_a_constructors_dropped_leaf_is_one_finding(weight, kind, tmp_path):
    (finding,) = Runner(tmp_path).findings(OWN_WEIGHT.format(weight), "light")
    assert_located(finding, kind)
