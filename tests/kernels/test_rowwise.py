from contextlib import nullcontext

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from fxsurgery import ops
from tests.kernels.support import (
    CODES,
    DEVICE,
    DTYPES,
    HALF,
    INTERPRETED,
    assert_as_accurate,
    assert_identical,
    check,
    gpu_only,
    normal,
    run,
    runs_kernels,
    widened,
)

pytestmark = runs_kernels
SCALINGS = ["static", "tensor", "token", "group128"]


def static_scale(scheme, value=0.03):
    return torch.tensor(value, device=DEVICE) if ",static" in scheme else None


class DividingAsCuda(TorchDispatchMode):
    """By a Python number, CUDA multiplies by the reciprocal where the CPU divides."""

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        if function is torch.ops.aten.div.Tensor and not torch.is_tensor(args[1]):
            return (args[0].float() * torch.tensor(float(args[1])).reciprocal()).to(args[0].dtype)
        return function(*args, **kwargs or {})


def assert_quantizes(results, x, scale, scheme):
    """The codes and scales are those of eager CUDA on ``x``, bit for bit."""
    with DividingAsCuda() if INTERPRETED else nullcontext():
        true_codes, true_scales = ops.quantize.reference(x, scale, scheme)
    codes, scales = results
    assert_identical(scales, true_scales)
    assert torch.equal(codes.float().isnan(), true_codes.float().isnan())
    differ = codes.view(torch.uint8) != true_codes.view(torch.uint8)
    assert not (differ & ~codes.float().isnan()).any()


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize(
    "scheme",
    [
        f"{CODES},static",
        f"{CODES},static,narrow_quotient,reciprocal",
        f"{CODES},tensor,narrow_scale",
        f"{CODES},token",
        f"{CODES},token,amax_floor=0.01,narrow_scale,narrow_quotient",
        f"{CODES},group128,amax_floor=1e-10",
        "int8,tensor,divisor=127.5,scale_floor=0.000244140625,reciprocal",
        "int8,token",
        "int8,group128,amax_floor=1e-10",
        "int8_symmetric,static,reciprocal",
        "int8,static,reciprocal,zero_point=-91",
        "int8,static,narrow_quotient,zero_point=1",
    ],
)
def test_quantize(scheme, dtype):
    x = normal(3, 7 if INTERPRETED else 700, 384, dtype=dtype) * 3
    x[0, 1] = 0.0
    x[0, 2] *= 1e-3
    x[0, 3, :2] = -0.0
    scale = static_scale(scheme)
    assert_quantizes(run(ops.quantize, x, scale, scheme), x, scale, scheme)


@pytest.mark.parametrize("scaling", SCALINGS)
def test_saturation_and_non_finite_values(scaling):
    x, scheme = normal(4, 256, dtype=torch.float32), f"{CODES},{scaling}"
    x[0, :7] = torch.tensor([447.0, 449.0, 464.0, 480.0, 1e6, -480.0, -3e38])
    x[1, 5], x[2, 7], x[2, 8] = torch.nan, torch.inf, -torch.inf
    scale = static_scale(scheme, 1.0)
    assert_quantizes(run(ops.quantize, x, scale, scheme), x, scale, scheme)


@gpu_only
def test_the_sticky_bit_for_ada_changes_no_code(monkeypatch):
    from fxsurgery.kernels.rowwise import rowwise_launch

    monkeypatch.setattr(rowwise_launch, "is_hopper", lambda _: False)
    x, scheme = normal(900, 256, dtype=torch.float32), "fp8_e4m3,static"
    x[0, :3] = torch.tensor([torch.nan, torch.inf, -3.4e38])
    scale = static_scale(scheme)
    assert_quantizes(run(ops.quantize, x, scale, scheme), x, scale, scheme)


@gpu_only
def test_a_subnormal_scale_still_divides():
    x = normal(4, 256, dtype=torch.float32) * 1e-38
    assert_quantizes(run(ops.quantize, x, None, "fp8_e4m3,token"), x, None, "fp8_e4m3,token")


@pytest.mark.parametrize("shape", [(5,), (3, 1), (9, 2500), (2, 32771), (0, 16), (3, 0)], ids=str)
@pytest.mark.parametrize("scaling", SCALINGS[:3])
def test_odd_wide_and_empty_shapes(shape, scaling):
    x, scheme = normal(*shape), f"{CODES},{scaling}"
    scale = static_scale(scheme)
    assert_quantizes(run(ops.quantize, x, scale, scheme), x, scale, scheme)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("activation", ["silu", "gelu", "gelu_tanh"])
