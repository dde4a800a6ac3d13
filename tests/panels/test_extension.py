"""The prebuilt extension, in JupyterLab and in Notebook 7."""

import html
import json
import os
import subprocess
import sys
import urllib.error
import urllib.request
import zlib

import pytest

pytestmark = pytest.mark.browser
both_apps = pytest.mark.parametrize("app", ["lab", "notebook"])
both_apps_one_slow = pytest.mark.parametrize(
    "app", ["lab", pytest.param("notebook", marks=pytest.mark.slow)]
)

SETUP = "%load_ext workbench\nimport torch"
NO_PANELS = f"{SETUP}, workbench\nworkbench.configure(panels=False)"
MODEL = """
def gate(x):  # é 🙂
    y = x.sigmoid()
    y *= 2  # <b>twice</b> "it's"
    return y"""
STEP = """loss = gate(torch.ones(3, requires_grad=True)).sum()
loss.backward()"""
TWINS = f"{MODEL}\n{MODEL.replace('gate', 'other')}"
LOOP = """import torch
def train():
    w = torch.ones(2, requires_grad=True)
    optimizer = torch.optim.SGD([w], lr=0.1)
    for _ in range(8):
        optimizer.zero_grad()
        torch.nn.utils.clip_grad_norm_([w], 0.1)  # é 🙂
        w.square().sum().backward()
        optimizer.step()"""
CLIP, BACKWARD = LOOP.splitlines(keepends=True)[-3:-1]
CLIPPED = LOOP.replace(CLIP + BACKWARD, BACKWARD + CLIP)


@pytest.fixture
def start(lab, page, request):
    """Fails on any error of the extension's own scripts."""
    errors = []
    page.on("pageerror", lambda error: "autodiff" in (error.stack or "") and errors.append(error))
    page.set_viewport_size({"width": 1500, "height": 1500})

    def start(app, *cells):
        name = f"{request.node.originalname}-{app}.ipynb"
        lab.write(name, cells)
        notebook = lab.open(page, name, app=app)
        for index in range(len(cells)):
            notebook.run(index)
        return notebook

    yield start
    lab.stop_kernels()
    assert errors == []


def cursor_line(page):
    return page.evaluate("getSelection().anchorNode.parentElement.closest('.cm-line').textContent")


def offered(button):
    """Whichever rewrite the rules chose."""
    fix = json.loads(button.get_attribute("data-workbench-fix"))
    return fix["before"], fix["after"]


def refusal(page, words):
    return page.get_by_role("alert").filter(has_text=words).first


@both_apps_one_slow
def test_lines_are_marked_until_their_cell_is_edited_or_rerun(start, page, expect, app):
    notebook = start(app, SETUP, MODEL, STEP)
    model, step = (notebook.cell(index).locator(".workbench-mark") for index in (1, 2))
    expect(model).to_contain_text(["y = x.sigmoid()", "y *= 2"])
    expect(step).to_have_text("loss.backward()")
    labels = [mark.get_attribute("data-workbench-label") for mark in (*model.all(), step)]
    assert labels == ["saved", "changed", "needed"]
    cause = page.locator(".workbench-mark-cause")
    cause.hover(position={"x": 60, "y": 8})
    expect(page.locator(".workbench-hover")).to_contain_text("y changed after the forward pass")
    expect(page.locator(".workbench-hover")).to_contain_text("Fix: ")

    notebook.run(1)
    expect(model).to_have_count(0)
    notebook.run(2)
    expect(model).to_have_count(2)
    step.click()
    page.keyboard.type("#")
    expect(step).to_have_count(0)
    expect(model).to_have_count(2)


@both_apps
def test_a_fix_is_one_undoable_edit_and_is_refused_on_a_changed_line(start, page, expect, app):
    notebook = start(app, SETUP, MODEL, STEP)
    apply = notebook.cell(2).get_by_role("button", name="Apply fix")
    before, after = offered(apply)
    notebook.cell(1).locator(".cm-line").first.click()
    page.keyboard.press("Enter")
    apply.click()
    expect(notebook.cell(1)).to_contain_text(after)
    assert notebook.source(1) == "\n" + MODEL.replace(before, after)
    page.keyboard.press("Control+z")
    assert notebook.source(1) == "\n" + MODEL

    notebook.cell(1).locator(".cm-line", has_text=before.strip()).click()
    page.keyboard.press("End")
    page.keyboard.type("!")
    edited = notebook.source(1)
    apply.click()
    expect(refusal(page, "Not applied: In[2]:")).to_be_visible()
    assert notebook.source(1) == edited


