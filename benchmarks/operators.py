"""Check each kernel's result, then time it in turn with its peers. Needs a CUDA device.

    python -m benchmarks.operators [WORD ...]

Words select the workloads whose names contain one. ExecuTorch's Triton SDPA is timed if it is
installed. The exit status is 1 if a result is wrong; a missed speed target is marked in its table.
"""

from __future__ import annotations

import argparse
import importlib.util
import multiprocessing
import os
from collections import defaultdict
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import torch._inductor.config
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.flex_attention import create_block_mask, flex_attention
from torch.utils import _pytree as pytree

from benchmarks.timing import figure, print_table, ratio, time_in_turn
from fxsurgery import ops
from fxsurgery.ir.custom_op import CustomOp

Calls = dict[str, Callable[[], Any]]
FP8_STATIC, FP8_TOKEN = "fp8_e4m3,static", "fp8_e4m3,token,amax_floor=1e-08"

# Inductor would otherwise reuse the tuning that it did while other processes shared the GPU.
torch._inductor.config.autotune_local_cache = False


@dataclass(frozen=True)
class Workload:
    table: str
    name: str
    build: Callable[[], Calls]  # checks the results, and returns "ours" and the peers
    targets: dict[str, float]  # the least acceptable peer's time / our time


def normal(*shape: int) -> Tensor:
    return torch.randn(shape, device="cuda", dtype=torch.bfloat16)


def check(name: str, result: Any, expected: Any, tolerance: float) -> None:
    for got, wanted in zip(pytree.tree_leaves(result), pytree.tree_leaves(expected), strict=True):
        error = ((got.float() - wanted.float()).norm() / wanted.float().norm()).item()
        if not error <= tolerance:
            raise SystemExit(f"{name} is wrong: relative error {error:.1e}, over {tolerance:.1e}")


def attention(batch: int, heads: int, queries: int, keys: int, size: int, kind: str) -> Calls:
    q, k, v = (normal(batch, heads, length, size) for length in (queries, keys, keys))
    mask, causal, blocks = None, kind == "causal", None
    if kind == "bool mask":
        mask = torch.ones(queries, keys, device="cuda", dtype=torch.bool).tril()
    if kind in ("causal", "bool mask"):
        blocks = create_block_mask(lambda b, h, i, j: i >= j, None, None, queries, keys)

    def cudnn() -> Tensor:
        with sdpa_kernel(SDPBackend.CUDNN_ATTENTION):
            return F.scaled_dot_product_attention(q, k, v, mask, is_causal=causal)

    flex = torch.compile(flex_attention, dynamic=False)
    calls: Calls = {
        "ours": lambda: ops.attention(q, k, v, mask, causal),
        "cuDNN": cudnn,
        "FlexAttention": lambda: flex(q, k, v, block_mask=blocks),
    }
    if causal and importlib.util.find_spec("executorch"):
        from executorch.backends.cuda.triton.kernels.sdpa import sdpa

        calls["ExecuTorch"] = lambda: sdpa(q, k, v, None, 0.0, True)
    truth = ops.attention.reference(*(t[-1:, -2:].double() for t in (q, k, v)), mask, causal)
    for name, call in calls.items():
        check(name, call()[-1:, -2:], truth, 2**-8)
    check("ours", calls["ours"](), cudnn(), 2**-7)
    return calls


