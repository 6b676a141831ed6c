import functools
import random

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import fxsurgery as fxs
from fxsurgery import passes
from fxsurgery.epilogue import generate, parse
from fxsurgery.ir import nodes
from fxsurgery.kernels.gemm.cutedsl import cutedsl_launch
from fxsurgery.passes import fuse_epilogue
from tests.cases import CASES
from tests.passes.support import BF16, calls, check_on_edge_llama, normal, only, refusal, rewritten
from tests.support import assert_same, case_surgery, count, family_surgery, reloaded

OP = "fxsurgery.linear_epilogue"
SWIGLU = "v1; t0 = silu(acc); t1 = mul(t0, acc2); return f32 t1"
CLOSE = {"rtol": 1e-4, "atol": 1e-4}


def after_linear(tail, *shapes, dtype=torch.float32):
    """``tail(linear(x, w), ...)`` with a result of [2, 5, 8], and its inputs."""
    torch.manual_seed(0)

    def model(x, weight, *others):
        return tail(F.linear(x, weight), *others)

    return model, normal((2, 5, 16), (8, 16), *shapes, dtype=dtype)


def fused(tail, *shapes, dtype=torch.float32, **tolerances):
    model, inputs = after_linear(tail, *shapes, dtype=dtype)
    return rewritten(model, inputs, fuse_epilogue, **(tolerances or CLOSE))


def texts(s):
    found = (node for node in s.program.graph.nodes if nodes.op_name(node) == OP)
    return [nodes.arguments(node)["epilogue"] for node in found]


class Gated(nn.Module):
    def __init__(self, bias=False, order=slice(None)):
        super().__init__()
        self.first, self.second = nn.Linear(16, 32, bias), nn.Linear(16, 32, bias)
        self.order = order
        self.eval()

    def forward(self, x):
        gate, up = (self.first(x), self.second(x))[self.order]
        return F.silu(gate) * up


def test_the_example_of_the_manual_with_dynamic_sizes():
    model, _ = CASES["linear_bias_gelu_residual"].build()
    s = case_surgery("linear_bias_gelu_residual")
    s.apply(fuse_epilogue)
    assert texts(s) == [
        "v1; t0 = add(acc, row0); t1 = gelu_tanh(t0); t2 = add(t1, tile1); return f32 t2"
    ]
    (x,) = normal((3, 9, 16))
    assert_same(reloaded(s)(x), model(x), **CLOSE)


ARITHMETIC = {
    "scaled sums": lambda y, t: torch.add(torch.rsub(y, 2, alpha=3), t, alpha=0.5).sub(y, alpha=2),
    "powers": lambda y, t: y**3 + (y * y + 1) ** -0.5 + 0.9**y + y.abs() ** t.abs() + y.square(),
    "quotients": lambda y, t: 3 / (y.abs() + 1) + t / (y.abs() + 1).sqrt().log().add(1) - y / 7,
    "waves": lambda y, t: -y.sin() * y.cos() + y.erf() * y.tanh() + y.sigmoid().exp().rsqrt(),
    "bounds": lambda y, t: y.clamp(min=0.1) + y.clamp(max=t) + y.clamp(-1, 2) + torch.max(y, t),
    "activations": lambda y, t: F.leaky_relu(y, 0.2) + F.hardswish(y) + F.relu6(y) + F.hardtanh(y),
    "choices": lambda y, t: torch.where((y > 0) & ~(y >= t) | (y == 1), y, torch.zeros_like(y)),
    "masks": lambda y, t: y.masked_fill(t < 0, -torch.inf).minimum(t) * torch.logical_xor(y, t > 0),
    "truths": lambda y, t: (y > 0) + (y < t) * (y != 2),
}


@pytest.mark.parametrize("name", ARITHMETIC)
def test_pointwise_operators_join_the_product(name):
    s = fused(ARITHMETIC[name], (2, 5, 8))
    assert set(calls(s)) <= {OP, "abs", "lt", "gt"}, "only what reads `t` alone stays outside"


def test_captured_tensors_get_their_kinds():
    shapes = (), (1, 1, 8), (2, 5, 1), (5, 1), (5, 8)
    s = fused(lambda y, a, b, c, d, e: (y * a + b) * c * d + e, *shapes)
    assert parse(texts(s)[0]).kinds == ("scalar", "row", "column", "column", "tile")


