"""``s.module()`` in its forms, and what may be done to it."""

import copy

import pytest
import torch
from torch import nn
from torch.nn.utils import parametrize

import fxsurgery as fxs
from fxsurgery import demo, ops, passes
from fxsurgery.ir import compiler_shims
from fxsurgery.timing import stopwatch
from fxsurgery.timing.stopwatch import Timing
from tests.export.support import Appending, assert_appends
from tests.support import assert_same

FUSIONS = [passes.fuse_rms_norm, passes.fuse_rope, passes.replace_with_triton]


def nested():
    model = nn.Sequential(nn.Linear(4, 4), nn.ReLU(), nn.Sequential(nn.Linear(4, 4), nn.Tanh()))
    return model.eval(), torch.randn(2, 4)


@pytest.mark.parametrize(
    "change",
    [
        lambda m: m.set_submodule("0", nn.Linear(4, 4)),
        lambda m: m.set_submodule("2.0", nn.Linear(4, 4)),
        lambda m: setattr(m, "1", nn.GELU()),
        lambda m: m.get_submodule("2").add_module("1", nn.GELU()),
        lambda m: m._modules.__setitem__("0", nn.Identity()),
        lambda m: setattr(m, "0", None),
        lambda m: delattr(m, "0"),
    ],
)
@pytest.mark.parametrize("copied", [False, True])
def test_replacing_a_part_of_the_module_raises_and_loses_nothing(change, copied):
    model, x = nested()
    module = fxs.Surgery(model, (x,)).module()
    module = copy.deepcopy(module) if copied else module
    with pytest.raises(fxs.SurgeryError, match="would have no effect"):
        change(module)
    assert_same(module(x), model(x))


def test_what_does_take_effect():
    model, x = nested()
    module = fxs.Surgery(model, (x,)).module()
    module.extra = nn.Linear(2, 2)
    module.get_submodule("0").weight = model[0].weight = nn.Parameter(torch.randn(4, 4))
    assert_same(module(x), model(x))


def test_hooks_and_parametrisations_are_not_ignored_in_silence():
    module = fxs.Surgery(*nested()).module()
    with pytest.warns(fxs.SurgeryWarning, match="never runs"):
        module.get_submodule("0").register_forward_hook(print)
    with pytest.raises(fxs.SurgeryError):
        parametrize.register_parametrization(module.get_submodule("0"), "weight", nn.Tanh())
        module(torch.ones(2, 4))


def test_a_module_gives_one_result_inside_and_outside_autocast():
    model, x = nested()
    module = fxs.Surgery(model, (x,)).module()
    with torch.autocast("cpu"):
        inside, narrow, expected = module(x), fxs.Surgery(model, (x,)).module(), model(x)
    assert torch.equal(inside, module(x))
    assert_same(narrow(x), expected, rtol=0, atol=0)


def test_an_input_that_is_copied_to_channels_last_gets_its_usual_strides():
    given = torch.randn(2, 16, 12, 12), torch.randn(16, 8, 1, 7)
    examples = tuple(each.contiguous(memory_format=torch.channels_last) for each in given)
    s = fxs.Surgery(lambda x, weight: torch.conv2d(x, weight, groups=2), examples)
    torch.testing.assert_close(s.module()(*given), torch.conv2d(*examples, groups=2))


def test_tracers_see_our_operators():
    model, (ids,) = demo.tiny_llama(1, torch.float32)
    s = fxs.Surgery(model, (ids,))
    s.apply(FUSIONS)
    module = s.module()
    assert_same(torch.compile(module, backend="aot_eager", fullgraph=True)(ids), model(ids))
    assert fxs.Surgery(module, (ids,)).select(ops.rope)


@pytest.fixture
def compilations(monkeypatch):
    """The settings of each compilation. The graph then runs as it is, which is quick."""
    seen = []

    def note(graph_module, inputs, settings):
        seen.append(settings)
        return graph_module.forward

    monkeypatch.setattr(compiler_shims, "compile_with_inductor", note)
    return seen


def test_inductor_takes_no_softmax_for_attention():
    def over_queries(q, k, v):
        return (q @ k.transpose(-2, -1)).div(4.0).softmax(-2) @ v

    given = torch.randn(3, 2, 4, 16, 16).unbind()
    module = fxs.Surgery(over_queries, given).module(compile=True)
    assert_same(module(*given), over_queries(*given), rtol=1e-4, atol=1e-4)


