"""Attention with a window or a cap against FlexAttention, and experts against grouped products.

    python -m benchmarks.structure

The exit status is 1 if a result is wrong; a missed speed target is marked in its table.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention.flex_attention import create_block_mask, flex_attention

from benchmarks import side_by_side
from benchmarks.operators import normal
from benchmarks.timing import print_table, ratio, time_in_turn
from fxsurgery import ops

MOST_ERROR = 0.02  # Between two results in bfloat16.
flex = torch.compile(flex_attention, dynamic=False)


def row(work: str, ours: Callable[[], Tensor], peer: Callable[[], Tensor], target: float) -> Any:
    found, expected = ours().float(), peer().float()
    if not (error := float((found - expected).norm() / expected.norm())) < MOST_ERROR:
        raise SystemExit(f"{work}: the results are {error:.3f} apart")
    with side_by_side.alone():
        times = time_in_turn({"ours": ours, "peer": peer})
    return {"work": work, **times, "ratio": ratio(times["ours"], times["peer"], target)}


def attention(size: int, behind: int | None, cap: float | None) -> Any:
    length = 4096
    query, key, value = normal(3, 2, 16, length, size)
    reach = length if behind is None else behind
    blocks = create_block_mask(lambda b, h, q, k: (k <= q) & (q - k <= reach), 1, 1, length, length)
    capped = (lambda score, *_: (score / cap).tanh() * cap) if cap else None
    score_mod = capped and (lambda score, b, h, q, k: capped(score))
    ours = partial(ops.structured_attention, query, key, value, None, behind, 0, None, cap)
    peer = partial(flex, query, key, value, score_mod, blocks)
    return row(
        f"causal, head size {size}, window {behind and behind + 1}, cap {cap}", ours, peer, 1.3
    )


def grouped(x: Tensor, gate_up: Tensor, down: Tensor, choices: Tensor, weights: Tensor) -> Tensor:
    ordered, order = choices.flatten().sort()
    ends = torch.histc(ordered.int(), len(down), 0, len(down) - 1).cumsum(0, dtype=torch.int32)
    gate, up = F.grouped_mm(x[order // choices.shape[1]], gate_up.mT, offs=ends).chunk(2, -1)
    results = F.grouped_mm(F.silu(gate) * up, down.mT, offs=ends)
    results = torch.empty_like(results).index_copy(0, order, results)
    return (results.view(*choices.shape, -1) * weights[..., None]).sum(1)


def experts(tokens: int) -> Any:
    """Of Qwen3-30B-A3B's sizes."""
    weights, choices = normal(tokens, 128).softmax(-1).topk(8)
    stacks = normal(128, 1536, 2048) / 45, normal(128, 2048, 768) / 28
    operands = normal(tokens, 2048), *stacks, choices, weights
    ours = partial(ops.experts, *operands, "silu")
    return row(f"8 of 128 experts, {tokens} tokens", ours, partial(grouped, *operands), 1.0)


if __name__ == "__main__":
    with torch.no_grad():
        cases = ((64, 1023, None), (128, 1023, None), (128, None, 50.0), (256, 1023, 50.0))
        print_table("Against FlexAttention, in us", [attention(*case) for case in cases])
        print_table("Against eager's grouped products, in us", [experts(n) for n in (1, 512, 8192)])
