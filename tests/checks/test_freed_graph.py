import contextlib

import pytest
import torch
from checks.programs import HEAD, Runner, applied
from support import assert_located, collected, finding_of, leaf

KIND = "freed-graph"
RETAIN, retain = collected()
HIDES, hides = collected()


@retain
def two_losses():
    h = leaf().tanh()  # @node
    first, second = (h * leaf()).sum(), (h * leaf()).exp().sum()
    first.backward()  # @cause
    second.backward()


class Exp(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x.exp()

    @staticmethod
    def backward(ctx, grad):
        return grad * ctx.saved_tensors[0].exp()


@retain
def a_custom_node():
    y = Exp.apply(leaf())  # @node
    first, second = y.sum(), y.mean()
    first.backward()  # @cause
    second.backward()


@retain
def one_row_at_a_time():
    x = leaf()
    y = x.exp()  # @node
    for seed in torch.eye(4):
        torch.autograd.grad(y, x, seed)  # @cause


@retain
def a_second_loss_built_later():
    fake = leaf().tanh()  # @node
    fake.sum().backward()
    score = fake * leaf()  # @cause
    score.sum().backward()


@hides
def a_running_total():
    w, total = leaf(), 0
    for _ in range(2):
        loss = w.exp().sum()  # @node
        total = total + loss  # @cause
        total.backward()


@hides
def a_carried_state():
    w, h = leaf(), torch.ones(4)
    optimizer = torch.optim.SGD([w])
    for _ in range(2):
        h = h * w  # @cause
        h = h.tanh()  # @node
        h.sum().backward()
        optimizer.step()


@hides
def computed_before_the_loop():
    w = leaf()
    optimizer, scale = torch.optim.SGD([w]), w.exp()  # @node
    for _ in range(2):
        loss = (scale * 2).sum()  # @cause
        loss.backward()
        optimizer.step()


@pytest.mark.parametrize("program", RETAIN)
def test_where_retain_graph_is_the_fix(program, level):
    finding = finding_of(program, level)
    assert_located(finding, KIND, node=True)
    assert "true fix" in finding.notes[0]
    assert "retain_graph=True" in finding.fix.rewrite.after


@pytest.mark.parametrize("program", HIDES)
def test_where_it_would_hide_the_bug(program, level):
    finding = finding_of(program, level)
    assert_located(finding, KIND, node=True)
    assert "only hide" in finding.notes[0]
    assert ("computed once" in finding.fix.message) == (program is computed_before_the_loop)


def test_the_same_loss_twice_is_not_told_to_double_its_gradient(level):
    def program():
        loss = leaf().exp().sum()  # @node
        loss.backward()  # @cause
        loss.backward()

    finding = finding_of(program, level)
    assert_located(finding, KIND, node=True)
    assert finding.fix.rewrite is None and "retain_graph" not in finding.fix.message


def test_after_a_pass_that_failed(level):
    def program():
        y = leaf().exp()
        loss = y.sin().sum()
        y.register_hook(lambda _: 1 / 0)
        with contextlib.suppress(ZeroDivisionError):
            loss.backward()  # @cause
        loss.backward()

    finding = finding_of(program, level)
    assert_located(finding, KIND)
    assert finding.fix.message == "Run the forward pass again."


def test_freed_before_tracing(level):
    loss = leaf().exp().sum()
    loss.backward()
    finding = finding_of(loss.backward, level)
    assert (finding.kind, finding.cause, finding.certain) == (KIND, None, False)


@pytest.mark.parametrize(
    "row",
    [
        "rows.append(torch.autograd.grad(y[i], x)[0])",
        "rows.append(torch.autograd.grad((y * torch.eye(2)[i]).sum(), x)[0])",
        "y[i].backward()\n    rows.append(x.grad)\n    x.grad = None",
    ],
)
def test_the_rows_of_a_jacobian_are_told_to_retain_the_graph(row, level, tmp_path):
    program = (
        f"{HEAD}net, x = nn.Sequential(nn.Linear(3, 2), nn.Tanh()), torch.ones(3)\n"
        f"x.requires_grad_()\ny, rows = net(x), []\nfor i in range(2):\n    {row}\n"
        "result = torch.stack(rows), torch.func.jacrev(net)(x)"
    )
    runner = Runner(tmp_path)
    (finding,) = runner.findings(program, level)
    torch.testing.assert_close(*runner.result(applied(program, finding.fix.rewrite)))
