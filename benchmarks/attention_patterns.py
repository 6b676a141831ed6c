"""How many of Inductor's attention patterns `fuse_sdpa` reads, run as programs. Runs on a CPU.

python -m benchmarks.attention_patterns
"""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch._inductor.fx_passes import fuse_attention

import fxsurgery as fxs
from fxsurgery import passes

FORMS = ("as written", "after run_decompositions()")
VERIFIED = "fused and verified"


def programs() -> Iterator[tuple[str, Callable[..., Any], tuple[torch.Tensor, ...]]]:
    for name, pattern in fuse_attention._get_sfdp_patterns():
        if name.endswith("_inference"):
            function = functools.partial(pattern["search_fn"], **pattern["scalar_workaround"])
            inputs = tuple(map(filled, pattern["example_inputs"]))
            yield name, lambda *args, function=function: function(*args), inputs


def filled(example: torch.Tensor) -> torch.Tensor:
    """Inductor's examples have values only where they are scalars."""
    like = torch.empty_strided(example.shape, example.stride(), dtype=example.dtype)
    if not example.dim():
        return like.copy_(example)
    return like.normal_() if like.is_floating_point() else like.bernoulli_(0.7)


def outcome(s: fxs.Surgery) -> str:
    step = s.apply(passes.fuse_sdpa)
    if not step.matches:
        return f"refused: {step.refusals[0].reason}"
    report = s.verify(device="cpu")
    return VERIFIED if report.ok else f"WRONG: {report}"


def main() -> None:
    torch.manual_seed(0)
    rows = []
    for name, function, inputs in programs():
        written = fxs.Surgery(function, inputs)
        lowered = fxs.Surgery(written.exported().run_decompositions(), inputs)
        rows += [
            (name, form, outcome(s)) for form, s in zip(FORMS, (written, lowered), strict=True)
        ]
    rest = [row for row in rows if row[2] != VERIFIED]
    for row in rest:
        print(*row, sep=", ")
    for form in FORMS:
        fused = [row[2] == VERIFIED for row in rows if row[1] == form]
        print(f"{sum(fused)} of {len(fused)} {VERIFIED} {form}, torch {torch.__version__}")
    sys.exit(any(row[2].startswith("WRONG") for row in rest))


if __name__ == "__main__":
    main()
