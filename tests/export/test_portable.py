"""Portable files load with PyTorch alone."""

import collections
import dataclasses
import subprocess
import sys

import pytest
import torch

import fxsurgery as fxs
from fxsurgery import ops
from fxsurgery.export.portable import custom_calls, made_portable
from tests.export import support
from tests.support import assert_same

ALONE = """
import sys
sys.modules["fxsurgery"] = sys.modules["transformers"] = None
import torch
ids, logits = torch.load(sys.argv[2])
outputs = torch.export.load(sys.argv[1]).module()(ids)
assert type(outputs) is dict
torch.testing.assert_close(outputs["logits"], logits)
"""


def test_a_llama_runs_without_fxsurgery_or_transformers(tmp_path):
    s, (ids,), eager = support.rewritten("Llama")
    program = s.program
    torch.save((ids, eager.logits.detach()), tmp_path / "io.pt")
    files = [s.save(tmp_path / "m.pt2", portable=True), tmp_path / "io.pt"]
    done = subprocess.run([sys.executable, "-c", ALONE, *files], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert s.program is program and custom_calls(program)


def test_every_operator_gives_way_to_its_reference(tmp_path):
    module, inputs = support.calling_every_op()
    path = fxs.Surgery(module, inputs).save(tmp_path / "m.pt2", portable=True)
    loaded = torch.export.load(path)
    assert "fxsurgery" not in loaded.graph_module.code
    assert_same(loaded.module()(*inputs), module(*inputs), rtol=0, atol=0)


@pytest.mark.parametrize("part", [lambda x: x[1:3], lambda x: x.t()[:, :2].t(), lambda x: x[::2]])
def test_an_operator_that_writes_into_a_view_is_inlined(part):
    def model(x, packed):
        result = x.clone()
        ops.silu_and_mul(part(result), packed)
        return result

    inputs = torch.randn(4, 8), torch.randn(2, 16)
    inlined = made_portable(fxs.Surgery(model, inputs).program)
    assert not custom_calls(inlined)
    assert_same(fxs.Surgery(inlined).module()(*inputs), model(*inputs), rtol=0, atol=0)


def test_a_users_kernel_gives_way_to_the_operator_it_stands_for(tmp_path):
    s = support.with_a_users_kernel()
    assert "fxsurgery_user" in s.exported().graph_module.code
    loaded = torch.export.load(s.save(tmp_path / "m.pt2", portable=True))
    assert "fxsurgery_user" not in loaded.graph_module.code
    assert_same(loaded.module()(torch.ones(3)), torch.ones(3).tanh() + 1)


def test_a_foreign_operator_is_refused_by_name(tmp_path):
    with pytest.raises(fxs.ExportError, match=r"no reference for export_tests::twice"):
        support.with_a_foreign_op().save(tmp_path / "m.pt2", portable=True)
    assert support.contents(tmp_path) == {}


@dataclasses.dataclass
class Pair:
    low: torch.Tensor
    high: torch.Tensor


torch.export.register_dataclass(Pair, serialized_type_name="export_tests.Pair")


def test_output_classes_become_tuples_and_dictionaries(tmp_path):
    named = collections.namedtuple("Named", "first second")
    x = torch.randn(3)
    s = fxs.Surgery(lambda x: [Pair(x - 1, x + 1), named(x * 2, None), x.max(0), {}], (x,))
    outputs = torch.export.load(s.save(tmp_path / "m.pt2", portable=True)).module()(x)
    assert list(map(type, outputs)) == [dict, tuple, tuple, dict]
    expected = [{"low": x - 1, "high": x + 1}, (x * 2, None), tuple(x.max(0)), {}]
    torch.testing.assert_close(outputs, expected)


def test_an_input_class_is_refused_by_name(tmp_path):
    s = fxs.Surgery(lambda pair: pair.high - pair.low, (Pair(torch.ones(2), torch.ones(2)),))
    with pytest.raises(fxs.ExportError, match="takes a Pair"):
        s.save(tmp_path / "m.pt2", portable=True)


def test_a_portable_exported_program_has_only_pytorchs_operators():
    x = torch.randn(2, 8)
    s = fxs.Surgery(lambda x: torch.nn.functional.silu(x) * x, x)
    assert s.apply(fxs.passes.replace_with_triton).matches
    portable = s.exported(portable=True)
    assert custom_calls(s.program) and not custom_calls(fxs.Surgery(portable).program)
    torch.testing.assert_close(portable.module()(x), torch.nn.functional.silu(x) * x)


def test_sizes_that_come_from_a_strided_convolution():
    def model(x, weight):
        rows = torch.conv2d(x, weight, stride=2).permute(0, 2, 3, 1)
        (rows,) = ops.linear_epilogue(rows, weight[:, :, 0, 0], [], "v1; return f32 acc")
        return ops.attention(rows, rows, rows)

    sizes, weight = dict.fromkeys((0, 2, 3), torch.export.Dim.DYNAMIC), torch.randn(8, 8, 3, 3)
    s = fxs.Surgery(model, (torch.randn(2, 8, 9, 11), weight), dynamic_shapes=(sizes, None))
    x, module = torch.randn(3, 8, 14, 6), s.exported(portable=True).module()
    assert_same(module(x, weight), model(x, weight))
