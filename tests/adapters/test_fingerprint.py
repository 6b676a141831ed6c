from pathlib import Path

import pytest

from fxsurgery import adapters, passes
from fxsurgery.adapters import fingerprint


@pytest.mark.parametrize(
    "source", ["kernels/pointwise.py", "kernels/gemm/cutedsl/cutedsl_gemm.py", "ops/gradient.py"]
)
def test_inductors_cache_key_follows_our_sources(source, monkeypatch):
    read = Path.read_bytes

    def key():
        fingerprint._own_sources.cache_clear()
        return adapters.inductor_pass(passes.replace_with_triton).uuid()

    before = key()
    with monkeypatch.context() as patch:
        patch.setattr(Path, "read_bytes", lambda path: read(path) + b"#" * path.match(source))
        assert key() not in (before, None)
    assert key() == before
