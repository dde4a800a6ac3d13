"""Which run the panels show, and what a saved notebook keeps of it."""

import base64
import gzip
import json
import re
import warnings
from dataclasses import replace

import pytest
import torch
from support import explorer_of
from torch import nn

import workbench
from workbench.analysis.syntax import parsed, quietly
from workbench.record.stored import Diagnosis
from workbench.store.privacy import scrubbed_json
from workbench.views.panels.explorer import Explorer
from workbench.views.panels.kept import kept_html


def fit(model, steps):
    optimizer = torch.optim.Adam(model.parameters())
    for _ in range(steps):
        optimizer.zero_grad()
        model(torch.ones(2, 4)).sum().backward()
        optimizer.step()
    return model


def verdicts(answer):
    return {row["name"].rpartition(".")[2]: row["verdicts"] for row in answer["rows"]}


def test_a_rebuilt_model_is_a_run_of_its_own(level):
    def program():
        dead = nn.Sequential(nn.Linear(4, 4), nn.ReLU(), nn.Linear(4, 1))
        nn.init.constant_(dead[0].bias, -100)
        fit(dead, 3)
        broken = nn.Sequential(nn.Linear(4, 2), nn.Linear(2, 2), nn.Tanh())
        with pytest.raises(RuntimeError):
            broken(torch.ones(4)).add_(1).sum().backward()
        dead(torch.ones(4))
        return dead, broken, fit(nn.Sequential(nn.Linear(4, 1)), 4)

    with workbench.trace(level) as trace:
        kept = program()  # noqa: F841
    explorer = Explorer(trace._tracing.recording())
    start = explorer.answer(["start"])
    labels = [entry["label"].partition(", ")[2] for entry in start["runs"]]
    assert labels == ["Sequential, steps 1 to 4", "Sequential, steps 1 to 3"]
    assert verdicts(explorer.answer(["gradients"])) == {"0": ["learning"]}
    assert verdicts(explorer.answer(["gradients", 0]))["0"] == ["zero"]
    assert explorer.answer(["node", start["event"]])["when"].endswith("Sequential, step 4")
    first = explorer.answer(["node", explorer.graphs[0].ends[0]])
    assert first["when"].endswith("step 1 (an earlier run)")
    for run, last in enumerate((3, 4)) if level == "full" else ():
        hovers = explorer.answer(["memory", 0, run])["figure"]["data"][-2]["hovertext"]
        steps = {int(re.search(r"step (\d+)", each)[1]) for each in hovers if "backward" in each}
        assert steps == set(range(1, last + 1))


def test_models_that_take_turns_are_one_run():
    def program():
        models = nn.Linear(4, 1), nn.Sequential(nn.Linear(4, 1))
        for model in models * 3:
            model(torch.ones(4)).sum().backward()
        return models

    (run,) = explorer_of(program).answer(["start"])["runs"]
    assert "Linear and Sequential" in run["label"]


def test_memory_has_each_modules_parameters_and_state_and_says_what_backward_released():
    x = torch.ones(2, 4)
    explorer = explorer_of(lambda: fit(nn.Sequential(nn.Linear(4, 8), nn.Linear(8, 1)), 2))
    tables = {each["title"]: each for each in explorer.answer(["memory", 0])["tables"]}
    by_module = {row["cells"][-1]: row["cells"][-3:-1] for row in tables["By module"]["rows"]}
    # Adam keeps two moments of each parameter, and a count of 4 bytes.
    assert by_module["layer 0 (Linear)"] == ["160 B", "328 B"]
    assert by_module["Sequential"] == ["196 B", "408 B"]
    alive = [row["cells"] for row in tables["Alive at the peak"]["rows"]]
    states = {cells[2] for cells in alive if cells[1] == "optimizer state"}
    assert all(name.startswith("state of ") for name in states) and len(states) == 4

    explorer = explorer_of(lambda: nn.Linear(4, 1)(x).sum().backward())
    event = next(key for key, n in explorer.scene.nodes.items() if n.name == "AddmmBackward0")
    assert "released in backward at" in explorer.answer(["share", event])["text"]


def test_a_ledger_that_began_after_the_last_step_is_not_called_a_step():
    with workbench.trace("full") as trace:
        model = fit(nn.Linear(4, 1), 2)
        model(torch.ones(4))
    recording = trace._tracing.recording()
    later = replace(recording, memory=recording.memory.since(recording.ops[max(recording.ops)].id))
    assert " of step " in Explorer(recording).answer(["memory", 0])["title"]
    assert Explorer(later).answer(["memory", 0])["title"].endswith("B, after step 2")


