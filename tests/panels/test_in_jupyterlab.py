import io
import json
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from PIL import Image, ImageStat
from support import a_healthy_step, a_stale_result, save_ranks

pytestmark = pytest.mark.browser

ROOT = Path(__file__).parents[2]
SETUP = """%load_ext workbench
import time, torch, workbench
from torch import nn
def block():
    return nn.Sequential(*(nn.Linear(4, 4) for _ in range(6)))
model = nn.Sequential(*(block() for _ in range(6)))"""
BUG = """scores = model(torch.ones(3, 4)).t().sigmoid()
loss = scores.sum()
scores *= 100  # costs $1 or $2
loss.backward()"""


@pytest.fixture
def start(lab, page, request):
    def start(*cells, kernel="here"):
        (lab.folder / "enough").unlink(missing_ok=True)
        lab.write(f"{request.node.name}.ipynb", [SETUP, *cells], kernel)
        notebook = lab.open(page, f"{request.node.name}.ipynb")
        notebook.run(0)
        return notebook

    yield start
    lab.stop_kernels()


def assert_still(cell, expect):
    expect(cell.locator(".workbench-finding")).to_contain_text("scores *= 100  # costs $1 or $2")
    picture = cell.get_by_role("img", name="The autograd graph around the finding")
    expect(picture).to_be_visible()
    assert picture.evaluate("image => image.decode().then(() => image.naturalWidth)") > 100
    expect(cell.locator(".wb")).to_have_count(0)


def test_fail_click_read_switch_save_and_reopen(lab, page, start, expect, request):
    notebook = start(BUG)
    cell = notebook.run(1)
    node = cell.get_by_role("region", name="Node")
    expect(node.locator(".wb-node-title")).to_contain_text("SigmoidBackward0")
    expect(cell.locator(".workbench-finding")).to_be_visible()
    expect(cell.locator(".workbench-picture")).to_be_hidden()

    cell.locator(".wb-box.wb-cause").click()
    expect(node.locator(".wb-code mark")).to_have_text("scores *= 100")
    cell.locator(".wb-box.wb-broken").click()
    saved = node.get_by_role("row").filter(has_text="stale")
    expect(saved).to_contain_text("[4, 3]")
    expect(saved).to_contain_text("(1, 4)")

    cell.get_by_role("tab", name="Mutation").click()
    expect(cell.locator(".wb-chart .textpoint").last).to_have_text("needed v0, found v1")
    cell.get_by_role("tab", name="Layout").click()
    expect(cell.locator(".wb-cells")).to_contain_text("strides (1, 4)")
    cell.get_by_role("tab", name="Gradients").click()
    expect(cell.get_by_role("tabpanel")).to_contain_text("Split the loss")

    notebook.command("docmanager:save")
    path = lab.folder / f"{request.node.name}.ipynb"
    assert path.stat().st_size < 300_000
    assert "widgets" not in json.loads(path.read_text())["metadata"]
    page.goto("about:blank")
    lab.stop_kernels()

    # A changed notebook has lost its signature, and with it the trust.
    (lab.folder / "untrusted.ipynb").write_text(
        path.read_text().replace("import time", "import os")
    )
    for name, is_trusted in ((path.name, True), ("untrusted.ipynb", False)):
        cell = lab.open(page, name, with_kernel=False).cell(1)
        assert (
            page.evaluate("jupyterapp.shell.currentWidget.model.cells.get(1).trusted") == is_trusted
        )
        assert_still(cell, expect)
        assert lab.request("kernels") == []
        assert "widget" not in cell.inner_text()
        button = cell.get_by_role("button", name="Open the saved panels")
        expect(button).to_have_count(int(is_trusted))
        if is_trusted:
            button.click()
            cell.locator(".wb-box.wb-cause").click()
            expect(cell.locator(".wb-code [aria-current]")).to_have_text("3scores *= 100")
            cell.get_by_role("tab", name="Mutation").click()
            expect(cell.get_by_role("grid", name="Events")).to_contain_text("v0, found v1")

    cell = lab.open(page, path.name).cell(1)
    assert_still(cell, expect)
    page.wait_for_timeout(3000)  # The widget manager gives up once the new kernel has answered.
    assert "widget" not in cell.inner_text()

    convert = [sys.executable, "-m", "nbconvert", "--to", "html", "--log-level", "ERROR", path]
    subprocess.run(convert, check=True)
    page.route("http*://**", lambda route: route.abort())
    page.goto(path.with_suffix(".html").as_uri())
    assert_still(page.locator("body"), expect)
    assert "model not found" not in page.inner_text("body")


