import pytest
import torch

from fxsurgery import ops
from tests.kernels.support import (
    DTYPES,
    assert_as_accurate,
    assert_identical,
    gpu_only,
    normal,
    run,
    runs_kernels,
    widened,
)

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


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize(
    ("interleaved", "wide", "width"), [(True, False, 10), (False, True, 22), (True, True, 22)]
)
def test_queries_and_keys_in_every_convention(dtype, interleaved, wide, width):
    heads = normal(2, 13, 7, 22, dtype=dtype).transpose(1, 2).split([5, 2], 1)
    angles = normal(2, 2, 1, 13, width, dtype=torch.float32 if wide else dtype)
    args = (list(heads), *angles, [], interleaved, wide)
    for each in zip(run(ops.rotary, *args), ops.rotary.reference(*args), strict=True):
        assert_identical(*each)


@pytest.mark.parametrize(
    ("norm", "interleaved", "width"), [("after_cast", False, 64), ("one_plus", True, 12)]
)
def test_with_the_norms_of_the_heads(norm, interleaved, width):
    heads = [normal(1, 9, 3, 64).transpose(1, 2), normal(1, 1, 9, 64)]
    args = (
        heads,
        *normal(2, 9, width),
        list(normal(2, 128)[:, ::2]),
        interleaved,
        False,
        norm,
        1e-5,
    )
    reference = ops.rotary.reference
    for each in zip(
        run(ops.rotary, *args), reference(*args), reference(*widened(args)), strict=True
    ):
        assert_as_accurate(*each)