@both_apps_one_slow
def test_a_place_leads_to_its_line_from_a_finding_and_from_a_panel(start, page, expect, app):
    notebook = start(app, SETUP, MODEL, STEP)
    output = notebook.cell(2)
    for place, line in [
        (output.locator(".workbench-finding").get_by_text("In[2]:4", exact=True), "y *= 2"),
        (output.get_by_role("grid", name="Call stack").get_by_text("In[2]:3"), "x.sigmoid()"),
    ]:
        notebook.cell(0).locator(".cm-line").first.click()
        place.click()
        expect(notebook.cell(1).locator(".cm-content")).to_be_focused()
        assert line in cursor_line(page)
    notebook.cell(0).locator(".cm-line").first.click()
    notebook.pick_from_palette("Go to the Cause")
    expect(notebook.cell(1).locator(".cm-content")).to_be_focused()
    assert "y *= 2" in cursor_line(page)


def test_a_place_in_a_file_opens_it_and_the_fix_is_saved(lab, start, page, expect):
    (lab.folder / "modèles").mkdir()
    file = lab.folder / "modèles" / "gates.py"
    file.write_bytes(b"\xef\xbb\xbf" + MODEL.replace("\n", "\r\n").encode())
    notebook = start("lab", SETUP, "from modèles.gates import gate", STEP)
    notebook.cell(2).locator(".workbench-finding").get_by_text("modèles/gates.py:3").first.click()
    editor = page.locator(".jp-FileEditor .cm-content")
    expect(editor).to_be_focused()
    assert "x.sigmoid()" in cursor_line(page)
    page.get_by_role("tab", name=".ipynb").click()
    apply = page.get_by_role("button", name="Apply fix")
    before, after = offered(apply)
    was = file.read_bytes()
    apply.click()
    expect(editor).to_contain_text(after)
    expect(refusal(page, "saved modèles/gates.py. The kernel has the old code")).to_be_visible()
    assert file.read_bytes() == was.replace(before.encode(), after.encode())
    page.get_by_role("tab", name=".ipynb").click()
    expect(notebook.run(2)).to_contain_text("the kernel still runs its old code")


@both_apps
def test_a_fix_of_several_statements_in_a_cell_and_in_a_file(lab, start, page, expect, app):
    file = lab.folder / f"loop_in_{app}.py"
    was = LOOP.replace("\n", "\r\n").encode()
    file.write_bytes(was)
    notebook = start(app, NO_PANELS, LOOP, "train()", f"import {file.stem}\n{file.stem}.train()")
    apply = notebook.cell(2).get_by_role("button", name="Apply fix")
    before, after = offered(apply)
    assert "\n" in before and LOOP.replace(before, after) == CLIPPED
    notebook.set_source(1, f"# moved\n{LOOP}")
    apply.click()
    expect(notebook.cell(1).locator(".cm-content")).to_be_focused()
    apply.click()
    expect(refusal(page, "has this fix already. Rerun it.")).to_be_visible()
    assert notebook.source(1) == f"# moved\n{CLIPPED}"
    page.keyboard.press("Escape")
    notebook.run(1)
    expect(notebook.run(2).locator(".workbench-finding")).to_have_count(0)

    apply = notebook.cell(3).get_by_role("button", name="Apply fix")
    apply.click()
    saved = refusal(page, f"Applied, and saved {file.name}")
    expect(saved).to_be_visible()
    assert file.read_bytes() == CLIPPED.replace("\n", "\r\n").encode()
    with page.expect_response(lambda reply: reply.request.method == "PUT" and ".py" in reply.url):
        saved.get_by_role("button", name="Undo").click()
    assert file.read_bytes() == was
    if app == "lab":
        # The user's own edits are not saved for them.
        lines = page.locator(".jp-FileEditor .cm-line")
        expect(lines.nth(6)).to_contain_text("clip_grad_norm_")
        lines.first.click()
        page.keyboard.type("  # mine")
        page.get_by_role("tab", name=".ipynb").click()
        apply.click()
        expect(refusal(page, "not saved with your other edits")).to_be_visible()
        expect(lines.nth(7)).to_contain_text("clip_grad_norm_")
        assert file.read_bytes() == was


