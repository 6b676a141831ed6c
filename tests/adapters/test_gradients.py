"""Through ``compile_backend`` a gradient is right, or asking for it raises."""

import pytest
import torch
import torch.nn.functional as F

import fxsurgery as fxs
from fxsurgery import adapters, passes
from tests.support import assert_same, rms

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


def gated(a, b, w):
    return F.silu(a) * b + a


def twice_the_same(a, b, w):
    return F.gelu(a) * a + b


def add_and_norm(a, b, w):
    total = a + b
    return rms(total, w[0], 1e-6) + total.sin()


def rope(a, b, w):
    return a * b.cos() + torch.cat((-a[..., 8:], a[..., :8]), -1) * b.sin()


def attention(a, b, w):
    return F.scaled_dot_product_attention(a, b, b @ w, is_causal=True)


def spelled_attention(a, b, w):
    return (a @ b.mT * 0.25 + w[:4, :4]).softmax(-1) @ b


def layer_norm(a, b, w):
    return F.layer_norm(a * b, (16,), w[0], w[1])


def epilogue(a, b, w):
    hidden = F.linear(a, w, w[0])
    return torch.where(hidden > 0, F.gelu(hidden), hidden * 0.1) * b + hidden.sum(-1, keepdim=True)


def stopped(a, b, w):
    return F.silu(a.detach() * 1) * b + (a * 1).sin() + a.sin().detach() + F.linear(a, w.detach())


def without_gradients_in_part(a, b, w):
    with torch.no_grad():
        gate = F.silu(a)
    return gate * b + F.silu(b) * a


class Reversed(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x * 1

    @staticmethod
    def backward(ctx, gradient):
        return -gradient


def custom_backward(a, b, w):
    return F.silu(Reversed.apply(a)) * b


def idle_softmax_rows(a, b, w):
    hide = (torch.arange(4, device=a.device) > 1).expand(4, 4) | (w[:4, :1] > 0)
    return (a @ b.mT).masked_fill(hide, -1e9).softmax(-1) @ b


CASES = {
    gated: passes.replace_with_triton,
    twice_the_same: passes.replace_with_triton,
    add_and_norm: passes.fuse_rms_norm,
    rope: passes.fuse_rope,
    attention: passes.replace_with_triton,
    spelled_attention: passes.fuse_sdpa,
    layer_norm: passes.replace_with_triton,
    epilogue: passes.fuse_epilogue,
    stopped: passes.cleanup,
    without_gradients_in_part: passes.replace_with_triton,
    custom_backward: passes.replace_with_triton,
    idle_softmax_rows: passes.fuse_sdpa,
}


def gradients(function, device):
    torch.manual_seed(0)
    shapes = (2, 2, 4, 16), (2, 2, 4, 16), (16, 16)
    inputs = [torch.randn(shape).to(device).requires_grad_() for shape in shapes]
    result = function(*inputs)
    weights = torch.randn(result.shape).to(device)
    return result, torch.autograd.grad(result, inputs, weights, materialize_grads=True)


@pytest.fixture(autouse=True)
def _nothing_compiled_yet():
    torch.compiler.reset()


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    ("model", "then"), [*((model, "eager") for model in CASES), (gated, "inductor")]
)
def test_gradients_are_those_of_the_model(model, then, device):
    backend = adapters.compile_backend(CASES[model], then=then)
    found = gradients(torch.compile(model, backend=backend, fullgraph=True), device)
    assert backend.matches or model in (without_gradients_in_part, custom_backward), backend.runs
    assert_same(found, gradients(model, device), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("device", DEVICES)
def test_a_fused_quantisation_runs_forward_and_raises_backward(device):
    def model(a, b, w):
        codes = (F.silu(a) * b / 0.5).clamp(-448, 448).to(torch.float8_e4m3fn)
        return codes.float() + a

    backend = adapters.compile_backend(passes.fuse_quant, then="eager")
    with pytest.raises(fxs.SurgeryError, match="has no gradient"):
        gradients(torch.compile(model, backend=backend), device)
    assert backend.matches
