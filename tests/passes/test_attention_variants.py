"""Spellings of attention that `fuse_sdpa` reads beyond the plain ones, and lowered graphs."""

import pytest
import torch
import torch.nn.functional as F
from torch.export import Dim

import fxsurgery as fxs
from fxsurgery import passes
from tests.passes.support import BF16, calls, only, recipe_of, refusal
from tests.support import assert_same, hugging_face

SDPA = "scaled_dot_product_attention"
HALF, INF = torch.float16, torch.inf


def inputs(dtype=torch.float32, batch=2, length=6):
    """The last sequence is padding throughout, so its queries see no key."""
    keep = torch.arange(length) < torch.tensor([*[length - 2] * (batch - 1), 0])[:, None]
    return (*(torch.randn(batch, 3, length, 16).to(dtype) for _ in range(3)), keep.long())


def hidden(keep):
    return (keep == 0)[:, None, None]


def later(q):
    return torch.arange(q.shape[-2]) > torch.arange(q.shape[-2])[:, None]


def plain(q, k, v, keep):
    return (q @ k.mT / 4).softmax(-1) @ v


def expanded_mask(q, k, v, keep):
    scores = q @ k.mT / 4
    return scores.masked_fill(hidden(keep).expand_as(scores), -INF).softmax(-1) @ v


def heads_folded_around_the_mask(q, k, v, keep):
    scores = torch.bmm(q.flatten(0, 1), k.flatten(0, 1).mT).unflatten(0, q.shape[:2])
    scores = (scores + keep[:, None, None].float().log()).flatten(0, 1)
    return torch.bmm(scores.softmax(-1), v.flatten(0, 1))


def safe_softmax(q, k, v, keep):
    return torch.ops.aten._safe_softmax((q @ k.mT).masked_fill(hidden(keep), -INF), -1) @ v


def learned_temperature(q, k, v, keep):
    return (q @ k.mT / (keep.sum() / 3)).softmax(-1) @ v


def temperature_of_each_head_after_a_bias(q, k, v, keep):
    scores = q @ k.mT + keep[:, None, None].to(q.dtype)
    return (v[0, :, :1, :1].exp() * scores).softmax(-1) @ v


def alibi(q, k, v, keep):
    distance = (torch.arange(q.shape[-2])[:, None] - torch.arange(q.shape[-2])).abs()
    return (q @ k.mT / 4 - 0.5 ** torch.arange(3.0)[:, None, None] * distance).softmax(-1) @ v


def alibi_in_baddbmm(q, k, v, keep):
    slopes = (keep.cumsum(-1)[:, None] * torch.arange(3.0)[:, None]).flatten(0, 1)[:, None]
    scores = torch.baddbmm(slopes, q.flatten(0, 1), k.flatten(0, 1).mT, beta=0.5, alpha=0.25)
    scores = scores.unflatten(0, q.shape[:2]).masked_fill(hidden(keep), torch.finfo(q.dtype).min)
    return torch.bmm(scores.softmax(-1).flatten(0, 1), v.flatten(0, 1))


def baddbmm_that_ignores_its_input(q, k, v, keep):
    unwritten = torch.full((1, 1, 1), torch.nan)
    return torch.baddbmm(unwritten, q[0], k[0].mT, beta=0, alpha=0.25).softmax(-1) @ v[0]


def heads_among_the_rows(q, k, v, keep):
    scores = (q.flatten(1, 2) @ k[:, 0].mT).unflatten(1, q.shape[1:3])
    return scores.masked_fill(later(q), -INF).softmax(-1).flatten(1, 2) @ v[:, 0]


def shared_keys_with_folded_heads(q, k, v, keep):
    scores = (q @ k[:, :1].mT).flatten(0, 1) + keep.repeat_interleave(3, 0)[:, None]
    return scores.softmax(-1).unflatten(0, q.shape[:2]) @ v[:1]


def maximum_subtracted(q, k, v, keep):
    scores = (q @ k.mT).masked_fill(later(q), -INF)
    return (scores - scores.max(-1, keepdim=True).values.detach()).softmax(-1) @ v


