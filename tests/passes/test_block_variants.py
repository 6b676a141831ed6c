"""RoPE and norms as other families spell them."""

import pytest
import torch
import torch.nn.functional as F

import fxsurgery as fxs
from fxsurgery import passes
from tests.generation.models import prompts, small
from tests.support import assert_same, count

SIZES = {"hidden_size": 64, "intermediate_size": 32, "num_hidden_layers": 1, "head_dim": 16}
SIZES |= {"num_attention_heads": 4, "num_key_value_heads": 2}


def rewritten(model, args, *steps):
    s = fxs.Surgery(model, args)
    for each in steps:
        s.apply(each)
    s.verify().raise_if_failed(strict=True)
    return s


@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("glm", {}),
        ("gptj", {"rotary_dim": 8}),
        ("gpt_neox", {}),
        ("cohere", {}),
        ("gpt_oss", {"layer_types": ["full_attention"]}),
    ],
)
def test_rope_of_other_families(family, options):
    model, ids = small(family, torch.bfloat16, **SIZES, **options), prompts(2, 7)["input_ids"]
    s = rewritten(model, (ids,), passes.fuse_rope)
    assert count(s, "fxsurgery.rotary") + count(s, "fxsurgery.rope") == 2 and not count(s, "neg")
    assert torch.equal(s.module()(ids).logits, model(ids).logits)


@pytest.mark.parametrize("family", ["qwen3", "gemma3_text"])
def test_queries_and_keys_share_a_launch_with_their_norms(family):
    model, ids = small(family), prompts(2, 7)["input_ids"]
    s = rewritten(model, (ids,), passes.merge_linears, passes.fuse_rope(together=True))
    assert (count(s, "fxsurgery.rotary"), count(s, "fxsurgery.rope"), count(s, "clone")) == (
        2,
        0,
        0,
    )
    assert not s.select("rsqrt", module="*.self_attn")
    assert_same(s.module()(ids).logits, model(ids).logits, rtol=1e-4, atol=1e-4)


def test_a_rest_from_elsewhere_stays_outside():
    def model(x, cos, sin):
        front = x[..., :4]
        turned = front * cos + torch.cat((-front[..., 2:], front[..., :2]), -1) * sin
        return torch.cat((turned, x[..., :4]), -1)

    s = rewritten(model, (torch.randn(3, 8), *torch.randn(2, 3, 4)), passes.fuse_rope)
    assert (count(s, "fxsurgery.rope"), count(s, "cat")) == (1, 1)


@pytest.mark.parametrize("shape", [(2, 8, 64), (-1, 64)])
@pytest.mark.parametrize("norm", [F.rms_norm, F.layer_norm])
def test_the_sum_joins_the_norm_through_a_reshape(norm, shape):
    def model(x, residual, weight):
        total = (x + residual).view(shape)
        return norm(total, (64,), weight, eps=1e-6), total

    args = (*torch.randn(2, 2, 8, 64), torch.randn(64))
    s = rewritten(model, args, passes.fuse_rms_norm, passes.fuse_layer_norm)
    assert count(s, f"fxsurgery.add_{norm.__name__}") == 1 and not count(s, "add")
    assert_same(s.module()(*args), model(*args))


def test_the_modulation_of_diffusion_transformers():
    def model(x, condition):
        scale, shift = condition.chunk(2, 1)
        return F.layer_norm(x, (32,)) * (1 + scale[:, None]) + shift[:, None]

    args = torch.randn(3, 5, 32).bfloat16(), torch.randn(3, 64).bfloat16()
    s = rewritten(model, args, passes.fuse_layer_norm)
    assert count(s, "fxsurgery.modulated_layer_norm") == 1 and not count(s, "mul")
    assert torch.equal(s.module()(*args), model(*args))


@pytest.mark.parametrize(
    ("dtype", "layout", "lowered"),
    [
        (torch.float32, torch.channels_last, False),
        (torch.float32, torch.contiguous_format, True),
        (torch.bfloat16, torch.contiguous_format, True),
    ],
    ids=str,
)
def test_group_norm_joins_its_silu(dtype, layout, lowered):
    def model(x, weight, bias):
        return F.silu(F.group_norm(x, 3, weight, bias, 1e-3))

    x = torch.randn(2, 6, 5, 7).to(dtype, memory_format=layout)
    args = x, *torch.randn(2, 6).to(dtype)
    exported = fxs.Surgery(model, args).exported()
    s = rewritten(
        exported.run_decompositions() if lowered else exported, args, passes.fuse_layer_norm
    )
    assert [node.name for node in s.program.graph.nodes if node.op == "call_function"] == [
        "group_norm_silu"
    ]
    assert s.module()(*args).stride() == x.stride()
    assert_same(s.exported(portable=True).module()(*args), model(*args))


def test_a_group_norm_that_is_also_used_bare_stays():
    def model(x):
        return F.silu(normed := F.group_norm(x, 2)) + normed

    found = fxs.Surgery(model, torch.randn(2, 4, 3)).find(passes.fuse_layer_norm)
    assert not found and any("also used" in each.reason for each in found.refusals)


@pytest.mark.gpu
@pytest.mark.parametrize("family", ["gemma2", "qwen3_moe", "glm", "gpt_neox"])
def test_the_kernels_verify_in_a_model(family):
    model = small(family, torch.bfloat16, **SIZES | {"num_hidden_layers": 2}).cuda()
    given = {name: value.cuda() for name, value in prompts(2, 150, padding=(9,)).items()}
    s = fxs.Surgery(model, (), given)
    for name in (
        "fuse_sdpa",
        "replace_with_triton",
        "simplify_attention",
        "fuse_experts",
        "fuse_layer_norm",
    ):
        s.apply(passes.BUILTIN[name])
    s.apply(passes.fuse_rope(together=True))
    report = s.verify()
    report.raise_if_failed(strict=True)
    assert report.implementations["fxsurgery::structured_attention"] == "kernel"
