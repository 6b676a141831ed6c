import dataclasses

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import fxsurgery as fxs
from fxsurgery import ops, passes
from fxsurgery.ir.custom_op import DEFINED
from fxsurgery.passes.weights import grids
from fxsurgery.passes.weights.grids import Format
from tests.passes.support import refusal, sqnr
from tests.quantization.support import mlp, weight_bytes
from tests.support import count, family_surgery, hugging_face


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("group", [None, 32, 128])
@pytest.mark.parametrize(("to", "levels"), [("int4", 15), ("int8", 127), ("fp8", 7)])
def test_each_weight_is_within_half_a_step(to, levels, group, dtype):
    torch.manual_seed(0)
    weight = (torch.randn(2, 5, 200) * torch.logspace(-6, 3, 5)[:, None]).to(dtype)
    weight[0, 0], weight[1, 1] = 0, weight[1, 1].abs()
    found = ops.dequantize(*grids.nearest(weight, Format(to, group)), 200)
    assert found.dtype == dtype and not found[0, 0].any()
    span = weight.float().abs().amax(-1, keepdim=True) * (2 if to == "int4" else 1)
    allowed = span * (0.5 / levels + 2 * torch.finfo(dtype).eps) + 2.0**-24
    assert ((found.float() - weight.float()).abs() <= allowed).all()


def test_the_layout_of_int4():
    codes = (torch.arange(16) + 16 * torch.arange(15, -1, -1)).to(torch.uint8)[None]
    found = ops.dequantize(codes, torch.tensor([[[0.5, 2.0]]]), 20)
    assert found[0].tolist() == [(code - 2) / 2 for code in (*range(16), 15, 14, 13, 12)]


@pytest.mark.parametrize(
    ("options", "bytes_each", "decibels"),
    [
        ({"to": "int8"}, 1 + 4 / 576, 44),
        ({"to": "fp8", "group": 64}, 1 + 4 / 64, 29),
        ({"to": "int4"}, 0.5 + 8 / 64, 20),
        ({"to": "int4", "group": 128}, (0.5 + 8 / 128) * 640 / 576, 20),
    ],
)
def test_weights_are_stored_packed(options, bytes_each, decibels):
    model, x = nn.Linear(576, 40, bias=False), torch.randn(7, 576)
    s = fxs.Surgery(model, (x,))
    s.apply(passes.quantize_weights(**options))
    assert weight_bytes(s) == pytest.approx(bytes_each * 576 * 40)
    assert decibels < sqnr(s.module()(x), model(x)) < 55
    assert s.summary().total.flops == 2 * 7 * 576 * 40
    s.verify().raise_if_failed(strict=True)


@pytest.mark.parametrize(("family", "sites"), [("GPT2", 9), ("T5", 33), ("ViT", 13)])
def test_families(family, sites):
    s = family_surgery(family, torch.bfloat16)
    assert len(s.apply(passes.quantize_weights).matches) == sites
    assert s.verify(min_sqnr_db=28).ok


def test_a_lowered_graph_with_dynamic_sizes():
    model, x = mlp(48, 40, 8), torch.randn(3, 5, 48)
    sizes = ({0: torch.export.Dim.DYNAMIC, 1: torch.export.Dim.DYNAMIC},)
    s = fxs.Surgery(torch.export.export(model, (x,), dynamic_shapes=sizes).run_decompositions())
    assert len(s.apply(passes.quantize_weights).matches) == 2
    assert sqnr(s.module()(other := torch.randn(2, 9, 48)), model(other)) > 40


def test_a_tied_embedding_still_looks_up_its_own_values():
    model, (ids,), _ = hugging_face("Llama", layers=1, tie_word_embeddings=True)
    s = fxs.Surgery(model, (ids,))
    step = s.apply(passes.quantize_weights(to="int4"))
    assert count(s, "linear") == 0 and "embedding reads it" in step.refusals[0].reason
    s.expose(s.select("embedding")[0], "rows")
    assert torch.equal(s.module()(ids)[1]["rows"], model.model.embed_tokens(ids))


def test_each_site_may_have_its_own_format_and_what_is_left_is_named():
    s = fxs.Surgery(mlp(64, 64, 64, 64, 64), torch.randn(2, 64))
    step = s.apply(
        passes.quantize_weights(to={"0": "int4", "2.weight": "fp8", "4": "int8"}, skip="4")
    )
    assert [(m.module, m.rule.name) for m in step.matches] == [("0", "to_int4"), ("2", "to_fp8")]
    reasons = {each.module: each.reason for each in step.refusals}
    assert reasons == {"4": "skip has '4'", "6": "to= does not name 6.weight"}


def test_a_convolution_is_named():
    reason = refusal(nn.Conv1d(8, 8, 3), (torch.randn(1, 8, 9),), passes.quantize_weights)
    assert reason == "weight stays as it is: conv1d reads it, which is no matrix product"


def test_a_weight_with_nan_is_refused():
    model = nn.Linear(8, 8)
    model.weight.data[2, 3] = torch.nan
    assert "holds NaN" in refusal(model, (torch.randn(2, 8),), passes.quantize_weights)


def test_a_weight_that_is_an_input_is_refused():
    given = torch.randn(2, 8), torch.randn(4, 8)
    assert "is an input" in refusal(lambda x, w: F.linear(x, w), given, passes.quantize_weights)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"to": "int3"}, "must be 'int4', 'int8' or 'fp8'"),
        ({"to": {}}, "must map names"),
        ({"group": 48}, "32, 64, 128"),
        ({"skip": [3]}, "must list module paths"),
        ({"calibration": []}, "list of batches"),
        ({"calibration": iter([1])}, "Make a list"),
        ({"skip": "lm_haed"}, "Did you mean 'lm_head'"),
        ({"calibration": [torch.zeros(2, 5, dtype=torch.long)]}, "do not fit"),
    ],
)
def test_bad_options(options, message):
    s = family_surgery("Llama")
    with pytest.raises(fxs.SurgeryError, match=message):
        s.apply(passes.quantize_weights(**options))
    assert not s.steps


def test_a_model_on_the_meta_device_gets_the_sizes():
    with torch.device("meta"):
        s = fxs.Surgery(
            nn.Linear(4096, 4096, bias=False).bfloat16(), torch.ones(1, 4096).bfloat16()
        )
    s.apply(passes.quantize_weights(to="int4"))
    assert weight_bytes(s) == 4096 * 4096 * (0.5 + 4 / 64)


def test_verify_sees_a_kernel_error_far_below_the_loss(monkeypatch):
    s = fxs.Surgery(nn.Linear(64, 32), torch.randn(8, 64))
    s.apply(passes.quantize_weights(to="int4"))
    assert s.verify().ok
    # In float64 the operator is its registered reference, so this moves the two apart by 1%.
    op = ops.packed_linear
    other = dataclasses.replace(op, reference=lambda *args: op.reference(*args) * 1.01)
    monkeypatch.setitem(DEFINED, op.name, other)
    assert "error against float64" in s.verify().failures[0].reason


def test_gradients_reach_the_input():
    model, x = mlp(32, 32, 4), torch.randn(3, 32, requires_grad=True)
    s = fxs.Surgery(model, (x,))
    s.apply(passes.quantize_weights)
    found, expected = (torch.autograd.grad(f(x).sum(), x) for f in (s.module(), model))
    assert sqnr(found, expected) > 35
