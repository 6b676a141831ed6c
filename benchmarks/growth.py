"""What the passes cost at ten times the usual size, and late in a history. Runs on a CPU.

python -m benchmarks.growth
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

import fxsurgery as fxs
from benchmarks.rewriting import IDS, in_turn, llama, seconds, spelled_out, swiglu
from fxsurgery import passes
from fxsurgery.display.table import Table

LAYERS, ADDS, STEPS = 32, 22, 50


def eager_llama(layers: int) -> fxs.Program:
    model = llama(layers)
    model.set_attn_implementation("eager")
    return fxs.Surgery(model, (IDS,)).program


def chained_adds(count: int) -> fxs.Program:
    def attention(x: torch.Tensor) -> torch.Tensor:
        scores = x @ x
        for _ in range(count):
            scores = scores + scores
        return scores.softmax(-1) @ x

    return fxs.Surgery(attention, (torch.randn(4, 4),)).program


def applying(action: Any, program: fxs.Program) -> Callable[[], float]:
    return lambda: seconds(fxs.Surgery(program).apply, action)


def stepping(program: fxs.Program, earlier: int) -> Callable[[], float]:
    """The mean of twenty steps, so that it holds their share of garbage collection."""
    s, back = fxs.Surgery(program), fxs.rule(pattern=spelled_out.function)(swiglu)

    def steps(count: int) -> None:
        for index in range(count):
            assert s.apply(back if index % 2 else spelled_out).matches

    def timer() -> float:
        s.jump(earlier)
        return seconds(steps, 20) / 20

    steps(earlier)
    return timer


def main() -> None:
    rows = []

    def measure(work: str, size: str, *timers: Callable[[], float]) -> None:
        usual, tenfold = in_turn(*timers, rounds=3)
        times = (f"{1000 * usual:.1f}", f"{1000 * tenfold:.1f}", f"{tenfold / usual:.1f}")
        rows.append((work, size, *times))

    models = eager_llama(LAYERS), eager_llama(10 * LAYERS)
    chains = chained_adds(ADDS), chained_adds(10 * ADDS)
    for action in (passes.fuse_sdpa, passes.fuse_epilogue, passes.cleanup):
        measure(action.name, f"{LAYERS} layers", *(applying(action, each) for each in models))
    measure("fuse_sdpa", f"{ADDS} chained adds", *(applying(passes.fuse_sdpa, p) for p in chains))
    small = eager_llama(4)
    measure("one step", f"after {STEPS} steps", stepping(small, STEPS), stepping(small, 10 * STEPS))
    columns = ("work", "size", "ms", "ms at ten times that", "ratio")
    print(Table(f"CPU time, torch {torch.__version__}", columns, rows))


if __name__ == "__main__":
    main()
