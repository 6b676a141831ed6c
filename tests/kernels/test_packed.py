import random

import pytest
import torch

from fxsurgery import ops
from fxsurgery.passes.weights.grids import Format, nearest
from tests.kernels.support import (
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
from tests.kernels.test_decode import GATED, RESIDUAL, check_results, matrices
from tests.kernels.test_experts import CLAMPED, operands

pytestmark = runs_kernels
FORMATS = [Format("int4", 64), Format("int8"), Format("fp8", 32)]
FORMATS += [] if INTERPRETED else [Format("int4"), Format("int4", 128), Format("int8", 32)]
each_format = pytest.mark.parametrize("format", FORMATS, ids=str)


@pytest.fixture(params=["portable"] if INTERPRETED else ["hopper", "portable"])
def each_path(request, monkeypatch):
    from fxsurgery.kernels.gemm import mixed_launch

    if request.param == "portable":
        monkeypatch.setattr(mixed_launch, "can_use_gluon", lambda _: False)


def packed(heights, depth, format, dtype=HALF):
    pairs = (nearest(weight, format) for weight in matrices(heights, depth, dtype))
    return map(list, zip(*pairs, strict=True))


@each_format
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_dequantize_is_exact(format, dtype):
    args = *nearest(normal(3, 7, 333, dtype=dtype), format), 333
    assert_identical(run(ops.dequantize, *args), ops.dequantize.reference(*args))


@each_format
@pytest.mark.parametrize("rows", [0, 1, 5, 70, 513])
def test_a_linear_of_any_number_of_rows(format, rows):
    weight = nearest(matrices([37], 150)[0], format)
    check(ops.packed_linear, normal(1, rows, 150), *weight, normal(37) if rows % 2 else None)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("rows", [1, 16])
def test_three_projections_after_a_norm(rows, dtype):
    depth = 4200 if rows == 1 else 300
    x, norm = normal(rows, 1, depth, dtype=dtype), ("after_cast", normal(depth, dtype=dtype), None)
    inputs = [normal(59, dtype=dtype), normal(rows, 1, 59, dtype=dtype)]
    weights = packed((35, 7, 17), depth, FORMATS[0], dtype)
    check_results(ops.packed_epilogue, (x, *weights, inputs), RESIDUAL, *norm, 1e-5)


@pytest.mark.parametrize("size", [1e-25, 1e-4, 1.0, 300.0, 1e30])
@pytest.mark.parametrize(("depth", "group"), [(150, 32), (4200, 64), (256, None)])
def test_one_row_of_any_size_takes_int4_by_words(size, depth, group):
    x = normal(1, depth) * size
    x[0, 5], x[0, 32:64] = 40 * size, 0
    weight = nearest(matrices([24], depth)[0], Format("int4", group))
    check(ops.packed_linear, x, *weight, None)


@pytest.mark.parametrize("heights", [(48,), (24, 24)] + ([] if INTERPRETED else [(16384,)]))
def test_gate_and_up_by_words(heights):
    weights, norm = packed(heights, 333, FORMATS[0]), ("one_plus", normal(333), None, 1e-6)
    check_results(ops.packed_epilogue, (normal(1, 333), *weights, []), GATED, *norm)


SLICED = [Format("int4", 64), Format("int4", 128), Format("int4"), Format("int8", 32)]
SLICED += [Format("int8"), Format("fp8")]


@pytest.mark.parametrize("format", SLICED, ids=str)
@pytest.mark.parametrize(("rows", "depth"), [(2, 20), (8, 1024), (11, 1096)])
def test_a_few_rows_with_and_without_a_tail(each_path, format, rows, depth):
    x = normal(rows, depth + 8)[:, :depth]
    check(ops.packed_linear, x, *nearest(matrices([19], depth)[0], format), None)


@pytest.mark.parametrize("format", SLICED, ids=str)
@pytest.mark.parametrize("dtype", [each for each in DTYPES if each.itemsize == 2], ids=str)
def test_a_few_rows_read_every_code_at_every_place(each_path, format, dtype):
    codes, scales = nearest(normal(256, 128, dtype=dtype), format)
    every = torch.arange(256, device=codes.device)
    every = (every[:, None] + every[: codes.shape[1]]).to(torch.uint8)
    if format.to == "fp8":
        every[every & 127 == 127] = 0  # NaN
    codes, places = every.view(codes.dtype), torch.eye(128, dtype=dtype, device=codes.device)
    weight = ops.dequantize.reference(codes, scales, 128)
    for first in (0, 16, 112):
        result = run(ops.packed_linear, places[first:][:16], codes, scales, None)
        assert_identical(result, weight.t()[first:][:16])


@pytest.mark.parametrize("heights", [(42,), (21, 21)] + ([] if INTERPRETED else [(16384,)]))
def test_gate_and_up_in_slices_after_a_norm_of_its_own(heights):
    x, norm = normal(5, 8300)[:, 4:-4], ("layer", normal(8292), normal(8292), 1e-6)
    check_results(ops.packed_epilogue, (x, *packed(heights, 8292, FORMATS[0]), []), GATED, *norm)


@pytest.mark.parametrize("rows", [1, 3, 130, 520])
@pytest.mark.parametrize("heights", [(42,), (21, 21)])
def test_gate_and_up_in_one_weight_or_two(rows, heights):
    norm = ("layer", normal(96), normal(96), 1e-6) if rows <= 16 else ()
    weights = packed(heights, 96, Format("int4", 32))
    check_results(ops.packed_epilogue, (normal(96, rows).t(), *weights, []), GATED, *norm)


@each_format
@pytest.mark.parametrize("tokens", [1, 90])
def test_experts(format, tokens):
    x, gate_up, down, *routed = operands(tokens, 4, 2, 150, 70)
    codes, scales = zip(nearest(gate_up, format), nearest(down, format), strict=True)
    check(ops.packed_experts, x, *codes, *routed, *scales, "silu")
    biases = normal(4, 140), normal(4, 150)
    check(ops.packed_experts, x, *codes, *routed, *scales, CLAMPED, *biases, True)


@gpu_only
@each_format
@pytest.mark.parametrize("rows", [1, 16, 40, 300, 2000, 4100])
def test_a_layer_of_a_large_model(format, rows):
    check(ops.packed_linear, normal(rows, 14336), *nearest(matrices([4096], 14336)[0], format))


@gpu_only
@pytest.mark.parametrize("seed", range(40))
def test_random_mixtures_of_sizes_and_epilogues(seed):
    pick = random.Random(seed).choice
    format, dtype = pick([*FORMATS, Format("int4", 32), Format("fp8")]), pick([HALF, torch.float16])
    rows, depth = pick([2, 9, 17, 63, 129, 1031]), pick([8, 136, 1096, 4200, 8192])
    x, is_gated = normal(rows, depth + 8, dtype=dtype)[:, 8:], seed % 2
    heights = pick([(42,), (333, 333), (9002,)] if is_gated else [(59,), (130, 7, 65), (9001,)])
    inputs = [normal(*size, sum(heights), dtype=dtype) for size in ((), (rows,)) if not is_gated]
    norm = ("after_cast", normal(depth, dtype=dtype), None, 1e-5) if rows <= 16 else ()
    operands = x, *packed(heights, depth, format, dtype), inputs
    check_results(ops.packed_epilogue, operands, GATED if is_gated else RESIDUAL, *norm)


@gpu_only
@pytest.mark.parametrize("rows", [1, 3])
def test_codes_past_two_to_the_31_bytes(rows):
    x, height = normal(rows, 8192), 2**18 + 3
    codes = torch.randint(-127, 128, (height, 8192), dtype=torch.int8, device="cuda")
    scales = normal(height, 1, 1) / 1e4
    last, result = (x, codes[-64:], scales[-64:]), ops.packed_linear(x, codes, scales)[:, -64:]
    if rows == 1:
        torch.testing.assert_close(result, ops.packed_linear.reference(*last))
    assert_as_accurate(result, *(ops.packed_linear.reference(*a) for a in (last, widened(last))))
