"""Both backends on a GPU. Without one, test_interpreter.py runs the Triton half of this."""

import math
import random

import pytest
import torch

from fxsurgery import ops
from fxsurgery.epilogue import parse
from fxsurgery.epilogue.expression import OPERATIONS
from fxsurgery.epilogue.reference import evaluate
from tests.epilogue.support import GELU_RESIDUAL, SWIGLU, operands, random_epilogue
from tests.kernels.support import DEVICE, HALF, INTERPRETED, gpu_only, run, runs_kernels

pytestmark = runs_kernels
NAME = "bf16"
BOTH = ["triton", pytest.param("cutedsl", marks=gpu_only)]


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


@pytest.fixture(params=["portable", "tma"])
def path(request, monkeypatch):
    from fxsurgery.kernels.gemm import gemm_launch

    if request.param == "tma" and not INTERPRETED:
        if not gemm_launch.is_hopper(torch.device("cuda")):
            pytest.skip("needs Hopper")
    else:
        monkeypatch.setattr(gemm_launch, "is_hopper", lambda _: request.param == "tma")


def skip_without_cutedsl(x, weight, inputs, text, backend):
    reason = ops.linear_epilogue.unfit(x, weight, inputs, text, backend)
    if reason and backend == "cutedsl" and ("install" in reason or "Hopper" in reason):
        pytest.skip(reason)


def check(x, weight, inputs, text, backend="triton", fast_accum=True):
    """Each output is the float64 value but for one rounding, and float32's error before it."""
    skip_without_cutedsl(x, weight, inputs, text, backend)
    results = run(ops.linear_epilogue, x, weight, inputs, text, backend, fast_accum)
    epilogue = parse(text)
    product = x.double() @ weight.double().t()
    truths = evaluate(epilogue, product.chunk(1 + epilogue.gated, -1), inputs)
    for result, truth in zip(results, truths, strict=True):
        step = torch.finfo(result.dtype).eps if result.is_floating_point() else 0
        torch.testing.assert_close(result, truth, rtol=step + 2e-5, atol=2e-5, equal_nan=True)


@pytest.mark.parametrize("seed", range(24 if INTERPRETED else 6))
def test_random_expressions_agree_with_the_reference(seed):
    dtypes = (HALF, torch.float32, torch.float32, torch.bool)
    epilogue = random_epilogue(random.Random(seed), dtypes, seed % 3 == 0, list(OPERATIONS))
    check(*operands(epilogue, (2, 11), 24, 16, HALF, DEVICE), str(epilogue))


@gpu_only
@pytest.mark.parametrize("backend", BOTH)
@pytest.mark.parametrize("seed", range(6))
def test_random_expressions_run_through_both_backends(seed, backend):
    dtype = (torch.bfloat16, torch.float16)[seed % 2]
    epilogue = random_epilogue(random.Random(100 + seed), (dtype,), seed % 3 == 0)
    check(*operands(epilogue, (3, 100), 264, 136, dtype, DEVICE), str(epilogue), backend)


def _one_step(name):
    takes, gives = OPERATIONS[name]
    numbers, truths = iter(("t0", "column1", "0.5")), iter(("t1", "t2"))
    arguments = [next(numbers if letter == "n" else truths) for letter in takes]
    return arguments, "f32" if gives == "n" else "bool"


@pytest.mark.parametrize("first", range(0, len(OPERATIONS), 4))
def test_every_operation_on_special_values(first):
    special = [0.0, 1.0, -1.0, 3.0, -2.5, 0.01, 1.00390625, -7.0, 40.0, -200.0, math.nan]
    values = torch.tensor([*special, math.inf, -math.inf], device=DEVICE)
    steps = ["v1", "t0 = add(acc, row0)", "t1 = gt(t0, 0.0)", "t2 = lt(t0, column1)"]
    outputs = []
    for index, name in enumerate(list(OPERATIONS)[first : first + 4], 3):
        arguments, dtype = _one_step(name)
        steps.append(f"t{index} = {name}({', '.join(arguments)})")
        outputs.append(f"{dtype} t{index}")
    text = "; ".join([*steps, f"return {', '.join(outputs)}"])
    zeros = torch.zeros(len(values), 16, dtype=HALF, device=DEVICE)
    inputs = [values, values[:, None]][: len(parse(text).inputs)]
    results = run(ops.linear_epilogue, zeros, zeros, inputs, text, "triton")
    truths = evaluate(parse(text), [(zeros @ zeros.t()).double()], inputs)
    torch.testing.assert_close(results, truths, rtol=1e-5, atol=1e-7, equal_nan=True)


def test_constants_keep_their_sign_and_range():
    text = (
        "v1; t0 = mul(acc, -0.0); t1 = div(1.0, t0); t2 = max(acc, -inf); t3 = add(acc, 1e-60); "
        "t4 = gt(acc, 0.0); t5 = where(t4, nan, 2.0); return f32 t1, f32 t2, f32 t3, f32 t5"
    )
    x, weight, inputs = operands(parse(text), (5,), 8, 16, HALF, DEVICE)
    check(x.abs() + 1, weight.abs() + 1, inputs, text)


def test_the_activations_are_as_accurate_as_float32():
    text = (
        "v1; t0 = add(acc, row0); t1 = gelu(t0); t2 = gelu_tanh(t0); t3 = silu(t0); "
        "return f32 t1, f32 t2, f32 t3"
    )
    values = torch.linspace(-12, 12, 1024, device=DEVICE)
    zeros = torch.zeros(1024, 16, dtype=HALF, device=DEVICE)
    results = run(ops.linear_epilogue, zeros[:1], zeros, [values], text, "triton")
    truths = evaluate(parse(text), [zeros[:, :1].t().double()], [values])
    torch.testing.assert_close(results, truths, rtol=4e-7, atol=1.5e-7)


