import pytest
import torch
import torch.nn.functional as F
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils._python_dispatch import TorchDispatchMode

from fxsurgery import ops
from fxsurgery.passes.weights.grids import Format, nearest
from fxsurgery.verify import large_weights
from fxsurgery.verify.float64 import Float64

CPU, AT_ONCE = torch.device("cpu"), 64 * 12


def scaled(x, weight, bias, scaling):
    codes, scale = ops.quantize.reference(x, None, "fp8_e4m3,token")
    return codes, scale, *ops.quantize.reference(weight, None, f"fp8_e4m3,{scaling}"), bias


def scaled_linear(*operands):
    return ops.scaled_linear(*operands, torch.float32)


# The weight is square, so that sizes cannot tell its axes apart.
SPELLINGS = {
    "linear": (torch.ops.aten.linear.default, lambda *given: given),
    "no bias": (lambda x, w: F.linear(x, w), lambda x, w, b: (x, w)),
    "matmul": (lambda x, w: x[None] @ w.t(), lambda x, w, b: (x, w)),
    "mm": (torch.mm, lambda x, w, b: (x, w)),
    "addmm": (torch.addmm, lambda x, w, b: (b, x, w)),
    "addmm of a column": (torch.addmm, lambda x, w, b: (x[:, :1], x, w)),
    "per channel": (scaled_linear, lambda *given: scaled(*given, "token")),
    "per tensor": (scaled_linear, lambda *given: scaled(*given, "tensor")),
    "packed": (ops.packed_linear, lambda x, w, b: (x, *nearest(w, Format("int8")), b)),
}


class Widest(TorchDispatchMode):
    elements = 0

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **(kwargs or {}))
        if getattr(result, "dtype", None) == torch.float64:
            self.elements = max(self.elements, result.numel())
        return result


@pytest.mark.parametrize(("function", "operands"), SPELLINGS.values(), ids=SPELLINGS)
def test_a_product_in_pieces_is_the_whole_one(monkeypatch, function, operands):
    given = operands(torch.randn(3, 64), torch.randn(64, 64), torch.randn(64))
    graph_module = make_fx(lambda *xs: function(*xs), pre_dispatch=True)(*given)
    expected = Float64(CPU, strict=True).run(graph_module, given)
    monkeypatch.setattr(large_weights, "_ELEMENTS_AT_ONCE", AT_ONCE)
    with Widest() as widest:
        found = Float64(CPU, strict=True).run(graph_module, given)
    torch.testing.assert_close(found, expected, rtol=1e-12, atol=1e-12)
    assert widest.elements == AT_ONCE
