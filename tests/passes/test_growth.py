"""Work follows the size of the graph. It is counted in Python calls, which no clock disturbs."""

import cProfile
import pickle
import pstats

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import fxsurgery as fxs
from fxsurgery import passes


def calls_made(work):
    with cProfile.Profile() as profile:
        work()
    return pstats.Stats(profile).total_calls


class Layers(nn.ModuleList):
    def __init__(self, wiring, count):
        super().__init__(nn.Linear(8, 8) for _ in range(count))
        self.wiring = wiring
        self.eval()

    def forward(self, x):
        return self.wiring(list(self), x)


def assert_linear(action, wiring, size):
    """Each doubling adds twice what the one before added. If quadratic, it would be four times."""
    surgeries = [fxs.Surgery(Layers(wiring, n * size), (torch.randn(8, 8),)) for n in (1, 2, 4)]
    surgeries[0].find(action)  # Fills what PyTorch caches.
    small, middle, large = (calls_made(lambda s=s: s.find(action)) for s in surgeries)
    assert large - middle < 2.3 * (middle - small)


def doubled(layers, x):
    for _ in layers:
        x = x + x
    return x.softmax(-1)


def doubled_scores(layers, x):
    return doubled(layers, x @ x) @ x


def softmax_of_each_sum(layers, x):
    scores, results = x @ x, []
    for _ in layers:
        scores = scores + x
        results.append(scores.softmax(-1) @ x)
    return results


def mask_of_masks(layers, x):
    mask = torch.ones(8, 8, dtype=torch.bool).tril() | (torch.zeros_like(x) > 0)
    for _ in layers:
        mask = mask & mask
    return (x @ x).masked_fill(~mask, -torch.inf).softmax(-1) @ x


@pytest.mark.parametrize("wiring", [doubled, doubled_scores, softmax_of_each_sum, mask_of_masks])
def test_fuse_sdpa(wiring):
    assert_linear(passes.fuse_sdpa, wiring, 24 if wiring is doubled_scores else 8)


def test_fuse_sdpa_reads_a_chain_longer_than_the_stack():
    def model(x):
        scores = x @ x
        for _ in range(1100):
            scores = scores * -1
        return scores.softmax(-1) @ x

    assert fxs.Surgery(model, (torch.randn(4, 4),)).find(passes.fuse_sdpa)


def residual(layers, x):
    for layer in layers:
        x = x + layer(x).relu() * x.sin()
    return x


def side_by_side(layers, x):
    return torch.stack([layer(x).relu() for layer in layers])


def experts(layers, x):
    pairs = zip(layers[::2], layers[1::2], strict=True)
    return sum([F.silu(gate(x)) * up(x) for gate, up in pairs])


def many_inputs(layers, x):
    return sum((x.cos() for _ in layers), layers[0](x))


def many_outputs(layers, x):
    y = layers[0](x)
    return [y + index for index in range(len(layers))]


@pytest.mark.parametrize(
    ("wiring", "size"),
    [(residual, 8), (side_by_side, 8), (experts, 20), (many_inputs, 12), (many_outputs, 8)],
)
def test_fuse_epilogue(wiring, size):
    assert_linear(passes.fuse_epilogue, wiring, size)


def bytes_of_names(program):
    """Each step hands these on, so that no name is used twice."""
    return len(pickle.dumps(program.graph._graph_namespace._used_names))


@pytest.mark.parametrize("sizes", [None, ({0: torch.export.Dim("rows")},)])
def test_a_late_step_costs_what_an_early_one_does(sizes):
    def sines(x):
        for _ in range(10):
            x = x.sin()
        return x

    again = fxs.rule(root="sin")(lambda at: at.replace(torch.sin, at.args["self"]))
    s, costs = fxs.Surgery(sines, (torch.randn(4, 4),), dynamic_shapes=sizes), []
    for steps in (3, 60):
        for _ in range(steps):
            s.apply(again)
        costs.append((calls_made(lambda: s.apply(again)), bytes_of_names(s.program)))
    (early_calls, early_bytes), (late_calls, late_bytes) = costs
    assert late_calls < 1.1 * early_calls
    assert late_bytes - early_bytes < 600 / 4  # Of the 600 names since, each takes a bit.
    names = [site.root.name for step in s.steps for site in step.sites]
    assert len(set(names)) == len(names) == 650
