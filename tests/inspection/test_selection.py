import pytest
import torch
import torch.nn.functional as F

import fxsurgery as fxs
from fxsurgery.display.table import Table
from fxsurgery.inspection.selection import select
from tests.support import family_surgery

aten = torch.ops.aten


@pytest.fixture
def llama():
    return family_surgery("Llama").program


@pytest.mark.parametrize(
    "op", ["linear", "aten.linear.default", "lin*", aten.linear, aten.linear.default, F.linear]
)
def test_every_spelling_of_an_operator(llama, op):
    assert len(select(llama, op)) == 15


def test_tests_combine(llama):
    assert len(select(llama, "linear", module="*.layers.1.mlp")) == 3
    assert len(select(llama, "linear", shape=(..., 128))) == 4
    assert len(select(llama, "linear", shape=(None, 12, 32))) == 4
    assert len(select(llama, ["silu", "embedding"], dtype=torch.float32)) == 3
    assert select(llama, "placeholder", dtype=torch.int64).names == ["input_ids"]
    assert select(llama, "linear", where=lambda node: len(node.users) > 1).names == []
    assert select(llama, "placeholder", module="lm_head").names == ["p_lm_head_weight"]
    assert len(select(llama, "conv2d")) == len(select(llama, "fxsurgery.rope")) == 0


def test_walking(llama):
    silu = select(llama, name="silu")
    assert silu.consumers().select("mul").producers().select("linear").select(module="*.up_proj")
    assert len(silu.producers(2)) == 3
    assert "input_ids" in silu.producers(None).names
    assert silu.consumers(None).names[-1] == "output"
    assert ((silu | silu.producers()) - silu).names == silu.producers().names


def test_source_lines():
    class Model(torch.nn.Module):
        def forward(self, x):
            return x.cos()

    (line,) = select(fxs.Surgery(Model().eval(), (torch.ones(2),)).program, "cos").sources
    assert (line.file, line.text) == (__file__, "return x.cos()")


def test_a_dynamic_size_is_not_its_example():
    shapes = ({0: torch.export.Dim("n")},)
    program = fxs.Surgery(lambda x: x.sin(), (torch.ones(5, 3),), dynamic_shapes=shapes).program
    assert not select(program, shape=(5, 3))
    assert select(program, "sin", shape=(None, 3)).names == ["sin"]


@pytest.mark.parametrize(
    ("tests", "message"),
    [
        ({"op": "liner"}, "Did you mean 'linear'"),
        ({"op": lambda node: True}, "where="),
        ({"module": "model.layer.0"}, "No module"),
        ({"dtype": "float32"}, "no dtype"),
        ({"shape": 64}, "no shape"),
        ({"where": lambda node: node.meta["missing"]}, "where= raised KeyError"),
    ],
)
def test_bad_queries(llama, tests, message):
    with pytest.raises(fxs.SurgeryError, match=message):
        select(llama, **tests)


def test_display(llama):
    lines = repr(select(llama, "silu")).splitlines()
    assert lines[1].split() == ["node", "op", "type", "module", "source"]
    assert "f32[2, 12, 128]  model.layers.0.mlp.act_fn" in lines[2]
    everything = select(llama)
    assert len(repr(everything).splitlines()) == 43
    assert len(repr(everything.table(limit=None)).splitlines()) == len(everything) + 2


def test_text_stays_text():
    table = Table("<i>", ["<u>"], [["<script>\x1b[2J\n"]])
    assert all(tag not in table._repr_html_() for tag in ("<i>", "<u>", "<script>"))
    assert "&lt;script&gt;" in table._repr_html_()
    assert "\x1b" not in repr(table)
