import json

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import fxsurgery as fxs
from fxsurgery import demo, passes
from tests.passes.support import BF16, EXACT, FP8, calls, normal, only, refusal, sqnr
from tests.support import assert_same, case_surgery, count, reloaded

quantize = passes.quantize_fp8
FP8_DB = 25  # Two operands with three bits of mantissa give about 28 dB.


def through_fp8(values, scale):
    return (values / scale).clamp(-448, 448).to(FP8).float() * scale


def per_row(values):
    return through_fp8(values, values.abs().amax(-1, keepdim=True) / 448)


def test_a_linear_is_the_product_of_its_rounded_operands():
    model, inputs = nn.Linear(32, 16), normal((2, 5, 32))
    s = fxs.Surgery(model, inputs)
    (match,) = s.apply(quantize).matches
    assert match.rule.accuracy == "lossy"
    assert calls(s) == ["fxsurgery.quantize", "fxsurgery.scaled_linear"]
    assert set(s.exported().state_dict) == {"bias", "weight_codes", "weight_scale"}
    expected = F.linear(per_row(inputs[0]), per_row(model.weight), model.bias)
    assert_same(reloaded(s)(*inputs), expected)


def test_rows_of_zeros_stay_zeros():
    model, x = nn.Linear(16, 16, bias=False), torch.randn(3, 16)
    with torch.no_grad():
        model.weight[2], x[1] = 0, 0
    s = fxs.Surgery(model, (x,))
    s.apply(quantize)
    result = s.module()(x)
    assert not result[1].any() and not result[:, 2].any()
    assert sqnr(result, model(x)) > FP8_DB


def test_conv1d_of_gpt2_with_dynamic_sizes():
    from transformers.pytorch_utils import Conv1D

    model, dim = Conv1D(48, 32), torch.export.Dim
    s = fxs.Surgery(model, normal((2, 5, 32)), dynamic_shapes=({0: dim("b"), 1: dim("n")},))
    assert len(s.apply(quantize).matches) == 1
    x = torch.randn(3, 7, 32)
    assert_same(s.module()(x), F.linear(per_row(x), per_row(model.weight.t()), model.bias))


def test_siblings_share_one_quantisation_and_keep_their_modules():
    model, inputs = demo.MLP(32).to(BF16), normal((4, 32), dtype=BF16)
    s = fxs.Surgery(model, inputs)
    step = s.apply(quantize)
    assert [match.module for match in step.matches] == ["gate_proj", "up_proj", "down_proj"]
    assert (count(s, "fxsurgery.quantize"), count(s, "fxsurgery.scaled_linear")) == (2, 3)
    assert sqnr(s.module()(*inputs), model(*inputs)) > 20


def test_skip_and_within():
    s = fxs.Surgery(demo.MLP(32), normal((4, 32)))
    assert [m.module for m in s.find(quantize(skip=["*e_proj", "up_proj"]))] == ["down_proj"]
    assert [m.module for m in s.find(quantize, within="up_proj")] == ["up_proj"]
    with pytest.raises(fxs.SurgeryError, match="Did you mean 'up_proj'"):
        s.apply(quantize(skip="upproj"))


def test_a_tied_embedding_keeps_its_weight():
    s = case_surgery("tied_weights")
    s.expose("embedding")
    (ids,), _ = s.program.example_inputs
    _, before = s.module()(ids)
    assert len(s.apply(quantize(skip=())).matches) == 1
    assert_same(s.module()(ids)[1], before, **EXACT)


def test_weights_that_are_not_fixed():
    pair = normal((4, 16), (16, 16))
    assert "is an input" in refusal(lambda x, w: F.linear(x, w), pair, quantize)
    assert not fxs.Surgery(lambda x, w: x @ w, pair).find(quantize)


def test_scaled_addmm_and_float64_are_refused():
    class Scaled(nn.Linear):
        def forward(self, x):
            return torch.addmm(self.bias, x, self.weight, beta=2)

    assert "beta" in refusal(Scaled(16, 16), normal((4, 16)), quantize)
    wide = normal((4, 16), dtype=torch.float64)
    assert "float64" in refusal(nn.Linear(16, 16).double(), wide, quantize)


