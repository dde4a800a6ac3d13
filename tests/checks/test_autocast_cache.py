"""A forward pass under `no_grad`, and then one that trains, inside the same `autocast` block."""

import pytest
import torch
from support import evidence, finding_of, findings_of
from torch import nn

import workbench

X = torch.randn(8, 4)


class Net(nn.Module):
    def __init__(self, tail):
        super().__init__()
        self.first, self.tail, self.last = nn.Linear(4, 4), tail, nn.Linear(4, 2)

    def forward(self, x):
        hidden = self.first(x)
        hidden = self.tail(hidden)
        return self.last(hidden)


def self_train(model, start=0, between=lambda: None, **options):
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    for step in range(start + 12):
        optimizer.zero_grad()
        with torch.autocast(X.device.type, torch.bfloat16, **options):
            if step >= start:
                with torch.no_grad():  # @off
                    model(X)
                between()
            loss = model(X).float().square().mean()
        loss.backward()
        optimizer.step()


def _loses_the_graph():
    layer = nn.Linear(4, 4)
    with torch.autocast(X.device.type, torch.bfloat16):
        torch.no_grad()(layer)(X)
        return not layer(X).requires_grad


LOSES_THE_GRAPH = _loses_the_graph()


def assert_explained(finding):
    assert finding.kind == "detached-graph" and finding.certain
    assert "autocast keeps" in evidence(finding, "cut").detail
    assert "@off" in evidence(finding, "off").place.source and "@off" in finding.fix.place.source
    assert "clear_autocast_cache" in finding.fix.message and finding.fix.rewrite is None


@pytest.mark.skipif(not LOSES_THE_GRAPH, reason="this torch keeps the cast's graph")
@pytest.mark.parametrize("start", [0, 20])
def test_a_loss_that_is_left_with_no_graph(start, level):
    with pytest.raises(RuntimeError), workbench.trace(level) as trace:
        self_train(Net(nn.Tanh()), start)
    (finding,) = trace.findings
    assert_explained(finding)


@pytest.mark.parametrize("start", [0, 20])
def test_a_norm_layer_hides_it(start, level):
    with workbench.trace(level) as trace:
        self_train(model := Net(nn.LayerNorm(4)), start)
    assert (model.first.weight.grad is None) == LOSES_THE_GRAPH == bool(trace.findings)
    for finding in trace.findings:
        assert_explained(finding)
        assert len(finding.parameters) == 4
        assert trace.why(model.last.weight).verdict == "detached"


@pytest.mark.parametrize(
    "repair", [{"between": torch.clear_autocast_cache}, {"cache_enabled": False}]
)
def test_both_pieces_of_advice_end_it(repair, level):
    model = Net(nn.LayerNorm(4))
    assert findings_of(lambda: self_train(model, **repair), level) == []
    assert all(each.grad is not None for each in model.parameters())


def test_an_activation_that_was_first_used_without_gradients_is_no_cut(level):
    def program():
        model = Net(nn.Identity())
        for _ in range(3):
            with torch.autocast(X.device.type, torch.bfloat16):
                hidden = model.first(X).float()
                with torch.no_grad():
                    hidden @ X.T
                scores = hidden @ X.T
            scores.detach().sum().backward()  # @cause

    finding = finding_of(program, level)
    assert "@cause" in finding.cause.source and finding.certain


def test_another_cut_in_such_a_block_is_not_taken_for_it(level):
    def program():
        model = Net(lambda hidden: hidden.detach())  # @cause
        self_train(model, between=torch.clear_autocast_cache)

    (finding,) = findings_of(program, level)
    assert "@cause" in finding.cause.source
