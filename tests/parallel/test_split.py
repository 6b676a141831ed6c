"""What the pass splits, what it refuses, and that the ranks together compute the model."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import fxsurgery as fxs
from fxsurgery import passes
from fxsurgery.parallel.weights import by_key
from fxsurgery.view.picture.outline import Outline
from fxsurgery.view.picture.scene import Scene
from tests.generation.models import prompts, small
from tests.parallel.models import (
    WIDTH,
    Attention,
    Block,
    collectives_in,
    example,
    run_on_all_ranks,
    share,
    split,
)


def assert_computes(model, s, ranks):
    torch.testing.assert_close(run_on_all_ranks(s, ranks)[0], model(example()))


@pytest.mark.parametrize("spelling", ["gqa", "repeat", "expand"])
@pytest.mark.parametrize(("key_heads", "ranks", "held"), [(6, 3, 2), (2, 6, 1), (1, 2, 1)])
def test_attention_splits_by_heads(spelling, key_heads, ranks, held):
    s = split(model := Attention(12, key_heads, spelling), ranks)
    assert collectives_in(s.program) == ["all_reduce"] and not s.steps[0].refusals
    weights = by_key(s.entries)
    assert weights["qkv.bias"].shape == (4 * (12 // ranks + 2 * held),)
    assert weights["out.weight"].shape == (WIDTH, 48 // ranks)
    assert weights["slopes"].shape == (12 // ranks, 1, 1)
    assert_computes(model, s, ranks)


@pytest.mark.parametrize(
    ("model", "reason"),
    [
        (lambda: Attention(9, 3, "gqa"), "9 heads or groups of 4 do not divide among 2 ranks"),
        (lambda: Attention(6, 3, "gqa"), "3 heads or groups of 2 do not divide"),
        (lambda: Attention(6, 3, "repeat"), "3 heads or groups of 2 do not divide"),
        (lambda: Attention(6, 3, "expand"), "3 heads or groups of 2 do not divide"),
        (lambda: Block(hidden=47), "47 input features do not divide among 2 ranks"),
        (lambda: Block(lambda h: h.softmax(-1)), "(softmax) works across axis 2"),
        (lambda: Block(lambda h: h.cumsum(2)), "(cumsum) works across axis 2"),
        (lambda: Block(lambda h: h.roll(1, -1)), "(roll) works across axis 2"),
        (lambda: Block(lambda h: h / h.sum(-1, True)), "(sum) in the model needs all of linear"),
        (lambda: Block(lambda h: torch.fft.fft(h).real), "it is not known how"),
    ],
)
def test_what_does_not_split_stays_replicated_with_a_reason(model, reason):
    model = nn.Sequential(model(), nn.LayerNorm(WIDTH), Block())
    s = split(model)
    assert collectives_in(s.program) == ["all_reduce"]
    refusals = s.steps[0].refusals
    assert len(refusals) == 2 and all(each.module.startswith("0.") for each in refusals)
    assert all(reason.replace("the model", "0") in each.reason for each in refusals)
    weights = by_key(s.entries)
    assert all(weights[f"0.{key}"] is each for key, each in model[0].named_parameters())
    assert_computes(model, s, 2)


@pytest.mark.parametrize(
    ("between", "features"),
    [
        (lambda h: F.silu(h.chunk(2, -1)[0]) * h.chunk(2, -1)[1], 24),
        (lambda h: h[..., ::2].sigmoid() * h[..., 1::2], 24),
        (lambda h: h.view(2, 5, 2, 24).tanh().amax(2), 24),
        (lambda h: h.view(2, 5, 2, 24).tanh().mT.flatten(2), 48),
        (lambda h: h.view(2, 5, 2, 1, 24).softmax(-1).squeeze().flatten(2), 48),
        (lambda h: h.view(2, 5, 4, 12).sort(-1).values.cumsum(1).flatten(2), 48),
        (lambda h: h.relu() * torch.arange(48), 48),
        (lambda h: h[..., 8:40].relu(), 32),
    ],
)
def test_a_rank_holds_the_columns_that_its_rows_need(between, features):
    s = split(model := Block(between, features=features))
    assert collectives_in(s.program) == ["all_reduce"]
    assert len(by_key(s.entries)["up.weight"]) == (16 if features == 32 else 24)
    assert_computes(model, s, 2)


class Parallel(nn.Module):
    def __init__(self, combine):
        super().__init__()
        self.combine = combine
        layers = [[nn.Linear(WIDTH, 8), nn.GELU(), nn.Linear(8, WIDTH, False)] for _ in range(2)]
        self.a, self.b = (nn.Sequential(*each) for each in layers)

    def forward(self, x):
        return self.combine(self.a(x), self.b(x), x)


@pytest.mark.parametrize(
    ("combine", "count"),
    [
        (lambda a, b, x: x + (a * x.sigmoid() - b), 1),
        (lambda a, b, x: a * b, 2),
        (lambda a, b, x: (a + 1) + b, 2),
        (lambda a, b, x: (x / a).sum(1) + b.masked_fill(x > 0, 1.0).sum(1), 2),
        (lambda a, b, x: (a + b) * a, 2),
    ],
)
def test_a_sum_over_ranks_waits_only_for_what_is_linear(combine, count):
    s = split(model := Parallel(combine))
    assert collectives_in(s.program) == ["all_reduce"] * count
    torch.testing.assert_close(run_on_all_ranks(s, 2)[0], model(example()), rtol=1e-4, atol=1e-4)


def test_experts_are_summed_once_for_each_token_and_a_tied_head_is_a_view():
    model = small("qwen3_moe", num_hidden_layers=1, tie_word_embeddings=True)
    s = fxs.Surgery(model, (), given := prompts(2, 6))
    s.apply(passes.tensor_parallel(ranks=4))
    assert collectives_in(s.program) == ["all_reduce", "all_reduce", "all_gather_into_tensor"]
    assert not s.steps[0].refusals
    torch.testing.assert_close(run_on_all_ranks(s, 4)[0], model(**given).logits)

    cost, layer = s.summary().rank, model.model.layers[0]
    # A ring sends 2 * 3/4 of the 64 floats of a sum, and 3 times a rank's 24 logits.
    assert (cost.sent_bytes, cost.per) == (4 * (2 * 96 + 3 * 24), "token")
    quartered = [layer.self_attn.q_proj, layer.self_attn.o_proj, layer.mlp.experts]
    saved = sum(p.nbytes * 3 // 4 for module in quartered for p in module.parameters())
    saved += layer.self_attn.k_proj.weight.nbytes  # Half of it, and half of the values'.
    whole = sum(each.nbytes for each in (*model.parameters(), *model.buffers()))
    assert cost.weight_bytes == whole - saved
    assert str(cost) in repr(s.summary())

    outline = Outline.of(s.program)
    rows = [
        r for box in Scene(outline, outline.groups).boxes.values() for r in (box.title, *box.rows)
    ]
    assert {"weight f32[16, 64] · Shard(0) ×2", "weight f32[64, 16] · Shard(1)"} <= set(rows)
    assert rows.count("all_reduce") == 2 and "wait_tensor" not in rows
    assert s.apply(passes.fuse_experts).matches


def test_it_is_a_step_like_any_other(tmp_path):
    model, action = nn.Sequential(Attention(4, 2), Block()), passes.tensor_parallel(ranks=2)
    s = fxs.Surgery(model.eval(), (example(),))
    assert [match.module for match in s.find(action)] == ["0", "1"]
    assert "matches" in s.why_not(action, at="gelu").reason
    step = s.apply(action)
    assert step.code == "s.apply(passes.tensor_parallel(ranks=2))"
    assert "parallel already" in s.why_not(action).reason
    s.recipe.save(tmp_path / "recipe.json")
    other = fxs.Surgery(s.original)
    other.replay(tmp_path / "recipe.json")
    assert list(other.program.nodes) == list(s.program.nodes)
    s.undo()
    torch.testing.assert_close(s.module()(example()), model(example()))
    second = by_key(share(s.entries, 1, 2).entries)["1.down.weight"]
    assert torch.equal(second, model[1].down.weight[:, WIDTH:])
    assert second.untyped_storage().nbytes() == second.nbytes


def test_no_pass_changes_the_collectives():
    s = split(nn.Sequential(Attention(4, 2, "expand"), nn.LayerNorm(WIDTH), Block()))
    for action in passes.BUILTIN.values():
        s.apply(action)
        assert collectives_in(s.program) == ["all_reduce"] * 2, action
    assert sum(step.changed for step in s.steps) > 3


def test_bad_requests_name_the_way_out():
    s, action = fxs.Surgery(Block().eval(), (example(),)), passes.tensor_parallel(ranks=2)
    for ranks in (0, 2.0, True, "2"):
        with pytest.raises(fxs.RuleError, match="number of processes"):
            passes.tensor_parallel(ranks=ranks)
    assert "ranks=2" in s.apply(passes.tensor_parallel).refusals[0].reason
    for given, options in (([action, passes.cleanup], {}), (action, {"within": "up"})):
        with pytest.raises(fxs.SurgeryError, match="on its own"):
            s.apply(given, **options)
    s.apply(action)
    with pytest.raises(fxs.SurgeryError, match="torchrun --nproc-per-node 2"):
        s.module()
    assert "without its communication" in s.profile(device="cpu").summary
    assert (
        "random numbers" in split(Block(lambda h: h + torch.rand(48))).steps[0].refusals[0].reason
    )