def test_gated(activation, dtype):
    gate, up = (normal(2, 9, 600, dtype=dtype) * 3).chunk(2, -1)
    gate[0, 0, :3] = torch.tensor([torch.nan, -200.0, 200.0])
    check(ops.gated, gate, up, activation)


@gpu_only
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
def test_silu_gives_the_bits_of_eager(dtype):
    patterns = torch.arange(-(2**15), 2**15, device=DEVICE).to(torch.int16)
    gate = normal(2**20, dtype=dtype) * 8 if dtype == torch.float32 else patterns.view(dtype)
    args = (gate, torch.full_like(gate, 1.3), "silu")
    assert_identical(run(ops.gated, *args), ops.gated.reference(*args))


def test_strided_operands():
    check(ops.gated, normal(40, 7).t(), normal(1, 80)[:, ::2].expand(7, 40), "silu")
    check(ops.gated, normal(3, 4, 9).transpose(0, 1)[..., 1:], normal(4, 3, 8), "silu")
    check(ops.rms_norm, normal(5, 64)[:, ::2], normal(64)[::2], 1e-6, "after_cast")


@pytest.mark.parametrize("scaling", SCALINGS)
def test_gated_quantize_is_gated_then_quantize(scaling):
    gate, up = normal(5, 2 * 2176).chunk(2, -1)
    scheme = f"{CODES},{scaling}"
    scale = static_scale(scheme)
    results = run(ops.gated_quantize, gate, up, scale, "silu", scheme)
    assert_quantizes(results, run(ops.gated, gate, up, "silu"), scale, scheme)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("gain", ["after_cast", "before_cast", "one_plus"])
def test_rms_norm(gain, dtype):
    x, weight = normal(2, 5, 200, dtype=dtype) * 500, normal(200, dtype=dtype)
    x[0] *= 1e-6  # here eps matters; elsewhere the squares overflow float16
    result = check(ops.rms_norm, x, weight, 1e-5, gain)
    if dtype != torch.float32:
        assert (result != ops.rms_norm.reference(x, weight, 1e-5, gain)).float().mean() < 0.01


@pytest.mark.parametrize("shape", [(7, 1), (3, 4100), (2, 32768), (0, 8), (3, 0)], ids=str)
def test_norm_shapes_without_weights(shape):
    check(ops.rms_norm, normal(*shape), None, 1e-6, "before_cast")
    check(ops.layer_norm, normal(*shape), None, None, 1e-6)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_layer_norm_with_a_large_mean(dtype):
    weight, bias = normal(2, 200, dtype=dtype)
    check(ops.layer_norm, normal(50, 200, dtype=dtype) + 30, weight, bias, 1e-5)


@pytest.mark.parametrize("scaling", SCALINGS)
def test_fused_norms_are_their_parts_in_turn(scaling):
    x, residual, weight = normal(11, 384), normal(11, 768)[:, :384], normal(384)
    scheme = f"{CODES},{scaling}"
    scale, tail = static_scale(scheme), (0.0, "after_cast")
    normed, total = run(ops.add_rms_norm, x, residual, weight, *tail)
    assert_identical(total, x + residual)
    assert_identical(normed, check(ops.rms_norm, total, weight, *tail))
    results = run(ops.rms_norm_quantize, total, weight, scale, *tail, scheme)
    assert_quantizes(results, normed, scale, scheme)
    *results, total = run(ops.add_rms_norm_quantize, x, residual, weight, scale, *tail, scheme)
    assert_identical(total, x + residual)
    assert_quantizes(results, normed, scale, scheme)


@pytest.mark.parametrize("transposed", [False, True])
def test_silu_and_mul_writes_its_result(transposed):
    packed = normal(6, 80)
    result = normal(40, 6).t() if transposed else normal(6, 40)
    run(ops.silu_and_mul, result, packed)
    assert_identical(result, run(ops.gated, *packed.chunk(2, -1), "silu"))


