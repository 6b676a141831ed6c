import pytest
import torch
import torch.nn.functional as F

from fxsurgery import passes
from tests.passes.support import (
    BF16,
    EXACT,
    calls,
    check_on_edge_llama,
    normal,
    only,
    refusal,
    rewritten,
)
from tests.support import rms

fuse = passes.fuse_rms_norm


def inverse_rms(x, dim=-1):
    return torch.rsqrt(x.float().pow(2).mean(dim, keepdim=True) + 1e-3)


def llama(x, w):
    return rms(x, w, 1e-3)


def t5(x, w):
    return w * (x * inverse_rms(x)).to(w.dtype)


def gemma(x, w):
    return (x.float() * inverse_rms(x) * (1.0 + w.float())).type_as(x)


def olmo(x, w):
    return (w * (x.float() * inverse_rms(x))).to(x.dtype)


def without_gain(x, w):
    h = x.float()
    return (h * torch.rsqrt(1e-3 + (h * h).mean(-1, keepdim=True))).to(x.dtype)


@pytest.mark.parametrize(
    ("norm", "gain"),
    [
        (llama, "after_cast"),
        (t5, "after_cast"),
        (gemma, "one_plus"),
        (olmo, "before_cast"),
        (without_gain, "before_cast"),
    ],
)
def test_each_spelling_rounds_as_before(norm, gain):
    s = rewritten(norm, normal((2, 3, 16), (16,), dtype=BF16), fuse, **EXACT)
    assert calls(s) == ["fxsurgery.rms_norm"]
    assert only(s, "fxsurgery.rms_norm")["gain"] == gain


def test_division_by_the_root():
    def norm(x, w):
        return x / (x.square().mean(-1, keepdim=True) + 1e-3).sqrt() * w

    assert calls(rewritten(norm, normal((4, 16), (16,)), fuse)) == ["fxsurgery.rms_norm"]


@pytest.mark.parametrize("norm", [llama, lambda x, w: F.rms_norm(x, (16,), w, 1e-3)])
def test_the_residual_stream_comes_from_the_kernel(norm):
    def model(x, skip, w):
        total = x + skip
        return norm(total, w) + total

    s = rewritten(model, normal((4, 16), (4, 16), (16,), dtype=BF16), fuse)
    assert calls(s) == ["fxsurgery.add_rms_norm", "add"]


def test_two_norms_of_one_sum():
    def model(x, skip, w):
        total = x + skip
        return llama(total, w), gemma(total, w)

    s = rewritten(model, normal((4, 16), (4, 16), (16,), dtype=BF16), fuse, 2, **EXACT)
    assert sorted(calls(s)) == ["fxsurgery.add_rms_norm", "fxsurgery.rms_norm"]


@pytest.mark.parametrize("add", [lambda x, w: x + w, lambda x, w: x.add(x, alpha=2)])
def test_other_sums_stay_outside(add):
    s = rewritten(lambda x, w: llama(add(x, w), w), normal((4, 16), (16,)), fuse)
    assert calls(s) == ["add", "fxsurgery.rms_norm"]


def test_a_gain_that_the_kernel_cannot_apply_stays_outside():
    wider = (*normal((4, 16), dtype=BF16), torch.randn(16))
    assert calls(rewritten(llama, wider, fuse, **EXACT)) == ["fxsurgery.rms_norm", "mul"]
    per_row = normal((16, 16), (16, 1), dtype=BF16)
    assert calls(rewritten(llama, per_row, fuse, **EXACT)) == ["fxsurgery.rms_norm", "mul"]


def test_look_alikes_are_refused():
    assert "dim" in refusal(lambda x: x * inverse_rms(x, 0), normal((8, 8)), fuse)
    narrow = lambda x: x * (x.pow(2).mean(-1, keepdim=True) + 1e-3).rsqrt()  # noqa: E731
    assert "bfloat16" in refusal(narrow, normal((8, 8), dtype=BF16), fuse)
    refusal(lambda x, y: x * inverse_rms(y), normal((8, 8), (8, 8)), fuse)


@pytest.mark.edge
def test_edge_form():
    assert "rsqrt" not in calls(check_on_edge_llama(fuse, 3))