def test_a_finding_works_by_keyboard_and_fits_a_narrow_notebook(start, page, expect):
    model = MODEL.replace("x.sigmoid()", f"x.sigmoid().to(torch.float32{'.to_real()' * 4})")
    notebook = start("lab", NO_PANELS, model, STEP)
    finding = notebook.cell(2).locator(".workbench-finding")
    links = finding.get_by_role("link")
    expect(links).to_have_text(["In[2]:3", "In[2]:4", "In[3]:2"])
    links.first.focus()
    page.keyboard.press("Tab")
    page.keyboard.press("Enter")
    expect(notebook.cell(1).locator(".cm-content")).to_be_focused()
    assert "y *= 2" in cursor_line(page) and notebook.source(1) == model
    before, after = offered(finding.get_by_role("button"))
    links.last.focus()
    page.keyboard.press("Tab")
    page.keyboard.press("Enter")
    expect(notebook.cell(1).locator(".cm-content")).to_contain_text(after)
    assert notebook.source(1) == model.replace(before, after)

    for width in (1050, 700):
        page.set_viewport_size({"width": width, "height": 1500})
        page.wait_for_function(f"jupyterapp.shell.node.offsetWidth == {width}")
        page.wait_for_function(
            """box => [...box.querySelectorAll("td")].every(
                cell => cell.getBoundingClientRect().right <= Math.min(
                    innerWidth, box.getBoundingClientRect().right))""",
            arg=finding.element_handle(),
        )


def test_an_identical_line_is_never_taken_for_the_one_that_ran(start, page, expect):
    notebook = start("lab", SETUP, TWINS, STEP)
    apply = notebook.cell(2).get_by_role("button", name="Apply fix")
    before, after = offered(apply)
    apply.click()
    expect(notebook.cell(1)).to_contain_text(after)
    apply.click()
    expect(refusal(page, "has this fix already")).to_be_visible()
    assert notebook.source(1) == TWINS.replace(before, after, 1)

    # The other function moves up to the line numbers that the finding names.
    other = MODEL.replace("gate", "other")
    notebook.set_source(1, other)
    apply.click()
    expect(refusal(page, "has changed since it ran")).to_be_visible()
    assert notebook.source(1) == other
    notebook.cell(1).locator(".cm-line", has_text="return y").click()
    notebook.command("workbench:cause")
    assert "return y" in cursor_line(page)

    # Both move down, so that it is not the number that tells them apart.
    notebook.set_source(1, "# moved\n" * 5 + TWINS)
    apply.click()
    expect(notebook.cell(1)).to_contain_text(after)
    assert notebook.source(1) == "# moved\n" * 5 + TWINS.replace(before, after, 1)


@pytest.mark.slow
def test_after_a_restart_a_cell_is_not_known_by_its_count(start, page, expect):
    notebook = start("lab", SETUP, MODEL, STEP, MODEL, "torch.ones(2, 3).t().view(-1)")
    notebook.restart()
    for index in (0, 3):
        notebook.run(index)
    expect(notebook.cell(3).locator(".jp-InputPrompt")).to_have_text("[2]:")
    notebook.set_source(1, MODEL + "\n# edited")
    expect(page.locator(".workbench-mark", has_text="y *= 2")).to_have_count(0)
    apply = notebook.cell(2).get_by_role("button", name="Apply fix")
    before, after = offered(apply)
    apply.click()
    expect(notebook.cell(1)).to_contain_text(after)
    assert notebook.source(1) == MODEL.replace(before, after) + "\n# edited"

    notebook.command("notebook:delete-cell")
    apply = notebook.cell(1).get_by_role("button", name="Apply fix")
    apply.click()
    expect(refusal(page, "In[2], as it ran, is not in this notebook")).to_be_visible()
    assert notebook.source(2) == MODEL

    # The latest finding now has a lower count than one from before the restart.
    notebook.run(1)
    notebook.command("workbench:cause")
    expect(notebook.cell(2).locator(".cm-content")).to_be_focused()
    assert "y *= 2" in cursor_line(page)


@pytest.mark.slow
def test_the_cell_that_loads_the_extension_is_known_too(start, expect):
    source = f"{SETUP}\n{MODEL}\n{STEP}\n"
    notebook = start("lab", source)
    expect(notebook.cell(0).locator(".workbench-mark-cause")).to_contain_text("y *= 2")
    apply = notebook.cell(0).get_by_role("button", name="Apply fix")
    before, after = offered(apply)
    notebook.set_source(0, "# moved\n" + source)
    apply.click()
    expect(notebook.cell(0).locator(".cm-content")).to_contain_text(after)
    assert notebook.source(0) == "# moved\n" + source.replace(before, after)


