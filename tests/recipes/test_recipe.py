"""Recording and replaying."""

import dataclasses
import functools
import math
import operator
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F

import fxsurgery as fxs
from fxsurgery import Recipe, RecipeError, demo, passes
from fxsurgery.recipes.values import decode, encode
from tests.support import assert_same, count, spell_swiglu, use_rms_norm

FORMAT_1 = Path(__file__).parent.parent / "fixtures" / "recipe-v1.json"
aten = torch.ops.aten


@functools.cache
def _captured(layers):
    return fxs.Surgery(*demo.tiny_llama(layers, torch.float32)).program


def llama(layers):
    return fxs.Surgery(_captured(layers))


def through_json(s):
    return Recipe.from_json(s.recipe.to_json())


def one(s, op, module, index=0):
    return list(s.select(op, module=module))[index]


def assert_same_program(replayed, s):
    assert str(replayed.program.graph) == str(s.program.graph)
    assert [step.code for step in replayed.steps] == [step.code for step in s.steps]
    assert replayed.recipe == s.recipe


def halve(x):
    return x * 0.5


def silu_to_relu(graph_module):
    for node in graph_module.graph.find_nodes(op="call_function", target=aten.silu.default):
        node.target = aten.relu.default


def every_kind_of_step(s):
    s.apply(use_rms_norm, within="layers.*.input_layernorm")
    s.apply(passes.fuse_rope, at=s.find(passes.fuse_rope, within="layers.1")[1])
    s.apply([passes.fuse_rms_norm, passes.replace_with_triton(only=["attention"])])
    s.insert_after(one(s, "linear", "layers.0.mlp.down_proj"), halve, accuracy="lossy")
    s.replace(one(s, "silu", "layers.0.mlp"), F.gelu, accuracy="lossy")
    s.bypass(one(s, "linear", "layers.1.self_attn.o_proj"), accuracy="lossy")
    s.set_argument(one(s, "fxsurgery.rms_norm", "layers.0.input_layernorm"), "eps", 1e-3)
    s.apply(silu_to_relu, accuracy="lossy")
    s.apply(passes.quantize_fp8(skip=("lm_head",)))
    s.expose(one(s, "embedding", "embed_tokens"), "embedded")
    return s


OWN = [use_rms_norm, halve, F.gelu, silu_to_relu]


def test_every_kind_of_step_replays(tmp_path):
    s, again = every_kind_of_step(llama(2)), llama(2)
    assert s.recipe.needs == ("use_rms_norm", "halve", "gelu", "silu_to_relu")
    assert again.replay(s.recipe.save(tmp_path / "r.json"), rules=OWN) == again.steps
    assert_same_program(again, s)
    (ids,), _ = s.original.example_inputs
    assert_same(again.module()(ids), s.module()(ids), rtol=0, atol=0)


def test_a_recipe_of_format_1_replays_on_a_deeper_model():
    s = llama(3)
    steps = s.replay(FORMAT_1, rules=OWN)
    assert [len(step.sites) for step in steps] == [3, 1, 10, 1, 1, 1, 1, 2, 20, 0]
    assert [step.sites[0].module for step in (steps[1], *steps[3:7])] == [
        "layers.1.self_attn",
        "layers.0.mlp.down_proj",
        "layers.0.mlp",
        "layers.1.self_attn.o_proj",
        "layers.0.input_layernorm",
    ]
    assert steps[1].sites[0].root is steps[1].before.node(
        llama(3).find(passes.fuse_rope)[3].root.name
    )
    assert (count(s, "linear"), s.program.exposed) == (1, ("embedded",))


def test_a_replay_is_added_to_the_history_and_can_be_undone():
    s = llama(1)
    s.apply(passes.fuse_rope)
    s.replay(Recipe([{"pass": "merge_linears"}, {"own": "spell_swiglu"}]), rules=spell_swiglu)
    assert [step.name for step in s.steps] == ["fuse_rope", "merge_linears", "spell_swiglu"]
    assert s.rules == {"spell_swiglu": spell_swiglu}
    s.undo()
    assert repr(s.recipe) == "<Recipe of 2 steps: fuse_rope, merge_linears>"


