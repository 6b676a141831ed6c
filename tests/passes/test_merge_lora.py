import pytest
import torch
import torch.nn.functional as F
from torch import nn

import fxsurgery as fxs
from fxsurgery import passes
from tests.support import assert_same, count


class Adapted(nn.Module):
    """Spelled as peft spells it."""

    def __init__(self, adapters=1, dtype=torch.float32, between=None, bias=False):
        super().__init__()
        self.base = nn.Linear(32, 24, dtype=dtype)
        self.down = nn.ModuleList(nn.Linear(32, 4, bias=bias) for _ in range(adapters))
        self.up = nn.ModuleList(nn.Linear(4, 24, bias=bias) for _ in range(adapters))
        self.dropout, self.between = nn.Dropout(0.1), between or nn.Identity()
        self.eval()

    def forward(self, x):
        result = self.base(x)
        for down, up in zip(self.down, self.up, strict=True):
            result = result + up(self.between(down(self.dropout(x.float())))) * 2.0
        return result.to(x.dtype)


@pytest.mark.parametrize("lowered", [False, True])
@pytest.mark.parametrize("options", [{}, {"adapters": 2, "bias": True}, {"dtype": torch.bfloat16}])
def test_adapters_become_one_linear(options, lowered):
    model = Adapted(**options)
    x = torch.randn(2, 5, 32).to(model.base.weight.dtype)
    exported = torch.export.export(model, (x,))
    s = fxs.Surgery(exported.run_decompositions() if lowered else exported)
    step = s.apply(passes.merge_lora)
    assert len(step.matches) == 1, step
    assert sum(count(s, op) for op in ("linear", "addmm", "mm")) == 1
    assert sum(weight.numel() for weight in s.program.weights.values()) == 33 * 24
    s.verify().raise_if_failed(strict=True)
    if x.dtype == torch.float32:
        assert_same(s.module()(x), model(x))


def test_bare_matrices_and_dynamic_sizes():
    weight, down, up = torch.randn(8, 8) / 4, torch.randn(8, 2) / 4, torch.randn(2, 8)

    def model(x):
        return (0.5 * (x @ down)) @ up + F.linear(x, weight)

    s = fxs.Surgery(model, torch.randn(3, 8), dynamic_shapes=[{0: torch.export.Dim("rows")}])
    assert s.apply(passes.merge_lora).matches
    x = torch.randn(7, 8)
    assert_same(s.module()(x), model(x))


def test_a_branch_that_is_not_linear_stays():
    assert not fxs.Surgery(Adapted(between=nn.ReLU()), torch.randn(2, 32)).find(passes.merge_lora)


def test_a_quantised_weight_is_refused():
    codes, down, up = torch.ones(8, 8, dtype=torch.int8), torch.randn(8, 2), torch.randn(2, 8)
    s = fxs.Surgery(lambda x: F.linear(x, codes * 0.1) + x @ down @ up, torch.randn(3, 8))
    found = s.find(passes.merge_lora)
    assert not found and "quantised" in found.refusals[0].reason
