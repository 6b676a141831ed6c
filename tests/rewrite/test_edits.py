import pytest
import torch
import torch.nn.functional as F

import fxsurgery as fxs
from tests.support import assert_same, count, reloaded

X, Y = torch.randn(2, 4, 6)


@pytest.fixture
def s():
    return fxs.Surgery(lambda x, y: F.gelu(x.sin() - y).softmax(-1), (X, Y))


@pytest.mark.parametrize(
    ("edit", "expected"),
    [
        (lambda s: s.replace("gelu", torch.tanh), (X.sin() - Y).tanh().softmax(-1)),
        (lambda s: s.replace(["sub", "sin"], lambda x, y: x / y), F.gelu(X / Y).softmax(-1)),
        (lambda s: s.insert_after("sin", torch.abs), F.gelu(X.sin().abs() - Y).softmax(-1)),
        (lambda s: s.insert_after("x", torch.neg), F.gelu((-X).sin() - Y).softmax(-1)),
        (lambda s: s.bypass("gelu"), (X.sin() - Y).softmax(-1)),
        (lambda s: s.bypass("softmax"), F.gelu(X.sin() - Y)),
        (lambda s: s.bypass("sub", to="y"), F.gelu(Y).softmax(-1)),
        (lambda s: s.set_argument("softmax", "dim", 0), F.gelu(X.sin() - Y).softmax(0)),
        (lambda s: s.set_argument("sub", "alpha", 2), F.gelu(X.sin() - 2 * Y).softmax(-1)),
    ],
)
def test_an_edit_is_a_step(s, edit, expected):
    original = s.module()(X, Y)
    step = edit(s)
    assert s.steps == (step,)
    assert len(step.sites) == 1
    assert_same(reloaded(s)(X, Y), expected)
    s.undo()
    assert_same(s.module()(X, Y), original)


def test_a_step_spells_the_call_that_makes_it_again(s):
    code = s.set_argument("gelu", "approximate", "tanh").code
    result = s.module()(X, Y)
    s.undo()
    eval(code, {"s": s})
    assert torch.equal(s.module()(X, Y), result)


def test_exposed_values_follow_the_outputs_through_later_steps(s):
    s.expose("sin")
    s.expose("gelu", name="activated")
    s.bypass("gelu")
    assert count(s, "gelu") == 0
    outputs, exposed = reloaded(s)(X, Y)
    assert_same(outputs, (X.sin() - Y).softmax(-1))
    assert list(exposed) == ["sin", "activated"]
    assert_same(exposed, [X.sin(), X.sin() - Y])


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (
            lambda s: s.replace("gelu", lambda x: x.sum()),
            r"returns f32\[\], but gelu is f32\[4, 6\]",
        ),
        (lambda s: s.replace("sub", lambda x: x), r"called with \(sin, y\)"),
        (lambda s: s.replace("gelu", None), "takes a PyTorch function"),
        (lambda s: s.replace("x", torch.sin), "insert_after"),
        (lambda s: s.replace("gelv", torch.sin), "Did you mean 'gelu'"),
        (lambda s: s.bypass("sin", to="gelu"), "computed from its output"),
        (lambda s: s.set_argument("gelu", "aproximate", "tanh"), "Did you mean 'approximate'"),
        (lambda s: s.set_argument("softmax", "dim", 7), "out of range"),
        (lambda s: s.expose("output"), "not one tensor"),
    ],
)
def test_a_bad_edit_says_why_and_changes_nothing(s, edit, message):
    with pytest.raises(fxs.SurgeryError, match=message):
        edit(s)
    assert s.program is s.original


def test_an_input_that_is_written_later_is_exposed_as_a_copy():
    s = fxs.Surgery(lambda x: x.add_(1).sin(), (X,))
    s.expose("x")
    assert_same(s.module()(X.clone())[1], {"x": X})