def test_steps_that_optimize_made_replay():
    s = fxs.Surgery(lambda x: F.silu(x) * x.sin(), (torch.ones(2, 8),))
    again = fxs.Surgery(s.program)
    # Which steps are kept depends on the clock; those that were tried do not.
    first = s.optimize(device="cpu").decisions[0].steps
    s.jump(0)
    s._extend(first)
    again.replay(through_json(s))
    assert first and first[0].matches
    assert_same_program(again, s)


@pytest.mark.parametrize("name", passes.BUILTIN)
def test_each_built_in_pass_is_recorded_whole(name):
    action = passes.BUILTIN[name]
    s, again = (fxs.Surgery(lambda x: x.sin(), (torch.ones(2),)) for _ in range(2))
    s.apply(action)
    (entry,) = s.recipe.steps
    assert entry["rules"] == [rule.name for rule in action.rules]
    assert entry.get("options", {}).keys() == action.options.keys()
    assert s.recipe.needs == ()
    again.replay(through_json(s))
    assert_same_program(again, s)


# Recipes of format 1 name these rules and options. A release may add to them, and drop none.
RECORDED_NAMES = {
    "cleanup": ("drop_dead_code fold_constant drop_no_op reuse_common_subexpression", "fold_limit"),
    "decompose_sdpa": ("sdpa_to_primitives", ""),
    "fuse_sdpa": ("attention_to_sdpa", ""),
    "simplify_attention": ("flags_for_mask_and_heads", ""),
    "replace_with_triton": ("attention rms_norm layer_norm gated", "only"),
    "fuse_rms_norm": ("add_rms_norm rms_norm", ""),
    "fuse_rope": ("rope", ""),
    "merge_linears": ("merge_siblings", ""),
    "quantize_fp8": ("linear_to_fp8", "skip amax"),
    "fuse_quant": (
        "gated_quantize add_rms_norm_quantize rms_norm_quantize silu_and_mul_quant",
        "serving_ops",
    ),
    "fuse_epilogue": ("linear_epilogue end_of_epilogue", "backend"),
}


@pytest.mark.parametrize("name", RECORDED_NAMES)
def test_the_names_that_recipes_hold_still_exist(name):
    rules, options = (set(names.split()) for names in RECORDED_NAMES[name])
    assert rules <= {rule.name for rule in passes.BUILTIN[name].rules}
    assert options <= passes.BUILTIN[name].options.keys()


def test_a_tagged_value_may_carry_a_comment():
    assert decode({"$float": "-inf", "comment": "masked"}, None, {}) == -math.inf


def test_a_rule_that_a_pass_gained_since_is_left_out():
    s = llama(1)
    s.apply(passes.replace_with_triton(only=None))
    before, gated = s.recipe, count(s, "fxsurgery.gated")
    kernel = fxs.triton_kernel(aten.silu, name="recorded_silu")(lambda x: x)
    try:
        assert s.recipe == before
        again = llama(1)
        again.replay(before)
        assert count(again, "fxsurgery.gated") == gated == 1
        assert again.recipe == before
        with_kernel = llama(1)
        with_kernel.apply(passes.replace_with_triton)
        assert count(with_kernel, "fxsurgery.gated") == 0
    finally:
        kernel.remove()
    with pytest.raises(RecipeError, match=r"recorded with the rule .*register it first"):
        llama(1).replay(with_kernel.recipe)


def test_a_default_that_changed_since_is_not_used():
    @fxs.make_pass
    def scale_silu(by=2.0, axes=(0, 1)):
        assert isinstance(axes, tuple)
        return [fxs.rule(pattern=lambda x: F.silu(x), name="scaled")(lambda x: x * by)]

    s, again = llama(1), llama(1)
    s.apply(scale_silu)
    again.replay(through_json(s), rules=[scale_silu(by=3.0)])
    assert_same_program(again, s)


