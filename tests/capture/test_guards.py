"""A branch that tracing took on a dynamic size is never taken for other sizes."""

import warnings

import pytest
import torch
from torch.export import Dim
from torch.fx.experimental.proxy_tensor import make_fx

import fxsurgery as fxs
from fxsurgery.ir import shims
from tests.support import assert_same, reloaded

X, ODD, EVEN = (torch.randn(rows, 4) for rows in (3, 5, 6))
ROWS = {0: Dim.AUTO}


def branch(x):
    return x.sin() if x.shape[0] % 2 else x.cos()


def captured():
    return fxs.Surgery(branch, (X,), dynamic_shapes=(ROWS,))


def assert_guarded(s, call=lambda module, x: module(x)):
    assert_same(call(s.module(), ODD), ODD.sin())
    with pytest.raises(fxs.SurgeryError, match=r"traced on a path that needs .*% 2"):
        call(s.module(), EVEN)
    assert_same(call(reloaded(s), ODD), ODD.sin())
    with pytest.raises(AssertionError, match="Guard failed"):
        call(reloaded(s), EVEN)


def test_in_a_captured_model_and_in_its_file(tmp_path):
    s = captured()
    assert_guarded(s)
    assert_guarded(fxs.Surgery(s.save(tmp_path / "m.pt2")))


@pytest.mark.parametrize(("name", "backend"), [("m.pte", None), ("m.pt2", "aotinductor")])
def test_a_file_that_cannot_check_says_so_before_it_is_written(name, backend, tmp_path):
    with warnings.catch_warnings():
        warnings.simplefilter("error", fxs.SurgeryWarning)
        with pytest.raises(fxs.SurgeryWarning, match=rf"{name} is right only while .*x.size.*% 2"):
            captured().save(tmp_path / name, backend=backend)
    assert not list(tmp_path.iterdir())


def test_a_condition_that_cannot_be_proved_leads_to_a_dim_that_keeps_it():
    def model(x):
        return x.sin() if x.shape[0] ** 2 % 5 else x.cos()

    with pytest.raises(fxs.CaptureError, match=r"(?s)Dim\.DYNAMIC\(min=.*% 5"):
        fxs.Surgery(model, (X,), dynamic_shapes=({0: Dim("n", max=64)},))
    module = fxs.Surgery(model, (X,), dynamic_shapes=({0: Dim.DYNAMIC(max=64)},)).module()
    assert_same(module(EVEN), EVEN.sin())
    with pytest.raises(fxs.SurgeryError, match="% 5"):
        module(ODD)


def test_after_a_foreign_pass():
    def add_a_clone(graph):
        output = graph.output_node()
        with graph.inserting_before(output):
            output.args = ((graph.call_function(torch.ops.aten.clone.default, output.args[0]),),)

    s = captured()
    assert s.apply(add_a_clone).sites
    assert_guarded(s)


def test_in_a_graph_that_is_opened_without_tracing():
    assert_guarded(fxs.Surgery(make_fx(branch, tracing_mode="symbolic")(X)))


def test_in_a_file_that_must_be_made_functional(tmp_path):
    class Writing(torch.nn.Module):
        def forward(self, x):
            return branch(x.mul_(1))

    exported = torch.export.export(Writing(), (X.clone(),), dynamic_shapes=(ROWS,))
    torch.export.save(exported, tmp_path / "m.pt2")
    assert_guarded(fxs.Surgery(tmp_path / "m.pt2"))


@pytest.mark.parametrize(
    ("model", "inputs"),
    [
        (lambda *xs: branch(xs[1]), lambda x: ((X, x), {})),
        (lambda a, nested: branch(nested["b"][0]), lambda x: ((X,), {"nested": {"b": [x]}})),
    ],
)
def test_however_the_input_is_passed(model, inputs, tmp_path):
    example, sizes = X.clone(), torch.export.ShapesCollection()
    sizes[example] = ROWS

    class Model(torch.nn.Module):
        forward = staticmethod(model)

    shapes = sizes.dynamic_shapes(Model(), *inputs(example))
    s = fxs.Surgery(model, *inputs(example), dynamic_shapes=shapes)
    loaded = fxs.Surgery(s.save(tmp_path / "m.pt2"))
    assert_guarded(loaded, lambda module, x: module(*inputs(x)[0], **inputs(x)[1]))


def test_on_an_integer_input():
    s = fxs.Surgery(lambda x, n: x * n if n % 2 else x, (X, 3), dynamic_shapes=(None, Dim.AUTO))
    assert_same(s.module()(X, 5), X * 5)
    with pytest.raises(fxs.SurgeryError, match="n % 2"):
        s.module()(X, 4)


def test_a_guard_that_names_no_input_is_recovered_or_reported(tmp_path):
    exported = captured().exported()
    shims.set_guards(exported, ["L['renamed'].size()[0] % 2 != 0"])
    assert_guarded(fxs.Surgery(exported))
    torch.export.save(exported, tmp_path / "m.pt2")
    with pytest.warns(fxs.SurgeryWarning, match="names none of its inputs"):
        fxs.Surgery(tmp_path / "m.pt2")


def test_sizes_go_by_the_names_of_their_dims():
    s = fxs.Surgery(lambda x: x.sin(), (EVEN,), dynamic_shapes=({0: 2 * Dim("half", max=9)},))
    assert s.select(shape=("2*half", 4)).names == ["x", "sin"]
    assert "f32[2*half, 4]" in repr(s.select("sin"))
    assert "64*half" in repr(s.summary())
