import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.export import Dim

import fxsurgery as fxs
from fxsurgery import demo
from fxsurgery.ir import nodes
from tests.support import assert_same, case_surgery, count, reloaded, spell_swiglu, use_rms_norm

aten = torch.ops.aten
X = torch.randn(4, 6)
ROWS = ({0: Dim("rows", max=64)},)


def for_sin(replacement):
    return fxs.rule(pattern=lambda x: x.sin())(replacement)


@pytest.mark.parametrize(
    ("replacement", "reason"),
    [
        (lambda x: x.sin()[:, :1], "returns f32[rows, 1], but sin is f32[rows, 6]"),
        (lambda x: x.sin().half(), "returns f16"),
        (lambda x: (x, x), "returns 2 values where 1"),
        (lambda x: None, "returns None"),
        (lambda x: x, "alias of an input"),
        (lambda x: x.sin_(), "changes its input x in place"),
        (lambda x: x.sin().view(int(x.shape[0]), 6), "size is dynamic"),
        (lambda x: x.sin() if x.shape[0] < 9 else x.cos(), "only while rows < 9"),
        (lambda x: x.sin() + x.nonzero().sum() * 0, "depends on data"),
        (lambda x: fxs.precomputed(x.sin()), "not a constant"),
        (lambda x: fxs.refuse("not today"), "not today"),
        (lambda x: torch._assert_async(x.sum() > 0) or x.sin(), "calls _assert_async"),
        (lambda x: x @ x, "test_replacing.py"),
    ],
)
def test_an_unfit_replacement_is_refused_and_leaves_no_trace(replacement, reason):
    s = fxs.Surgery(lambda x: x.sin(), (X,), dynamic_shapes=ROWS)
    found = s.find(for_sin(replacement))
    assert not found
    assert reason in found.refusals[0].reason
    other = torch.randn(11, 6)
    assert_same(reloaded(s)(other), other.sin())


def _added_in_place(x, held):
    held += 1
    return x + held


@pytest.mark.parametrize("write", [lambda x, held: x + held.mul_(2), _added_in_place])
def test_a_replacement_cannot_write_to_a_tensor_that_it_closes_over(write):
    held = torch.ones(6)
    found = fxs.Surgery(lambda x: x.sin(), (X,)).find(for_sin(lambda x: write(x, held)))
    assert not found
    assert "outside the graph" in found.refusals[0].reason
    assert torch.equal(held, torch.ones(6))


def test_autocast_around_a_step_does_not_reach_into_it():
    @fxs.rule(pattern=lambda x, a, b: F.linear(F.linear(x, a), b))
    def folded(x, a, b):
        return F.linear(x, fxs.precomputed(b @ a))

    model = nn.Sequential(nn.Linear(6, 6, bias=False), nn.Linear(6, 6, bias=False)).eval()
    s = fxs.Surgery(model, (X,))
    with torch.autocast("cpu", torch.bfloat16):
        assert len(s.apply(folded).matches) == 1
    assert_same(s.module()(X), model(X))


def test_a_replacement_that_fails_everywhere_warns():
    s = fxs.Surgery(lambda x: x.sin(), (X,))
    with pytest.warns(fxs.SurgeryWarning, match="AttributeError"):
        step = s.apply(for_sin(lambda x: x.sine()))
    assert isinstance(step.refusals[0].error, AttributeError)


def _through_a_view(x):
    out = torch.empty_like(x)
    out[:, :3] = x[:, :3].sin()
    out[:, 3:].copy_(x[:, 3:].sin())
    return out


def _without_grad(x):
    with torch.no_grad():
        return x.sin()


SHIFT = torch.arange(6.0)


