import pytest
import torch

import fxsurgery as fxs
from fxsurgery import ops, passes
from tests.passes.support import BF16, EXACT, FP8, calls, refusal, rewritten
from tests.support import assert_same, reloaded

fuse = passes.fuse_quant
ENGINE = ("engine::silu_and_mul", "engine::static_scaled_fp8_quant", "engine::silu_and_mul_quant")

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


def serving(namespace, with_product=False, **options):
    def model(packed, scale):
        shape = (packed.shape[0], packed.shape[1] // 2)
        product, codes = packed.new_empty(shape), packed.new_empty(shape, dtype=FP8)
        namespace.silu_and_mul(product, packed)
        namespace.static_scaled_fp8_quant(codes, product, scale, **options)
        return (codes, product) if with_product else codes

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


def test_a_group_shape_is_refused():
    model = serving(torch.ops.engine, group_shape=[1, 16])
    assert "group_shape" in refusal(model, inputs(), fuse(serving_ops=ENGINE))


def test_a_product_that_is_used_elsewhere_is_refused():
    assert "also" in refusal(serving(torch.ops.fxsurgery, with_product=True), inputs(), fuse)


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
