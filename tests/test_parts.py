"""Models that do not export whole."""

import copy

import pytest
import torch
from torch import nn
from torch.export import Dim

import fxsurgery as fxs
from fxsurgery import passes
from tests.support import assert_same, hugging_face

pytestmark = pytest.mark.filterwarnings("error::fxsurgery.SurgeryWarning")
X = torch.randn(4, 8, generator=torch.Generator().manual_seed(0))


class Layer(nn.Module):
    def __init__(self, index, scaled=False):
        super().__init__()
        self.gate, self.up = nn.Linear(8, 8), nn.Linear(8, 8)
        self.index, self.scaled = index, scaled

    def forward(self, x):
        return self.gate(x) * self.up(x) + (self.index if self.scaled else 1)


class Branching(nn.Module):
    def __init__(self, *layers):
        super().__init__()
        self.layers = nn.ModuleList(layers or map(Layer, range(3)))
        self.eval()

    def forward(self, x):
        for layer in self.layers:
            x = layer(x if x.sum() > 0 else -x)
        return x

    def twice(self, x):
        return self(self(x))


@pytest.fixture
def exports(monkeypatch):
    made, export = [], torch.export.export
    monkeypatch.setattr(torch.export, "export", lambda *a, **k: made.append(a) or export(*a, **k))
    return made


def test_the_error_names_the_line_and_suggests_parts():
    with pytest.raises(fxs.CaptureError, match=r"(?s)parts='auto'.*test_parts.py:\d+: x = layer"):
        fxs.Surgery(Branching(), X)


def test_parts_are_entries_with_their_real_inputs(exports, tmp_path):
    model = Branching()
    s = fxs.Surgery(model, X, parts="layers.*")
    assert list(s.entries) == ["layers.0", "layers.1", "layers.2"] and len(exports) == 1
    first = model.layers[0](X if X.sum() > 0 else -X)
    assert_same(s.entries["layers.1"].example_inputs[0][0], first if first.sum() > 0 else -first)
    assert len(s.apply(passes.merge_linears, within="layers.1").matches) == 1
    assert len(s.apply(passes.merge_linears).matches) == 2
    s.verify().raise_if_failed(strict=True)

    module = s.module()
    assert type(module) is Branching and module.state_dict().keys() == model.state_dict().keys()
    assert module.layers[0].up.weight.data_ptr() == model.layers[0].up.weight.data_ptr()
    assert_same(module.twice(-X), model.twice(-X))
    assert_same(copy.deepcopy(module)(X), model(X))
    loaded = fxs.Surgery(s.save(tmp_path / "m.pt2")).module()
    assert_same(getattr(loaded, "layers.2")(X), model.layers[2](X))
    again = fxs.Surgery(model, X, parts="auto")
    again.replay(s.recipe)
    assert_same(again.module()(X), model(X))


def test_a_step_changes_the_copy_and_not_the_model():
    model = Branching()
    expected, s = model(X), fxs.Surgery(model, X, parts=["layers.2"])
    s.insert_after("add", torch.neg)
    assert_same(s.module()(X), -expected)
    assert_same(model(X), expected)


def test_layers_that_read_their_index_are_traced_apart(exports):
    model = Branching(*(Layer(index, scaled=True) for index in (0, 1, 1)))
    assert_same(fxs.Surgery(model, X, parts="layers.*").module()(X), model(X))
    assert len(exports) == 2


class Counting(nn.Module):
    def __init__(self):
        super().__init__()
        self.calls, self.inner = 0, Layer(0)

    def forward(self, x):
        self.calls += 1
        return self.inner(x) * self.calls


def test_auto_takes_the_largest_parts_and_explains_the_rest():
    model = Branching(Layer(0), Branching(Layer(0)), Counting())
    model.spare = Layer(0)
    s = fxs.Surgery(model.eval(), X, parts="auto")
    assert list(s.entries) == ["layers.0", "layers.1.layers.0", "layers.2.inner"]
    assert "x.sum() > 0" in s.left_in_python["layers.1"]
    assert "attribute calls" in s.left_in_python["layers.2"]
    assert "not called" in s.left_in_python["spare"]
    assert model.layers[2].calls == 0
    assert_same(s.module().twice(X), model.twice(X))
    assert list(fxs.Surgery(Layer(0).eval(), X, parts="auto").entries) == ["forward"]