@pytest.mark.parametrize(
    "replacement",
    [
        lambda x: x.clone().sin_(),
        _through_a_view,
        _without_grad,
        lambda x: (x + SHIFT - torch.tensor([0.0, 1, 2, 3, 4, 5])).sin(),
        lambda x: (x * torch.tensor(1.0)).sin(),
        lambda x: x.reshape(x.shape[0] * 2, 3).sin().reshape(x.shape),
        lambda x: x.mT.contiguous().sin().mT,
        lambda x: torch.cond(x.sum() > 0, lambda y: y.sin(), lambda y: -(-y).sin(), (x,)),
    ],
)
def test_replacements_become_functional_graphs_that_save(replacement):
    def model(x):
        return x.sin().view(-1).cumsum(0)

    s = fxs.Surgery(model, (X,), dynamic_shapes=ROWS)
    step = s.apply(for_sin(replacement))
    assert len(step.matches) == 1, step
    assert not any(map(nodes.writes, s.program.nodes.values()))
    other = torch.randn(11, 6)
    assert_same(reloaded(s)(other), model(other))


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize(("shape", "copies"), [((-1, 8), 1), ((64,), 1), ((2, 32), 0)])
def test_a_view_across_a_gap_beside_an_axis_of_size_one_gets_a_copy(shape, copies, mode):
    def model(x):
        return x.sin().view(shape).cos()

    @fxs.rule(pattern=lambda x: x.sin())
    def with_gaps(x):
        return torch.cat([x, x], -2).sin()[:, :, :4]

    s = fxs.Surgery(model, x := torch.randn(2, 1, 4, 8))
    with mode():
        assert s.apply(with_gaps).matches
    assert len(s.select("clone")) == copies and torch.equal(s.module()(x), model(x))


def test_such_a_view_in_a_replacement_is_refused():
    @fxs.rule(pattern=lambda x: x.sin())
    def flat(x):
        return torch.cat([x, x], -2)[:, :, :4].view(-1, 8).sin().view(x.shape)

    step = fxs.Surgery(torch.sin, torch.randn(2, 1, 4, 8)).apply(flat)
    assert not step.matches and "strides do not allow" in step.refusals[0].reason


def test_new_strides_are_carried_on_and_restored_where_they_matter():
    def model(x):
        y = x.sin().exp()
        return y.as_strided((3, 3), (6, 2)), y

    s = fxs.Surgery(model, (X,))
    s.apply(for_sin(lambda x: x.mT.contiguous().sin().mT))
    assert s.program.node("exp").meta["val"].stride() == (1, 4)
    assert_same(s.module()(X), model(X), check_stride=True)


def test_one_node_for_two_parameters():
    s = fxs.Surgery(lambda x, y: (x - x, x - y), (X, X))
    s.apply(fxs.rule(pattern=lambda a, b: a - b)(lambda a, b: -b + a))
    assert_same(s.module()(X, 3 * X), (0 * X, -2 * X))


def test_a_chain_of_removed_nodes_never_aliases_the_input():
    s = fxs.Surgery(lambda x: x * 1 * 1 * 1, (X,))
    step = s.apply(fxs.rule(pattern=lambda x: x * 1)(lambda x: x))
    assert (len(step.matches), count(s, "mul")) == (2, 1)
    assert s.module()(X).data_ptr() != X.data_ptr()


def test_new_nodes_keep_the_module_and_the_source_line():
    s = fxs.Surgery(*demo.tiny_llama(1))
    site = s.apply(use_rms_norm).sites[0]
    (new,) = site.after.nodes
    assert nodes.module_path(new) == site.module == "layers.0.input_layernorm"
    assert "self.weight * (h * torch.rsqrt" in nodes.source_line(new).text
    assert new.meta["val"].dtype == torch.bfloat16


def test_both_sides_of_a_site_can_be_run():
    (site,) = case_surgery("swiglu_operands_swapped").apply(spell_swiglu).sites
    expected = (F.silu(X) * (X + 1),)
    for side in (site.before.extract(), site.after.extract(), site.match.replacement):
        assert_same(side(X, X + 1), expected)


def test_rules_reach_into_cond():
    s = case_surgery("cond_branches")
    (match,) = s.apply(spell_swiglu).matches
    assert match.graph == "true_graph_0"
    assert count(s, "silu") == 0
    x = torch.rand(3, 4, 16)
    assert_same(reloaded(s)(x, x), F.silu(x) * x)


def test_a_no_grad_block_stays_detached():
    s = case_surgery("no_grad_block")
    assert len(s.apply(spell_swiglu).matches) == 1
    module = s.module()
    module(torch.randn(4, 16)).sum().backward()
    assert_same(module.linear.bias.grad, torch.full((16,), 4.0))


