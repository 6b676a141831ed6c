"""Launches stay visible to PyTorch's tracers and to CUDA graphs."""

import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx

from fxsurgery import ops
from tests.kernels.support import assert_identical, normal

pytestmark = pytest.mark.gpu


def block(call, x, weight, angles, mask):
    normed, total = call(ops.add_rms_norm, x, x, weight, 1e-5, "after_cast")
    heads = call(ops.rope, normed.unflatten(-1, (2, 64)).transpose(1, 2), angles, angles)
    attended = call(ops.attention, heads, heads, heads, mask).transpose(1, 2).flatten(2)
    codes, scale = call(ops.gated_quantize, attended, total, None, "silu", "fp8_e4m3,token")
    return call(ops.scaled_linear, codes, scale, codes[0, :32], scale[0, :32], None, x.dtype)


def with_ops(*inputs):
    return block(lambda op, *args: op(*args), *inputs)


def inputs(length=600):
    mask = torch.ones(length, length, device="cuda", dtype=torch.bool).tril()
    return normal(2, length, 128), normal(128), normal(length, 64), mask


def test_a_cuda_graph_replays_on_new_data():
    given = inputs()
    with_ops(*given)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = with_ops(*given)
    given[0].normal_()
    given[3].logical_not_()
    graph.replay()
    assert_identical(result, with_ops(*given))


def test_a_cuda_graph_replays_split_decoding():
    query, (key, value) = normal(1, 4, 1, 64), normal(2, 1, 2, 4096, 64)
    ops.attention(query, key, value)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = ops.attention(query, key, value)
    for _ in range(20):
        query.normal_()
        graph.replay()
        assert_identical(result, ops.attention(query, key, value))


def test_the_ops_run_under_torch_compile():
    compiled = torch.compile(with_ops, fullgraph=True, dynamic=True)
    for given in (inputs(600), inputs(77)):
        assert_identical(compiled(*given), with_ops(*given))


def test_inductor_compiles_the_traced_kernels():
    from fxsurgery.kernels.launch import traceable

    given = inputs()
    with traceable():
        trace = make_fx(
            lambda *a: block(lambda op, *args: op.kernel(*args), *a), tracing_mode="fake"
        )
        traced = trace(*given)
    assert "triton_kernel_wrapper" in traced.code and "ops.fxsurgery" not in traced.code
    result, expected = torch._inductor.compile(traced, list(given))(*given), with_ops(*given)
    assert (result - expected).float().norm() < 0.02 * expected.float().norm()
