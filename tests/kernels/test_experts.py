import pytest
import torch

from fxsurgery import ops
from tests.kernels.support import DEVICE, DTYPES, HALF, check, gpu_only, normal, run, runs_kernels

pytestmark = runs_kernels

CLAMPED = "v1; t0 = min(acc, 1.0); t1 = silu(t0); t2 = add(acc2, 1.0); t3 = mul(t1, t2)"
CLAMPED += "; return f32 t3"
SQUARED = "v1; t0 = relu(acc); t1 = mul(t0, t0); return f32 t1"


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


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("interleaved", [False, True])
@pytest.mark.parametrize("tokens", [5, 150])
def test_biases_and_a_gate_of_any_form(dtype, interleaved, tokens):
    x, gate_up, *others = operands(tokens, 3, 2, dtype=dtype)
    biases = normal(3, 74, dtype=dtype), normal(70, 3, dtype=dtype).mT
    check(ops.experts, x, gate_up.mT.contiguous().mT, *others, CLAMPED, *biases, interleaved)


def test_experts_without_a_gate():
    x, gate_up, *others = operands(21, 5, 2)
    check(ops.experts, x, gate_up[:, :37], *others, SQUARED, None, normal(5, 70))


@gpu_only
@pytest.mark.parametrize("tokens", [3, 701, 5003])
def test_many_experts(tokens):
    check(ops.experts, *operands(tokens, 60, 4, 328, 200), "silu")
    biases = normal(60, 400), normal(60, 328)
    check(ops.experts, *operands(tokens, 60, 4, 328, 200), CLAMPED, *biases, True)


def test_a_choice_that_names_no_expert_gives_nan():
    args = operands(4, 3, 2)
    args[3][1, 0], args[3][2, 1] = 3, -1
    assert run(ops.experts, *args, "silu").isnan().any(1).tolist() == [False, True, True, False]
