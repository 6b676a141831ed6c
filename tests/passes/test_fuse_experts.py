import pytest
import torch

import fxsurgery as fxs
from fxsurgery import passes
from tests.generation.models import prompts, small
from tests.support import assert_same, count

SIZES = {"hidden_size": 64, "intermediate_size": 32, "num_hidden_layers": 1, "head_dim": 16}
SIZES |= {"num_attention_heads": 4, "num_key_value_heads": 2, "num_experts_per_tok": 2}
SHARED = {"num_experts": 4, "moe_intermediate_size": 32, "shared_expert_intermediate_size": 32}
OSS = {"num_local_experts": 4, "layer_types": ["full_attention"], "swiglu_limit": 1.0}
UNGATED = {"layers_block_type": ["moe"], "n_routed_experts": 4, "moe_intermediate_size": 32}


@pytest.mark.parametrize(
    ("family", "dtype", "way", "options"),
    [
        ("qwen3_moe", torch.bfloat16, "grouped_mm", {}),
        ("qwen3_moe", torch.float32, "batched_mm", {}),
        ("qwen2_moe", torch.float32, "grouped_mm", SHARED),
        ("mixtral", torch.bfloat16, "grouped_mm", {"num_local_experts": 4}),
        ("gpt_oss", torch.bfloat16, "grouped_mm", OSS),
        ("gpt_oss", torch.float32, "batched_mm", OSS),
        ("nemotron_h", torch.float32, "grouped_mm", UNGATED),
    ],
)
def test_each_way_in_which_they_are_exported(family, dtype, way, options, tmp_path):
    model = small(family, dtype, **SIZES, **options, experts_implementation=way)
    ids = prompts(2, 7)["input_ids"]
    s = fxs.Surgery(model, (ids,))
    flops = s.summary().total.flops
    if options:
        s.apply(passes.replace_with_triton(only="gated"))
    step = s.apply(passes.fuse_experts)
    assert count(s, "fxsurgery.experts") == 1 and not count(s, "sort"), step
    assert s.summary().total.flops == flops
    s.verify().raise_if_failed(strict=True)
    if dtype == torch.float32:
        portable = s.exported(portable=True).module()
        assert_same(
            portable(ids)["logits"], model(ids, use_cache=False).logits, rtol=1e-4, atol=1e-4
        )


@pytest.mark.parametrize(
    ("gate", "reason"),
    [
        (lambda x: x[..., 1::2].clamp(max=0.5) * x[..., ::2].tanh(), None),
        (lambda x: x[..., 32:].float().relu().square().add(x[..., :32]).to(x.dtype), None),
        (lambda x: x[..., :32] * x[..., ::2], "two halves"),
        (lambda x: x[..., :32] * x[..., 16:48], "no pointwise"),
        (lambda x: x[..., :32].softmax(-1) * x[..., 32:], "no pointwise"),
        (lambda x: (x[..., :32] > 0) * x[..., 32:], "torch.bool"),
        (lambda x: torch.mul(*x.view(-1, 32).chunk(2, -1)).view(-1, 32), ""),
    ],
)
def test_any_pointwise_gate_is_fused_and_no_other(gate, reason):
    model = small("gpt_oss", **SIZES, **OSS, experts_implementation="batched_mm")
    model.model.layers[0].mlp.experts._apply_gate = gate
    s = fxs.Surgery(model, (ids := prompts(1, 4)["input_ids"],))
    step = s.apply(passes.fuse_experts)
    if reason is None:
        assert count(s, "fxsurgery.experts") == 1, step
        assert_same(s.module()(ids)["logits"], model(ids).logits, rtol=1e-4, atol=1e-4)
    else:
        assert not step.matches and any(reason in each.reason for each in step.refusals), step


@pytest.mark.parametrize("fused_first", [False, True])
def test_experts_with_biases_are_calibrated_before_or_after(fused_first):
    model, ids = small("gpt_oss", **SIZES, **OSS), prompts(4, 16)["input_ids"]
    s = fxs.Surgery(model, (ids,))
    actions = [passes.quantize_weights(calibration=[ids], skip="lm_head"), passes.fuse_experts]
    for action in actions[:: -1 if fused_first else 1]:
        s.apply(action)
    assert count(s, "fxsurgery.packed_experts") == 1 and not count(s, "fxsurgery.dequantize")
    assert s.verify(max_kl=0.05).ok
