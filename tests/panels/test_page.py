"""The standalone page, and through it the front end that the widget shares."""

import contextlib
import re
from collections import OrderedDict

import pytest
import torch
from support import a_healthy_step, a_stale_result, save_ranks
from torch import nn

import workbench
from workbench.views.panels import page as page_module

pytestmark = pytest.mark.browser
HOSTILE = """<img src=x onerror=alert(1)></script><a href="//x">$a$&lt;"""


class Gate(nn.Module):
    def forward(self, x):
        opening = x.sigmoid()
        if not self.training:
            corner = opening[:1]
            corner *= 2  # </script><img src=x onerror=alert(2)>
        return x * opening


def training_run():
    model = nn.Sequential(*(nn.Sequential(*(nn.Linear(4, 4) for _ in range(5))) for _ in range(8)))
    model.add_module(HOSTILE, nn.PReLU())
    model.add_module("gate", Gate())
    model.gate.spare = nn.Linear(1, 1)
    for training in (True, True, False):
        model.train(training)(torch.ones(2, 4)).sum().backward()


def long_loop():
    w, h = torch.randn(2, 2, requires_grad=True), torch.ones(1, 2)
    for _ in range(40):
        h = torch.tanh(h @ w)
    h.sum().backward()


def write(program, path):
    with contextlib.suppress(RuntimeError), workbench.trace() as trace:
        program()
    trace.to_html(path)
    return path


@pytest.fixture(scope="module")
def failed_run(tmp_path_factory):
    return write(training_run, tmp_path_factory.mktemp("page") / "résumé 1.html")


@pytest.fixture
def visit(page):
    """Fails on any script error, dialog or request."""
    trouble = []
    page.on("pageerror", trouble.append)
    page.on("dialog", trouble.append)
    page.on("console", lambda message: message.type == "error" and trouble.append(message.text))
    page.on(
        "request", lambda r: r.url.startswith(("file:", "blob:", "data:")) or trouble.append(r.url)
    )
    yield lambda path: page.goto(path.as_uri())
    assert trouble == []


def title(page):
    return page.locator(".wb-node-title")


def search(page, words):
    page.get_by_role("combobox", name="Search").fill(words)
    page.get_by_role("listbox").wait_for()
    return page.get_by_role("listbox").get_by_role("option")


def click_point(page, selector):
    point = page.locator(selector).first
    point.scroll_into_view_if_needed()
    box = point.bounding_box()
    page.mouse.click(box["x"] + box["width"] / 2, box["y"] + box["height"] / 2, delay=100)


def test_a_selection_in_one_panel_is_one_in_the_others(page, visit, failed_run, expect):
    visit(failed_run)
    expect(title(page)).to_contain_text("SigmoidBackward0")
    page.get_by_role("tab", name="Mutation").click()
    page.locator(".wb-chart .trace", has_text="written").wait_for()
    click_point(page, ".wb-chart .trace:has-text('written') .point")
    expect(page.locator(".wb-code mark")).to_have_text("corner *= 2")
    expect(page.get_by_role("grid", name="Events").locator("[aria-selected=true]")).to_contain_text(
        "written"
    )

    page.get_by_role("tab", name="Layout").click()
    page.get_by_role("grid", name="Steps").get_by_role("row").filter(has_text="corner =").click()
    expect(title(page)).to_contain_text("SliceBackward0")
    expect(page.locator(".wb-cells")).to_contain_text("after indexing: the same cells")
    page.get_by_role("tab", name="Graph").click()
    expect(page.locator("[aria-pressed=true]")).to_contain_text("SliceBackward0")

    page.get_by_role("tab", name="Gradients").click()
    expect(page.locator(".wb-tally")).to_contain_text("unusedgate.spare")
    page.get_by_role("grid", name="Layers").get_by_role("gridcell", name="3.2", exact=True).click()
    expect(title(page)).to_contain_text("layer 3.2 (Linear)")
    page.get_by_role("tab", name="Graph").click()
    expect(page.locator("[aria-pressed=true]")).to_be_in_viewport()
    expect(page.locator("[aria-pressed=true]")).to_contain_text("AddmmBackward0")


