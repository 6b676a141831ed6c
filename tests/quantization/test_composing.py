import pytest
import torch
import torch.nn.functional as F
from torch import nn

import fxsurgery as fxs
from fxsurgery import passes
from tests.generation.models import prompts
from tests.generation.support import assert_generates_alike, captured
from tests.passes.support import calls, recipe_of, sqnr
from tests.quantization.support import mixture, token_batches, weight_bytes
from tests.support import assert_same, count, family_surgery, hugging_face

INT4 = passes.quantize_weights(to="int4", group=32)


def in_both_orders(start, other):
    """Rounding to the nearest works channel by channel, so the order changes nothing."""
    both = [fxs.Surgery(start.entries) for _ in range(2)]
    for s, order in zip(both, ([INT4, other], [other, INT4]), strict=True):
        for action in order:
            assert s.apply(action).matches
        s.verify().raise_if_failed(strict=True)
    assert both[0].entries.weight_bytes == both[1].entries.weight_bytes
    return both


@pytest.mark.parametrize(
    ("family", "other"),
    [("Llama", "merge_linears"), ("Llama", "fuse_epilogue"), ("GPT2", "fuse_epilogue")],
)
def test_with_merging_and_epilogues(family, other):
    start = family_surgery(family)
    first, second = in_both_orders(start, passes.BUILTIN[other])
    assert sorted(calls(first)) == sorted(calls(second))
    args, _ = start.program.example_inputs
    assert_same(first.module()(*args), second.module()(*args))


@pytest.mark.parametrize("family", ["llama", "gpt2"])
def test_with_fuse_decode(family):
    _, start = captured(family)
    first, second = in_both_orders(start, passes.fuse_decode)
    for s in (first, second):
        assert len(s.select("fxsurgery.packed_epilogue", entry="decode")) == 9
        assert not s.select("fxsurgery.rms_norm", entry="decode")
    start.apply(INT4)
    assert (
        start.entries.weight_bytes
        <= first.entries.weight_bytes
        <= 1.01 * start.entries.weight_bytes
    )
    for s in (first, second):
        assert_generates_alike(s.module(), start.module(), prompts(2, 5))


@pytest.mark.parametrize(
    ("way", "dtype"),
    [("grouped_mm", torch.float32), ("grouped_mm", torch.bfloat16), ("batched_mm", torch.float32)],
)
def test_with_fuse_experts(way, dtype):
    (ids,) = token_batches(1)
    start = fxs.Surgery(mixture(way=way, dtype=dtype), (ids,))
    first, second = in_both_orders(start, passes.fuse_experts)
    for s in (first, second):
        assert (count(s, "fxsurgery.packed_experts"), count(s, "fxsurgery.dequantize")) == (1, 0)
        assert s.summary().total.flops == start.summary().total.flops
    assert_same(first.module()(ids), second.module()(ids))


def test_routers_stay_unless_asked():
    s = fxs.Surgery(mixture(), token_batches(1)[0])
    step = s.apply(passes.quantize_weights)
    assert count(s, "linear") == 1 and any("routes tokens" in r.reason for r in step.refusals)
    assert len(s.apply(passes.quantize_weights(routers=True)).matches) == 1


@pytest.mark.parametrize(
    ("family", "options"),
    [("gpt_oss", {"num_hidden_layers": 2}), ("llama4_text", {"intermediate_size_mlp": 64})],
)
def test_experts_that_do_not_fuse(family, options):
    model, batches = mixture(family, None, **options), token_batches()
    s = fxs.Surgery(model, batches[0])
    s.apply(passes.quantize_weights(calibration=batches))
    assert count(s, "fxsurgery.dequantize") == 2 * model.config.num_hidden_layers
    s.verify().raise_if_failed(strict=True)


def test_quantize_fp8_takes_the_stacks_and_its_released_recipes_do_not():
    model, (ids,) = mixture(dtype=torch.bfloat16, num_local_experts=8), token_batches(1)
    s = fxs.Surgery(model, (ids,))
    before, step = weight_bytes(s), s.apply(passes.quantize_fp8)
    assert weight_bytes(s) < 0.65 * before and s.verify().ok
    linears = [m.root for m in step.matches if m.rule.name == "linear_to_fp8"]
    s.undo()
    (replayed,) = s.replay(recipe_of("quantize_fp8", ["linear_to_fp8"], len(linears)))
    assert [m.root for m in replayed.matches] == linears and len(step.matches) == len(linears) + 2


class ByHand(nn.Module):
    def __init__(self, words):
        super().__init__()
        codes = torch.randint(-127, 128, (64, 64), dtype=torch.int8)
        self.register_buffer("codes", codes.view(torch.int32) if words else codes)
        self.register_buffer("scale", torch.rand(64, 1) / 100)

    def forward(self, x):
        codes = self.codes
        if codes.dtype == torch.int32:
            codes = torch.stack([(codes >> shift) & 255 for shift in range(0, 32, 8)], -1).flatten(
                1
            )
        return F.linear(x, codes.float() * self.scale)


class Gated(nn.Module):
    def __init__(self, words):
        super().__init__()
        self.gate, self.up, self.down = ByHand(words), ByHand(words), ByHand(words)
        self.norm = nn.BatchNorm1d(64)

    def forward(self, x):
        return self.norm(self.down(F.silu(self.gate(x)) * self.up(x)))


def assert_stays_small(s):
    before = weight_bytes(s)
    for name in (
        "merge_linears",
        "fold_batch_norm",
        "cleanup",
        "fuse_epilogue",
        "quantize_weights",
    ):
        s.apply(passes.BUILTIN[name])
        assert weight_bytes(s) <= 1.05 * before, name


@pytest.mark.parametrize("words", [False, True])
def test_what_was_quantised_by_hand_stays_quantised(words):
    model, x = Gated(words).eval(), torch.randn(20, 64)
    s = fxs.Surgery(model, (x,))
    assert "is quantised" in s.why_not(passes.merge_linears).reason
    assert_stays_small(s)
    assert sqnr(s.module()(x), model(x)) > 100


@pytest.mark.edge
def test_what_torchao_quantised_stays_quantised():
    from torchao.quantization import Int8WeightOnlyConfig, quantize_

    model, args, _ = hugging_face("Llama", layers=1)
    count = sum(m.weight.numel() for m in model.modules() if isinstance(m, nn.Linear))
    wide = weight_bytes(fxs.Surgery(model, args))
    quantize_(model, Int8WeightOnlyConfig())
    s = fxs.Surgery(model, args)
    assert 2.8 * count < wide - weight_bytes(s) < 3 * count
    assert_stays_small(s)
