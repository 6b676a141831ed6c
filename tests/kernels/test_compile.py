"""The kernels compile with no GPU, to the instructions that their speed and rounding rely on."""

import re
import subprocess

import pytest
import torch

from fxsurgery import ops
from fxsurgery.kernels.gemm.generated import load
from fxsurgery.kernels.launch import Launch
from fxsurgery.passes.weights.grids import Format, nearest

pytest.importorskip("triton")

from tests.epilogue.support import SWIGLU
from tests.kernels.offline import compiling_for
from tests.ops.test_definitions import examples

SHARED_MEMORY = {80: 163 << 10, 86: 99 << 10, 89: 99 << 10, 90: 227 << 10}


def empty(*shape, dtype=torch.bfloat16):
    return torch.empty(shape, dtype=dtype)


def ptx_of(op, *args, capability=90):
    with compiling_for(capability) as kernels:
        op.kernel(*args)
    assert max(kernel.metadata.shared for kernel in kernels) <= SHARED_MEMORY[capability]
    return "".join(kernel.asm["ptx"] for kernel in kernels)


@pytest.mark.parametrize("name", ["dequantize", "packed_experts", "modulated_layer_norm"])
def test_what_the_interpreter_runs_also_compiles(name):
    """It lets a variable change its type in a branch or a loop, and the compiler does not."""
    assert ".entry" in ptx_of(getattr(ops, name), *examples()[name])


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


def test_group_norm_loads_16_bytes_of_channels_at_a_time():
    x = empty(2, 512, 32, 32).contiguous(memory_format=torch.channels_last)
    ptx = ptx_of(ops.group_norm_silu, x, empty(512), empty(512), 32, 1e-5)
    assert all("ld.global.v4" in launch for launch in ptx.split(".entry")[1:])