def test_pan_zoom_fold_and_unfold(page, visit, failed_run, expect):
    visit(failed_run)
    broken = page.locator(".wb-box.wb-broken")
    expect(broken).to_be_in_viewport()
    before = broken.bounding_box()
    writer = page.locator(".wb-box.wb-cause").bounding_box()
    page.mouse.move(writer["x"] + 20, writer["y"] + 20)
    page.mouse.down()
    page.mouse.move(writer["x"] + 70, writer["y"] + 50, steps=4)
    page.mouse.up()
    assert broken.bounding_box()["x"] == pytest.approx(before["x"] + 50, abs=1)
    expect(title(page)).to_contain_text("SigmoidBackward0")
    page.get_by_role("button", name="Zoom in").click()
    assert broken.bounding_box()["width"] == pytest.approx(before["width"] * 1.3, rel=0.02)

    page.get_by_role("button", name="Fit").click()
    page.get_by_role("button", name="Unfold 2.1 (Linear)").click()
    page.get_by_role("button", name="Fold 2.1 (Linear)", exact=True).click()
    page.get_by_role("button", name="Fold 2 (Sequential)", exact=True).click()
    expect(page.get_by_role("button", name="Unfold 2 (Sequential)")).to_be_visible()
    expect(page.get_by_role("button", name="Fold gate")).to_have_count(0)


def test_search_by_op_module_tensor_and_line(page, visit, failed_run, expect):
    visit(failed_run)
    line = Gate.forward.__code__.co_firstlineno + 1
    for words, first in [
        ("sigmoid", "SigmoidBackward0"),
        ("6.3 addmm", "6.3"),
        ("corner", "SliceBackward0"),
        (f"line {line}", "opening = x.sigmoid()"),
        ("model.1.1.bias", "leaf"),
    ]:
        expect(search(page, words).first).to_contain_text(first)
    expect(search(page, "([*")).to_have_count(0)


def attention():
    layer = nn.TransformerEncoderLayer(4, 2, 4, batch_first=True)
    nn.TransformerEncoder(layer, 4)(torch.ones(1, 2, 4)).sum().backward()


def test_a_module_is_found_readable_and_again_and_stays_in_view(
    page, visit, tmp_path, expect, monkeypatch
):
    monkeypatch.setattr(page_module, "MOST_VIEWS", 20)
    visit(write(attention, tmp_path / "attention.html"))
    expect(search(page, "add layers.1").first).to_contain_text("torch/nn/modules/transformer.py")
    selected = page.locator(".wb-box[aria-pressed=true]").first
    for _ in range(2):
        page.get_by_role("button", name="Fit").click()
        found = search(page, "layer 2 attention").first
        expect(found).to_have_text("layers.2.self_attn (MultiheadAttention) module")
        found.click()
        expect(selected).to_be_in_viewport()
        expect(page.locator(".wb-sheet")).to_have_attribute("style", re.compile(r"scale\(1\)"))
        page.set_viewport_size({"width": 420, "height": 2400})
        expect(selected).to_be_in_viewport(ratio=0.9)
        assert page.evaluate("document.documentElement.scrollWidth") <= 420
        assert (
            len({each.bounding_box()["y"] for each in page.locator(".wb-tools button").all()}) == 1
        )
        page.get_by_role("button", name="Fold layers.2.self_attn").dispatch_event("click")
        expect(selected).to_have_count(0)


