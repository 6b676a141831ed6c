import pytest
import torch

from fxsurgery import ops
from tests.kernels.support import (
    CODES,
    DTYPES,
    HALF,
    assert_as_accurate,
    gpu_only,
    normal,
    run,
    runs_kernels,
    widened,
)

pytestmark = runs_kernels


@pytest.fixture(autouse=True, params=["small", pytest.param("cublas", marks=gpu_only)])
def _each_path(request, monkeypatch):
    if request.param == "cublas":
        monkeypatch.setattr("fxsurgery.kernels.gemm.scaled_matmul.SMALL_TERMS", 0)


def operands(rows, outputs, terms, codes=CODES, scaling="token", weight_scaling="token"):
    return (
        *ops.quantize.reference(normal(*rows, terms), None, f"{codes},{scaling}"),
        *ops.quantize.reference(normal(outputs, terms), None, f"{codes},{weight_scaling}"),
    )


def check(*args, fast_accum=False):
    result = run(ops.scaled_linear, *args, fast_accum)
    truth = ops.scaled_linear.reference(*widened(args[:-1]), torch.float64)
    baseline = ops.scaled_linear.reference(*args)
    if args[0].dtype != torch.int8:
        # Tensor cores keep only about 13 bits of a sum of FP8 products: set bfloat16 as the bar.
        baseline = baseline.bfloat16()
    assert_as_accurate(result, baseline, truth)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("codes", sorted({CODES, "int8"}))
@pytest.mark.parametrize(("outputs", "terms"), [(144, 160), (11, 70)])
def test_sizes_and_dtypes(outputs, terms, codes, dtype):
    check(*operands((2, 35), outputs, terms, codes), normal(outputs, dtype=dtype), dtype)


@pytest.mark.parametrize("scaling", ["token", "tensor"])
@pytest.mark.parametrize("weight_scaling", ["token", "tensor"])
@pytest.mark.parametrize("rows", [(), (1,), (5,), (600,)], ids=str)
def test_each_kind_of_scale(rows, scaling, weight_scaling):
    check(*operands(rows, 32, 64, CODES, scaling, weight_scaling), None, HALF, fast_accum=True)


def test_strided_and_unaligned_operands():
    codes, scale, weight, weight_scale = operands((9,), 33, 64)
    check(codes[1:], scale[1:], weight[1:], weight_scale[1:, 0], normal(33)[1:], HALF)
    check(codes[::2], scale[::2], weight[1:].t().contiguous().t(), weight_scale[1:], None, HALF)


@pytest.mark.parametrize("sizes", [((0,), 16, 16), ((3,), 0, 16), ((3,), 16, 0)], ids=str)
def test_empty_sizes(sizes):
    check(*operands(*sizes), normal(sizes[1]), HALF)


@gpu_only
def test_a_long_sum():
    check(*operands((300,), 512, 8192), None, torch.bfloat16)
    check(*operands((300,), 512, 8192), None, torch.float32)


@gpu_only
@pytest.mark.parametrize("codes", ["fp8_e4m3", "int8"])
def test_past_two_to_the_31_elements(codes):
    left, scale, *right = operands((2**19 + 40,), 4096, 32, codes)
    result = ops.scaled_linear(left, scale, *right, None, HALF)
    for rows in (slice(80), slice(-80, None)):
        part = (left[rows], scale[rows], *right, None)
        truth = ops.scaled_linear.reference(*widened(part), torch.float64)
        assert_as_accurate(result[rows], ops.scaled_linear.reference(*part, HALF), truth)
