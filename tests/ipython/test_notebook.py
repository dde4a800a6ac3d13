import re

import pytest
from kernel import running_kernel

FORWARD = "y = torch.ones(3, requires_grad=True).exp()"
BUG = f"{FORWARD}\ny += 1\ny.sum().backward()"


@pytest.fixture(scope="module")
def shared_kernel(tmp_path_factory):
    with running_kernel(tmp_path_factory.mktemp("notebook")) as kernel:
        kernel.ok("import torch, workbench")
        yield kernel


@pytest.fixture
def kernel(shared_kernel):
    shared_kernel.ok("%reload_ext workbench")
    return shared_kernel


def assert_blames(cell, line, source, number=None):
    assert cell.cause.startswith(f"In[{number or cell.number}]:{line}  {source}"), cell.finding


def test_a_first_cell_that_loads_imports_and_fails(tmp_path):
    with running_kernel(tmp_path) as kernel:
        check = "import sys; assert 'torch' not in sys.modules"
        cell = kernel.run(f"%load_ext workbench\n{check}\nimport torch\n{BUG}")
    assert cell.kinds == ["error", "display_data", "panels"]
    assert_blames(cell, 5, "y += 1")


def test_cells_are_numbered_even_with_history_off_as_under_nbval(tmp_path):
    cells = ["import torch", "%load_ext workbench", FORWARD, "%%time\ny += 1", "y.sum().backward()"]
    with running_kernel(tmp_path) as kernel:
        *_, cell = [kernel.run(code, store_history=False) for code in cells]
    assert_blames(cell, 2, "y += 1", number=4)


def test_a_grad_that_is_none_names_the_line_of_an_earlier_cell(kernel):
    kernel.ok("a, b = (torch.ones(2, requires_grad=True) for _ in range(2))")
    earlier = kernel.ok("c = a.detach()\n(c * b).sum().backward()")
    cell = kernel.run("a.grad.norm()")
    assert (cell.status, cell.kinds) == ("error", ["error", "display_data", "panels"])
    assert_blames(cell, 1, "c = a.detach()", number=earlier.number)
    assert kernel.run("None.norm()").kinds == ["error"]


def test_the_finding_is_text_and_html_under_the_usual_traceback(kernel):
    cell = kernel.run(BUG)
    assert (cell.status, cell.kinds) == ("error", ["error", "display_data", "panels"])
    assert cell.finding.startswith("error[inplace-mutation]: `y` changed")
    assert "y += 1" in cell.displays[0]["text/html"]

    kernel.ok("%workbench off")
    untraced = kernel.run(BUG)
    assert untraced.kinds == ["error"]
    assert cell.traceback == untraced.traceback.replace(f"[{untraced.number}]", f"[{cell.number}]")


def test_healthy_cells_and_other_errors_show_nothing(kernel):
    assert kernel.ok(f"{FORWARD}\ny.sum().backward()").kinds == []
    assert kernel.run("1 / 0").kinds == ["error"]
    assert kernel.run("def (").kinds == ["error"]
    assert kernel.ok("\n").kinds == []


def test_forward_write_and_backward_in_three_cells(kernel):
    forward, write = kernel.ok(FORWARD), kernel.ok("\n\n# scale\ny *= 2")
    cell = kernel.run("y.sum().backward()")
    assert_blames(cell, 4, "y *= 2", write.number)
    assert f"saved    In[{forward.number}]:1" in cell.finding
    assert f"needed   In[{cell.number}]:1" in cell.finding


def test_identical_cells_keep_their_own_numbers(kernel):
    kernel.ok(FORWARD)
    first, _ = kernel.ok("y += 1"), kernel.ok("y += 1")
    assert_blames(kernel.run("y.sum().backward()"), 1, "y += 1", first.number)


@pytest.mark.parametrize(
    "header",
    [
        "%%time",
        "%%capture",
        "%%workbench",
        "\n%%time\n",
        "%%capture\n%%time",
        "%%workbench\n%%time",
    ],
)
def test_under_cell_magics(kernel, header):
    cell = kernel.run(f"{header}\n{BUG}")
    assert_blames(cell, header.count("\n") + 3, "y += 1")
    assert "`y = y + 1`" in cell.finding