def test_views_lie_inside_the_region():
    def tail(y, flat, column, heads):
        return ((y.view(10, 8).relu() + flat).view(5, 2, 8) * column).view(10, 2, 4) + heads

    s = fused(tail, (10, 8), (2, 1), (2, 4))
    assert not {"relu", "add", "mul"} & set(calls(s))


def test_a_flattened_product_with_dynamic_sizes():
    def model(x, weight, bias, residual):
        flat = torch.addmm(bias, x.view(-1, 16), weight)
        return flat.view(*x.shape[:2], 8).relu() + residual, flat

    free = {0: torch.export.Dim("batch"), 1: torch.export.Dim("tokens")}
    inputs = normal((2, 5, 16), (16, 8), (8,), (2, 5, 8))
    s = rewritten(model, inputs, fuse_epilogue, 1, (free, None, None, free), **CLOSE)
    others = normal((3, 7, 16), (16, 8), (8,), (3, 7, 8))
    assert_same(s.module()(*others), model(*others), **CLOSE)


def test_mm_and_addmm_with_their_factors():
    def model(a, b, c):
        return torch.addmm(c, a, b, beta=0.5, alpha=2).relu(), (a @ b).tanh(), a.mm(b) * 2

    s = rewritten(model, normal((6, 16), (16, 8), (6, 1)), fuse_epilogue, matches=3, **CLOSE)
    assert not {"addmm", "mm", "matmul"} & set(calls(s))


def test_a_stored_value_is_rounded_for_the_steps_after_it():
    # Were the accumulator not rounded, the difference would be its rounding error.
    def tail(y):
        return y, y.float() * 2

    model, inputs = after_linear(tail, dtype=BF16)
    s = fxs.Surgery(model, inputs)
    s.apply(fuse_epilogue)
    assert texts(s) == ["v1; t0 = to_bf16(acc); t1 = mul(t0, 2.0); return bf16 acc, f32 t1"]
    stored, doubled = s.module()(*inputs)
    assert torch.equal(stored.float() * 2, doubled)


def test_an_explicit_cast_is_kept():
    s = fused(lambda y: y.half().float() - y, rtol=0, atol=1e-5)
    assert texts(s) == ["v1; t0 = to_f16(acc); t1 = sub(t0, acc); return f32 t1"]


@pytest.mark.parametrize(
    ("tail", "reason"),
    [
        (lambda y: y.sum(-1), "it is a reduction"),
        (lambda y: y.view(torch.int32), "it is a bitcast"),
        (lambda y: y.transpose(0, 1) * 2, "element by element"),
        (lambda y: y[..., :3].relu(), "element by element"),
        (lambda y: y + torch.ones(3, 1, 1, 1), "element by element"),
        (lambda y: y.long(), "int64"),
        (lambda y: y.div(2, rounding_mode="floor"), "rounds its quotient"),
    ],
)
def test_the_region_ends_and_says_why(tail, reason):
    assert reason in refusal(*after_linear(tail), fuse_epilogue)
    s = fused(lambda y: tail(y.mul(0).exp()))
    assert reason in s.steps[0].refusals[0].reason


def test_it_stops_before_what_depends_on_a_reduction():
    s = case_surgery("linear_then_reduction")
    assert (
        "needs mean, which is computed from the product" in s.why_not(fuse_epilogue, "sub").reason
    )


def test_a_region_beyond_the_limits_is_cut_short():
    s = fused(lambda y: functools.reduce(lambda y, _: y.tanh(), range(70), y))
    assert count(s, "tanh") == 6
    s = fused(lambda y: [y + index for index in range(6)])
    assert len(parse(texts(s)[0]).outputs) == 4 and count(s, "add") == 3


