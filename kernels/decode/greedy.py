"""The most likely token of each row. PyTorch's ``argmax`` takes 29 us for one row of 128,256."""

# mypy: allow-untyped-defs, allow-incomplete-defs

import triton
import triton.language as tl
from torch import Tensor

from ..launch import power_of_2


# fmt: off
@triton.jit(do_not_specialize=["place", "text_step"])
def greedy_kernel(
    logits, text, tokens, place, text_step, logits_step, COUNT: tl.constexpr, BLOCK: tl.constexpr
):
    # fmt: on
    row = tl.program_id(0).to(tl.int64)
    best = tl.full((BLOCK,), -float("inf"), tl.float32)
    where = tl.arange(0, BLOCK)
    for start in tl.static_range(0, COUNT, BLOCK):
        at = start + tl.arange(0, BLOCK)
        values = tl.load(logits + row * logits_step + at, at < COUNT, -float("inf")).to(tl.float32)
        values = tl.where(values != values, float("inf"), values)  # As in PyTorch, NaN wins.
        where = tl.where(values > best, at, where)
        best = tl.maximum(values, best)
    token = tl.min(tl.where(best == tl.max(best, 0), where, COUNT), 0).to(tl.int64)
    tl.store(text + row * text_step + place, token)
    tl.store(tokens + row, token)


def choose_greedily(logits: Tensor, text: Tensor, place: int, tokens: Tensor) -> None:
    """Write each row's first maximum to ``text[:, place]`` and to the contiguous ``tokens``."""
    rows, count = logits.shape
    block = min(power_of_2(count), 8192)
    greedy_kernel[(rows,)](
        logits, text, tokens, place, text.stride(0), logits.stride(0), count, block,
        num_warps=max(block // 256, 1),
    )  # fmt: skip
