"""With no GPU, the Triton kernel runs in the interpreter and compiles for real ones."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx

from fxsurgery import ops
from fxsurgery.epilogue import parse
from fxsurgery.kernels.launch import traceable
from fxsurgery.passes.weights.grids import Format, nearest
from tests.epilogue.support import GELU_RESIDUAL, SWIGLU, operands
from tests.kernels.cutedsl_cases import every_operation

pytest.importorskip("triton")

from fxsurgery.kernels.gemm import gemm_launch
from tests.kernels.offline import compiling_for

GELU, GATED = GELU_RESIDUAL.format("bf16"), SWIGLU.format("bf16")
CROWDED = (
    "v1; t0 = add(acc, tile0); t1 = mul(t0, tile1); t2 = gt(t1, tile2); t3 = where(t2, t0, -0.0); "
    "return f32 t3, bf16 t1, f16 t0, bool t2"
)


def test_the_kernel_tests_pass_in_the_interpreter():
    tests = Path(__file__).with_name("test_kernels.py")
    done = subprocess.run(
        [sys.executable, "-m", "pytest", "-q", "-m", "not gpu", "-p", "no:cacheprovider", tests],
        env={**os.environ, "TRITON_INTERPRET": "1", "CUDA_VISIBLE_DEVICES": ""},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stdout[-8000:] + done.stderr[-2000:]


def compiled(monkeypatch, text, capability, dtype=torch.bfloat16, input_dtype=None):
    monkeypatch.setattr(gemm_launch, "is_hopper", lambda _: capability == 90)
    given = operands(parse(text), (512,), 1024, 64, dtype, "cpu", input_dtype)
    with compiling_for(capability) as kernels:
        ops.linear_epilogue.kernel(*given, text, "triton")
    return kernels[0]


def test_the_gated_form_is_one_wide_product_fed_by_tma(monkeypatch):
    kernel = compiled(monkeypatch, GATED, 90)
    assert "cp.async.bulk.tensor.3d" in kernel.asm["ptx"] and "m64n256k16" in kernel.asm["ptx"]
    assert "convert_layout" not in kernel.asm["ttgir"] and kernel.metadata.shared <= 227 << 10


def test_a_crowded_epilogue_fits_in_shared_memory(monkeypatch):
    kernel = compiled(monkeypatch, CROWDED, 90, input_dtype=torch.float32)
    assert kernel.metadata.shared <= 227 << 10


def test_the_portable_path_fits_a_small_gpu(monkeypatch):
    kernel = compiled(monkeypatch, GELU, 89, torch.float8_e4m3fn, torch.bfloat16)
    assert "mma.sync" in kernel.asm["ptx"] and kernel.metadata.shared <= 99 << 10


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float8_e4m3fn], ids=str)
def test_shares_of_the_terms_are_loaded_ahead(dtype):
    given = operands(parse(GATED), (24,), 64, 8192, dtype, "cpu")
    with compiling_for(90) as kernels:
        ops.linear_epilogue.kernel(*given, GATED, "triton")
    summing, _ = (kernel.asm["ptx"] for kernel in kernels)
    assert "cp.async.cg" in summing and "wgmma" in summing


ODD_CONSTANTS = (
    "v1; t0 = gt(acc, column0); t1 = where(t0, -0.0, 1e-40); t2 = mul(t1, scalar1); "
    "t3 = where(t0, nan, -inf); t4 = pow(2.0, t2); t5 = max(t4, 1e39); "
    "return f32 t5, f16 t3, bool t0, bf16 t2"
)


@pytest.mark.parametrize("text", [str(every_operation()), ODD_CONSTANTS], ids=["every", "odd"])
def test_an_epilogue_compiles_within_gluon_too(text):
    x, weight, inputs = operands(parse(text), (20,), 64, 128, torch.bfloat16, "cpu")
    codes, scales = nearest(weight, Format("int8"))
    with compiling_for(90) as kernels:
        ops.packed_epilogue.kernel(x, [codes], [scales], inputs, text)
    assert [kernel.name for kernel in kernels] == ["mixed_product"]


def test_a_tracer_sees_one_launch_for_any_number_of_rows():
    def launch(x, weight, inputs):
        with traceable():
            return ops.linear_epilogue.kernel(x, weight, inputs, GELU)

    given = operands(parse(GELU), (3, 5), 24, 16, torch.bfloat16, "cpu")
    graph = make_fx(launch, tracing_mode="symbolic")(*given).graph
    assert sum("triton_kernel_wrapper" in str(node.target) for node in graph.nodes) == 1
    assert all(isinstance(size, torch.SymInt) for size in next(iter(graph.nodes)).meta["val"].shape)