def test_keys_go_to_the_panels_and_the_kernel_unfolds(page, start, expect):
    notebook = start(
        "with workbench.trace() as t:\n    model(torch.ones(4)).sum().backward()\nt", "1"
    )
    cell = notebook.run(1)
    for name in ("4.5", "2.0"):
        cell.get_by_role("combobox", name="Search").fill(f"{name}.weight")
        cell.get_by_role("option", name="leaf").wait_for()
        page.keyboard.press("Enter")
        expect(cell.locator(".wb-node-title")).to_contain_text(f"model.{name}.weight")
    expect(cell.locator(".wb-frame-title", has_text="(Linear)")).to_have_count(2)

    cell.get_by_role("application").focus()
    for key in ("ArrowDown", "d", "d", "a"):
        page.keyboard.press(key)
    expect(cell.locator(".wb-node-title")).to_contain_text("TBackward0")
    expect(page.locator(".jp-Notebook .jp-Cell")).to_have_count(3)

    page.keyboard.press("Control+s")
    page.wait_for_function("!jupyterapp.shell.currentWidget.context.model.dirty")
    for count, target in ((3, "application"), (4, "combobox")):
        cell.get_by_role(target).first.click()
        page.keyboard.press("Shift+Enter")
        expect(cell.locator(".jp-InputPrompt")).to_have_text(f"[{count}]:")
        cell.locator(".wb-box").first.wait_for()


def test_a_slow_start_another_front_end_a_repeat_and_a_restart(page, start, expect):
    loop = (
        "h = model(torch.ones(4))\nfor _ in range(9):\n    h = h.tanh()\nh += 1\nh.sum().backward()"
    )
    notebook = start(loop)
    # As on a slow browser, anywidget's two seconds are over before the module has loaded.
    page.evaluate("void (AbortSignal.timeout = AbortSignal.timeout.bind(AbortSignal, 0))")
    cell = notebook.run(1)
    repeat = cell.get_by_role("spinbutton")
    repeat.fill("2")
    page.keyboard.press("Enter")
    expect(cell.get_by_role("button", name="Fold step 2 of 9")).to_be_in_viewport()

    rename = """([old, own]) => document.querySelectorAll(`.${old}`)
        .forEach((output) => output.classList.replace(old, own))"""
    page.evaluate(rename, ["jp-OutputArea-child", "elsewhere"])
    expect(cell.locator(".workbench-picture")).to_be_hidden()
    page.evaluate(rename, ["elsewhere", "jp-OutputArea-child"])

    notebook.restart()
    expect(cell.get_by_role("status")).to_contain_text("The kernel has restarted")
    expect(cell.locator(".workbench-picture")).to_be_visible()
    expect(cell.locator(".wb")).to_have_count(0)


@pytest.mark.slow
@pytest.mark.parametrize("attempt", range(4))
def test_the_widget_comes_alive_with_the_processor_throttled_eightfold(
    page, start, expect, attempt
):
    notebook = start(BUG)
    page.context.new_cdp_session(page).send("Emulation.setCPUThrottlingRate", {"rate": 8})
    cell = notebook.run(1)
    cell.locator(".wb-box.wb-cause").click()
    expect(cell.locator(".wb-code mark")).to_have_text("scores *= 100")
    cell.get_by_role("tab", name="Layout").click()
    expect(cell.locator(".wb-cells")).to_contain_text("strides (1, 4)")
    expect(cell.get_by_role("status")).to_be_empty()


FIT = """def fit(model, goes_on):
    optimizer, step = torch.optim.Adam(model.parameters()), 0
    while goes_on(step := step + 1):
        optimizer.zero_grad()
        model(torch.ones(2, 4)).sum().backward()
        optimizer.step()
fit(model, lambda step: step <= 3)
workbench.last()"""
TRAIN = """import os
events = []
get_ipython().events.register("post_execute", lambda: events.append(1))
model = nn.Linear(4, 1)
fit(model, lambda step: time.sleep(0.05) or not os.path.exists("enough"))
print("disturbed" if events else "left alone")"""


def test_the_panels_answer_and_follow_while_a_cell_trains(lab, start, expect):
    notebook = start(FIT, TRAIN)
    cell = notebook.run(1)
    notebook.start_running(2)
    cell.get_by_role("tab", name="Gradients").click()
    runs = cell.get_by_role("combobox", name="Run")
    expect(runs.locator("option:checked")).to_contain_text("latest: In[3], Linear, step")
    layers = cell.get_by_role("grid", name="Layers").locator("tbody tr")
    expect(layers).to_have_count(1)
    expect(runs.locator("option:checked")).not_to_have_text(
        runs.locator("option").first.inner_text()
    )
    runs.select_option(label="earlier: In[2], Sequential, steps 1 to 3")
    expect(layers).to_have_count(36)

    node = cell.get_by_role("region", name="Node")
    node.get_by_label("Compute values").check()
    expect(cell.get_by_role("status")).to_contain_text("Waiting for the kernel")
    cell.get_by_role("tab", name="Graph").click()
    expect(cell.locator(".wb-picture")).to_contain_text("AddmmBackward0")
    (lab.folder / "enough").touch()
    expect(notebook.cell(2).locator(".jp-OutputArea")).to_have_text("left alone")
    expect(node).not_to_contain_text("Computing")


