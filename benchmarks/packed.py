"""Packed weights on a GPU: the products, Llama-8B's tokens a second, and ``optimize``'s memory.

python -m benchmarks.packed [products generation memory]
"""

from __future__ import annotations

import argparse
import gc
import statistics
from functools import partial

import torch
import torch.nn.functional as F

import fxsurgery as fxs
from benchmarks import generation, side_by_side
from benchmarks.timing import kernel_times, print_table, ratio, time_in_turn
from fxsurgery import ops, passes
from fxsurgery.passes.weights.grids import Format, nearest

LAYER = ((6144, 4096), (4096, 4096), (28672, 4096), (4096, 14336))  # Llama-8B's, merged.
FORMATS = {"int8": Format("int8"), "fp8": Format("fp8"), "int4": Format("int4", 64)}
TARGETS = {"int8": 1.65, "fp8": 1.65, "int4": 2.1}
PROMPTS = (128, 512, 2048)
GIB = 2**30


def products() -> None:
    table = []
    for rows in (1, 16, 128, 512, 2048):
        total: dict[str, float] = {}
        for channels, terms in LAYER:
            weight = torch.randn(channels, terms, device="cuda", dtype=torch.bfloat16) / terms**0.5
            x, packed = torch.randn_like(weight[:rows]), {}
            calls = {"bf16": partial(F.linear, x, weight)}
            for name, format in FORMATS.items():
                packed[name] = nearest(weight, format)
                calls[name] = partial(ops.packed_linear, x, *packed[name])
                expected = F.linear(x, ops.dequantize.reference(*packed[name], terms))
                torch.testing.assert_close(calls[name](), expected, rtol=0.03, atol=0.03)
            codes, scales = packed["int4"]  # In PyTorch's order they mean other weights.
            theirs = torch._convert_weight_to_int4pack(codes, 8), 64
            by_group = scales.transpose(0, 1).contiguous()
            calls["int4pack_mm"] = partial(torch._weight_int4pack_mm, x, *theirs, by_group)
            for name, microseconds in time_in_turn(calls).items():
                total[name] = total.get(name, 0.0) + microseconds
        against = ratio(total["int4"], total["int4pack_mm"], 1.0)
        table.append({"rows": rows, **total, "int4 against int4pack_mm": against})
    print_table("The products of one Llama-8B layer, in microseconds", table)


def tokens() -> None:
    case = generation.CASES["llama-8b"]
    s = fxs.Surgery.for_generation(generation.build(case), case.max_length)
    for each in generation.PASSES:
        s.apply(passes.BUILTIN[each])
    loops = {"bf16": s.module(cuda_graph=True).generate}
    actions = {name: passes.quantize_weights(to=name) for name in FORMATS}
    for name, action in (actions | {"int4, rotated": actions["int4"](rotate=True)}).items():
        s.apply(action)
        loops[name] = s.module(cuda_graph=True).generate
        torch.cuda.empty_cache()
        s.undo()
    prompts = [generation.prompt_for(case._replace(prompt=length)) for length in PROMPTS]
    runs = [(prompts[0], generation.NEW_TOKENS + 1), *((ids, 1) for ids in prompts)]

    def one_round() -> dict[str, list[float]]:
        return {name: [generation.seconds(f, *run) for run in runs] for name, f in loops.items()}

    one_round()
    with side_by_side.alone():
        rounds = [one_round() for _ in range(generation.ROUNDS)]
        kernel_times("int4, 9 tokens", partial(loops["int4"], prompts[0], max_new_tokens=9))
    times = {
        name: list(map(statistics.median, zip(*(each[name] for each in rounds), strict=True)))
        for name in loops
    }
    base = times["bf16"]
    table = [
        {
            "weights": name,
            "tokens/s": generation.NEW_TOKENS / (whole - first),
            "against bf16": ratio(whole - first, base[0] - base[1], TARGETS.get(name, 0.0)),
            **{
                f"prefill of {length}": ratio(ours, theirs, 0.87)
                for length, ours, theirs in zip(PROMPTS, (first, *longer), base[1:], strict=True)
            },
        }
        for name, (whole, first, *longer) in times.items()
    ]
    print_table("Llama-8B at batch 1", table)


def memory() -> None:
    model = generation.build(generation.CASES["llama-8b"])
    s = fxs.Surgery(model, torch.randint(3, 30000, (1, 2048), device="cuda"))
    start = torch.cuda.memory_allocated()
    torch.cuda.reset_peak_memory_stats()
    print(s.optimize(lossy=True))
    gc.collect()
    sizes = {"model": start, "final weights": s.entries.weight_bytes}
    sizes |= {"peak": torch.cuda.max_memory_allocated(), "held": torch.cuda.memory_allocated()}
    print_table("optimize(lossy=True), in GiB", [{key: size / GIB for key, size in sizes.items()}])


PARTS = {"products": products, "generation": tokens, "memory": memory}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=list(PARTS), help=", ".join(PARTS))
    for name in parser.parse_args().parts:
        with torch.no_grad():
            PARTS[name]()
        gc.collect()


if __name__ == "__main__":
    main()
