"""A real JupyterLab in a real Chromium."""

import contextlib
import json
import os
import secrets
import shutil
import socket
import subprocess
import sys
import time
import urllib.request
from pathlib import Path

import nbformat
import pytest

TIMEOUT_MS = 60_000
BUNDLE = Path(__file__).parent.parent / "extensions" / "prebuilt"


def unavailable(reason):
    (pytest.fail if os.environ.get("CI") else pytest.skip)(reason)


@contextlib.contextmanager
def running_chromium():
    program = next(
        filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None
    )
    if program is None:
        unavailable("no Chromium on PATH")
    try:
        from playwright.sync_api import expect, sync_playwright
    except ImportError:
        unavailable("Playwright is not installed")
    expect.set_options(timeout=30_000)
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=program)
        yield browser
        browser.close()


class Lab:
    def __init__(self, folder, address, token):
        self.folder, self._address, self._token = folder, address, token

    def request(self, path, method="GET"):
        headers = {"Authorization": f"token {self._token}"}
        request = urllib.request.Request(
            f"{self._address}/api/{path}", None, headers, method=method
        )
        with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request) as reply:
            return json.loads(reply.read() or "null")

    def stop_kernels(self):
        for session in self.request("sessions"):
            self.request(f"sessions/{session['id']}", "DELETE")

    def add_kernel(self, name, env=None):
        argv = [sys.executable, "-m", "ipykernel_launcher", "-f", "{connection_file}"]
        spec = {"argv": argv, "display_name": "Python 3", "language": "python", "env": env or {}}
        _write_json(self.folder.parent / "home/kernels" / name / "kernel.json", spec)

    def write(self, name, cells, kernel="here"):
        notebook = nbformat.v4.new_notebook(cells=list(map(nbformat.v4.new_code_cell, cells)))
        notebook.metadata.kernelspec = {"name": kernel, "display_name": "Python 3"}
        nbformat.write(notebook, self.folder / name)

    def visit(self, page, path=None):
        page.set_default_timeout(TIMEOUT_MS)
        path = path or f"lab/workspaces/{secrets.token_hex(4)}"
        page.goto(f"{self._address}/{path}?token={self._token}")
        page.wait_for_selector(".jp-Launcher" if path.startswith("lab") else "#main-panel")
        return Notebook(page)

    def open(self, page, name, with_kernel=True, app="lab"):
        """`app` is `lab`, or `notebook` for Notebook 7."""
        notebook = self.visit(page, None if app == "lab" else f"notebooks/{name}")
        if app == "lab":
            preference = {"shouldStart": with_kernel}
            notebook.command("docmanager:open", path=name, kernelPreference=preference)
        context = "jupyterapp.shell.currentWidget?.sessionContext"
        page.wait_for_function(
            f"{context}?.kernelDisplayStatus == 'idle'" if with_kernel else f"{context}?.isReady"
        )
        return notebook


class Notebook:
    def __init__(self, page):
        self.page = page

    def command(self, name, **arguments):
        self.page.evaluate(
            "async ([name, args]) => { await jupyterapp.commands.execute(name, args) }",
            [name, arguments],
        )

    def start_running(self, index):
        self.page.evaluate(
            """index => {
                jupyterapp.shell.currentWidget.content.activeCellIndex = index;
                window.running = jupyterapp.commands.execute("notebook:run-cell");
            }""",
            index,
        )

    def run(self, index):
        """Gives the cell, once it has finished."""
        self.start_running(index)
        self.page.evaluate("async () => { await running }")
        return self.cell(index)

    def cell(self, index):
        return self.page.locator(".jp-Notebook .jp-CodeCell").nth(index)

    def source(self, index):
        cells = "jupyterapp.shell.currentWidget.model.cells"
        return self.page.evaluate(f"{cells}.get({index}).sharedModel.getSource()")

    def set_source(self, index, text):
        cells = "jupyterapp.shell.currentWidget.model.cells"
        self.page.evaluate(f"text => {cells}.get({index}).sharedModel.setSource(text)", text)

    def restart(self):
        context = "jupyterapp.shell.currentWidget.sessionContext"
        self.page.evaluate(f"async () => {{ await {context}.restartKernel() }}")
        self.page.wait_for_function(f"{context}.kernelDisplayStatus == 'idle'")

    def pick_from_palette(self, label):
        self.command("apputils:activate-command-palette")
        self.page.keyboard.type(label)
        self.page.locator(".lm-CommandPalette-item", has_text=label).click()

    def use_theme(self, name):
        self.command("apputils:change-theme", theme=f"JupyterLab {name}")
        self.page.wait_for_selector(
            f"body[data-jp-theme-name='JupyterLab {name}']", state="attached"
        )
        self.page.wait_for_selector("#jupyterlab-splash", state="detached")


def _write_json(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(content))


@contextlib.contextmanager
def running_lab(folder):
    home, notebooks = folder / "home", folder / "notebooks"
    notebooks.mkdir(parents=True)
    # Ahead of the installed copy, which is only as new as the last install.
    shutil.copytree(BUNDLE, home / "labextensions/autodiff-workbench")
    settings = home / "lab/user-settings/@jupyterlab"
    _write_json(
        settings / "apputils-extension/notification.jupyterlab-settings", {"fetchNews": "false"}
    )
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    token = secrets.token_hex(16)
    options = [
        *("--no-browser", "--allow-root", "--ip=127.0.0.1", f"--port={port}"),
        f"--IdentityProvider.token={token}",
        "--LabApp.expose_app_in_browser=True",
        "--JupyterNotebookApp.expose_app_in_browser=True",
        "--LabApp.extension_manager=readonly",
        "--LabApp.check_for_updates_class=jupyterlab.NeverCheckForUpdate",
    ]
    names = "JUPYTER_CONFIG_DIR", "JUPYTER_DATA_DIR", "JUPYTER_PATH", "IPYTHONDIR"
    folders = dict.fromkeys(names, str(home))
    with open(folder / "lab.log", "w") as log:
        server = subprocess.Popen(
            [sys.executable, "-m", "jupyterlab", *options],
            cwd=notebooks,
            env=os.environ | folders,
            stdout=log,
            stderr=log,
        )
    try:
        lab = Lab(notebooks, f"http://127.0.0.1:{port}", token)
        lab.add_kernel("here")
        for _ in range(TIMEOUT_MS // 200):
            assert server.poll() is None, (folder / "lab.log").read_text()
            with contextlib.suppress(OSError):
                lab.request("status")
                break
            time.sleep(0.2)
        yield lab
    finally:
        server.terminate()
        with contextlib.suppress(subprocess.TimeoutExpired):
            server.wait(10)
        server.kill()  # It can hang in its own shutdown.
        server.wait()
