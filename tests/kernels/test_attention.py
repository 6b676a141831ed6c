import random

import pytest
import torch
import torch.nn.functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel

from fxsurgery import ops
from tests.kernels import support
from tests.kernels.support import (
    DEVICE,
    DTYPES,
    HALF,
    INTERPRETED,
    assert_as_accurate,
    gpu_only,
    normal,
    run,
    runs_kernels,
    widened,
)

pytestmark = runs_kernels


@pytest.fixture(params=["hopper", "portable"])
def each_path(request, monkeypatch):
    from fxsurgery.kernels.attention import attention_launch

    if not INTERPRETED and request.param == "hopper":
        return
    monkeypatch.setattr(attention_launch, "is_hopper", lambda _: request.param == "hopper")


def qkv(queries, keys, size=16, *, batch=1, heads=2, key_heads=None, value_size=None, dtype=HALF):
    key_heads = key_heads or heads
    return (
        normal(batch, queries, heads, size, dtype=dtype).transpose(1, 2),
        normal(batch, keys, key_heads, size, dtype=dtype).transpose(1, 2),
        normal(batch, key_heads, keys, value_size or size, dtype=dtype),
    )


def check(*args):
    result = run(ops.attention, *args)
    baseline = ops.attention.reference(*args)
    assert_as_accurate(result, baseline, ops.attention.reference(*widened(args)))
    return result


def distances(queries, keys):
    return torch.arange(queries, device=DEVICE)[:, None] - torch.arange(keys, device=DEVICE)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("causal", [False, True])
def test_lengths_that_differ_and_straddle_tiles(each_path, dtype, causal):
    for queries, keys in [(131, 65), (37, 257)]:
        check(*qkv(queries, keys, dtype=dtype), None, causal)


@pytest.mark.parametrize(("size", "value_size"), [(1, 3), (12, 12), (72, 40), (64, 256)])
def test_any_head_size(size, value_size):
    check(*qkv(33, 70, size, value_size=value_size), None, True)


def test_grouped_heads_and_batches(each_path):
    check(*qkv(40, 140, batch=2, heads=6, key_heads=2), None, True)


def test_more_heads_than_one_band(monkeypatch):
    from fxsurgery.kernels.attention import attention_plan

    monkeypatch.setattr(attention_plan, "L2_BYTES_FOR_KEYS", 3 * 71 * 32 * 2)
    check(*qkv(71, 71, batch=2, heads=2), None, True)


MASKS = {
    "window": lambda d: (d <= 0) & (d > -400),
    "late": lambda d: d < -380,
    "sinks": lambda d: (d[:1] > -128) | (d < -380),
    "padding": lambda d: torch.stack([d[:1] > -300, d[:1] > 0])[:, None],
    "queries": lambda d: d[:, :1] % 3 == 0,
    "random": lambda d: torch.rand(2, *d.shape, device=DEVICE) < 0.5,
    "transposed": lambda d: (d <= 0).t().contiguous().t(),
}


@pytest.mark.parametrize("name", MASKS)
def test_boolean_masks(each_path, name):
    batch, heads = 1 + (name == "padding"), 1 + (name == "random")
    mask = MASKS[name](distances(140, 530))
    result = check(*qkv(140, 530, batch=batch, heads=heads), mask)
    assert not result.masked_select(~mask.any(-1, keepdim=True)).any()


def test_a_mask_and_the_causal_triangle_both_apply():
    check(*qkv(200, 512, heads=1), distances(200, 512) < 150, True)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("queries", [3, 40])
def test_float_masks(dtype, queries):
    mask = normal(2, queries, 530, dtype=dtype)
    mask[0, 1] = mask[1, :, :300] = -torch.inf
    result = check(*qkv(queries, 530, dtype=dtype), mask)
    assert not result[0, 0, 1].any()


def test_a_row_masked_with_the_least_float_attends_evenly_as_in_eager():
    query, key, value = qkv(20, 70, dtype=torch.float32)
    mask = torch.full((1, 70), torch.finfo(torch.float32).min, device=DEVICE)
    result = run(ops.attention, query, key, value, mask)
    torch.testing.assert_close(result, value.mean(2, keepdim=True).expand_as(result))


@pytest.mark.parametrize("scale", [1.0, 0.0, -0.5])
def test_scales(scale):
    check(*qkv(70, 70, heads=1), None, True, scale)


@pytest.mark.parametrize(("queries", "heads", "key_heads"), [(1, 2, 2), (1, 6, 2), (7, 3, 1)])
def test_decoding_splits_the_keys_and_packs_the_heads(queries, heads, key_heads):
    operands = qkv(queries, 777, heads=heads, key_heads=key_heads)
    check(*operands)
    check(*operands, None, True)
    mask = torch.rand(heads, 1, 777, device=DEVICE) < 0.5
    mask[0] = mask[1, :, 200:] = False
    assert not check(*operands, mask)[:, 0].any()


def test_ranks_and_broadcast_batches():
    check(normal(20, 16), normal(9, 16), normal(9, 8), distances(20, 9) > 0)
    check(normal(4, 20, 16), normal(2, 9, 16), normal(2, 9, 16))
    check(normal(3, 2, 20, 16), normal(1, 2, 9, 16), normal(3, 2, 9, 16))
    query = normal(3, 2, 2, 20, 16).transpose(0, 1)
    check(query, normal(2, 1, 2, 9, 16), normal(1, 3, 2, 9, 16), normal(3, 1, 1, 9))


def test_strided_and_unaligned_operands(each_path):
    query, key = normal(1, 2, 16, 70).transpose(2, 3), normal(1, 2, 70, 17)[..., 1:]
    check(query, key, normal(1, 1, 70, 32)[..., ::2].expand(1, 2, 70, 16))