def filled_from_a_tensor(q, k, v, keep):
    scores = q @ k.mT
    return torch.where(hidden(keep), torch.full_like(scores, -INF), scores).softmax(-1) @ v


def lowest_fill_and_lowest_bias(q, k, v, keep):
    lowest = torch.finfo(q.dtype).min
    scores = (q @ k.mT).masked_fill(later(q), lowest) + hidden(1 - keep).to(q.dtype) * lowest
    return scores.softmax(-1) @ v


def lowest_fill(q, k, v, keep):
    scores = q @ k.mT / torch.full((), 3.3, dtype=q.dtype)
    return scores.masked_fill(hidden(keep), torch.finfo(q.dtype).min).softmax(-1) @ v


def usual_fill(q, k, v, keep):
    return (q @ k.mT).float().masked_fill(hidden(keep), -1e9).softmax(-1).to(v.dtype) @ v


def wider_bias(q, k, v, keep):
    bias = hidden(keep) * torch.finfo(torch.float32).min + 1000.5
    return (q @ k.mT / 4 + bias).softmax(-1).to(v.dtype) @ v


def wider_bias_that_is_rounded(q, k, v, keep):
    return (q @ k.mT / 4 + keep[:, None, None] * 0.3).type_as(q).softmax(-1) @ v


def wider_queries_and_keys(q, k, v, keep):
    return (q.float().sin() @ k.float().cos().mT).softmax(-1).to(v.dtype) @ v


def einsum(q, k, v, keep):
    weights = (torch.einsum("bhqd,bhkd->bhqk", q, k) / 4).softmax(-1)
    return torch.einsum("bhqk,bhkd->bqhd", weights, v)


def causal_sdpa(q, k, v, keep):
    return F.scaled_dot_product_attention(q, k, v, is_causal=True)


def masked_sdpa(q, k, v, keep):
    return F.scaled_dot_product_attention(q, k, v, ~hidden(keep))


VARIANTS = [
    expanded_mask,
    heads_folded_around_the_mask,
    safe_softmax,
    learned_temperature,
    temperature_of_each_head_after_a_bias,
    alibi,
    alibi_in_baddbmm,
    baddbmm_that_ignores_its_input,
    heads_among_the_rows,
    shared_keys_with_folded_heads,
    maximum_subtracted,
    filled_from_a_tensor,
    lowest_fill_and_lowest_bias,
]


def lowered(s):
    return fxs.Surgery(s.exported().run_decompositions())


def fused(s, sites=1):
    step = s.apply(passes.fuse_sdpa)
    assert len(step.matches) == sites, step
    assert not [name for name in calls(s) if name.endswith(("softmax", "mm", "matmul"))]
    return s


@pytest.mark.parametrize("model", VARIANTS)
def test_variants_fuse_but_not_in_a_released_recipe(model):
    given = inputs()
    s = fxs.Surgery(model, given)
    s.replay(recipe_of("fuse_sdpa", ["attention_to_sdpa"], sites=0))
    assert_same(fused(s).module()(*given), model(*given))
    assert (report := s.verify(device="cpu")).ok, report


def test_a_released_recipe_fuses_the_sites_that_it_did():
    def model(*given):
        return plain(*given), expanded_mask(*given)

    s = fxs.Surgery(model, inputs())
    s.replay(recipe_of("fuse_sdpa", ["attention_to_sdpa"], sites=1))
    assert [match.root.name for match in s.steps[0].matches] == ["softmax"]
    s.undo()
    rules = [match.rule.name for match in s.apply(passes.fuse_sdpa).matches]
    assert rules == ["attention_to_sdpa", "attention_variant_to_sdpa"]


@pytest.mark.parametrize(
    "model", [plain, einsum, causal_sdpa, masked_sdpa, alibi_in_baddbmm, maximum_subtracted]
)
def test_lowered_graphs_fuse_for_every_size(model):
    sizes = {0: Dim.DYNAMIC, 2: Dim.DYNAMIC}
    shapes = (sizes, sizes, sizes, {0: Dim.DYNAMIC, 1: Dim.DYNAMIC})
    s = fused(lowered(fxs.Surgery(model, inputs(), dynamic_shapes=shapes)))
    larger = inputs(batch=4, length=9)
    assert_same(s.module()(*larger), model(*larger))
    assert only(s, SDPA)["is_causal"] == (model in (causal_sdpa, maximum_subtracted))


