import pytest
import torch
import torch.nn.functional as F
from torch.export import Dim

import fxsurgery as fxs
from fxsurgery import passes
from tests.cases import CASES, Sdpa
from tests.support import assert_same, case_surgery, count, reloaded


def decomposed(s):
    step = s.apply(passes.decompose_sdpa)
    assert (len(step.matches), step.refusals) == (1, ())
    assert count(s, "scaled_dot_product_attention") == 0
    return reloaded(s)


@pytest.mark.parametrize("name", [name for name in CASES if name.startswith("sdpa_")])
def test_no_shared_case_is_refused(name):
    module, inputs = CASES[name].build()
    rewritten = decomposed(case_surgery(name))
    for given in (inputs, *([CASES[name].other_inputs()] if CASES[name].other_inputs else [])):
        torch.manual_seed(1)
        expected = module(*given)
        torch.manual_seed(1)
        assert_same(rewritten(*given), expected)


def _additive(*shape):
    mask = torch.randn(shape)
    mask[..., 1, :] = -torch.inf
    return mask


@pytest.mark.parametrize(
    ("shapes", "mask", "options"),
    [
        ([(5, 8), (7, 8), (7, 3)], None, {}),
        ([(2, 9, 8), (2, 4, 8), (2, 4, 8)], None, {"is_causal": True}),
        ([(2, 3, 4, 5, 8), (2, 3, 2, 7, 8), (2, 3, 1, 7, 8)], None, {"enable_gqa": True}),
        ([(2, 4, 5, 8), (1, 4, 7, 8), (1, 4, 7, 8)], _additive(5, 7), {"scale": -0.3}),
        ([(2, 4, 5, 8), (2, 4, 7, 8), (2, 4, 7, 8)], _additive(2, 1, 5, 1), {}),
        ([(2, 4, 5, 8), (2, 4, 0, 8), (2, 4, 0, 8)], None, {}),
    ],
)
def test_ranks_broadcasting_and_float_masks(shapes, mask, options):
    inputs = (*map(torch.randn, shapes), *([] if mask is None else [mask]))
    module = Sdpa(**options).eval()
    assert_same(decomposed(fxs.Surgery(module, inputs))(*inputs), module(*inputs))


def test_half_precision_scores_do_not_overflow():
    q = (torch.randn(1, 2, 5, 64) * 100).half()
    result = decomposed(fxs.Surgery(Sdpa().eval(), (q, q, q)))(q, q, q)
    assert_same(result, F.scaled_dot_product_attention(*[q.double()] * 3).half())


def test_the_default_scale_follows_a_dynamic_head_size():
    size = {3: Dim.DYNAMIC}
    s = fxs.Surgery(Sdpa().eval(), tuple(torch.randn(3, 2, 3, 5, 8)), dynamic_shapes=(size,) * 3)
    other = tuple(torch.randn(3, 2, 3, 5, 20))
    assert_same(decomposed(s)(*other), F.scaled_dot_product_attention(*other))