@pytest.mark.slow
def test_memory_follows_while_a_cell_trains(lab, start, expect):
    notebook = start(FIT, TRAIN)
    cell = notebook.run(1)
    notebook.start_running(2)
    cell.get_by_role("tab", name="Memory").click()
    note = cell.locator(".wb-memory-page .wb-note-text", has_text="the latest to be watched")
    expect(note).not_to_have_text(note.inner_text())
    expect(cell.locator(".wb-memory-page .legend")).to_contain_text("optimizer state")
    expect(notebook.cell(2).locator(".jp-InputPrompt")).to_have_text("[*]:")


@pytest.mark.slow
def test_on_ipykernel_6_a_click_says_that_it_waits_and_is_answered_after_the_cell(
    lab, start, expect, tmp_path
):
    """Only the kernel is old, since ipywidgets 7 does not show in this JupyterLab."""
    found = list(ROOT.glob(".venv-torch-*/lib/*/site-packages/ipykernel-6.*"))
    if not found:
        pytest.skip("`make test-other-torch` installs ipykernel 6")
    (tmp_path / "ipykernel").symlink_to(found[0].with_name("ipykernel"))
    lab.add_kernel("old", {"PYTHONPATH": str(tmp_path)})
    last = "len(workbench.last()._tracing.recording().steps) - 3"
    notebook = start(
        FIT, TRAIN, f"import ipykernel\nipykernel.version_info[0], {last}", kernel="old"
    )
    cell = notebook.run(1)
    status, title = cell.get_by_role("status"), cell.locator(".wb-node-title")
    expect(title).to_contain_text("SumBackward0")
    notebook.start_running(2)
    cell.get_by_role("button", name="Previous node in forward order").click()
    expect(status).to_have_text("Waiting for the kernel, which is busy.")
    cell.get_by_role("tab", name="Graph").click()
    assert status.inner_text() == "Waiting for the kernel, which is busy."
    expect(title).to_contain_text("SumBackward0")
    (lab.folder / "enough").touch()
    expect(title).to_contain_text("AddmmBackward0")
    expect(status).to_be_empty()

    cell.get_by_role("tab", name="Gradients").click()
    expect(cell.get_by_label("Follow the kernel, as each cell ends")).to_be_checked()
    major, steps = re.findall(r"\d+", notebook.run(3).locator(".jp-RenderedText").inner_text())
    assert major == "6"
    latest = cell.get_by_role("combobox", name="Run").locator("option:checked")
    expect(latest).to_have_text(f"latest: In[3], Linear, steps 1 to {steps}")


NET = """class Net(nn.Sequential):
    def __init__(self):
        super().__init__(nn.Linear(4, 4), nn.ReLU(), nn.Linear(4, 1))
    def forward(self, x):
        return self[2](self[1](self[0](x) - 100))"""
BUILD = "model = Net()\noptimizer = torch.optim.Adam(model.parameters())"
STEPS = """for _ in range(30):
    optimizer.zero_grad()
    model(torch.ones(2, 4)).sum().backward()
    optimizer.step()"""


