"""Alternatives inside a pattern, choices, and literals of every kind."""

from typing import Literal

import pytest
import torch
import torch.nn.functional as F

import fxsurgery as fxs
from fxsurgery import either, maybe_cast, maybe_reshape, ops
from tests.support import assert_same

X = torch.randn(2, 4, 8)


def bindings(pattern, model, *inputs):
    """What the pattern's literals are at each match, which replaces it with itself."""
    seen = []

    def same(**values):
        seen.append({k: v for k, v in values.items() if not torch.is_tensor(v)})
        return pattern(**values)

    s = fxs.Surgery(model, inputs or (X,))
    step = s.apply(fxs.rule(pattern=pattern)(same))
    assert step.matches, step
    assert_same(s.module()(*inputs or (X,)), model(*inputs or (X,)))
    return seen


def square_plus(x, c: float):
    return either(x.pow(2), x * x, lambda: x.abs() * x.abs()) + c


@pytest.mark.parametrize("square", [torch.square, lambda x: x * x, lambda x: x.abs() * x.abs()])
def test_either_takes_each_spelling(square):
    assert bindings(square_plus, lambda x: square(x.sin()) + 3) == [{"c": 3}]


@pytest.mark.parametrize("other", [lambda x: x.pow(3) + 1, lambda x: x * x.sin() + 1])
def test_either_takes_nothing_else(other):
    found = fxs.Surgery(other, X).find(fxs.rule(pattern=square_plus)(square_plus))
    assert not found and found.refusals[0].reason.startswith("at ")


@pytest.mark.parametrize(
    "model", [F.silu, lambda x: x * x.sigmoid(), lambda x: x / (1 + (-x).exp())]
)
def test_alternatives_nest_and_may_end_the_pattern(model):
    def silu(x):
        return either(F.silu(x), lambda: either(x * x.sigmoid(), lambda: x / (1 + (-x).exp())))

    assert bindings(silu, model) == [{}]


def test_a_value_that_is_read_twice_has_one_spelling():
    def twice(x):
        y = either(x.sin(), x.cos())
        return y.exp() + y

    rule = fxs.rule(pattern=twice)(lambda x: x.clone())
    assert fxs.Surgery(lambda x: x.cos().exp() + x.cos(), X).find(rule)
    assert not fxs.Surgery(lambda x: x.sin().exp() + x.cos(), X).find(rule)


def test_what_only_another_alternative_reads_is_none():
    def scaled(x, by: float):
        return either(lambda: x.tanh() * by, lambda: x.tanh()).exp()

    seen = []
    rule = fxs.rule(pattern=scaled)(lambda x, by: seen.append(by) or x.clone())
    assert len(fxs.Surgery(lambda x: (x.tanh() * 2.0).exp().tanh().exp(), X).find(rule)) == 2
    assert seen == [2.0, None]


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize(
    "between",
    [
        lambda y: y,
        lambda y: y.double(),
        lambda y: y.flatten(1),
        lambda y: y.half().float().view(-1, 8).unsqueeze(0),
    ],
)
def test_casts_and_reshapes_may_be_optional(between, dynamic):
    @fxs.rule(pattern=lambda x: maybe_reshape(maybe_cast(x.exp())).sum())
    def total(x):
        return x.exp().sum().to(between(x).dtype)

    sizes = ({0: torch.export.Dim("batch")},) if dynamic else None
    (match,) = fxs.Surgery(lambda x: between(x.exp()).sum(), X, dynamic_shapes=sizes).find(total)
    assert [node.name for node in match.inputs] == ["x"]


def test_an_optional_cast_is_no_optional_transpose():
    rule = fxs.rule(pattern=lambda x: maybe_reshape(maybe_cast(x.exp())).cumsum(0))(lambda x: x + 0)
    assert not fxs.Surgery(lambda x: x.exp().t().cumsum(0), torch.randn(4, 4)).find(rule)


def test_a_parameter_is_bound_behind_its_optional_cast():
    rule = fxs.rule(pattern=lambda x: maybe_cast(x).exp())(lambda x: x.double().exp())
    (match,) = fxs.Surgery(lambda x: x.double().exp(), X).find(rule)
    assert match.inputs[0].name == "x"


