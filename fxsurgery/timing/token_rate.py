"""What the times of the entries for generation mean for a text."""

from __future__ import annotations

from collections.abc import Mapping
from typing import NamedTuple

import torch

from fxsurgery.ir import nodes
from fxsurgery.ir.bundle import Bundle
from fxsurgery.ir.generation import DECODE
from fxsurgery.ir.program import Program
from fxsurgery.timing import stopwatch
from fxsurgery.timing.stopwatch import Stateless, Timing

_BYTES_READ = {"cuda": 2**31, "cpu": 2**28}  # Well past any cache.


class TokenRate(NamedTuple):
    """``memory_share`` is the rate at which a step reads its weights, over that of a plain read."""

    first_token_ms: float
    tokens_per_second: float
    memory_share: float

    def __str__(self) -> str:
        return (
            f"The first token takes {self.first_token_ms:.3g} ms; then "
            f"{self.tokens_per_second:,.0f} tokens/s, reading the weights "
            f"at {self.memory_share:.0%} of the memory's rate"
        )


def token_rate(bundle: Bundle, times: Mapping[str, Timing], device: torch.device) -> TokenRate:
    first = sum(time.median for entry, time in times.items() if entry != DECODE)
    seconds = times[DECODE].median / 1000
    share = bytes_read_whole(bundle[DECODE]) / seconds / read_rate(device)
    return TokenRate(first, bundle.generation.batch / seconds, share)


def bytes_read_whole(program: Program) -> int:
    """Of the weights that a call reads from end to end: no embedding table, no stack of experts."""
    sizes = {}
    for name, weight in program.constants.items():
        readers = map(nodes.op_name, program.nodes[name].users)
        is_read = any(each not in ("embedding", "index", "index_select") for each in readers)
        if isinstance(weight, torch.Tensor) and weight.dim() < 3 and is_read:
            sizes[id(weight)] = weight.nbytes
    return sum(sizes.values())


def read_rate(device: torch.device) -> float:
    """Bytes a second."""
    size = _BYTES_READ.get(device.type, _BYTES_READ["cpu"])
    if device.type == "cuda":
        size = min(size, torch.cuda.mem_get_info(device)[0] // 2)
    values = torch.ones(size // 4, device=device)
    (time,) = stopwatch.time_calls([[Stateless(values.sum)]], device)
    return 1000 * values.nbytes / time.median
