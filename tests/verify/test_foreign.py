import dataclasses

import pytest
import torch
from torch import nn

import fxsurgery as fxs
from fxsurgery import demo
from fxsurgery.rewrite import foreign
from fxsurgery.verify.verification import verify

aten = torch.ops.aten


def verified(program, action, **options):
    return verify(program, [foreign.apply(program, action, **options)])


def respelling_rsqrt(exponent_in_layer_1):
    def respell(graph):
        for node in graph.find_nodes(op="call_function", target=aten.rsqrt.default):
            chosen = "layers.1.post_attention_layernorm" in str(node.meta["nn_module_stack"])
            node.target = aten.pow.Tensor_Scalar
            node.args = (node.args[0], exponent_in_layer_1 if chosen else -0.5)

    return respell


@pytest.fixture(scope="module")
def program():
    return fxs.Surgery(*demo.tiny_llama(2)).program


def test_a_right_pass_passes_at_its_sites_and_as_a_whole(program):
    report = verified(program, respelling_rsqrt(-0.5))
    assert [verdict.ok for verdict in report.verdicts] == [True] * 6
    assert report.verdicts[-1].site is None and report.verdicts[-1].function_error < 1e-12


def test_a_wrong_pass_fails_at_the_one_site(program):
    report = verified(program, respelling_rsqrt(-0.5001))
    assert [failure.module for failure in report.failures] == ["layers.1.post_attention_layernorm"]


def test_a_change_that_no_site_covers_is_caught_on_the_whole_step(program, tmp_path):
    step = foreign.apply(program, respelling_rsqrt(-0.5001))
    (failure,) = verify(program, [dataclasses.replace(step, sites=step.sites[:2])]).failures
    assert failure.site is None and "not the same function" in failure.reason
    script = failure.write_script(tmp_path / "bug.py")
    with pytest.raises(AssertionError, match="relative error"):
        exec(script.read_text(), {"__file__": str(script)})


def test_a_lossy_pass_is_not_vouched_for_outside_its_sites(program):
    report = verified(program, respelling_rsqrt(-0.501), accuracy="lossy")
    assert [verdict.ok for verdict in report.verdicts] == [True] * 5 + [None]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(("factor", "ok"), [(0.3, True), (0.31, False)])
def test_a_pass_that_changes_a_weight(factor, ok, dtype):
    class Scaled(nn.Linear):
        def forward(self, x):
            return (super().forward(x) * 0.3).tanh()

    def fold(exported_program):
        (scaling,) = exported_program.graph.find_nodes(op="call_function", target=aten.mul.Tensor)
        scaling.replace_all_uses_with(scaling.args[0])
        exported_program.graph.erase_node(scaling)
        exported_program.state_dict["weight"].data.mul_(factor)

    s = fxs.Surgery(Scaled(64, 16, bias=False).to(dtype).eval(), torch.randn(8, 64).to(dtype))
    report = verified(s.program, fold)
    assert report.ok == ok and not report.unchecked, report