def test_python_and_parts_share_state():
    class Summing(nn.Module):
        def __init__(self, writes):
            super().__init__()
            self.writes = writes
            self.register_buffer("total", torch.ones(8))

        def forward(self, x):
            if self.writes:
                self.total.add_(x.mean(0))
            return x + self.total.sin()

    class Model(Branching):
        def forward(self, x):
            self.layers[1].total.copy_(self.layers[0].total * 2)
            return super().forward(x)

    model = Model(Summing(True), Summing(False))
    s = fxs.Surgery(model, X, parts="layers.*")
    s.apply(passes.cleanup)
    found = s.module().twice(X)
    assert_same(model.layers[0].total, torch.ones(8))
    assert_same(found, model.twice(X))


def test_a_part_with_control_flow():
    class Choosing(nn.Module):
        def forward(self, x):
            return torch.cond(x.mean() > 1, torch.sin, torch.cos, (x,))

    model = Branching(Choosing())
    assert_same(fxs.Surgery(model, X, parts="auto").module()(X), model(X))


def test_hooks_run_once():
    model = Branching()
    model.layers[0].register_forward_hook(lambda module, args, result: result + 1)
    model.layers[1].up.register_forward_hook(lambda module, args, result: result + 1)
    assert_same(fxs.Surgery(model, X, parts="layers.*").module()(X), model(X))


def test_other_sizes():
    class Split(Branching):
        def forward(self, x):
            return torch.cat([self.layers[0](rows) for rows in x.split(3)])

    model, wide = Branching(), torch.randn(5, 8)
    with pytest.warns(fxs.SurgeryWarning, match="own Python for this call"):
        assert_same(fxs.Surgery(model, X, parts="layers.0").module()(wide), model(wide))
    s = fxs.Surgery(model, X, parts="layers.*", dynamic_shapes={"layers.*": ({0: Dim("n")},)})
    assert_same(s.module()(wide), model(wide))
    model = Split()
    assert_same(fxs.Surgery(model, wide, parts="layers.0").module()(wide), model(wide))


def test_the_layers_of_a_decoder(exports):
    model, (ids,), _ = hugging_face("Llama")
    s = fxs.Surgery(model, ids, parts="model.layers.*")
    assert len(s.entries) == 2 and len(exports) == 1
    assert len(s.apply(passes.fuse_rms_norm).matches) == 4
    module = s.module()
    assert_same(module(ids).logits, model(ids).logits)
    with pytest.warns(fxs.SurgeryWarning, match="own Python"):
        assert_same(module.generate(ids, max_new_tokens=2), model.generate(ids, max_new_tokens=2))


def test_a_decoder_that_differs_without_its_cache():
    class Decoder(Branching):
        config = None

        def forward(self, x, use_cache=True):
            return super().forward(x) * (1 if use_cache else 2)

    with pytest.warns(fxs.SurgeryWarning, match="use_cache=False, and then output differs"):
        fxs.Surgery(Decoder(), X, parts="auto")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"parts": "layers"}, r"write 'layers\.\*'"),
        ({"parts": "layer.0"}, "Did you mean"),
        ({"parts": 3}, "must be 'auto'"),
        ({"parts": "layers.*"}, "layers.0 cannot be a part"),
        ({"parts": "auto", "dynamic_shapes": ({0: Dim("n")},)}, "goes by part"),
        ({"parts": "auto", "entries": {"twice": X}}, "not both"),
        ({"parts": "auto", "kwargs": {"y": X}}, "runs the model once"),
    ],
)
def test_bad_input(options, message):
    with pytest.raises(fxs.CaptureError, match=message):
        fxs.Surgery(Branching(Counting()), X, **options)
