"""The CuTeDSL product against PyTorch, on a Hopper GPU."""

import math
import random

import pytest
import torch

from fxsurgery.epilogue.cutedsl_printer import print_cutedsl
from fxsurgery.epilogue.expression import OPERATIONS
from fxsurgery.epilogue.reference import evaluate
from fxsurgery.epilogue.text import parse
from fxsurgery.kernels.gemm.cutedsl import cutedsl_launch
from fxsurgery.kernels.launch import is_hopper
from tests.epilogue.support import operands, random_epilogue
from tests.kernels.cutedsl_cases import BF16, CASES, F16, F32, applying

pytestmark = pytest.mark.gpu

# Lone rows, ragged edges, one stage, and enough tiles for every ring to wrap many times.
SIZES = {
    "narrow": [(1, 8, 8), (77, 200, 72), (385, 1000, 328), (3001, 2040, 392)],
    "wide": [(128, 192, 64), (4999, 3048, 456), (100, 19000, 136)],
    "deep": [(1, 136, 1032), (4999, 3048, 1096), (4312, 2928, 1096)],
}
SPECIAL = [0.0, -0.0, 1.0, -1.0, 2.0, -3.0, 0.5, 30.0, -30.0, 1e4, math.inf, -math.inf, math.nan]


@pytest.fixture(autouse=True)
def hopper():
    pytest.importorskip("cutlass.cute")
    if not is_hopper(torch.device("cuda")):
        pytest.skip("needs a Hopper GPU")
    torch.manual_seed(0)


def noise(shape, dtype, scale=1.0):
    """Random values, whose rows are padded with more of them."""
    values = torch.randn(*shape[:-1], shape[-1] // 16 * 16 + 16, device="cuda") * scale
    return (values > 0 if dtype == torch.bool else values.to(dtype))[..., : shape[-1]]


def arguments(epilogue, dtype, input_dtypes, m, n, k):
    shapes = {"scalar": (1,), "row": (n,), "column": (m,), "tile": (m, n)}
    inputs = [noise(shapes[a], b) for a, b in zip(epilogue.kinds, input_dtypes, strict=True)]
    return noise((m, k), dtype), noise((n * (1 + epilogue.gated), k), dtype, k**-0.5), inputs


def launch(epilogue, x, weight, inputs):
    """The outputs, each followed by one more row that the kernel must leave alone."""
    shape = (len(x) + 1, len(weight) // (1 + epilogue.gated))
    padded = [torch.full(shape, 77, dtype=each.dtype, device="cuda") for each in epilogue.outputs]
    outputs, source = [each[:-1] for each in padded], print_cutedsl(epilogue).source
    given = outputs, x, weight, inputs, epilogue.kinds, epilogue.gated, source
    cutedsl_launch.prepare(*given)(x, weight, *outputs, *inputs)
    return padded


def compare(padded, epilogue, x, weight, inputs, atol=2e-5):
    product = (x.double() @ weight.double().T).chunk(1 + epilogue.gated, dim=1)
    inputs = [
        t[:, None] if k == "column" else t for t, k in zip(inputs, epilogue.kinds, strict=True)
    ]
    for got, expected in zip(padded, evaluate(epilogue, product, inputs), strict=True):
        assert torch.equal(got[-1], torch.full_like(got[-1], 77))
        rtol = {BF16: 2**-7, F16: 2**-10}.get(got.dtype, 2e-5)  # one step of rounding
        torch.testing.assert_close(got[:-1], expected, rtol=rtol, atol=atol, equal_nan=True)


@pytest.mark.parametrize("sizes", SIZES)
@pytest.mark.parametrize("name", CASES)
def test_any_size(name, sizes):
    text, dtype, input_dtypes = CASES[name]
    epilogue = parse(text)
    for size in SIZES[sizes]:
        given = arguments(epilogue, dtype, input_dtypes, *size)
        compare(launch(epilogue, *given), epilogue, *given)


def test_a_new_m_compiles_nothing():
    text, dtype, input_dtypes = CASES["gated"]
    epilogue, compilations = parse(text), set()
    for m in (1, 128, 129, 300, 2048):
        given = arguments(epilogue, dtype, input_dtypes, m, 8192, 64)
        compare(launch(epilogue, *given), epilogue, *given)
        compilations.add(cutedsl_launch._compiled.cache_info().misses)
    assert len(compilations) == 1


def test_code_that_is_loaded_from_disk_runs(monkeypatch, tmp_path):
    pytest.importorskip("cutlass", "4.9")
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    text, dtype, input_dtypes = CASES["gelu"]
    given = arguments(epilogue := parse(text), dtype, input_dtypes, 385, 1000, 328)
    for _ in range(2):
        cutedsl_launch._compiled.cache_clear()
        compare(launch(epilogue, *given), epilogue, *given)
        monkeypatch.setattr("cutlass.cute.compile", lambda *_: pytest.fail("it compiled again"))


@pytest.mark.parametrize("seed", range(6))
def test_random_epilogues_at_odd_sizes(seed):
    rng = random.Random(seed)
    epilogue = random_epilogue(rng, (BF16, F16, F32, torch.bool), gated=seed % 3 == 0)
    m, n, k = rng.randrange(1, 700), 16 * rng.randrange(1, 40), 8 * rng.randrange(1, 12)
    x, weight, inputs = operands(epilogue, (m,), n, k, rng.choice((BF16, F16)), "cuda")
    inputs = [t if t.shape == (m, n) else t.flatten() for t in inputs]
    compare(launch(epilogue, x, weight, inputs), epilogue, x, weight, inputs)


@pytest.mark.parametrize("first", range(0, len(OPERATIONS), 4))
def test_each_operation_on_ordinary_and_special_values(first):
    epilogue = applying(list(OPERATIONS)[first : first + 4])
    special, shape = torch.tensor(SPECIAL, device="cuda"), (512, 256)
    tiles = [torch.randn(shape, device="cuda") * 3 for _ in epilogue.inputs]
    for tile in tiles:
        tile[256:] = special[torch.randint(len(SPECIAL), (256, 256))]
    x, weight = (torch.ones(size, 8, dtype=BF16, device="cuda") for size in shape)
    given = (x, weight / 8, tiles)  # the product is exactly one
    compare(launch(epilogue, *given), epilogue, *given, atol=2e-6)


def test_constants_keep_their_sign_and_kind():
    epilogue = parse(
        "v1; t0 = gt(acc, 0.0); t1 = where(t0, -0.0, 0.0); t2 = div(1.0, t1); "
        "t3 = where(t0, nan, -inf); t4 = to_f32(t0); t5 = pow(2.0, t4); t6 = sub(1.5, t5); "
        "return f32 t2, f16 t3, bf16 t6, bool t0"
    )
    x, weight = (torch.randint(-3, 4, (40, 16), device="cuda").to(BF16) for _ in range(2))
    compare(launch(epilogue, x, weight, []), epilogue, x, weight, [], atol=0)


def test_a_cuda_graph_replays_on_new_values():
    text, dtype, input_dtypes = CASES["gelu"]
    epilogue = parse(text)
    x, weight, inputs = arguments(epilogue, dtype, input_dtypes, 2000, 2000, 2000)
    launch(epilogue, x, weight, inputs)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        first = launch(epilogue, x, weight, inputs)
        second = launch(epilogue, first[0][:-1], weight, inputs)
    x.normal_()
    graph.replay()
    compare(first, epilogue, x, weight, inputs, atol=1e-4)
    compare(second, epilogue, first[0][:-1], weight, inputs, atol=1e-4)
