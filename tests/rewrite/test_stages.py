"""Passes that take several searches, and sites that cannot be spliced."""

import pytest
import torch
from torch import nn
from torch.fx.experimental.proxy_tensor import make_fx

import fxsurgery as fxs
from fxsurgery import adapters
from fxsurgery.rewrite.splice import Splice
from tests.support import assert_same, count

X = torch.randn(4, 8)


@fxs.rule(pattern=lambda x: x.tan())
def spell_tan(x):
    return x.sin() / x.cos()


@fxs.rule(pattern=lambda x: x.cos())
def spell_cos(x):
    return 1 - 2 * (x / 2).sin() ** 2


def two_products(x, a: float, b: float):
    return x * a * b


@fxs.rule(pattern=two_products)
def join_factors(x, a: float, b: float):
    return x * (a * b)


@fxs.make_pass
def only_sines():
    return [[spell_tan], [spell_cos]]


@fxs.make_pass(repeat=True)
def one_factor():
    return [join_factors]


def chain(x):
    for factor in range(2, 9):
        x = x * (1 + 1 / factor)
    return (x / 20).tan()


@pytest.mark.parametrize(
    ("action", "left"),
    [
        (only_sines, {"cos": 0, "tan": 0}),
        (one_factor, {"mul": 1}),
        ([one_factor, only_sines], {"cos": 0, "mul": 2}),
    ],
)
def test_several_searches_are_one_step(action, left):
    s, again = fxs.Surgery(chain, X), fxs.Surgery(chain, X)
    step = s.apply(action)
    assert {op: count(s, op) for op in left} == left and s.steps == (step,)
    assert (step.before, step.after) == (s.original, s.program) and step.diff
    report = s.verify()
    assert [(v.step, v.status) for v in report.verdicts] == [(0, "passed")] * len(step.matches)
    assert "<svg" in report.plot().svg
    again.replay(s.recipe, rules=[only_sines, one_factor])
    assert not fxs.diff(s.program, again.program)
    s.undo()
    assert s.program is s.original


def test_verify_finds_a_fault_in_a_later_set():
    wrong = fxs.rule(pattern=lambda x: x.cos())(lambda x: x.cosh())
    s = fxs.Surgery(chain, X)
    s.apply(fxs.make_pass(lambda: [[spell_tan], [wrong]]))
    assert [verdict.status for verdict in s.verify().verdicts] == ["passed", "failed"]


def test_a_recipe_leaves_out_a_set_that_the_pass_has_gained():
    s = fxs.Surgery(chain, X)
    s.apply(only_sines.with_rules("spell_tan"))
    again = fxs.Surgery(chain, X)
    again.replay(s.recipe, rules=[only_sines])
    assert count(again, "cos") == 1


def test_find_shows_the_first_set_that_matches():
    assert fxs.Surgery(torch.cos, X).find(only_sines)[0].rule is spell_cos


@pytest.mark.parametrize("again", [lambda x: x.cos(), lambda x: (x.cos() + (-x).cos()) / 2])
def test_a_pass_without_a_fixed_point_is_an_error(again):
    endless = fxs.make_pass(
        lambda: [fxs.rule(root="cos")(lambda at: at.replace(again, at.args["self"]))], repeat=True
    )
    s = fxs.Surgery(torch.cos, X)
    with pytest.raises(fxs.RewriteError, match="no fixed point"):
        s.apply(endless)
    assert s.steps == ()


def test_an_adapter_runs_every_set():
    graph_module = make_fx(chain, tracing_mode="fake")(X)
    adapters.fx_pass([one_factor, only_sines])(graph_module)
    assert "cos" not in graph_module.code
    assert_same(graph_module(X), chain(X))


@fxs.rule(root=torch.ops.aten.linear)
def through_the_inverse(at):
    def solve(x, w):
        return torch.linalg.solve(fxs.precomputed(torch.linalg.inv(w)), x.T).T

    return at.replace(solve, at.args["input"], at.args["weight"])


def test_a_site_that_cannot_be_spliced_is_refused_and_keeps_its_error():
    model = nn.Sequential(*(nn.Linear(8, 8, bias=False) for _ in range(3))).eval()
    nn.init.zeros_(model[1].weight)
    s = fxs.Surgery(model, X)
    step = s.apply(through_the_inverse)
    assert [match.module for match in step.matches] == ["0", "2"]
    (refusal,) = step.refusals
    assert refusal.module == "1" and isinstance(refusal.error, torch.linalg.LinAlgError)
    assert_same(s.module()(X), model(X))
    with pytest.raises(fxs.RewriteError, match="cannot be spliced in"):
        s.apply(through_the_inverse, at=s.select("linear")[0])


@pytest.mark.parametrize("in_a_compiler", [False, True])
def test_a_failure_that_names_no_site_is_traced_to_one(monkeypatch, in_a_compiler):
    redirect = Splice._redirect

    def failing(self, inserted):
        if any(match.root.name == "tan_2" for match in inserted):
            raise ValueError("not here")
        redirect(self, inserted)

    def model(x):
        return sum((x / divisor).tan() for divisor in range(4, 9))

    monkeypatch.setattr(Splice, "_redirect", failing)
    if in_a_compiler:
        module = make_fx(model, tracing_mode="fake")(X)
        adapters.fx_pass(spell_tan)(module)
        assert module.code.count("aten.tan") == 1
    else:
        s = fxs.Surgery(model, X)
        (refusal,) = s.apply(spell_tan).refusals
        assert (refusal.root.name, str(refusal.error), count(s, "tan")) == ("tan_2", "not here", 1)
        module = s.module()
    assert_same(module(X), model(X))