@pytest.mark.parametrize(
    ("groups", "capability", "needed"),
    [(1, 90, "wgmma"), (1, 86, "cp.async.cg"), (72, 90, "ld.global.v2")],
)
def test_a_convolution_loads_many_channels_at_a_time(groups, capability, needed):
    args = empty(32, 28, 28, 72), empty(72, 3, 3, 72 // groups), [], "v1; return bf16 acc"
    ptx = ptx_of(ops.conv_epilogue, *args, (1, 1), (1,) * 4, (1, 1), groups, capability=capability)
    assert needed in ptx and "ld.global.b16" not in ptx


def test_a_convolution_with_a_float32_result_adds_outside_the_tensor_cores():
    factors, window = (empty(32, 28, 28, 72), empty(72, 3, 3, 72)), ((1, 1), (1,) * 4, (1, 1))
    for dtype, adds in (("f32", True), ("bf16", False)):
        ptx = ptx_of(ops.conv_epilogue, *factors, [], f"v1; return {dtype} acc", *window)
        assert "wgmma" in ptx and bool(re.search(r"(add|fma)\S*\.f32", ptx)) == adds


def test_hadamard_moves_16_bytes_at_a_time():
    ptx = ptx_of(ops.hadamard, empty(9, 4096), 128)
    assert "ld.global.v4" in ptx and "st.global.v4" in ptx


@pytest.mark.parametrize(("dtype", "capability"), [(torch.float8_e4m3fn, 89), (torch.int8, 80)])
def test_scaled_linear_uses_tensor_cores_before_hopper(dtype, capability):
    codes, scale = empty(64, 64, dtype=dtype), torch.ones(())
    args = (codes, scale, codes, scale, None, torch.float16, False)
    assert "mma.sync" in ptx_of(ops.scaled_linear, *args, capability=capability)


@pytest.mark.parametrize(("rows", "capability"), [(1, 90), (16, 90), (16, 86)])
def test_decode_linear_overlaps_with_its_neighbours_on_hopper(rows, capability):
    weights, norm = [empty(4096, 4096), empty(1024, 4096)], ("after_cast", empty(4096), None, 1e-5)
    args = (empty(rows, 4096), weights, [], "v1; return bf16 acc", *norm)
    ptx = ptx_of(ops.decode_linear, *args, capability=capability)
    assert "mma" in ptx if rows > 1 else "ld.global.b16" not in ptx
    assert ("griddepcontrol.wait" in ptx) == ("prefetch.L2" in ptx) == (capability == 90)


@pytest.mark.parametrize(("size", "capability"), [(64, 90), (256, 86)])
def test_append_and_attend_overlaps_with_its_neighbours_on_hopper(size, capability):
    new, cache, at = empty(1, 2, 1, size), empty(1, 2, 4096, size), torch.zeros(1).long()
    rope, mask = (empty(size), empty(size)), empty(4096, dtype=torch.bool)
    args = (empty(1, 8, 1, size), new, new, cache, cache, at, mask, at, at, None, *rope)
    ptx = ptx_of(ops.append_and_attend, *args, "one_plus", *rope, 1e-6, capability=capability)
    assert ptx.count("griddepcontrol.wait") == (2 if capability == 90 else 0)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
def test_the_largest_tile_of_decode_linear_fits(dtype):
    x, weight = empty(16, 512, dtype=dtype), empty(2 * 12288, 512, dtype=dtype)
    gated = "v1; t0 = mul(acc, acc2); return f32 t0"
    assert "wgmma" in ptx_of(ops.decode_linear, x, [weight], [], gated, "layer", x[0], x[0], 1e-5)


@pytest.mark.parametrize(("tokens", "capability"), [(1, 90), (2000, 90), (2000, 86)])
def test_experts_gather_their_rows_asynchronously(tokens, capability):
    routed = empty(tokens, 2, dtype=torch.int64), empty(tokens, 2)
    args = (empty(tokens, 512), empty(8, 1024, 512), empty(8, 512, 512), *routed, "silu")
    ptx = ptx_of(ops.experts, *args, capability=capability)
    assert "cp.async.cg" in ptx and ("wgmma" in ptx) == (tokens > 1 and capability == 90)


@pytest.mark.parametrize("interleaved", [False, True])
def test_transposed_experts_are_read_in_vectors_whatever_their_width(interleaved):
    routed = empty(2000, 2, dtype=torch.int64), empty(2000, 2)
    stacks, biases = (empty(8, 320, 640).mT, empty(8, 320, 320).mT), (empty(8, 640), empty(8, 320))
    ptx = ptx_of(ops.experts, empty(2000, 320), *stacks, *routed, "gelu", *biases, interleaved)
    assert ptx.count("ld.global.b16") < 8 and "wgmma" in ptx


def test_one_query_takes_a_cap_and_sinks():
    query, keys = empty(1, 8, 1, 64), empty(1, 2, 512, 64)
    args = (query, keys, keys, None, None, None, None, 30.0, empty(8, 1, 1))
    assert "tanh.approx" in ptx_of(ops.decode_attention, *args)


def test_a_capped_window_uses_the_quick_tanh():
    x = empty(1, 2, 512, 128)
    args = (x, x, x, None, 100, 0, None, 30.0, empty(2, 1, 1))
    assert "tanh.approx" in ptx_of(ops.structured_attention, *args)


@pytest.mark.parametrize("interleaved", [False, True])
def test_queries_and_keys_turn_16_bytes_at_a_time(interleaved):
    heads, angles = [empty(1, 9, n, 128).transpose(1, 2) for n in (4, 2)], empty(2, 9, 64)
    ptx = ptx_of(ops.rotary, heads, *angles, list(empty(2, 128)), interleaved)
    assert "ld.global.v4" in ptx and "ld.global.b16" not in ptx


@pytest.mark.parametrize(
    ("to", "rows", "capability"),
    [("int4", 1, 90), ("int8", 1, 90), ("fp8", 100, 89)]
    + [("int4", 16, 86), ("int8", 4, 80), ("fp8", 16, 89)],
)
def test_codes_are_read_16_bytes_at_a_time_and_not_converted_from_integers(to, rows, capability):
    codes, scales = nearest(torch.ones(64, 4096).bfloat16(), Format(to, 64))
    args = (empty(rows, 4096), [codes], [scales], [], "v1; t0 = mul(acc, acc2); return bf16 t0")
    ptx = ptx_of(ops.packed_epilogue, *args, capability=capability)
    assert re.search(r"ld\.global\S*\.v4|cp\.async\.cg", ptx) and ("mma" in ptx) == (rows > 1)
    assert not re.search(r"cvt\.rn\.b?f(16|32)\.[su]\d", ptx)
    assert not re.search(r"(fma|mul)\S*\.ftz", ptx)  # Codes are read as subnormal numbers.


@pytest.mark.parametrize("height", [2048, 4096, 16384])
def test_slices_unpack_two_codes_at_a_time_and_fit_a_small_gpu(height):
    weight = [empty(height, 2048, dtype=torch.uint8)], [empty(height, 64, 2)]
    args = (empty(16, 4096), *weight, [], "v1; t0 = mul(acc, acc2); return f16 t0")
    ptx = ptx_of(ops.packed_epilogue, *args, "after_cast", empty(4096), capability=89)
    assert re.search(r"(sub|fma)\S*\.bf16x2", ptx) and ptx.count(".entry") == 2


def assert_products_overlap(ptx, folder):
    """ptxas makes each WGMMA wait for the last if it cannot prove that it need not, and says so."""
    from triton.backends.nvidia.compiler import get_ptxas

    (source := folder / "kernel.ptx").write_text(ptx)
    command = [get_ptxas(90).path, "-v", "--gpu-name=sm_90a", source, "-o", folder / "kernel.cubin"]
    report = subprocess.run(command, capture_output=True, text=True, check=True).stderr
    assert "wgmma.wait_group.sync.aligned 1" in ptx and "serialized" not in report, report


@pytest.mark.parametrize(("to", "rows"), [("int4", 16), ("int8", 2048), ("fp8", 128)])
def test_codes_are_unpacked_while_the_tensor_cores_run(to, rows, tmp_path):
    codes, scales = nearest(torch.ones(2, 512).bfloat16(), Format(to, 64))
    weights = ([each.repeat_interleave(2048, 0)] for each in (codes, scales))
    ptx = ptx_of(ops.packed_epilogue, empty(rows, 512), *weights, [], SWIGLU.format("bf16"))
    assert_products_overlap(ptx, tmp_path)


def test_the_softmax_runs_while_the_tensor_cores_do(tmp_path):
    x = empty(1, 2, 1024, 128)
    args = (x, x, x, None, 900, 0, None, 30.0, empty(2, 1, 1))
    ptx = ptx_of(ops.structured_attention, *args)
    assert "setmaxnreg" in ptx
    assert_products_overlap(ptx, tmp_path)


def copied_by_inductor(kernel):
    from torch._inductor.codegen import wrapper

    source = wrapper.user_defined_triton_kernel_transitive_closure_source_code(kernel)
    head = "import triton\nimport triton.language as tl\n"
    head += "from torch._inductor.runtime.triton_helpers import libdevice\n"
    return getattr(load(f"{head}@triton.jit\n{source}"), kernel.__name__)


def int4_product(rows):
    weight = [empty(64, 128, dtype=torch.uint8)], [empty(64, 4, 2)]
    return empty(rows, 256), *weight, [], SWIGLU.format("bf16"), "after_cast", empty(256)


@pytest.mark.parametrize(
    ("name", "args"),
    [
        ("linear_epilogue", (empty(200, 64), empty(64, 64), [], SWIGLU.format("bf16"), "triton")),
        ("packed_epilogue", int4_product(1)),
        ("packed_epilogue", int4_product(4)),
    ],
)
def test_inductor_can_copy_a_kernel_out_whole(monkeypatch, name, args):
    def with_a_copy(launch, kernel, *rest, build=Launch.__init__, **options):
        build(launch, copied_by_inductor(kernel), *rest, **options)

    monkeypatch.setattr(Launch, "__init__", with_a_copy)
    assert ".entry" in ptx_of(getattr(ops, name), *args, capability=80)
