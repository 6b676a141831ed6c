import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.export import Dim

import fxsurgery as fxs
from fxsurgery.ir import nodes
from fxsurgery.passes.decompose_sdpa import decompose_sdpa
from fxsurgery.passes.fuse_sdpa import fuse_sdpa
from fxsurgery.passes.simplify_attention import simplify_attention
from tests.cases import CASES
from tests.support import assert_same, case_surgery, count, hugging_face, reloaded

SDPA = "scaled_dot_product_attention"
Q, K, V = (each.clone() for each in torch.randn(3, 2, 4, 6, 8))
MASK = (torch.rand(2, 1, 6, 6) > 0.4).index_fill(2, torch.tensor(3), False)
BIAS = torch.randn(6, 6).masked_fill(~MASK[0, 0], -torch.inf)


def attention_calls(s):
    return [nodes.arguments(n) for n in s.program.graph.nodes if nodes.op_name(n) == SDPA]


def _einsum(q, k, v):
    weights = (torch.einsum("bkhd,bqhd->bhqk", k, q) * 0.3).softmax(-1)
    return torch.einsum("bhqk,bkhd->bqhd", weights, v)


@pytest.mark.parametrize(
    ("model", "inputs"),
    [
        (lambda q, k, v: ((q * 0.5) @ (k / 3).transpose(2, 3)).softmax(3) @ v, (Q, K, V)),
        (lambda q, k, v: torch.bmm(torch.bmm(q, k.mT).softmax(-1), v), (Q[0], K[0], V[0])),
        (_einsum, (Q, K, V)),
        (lambda q, k, v: torch.einsum("...id,...jd->...ij", q, k).softmax(-1) @ v, (Q, K, V)),
        (lambda q, k, v, b: ((b + q @ k.mT) * 0.5).softmax(-1) @ v, (Q, K, V, BIAS)),
        (
            lambda q, k, v, m: (q @ k.mT).masked_fill(~m, -torch.inf).softmax(-1) @ v,
            (Q, K, V, MASK),
        ),
        (lambda q, k, v, m: (q @ k.mT).masked_fill(m == 0, -1e9).softmax(-1) @ v, (Q, K, V, MASK)),
        (lambda q, k, v, m: torch.where(m, q @ k.mT, -torch.inf).softmax(-1) @ v, (Q, K, V, MASK)),
    ],
)
def test_spellings_fuse_and_keep_what_a_fully_masked_row_gave(model, inputs):
    s = fxs.Surgery(model, inputs)
    step = s.apply(fuse_sdpa)
    assert (len(step.matches), count(s, "softmax"), count(s, SDPA)) == (1, 0, 1), step
    assert_same(reloaded(s)(*inputs), model(*inputs))


@pytest.mark.parametrize(
    ("model", "reason"),
    [
        (lambda q, k, v: (q @ k.mT).softmax(-2) @ v, "not over the keys"),
        (lambda q, k, v: (q @ k.mT).softmax(-1).mT @ v, "changes the weights"),
        (lambda q, k, v: v.mT @ (q @ k.mT).softmax(-1), "right-hand factor"),
        (
            lambda q, k, v: (q @ k.mT).masked_fill(MASK, -5.0).softmax(-1) @ v,
            "leaves them a weight",
        ),
        (lambda q, k, v: (q @ k.mT).half().float().softmax(-1) @ v, "rounds to torch.float16"),
        (lambda q, k, v: ((p := (q @ k.mT).softmax(-1)) @ v, p), "the graph's output"),
        (lambda q, k, v: torch.einsum("bhkq,bhkd->bhqd", (q @ k.mT).softmax(-1), v), "no batched"),
    ],
)
def test_look_alikes_are_refused(model, reason):
    found = fxs.Surgery(model, (Q, K, V)).find(fuse_sdpa)
    assert not found
    assert reason in found.refusals[0].reason


@pytest.mark.parametrize("name", [name for name in CASES if name.startswith("sdpa_")])
def test_decomposed_attention_fuses_back(name):
    s = case_surgery(name)
    s.apply(decompose_sdpa)
    step = s.apply(fuse_sdpa)
    assert len(step.matches) == 1, step
    s.apply(simplify_attention)
    (call,), (original,) = attention_calls(s), attention_calls(case_surgery(name))
    flags = ("is_causal", "enable_gqa", "dropout_p")
    assert [call[flag] for flag in flags] == [original[flag] for flag in flags]
    module, inputs = CASES[name].build()
    if not call["dropout_p"]:
        assert_same(s.module()(*inputs), module(*inputs))