class Stage(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv1, self.conv2 = nn.Conv2d(3, 3, 1), nn.Conv2d(3, 3, 1)

    def forward(self, x):
        return self.conv2(self.conv1(x))


LONG = "a_backbone_whose_name_alone_fills_a_box_and_a_cell_of_a_table"


def long_names():
    stages = nn.Sequential(
        OrderedDict(layer1=nn.Sequential(Stage()), layer2=nn.Sequential(Stage()))
    )
    model = nn.Sequential(OrderedDict({LONG: stages}))
    optimizer = torch.optim.Adam(model.parameters())
    for _ in range(2):
        optimizer.zero_grad()
        result = model(torch.ones(4, 3, 6, 20))
        result.register_hook(lambda gradient: gradient)
        result.sum().backward()
        optimizer.step()


def test_names_dimensions_and_memory_can_be_read(page, visit, tmp_path, expect):
    visit(write(long_names, tmp_path / "names.html"))
    expect(page).to_have_title(re.compile("Trace, full"))
    for stage in ("layer1", "layer2"):
        expect(page.locator(".wb-frame-title", has_text=f"{stage}.0 (Stage)")).to_have_count(1)
    expect(page.locator(".wb-box.wb-leaf .wb-title").first).to_have_text("weight")
    found = search(page, "layer 2 conv")
    for index, name in enumerate(("layer2.0.conv2", "layer2.0.conv1", "layer2.0.conv1")):
        expect(found.nth(index)).to_contain_text(name)
    found.first.click()
    expect(page.locator(".wb-node-panel")).to_contain_text("activations, freed in backward at")
    page.get_by_role("tab", name="Mutation").click()
    events = page.get_by_role("grid", name="Events")
    expect(events).to_contain_text("sum")
    expect(events).not_to_contain_text("_backward_hooks")
    page.get_by_role("tab", name="Layout").click()
    expect(page.locator(".wb-cells")).to_contain_text("dimension 2: 2 of 6 entries shown")

    page.get_by_role("tab", name="Gradients").click()
    name = page.get_by_role("grid", name="Layers").locator(".wb-name").first
    box, text = name.bounding_box(), name.locator("bdi").bounding_box()
    assert text["x"] < box["x"]
    assert text["x"] + text["width"] == pytest.approx(box["x"] + box["width"], abs=1)
    expect(page.locator(".x2title")).to_have_text("step")
    page.evaluate("document.querySelector('.wb').style.setProperty('--wb-ink', 'rgb(1, 2, 3)')")
    fills = "texts => [...new Set(texts.map((text) => getComputedStyle(text).fill))]"
    assert page.locator(".wb-chart text").evaluate_all(fills) == ["rgb(1, 2, 3)"]

    page.get_by_role("tab", name="Memory").click()
    alive = page.get_by_role("grid", name="Alive at the peak")
    expect(alive).to_contain_text(f"state of {LONG}.layer2.0.conv1.weight")
    page.get_by_role("combobox", name="Table").select_option("By module")
    row = page.get_by_role("row").filter(has_text="layer2.0.conv1")
    # Adam keeps two moments of each parameter, and a count of 4 bytes.
    assert row.locator("td").all_inner_texts()[3:5] == ["48 B", "104 B"]


def long_history():
    weight, state = torch.ones(2, requires_grad=True), torch.ones(2)
    for _ in range(80):
        state += 1
    loss = (weight * state).sum()
    state += 1
    loss.backward()


def test_a_long_history_keeps_its_key_labels_whole(page, visit, tmp_path):
    visit(write(long_history, tmp_path / "history.html"))
    page.get_by_role("tab", name="Mutation").click()
    labels = [page.locator(".textpoint", has_text=word) for word in ("written", "needed")]
    written, needed = (label.bounding_box() for label in labels)
    chart = page.locator(".wb-mutation-page .wb-chart").bounding_box()
    for box in (written, needed):
        assert chart["x"] <= box["x"] <= box["x"] + box["width"] <= chart["x"] + chart["width"]
    assert needed["y"] + needed["height"] <= written["y"]


def test_the_keyboard_alone_reaches_everything(page, visit, failed_run, expect):
    def tab_to(locator):
        locator.wait_for()
        for _ in range(40):
            if locator.evaluate("element => element === document.activeElement"):
                return
            page.keyboard.press("Tab")
        pytest.fail(f"Tab never came to {locator}")

    visit(failed_run)
    tab_to(page.get_by_role("application"))
    page.keyboard.press("ArrowUp")
    expect(title(page)).to_contain_text("PreluKernelBackward0")
    tab_to(page.get_by_role("button", name="Next node in forward order"))
    page.keyboard.press("Enter")
    expect(title(page)).to_contain_text("SigmoidBackward0")
    tab_to(page.get_by_role("grid", name="Call stack").locator("[tabindex='0']"))
    page.keyboard.press("ArrowDown")
    expect(page.locator(".wb-code mark")).to_have_text("module(input)")
    tab_to(page.get_by_role("tab", name="Graph"))
    page.keyboard.press("ArrowRight")
    tab_to(page.get_by_role("grid", name="Events").locator("[tabindex='0']"))
    page.keyboard.press("Home")
    page.keyboard.press("ArrowDown")
    page.keyboard.press("ArrowDown")
    expect(title(page)).to_contain_text("SliceBackward0")


def test_the_users_text_stays_text_in_every_panel(page, visit, failed_run, expect):
    visit(failed_run)
    search(page, "prelu").first.click()
    expect(title(page)).to_contain_text(HOSTILE)
    expect(page.locator(".wb-frame-title", has_text=HOSTILE[-20:])).to_have_count(1)
    page.get_by_role("tab", name="Mutation").click()
    expect(page.get_by_role("tabpanel").locator(".ytick", has_text=HOSTILE[-20:])).to_have_count(1)
    page.get_by_role("tab", name="Layout").click()
    expect(page.get_by_role("tabpanel")).to_contain_text(HOSTILE)
    page.get_by_role("tab", name="Gradients").click()
    page.get_by_role("grid", name="Layers").get_by_role("gridcell", name=HOSTILE).click()
    expect(page.get_by_role("group", name="Reason")).to_contain_text(HOSTILE)
    expect(page.locator(".wb :is(img, a, script)")).to_have_count(0)


def fine_tuning():
    model = nn.Sequential(*(nn.Sequential(nn.Linear(4, 4), nn.Sigmoid()) for _ in range(4)))
    model[0].requires_grad_(False).eval()
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    model[3].add_module(HOSTILE, nn.PReLU())
    for _ in range(5):
        model.zero_grad()
        model(torch.ones(2, 4)).sum().backward()
        optimizer.step()


def test_the_verdict_of_each_layer_and_its_reason(page, visit, tmp_path, expect):
    visit(write(fine_tuning, tmp_path / "tuning.html"))
    layers, reason = (
        page.get_by_role("grid", name="Layers"),
        page.get_by_role("group", name="Reason"),
    )
    expect(layers.locator("[aria-selected=true]")).to_contain_text("PReLUtrain! unapplied")
    expect(reason).to_contain_text("torch.optim.SGD(")
    expect(page.locator(".ytick", has_text=HOSTILE[-20:])).to_have_count(1)
    frozen = layers.get_by_role("row").filter(has_text="frozen")
    expect(frozen).to_contain_text("0.0Lineareval")
    frozen.click()
    expect(reason.locator(".wb-fault")).to_contain_text("model[0].requires_grad_(False)")
    page.get_by_role("combobox", name="Measure").select_option("update ratio")
    expect(page.locator(".wb-chart .xtitle")).to_have_text("update ratio")
    click_point(page, ".wb-chart .scatterlayer .trace:last-child .point")
    expect(reason).to_contain_text("1.0.weight gets gradients, and SGD applies them")
    expect(page.locator(".wb :is(img, a, script)")).to_have_count(0)


def test_any_step_of_a_loop_and_another_graph(page, visit, tmp_path, expect):
    visit(write(lambda: [long_loop(), long_loop()], tmp_path / "loop.html"))
    search(page, "tanh").first.click()
    page.get_by_role("spinbutton").fill("33")
    page.keyboard.press("Enter")
    expect(page.get_by_role("button", name="Fold step 33 of 40")).to_be_in_viewport()
    page.get_by_role("combobox", name="Graph").select_option("0")
    expect(title(page)).to_contain_text("SumBackward0")
    expect(page.get_by_role("button", name="Fold step 33 of 40")).to_have_count(0)


def test_what_is_past_the_pages_limit_is_said_to_be(page, visit, tmp_path, expect, monkeypatch):
    monkeypatch.setattr(page_module, "MOST_NODES", 10)
    visit(write(long_loop, tmp_path / "loop.html"))
    search(page, "tanh").first.click()
    page.get_by_role("spinbutton").fill("20")
    page.keyboard.press("Enter")
    expect(page.get_by_role("status")).to_contain_text("This page holds the part")


def test_a_trace_with_no_graph(page, visit, tmp_path, expect):
    visit(write(lambda: torch.ones(1), tmp_path / "empty.html"))
    expect(page.get_by_role("tabpanel")).to_contain_text("No autograd node")


def test_with_scripts_off_the_finding_and_a_picture_remain(browser, failed_run, expect):
    page = browser.new_page(java_script_enabled=False)
    page.goto(failed_run.as_uri())
    expect(page.locator(".workbench-finding")).to_contain_text("corner *= 2")
    expect(page.get_by_role("img")).to_be_visible()


def test_the_memory_panel_leads_to_the_graph_and_follows_it(page, visit, failed_run, expect):
    visit(failed_run)
    page.get_by_role("tab", name="Memory").click()
    panel, node = page.locator(".wb-memory-page"), page.locator(".wb-node-panel")
    expect(panel.locator(".wb-heading")).to_contain_text("cpu: a peak of")
    expect(panel.locator(".legend")).to_contain_text("saved activations")
    expect(panel.get_by_role("grid", name="Alive at the peak")).to_contain_text("parameters")

    panel.get_by_role("combobox", name="Table").select_option("If checkpointed")
    panel.get_by_role("row").filter(has_text="layer 3 (Sequential)").click()
    expect(node).to_contain_text("in layer 3.")
    expect(node).to_contain_text("On cpu, its call allocated 32 B")
    panel.get_by_role("combobox", name="Table").select_option("By module")
    selected = panel.locator(".shapelayer path[style*='rgb(59, 134, 230)']")
    expect(selected.first).to_be_visible()

    before = node.locator(".wb-node-title").inner_text()
    area = panel.locator(".nsewdrag").bounding_box()
    page.mouse.move(area["x"] + area["width"] * 0.3, area["y"] + area["height"] / 2)
    expect(panel.locator(".hoverlayer")).to_contain_text("AddmmBackward0 at test_page.py")
    page.mouse.down()
    page.mouse.up()
    expect(node.locator(".wb-node-title")).not_to_have_text(before)
    page.get_by_role("tab", name="Graph").click()
    expect(page.locator(".wb-box[aria-pressed=true]")).to_have_count(1)


def test_a_merged_trace_offers_the_ranks_with_a_finding_first(page, visit, expect, tmp_path):
    pattern = save_ranks(tmp_path, [a_healthy_step] * 9 + [a_stale_result])
    workbench.load(pattern).to_html(tmp_path / "page.html")
    visit(tmp_path / "page.html")
    choice = page.get_by_role("combobox", name="Rank")
    expect(choice).to_have_value("9")
    expect(choice.locator("option")).to_have_count(page_module.MOST_RANKS)
    expect(page.locator(".wb-node-title")).to_contain_text("ExpBackward0")
    choice.select_option("3")
    expect(page.locator(".wb-picture")).to_contain_text("TanhBackward0")
