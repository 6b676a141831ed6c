import pytest
import torch
import torch.nn.functional as F

import fxsurgery as fxs
from fxsurgery import ops, passes
from fxsurgery.ir import nodes
from fxsurgery.runtime.lower import lower
from tests.generation.models import prompts
from tests.generation.support import assert_generates_alike, captured

LAYER = ["decode_linear", "append_and_attend", *["decode_linear"] * 3]
OTHERS_FIRST = (
    "merge_linears",
    "fuse_rms_norm",
    "fuse_rope",
    "replace_with_triton",
    "fuse_epilogue",
)


def launches(s):
    """What runs in a step, from the first product to the last."""
    graph = lower(s.entries["decode"], torch.device("cpu")).in_place.graph
    calls = [n for n in graph.nodes if n.op == "call_function" and not nodes.is_metadata_check(n)]
    names = [nodes.op_name(n) for n in calls if nodes.writes(n) or not nodes.aliased_input(n)]
    names = [name.removeprefix("fxsurgery.") for name in names if name != "getitem"]
    places = [place for place, name in enumerate(names) if name == "decode_linear"]
    return names[places[0] : places[-1] + 1]


@pytest.mark.parametrize("family", ["llama", "qwen2", "qwen3", "phi3", "gpt2"])
def test_a_layer_is_five_launches_and_no_weight_is_copied(family):
    model, s = captured(family)
    s.apply(passes.fuse_decode)
    assert launches(s) == [*LAYER, *LAYER, "decode_linear"]
    own = {weight.data_ptr() for weight in model.parameters()}
    matrices = (w for w in s.entries["decode"].constants.values() if w.dim() == 2)
    assert {weight.data_ptr() for weight in matrices} <= own


def test_after_the_other_passes_too():
    model, s = captured("qwen3")
    for name in (*OTHERS_FIRST, "fuse_decode"):
        s.apply(passes.BUILTIN[name])
    assert launches(s) == [*LAYER, *LAYER, "decode_linear"]
    assert_generates_alike(s.module(), model, prompts(2, 5))


def test_it_verifies_at_several_positions_and_replays():
    _, s = captured("gemma3_text")
    s.apply(passes.fuse_decode)
    s.verify().raise_if_failed(strict=True)
    _, again = captured("gemma3_text")
    again.replay(s.recipe)
    assert launches(again) == launches(s)


def test_verify_catches_a_bound_that_holds_only_at_the_examples_position():
    @fxs.rule(root=ops.decode_attention)
    def frozen(at):
        def attend(last, **others):
            return ops.decode_attention(last=last.clamp(max=16), **others)

        return at.replace(attend, **at.args)

    _, s = captured()
    s.apply(passes.simplify_attention, entry="decode")
    s.apply(frozen)
    assert not s.verify(entry="decode").ok


SLOTS, BIAS = torch.arange(12), torch.arange(24.0).view(2, 1, 12)
MASKS = {
    "up to": (lambda at: at >= SLOTS, "last"),
    "below": (lambda at: at > SLOTS, "last"),
    "a window": (lambda at: (at >= SLOTS) & (at - 3 <= SLOTS), "after last"),
    "with holes": (lambda at: (at >= SLOTS) & (SLOTS % 3 > 0), "mask last"),
    "two ends": (lambda at: (at >= SLOTS) & (2 * at > SLOTS), "mask last"),
    "either": (lambda at: (at >= SLOTS) | (SLOTS > 9), None),
    "every other": (lambda at: at >= 2 * SLOTS, None),
    "backwards": (lambda at: SLOTS.flip(0) <= at, None),
    "added": (lambda at: torch.where(at >= SLOTS, 0.0, -torch.inf), "mask last"),
    "added to a bias": (
        lambda at: torch.where((at >= SLOTS) & (at - 3 <= SLOTS), BIAS, -3e38),
        "mask after last",
    ),
    "a bias that hides as well": (
        lambda at: torch.where(at >= SLOTS, BIAS.where(BIAS > 20, -3e38), -3e38),
        "mask last",
    ),
    "a fill that leaves a weight": (lambda at: torch.where(at >= SLOTS, 0.0, -9.0), None),
}


@pytest.mark.parametrize("name", MASKS)
def test_simplify_attention_reads_a_range_of_keys(name):
    mask, operands = MASKS[name]

    def attend(query, keys, at):
        return F.scaled_dot_product_attention(query, keys, keys, mask(at))

    query, keys = torch.randn(2, 2, 1, 8), torch.randn(2, 2, 12, 8)
    s = fxs.Surgery(attend, (query, keys, torch.tensor([3, 7]).view(2, 1, 1, 1)))
    s.apply(passes.simplify_attention)
    found = [nodes.arguments(node) for node in s.select("fxsurgery.decode_attention")]
    assert [" ".join(n for n in ("mask", "after", "last") if each[n]) for each in found] == (
        [operands] if operands else []
    )
    for position in (-5, 0, 6, 40):
        given = (query, keys, torch.tensor([position, 11]).view(2, 1, 1, 1))
        torch.testing.assert_close(s.module()(*given), attend(*given))
    assert s.verify().ok


def test_more_than_16_rows_are_left_alone():
    linear = torch.nn.Linear(8, 8).eval()
    counts = [len(fxs.Surgery(linear, torch.ones(n, 8)).find(passes.fuse_decode)) for n in (16, 17)]
    assert counts == [1, 0]


def test_a_gradient_through_the_cache_write_is_refused():
    _, s = captured()
    s.apply(passes.fuse_decode)
    logits = s.module().decode(torch.ones(2, 1, dtype=torch.int64))
    with pytest.raises(fxs.SurgeryError, match="append_and_attend has no gradient"):
        logits.sum().backward()