def test_in_a_file_neither_an_identical_line_nor_a_copy_is_edited(
    lab, start, page, expect, tmp_path
):
    for folder in (tmp_path, lab.folder):
        (folder / "copied.py").write_text(MODEL, "utf-8")
    os.utime(lab.folder / "copied.py", (0, 0))
    (lab.folder / "twins.py").write_text(TWINS, "utf-8")
    elsewhere = f"import sys; sys.path.insert(0, {str(tmp_path)!r})\nfrom copied import gate"
    notebook = start("lab", SETUP, elsewhere, STEP, "from twins import gate", STEP)
    notebook.cell(2).get_by_role("button", name="Apply fix").click()
    expect(refusal(page, "copied.py, as it ran, is not among")).to_be_visible()

    apply = notebook.cell(4).get_by_role("button", name="Apply fix")
    before, after = offered(apply)
    apply.click()
    expect(page.locator(".jp-FileEditor .cm-content")).to_be_focused()
    page.get_by_role("tab", name=".ipynb").click()
    apply.click()
    expect(refusal(page, "has this fix already")).to_be_visible()
    text = page.evaluate("jupyterapp.shell.currentWidget.context.model.toString()")
    assert text == TWINS.replace(before, after, 1)


def test_an_output_with_only_a_count_and_a_checksum_edits_a_cell_that_is_as_it_ran(
    lab, start, page, expect
):
    """Saved notebooks hold such outputs."""
    source, cell = "y *= 2\ny *= 2", {"count": 2, "checksum": zlib.crc32(b"y *= 2\ny *= 2")}
    (lab.folder / "old.py").write_text("y = y * 2\ny *= 2")
    buttons = ""
    for label, where in [("In[2]", {"cell": cell}), ("old.py", {"file": "old.py"})]:
        place = {"label": label, "line": 1, "text": "y *= 2", **where}
        fix = json.dumps({"place": place, "before": "y *= 2", "after": "y = y * 2"})
        buttons += f'<button data-workbench-fix="{html.escape(fix)}">Fix {label}</button>'
    notebook = start("lab", f"from IPython.display import HTML\nHTML({buttons!r})", source)
    in_cell = page.get_by_role("button", name="Fix In[2]")
    in_cell.click()
    expect(notebook.cell(1).locator(".cm-content")).to_contain_text("y = y * 2")
    in_cell.click()
    expect(refusal(page, "In[2], as it ran, is not in this notebook")).to_be_visible()
    assert notebook.source(1) == "y = y * 2\ny *= 2"
    page.get_by_role("button", name="Fix old.py").click()
    expect(refusal(page, "Not applied: old.py:1")).to_be_visible()


@both_apps_one_slow
def test_the_toolbar_shows_and_switches_the_level(start, page, expect, app):
    notebook = start(app, "%workbench status", "%workbench on")
    button = page.get_by_role("button", name="Autograd:")
    expect(button).to_have_text("Autograd: off")
    for level in ("light", "full"):
        button.click()
        expect(button).to_have_text(f"Autograd: {level}")
    expect(notebook.run(0)).to_contain_text("on, full level")
    notebook.run(1)
    expect(button).to_have_text("Autograd: light")
    notebook.command("docmanager:save")
    page.reload()
    expect(button).to_have_text("Autograd: light")
    page.evaluate("jupyterapp.shell.currentWidget.sessionContext.restartKernel()")
    expect(button).to_have_text("Autograd: off")


@both_apps_one_slow
def test_the_side_area_follows_the_latest_finding_and_runs_commands(start, page, expect, app):
    notebook = start(app, SETUP, MODEL, "w = torch.ones(2, 3).t()\nw.view(-1)", STEP)
    side = page.locator(".workbench-side")
    notebook.pick_from_palette("Follow the Latest Finding")
    expect(side.locator(".wb-node-title")).to_contain_text("SigmoidBackward0")
    notebook.run(2)
    expect(side.locator(".workbench-finding")).to_contain_text("noncontiguous-view")
    expect(side.locator(".wb-cells")).to_be_visible()

    notebook.pick_from_palette("Show What Holds Memory")
    expect(side.locator(".workbench-table").first).to_contain_text("cpu")
    notebook.pick_from_palette("Show the Autograd Panels")
    expect(side.locator(".wb-cells")).to_be_visible()
    side.locator(".workbench-finding [data-workbench-place]").first.click()
    expect(notebook.cell(2).locator(".cm-content")).to_be_focused()

    notebook.command("workbench:memory")
    expect(side.locator(".workbench-table").first).to_be_visible()
    notebook.command("workbench:follow")
    expect(side.locator(".workbench-finding")).to_contain_text("noncontiguous-view")


