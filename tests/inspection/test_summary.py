import pytest
import torch
import torch.nn.functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode

import fxsurgery as fxs
from fxsurgery.inspection.summary import summary
from tests.support import family_surgery, hugging_face


def counted_by_torch(function, *args):
    with sdpa_kernel(SDPBackend.MATH), FlopCounterMode(display=False) as counter:
        function(*args)
    return counter.get_total_flops()


def total(function, *args, **options):
    return summary(fxs.Surgery(function, args, **options).program).total


def test_llama_agrees_with_torch():
    model, args, _ = hugging_face("Llama")
    program = family_surgery("Llama").program
    by_module, by_op = summary(program), summary(program, by="op")
    assert by_module.total == by_op.total
    assert by_module.total.flops == counted_by_torch(model, *args)
    assert by_module.total.parameters == model.num_parameters()
    assert by_module["model.layers.1.mlp"].flops == 3 * 2 * 24 * 64 * 128
    assert by_op["linear"].ops == 15
    assert summary(program, within="*.mlp").total.parameters == 2 * 3 * 64 * 128
    rows = [line.split()[0] for line in repr(summary(program, depth=1)).splitlines()[2:]]
    assert rows == ["model", "lm_head", "total"]
    with pytest.raises(fxs.SurgeryError, match="Did you mean 'lm_head'"):
        by_module["lmhead"]


@pytest.mark.parametrize(
    ("function", "shapes"),
    [
        (lambda x, w: F.conv2d(x, w, groups=2, stride=2), [(2, 4, 9, 9), (6, 2, 3, 3)]),
        (lambda x, w: F.conv_transpose1d(x, w, stride=2), [(2, 4, 9), (4, 6, 3)]),
        (lambda a, b: torch.einsum("bij,jk->bik", a, b), [(2, 3, 4), (4, 5)]),
        (lambda c, a, b: torch.addmm(c, a, b), [(5,), (3, 4), (4, 5)]),
    ],
)
def test_flops_agree_with_torch(function, shapes):
    args = [torch.randn(shape) for shape in shapes]
    assert total(function, *args).flops == counted_by_torch(function, *args) > 0


def test_bytes():
    x = torch.randn(4, 8)
    assert total(lambda x: x.t()[1:], x).bytes == 0
    assert total(lambda x: x.t().reshape(-1), x).bytes == 2 * 128
    assert total(lambda x: x + x[:1].expand(4, 8), x).bytes == 128 + 32 + 128
    assert total(lambda x, i: F.embedding(i, x), x, torch.tensor([1])).bytes == 32 + 8 + 32


def test_dynamic_sizes_give_formulas_and_stay_dynamic():
    def function(x, w):
        return torch.einsum("ij,jk->ik", x @ w, w)

    shapes = ({0: torch.export.Dim("n")}, None)
    s = fxs.Surgery(function, (torch.ones(5, 3), torch.ones(3, 3)), dynamic_shapes=shapes)
    flops = summary(s.program).total.flops
    (symbol,) = flops.free_symbols
    assert flops == 36 * symbol
    assert "36*n" in repr(summary(s.program))
    assert s.module()(torch.ones(7, 3), torch.ones(3, 3)).shape == (7, 3)


def test_tied_weights_count_once():
    model = torch.nn.Sequential(*(torch.nn.Linear(4, 4, bias=False) for _ in range(2))).eval()
    model[1].weight = model[0].weight
    assert total(model, torch.ones(1, 4)).parameters == 16


def test_an_operator_without_a_formula_is_named():
    @torch.library.custom_op("summary_test::opaque", mutates_args=())
    def opaque(x: torch.Tensor) -> torch.Tensor:
        return x @ x

    opaque.register_fake(torch.empty_like)
    program = fxs.Surgery(lambda x: opaque(x), (torch.ones(2, 2),)).program
    assert "FLOPs leave out summary_test.opaque" in repr(summary(program))