def test_meta_weights_give_meta_weights():
    with torch.device("meta"):
        s = fxs.Surgery(nn.Linear(16, 16), (torch.empty(4, 16),))
    s.apply(quantize)
    assert s.program.weights[only(s, "fxsurgery.scaled_linear")["weight_codes"].name].is_meta


def test_static_scales_from_calibration():
    model, batches = demo.MLP(32), [torch.randn(4, 32), 2 * torch.randn(4, 32)]
    s = fxs.Surgery(model, (batches[0],))
    amax = passes.calibrate(s.program, batches)
    largest = float(torch.cat(batches).abs().max())
    assert amax["gate_proj.weight"] == amax["up_proj.weight"] == largest
    assert len(s.apply(quantize(amax=json.loads(json.dumps(amax)))).matches) == 3
    assert count(s, "fxsurgery.quantize") == 2

    def project(x, name):
        weight = model.get_parameter(f"{name}_proj.weight")
        return F.linear(through_fp8(x, amax[f"{name}_proj.weight"] / 448), per_row(weight))

    x = batches[1]
    expected = project(F.silu(project(x, "gate")) * project(x, "up"), "down")
    assert_same(reloaded(s)(x), expected)
    assert len(s.apply(passes.fuse_quant).matches) == 1
    assert_same(s.module()(x), expected)


def test_products_of_activations_do_not_count_towards_calibration():
    class Tied(nn.Embedding):
        def forward(self, ids):
            x = super().forward(ids)
            return F.linear(((100 * x) @ x.t() @ x).tanh(), self.weight)

    ids = torch.arange(4)
    assert passes.calibrate(fxs.Surgery(Tied(8, 16), (ids,)).program, [ids]) == {"weight": 1.0}


def test_a_lowered_linear_with_a_strided_input():
    class Strided(nn.Linear):
        def forward(self, x):
            return super().forward(x.transpose(0, 1))

    model, (x,) = Strided(16, 8, bias=False).requires_grad_(False), normal((3, 4, 16))
    s = fxs.Surgery(torch.export.export(model, (x,)).run_decompositions())
    assert "bmm" in calls(s) and len(s.apply(quantize).matches) == 1
    assert_same(s.module()(x), F.linear(per_row(x), per_row(model.weight)).transpose(0, 1))


def test_calibration_of_another_program_is_refused():
    reason = refusal(nn.Linear(16, 16), normal((4, 16)), quantize(amax={"other.weight": 1.0}))
    assert "no entry for weight" in reason


def test_bad_options_and_calibration_inputs():
    program = fxs.Surgery(nn.Linear(4, 4), normal((2, 4))).program
    for attempt, message in [
        (lambda: quantize(skip=[3]), "globs"),
        (lambda: quantize(amax={"weight": float("nan")}), "finite"),
        (lambda: passes.calibrate(program, []), "at least one"),
        (lambda: passes.calibrate(program, torch.ones(2, 4)), "first_inputs"),
        (lambda: passes.calibrate(program, [torch.ones(3, 4)]), "do not fit"),
        (lambda: passes.calibrate(program, [torch.full((2, 4), torch.inf)]), "inf"),
    ]:
        with pytest.raises(fxs.SurgeryError, match=message):
            attempt()


@pytest.mark.parametrize("seen", [0.0, 1e-30])
def test_an_expert_that_calibration_never_reached_is_not_silenced(seen):
    class Expert(nn.Linear):
        def forward(self, x):
            return super().forward(torch.where(x[:, :1] > 0, x, seen))  # routed elsewhere

    model, routed_here = Expert(32, 32, bias=False).eval(), torch.rand(8, 32) + 0.1
    s = fxs.Surgery(model, (-routed_here,))
    assert s.apply(quantize(amax=passes.calibrate(s.program, [-routed_here]))).matches
    expected = F.linear(per_row(routed_here), per_row(model.weight))
    assert_same(s.module()(routed_here), expected)
