"""Damaged files are refused, whole ones are not, and a full disk is an error like any other."""

import dataclasses
import resource
import signal
import zipfile
from contextlib import contextmanager

import pytest
import torch
from torch import nn
from torch.utils import _pytree as pytree

import fxsurgery as fxs
from fxsurgery.export import writing
from tests.support import assert_same

X = torch.randn(2, 64)


class Layer(nn.Linear):
    def __init__(self):
        super().__init__(64, 64)
        self.table = torch.randn(64)
        self.eval()

    def forward(self, x):
        return super().forward(x) * self.table * 0.375


@pytest.mark.parametrize("part", ["weight", "table", "example", "literal"])
def test_a_flipped_bit_is_noticed(part, tmp_path):
    layer = Layer()
    path = fxs.Surgery(layer, (X,)).save(tmp_path / "m.pt2")
    held = {"weight": layer.weight, "table": layer.table, "example": X}.get(part)
    data = bytearray(path.read_bytes())
    data[data.index(b"0.375" if held is None else held.detach().numpy().tobytes()) + 3] ^= 1
    path.write_bytes(data)
    with pytest.raises(fxs.CaptureError, match="does not match its checksum"):
        fxs.Surgery(path)


@pytest.mark.parametrize(
    ("name", "extra"),
    [
        ("m.pt2", {"tokenizer_config.json": "{}", "generation_config.json": "[]"}),
        ("m.pt2", {"notes.pt": "text", "models/card.json": "?", "aotinductor/log": ""}),
        ("m.pt2", {"README": "", "readme": ""}),
        ("serialized_model.pt2", {}),
        ("models.pt2", {}),
    ],
)
def test_ordinary_files_open(tmp_path, name, extra):
    layer = Layer()
    torch.export.save(torch.export.export(layer, (X,)), tmp_path / name, extra_files=extra)
    assert_same(fxs.Surgery(tmp_path / name).module()(X), layer(X))


def saved_by_another_process(result, path):
    """A file that names its output class as one that this process does not know."""
    module = nn.Module()
    module.forward = result
    torch.export.save(torch.export.export(module, (X,)), path)
    with zipfile.ZipFile(path) as archive:
        members = {name: archive.read(name) for name in archive.namelist()}
    with zipfile.ZipFile(path, "w") as archive:
        for name, data in members.items():
            archive.writestr(name, data.replace(b".Scores", b".Unknown"))
    return path


def test_a_hugging_face_output_class_of_the_users_own(tmp_path):
    from transformers.utils import ModelOutput

    @dataclasses.dataclass
    class Scores(ModelOutput):
        logits: torch.Tensor = None
        loss: torch.Tensor = None
        states: tuple = None

    def forward(x):
        return Scores(logits=x + 1, states=(x * 2, x * 3))

    forward(X)
    known = dict(pytree.SERIALIZED_TYPE_TO_PYTHON_TYPE)
    s = fxs.Surgery(saved_by_another_process(forward, tmp_path / "m.pt2"))
    assert known == pytree.SERIALIZED_TYPE_TO_PYTHON_TYPE
    for each in (s, fxs.Surgery(s.save(tmp_path / "again.pt2"))):
        result = each.module()(X)
        assert_same((result.logits, result["states"]), (X + 1, (X * 2, X * 3)))


def test_another_unknown_output_class_is_named(tmp_path):
    @dataclasses.dataclass
    class Scores:
        logits: torch.Tensor

    torch.export.register_dataclass(Scores, serialized_type_name="mine.Scores")
    with pytest.raises(fxs.CaptureError, match=r"returns a mine\.Unknown.* Import the code"):
        fxs.Surgery(saved_by_another_process(lambda x: Scores(x + 1), tmp_path / "m.pt2"))


@contextmanager
def room_for(size):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)  # Python ignores the signal that follows.
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("m.pt2", {}),
        ("m.pt2", {"portable": True}),
        ("m.py", {}),
        pytest.param("m.pte", {}, marks=pytest.mark.edge),
    ],
)
def test_a_full_disk_is_an_error(name, options, tmp_path):
    s = fxs.Surgery(nn.Linear(2048, 2048).eval(), (torch.randn(2, 2048),))
    with room_for(12 << 20), pytest.raises(fxs.ExportError, match="has room"):
        s.save(tmp_path / name, **options)
    assert not list(tmp_path.iterdir())


def test_ctrl_c_while_the_archive_is_written(tmp_path, monkeypatch):
    def pressed_once(data):
        monkeypatch.undo()
        signal.raise_signal(signal.SIGINT)
        return memoryview(data)

    s = fxs.Surgery(Layer(), (X,))
    monkeypatch.setattr(writing, "memoryview", pressed_once, raising=False)
    with pytest.raises(KeyboardInterrupt):
        s.save(tmp_path / "m.pt2")
    assert not list(tmp_path.iterdir())
