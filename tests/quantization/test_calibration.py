import pytest
import torch
from torch import nn

import fxsurgery as fxs
from fxsurgery import ops, passes
from fxsurgery.passes.weights import grids
from fxsurgery.passes.weights.gptq import Statistics, gptq
from fxsurgery.passes.weights.grids import Format
from fxsurgery.progress import listening
from tests.generation.support import captured
from tests.passes.support import EXACT, sqnr
from tests.quantization.support import correlated, mixture, mlp, token_batches
from tests.support import assert_same

INT4 = Format("int4", 32)


def decibels(model, x, calibration, *before, **options):
    s = fxs.Surgery(model, (x,))
    for action in (*before, passes.quantize_weights(calibration=calibration, **options)):
        s.apply(action)
    return sqnr(s.module()(x), model(x))


@pytest.mark.parametrize("to", ["int4", "int8", "fp8"])
@pytest.mark.parametrize("before", [[], [passes.fuse_epilogue]], ids=["plain", "fused"])
def test_it_beats_the_nearest_on_other_inputs(to, before):
    model, (x, *batches) = mlp(200, 96, 40), correlated(9, 256, 200)
    fitted, nearest = (decibels(model, x, data, *before, to=to) for data in (batches, None))
    assert fitted > nearest + 3


def test_a_layer_makes_up_for_the_one_before():
    model, (x, *batches) = mlp(64, 256, 16), correlated(9, 512, 64)
    alone = decibels(model, x, batches, to={"0": "int4"})
    assert decibels(model, x, batches, to={"0": "int4", "2": "int8"}) > alone + 1


def fitted(weight, rows):
    statistics = Statistics(weight.shape[1], weight.device)
    statistics.add(rows)
    return ops.dequantize(*gptq(weight, statistics, INT4), weight.shape[1])


def test_dead_channels_keep_their_weights_and_an_outlier_ruins_none():
    (rows,), weight = correlated(1, 4000, 96), torch.randn(50, 96)
    rows[:, :40], rows[:, 50] = 0, rows[:, 50] * 1e5
    found, nearest, others = (
        fitted(weight, rows[:2000]),
        grids.nearest(weight, INT4),
        rows[2000:].t(),
    )
    assert sqnr(found[:, :32], weight[:, :32]) > 21
    assert (found - weight).abs().max() < 4 * nearest.scales[..., 0].max()
    baseline = sqnr(ops.dequantize(*nearest, 96) @ others, weight @ others)
    assert sqnr(found @ others, weight @ others) > baseline + 3


def test_ordinary_tokens_do_not_pay_for_a_few_huge_ones():
    rows, weight = torch.randn(2000, 96), torch.randn(50, 96)
    rows[:6] = 1e4 * torch.randn(6, 96)
    others = rows[1000:].t()
    baseline = sqnr(ops.dequantize(*grids.nearest(weight, INT4), 96) @ others, weight @ others)
    assert sqnr(fitted(weight, rows[:1000]) @ others, weight @ others) > baseline - 0.2


@pytest.mark.parametrize("rows", [0, 1, 5])
def test_few_rows_do_no_harm(rows):
    torch.manual_seed(0)
    weight = torch.randn(50, 96)
    assert sqnr(fitted(weight, torch.randn(rows, 96)), weight) > 20


@pytest.mark.parametrize("way", ["grouped_mm", "batched_mm", "fused"])
def test_experts_with_one_that_no_token_reaches(way):
    model = mixture(way=way.replace("fused", "grouped_mm"), num_local_experts=16)
    s = fxs.Surgery(model, few := token_batches(1, (1, 4))[0])
    if way == "fused":
        s.apply(passes.fuse_experts)
    s.apply(passes.quantize_weights(to={"*.experts": "int4"}, calibration=[few]))
    codes, scales = (
        next(w for name, w in s.program.weights.items() if kind in name)
        for kind in ("codes", "scales")
    )
    stack = model.model.layers[0].mlp.experts.gate_up_proj
    nearest = grids.nearest(stack, Format("int4", 64)).codes
    assert 8 <= sum(map(torch.equal, codes, nearest)) < 16
    assert min(map(sqnr, ops.dequantize(codes, scales, 64), stack)) > 18
    s.verify().raise_if_failed(strict=True)


@pytest.mark.parametrize("family", ["llama", "t5"])
def test_the_entries_share_what_the_prompts_calibrate(family):
    _, s = captured(family)
    s.apply(passes.fuse_decode)
    s.apply(passes.quantize_weights(to="int4"))
    nearest = s.entries
    s.undo()
    s.apply(passes.quantize_weights(to="int4", calibration=token_batches(2)))
    assert s.entries.weight_bytes == nearest.weight_bytes
    for name, weight in s.entries["decode"].constants.items():
        assert "codes" not in name or not torch.equal(weight, nearest["decode"].weights[name])


def test_a_recipe_asks_for_the_data_and_gives_the_same_codes():
    model, batches = mlp(64, 32, 8), correlated(3, 64, 64)
    s, other = (fxs.Surgery(model, batches[0]) for _ in range(2))
    step = s.apply(passes.quantize_weights(to="int4", calibration=batches))
    assert step.code == "s.apply(passes.quantize_weights(to='int4', calibration=calibration))"
    assert repr(step.action) == "quantize_weights(to='int4', calibration=<data>)"
    recipe = fxs.Recipe.from_json(s.recipe.to_json())
    assert recipe.needs == ("calibration",)
    with pytest.raises(fxs.RecipeError, match="needs calibration, and holds no code or data"):
        other.replay(recipe)
    other.replay(recipe, rules={"calibration": batches})
    assert_same(dict(other.program.weights), dict(s.program.weights), **EXACT)


def test_it_shows_progress_and_an_interrupt_changes_nothing():
    s, seen = fxs.Surgery(mlp(32, 32, 32, 8), torch.randn(4, 32)), []

    def listener(label, done, total):
        seen.append((label, done, total))
        if (label, done) == ("Calibrating", 2):
            raise KeyboardInterrupt

    with listening(listener), pytest.raises(KeyboardInterrupt):
        s.apply(passes.quantize_weights(calibration=[torch.randn(4, 32)]))
    assert ("Calibrating", 1, 3) in seen and not s.steps


def test_data_that_gives_nan_is_an_error():
    s = fxs.Surgery(nn.Sequential(nn.Linear(8, 8)), torch.randn(4, 8))
    with pytest.raises(fxs.RewriteError, match="the input of linear in 0 holds NaN"):
        s.apply(passes.quantize_weights(calibration=[torch.full((4, 8), torch.nan)]))


@pytest.mark.gpu
def test_a_model_on_the_cpu_is_calibrated_on_the_gpu():
    model, (x, *batches) = mlp(200, 96, 40), correlated(9, 256, 200)
    torch.cuda.reset_peak_memory_stats()
    held = torch.cuda.memory_allocated()
    assert decibels(model, x, batches, to="int4") > decibels(model, x, None, to="int4") + 3
    assert torch.cuda.max_memory_allocated() > held