def test_autocast_regions_are_refused():
    def model(x):
        with torch.autocast("cpu", torch.bfloat16):
            return F.silu(x) * x

    s = fxs.Surgery(model, (X,))
    assert "autocast" in s.find(spell_swiglu).refusals[0].reason
    with pytest.raises(fxs.RewriteError, match="autocast"):
        s.insert_after("silu", lambda x: x @ torch.eye(6))
    assert not fxs.adapters.fx_pass(spell_swiglu)(s.exported().graph_module).modified


@fxs.rule(root=aten.linear)
def transposed_weight(at):
    return at.replace(lambda x, w: x @ fxs.precomputed(w.T), at.args["input"], at.args["weight"])


def test_rewriting_one_use_of_a_tied_weight_leaves_the_other():
    s = case_surgery("tied_weights")
    inputs, before = s.program.example_inputs[0], s.module()
    assert len(s.apply(transposed_weight).matches) == 1
    assert_same(reloaded(s)(*inputs), before(*inputs))


def test_new_weights_on_the_meta_device_are_meta():
    with torch.device("meta"):
        s = fxs.Surgery(nn.Linear(6, 5, bias=False).eval(), (torch.empty(4, 6),))
    s.apply(transposed_weight)
    (weight,) = s.program.weights.values()
    assert weight.is_meta
    assert weight.shape == (6, 5)


def test_a_root_rule_may_replace_a_call_with_several_results():
    @fxs.rule(root=aten.var_mean)
    def apart(at):
        return at.replace(lambda x: (x.var(1), x.mean(1)), at.args["self"])

    s = fxs.Surgery(lambda x: torch.var_mean(x, 1), (X,))
    s.apply(apart)
    assert count(s, "var_mean") == count(s, "getitem") == 0
    assert_same(reloaded(s)(X), torch.var_mean(X, 1))


@pytest.mark.parametrize("asks", [lambda n: n <= 8, lambda n: int(n) == 4])
def test_a_root_rule_cannot_narrow_a_dynamic_size(asks):
    @fxs.rule(root=aten.sin)
    def for_few_rows(at):
        few = asks(at.value(at.node).shape[0])
        return at.replace(torch.cos, at.args["self"]) if few else None

    s = fxs.Surgery(lambda x: x.sin(), (X,), dynamic_shapes=ROWS)
    assert "rows" in s.apply(for_few_rows).refusals[0].reason
    assert not s.find(for_sin(lambda x: x.sin() if asks(x.shape[0]) else x.cos()))
    other = torch.randn(11, 6)
    assert_same(reloaded(s)(other), other.sin())


def test_a_root_is_named_by_its_family_or_by_itself():
    s = fxs.Surgery(lambda x: x.view(24).sin().reshape(2, 12), (X,))
    for root, expected in [("reshape", ["view", "reshape"]), ("view", ["view"])]:
        found = s.find(fxs.rule(root=root)(lambda at: fxs.refuse("seen")))
        assert [refusal.root.name for refusal in found.refusals] == expected


def test_a_root_rule_that_raises_changes_nothing():
    s = fxs.Surgery(lambda x: x.sin(), (X,))
    with pytest.raises(fxs.RuleError, match="ZeroDivisionError"):
        s.apply(fxs.rule(root=aten.sin)(lambda at: 1 / 0))
    assert s.steps == ()


def test_a_replacement_may_call_a_custom_op():
    @torch.library.custom_op("replacing_test::sine", mutates_args=())
    def sine(x: torch.Tensor) -> torch.Tensor:
        return x.sin()

    sine.register_fake(torch.empty_like)
    s = fxs.Surgery(lambda x: x.sin() + 1, (X,))
    s.apply(for_sin(lambda x: sine(x)))
    assert count(s, "replacing_test.sine") == 1
    assert_same(reloaded(s)(X), X.sin() + 1)


def test_a_shared_random_value_is_never_drawn_twice():
    def noisy(a):
        return a * torch.rand_like(a)

    def model(x):
        noise = torch.rand_like(x)
        return x * noise, noise

    again = fxs.rule(pattern=noisy, exclusive=False)(noisy)
    assert "drawn twice" in fxs.Surgery(model, (torch.ones(4),)).why_not(again).reason
    assert len(fxs.Surgery(noisy, (torch.ones(4),)).find(again)) == 1