def test_a_pass_of_ones_own_may_have_a_built_in_name():
    own = dataclasses.replace(passes.cleanup, build=lambda: [spell_swiglu], options={})
    s = llama(1)
    s.apply(own)
    with pytest.raises(RecipeError, match="needs cleanup"):
        llama(1).replay(s.recipe)


def test_namesakes_get_names_of_their_own():
    s, again = llama(1), llama(1)
    first, second = (lambda x: x + 1), (lambda x: x * 2)
    for function in (first, second, first):
        s.insert_after("embedding", function)
    for _ in range(2):
        s.apply(use_rms_norm)
    assert s.recipe.needs == ("lambda", "lambda_2", "use_rms_norm")
    with pytest.raises(RecipeError, match="Two of rules= are called lambda"):
        again.replay(s.recipe, rules=[first, second, use_rms_norm])
    again.replay(s.recipe, rules={"lambda": first, "lambda_2": second, **s.rules})
    assert_same_program(again, s)


def test_a_chosen_site_that_loses_an_overlap_replays():
    s, again = llama(2), llama(2)
    plain = passes.fuse_rms_norm.rules[1]
    s.apply(passes.fuse_rms_norm, at=s.find(plain, within="layers.1.input_layernorm"))
    assert s.recipe.steps[0]["at"] == [{"rule": "rms_norm", "module": "layers.1.input_layernorm"}]
    again.replay(s.recipe)
    assert (count(again, "fxsurgery.rms_norm"), count(again, "fxsurgery.add_rms_norm")) == (1, 0)


def test_a_match_inside_a_larger_one_of_its_rule_replays():
    s, again = llama(1), llama(1)
    s.apply(passes.fuse_rms_norm, at=one(s, "mul", "layers.0.input_layernorm"))
    assert s.recipe.steps[0]["at"][0]["inner"] is True
    again.replay(through_json(s))
    assert_same_program(again, s)


def test_inputs_weights_and_nested_graphs_can_be_named():
    class Branching(torch.nn.Linear):
        def forward(self, x):
            return torch.cond(x.sum() > 0, torch.sin, torch.cos, (super().forward(x),))

    s = fxs.Surgery(Branching(2, 2).eval(), (torch.ones(2),))
    again = fxs.Surgery(s.program)
    for node in ("x", "p_weight", "cos"):
        s.insert_after(node, halve)
    assert [entry["node"] for entry in s.recipe.steps] == [
        {"input": "x"},
        {"input": "weight"},
        {"op": "cos", "module": ""},
    ]
    again.replay(through_json(s), rules=[halve])
    assert_same_program(again, s)


@pytest.mark.parametrize(
    "value",
    [
        [None, True, 3, -0.0, 0.1, "é\n", math.inf, -math.inf, math.nan],
        ((1, 2), [3], {"a": (), "$b": 1}, {"$tuple": [1]}, {}),
        [{"$given": [1]}, {"$given": "text", "comment": 1}],
        [torch.float8_e4m3fn, torch.channels_last, torch.strided, torch.device("cuda:1")],
        [aten.add, aten.add.Tensor],
        [{1: 2}, torch.ones(2), halve],
    ],
    ids=["scalars", "containers", "like tags", "constants", "operators", "handed in"],
)
def test_values_come_back_as_they_were(value):
    given = {}

    def hand_in(thing):
        given[str(len(given))] = thing
        return str(len(given) - 1)

    recipe = Recipe([{"own": "p", "options": {"value": encode(value, None, hand_in)}}])
    (entry,) = Recipe.from_json(recipe.to_json()).steps
    assert repr(decode(entry["options"]["value"], None, given)) == repr(value)
    assert recipe.needs == ("p", *given)
    assert len(given) == (3 if value[-1] is halve else 0)


