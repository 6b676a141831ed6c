import pytest
import torch

from fxsurgery import passes
from tests.passes.support import (
    BF16,
    EXACT,
    calls,
    check_on_edge_llama,
    normal,
    refusal,
    rewritten,
)

fuse = passes.fuse_rope


def rope(rotate):
    return lambda x, cos, sin: cos * x + rotate(x) * sin


def by_slices(x):
    return torch.cat((-x[..., 4:], x[..., :4]), dim=-1)


def by_chunks(x):
    first, second = x.chunk(2, dim=-1)
    return torch.cat((-second, first), dim=-1)


def inputs(dtype=BF16):
    return normal((2, 3, 5, 8), (5, 8), (5, 8), dtype=dtype)


@pytest.mark.parametrize("rotate", [by_slices, by_chunks])
def test_spellings(rotate):
    assert calls(rewritten(rope(rotate), inputs(), fuse, **EXACT)) == ["fxsurgery.rope"]


@pytest.mark.parametrize(
    ("rotate", "reason"),
    [
        (lambda x: torch.cat((-x[..., :4], x[..., 4:]), -1), "start|end"),
        (lambda x: torch.cat((-x[..., 1::2], x[..., ::2]), -1), "start|end|step"),
    ],
)
def test_other_rotations_are_refused(rotate, reason):
    found = refusal(rope(rotate), inputs(), fuse)
    assert any(word in found for word in reason.split("|")), found


def test_wider_angles_are_refused():
    x, cos, sin = inputs()
    assert "float32" in refusal(rope(by_slices), (x, cos.float(), sin.float()), fuse)


@pytest.mark.edge
def test_edge_form():
    assert calls(check_on_edge_llama(fuse, 2)).count("fxsurgery.rope") == 2