def test_a_repeated_call_with_other_alignment_and_other_data(each_path):
    memory = normal(3, 2 * 70 * 16 + 8)
    for start in (0, 8, 1, 0):
        check(*(row[start:][: 2 * 70 * 16].view(1, 2, 70, 16) for row in memory))


def test_empty_sizes():
    for operands in (qkv(0, 5), qkv(5, 0), qkv(5, 5, batch=0)):
        assert not check(*operands).any()


def test_nan_reaches_only_the_rows_that_it_does_in_eager():
    query, key, value = qkv(40, 70)
    query[0, 0, 3, 0] = key[0, 1, 30, 0] = torch.nan
    assert check(query, key, value, None, True).isnan().any()


@gpu_only
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
@pytest.mark.parametrize("size", [64, 128, 256])
@pytest.mark.parametrize("work", ["full", "causal", "bool", "short bool", "float", "decode"])
def test_every_tile(each_path, work, size, dtype):
    queries, keys = {"decode": (2, 1104), "short bool": (128, 128)}.get(work, (1100, 1104))
    mask = {
        "bool": distances(queries, keys) >= 0,
        "short bool": normal(2, 1, queries, keys) > -1,
        "float": normal(queries, keys, dtype=dtype),
    }.get(work)
    operands = qkv(queries, keys, size, batch=2, heads=8, key_heads=2, dtype=dtype)
    args = (*operands, mask, work == "causal")
    with sdpa_kernel(SDPBackend.MATH):
        baseline = F.scaled_dot_product_attention(*args[:4], is_causal=args[4], enable_gqa=True)
    assert_as_accurate(run(ops.attention, *args), baseline, ops.attention.reference(*widened(args)))


@gpu_only
@pytest.mark.parametrize("seed", range(48))
def test_random_mixtures_of_options(seed):
    # Each mixture is compiled apart, so each is a new chance for the compiler to go wrong.
    pick = random.Random(seed).choice
    dtype, size = pick(DTYPES), pick([8, 32, 64, 64, 80, 96, 128, 128, 192, 256])
    queries, keys = pick([1, 9, 50, 128, 333]), pick([40, 128, 257, 640, 1001])
    operands = qkv(
        queries, keys, size, batch=2, heads=6, key_heads=pick([1, 2, 6]),
        value_size=pick([size, size, 48]), dtype=dtype,
    )  # fmt: skip
    noise = normal(*pick([(queries, keys), (2, 1, 1, keys), (2, 6, queries, keys)]), dtype=dtype)
    mask = pick([None, None, noise, noise.float(), noise > -1, distances(queries, keys) > -300])
    check(*operands, mask, pick([False, True]), pick([None, None, 0.05, -0.05]))


@gpu_only
def test_past_two_to_the_31_elements(each_path):
    x = normal(2**14 + 1, 8, 256, 64)
    assert x.numel() > 2**31
    last = (x[-1:],) * 3 + (None, True)
    result = ops.attention(x, x, x, None, True)[-1:]
    truth = ops.attention.reference(*widened(last))
    assert_as_accurate(result, ops.attention.reference(*last), truth)


@gpu_only
def test_new_lengths_compile_nothing(monkeypatch):
    import triton

    ops.attention(*qkv(100, 100, 64), None, True)
    compiled = []
    monkeypatch.setattr(triton.knobs.runtime, "jit_cache_hook", lambda **k: compiled.append(k))
    for length in (17, 128, 1001, 4096):
        ops.attention(*qkv(length, length, 64), None, True)
    assert not compiled


@pytest.mark.parametrize(
    ("queries", "keys", "behind", "ahead"),
    [
        (203, 203, 70, 0),
        (203, 260, 9, 131),
        (150, 70, 0, 0),
        (3, 700, None, 600),
        (130, 130, 200, None),
    ],
)
def test_a_band(queries, keys, behind, ahead):
    query, key = normal(1, 2, queries, 16), normal(1, 1, keys, 16)
    support.check(ops.structured_attention, query, key, key, None, behind, ahead)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize(("queries", "additive"), [(77, False), (77, True), (2, False)])
def test_a_cap_and_sinks_with_padding(dtype, queries, additive):
    query, key = normal(2, 4, queries, 24, dtype=dtype), normal(2, 2, 530, 24, dtype=dtype)
    mask = torch.arange(530, device=DEVICE) >= torch.tensor([0, 140], device=DEVICE).view(
        2, 1, 1, 1
    )
    mask = mask.float().log() if additive else mask
    sinks = normal(4, 1, 1, dtype=dtype) + 3
    support.check(ops.structured_attention, query, key, key, mask, None, 450, 0.7, 2.5, sinks)


@gpu_only
@pytest.mark.parametrize("seed", range(24))
def test_long_rows_without_a_mask_on_specialised_warps(seed):
    pick = random.Random(seed).choice
    size, dtype = pick([72, 128, 128, 200, 256]), pick([HALF, HALF, torch.float16])
    queries, keys = pick([(128, 768), (191, 1001), (1283, 1283), (2100, 777)])
    operands = qkv(queries, keys, size, batch=2, heads=6, key_heads=pick([2, 6]), dtype=dtype)
    band = pick([(None, None), (None, 0), (800, 0), (5, 900), (3, None), (None, 70)])
    sinks = pick([None, normal(6, 1, 1, dtype=dtype) + 3])
    support.check(ops.structured_attention, *operands, None, *band, None, pick([None, 2.5]), sinks)


@gpu_only
def test_nan_on_specialised_warps():
    query, key, value = qkv(900, 900, 128)
    query[0, 0, 3, 0] = key[0, 1, 830, 0] = torch.nan
    assert check(query, key, value, None, True).isnan().any()
