""".onnx files, judged by ONNX Runtime against eager."""

import sys

import pytest
import torch
from torch import nn
from torch.export import Dim

import fxsurgery as fxs
from fxsurgery import passes
from tests.export import support
from tests.support import assert_same

onnxruntime = pytest.importorskip("onnxruntime")
pytest.importorskip("onnxscript")


def run(path, **inputs):
    session = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])
    results = session.run(None, {name: x.numpy() for name, x in inputs.items()})
    names = [output.name for output in session.get_outputs()]
    return session, dict(zip(names, map(torch.from_numpy, results), strict=True))


def test_our_operators_are_inlined_and_sizes_stay_dynamic(tmp_path, monkeypatch):
    monkeypatch.setattr("fxsurgery.export.onnx_file._MOST_BYTES_INSIDE", 1000)
    model, (ids,) = fxs.demo.tiny_llama(1, torch.float32)
    s = fxs.Surgery(model, ids, dynamic_shapes=({0: Dim("batch"), 1: Dim.DYNAMIC},))
    assert s.apply(passes.replace_with_triton).matches
    path = s.save(tmp_path / "m.onnx", check=True)
    assert set(support.contents(tmp_path)) == {"m.onnx", "m.onnx.data"}
    other = torch.randint(256, (3, 7))
    session, results = run(path, input_ids=other)
    assert session.get_inputs()[0].shape[0] == session.get_outputs()[0].shape[0] == "batch"
    assert_same(results["output"], model(other))


def test_outputs_are_named_and_constants_and_a_small_eps_are_handled(tmp_path):
    def model(x, times, unused):
        scaled = x / (x.abs() + 1e-12) * times
        return {"scaled": scaled, "none": None, "more": (scaled, 3, x), "x": x + 1}

    x = torch.tensor([0.0, 2.0])
    s = fxs.Surgery(model, (x, 2, x))
    _, results = run(s.save(tmp_path / "m.onnx"), x=x, unused=x)
    assert list(results) == ["scaled", "more_0", "more_2", "x_1"]
    assert_same(list(results.values()), [x, x, x, x + 1])
    assert list(support.contents(tmp_path)) == ["m.onnx"]


def test_a_file_that_computes_something_else_is_not_written(tmp_path, monkeypatch):
    x = torch.ones(3)
    other = fxs.Surgery(lambda x: x.cos(), x).exported()
    monkeypatch.setattr("fxsurgery.export.onnx_file.isolated", lambda _: other)
    with pytest.raises(fxs.ExportError, match=r"check of m.onnx failed.*relative error"):
        fxs.Surgery(lambda x: x.sin(), x).save(tmp_path / "m.onnx", check=True)
    assert support.contents(tmp_path) == {}


class Counter(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("total", torch.zeros(3))

    def forward(self, x):
        return self.total.add_(x) * 2


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda x: fxs.Surgery(Counter().eval(), x), "no state, but the model writes to total"),
        (lambda x: fxs.Surgery(lambda x: x.mul_(2) + 1, x), "writes to x"),
        (lambda x: fxs.Surgery(torch.sin, x.bfloat16()), "float32 or float16"),
        (lambda x: fxs.Surgery(torch.fft.fft, x), "view_as_real"),
        (
            lambda x: fxs.Surgery(lambda x: torch.special.zeta(x + 1, x), x),
            "cannot translate.*zeta",
        ),
        (lambda x: fxs.Surgery(lambda x: x.sum().item(), x), "is a dynamic number"),
        (lambda x: support.with_a_foreign_op(), "ONNX does not know"),
    ],
)
def test_what_onnx_cannot_hold_is_refused_by_name(make, message, tmp_path):
    (tmp_path / "m.onnx").write_bytes(b"old")
    with pytest.raises(fxs.ExportError, match=message):
        make(torch.ones(3)).save(tmp_path / "m.onnx", check=True)
    assert support.contents(tmp_path) == {"m.onnx": b"old"}


def test_a_missing_extra_is_named(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "onnxscript", None)
    with pytest.raises(fxs.ExportError, match=r'pip install ".\[onnx\]"'):
        fxs.Surgery(torch.sin, torch.ones(3)).save(tmp_path / "m.onnx")
