"""What the Node, Mutation, Layout and Gradients panels are told."""

import json
import xml.etree.ElementTree as ET

import plotly.graph_objects as go
import psutil
import pytest
import torch
from support import explorer_of, train
from torch import nn
from torch.utils.checkpoint import checkpoint

from workbench.views.panels.still import still_html
from workbench.views.render import graphviz_process


def write_through_a_view():
    weight = torch.ones(3, 4, requires_grad=True)
    scores = weight.sigmoid()
    loss = scores.sum()
    column = scores.detach()[:, 1]
    column += 1
    loss.backward()


def first_node(explorer):
    return explorer.answer(["node", explorer.answer(["start"])["event"]])


def node_named(explorer, name):
    event = next(key for key, node in explorer.scene.nodes.items() if node.name == name)
    return explorer.answer(["node", event])


def selected_row(node):
    return node["rows"][node["row"]]


def fields(row, names):
    return tuple(row[name] for name in names.split())


def test_it_opens_on_the_broken_node_and_its_stale_tensor(level):
    explorer = explorer_of(write_through_a_view, level)
    node = first_node(explorer)
    assert node["title"] == "SigmoidBackward0"
    row = selected_row(node)
    assert fields(row, "role name shape strides") == ("saved", "scores", "[3, 4]", "(4, 1)")
    assert fields(row, "dtype device bytes") == ("float32", "cpu", "48 B")
    assert fields(row, "version now staleness") == (0, 1, "stale")
    assert [other["storage"] == row["storage"] for other in node["rows"][:3]] == [False, True, True]

    stack = explorer.answer(node["stack"])
    frame = stack["frames"][stack["frame"]]
    assert frame["lines"][2] == [frame["line"], "    scores = ", "weight.sigmoid()", ""]


def test_a_write_after_backward_is_not_called_stale_and_one_before_it_is():
    def program():
        x = torch.ones(2, requires_grad=True)
        used, unused = x.exp(), x.tanh()
        used.sum().backward()
        used.detach().add_(1), unused.detach().add_(1)
        spared = x.sqrt()
        spared.data.add_(1)

    explorer = explorer_of(program)
    verdicts = [
        fields(node_named(explorer, name)["rows"][1], "now staleness")
        for name in ("ExpBackward0", "TanhBackward0", "SqrtBackward0")
    ]
    assert verdicts == [(1, "changed after backward"), (1, "stale"), (0, "")]


def test_the_light_level_says_what_it_did_not_read(routine):
    node = first_node(
        explorer_of(lambda: torch.ones(2, requires_grad=True).exp().sum().backward(), "light")
    )
    assert "saved tensors and gradients were not read" in node["notes"][0]


def test_stepping_follows_the_order_that_the_engine_took(level):
    ran = []

    def program():
        x = torch.ones(2, requires_grad=True)
        parts = [x.sin(), x.cos(), x.tanh(), x.exp()]
        parts += [parts[0] * parts[2]]
        parts += [parts[4] + parts[1]]
        parts += [parts[5].sum()]
        for node in (part.grad_fn for part in parts):
            name = node.name()
            node.register_prehook(lambda _, name=name: ran.append(name))
        parts[-1].backward()

    explorer = explorer_of(program, level)
    node, visited = first_node(explorer), []
    while node:
        visited.append(node["title"])
        node = node["backward"][1] and explorer.answer(["node", node["backward"][1]])
    assert visited == ran
    assert (
        explorer.answer(["node", node_named(explorer, "SinBackward0")["forward"][1]])["title"]
        == "CosBackward0"
    )


def test_the_life_of_the_storage(level):
    explorer = explorer_of(write_through_a_view, level)
    life = explorer.answer(selected_row(first_node(explorer))["life"])
    assert [fields(each, "kind alias versions is_fault") for each in life["happenings"]] == [
        ("made", "scores", "v0", False),
        ("saved", "scores", "v0", False),
        ("read", "scores", "v0", False),
        ("viewed", "scores.detach()", "v0", False),
        ("viewed", "column", "v0", False),
        ("written", "column", "v0\N{RIGHTWARDS ARROW}v1", True),
        ("needed", "scores", "v0, found v1", True),
    ]
    assert life["happenings"][5]["source"] == "column += 1"
    assert [tick.strip() for tick in go.Figure(life["figure"]).layout.yaxis.ticktext] == [
        "scores",
        "scores.detach()",
        "column",
    ]


