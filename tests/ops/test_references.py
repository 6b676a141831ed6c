"""Each reference computes what the spelling that it stands for does."""

import pytest
import torch
import torch.nn.functional as F

from fxsurgery import ops
from fxsurgery.ops import QuantScheme
from tests.cases import CASES, Sdpa, SwigluFp8, SwigluFp8PerToken

each_dtype = pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)


def assert_identical(actual, expected):
    torch.testing.assert_close(actual.float(), expected.float(), rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize(
    "name",
    ["padding_mask", "causal_rectangular", "custom_scale", "grouped_query", "fully_masked_row"],
)
def test_attention_is_sdpa(name):
    module, inputs = CASES[f"sdpa_{name}"].build()
    assert isinstance(module, Sdpa)
    options = {key: value for key, value in module.options.items() if key != "enable_gqa"}
    torch.testing.assert_close(ops.attention(*inputs, **options), module(*inputs))


@pytest.mark.parametrize("order", [(0, 1, 2), (0, 2, 1), (2, 0, 1)], ids=str)
def test_attention_keeps_the_memory_order_of_the_query(order):
    query = torch.empty_permuted((2, 3, 5, 24), (*order, 3)).normal_()[..., :8]
    result = ops.attention(query, query, torch.randn(2, 3, 5, 6))
    assert result.permute(*order, 3).is_contiguous()


@each_dtype
@pytest.mark.parametrize("reciprocal", [False, True])
@pytest.mark.parametrize("name", ["divide", "saturation", "nan"])
def test_static_fp8(name, reciprocal, dtype):
    _, (gate, up, scale) = CASES[f"swiglu_fp8_{name}"].build()
    gate, up = gate.to(dtype), up.to(dtype)
    scheme = QuantScheme(scaling="static", reciprocal=reciprocal)
    codes, returned = ops.gated_quantize(gate, up, scale, "silu", str(scheme))
    assert_identical(codes, SwigluFp8(reciprocal)(gate, up, scale))
    assert returned == scale


@each_dtype
def test_per_token_fp8_in_the_dtype_of_the_input(dtype):
    gate, up = torch.randn(2, 50, 64, dtype=dtype)
    up[1] = 0.0
    scheme = QuantScheme(amax_floor=1e-8, narrow_scale=True, narrow_quotient=True)
    results = ops.gated_quantize(gate, up, None, "silu", str(scheme))
    for result, expected in zip(results, SwigluFp8PerToken()(gate, up), strict=True):
        assert_identical(result, expected)


@each_dtype
@pytest.mark.parametrize(
    ("scaling", "block"), [("tensor", [20, 256]), ("token", [1, 256]), ("group128", [1, 128])]
)
def test_torchao_fp8(scaling, block, dtype):
    primitives = pytest.importorskip("torchao.quantization.quant_primitives")
    x = torch.randn(20, 256, dtype=dtype)
    expected = primitives._choose_scale_float8(x, block)
    codes, scale = ops.quantize(x, None, str(QuantScheme(scaling=scaling, narrow_scale=True)))
    assert_identical(scale.flatten(), expected.flatten())
    assert_identical(codes, primitives._quantize_affine_float8(x, expected))


@pytest.mark.parametrize(("codes", "lowest"), [("int8", -128), ("int8_symmetric", -127)])
def test_pt2e_symmetric_int8(codes, lowest):
    from torch.ao.quantization.fx import _decomposed as pt2e

    x, limits = torch.randn(64, 64), (lowest, 127)
    scale, zero = pt2e.choose_qparams_symmetric_tensor(x, *limits, 2**-12, torch.int8)
    dynamic = QuantScheme(
        codes, "tensor", divisor=(127 - lowest) / 2, scale_floor=2**-12, reciprocal=True
    )
    expected = pt2e.quantize_per_tensor_tensor(x, scale, zero, *limits, torch.int8)
    assert_identical(ops.quantize(x, None, str(dynamic))[0], expected)
    expected = pt2e.quantize_per_tensor_tensor(x * 3, scale, zero, *limits, torch.int8)
    assert_identical(ops.quantize(x * 3, scale.float(), f"{codes},static,reciprocal")[0], expected)


def test_scaled_linear_is_linear_on_the_values_that_the_codes_stand_for():
    codes, scale = ops.quantize(torch.randn(2, 3, 32), None, "fp8_e4m3,token")
    weight, weight_scale = ops.quantize(torch.randn(5, 32), None, "fp8_e4m3,token")
    bias = torch.randn(5)
    torch.testing.assert_close(
        ops.scaled_linear(codes, scale, weight, weight_scale, bias, torch.float32),
        F.linear(codes.float() * scale, weight.float() * weight_scale, bias),
    )


@each_dtype
def test_norms(dtype):
    x, (weight, bias) = torch.randn(9, 64, dtype=dtype), torch.randn(2, 64, dtype=dtype)
    unit = x.float() * torch.rsqrt(x.float().pow(2).mean(-1, keepdim=True) + 0.01)
    spellings = {
        "after_cast": weight * unit.to(dtype),
        "before_cast": F.rms_norm(x, (64,), weight, 0.01),
        "one_plus": (unit * (1.0 + weight.float())).to(dtype),
    }
    for gain, expected in spellings.items():
        assert_identical(ops.rms_norm(x, weight, 0.01, gain), expected)
    expected = F.layer_norm(x, (64,), weight, bias, 0.01)
    torch.testing.assert_close(ops.layer_norm(x, weight, bias, 0.01), expected)


def test_rope_multiplies_pairs_as_complex_numbers():
    x, angles = torch.randn(2, 3, 5, 8), torch.randn(5, 4)
    turned = torch.complex(*x.chunk(2, -1)) * torch.exp(1j * angles)
    result = ops.rope(x, angles.cos().repeat(1, 2), angles.sin().repeat(1, 2))
    torch.testing.assert_close(result, torch.cat([turned.real, turned.imag], -1))
