import gc
import importlib
import weakref

import pytest
import torch
from torch import nn

import fxsurgery as fxs
from fxsurgery import passes
from fxsurgery.ir import stored
from fxsurgery.optimize.judge import Judge
from tests.passes.support import EXACT
from tests.support import assert_same, count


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
    for applied in (2, 1):
        s.jump(applied)
        assert_same(dict(s.program.weights), copies[applied - 1], **EXACT)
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


class Deep(nn.Module):
    def __init__(self):
        super().__init__()
        self.pairs = nn.ModuleList(Pair() for _ in range(12))

    def forward(self, x):
        for pair in self.pairs:
            x = x + pair(x).tanh()
        return x


@pytest.fixture
def held_bytes(monkeypatch):
    """What computed weights take, each time that one is made. Any amount counts as plenty."""
    monkeypatch.setattr(stored, "PLENTY", 1)
    noted, spares, totals = stored.Spare._noted, weakref.WeakSet(), [0]

    def counted(spare, tensor):
        noted(spare, tensor)
        spares.add(spare)
        totals.append(sum(each.nbytes for each in spares if each.seen() is not None))
        return tensor

    monkeypatch.setattr(stored.Spare, "_noted", counted)
    return totals


def test_optimize_never_holds_the_merged_weights_and_their_codes_at_once(held_bytes, monkeypatch):
    def only_weights_change(self, candidate, pairs):
        return "" if candidate.replaces_weights or not candidate.passes else "no"

    monkeypatch.setattr(Judge, "too_slow", only_weights_change)
    model, x = Deep().eval(), torch.randn(32, 64)
    s, by_hand = (fxs.Surgery(model, x) for _ in range(2))
    s.optimize(lossy=True, device="cpu")
    assert [step.name for step in s.steps] == ["merge_linears", "quantize_fp8"]
    assert max(held_bytes) <= by_hand.entries.weight_bytes
    by_hand.replay(s.recipe)
    assert_same(dict(s.program.weights), dict(by_hand.program.weights), **EXACT)


def test_verify_makes_an_earlier_steps_weights_one_at_a_time(held_bytes):
    s = fxs.Surgery(Deep().eval(), torch.randn(32, 64))
    s.apply(passes.merge_linears)
    merged = s.entries.weight_bytes
    s.apply(passes.quantize_fp8)
    held_bytes.clear()
    assert s.verify(device="cpu").ok
    assert max(held_bytes) <= s.entries.weight_bytes + merged / 4


@pytest.mark.parametrize("transposed", [False, True])
def test_a_large_weight_is_quantised_in_pieces_to_the_same_bits(monkeypatch, transposed):
    class Product(nn.Module):
        def __init__(self):
            super().__init__()
            self.weight = nn.Parameter(torch.randn((64, 80) if transposed else (80, 64)))

        def forward(self, x):
            return x @ self.weight if transposed else nn.functional.linear(x, self.weight)

    model, x = Product(), torch.randn(32, 64)
    whole, pieces = fxs.Surgery(model, x), fxs.Surgery(model, x)
    whole.apply(passes.quantize_fp8)
    source = importlib.import_module("fxsurgery.passes.quantize_fp8")
    monkeypatch.setattr(source, "_ELEMENTS_AT_ONCE", 64 * 24)
    (match,) = pieces.apply(passes.quantize_fp8).matches
    assert "cat" in match.replacement.code and count(pieces, "cat") == 0
    assert_same(dict(pieces.program.weights), dict(whole.program.weights), **EXACT)
    assert pieces.verify(device="cpu").ok


@pytest.mark.gpu
def test_calibrated_weights_wait_in_host_memory():
    s = fxs.Surgery(Pair().cuda(), x := torch.randn(4, 64, device="cuda"))
    s.apply(passes.quantize_weights(to="int4", calibration=[x]))
    expected, codes = s.module()(x), watched(s.program.weights)
    s.undo()
    assert not any(alive(codes))
    s.redo()
    assert torch.equal(s.module()(x), expected)
