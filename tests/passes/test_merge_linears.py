import pytest
import torch
import torch.nn.functional as F
from torch import nn

import fxsurgery as fxs
from fxsurgery import demo, passes
from tests.passes.support import calls, check_on_edge_llama, normal, refusal, rewritten
from tests.support import assert_same, count, reloaded

merge = passes.merge_linears


class Projections(nn.Module):
    def __init__(self):
        super().__init__()
        self.q, self.k, self.v = nn.Linear(8, 12), nn.Linear(8, 4, bias=False), nn.Linear(8, 4)

    def forward(self, x):
        return self.q(x), self.k(x).flatten(), self.v(x).tanh()


def test_the_old_weights_leave():
    model, inputs = demo.MLP(8), normal((2, 3, 8))
    s = rewritten(model, inputs, merge)
    assert calls(s) == ["linear", "split_with_sizes", "silu", "mul", "linear"]
    assert set(s.exported().state_dict) == {"merged_weight", "down_proj.weight"}
    assert_same(reloaded(s)(*inputs), model(*inputs))


def test_uneven_widths_a_missing_bias_and_parts_that_are_returned():
    model, length = Projections(), torch.export.Dim("length")
    s = rewritten(model, normal((2, 3, 8)), merge, dynamic_shapes=({1: length},))
    assert count(s, "linear") == 1
    x = torch.randn(2, 5, 8)
    q, k, _ = results = s.module()(x)
    assert_same(results, model(x))
    assert q.is_contiguous() and q.untyped_storage().data_ptr() != k.untyped_storage().data_ptr()


def test_merging_and_quantising_commute():
    model, inputs = Projections(), normal((2, 3, 8))
    results = []
    for order in ((merge, passes.quantize_fp8), (passes.quantize_fp8, merge)):
        s = fxs.Surgery(model, inputs)
        for each in order:
            s.apply(each)
        assert count(s, "fxsurgery.scaled_linear") == count(s, "fxsurgery.quantize") == 1
        results.append(s.module()(*inputs))
    assert_same(*results)


def test_a_weight_that_is_an_input_stays_apart():
    class WithGiven(Projections):
        def forward(self, x, given):
            return F.linear(x, given), super().forward(x)

    inputs = normal((3, 8), (5, 8))
    s = rewritten(WithGiven(), inputs, merge)
    assert count(s, "linear") == 2
    assert "given is an input" in s.steps[0].refusals[0].reason


def test_linears_of_other_blocks_stay_apart():
    class Blocks(nn.Module):
        def __init__(self):
            super().__init__()
            self.first, self.second = Projections(), Projections()

        def forward(self, x):
            return self.first(x), self.second(x)

    assert count(rewritten(Blocks(), normal((3, 8)), merge, 2), "linear") == 2


def test_nested_graphs_are_refused():
    class Branches(Projections):
        def forward(self, x):
            return torch.cond(x.sum() > 0, lambda x: self.k(x) * self.v(x), self.v, (x,))

    assert "nested graph" in refusal(Branches(), normal((3, 8)), merge)


@pytest.mark.edge
def test_edge_form():
    s = check_on_edge_llama(merge, 2)
    assert count(s, "split_with_sizes_copy") == 2
