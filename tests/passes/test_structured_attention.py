"""Windows, padding, caps and sinks reach our kernel as structure."""

import pytest
import torch
import torch.nn.functional as F
from torch.export import Dim

import fxsurgery as fxs
from fxsurgery import passes
from fxsurgery.ir import nodes
from tests.generation.models import WINDOW, prompts, small
from tests.support import assert_same

BANDS = {
    "causal window": (lambda q, k: (k <= q) & (k > q - 4), (3, 0)),
    "both sides": (lambda q, k: (q - k).abs() <= 2, (2, 2)),
    "lookahead": (lambda q, k: k < q + 3, (None, 2)),
    "additive": (lambda q, k: torch.where((k <= q) & (q - k < 5), 0.0, -torch.inf), (4, 0)),
    "chunks": (lambda q, k: (k <= q) & (k // 4 == q // 4), None),
    "a gap": (lambda q, k: (k <= q) & (q - k != 2), None),
    "a first key that all see": (lambda q, k: (k <= q) & ((k > q - 4) | (k == 0)), None),
    "a penalty": (lambda q, k: torch.where((k <= q) & (q - k < 5), 0.0, -9.0), None),
}


def calls(s):
    return [nodes.arguments(node) for node in s.select("fxsurgery.structured_attention")]


@pytest.mark.parametrize("name", BANDS)
def test_a_band_is_proved_for_every_length(name):
    mask, band = BANDS[name]

    def attend(x):
        at = torch.arange(x.shape[2])
        return F.scaled_dot_product_attention(x, x, x, mask(at[:, None], at))

    s = fxs.Surgery(attend, torch.randn(1, 2, 3, 8), dynamic_shapes=({2: Dim.DYNAMIC},))
    s.apply(passes.simplify_attention)
    found = [(each["behind"], each["ahead"], each["mask"]) for each in calls(s)]
    assert found == ([(*band, None)] if band else [])
    x = torch.randn(1, 2, 19, 8)
    assert_same(s.module()(x), attend(x))


@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("gemma2", {"attn_logit_softcapping": 0.5, "attn_implementation": "eager"}),
        ("gpt_oss", {"num_local_experts": 4, "num_experts_per_tok": 2}),
    ],
)
def test_caps_and_sinks(family, options):
    sizes = {"hidden_size": 64, "intermediate_size": 32, "num_hidden_layers": 2, "head_dim": 16}
    heads = {"num_attention_heads": 4, "num_key_value_heads": 2, "sliding_window": WINDOW}
    model, ids = small(family, **sizes, **heads, **options), prompts(2, 15)["input_ids"]
    s = fxs.Surgery(model, (ids,))
    s.apply(passes.fuse_sdpa)
    s.apply(passes.simplify_attention)
    found = [(each["behind"], each["ahead"], each["mask"], each["cap"]) for each in calls(s)]
    cap = options.get("attn_logit_softcapping")
    assert found == [(WINDOW - 1, 0, None, cap), (None, 0, None, cap)]
    assert all(each["key"].meta["val"].shape[1] == 2 for each in calls(s))
    s.verify().raise_if_failed(strict=True)
    assert_same(s.module()(ids).logits, model(ids).logits, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("has_sinks", [False, True])
def test_a_cap_and_sinks_for_every_length(has_sinks):
    def attend(x, sinks):
        scores = (x @ x.mT).tanh() * 3
        if not has_sinks:
            return scores.softmax(-1) @ x
        scores = torch.cat([scores, sinks.reshape(1, 2, 1, 1).expand(1, 2, x.shape[2], 1)], -1)
        return scores.softmax(-1)[..., :-1] @ x

    x, sinks = torch.randn(1, 2, 19, 8), torch.randn(2)
    s = fxs.Surgery(attend, (x[:, :, :5], sinks), dynamic_shapes=({2: Dim.DYNAMIC}, None))
    s.apply(passes.fuse_sdpa)
    assert [each["sinks"] is not None for each in calls(s)] == [has_sinks]
    assert_same(s.module()(x, sinks), attend(x, sinks), rtol=1e-4, atol=1e-5)


def test_a_cap_with_a_mask_that_may_hide_all_is_refused():
    def attend(x, hidden):
        return ((x @ x.mT).tanh() * 3).masked_fill(hidden, -torch.inf).softmax(-1) @ x

    s = fxs.Surgery(attend, (torch.randn(1, 2, 5, 8), torch.eye(5) > 0))
    found = s.find(passes.fuse_sdpa)
    assert not found and any("may see no key" in each.reason for each in found.refusals)


def test_padding_stays_one_row_for_each_text():
    model, given = small("llama", num_hidden_layers=1), prompts(2, 9, padding=(3,))
    s = fxs.Surgery(model, (), given)
    s.apply(passes.replace_with_triton(only="attention"))
    s.apply(passes.simplify_attention)
    ((mask, ahead),) = [(each["mask"], each["ahead"]) for each in calls(s)]
    assert (mask.meta["val"].shape, ahead) == ((2, 1, 1, 9), 0)
    s.verify().raise_if_failed(strict=True)
