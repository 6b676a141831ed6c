import functools
import os

import pytest

import fxsurgery as fxs
from tests.view import lab

for _package in ("graphviz", "anywidget"):
    pytest.importorskip(_package)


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
