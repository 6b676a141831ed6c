"""What the runtime costs: a write into a large buffer, and the host's time for an operator.

python -m benchmarks.runtime    # without a GPU, the write alone
"""

from __future__ import annotations

import statistics
import time
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

import fxsurgery as fxs
from benchmarks.timing import print_table
from fxsurgery import ops

MOST_WRITE_RATIO, MOST_CALL_RATIO = 3.0, 1.3
CHAIN = 100
FP8 = "fp8_e4m3,token"


def microseconds(
    calls: Mapping[str, Callable[[], Any]], repeats: int, wait: bool
) -> dict[str, float]:
    """Medians of calls made in turn. Unless they ``wait`` for the GPU, this is the host's time."""
    synchronize = torch.cuda.synchronize if torch.cuda.is_available() else lambda: None
    samples: dict[str, list[float]] = {name: [] for name in calls}
    for _ in range(41):
        for name, call in calls.items():
            synchronize()
            started = time.perf_counter()
            for _ in range(repeats):
                call()
            if wait:
                synchronize()
            samples[name].append(time.perf_counter() - started)
    return {name: 1e6 * statistics.median(each) / repeats for name, each in samples.items()}


def times(ratio: float, most: float) -> str:
    return f"{ratio:.2f}x" + (f", misses {most}x" if ratio > most else "")


class Cache(nn.Module):
    def __init__(self, write: Callable[[Tensor, Tensor, Tensor], Any]) -> None:
        super().__init__()
        self.write = write
        self.register_buffer("rows", torch.zeros(4096, 4096))  # 64 MB

    def forward(self, row: Tensor, at: Tensor) -> Tensor:
        self.write(self.rows, row, at)
        return self.rows[7] + 1


WRITES = {
    "rows[7] = row": lambda rows, row, at: rows.__setitem__(7, row),
    "rows[at] = row": lambda rows, row, at: rows.__setitem__(at, row),
    "rows.index_copy_": lambda rows, row, at: rows.index_copy_(0, at, row[None]),
}


def writes(device: str) -> list[dict[str, object]]:
    table: list[dict[str, object]] = []
    given = torch.randn(4096, device=device), torch.tensor([7], device=device)
    for name, write in WRITES.items():
        model = Cache(write).eval().to(device)
        module = fxs.Surgery(model, given).module()
        torch.testing.assert_close(module(*given), model(*given))
        took = microseconds(
            {"eager": partial(model, *given), "ours": partial(module, *given)}, 20, True
        )
        ratio = times(took["ours"] / took["eager"], MOST_WRITE_RATIO)
        table.append({"write": name, "device": device, **took, "ratio": ratio})
    return table


def host_times() -> list[dict[str, object]]:
    """A chain of calls in a module, against a Python loop that calls ``torch.add`` as often."""
    x, other = torch.randn(2, 1, 2, 128, 64, device="cuda", dtype=torch.bfloat16)
    matrix = torch.randn(64, 64, device="cuda", dtype=torch.bfloat16) / 8
    codes, scale = ops.quantize(matrix, None, FP8)
    residual = "v1; t0 = add(acc, tile0); return bf16 t0"
    steps: dict[str, Callable[[Tensor], Tensor]] = {
        "attention": lambda y: ops.attention(y, other, other, None, True),
        "gated": lambda y: ops.gated(y, other, "silu"),
        "gated_quantize": lambda y: ops.gated_quantize(x, other, None, "silu", FP8)[1],
        "linear_epilogue": lambda y: ops.linear_epilogue(y, matrix, [other], residual)[0],
        "rms_norm": lambda y: ops.rms_norm(y, gain, 1e-5, "after_cast"),
        "add_rms_norm": lambda y: ops.add_rms_norm(y, other, gain, 1e-5, "after_cast")[0],
        "rope": lambda y: ops.rope(y, other, other),
        "scaled_linear": lambda y: ops.scaled_linear(codes, scale, codes, scale, None, x.dtype),
        "scaled_linear, by cuBLAS": lambda y: ops.scaled_linear(*wide, *wide, None, x.dtype),
    }
    wide = ops.quantize(matrix.repeat(1, 16), None, FP8)
    gain = matrix[0].clone()

    def chain(step: Callable[[Tensor], Tensor], y: Tensor) -> Tensor:
        for _ in range(CHAIN):
            y = step(y)
        return y

    def adds() -> None:
        y = x
        for _ in range(CHAIN):
            y = torch.add(y, other)

    table: list[dict[str, object]] = []
    for name, step in steps.items():
        s = fxs.Surgery(lambda y, step=step: chain(step, y), x.clone())
        assert len(s.select(getattr(ops, name.partition(",")[0]))) == CHAIN
        module = s.module()
        torch.testing.assert_close(module(x), chain(step, x), rtol=0, atol=0, equal_nan=True)
        calls = {"in a module": partial(module, x), "called directly": partial(chain, step, x)}
        took = {
            k: v / CHAIN for k, v in microseconds({**calls, "torch.add": adds}, 2, False).items()
        }
        ratio = times(took["in a module"] / took["torch.add"], MOST_CALL_RATIO)
        table.append({"operator": name, **took, "module / torch.add": ratio})
    return table


def main() -> None:
    devices = ["cpu", "cuda"] if torch.cuda.is_available() else ["cpu"]
    with torch.no_grad():
        rows = [row for device in devices for row in writes(device)]
        print_table("One row written into 64 MB, microseconds", rows)
        if "cuda" in devices:
            print_table("The host's time for one small call, microseconds", host_times())


if __name__ == "__main__":
    main()
