"""Choosing a format, checking in a fresh process, and opening only files that hold data."""

import fractions
import io
import json
import os
import sys
import zipfile
from pathlib import Path

import pytest
import torch
from torch.export import Dim

import fxsurgery as fxs
from fxsurgery.export import files
from fxsurgery.export.portable import custom_calls
from tests.export import support
from tests.support import assert_same

FIXTURES = Path(__file__).parents[1] / "fixtures"


@pytest.fixture
def s():
    model = torch.nn.Linear(4, 4).eval()
    return fxs.Surgery(model, (torch.randn(6, 4),), dynamic_shapes=({0: Dim("rows", max=64)},))


def test_a_file_of_format_1_still_gives_the_results_that_it_recorded():
    s = fxs.Surgery(FIXTURES / "every_op.format1.pt2")
    args, _ = s.program.example_inputs
    results, recorded = s.module()(*args)
    assert {op.name for op in custom_calls(s.program).values()} >= {
        f"fxsurgery::{name}" for name in results
    }
    assert len(results) == 15
    assert_same(results, recorded)


def test_a_checked_file_replaces_the_old_one(tmp_path):
    (tmp_path / "m.pt2").write_bytes(b"old")
    module, inputs = support.calling_every_op()
    assert (
        fxs.Surgery(module, inputs).save(str(tmp_path / "m.pt2"), check=True) == tmp_path / "m.pt2"
    )
    assert list(support.contents(tmp_path)) == ["m.pt2"]
    assert_same(fxs.Surgery(tmp_path / "m.pt2").module()(*inputs), module(*inputs))


def test_a_portable_file_is_checked_without_fxsurgery(tmp_path, monkeypatch):
    monkeypatch.setattr(files, "made_portable", lambda program: program)
    fxs.Surgery(torch.sin, (torch.ones(2),)).save(tmp_path / "m.py")
    old = support.contents(tmp_path)
    s = fxs.Surgery(lambda x: fxs.ops.gated(x, x, "silu"), (torch.ones(2, 8),))
    with pytest.raises(fxs.ExportError, match=r"fresh process stopped.*import of fxsurgery"):
        s.save(tmp_path / "m.py", portable=True, check=True)
    assert support.contents(tmp_path) == old


def dropping():
    return fxs.Surgery(lambda x: torch.dropout(x, 0.5, True), (torch.ones(4),))


@pytest.mark.parametrize(
    ("make", "name", "message"),
    [
        (support.with_a_foreign_op, "m.pt2", "would not know export_tests::twice"),
        (support.with_a_users_kernel, "m.py", "would not know fxsurgery_user::export_tanh"),
        (dropping, "m.pte", "dropout draws random numbers"),
    ],
)
def test_what_cannot_be_checked_is_refused(make, name, message, tmp_path):
    with pytest.raises(fxs.ExportError, match=message):
        make().save(tmp_path / name, check=True)
    assert support.contents(tmp_path) == {}


@pytest.mark.parametrize(
    ("name", "backend", "message"),
    [
        ("m.gguf", None, r"end its name with \.pt2, \.pte or \.py"),
        ("m.pt2", "xnnpack", "'xnnpack' with a .pte"),
        ("m.pte", "vulkan", "no backend 'vulkan'"),
        ("m.py", ["xnnpack"], "no backend"),
        ("missing/m.py", None, "folder that exists"),
    ],
)
def test_a_wrong_name_or_backend_is_explained(s, name, backend, message, tmp_path):
    with pytest.raises(fxs.ExportError, match=message):
        s.save(tmp_path / name, backend=backend)
    assert support.contents(tmp_path) == {}


@pytest.mark.parametrize("name", ["m.pt2", "m.py"])
def test_a_private_file_stays_private(s, name, tmp_path):
    s.save(tmp_path / name)
    for path in tmp_path.iterdir():
        path.chmod(0o600)
    s.save(tmp_path / name)
    assert {path.stat().st_mode & 0o777 for path in tmp_path.iterdir()} == {0o600}


def test_a_pipe_is_not_replaced(s, tmp_path):
    os.mkfifo(tmp_path / "pipe")
    with pytest.raises(fxs.ExportError, match="not an ordinary file"):
        s.recipe.save(tmp_path / "pipe")
    assert (tmp_path / "pipe").is_fifo()


def test_weights_are_not_replaced_when_the_source_cannot_be(s, tmp_path):
    (tmp_path / "m.py").mkdir()
    (tmp_path / "m.safetensors").write_bytes(b"old")
    with pytest.raises(fxs.ExportError, match="Is a directory"):
        s.save(tmp_path / "m.py")
    assert (tmp_path / "m.safetensors").read_bytes() == b"old"


