"""``triton_kernel`` for a function of several operators."""

import pytest
import torch
import torch.nn.functional as F

import fxsurgery as fxs
from fxsurgery import passes
from fxsurgery.ops import registry
from tests.support import assert_same, count

pytest.importorskip("triton")

import triton
import triton.language as tl

X = torch.randn(4, 40)


def capped(x, bias, cap: float):
    return cap * torch.tanh((x + bias) / cap)


@triton.jit
def capped_kernel(out, x, bias, cap, count, width, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    values = tl.load(x + at, at < count) + tl.load(bias + at % width)
    tl.store(out + at, cap * (2 * tl.sigmoid(2 * values / cap) - 1), at < count)


def launch(x, bias, cap):
    out = torch.empty_like(x)
    run = torch.library.wrap_triton(capped_kernel)[(triton.cdiv(x.numel(), 256),)]
    run(out, x, bias, cap, x.numel(), x.shape[-1], BLOCK=256)
    return out


class Model(torch.nn.Linear):
    def forward(self, x):
        return capped(F.linear(x, self.weight), self.bias, 3.0)


@pytest.fixture
def model():
    return Model(40, 40).eval()


@pytest.fixture
def kernel():
    yield fxs.triton_kernel(capped, name="my_cap", requires=lambda x, bias, cap: bias.dim() == 1)(
        launch
    )
    for each in registry.registered():
        each.remove()


def test_the_function_is_pattern_reference_gradient_and_portable_form(model, kernel, tmp_path):
    s = fxs.Surgery(model, X)
    assert s.find(kernel)[0].rule is kernel and "my_cap" in s.rules
    s.apply(kernel)
    assert (count(s, "fxsurgery_user.my_cap"), count(s, "tanh")) == (1, 0)
    s.verify(device="cpu").raise_if_failed(strict=True)
    module = fxs.Surgery(s.save(tmp_path / "m.pt2")).module()
    gradients = [
        torch.autograd.grad(m(X).square().sum(), [m.weight, m.bias]) for m in (module, model)
    ]
    assert_same(*gradients)
    portable = fxs.Surgery(s.save(tmp_path / "p.pt2", portable=True))
    assert count(portable, "tanh") == 1
    assert_same(portable.module()(X), model(X))


@pytest.mark.parametrize("through", ["itself", "a list", "replace_with_triton"])
def test_it_goes_where_a_rule_goes_and_into_recipes(model, kernel, through):
    actions = {"itself": kernel, "a list": [passes.cleanup, kernel]}
    s, again = fxs.Surgery(model, X), fxs.Surgery(model, X)
    s.apply(actions.get(through, passes.replace_with_triton))
    again.replay(fxs.Recipe.from_json(s.recipe.to_json()))
    assert count(again, "fxsurgery_user.my_cap") == 1


def test_a_site_that_it_cannot_take_is_refused(kernel):
    s = fxs.Surgery(lambda x, y: capped(x, y, 2.0), (X, X + 1))
    assert "requires" in s.why_not(kernel).reason

    def scaled(x, by: float = 2.0):
        return x.exp() * by

    doubling = fxs.triton_kernel(scaled, name="doubling")(lambda x: x)
    assert fxs.Surgery(scaled, X).find(doubling)
    assert "by is 3" in fxs.Surgery(lambda x: scaled(x, 3.0), X).why_not(doubling).reason


def test_several_results_optional_tensors_and_flops(kernel):
    def both(x, w, bias=None):
        y = F.linear(x, w, bias)
        return y.sin(), y.cos()

    s = fxs.Surgery(lambda x, w: both(x, w), (X, X + 1))
    before = s.summary().total.flops
    s.apply(fxs.triton_kernel(both, name="sincos")(lambda x, w, bias: None))
    assert count(s, "fxsurgery_user.sincos") == 1 and s.summary().total.flops == before > 0
    assert_same(s.module()(X, X + 1), both(X, X + 1))


def test_a_changed_function_does_not_change_earlier_programs(kernel):
    def cell(factor):
        def reference(x):
            return x.exp() * factor

        s = fxs.Surgery(reference, X)
        s.apply(fxs.triton_kernel(reference, name="redefined")(lambda x: x))
        return s

    first, rerun, changed = cell(2.0), cell(2.0), cell(5.0)
    assert count(first, "fxsurgery_user.redefined") == count(rerun, "fxsurgery_user.redefined") == 1
    assert_same([first.module()(X), changed.module()(X)], [X.exp() * 2, X.exp() * 5])


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x: x.add_(1), "writes in place"),
        (lambda x: x + torch.rand_like(x), "is random"),
        (lambda x: x.no_such_method(), "does not run"),
        (lambda x, y: x * y, "no parameter for 'y'"),
    ],
)
def test_a_function_that_no_kernel_can_stand_for(function, message):
    with pytest.raises(fxs.RuleError, match=message):
        fxs.triton_kernel(function, name="unfit")(lambda x: x)


@pytest.mark.gpu
def test_the_kernel_runs_in_every_form_and_in_a_package(model, kernel, tmp_path):
    model, x = model.cuda(), X.cuda()
    s = fxs.Surgery(model, x)
    s.apply(kernel)
    report = s.verify()
    assert report.ok and report.implementations == {"fxsurgery_user::my_cap": "kernel"}
    with torch.no_grad():
        for form in ({}, {"cuda_graph": True}, {"compile": True}):
            assert_same(s.module(**form)(x), model(x), rtol=1e-4, atol=1e-4)
    s.save(tmp_path / "m.pt2", backend="aotinductor", check=True)


@pytest.mark.gpu
def test_verify_holds_the_kernel_to_the_function(model, kernel):
    s = fxs.Surgery(model, X)
    s.apply(fxs.triton_kernel(capped, name="off")(lambda x, bias, cap: launch(x, bias, cap + 0.1)))
    assert s.verify().failures[0].reason.startswith("computed wrongly")