def lowest_bias(q, k, v, keep):
    bias = torch.where(hidden(keep), torch.finfo(q.dtype).min, q.new_zeros(()))
    return (q @ k.mT / 4 + bias).softmax(-1) @ v


def lowest_fill_after_a_bias(q, k, v, keep):
    scores = q @ k.mT / 4 + v[..., :1].mT
    return scores.masked_fill(hidden(keep), torch.finfo(q.dtype).min).softmax(-1) @ v


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("dtype", [BF16, torch.float32], ids=str)
@pytest.mark.parametrize(
    ("model", "queries"), [(lowest_bias, 72), (lowest_fill_after_a_bias, 72), (lowest_bias, 1)]
)
def test_a_row_of_the_lowest_fill_gives_the_mean_on_any_kernel(model, queries, dtype, device):
    given = [each.to(device) for each in inputs(dtype, length=72)]
    given[0] = given[0][:, :, :queries].contiguous()
    s, mean = fused(fxs.Surgery(model, given)), given[2][-1].mean(-2, keepdim=True)
    assert_same(s.module()(*given)[-1], mean.expand(-1, queries, -1), rtol=2**-7, atol=2**-10)
    assert (report := s.verify(device=device)).ok, report
    # The CUDA kernels overflow on a row that has nothing higher than the fill.
    s.expose(only(s, SDPA)["attn_mask"], name="mask")
    assert s.module()(*given)[1]["mask"].amax(-1).min() > -10


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("dtype", [BF16, torch.float32], ids=str)
def test_a_decoding_query_that_sees_no_key_gets_the_mean(dtype, device):
    def decoding(q, k, v, keep, position):
        filled = torch.arange(k.shape[-2], device=k.device).view(1, 1, 1, -1) <= position
        bias = torch.where(filled & ~hidden(keep), q.new_tensor(0.0), torch.finfo(q.dtype).min)
        return (q @ k.mT / 4 + bias).softmax(-1) @ v

    given = [each.to(device) for each in (*inputs(dtype, length=72), torch.tensor(3))]
    given[0], mean = given[0][:, :, :1].contiguous(), given[2][-1].mean(-2, keepdim=True)
    s = fused(fxs.Surgery(decoding, given))
    results = [s.module()(*given)]
    s.expose(only(s, SDPA)["attn_mask"], name="mask")
    assert s.module()(*given)[1]["mask"].amax(-1).min() == 0
    s.undo()
    s.apply(passes.simplify_attention)
    assert only(s, "fxsurgery.decode_attention")["last"] and "amax" not in calls(s)
    assert (report := s.verify(device=device)).ok, report
    for result in (*results, s.module()(*given), s.exported(portable=True).module()(*given)):
        assert_same(result[-1], mean, rtol=2**-7, atol=2**-10)


def test_lowering_leaves_no_copy_behind():
    assert calls(fused(lowered(fxs.Surgery(plain, inputs())))) == [SDPA]


@pytest.mark.parametrize(
    ("model", "dtype", "working"),
    [
        (lowest_fill, HALF, HALF),
        (usual_fill, HALF, HALF),
        (lowest_fill, BF16, BF16),
        (lowest_fill_and_lowest_bias, BF16, BF16),
        (temperature_of_each_head_after_a_bias, BF16, BF16),
        (wider_bias_that_is_rounded, HALF, HALF),
        (wider_bias, BF16, torch.float32),
        (wider_queries_and_keys, HALF, torch.float32),
    ],
)
def test_half_precision(model, dtype, working):
    s = fused(fxs.Surgery(model, inputs(dtype)))
    assert only(s, SDPA)["query"].meta["val"].dtype == working
    assert (report := s.verify(device="cpu")).ok, report


