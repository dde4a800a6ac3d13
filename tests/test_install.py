"""The two documented ways to install, used from outside the checkout."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import workbench

pytestmark = [pytest.mark.install, pytest.mark.slow]
CHECKOUT = Path(__file__).parent.parent


def wheel(folder):
    pip("wheel", "--no-deps", "--wheel-dir", folder, CHECKOUT)
    (path,) = folder.glob("autodiff_workbench-*.whl")
    return path


def git_url(_folder):
    if not (CHECKOUT / ".git").exists() or not shutil.which("git"):
        pytest.skip("not a git checkout")
    return f"git+{CHECKOUT.as_uri()}"


def pip(*words):
    subprocess.run([sys.executable, "-m", "pip", "--quiet", *words], check=True)


@pytest.mark.parametrize("source", [wheel, git_url])
def test_the_installed_package_diagnoses(source, tmp_path):
    target = tmp_path / "site-packages"
    pip("install", "--no-deps", "--target", target, source(tmp_path))
    (tmp_path / "bug.py").write_text(
        "import sys, torch\nprint(sys.modules['workbench'].__file__)\n"
        "x = torch.ones(2, 3).t()\nx.view(-1)\n"
    )
    done = subprocess.run(
        [target / "bin" / "workbench", "run", "--html", "bug.html", "bug.py"],
        cwd=tmp_path,
        env={**os.environ, "PYTHONPATH": str(target)},
        capture_output=True,
        text=True,
    )
    assert Path(done.stdout.strip()) == target / "workbench" / "__init__.py"
    assert "> laid out  bug.py:3" in done.stderr
    assert "function openPanels" in (tmp_path / "bug.html").read_text("utf-8")


@pytest.mark.parametrize("has_a_compiler", [True, False])
def test_the_status_says_whether_it_was_compiled(has_a_compiler, tmp_path, monkeypatch):
    clone, target = tmp_path / "clone", tmp_path / "site-packages"
    shutil.copytree(
        CHECKOUT, clone, ignore=shutil.ignore_patterns(".*", "binaries", "node_modules")
    )
    monkeypatch.delenv("WORKBENCH_COMPILED", raising=False)
    if not has_a_compiler:
        monkeypatch.setenv("CC", str(tmp_path / "no-compiler"))
    pip("install", "--no-deps", "--target", target, clone)
    cells = "import torch\n%load_ext workbench\n%workbench status\ntorch.ones(2, 3).t().view(-1)"
    done = subprocess.run(
        [sys.executable, "-m", "IPython", "-c", cells],
        cwd=tmp_path,
        env={**os.environ, "PYTHONPATH": str(target), "IPYTHONDIR": str(tmp_path)},
        capture_output=True,
        text=True,
    )
    said = "compiled." if has_a_compiler else "uncompiled, which is slower"
    assert f"The recorder is {said}" in done.stdout
    assert "noncontiguous-view" in done.stdout + done.stderr


def test_the_wheels_plugin_leaves_a_projects_own_workbench_alone(tmp_path):
    programs, project = tmp_path / "env" / "bin", tmp_path / "project"
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", programs.parent], check=True)
    install = ["--python", programs / "python", "install", "--no-compile"]
    pip(*install, "pytest")
    pip(*install, "--no-deps", wheel(tmp_path))
    project.mkdir()
    (project / "workbench.py").write_text("TOOLS = 3\n")
    (project / "test_own.py").write_text("import workbench\ndef test(): assert workbench.TOOLS\n")
    for command in ([programs / "pytest"], [programs / "python", "-m", "pytest"]):
        done = subprocess.run([*command, "-Werror"], cwd=project, capture_output=True, text=True)
        assert "plugins: autodiff-workbench" in done.stdout and "1 passed" in done.stdout


def test_the_extension_is_enabled_in_a_clean_environment_with_no_node(tmp_path):
    programs = tmp_path / "env" / "bin"
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", programs.parent], check=True)
    install = ["--python", programs / "python", "install", "--no-compile"]
    pip(*install, "jupyterlab", "msgspec")  # The server needs none of the other dependencies.
    pip(*install, "--no-deps", wheel(tmp_path))

    def listed(*words):
        clean = {"PATH": str(programs), "HOME": str(tmp_path)}
        command = [programs / "jupyter", *words, "list"]
        done = subprocess.run(command, cwd=tmp_path, env=clean, capture_output=True, text=True)
        return re.sub(r"\x1b\[\d+m", "", done.stdout + done.stderr)

    assert f"autodiff-workbench v{workbench.__version__} enabled OK" in listed("labextension")
    assert re.search(r"workbench\.frontends\.lab +OK", listed("server", "extension"))
