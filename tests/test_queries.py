import copy

import pytest
import torch
from torch import nn

import workbench


def test_who_wrote_this(level):
    with workbench.trace(level) as trace:
        table = torch.zeros(3, 3)
        row = table[1]
        row += 1
        torch.mul(torch.ones(3), 2, out=table[2])
        table.sum()
    writes = trace.writes(table)
    assert [op.name for op in writes] == ["add_", "mul"]
    assert writes == trace.writes(row) == trace.writes(trace.ops[0].outputs[0])
    title, _, first, _ = repr(writes).splitlines()
    assert title == "2 writes to the memory of table, float32 [3, 3]"
    assert first.split()[:5] == ["add_", "0", "->", "1", "row"]
    assert first.endswith("row += 1")
    assert "row += 1" in writes._repr_html_()


def test_an_optimizer_is_named_as_the_writer():
    model = nn.Linear(1, 1)
    with workbench.trace() as trace:
        model(torch.ones(1)).backward()
        torch.optim.SGD(model.parameters()).step()
    assert "SGD.step, add_" in repr(trace.writes(model.weight))


def test_what_was_not_recorded_is_said():
    before = torch.zeros(2).add_(1)
    with workbench.trace() as trace:
        view = before[:1]
    assert "also had writes that were not recorded" in repr(trace.writes(before))
    assert "No recorded call made its memory" in repr(trace.origin(view))
    assert "No recorded call touched this memory" in repr(trace.writes(torch.ones(1)))


def test_where_it_came_from_and_asking_records_nothing():
    with workbench.trace() as trace:
        view = torch.ones(2, 3).exp().t()[1:]
        origin = trace.origin(view)
    assert [op.name for op in origin] == ["exp", "t", "__getitem__"]
    assert "float32 [2, 2]  (1, 3)   1" in repr(origin)
    assert len(trace.ops) == 4


@pytest.mark.parametrize("method", ["writes", "origin"])
def test_only_a_tensor_will_do(method):
    with pytest.raises(TypeError, match=r"expected a tensor.*not str"):
        getattr(workbench.trace(), method)("x")


def test_nodes_are_still_a_list_and_a_long_one_is_abridged():
    with workbench.trace() as trace:
        x = torch.ones(1, requires_grad=True)
        for _ in range(200):
            x = x.exp()  # <b>
    nodes = trace.nodes
    assert isinstance(nodes, list) and nodes == list(nodes) == copy.copy(nodes)
    assert len(repr(nodes).splitlines()) == 52
    assert "(151 more)" in repr(nodes)
    assert "# &lt;b&gt;" in nodes._repr_html_()
    assert repr(workbench.trace().nodes) == "[]"
