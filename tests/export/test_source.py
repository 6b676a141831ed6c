"""Programs written out as Python run, and the model's text stays text."""

import ast
import itertools
import runpy

import pytest
import torch
from safetensors.torch import load_file, save
from torch import nn
from torch.export import Dim

import fxsurgery as fxs
from fxsurgery import passes
from tests.cases import CASES
from tests.export import support
from tests.support import assert_same, case_surgery


def written(s, folder, **options):
    return runpy.run_path(str(s.save(folder / "m.py", **options)))["Model"]()


@pytest.mark.parametrize(
    "name", [name for name, case in CASES.items() if case.topic == "structure"]
)
def test_the_source_does_what_the_model_does(name, tmp_path):
    s = case_surgery(name)
    s.apply(passes.replace_with_triton)
    model = written(s, tmp_path)
    module, inputs = CASES[name].build()
    other = CASES[name].other_inputs
    for given in (inputs, other() if other else inputs):
        assert_same(model(*given), module(*given))


def test_a_portable_llama_is_plain_pytorch_with_its_own_weight_names(tmp_path):
    s, (ids,), eager = support.rewritten("Llama")
    model = written(s, tmp_path, portable=True)
    assert_same(model(input_ids=ids)["logits"], eager.logits)
    text = (tmp_path / "m.py").read_text()
    assert "import fxsurgery" not in text and "# model.layers.0.mlp.down_proj\n" in text
    assert torch.equal(
        load_file(tmp_path / "m.safetensors")["lm_head.weight"], s.module().lm_head.weight
    )
    assert model.to("meta")(ids.to("meta"))["logits"].is_meta


def test_every_operator_runs_from_source(tmp_path):
    module, inputs = support.calling_every_op()
    model = written(fxs.Surgery(module, inputs), tmp_path)
    assert_same(model(*inputs), module(*inputs), rtol=0, atol=0)


def test_ties_layouts_and_shared_memory_survive(tmp_path):
    class Weights(nn.Module):
        def __init__(self):
            super().__init__()
            table = torch.randn(8, 4)
            self.first = self.tied = nn.Parameter(torch.randn(4, 4).t())
            self.register_buffer("top", table[:4])
            self.register_buffer("bottom", table[4:])

        def forward(self, x):
            return x @ self.first @ self.tied + self.top - self.bottom

    module, x = Weights().eval(), torch.randn(4, 4)
    model = written(fxs.Surgery(module, (x,)), tmp_path)
    assert model.first is model.tied and model.first.stride() == (1, 4)
    assert_same(model(x), module(x))


@pytest.mark.parametrize("order", ["abc", "cba"])
def test_a_buffer_can_take_the_old_value_of_another(order, tmp_path):
    module = support.Shifting(order).eval()
    model = written(fxs.Surgery(module, (torch.ones(4),)), tmp_path)
    for x in torch.randn(3, 4):
        assert_same(model(x), module(x))


def test_names_stay_text(tmp_path):
    text = "'''\"\"\"\r\nraise SystemExit  # {0} \\"

    def forward(aten, w, device, text_input):
        return {text: aten * w + torch.arange(2) + device[text]}

    forward.__name__ = text
    inputs = torch.randn(2), torch.randn(2), {text: torch.randn(2)}, "it's"
    model = written(fxs.Surgery(forward, inputs), tmp_path)
    assert list(model(*inputs)) == [text]
    assert_same(model(*inputs), forward(*inputs))
    tree = ast.parse((tmp_path / "m.py").read_text())
    assert "SystemExit" not in [node.id for node in ast.walk(tree) if isinstance(node, ast.Name)]


def test_inputs_that_the_code_is_not_valid_for_are_refused(tmp_path):
    s = fxs.Surgery(lambda x, times: x.sum() / x.shape[0] * times, (torch.ones(4), 3))
    model = written(s, tmp_path)
    assert model(torch.ones(4), times=3) == 3
    for inputs in [(torch.ones(5), 3), (torch.ones(4).half(), 3), (torch.ones(4), 2)]:
        with pytest.raises(ValueError, match="must be"):
            model(*inputs)


N = Dim("n", min=3, max=5)
SIZES = range(2, 13)