@gpu_only
def test_the_fused_serving_op_is_the_other_two_in_turn():
    packed, product, scale = normal(6, 80), normal(6, 40), static_scale(",static", [0.01])
    apart, fused, eager = torch.zeros(3, 6, 40, device=DEVICE).to(torch.float8_e4m3fn)
    run(ops.silu_and_mul, product, packed)
    run(ops.static_scaled_fp8_quant, apart, product, scale)
    run(ops.silu_and_mul_quant, fused, packed, scale)
    ops.silu_and_mul_quant.reference(eager, packed, scale)
    assert_identical(fused, apart)
    assert_identical(fused, eager)


def test_operands_that_would_be_misread_are_an_error():
    with pytest.raises(ops.OperandError, match="gate has shape"):
        run(ops.gated, normal(4, 8), normal(2, 8), "silu")


@gpu_only
def test_past_two_to_the_31_elements():
    x, scheme = normal(2**19 + 3, 4096, dtype=HALF), "fp8_e4m3,token"
    codes, scales = ops.gated_quantize(x, x, None, "silu", scheme)
    product = ops.gated(x[-2:], x[-2:], "silu")
    assert_quantizes((codes[-2:], scales[-2:]), product, None, scheme)
    del codes
    assert_identical(ops.gated(x.flatten(), x.flatten(), "silu")[-4096:], product[-1])


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_layer_norm_after_a_sum_and_with_modulation(dtype):
    x, residual = normal(2, 3, 7, 101, dtype=dtype)
    args = (x, residual, *normal(2, 101, dtype=dtype), 1e-5)
    reference = ops.add_layer_norm.reference
    for each in zip(
        run(ops.add_layer_norm, *args), reference(*args), reference(*widened(args)), strict=True
    ):
        assert_as_accurate(*each)
    scale, _, shift = normal(3, 1, 303, dtype=dtype).chunk(3, -1)
    check(ops.modulated_layer_norm, x, scale, shift, 1e-6)
    check(ops.modulated_layer_norm, x[:0], scale[:0], shift[:0], 1e-6)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize(
    ("shape", "groups", "layout"),
    [
        ((2, 6, 7, 5), 3, "contiguous"),
        ((2, 30, 7, 5), 3, "channels last"),
        ((1, 70, 131), 1, "contiguous"),
        ((1, 10, 3, 19, 23), 2, "channels last"),
        ((3, 4, 6, 5), 4, "gaps"),
        ((3, 6), 2, "contiguous"),
        ((0, 6, 3), 2, "contiguous"),
    ],
    ids=str,
)
def test_group_norm_silu(shape, groups, layout, dtype):
    x = normal(*shape, dtype=dtype) + 30
    if layout == "channels last":
        x = x.movedim(1, -1).contiguous().movedim(-1, 1)
    if layout == "gaps":
        x = x[..., ::2, 1:]
    weight, bias = normal(shape[1], 2, dtype=dtype).unbind(1)
    result = check(ops.group_norm_silu, x, weight, bias, groups, 1e-5)
    assert result.stride() == x.stride() or layout == "gaps"


def test_group_norm_silu_keeps_nan_within_its_group():
    x = normal(2, 6, 9)
    x[1, 2, 4] = torch.nan
    assert check(ops.group_norm_silu, x, None, None, 3, 1e-5).isnan().sum() == 2 * 9


@gpu_only
@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last], ids=str)
@pytest.mark.parametrize("shape", [(1, 128, 513, 511), (5, 320, 63, 65), (2, 2560, 7, 9)], ids=str)
def test_group_norm_silu_at_the_sizes_of_diffusion_models(shape, layout):
    x = normal(*shape).contiguous(memory_format=layout)
    check(ops.group_norm_silu, x, *normal(2, shape[1]), 32, 1e-6)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize(
    ("shape", "block"),
    [((3, 7, 384), 128), ((37, 80), 16), ((6,), 2), ((0, 64), 64), ((5, 0), 4)],
    ids=str,
)
def test_hadamard(shape, block, dtype):
    check(ops.hadamard, normal(*shape, dtype=dtype), block)


def test_hadamard_takes_any_strides_and_keeps_nan_within_its_block():
    x = normal(96, 9, 3)
    x[40, 1, 1] = torch.nan
    for view in (x[..., 1].t(), x.permute(2, 1, 0)[1:, 1::2], x[32:64, 1, 1].expand(1, 32)):
        assert check(ops.hadamard, view, 32).isnan().sum() == 32
