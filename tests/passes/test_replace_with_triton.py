import pytest
import torch
import torch.nn.functional as F

import fxsurgery as fxs
from fxsurgery import passes, triton_kernel
from fxsurgery.ops import registry
from fxsurgery.ops.registration import record_implementations
from tests.passes.support import (
    BF16,
    EXACT,
    calls,
    check_on_edge_llama,
    normal,
    only,
    refusal,
    rewritten,
)
from tests.support import assert_same, case_surgery, reloaded

aten = torch.ops.aten
replace = passes.replace_with_triton


@pytest.fixture(autouse=True)
def _empty_registry_afterwards():
    yield
    for entry in registry.registered():
        entry.remove()


def test_attention_keeps_its_arguments():
    def attend(q, k, v):
        return F.scaled_dot_product_attention(q, k, v, is_causal=True, scale=0.3, enable_gqa=True)

    s = rewritten(attend, normal((2, 4, 5, 8), (2, 2, 7, 8), (2, 2, 7, 8)), replace)
    assert calls(s) == ["fxsurgery.attention"]
    args = only(s, "fxsurgery.attention")
    assert (args["is_causal"], args["scale"]) == (True, 0.3)


@pytest.mark.parametrize(
    ("size", "dtype", "reason"), [(320, torch.float32, "head size 320"), (8, torch.float64, "64")]
)
def test_unfit_attention_is_refused(size, dtype, reason):
    inputs = normal(*[(1, 2, 3, size)] * 3, dtype=dtype)
    assert reason in refusal(
        lambda q, k, v: F.scaled_dot_product_attention(q, k, v), inputs, replace
    )


def test_dropout_is_refused():
    assert "dropout" in case_surgery("sdpa_dropout").why_not(replace).reason


@pytest.mark.parametrize("dtype", [torch.float32, BF16])
def test_rms_norm_keeps_the_default_eps(dtype):
    inputs = (torch.randn(4, 16).mul(1e-3).to(dtype), torch.randn(16).to(dtype))
    s = rewritten(lambda x, w: F.rms_norm(x, (16,), w), inputs, replace)
    assert calls(s) == ["fxsurgery.rms_norm"]


@pytest.mark.edge
def test_layer_norm_as_exported_and_lowered():
    model, inputs = torch.nn.LayerNorm(16, eps=0.1), normal((2, 3, 16))
    torch.nn.init.normal_(model.weight), torch.nn.init.normal_(model.bias)
    assert calls(rewritten(model, inputs, replace)) == ["fxsurgery.layer_norm"]
    lowered = fxs.Surgery(fxs.Surgery(model, inputs).to_edge())
    lowered.apply(replace)
    assert calls(lowered) == ["fxsurgery.layer_norm"]
    assert_same(lowered.module()(*inputs), model(*inputs))


def test_layer_norms_that_the_kernel_cannot_do():
    inputs = normal((2, 3, 16))
    assert "2 axes" in refusal(lambda x: F.layer_norm(x, (3, 16)), inputs, replace)
    with_mean = lambda x: torch.native_layer_norm(x, (16,), None, None, 1e-5)[:2]  # noqa: E731
    assert "mean" in refusal(with_mean, inputs, replace)


@pytest.mark.parametrize(
    ("activate", "name"),
    [(F.silu, "silu"), (F.gelu, "gelu"), (lambda x: F.gelu(x, approximate="tanh"), "gelu_tanh")],
)
def test_gates(activate, name):
    inputs = normal((4, 16), (4, 16), dtype=BF16)
    s = rewritten(lambda gate, up: up * activate(gate), inputs, replace, **EXACT)
    assert calls(s) == ["fxsurgery.gated"]
    assert only(s, "fxsurgery.gated")["activation"] == name


def test_spelled_out_gelu_gate():
    from transformers.activations import NewGELUActivation

    gelu = NewGELUActivation()
    s = rewritten(lambda gate, up: gelu(gate) * up, normal((4, 16), (4, 16)), replace)
    assert calls(s) == ["fxsurgery.gated"]


def test_broadcast_gate_is_refused():
    assert "shape" in refusal(lambda g, u: F.silu(g) * u, normal((4, 16), (16,)), replace)


@pytest.mark.edge
def test_gate_in_edge_form():
    assert "fxsurgery.gated" in calls(check_on_edge_llama(replace(only="gated"), 1))


def test_only_picks_entries():
    s = case_surgery("cond_branches")
    assert [match.rule.name for match in s.find(replace(only="attention"))] == ["attention"]
    assert len(s.find(replace)) == 2
    with pytest.raises(fxs.RuleError, match="attention, rms_norm"):
        replace(only=["atention"])


def test_users_kernel_is_spliced_saved_and_removed():
    @triton_kernel(aten.tanh)
    def fast_tanh(x):
        raise AssertionError("the kernel runs on CUDA only")

    model, inputs = lambda x: x.t().tanh().reshape(-1), normal((4, 6))
    s = rewritten(model, inputs, replace, **EXACT)
    assert "fxsurgery_user.fast_tanh" in calls(s) and "tanh" not in calls(s)
    fast_tanh.remove()
    assert not fxs.Surgery(model, inputs).find(replace)
    assert_same(reloaded(s)(*inputs), model(*inputs), **EXACT)


