import functools
import os

import pytest

import fxsurgery as fxs
from tests.view import lab


def pytest_runtest_setup(item):
    for package in () if item.path.name == "test_on_gpu.py" else ("graphviz", "anywidget"):
        pytest.importorskip(package)


@functools.cache
def _llama():
    return fxs.Surgery(*fxs.demo.tiny_llama()).program


@pytest.fixture
def s():
    """A fresh history on the four-layer demo model."""
    return fxs.Surgery(_llama())


@pytest.fixture(scope="module")
def browser():
    if lab.find_chromium() is None:
        reason = "needs Chromium on PATH (Debian: apt-get install chromium)"
        if os.environ.get("FXSURGERY_REQUIRE_BROWSER") == "1":
            pytest.fail(f"FXSURGERY_REQUIRE_BROWSER=1, and this test {reason}")
        pytest.skip(reason)
    with lab.chromium() as started:
        yield started


@pytest.fixture(scope="session")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("lab")


@pytest.fixture(scope="session")
def address(folder):
    with lab.server(folder) as started:
        yield started


@pytest.fixture(scope="module")
def session(browser, address, request):
    """Each module has a page of its own on the one server and kernel."""
    # In a shared workspace, JupyterLab would reopen the tabs of the page before.
    own = address.replace("lab/tree", f"lab/workspaces/{request.path.stem}/tree")
    notebook = lab.Notebook(browser, own)
    notebook.run(lab.PRELUDE)
    yield notebook
    notebook.clear()
    notebook.command("docmanager:save")
    notebook.page.close()


@pytest.fixture
def notebook(session):
    session.clear()
    session.errors.clear()
    yield session
    assert session.errors == []
    hosts = {url.split("/")[2].split(":")[0] for url in session.requests if url.startswith("http")}
    assert hosts <= {"127.0.0.1"}


@pytest.fixture
def bench(notebook):
    return notebook.show(lab.FRESH + "s")
