"""Rotary position embedding as one kernel."""

from __future__ import annotations

import torch
from torch import Tensor

from fxsurgery import ops
from fxsurgery.passes._reading import call_if_fit
from fxsurgery.rewrite import Rule, make_pass, rule


def sliced(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:  # Hugging Face's rotate_half
    half = x.shape[-1] // 2
    return x * cos + torch.cat((-x[..., half:], x[..., :half]), -1) * sin


def chunked(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:  # ESM, and much hand-written code
    first, second = x.chunk(2, -1)
    return x * cos + torch.cat((-second, first), -1) * sin


@rule(pattern=[sliced, chunked])
def rope(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """The rotate-half convention."""
    return call_if_fit(ops.rope, x, cos, sin)


@make_pass
def fuse_rope() -> list[Rule]:
    """Fuse each rotary position embedding into one kernel."""
    return [rope]