@pytest.mark.parametrize("magic", ["%%time", "%%capture"])
def test_a_function_from_an_earlier_cell_under_a_magic(kernel, magic):
    defining = kernel.ok(f"{magic}\ndef bump(t):\n    t += 1")
    kernel.ok(f"{magic}\ndef bump_other(t):\n    t += 2")
    cell = kernel.run(f"{magic}\n{FORWARD}\nbump(y)\ny.sum().backward()")
    assert_blames(cell, 3, "t += 1", defining.number)


def test_under_a_line_magic(kernel):
    cell = kernel.run(f"{FORWARD}\n%time y.add_(1)\ny.sum().backward()")
    assert_blames(cell, 2, "%time y.add_(1)")


def test_in_a_script_that_is_run(kernel, tmp_path):
    script = tmp_path / "train.py"
    script.write_text(f"import torch\n{BUG}\n")
    assert kernel.run(f"%run {script}").cause.startswith("train.py:3  y += 1")


def test_after_an_await(kernel):
    assert_blames(kernel.run(f"import asyncio\nawait asyncio.sleep(0)\n{BUG}"), 4, "y += 1")


@pytest.mark.parametrize(
    "work", ["torch.nn.functional.relu(y)", "y.sum().backward(retain_graph=True)"]
)
def test_after_an_interrupt(kernel, work):
    # Python drops an interrupt that lands in a finalizer, so the cell asks again until one takes.
    loop = f"""{FORWARD}
import time
for _ in range(10):
    print("started", flush=True)
    deadline = time.time() + 5
    while time.time() < deadline:
        {work}"""
    interrupted = kernel.run(loop, interrupt_on="started")
    assert (interrupted.status, interrupted.displays) == ("error", [])
    assert_blames(kernel.run(BUG), 2, "y += 1")
    assert kernel.ok("torch._C._len_torch_function_stack()").result == "1"


@pytest.mark.parametrize(
    "damage", ["_pop_mode()", "_push_mode(torch.overrides._get_current_function_mode())"]
)
def test_a_mode_that_an_interrupt_dropped_or_doubled_is_set_right(kernel, damage):
    kernel.ok(f"torch.overrides.{damage};")
    assert kernel.ok("torch._C._len_torch_function_stack()").result == "1"


def test_debug_opens_in_the_users_frame(kernel):
    kernel.run("def flatten(image):\n    return image.view(-1)\nflatten(torch.ones(2, 3).t())")
    session = kernel.run("%debug", answers=["p image.stride()", "q"])
    assert "(1, 3)" in session.printed
    assert_blames(kernel.run(BUG), 2, "y += 1")


def test_levels_and_status(kernel):
    def status():
        return kernel.ok("%workbench status").printed

    assert status().startswith("workbench: on, light level; 0 calls and 0 nodes")
    kernel.ok(f"%workbench full\n{FORWARD}")
    assert status().startswith("workbench: on, full level; 2 calls and 2 nodes")
    kernel.ok(f"%workbench off\n{FORWARD}")
    assert status().startswith("workbench: off; 2 calls")
    kernel.ok(f"%workbench on\n{FORWARD}")
    assert status().startswith("workbench: on, light level; 4 calls")
    assert (
        "takes on, off, full, status, show, why, memory, repro or break, not 'of'"
        in kernel.run("%workbench of").printed
    )


@pytest.mark.parametrize("before", ["on", "off"])
def test_the_cell_magic_is_full_for_one_cell(kernel, before):
    kernel.ok(f"%workbench {before}")
    cell = kernel.ok(f"%%workbench\n{FORWARD}\nworkbench.last().nodes[-1].saved[0].name")
    assert cell.result == "'result'"
    assert kernel.run(f"%%workbench\n{BUG}").status == "error"
    state = "on, light" if before == "on" else "off"
    assert kernel.ok("%workbench").printed.startswith(f"workbench: {state}")


