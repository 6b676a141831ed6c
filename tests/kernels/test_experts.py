import pytest
import torch

from fxsurgery import ops
from tests.kernels.support import DEVICE, DTYPES, HALF, check, gpu_only, normal, run, runs_kernels

pytestmark = runs_kernels


def operands(tokens, experts, chosen, width=70, inner=37, dtype=HALF):
    scores = torch.rand(tokens, experts, device=DEVICE)
    scores[:, 1], scores[:, -1] = -1, scores[:, -1] * 3  # One is idle, and one takes most tokens.
    weights, choices = scores.topk(chosen)
    gate_up = normal(experts, 2 * inner, width, dtype=dtype) / width**0.5
    down = (normal(experts, inner, width, dtype=dtype) / inner**0.5).mT
    return [normal(tokens, width, dtype=dtype), gate_up, down, choices, weights]


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize(
    ("tokens", "experts", "chosen"), [(1, 7, 3), (21, 5, 2), (150, 3, 1), (0, 3, 1)]
)
def test_idle_experts_and_skewed_routing(dtype, tokens, experts, chosen):
    check(ops.experts, *operands(tokens, experts, chosen, dtype=dtype), "gelu_tanh")


@gpu_only
@pytest.mark.parametrize("tokens", [3, 701, 5003])
def test_many_experts(tokens):
    check(ops.experts, *operands(tokens, 60, 4, 328, 200), "silu")


def test_a_choice_that_names_no_expert_gives_nan():
    args = operands(4, 3, 2)
    args[3][1, 0], args[3][2, 1] = 3, -1
    assert run(ops.experts, *args, "silu").isnan().any(1).tolist() == [False, True, True, False]