def memory_bound(op: CustomOp, *args: Any) -> Calls:
    """The peers are the op's reference, eager and compiled, and a copy of as many bytes."""
    results = op(*args)
    check(op.name, results, op.reference(*args), 1e-3)
    tensors = [t for t in pytree.tree_leaves((args, results)) if isinstance(t, Tensor)]
    source = normal(sum(t.nbytes for t in tensors) // 4)
    target = torch.empty_like(source)
    compiled = torch.compile(op.reference, dynamic=False, fullgraph=True)
    compiled(*args)
    return {
        "ours": lambda: op(*args),
        "copy": lambda: target.copy_(source),
        "torch.compile": lambda: compiled(*args),
        "eager": lambda: op.reference(*args),
    }


def silu_quant(rows: int, width: int, scheme: str) -> Calls:
    scale = torch.tensor(0.03, device="cuda") if scheme == FP8_STATIC else None
    gate, up = normal(rows, 2 * width).chunk(2, -1)
    return memory_bound(ops.gated_quantize, gate, up, scale, "silu", scheme)


def add_norm(rows: int, width: int, scheme: str | None) -> Calls:
    operands = normal(rows, width), normal(rows, width), normal(width)
    if scheme is None:
        return memory_bound(ops.add_rms_norm, *operands, 1e-5, "after_cast")
    return memory_bound(ops.add_rms_norm_quantize, *operands, None, 1e-5, "after_cast", scheme)


def rope(batch: int, heads: int, length: int, size: int) -> Calls:
    x = normal(batch, length, heads, size).transpose(1, 2)
    return memory_bound(ops.rope, x, *normal(2, 1, 1, length, size))


def linear(rows: int, outputs: int, terms: int) -> Calls:
    x, weight = normal(rows, terms), normal(outputs, terms)

    def product(scheme: str, fast_accum: bool) -> Callable[[], Tensor]:
        operands = (*ops.quantize(x, None, scheme), *ops.quantize(weight, None, scheme))
        call = partial(ops.scaled_linear, *operands, None, torch.bfloat16, fast_accum)
        check(scheme, call(), ops.scaled_linear.reference(*operands, None, torch.float32), 2**-7)
        return call

    return {
        "ours": product(FP8_TOKEN, True),
        "fast_accum=False": product(FP8_TOKEN, False),
        "per-tensor scales": product("fp8_e4m3,tensor", True),
        "int8": product("int8,token", True),
        "bfloat16": lambda: F.linear(x, weight),
    }


def workload(
    table: str, title: str, build: Callable[..., Calls], *args: Any, **targets: float
) -> Workload:
    sizes = " x ".join(str(arg) for arg in args if isinstance(arg, int))
    named = {peer.replace("_", "."): target for peer, target in targets.items()}
    return Workload(table, f"{title} {sizes}", partial(build, *args), named)


def attention_workload(*args: Any, **targets: float) -> Workload:
    return workload("Attention", args[-1], attention, *args, **targets)


row_workload = partial(workload, "Row-wise")
DENSE = {"cuDNN": 0.75, "FlexAttention": 1.1}
WORKLOADS = [
    attention_workload(4, 32, 4096, 4096, 128, "causal", **DENSE, ExecuTorch=2),
    attention_workload(4, 32, 4096, 4096, 128, "full", **DENSE),
    attention_workload(4, 32, 2048, 2048, 64, "causal", **DENSE, ExecuTorch=2),
    attention_workload(4, 32, 2048, 2048, 64, "bool mask", cuDNN=2),
    attention_workload(4, 32, 4096, 4096, 128, "bool mask", cuDNN=2),
    attention_workload(1, 32, 1, 16384, 128, "decode", cuDNN=1),
    row_workload(
        "SiLU x up to FP8, static", silu_quant, 16384, 14336, FP8_STATIC, copy=0.88, torch_compile=1
    ),
    row_workload(
        "SiLU x up to FP8, per token",
        silu_quant,
        16384,
        14336,
        FP8_TOKEN,
        copy=0.8,
        torch_compile=1,
    ),
    row_workload("add + RMSNorm", add_norm, 32768, 4096, None, copy=0.85),
    row_workload("add + RMSNorm to FP8", add_norm, 32768, 4096, FP8_TOKEN, copy=0.85),
    row_workload("RoPE", rope, 16, 32, 4096, 128, copy=0.85),
    workload("scaled_linear", "linear", linear, 8192, 3072, 2048),
    workload("scaled_linear", "linear", linear, 8192, 16384, 2048),
    workload("scaled_linear", "linear", linear, 8192, 2048, 8192),
]


def compile_ahead(index: int) -> None:
    torch._inductor.config.compile_threads = 1
    WORKLOADS[index].build()


def measure(work: Workload) -> dict[str, object]:
    times = time_in_turn(work.build())
    ours = times.pop("ours")
    row: dict[str, object] = {"Work": work.name, "Ours": ours}
    for peer, theirs in times.items():
        row[peer] = f"{figure(theirs)} ({ratio(ours, theirs, work.targets.get(peer, 0))})"
    return row


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("words", nargs="*")
    words = parser.parse_args().words or [""]
    chosen = [i for i, work in enumerate(WORKLOADS) if any(word in work.name for word in words)]
    if not chosen:
        parser.error(f"no workload matches; they are {'; '.join(w.name for w in WORKLOADS)}")
    if not torch.cuda.is_available():
        parser.error("needs a CUDA device")

    # Compiling the peers is most of the cost, so fill the disk caches in parallel first.
    workers = min(os.cpu_count() or 1, torch.cuda.mem_get_info()[0] // (6 << 30) or 1)
    with ProcessPoolExecutor(workers, multiprocessing.get_context("spawn")) as pool:
        list(pool.map(compile_ahead, chosen))
    tables = defaultdict(list)
    for index in chosen:
        tables[WORKLOADS[index].table].append(measure(WORKLOADS[index]))
    for title, rows in tables.items():
        print_table(f"{title}: microseconds (peer's time / ours)", rows)


if __name__ == "__main__":
    main()
