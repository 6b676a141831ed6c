import pytest
import torch

from fxsurgery import ops
from tests.kernels.support import (
    DEVICE,
    DTYPES,
    HALF,
    assert_as_accurate,
    check,
    gpu_only,
    normal,
    run,
    runs_kernels,
    widened,
)

pytestmark = runs_kernels
NAMES = {torch.bfloat16: "bf16", torch.float16: "f16", torch.float32: "f32"}
GATED = "v1; t0 = relu(acc); t1 = mul(t0, acc2); return {} t1"
RESIDUAL = "v1; t0 = add(acc, row0); t1 = add(t0, tile1); return {} t1"


def check_linear(x, weights, inputs, epilogue, *norm):
    check_results(ops.decode_linear, (x, weights, inputs), epilogue, *norm)


def check_results(op, operands, epilogue, *norm):
    args = (*operands, epilogue.format(NAMES[operands[0].dtype]), *norm)
    truth = op.reference(*widened((*operands, epilogue.format("f32"), *norm)))
    for each in zip(run(op, *args), op.reference(*args), truth, strict=True):
        assert_as_accurate(*each)


def matrices(heights, depth, dtype=HALF):
    return [normal(height, depth, dtype=dtype) / depth**0.5 for height in heights]


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("rows", [1, 3, 16])
def test_three_projections_after_a_norm(rows, dtype):
    x, gain = normal(rows, 1, 1100, dtype=dtype), normal(1100, dtype=dtype)
    inputs = [normal(59, dtype=dtype), normal(rows, 1, 59, dtype=dtype)]
    weights = matrices((35, 7, 17), 1100, dtype)
    check_linear(x, weights, inputs, RESIDUAL, "after_cast", gain, None, 1e-5)


@pytest.mark.parametrize("rows", [1, 5])
@pytest.mark.parametrize("heights", [(42,), (21, 21)])
def test_gate_and_up_in_one_weight_or_two(rows, heights):
    norm = ("one_plus", normal(64), None, 1e-6)
    check_linear(normal(rows, 64), matrices(heights, 64), [], GATED, *norm)


@pytest.mark.parametrize("rows", [1, 2])
def test_layer_norm_and_a_transposed_weight(rows):
    weight, norm = matrices([90], 37)[0].t(), ("layer", normal(90), normal(90), 1e-5)
    check_linear(normal(rows, 90) + 3, [weight], [], "v1; t0 = abs(acc); return {} t0", *norm)


def test_strided_operands_and_two_results():
    weights = [normal(8, 48)[:, ::2], normal(5, 24)]
    epilogue = "v1; t0 = mul(acc, column0); t1 = add(t0, scalar1); return {0} t0, {0} t1"
    inputs = [normal(3, 2)[:, :1], normal()]
    check_linear(
        normal(24, 3).t(), weights, inputs, epilogue, "before_cast", normal(48)[::2], None, 0.1
    )


@gpu_only
@pytest.mark.parametrize("rows", [1, 16])
def test_a_weight_past_two_to_the_31_elements(rows):
    x, weight = normal(rows, 8192), normal(2**18 + 3, 8192)
    (found,) = ops.decode_linear(x, [weight], [], "v1; return f32 acc")
    expected = x.double() @ weight[-64:].double().t()
    torch.testing.assert_close(found[:, -64:].double(), expected, rtol=0, atol=0.01)


def bounds(*values):
    return torch.tensor(values, device=DEVICE).view(-1, 1, 1, 1)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize(("heads", "size", "value_size"), [(8, 64, 64), (2, 10, 24), (36, 16, 16)])
def test_each_row_has_its_own_bounds(dtype, heads, size, value_size):
    query = normal(4, heads, 1, size, dtype=dtype)
    keys, values = (normal(4, 2, 203, width, dtype=dtype) for width in (size, value_size))
    mask = torch.rand(4, 1, 1, 203, device=DEVICE) > 0.3
    args = (mask, bounds(-9, 70, 5, 2**40), bounds(2**40, 150, 6, 9))
    assert not check(ops.decode_attention, query, keys, values, *args)[3].any()