def test_the_finding_stays_until_a_backward_pass_gets_through(kernel):
    assert kernel.ok("%workbench show").printed == "workbench: no findings\n"
    failed = kernel.run(f"torch.ones(1, requires_grad=True).backward()\n{BUG}")
    kernel.ok("y.max()")
    # Each picture has a class of its own, by which its widget hides it.
    shown = (kernel.ok("%workbench show").displays, failed.displays)
    assert len({re.sub(r"workbench-still-\w+", "", repr(each)) for each in shown}) == 1
    assert kernel.ok("workbench.last().findings[0].cause.line").result == "3"
    assert kernel.ok(f"{FORWARD}\ny.sum().backward()\nworkbench.last().findings").result == "[]"


def test_a_block_that_traces_or_expects_shows_one_finding(kernel):
    body = BUG.replace("\n", "\n    ")
    assert_blames(kernel.run(f"with workbench.trace():\n    {body}"), 3, "y += 1")
    expected = kernel.ok(f"with workbench.expect('inplace-mutation'):\n    {body}")
    assert_blames(expected, 3, "y += 1")
    assert expected.kinds == ["display_data", "panels"]


def test_a_mode_that_an_interrupt_pushes_back_late_is_removed(kernel):
    kernel.ok("cut_short = torch.overrides._pop_mode_temporarily()\n_ = cut_short.__enter__()")
    kernel.ok("%reload_ext workbench")
    kernel.ok("del cut_short")
    assert kernel.ok("torch._C._len_torch_function_stack()").result == "1"


def test_unloading_leaves_nothing_behind(kernel):
    kernel.ok("import gc; gc.collect()")  # What is left of an earlier test's interrupt.
    kernel.ok("%unload_ext workbench")
    assert kernel.run(BUG).kinds == ["error"]
    assert "not found" in kernel.run("%workbench status").printed
    left = "torch._C._len_torch_function_stack(), 'showtraceback' in vars(get_ipython())"
    assert kernel.ok(left).result == "(0, False)"
    assert "%load_ext workbench" in kernel.run("workbench.last()").traceback


def test_show_and_a_displayed_trace_open_the_panels_on_a_healthy_graph(kernel):
    shown = kernel.ok(f"with workbench.trace() as t:\n    {FORWARD}\nt")
    assert shown.kinds == ["display_data", "panels"]
    assert shown.finding == "<Trace, full: 2 calls, 2 nodes, no findings>"
    assert "data:image/svg+xml" in shown.displays[0]["text/html"]
    assert kernel.ok("%workbench show").kinds == ["display_data", "panels"]
    assert kernel.ok("workbench.trace()").kinds == ["display_data"]


def test_the_panels_can_be_turned_off(kernel):
    cell = kernel.run(f"workbench.configure(panels=False)\n{BUG}")
    kernel.ok("workbench.configure(panels=True)")
    assert cell.kinds == ["error", "display_data"]
    assert "<img" not in cell.displays[0]["text/html"]


def test_nothing_for_drawing_is_imported_until_something_is_shown(tmp_path):
    loaded = "sorted({'anywidget', 'graphviz', 'ipywidgets', 'plotly'} & set(sys.modules))"
    with running_kernel(tmp_path) as kernel:
        kernel.ok(f"%load_ext workbench\nimport sys, torch\n{FORWARD}\ny.sum().backward()")
        assert kernel.ok(loaded).result == "[]"
        kernel.ok("sys.modules['anywidget'] = None")
        cell = kernel.run(BUG)
    assert cell.kinds == ["error", "display_data"]
    assert "pip install anywidget" in cell.displays[0]["text/html"]


def test_old_panels_let_go_of_their_recordings(kernel):
    for _ in range(35):
        kernel.run(BUG)
    count = "import gc; gc.collect(); sum(type(o).__name__ == 'Explorer' for o in gc.get_objects())"
    assert kernel.ok(count).result == "32"
    kernel.ok("%unload_ext workbench")
    assert kernel.ok(count).result == "0"
