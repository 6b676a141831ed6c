import pytest
import torch

from fxsurgery import ops
from tests.kernels.support import DTYPES, assert_identical, gpu_only, normal, run, runs_kernels

pytestmark = runs_kernels


def check(*args):
    assert_identical(run(ops.rope, *args), ops.rope.reference(*args))


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("size", [64, 10])
def test_heads_cut_from_a_packed_projection(dtype, size):
    x = normal(2, 13, 7, size, dtype=dtype)[:, :, 2:5].transpose(1, 2)
    check(x, *normal(2, 1, 1, 13, size, dtype=dtype))


def test_other_layouts_and_ranks():
    check(normal(2, 3, 5, 8), *normal(2, 2, 1, 5, 8))
    check(normal(5, 16)[:, ::2], *normal(2, 8))
    check(normal(8, 5, 3).permute(2, 1, 0), *normal(2, 5, 1))
    check(normal(8), *normal(2, 8))
    check(normal(0, 3, 8), *normal(2, 3, 8))


@gpu_only
def test_past_two_to_the_31_elements():
    x = normal(2**10 + 1, 1024, 16, 128, dtype=torch.bfloat16).transpose(1, 2)
    angles = normal(2, 1024, 128, dtype=torch.bfloat16)
    assert_identical(ops.rope(x, *angles)[-1], ops.rope.reference(x[-1], *angles))
