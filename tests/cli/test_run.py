import json
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

BUG = """\
import torch
y = torch.ones(3, requires_grad=True).exp()
print("forward done")
y += 1
y.sum().backward()
"""
INTROSPECTS = """\
import os, sys, pickle, atexit
class Config: pass
print(sys.argv, sys.path[0], __name__, __file__, __package__, sorted(globals()))
print("torch" in sys.modules, sys.stdin.read())
atexit.register(lambda: print(len(pickle.dumps(Config()))))
"""


@pytest.fixture(autouse=True)
def _in_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def python(*words):
    command = [sys.executable, *words]
    done = subprocess.run(command, capture_output=True, encoding="utf-8", input="typed")
    return done.returncode, done.stdout, done.stderr


def run(*words):
    return python("-m", "workbench", "run", *words)


def report():
    return json.loads(Path("report.json").read_text())["findings"]


@pytest.mark.parametrize("flags", [[], ["--light"]])
def test_a_failure_is_pythons_own_and_then_the_finding(flags):
    Path("train.py").write_text(BUG)
    status, output, errors = run("--json", "report.json", *flags, "train.py")
    traceback, finding = errors.split("\nerror[inplace-mutation]")
    assert (status, output, traceback) == python("train.py")
    assert "> changed  train.py:4  y += 1" in finding

    (found,) = report()
    path = str(Path("train.py").resolve())
    assert (found["kind"], found["severity"], found["certain"]) == (
        "inplace-mutation",
        "error",
        True,
    )
    assert found["cause"] == {"file": path, "line": 4, "source": "y += 1", "library": None}
    assert found["node"] == {"name": "ExpBackward0", "file": path, "line": 2}
    assert found["fix"]["place"] == found["cause"]
    assert [item["label"] for item in found["evidence"]] == ["saved", "changed", "needed"]


@pytest.mark.parametrize(
    "program", [["app/tool.py"], ["-m", "app.tool"], ["-m", "app"], ["app"]], ids=" ".join
)
def test_a_program_sees_what_it_would_under_python(program):
    Path("app").mkdir()
    Path("app/__init__.py").touch()
    for name in ("tool.py", "__main__.py"):
        Path("app", name).write_text(INTROSPECTS)
    words = [*program, "--light", "-m", "--", "two words"]
    assert run(*words) == python(*words)


@pytest.mark.parametrize(
    "source",
    ["raise SystemExit(3)", "raise SystemExit('why')", "1 / 0", "def (", "raise KeyboardInterrupt"],
)
def test_other_endings_are_unchanged_and_still_reported(source):
    Path("end.py").write_text(source + "\n")
    assert run("--json", "report.json", "end.py") == python("end.py")
    assert report() == []


def test_a_framework_that_catches_the_error_and_exits():
    body = BUG.replace("\n", "\n    ")
    Path("train.py").write_text(
        f"import os\nos.chdir('..')\ntry:\n    {body}\nexcept Exception:\n    exit(4)"
    )
    assert run("--json", "report.json", "train.py")[0] == 4
    assert report()[0]["cause"]["line"] == 7


def test_the_installed_command_and_a_module_in_a_user_package():
    library = Path("site-packages/zoo")
    library.mkdir(parents=True)
    (library / "__init__.py").write_text(BUG)
    Path("train.py").write_text("import sys\nsys.path.append('site-packages')\nimport zoo\n")
    command = [Path(sys.executable).with_name("workbench"), "run", "--json", "report.json"]

    subprocess.run([*command, "-m", "train"], capture_output=True)
    cause = report()[0]["cause"]
    assert (cause["source"], cause["library"]["source"]) == ("import zoo", "y += 1")
    subprocess.run([*command, "--user-package", "zoo", "train.py"], capture_output=True)
    assert report()[0]["cause"]["source"] == "y += 1"


@pytest.mark.parametrize("folder", [".", "paquets, été"])
def test_a_package_that_pip_has_put_among_the_users_files(folder):
    with zipfile.ZipFile("zoo-1.0-py3-none-any.whl", "w") as wheel:
        wheel.writestr("zoo/theirs.py", BUG)
        wheel.writestr(
            "zoo-1.0.dist-info/METADATA", "Metadata-Version: 2.1\nName: zoo\nVersion: 1.0"
        )
        wheel.writestr("zoo-1.0.dist-info/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true")
        wheel.writestr("zoo-1.0.dist-info/RECORD", "")
    python("-m", "pip", "install", "--no-index", "--target", folder, wheel.filename)
    Path(folder, "zoo/mine.py").write_text(BUG)
    for module, line in (("theirs", "import zoo.theirs"), ("mine", "y += 1")):
        program = f"import sys\nsys.path.append({folder!r})\nimport zoo.{module}\n"
        Path("train.py").write_text(program, encoding="utf-8")
        run("--json", "report.json", "train.py")
        assert report()[0]["cause"]["source"] == line


@pytest.mark.parametrize(
    ("name", "prefix", "encoding", "newline"),
    [
        ("données 訓練.py", "# é\n", "utf-8-sig", "\r\n"),
        ("old.py", "# coding: latin-1\n", "latin-1", "\n"),
        ("no_extension", "\x0c\n", "utf-8", "\r"),
    ],
)
def test_scripts_as_other_systems_save_them(name, prefix, encoding, newline):
    source = prefix + BUG.replace("y += 1", "é = 'é'; y += 1")
    Path(name).write_text(source, encoding, newline=newline)
    run("--json", "report.json", name)
    (found,) = report()
    assert (found["cause"]["line"], found["cause"]["source"]) == (5, "é = 'é'; y += 1")
    assert "`y = y + 1`" in found["fix"]["message"]


@pytest.mark.parametrize(
    ("words", "says"),
    [
        (["absent.py"], "cannot open 'absent.py': No such file"),
        (["-m", "absent.tool"], "no module named 'absent'"),
        (["-m", "json.absent"], "no module named 'json.absent'"),
        (["."], "holds no __main__.py"),
        (["bug.ipynb"], "it is a notebook"),
        ([], "needs a script"),
        (["--json", "nowhere/report.json", "ran.py"], "cannot write the report to 'nowhere/"),
        (["--json", ".", "ran.py"], "Is a directory"),
        (["--json", "ran.py", "ran.py"], "that is the script itself"),
        (["--json", "ran.py", "-m", "ran"], "names a Python file"),
        (["--html", "ran.py", "ran.py"], "that is the script itself"),
        (["--html", "out", "--json", "./out", "ran.py"], "name the same file"),
        (["--buffer-mb", "0", "ran.py"], "the buffer takes 1 to 100,000 MB"),
        (["--user-package", "scikit-learn", "ran.py"], "top-level import name"),
    ],
)
def test_bad_input_is_one_line_before_the_program_runs(words, says):
    Path("ran.py").write_text("print('ran')")
    status, output, errors = run(*words)
    assert (status, output, errors.count("\n")) == (2, "", 1)
    assert says in errors
    assert Path("ran.py").read_text() == "print('ran')"


@pytest.mark.parametrize(
    ("source", "title"), [(BUG, "error[inplace-mutation]"), ("", "&lt;Trace, full")]
)
def test_the_page_is_written_and_the_program_is_none_the_wiser(source, title):
    Path("program.py").write_text(source)
    assert run("--html", "page.html", "program.py") == run("program.py")
    page = Path("page.html").read_text("utf-8")
    assert f"<title>{title}" in page
    assert str(Path.cwd()) not in page