def test_a_long_life_is_counted_up_or_cut_down_and_says_so():
    def program():
        weight, state = torch.ones(2, requires_grad=True), torch.ones(2)
        total = 0
        for _ in range(300):
            total = total + weight.sin()
            state += 1
        (total + state).sum().backward()

    explorer = explorer_of(program)
    life = explorer.answer(node_named(explorer, "SinBackward0")["rows"][0]["life"])
    assert [fields(each, "kind count") for each in life["happenings"]] == [
        ("made", 1),
        ("saved", 300),
        ("needed", 300),
    ]
    last_add = explorer.answer(["node", first_node(explorer)["forward"][0]])
    life = explorer.answer(last_add["rows"][1]["life"])
    assert len(life["happenings"]) == 60
    assert life["happenings"][0]["kind"] == "made"
    assert "part of a life of 302 calls" in life["notes"][0]


def test_a_failed_view_opens_on_its_chain_and_cells(level):
    def program():
        grid = torch.ones(2, 3)
        turned = grid.t()
        doubled = turned * 2
        doubled.view(6)

    explorer = explorer_of(program, level)
    assert explorer.answer(["start"])["tab"] == "layout"
    chain = explorer.answer(selected_row(first_node(explorer))["layouts"])
    assert [fields(step, "name shape strides memory is_cause") for step in chain["steps"]] == [
        ("ones", "[2, 3]", "(3, 1)", "new", False),
        ("t", "[3, 2]", "(1, 3)", "same", True),
        ("mul", "[3, 2]", "(1, 3)", "new", False),
    ]
    assert "step is +3 cells" in chain["explanation"] and "it is -2" in chain["explanation"]
    picture = ET.fromstring(explorer.answer(chain["steps"][chain["step"]]["cells"])["svg"])
    numbers = "".join(text.text for text in picture.iterfind(".//*[@class='wb-number']"))
    assert numbers == "012345" + "031425" + "0314"


def test_gradients_by_module_and_step():
    norms = []

    def program():
        model = nn.Sequential(nn.Linear(2, 2), nn.ReLU(), nn.Linear(2, 1))
        model[1].spare = nn.Linear(1, 1)
        nn.init.ones_(model[0].bias)
        for scale in (1, 0, torch.inf):
            model.zero_grad()
            (model(torch.ones(2)).sum() * scale).backward()
            norms.append(torch.cat([p.grad.flatten() for p in model[0].parameters()]).norm().item())
        return model

    explorer = explorer_of(program)
    answer = explorer.answer(["gradients"])
    assert [(row["name"], row["verdicts"]) for row in answer["rows"]] == [
        ("0", ["nonfinite"]),
        ("1.spare", ["unused"]),
        ("2", ["nonfinite"]),
    ]
    heat, first, _latest, *flags = go.Figure(answer["figures"]["gradient norm"]).data
    assert 10 ** heat.z[0][0] == 10 ** first.x[0] == pytest.approx(norms[0], rel=0.01)
    assert {flag.name: flag.x for flag in flags} == {"not finite": (2, 2), "zero": (1, 1)}
    assert explorer.answer(["node", answer["rows"][0]["event"]])["module"].startswith("layer 0 ")


def test_the_light_level_has_gradient_norms_in_every_step(routine):
    def program():
        layer = nn.Linear(1, 1)
        train(lambda: layer(torch.ones(1)).sum(), layer.parameters())

    answer = explorer_of(program, "light").answer(["gradients"])
    assert [row["verdicts"] for row in answer["rows"]] == [["learning"]]
    assert "gradient norm" in answer["figures"]