def test_a_lowered_llama_gets_its_flags_back():
    model, args, _ = hugging_face("Llama", layers=1)
    s = lowered(fxs.Surgery(model, args))
    assert len(s.apply(passes.fuse_sdpa).matches) == 1
    s.apply(passes.simplify_attention)
    assert only(s, SDPA)["is_causal"] and only(s, SDPA)["enable_gqa"]
    assert_same(s.module()(*args).logits, model(*args).logits)


@pytest.mark.edge
def test_an_edge_program_must_preserve_sdpa():
    from executorch.exir import EdgeCompileConfig

    given = inputs()
    s = fxs.Surgery(plain, given)
    assert "preserve_ops" in fxs.Surgery(s.to_edge()).why_not(passes.fuse_sdpa).reason
    config = EdgeCompileConfig(preserve_ops=[torch.ops.aten.scaled_dot_product_attention.default])
    s = fused(fxs.Surgery(s.to_edge(config)))
    assert_same(s.exported().module()(*given), plain(*given))


def between(change, after=lambda weights: weights):
    return lambda q, k, v, keep: after(change(q @ k.mT, keep).softmax(-1)).to(v.dtype) @ v


@pytest.mark.parametrize(
    ("model", "dtype", "reason"),
    [
        (between(lambda s, keep: (s / 30).atan() * 30), BF16, "come from atan"),
        (between(lambda s, keep: s.clamp(max=5)), BF16, "come from clamp"),
        (between(lambda s, keep: s * keep[:, None, None]), BF16, "come from mul"),
        (between(lambda s, keep: s.mT), BF16, "come from"),
        (between(lambda s, keep: F.pad(s, (0, 1)), lambda w: w[..., :-1]), BF16, "come from pad"),
        (between(lambda s, keep: s - s.amax(-2, keepdim=True)), BF16, "is read by"),
        (between(lambda s, keep: s.view(2, 3, 36), lambda w: w.view(2, 3, 6, 6)), BF16, "rows"),
        (between(lambda s, keep: s.masked_fill(hidden(keep), -INF) * keep.sum()), BF16, "sign"),
        (between(lambda s, keep: s.float().masked_fill(hidden(keep), -65504)), HALF, "a weight"),
        (between(lambda s, keep: s.masked_fill(hidden(keep), -65504) / 1e4), HALF, "a weight"),
        (between(lambda s, keep: s + torch.ones_like(s) * keep.sum()), BF16, "from the scores"),
        (between(lambda s, keep: s, lambda w: w.masked_fill(w < 0.1, 0)), BF16, "is read by"),
        (lowest_fill_and_lowest_bias, HALF, "mixed with other masks"),
        (lambda q, k, v, keep: F.linear(q, k[0, 0]).softmax(-1) @ v, BF16, "come from linear"),
    ],
)
def test_what_sdpa_cannot_do_gets_a_reason(model, dtype, reason):
    assert reason in refusal(model, inputs(dtype), passes.fuse_sdpa)


def test_a_softmax_that_is_no_attention_is_nothing_to_do():
    def classifier(q, k, v, keep):
        return F.linear(q, k[0, 0]).relu().softmax(-1)

    assert "nothing to do" in refusal(classifier, inputs(), passes.fuse_sdpa)


@pytest.mark.parametrize(
    ("start", "width", "also_read", "copies"),
    [(8, 32, False, 0), (0, 32, True, 1), (0, 12, False, 3), (1, 32, False, 3)],
)
def test_heads_are_not_copied_for_attention_alone(start, width, also_read, copies):
    def attend(*projected):
        parts = (x[..., start : start + width].unflatten(-1, (2, -1)) for x in projected)
        heads = [x.transpose(1, 2).contiguous() for x in parts]
        out = F.scaled_dot_product_attention(*heads).view(-1)
        return out + heads[0].view(-1) if also_read else out

    inputs = tuple(torch.randn(3, 2, 5, 40))
    s = fxs.Surgery(attend, inputs)
    s.apply(passes.simplify_attention)
    (call,) = s.select("scaled_dot_product_attention")
    assert sum(each.meta["val"].is_contiguous() for each in call.all_input_nodes) == copies
    torch.testing.assert_close(s.module()(*inputs), attend(*inputs))
    assert s.verify().ok