@pytest.mark.parametrize("seed", [*range(11), 68, 96, 98])
def test_random_graphs_keep_their_results(seed):
    shapes = [(2, 4, 8), (8, 8), (4, 2, 8), (2, 4, 2, 4), (64,)]
    unary = [torch.tanh, torch.relu, torch.clone, lambda y: y * 2, lambda y: y.flip(-1)]
    unary += [lambda y: y - y.mean(-1, keepdim=True), lambda y: y.view(8, 8).t().contiguous()]

    def model(x, first, second, other):
        rng = random.Random(seed)
        values = [F.linear(x, first), F.linear(x, second), other]
        for _ in range(10):
            y = rng.choice(values[-4:]).reshape(shape := rng.choice(shapes))
            part = tuple(slice(rng.choice((1, None))) for _ in shape)
            operand = rng.choice([rng.choice(values).reshape(shape), other.view(shape)[part]])
            values.append(rng.choice(unary)(y) if rng.random() < 0.4 else y * operand.sin())
        return [values[-1] + 1, *(y.cumsum(0) for y in rng.sample(values, 2))]

    inputs = normal((2, 4, 8), (8, 8), (8, 8), (64,))
    s = fxs.Surgery(model, inputs)
    step = s.apply(fuse_epilogue)
    assert all(refusal.error is None for refusal in step.refusals), step
    assert count(s, "linear") + count(s, OP) == 2, "no product is computed twice"
    assert_same(s.module()(*inputs), model(*inputs), rtol=1e-3, atol=1e-3)


def test_where_two_regions_meet_both_products_fuse():
    def model(x, y, weight):
        return F.linear(x, weight).relu() + F.linear(y, weight).tanh()

    s = rewritten(model, normal((4, 16), (4, 16), (8, 16)), fuse_epilogue, matches=2, **CLOSE)
    assert calls(s) == [OP, OP]


@pytest.mark.parametrize(
    "before",
    [[], [passes.merge_linears], [passes.merge_linears, passes.replace_with_triton]],
    ids=["plain", "merged", "merged and gated"],
)
@pytest.mark.parametrize("model", [Gated(), Gated(True, slice(None, None, -1))], ids=["", "biased"])
def test_the_gated_form_is_one_product(model, before):
    inputs = normal((2, 5, 16))
    s = fxs.Surgery(model, inputs, dynamic_shapes=({1: torch.export.Dim("tokens")},))
    for action in (*before, fuse_epilogue):
        assert len(s.apply(action).matches) == 1
    assert set(calls(s)) <= {OP, "narrow"} and parse(only(s, OP)["epilogue"]).gated
    assert only(s, OP)["weight"].meta["val"].shape == (64, 16)
    assert_same(s.module()(*inputs), model(*inputs), **CLOSE)


@pytest.mark.parametrize("split", [lambda y: y.chunk(2, -1), lambda y: (y[..., :4], y[..., 4:])])
def test_a_packed_projection_is_gated_as_it_stands(split):
    assert texts(fused(lambda y: F.silu(split(y)[0]) * split(y)[1])) == [SWIGLU]


def test_gated_weights_that_are_inputs_make_two_products():
    def model(x, gate, up):
        return F.silu(F.linear(x, gate)) * F.linear(x, up)

    s = rewritten(model, normal((4, 16), (8, 16), (8, 16)), fuse_epilogue, matches=2, **CLOSE)
    assert calls(s) == [OP, OP]


@pytest.mark.parametrize("before", [[], [passes.merge_linears]], ids=["plain", "merged"])
def test_fp8_scales_become_a_column_and_rows(before):
    inputs = normal((4, 16))
    s = fxs.Surgery(Gated(bias=True), inputs)
    for action in (passes.quantize_fp8, *before):
        assert s.apply(action).matches
    quantized = s.module()(*inputs)
    s.apply(fuse_epilogue)
    epilogue = parse(only(s, OP)["epilogue"])
    assert epilogue.gated and sorted(set(epilogue.kinds)) == ["column", "row"]
    assert_same(s.module()(*inputs), quantized, **CLOSE)


@pytest.mark.parametrize(
    ("family", "activation"),
    [("GPT2", "gelu_tanh"), ("Bert", "gelu"), ("ViT", "gelu"), ("Llama", "silu")],
)
def test_the_mlps_of_real_models_fuse(family, activation):
    s = family_surgery(family, BF16)
    s.apply(fuse_epilogue)
    assert sum(f" {activation}(" in text for text in texts(s)) == 2
    assert sum("tile" in text for text in texts(s)) == 4, "the residual adds"
    assert not {"gelu", "silu", "tanh"} & set(calls(s))
    assert all(len(parse(text).outputs) == 1 for text in texts(s))
    assert s.verify().ok