@pytest.mark.parametrize(
    ("family", "options", "dynamic", "causal"),
    [
        ("Llama", {}, False, True),
        ("Llama", {}, True, True),
        ("Llama", {"attn_implementation": "eager"}, True, True),
        ("Mistral", {"sliding_window": 64}, True, True),
        ("Mistral", {"sliding_window": 16}, True, False),
        ("GPT2", {"attn_implementation": "eager"}, True, True),
    ],
)
def test_hugging_face_masks_are_proved_for_every_length(family, options, dynamic, causal):
    model, args, _ = hugging_face(family, layers=1, **options)
    s = fxs.Surgery(model, args, dynamic_shapes=({1: Dim.DYNAMIC(max=64)},) if dynamic else None)
    s.apply(fuse_sdpa)
    step = s.apply(simplify_attention)
    if causal:
        (call,) = attention_calls(s)
        assert (call["is_causal"], call["attn_mask"]) == (True, None), step
        assert call["enable_gqa"] == (family != "GPT2")
    else:
        assert band_of(s) == (15, 0)
    ids = torch.randint(96, (2, 40)) if dynamic else args[0]
    assert_same(s.module()(ids).logits, model(ids).logits)


def band_of(s):
    (node,) = s.select("fxsurgery.structured_attention")
    assert nodes.arguments(node)["mask"] is None
    return nodes.arguments(node)["behind"], nodes.arguments(node)["ahead"]


class Masked(nn.Module):
    def __init__(self, make):
        super().__init__()
        self.make = make
        self.register_buffer("triangle", torch.ones(32, 32).tril())

    def forward(self, q, given):
        mask = self.make(q.shape[-2], given, self.triangle)
        return F.scaled_dot_product_attention(q, q, q, mask)


def _ones(n):
    return torch.ones(n, n, dtype=torch.bool)


@pytest.mark.parametrize(
    ("make", "outcome"),
    [
        (lambda n, given, held: _ones(n).tril(), "causal"),
        (lambda n, given, held: ~_ones(n).triu(1), "causal"),
        (lambda n, given, held: torch.full((n, n), -torch.inf).triu(1), "causal"),
        (lambda n, given, held: torch.arange(n)[:, None] >= torch.arange(n), "causal"),
        (lambda n, given, held: held[:n, :n] != 0, "causal"),
        (lambda n, given, held: (1 - held[:n, :n]) * torch.finfo(torch.float32).min, "causal"),
        (lambda n, given, held: _ones(n), "open"),
        (lambda n, given, held: given, "depends on the values of given"),
        (lambda n, given, held: _ones(n).tril(1), (None, 1)),
        (lambda n, given, held: _ones(n).tril(-1), "more than which"),
        (lambda n, given, held: _ones(n).tril().triu(-8), (8, 0)),
        (lambda n, given, held: _ones(n).tril().mT, (0, None)),
        (lambda n, given, held: held[:n, :n], "adds 1.0"),
        (lambda n, given, held: torch.full((n, n), torch.nan).triu(1), "adds nan"),
    ],
)
def test_only_a_proof_removes_a_mask(make, outcome):
    model, length = Masked(make).eval(), Dim("n", max=31)
    s = fxs.Surgery(
        model, (Q, _ones(6).tril()), dynamic_shapes=({2: length}, {0: length, 1: length})
    )
    step = s.apply(simplify_attention)
    if outcome in ("causal", "open"):
        (call,) = attention_calls(s)
        assert (call["attn_mask"], call["is_causal"]) == (None, outcome == "causal"), step
    elif isinstance(outcome, tuple):
        assert band_of(s) == outcome
    else:
        assert not step.matches
        assert outcome in step.refusals[0].reason
    longer = torch.randn(2, 4, 20, 8), torch.rand(20, 20) > 0.5
    assert_same(s.module()(*longer), model(*longer))


