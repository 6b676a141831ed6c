import pytest
import torch

from fxsurgery import ops
from fxsurgery.epilogue.expression import DTYPES as NAMED
from tests.kernels.support import (
    DEVICE,
    DTYPES,
    HALF,
    INTERPRETED,
    assert_as_accurate,
    gpu_only,
    normal,
    run,
    runs_kernels,
    widened,
)

pytestmark = runs_kernels

NAMES = {dtype: name for name, dtype in NAMED.items()}
EVERY_KIND = (
    "t0 = add(acc, row0); t1 = mul(t0, column1); t2 = add(t1, tile2); t3 = mul(t2, scalar3)"
)
# The image, the weight, stride, padding, dilation and groups.
CASES = {
    "stem": ((2, 13, 11, 3), (24, 7, 7, 3), (2, 2), (3, 3, 3, 3), (1, 1), 1),
    "dense": ((3, 7, 9, 40), (136, 3, 3, 40), (1, 1), (1, 1, 1, 1), (1, 1), 1),
    "uneven": ((1, 9, 14, 10), (5, 2, 3, 10), (2, 3), (0, 1, 5, 2), (3, 2), 1),
    "grouped": ((2, 5, 6, 24), (18, 3, 3, 8), (1, 2), (1, 1, 1, 1), (1, 1), 3),
    "multiplied": ((1, 5, 5, 3), (6, 3, 3, 1), (1, 1), (1, 1, 1, 1), (1, 1), 3),
    "too long for depthwise": ((1, 1, 70, 2), (2, 1, 65, 1), (1, 1), (0, 0, 3, 0), (1, 1), 2),
    "depthwise": ((2, 5, 14, 144), (144, 3, 3, 1), (1, 1), (1, 1, 1, 1), (1, 1), 144),
    "depthwise, uneven": ((3, 9, 21, 7), (7, 2, 3, 1), (3, 2), (0, 1, 4, 2), (2, 3), 7),
    "depthwise, causal": ((2, 1, 19, 10), (10, 1, 9, 1), (1, 1), (0, 0, 8, 0), (1, 1), 10),
}
LARGE = {
    "dense": ((37, 29, 31, 192), (328, 3, 3, 192), (1, 1), (1, 1, 1, 1), (1, 1), 1),
    "stem": ((9, 225, 223, 3), (64, 7, 7, 3), (2, 2), (3, 3, 3, 3), (1, 1), 1),
    "depthwise": ((17, 57, 55, 96), (96, 7, 7, 1), (1, 1), (3, 3, 3, 3), (1, 1), 96),
}


def check(x, weight, *window, inputs=(), steps="t3 = relu(acc)", more=""):
    args = (x, weight, list(inputs), f"v1; {steps}; return {NAMES[x.dtype]} t3{more}", *window)
    op, results = ops.conv_epilogue, run(ops.conv_epilogue, *args)
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        expected = op.reference(*args)
    exact = op.reference(*widened(args[:3]), args[3].replace(NAMES[x.dtype], "f32"), *window)
    for result, baseline, truth in zip(results, expected, exact, strict=True):
        assert_as_accurate(result, baseline, truth.double())
    return results[0]


def with_every_kind(case, dtype, more=", f32 t0"):
    x, weight, *window = case
    x, weight = normal(*x, dtype=dtype), normal(*weight, dtype=dtype) / 4
    shape = ops.conv_epilogue.reference(x, weight, [], "v1; return f32 acc", *window)[0].shape
    inputs = normal(shape[-1]), normal(*shape[:-1], 1), normal(*shape, dtype=dtype), normal()
    check(x, weight, *window, inputs=inputs, steps=EVERY_KIND, more=more)


@pytest.mark.parametrize("dtype", [HALF] if INTERPRETED else DTYPES, ids=str)
@pytest.mark.parametrize("name", CASES)
def test_against_float64(name, dtype):
    with_every_kind(CASES[name], dtype)


@gpu_only
@pytest.mark.parametrize("more", ["", ", f32 t0"], ids=["narrow", "wide"])
@pytest.mark.parametrize("name", LARGE)
def test_many_tiles(name, more):
    with_every_kind(LARGE[name], HALF, more)


@gpu_only
@pytest.mark.parametrize("name", CASES)
def test_without_a_wide_result(name):
    with_every_kind(CASES[name], HALF, more="")


@pytest.mark.parametrize("name", ["stem", "grouped", "depthwise, causal"])
def test_any_strides(name):
    (samples, height, width, channels), weight, *window = CASES[name]
    weight = normal(*weight).movedim(-1, 1).contiguous().movedim(1, -1)
    for x in (
        normal(samples, channels, height, width).movedim(1, -1),
        normal(samples, height, 2 * width, channels + 1)[:, :, ::2, 1:],
        normal(1, height, width, 2 * channels)[..., :channels].expand(2, -1, -1, -1),
    ):
        check(x, weight, *window)


@pytest.mark.parametrize(("groups", "spoilt"), [(1, 9 * 12), (3, 9 * 4), (12, 9)])
def test_nan_reaches_only_the_windows_that_hold_it(groups, spoilt):
    x, weight = normal(2, 6, 6, 12), normal(12, 3, 3, 12 // groups)
    x[1, 2, 3, 5] = torch.nan
    assert check(x, weight, (1, 1), (1,) * 4, (1, 1), groups).isnan().sum() == spoilt


def test_no_samples():
    assert check(normal(0, 4, 4, 2), normal(6, 3, 3, 2), (1, 1), (0,) * 4, (1, 1)).numel() == 0


@gpu_only
@pytest.mark.parametrize(("channels", "groups"), [(4, 1), (64, 1), (64, 64)])
def test_past_two_to_the_31_elements(channels, groups):
    x = torch.randn(2**31 // (64 * 64 * channels) + 3, 64, 64, channels, device=DEVICE, dtype=HALF)
    args = normal(channels, 3, 3, channels // groups), [], "v1; return bf16 acc"
    args += (1, 1), (1,) * 4, (1, 1), groups
    (found,), (expected,) = ops.conv_epilogue(x, *args), ops.conv_epilogue.reference(x[-2:], *args)
    torch.testing.assert_close(found[-2:], expected, rtol=2**-7, atol=1e-2)