def test_a_tensor_or_a_node_as_an_argument_replays():
    s = fxs.Surgery(lambda x: x.sin() + x.cos() * 2, (torch.ones(2),))
    again, tensor = fxs.Surgery(s.program), torch.tensor([3.0, 4.0])
    s.set_argument("mul", "other", tensor)
    s.set_argument("add", "self", s.program.node("cos"))
    again.replay(through_json(s), rules={"Tensor": tensor})
    x = torch.randn(2)
    assert_same(again.module()(x), x.cos() * (1 + tensor))


ROPE = {"rule": "rope", "module": "layers.0.self_attn"}
SILU = {"op": "silu", "module": "layers.0.mlp"}


def at(**site):
    return {"pass": "fuse_rope", "at": [{**ROPE, "index": 0, "of": 2, **site}]}


def setting(value):
    return {"edit": "set_argument", "node": SILU, "name": "self", "value": value}


@pytest.mark.parametrize(
    ("entry", "message"),
    [
        (at(module="layers.5.self_attn"), "No module .*Did you mean 'layers.0.self_attn'"),
        (at(of=3), "expects 3 matches of rope in layers.0.self_attn, and this model has 2"),
        ({"pass": "fuse_rope", "at": [ROPE]}, "expects 1 match of rope .* has 2"),
        (at(module="layers.0.mlp"), r"in layers.0.mlp, and this model has 0 \(.+\)"),
        (at(rule="ropes"), "no rule 'ropes'. It has: rope"),
        ({"pass": "fuse_rope", "within": "model.layers.0"}, "No module"),
        ({"pass": "fuse_rope", "rules": ["rope", "rope"]}, "recorded with the rule 'rope'"),
        ({"pass": "fuse_rope", "rules": []}, '"rules" is empty'),
        ({"pass": "cleanup", "options": {"fold_limit": "1"}}, "fold_limit"),
        ({"pass": "quantize_fp8", "options": {"skip": ["head"]}}, "Did you mean 'lm_head'"),
        ({"edit": "bypass", "node": {**SILU, "op": "gelu"}}, "expects 1 gelu node .* has 0"),
        ({"edit": "bypass", "node": {"input": "lm_head.bias"}}, "Did you mean 'lm_head.weight'"),
        ({"own": "halve"}, "halve must be a rule or a pass"),
        ({"own": "use_rms_norm", "options": {"eps": 1}}, "has no option 'eps'"),
        ({"foreign": "use_rms_norm"}, "needs a function"),
        (setting({"$torch": "load"}), "names nothing here"),
        (setting({"$op": "load_library"}), "names nothing here"),
        (setting({"$op": "aten.nothing"}), "names nothing here"),
        (setting({"$device": "gpu"}), "names nothing here"),
        (setting({"$float": "much"}), "names nothing here"),
    ],
)
def test_drift_is_reported_and_nothing_is_lost(entry, message):
    s = llama(1)
    kept = s.apply(passes.decompose_sdpa)
    undone = s.apply(passes.cleanup)
    s.undo()
    with pytest.raises(RecipeError, match=f"^Step 1 .* nothing has changed: .*{message}"):
        s.replay(Recipe([{"own": "use_rms_norm"}, entry]), rules=OWN)
    assert (s.steps, s.undone, s.rules) == ((kept,), (undone,), {})


def test_a_step_that_now_finds_nothing_warns():
    s = llama(1)
    s.apply(passes.fuse_rope)
    with pytest.warns(fxs.SurgeryWarning, match="rewrote 2 sites when it was recorded, and none"):
        (step,) = s.replay(s.recipe)
    assert step.after is step.before


def test_what_is_not_handed_in_is_named_and_never_imported():
    s = llama(1)
    s.find(use_rms_norm)
    recipe = Recipe([{"own": "use_rms_norm"}, {"foreign": "os.getcwd"}])
    with pytest.raises(RecipeError, match=r"needs use_rms_norm, os.getcwd.*'use_rmsnorm'"):
        s.replay(recipe, rules={"use_rmsnorm": use_rms_norm})
    with pytest.raises(RecipeError, match="must list rules"):
        s.replay(recipe, rules="use_rms_norm")
    with pytest.raises(RecipeError, match="is no recipe"):
        s.replay(operator)