def test_heads_tiled_instead_of_repeated_are_left_alone():
    def tiled(q, k):
        k = k[:, None].expand(2, 2, 2, 6, 8).reshape(2, 4, 6, 8)
        return F.scaled_dot_product_attention(q, k, k)

    assert not fxs.Surgery(tiled, (Q, K[:, :2])).find(simplify_attention)


def test_a_scale_that_follows_a_dynamic_size_is_not_taken_for_a_constant():
    def model(q, k, v):
        return ((q @ k.mT) / (q.shape[-2] * 2)).softmax(-1) @ v

    length = {2: Dim("n")}
    s = fxs.Surgery(model, (Q, K, V), dynamic_shapes=(length,) * 3)
    assert not s.find(fuse_sdpa)


def test_a_size_that_is_added_to_the_scores_is_no_bias():
    def model(q, k, v):
        return (q @ k.mT + q.shape[0]).softmax(-1) @ v

    batch = {0: Dim("batch")}
    s = fxs.Surgery(model, tuple(torch.randn(3, 2, 5, 8)), dynamic_shapes=(batch,) * 3)
    assert not s.find(fuse_sdpa)


@pytest.mark.parametrize("scale", [0.0, -0.3])
def test_is_causal_is_not_set_beside_a_scale_that_would_give_nan(scale):
    def visible():
        return torch.ones(6, 6, dtype=torch.bool).tril()

    def spelled(q, k, v):
        return (q @ k.mT * scale).masked_fill(~visible(), -torch.inf).softmax(-1) @ v

    def masked(q, k, v):
        return F.scaled_dot_product_attention(q, k, v, visible(), scale=scale)

    for model, action in ((spelled, fuse_sdpa), (masked, simplify_attention)):
        s = fxs.Surgery(model, tuple(torch.randn(3, 2, 4, 6, 8)))
        assert not s.find(action)
    assert "needs a positive one" in s.why_not(action).reason


def _positions(n, dtype=torch.int64):
    return torch.arange(n, dtype=dtype)


def _in_order(positions):
    return positions[:, None] >= positions


@pytest.mark.parametrize(
    ("make", "proved"),
    [
        (lambda n: _in_order(_positions(n, torch.int32) + 5), True),
        (lambda n: _in_order(_positions(n) + 2**60), True),
        (lambda n: _in_order(_positions(n, torch.int32) + (2**31 - 10)), False),
        (lambda n: _in_order(_positions(n, torch.int32) * 2**28), False),
        (lambda n: _in_order((_positions(n) + (2**31 - 10)).int()), False),
        (lambda n: _in_order(_positions(n) * 2**60), False),
        (lambda n: _in_order(_positions(n) + (2**63 - 10)), False),
        (lambda n: _in_order(torch.full((n,), 16).cumsum(0, dtype=torch.int8)), False),
        (lambda n: _ones(n).tril() & (_positions(n, torch.int32) < torch.tensor(2**32 + 9)), False),
        (lambda n: _ones(n).tril() & (_positions(n) + 2**30 + 1 > 2.0**30), False),
    ],
)
def test_integers_that_may_wrap_or_round_prove_nothing(make, proved):
    def model(q):
        return F.scaled_dot_product_attention(q, q, q, make(q.shape[-2]))

    s = fxs.Surgery(model, (Q,), dynamic_shapes=({2: Dim.DYNAMIC(max=31)},))
    step = s.apply(simplify_attention)
    assert bool(step.matches) == proved, step
    longer = torch.randn(2, 4, 20, 8)
    assert_same(s.module()(longer), model(longer))


def test_a_bias_with_its_heads_last_is_copied_once_and_before_it_is_broadcast():
    def model(q, bias, keep):
        mask = torch.where(keep, bias.permute(2, 0, 1)[None], -1e9)
        once = F.scaled_dot_product_attention(q, q, q, mask)
        return F.scaled_dot_product_attention(once, q, q, mask), q.mT + 1

    inputs = Q, torch.randn(6, 6, 4), MASK
    s = fxs.Surgery(model, inputs)
    s.apply(simplify_attention)
    assert [nodes.value_of(call["attn_mask"]).stride(-1) for call in attention_calls(s)] == [1, 1]
    assert [nodes.value_of(node).shape for node in s.select("contiguous")] == [(4, 6, 6)]
    assert not s.find(simplify_attention)
    assert_same(s.module()(*inputs), model(*inputs))