def uneven(x, y):
    return x.sum() + (y.sin() if y.shape[0] % 2 else y.cos())


def plain(max, y):
    return max.sum() + y


def rooted(max, y):
    return max.sum() + (y if min(y.shape[0], 8) ** 0.5 < 2.5 else -y)


@pytest.mark.parametrize("from_file", [False, True])
@pytest.mark.parametrize(
    ("model", "example", "dims", "valid"),
    [
        (plain, (4, 4), (N, N), [(3, 3), (4, 4), (5, 5)]),
        (plain, (9, 4), (2 * N + 1, N), [(7, 3), (9, 4), (11, 5)]),
        (plain, (9, 3), (2 * N + 1, N - 1), [(7, 2), (9, 3), (11, 4)]),
        (plain, (3, 8), (N - 1, 2 * N), [(2, 6), (3, 8), (4, 10)]),
        (uneven, (2, 3), (None, Dim.DYNAMIC(max=8)), [(2, 3), (2, 5), (2, 7)]),
        (rooted, (2, 3), (None, Dim.AUTO), [(2, n) for n in range(2, 7)]),
    ],
)
def test_only_the_sizes_that_were_traced_for_are_taken(
    model, example, dims, valid, from_file, tmp_path
):
    shapes = tuple({0: dim} for dim in dims)
    s = fxs.Surgery(model, tuple(map(torch.ones, example)), dynamic_shapes=shapes)
    source = written(fxs.Surgery(s.save(tmp_path / "m.pt2")) if from_file else s, tmp_path)
    for sizes in itertools.product(SIZES, SIZES):
        inputs = [torch.randn(size) for size in sizes]
        if sizes in valid:
            assert_same(source(*inputs), model(*inputs))
        else:
            with pytest.raises(ValueError, match=r"must be|needs .*size\(\)\[0\]"):
                source(*inputs)


def test_a_dynamic_integer_is_checked_and_sizes_keep_their_names(tmp_path):
    shapes = ({0: Dim("rows", max=64)}, Dim.AUTO)
    s = fxs.Surgery(lambda x, n: x * n if n % 2 else x, (torch.ones(4), 3), dynamic_shapes=shapes)
    source = written(s, tmp_path)
    assert source(torch.ones(1), 5) == 5
    with pytest.raises(ValueError, match="needs n % 2"):
        source(torch.ones(4), 4)
    assert "# f32[rows]\n" in (tmp_path / "m.py").read_text()


def test_a_failure_keeps_both_old_files(tmp_path, monkeypatch):
    fxs.Surgery(nn.Linear(2, 2).eval(), (torch.ones(2),)).save(tmp_path / "m.py")
    before = support.contents(tmp_path)
    assert sorted(before) == ["m.py", "m.safetensors"]
    with pytest.raises(fxs.ExportError, match="weight is on the meta device"):
        meta = nn.Linear(2, 2, device="meta").eval()
        fxs.Surgery(meta, (torch.ones(2, device="meta"),)).save(tmp_path / "m.py")

    # A fault in the generated code is what check=True exists to catch.
    monkeypatch.setattr("fxsurgery.export.source._epilogue", lambda *_: ["return linear * 1.001"])
    with pytest.raises(fxs.ExportError, match=r"output has a relative error of 1\.0e-03"):
        fxs.Surgery(nn.Linear(2, 2).eval(), (torch.ones(2),)).save(tmp_path / "m.py", check=True)
    assert support.contents(tmp_path) == before


@pytest.mark.parametrize("name", ["model.py", "model.safetensors"])
def test_a_models_own_files_are_not_replaced(name, tmp_path):
    s, path = fxs.Surgery(nn.Linear(2, 2).eval(), (torch.ones(2),)), tmp_path / "model.py"
    s.save(s.save(path))
    mine = b"class Mine: ..." if name == "model.py" else save({"checkpoint": torch.ones(1)})
    (tmp_path / name).write_bytes(mine)
    before = support.contents(tmp_path)
    with pytest.raises(fxs.ExportError, match=f"{name} exists, and fxsurgery did not write it"):
        s.save(path)
    assert support.contents(tmp_path) == before