def test_the_latest_finding_is_never_one_of_the_past(start, page, expect):
    healthy = "import workbench\nwith workbench.trace() as t:\n    torch.nn.Linear(2, 2)\nt"
    notebook = start("lab", NO_PANELS, MODEL, STEP, healthy, "")
    side = page.locator(".workbench-side")
    notebook.command("workbench:follow")
    expect(side.locator(".workbench-finding")).to_contain_text("inplace-mutation")
    notebook.command("workbench:cause")
    assert "y *= 2" in cursor_line(page)

    # The fix is tried in another cell, so the error stays in the notebook.
    notebook.set_source(4, STEP.replace("gate", "torch.exp"))
    notebook.run(4)
    expect(side).to_contain_text("No finding now")
    notebook.run(2)
    expect(side.locator(".workbench-finding")).to_be_visible()
    notebook.set_source(2, "pass")
    notebook.run(2)
    expect(side).to_contain_text("No finding now")

    notebook.set_source(2, STEP)
    notebook.run(2)
    notebook.command("docmanager:save")
    page.reload()
    expect(page.get_by_role("button", name="Autograd: light")).to_be_visible()
    notebook.command("workbench:follow")
    expect(side.locator(".workbench-finding")).to_be_visible()
    notebook.restart()
    expect(side).to_contain_text("Those in the notebook are from earlier runs")
    notebook.command("workbench:cause")
    expect(refusal(page, "No finding now")).to_be_visible()


@pytest.mark.slow
def test_exporting_a_reproduction_opens_it(lab, start, page, expect):
    notebook = start("lab", SETUP, MODEL, f"x = y = 1\n{STEP}")
    notebook.pick_from_palette("Export a Reproduction")
    page.get_by_role("dialog").get_by_role("textbox").fill("it's #1 {x} $y")
    page.keyboard.press("Enter")
    expect(page.get_by_role("tab", name="it's #1 {x} $y.ipynb")).to_be_visible(timeout=120_000)
    context = "jupyterapp.shell.currentWidget.sessionContext"
    page.wait_for_function(f"{context}.kernelDisplayStatus == 'idle'")
    written = json.loads((lab.folder / "it's #1 {x} $y.ipynb").read_text("utf-8"))
    assert written["metadata"]["workbench"]["reproduces"]


@pytest.fixture(scope="module")
def saved(lab):
    (lab.folder / "train.py").write_text(f"import torch\n{MODEL}\n{STEP}\n", "utf-8")
    command = [sys.executable, "-m", "workbench", "run", "--save", "bug.wbtrace", "train.py"]
    subprocess.run(command, cwd=lab.folder, capture_output=True)
    (lab.folder / "cut.wbtrace").write_bytes((lab.folder / "bug.wbtrace").read_bytes()[:-9])


def test_a_double_click_opens_a_trace_with_no_kernel(lab, saved, page, expect):
    window = lab.visit(page)
    page.locator(".jp-DirListing-item", has_text="bug.wbtrace").dblclick()
    frame = page.frame_locator(".workbench-viewer iframe")
    expect(frame.locator(".workbench-finding")).to_contain_text("y *= 2")
    frame.get_by_role("tab", name="Mutation").click()
    expect(frame.locator(".wb-chart .textpoint").last).to_have_text("needed v0, found v1")
    assert lab.request("kernels") == []

    for theme, paper in [("Dark", "rgb(17, 17, 17)"), ("Light", "rgb(255, 255, 255)")]:
        window.use_theme(theme)
        expect(frame.locator(".wb")).to_have_css("background-color", paper)
    frame.get_by_role("link", name="train.py:5").press("Enter")
    expect(page.locator(".jp-FileEditor .cm-content")).to_be_focused()
    assert "y *= 2" in cursor_line(page)
    expect(refusal(page, "has changed")).to_have_count(0)

    page.locator(".jp-DirListing-item", has_text="cut.wbtrace").dblclick()
    expect(page.get_by_text("This file does not open: it is truncated.")).to_be_visible()


def test_so_does_one_in_notebook_7(lab, saved, page, expect):
    lab.visit(page, "tree")
    with page.expect_popup() as opened:
        page.locator(".jp-DirListing-item", has_text="bug.wbtrace").dblclick()
    frame = opened.value.frame_locator(".workbench-viewer iframe")
    expect(frame.locator(".wb-node-title")).to_contain_text("SigmoidBackward0")


def test_the_server_makes_no_page_for_a_stranger(lab):
    request = urllib.request.Request(f"{lab._address}/workbench/page", b'{"trace": ""}')
    with pytest.raises(urllib.error.HTTPError, match="403"):
        urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request)
