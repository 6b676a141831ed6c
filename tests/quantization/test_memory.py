import gc
import weakref

import pytest
import torch
from torch import nn

import fxsurgery as fxs
from fxsurgery import passes
from tests.passes.support import EXACT
from tests.support import assert_same


class Pair(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Linear(64, 64, bias=False), nn.Linear(64, 64, bias=False)

    def forward(self, x):
        return self.first(x).relu() * self.second(x)


def watched(weights):
    return [weakref.ref(weight.untyped_storage()) for weight in weights.values()]


def alive(references):
    gc.collect()
    return [each() is not None for each in references]


def test_earlier_steps_drop_cheap_weights_and_undo_gives_the_same_bits():
    s, x = fxs.Surgery(Pair(), torch.randn(4, 64)), torch.randn(4, 64)
    made, copies = [], []
    for action in (passes.merge_linears, passes.quantize_fp8):
        s.apply(action)
        made.append(watched(s.program.weights))
        copies.append({name: weight.clone() for name, weight in s.program.weights.items()})
    assert alive(made[0]) == [False] and alive(made[1]) == [True, True]
    assert s.verify().ok and s.steps[1].diff.changes
    s.jump(0)
    assert not any(alive(made[1]))
    for count in (2, 1):
        s.jump(count)
        assert_same(dict(s.program.weights), copies[count - 1], **EXACT)
    assert_same(s.module()(x), fxs.Surgery(s.original).module()(x))


def test_another_history_keeps_the_weights_that_it_shares():
    s = fxs.Surgery(Pair(), torch.randn(4, 64))
    s.apply(passes.merge_linears)
    other, merged = fxs.Surgery(s.program), watched(s.program.weights)
    s.undo()
    assert alive(merged) == [True] and other.apply(passes.quantize_weights).matches


@pytest.mark.parametrize("last", [passes.merge_linears, passes.quantize_weights], ids=repr)
def test_a_module_keeps_only_its_own_weights(last):
    s = fxs.Surgery(Pair(), x := torch.randn(4, 64))
    originals = watched(s.program.weights)
    s.apply(last)
    module = s.module()
    expected = module(x)
    del s
    assert not any(alive(originals)) and torch.equal(module(x), expected)


@pytest.mark.gpu
def test_calibrated_weights_wait_in_host_memory():
    s = fxs.Surgery(Pair().cuda(), x := torch.randn(4, 64, device="cuda"))
    s.apply(passes.quantize_weights(to="int4", calibration=[x]))
    expected, codes = s.module()(x), watched(s.program.weights)
    s.undo()
    assert not any(alive(codes))
    s.redo()
    assert torch.equal(s.module()(x), expected)
