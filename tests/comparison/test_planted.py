"""Differences planted in bf16 models are named by their module, and spellings are not."""

import copy
import functools

import pytest
import torch

import fxsurgery as fxs
from benchmarks.compare import PLANTED, build, rewritten

IDS = torch.randint(3, 96, (2, 12), generator=torch.Generator().manual_seed(0))
CASES = [(family, *case) for family, cases in PLANTED.items() for case in cases]
model = functools.cache(build)


@functools.cache
def program(family, *options):
    return fxs.Surgery(model(family, *options), IDS).program


def planted(family, *plants):
    changed = copy.deepcopy(model(family))
    for plant in plants:
        plant(changed)
    return changed


def modules(result):
    return [row.module for row in result.differences]


@pytest.mark.parametrize(
    ("family", "_", "path", "plant"), CASES, ids=[f"{c[0]} {c[1]}" for c in CASES]
)
def test_a_planted_difference_is_named_alone(family, _, path, plant):
    assert modules(fxs.compare(program(family), planted(family, plant))) == [path]


def test_two_differences_are_found_across_spellings_and_dtypes():
    (_, first, one), (_, second, other) = PLANTED["llama"][7], PLANTED["llama"][1]
    changed = fxs.Surgery(planted("llama", one, other), IDS)
    result = fxs.compare(program("llama", "eager", torch.float32), changed)
    assert modules(result) == [first, second]
    assert "q_proj.weight is transposed in b" in result.first.reason
    assert "1e-06 in a, 1.1e-06 in b" in result.differences[1].reason
    fused = fxs.compare(rewritten(program("llama")), changed)
    assert modules(fused) == ["layers.0.self_attn", second]


@pytest.mark.parametrize("family", ["llama", "bert"])
def test_eager_attention_is_sdpa(family):
    result = fxs.compare(program(family, "eager"), program(family))
    assert result.ok and result.first is None and len(result.rows) > 20


def test_our_passes_and_another_dtype_change_nothing():
    result = fxs.compare(program("llama", "eager", torch.float32), rewritten(program("llama")))
    assert result.ok
    assert result.rows[-1].error < 1e-12 and 1e-3 < result.rows[-1].drift < 1e-1


@pytest.mark.edge
def test_the_edge_form_is_the_model():
    pytest.importorskip("executorch.exir")
    edge = fxs.Surgery(program("llama")).to_edge()
    assert fxs.compare(program("llama"), edge).ok
    _, path, plant = PLANTED["llama"][0]
    result = fxs.compare(edge, planted("llama", plant), IDS)
    assert modules(result) == [path] and "1e-05 in b" in result.first.reason