def test_a_pattern_may_branch_on_choices_and_flags():
    def activation(x, kind: Literal["relu", "tanh"], negated: bool):
        y = x.relu() if kind == "relu" else x.tanh()
        return (-y if negated else y).exp()

    assert bindings(activation, lambda x: (-x.relu().exp().tanh()).exp()) == [
        {"kind": "relu", "negated": False},
        {"kind": "tanh", "negated": True},
    ]


def grouped(x, w, groups: int):
    return F.conv2d(x, w, groups=groups).relu()


def grouped_1d(x, w, groups: int, padding: list):
    return F.conv1d(x, w, groups=groups, padding=padding)


def transposed(x, w, groups: int):
    return F.conv_transpose2d(x, w, groups=groups)


def normalised(x, shape: list, eps: float):
    return F.layer_norm(x, shape, eps=eps)


def group_normed(x, groups: int):
    return F.group_norm(x, groups)


def contracted(x, w, equation: str):
    return torch.einsum(equation, x, w)


def padded(x, pad: list, mode: str):
    return F.pad(x, pad, mode)


def same_size(x, w, padding: str):
    return F.conv2d(x, w, padding=padding)


@pytest.mark.parametrize(
    ("pattern", "shapes", "literals"),
    [
        (grouped, [(1, 8, 6, 6), (8, 2, 3, 3)], {"groups": 4}),
        (grouped, [(1, 8, 6, 6), (8, 8, 3, 3)], {"groups": 1}),
        (grouped_1d, [(1, 6, 9), (6, 1, 3)], {"groups": 6, "padding": [2]}),
        (transposed, [(1, 6, 5, 5), (6, 2, 3, 3)], {"groups": 3}),
        (normalised, [(2, 3, 5)], {"shape": [3, 5], "eps": 0.1}),
        (group_normed, [(2, 6, 5)], {"groups": 3}),
        (contracted, [(2, 3, 5), (5, 7)], {"equation": "abc,cd->dab"}),
        (padded, [(1, 3, 5)], {"pad": [1, 2], "mode": "circular"}),
        (same_size, [(1, 2, 6, 6), (4, 2, 3, 3)], {"padding": "same"}),
    ],
)
def test_every_literal_can_be_captured(pattern, shapes, literals):
    inputs = [torch.randn(shape) for shape in shapes]
    assert bindings(pattern, lambda *given: pattern(*given, **literals), *inputs) == [literals]


def operands(name):
    x, w, heads = X.bfloat16(), torch.randn(8).bfloat16(), torch.randn(3, 1, 2, 4, 8).unbind()
    codes = ops.quantize(X, None, "fp8_e4m3,token")
    return {
        "rope": (x, x[0] + 1, x[1] + 2),
        "gated": (x, x + 1, "gelu_tanh"),
        "rms_norm": (x, w, 1e-6, "one_plus"),
        "add_rms_norm": (x, x + 1, w, 1e-6, "after_cast"),
        "layer_norm": (x, w, None, 1e-3),
        "quantize": (x, None, "int8,token"),
        "attention": (*heads, torch.randn(4, 4) > 0, True, 0.5),
        "scaled_linear": (*codes, codes[0][0], codes[1][0], w[:4], torch.bfloat16),
    }[name]


@pytest.mark.parametrize(
    "name",
    "rope gated rms_norm add_rms_norm layer_norm quantize attention scaled_linear".split(),  # noqa: SIM905
)
def test_an_operators_reference_is_a_pattern(name):
    op, given = getattr(ops, name), operands(name)

    def model(*tensors):
        remaining = iter(tensors)
        return op.reference(*(next(remaining) if torch.is_tensor(x) else x for x in given))

    tensors = tuple(filter(torch.is_tensor, given))
    s = fxs.Surgery(model, tensors)
    step = s.apply(fxs.rule(pattern=op.reference)(lambda **named: op(**named)))
    assert len(s.select(op)) == 1, step
    for actual, expected in zip(s.module()(*tensors), model(*tensors), strict=True):
        assert torch.equal(actual.float(), expected.float())


def test_malformed_alternatives_raise():
    rule = fxs.rule(pattern=lambda x: x * either(1, 2))(lambda x: x)
    with pytest.raises(fxs.RuleError, match="either takes tensors"):
        fxs.Surgery(torch.sin, X).find(rule)
    with pytest.raises(fxs.RuleError, match="list of tensors"):
        fxs.rule(pattern=ops.linear_epilogue.reference)(print)