def test_norms_can_still_be_fused_afterwards():
    s = family_surgery("Llama", BF16)
    s.apply(fuse_epilogue)
    assert len(s.apply(passes.fuse_rms_norm).matches) == 5


@pytest.mark.edge
def test_on_an_edge_graph():
    assert SWIGLU in texts(check_on_edge_llama(fuse_epilogue, 3))


def test_cutedsl_is_refused_with_a_reason(monkeypatch):
    action = fuse_epilogue(backend="cutedsl")
    assert "bfloat16 or float16" in refusal(*after_linear(torch.relu), action)
    monkeypatch.setattr(cutedsl_launch, "_is_installed", lambda: False)
    assert "fxsurgery[cutedsl]" in refusal(*after_linear(torch.relu, dtype=BF16), action)
    with pytest.raises(fxs.SurgeryError, match="must be one of"):
        fuse_epilogue(backend="cutlass")


def test_a_node_gives_its_source():
    s = fused(torch.relu)
    (node,) = [node for node in s.program.graph.nodes if nodes.op_name(node) == OP]
    assert "t0 = maximum(acc, 0.0)" in generate(node).source
    assert "def epilogue(accum" in generate(node, "cutedsl").source
    with pytest.raises(fxs.SurgeryError, match="no call of linear_epilogue"):
        generate(node.args[0])


@pytest.mark.gpu
@pytest.mark.parametrize("family", ["GPT2", "Llama"])
def test_the_kernels_pass_verification(family):
    s = family_surgery(family, BF16)
    s.apply(fuse_epilogue)
    assert (report := s.verify(device="cuda")).ok, report


DECISIONS = {
    "equal": lambda y: y == 1.0,
    "a constant that is rounded": lambda y: y == 0.3,
    "a float32 scalar tensor": lambda y: y <= torch.full((1,), 0.3, device=y.device).sum(),
    "widened": lambda y: y.float() == 1.0,
    "after arithmetic": lambda y: y * 3 + 1 >= 2.0,
    "a branch": lambda y: torch.where(y > 1.0, 100.0, y.float()),
    "a mask": lambda y: y.masked_fill(y.abs() < 0.5, -100.0),
    "a truth": lambda y: (y - 1).bool(),
    "logic": lambda y: torch.logical_not(y * 0.5 - 0.5),
}


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("dtype", [BF16, torch.float16])
@pytest.mark.parametrize("name", DECISIONS)
def test_a_comparison_sees_what_eager_sees(name, dtype, device):
    def model(x, weight):
        return DECISIONS[name](F.linear(x, weight))

    # Each sum has two terms, so float32 holds it exactly whatever the order, and `dtype` does not.
    x, weight = torch.zeros(64, 16), torch.zeros(64, 16)
    x[:, 0], x[:, 1] = torch.tensor([1.0, 0.3, 0.5, 1 / 3]).repeat(16), 2.0**-14
    weight[:, 0], weight[:, 1] = 1.0, torch.arange(-32, 32)
    inputs = x.to(device, dtype), weight.to(device, dtype)
    rewritten(model, inputs, fuse_epilogue, rtol=0, atol=0)


@pytest.mark.parametrize("alpha", [0, 0.0])
def test_addmm_that_ignores_its_product_is_refused(alpha):
    def model(c, a, b):
        return torch.addmm(c, a, b, alpha=alpha).relu()

    assert "alpha is 0" in refusal(model, normal(*[(16, 16)] * 3), fuse_epilogue)


def test_addmm_that_ignores_its_bias_hides_a_nan_in_it():
    def model(c, a, b):
        return torch.addmm(c, a, b, beta=0).relu()

    inputs = torch.full((16, 16), torch.nan), *normal((16, 16), (16, 16))
    rewritten(model, inputs, fuse_epilogue, **CLOSE)


def test_a_region_with_too_many_inputs_is_cut_short():
    s = fused(lambda y, *others: sum(others, y), *[(2, 5, 8)] * 11)
    assert count(s, "add") == 3 and "at most 8 inputs" in s.steps[0].refusals[0].reason
