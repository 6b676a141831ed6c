import functools

import pytest
import torch
import torch.nn.functional as F

import fxsurgery as fxs
from fxsurgery import demo, passes
from fxsurgery.ir import nodes
from tests.cases import CASES
from tests.support import assert_same, count, family_surgery, spell_swiglu, use_rms_norm

exir = pytest.importorskip("executorch.exir")
SDPA = torch.ops.aten.scaled_dot_product_attention.default


@functools.cache
def edge_llama(dtype):
    return fxs.Surgery(*demo.tiny_llama(1, dtype)).to_edge()


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_the_same_patterns_match_the_edge_form(dtype):
    @fxs.rule(pattern=lambda x, w: F.linear(x, w))
    def by_matmul(x, w):
        return x @ w.T

    s = fxs.Surgery(edge_llama(dtype))
    assert s.program.dialect.name == "edge"
    rules = (use_rms_norm, spell_swiglu, by_matmul)
    assert [len(s.apply(rule).matches) for rule in rules] == [3, 1, 8]
    calls = [node for node in s.program.graph.nodes if node.op == "call_function"]
    assert all(nodes.is_edge_op(n.target) or nodes.op_name(n) == "scalar_tensor" for n in calls)
    if dtype == torch.float32:
        model, inputs = demo.tiny_llama(1, dtype)
        assert_same(s.to_edge().exported_program().module()(*inputs), model(*inputs))


def test_every_norm_of_a_hugging_face_llama_in_edge_form():
    unchecked = exir.EdgeCompileConfig(_check_ir_validity=False)
    assert len(fxs.Surgery(family_surgery("Llama").to_edge(unchecked)).find(use_rms_norm)) == 5


@pytest.mark.parametrize(
    "name", ["sdpa_fully_masked_row", "sdpa_grouped_query", "sdpa_dynamic_causal"]
)
def test_decomposed_attention_runs_in_the_executorch_runtime(name):
    from executorch.runtime import Runtime

    module, inputs = CASES[name].build()
    exported = torch.export.export(module, inputs, dynamic_shapes=CASES[name].dynamic_shapes)
    s = fxs.Surgery(
        exir.to_edge(exported, compile_config=exir.EdgeCompileConfig(preserve_ops=[SDPA]))
    )
    assert len(s.apply(passes.decompose_sdpa).matches) == 1
    assert count(s, "scaled_dot_product_attention") == 0
    inputs = CASES[name].other_inputs() if CASES[name].other_inputs else inputs
    program = Runtime.get().load_program(s.to_edge().to_executorch().buffer)
    assert_same(program.load_method("forward").execute(list(inputs)), module(*inputs))


def test_an_edge_program_is_not_written_to_a_file_that_could_not_be_read(tmp_path):
    with pytest.raises(fxs.ExportError, match=r"exir\.save"):
        fxs.Surgery(edge_llama(torch.float32)).save(tmp_path / "m.pt2")


def test_fp8_is_refused_by_name():
    s = fxs.Surgery(lambda x: x.to(torch.float8_e4m3fn), (torch.randn(4),))
    with pytest.raises(fxs.ExportError, match="no FP8"):
        s.to_edge()
