"""The Python examples of each page run, in order, in one namespace."""

import json
import re
import runpy
from pathlib import Path

import pytest

from fxsurgery.ops import registry

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
EXAMPLE = re.compile(r"^```python\n(.*?)^```", re.MULTILINE | re.DOTALL)
WITH_EXAMPLES = [page for page in PAGES if EXAMPLE.search(page.read_text(encoding="utf-8"))]


@pytest.mark.parametrize("page", WITH_EXAMPLES, ids=lambda page: page.name)
def test_examples_run(page, tmp_path, monkeypatch):
    code = "\n".join(EXAMPLE.findall(page.read_text(encoding="utf-8")))
    if "executorch" in code:
        pytest.importorskip("executorch.exir")
    run(code, tmp_path, monkeypatch)


@pytest.mark.gpu
@pytest.mark.parametrize(
    "name", ["docs/architecture.md", "docs/own-kernels.md", "notebooks/06_your_own_kernel.ipynb"]
)
def test_the_examples_kernels_run(name, tmp_path, monkeypatch):
    text = (ROOT / name).read_text(encoding="utf-8")
    parts = EXAMPLE.findall(text)
    if name.endswith(".ipynb"):
        cells = (cell for cell in json.loads(text)["cells"] if cell["cell_type"] == "code")
        parts = ["".join(cell["source"]) for cell in cells]
    code = re.sub(r"fxs\.draw.*", "", "\n".join(parts))  # A GPU server may lack Graphviz.
    s = run(code, tmp_path, monkeypatch)["s"]
    print(s.last_report, s.last_profile)
    assert list(s.last_report.implementations.values()) == ["kernel"]


def run(code, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    script = tmp_path / "example.py"  # Triton and the rule API read their functions' source.
    script.write_text(code, encoding="utf-8")
    try:
        return runpy.run_path(str(script))
    finally:
        for kernel in registry.registered():
            kernel.remove()


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    prose = EXAMPLE.sub("", page.read_text(encoding="utf-8"))
    targets = re.findall(r"\]\((?!https?:|#)([^)#\s]+)", prose)
    assert [target for target in targets if not (page.parent / target).exists()] == []