def test_a_trace_is_headed_by_the_level_that_it_recorded_at():
    with workbench.trace("full") as trace:
        torch.ones(1, requires_grad=True).exp()
        trace._tracing.start("light")
    assert repr(trace).startswith("<Trace, full") and trace._tracing.stored().level == "full"


def test_a_life_has_no_call_that_torch_made_for_itself_and_cells_say_what_they_skip():
    def program():
        weight = torch.ones(4, 6, 20, requires_grad=True)
        weight.register_hook(lambda gradient: gradient)
        weight._backward_hooks = weight._backward_hooks
        weight.sum().backward()

    explorer = explorer_of(program)
    row = explorer.answer(["node", explorer.answer(["start"])["event"]])["rows"][0]
    calls = [each["what"] for each in explorer.answer(row["life"])["happenings"]]
    assert "sum" in calls and not any("_backward_hooks" in call for call in calls)
    cells = explorer.answer(explorer.answer(row["layouts"])["steps"][0]["cells"])["svg"]
    shown = re.findall(r"dimension (\d): (\d+) of (\d+)", cells)
    assert shown == [("0", "2", "4"), ("1", "3", "6"), ("2", "7", "20")]


def kept_of(explorer):
    html = kept_html(explorer, Diagnosis([explorer.scene.finding], explorer.scene.recording))
    assert len(html) < 100_000
    return json.loads(gzip.decompress(base64.b64decode(re.search('panels="(.*?)"', html)[1])))


@pytest.mark.parametrize("steps", [3, 2000])
def test_what_a_notebook_keeps_is_small_and_may_be_shared(steps):
    def program():
        w, h = torch.ones(2, 2, requires_grad=True), torch.ones(1, 2)
        for step in range(steps):
            h = torch.tanh(h @ w * len("hunter2"))  # swordfish
            if step == steps // 2:
                h += torch.tensor([0.123456, 0.654321, 0.5])[:2]
        h.sum().backward()

    kept = kept_of(explorer_of(program))
    assert "torch.tanh(h @ w" in kept["answers"]
    assert not re.search("hunter2|swordfish|123456", kept["answers"])
    answers = json.loads(kept["answers"])
    node = answers[f"node {answers['start']['event']}"]
    row = node["rows"][node["row"]]
    assert (node["title"], row["staleness"]) == ("TanhBackward0", "stale")
    life = answers[" ".join(map(str, row["life"]))]["happenings"]
    assert [each["kind"] for each in life if each["is_fault"]] == ["written", "needed"]
    assert "wb-broken" in answers[f"graph {answers['start']['graph']}"]["svg"]


def test_a_finding_late_in_training_keeps_its_verdicts():
    def program():
        model = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 1))
        optimizer = torch.optim.SGD(model[0].parameters(), 0.1)
        for _ in range(100):
            model.zero_grad()
            model(torch.ones(4)).sum().backward()
            optimizer.step()

    answers = json.loads(kept_of(explorer_of(program, "light"))["answers"])
    assert answers["start"]["tab"] == "gradients"
    assert verdicts(answers["gradients"]) == {"0": ["learning"], "1": ["unapplied"]}
    assert "SumBackward0" in answers[f"graph {answers['start']['graph']}"]["svg"]


def test_scrubbing_written_json_is_scrubbing_its_texts():
    texts = ["ann", 'a "ann" \\', "\\", '\\"ann', "\0\1\nann\ud800"]
    value = {"ann": [*texts, 1.5], "b": {"": ""}}

    def scrub(text):
        return text.replace("ann", 'u"\\')

    assert json.loads(scrubbed_json(value, scrub)) == {
        "ann": [*map(scrub, texts), 1.5],
        "b": {"": ""},
    }


def test_reading_source_leaves_the_programs_warning_filters_alone(recwarn):
    filters, before = warnings.filters, list(warnings.filters)
    with quietly():
        assert warnings.filters is filters
        warnings.warn("the program's own", stacklevel=1)
    assert parsed(r"'\d'") is not None
    assert [str(each.message) for each in recwarn] == ["the program's own"]
    assert warnings.filters == before