SIZES = [(1, 8, 8), (130, 264, 72), (37, 29, 13), (5, 16, 0), (0, 16, 16)]
if not INTERPRETED:
    SIZES += [(128, 2048, 512), (1000, 1024, 264), (2100, 1032, 72), (4099, 2056, 520)]


@pytest.mark.parametrize("text", [GELU_RESIDUAL, SWIGLU], ids=["gelu", "gated"])
@pytest.mark.parametrize("sizes", SIZES, ids=str)
def test_any_size(sizes, text, path):
    rows, columns, terms = sizes
    text = text.format(NAME)
    check(*operands(parse(text), (rows,), columns, terms, HALF, DEVICE), text)


@pytest.mark.parametrize("text", [GELU_RESIDUAL, SWIGLU], ids=["gelu", "gated"])
@pytest.mark.parametrize("dtype", [HALF, torch.float32], ids=str)
@pytest.mark.parametrize("sizes", [(19, 29, 4100), (70, 24, 5003)], ids=str)
def test_few_rows_share_out_their_terms(sizes, dtype, text):
    from fxsurgery.kernels.gemm import split_terms

    rows, *others = sizes
    x, weight, inputs = operands(parse(text.format(NAME)), (rows,), *others, dtype, DEVICE)
    assert split_terms.shares_for(x, weight) >= 4
    check(x, weight, inputs, text.format(NAME))
    check(x, weight.t().contiguous().t(), inputs, text.format(NAME))


@pytest.mark.parametrize("backend", BOTH)
def test_strided_and_broadcast_operands(backend, path):
    text = GELU_RESIDUAL.format(NAME)
    x, weight, (bias, tile) = operands(parse(text), (3, 10), 80, 48, HALF, DEVICE)
    check(x[..., :24], weight[:40, :24], [bias[::2], tile[..., 40:]], text, backend)
    check(x[..., 1:25], weight[:40, 8:32], [bias[1:41], tile[:1, :, 3:43]], text, backend)
    check(x[:, :1].expand(3, 10, 48), weight, [bias[:1], tile[0, 0]], text, backend)
    check(x[0, 0], weight, [bias, tile[0, 0]], text, backend)
    check(x.transpose(0, 1), weight.t().contiguous().t(), [bias, tile.transpose(0, 1)], text)
    check(x, weight.t().contiguous().t(), [], SWIGLU.format(NAME))


def test_float32_factors_and_a_mask():
    text = "v1; t0 = ne(tile0, 0.0); t1 = where(t0, acc, -inf); return f32 t1"
    x, weight = torch.randn(70, 40, device=DEVICE), torch.randn(72, 40, device=DEVICE)
    check(x, weight, [torch.rand(70, 72, device=DEVICE) > 0.5], text)


@gpu_only
@pytest.mark.parametrize("fast_accum", [True, False])
@pytest.mark.parametrize("sizes", [(4099, 2064, 144), (37, 29, 13)], ids=str)
def test_fp8_with_row_and_column_scales(sizes, fast_accum):
    text = (
        "v1; t0 = mul(acc, column0); t1 = mul(t0, row1); t2 = silu(t1); t3 = mul(acc2, column0); "
        "t4 = mul(t3, row2); t5 = mul(t2, t4); return bf16 t5"
    )
    rows, *others = sizes
    given = operands(parse(text), (rows,), *others, torch.float8_e4m3fn, DEVICE, torch.float32)
    check(*given, text, "triton", fast_accum)


@gpu_only
def test_the_largest_epilogue_fits_in_shared_memory():
    steps = [f"t{i} = add({f't{i - 1}' if i else 'acc'}, tile{i})" for i in range(8)]
    text = "; ".join(["v1", *steps, "return f32 t7, bf16 t6, f16 t5, f32 t4"])
    check(*operands(parse(text), (4099,), 2056, 64, HALF, DEVICE, torch.float32), text, "auto")


@gpu_only
@pytest.mark.parametrize("backend", BOTH)
def test_a_cuda_graph_replays_it(backend):
    text = GELU_RESIDUAL.format(NAME)
    x, weight, inputs = operands(parse(text), (300,), 512, 64, HALF, DEVICE)
    check(x, weight, inputs, text, backend)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        (replayed,) = ops.linear_epilogue(x, weight, inputs, text, backend)
    x.neg_()
    graph.replay()
    assert torch.equal(replayed, ops.linear_epilogue(x, weight, inputs, text, backend)[0])


@gpu_only
@pytest.mark.parametrize("backend", BOTH)
def test_past_two_to_the_31_elements(backend, path):
    text = "v1; t0 = add(acc, tile0); return bf16 t0"
    shapes = [(2**19 + 40, 32), (4096, 32), (2**19 + 40, 4096)]
    # Small integers, whose sums bfloat16 holds exactly.
    x, weight, tile = (torch.randint(-2, 3, shape, device=DEVICE, dtype=HALF) for shape in shapes)
    skip_without_cutedsl(x, weight, [tile], text, backend)
    (result,) = ops.linear_epilogue(x, weight, [tile], text, backend)
    for rows in (slice(80), slice(-80, None)):
        assert torch.equal(result[rows], x[rows] @ weight.t() + tile[rows])
