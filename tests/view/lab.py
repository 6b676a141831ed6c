"""A real JupyterLab on loopback, driven in Chromium."""

import contextlib
import json
import os
import secrets
import shutil
import subprocess
import sys
import time
import urllib.request
from pathlib import Path

ROOT = Path(__file__).parents[2]
_QUIET_BROWSER = [
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
]
_QUIET_LAB = [
    "--ServerApp.ip=127.0.0.1",
    "--ServerApp.port=0",
    "--ServerApp.allow_root=True",
    "--LabApp.expose_app_in_browser=True",
    "--LabApp.extension_manager=readonly",
    "--LabApp.news_url=None",
    "--LabApp.check_for_updates_class=jupyterlab.NeverCheckForUpdate",
]
_SETTINGS = {
    "apputils-extension/notification": {"fetchNews": "false"},
    "notebook-extension/tracker": {"windowingMode": "none"},
}
PRELUDE = """
import time, torch, fxsurgery as fxs
from fxsurgery import passes
llama = fxs.Surgery(*fxs.demo.tiny_llama(layers=3)).program
"""
FRESH = "s = fxs.Surgery(llama)\n"
_SHOWN = ".fxs-panes:not([inert])"
_RUN_CELL = """async ([source, wait]) => {
    const app = window.jupyterapp, notebook = app.shell.currentWidget.content;
    notebook.model.sharedModel.addCell({cell_type: "code", source, metadata: {trusted: true}});
    notebook.deselectAll();
    notebook.activeCellIndex = notebook.widgets.length - 1;
    const running = app.commands.execute("notebook:run-cell");
    const late = (_, fail) => setTimeout(() => fail(new Error("The cell has not ended")), 120_000);
    if (wait) await Promise.race([running, new Promise(late)]);
    return notebook.widgets.at(-1).model.outputs.toJSON();
}"""
_IS_READY = """() => {
    const kernel = window.jupyterapp?.shell.currentWidget?.sessionContext?.session?.kernel;
    return kernel?.connectionStatus === "connected" && kernel.status === "idle";
}"""


def find_chromium():
    names = ("chromium", "chromium-browser", "google-chrome")
    return next(filter(None, map(shutil.which, names)), None)


@contextlib.contextmanager
def chromium():
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=find_chromium(), args=_QUIET_BROWSER)
        try:
            yield browser
        finally:
            browser.close()


@contextlib.contextmanager
def server(folder):
    """Serve ``folder`` with settings of its own, and yield a notebook's address."""
    private = folder / ".jupyter"
    for name, values in _SETTINGS.items():
        file = private / "settings" / "@jupyterlab" / f"{name}.jupyterlab-settings"
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_text(json.dumps(values))
    kernel = {"name": "python3", "display_name": "Python 3"}
    empty = {"cells": [], "metadata": {"kernelspec": kernel}, "nbformat": 4, "nbformat_minor": 5}
    (folder / "surgery.ipynb").write_text(json.dumps(empty))
    token = secrets.token_hex(16)
    environment = {
        **os.environ,
        "PATH": os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]]),
        "PYTHONPATH": str(ROOT),
        "JUPYTER_TOKEN": token,
        "JUPYTERLAB_SETTINGS_DIR": str(private / "settings"),
        "JUPYTERLAB_WORKSPACES_DIR": str(private / "workspaces"),
        **{f"JUPYTER_{kind}_DIR": str(private) for kind in ("CONFIG", "DATA", "RUNTIME")},
        "IPYTHONDIR": str(private),
        "OMP_NUM_THREADS": "1",
    }
    command = [sys.executable, "-m", "jupyterlab", "--no-browser", *_QUIET_LAB]
    with open(private / "log", "w") as log:
        process = subprocess.Popen(command, cwd=folder, env=environment, stdout=log, stderr=log)
    try:
        yield f"{_address(private, process)}lab/tree/surgery.ipynb?token={token}"
    finally:
        process.terminate()
        try:
            process.wait(20)
        except subprocess.TimeoutExpired:
            process.kill()


