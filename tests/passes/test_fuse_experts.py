import pytest
import torch

import fxsurgery as fxs
from fxsurgery import passes
from tests.generation.models import prompts, small
from tests.support import assert_same, count

SIZES = {"hidden_size": 64, "intermediate_size": 32, "num_hidden_layers": 1, "head_dim": 16}
SIZES |= {"num_attention_heads": 4, "num_key_value_heads": 2, "num_experts_per_tok": 2}
SHARED = {"num_experts": 4, "moe_intermediate_size": 32, "shared_expert_intermediate_size": 32}


@pytest.mark.parametrize(
    ("family", "dtype", "way", "options"),
    [
        ("qwen3_moe", torch.bfloat16, "grouped_mm", {}),
        ("qwen3_moe", torch.float32, "batched_mm", {}),
        ("qwen2_moe", torch.float32, "grouped_mm", SHARED),
        ("mixtral", torch.bfloat16, "grouped_mm", {"num_local_experts": 4}),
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
        assert_same(portable(ids)["logits"], model(ids).logits, rtol=1e-4, atol=1e-4)


def test_experts_of_another_form_are_refused():
    model = small("gpt_oss", **SIZES | {"num_hidden_layers": 2}, num_local_experts=4)
    found = fxs.Surgery(model, (prompts(1, 4)["input_ids"],)).find(passes.fuse_experts)
    assert not found and any("bias" in each.reason for each in found.refusals)