def test_a_compiled_module_keeps_state_and_takes_other_sizes():
    class Cached(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("total", torch.zeros(2, 8))

        def forward(self, x):
            self.total[1] += ops.rms_norm(x.sin(), None, 1e-5, "one_plus").sum(0)
            return x * self.total[1]

    model = Cached().eval()
    sizes = ({0: torch.export.Dim("rows")},)
    module = fxs.Surgery(model, torch.randn(4, 8), dynamic_shapes=sizes).module(compile=True)
    for x in (torch.randn(rows, 8) for rows in (4, 9, 33)):
        assert_same(module(x), model(x), rtol=1e-4, atol=1e-4)
        assert not vars(x)


@torch.no_grad()
def test_a_later_call_leaves_a_compiled_result_alone():
    assert_appends(fxs.Surgery(Appending().eval(), torch.ones(1)).module(compile=True))


def test_dynamic_sizes_compile_once(compilations):
    sizes = ({0: torch.export.Dim("rows")},)
    s = fxs.Surgery(lambda x: x.sin(), torch.randn(4, 8), dynamic_shapes=sizes)
    for rows in (4, 9, 33):
        s.module(compile=True)(torch.randn(rows, 8))
    assert len(compilations) == 1


def test_many_programs_meet_no_limit(compilations):
    for number in range(12):
        module = fxs.Surgery(lambda x, n=number: x + n, torch.zeros(2)).module(compile=True)
        assert module(torch.zeros(2))[0] == number
    assert len(compilations) == 12


def test_a_compilers_failure_names_the_way_out(monkeypatch):
    monkeypatch.setattr(compiler_shims, "compile_with_inductor", lambda *_: 1 / 0)
    model, x = nested()
    s = fxs.Surgery(model, (x,))
    with pytest.raises(fxs.SurgeryError, match=r"ZeroDivisionError.*Leave compile=True off"):
        s.module(compile=True)(x)
    result = s.optimize(compile=True, device="cpu")
    assert "ZeroDivisionError" in result.decisions[-1].reason and "compiled" not in result.summary
    assert_same(result.module()(x), model(x))


def clock(monkeypatch, compiled):
    def times(variants, *_):
        return [Timing((compiled if form.compile else 100,) * 7) for _, form in variants]

    monkeypatch.setattr(stopwatch, "time_programs", times)


@pytest.mark.parametrize(("milliseconds", "kept"), [(50, True), (200, False)])
def test_optimize_compiles_once_and_ships_what_it_timed(
    monkeypatch, compilations, milliseconds, kept
):
    clock(monkeypatch, milliseconds)
    model, (ids,) = demo.tiny_llama(1, torch.float32)
    result = fxs.Surgery(model, (ids,)).optimize(compile=True, device="cpu")
    assert (result.decisions[-1].name, result.decisions[-1].kept) == ("compile", kept)
    assert result.speedup == (2 if kept else 1) and ("compiled" in result.summary) == kept
    with torch.no_grad():
        assert_same(result.module()(ids), model(ids))
    assert len(compilations) == 1


def test_optimize_drops_a_compilation_that_is_wrong(monkeypatch):
    def miscompiled(graph_module, *_):
        return lambda *values: [each * 1.001 for each in graph_module(*values)]

    clock(monkeypatch, 50)
    monkeypatch.setattr(compiler_shims, "compile_with_inductor", miscompiled)
    model, x = nested()
    result = fxs.Surgery(model, (x,)).optimize(compile=True, device="cpu")
    assert "against float64" in result.decisions[-1].reason
    assert_same(result.module()(x), model(x))


def test_summary_and_decision_come_from_one_measurement(monkeypatch):
    s = fxs.Surgery(*demo.tiny_llama(1, torch.float32))
    noisy = Timing((1, 1, 1, 286, 300, 300, 300))

    def times(variants, *_):
        (old, _), (new, _) = variants
        whole = old.first is s.original and len(new.first.nodes) < len(old.first.nodes) - 30
        return [Timing((100,) * 7), noisy if whole else Timing((100,) * 7)]

    monkeypatch.setattr(stopwatch, "time_programs", times)
    result = s.optimize(device="cpu")
    assert "all together were slower" in str(result)
    assert result.speedup == 1 and s.steps == ()


def test_profile_times_the_compiled_module(compilations):
    s = fxs.Surgery(*nested())
    s.bypass("relu")
    assert "compiled" in s.profile(compile=True, device="cpu").summary
    assert len(compilations) == 2


def test_branches_compile_and_older_tracers_work(compilations):
    def branching(x):
        return torch.cond(x.sum() > 0, torch.sin, torch.cos, (x,))

    x = -torch.ones(2)
    assert_same(fxs.Surgery(branching, -x).module(compile=True)(x), x.cos())
    model, x = nested()
    module = fxs.Surgery(model, (x,)).module()
    assert_same(torch.vmap(module)(x[None])[0], model(x))
    if hasattr(torch.jit, "trace"):  # It is gone from torch 2.16.
        assert_same(torch.jit.trace(module, x)(x), model(x))