def _address(private, process):
    deadline = time.monotonic() + 90
    while time.monotonic() < deadline and process.poll() is None:
        with contextlib.suppress(OSError, ValueError):
            url = json.loads((private / f"jpserver-{process.pid}.json").read_text())["url"]
            direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
            direct.open(f"{url}api", timeout=5).close()
            return url
        time.sleep(0.2)
    raise RuntimeError(f"JupyterLab did not start:\n{(private / 'log').read_text()}")


class Notebook:
    """``errors`` collects the console's, and ``requests`` every address that the page asks for."""

    def __init__(self, browser, address, width=1280, height=900, scale=1):
        self.page = browser.new_page(
            viewport={"width": width, "height": height},
            device_scale_factor=scale,
            permissions=["clipboard-read", "clipboard-write"],
        )
        self.page.set_default_timeout(60_000)
        self.page.goto(address)
        self.page.wait_for_function(_IS_READY)
        self.errors, self.requests = [], []
        self._collects = True
        self.page.on("console", lambda m: m.type == "error" and self._note(m.text))
        self.page.on("pageerror", lambda error: self._note(str(error)))
        self.page.on("request", lambda request: self.requests.append(request.url))

    def _note(self, error):
        if self._collects:
            self.errors.append(error)

    def open_without_kernel(self, path):
        """From then on JupyterLab's own widget manager raises at any time, so do this last."""
        assert self.errors == []
        self._collects = False
        self.command("docmanager:open", path=path, kernelPreference={"shouldStart": False})

    def command(self, name, **arguments):
        script = "async (call) => { await window.jupyterapp.commands.execute(...call) }"
        self.page.evaluate(script, [name, arguments])

    def run(self, source):
        """Run a new last cell, and return what it printed."""
        outputs = self.page.evaluate(_RUN_CELL, [source, True])
        for output in outputs:
            assert output["output_type"] != "error", "\n".join(output["traceback"])
        return "".join("".join(o["text"]) for o in outputs if o.get("name") == "stdout").strip()

    def start(self, source):
        """Run a new last cell without waiting for it, and return the cell."""
        self.page.evaluate(_RUN_CELL, [source, False])
        return self.last_cell()

    def last_cell(self):
        cells = self.page.locator(".jp-CodeCell")
        return cells.nth(cells.count() - 1)

    def show(self, source):
        """Run a cell that ends in a workbench, and return the workbench."""
        self.run(source)
        bench = Bench(self.last_cell().locator(".fxs"))
        bench.root.locator(".fxs-graph").wait_for()
        bench.root.evaluate("element => element.scrollIntoView({block: 'center'})")
        return bench.settled()

    def clear(self):
        self.page.evaluate(
            """() => {
                const cells = window.jupyterapp.shell.currentWidget.content.model.sharedModel;
                cells.deleteCellRange(0, cells.cells.length);
            }"""
        )

    def set_theme(self, name):
        self.command("apputils:change-theme", theme=f"JupyterLab {name}")
        self.page.locator(f"body[data-jp-theme-name='JupyterLab {name}']").wait_for(
            state="attached"
        )
        self.page.locator("#jupyterlab-splash").wait_for(state="detached")


class Bench:
    """One workbench on the page. Each action waits for the kernel's answer."""

    def __init__(self, root):
        self.root = root

    def __call__(self, selector):
        return self.root.locator(selector)

    def settled(self):
        self.root.and_(self.root.page.locator("[aria-busy=false]")).wait_for()
        return self

    def button(self, name, role="button"):
        return self.root.get_by_role(role, name=name, exact=True).first

    def press(self, name, role="button"):
        self.button(name, role).click()
        return self.settled()

    def choose(self, name):
        """Open a pass's card, and wait for its matches."""
        self.press("Passes", "tab").press(name)
        self(".fxs-open .fxs-count").filter(has_not_text="…").wait_for()
        return self

    def box(self, key):
        return self(f"{_SHOWN} [data-key={json.dumps(key, ensure_ascii=False)}]")

    def toggle(self, key):
        self.press("Fit").box(key).locator(".toggle").click()
        return self.settled()

    def search(self, query):
        field = self.root.get_by_role("searchbox")
        field.fill(query)
        field.press("Enter")
        self(".fxs-canvas:focus").wait_for()
        return self.settled()

    def titles(self, selector=".box"):
        return self(f"{_SHOWN} {selector} > text.title").all_text_contents()
