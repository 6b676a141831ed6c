"""The kernels compile with no GPU, to the instructions that their speed and rounding rely on."""

import pytest
import torch

from fxsurgery import ops

pytest.importorskip("triton")

from tests.kernels.offline import compiling_for

SHARED_MEMORY = {80: 163 << 10, 86: 99 << 10, 89: 99 << 10, 90: 227 << 10}


def empty(*shape, dtype=torch.bfloat16):
    return torch.empty(shape, dtype=dtype)


def ptx_of(op, *args, capability=90):
    with compiling_for(capability) as kernels:
        op.kernel(*args)
    assert max(kernel.metadata.shared for kernel in kernels) <= SHARED_MEMORY[capability]
    return "".join(kernel.asm["ptx"] for kernel in kernels)


@pytest.mark.parametrize(("size", "mask_dtype"), [(64, torch.bool), (256, torch.float32)])
def test_attention_uses_tma_and_wgmma_on_hopper(size, mask_dtype):
    x = empty(1, 2, 512, size)
    ptx = ptx_of(ops.attention, x, x, x, empty(512, 512, dtype=mask_dtype), True)
    assert "cp.async.bulk.tensor" in ptx and "wgmma" in ptx


def test_decoding_overlaps_its_two_launches():
    keys = empty(1, 2, 4096, 128)
    assert "griddepcontrol.wait" in ptx_of(ops.attention, empty(1, 8, 1, 128), keys, keys)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
def test_attention_fits_a_small_ampere_gpu(dtype):
    x = empty(1, 2, 512, 128, dtype=dtype)
    assert "mma.sync" in ptx_of(ops.attention, x, x, x, None, True, capability=86)


@pytest.mark.parametrize(("scaling", "capability"), [("token", 90), ("tensor", 89)])
def test_the_cast_to_fp8_saturates(scaling, capability):
    gate, up = empty(4, 2 * 14336).chunk(2, -1)
    args = (gate, up, None, "silu", f"fp8_e4m3,{scaling}")
    ptx = ptx_of(ops.gated_quantize, *args, capability=capability)
    assert "cvt.rn.satfinite.e4m3x2" in ptx and "ld.global.v4" in ptx
    # Triton 3.6 goes through float16 on Ada; 3.9 does not.
    assert capability == 89 or "cvt.rz.f16.f32" not in ptx


def test_norm_and_rope_load_16_bytes_at_a_time():
    x, heads = empty(4, 4096), empty(1, 9, 4, 64).transpose(1, 2)
    args = (x, x, x[0], None, 1e-5, "one_plus", "int8,group128")
    assert "ld.global.v4" in ptx_of(ops.add_rms_norm_quantize, *args, capability=80)
    assert "ld.global.v4" in ptx_of(ops.rope, heads, empty(9, 64), empty(9, 64))


@pytest.mark.parametrize(("dtype", "capability"), [(torch.float8_e4m3fn, 89), (torch.int8, 80)])
def test_scaled_linear_uses_tensor_cores_before_hopper(dtype, capability):
    codes, scale = empty(64, 64, dtype=dtype), torch.ones(())
    args = (codes, scale, codes, scale, None, torch.float16, False)
    assert "mma.sync" in ptx_of(ops.scaled_linear, *args, capability=capability)