@pytest.mark.gpu
def test_users_triton_kernel_runs_on_the_gpu():
    import triton
    import triton.language as tl

    @triton.jit
    def negate(x, out, n, BLOCK: tl.constexpr):
        i = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
        tl.store(out + i, -tl.load(x + i, mask=i < n), mask=i < n)

    @triton_kernel(aten.neg, requires=lambda x: x.is_contiguous())
    def my_neg(x):
        out = torch.empty_like(x)
        negate[(triton.cdiv(x.numel(), 256),)](x, out, x.numel(), BLOCK=256)
        return out

    with record_implementations() as ran:
        s = rewritten(lambda x: -x, (torch.randn(9, 70, device="cuda"),), replace, **EXACT)
    assert ran["fxsurgery_user::my_neg"] == {"kernel"}
    assert s.verify().ok


def on_cuda_key(entry, *args, **kwargs):
    """Call the op as the dispatcher does for CUDA tensors."""
    keys = torch._C.DispatchKeySet(torch._C.DispatchKey.CUDA)
    return entry.op.overload.redispatch(keys, *args, **kwargs)


def test_running_the_cell_again_swaps_the_kernel_in_place():
    first = triton_kernel(aten.cos, name="my_cos")(lambda x: x + 1)
    s = rewritten(lambda x: x.cos(), normal((3,)), replace)

    @triton_kernel(aten.cos)
    def my_cos(x):
        return x + 2

    assert registry.registered() == [my_cos]
    assert my_cos.op.overload is first.op.overload
    assert on_cuda_key(first, torch.zeros(1)) == 2
    assert "x + 2" in my_cos.op.kernel_source()
    assert_same(s.module()(torch.zeros(3)), torch.ones(3))


def test_one_name_for_another_operator_leaves_old_programs_alone():
    triton_kernel(aten.exp, name="twice_used")(lambda x: x)
    s = rewritten(lambda x: x.exp(), normal((3,)), replace)
    triton_kernel(aten.sin, name="twice_used")(lambda x: x)
    rewritten(lambda x: x.sin() + x.exp(), normal((3,)), replace)
    assert_same(s.module()(torch.zeros(3)), torch.ones(3))


def test_kernel_gets_defaults_and_its_result_is_made_contiguous():
    entry = triton_kernel(aten.add.Tensor, name="axpy")(lambda x, y, alpha: (x + alpha * y).t())
    x = torch.ones(2, 2)
    assert on_cuda_key(entry, x, x).is_contiguous()
    assert_same(on_cuda_key(entry, x, x), 2 * x)
    assert_same(on_cuda_key(entry, x, x, alpha=3), 4 * x)


def test_sites_that_a_kernel_cannot_take_are_refused():
    @triton_kernel(aten.add.Tensor, requires=lambda x, y: x.shape == y.shape)
    def plain_add(x, y):
        return x + y

    pair = normal((4, 4), (4, 4))
    rewritten(lambda x, y: x + y, pair, replace)
    assert "alpha is 2" in refusal(lambda x, y: x.add(y, alpha=2), pair, replace)
    assert "the number 1.5" in refusal(lambda x, y: x + 1.5, pair, replace)
    assert "plain_add requires" in refusal(lambda x, y: x + y[0], pair, replace)


def test_a_requirement_must_hold_for_every_dynamic_size():
    triton_kernel(aten.tanh, requires=lambda x: x.shape[0] <= 8, name="short")(lambda x: x)
    s = fxs.Surgery(lambda x: x.tanh(), normal((4,)), dynamic_shapes=({0: torch.export.Dim("n")},))
    assert "dynamic" in s.why_not(replace).reason


def test_users_kernel_goes_before_ours_where_it_is_fit():
    @triton_kernel(aten.scaled_dot_product_attention, requires=lambda q: q.shape[-1] == 8)
    def narrow_attention(q, k, v, is_causal):
        return q

    def attend(a, b):
        return [F.scaled_dot_product_attention(x, x, x, is_causal=True) for x in (a, b)]

    s = rewritten(attend, normal((1, 2, 3, 8), (1, 2, 3, 16)), replace, 2)
    assert calls(s) == ["fxsurgery_user.narrow_attention", "fxsurgery.attention"]


@pytest.mark.edge
def test_edge_operator_on_an_edge_graph():
    from executorch.exir.dialects._ops import ops as edge_ops

    triton_kernel(edge_ops.edge.aten.rsqrt.default, name="my_rsqrt")(lambda x: x)
    s = check_on_edge_llama(replace(only="my_rsqrt"), 3)
    assert calls(s).count("fxsurgery_user.my_rsqrt") == 3


@pytest.mark.parametrize(
    ("op", "function", "message"),
    [
        (torch.tanh, lambda x: x, "no operator"),
        (aten.add, lambda x, y: x, "several overloads"),
        (aten.relu_, lambda x: x, "writes in place"),
        (aten.permute, lambda x, dims: x, "view"),
        (aten.mm.default, lambda x: x, "no parameter for 'mat2'"),
        (aten.tanh, lambda x, block: x, "'block' is not an argument"),
    ],
)
def test_bad_entries(op, function, message):
    with pytest.raises(fxs.RuleError, match=message):
        triton_kernel(op, name="bad")(function)
    assert not registry.registered()