def test_no_key_outside_the_bounds_is_read():
    query, keys = normal(1, 4, 1, 32), normal(1, 2, 300, 32)
    expected = ops.decode_attention.reference(query, keys[:, :, 11:140], keys[:, :, 11:140])
    keys[:, :, :11] = keys[:, :, 140:] = torch.nan
    found = run(ops.decode_attention, query, keys, keys, None, bounds(10), bounds(139))
    torch.testing.assert_close(found, expected, rtol=0.02, atol=0.01)


def test_a_bias_for_each_head_and_no_bounds():
    query, keys = normal(2, 1, 6, 16).transpose(1, 2), normal(2, 70, 3, 16).transpose(1, 2)
    check(ops.decode_attention, query, keys, keys, normal(1, 6, 1, 70), None, None, 0.5)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("slots", [20, 203])
def test_a_cap_and_sinks(dtype, slots):
    query, keys = 3 * normal(2, 6, 1, 16, dtype=dtype), normal(2, 2, slots, 16, dtype=dtype)
    sinks = 3 * normal(6, 2, 1, dtype=dtype)[:, :1]
    sinks[0] = -torch.inf
    check(ops.decode_attention, query, keys, keys, None, None, bounds(-1, 150), 0.5, 2.0, sinks)
    check_appending([*appending(slots // 2, dtype), 0.7, normal(8, 1, 1, dtype=dtype)])


def appending(position, dtype, norm="none", batch=2, size=32):
    packed = normal(batch, 1, 12, size, dtype=dtype).transpose(1, 2)
    caches = [normal(batch, 2, 150, size, dtype=dtype) for _ in range(2)]
    mask = torch.rand(batch, 1, 1, 150, device=DEVICE) > 0.3
    at = torch.tensor([position], device=DEVICE)
    gains = (None, None) if norm == "none" else normal(2, size, dtype=dtype)
    angles = normal(2, batch, 1, 1, size, dtype=dtype).clamp(-1, 1)
    return [*packed.split([8, 2, 2], 1), *caches, at, mask, None, at.view(()), None, *angles,
            norm, *gains, 1e-6]  # fmt: skip


def outcome(function, args):
    args = [*args[:3], args[3].clone(), args[4].clone(), *args[5:]]
    return function(*args), *args[3:5]


def check_appending(args):
    op = ops.append_and_attend
    found = outcome(lambda *given: run(op, *given), args)
    for each in zip(
        found, outcome(op.reference, args), outcome(op.reference, widened(args)), strict=True
    ):
        assert_as_accurate(*each)
    others = torch.arange(150, device=DEVICE) != args[5]
    assert torch.equal(found[1][:, :, others], args[3][:, :, others])


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize(("position", "norm"), [(0, "none"), (64, "after_cast"), (149, "one_plus")])
def test_appending(dtype, position, norm):
    check_appending(appending(position, dtype, norm))


def test_appending_without_rope_and_outside_the_bounds():
    args = appending(100, HALF, batch=9, size=10)
    args[8], args[10], args[11] = bounds(60), None, None
    check_appending(args)


@pytest.mark.parametrize("position", [-1, 150])
def test_a_slot_outside_the_cache_gives_nan_and_writes_nothing(position):
    args = appending(position, HALF)
    result, keys, values = outcome(ops.append_and_attend.kernel, args)
    assert result.isnan().all() and torch.equal(keys, args[3]) and torch.equal(values, args[4])


@pytest.mark.parametrize("count", [1, 97, 20000])
def test_the_greedy_choice_is_the_first_maximum(count):
    from fxsurgery.kernels.decode.greedy import choose_greedily

    logits = normal(4, count + 3).mul(2).round()[:, :count]
    logits[1], logits[2, count // 2], logits[3, -1] = -torch.inf, torch.nan, 99
    text, tokens = torch.zeros(4, 5, device=DEVICE).long(), torch.zeros(4, device=DEVICE).long()
    choose_greedily(logits, text, 3, tokens)
    assert (
        text.sum(1).tolist() == text[:, 3].tolist() == tokens.tolist() == logits.argmax(-1).tolist()
    )