def unusual_tensors():
    x = torch.ones(2, 2, requires_grad=True)
    sparse = torch.sparse.mm(x.to_sparse(), x)
    nested = torch.nested.as_nested_tensor([x[0], x[1, :1]], layout=torch.jagged).values()
    packed = checkpoint(torch.sin, x, use_reentrant=False)
    pooled = nn.functional.max_pool1d(x, 2)
    batched = torch.vmap(torch.exp)(x)
    with torch.inference_mode():
        frozen = torch.ones(2)
    torch.ones(2, device="meta", requires_grad=True).exp()
    parts = [sparse, nested, packed, pooled, batched, x[:0], x + frozen, *x.repeat(9, 1).unbind()]
    torch.stack([part.sum() for part in parts]).sum().backward()


def test_every_question_about_unusual_tensors_has_an_answer(level):
    explorer = explorer_of(unusual_tensors, level)
    for event in [*explorer.scene.nodes, *explorer.scene.recording.ops]:
        node = explorer.answer(["node", explorer.scene.event_of(event)])
        for row in node["rows"]:
            for question in filter(None, (row.get("life"), row.get("layouts"))):
                answer = json.loads(json.dumps(explorer.answer(question), allow_nan=False))
                for cells in filter(None, (step["cells"] for step in answer.get("steps", ()))):
                    assert ET.fromstring(explorer.answer(cells)["svg"]).get("viewBox")


@pytest.fixture
def no_dot(monkeypatch):
    monkeypatch.setenv("PATH", "")
    graphviz_process.run_graphviz.cache_clear()


def test_with_no_dot_program_the_graph_still_draws(no_dot):
    assert "SigmoidBackward0" in explorer_of(write_through_a_view).answer(["graph", 0])["svg"]


def test_with_no_graphviz_at_all_one_line_says_so_and_the_rest_works(no_dot, monkeypatch):
    monkeypatch.setitem(graphviz_process.sys.modules, "pygraphviz", None)
    explorer = explorer_of(write_through_a_view)
    assert "pip install pygraphviz" in explorer.answer(["graph", 0])["problem"]
    assert "pip install pygraphviz" in still_html(explorer)
    assert first_node(explorer)["title"] == "SigmoidBackward0"


def test_a_broken_dot_program_is_not_used(no_dot, monkeypatch, tmp_path):
    (tmp_path / "dot").write_text("#!/bin/sh\nexit 1\n")
    (tmp_path / "dot").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    assert "svg" in explorer_of(write_through_a_view).answer(["graph", 0])


def test_a_slow_layout_is_stopped(no_dot, monkeypatch):
    monkeypatch.setattr(graphviz_process, "_DRAWING", "import time; time.sleep(60)")
    monkeypatch.setattr(graphviz_process, "TIME_LIMIT", 0.1)
    assert "within 0.1 s" in explorer_of(write_through_a_view).answer(["graph", 0])["problem"]


def test_one_process_draws_many_graphs_and_another_follows_one_that_died(no_dot, monkeypatch):
    drawing = "import os; int(source); drawn = b'%d' % os.getpid()"
    monkeypatch.setattr(graphviz_process, "_DRAWING", drawing)
    with graphviz_process.one_process():
        first = graphviz_process.run_graphviz("1", "svg")
        assert graphviz_process.run_graphviz("2", "svg") == first
        with pytest.raises(graphviz_process.NoLayout, match="invalid literal"):
            graphviz_process.run_graphviz("no number", "svg")
        second = graphviz_process.run_graphviz("3", "svg")
        assert second != first and psutil.pid_exists(int(second))
    assert not any(map(psutil.pid_exists, (int(first), int(second))))


def test_a_layout_that_fails_is_reported_in_one_line(no_dot, monkeypatch):
    monkeypatch.setattr(graphviz_process, "_DRAWING", "raise ValueError('no room')")
    answer = explorer_of(write_through_a_view).answer(["graph", 0])
    assert answer["problem"] == "Graphviz failed: ValueError: no room"