@pytest.mark.parametrize(
    ("error", "message"),
    [
        (ModuleNotFoundError(name="executorch"), r'pip install ".\[edge\]"'),
        (OSError("undefined symbol"), r"undefined symbol.*fits one torch"),
    ],
)
def test_a_missing_or_unfit_executorch_is_explained(s, error, message, tmp_path, monkeypatch):
    class Finder:
        def find_spec(self, name, *_):
            if name.startswith("executorch"):
                raise error

    monkeypatch.delitem(sys.modules, "executorch.exir", raising=False)
    monkeypatch.setattr(sys, "meta_path", [Finder(), *sys.meta_path])
    (tmp_path / "m.pte").write_bytes(b"old")
    with pytest.raises(fxs.SurgeryError, match=message):
        s.save(tmp_path / "m.pte")
    assert support.contents(tmp_path) == {"m.pte": b"old"}


def test_running_out_of_gpu_memory_is_explained(s, tmp_path, monkeypatch):
    def exhausted(*_):
        raise torch.OutOfMemoryError("CUDA out of memory")

    monkeypatch.setattr("fxsurgery.export.aoti.write", exhausted)
    (tmp_path / "m.pt2").write_bytes(b"old")
    with pytest.raises(fxs.ExportError, match=r"out of memory.*smaller example"):
        s.save(tmp_path / "m.pt2", backend="aotinductor")
    assert support.contents(tmp_path) == {"m.pt2": b"old"}


def pickled(value):
    buffer = io.BytesIO()
    torch.save(value, buffer)
    return buffer.getvalue()


def in_graph(old, new):
    def edit(members):
        assert old in members["models/model.json"]
        members["models/model.json"] = members["models/model.json"].replace(old, new)

    return edit


def with_member(name, data):
    return lambda members: members.update({name: data})


def with_payload(folder, stored):
    def edit(members):
        payload = {"path_name": stored, "use_pickle": True}
        config = json.dumps({"config": {"extra": payload}})
        members[f"data/{folder}/model_{folder}_config.json"] = config
        members[f"data/{folder}/{stored}"] = OBJECT

    return edit


OBJECT = pickled((fractions.Fraction(1, 2),))
GUARDS = b'"guards_code": ['
EDITS = {
    "pickle of fractions.Fraction in .*sample": with_member("data/sample_inputs/model.pt", OBJECT),
    "pickle of fractions.Fraction in .*weights": with_member("data/weights/model.pt", OBJECT),
    "pickle of fractions.Fraction in 'extra'": with_payload("weights", "weight_9"),
    "a pickled object, 'extra'": with_payload("constants", "opaque_obj_0"),
    "in place of a size, .print": in_graph(b"Symbol(", b"print("),
    "in place of a size, .Add": in_graph(b"Symbol(", b"Add("),
    "in place of a guard": in_graph(GUARDS, GUARDS + b'"print(1)"'),
    "two members of one name": with_member("models/MODEL.json", b"{}"),
    "AOTInductor package": with_member("data/aotinductor/model/model.so", b""),
    "captured on a GPU": in_graph(b'"type": "cpu"', b'"type": "cuda"'),
    "damaged": with_member("models/model.json", b"[1, "),
}


@pytest.mark.parametrize("message", EDITS)
def test_a_file_that_is_more_than_data_never_reaches_the_loader(s, message, tmp_path, monkeypatch):
    with zipfile.ZipFile(s.save(tmp_path / "m.pt2")) as archive:
        members = {name.partition("/")[2]: archive.read(name) for name in archive.namelist()}
    EDITS[message](members)
    with zipfile.ZipFile(tmp_path / "m.pt2", "w") as archive:
        for name, data in members.items():
            archive.writestr(f"m/{name}", data)
    monkeypatch.setattr(torch.export, "load", lambda _: pytest.fail("the file was loaded"))
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    with pytest.raises(fxs.CaptureError, match=message):
        fxs.Surgery(tmp_path / "m.pt2")


def test_computed_sizes_and_guards_are_data(tmp_path):
    def model(x):
        return x.view(2, -1)[:, 1:].repeat(1, 2) / x.shape[0] ** 0.5 if x.shape[0] != 12 else x

    s = fxs.Surgery(model, (torch.randn(8),), dynamic_shapes=({0: Dim.AUTO},))
    loaded = fxs.Surgery(s.save(tmp_path / "m.pt2"))
    assert loaded.program.guards and loaded.program.guards == s.program.guards
    assert_same(loaded.module()(torch.ones(20)), model(torch.ones(20)))


@pytest.mark.parametrize("name", ["m.pt2", "m.py"])
def test_a_lazily_conjugated_weight_is_refused(name, tmp_path):
    turns = torch.polar(torch.ones(3), torch.arange(3.0)).conj()
    with pytest.raises(fxs.ExportError, match="resolve_conj"):
        fxs.Surgery(lambda x: (x * turns).imag, (torch.ones(3),)).save(tmp_path / name)
