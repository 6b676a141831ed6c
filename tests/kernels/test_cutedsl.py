"""With no GPU: the CuTeDSL product compiles for sm90, fits, and says what it refuses."""

import itertools
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from fxsurgery.epilogue.expression import MOST_INPUTS, MOST_OUTPUTS
from fxsurgery.kernels.gemm.cutedsl import cutedsl_launch
from fxsurgery.kernels.gemm.cutedsl.cutedsl_plan import (
    SHARED_BYTES,
    Signature,
    choose_grid,
    choose_plan,
    fastest_columns,
)
from tests.kernels.cutedsl_cases import BF16, F16, F32


@pytest.fixture(scope="module")
def compiled(tmp_path_factory):
    if not cutedsl_launch._is_installed():
        pytest.skip("needs the extra cutedsl")
    folder, root = tmp_path_factory.mktemp("cutedsl"), str(Path(__file__).parents[2])
    paths = os.pathsep.join(filter(None, (root, os.environ.get("PYTHONPATH"))))
    settings = {"CUTE_DSL_ARCH": "sm_90a", "CUTE_DSL_KEEP_PTX": "1", "PYTHONPATH": paths}
    settings["TRITON_CACHE_DIR"] = str(folder / "cache")
    command = [sys.executable, "-m", "tests.kernels.cutedsl_offline", str(folder)]
    subprocess.run(command, env=os.environ | settings, cwd=folder, check=True)
    return folder


@pytest.fixture
def ptx(compiled):
    return lambda name: (compiled / f"{name}.ptx").read_text()


def test_each_product_is_compiled_once_and_then_loaded_from_disk(compiled):
    pytest.importorskip("cutlass", "4.9")
    assert [file.read_text() for file in compiled.glob("*.compiled again")] == ["0"] * 5
    assert len({file.read_bytes() for file in compiled.glob("cache/*/product.o")}) == 5


@pytest.mark.parametrize(
    "name", ["gelu", "gated", "every kind and dtype", "random", "every operation"]
)
def test_generated_code_compiles_to_a_hopper_product(ptx, name):
    for instruction in ("wgmma.mma_async", "multicast::cluster", "setmaxnreg", ".target sm_90a"):
        assert instruction in ptx(name)


def test_the_gated_form_is_one_product(ptx):
    assert ptx("gated").count("wgmma.mma_async") == ptx("gelu").count("wgmma.mma_async")


def test_tiles_and_outputs_of_16_bits_pass_by_tma(ptx):
    assert "ldmatrix" in ptx("gelu") and "stmatrix" in ptx("gelu")
    assert "st.global" not in ptx("gelu") and "st.global" in ptx("every kind and dtype")


def test_every_epilogue_has_a_plan_that_fits():
    forms = [(False, 160), *itertools.product((False, True), (128, 192))]
    counts = range(MOST_INPUTS + 1), range(1, MOST_OUTPUTS + 1), forms
    for tiles, outputs, (gated, columns) in itertools.product(*counts):
        for rows in range(MOST_INPUTS - tiles + 1):
            kinds = ("tile",) * tiles + ("row",) * rows
            plan = choose_plan(
                Signature(BF16, gated, kinds, (BF16,) * len(kinds), (F16,) * outputs, columns)
            )
            assert plan.offsets.end <= SHARED_BYTES
            assert plan.load_slots <= plan.subtiles
            assert all(offset % 1024 == 0 for offset in plan.offsets[:4])  # for the swizzles


@pytest.mark.parametrize(
    ("m", "n", "grid"), [(1, 8, (1, 2)), (128, 16384, (43, 1)), (8192, 8192, (66, 2))]
)
def test_blocks_go_abreast_only_where_that_saves_a_wave(m, n, grid):
    assert choose_grid(choose_plan(Signature(BF16, False, (), (), (BF16,))), m, n, 132) == grid


@pytest.mark.parametrize(
    ("m", "n", "columns"), [(8192, 8192, 192), (4312, 2928, 160), (401408, 256, 128)]
)
def test_the_width_of_a_tile_follows_the_waves(m, n, columns):
    assert fastest_columns(m, n, True, 132)[1] == columns


def test_only_a_small_epilogue_of_a_shallow_product_is_unrolled():
    shallow = Signature(BF16, False, ("tile",), (BF16,), (BF16,), shallow=True)
    assert choose_plan(shallow, small_epilogue=True).unrolled == 12
    assert choose_plan(shallow, small_epilogue=False).unrolled == 1
    for change in ({"shallow": False}, {"input_dtypes": (F32,)}, {"output_dtypes": (BF16,) * 3}):
        assert choose_plan(shallow._replace(**change), small_epilogue=True).unrolled == 1


def test_gelu_s_polynomial_is_as_close_as_it_claims():
    functions = pytest.importorskip("fxsurgery.kernels.cutedsl_math")
    size = torch.cat([torch.linspace(0, 20, 20001), torch.logspace(1, 38, 500)])
    exponent = torch.zeros_like(size)
    for term in functions.LOG2_TAIL:
        exponent = exponent * size + term
    exact = torch.special.erfc(size.double() / 2**0.5) / 2
    error = (exponent.exp2() - exact).abs()
    assert error.max() < 4e-7
    assert (error / exact)[size <= 5.5].max() < 4e-4
    assert not exponent.exp2()[size > 20].any()


@pytest.fixture
def unfit(monkeypatch):
    monkeypatch.setattr(cutedsl_launch, "_is_installed", lambda: True)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)

    def ask(dtype=BF16, n=16, k=24, read=F32, written=torch.bool, gated=False):
        x, weight = torch.empty(3, 5, k, dtype=dtype), torch.empty(n, k, dtype=dtype)
        inputs = [torch.empty((), dtype=read)]
        return cutedsl_launch.check_operands(x, weight, inputs, ["scalar"], [written], gated)

    return ask


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        ({"dtype": F32}, "not torch.float32"),
        ({"dtype": torch.float8_e4m3fn}, "bfloat16 or float16"),
        ({"n": 20}, "20 and 24"),
        ({"k": 20}, "16 and 20"),
        ({"n": 24, "gated": True}, "12 and 24"),
        ({"read": torch.int64}, "torch.int64"),
        ({"written": torch.float64}, "torch.float64"),
    ],
)
def test_refusals_name_their_cause(unfit, change, reason):
    assert unfit() is None
    assert reason in unfit(**change)


def test_without_the_extra_the_refusal_says_how_to_get_it(unfit, monkeypatch):
    monkeypatch.setattr(cutedsl_launch, "_is_installed", lambda: False)
    assert "fxsurgery[cutedsl]" in unfit()


def test_another_gpu_is_refused_by_name(unfit, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "current_device", lambda: 0)
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda device: "NVIDIA A100")
    monkeypatch.setattr(cutedsl_launch, "is_hopper", lambda device: False)
    assert "Hopper GPU, not NVIDIA A100" in unfit()
