import pytest
import torch

import fxsurgery as fxs
from fxsurgery import adapters, ops, passes
from fxsurgery.ops.registration import record_implementations
from tests.passes.support import BF16, EXACT, FP8, calls, refusal, rewritten
from tests.support import assert_same, reloaded

fuse = passes.fuse_quant
ENGINE = ("engine::silu_and_mul", "engine::static_scaled_fp8_quant", "engine::silu_and_mul_quant")
UNCACHED = {"fx_graph_cache": False}  # A cached graph is fused already, and the pass would not run.

_LIBRARY = torch.library.Library("engine", "FRAGMENT")
for _op, _schema in [
    (ops.silu_and_mul, "silu_and_mul(Tensor! result, Tensor input) -> ()"),
    (
        ops.static_scaled_fp8_quant,
        "static_scaled_fp8_quant(Tensor! result, Tensor input, Tensor scale,"
        " int[]? group_shape=None) -> ()",
    ),
    (
        ops.silu_and_mul_quant,
        "silu_and_mul_quant(Tensor! result, Tensor input, Tensor scale) -> ()",
    ),
]:
    _LIBRARY.define(_schema)
    # As in vLLM, there is a kernel for one device and no fake implementation.
    _LIBRARY.impl(_schema.partition("(")[0], lambda *a, op=_op: op.reference(*a[:3]), "CPU")


def serving(namespace, with_matmul=False, **options):
    def model(packed, scale):
        shape = (packed.shape[0], packed.shape[1] // 2)
        product, codes = packed.new_empty(shape), packed.new_empty(shape, dtype=FP8)
        namespace.silu_and_mul(product, packed)
        namespace.static_scaled_fp8_quant(codes, product, scale, **options)
        return (codes, product) if with_matmul else codes

    return model


def inputs():
    return torch.randn(4, 32).to(BF16), torch.tensor([0.02])


def test_our_ops():
    model, given = serving(torch.ops.fxsurgery), inputs()
    s = rewritten(model, given, fuse, **EXACT)
    assert calls(s) == ["new_empty", "fxsurgery.silu_and_mul_quant"]
    assert_same(reloaded(s)(*given), model(*given), **EXACT)


def test_an_engines_own_ops():
    s = rewritten(serving(torch.ops.engine), inputs(), fuse(serving_ops=ENGINE), **EXACT)
    assert calls(s) == ["new_empty", "engine.silu_and_mul_quant"]


@pytest.mark.parametrize("v2", [False, True])
def test_it_fires_in_every_compilation(v2):
    model, rewrite = serving(torch.ops.fxsurgery), adapters.inductor_pass(fuse)
    options = {
        **UNCACHED,
        "post_grad_custom_pre_pass": rewrite,
        "enable_auto_functionalized_v2": v2,
    }
    for compilations, dynamic in enumerate([False, False, True], start=1):
        torch.compiler.reset()
        compiled = torch.compile(model, fullgraph=True, dynamic=dynamic, options=options)
        given = inputs()
        with record_implementations() as ran:
            result = compiled(*given)
        assert list(ran) == ["fxsurgery::silu_and_mul_quant"], rewrite.runs
        assert rewrite.matches == compilations
        assert_same(result, model(*given), **EXACT)


@pytest.mark.parametrize("options", [{}, {"group_shape": (-1, -1)}])
def test_an_engines_own_ops_in_a_compilation(options):
    model, given = serving(torch.ops.engine, **options), inputs()
    rewrite = adapters.inductor_pass(fuse(serving_ops=ENGINE))
    torch.compiler.reset()
    compiled = torch.compile(model, options={**UNCACHED, "post_grad_custom_post_pass": rewrite})
    assert_same(compiled(*given), model(*given), **EXACT)
    assert rewrite.matches == 1, rewrite.runs


def test_the_group_shape_of_a_whole_tensor_has_a_rule_of_its_own():
    model, action = serving(torch.ops.engine, group_shape=(-1, -1)), fuse(serving_ops=ENGINE)
    s = rewritten(model, inputs(), action, **EXACT)
    assert calls(s) == ["new_empty", "engine.silu_and_mul_quant"]
    assert "group_shape" in refusal(model, inputs(), action.with_rules("silu_and_mul_quant"))


def test_a_group_per_row_is_refused():
    model = serving(torch.ops.engine, group_shape=(1, -1))
    assert "group_shape" in refusal(model, inputs(), fuse(serving_ops=ENGINE))


def test_a_group_shape_is_refused():
    model = serving(torch.ops.engine, group_shape=[1, 16])
    assert "group_shape" in refusal(model, inputs(), fuse(serving_ops=ENGINE))


def test_a_product_that_is_used_elsewhere_is_refused():
    assert "also" in refusal(serving(torch.ops.fxsurgery, with_matmul=True), inputs(), fuse)


@pytest.mark.parametrize(
    ("names", "message"),
    [
        (ENGINE[:2], "three operators"),
        (("engine::missing", *ENGINE[1:]), "no operator 'engine::missing'"),
        ((torch.ops.aten.mul.Tensor, *ENGINE[1:]), "writes to result"),
    ],
)
def test_bad_names(names, message):
    with pytest.raises(fxs.RuleError, match=message):
        fuse(serving_ops=names)