def test_a_dead_layer_is_fixed_and_the_model_is_rebuilt(lab, page, start, expect):
    loaded = "workbench.last().save('bug.wbtrace')\nworkbench.load('bug.wbtrace')"
    notebook = start(NET, BUILD, STEPS, "%workbench show", f"%%workbench\n{BUG}", loaded)
    for index in (1, 2, 3):
        cell = notebook.run(index)
    expect(cell.locator(".wb-subject")).to_contain_text("In[4], Net, steps 1 to 30")
    expect(cell.locator(".wb-tally")).to_contain_text("zero")
    expect(cell.get_by_role("group", name="Reason").locator("code").first).to_have_text("softplus")

    notebook.set_source(1, NET.replace("- 100", "+ 100"))
    notebook.run(1)
    finding = notebook.run(3).locator(".workbench-finding")
    expect(finding).to_contain_text("instance of the old Net, which In[5] has since redefined")
    expect(finding).to_contain_text("rerun In[3], which built it")
    expect(finding).not_to_contain_text("In[4]")

    notebook.set_source(3, f"%%workbench\n{STEPS}")
    for index in (2, 3, 4):
        cell = notebook.run(index)
    expect(cell.locator(".wb-subject")).to_contain_text("In[8], Net, step 30")
    runs = cell.get_by_role("combobox", name="Run")
    for tab in ("Memory", "Gradients"):
        cell.get_by_role("tab", name=tab).click()
        expect(runs.locator("option:checked")).to_have_text("latest: In[8], Net, steps 1 to 30")
    expect(cell.locator(".wb-tally")).to_have_text("✓ learning2 layers")
    expect(cell.locator("g.x2tick").first).to_have_text("30")
    runs.select_option(label="earlier: In[4] to In[6], Net, steps 1 to 60")
    expect(cell.locator(".wb-tally")).to_contain_text("zero")

    cell = notebook.run(5)
    expect(cell.locator(".jp-RenderedText").first).to_contain_text("In[10], line 5")
    expect(cell.locator(".workbench-finding").get_by_role("link").last).to_have_text("In[10]:5")
    cell = notebook.run(6)
    expect(cell.get_by_role("grid", name="Call stack")).to_contain_text("In[10]:2")
    expect(cell.locator(".workbench-finding")).to_contain_text("In[10]:5")
    expect(cell.locator("[data-workbench-place]")).to_have_count(0)


@pytest.mark.slow
def test_the_tours_link_opens_the_docs(lab, page, expect):
    shutil.copytree(ROOT / "docs", lab.folder / "docs")
    (lab.folder / "notebooks").mkdir()
    shutil.copy(ROOT / "notebooks/tour.ipynb", lab.folder / "notebooks")
    page.set_viewport_size({"width": 1300, "height": 9000})
    lab.open(page, "notebooks/tour.ipynb", with_kernel=False)
    page.get_by_role("link", name="lightly").click()
    expect(page.get_by_role("tab", name="levels.md")).to_be_visible()


@pytest.mark.slow
def test_the_panels_open_while_the_kernel_is_busy_and_follow_the_theme(page, start, expect):
    body = BUG.replace("\n", "\n    ")
    notebook = start(f"with workbench.expect('inplace-mutation'):\n    {body}\ntime.sleep(600)")
    notebook.start_running(1)
    title = notebook.cell(1).locator(".wb-box.wb-broken .wb-title")
    expect(title).to_be_visible()

    def brightness():
        return int(title.evaluate("text => getComputedStyle(text).fill.match(/\\d+/)[0]"))

    assert brightness() < 60
    notebook.use_theme("Dark")
    assert brightness() > 200

    page.evaluate("document.querySelector('[class^=workbench-still]').className = ''")
    shot = notebook.cell(1).locator(".workbench-picture img").screenshot()
    assert ImageStat.Stat(Image.open(io.BytesIO(shot)).convert("L")).median[0] < 60


@pytest.mark.slow
def test_a_leak_opens_on_the_memory_panel(start, expect):
    leak = """%%workbench
history = []
for _ in range(12):
    model(torch.ones(1000, 4)).sum().backward()
    history.append(model(torch.ones(1000, 4)).sum())"""
    cell = start(leak).run(1)
    expect(cell.locator(".workbench-finding")).to_contain_text("-> grad_fn -> 36 saved tensors")
    expect(cell.get_by_role("tab", name="Memory")).to_have_attribute("aria-selected", "true")
    expect(cell.locator(".wb-memory-page .legend")).to_contain_text(
        "saved activations", timeout=30_000
    )
    cell.get_by_role("combobox", name="Table").select_option("By line")
    cell.get_by_role("grid", name="By line").get_by_text("history.append").click()
    expect(cell.locator(".wb-code [aria-current]")).to_contain_text("history.append")


@pytest.mark.slow
def test_choosing_a_rank(lab, start, expect):
    save_ranks(lab.folder, [a_healthy_step, a_stale_result, a_healthy_step])
    cell = start('workbench.load("trace-{rank}.wbtrace")').run(1)
    choice = cell.get_by_role("combobox", name="Rank")
    expect(cell.locator(".workbench-finding")).to_contain_text("(rank 1)")
    expect(choice.locator("option:checked")).to_have_text("rank 1: inplace-mutation")
    choice.select_option("0")
    expect(cell.locator(".wb-picture")).to_contain_text("TanhBackward0")
    choice.select_option("1")
    cell.get_by_role("tab", name="Mutation").click()
    expect(cell.locator(".wb-chart .textpoint").last).to_have_text("needed v0, found v1")
    (lab.folder / "trace-2.wbtrace").unlink()
    choice.select_option("2")
    expect(cell.locator(".wb-ranks")).to_contain_text("No such file")
