import pytest
import torch
import torch.nn.functional as F
from torch.export import Dim

import fxsurgery as fxs
from fxsurgery import demo
from tests.support import (
    assert_same,
    case_surgery,
    count,
    family_surgery,
    reloaded,
    spell_swiglu,
    use_rms_norm,
)

aten = torch.ops.aten


def same_again(pattern, **options):
    """A rule that replaces a pattern with itself."""
    return fxs.rule(pattern=pattern, **options)(pattern)


def matches(pattern, model, *inputs):
    return len(fxs.Surgery(model, inputs).find(same_again(pattern)))


X = torch.randn(3, 4, 8)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_one_pattern_finds_every_norm_in_any_dtype(dtype):
    s = family_surgery("Llama", dtype)
    (ids,), _ = s.program.example_inputs
    before = s.module()(ids).logits
    assert len(s.apply(use_rms_norm).matches) == 5
    assert (count(s, "rms_norm"), count(s, "rsqrt")) == (5, 0)
    if dtype == torch.float32:
        assert_same(s.module()(ids).logits, before)


@pytest.mark.parametrize(
    ("pattern", "model"),
    [
        (lambda x: x.sin() * x.cos(), lambda x: x.cos() * x.sin()),
        (lambda x: x.sin() + x.cos(), lambda x: torch.add(other=x.sin(), input=x.cos(), alpha=1)),
        (lambda x: x.softmax(-1), lambda x: F.softmax(x, dim=2)),
        (lambda x: x.sum((-1, 0)), lambda x: x.sum((0, 2), keepdim=False)),
        (lambda x: x.sin().cos(), lambda x: F.dropout(x.sin().float(), 0.5, False).cos()),
        (lambda x: x.sin().cos(), lambda x: x.sin()[:].clone().view(3, 4, 8).cos()),
        (lambda x: x.transpose(-1, -2).sin(), lambda x: x.permute(0, 2, 1).sin()),
        (lambda x: x.flatten(1).sin(), lambda x: x.view(3, 32).sin()),
        (lambda x: x.pow(2), lambda x: x**2.0),
        (lambda x: x.pow(2), lambda x: x.square()),
        (lambda x: F.max_pool2d(x, 2), torch.nn.MaxPool2d(2).eval()),
        (lambda x: F.pad(x, (1, 1, 1, 1)), torch.nn.ZeroPad2d(1).eval()),
        (lambda x: x.var(-1, unbiased=False), lambda x: x.var(-1, correction=0)),
        (lambda x: F.interpolate(x, scale_factor=2), lambda x: F.interpolate(x[None], None, 2)),
        (lambda x: x.clamp_min(0.5), lambda x: x.clamp(min=0.5)),
        (lambda x: x * torch.nan, lambda x: x * torch.nan),
        (lambda x: x * 0.5, lambda x: torch.tensor(0.5) * x),
        (lambda x: x[..., x.shape[-1] // 2 :].neg(), lambda x: -x[..., -4:]),
        (lambda x: x.view(3, 2, 16).sin(), lambda x: x.reshape(3, 2, 16).sin()),
        (lambda x: x.chunk(2, -1)[1].sin(), lambda x: x.chunk(2, 2)[1].sin()),
        (lambda x: x.mT.mT, lambda x: x.transpose(1, 2).transpose(1, 2).sin()),
    ],
)
def test_spellings_of_one_computation_match(pattern, model):
    assert matches(pattern, model, X) == 1


@pytest.mark.parametrize(
    ("pattern", "model", "reason"),
    [
        (lambda x: x * 0.0, lambda x: x * -0.0, "expected other=0.0, found other=-0.0"),
        (lambda x: x.softmax(-1), lambda x: x.softmax(-2), "expected dim=2, found dim=1"),
        (lambda x: x.sin() - x, lambda x: x - x.sin(), "expected sin"),
        (lambda x: x.sin().add(x, alpha=2), lambda x: x.add(x.sin(), alpha=2), "expected sin"),
        (lambda x: x.sin().cos(), lambda x: x.sin().half().float().cos(), "found a cast"),
        (lambda x: x.sin().cos(), lambda x: F.dropout(x.sin(), 0.5).cos(), "found dropout"),
        (lambda x: x.sin().cos(), lambda x: x.sin().mT.cos(), "found mT"),
        (lambda x: x * x.sigmoid(), lambda x: x * x.cos().sigmoid(), "'x' again"),
        (lambda x: F.gelu(x), lambda x: F.gelu(x, approximate="tanh"), "approximate='tanh'"),
        (lambda a, b: a.sin() * b, lambda x: x.sin() * 2.0, "write b: float"),
        (lambda x: x.chunk(2, -1)[1].sin(), lambda x: x.chunk(2, 2)[0].sin(), "result 1"),
        (lambda x: x.tanh(), lambda x: x.sin(), "has no tanh"),
        (lambda x: x.var(-1, unbiased=False), lambda x: x.var(-1), "expected correction=0"),
        (lambda x: x.sin().cos(), lambda x: x.sin().copy_(x).cos(), "found copy"),
        (lambda x: x * 0.1, lambda x: x * torch.tensor(0.1).bfloat16(), "found other=0.10009"),
        (
            lambda a, b: F.cosine_similarity(a, b, -1),
            lambda x: F.cosine_similarity(x[0, 0, :4], x[0, :, :4], 0),
            "expected dim=1, found dim=0",
        ),
    ],
)
def test_look_alikes_are_refused_with_the_reason(pattern, model, reason):
    s, rule = fxs.Surgery(model, (X,)), same_again(pattern)
    found = s.find(rule)
    assert not found
    assert reason in found.refusals[0].reason
    assert reason in s.why_not(rule).reason


def test_nearest_miss_comes_first_and_names_the_node():
    def model(x, w):
        wrong = w * (x * torch.sqrt(x.pow(2).mean(-1, keepdim=True) + 1e-6))
        nearly = w * (x * torch.rsqrt(x.pow(3).mean(-1, keepdim=True) + 1e-6))
        return wrong, nearly

    s = fxs.Surgery(model, (X, torch.randn(8)))
    first = s.find(use_rms_norm).refusals[0]
    assert (first.node.name, first.expected, first.found) == ("pow_2", "exponent=2", "exponent=3")
    assert "expected rsqrt, found sqrt" in s.why_not(use_rms_norm, at="mul_1").reason
    assert "expected rsqrt, found sqrt" in s.why_not(use_rms_norm, at="sqrt").reason
    assert "expected mul" in s.why_not(use_rms_norm, at="x").reason


def test_why_not_and_find_agree_on_the_nearest_miss():
    def norm(x, w, power):
        return w * (x * torch.rsqrt(x.pow(power).mean(-1, keepdim=True) + 1e-6))

    inputs = X, torch.randn(8)
    s = fxs.Surgery(lambda x, w: norm(norm(x, w, 2) * w, w, 3), inputs)
    assert s.why_not(use_rms_norm).reason == s.find(use_rms_norm).refusals[0].reason
    # The product that follows a match runs into it, and is no miss unless it is asked about.
    s = fxs.Surgery(lambda x, w: norm(x, w, 2) * w, inputs)
    assert s.find(use_rms_norm).refusals == ()
    assert "it matches" in s.why_not(use_rms_norm).reason
    assert "expected rsqrt" in s.why_not(use_rms_norm, at="mul_2").reason


def test_why_not_says_when_it_does_match():
    assert "it matches" in case_surgery("rmsnorm_upcast").why_not(use_rms_norm, at="rsqrt").reason


def test_each_match_captures_its_own_literal():
    s = case_surgery("rmsnorm_two_eps")
    s.apply(use_rms_norm)
    norms = s.program.graph.find_nodes(op="call_function", target=aten.rms_norm.default)
    assert [node.args[3] for node in norms] == [1e-6, 1e-5]


def test_literals_of_every_kind_are_captured():
    seen = []

    def pattern(x, dim: int, keep: bool, how: str, dtype: torch.dtype, a: "int", slope=0.1):
        x = F.leaky_relu(F.gelu(x, approximate=how), slope)
        return x.transpose(0, a).sum(dim, keep).to(dtype)

    @fxs.rule(pattern=pattern)
    def note(x, **literals):
        seen.append(literals)
        return pattern(x, **literals)

    wanted = {"dim": -2, "keep": False, "how": "tanh", "dtype": torch.half, "a": 2, "slope": 0.3}
    assert len(fxs.Surgery(lambda x: pattern(x, **wanted), (X,)).find(note)) == 1
    assert seen == [wanted]


@pytest.mark.parametrize(
    "scalar",
    [
        lambda: torch.full((), 2.7, dtype=torch.int64),
        lambda: torch.full((), 2, dtype=torch.bool),
        lambda: torch.full((), 0.1, dtype=torch.bfloat16),
        lambda: torch.tensor(0.1).half().float(),
        lambda: torch.tensor(1e5).half(),
    ],
)
def test_a_scalar_tensor_is_captured_as_the_number_that_it_holds(scalar):
    def scaled(x, c: float):
        return x * c

    s = fxs.Surgery(lambda x: x * scalar(), (X,))
    assert len(s.apply(same_again(scaled)).matches) == 1
    assert torch.equal(s.module()(X), X * scalar())


def test_spelled_out_sizes_need_no_search_for_operands_that_fit():
    runs = []

    def heads(x, a, b):
        runs.append(None)
        mixed = F.linear(x, a).view(3, 4, 2, 5).transpose(1, 2).sin().transpose(1, 2)
        return F.linear(mixed.reshape(3, 4, 10), b)

    rule = fxs.rule(pattern=heads)(lambda x, a, b: F.linear(F.linear(x, a).sin(), b))
    inputs = X, torch.randn(10, 8), torch.randn(6, 10)
    s, expected = fxs.Surgery(heads, inputs), heads(*inputs)
    runs.clear()
    assert len(s.apply(rule).matches) == 1
    assert len(runs) < 10
    assert_same(s.module()(*inputs), expected)


def test_spelled_out_sizes_that_the_graph_lacks_are_a_refusal():
    s = fxs.Surgery(lambda x: x.view(12, 8).sin(), (X,))
    assert "[7, 5]" in s.why_not(same_again(lambda x: x.view(7, 5).sin())).reason


def test_captured_sizes_serve_both_spellings_of_a_reshape():
    def split(x, rows: int, columns: int):
        return x.reshape(rows, columns).sin()

    assert matches(split, lambda x: (x.view(12, 8).sin(), x.reshape(6, 16).sin()), X) == 2


def test_a_literal_used_twice_must_agree():
    def twice(x, k: float):
        return (x * k).sin() * k

    assert matches(twice, lambda x: (x * 2.0).sin() * 2.0, X) == 1
    assert matches(twice, lambda x: (x * 2.0).sin() * 3.0, X) == 0


def test_patterns_need_no_example_inputs():
    w, b, mask = torch.randn(8, 8), torch.randn(8), X > 0

    def normed(x, w, b, gain, mask):
        return F.layer_norm(F.linear(x, w, b), gain.shape, gain, b).masked_fill(mask, 0.0)

    def convolved(x, w, b):
        return F.conv2d(x, w, b, padding=1).relu()

    def embedded(ids, table):
        batch, length = ids.shape
        return F.embedding(ids, table).view(batch, length, 2, -1)

    assert matches(normed, normed, X, w, b, b + 1, mask) == 1
    image, filters = torch.randn(1, 3, 6, 6), torch.randn(8, 3, 3, 3)
    assert matches(convolved, convolved, image, filters, b) == 1
    assert matches(embedded, embedded, torch.randint(8, (2, 3)), w) == 1


def test_an_optional_parameter_matches_none():
    def model(x, w, b):
        return F.linear(x, w).relu(), F.linear(x, w, b).relu()

    inputs = X, torch.randn(5, 8), torch.randn(5)
    assert matches(lambda x, w, b=None: F.linear(x, w, b).relu(), model, *inputs) == 2
    assert matches(lambda x, w, b: F.linear(x, w, b).relu(), model, *inputs) == 1


def test_alternatives_and_the_spelled_out_activation():
    @fxs.rule(pattern=[lambda a, b: F.silu(a) * b, lambda a, b: a * a.sigmoid() * b])
    def either(a, b):
        return F.silu(a) * b

    assert len(case_surgery("swiglu_operands_swapped").find(either)) == 1
    assert len(case_surgery("swiglu_sigmoid_spelling").find(either)) == 1


def test_conditions_filter_and_are_quoted():
    s = case_surgery("rmsnorm_two_eps")
    small = fxs.rule(pattern=use_rms_norm.patterns[0].function, where=lambda eps: eps < 5e-6)
    found = s.find(small(use_rms_norm.function))
    assert [match.module for match in found] == ["first"]
    assert "lambda eps: eps < 5e-6" in found.refusals[0].reason


def test_a_condition_must_hold_for_every_dynamic_size():
    s = fxs.Surgery(lambda x: x.sin(), (X,), dynamic_shapes=({0: Dim("n", max=64)},))
    always = s.find(same_again(lambda x: x.sin(), where=lambda x: x.shape[0] <= 64))
    sometimes = s.find(same_again(lambda x: x.sin(), where=lambda x: x.shape[0] <= 8))
    assert (len(always), len(sometimes)) == (1, 0)
    assert "while n <= 8, and that size is dynamic" in sometimes.refusals[0].reason


def test_an_intermediate_used_elsewhere_is_refused_or_kept():
    def model(a, b):
        gate = F.silu(a)
        return gate * b, gate.cos()

    s = fxs.Surgery(model, (X, X))
    assert "silu is also used by cos" in s.find(spell_swiglu).refusals[0].reason
    keeping = fxs.rule(pattern=lambda a, b: F.silu(a) * b, exclusive=False)(spell_swiglu.function)
    assert len(s.apply(keeping).matches) == 1
    assert_same(s.module()(X, X + 1), model(X, X + 1))


def test_an_identity_with_outside_users_is_seen_through():
    def model(a, b):
        same = a.to(torch.float32)
        return F.silu(same) * b, same + 1

    s = fxs.Surgery(model, (X, X))
    assert len(s.apply(spell_swiglu).matches) == 1
    assert_same(reloaded(s)(X, X + 1), model(X, X + 1))


def test_a_contiguous_copy_before_the_match_stays():
    seen = []

    @fxs.rule(pattern=lambda x: x.sin())
    def note(x):
        seen.append(x.is_contiguous())
        return x.sin()

    fxs.Surgery(lambda x: x.mT.contiguous().sin(), (X,)).find(note)
    assert seen == [True]


def test_overlapping_matches_are_settled():
    s = fxs.Surgery(lambda x: x.relu().relu().relu(), (X,))
    step = s.apply(fxs.rule(pattern=lambda x: x.relu().relu())(lambda x: x.relu()))
    assert (len(step.matches), count(s, "relu")) == (1, 2)
    assert "overlaps" in step.refusals[0].reason


def test_two_outputs_with_an_early_reader_are_reordered():
    def add_norm(x, skip, gain):
        stream = x + skip
        return stream, stream * (stream.pow(2).mean(-1, keepdim=True) + 1e-6).rsqrt() * gain

    @fxs.rule(pattern=add_norm)
    def fused(x, skip, gain):
        stream = x + skip * torch.ones_like(gain)
        return stream, F.rms_norm(stream, gain.shape, gain, 1e-6)

    s = case_surgery("rmsnorm_residual_early_user")
    inputs, before = s.program.example_inputs[0], s.module()
    assert len(s.apply(fused).matches) == 1
    s.program.graph.lint()
    assert_same(reloaded(s)(*inputs), before(*inputs))


def test_outputs_that_would_form_a_cycle_are_refused():
    def model(x):
        first = x.sin()
        return first * first.exp()

    def pattern(x, y):
        first = x.sin()
        return first, first * y

    found = fxs.Surgery(model, (X,)).find(same_again(pattern))
    assert not found
    assert "computed from its output" in found.refusals[0].reason


def test_sibling_outputs_and_new_weights():
    @fxs.rule(pattern=lambda x, a, b: (F.silu(F.linear(x, a)), F.linear(x, b)))
    def merged(x, a, b):
        both = F.linear(x, fxs.precomputed(torch.cat([a, b]), "both"))
        gate, up = both.split([a.shape[0], b.shape[0]], -1)
        return F.silu(gate), up

    model, inputs = demo.tiny_llama(2, torch.float32)
    s = fxs.Surgery(model, inputs)
    assert len(s.apply(merged).matches) == 2
    state = s.exported().state_dict
    assert [key for key in state if "layers.0.mlp" in key] == [
        "layers.0.mlp.down_proj.weight",
        "layers.0.mlp.both",
    ]
    assert_same(reloaded(s)(*inputs), model(*inputs))


def test_two_draws_of_random_numbers_are_not_one():
    def one_draw(x):
        kept = F.dropout(x, 0.5)
        return kept + kept

    assert matches(one_draw, one_draw, X) == 1
    assert matches(one_draw, lambda x: F.dropout(x, 0.5) + F.dropout(x, 0.5), X) == 0


def _inverse(x, k: float):
    return x * (1 / k)


@pytest.mark.parametrize(
    ("pattern", "message"),
    [
        (_inverse, "must reach an operator unchanged"),
        (lambda x, unused: x.sin(), "can never learn 'unused'"),
        (lambda x: x, "returns a parameter unchanged"),
        (lambda x: x.shape[0], "must return a tensor"),
        (lambda x: x.sin() * torch.tensor([2.0]), "holds a tensor"),
        (lambda x: x.no_such_method(), "no_such_method"),
        (lambda x: x.sin() if x.sum() > 0 else x, "does not run"),
    ],
)
def test_a_malformed_pattern_is_an_error(pattern, message):
    with pytest.raises(fxs.RuleError, match=message):
        matches(pattern, lambda x: x.sin(), X)


def test_a_malformed_rule_is_an_error_where_it_is_defined():
    with pytest.raises(fxs.RuleError, match="its parameters are a, b"):
        fxs.rule(pattern=lambda a, b: a * b)(lambda a, b, c: a)
    with pytest.raises(fxs.RuleError, match="accuracy"):
        fxs.rule(pattern=lambda a: -a, accuracy="close")(lambda a: a)
    with pytest.raises(fxs.RuleError, match="decibels"):
        fxs.rule(pattern=lambda a: -a, budget_db=float("nan"))(lambda a: a)
    with pytest.raises(fxs.RuleError, match="where= takes a function"):
        fxs.rule(pattern=lambda a: -a, where=False)
    with pytest.raises(fxs.RuleError, match="no operator"):
        fxs.rule(root=F.relu)
    with pytest.raises(fxs.RuleError, match="pattern=function"):
        fxs.rule(lambda a: a)


def test_a_replacement_may_name_its_parameters_differently():
    s = fxs.Surgery(lambda a, b: a - b, (X, X))
    s.apply(fxs.rule(pattern=lambda a, b: a - b)(lambda left, right: -right + left))
    assert_same(s.module()(X, X * 3), -2 * X)


def test_batch_norm_folds_into_any_convolution_with_a_dynamic_batch():
    def conv_bn(x, w, mean, var, g, beta, eps: float, stride: list, pad: tuple[int, int], b=None):
        return F.batch_norm(F.conv2d(x, w, b, stride, pad), mean, var, g, beta, eps=eps)

    @fxs.rule(pattern=conv_bn)
    def folded(x, w, mean, var, g, beta, eps, stride, pad, b):
        gain = g * (var + eps).rsqrt()
        bias = beta + gain * (-mean if b is None else b - mean)
        weight = fxs.precomputed(w * gain[:, None, None, None])
        return F.conv2d(x, weight, fxs.precomputed(bias, "bias"), stride, pad)

    nn = torch.nn
    model = nn.Sequential(
        *(nn.Conv2d(3, 4, 3, padding=1), nn.BatchNorm2d(4)),
        *(nn.Conv2d(4, 4, 3, stride=(2, 1), bias=False), nn.BatchNorm2d(4)),
    )
    model(torch.randn(5, 3, 8, 8))
    batch = ({0: Dim("batch", max=16)},)
    s = fxs.Surgery(model.eval(), (torch.randn(2, 3, 8, 8),), dynamic_shapes=batch)
    step = s.apply(folded)
    assert (len(step.matches), count(s, "batch_norm")) == (2, 0), step
    images = torch.randn(16, 3, 8, 8)
    assert_same(reloaded(s)(images), model(images))


def test_a_loaded_program_takes_the_rules_that_it_took_before_saving(tmp_path):
    rule = fxs.rule(pattern=lambda x: x.sin())(lambda x: x.sin() if x.shape[0] != 1 else x)
    s = fxs.Surgery(lambda x: x.sin(), (X,), dynamic_shapes=({0: Dim("n", max=9)},))
    assert len(s.find(rule)) == len(fxs.Surgery(s.save(tmp_path / "m.pt2")).find(rule)) == 1


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda s: fxs.rule(pattern=F.gelu)(lambda x: x), "lambda x: gelu"),
        (lambda s: s.apply(spell_swiglu, within=torch.nn.GELU), "path or a glob"),
        (lambda s: s.why_not(spell_swiglu, at=["mul"]), "one node, or its name"),
        (lambda s: s.cut(3), "Cannot cut out"),
        (lambda s: s.jump(0.0), "Cannot jump"),
        (lambda s: s.apply(spell_swiglu, at=0), r"found\[0\]"),
        (lambda s: s.apply(fxs.rule(pattern=lambda x: -x)), "no replacement yet"),
    ],
)
def test_ordinary_mistakes_get_advice(mistake, message):
    with pytest.raises(fxs.SurgeryError, match=message):
        mistake(case_surgery("rmsnorm_two_eps"))


def test_a_module_is_replaced_through_its_selection():
    s = case_surgery("rmsnorm_two_eps")
    with pytest.raises(fxs.SurgeryError, match=r"s\.select\(module='first'\)"):
        s.replace("first", torch.sin)
    s.replace(s.select(module="first"), lambda x, gain: x * gain)
    x, module = torch.randn(4, 16), s.module()
    assert_same(module(x)[0], x * module.first.gain)


def test_an_axis_may_be_used_again_after_a_reduction():
    def pattern(a, d: int):
        return a.sum(d).softmax(d)

    s = fxs.Surgery(lambda x: x.sum(1).softmax(1), (torch.randn(2, 3, 4),))
    assert len(s.find(fxs.rule(pattern=pattern)(pattern))) == 1
